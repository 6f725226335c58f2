"""The limit that a separated fit tends to.

Along some directions the loss falls for ever, and the rows, or classes of a row, that move along
them end up predicted perfectly. Their curvature vanishes, so they tell nothing more. What remains
is an ordinary fit, in which those directions are the null space: a coefficient with a share in it
is infinite. Holding one coefficient for each direction gives every statistic its limiting value.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.problem import Points, Problem, Task, put
from jaxglm.fitting.whitening import factors
from jaxglm.objective import passes, statistics
from jaxglm.objective.objective import Batch, Objective
from jaxglm.results import directions
from jaxglm.solvers.start import pinned
from jaxglm.solvers.status import Status

LARGEST_LIMIT = 4096  # coefficients; each step towards the limit factorises a matrix of this size
# Beyond this many coefficients in one row, a Gram matrix costs far more than the fit itself did,
# unless the rows are few enough to keep it within so many products.
WIDEST_ROW = 256
MOST_PRODUCTS = 4e9
VANISHED = {"float64": 1e-7, "float32": 1e-3}  # of an average row's curvature
# The gain that may be left, as a share of that. In cloglog's tail a row's curvature is hundreds of
# times its loss.
SPENT = {"float64": 1e-4, "float32": 1e-2}
DAMPING = 0.01  # of that gain; it stops what has vanished from running on into rounding error
MAX_STEPS = 100


class Limit(NamedTuple):
    """In the design's coordinates. Everything is zero for a fit that is not a limit."""

    held: np.ndarray  # a coefficient for each direction in which the fit runs off
    floor: np.ndarray  # the weighted curvature below which a row's has vanished
    probe: np.ndarray  # a blend of those directions


def _informative(objective: Objective, batch: Batch, coef: Array, floor: Array) -> Array:
    """Which (rows, classes) still have curvature."""
    likelihood = objective.likelihood
    curvature = batch.weigh(
        jax.vmap(likelihood.information)(batch.predictor(objective.split(coef)))
    )
    counts = batch.weights[:, None] > 0
    if likelihood.shape:
        return counts & (jnp.diagonal(curvature, axis1=1, axis2=2) > floor)
    informative = curvature > floor
    if likelihood.family.parts.natural is not None:
        # A response that a finite predictor reaches keeps its hold, however small its mean.
        statistic = jax.vmap(likelihood.family.statistic)(batch.y)
        informative |= jnp.isfinite(jax.vmap(likelihood.predictor)(statistic))
    return counts & informative[:, None]


def set_aside(objective: Objective, batch: Batch, coef: Array, limit: Limit) -> Array:
    """Which (rows, classes) the limit predicts perfectly, rather than just very well."""
    probe = jnp.asarray(limit.probe).reshape(objective.design.width, -1).T
    shift, size = directions.shifts(objective, batch, probe)
    moves = (jnp.abs(shift) > directions.NEGLIGIBLE[shift.dtype.name] * size).any(axis=1)
    vanished = ~_informative(objective, batch, coef, jnp.asarray(limit.floor))
    return vanished & (moves & (batch.weights > 0))[:, None]


