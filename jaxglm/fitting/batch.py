"""Solve a batch of points, each by the plan that suits its kind of penalty."""

from dataclasses import replace

import jax
import numpy as np

from jaxglm.families import Family, as_likelihood
from jaxglm.fitting import screening
from jaxglm.fitting.descent import descend
from jaxglm.fitting.loops import in_loops, in_one_loop
from jaxglm.fitting.models import Relay
from jaxglm.fitting.monitor import Arrays, Monitor
from jaxglm.fitting.plan import Plan, choose
from jaxglm.fitting.problem import Points, Problem, put
from jaxglm.fitting.waves import in_waves
from jaxglm.solvers.status import Status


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
        plan = choose(problem, points, points.size)._replace(history=0)  # idle lanes would cost more than new programs
    if plan.stages or plan.screens or plan.products:
        return in_waves(problem, points, start, plan, _solve_group)
    return in_loops(problem, points, start, plan)


def _solve_group(problem: Problem, group: Points, start: np.ndarray, plan: Plan, relay: Relay, name: str) -> Arrays:
    """One group of lanes, side by side."""
    if plan.screens:

        def restricted(problem: Problem, start: np.ndarray, least_tol: float) -> Arrays:
            inner = choose(problem, group, group.size, screen=False)
            tol = max(least_tol, plan.tol if inner.stages or inner.products else inner.tol)
            inner = inner._replace(width=group.size, tol=tol, history=plan.history)
            return _solve_group(problem, group, start, inner, Relay(), name)

        return screening.solve(problem, group, start, relay, restricted)
    if plan.products:
        # Each core takes a share of the lanes. What they cannot settle quickly is left to the plan's other means.
        shared = group.size >= 16 and problem.source.layout.devices.one_cpu
        quick = plan._replace(width=-(-group.size // (1 + shared)), max_iter=min(plan.max_iter, 30))
        results = in_loops(replace(problem, monitor=Monitor()), group, start, quick)
        if (results["status"] == Status.CONVERGED.code).all():
            return results
        plan = plan._replace(products=False)
    if not plan.stages:
        return in_one_loop(problem, group, start, plan, np.full(group.size, plan.max_iter))
    return descend(problem.task(group), problem.penalty(group), start, plan, problem.monitor, name, relay)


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
            level = np.concatenate([problem.task(some.take([k])).null(1).level for k in range(some.size)])
            flat = some._replace(alpha=0 * some.alpha, params={"level": depth * level})
            start = _solve_alike(replace(problem, likelihood=as_likelihood(_LEVEL, None)), flat, start, count)["coef"]
        put(results, failed, jax.tree.map(np.asarray, _solve_alike(problem, some, start, count)), points.size)
