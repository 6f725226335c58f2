"""A second look at fits whose curvature could not settle their aliasing or separation."""

from dataclasses import replace

import numpy as np

from jaxglm.fitting import screening
from jaxglm.fitting.batch import solve_by, solve_points
from jaxglm.fitting.monitor import Arrays, Monitor
from jaxglm.fitting.plan import MAX_ITER, Plan, Stage, choose
from jaxglm.fitting.problem import Points, Problem, put
from jaxglm.fitting.whitening import factors, whiten
from jaxglm.objective import passes, statistics
from jaxglm.solvers.compiled import LARGEST_HESSIAN
from jaxglm.solvers.newton import PROBE
from jaxglm.solvers.start import pinned
from jaxglm.solvers.status import Status

WHITENED_TOL = 1e-7
PUSH = 0.5  # the share of its distance from the null model by which a fit is moved further out
NUDGE = 0.1  # the size of a random change in each row's linear predictor
STAYED = 0.02  # the share of its nudge that a coefficient must keep, to be suspected of aliasing
NO_LOSS = 0.01  # a rise in the loss, in units of one row's weight, that is only the solver's error
MOST_SUSPECTS = 4096


def diagnose(problem: Problem, points: Points, results: Arrays) -> Arrays:
    """The results, corrected where a closer look finds otherwise."""
    free_slopes = not problem.terms.factor[problem.schema.intercept :].all()
    smooth = (points.alpha * points.l1_ratio == 0) & (problem.terms.lower is None)
    lanes = np.flatnonzero(smooth & ((points.alpha == 0) | free_slopes))
    if not len(lanes):
        return results
    plan = choose(problem, points.take(lanes), points.size)
    has_hessian = not plan.stages or any(stage.exact for stage in plan.stages)
    separated = lanes[results["status"][lanes] == Status.SEPARATION.code]
    if has_hessian and not len(separated) and not results["aliased"].any():
        return results
    results = {key: np.array(values) for key, values in results.items()}
    quiet = replace(problem, monitor=Monitor())
    if has_hessian:
        _refit_past_outliers(quiet, points, results, separated)
        _refit_near_repeats(quiet, points, results, lanes[points.alpha[lanes] == 0])
        return results
    for lane in lanes[results["status"][lanes] == Status.CONVERGED.code]:
        _refit_from_further_out(quiet, points.take([lane]), results, lane, plan)
    return results


def _refit_past_outliers(
    problem: Problem, points: Points, results: Arrays, lanes: np.ndarray
) -> None:
    """An extreme row runs off as a separated one does, and hides the rest until it is gone."""
    if not len(lanes):
        return
    start = results["coef"][lanes] + PROBE * results["step"][lanes]
    again = solve_points(problem, points.take(lanes), start, points.size)
    gain = results["value"][lanes] - again["value"]
    noise = np.finfo(problem.dtype).eps ** 0.5 * np.abs(again["value"])
    no_new_alias = (again["aliased"] <= results["aliased"][lanes]).all(axis=1)
    finite = (again["status"] == Status.CONVERGED.code) & no_new_alias & (gain > noise)
    put(results, lanes[finite], {key: again[key][finite] for key in again}, points.size)


