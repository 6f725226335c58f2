"""Sweeps: paths, metrics and folds. Held-out rows never leak."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import TimeSeriesSplit
from support import N, data

import jaxglm as jg
from jaxglm.inputs import folds
from jaxglm.inputs.schema import learn

FOLDS = np.arange(N) % 3


def test_an_auto_path_starts_exactly_where_the_first_slope_enters():
    x, y = data()
    rng = np.random.default_rng(0)
    settings = {
        "weights": rng.random(N),
        "offset": rng.normal(size=N) / 3,
        "penalty_factor": [0, 2, 1, 1],
    }
    sweep = jg.sweep(x, y, family="poisson", l1_ratio=0.5, grid={"alpha": "auto"}, **settings)
    assert len(sweep) == 100 and sweep.coef[0, 1] and not sweep.coef[0, 2:].any()
    below = jg.fit(
        x, y, family="poisson", l1_ratio=0.5, alpha=0.9999 * sweep.params["alpha"][0], **settings
    )
    assert below.coef[2:].any()
    with pytest.raises(ValueError, match="cv= or validation="):
        _ = sweep.best


def test_a_ridge_path_runs_from_nearly_nothing_to_nearly_unpenalised():
    x, y = data()
    sweep, free = (
        jg.sweep(x, y, family="poisson", grid={"alpha": "auto"}),
        jg.fit(x, y, family="poisson").coef,
    )
    assert np.abs(sweep.coef[0, 1:]).max() < 0.01 * np.abs(free[1:]).max()
    assert_allclose(sweep.coef[-1], free, atol=2e-3)


def test_family_parameters_are_ranked_by_likelihood_and_estimated_on_training_rows():
    x, y = data("negative_binomial")
    ranked = jg.sweep(
        x, y, family="negative_binomial", grid=[{"theta": t} for t in (0.2, 2, 50)], cv=FOLDS
    )
    assert (ranked.metric, ranked.best.family.params["theta"]) == ("nll", 2)
    estimated, held = (
        jg.sweep(x, y, family="negative_binomial", grid={"alpha": [0.01]}, cv=FOLDS),
        FOLDS == 1,
    )
    part = jg.fit(x[~held], y[~held], family="negative_binomial", alpha=0.01)
    theta = part.family.params["theta"]
    expected = -stats.nbinom(theta, theta / (theta + part.predict(x[held]))).logpmf(y[held]).mean()
    assert_allclose(estimated.scores[0, 1], expected, rtol=1e-7)


def test_a_splitter_and_a_metric_function():
    x, y = data("binomial")
    splitter, settings = TimeSeriesSplit(2), {"family": "binomial", "grid": {"alpha": [0.1]}}
    by_name = jg.sweep(x, y, cv=splitter, metric="auc", refit=False, **settings)
    by_function = jg.sweep(
        x, y, cv=splitter, metric=lambda y, mean: (y - mean) ** 2, refit=False, **settings
    )
    for k, (train, test) in enumerate(splitter.split(x)):
        mean = jg.fit(x[train], y[train], family="binomial", alpha=0.1).predict(x[test])
        assert_allclose(by_name.scores[0, k], 1 - roc_auc_score(y[test], mean))
        assert_allclose(by_function.scores[0, k], ((y[test] - mean) ** 2).mean())
    with pytest.raises(ValueError, match="refit=False"):
        _ = by_name.best


def test_folds_are_stratified_and_keep_clusters_whole():
    y, clusters = 1.0 * (np.arange(N) < 10), np.arange(N) // 7
    coding, family = {"intercept": True}, jg.families.Binomial()
    table = learn(data()[0], y, {}, family, coding, lambda value: [value], True)[1]
    labels, _ = folds.assign(5, table, None, stratified=True)
    assert np.bincount(labels, y).tolist() == [2] * 5 and np.bincount(labels).tolist() == [60] * 5
    table = learn(
        data()[0], y, {"clusters": clusters}, family, coding, lambda value: [value], True
    )[1]
    labels, _ = folds.assign(5, table, None, stratified=True)
    assert len(set(zip(clusters, labels, strict=True))) == len(set(clusters))
