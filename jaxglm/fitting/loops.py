"""Short fits, each group of which runs as one compiled loop."""

from typing import Any

import numpy as np

from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.plan import Plan
from jaxglm.fitting.problem import Points, Problem, put
from jaxglm.objective.lanes import Common
from jaxglm.objective.sources import Memory
from jaxglm.solvers.compiled import minimise
from jaxglm.solvers.status import Status


def in_one_loop(
    problem: Problem,
    group: Points,
    start: np.ndarray,
    plan: Plan,
    limits: np.ndarray,
    stragglers: int = 0,
) -> Arrays:
    """Lanes side by side, each with its limit of iterations, until only so many `stragglers` are
    still running.
    """
    task, tol = problem.task(group), np.full(group.size, plan.tol, problem.dtype)
    assert isinstance(task.source, Memory)
    args = start, problem.penalty(group), tol, limits.astype(np.int32), Common(np.int32(stragglers))
    options = {"history": plan.history, "products": plan.products}
    [result] = task.source.run(minimise, task.lanes, args, options, split=False)
    return task.source.layout.devices.fetch(result)


def in_loops(
    problem: Problem, points: Points, start: np.ndarray, plan: Plan, spent: Any = 0
) -> Arrays:
    """Group by group. Lanes that lag behind their groups are regrouped once, with the iterations
    `spent`.
    """
    width, monitor, limits = (
        plan.width,
        problem.monitor,
        np.full(points.size, plan.max_iter) - spent,
    )
    stragglers = width // 8 if points.size > 4 * width and not np.ndim(spent) else 0

    def solve(index: np.ndarray) -> Arrays:
        group, begin, most = (
            points if width == points.size == 1 else points.take(index),
            start[index],
            limits[index],
        )
        result = monitor.recall(
            "fits",
            (group, begin, most),
            lambda _: in_one_loop(problem, group, begin, plan, most, stragglers),
        )
        monitor.advance(index[-1] - index[0] + 1, "fit")
        return result

    monitor.expect(points.size, "fit")
    results = problem.in_groups(solve, points.size, width, compiled=True)
    if stragglers and len(slow := np.flatnonzero(results["status"] == Status.RUNNING.code)):
        rest = in_loops(
            problem, points.take(slow), results["coef"][slow], plan, results["n_iter"][slow]
        )
        put(results, slow, rest | {"n_iter": rest["n_iter"] + results["n_iter"][slow]}, points.size)
    return results