def _count_set_aside(objective: Objective, coef: Array, limit: Limit) -> passes.Sums:
    def one(batch: Batch) -> passes.Sums:
        aside = set_aside(objective, batch, coef, limit)
        return {"set_aside": statistics.repeats(batch) @ aside.all(axis=1), "vanished": aside.sum()}

    return objective.total(one, objective.block_rows(len(coef) // objective.design.width))


def _remaining_gram(objective: Objective, coef: Array, floor: Array, flat: Array) -> passes.Sums:
    """With a weight of 1 for whatever has curvature, so that its rank is plain to see."""

    def one(batch: Batch) -> passes.Sums:
        kept = _informative(objective, batch, coef, floor).astype(coef.dtype)
        weights = kept[:, 0]
        if objective.likelihood.shape:
            along = kept * flat
            length = (along**2).sum(axis=1)[:, None, None]
            shared = along[:, :, None] * along[:, None] / jnp.where(length > 0, length, 1)
            # One class alone has nothing to be compared with, which rounding must not hide.
            weights = jax.vmap(jnp.diag)(kept) - shared
            weights = jnp.where(jnp.abs(weights) > 8 * jnp.finfo(coef.dtype).eps, weights, 0)
        return {"gram": batch.x.gram(weights, objective.width, coef.dtype)}

    return passes.join(objective, objective.total(one, objective.block_rows(gram=True)))


def _approach(task: Task, coef: np.ndarray, held: np.ndarray, floor: np.ndarray) -> Arrays:
    """Take Newton steps until whatever is running off has lost its curvature."""
    count, size = coef.shape
    fisher = np.ones(count, bool)
    spent = SPENT[coef.dtype.name] * floor
    damping = DAMPING * spent[:, None, None] * np.eye(size, dtype=coef.dtype)
    rounding = np.finfo(coef.dtype).eps ** 0.6
    step, loss, arrived = np.zeros_like(coef), np.full(count, np.inf), np.zeros(count, bool)
    for _ in range(MAX_STEPS):
        found = task.total(passes.sums, coef + step, fisher, curvature="dense")
        sums = {key: np.asarray(values) for key, values in found.items()}
        accepted = ~arrived & (sums["loss"] <= loss + rounding * (np.abs(loss) + floor))
        coef = np.where(accepted[:, None], coef + step, coef)
        loss = np.where(accepted, sums["loss"], loss)
        root, _ = factors(sums["gram"] + damping, held, detect=False)
        with np.errstate(all="ignore"):  # a rejected trial may have overflowed
            white = root @ sums["gradient"][..., None]
            step = np.where(accepted[:, None], -(root.mT @ white)[..., 0], step / 2)
            arrived |= accepted & ((white**2).sum(axis=(1, 2)) <= spent)
        if (arrived | ~np.isfinite(step).all(axis=1)).all():
            break
    return {"coef": coef, "loss": loss, "arrived": arrived}


def _null_space(gram: np.ndarray, root: np.ndarray, held: np.ndarray) -> np.ndarray:
    """A direction in the row of each held coefficient, with exact zeros for the finite ones."""
    found = directions.compensated(held[:, None] * np.eye(held.shape[1]), gram, root)
    shares = np.abs(found) * np.sqrt(np.abs(np.diagonal(gram, axis1=1, axis2=2)))[:, None]
    least = directions.NEGLIGIBLE[gram.dtype.name] * shares.max(axis=2, keepdims=True)
    return np.where(shares >= least, found, 0)


def _in_user_units(problem: Problem, points: Points, found: np.ndarray) -> np.ndarray:
    basis = jax.tree.map(lambda values: np.asarray(values)[..., None, :], problem.basis(points))
    by_column = found.reshape(*found.shape[:2], -1, problem.classes)
    user = basis.to_user(by_column)
    # The intercept's share is a sum over the centred columns, which may cancel.
    terms = basis._replace(center=-np.abs(basis.center)).to_user(np.abs(by_column))
    user[np.abs(user) <= directions.NEGLIGIBLE[np.dtype(problem.dtype).name] * terms] = 0
    return user.reshape(found.shape).astype(problem.dtype)


def _limits(problem: Problem, points: Points, results: Arrays) -> Arrays:
    task, flat, dtype = problem.task(points), results["flat"], problem.dtype
    stiffness = task.null(problem.size // problem.classes).stiffness
    row_weight = results["weight"] / problem.source.n_rows
    floor = (VANISHED[np.dtype(dtype).name] * stiffness * row_weight).astype(dtype)

    def gram_at(coef: np.ndarray, floor: np.ndarray) -> np.ndarray:
        return np.asarray(task.total(_remaining_gram, coef, floor, flat)["gram"])

    # So far out, the solver may have taken an infinite coefficient for an aliased one.
    reference = pinned(flat, np.ones(results["coef"].shape, bool))
    every_row = gram_at(results["coef"], np.full_like(floor, -np.inf))
    _, fixed = factors(every_row, reference, detect=True)
    aliased = fixed & ~reference
    end = _approach(task, results["coef"], fixed, floor)

    gram = gram_at(end["coef"], floor)
    root, held = factors(gram, fixed, detect=True)
    runaway = held & ~fixed
    found = _null_space(gram, root, runaway)
    probe = (directions.blends(1, problem.size) @ found)[:, 0].astype(dtype)
    limit = Limit(runaway, floor, probe)
    # Columns that a Gram matrix cannot tell apart, though the solver could, would seem infinite.
    resolved = (results["aliased"] | ~aliased).all(axis=1)
    # With nothing left to estimate, going further would only change arbitrary numbers.
    unmoved = held.all(axis=1, keepdims=True)
    return {
        "limiting": end["arrived"] & resolved & runaway.any(axis=1) & np.isfinite(probe).all(1),
        "coef": np.where(unmoved, results["coef"], end["coef"]),
        "loss": end["loss"],
        "value": end["loss"] / results["weight"],
        "aliased": np.where(unmoved, results["aliased"], aliased),
        "runaway": _in_user_units(problem, points, found),
        "limit_rank": (~held).sum(axis=1),
        **limit._asdict(),
        **task.total(_count_set_aside, end["coef"], limit),
    }


def _is_affordable(problem: Problem) -> bool:
    shape = problem.source.shape
    width = (shape.n_dense + shape.entries_per_row) * problem.classes
    width = max(problem.source.layout.devices.gather(float(width)))
    small = width <= WIDEST_ROW or problem.source.n_rows * width**2 <= MOST_PRODUCTS
    return small and problem.size <= LARGEST_LIMIT


def settle(
    problem: Problem, points: Points, results: Arrays
) -> tuple[Arrays, Limit | None, Arrays]:
    """The results with each unpenalised, separated fit at its limit; the limits; and for a record:

    - `limiting`: which fits those are;
    - `infinite`, (fits, P), and `runaway`, the (fits, directions, P) in which they run off;
    - `limit_rank`: how many coefficients the remaining rows determine;
    - `set_aside` and `vanished`: how many observations, and classes of a row, have dropped out.
    """
    separated = results["status"] == Status.SEPARATION.code
    lanes = np.flatnonzero(separated & (points.alpha == 0) & (points.fold < 0))
    if not len(lanes) or problem.terms.lower is not None or not _is_affordable(problem):
        return results, None, {}

    def limits(index: np.ndarray) -> Arrays:
        some = {key: results[key][lanes[index]] for key in ("coef", "aliased", "flat", "weight")}
        return _limits(problem, points.take(lanes[index]), some)

    found = problem.in_groups(limits, len(lanes), problem.width(len(lanes), 12 * problem.size**2))
    if not (limiting := found["limiting"]).any():
        return results, None, {}
    lanes = lanes[limiting]
    found = {key: values[limiting] for key, values in found.items()}
    found["infinite"] = found["runaway"].any(axis=1)
    # A fit with nothing left to estimate needs no directions, and it would have the most.
    count = (found["held"].sum(axis=1) * (found["limit_rank"] > 0)).max(initial=1)
    first = np.argsort(~found["held"], axis=1, kind="stable")[:, :count]
    found["runaway"] = np.take_along_axis(found["runaway"], first[..., None], axis=1)

    moved = {key: found.pop(key) for key in ("coef", "loss", "value", "aliased")}
    results = results | {key: np.array(results[key]) for key in moved}
    put(results, lanes, moved, points.size)
    values: Arrays = {}
    put(values, lanes, found, points.size)
    return results, Limit(*(values.pop(name) for name in Limit._fields)), values
