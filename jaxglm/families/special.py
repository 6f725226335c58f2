"""Elementary functions that keep their digits, and those of their first two derivatives, in the tails.

Each branch of a `where` gets a harmless argument when it is not taken, or its NaN would leak into the derivative.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

LOG_TWO_PI = math.log(2 * math.pi)


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def _softplus_excess(x: Array) -> Array:
    return jnp.log1p(jnp.exp(jnp.where(x > 0, -x, x)))


def softplus(x: Array) -> Array:
    """log(1 + eˣ). The second derivative of `jax.nn.softplus` is exactly zero from x = 17 in float32."""
    return jnp.where(x > 0, x, 0) + _softplus_excess(x)


def log_sigmoid(x: Array) -> Array:
    """−softplus(−x), sharing its exponential and logarithm with softplus(x)."""
    return jnp.where(x > 0, 0, x) - _softplus_excess(x)


def log1mexp(x: Array) -> Array:
    """log(1 − eˣ); NaN for x > 0."""
    near = x > -0.7
    return jnp.where(near, jnp.log(-jnp.expm1(jnp.where(near, x, -1))), jnp.log1p(-jnp.exp(jnp.where(near, -1, x))))


def exp_remainder(x: Array) -> Array:
    """eˣ − 1 − x."""
    small = jnp.abs(x) < 0.03
    near = jnp.where(small, x, 0)
    series = near * near * _polynomial(near, [1 / math.factorial(k) for k in range(2, 8)])
    return jnp.where(small, series, jnp.exp(x) - 1 - x)


def log_positive(x: Array) -> Array:
    """log x, and 0 at x = 0, for terms that are multiplied by x."""
    return jnp.log(jnp.where(x > 0, x, 1))


def log_normal_cdfs(x: Array) -> tuple[Array, Array]:
    """log Φ(x) and log Φ(−x), from one error function."""
    size = jnp.where(x > 0, x, -x)
    far = size > (20 if size.dtype == jnp.float64 else 7)
    inner, outer = jnp.where(far, 1, size), jnp.where(far, size, 20)
    mills = _polynomial(-1 / outer**2, [math.prod(range(1, 2 * k, 2)) for k in range(9)]) / outer
    lesser = jnp.log(jnp.where(far, mills, lax.erfc(inner / math.sqrt(2)) / 2))
    lesser -= jnp.where(far, (outer**2 + LOG_TWO_PI) / 2, 0)
    greater = jnp.log1p(-jnp.exp(lesser))
    return jnp.where(x > 0, greater, lesser), jnp.where(x > 0, lesser, greater)


def stirling_error(x: Array) -> Array:
    """log x! − log(√(2πx)·(x/e)ˣ), for x > 0. Far cheaper to differentiate twice than `lgamma`."""
    small = x < 8
    low = jnp.where(small, x, 1)
    high = jnp.where(small, x + 8, x)
    series = _polynomial((1 / high) ** 2, [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156])
    shrunk = math.prod((low + k) / (low + 8) for k in range(1, 8))
    return series / high + jnp.where(small, (low + 0.5) * jnp.log1p(8 / low) - 8 - jnp.log(shrunk), 0)


def poisson_peak(x: Array) -> Array:
    """log(xˣ·e⁻ˣ / x!): the log-probability of a Poisson count at its own mean."""
    positive = jnp.where(x > 0, x, 1)
    return jnp.where(x > 0, -(LOG_TWO_PI + jnp.log(positive)) / 2 - stirling_error(positive), 0)
