"""Whether one fit is a special case of another, judged by their rows and the span of their columns.

Combinations of the smaller model's columns, called probes, are regressed on the larger model's. A
nested model leaves no residual, however either is parametrised.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm.fitting.monitor import Arrays
from jaxglm.objective import statistics
from jaxglm.objective.objective import Batch, Objective
from jaxglm.results.training import Training

PROBES = 8  # regressed in one pass
LEFTOVER = {"float64": 1e-10, "float32": 1e-5}  # the share of squares that rounding can explain
ROUNDING = {"float64": 1e-12, "float32": 1e-6}


def _facts(objective: Objective, name: str) -> Array:
    """A per-row column with its default filled in, and 0 in the rows that do not count."""

    def one(batch: Batch) -> Array:
        if name == "weights":
            return jnp.stack([batch.weights, statistics.repeats(batch)], axis=1)
        values = batch.columns.get(name, 0 * batch.weights).reshape(len(batch.weights), -1)
        return jnp.where(batch.weights[:, None] > 0, values, 0)

    return objective.each(one, objective.block_rows())


def _product(objective: Objective, batch: Batch, coefs: Array) -> Array:
    """X times each column of `coefs`, as (rows, classes, probes)."""
    parts = objective.design.split(coefs.reshape(objective.design.width, -1))
    return batch.x.matvec(parts).reshape(len(batch.weights), -1, coefs.shape[1])


def _probes(objective: Objective, coefs: Array) -> Array:
    size = objective.block_rows(coefs.shape[1])
    return objective.each(lambda batch: _product(objective, batch, coefs), size)


def _residual_sums(objective: Objective, coef: Array, fitted: Array) -> dict[str, Array]:
    """XᵀWr and rᵀWr, for Fisher's weights W and each probe's residual r."""

    def one(batch: Batch) -> dict[str, Array]:
        z = batch.predictor(objective.split(coef))
        residual = batch.columns["probes"] - _product(objective, batch, fitted)
        residual = jnp.where(batch.weights[:, None, None] > 0, residual, 0)
        fisher = batch.weigh(jax.vmap(objective.likelihood.information)(z))
        weighted = fisher.reshape(len(z), residual.shape[1], -1) @ residual
        cross = objective.design.join(batch.x.rmatvec(weighted.reshape(len(z), -1)))
        return {"cross": cross.reshape(fitted.shape), "squares": (residual * weighted).sum((0, 1))}

    return objective.total(one, objective.block_rows(fitted.shape[1]))


def _regress(large: Training, root: np.ndarray, probes: np.ndarray) -> tuple[Any, np.ndarray]:
    """The probes in the larger model's whitened coordinates, and which fits fail to span them."""
    task, problem = large.task, large.problem

    def sums(fitted: np.ndarray) -> Arrays:
        parts: list[Any] = []
        first = 0
        for window in task.source.windows():
            stop = first + window.pieces[-1].where.stop
            own = problem.members.columns(large.points.member) if problem.members else {}
            rows = window.owning(own | {"probes": probes[:, first:stop]})
            parts += rows.run(_residual_sums, task.lanes, (large.coef, fitted), {})
            first = stop
        total = jax.tree.map(lambda *terms: sum(map(np.asarray, terms)), *parts)
        return task.source.layout.devices.meet(total)

    before = sums(np.zeros((*large.coef.shape, probes.shape[-1]), problem.dtype))
    white = root @ before["cross"]
    after = sums(root.mT @ white)
    # Whatever a second regression would remove is rounding in the first.
    again = root @ after["cross"]
    leftover = after["squares"] - (again**2).sum(axis=1)
    return white + again, leftover / np.where(before["squares"] > 0, before["squares"], 1)


