"""The built-in families, written with the same parts as a user's.

Their deviances take log μ from the link, because going by way of μ or η loses the tails.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

from jaxglm.families.family import Family
from jaxglm.families.links import LINKS, Link
from jaxglm.families.special import (
    LOG_TWO_PI,
    exp_remainder,
    log1mexp,
    log_positive,
    log_sigmoid,
    poisson_peak,
    softplus,
    stirling_error,
)


class BuiltIn(Family):
    """A family whose parts are the attributes of its class."""

    PARTS: dict[str, Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "PARTS" in vars(cls):
            ours = cls.__module__.startswith("jaxglm.families.")
            cls.kind = cls.PARTS["name"] if ours else "custom"

    def __init__(self, **params: Any) -> None:
        super().__init__(params=params, **self.PARTS)

    def __reduce__(self) -> tuple:
        return functools.partial(type(self), **self.params), ()


def check_parameter(
    name: str, value: Any, allowed: Callable[[np.ndarray], np.ndarray], rule: str
) -> Any:
    """Refuse a parameter outside its range, unless it is traced or left to be estimated."""
    if value is None or isinstance(value, jax.core.Tracer):
        return value
    values = np.asarray(value)
    if values.dtype.kind not in "fiu" or not np.all(allowed(values)):
        raise ValueError(f"{name} must be {rule}, or None to estimate it, not {value!r}.")
    return values.astype(float) if values.ndim else float(values)


class Gaussian(BuiltIn):
    """Normal responses: a(η) = η²/2."""

    PARTS: dict[str, Any] = dict(
        name="gaussian",
        log_partition=lambda eta: eta**2 / 2,
        link="identity",
        dispersion=None,
        natural=lambda mean: mean,
        deviance=lambda z, y, link: (y - link.mean(z)) ** 2,
        log_peak=lambda y, dispersion: -(LOG_TWO_PI + jnp.log(dispersion)) / 2,
        weights_scale_dispersion=True,
        sampler=lambda rng, mean, dispersion: rng.normal(mean, np.sqrt(dispersion)),
    )


def _binomial_deviance(z: Array, y: Array, link: Link) -> Array:
    entropy = y * log_positive(y) + (1 - y) * log_positive(1 - y)
    return 2 * (entropy - y * link.log_mean(z) - (1 - y) * link.log_complement(z))


def _binomial_peak(y: Array, dispersion: Array) -> Array:
    trials = 1 / dispersion
    return poisson_peak(trials * y) + poisson_peak(trials * (1 - y)) - poisson_peak(trials)


def _binomial_sample(rng: Generator, mean: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
    trials = np.maximum(np.rint(1 / dispersion), 1).astype(np.int64)
    return rng.binomial(trials, mean) / trials


class Binomial(BuiltIn):
    """Successes, or proportions with the trials as weights: a(η) = log(1 + e^η)."""

    PARTS: dict[str, Any] = dict(
        name="binomial",
        log_partition=softplus,
        link="logit",
        support=lambda y: (y >= 0) & (y <= 1),
        support_text=(
            "between 0 and 1 (for counts of successes, pass the proportion as y and the trials "
            "as weights)"
        ),
        natural=LINKS["logit"].predictor,
        deviance=_binomial_deviance,
        log_peak=_binomial_peak,
        weights_scale_dispersion=True,
        sampler=_binomial_sample,
    )


def _poisson_deviance(z: Array, y: Array, link: Link) -> Array:
    gap = link.log_mean(z) - log_positive(y)
    return 2 * jnp.where(
        y > 0, y * exp_remainder(gap), jnp.exp(gap) - y * gap
    )  # y·gap keeps d/dy right at 0


class Poisson(BuiltIn):
    """Counts: a(η) = e^η."""

    PARTS: dict[str, Any] = dict(
        name="poisson",
        log_partition=jnp.exp,
        link="log",
        support=lambda y: y >= 0,
        support_text="zero or positive (for a response of either sign, use the gaussian family)",
        natural=jnp.log,
        deviance=_poisson_deviance,
        log_peak=poisson_peak,
        sampler=lambda rng, mean: rng.poisson(mean),
    )


_QUASI = {"dispersion": None, "log_peak": None, "sampler": None}


class QuasiPoisson(BuiltIn):
    """Poisson's mean and variance function, with the dispersion estimated. It has no likelihood."""

    PARTS: dict[str, Any] = Poisson.PARTS | _QUASI | {"name": "quasipoisson"}


class QuasiBinomial(BuiltIn):
    """The binomial mean and variance function, with the dispersion estimated.

    It has no likelihood.
    """

    PARTS: dict[str, Any] = Binomial.PARTS | _QUASI | {"name": "quasibinomial"}


