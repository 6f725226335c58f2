"""A grid of settings and folds, fitted as one batch over one copy of X."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxglm.api.call import options_for, record_of
from jaxglm.families import as_family
from jaxglm.fitting.checkpoint import running
from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.parameters import unknown_parameters
from jaxglm.fitting.path import automatic_alphas
from jaxglm.fitting.prepare import prepare
from jaxglm.fitting.problem import Points, Problem
from jaxglm.fitting.run import fit_points
from jaxglm.inputs import folds
from jaxglm.inputs.grid import expand
from jaxglm.inputs.intake import Intake, read
from jaxglm.inputs.options import Options
from jaxglm.inputs.response import takes_labels
from jaxglm.objective.layout import Data
from jaxglm.objective.objective import HELD_OUT, TRAINING
from jaxglm.objective.sources import Memory
from jaxglm.objective.stream import Stream
from jaxglm.results import metrics
from jaxglm.results.record import Record
from jaxglm.results.sweep import Sweep
from jaxglm.results.trouble import warn_of_trouble
from jaxglm.solvers.status import Status
from jaxglm.tables.frames import is_frame


def sweep(
    X: Any,
    y: Any = None,
    family: Any = "gaussian",
    *,
    grid: Any,
    cv: Any = None,
    metric: Any = None,
    refit: bool = True,
    **keywords: Any,
) -> Sweep:
    """Fit a model at every point of a grid, and on every fold. It takes what `fit` takes, and:

    Args:
        grid: a dict of values to combine, or a list of dicts with one point each. Its keys are
            `alpha`, `l1_ratio`, family parameters, and an optax solver's hyperparameters and seed.
            `"alpha": "auto"` is a path of 100.
        cv: a number of folds, a fold label per row (−1: always in training), a column of them, or a
            splitter.
        metric: a loss by name, or a function of (y, mean). The default is the held-out mean
            deviance, or the negative log-likelihood where the points differ in their family
            parameters.
        refit: whether to fit each point on all the rows as well.
    """
    options = options_for(X, {"family": family, **keywords})
    params, places = expand(grid, options, as_family(options.family))
    if cv is None and not refit:
        raise ValueError("refit=False fits only the folds, so it needs cv.")
    if metric is not None and cv is None and options.validation is None:
        raise ValueError("metric scores held-out rows, so it needs cv or validation.")
    with jax.enable_x64(True):
        intake = read(
            X,
            y,
            _most_penalised(options, params, places),
            reserved=[cv] if isinstance(cv, str) else [],
        )
        problem = prepare(intake, options, batch=True)
        n_folds, identity = (
            (0, None) if cv is None else _add_folds(problem, intake, cv, X if is_frame(X) else y)
        )
        asked, scored = (
            _points(problem, params, len(places)),
            cv is not None or options.validation is not None,
        )
        varies = asked.params or unknown_parameters(problem, asked)
        metric = metrics.check_metric(
            metric or ("nll" if varies else "deviance"), problem.likelihood
        )
        with running(
            problem, intake, verb="sweep", grid=(params, places), cv=identity, refit=refit
        ):
            if not np.isnan(places).all():
                params["alpha"] = automatic_alphas(problem, asked, places)
                asked = asked._replace(alpha=params["alpha"])
            if "l1_ratio" in params and not asked.alpha.any():
                raise ValueError(
                    "The grid's l1_ratio is used by nothing, because alpha is 0. Set alpha too."
                )
            # The lanes are every point on all the rows, and then every point on each fold.
            copies = np.arange(-1 if refit else 0, n_folds)
            lanes = asked.take(np.tile(np.arange(asked.size), len(copies)))._replace(
                fold=np.repeat(copies, asked.size)
            )
            points, results = fit_points(problem, lanes, dispersion=scored and metric == "nll")
            scores = (
                _scores(problem, points, results, metric).reshape(-1, asked.size).T
                if scored
                else None
            )
        record = record_of(problem, intake, asked, points, results, X, y)
    warn_of_trouble(record, results)
    fold_status = results["status"][lanes.fold >= 0].reshape(-1, asked.size).T if n_folds else None
    record = record.take(slice(asked.size)) if refit else _mean_of_folds(record, n_folds)
    name = metric if isinstance(metric, str) else getattr(metric, "__name__", "loss")
    return Sweep(record, params, scores, fold_status, name, refit)


def _most_penalised(options: Options, params: Arrays, places: np.ndarray) -> Options:
    """Every point shares one coding of the categoricals, which follows the largest alpha."""
    on_path = not np.isnan(places).all()
    alpha = np.inf if on_path else np.max(params.get("alpha", options.alpha))
    return replace(options, alpha=float(alpha))


def _mean_of_folds(record: Record, n_folds: int) -> Record:
    first = record.take(slice(len(record) // n_folds))
    means = {
        key: np.mean(np.split(record.values[key], n_folds), axis=0)
        for key in ("coef", "deviance", "objective")
    }
    return replace(first, values=first.values | means, training=None)


def _points(problem: Problem, params: dict[str, np.ndarray], count: int) -> Points:
    penalty = {key: params[key] for key in ("alpha", "l1_ratio") if key in params}
    family = {key: params[key] for key in problem.likelihood.family.params if key in params}
    training = {key: values for key, values in params.items() if key not in penalty | family}
    return Points.of(problem.options, count)._replace(**penalty, params=family, training=training)


def _add_folds(problem: Problem, intake: Intake, cv: Any, frame: Any) -> tuple[int, Any]:
    """Give the rows their folds.

    Returns how many there are, and what tells these folds from others.
    """
    source, devices, table = problem.source, intake.devices, intake.table
    if table is None or (devices.across_hosts and folds.is_count(cv)):
        count, identity = _add_computed_folds(problem, intake, cv), cv
    else:
        y = table.data.columns["y"]
        stratified = takes_labels(intake.family) and (
            intake.schema.classes is not None or bool(((y == 0) | (y == 1)).all())
        )
        with devices.failing_together():
            identity, count = folds.assign(cv, table, frame, stratified)
            if len(set(devices.gather(count))) > 1:
                raise ValueError("Across hosts, every process must have rows in each fold of cv.")
        if isinstance(source, Stream):
            problem.source = source.having("folds", lambda data: identity[data.columns["row"]])
        else:
            problem.source, *rest = (
                one.having("folds", identity)
                for one in (source, *problem.replicas)
                if isinstance(one, Memory)
            )
            problem.replicas = tuple(rest)
    for weights, what in zip(
        folds.weights(problem.source, count), ("training", "held-out"), strict=True
    ):
        if len(empty := np.flatnonzero(weights == 0)):
            raise ValueError(
                f"Fold {empty[0]} of cv has no {what} rows with weight. "
                "Use fewer folds, or other labels."
            )
    return count, identity


def _add_computed_folds(problem: Problem, intake: Intake, cv: Any) -> int:
    """For rows that are never all in view: by a column of the files, or by a hash of the row's or
    cluster's number.
    """
    source = problem.source
    if isinstance(cv, str):
        held = np.array([label != -1 for label in intake.levels["folds"]])
        numbers, count = np.where(held, held.cumsum() - 1, -1).astype(np.int32), int(held.sum())
    elif folds.is_count(cv):
        count = cv
    else:
        raise TypeError(
            "With jaxglm.scan, cv must be a number of folds or name a column of fold labels."
        )

    def compute(data: Data) -> np.ndarray:
        if isinstance(cv, str):
            return numbers[data.columns["folds"]]
        return folds.hashed(
            data.columns.get("clusters", data.columns.get("row", np.arange(data.matrix.n_rows))),
            count,
        )

    if isinstance(source, Stream):
        problem.source = source.having("folds", compute)
    elif isinstance(source, Memory) and source.data is not None:
        problem.source = source.having("folds", compute(source.data))
    return count


def _check_both_classes(scores: np.ndarray, fold: np.ndarray, status: np.ndarray) -> None:
    """A converged fit has no AUC only where its rows have no pair to rank."""
    undefined = np.isnan(scores) & (status == Status.CONVERGED.code)
    if undefined.any():
        first = fold[undefined][0]
        rows = f"The held-out rows of fold {first}" if first >= 0 else "The validation rows"
        raise ValueError(
            f"{rows} have only one class, so they have no AUC. "
            'Hold out more rows at a time, or use metric="deviance".'
        )


def _scores(
    problem: Problem, points: Points, results: Arrays, metric: metrics.Metric
) -> np.ndarray:
    """Of each lane that has a fold, on that fold; without folds, of each lane on the validation
    rows.
    """
    source, role = problem.validation, TRAINING
    if (held := points.fold >= 0).any():
        source, role, points = problem.source, HELD_OUT, points.take(held)
        results = {key: values[held] for key, values in results.items()}
    dispersion = results.get("dispersion", np.ones(points.size))

    def score(index: np.ndarray, metric: metrics.Metric = metric) -> Arrays:
        task = problem.task(points.take(index), source)
        return {
            "scores": metrics.score(task, results["coef"][index], dispersion[index], metric, role)
        }

    by_row = not isinstance(metric, str) or metric == "auc"
    width = problem.width(
        points.size, 4 * problem.size + by_row * problem.source.n_rows * problem.classes, 64
    )
    scores = problem.in_groups(score, points.size, width)["scores"]
    if metric == "auc":
        _check_both_classes(scores, points.fold, results["status"])
    if metric == "deviance" and np.isnan(scores).all():
        # The family has no finite saturated term. Leaving it out shifts all of a fold's scores
        # alike.
        scores = (
            2 * problem.in_groups(lambda index: score(index, "loss"), points.size, width)["scores"]
        )
    return np.where(np.isnan(scores) | (results["status"] == Status.DIVERGED.code), np.inf, scores)