def _cluster_statistic(spanned: np.ndarray, gap: np.ndarray, meat: np.ndarray, df: int) -> float:
    """Wald's statistic for the part of `gap` outside the smaller model's columns, in one fit."""
    if df < 1 or not all(np.isfinite(array).all() for array in (spanned, gap, meat)):
        return np.nan
    outside = np.linalg.qr(spanned, mode="complete").Q[:, spanned.shape[1] :]
    values, axes = np.linalg.eigh(outside.T @ meat @ outside)
    # Effects that are constant within clusters can have no variance between them.
    if values[-df] <= 100 * np.finfo(meat.dtype).eps * np.trace(meat):
        return np.nan
    return float(((gap @ outside @ axes[:, -df:]) ** 2 / values[-df:]).sum())


def _compare(small: Training, large: Training, valid: np.ndarray, clustered: bool) -> Arrays:
    problem, count = large.problem, large.points.size
    precision = min(np.dtype(fits.problem.dtype) for fits in (small, large)).name
    close = functools.partial(np.isclose, rtol=ROUNDING[precision], atol=0)

    def facts(name: str) -> list[np.ndarray]:
        return [fits.task.each(_facts, name=name) for fits in (small, large)]

    for name, title in ("weights", "weights"), ("y", "responses"):
        first, second = facts(name)
        same = first.shape == second.shape and bool(close(first, second).all())
        if not all(problem.source.layout.devices.gather(same)):
            raise ValueError(
                f"The fits have different {title}, or different rows. "
                "anova needs both fitted to the same rows, in the same order."
            )

    # Nesting is a matter of all the rows, including those that a separated fit sets aside.
    whole = large.with_every_row()
    root = np.asarray(whole.inverse_root())

    def require_spanned(probes: np.ndarray) -> None:
        if (_regress(whole, root, probes)[1][valid] > LEFTOVER[precision]).any():
            raise ValueError(
                "The models are not nested: the larger one's columns must be able to reproduce "
                "the smaller one's columns and offset. Compare others by aic."
            )

    def combine(coefs: np.ndarray) -> np.ndarray:
        coefs = coefs * ~replace(small, limit=None).held[..., None]
        return small.task.each(_probes, coefs.astype(small.problem.dtype))

    size = small.problem.size
    mixed = combine(np.random.default_rng(0).normal(size=(size, 2)))
    first, second = facts("offset")
    shift = np.where(close(first, second), 0, first - second)
    shift = np.broadcast_to(shift, mixed.shape[:3])[..., None]
    require_spanned(np.concatenate([mixed, shift], axis=-1))
    if not clustered:
        return {"statistic": np.full(count, np.nan)}

    chunks = (np.eye(size, min(size, PROBES), -start) for start in range(0, size, PROBES))
    root = root if whole is large else np.asarray(large.inverse_root())
    parts = [_regress(large, root, combine(chunk))[0] for chunk in chunks]
    spanned = np.concatenate(parts, axis=-1)[..., :size]
    links = [
        fits.task.each(statistics.row_values, fits.coef, kind="link") for fits in (small, large)
    ]
    gap = _regress(large, root, (links[1] - links[0]).reshape(shift.shape))[0][..., 0]
    meat = large.whitened_covariance("cluster", root).astype(problem.dtype)
    df = (~large.held).sum(axis=1) - (~small.held).sum(axis=1)
    found = [
        _cluster_statistic(spanned[k][:, ~small.held[k]], gap[k], meat[k], df[k])
        for k in range(count)
    ]
    return {"statistic": np.array(found)}


def check(small: Training, large: Training, valid: np.ndarray, clustered: bool) -> np.ndarray:
    """Refuse fits that are not nested, judging columns only where the fits are `valid`.

    If `clustered`, the result is the cluster-robust Wald statistic of what the larger one adds.
    """
    problem = large.problem
    with jax.enable_x64(True):
        small.problem.source.check_unchanged()
    numbers = 8 * problem.size**2 + 3 * PROBES * problem.source.n_rows * problem.classes
    partners = np.arange(large.points.size) % small.points.size

    def compare(some: Training, index: np.ndarray, valid: np.ndarray) -> Arrays:
        return _compare(small.take(index), some, valid, clustered)

    return large.by_group(compare, numbers, partners, valid)["statistic"]
