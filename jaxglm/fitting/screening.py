"""Working sets: under a wide lasso, solve on the few that matter, and check the rest."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxglm.compiling import program
from jaxglm.design.basis import Basis
from jaxglm.fitting.models import Relay
from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.problem import Points, Problem, Task
from jaxglm.inputs.penalties import PenaltyTerms
from jaxglm.objective import passes
from jaxglm.objective.lanes import over_lanes
from jaxglm.objective.sources import Memory
from jaxglm.penalty import Penalty
from jaxglm.solvers.status import Status

ROUGH_TOL = 0.05  # for a working set that is likely to change
FAR_DOWN = 100  # times below the alpha at which the first column enters


@program()
def excess(penalty: Penalty, coef: Any, sums: passes.Sums) -> Any:
    """How hard each coefficient pulls against its penalty, where 1 is the most it can hold;
    infinite if in use.
    """

    def one(penalty: Penalty, coef: Any, sums: passes.Sums) -> Any:
        pull = penalty.excess(
            coef, sums["gradient"] / sums["weight"] + penalty.smooth_gradient(coef)
        )
        return jax.numpy.where(penalty._replace(lower=None).free(coef), np.inf, pull)

    return over_lanes(one, len(coef), penalty, coef, sums)


@program()
def _strongest(penalty: Penalty, coef: Any, sums: passes.Sums) -> Any:
    """The most that any lane pulls on each coefficient, and whether all were finite.

    A failed lane hides no other.
    """
    pulls = excess.function(penalty, coef, sums)
    return jax.numpy.where(pulls > 0, pulls, 0).max(axis=0), jax.numpy.isfinite(
        sums["gradient"].sum()
    )


def restricted(problem: Problem, columns: np.ndarray) -> Problem:
    """The problem on these columns alone, in the same coordinates.

    They are sorted, and include any intercept.
    """
    source, terms = problem.source, problem.terms
    assert isinstance(source, Memory) and source.data is not None
    layout, first = source.layout, int(source.layout.intercept)
    data = source.data._replace(matrix=source.data.matrix.select(columns[first:] - first))
    layout = replace(layout, basis=Basis(*(values[columns] for values in layout.basis)))
    kept = PenaltyTerms(*(None if values is None else values[columns] for values in terms))
    if kept.groups is not None:
        kept = kept._replace(groups=np.unique(kept.groups, return_inverse=True)[1])
    moments = {fold: values[:, columns] for fold, values in problem.known_moments.items()}
    return replace(
        problem,
        source=Memory(data, layout, capacity=source.pieces[0].rows.capacity),
        terms=kept,
        known_moments=moments,
    )


def solve(
    problem: Problem,
    points: Points,
    start: np.ndarray,
    relay: Relay,
    inner: Callable[[Problem, Points, np.ndarray, float], Arrays],
) -> Arrays:
    """`inner` solves a restricted problem from a start, to a tolerance no tighter than the one
    given.
    """
    task, penalty, classes = problem.task(points), problem.penalty(points), problem.classes
    n_columns = problem.size // classes
    cold = np.isnan(start[:, :1])
    coef = np.where(cold, task.null(n_columns).coef, start) if cold.any() else start
    coef = coef if penalty.lower is None else np.clip(coef, penalty.lower, penalty.upper)

    def pulls(among: Task, columns: Any) -> np.ndarray:
        """On every column, at coefficients that are zero outside these ones."""
        assert isinstance(task.source, Memory)
        slopes = among.each(passes.slopes, coef[:, columns])
        sums = task.source.owning({"slopes": slopes}).total(passes.gradient, task.lanes)
        pull, finite = _strongest(penalty, coef, sums)
        if not finite:
            problem.check_finite()
        return np.asarray(pull).reshape(n_columns, classes).max(axis=1)

    # The last group's pulls are a good enough guess at this one's.
    if relay.lent and not cold.any():
        pull = relay.lent["lent_pull"]
    elif coef[:, classes * problem.schema.intercept :].any():
        pull = pulls(task, slice(None))
    else:
        pull = pulls(task._replace(source=task.source.without_columns()), slice(classes))
    if (
        cold.any()
        and n_columns > problem.source.n_rows
        and pull[np.isfinite(pull)].max(initial=0) > FAR_DOWN
    ):
        # From cold, more columns would enter than there are rows, and those leave only one by one.
        higher = points._replace(alpha=np.maximum(points.alpha, 5 * points.alpha.min()))
        coef = solve(problem, higher, start, Relay(), inner)["coef"]
        pull = pulls(task, slice(None))
    pull = np.where(coef.reshape(points.size, n_columns, classes).any(axis=(0, 2)), np.inf, pull)
    inside, n_iter = np.zeros(n_columns, bool), 0
    while True:
        in_use = int(np.isinf(pull).sum())
        violating = int(((pull > 1) & np.isfinite(pull) & ~inside).sum())
        room = max(in_use // 3, 64)
        likely_to_change = violating > room * inside.any()
        if violating or not inside.any():
            # The set grows slowly, and is filled to one of a few sizes with the columns that are
            # nearest to entering.
            size = _size(in_use + min(violating, room), int(inside.sum()))
            inside = _strongest_columns(pull, size, problem.terms.groups)
            smaller, chosen = (
                restricted(problem, np.flatnonzero(inside)),
                np.repeat(inside, classes),
            )
        rough = likely_to_change and not inside.all()
        result = inner(smaller, points, coef[:, chosen], ROUGH_TOL * rough)
        coef, n_iter = _widened(result["coef"], chosen), n_iter + result["n_iter"]
        pull = pull if inside.all() else pulls(smaller.task(points), chosen)
        if (result["status"] != Status.CONVERGED.code).all() or not (
            rough or ((pull > 1) & ~inside).any()
        ):
            relay.lent = {"lent_pull": pull}
            widened = {key: _widened(result[key], chosen) for key in ("step", "aliased")}
            return result | widened | {"coef": coef, "n_iter": n_iter}


def _strongest_columns(pull: np.ndarray, size: int, groups: np.ndarray | None) -> np.ndarray:
    inside = np.zeros(len(pull), bool)
    inside[np.argpartition(-pull, min(size, len(pull)) - 1)[:size]] = True
    return inside if groups is None else np.isin(groups, groups[inside])


def _widened(values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    whole = np.zeros((len(values), len(chosen)), values.dtype)
    whole[:, chosen] = values
    return whole


def _size(needed: int, last: int) -> int:
    """One of 256, 512, 768, 1024, 1536, 2048, …, since each is a new set of programs; and never
    less than the last.
    """
    step = max(1 << max(int(needed - 1).bit_length() - 2, 0), 256)
    return max(-(-int(needed) // step) * step, 256, int(last))
