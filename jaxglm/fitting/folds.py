"""Keeping a fold's coefficients free of its held-out rows.

A solver leaves a coefficient where it found it if the training rows say nothing about it, so a
start that has seen the held-out rows would stay in the answer.
"""

import functools
from dataclasses import dataclass, field

import numpy as np

from jaxglm.fitting.problem import Points, Problem
from jaxglm.objective import passes
from jaxglm.objective.sources import Source
from jaxglm.solvers.compiled import LARGEST_HESSIAN

LEAST_SAMPLE = 3000
ROWS_PER_COLUMN = 10
LEAST_EIGENVALUE = 1e-3  # of the Gram matrix at unit diagonal
LEAST_SHARE = 0.05  # of all the rows' Gram matrix, in every direction
ROUNDING = 1e-11
LEAST_VARIANCE = 1e-12  # as a share of a column's mean square; below it the column is constant


def _is_positive(matrix: np.ndarray, diagonal: np.ndarray, least: float) -> bool:
    """Whether every eigenvalue is above `least`, in the units that make `diagonal` 1."""
    length = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    try:
        root = np.linalg.cholesky(matrix / length / length[:, None] - least * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        return False
    return bool(np.isfinite(root).all())


@dataclass
class Borrowing:
    """Decides which folds may start from a fit to other rows. Rows are weighed at that `fit`."""

    problem: Problem
    point: Points
    fit: np.ndarray
    known: dict[int, bool] = field(default_factory=dict)

    def _gram(self, source: Source, fold: int) -> np.ndarray:
        task = self.problem.task(self.point._replace(fold=np.array([fold])), source)
        sums = task.total(passes.sums, self.fit[None], np.ones(1, bool), curvature="columns")
        return np.asarray(sums["gram"], float)[0] / float(sums["weight"][0])

    @functools.cached_property
    def _of_all_rows(self) -> np.ndarray:
        return self._gram(self.problem.source, -1)

    def _determines(self, fold: int) -> bool:
        """Whether a sample of the fold's training rows determines all that any rows do."""
        source, columns = self.problem.source, self.problem.size // self.problem.classes
        if columns > min(LARGEST_HESSIAN, source.n_rows):
            return False
        gram = self._gram(source.sample(max(LEAST_SAMPLE, ROWS_PER_COLUMN * columns)), fold)
        if _is_positive(gram, np.diagonal(gram), LEAST_EIGENVALUE):
            return True
        # A dependence that every row shares, as the levels of a factor do, can hide nothing.
        whole = self._of_all_rows
        return _is_positive(gram - LEAST_SHARE * whole, np.diagonal(whole), -ROUNDING)

    def allows(self, fold: int) -> bool:
        if fold not in self.known:
            self.known[fold] = fold < 0 or self._determines(fold)
        return self.known[fold]


def without_unseen_columns(problem: Problem, points: Points, coef: np.ndarray) -> np.ndarray:
    """The same fits, with no effect for a column that is constant on a fold's training rows."""
    lanes = np.flatnonzero(points.fold >= 0)
    if not len(lanes):
        return coef
    mean, square = problem.moments(points.take(lanes))
    if problem.schema.intercept:
        least = max(LEAST_VARIANCE, 8 * float(np.finfo(problem.dtype).eps))
        unseen = square - mean**2 <= least * square
        unseen[:, 0] = False
    else:
        unseen = square == 0
    if problem.terms.lower is not None:
        unseen &= (problem.terms.lower <= 0) & (problem.terms.upper >= 0)
    if not unseen.any():
        return coef
    by_column = coef.reshape(points.size, -1, problem.classes).copy()
    dropped = np.where(unseen[..., None], by_column[lanes], 0)
    by_column[lanes] -= dropped
    by_column[lanes, 0] += (mean[..., None] * dropped).sum(axis=1)
    return by_column.reshape(coef.shape)
