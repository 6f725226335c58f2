"""The inner solve for L1, groups and bounds: minimise a quadratic model plus the penalty.

It needs no pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxglm.penalty import Penalty
from jaxglm.solvers.curvature import factorize


class Quadratic(NamedTuple):
    """gradient·d + ½ d·times(d) + the penalty's kinks, where d = x − origin."""

    origin: Array
    gradient: Array
    times: Callable[[Array], Array]
    diagonal: Array
    penalty: Penalty

    def value(self, x: Array) -> Array:
        step = x - self.origin
        return step @ (self.gradient + self.times(step) / 2) + self.penalty.kink_change(
            self.origin, x
        )


class _Descent(NamedTuple):
    x: Array
    slope: Array
    last_x: Array
    last_slope: Array
    age: Array  # steps since the momentum was last dropped
    steepness: Array
    first: Array
    residual: Array
    taken: Array


def descend(
    problem: Quadratic, start: Array, reduction: float, limit: Any, enough: Any = 0
) -> tuple[Array, Array]:
    """Accelerated proximal gradient steps until the squared residual falls by `reduction`, or to
    `enough`.

    Gives the first residual too. A step is one product with the model, which for a batch is a
    matrix product.
    """
    metric = jnp.where(problem.diagonal > 0, problem.diagonal, 1)
    rounding = (4 * jnp.finfo(start.dtype).eps) ** 2 * (metric @ start**2)

    def step(s: _Descent) -> _Descent:
        momentum = s.age / (s.age + 3)
        ahead, slope = (
            s.x + momentum * (s.x - s.last_x),
            s.slope + momentum * (s.slope - s.last_slope),
        )
        steps = 1 / (s.steepness * metric)
        x = problem.penalty.prox(ahead - steps * slope, steps)
        new_slope, move = problem.gradient + problem.times(x - problem.origin), x - ahead
        length, curvature = metric @ move**2, move @ (new_slope - slope)
        fits = (curvature <= s.steepness * length) | (length <= rounding)
        residual = jnp.where(length <= rounding, 0, s.steepness**2 * length)
        uphill = (metric * move) @ (x - s.x) < 0
        first = jnp.where(s.first < 0, residual, s.first)
        moved = _Descent(
            x,
            new_slope,
            s.x,
            s.slope,
            (s.age + 1) * ~uphill,
            0.97 * s.steepness,
            first,
            residual,
            s.taken,
        )
        refused = s._replace(steepness=jnp.maximum(1.5 * s.steepness, curvature / length))
        return jax.tree.map(lambda a, b: jnp.where(fits, a, b), moved, refused)._replace(
            taken=s.taken + 1
        )

    slope, one = problem.gradient + problem.times(start - problem.origin), jnp.ones((), start.dtype)
    state = _Descent(start, slope, start, slope, 0 * one, one, -one, jnp.inf * one, jnp.array(0))
    state = lax.while_loop(
        lambda s: (s.taken < limit) & (s.residual > jnp.maximum(reduction * s.first, enough)),
        step,
        state,
    )
    return state.x, state.first


def approximate(problem: Quadratic, classes: int, enough: Array) -> Array:
    """A few digits of the minimiser, by descent on columns that are centred at the model's own
    weights.

    Left uncentred, p columns share a direction with the intercept that is up to p times steeper
    than any other.
    """
    penalty, shape = problem.penalty, (-1,) if classes == 1 else (-1, classes)
    first = jnp.arange(len(problem.origin) // classes) == 0
    border = problem.times(jnp.zeros_like(problem.origin).at[0].set(1))[::classes]
    loose = penalty.unpenalised[0] & (border[0] > 0)
    if penalty.lower is not None:
        loose &= jnp.isinf(penalty.lower[0]) & jnp.isinf(penalty.upper[0])
    center = jnp.where(loose & ~first, border / border[0], 0)

    def shear(step: Array) -> Array:
        return step - jnp.outer(first, center @ step.reshape(shape)).ravel()

    def pull_back(slope: Array) -> Array:
        return slope - jnp.outer(center, slope[:classes]).ravel()

    diagonal = problem.diagonal - jnp.outer(center**2, problem.diagonal[:classes]).ravel()
    centred = problem._replace(
        gradient=pull_back(problem.gradient),
        times=lambda step: pull_back(problem.times(shear(step))),
        diagonal=jnp.maximum(diagonal, 1e-3 * problem.diagonal),
    )
    x = descend(centred, problem.origin, 1e-3, 500, enough)[0]
    return jnp.where(
        jnp.repeat(first & loose, classes), problem.origin + shear(x - problem.origin), x
    )


def _face_step(problem: Quadratic, matrix: Array, x: Array) -> Array:
    """A Newton step among the coefficients that are free at x, stopped or clipped where one would
    leave the face.
    """
    penalty = problem.penalty
    lower = jnp.full_like(x, -jnp.inf) if penalty.lower is None else penalty.lower
    upper = jnp.full_like(x, jnp.inf) if penalty.upper is None else penalty.upper
    if penalty.groups is not None:
        matrix = matrix + jax.jacfwd(penalty.kink_gradient)(x)
    elif penalty.lasso is not None:
        lower = jnp.where((penalty.lasso > 0) & (x > 0), jnp.maximum(lower, 0), lower)
        upper = jnp.where((penalty.lasso > 0) & (x < 0), jnp.minimum(upper, 0), upper)
    slope = problem.gradient + problem.times(x - problem.origin) + penalty.kink_gradient(x)
    # With more free coefficients than rows, the lasso slopes along a flat direction. The step
    # follows it to an edge.
    step = -factorize(
        matrix, ~penalty.free(x), True if penalty.lasso is None else penalty.lasso == 0
    ).solve(slope)
    room = jnp.where(step == 0, jnp.inf, (jnp.where(step > 0, upper, lower) - x) / step).min()
    fractions = jnp.append(
        jnp.array([0, 1, 0.5, 0.2, 0.05], x.dtype), jnp.minimum(room * (1 + 1e-6), 1)
    )
    candidates = jnp.clip(x + fractions[:, None] * jnp.nan_to_num(step), lower, upper)
    return candidates[jnp.nanargmin(jax.vmap(problem.value)(candidates))]


def solve_exactly(problem: Quadratic, matrix: Array) -> Array:
    """Alternate descent, which finds the face, with Newton steps on it, which do not mind ill
    conditioning.
    """
    reduction = jnp.finfo(matrix.dtype).eps ** 0.75

    def alternate(state: tuple) -> tuple:
        x, first, last, count, shrank = state
        # While the face shrinks there is no descent, which would only bring back the coefficients
        # that have just left.
        x, residual = descend(problem, x, 1e-4, jnp.where(shrank, 0, 25))
        new, free = _face_step(problem, matrix, x), problem.penalty.free
        first, residual = jnp.where(count == 0, residual, first), jnp.where(shrank, last, residual)
        return new, first, residual, count + 1, free(new).sum() < free(x).sum()

    def unfinished(state: tuple) -> Array:
        _, first, residual, count, _ = state
        return (count < 60) & (residual > reduction * first)

    one = jnp.ones((), matrix.dtype)
    return lax.while_loop(unfinished, alternate, (problem.origin, one, one, 0, False))[0]
