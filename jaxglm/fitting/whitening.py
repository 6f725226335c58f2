"""An inverse root of Fisher's information that keeps the digits of nearly collinear columns.

A Gram matrix squares the condition number, so it resolves columns to about seven digits. Each
further round forms it from rows that the last root has whitened, which gains about as many again.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxglm.compiling import program
from jaxglm.fitting.problem import Task
from jaxglm.objective import statistics
from jaxglm.objective.lanes import over_lanes
from jaxglm.solvers.curvature import Factor, factorize

# From this least eigenvalue up, one factorisation keeps 10 digits in float64 and 5 in float32.
WELL_CONDITIONED = {"float64": 2e-6, "float32": 1e-2}
ALIASED = 1e-11  # the share of a column's length that the earlier ones must leave, as in R's glm
ROUNDS = 3


class Whitening(NamedTuple):
    """For each lane, `root.T @ root` inverts the information on the coefficients not `held`."""

    root: np.ndarray
    held: np.ndarray
    sound: np.ndarray  # whether the rounds were enough


@program()
def factorize_lanes(matrix: jax.Array, held: jax.Array) -> Factor:
    return over_lanes(
        lambda matrix, held: factorize(matrix, held, False, ridge=1.0), len(held), matrix, held
    )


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
    first = factorize_lanes(gram, held)
    root, conditioning = np.asarray(first.root), np.asarray(first.conditioning)
    enough = WELL_CONDITIONED[root.dtype.name]
    for _ in range(ROUNDS):
        if not ((conditioning > 0) & (conditioning < enough)).any():
            break
        factor = factorize_lanes(task.total(statistics.whitened_information, coef, root), held)
        root, conditioning = np.asarray(factor.root) @ root, np.asarray(factor.conditioning)
        if detect:
            # The root's diagonal is one over the length that the earlier columns leave.
            repeats = ALIASED * _lengths(task, gram) * np.diagonal(root, axis1=1, axis2=2) > 1
            if repeats.any():
                return whiten(task, coef, gram, held | repeats, detect)
    return Whitening(root, held, conditioning >= enough)
