"""Fit a problem at some points, with whichever solver and on whichever devices it names."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxglm.fitting.batch import solve_points
from jaxglm.fitting.diagnosis import diagnose
from jaxglm.fitting.epochs import train_points
from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.parameters import estimate, unknown_parameters
from jaxglm.fitting.problem import Points, Problem, put
from jaxglm.inputs.arrays import as_numbers
from jaxglm.linalg import quiet_lapack
from jaxglm.objective.devices import concurrently
from jaxglm.objective.sources import Memory
from jaxglm.solvers.status import Status

DOUBTFUL = (Status.SEPARATION.code, Status.STALLED.code)
SETTLED = (Status.CONVERGED.code, Status.SEPARATION.code)


def _user_start(problem: Problem, points: Points) -> np.ndarray:
    given: Any = problem.options.start
    if given is None:
        return np.broadcast_to(problem.dtype(np.nan), (points.size, problem.size))
    coef, shape = (
        np.asarray(as_numbers(getattr(given, "coef", given), "start")),
        (len(problem.terms.factor), *problem.likelihood.shape),
    )
    if coef.shape != shape or np.isinf(coef).any():
        raise ValueError(
            f"start must be finite and have the shape of coef, {shape}, intercept first, not "
            f"{coef.shape}."
        )
    start = problem.basis(points).from_user(np.nan_to_num(coef).reshape(shape[0], -1))
    return np.broadcast_to(start.reshape(-1, problem.size), (points.size, problem.size)).astype(
        problem.dtype
    )


def _checked_from_no_start(problem: Problem, points: Points, results: Arrays) -> Arrays:
    """At a far start every row's curvature vanishes, which looks like separation or aliasing."""
    doubtful = np.isin(results["status"], DOUBTFUL) | results["aliased"].any(axis=1)
    lanes = np.flatnonzero(doubtful)
    if not len(lanes):
        return results
    no_start = np.full((len(lanes), problem.size), np.nan, problem.dtype)
    again = solve_points(problem, points.take(lanes), no_start, points.size)
    settled = np.isin(again["status"], SETTLED)
    results = {key: np.array(values) for key, values in results.items()}
    put(results, lanes[settled], {key: again[key][settled] for key in again}, points.size)
    return results


def fit_points(
    problem: Problem, points: Points, start: np.ndarray | None = None, dispersion: bool = False
) -> tuple[Points, Arrays]:
    """The points, with any family parameter now estimated, and the solver's results.

    `dispersion` asks for the maximum-likelihood dispersion even when no parameter is estimated.
    """
    start = _user_start(problem, points) if start is None else start
    if problem.replicas and points.size > 1:
        return _on_replicas(problem, points, start, dispersion)

    def solve(some: Points, begin: np.ndarray) -> Arrays:
        if problem.options.trains:
            return train_points(problem, some, begin)
        results = solve_points(problem, some, begin, points.size)
        if begin is start and problem.options.start is not None:
            return _checked_from_no_start(problem, some, results)
        return results

    factorised = problem.size // problem.classes - problem.source.shape.last_factor
    with quiet_lapack(max(factorised, min(problem.size, 100))):
        if dispersion or unknown_parameters(problem, points):
            points, results = estimate(problem, points, solve, start)
        else:
            results = solve(points, start)
        return points, results if problem.options.trains else diagnose(problem, points, results)


def _on_replicas(
    problem: Problem, points: Points, start: np.ndarray, dispersion: bool
) -> tuple[Points, Arrays]:
    """Each device has all the rows and takes a share of the points, so none waits for another."""

    def share(item: tuple[Any, np.ndarray]) -> tuple[Points, Arrays]:
        source, index = item
        held_out = problem.validation and problem.validation.data
        validation = held_out and Memory(held_out, source.layout)
        alone = replace(problem, source=source, replicas=(), validation=validation)
        return fit_points(alone, points.take(index), start[index], dispersion)

    sources = (problem.source, *problem.replicas)[: points.size]
    parts = list(
        concurrently(
            share, zip(sources, np.array_split(np.arange(points.size), len(sources)), strict=True)
        )
    )
    longest = max(results["history"].shape[-1] for _, results in parts)
    for _, results in parts:
        margins = [(0, 0)] * (results["history"].ndim - 1) + [
            (0, longest - results["history"].shape[-1])
        ]
        results["history"] = np.pad(results["history"], margins, constant_values=np.nan)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
