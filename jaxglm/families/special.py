"""Elementary functions that keep their digits, and those of their first two derivatives, in the
tails.

Each branch of a `where` gets a harmless argument when it is not taken, or its NaN would leak into
the derivative.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

LOG_TWO_PI = math.log(2 * math.pi)


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def _log_of_ratio(above: Array, below: Array, doublings: Array) -> Array:
    """log(2^doublings · (1 + s)/(1 − s)), for s = above/below within ±0.172."""
    s = above / below
    return s * _polynomial(s * s, [2 / k for k in range(1, 23, 2)]) + doublings * math.log(2)


# JAX 0.10 takes float64 logarithms one at a time on a CPU. These two are plain arithmetic, which it
# vectorises.
@jax.custom_jvp
def _log(x: Array) -> Array:
    """For x from 1e-307 to 1e307."""
    if x.dtype != jnp.float64:
        return jnp.log(x)
    bits = lax.bitcast_convert_type(x, jnp.int64)
    doublings = (
        bits - 0x3FE6A09E667F3BCD
    ) >> 52  # the bits of √½, so that the rest lies from √½ to √2
    # A product, not more bit work: JAX may inline this function and differentiate its body.
    rest = x * lax.bitcast_convert_type((1023 - doublings) << 52, x.dtype)
    return _log_of_ratio(rest - 1, rest + 1, doublings.astype(jnp.int32).astype(x.dtype))


@jax.custom_jvp
def _log1p(x: Array) -> Array:
    """For x from 0 to 1."""
    if x.dtype != jnp.float64:
        return jnp.log1p(x)
    high = (x > math.sqrt(2) - 1).astype(x.dtype)
    return _log_of_ratio(x - high, x + 2 + high, high)


_log.defjvps(lambda tangent, _, x: tangent / x)
_log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


def _softplus_excess(x: Array) -> Array:
    return _log1p(jnp.exp(jnp.where(x > 0, -x, x)))


def softplus(x: Array) -> Array:
    """log(1 + eˣ). The second derivative of `jax.nn.softplus` is exactly zero from x = 17 in
    float32.
    """
    return jnp.where(x > 0, x, 0) + _softplus_excess(x)


def log_sigmoid(x: Array) -> Array:
    """−softplus(−x), sharing its exponential and logarithm with softplus(x)."""
    return jnp.where(x > 0, 0, x) - _softplus_excess(x)


def log1mexp(x: Array) -> Array:
    """log(1 − eˣ); NaN for x > 0."""
    near = x > -0.7
    return jnp.where(
        near,
        jnp.log(-jnp.expm1(jnp.where(near, x, -1))),
        jnp.log1p(-jnp.exp(jnp.where(near, -1, x))),
    )


@jax.custom_jvp
def exp_remainder(x: Array) -> Array:
    """eˣ − 1 − x."""
    small = jnp.abs(x) < 0.03
    near = jnp.where(small, x, 0)
    series = near * near * _polynomial(near, [1 / math.factorial(k) for k in range(2, 8)])
    return jnp.where(small, series, jnp.exp(x) - 1 - x)


@jax.custom_jvp
def _expm1(x: Array) -> Array:
    return exp_remainder(x) + x


# Differentiating the series would treble the work, and `jnp.expm1` has a derivative of zero far to
# the left.
exp_remainder.defjvps(lambda tangent, _, x: tangent * _expm1(x))
_expm1.defjvps(lambda tangent, _, x: tangent * jnp.exp(x))


def log_positive(x: Array) -> Array:
    """log x, and 0 at x = 0, for terms that are multiplied by x."""
    return _log(jnp.where(x > 0, x, 1))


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
    series = _polynomial(
        (1 / high) ** 2, [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156]
    )
    shrunk = math.prod((low + k) / (low + 8) for k in range(1, 8))
    return series / high + jnp.where(small, (low + 0.5) * _log(1 + 8 / low) - 8 - _log(shrunk), 0)


def poisson_peak(x: Array) -> Array:
    """log(xˣ·e⁻ˣ / x!): the log-probability of a Poisson count at its own mean."""
    positive = jnp.where(x > 0, x, 1)
    return jnp.where(x > 0, -(LOG_TWO_PI + _log(positive)) / 2 - stirling_error(positive), 0)
