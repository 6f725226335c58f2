"""The sums that the solvers need.

Each is additive over rows, so pieces of the data can be summed anywhere.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxglm.design.blocks import scale_rows, symmetric
from jaxglm.design.products import both_ways, in_float32
from jaxglm.objective.objective import Batch, Objective

Sums = dict[str, Any]
# "dense" is the Hessian, and "arrow" the same around one huge categorical. "columns" is XᵀWX with
# one weight a row, even for a vector η. "stiffness" is the summed curvature alone, and "rows" that
# of each row.
Curvature = Literal["dense", "arrow", "columns", "diagonal", "stiffness", "rows"] | None


def batch_sums(
    objective: Objective,
    batch: Batch,
    coefs: list[Array],
    expected: Array | bool = True,
    curvature: Curvature = None,
    rough: bool = False,
    convex: bool = False,
    single: bool = False,
) -> Sums:
    """One block's share of `sums`, part by part."""
    batch = batch._replace(x=in_float32(batch.x)) if single else batch
    likelihood, z = objective.likelihood, batch.predictor(coefs)
    loss, slope = jax.vmap(likelihood.loss_and_slope)(z, batch.y)
    residual = batch.weigh(slope)
    sums = {
        "weight": batch.weights.sum(),
        "loss": batch.weigh(loss).sum(),
        "spread": batch.weigh(slope**2).sum(),
        "gradient": batch.x.rmatvec(residual),
    }
    if curvature is None:
        return sums
    h = _rounded(
        batch.weigh(
            _rounded(jax.vmap(likelihood.curvature, (0, 0, None))(z, batch.y, expected), 23)
        ),
        27,
    )
    if convex and not likelihood.shape:
        h = jnp.maximum(h, 0)
    sums["stiffness"] = jnp.atleast_2d(h.sum(axis=0))
    if curvature in ("dense", "columns"):
        h = jnp.trace(h, axis1=1, axis2=2) if likelihood.shape and curvature == "columns" else h
        sums["gram"] = batch.x.gram(h, objective.width, jnp.float32 if rough else h.dtype)
    elif curvature == "arrow":
        sums["rest"], sums["border"], sums["levels"] = batch.x.arrow(
            h, objective.design.last_factor, objective.width
        )
    elif curvature == "diagonal":
        h = jnp.diagonal(h, axis1=1, axis2=2) if likelihood.shape else h
        sums["first"], sums["second"] = batch.x.rmatvec(h), batch.x.squared().rmatvec(h)
    elif curvature == "rows":
        sums["rows"] = h
    return sums


def _rounded(h: Array, bits: int) -> Array:
    """Short weights add up exactly, which keeps an aliased column exactly aliased.

    Rounding before weighing too lets an integer weight take the same steps as repeated rows. A
    matrix is left alone, since rounding would bend its flat direction.
    """
    return h if h.ndim > 1 else lax.reduce_precision(h, jnp.finfo(h.dtype).nexp, bits)


def join(objective: Objective, sums: Sums) -> Sums:
    """Sums held part by part, as flat vectors and whole matrices."""
    design = objective.design
    vector = lambda pieces: design.join(pieces).ravel()  # noqa: E731
    joins: dict[str, Any] = dict(
        gradient=vector,
        first=vector,
        second=vector,
        gram=design.join_gram,
        rest=symmetric,
        border=jnp.hstack,
    )
    return {key: joins[key](value) if key in joins else value for key, value in sums.items()}


def sums(objective: Objective, coef: Array, expected: Array | bool = True, **request: Any) -> Sums:
    """Σw, Σw·loss, its gradient, Σw·slope² and the requested curvature, at these coefficients.

    `expected` asks for Fisher's curvature, `rough` for a float32 Gram matrix, and `convex` for no
    negative weights. `single` makes X·β and Xᵀr float32, where no matrix is asked for.
    """
    coefs, kind = objective.split(coef), request.get("curvature")
    size = objective.block_rows(
        math.prod(objective.likelihood.shape) if kind else 1,
        gram=kind in ("dense", "columns", "arrow"),
    )
    return join(
        objective,
        objective.total(
            lambda batch: batch_sums(objective, batch, coefs, expected, **request), size
        ),
    )


