"""A whole second-order fit as one compiled loop, and its derivative."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxglm.objective import passes
from jaxglm.objective.lanes import LANES
from jaxglm.objective.objective import Batch, Objective
from jaxglm.penalty import Penalty
from jaxglm.solvers import newton
from jaxglm.solvers.curvature import DenseModel, DiagonalModel, Model, ProductModel, factorize
from jaxglm.solvers.start import null_model, pinned
from jaxglm.solvers.status import Status

LARGEST_HESSIAN = 2048
MEMORY = 8


def _needs_no_matrix(objective: Objective) -> bool:
    return objective.design.width * math.prod(objective.likelihood.shape) > LARGEST_HESSIAN


def minimise(
    objective: Objective,
    start: Array,
    penalty: Penalty,
    tol: Array,
    max_iter: Array,
    stragglers: Any = None,
    history: int = 0,
    products: bool = False,
) -> dict[str, Any]:
    """Newton's method with a new Hessian on every pass. A `start` of NaN means the intercept alone.

    A batch stops when only this many `stragglers` are still running, so that they hold up nothing.
    With `products`, the Hessian is multiplied by and never formed.
    """
    design, diagonal = objective.design, _needs_no_matrix(objective) and not products
    null = null_model(
        objective.likelihood, passes.survey(objective), design.width, design.intercept
    )
    settings = newton.Settings(tol, max_iter, exact=not (diagonal or products), fresh=not diagonal)
    held = pinned(null.flat, penalty.unpenalised)
    with_products = passes.with_products(objective) if products else None

    def iterate(state: newton.State) -> newton.State:
        model: Model
        if with_products is not None:
            model = ProductModel.build(sums := with_products(state.trial), penalty)
        elif diagonal:
            sums = passes.sums(objective, state.trial, curvature="diagonal")
            model = DiagonalModel.build(sums, penalty, design.intercept)
        else:
            sums = passes.sums(
                objective, state.trial, state.expected, curvature="dense", convex=not penalty.smooth
            )
            model = DenseModel.build(
                sums, penalty, held, state.aliased, state.expected & jnp.isinf(state.value)
            )
        return newton.update(state, sums, model, penalty, null, settings)

    def unfinished(state: newton.State) -> Array:
        running = state.status == Status.RUNNING.code
        return (
            running
            if objective.width == 1
            else lax.psum(running.astype(jnp.int32), LANES) > stragglers.value
        )

    coef = penalty.project(jnp.where(jnp.isnan(start[0]), null.coef, start))
    state = newton.init(coef, MEMORY if diagonal else 0, history)
    return newton.outcome(lax.while_loop(unfinished, iterate, state), null)


def loss(objective: Objective, coef: Array) -> Array:
    """The mean loss, in a form that can be differentiated with respect to anything, a weight of
    zero included.
    """
    coefs, row_loss = objective.split(coef), jax.vmap(objective.likelihood.loss)

    def one(batch: Batch) -> tuple[Array, Array]:
        z = batch.predictor(coefs)
        usable = (batch.weights != 0) | jnp.isfinite(row_loss(z, batch.y))
        stand_in = jnp.argmax(
            usable
        )  # a row whose loss overflows borrows another's, so that no NaN flows back
        z, y = (
            jnp.where(usable.reshape(-1, *[1] * (a.ndim - 1)), a, a[stand_in]) for a in (z, batch.y)
        )
        return batch.weights @ jnp.where(usable, row_loss(z, y), 0), batch.weights.sum()

    total, weight = objective.total(one, objective.rows.capacity)
    return total / weight


def differentiable(objective: Objective, penalty: Penalty, optimum: Array, aliased: Array) -> Array:
    """The optimum, with the derivatives that the implicit function theorem gives it on its face of
    the penalty.
    """
    free = penalty.free(optimum) & ~aliased

    def condition(coef: Array) -> Array:
        gradient = (
            jax.grad(loss, 1)(objective, coef)
            + penalty.smooth_gradient(coef)
            + penalty.kink_gradient(coef)
        )
        # A coefficient that is not free stays at zero or follows its bound.
        anchor = optimum
        if penalty.lower is not None:
            anchor = jnp.where(optimum <= penalty.lower, penalty.lower, anchor)
            anchor = jnp.where(optimum >= penalty.upper, penalty.upper, anchor)
        return jnp.where(free, gradient, coef - anchor)

    def divide(linear: Any, tangent: Array) -> Array:
        held = jnp.where(free, 0, tangent)
        rest = jnp.where(free, tangent - linear(held), 0)

        def hessian(vector: Array) -> Array:
            return jnp.where(free, linear(jnp.where(free, vector, 0)), vector)

        if _needs_no_matrix(objective):
            return (
                held
                + jax.scipy.sparse.linalg.cg(hessian, rest, tol=jnp.finfo(rest.dtype).eps ** 0.7)[0]
            )
        matrix = lax.stop_gradient(
            lax.map(hessian, jnp.eye(len(rest), dtype=rest.dtype), batch_size=64)
        )
        factor = factorize(matrix, ~free)
        return held + lax.custom_linear_solve(
            hessian, rest, lambda _, b: factor.solve(b), symmetric=True
        )

    return lax.custom_root(condition, optimum, lambda _, optimum: optimum, divide)
