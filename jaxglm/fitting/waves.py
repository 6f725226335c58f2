"""Long fits, group after group, so that each can start near its answer."""

from collections.abc import Callable
from functools import partial

import numpy as np

from jaxglm.fitting.folds import Borrowing
from jaxglm.fitting.models import Relay
from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.plan import Plan
from jaxglm.fitting.problem import Points, Problem, groups, put
from jaxglm.solvers.status import Status

GroupSolver = Callable[[Problem, Points, np.ndarray, Plan, Relay, str], Arrays]


def in_waves(
    problem: Problem, points: Points, start: np.ndarray, plan: Plan, solve_group: GroupSolver
) -> Arrays:
    path = np.unique(
        np.column_stack([points.l1_ratio, *points.params.values()]), axis=0, return_inverse=True
    )[1]
    path = path if problem.members is None else points.member
    order = np.lexsort((-points.alpha, path, points.fold))
    if not plan.screens and problem.members is None:
        # The first wave spans the whole range of alphas, and the later ones fill in between.
        lead = order[points.fold[order] == points.fold.min()]
        spread = np.unique(np.linspace(0, len(lead) - 1, plan.width).round().astype(int))
        order = np.concatenate([lead[spread], np.delete(order, spread)])
    results: Arrays = {}
    relay, solved, monitor = Relay(), np.zeros(points.size, bool), problem.monitor

    def solve(group: Points, begin: np.ndarray, name: str) -> Arrays:
        return solve_group(problem, group, begin, plan, relay, name) | relay.lent

    borrowing: Borrowing | None = None

    def lenders(lane: int) -> np.ndarray:
        fold, known = points.fold[lane], solved & (path == path[lane])
        return known if borrowing and borrowing.allows(fold) else known & (points.fold == fold)

    if points.size > 1:
        monitor.expect(points.size, "fit")
    for index in groups(order, plan.width):
        group, begin = points.take(index), start[index]
        for k in np.flatnonzero(np.isnan(begin[:, 0])) if solved.any() else ():
            begin[k] = _warm_start(points, index[k], lenders(index[k]), results["coef"], begin[k])
        part = monitor.recall("fits", (group, begin), partial(solve, group, begin))
        relay.lent = {key: part.pop(key) for key in list(part) if key.startswith("lent")}
        put(results, index, part, points.size)
        solved[index] = part["status"] == Status.CONVERGED.code
        if borrowing is None and solved.any():
            first = solved.argmax()
            borrowing = Borrowing(problem, points.take([first]), results["coef"][first].copy())
        monitor.advance(len(set(index.tolist())), "fit")
    return results


def _warm_start(
    points: Points, lane: int, known: np.ndarray, coef: np.ndarray, default: np.ndarray
) -> np.ndarray:
    """The same alpha on other rows if that is solved, or else a line through the nearest alphas."""
    alpha = points.alpha[lane]
    same, own = (
        np.flatnonzero(known & (points.alpha == alpha)),
        known & (points.fold == points.fold[lane]),
    )
    if len(same):
        return coef[same[points.fold[same].argmin()]]
    near = np.flatnonzero(own if own.any() else known)
    if not len(near):
        return default
    gaps = np.log(points.alpha[near] / alpha) if alpha else np.zeros(len(near))
    if gaps.min() < 0 < gaps.max():
        above, below = (
            np.where(gaps > 0, gaps, np.inf).argmin(),
            np.where(gaps < 0, gaps, -np.inf).argmax(),
        )
        share = gaps[above] / (gaps[above] - gaps[below])
        return coef[near[above]] + share * (coef[near[below]] - coef[near[above]])
    nearest = np.abs(gaps).argmin()
    last, behind = coef[near[nearest]], np.where(gaps > 1.25 * gaps[nearest], gaps, np.inf).argmin()
    if not 0 < 1.25 * gaps[nearest] < gaps[behind] or gaps[nearest] > 1:
        return last
    # A short way down the path the line still holds, but no coefficient is sent through zero.
    ahead = last + gaps[nearest] / (gaps[behind] - gaps[nearest]) * (last - coef[near[behind]])
    return np.where(ahead * last > 0, ahead, 0)
