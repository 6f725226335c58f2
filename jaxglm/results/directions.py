"""Directions in which coefficients can move without changing the predictor of a set of rows.

They are the null space of those rows. Another row is estimable only if it does not move either.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm.objective.objective import Batch, Objective

# The share of a sum's terms that rounding can leave, where the sum should be zero.
NEGLIGIBLE = {"float64": 1e-6, "float32": 2e-3}


def compensated(moves: np.ndarray, gram: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Moves of held coefficients, (lanes, moves, P), with the others making up for them."""
    for _ in range(2):  # the second round removes the bias of the factor's ridge
        moves = moves - moves @ gram @ root.mT @ root
    return moves


def shifts(objective: Objective, batch: Batch, directions: Array) -> tuple[Array, Array]:
    """How far each row moves along each of the (directions, columns), and the size of the terms
    of that sum. Both are (rows, directions).
    """
    split = objective.design.split
    squares = batch.x.squared().matvec(split(directions.T**2))
    return batch.x.matvec(split(directions.T)), jnp.sqrt(squares)


def departures(objective: Objective, directions: Array, slack: Array, share: float) -> Array:
    """Whether each row moves by more than the `slack` plus a `share` of its terms."""

    def one(batch: Batch) -> Array:
        shift, size = shifts(objective, batch, directions)
        return (jnp.abs(shift) > slack + share * size).any(axis=1)

    return objective.each(one, objective.block_rows(len(directions)))


def blends(count: int, size: int) -> np.ndarray:
    """Weights, (count, size), by which a few random directions stand for a whole space."""
    return np.random.default_rng(0).uniform(1, 2, (count, size))


def unaffected(matrix: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """For each fit, (q, q) combinations of the q rows of `matrix` that span all those which its
    `directions` leave alone.
    """
    tolerance = NEGLIGIBLE[directions.dtype.name]

    def lengths(values: np.ndarray, axis: int) -> np.ndarray:
        norms = np.linalg.norm(values, axis=axis, keepdims=True)
        return np.where(norms > 0, norms, 1)

    moved = matrix @ directions.mT
    moved[np.abs(moved) <= tolerance * (np.abs(matrix) @ np.abs(directions).mT)] = 0
    moved /= lengths(moved, 1)
    scale = lengths(moved, 2)
    moved /= scale
    projector = np.eye(len(matrix)) - moved @ np.linalg.pinv(moved, tolerance)
    return np.where(np.abs(projector) > tolerance, projector, 0) / scale.mT
