"""Numerical stand-ins for the closed forms that a family or a link leaves out.

Each gives NaN where it fails.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxglm.linalg import solve_semidefinite

Function = Callable[[Array], Array]
MAX_STEPS = 400


def _divide(jacobian: Array, residual: Array) -> Array:
    return solve_semidefinite(jacobian, residual) if residual.ndim else residual / jacobian


def _damped_newton(
    residual: Function, merit: Function, start: Array, negligible: Array | float
) -> Array:
    """A root of `residual`, by steps that lower `merit`.

    A step that would gain under `negligible` is the last.
    """
    eps = jnp.finfo(start.dtype).eps

    def iterate(state: tuple) -> tuple:
        x, fraction, _, count, gain = state
        value, error = merit(x), residual(x)
        step = -_divide(jax.jacfwd(residual)(x), error)
        trial = x + fraction * step
        rise, noise = merit(trial) - value, 16 * eps * jnp.abs(value)
        better = (rise < -noise) | (
            (rise <= noise) & (jnp.abs(residual(trial)).sum() < jnp.abs(error).sum())
        )
        settled = jnp.all(jnp.abs(step) <= 8 * eps * jnp.abs(x)) | jnp.all(error == 0)
        at_rounding = ~better & jnp.all(
            jnp.abs(step) <= jnp.sqrt(eps) * jnp.maximum(jnp.abs(x), jnp.abs(start) + 1)
        )
        done = (
            settled
            | (at_rounding & jnp.isfinite(rise))
            | (jnp.abs(jnp.vdot(error, step)) < negligible)
        )
        done |= ~better & (
            jnp.abs(jnp.vdot(error, step)) < 256 * negligible * jnp.abs(x).sum()
        )  # lost in rounding
        if x.ndim:
            # Gains that were still large when they ceased were cut off by rounding, on the way to
            # no finite root.
            count = jnp.where(
                done & (count > 3) & (gain > 1e-4 * (1 + jnp.abs(value))), 2 * MAX_STEPS, count
            )
        grown = jnp.minimum(8 * fraction, 1)
        return (
            jnp.where(better, trial, x),
            jnp.where(better, grown, fraction / 4),
            done,
            count + 1,
            jnp.where(better, -rise, gain),
        )

    state = (
        start,
        jnp.ones((), start.dtype),
        jnp.array(False),
        jnp.array(0),
        jnp.zeros((), start.dtype),
    )
    x, _, done, count, _ = lax.while_loop(
        lambda state: ~state[2] & (state[3] < MAX_STEPS), iterate, state
    )
    return jnp.where(done & (count <= MAX_STEPS) & jnp.isfinite(x), x, jnp.nan)


def _root(
    residual: Function, merit: Function, start: Array, negligible: Array | float = 0.0
) -> Array:
    return lax.custom_root(
        residual,
        start,
        lambda residual, start: _damped_newton(residual, merit, start, negligible),
        lambda linear, tangent: _divide(jax.jacfwd(linear)(tangent), tangent),
    )


def natural_parameter(
    log_partition: Function, mean: Array, start: Array, negligible: Array | float = 0.0
) -> Array:
    """The η at which ∇a(η) is `mean`."""

    def merit(eta: Array) -> Array:
        return log_partition(eta) - jnp.vdot(eta, mean)

    return _root(jax.grad(merit), merit, start, negligible)


def conjugate(log_partition: Function, statistic: Array, start: Array) -> Array:
    """sup η·t − a(η), which for t on the edge of the support is approached and never reached."""
    scale = jnp.abs(jax.hessian(log_partition)(start)).sum()
    negligible = jnp.finfo(start.dtype).eps * lax.stop_gradient(scale)
    eta = lax.stop_gradient(
        natural_parameter(log_partition, lax.stop_gradient(statistic), start, negligible)
    )
    return jnp.vdot(eta, statistic) - log_partition(eta)


def inverse(function: Function, value: Array) -> Array:
    """The z at which a monotonic function takes this value."""
    starts = jnp.array([0, 1, -1], value.dtype)
    slopes = jax.vmap(jax.grad(function))(starts)
    start = starts[jnp.argmax(jnp.isfinite(slopes) & (slopes != 0))]
    return _root(lambda z: function(z) - value, lambda z: jnp.abs(function(z) - value), start)
