"""Working sets: under a lasso with many columns, solve on the few that matter, and check the rest."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxglm.compiling import program
from jaxglm.design.basis import Basis
from jaxglm.fitting.descent import null_of
from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.problem import Points, Problem
from jaxglm.inputs.penalties import PenaltyTerms
from jaxglm.objective import passes
from jaxglm.objective.lanes import over_lanes
from jaxglm.objective.sources import Memory
from jaxglm.penalty import Penalty
from jaxglm.solvers.status import Status


@program()
def excess(penalty: Penalty, coef: Any, sums: passes.Sums) -> Any:
    """How hard each coefficient pulls against its penalty, where 1 is the most it can hold; infinite if in use."""

    def one(penalty: Penalty, coef: Any, sums: passes.Sums) -> Any:
        pull = penalty.excess(coef, sums["gradient"] / sums["weight"] + penalty.smooth_gradient(coef))
        return jax.numpy.where(penalty._replace(lower=None).free(coef), np.inf, pull)

    return over_lanes(one, len(coef), penalty, coef, sums)


def restricted(problem: Problem, columns: np.ndarray) -> Problem:
    """The problem on these columns alone, in the same coordinates. They are sorted, and include any intercept."""
    source, terms = problem.source, problem.terms
    assert source.data is not None
    layout, first = source.layout, int(source.layout.intercept)
    data = source.data._replace(matrix=source.data.matrix.select(columns[first:] - first))
    layout = replace(layout, basis=Basis(*(values[columns] for values in layout.basis)))
    kept = PenaltyTerms(*(None if values is None else values[columns] for values in terms))
    if kept.groups is not None:
        kept = kept._replace(groups=np.unique(kept.groups, return_inverse=True)[1])
    moments = {fold: values[:, columns] for fold, values in problem.known_moments.items()}
    return replace(problem, source=Memory(data, layout), terms=kept, known_moments=moments)


def solve(
    problem: Problem, points: Points, start: np.ndarray, inner: Callable[[Problem, np.ndarray], Arrays]
) -> Arrays:
    task, penalty, classes = problem.task(points), problem.penalty(points), problem.classes
    n_columns = problem.size // classes
    cold = np.isnan(start[:, :1])
    coef = np.where(cold, null_of(task, n_columns).coef, start) if cold.any() else start
    coef = coef if penalty.lower is None else np.clip(coef, penalty.lower, penalty.upper)
    inside, n_iter = np.zeros(n_columns, bool), 0
    result: Arrays = {}
    while True:
        sums = task.total(passes.sums, coef, np.ones(points.size, bool))
        if not np.isfinite(sums["gradient"]).all():
            problem.check_finite()
        pulls = np.nan_to_num(np.asarray(excess(penalty, coef, sums)), nan=0, posinf=np.inf)
        pull = pulls.reshape(points.size, n_columns, classes).max(axis=(0, 2))
        in_use, violating = np.isinf(pull), (pull > 1) & ~inside
        if result and (not violating.any() or (result["status"] != Status.CONVERGED.code).all()):
            return result
        # The set grows slowly, and is filled to one of a few sizes with the columns that are nearest to entering.
        size = _size(in_use.sum() + min(violating.sum(), max(in_use.sum() // 3, 64)), inside.sum())
        inside = np.zeros(n_columns, bool)
        inside[np.argsort(-pull, kind="stable")[:size]] = True
        if (groups := problem.terms.groups) is not None:
            inside = np.isin(groups, groups[inside])
        chosen = np.repeat(inside, classes)
        result = inner(restricted(problem, np.flatnonzero(inside)), coef[:, chosen])
        for key in ("coef", "step", "aliased"):
            whole = np.zeros(coef.shape, result[key].dtype)
            whole[:, chosen] = result[key]
            result[key] = whole
        coef = result["coef"]
        n_iter = result["n_iter"] = n_iter + result["n_iter"]
        if inside.all():
            return result


def _size(needed: int, last: int) -> int:
    """A power of two, since each size is a new set of programs; and never less than the last."""
    return max(1 << int(needed - 1).bit_length(), 256, int(last))
