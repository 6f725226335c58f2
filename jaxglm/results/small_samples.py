"""Tests that hold their level when each of many fits estimates θ from a few samples.

θ plays the part of a normal model's variance. Its maximum-likelihood estimate leaves that variance
too small by (n − p)/n, and the estimate is uncertain, which t and F on n − p degrees allow for.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm.fitting.monitor import Arrays
from jaxglm.objective.objective import Batch, Objective
from jaxglm.results.record import Record
from jaxglm.results.training import Training

TIES = 0.25  # the variance that whole numbers can hide by coming out equal
FEW_DEGREES = 20  # beyond these, a spread below Poisson's counts for less and less


def _spreads(objective: Objective, coef: Array) -> dict[str, Array]:
    """Pearson's statistic, and the least that Poisson counts can be trusted to show."""
    likelihood = objective.likelihood

    def one(batch: Batch) -> dict[str, Array]:
        z = batch.predictor(objective.split(coef))
        least = jnp.minimum(TIES / jax.vmap(likelihood.mean)(z), 1)
        pearson = jax.vmap(likelihood.pearson)(z, batch.y)
        return {"pearson": batch.weigh(pearson).sum(), "least": batch.weigh(least).sum()}

    return objective.total(one)


def scale(record: Record) -> np.ndarray:
    """The factor for each fit's covariance. It tends to 1 as the samples grow."""
    n = record.n_informative
    degrees = np.where(record.df_resid > 0, record.df_resid, np.nan)
    spread = np.ones(len(record))
    # An infinite θ has stopped following the spread of the counts, so Pearson's takes over.
    if len(lanes := np.flatnonzero(np.isinf(record.params["theta"]) & (degrees > 0))):

        def spreads(some: Training) -> Arrays:
            return some.task.total(_spreads, some.coef)

        rows = record.rows("A small-sample test").take(lanes)
        sums = rows.by_group(spreads, 4 * rows.problem.size)
        seen = np.minimum(np.maximum(sums["pearson"], sums["least"]) / n[lanes], 1)
        spread[lanes] = seen ** np.minimum(FEW_DEGREES / degrees[lanes], 1)
    return spread * n / degrees


def scaled_drop(large: Record, ratio: np.ndarray) -> np.ndarray:
    """F times its degrees of freedom, from twice the log of the likelihood ratio.

    This inverts the relation between the two in a normal model whose variance has a lower limit,
    as that of counts has in Poisson's. Spreads are in units of the larger fit's variance.
    """
    n = np.where(large.df_resid > 0, large.n_informative, np.nan)
    spread = large.values["scale"] * large.df_resid / n
    reach = spread + ratio / n
    with np.errstate(over="ignore"):
        smaller = np.where(reach < 1, reach, np.exp(reach - 1))
    return (smaller / spread - 1) * large.df_resid
