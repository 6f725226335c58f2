"""Numerical stand-ins for the closed forms that a family or a link leaves out.

Each gives NaN where it fails.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxglm.linalg import solve_semidefinite

Function = Callable[[Array], Array]
MAX_STEPS = 400


class Plane(NamedTuple):
    """The linear rules that every mean of a vector family keeps, if there are any."""

    mean: Array
    spread: Array
    flat: Array  # columns: the directions with no variance, in standard deviations; else zeros

    @classmethod
    def of(cls, log_partition: Function, start: Array) -> Self:
        mean, variance = lax.stop_gradient(
            (jax.grad(log_partition)(start), jax.hessian(log_partition)(start))
        )
        # Scaled, so that a part of the statistic in small units does not look flat.
        spread = jnp.sqrt(jnp.where(jnp.diagonal(variance) > 0, jnp.diagonal(variance), 1))
        values, vectors = jnp.linalg.eigh(variance / jnp.outer(spread, spread))
        return cls(mean, spread, vectors * (values < 100 * jnp.finfo(start.dtype).eps * values[-1]))

    def misses(self, statistic: Array) -> Array:
        """Whether a statistic breaks a rule by more than rounding or a finite difference would."""
        gap = (statistic - self.mean) / self.spread
        along = (gap[:, None] * self.flat).sum(axis=0)
        return jnp.linalg.norm(along) > 1e-3 * (1 + jnp.linalg.norm(gap))


def _divide(jacobian: Array, residual: Array) -> Array:
    return solve_semidefinite(jacobian, residual) if residual.ndim else residual / jacobian


def _damped_newton(
    residual: Function, merit: Function, start: Array, negligible: Array | float, target: Array
) -> Array:
    """A root of `residual`, by steps that lower `merit`.

    A step that would gain under `negligible` is the last. The merit holds the term x·`target`,
    whose rounding remains where the merit itself cancels to zero.
    """
    eps = jnp.finfo(start.dtype).eps

    def iterate(state: tuple) -> tuple:
        x, fraction, _, count, gain = state
        value, error = merit(x), residual(x)
        step = -_divide(jax.jacfwd(residual)(x), error)
        trial = x + fraction * step
        rise = merit(trial) - value
        noise = 16 * eps * jnp.maximum(jnp.abs(value), jnp.abs(jnp.vdot(x, target)))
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
            # no finite root. Near a root, one step takes a gain of about √ε down to rounding.
            large = jnp.maximum(1e-4, 10 * jnp.sqrt(eps)) * (1 + jnp.abs(value))
            count = jnp.where(done & (count > 3) & (gain > large), 2 * MAX_STEPS, count)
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
    residual: Function, merit: Function, start: Array, negligible: Array | float, target: Array
) -> Array:
    return lax.custom_root(
        residual,
        start,
        lambda residual, start: _damped_newton(residual, merit, start, negligible, target),
        lambda linear, tangent: _divide(jax.jacfwd(linear)(tangent), tangent),
    )


def natural_parameter(
    log_partition: Function, mean: Array, start: Array, negligible: Array | float = 0.0
) -> Array:
    """The η at which ∇a(η) is `mean`."""

    def merit(eta: Array) -> Array:
        return log_partition(eta) - jnp.vdot(eta, mean)

    return _root(jax.grad(merit), merit, start, negligible, lax.stop_gradient(mean))


def conjugate(log_partition: Function, statistic: Array, start: Array) -> Array:
    """sup η·t − a(η), which for t on the edge of the support is approached and never reached."""
    scale = jnp.abs(jax.hessian(log_partition)(start)).sum()
    negligible = jnp.finfo(start.dtype).eps * lax.stop_gradient(scale)
    target = lax.stop_gradient(statistic)
    if start.ndim:
        eta = _on_the_plane(log_partition, target, start, negligible)
    else:
        eta = natural_parameter(log_partition, target, start, negligible)
    eta = lax.stop_gradient(eta)
    return jnp.vdot(eta, statistic) - log_partition(eta)


def _on_the_plane(log_partition: Function, mean: Array, start: Array, negligible: Array) -> Array:
    """`natural_parameter` for a vector that may miss the plane of means by rounding.

    η would run off along the flat direction, so its part with the largest mean is held still.
    """
    plane = Plane.of(log_partition, start)
    flat = jnp.abs(plane.flat[:, 0]) > 1e-3
    held = flat & (jnp.arange(len(start)) == jnp.argmax(jnp.where(flat, jnp.abs(mean), -1)))

    def pinned(eta: Array) -> Array:
        spring = jnp.where(held, eta - start, 0)
        return log_partition(jnp.where(held, start, eta)) + jnp.vdot(spring, spring) / 2

    eta = natural_parameter(pinned, jnp.where(held, 0, mean), start, negligible)
    return jnp.where(plane.misses(mean), jnp.nan, eta)


def inverse(function: Function, value: Array) -> Array:
    """The z at which a monotonic function takes this value."""
    starts = jnp.array([0, 1, -1], value.dtype)
    slopes = jax.vmap(jax.grad(function))(starts)
    start = starts[jnp.argmax(jnp.isfinite(slopes) & (slopes != 0))]
    return _root(
        lambda z: function(z) - value,
        lambda z: jnp.abs(function(z) - value),
        start,
        0.0,
        jnp.zeros_like(start),
    )
