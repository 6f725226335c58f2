"""The sums and per-row values from which fit statistics, errors and predictions are made."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxglm.design.blocks import scale_rows
from jaxglm.families import Likelihood
from jaxglm.objective import passes
from jaxglm.objective.objective import TRAINING, Batch, Objective
from jaxglm.objective.passes import Sums


def repeats(batch: Batch) -> Array:
    """How many observations each row stands for."""
    return jnp.where(batch.weights > 0, batch.columns.get("repeats", 1), 0).astype(
        batch.weights.dtype
    )


def prior_weights(batch: Batch) -> Array:
    return jnp.where(batch.weights > 0, batch.weights / repeats(batch), 1)


def log_likelihood(likelihood: Likelihood, batch: Batch, z: Array, dispersion: Array) -> Array:
    density = jax.vmap(likelihood.log_density, (0, 0, None, 0))(
        z, batch.y, dispersion, prior_weights(batch)
    )
    return repeats(batch) @ jnp.where(batch.weights > 0, density, 0)


def _row_measure(likelihood: Likelihood, name: str, z: Array, y: Array) -> Array:
    if name in ("deviance", "loss", "pearson"):
        return getattr(likelihood, name)(z, y)
    mean, target = likelihood.mean(z), likelihood.family.statistic(y)
    if name == "error":
        return (
            1 - target[mean.argmax()]
            if likelihood.shape
            else jnp.where(mean > 0.5, 1 - target, target)
        )
    return (jnp.abs(mean - target) ** {"mae": 1, "mse": 2}[name]).sum()


def measures(
    objective: Objective,
    coef: Array,
    dispersion: Array,
    names: tuple[str, ...],
    role: int = TRAINING,
) -> Sums:
    """Σw, the number of observations, and the weighted sum of each named measure, over the rows in
    a role.
    """
    coefs, likelihood = objective.split(coef), objective.likelihood

    def one(batch: Batch) -> Sums:
        z, sums = (
            batch.predictor(coefs),
            {"weight": batch.weights.sum(), "count": repeats(batch).sum()},
        )
        for name in names:
            if name == "loglik":
                sums[name] = log_likelihood(likelihood, batch, z, dispersion)
            else:
                sums[name] = batch.weigh(
                    jax.vmap(lambda z, y, name=name: _row_measure(likelihood, name, z, y))(
                        z, batch.y
                    )
                ).sum()
        return sums

    return objective.total(one, role=role)


def information(objective: Objective, coef: Array) -> Sums:
    """Fisher's information at unit dispersion."""
    coefs = objective.split(coef)

    def one(batch: Batch) -> Sums:
        h = _fisher(objective, batch, batch.predictor(coefs))
        return {
            "gram": batch.x.gram(
                h if objective.likelihood.shape else h[:, 0, 0], objective.width, h.dtype
            )
        }

    return passes.join(objective, objective.total(one, objective.block_rows(gram=True)))


def _whitened(objective: Objective, batch: Batch, root: Array) -> Array:
    """Each row of X times rootᵀ: (rows, K, P), with K = 1 for a scalar η."""
    by_column = root.T.reshape(objective.design.width, -1)
    return batch.x.matvec(objective.design.split(by_column)).reshape(
        len(batch.weights), -1, len(root)
    )


def _slopes(objective: Objective, batch: Batch, z: Array) -> Array:
    slopes = jax.vmap(objective.likelihood.loss_and_slope)(z, batch.y)[1]
    return batch.weigh(slopes).reshape(len(z), -1)


def _fisher(objective: Objective, batch: Batch, z: Array) -> Array:
    h = batch.weigh(jax.vmap(objective.likelihood.information)(z))
    return h if h.ndim == 3 else h[:, None, None]


def _leverage(objective: Objective, batch: Batch, z: Array, root: Array) -> Array:
    """Of one observation in each row."""
    white = _whitened(objective, batch, root)
    together = jnp.einsum(
        "nkl,nkl->n",
        _fisher(objective, batch, z),
        (white[:, :, None] * white[:, None]).sum(axis=-1),
    )
    return together / jnp.where(batch.weights > 0, repeats(batch), 1)


