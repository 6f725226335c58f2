"""Losses by which fits are scored on rows, lower being better."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxglm.errors import unknown
from jaxglm.families import Likelihood
from jaxglm.fitting.problem import Task
from jaxglm.objective import statistics
from jaxglm.objective.objective import HELD_OUT, TRAINING

_SYNONYMS = {
    "log_loss": "nll",
    "negative_log_likelihood": "nll",
    "mean_squared_error": "mse",
    "mean_absolute_error": "mae",
    "misclassification": "error",
}
NAMES = ("deviance", "nll", "mse", "rmse", "mae", "error", "auc")
Metric = str | Callable


def check_metric(metric: Metric, likelihood: Likelihood) -> Metric:
    if callable(metric):
        return metric
    name, family = _SYNONYMS.get(str(metric).lower(), str(metric).lower()), likelihood.family
    if name not in NAMES:
        raise unknown("metric", metric, NAMES)
    if name == "nll" and not likelihood.has_density and family.kind != "custom":
        raise ValueError(f"The {family.name} family has no likelihood. Use metric='deviance'.")
    binary = family.kind in ("binomial", "quasibinomial")
    classifier = binary or family.kind == "multinomial" or likelihood.shape
    if (name == "auc" and not binary) or (name == "error" and not classifier):
        raise ValueError(f"metric={metric!r} scores a classifier, not a {family.name} model.")
    return name


def _one_minus_auc(y: np.ndarray, mean: np.ndarray, weights: np.ndarray) -> float:
    """The chance that a failure is ranked above a success, with ties counting half."""
    ranks = np.unique(mean, return_inverse=True)[1]
    successes, failures = np.bincount(ranks, weights * y), np.bincount(ranks, weights * (1 - y))
    pairs = successes.sum() * failures.sum()
    return failures @ (successes.cumsum() - successes / 2) / pairs if pairs else np.nan


def _apply(metric: Callable, y: np.ndarray, mean: np.ndarray, weights: np.ndarray) -> float:
    """`metric(y, mean)` gives a loss per row, or one for all; if it can take the weights, it is
    given them.
    """
    taken = inspect.signature(metric).parameters
    required = [
        name
        for name, p in taken.items()
        if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
    ]
    keyword = next((name for name in ("sample_weight", "weights") if name in taken), None)
    extra = ((), {keyword: weights}) if keyword else ((weights,) if len(required) > 2 else (), {})
    loss = np.asarray(metric(y, mean, *extra[0], **extra[1]), float)
    return float(np.average(loss, weights=weights) if loss.ndim else loss)


def score(
    task: Task, coef: np.ndarray, dispersion: np.ndarray, metric: Metric, role: int = TRAINING
) -> np.ndarray:
    """Each lane's loss on the rows that have this role for it."""
    if isinstance(metric, str) and metric != "auc":
        name = {"nll": "loglik", "rmse": "mse"}.get(metric, metric)
        sums = task.total(
            statistics.measures, coef, dispersion.astype(coef.dtype), names=(name,), role=role
        )
        by_count = (
            name == "loglik" and task.lanes.likelihood.value.family.parts.weights_scale_dispersion
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            mean = np.asarray(sums[name], float) / np.asarray(
                sums["count" if by_count else "weight"]
            )
        return -mean if metric == "nll" else np.sqrt(mean) if metric == "rmse" else mean
    source = task.source
    if source.layout.devices.across_hosts:
        raise ValueError(
            "Across hosts, a metric must be a sum over rows: choose one by name, other than 'auc'."
        )
    y: Any = source.column("y")
    weights, folds, losses = source.column("weights"), source.column("folds"), []
    for fold, mean in zip(
        task.points.fold, task.each(statistics.row_values, coef, kind="mean"), strict=True
    ):
        used = np.ones(len(y), bool) if weights is None else weights > 0
        if role == HELD_OUT and folds is not None:
            used &= folds == fold if folds.ndim == 1 else folds[:, fold] == HELD_OUT
        rows = y[used], mean[used], np.ones(used.sum()) if weights is None else weights[used]
        finite = np.isfinite(rows[1]).all()
        losses.append(
            _apply(_one_minus_auc if isinstance(metric, str) else metric, *rows)
            if finite
            else np.nan
        )
    return np.array(losses)
