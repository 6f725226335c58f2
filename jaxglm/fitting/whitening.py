"""An inverse root of Fisher's information that keeps the digits of nearly collinear columns.

A Gram matrix squares the condition number, so it resolves columns to about seven digits. Each
further round forms it from rows that the last root has whitened, which gains about as many again.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxglm.compiling import program
from jaxglm.fitting.problem import Task
from jaxglm.objective import statistics
from jaxglm.objective.lanes import over_lanes
from jaxglm.solvers.curvature import RIDGE, Factor, factorize

# From this least eigenvalue up, one factorisation keeps 10 digits in float64 and 5 in float32.
WELL_CONDITIONED = {"float64": 2e-6, "float32": 1e-2}
# The share of a column's length that the earlier ones must leave. In float64 it is that of R's glm.
ALIASED = {"float64": 1e-11, "float32": 1e-3}
LEAST_RIDGE = 1.0  # in rounding errors
ROUNDS = 3


class Whitening(NamedTuple):
    """For each lane, `root.T @ root` inverts the information on the coefficients not `held`."""

    root: np.ndarray
    held: np.ndarray
    sound: np.ndarray  # whether every column is resolved


@program(2, 3)
def _factorize(matrix: Array, held: Array, detect: bool, ridge: float) -> Factor:
    def one(matrix: Array, held: Array) -> Factor:
        return factorize(matrix, held, detect, ridge)

    return over_lanes(one, len(held), matrix, held)


def factors(gram: np.ndarray, held: np.ndarray, detect: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each lane's inverse root, and what it holds: with `detect`, the repeated columns too."""
    factor = _factorize(gram, held, detect, RIDGE)
    return np.asarray(factor.root), np.asarray(factor.held)


def _lengths(task: Task, gram: np.ndarray) -> np.ndarray:
    """Of the columns before they were centred, since that is the size of their rounding."""
    basis, classes = task.source.layout.basis, int(np.prod(task.lanes.likelihood.value.shape))
    squares = np.diagonal(gram, axis1=1, axis2=2).reshape(len(gram), -1, classes)
    centers = np.zeros(squares.shape[1])
    centers[: len(basis.center)] = basis.center / basis.scale
    return np.sqrt(squares + centers[:, None] ** 2 * squares[:, :1]).reshape(len(gram), -1)


def whiten(
    task: Task, coef: np.ndarray, gram: np.ndarray, held: np.ndarray, detect: bool = False
) -> Whitening:
    """With `detect`, the columns that repeat earlier ones are held too."""
    if detect:
        held = held | (np.diagonal(gram, axis1=1, axis2=2) == 0)
    root, _, conditioning = _factorize(gram, held, False, LEAST_RIDGE)
    conditioning = np.asarray(conditioning)
    enough = WELL_CONDITIONED[root.dtype.name]
    resolved = conditioning > 0
    for _ in range(ROUNDS):
        if not ((conditioning > 0) & (conditioning < enough)).any():
            break
        white = task.total(statistics.whitened_information, coef, root)
        factor = _factorize(white, held, False, LEAST_RIDGE)
        root = np.asarray(factor.root) @ np.asarray(root)
        conditioning = np.asarray(factor.conditioning)
        # The root's diagonal is one over the length that the earlier columns leave.
        pivots = ALIASED[root.dtype.name] * np.diagonal(root, axis1=1, axis2=2)
        if detect and (repeats := pivots * _lengths(task, gram) > 1).any():
            return whiten(task, coef, gram, held | repeats, detect)
        resolved = (pivots**2 * np.diagonal(gram, axis1=1, axis2=2) <= 1).all(axis=1)
    return Whitening(root, held, resolved & (conditioning >= enough))
