"""What a fit with aliased columns needs in order to tell which new rows it can predict.

An aliased column is a combination of the others on the training rows. On a row that breaks that
rule, the prediction would depend on which of the columns happened to be left out.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.plan import LARGEST_MATRIX
from jaxglm.fitting.problem import Points, Problem, put
from jaxglm.fitting.whitening import factors
from jaxglm.objective import passes
from jaxglm.objective.objective import Batch, Objective
from jaxglm.results import directions

PROBES = 2  # random blends of the rules; a row that breaks any rule breaks them too
ROUNDING = 4 * float(np.finfo(np.float32).eps)  # new rows may have been stored in float32
MARGIN = 3  # over the most by which a training row can break the rules


def _gram(objective: Objective) -> passes.Sums:
    def one(batch: Batch) -> passes.Sums:
        counts = jnp.sign(batch.weights)
        return {"gram": batch.x.gram(counts, objective.width, counts.dtype), "rows": counts.sum()}

    return passes.join(objective, objective.total(one, objective.block_rows(gram=True)))


def _squares(objective: Objective, probes: Array) -> Array:
    def one(batch: Batch) -> Array:
        return jnp.sign(batch.weights) @ jnp.square(
            jnp.stack(directions.shifts(objective, batch, probes))
        )

    return objective.total(one, objective.block_rows(PROBES))


def _rules(problem: Problem, points: Points, aliased: np.ndarray) -> Arrays:
    task = problem.task(points, without="y")
    sums = task.total(_gram)
    gram, n_rows = np.asarray(sums["gram"]), np.asarray(sums["rows"])[:, None]
    # Each rule gets a like share of a probe, whatever the units of its column.
    sizes = np.sqrt(np.diagonal(gram, axis1=1, axis2=2) / n_rows)
    moves = (aliased / np.where(sizes > 0, sizes, 1))[:, None]
    moves = moves * directions.blends(PROBES, aliased.shape[1])
    root, _ = factors(gram, aliased, detect=False)
    probes = directions.compensated(moves, gram, root)
    squares = np.asarray(task.total(_squares, probes.astype(problem.dtype)))
    slack = MARGIN * np.sqrt(squares[:, 0]) + ROUNDING * np.sqrt(squares[:, 1] / n_rows)
    basis = jax.tree.map(np.asarray, problem.basis(points))
    return {"aliases": basis.to_user(probes.mT).mT, "alias_slack": slack}


def describe(problem: Problem, points: Points, aliased: np.ndarray) -> Arrays:
    """For the (fits, columns) that are `aliased`: `aliases`, directions of the user's coefficients
    along which no training row moves by more than `alias_slack`. Nothing if there are none.
    """
    lanes, columns = np.flatnonzero(aliased.any(axis=1)), aliased.shape[1]
    if not len(lanes) or columns > LARGEST_MATRIX:
        return {}

    def rules(index: np.ndarray) -> Arrays:
        return _rules(problem, points.take(lanes[index]), aliased[lanes[index]])

    values: Arrays = {}
    found = problem.in_groups(rules, len(lanes), problem.width(len(lanes), 6 * columns**2))
    put(values, lanes, found, points.size)
    return values