_POSITIVE = {
    "link": "log",
    "dispersion": None,
    "domain": lambda eta: eta < 0,
    "start": -1.0,
    "support": lambda y: y > 0,
    "support_text": "positive (for a response with exact zeros, use the tweedie family)",
}


class Gamma(BuiltIn):
    """Positive responses with variance φμ²: a(η) = −log(−η)."""

    PARTS: dict[str, Any] = _POSITIVE | dict(
        name="gamma",
        log_partition=lambda eta: -jnp.log(-eta),
        natural=lambda mean: -1 / mean,
        deviance=lambda z, y, link: 2 * exp_remainder(log_positive(y) - link.log_mean(z)),
        log_peak=lambda y, dispersion: poisson_peak(1 / dispersion) - jnp.log(y * dispersion),
        sampler=lambda rng, mean, dispersion: rng.gamma(1 / dispersion, mean * dispersion),
    )


class InverseGaussian(BuiltIn):
    """Positive responses with variance φμ³: a(η) = −√(−2η)."""

    PARTS: dict[str, Any] = _POSITIVE | dict(
        name="inverse_gaussian",
        log_partition=lambda eta: -jnp.sqrt(-2 * eta),
        natural=lambda mean: -0.5 / mean**2,
        deviance=lambda z, y, link: (y * jnp.exp(-link.log_mean(z)) - 1) ** 2 / y,
        log_peak=lambda y, dispersion: -(LOG_TWO_PI + jnp.log(dispersion) + 3 * jnp.log(y)) / 2,
        sampler=lambda rng, mean, dispersion: rng.wald(mean, 1 / dispersion),
    )


def _finite(theta: Array) -> Array:
    return jnp.minimum(
        theta, 1e18
    )  # Poisson to the last digit, so that θ = ∞ needs no case of its own


def _negative_binomial_deviance(z: Array, y: Array, link: Link, theta: Array) -> Array:
    theta = _finite(theta)
    log_odds = link.log_mean(z) - jnp.log(theta)
    saturated_odds = log_positive(y) - jnp.log(theta)
    failures = theta * (softplus(log_odds) - jnp.where(y > 0, softplus(saturated_odds), 0))
    return 2 * (failures + y * (log_sigmoid(saturated_odds) - log_sigmoid(log_odds)))


def _negative_binomial_peak(y: Array, theta: Array) -> Array:
    theta = _finite(theta)
    return (
        poisson_peak(y)
        - jnp.log1p(y / theta) / 2
        + stirling_error(y + theta)
        - stirling_error(theta)
    )


def _negative_binomial_sample(rng: Generator, mean: np.ndarray, theta: float) -> np.ndarray:
    return rng.poisson(mean if np.isinf(theta) else rng.gamma(theta, mean / theta))


class NegativeBinomial(BuiltIn):
    """Counts with variance μ + μ²/θ: a(η) = −θ·log(1 − e^η). `theta=None` estimates θ."""

    PARTS: dict[str, Any] = Poisson.PARTS | dict(
        name="negative_binomial",
        log_partition=lambda eta, theta: -_finite(theta) * log1mexp(eta),
        domain=lambda eta: eta < 0,
        start=-1.0,
        natural=lambda mean, theta: -jnp.log1p(_finite(theta) / mean),
        deviance=_negative_binomial_deviance,
        log_peak=_negative_binomial_peak,
        sampler=_negative_binomial_sample,
    )

    def __init__(self, theta: Any = None) -> None:
        super().__init__(theta=check_parameter("theta", theta, lambda theta: theta > 0, "positive"))


@functools.cache
def _one_hot(n_classes: int) -> Callable[[Array], Array]:
    return lambda y: y == jnp.arange(n_classes, dtype=y.dtype)


def _multinomial_sample(rng: Generator, mean: np.ndarray) -> np.ndarray:
    return (mean.cumsum(axis=1)[:, :-1] < rng.random((len(mean), 1))).sum(axis=1)


class Multinomial(BuiltIn):
    """One label of K: a(η) = log Σ e^ηₖ. `n_classes` is needed by `solve` for a traced y."""

    PARTS: dict[str, Any] = dict(
        name="multinomial",
        log_partition=jax.nn.logsumexp,
        natural=lambda mean: jnp.log(mean) - jnp.log(mean).mean(),
        saturated=jnp.zeros_like,
        log_base=jnp.zeros_like,
        sampler=_multinomial_sample,
    )

    def __init__(self, n_classes: int | None = None) -> None:
        Family.__init__(self, statistic=_one_hot(n_classes) if n_classes else None, **self.PARTS)

    def __reduce__(self) -> tuple:
        return type(self), (len(self.statistic(jnp.zeros(()))) if self.parts.statistic else None,)
