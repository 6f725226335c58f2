"""Links: functions from the linear predictor z to the mean μ."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from jaxglm.errors import unknown
from jaxglm.families.special import log1mexp, log_normal_cdfs, log_sigmoid, softplus

Function = Callable[[Array], Array]


def in_precision_of(value: Any, *args: Any) -> Any:
    """A function's result, no wider than its arguments: a NumPy constant makes float32 float64."""
    dtypes = [arg.dtype for arg in args if isinstance(arg, Array)]
    if dtypes and getattr(value, "dtype", None) == "float64":
        return value.astype("float32") if jnp.result_type(*dtypes) == "float32" else value
    return value


@dataclass(frozen=True)
class _OwnMean:
    """A user's link. Those of one function are equal, so they share compiled programs."""

    function: Function

    def __call__(self, z: Array) -> Array:
        return in_precision_of(self.function(z), z)


@dataclass(frozen=True)
class Link:
    """μ(z), with optional closed forms for its inverse, for log μ and for log(1 − μ)."""

    name: str
    mean: Function
    predictor: Function | None = None
    stable_log_mean: Function | None = None
    stable_log_complement: Function | None = None

    @property
    def kind(self) -> str:
        """Which built-in link this is, whatever it is called; or "custom"."""
        return self.name if LINKS.get(self.name) == self else "custom"

    def log_mean(self, z: Array) -> Array:
        return self.stable_log_mean(z) if self.stable_log_mean else jnp.log(self.mean(z))

    def log_complement(self, z: Array) -> Array:
        return (
            self.stable_log_complement(z)
            if self.stable_log_complement
            else log1mexp(self.log_mean(z))
        )

    def __reduce__(self) -> tuple:
        if self.kind != "custom":
            return as_link, (self.name,)
        return Link, tuple(vars(self).values())


def _log_with_exponential_tail(log_mean: Function, z: Array, second_order: float) -> Array:
    """log μ for a mean that is eᶻ(1 − eᶻ/2 + …) far to the left, where it would underflow."""
    far = z < -12
    tail = jnp.exp(jnp.where(far, z, 0))
    return jnp.where(far, z - tail / 2 + second_order * tail**2, log_mean(jnp.where(far, 0, z)))


def _hazard(z: Array) -> Array:
    return jnp.exp(jnp.minimum(z, 40))  # kept finite, as is its square, so that 0 × log(1 − μ) is 0


_NAMED = [
    Link("identity", lambda z: z, lambda mean: mean),
    Link("log", jnp.exp, jnp.log, lambda z: z),
    Link(
        "logit",
        lambda z: jnp.exp(log_sigmoid(z)),
        lambda mean: jnp.log(mean) - jnp.log1p(-mean),
        log_sigmoid,
        lambda z: -softplus(z),
    ),
    Link(
        "probit",
        lambda z: jnp.exp(log_normal_cdfs(z)[0]),
        ndtri,
        lambda z: log_normal_cdfs(z)[0],
        lambda z: log_normal_cdfs(z)[1],
    ),
    Link(
        "cloglog",
        lambda z: -jnp.expm1(-_hazard(z)),
        lambda mean: jnp.log(-jnp.log1p(-mean)),
        lambda z: _log_with_exponential_tail(lambda z: log1mexp(-_hazard(z)), z, 1 / 24),
        lambda z: -_hazard(z),
    ),
    Link(
        "cauchit",
        lambda z: jnp.arctan2(1, -z) / math.pi,
        lambda mean: -1 / jnp.tan(math.pi * mean),
        None,
        lambda z: jnp.log(jnp.arctan2(1, z) / math.pi),
    ),
    Link("inverse", lambda z: 1 / z, lambda mean: 1 / mean, lambda z: -jnp.log(z)),
    Link("inverse_squared", lambda z: z**-0.5, lambda mean: mean**-2.0, lambda z: -jnp.log(z) / 2),
    Link("sqrt", lambda z: z * z, jnp.sqrt, lambda z: 2 * jnp.log(z)),
    Link(
        "softplus",
        softplus,
        lambda mean: mean + log1mexp(-mean),
        lambda z: _log_with_exponential_tail(lambda z: jnp.log(softplus(z)), z, 5 / 24),
    ),
]
LINKS = {link.name: link for link in _NAMED}


def as_link(link: str | Function | Link) -> Link:
    """The link with this name, or the one that this function defines."""
    if isinstance(link, Link):
        return link
    if callable(link):
        return Link("custom", _OwnMean(link))
    if not isinstance(link, str):
        raise TypeError(
            "link must be a name or a JAX function from the linear predictor to the mean, not "
            f"{link!r}."
        )
    if link.lower() not in LINKS:
        raise unknown("link", link, LINKS)
    return LINKS[link.lower()]
