"""Estimating a family's own parameters, such as θ or the Tweedie power, by the full likelihood."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.problem import Points, Problem, put
from jaxglm.objective import statistics
from jaxglm.objective.objective import Batch, Objective
from jaxglm.solvers.status import Status

MAX_ROUNDS = 100
Ranges = tuple[tuple[str, tuple[float, float]], ...]


def constrain(free: Any, low: float, high: float) -> Any:
    """A point inside an interval, from one on the real line."""
    exp = free.__array_namespace__().exp
    if np.isfinite(low) and np.isfinite(high):
        return low + (high - low) / (1 + exp(-free))
    return low + exp(free) if np.isfinite(low) else high - exp(free) if np.isfinite(high) else free


def _derivatives(
    objective: Objective, coef: Array, free: Array, ranges: Ranges
) -> dict[str, Array]:
    """The log-likelihood's gradient and Hessian in the free parameters, the last of which may be
    log φ.
    """
    coefs, dispersion = objective.split(coef), objective.likelihood.family.parts.dispersion

    def one(batch: Batch) -> dict[str, Array]:
        z = batch.predictor(coefs)

        def log_likelihood(free: Array) -> Array:
            params = {
                name: constrain(free[k], *interval) for k, (name, interval) in enumerate(ranges)
            }
            phi = jnp.exp(free[-1]) if dispersion is None else jnp.asarray(dispersion, z.dtype)
            return statistics.log_likelihood(
                objective.likelihood.with_params(params), batch, z, phi
            )

        hessian, gradient = jax.jacfwd(
            lambda free: (jax.jacfwd(log_likelihood)(free),) * 2, has_aux=True
        )(free)
        return {"gradient": gradient, "hessian": hessian}

    return objective.total(one, objective.block_rows(16))


def unknown_parameters(problem: Problem, points: Points) -> list[str]:
    params = problem.likelihood.family.params
    return [name for name, value in params.items() if value is None and name not in points.params]


def estimate(
    problem: Problem,
    points: Points,
    solve: Callable[[Points, np.ndarray], Arrays],
    start: np.ndarray,
) -> tuple[Points, Arrays]:
    """Alternate fitting the coefficients with a Newton step in the parameters, which are nearly
    orthogonal to them.

    The results gain the maximum-likelihood `dispersion`, and `edge`: whether an estimate ran to the
    end of its range. With no unknown parameter, the coefficients are fitted once and only the
    dispersion is estimated.
    """
    family, names = problem.likelihood.family, unknown_parameters(problem, points)
    if names and not problem.likelihood.has_density:
        raise ValueError(
            f"Estimating {names[0]} needs the family's likelihood: give it log_base, or a value."
        )
    ranges = tuple((name, dict(family.parts.ranges).get(name, (0.0, np.inf))) for name in names)
    count, size = points.size, len(names) + (family.parts.dispersion is None)
    free, last, proposed = np.zeros((3, count, size))
    radius, edge = np.ones((count, size)), np.zeros((count, size), bool)
    eps, width = np.finfo(problem.dtype).eps, problem.width(count, 8 * problem.size)
    limits = np.array(
        [12.0 if np.isfinite(interval).all() else 40.0 for _, interval in ranges] + [700.0]
    )[:size]

    def at(lanes: np.ndarray) -> Points:
        params = {
            name: constrain(free[lanes, k], *interval) for k, (name, interval) in enumerate(ranges)
        }
        some = points.take(lanes)
        return some._replace(params=some.params | params)

    def derivatives(lanes: np.ndarray, index: np.ndarray) -> Arrays:
        args = results["coef"][lanes[index]], free[lanes[index]].astype(problem.dtype)
        return problem.task(at(lanes[index])).total(_derivatives, *args, ranges=ranges)

    lanes = np.arange(count)
    results = {key: np.array(values) for key, values in solve(at(lanes), start).items()}
    if size > len(names):
        scale = (
            np.abs(2 * results["loss"] / problem.n_obs)
            if problem.likelihood.loss_is_deviance
            else 1
        )
        free[:, -1] = np.log(np.clip(np.nan_to_num(scale, nan=1), 1e-30, 1e30))
    usable = [
        Status.CONVERGED.code,
        Status.FINISHED.code,
        Status.EARLY_STOPPED.code,
        Status.SEPARATION.code,
    ]
    for _ in range(MAX_ROUNDS if size else 0):
        lanes = lanes[np.isin(results["status"][lanes], usable)]
        if not len(lanes):
            break
        found = problem.in_groups(functools.partial(derivatives, lanes), len(lanes), width)
        gradient = found["gradient"].astype(float)
        step = _ascent(gradient, found["hessian"].astype(float))
        # Steps that stay near 1 while the gain dies away are heading for the end of the range.
        outward = (np.abs(step) > 0.5) & (step * free[lanes] > 0)
        edge[lanes] = outward & ((np.abs(gradient) < eps**0.5) | (np.abs(free[lanes]) >= limits))
        moving = (
            ~edge[lanes] & (np.abs(step) > 2 * eps**0.5) & (np.abs(step * gradient) > eps)
        ).any(axis=1)
        # At the end of a bounded range the likelihood may grow without limit, so the dispersion
        # would never settle.
        moving &= ~(edge[lanes] & (np.abs(free[lanes]) >= limits)).any(axis=1)
        results["status"][lanes[~np.isfinite(gradient).all(axis=1)]] = Status.STALLED.code
        lanes, step = lanes[moving], np.where(edge[lanes], 0, step)[moving]
        if not len(lanes):
            break
        # Steps that shrink slowly, as when a parameter trades off against the coefficients, are
        # extrapolated.
        with np.errstate(all="ignore"):
            hurry = np.nan_to_num(last[lanes] / (proposed[lanes] - step), posinf=0, neginf=0)
        hurry = np.where((step * last[lanes] > 0) & (hurry < 0), 4, np.where(hurry > 1.5, hurry, 1))
        proposed[lanes] = step
        radius[lanes] = np.where(
            step * last[lanes] < 0, np.abs(last[lanes]) / 2, np.minimum(2 * radius[lanes], 4)
        )
        last[lanes] = step = np.clip(hurry * step, -radius[lanes], radius[lanes])
        free[lanes] = np.clip(free[lanes] + step, -limits, limits)
        if names:
            # From so far out, a separated column would look aliased.
            separated = results["status"][lanes] == Status.SEPARATION.code
            again = solve(at(lanes), np.where(separated[:, None], np.nan, results["coef"][lanes]))
            again["n_iter"] = results["n_iter"][lanes] + again["n_iter"]
            put(results, lanes, again, count)
    else:
        results["status"][lanes if names else []] = Status.MAX_ITER.code

    if family.kind == "negative_binomial" and names:
        free[edge[:, 0] & (free[:, 0] > 0), 0] = np.inf
    elif names:
        results["status"][edge[:, : len(names)].any(axis=1)] = Status.BOUNDARY.code
    dispersion = (
        np.exp(free[:, -1]) if size > len(names) else np.full(count, family.parts.dispersion)
    )
    return at(np.arange(count)), results | {
        "dispersion": dispersion,
        "edge": edge[:, : len(names)].any(axis=1),
    }


def _ascent(gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """Newton's step, turned uphill along any direction in which the likelihood is not concave."""
    scale = 1 / np.sqrt(np.abs(np.nan_to_num(np.diagonal(hessian, axis1=1, axis2=2))) + 1e-300)
    values, axes = np.linalg.eigh(np.nan_to_num(hessian) * scale[:, :, None] * scale[:, None])
    along = np.einsum("lij,li->lj", axes, np.nan_to_num(gradient) * scale) / np.maximum(
        np.abs(values), 1e-6
    )
    return scale * np.einsum("lij,lj->li", axes, along)
