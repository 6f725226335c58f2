"""Solve a batch of points, each by the plan that suits its kind of penalty."""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxglm.fitting import screening, starts
from jaxglm.fitting.descent import descend
from jaxglm.fitting.folds import without_unseen_columns
from jaxglm.fitting.loops import in_loops, in_one_loop
from jaxglm.fitting.models import Relay
from jaxglm.fitting.monitor import Arrays, Monitor
from jaxglm.fitting.plan import Plan, choose
from jaxglm.fitting.problem import Points, Problem, put
from jaxglm.fitting.waves import in_waves
from jaxglm.solvers.status import Status


def solve_points(
    problem: Problem, points: Points, start: np.ndarray, count: int | None = None
) -> Arrays:
    """The optimum at each point, in the design's coordinates. A row of `start` that is NaN means no
    start.

    `count` is the size of the batch that the points come from, so that its parts share compiled
    programs.
    """
    count, results = count or points.size, {}
    if starts.has_two_sides(problem.likelihood) and np.isnan(start).any():
        start = np.where(
            np.isnan(start),
            starts.from_responses(problem, points, partial(solve_points, count=count)),
            start,
        )
    kinds = (points.alpha > 0).astype(int) + (points.alpha * points.l1_ratio > 0)
    if (kinds == kinds[0]).all():
        results = _solve_alike(problem, points, start, count)
    for index in [] if results else [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]:
        put(
            results,
            index,
            _solve_alike(problem, points.take(index), start[index], count),
            points.size,
        )
    if (results["status"] == Status.INVALID_START.code).any():
        problem.check_finite()
        starts.rescue(problem, points, results, partial(_solve_alike, count=count))
    if problem.terms.lower is not None and not points.alpha.all():
        _drop_idle_bounds(problem, points, results, count)
    results["coef"] = without_unseen_columns(problem, points, results["coef"])
    return results


def _drop_idle_bounds(problem: Problem, points: Points, results: Arrays, count: int) -> None:
    """A fit that no penalty or bound touches is an ordinary one, whose aliased columns must be
    found.
    """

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
        plan = choose(problem, points, points.size)._replace(
            history=0
        )  # idle lanes would cost more than new programs
    return solve_by(problem, points, start, plan)


def solve_by(problem: Problem, points: Points, start: np.ndarray, plan: Plan) -> Arrays:
    if plan.stages or plan.screens or plan.products:
        return in_waves(problem, points, start, plan, _solve_group)
    return in_loops(problem, points, start, plan)


def _solve_group(
    problem: Problem, group: Points, start: np.ndarray, plan: Plan, relay: Relay, name: str
) -> Arrays:
    """One group of lanes, side by side."""
    if plan.screens:

        def restricted(
            problem: Problem, group: Points, start: np.ndarray, least_tol: float
        ) -> Arrays:
            inner = choose(problem, group, group.size, screen=False)
            tol = max(least_tol, plan.tol if inner.stages or inner.products else inner.tol)
            inner = inner._replace(width=group.size, tol=tol, history=plan.history)
            return _solve_group(problem, group, start, inner, Relay(), name)

        return screening.solve(problem, group, start, relay, restricted)
    if plan.products:
        # Each core takes a share of the lanes. What they cannot settle quickly is left to the
        # plan's other means.
        shared = group.size >= 16 and problem.source.layout.devices.one_cpu
        quick = plan._replace(width=-(-group.size // (1 + shared)), max_iter=min(plan.max_iter, 20))
        results = in_loops(replace(problem, monitor=Monitor()), group, start, quick)
        if (results["status"] == Status.CONVERGED.code).all() or quick.max_iter == plan.max_iter:
            return results
        # The face is ill conditioned, as when a fit nearly interpolates, and only Newton steps on
        # it cope with that.
        stages = tuple(stage for stage in plan.stages if stage.exact) or plan.stages
        plan = plan._replace(products=False, stages=stages, max_iter=plan.max_iter - quick.max_iter)
        start = np.where(
            (results["status"] == Status.SEPARATION.code)[:, None], start, results["coef"]
        )
        rest = _solve_group(problem, group, start, plan, relay, name)
        return rest | {"n_iter": rest["n_iter"] + results["n_iter"]}
    if not plan.stages:
        return in_one_loop(problem, group, start, plan, np.full(group.size, plan.max_iter))
    return descend(
        problem.task(group), problem.penalty(group), start, plan, problem.monitor, name, relay
    )
