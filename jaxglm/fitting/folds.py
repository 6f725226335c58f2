"""Keeping a fold's coefficients free of its held-out rows.

A solver leaves a coefficient where it found it if the training rows say nothing about it, so a
start that has seen the held-out rows would stay in the answer.
"""

import numpy as np

from jaxglm.fitting.problem import Points, Problem
from jaxglm.objective import passes
from jaxglm.solvers.compiled import LARGEST_HESSIAN

LEAST_SAMPLE = 3000
ROWS_PER_COLUMN = 10
LEAST_EIGENVALUE = 1e-3  # of the Gram matrix at unit diagonal
LEAST_VARIANCE = 1e-12  # as a share of a column's mean square; below it the column is constant


def forgets_its_start(problem: Problem, point: Points, start: np.ndarray) -> bool:
    """Whether the point's training rows determine every coefficient, as a sample of them shows."""
    columns = problem.size // problem.classes
    if columns > min(LARGEST_HESSIAN, problem.source.n_rows):
        return False
    sample = problem.source.sample(max(LEAST_SAMPLE, ROWS_PER_COLUMN * columns))
    task = problem.task(point, sample)
    sums = task.total(passes.sums, start[None], np.ones(1, bool), curvature="columns")
    gram = np.asarray(sums["gram"], float)[0]
    length = np.sqrt(np.diagonal(gram))
    if not (np.isfinite(gram).all() and length.all()):
        return False
    unit = gram / length / length[:, None]
    try:
        np.linalg.cholesky(unit - LEAST_EIGENVALUE * np.eye(columns))
    except np.linalg.LinAlgError:
        return False
    return True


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
