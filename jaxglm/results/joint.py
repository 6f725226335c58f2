"""Covariances that allow for estimated family parameters, and those parameters' own errors.

Under a link for the mean, the coefficients are orthogonal to such parameters and nothing is needed.
Where the linear predictor is the natural parameter, the two can trade off against each other.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm.fitting.problem import Task
from jaxglm.objective import statistics
from jaxglm.objective.objective import Batch, Objective


def _densities(objective: Objective, batch: Batch, names: tuple[str, ...]) -> Callable[..., Array]:
    """Each row's log-likelihood, given z and the named parameters followed by φ."""

    def densities(z: Array, point: Array) -> Array:
        likelihood = objective.likelihood.with_params(dict(zip(names, point[:-1], strict=True)))
        each = jax.vmap(likelihood.log_density, (0, 0, None, 0))
        density = each(z, batch.y, point[-1], statistics.prior_weights(batch))
        return jnp.where(batch.weights > 0, statistics.repeats(batch) * density, 0)

    return densities


def _information(
    objective: Objective, coef: Array, point: Array, names: tuple[str, ...], coupled: bool = True
) -> dict[str, Array]:
    """The observed information of the parameters with each other, and if they are `coupled`, with
    the coefficients.
    """

    def one(batch: Batch) -> dict[str, Array]:
        z, densities = batch.predictor(objective.split(coef)), _densities(objective, batch, names)
        if not coupled:
            return {"own": jax.jacfwd(jax.jacfwd(lambda at: -densities(z, at).sum()))(point)}
        slopes = jax.grad(lambda z, point: -densities(z, point).sum(), (0, 1))
        mixed, own = jax.jacfwd(slopes, 1)(z, point)
        mixed = jnp.where(batch.weights[:, None] > 0, mixed.reshape(len(z), -1), 0)
        cross = objective.design.join(batch.x.rmatvec(mixed))
        return {"cross": cross.reshape(len(coef), -1), "own": own}

    return objective.total(one, objective.block_rows(16))


def _score_sums(
    objective: Objective, coef: Array, point: Array, mix: Array, names: tuple[str, ...], count: int
) -> Array:
    """The scores of the coefficients and parameters, times `mix`.

    They are summed within `count` clusters, or with a count of 0 their squares are summed.
    """

    def add(sums: Array, batch: Batch) -> Array:
        z, densities = batch.predictor(objective.split(coef)), _densities(objective, batch, names)
        slopes = jax.grad(lambda z: densities(z, point).sum())(z).reshape(len(z), 1, -1)
        x = objective.design.join([part.array() for part in batch.x.parts], axis=1)
        parts = (x[:, :, None] * slopes).reshape(len(z), -1), jax.jacfwd(densities, 1)(z, point)
        scores = jnp.where(batch.weights[:, None] > 0, jnp.concatenate(parts, axis=1) @ mix.T, 0)
        if count:
            return sums.at[batch.columns["clusters"]].add(scores, mode="drop")
        return (
            sums + (scores.T / jnp.where(batch.weights > 0, statistics.repeats(batch), 1)) @ scores
        )

    zeros = jnp.zeros((count or len(mix), len(mix)), coef.dtype)
    return objective.fold(add, zeros, objective.block_rows(len(coef) // 4 + 16))


def _point(task: Task, names: tuple[str, ...], dispersion: np.ndarray) -> tuple[np.ndarray, int]:
    """The parameters followed by φ, and how many of these were estimated."""
    point = np.column_stack([*(task.points.params[name] for name in names), dispersion])
    free = len(names) + (task.lanes.likelihood.value.family.parts.dispersion is None)
    return point.astype(task.source.layout.dtype), free


def _inverse(matrix: np.ndarray) -> np.ndarray:
    """NaN for a fit that is not at a maximum, and so must not stop the rest of a batch."""
    good = (np.linalg.eigvalsh(np.nan_to_num(matrix))[:, 0] > 0)[:, None, None]
    return np.where(good, np.linalg.inv(np.where(good, matrix, np.eye(matrix.shape[1]))), np.nan)


def parameter_errors(
    task: Task,
    coef: np.ndarray,
    root: np.ndarray | None,
    names: tuple[str, ...],
    dispersion: np.ndarray,
) -> np.ndarray:
    """As (fits, names). Without a `root` the coefficients are orthogonal to the parameters."""
    point, free = _point(task, names, dispersion)
    found = task.total(_information, coef, point, names=names, coupled=root is not None)
    own = np.asarray(found["own"])[:, :free, :free]
    if root is not None:
        cross = root @ np.asarray(found["cross"])[..., :free]
        own = own - dispersion[:, None, None] * (cross.mT @ cross)
    return np.sqrt(np.diagonal(_inverse(own), axis1=1, axis2=2))[:, : len(names)]


def covariance(
    task: Task,
    coef: np.ndarray,
    root: np.ndarray,
    names: tuple[str, ...],
    dispersion: np.ndarray,
    kind: str,
    n_clusters: int,
) -> np.ndarray:
    """Of the coefficients, in the coordinates that `root` whitens, before any dispersion or
    small-sample factor.
    """
    if kind in ("HC2", "HC3"):
        raise ValueError(
            f"{kind} cannot allow for the estimate of {names[0]}. Use HC0, HC1 or the bootstrap."
        )
    point, free = _point(task, names, dispersion)
    phi = dispersion[:, None, None]
    found: dict[str, Any] = task.total(_information, coef, point, names=names)
    cross = root @ np.asarray(found["cross"])[..., :free] * phi
    own = np.asarray(found["own"])[:, :free, :free] * phi
    shares = cross @ _inverse(own - cross.mT @ cross)
    bread = np.eye(root.shape[1]) + shares @ cross.mT
    if kind == "model":
        return bread
    unused = np.zeros((*root.shape[:2], point.shape[1] - free))
    mix = (phi * np.concatenate([bread @ root, -shares, unused], axis=2)).astype(coef.dtype)
    count = 1 << n_clusters.bit_length() if kind == "cluster" else 0
    sums = np.asarray(task.total(_score_sums, coef, point, mix, names=names, count=count))
    return sums.mT @ sums if count else sums