def _refit_near_repeats(
    problem: Problem, points: Points, results: Arrays, lanes: np.ndarray
) -> None:
    """Bring back the columns, such as high powers, that only a Gram matrix took for repeats."""
    dense = problem.source.shape.dense
    if dense is None or problem.size > LARGEST_HESSIAN:
        return
    if np.float32 in (problem.dtype, dense.dtype):
        return  # the rounding of such columns is itself above what a Gram matrix resolves
    lanes = lanes[results["aliased"][lanes].any(axis=1) & np.isfinite(results["value"][lanes])]
    patterns, which = np.unique(results["aliased"][lanes], axis=0, return_inverse=True)
    history = results["history"].shape[-1]
    stages = (Stage("dense", whitened=True),)
    for number, aliased in enumerate(patterns):
        alike = lanes[which == number]
        task, coef = problem.task(points.take(alike[:1])), results["coef"][alike[:1]]
        gram = np.asarray(task.total(statistics.information, coef)["gram"])
        reference = pinned(results["flat"][alike[:1]], np.ones(coef.shape, bool))
        found = whiten(task, coef, gram, reference, detect=True)
        if not found.sound[0] or (found.held & ~reference).sum() >= (aliased & ~reference).sum():
            continue
        width = problem.width(len(alike), 8 * problem.size**2, 32)
        tol, max_iter = problem.options.tol or WHITENED_TOL, problem.options.max_iter or MAX_ITER
        separated = results["status"][alike] == Status.SEPARATION.code
        start = np.where(separated[:, None], np.nan, results["coef"][alike])
        plan = Plan(stages, width, tol, max_iter, history)
        put(results, alike, solve_by(problem, points.take(alike), start, plan), points.size)


def _refit_from_further_out(
    problem: Problem, point: Points, results: Arrays, lane: int, plan: Plan
) -> None:
    """Move a fit and solve again. What the data determine comes back, and the rest stays.

    Along a direction of separation rows stay further out at no loss. Along an aliased one
    coefficients stay where they were nudged, and no row moves. This needs no p × p matrix.
    """
    task, coef, shape = problem.task(point), results["coef"][[lane]], problem.source.shape
    null = task.null(problem.size // problem.classes).coef
    size = NUDGE / np.sqrt(1 + shape.n_dense + shape.entries_per_row)
    size = max(problem.source.layout.devices.gather(float(size)))
    # A shared Gram matrix has already shown the aliased columns.
    unknown = plan.stages[-1].model == "diagonal" and not point.alpha[0]
    nudge = unknown * size * np.random.default_rng(0).normal(size=coef.shape)
    start = (coef + PUSH * (coef - null) + nudge).astype(problem.dtype)
    tol = plan.tol / 10 if problem.dtype == np.float64 else plan.tol
    again = solve_by(problem, point, start, plan._replace(width=1, tol=tol))
    moved = again["coef"] - coef
    sums = task.total(passes.further_out, again["coef"], moved)
    row_weight = results["weight"][lane] / problem.source.n_rows
    runs_off = sums["softened"][0] > 0 and sums["rise"][0] <= NO_LOSS * row_weight
    if again["status"][0] == Status.CONVERGED.code and runs_off:
        results["status"][lane] = Status.SEPARATION.code
        results["step"][lane] = moved[0]
        for key in ("coef", "value", "loss"):
            results[key][lane] = again[key][0]
    elif unknown and problem.members is None and problem.source.data is not None:
        stayed = np.abs(moved).reshape(-1, problem.classes).max(axis=1) / size
        _mark_repeats(problem, point, results, lane, stayed, null)


def _mark_repeats(
    problem: Problem,
    point: Points,
    results: Arrays,
    lane: int,
    stayed: np.ndarray,
    null: np.ndarray,
) -> None:
    """Find the aliased columns among those that stayed, and give their share to the others."""
    suspects = np.argsort(-stayed)[:MOST_SUSPECTS]
    suspects = suspects[stayed[suspects] > STAYED]
    if not len(suspects):
        return
    columns = np.union1d(suspects, np.arange(problem.schema.intercept))
    task = screening.restricted(problem, columns).task(point)
    at = null.reshape(-1, problem.classes)[columns].reshape(1, -1)
    gram = np.asarray(task.total(passes.sums, at, np.ones(1, bool), curvature="columns")["gram"])[0]
    (root,), (repeats,) = factors(gram[None], np.zeros((1, len(gram)), bool), detect=True)
    if np.isfinite(root).all():
        coef = results["coef"][lane].reshape(-1, problem.classes)
        dropped = repeats[:, None] * coef[columns]
        coef[columns] += root.T @ (root @ (gram @ dropped)) - dropped
        results["aliased"][lane].reshape(coef.shape)[columns[repeats]] = True