def with_products(objective: Objective) -> Callable[[Array], Sums]:
    """`sums` for rows that are few enough to be one block.

    It adds `times`, a float32 product with Fisher's matrix.
    """
    batch, design = objective.whole(), objective.design
    x = replace(objective, rows=replace(objective.rows, dtype=jnp.float32)).whole().x
    both = both_ways(x)

    def at(coef: Array) -> Sums:
        sums = join(
            objective, batch_sums(objective, batch, objective.split(coef), curvature="rows")
        )
        unit = jnp.abs(sums["rows"]).max()  # the curvature may be beyond float32's range
        h = (sums.pop("rows") / unit).astype(jnp.float32)

        def times(vector: Array) -> Array:
            z = both.matvec(objective.split(vector.astype(h.dtype)))
            return (
                unit
                * design.join(
                    both.rmatvec(h * z if h.ndim == 1 else (h * z[:, None]).sum(axis=-1))
                ).ravel()
            )

        second = x.squared().rmatvec(h if h.ndim == 1 else jnp.diagonal(h, axis1=1, axis2=2))
        return sums | {"times": times, "second": unit * design.join(second).ravel()}

    return at


def slopes(objective: Objective, coef: Array) -> Array:
    """Each row's weight times the slope of its loss."""
    coefs, loss_and_slope = objective.split(coef), jax.vmap(objective.likelihood.loss_and_slope)
    return objective.each(
        lambda batch: batch.weigh(loss_and_slope(batch.predictor(coefs), batch.y)[1]),
        objective.block_rows(),
    )


def gradient(objective: Objective) -> Sums:
    """Σw and the gradient, from a column of `slopes`. That is half the work of `sums`."""

    def one(batch: Batch) -> Sums:
        counts = jnp.sign(batch.weights)
        return {
            "weight": batch.weights.sum(),
            "gradient": batch.x.rmatvec(scale_rows(counts, batch.columns["slopes"])),
        }

    return join(objective, objective.total(one))


def softened(objective: Objective, coef: Array, earlier: Array) -> Sums:
    """The weight of the rows whose curvature is under a quarter of what it was at the `earlier`
    coefficients.
    """
    both, curvature = (
        (objective.split(coef), objective.split(earlier)),
        objective.likelihood.information,
    )

    def one(batch: Batch) -> Sums:
        now, before = (jax.vmap(curvature)(batch.predictor(coefs)) for coefs in both)
        return {"weight": batch.weigh(~(4 * now >= before)).sum()}

    return objective.total(one)


def further_out(objective: Objective, coef: Array, step: Array) -> Sums:
    """The weight of the rows whose curvature halved in the `step` that led here, in any class,
    and how much their loss would rise in four more such steps.
    """
    likelihood = objective.likelihood
    places = [objective.split(coef + steps * step) for steps in (-1, 0, 4)]

    def curvature(z: Array) -> Array:
        return jnp.diagonal(jnp.atleast_2d(likelihood.information(z)))

    def one(batch: Batch) -> Sums:
        before, now, ahead = map(batch.predictor, places)
        halved = (2 * jax.vmap(curvature)(now) < jax.vmap(curvature)(before)).any(axis=1)
        loss = jax.vmap(likelihood.loss)
        rise = jnp.where(halved, loss(ahead, batch.y) - loss(now, batch.y), 0)
        return {"softened": batch.weigh(halved).sum(), "rise": batch.weigh(rise).sum()}

    return objective.total(one, objective.block_rows(math.prod(likelihood.shape)))


def survey(objective: Objective) -> Sums:
    """The sums from which a starting point is made. They do not read X."""

    def one(batch: Batch) -> Sums:
        sums = {
            "weight": batch.weights.sum(),
            "statistic": batch.weigh(jax.vmap(objective.likelihood.family.statistic)(batch.y)).sum(
                axis=0
            ),
        }
        if (offset := batch.columns.get("offset")) is not None:
            sums |= {
                "offset": batch.weigh(offset).sum(axis=0),
                "exposure": batch.weigh(jnp.exp(offset)).sum(axis=0),
            }
        return sums

    return objective.total(one)


def moments(objective: Objective) -> Sums:
    """Σw, and each column's Σw·x and Σw·x²."""

    def one(batch: Batch) -> Sums:
        x, weights = batch.x, batch.weights
        return {
            "weight": weights.sum(),
            "first": x.rmatvec(weights),
            "second": x.squared().rmatvec(weights),
        }

    return join(objective, objective.total(one))
