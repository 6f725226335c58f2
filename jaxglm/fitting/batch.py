"""Solve a batch of points: split it into groups that fit, and start each from what is already solved."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxglm.families import Family, as_likelihood
from jaxglm.fitting import screening
from jaxglm.fitting.descent import HISTORY, Relay, descend, null_of
from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.plan import Plan, choose
from jaxglm.fitting.problem import Points, Problem, groups
from jaxglm.objective.lanes import Common
from jaxglm.objective.sources import Memory
from jaxglm.solvers.compiled import minimise
from jaxglm.solvers.status import Status

MAX_ITER = 100
MAX_INEXACT_ITER = 2000


def put(results: Arrays, index: np.ndarray, part: Arrays, count: int) -> None:
    for key, values in part.items():
        if key not in results:
            results[key] = np.zeros((count, *values.shape[1:]), values.dtype)
        results[key][index] = values


def solve_points(problem: Problem, points: Points, start: np.ndarray, count: int | None = None) -> Arrays:
    """The optimum at each point, in the design's coordinates. A row of `start` that is NaN means no start.

    `count` is the size of the batch that the points come from, so that its parts share compiled programs.
    """
    count, results = count or points.size, {}
    kinds = (points.alpha > 0).astype(int) + (points.alpha * points.l1_ratio > 0)
    if (kinds == kinds[0]).all():
        results = _solve_alike(problem, points, start, count)
    for index in [] if results else [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]:
        put(results, index, _solve_alike(problem, points.take(index), start[index], count), points.size)
    if (results["status"] == Status.INVALID_START.code).any():
        problem.check_finite()
        _rescue(problem, points, results, count)
    if problem.terms.lower is not None and not points.alpha.all():
        _drop_idle_bounds(problem, points, results, count)
    return results


def _drop_idle_bounds(problem: Problem, points: Points, results: Arrays, count: int) -> None:
    """A fit that no penalty or bound touches is an ordinary one, whose aliased columns must be found."""

    def inside(coef: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        penalty = problem.penalty(points.take(lanes))
        return ((coef > penalty.lower) & (coef < penalty.upper)).all(axis=1)

    lanes = np.flatnonzero((points.alpha == 0) & (results["status"] == Status.CONVERGED.code))
    if len(lanes) and len(lanes := lanes[inside(results["coef"][lanes], lanes)]):
        unbounded = replace(problem, terms=problem.terms._replace(lower=None, upper=None))
        free = _solve_alike(unbounded, points.take(lanes), results["coef"][lanes], count)
        good = inside(np.where(free["aliased"], results["coef"][lanes], free["coef"]), lanes)
        for key in ("coef", "aliased"):
            results[key] = np.array(results[key])
            results[key][lanes[good]] = free[key][good]


def _solve_alike(problem: Problem, points: Points, start: np.ndarray, count: int) -> Arrays:
    plan = choose(problem, points, count)
    if plan.stages and 1 < points.size * 4 <= plan.width:
        plan = choose(problem, points, points.size)  # idle lanes would cost more than new programs
    results = (_in_waves if plan.stages or plan.screens else _compiled)(problem, points, start, plan)
    return results if count == 1 else results | {"history": results["history"][:, :0]}  # a batch keeps none


def _compiled(problem: Problem, points: Points, start: np.ndarray, plan: Plan, spent: Any = None) -> Arrays:
    """Each group in one compiled loop. Lanes that lag behind theirs are regrouped, with the iterations `spent`."""
    width, monitor, max_iter = plan.width, problem.monitor, problem.options.max_iter
    limits = np.full(points.size, MAX_ITER if max_iter is None else max_iter, np.int32) - (
        0 if spent is None else spent
    )
    stragglers = Common(np.int32(width // 8 if spent is None and points.size > 4 * width else 0))

    def solve(index: np.ndarray) -> Arrays:
        group = points if width == points.size == 1 else points.take(index)

        def compute(_: str) -> Arrays:
            task, tol = problem.task(group), np.full(width, plan.tol, problem.dtype)
            args = start[index], problem.penalty(group), tol, limits[index], stragglers
            assert isinstance(task.source, Memory)
            [result] = task.source.run(minimise, task.lanes, args, {"history": HISTORY * (width == 1)}, split=False)
            return {key: np.asarray(values) for key, values in result.items()}

        result = monitor.recall("fits", (group, start[index], limits[index]), compute)
        monitor.advance(index[-1] - index[0] + 1, "fit")
        return result

    monitor.expect(points.size, "fit")
    results = problem.in_groups(solve, points.size, width, compiled=True)
    if stragglers.value and len(slow := np.flatnonzero(results["status"] == Status.RUNNING.code)):
        rest = _compiled(problem, points.take(slow), results["coef"][slow], plan, results["n_iter"][slow])
        put(results, slow, rest | {"n_iter": rest["n_iter"] + results["n_iter"][slow]}, points.size)
    return results


def solve_group(problem: Problem, group: Points, start: np.ndarray, plan: Plan, relay: Relay, name: str) -> Arrays:
    """One group of lanes, side by side."""
    if plan.screens:

        def restricted(problem: Problem, start: np.ndarray) -> Arrays:
            inner = choose(problem, group, group.size, screen=False)
            inner = inner._replace(width=group.size, tol=plan.tol if inner.stages else inner.tol)
            return solve_group(problem, group, start, inner, Relay(), name)

        return screening.solve(problem, group, start, restricted)
    limit = problem.options.max_iter
    if not plan.stages:
        return _compiled(problem, group, start, plan)
    limit = (MAX_ITER if all(stage.exact for stage in plan.stages) else MAX_INEXACT_ITER) if limit is None else limit
    return descend(problem.task(group), problem.penalty(group), start, plan, limit, problem.monitor, name, relay)


def _in_waves(problem: Problem, points: Points, start: np.ndarray, plan: Plan) -> Arrays:
    """Group after group, so that each can start near its answer."""
    path = np.unique(np.column_stack([points.l1_ratio, *points.params.values()]), axis=0, return_inverse=True)[1]
    path = path if problem.members is None else points.member
    order = np.lexsort((-points.alpha, path, points.fold))
    if not plan.screens and problem.members is None:
        # The first wave spans the whole range of alphas, and the later ones fill in between.
        lead = order[points.fold[order] == points.fold.min()]
        spread = np.unique(np.linspace(0, len(lead) - 1, plan.width).round().astype(int))
        order = np.concatenate([lead[spread], np.delete(order, spread)])
    results: Arrays = {}
    relay = Relay()
    solved, monitor = np.zeros(points.size, bool), problem.monitor

    def solve(group: Points, begin: np.ndarray, name: str) -> Arrays:
        return solve_group(problem, group, begin, plan, relay, name) | relay.lent

    if points.size > 1:
        monitor.expect(points.size, "fit")
    for index in groups(order, plan.width):
        group, begin = points.take(index), start[index]
        for k in np.flatnonzero(np.isnan(begin[:, 0])) if solved.any() else ():
            begin[k] = _warm_start(points, index[k], solved & (path == path[index[k]]), results["coef"], begin[k])
        part = monitor.recall("fits", (group, start[index]), partial(solve, group, begin))
        relay.lent = {key: part.pop(key) for key in list(part) if key.startswith("lent")}
        put(results, index, part, points.size)
        solved[index] = part["status"] == Status.CONVERGED.code
        monitor.advance(len(set(index.tolist())), "fit")
    return results


def _warm_start(points: Points, lane: int, known: np.ndarray, coef: np.ndarray, default: np.ndarray) -> np.ndarray:
    """The same alpha on other rows if that is solved, or else a line between the nearest alphas."""
    alpha = points.alpha[lane]
    same, own = np.flatnonzero(known & (points.alpha == alpha)), known & (points.fold == points.fold[lane])
    if len(same):
        return coef[same[points.fold[same].argmin()]]
    near = np.flatnonzero(own if own.any() else known)
    if not len(near):
        return default
    gaps = np.log(points.alpha[near] / alpha) if alpha else np.zeros(len(near))
    if gaps.min() >= 0 or gaps.max() <= 0:
        return coef[near[np.abs(gaps).argmin()]]
    above, below = np.where(gaps > 0, gaps, np.inf).argmin(), np.where(gaps < 0, gaps, -np.inf).argmax()
    share = gaps[above] / (gaps[above] - gaps[below])
    return coef[near[above]] + share * (coef[near[below]] - coef[near[above]])


_LEVEL = Family(
    lambda eta: eta**2 / 2, link="identity", deviance=lambda z, y, link, level: (z - level) ** 2, params={"level": 0.0}
)


def _rescue(problem: Problem, points: Points, results: Arrays, count: int) -> None:
    """Look for a valid start: the intercept alone, then least-squares fits of a constant deeper inside the domain."""
    for depth in (0, 1, 4, 32) if not problem.likelihood.shape else (0,):
        failed = np.flatnonzero(results["status"] == Status.INVALID_START.code)
        if not len(failed):
            return
        some, start = points.take(failed), np.full((len(failed), problem.size), np.nan, problem.dtype)
        if depth:
            level = np.concatenate([null_of(problem.task(some.take([k])), 1).level for k in range(some.size)])
            flat = some._replace(alpha=0 * some.alpha, params={"level": depth * level})
            start = _solve_alike(replace(problem, likelihood=as_likelihood(_LEVEL, None)), flat, start, count)["coef"]
        put(results, failed, jax.tree.map(np.asarray, _solve_alike(problem, some, start, count)), points.size)
