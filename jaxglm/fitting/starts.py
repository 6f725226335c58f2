"""Starts for the fits that the intercept alone does not serve.

Each comes from a least-squares fit.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.families import Family, Likelihood, as_likelihood
from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.problem import Points, Problem, put
from jaxglm.solvers.status import Status

Solver = Callable[[Problem, Points, np.ndarray], Arrays]


class _LeastSquares(Family):
    """A loss that is quadratic in z, which the solvers may treat as they do the Gaussian one."""

    kind = "gaussian"


def _least_squares(deviance: Callable, **params: float) -> Likelihood:
    family = _LeastSquares(
        lambda eta: eta**2 / 2, link="identity", deviance=deviance, params=params
    )
    return as_likelihood(family, None)


def _none(problem: Problem, points: Points) -> np.ndarray:
    return np.full((points.size, problem.size), np.nan, problem.dtype)


def has_two_sides(likelihood: Likelihood) -> bool:
    """Whether the loss is finite on both sides of the link's pole or fold, so a row can settle on
    the wrong one.
    """
    family, link = likelihood.family, likelihood.link
    return family.kind == "gaussian" and link is not None and link.kind in ("inverse", "sqrt")


@functools.cache
def tangent(link: Any) -> Likelihood:
    """With the link replaced by its tangent at each y that it reaches."""

    def deviance(z: jax.Array, y: jax.Array, _: Any) -> jax.Array:
        reached = jnp.isfinite(link.predictor(y))
        at = jnp.where(reached, link.predictor(y), 1)
        return reached * (jax.grad(link.mean)(at) * (z - at)) ** 2

    return _least_squares(deviance)


def from_responses(problem: Problem, points: Points, solve: Solver) -> np.ndarray:
    """R's start: one step from means that equal the responses."""
    found = solve(
        replace(problem, likelihood=tangent(problem.likelihood.link)),
        points,
        _none(problem, points),
    )
    return np.where((found["status"] == Status.CONVERGED.code)[:, None], found["coef"], np.nan)


_LEVEL = _least_squares(lambda z, y, link, level: (z - level) ** 2, level=0.0)


def rescue(problem: Problem, points: Points, results: Arrays, solve: Solver) -> None:
    """Look for a valid start: the intercept alone, then fits of a constant deeper inside the
    domain.
    """
    for depth in (0, 1, 4, 32) if not problem.likelihood.shape else (0,):
        failed = np.flatnonzero(results["status"] == Status.INVALID_START.code)
        if not len(failed):
            return
        some = points.take(failed)
        start = _none(problem, some)
        if depth:
            level = np.concatenate(
                [problem.task(some.take([k])).null(1).level for k in range(some.size)]
            )
            flat = some._replace(alpha=0 * some.alpha, params={"level": depth * level})
            start = solve(replace(problem, likelihood=_LEVEL), flat, start)["coef"]
        put(results, failed, jax.tree.map(np.asarray, solve(problem, some, start)), points.size)