def _whitened_gram(objective: Objective, root: Array, weights: Callable[[Batch], Array]) -> Array:
    def one(batch: Batch) -> Array:
        white = _whitened(objective, batch, root)
        return jnp.einsum("nkp,nkl,nlq->pq", white, weights(batch), white)

    return objective.total(one, objective.block_rows(len(root) // 4 + 1, gram=True))


def whitened_information(objective: Objective, coef: Array, root: Array) -> Array:
    """root·information·rootᵀ, formed row by row, which keeps the digits that nearly collinear
    columns would lose.
    """
    coefs = objective.split(coef)
    return _whitened_gram(
        objective, root, lambda batch: _fisher(objective, batch, batch.predictor(coefs))
    )


def _squared_slopes(
    objective: Objective, batch: Batch, coef: Array, root: Array, power: int
) -> Array:
    """(rows, K, K), each divided by (1 − leverage) to a power."""
    z = batch.predictor(objective.split(coef))
    slopes = _slopes(objective, batch, z)
    share = 1 / jnp.where(batch.weights > 0, repeats(batch), 1)
    if power:
        spare = 1 - _leverage(objective, batch, z, root)
        share = jnp.where(spare > jnp.finfo(z.dtype).eps ** 0.6, share / spare**power, 0)
    return scale_rows(share, slopes[:, :, None] * slopes[:, None])


def meat(objective: Objective, coef: Array, root: Array, power: int) -> Sums:
    """The sum of the observations' squared scores."""

    def one(batch: Batch) -> Sums:
        squares = _squared_slopes(objective, batch, coef, root, power)
        weights = squares if objective.likelihood.shape else squares[:, 0, 0]
        return {"gram": batch.x.gram(weights, objective.width, squares.dtype)}

    outputs = len(root) // 4 + 1 if power else 1
    return passes.join(objective, objective.total(one, objective.block_rows(outputs, gram=True)))


def whitened_meat(objective: Objective, coef: Array, root: Array, power: int) -> Array:
    """root·meat·rootᵀ, formed row by row."""
    return _whitened_gram(
        objective, root, lambda batch: _squared_slopes(objective, batch, coef, root, power)
    )


def cluster_scores(objective: Objective, coef: Array, first: Array, count: int) -> Sums:
    """The summed scores and weights of `count` clusters, from number `first` on."""
    coefs, design = objective.split(coef), objective.design

    def add(sums: Sums, batch: Batch) -> Sums:
        slopes, at = (
            _slopes(objective, batch, batch.predictor(coefs)),
            batch.columns["clusters"] - first,
        )
        x = design.join([part.array() for part in batch.x.parts], axis=1)
        scores = (x[:, :, None] * slopes[:, None]).reshape(len(x), -1)
        terms = {"scores": scores, "weight": batch.weights}
        return {
            key: sums[key].at[at].add(terms[key], mode="drop", wrap_negative_indices=False)
            for key in sums
        }

    zeros = {
        "scores": jnp.zeros((count, len(coef)), coef.dtype),
        "weight": jnp.zeros(count, coef.dtype),
    }
    return objective.fold(add, zeros, objective.block_rows(len(coef) // 4 + 1))


def row_values(objective: Objective, coef: Array, root: Any = None, *, kind: str) -> Array:
    """A prediction, a residual, a leverage, or with "variance" ‖root·x‖², for each row."""
    coefs, likelihood = objective.split(coef), objective.likelihood

    def one(batch: Batch) -> Array:
        z = batch.predictor(coefs)
        if kind in ("link", "mean"):
            # A link can turn an infinite z into a finite mean, which would hide an infinite value
            # in X.
            return (
                z
                if kind == "link"
                else jnp.where(jnp.isfinite(z), jax.vmap(likelihood.mean)(z), jnp.nan)
            )
        if kind == "variance":
            return (_whitened(objective, batch, root) ** 2).sum(axis=-1).reshape(z.shape)
        if kind == "leverage":
            return _leverage(objective, batch, z, root)
        gap = jax.vmap(likelihood.family.statistic)(batch.y) - jax.vmap(likelihood.mean)(z)
        if kind in ("response", "working"):
            return gap if kind == "response" else gap / jax.vmap(jax.grad(likelihood.mean))(z)
        square = jnp.where(
            batch.weights > 0,
            prior_weights(batch) * jax.vmap(getattr(likelihood, kind))(z, batch.y),
            0,
        )
        return (1 if likelihood.shape else jnp.sign(gap)) * jnp.sqrt(jnp.maximum(square, 0))

    return objective.each(one, objective.block_rows(1 if root is None else len(root) // 4 + 1))
