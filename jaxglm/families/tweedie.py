"""The Tweedie family and its exact density."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.random import Generator

from jaxglm.families.builtin import BuiltIn, Gamma, InverseGaussian, check_parameter
from jaxglm.families.links import Link
from jaxglm.families.special import exp_remainder, log_positive, poisson_peak

TERMS = 64


def _exponents(power: Array) -> tuple[Array, Array]:
    """1 − p and 2 − p, moved off zero by less than rounding: every use has a finite limit there."""
    return jnp.where(power == 1, -1e-15, 1 - power), jnp.where(power == 2, 1e-15, 2 - power)


def _log_partition(eta: Array, power: Array) -> Array:
    # η and a(η) are both shifted to vanish at μ = 1, which removes the poles at powers 1 and 2.
    first, second = _exponents(power)
    return jnp.expm1(second * jnp.log1p(first * eta) / first) / second


def _natural(mean: Array, power: Array) -> Array:
    first, _ = _exponents(power)
    return jnp.where(mean > 0, jnp.expm1(first * jnp.log(mean)) / first, -jnp.inf)


def _deviance(z: Array, y: Array, link: Link, power: Array) -> Array:
    first, second = _exponents(power)
    log_y = log_positive(y)
    gap = link.log_mean(z) - log_y
    falling = exp_remainder(jnp.minimum(first * gap, jnp.where(y > 0, jnp.inf, 40))) / first
    between = exp_remainder(second * gap) / second - falling
    at_zero = jnp.exp(second * gap) / second - y * (falling + gap)  # the term in y keeps d/dy right
    return 2 * jnp.where(y > 0, jnp.exp(second * log_y) * between, at_zero)


def _compound_peak(y: Array, dispersion: Array, power: Array) -> Array:
    """log Σⱼ P(j claims)·p(y | j claims), at mean y > 0.

    The terms form a bell around j = rate. A wide bell is sampled at a stride, which the trapezium
    rule makes accurate, so the cost is the same for every y.
    """
    rate, shape = y ** (2 - power) / (dispersion * (2 - power)), (2 - power) / (power - 1)
    stride = jnp.maximum(jnp.floor(jnp.sqrt(rate * (power - 1)) / 2), 1)
    first = jnp.maximum(jnp.round(rate) - stride * (TERMS // 2 - 4), 1)
    claims = lax.stop_gradient(first + stride * jnp.arange(TERMS, dtype=y.dtype))
    terms = poisson_peak(claims) + poisson_peak(claims * shape) + jnp.log(claims)
    terms -= claims * (1 + shape) * exp_remainder(jnp.log(rate) - jnp.log(claims))
    return jax.nn.logsumexp(terms) + jnp.log(lax.stop_gradient(stride) * shape / y)


def _log_peak(y: Array, dispersion: Array, power: Array) -> Array:
    positive, compound = jnp.where(y > 0, y, 1), (power > 1) & (power < 2)
    peak = jnp.select(
        [compound, power == 1, power == 2, power == 3],
        [
            _compound_peak(positive, dispersion, jnp.where(compound, power, 1.5)),
            poisson_peak(positive / dispersion) - jnp.log(dispersion),
            Gamma.PARTS["log_peak"](positive, dispersion),
            InverseGaussian.PARTS["log_peak"](positive, dispersion),
        ],
        jnp.nan,
    )
    return jnp.where(y > 0, peak, 0)


def _sample(rng: Generator, mean: np.ndarray, dispersion: np.ndarray, power: float) -> np.ndarray:
    if power == 1:
        return dispersion * rng.poisson(mean / dispersion)
    if power in (2, 3):
        return (Gamma if power == 2 else InverseGaussian).PARTS["sampler"](rng, mean, dispersion)
    if power > 2:
        raise ValueError(
            f"A Tweedie model can be sampled at powers from 1 to 2, and at 3, but not at {power}."
        )
    claims = rng.poisson(mean ** (2 - power) / (dispersion * (2 - power)))
    return rng.gamma(
        claims * (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1)
    )


class Tweedie(BuiltIn):
    """Variance φμᵖ; for 1 < p < 2, a Poisson sum of gamma claims.

    `power=None` estimates p within (1, 2).
    """

    PARTS = dict(
        name="tweedie",
        log_partition=_log_partition,
        link="log",
        dispersion=None,
        ranges={"power": (1.0, 2.0)},
        support=lambda y, power: (y > 0) | ((y == 0) & (power is None or power < 2)),
        support_text="zero or positive, and positive for a power of 2 or more",
        natural=_natural,
        deviance=_deviance,
        log_peak=_log_peak,
        weights_scale_dispersion=True,
        pearson_in_likelihood=True,
        sampler=_sample,
    )

    def __init__(self, power: Any = None) -> None:
        rule = "1 or more (power 0 is the gaussian family)"
        super().__init__(
            power=check_parameter(
                "power", power, lambda power: (power >= 1) & (power < np.inf), rule
            )
        )
