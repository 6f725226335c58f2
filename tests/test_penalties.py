"""Penalties, against glum and against the optimality conditions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from support import N, data, loss_gradient, optimality_gap, with_ones

import jaxglm as jg


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
def test_elastic_net_with_factors_weights_and_offset_matches_glum(l1_ratio):
    x, y = data("gamma")
    rng, factor = np.random.default_rng(0), np.array([0, 1, 3, 0.5])
    weights, offset = rng.random(N), rng.normal(size=N) / 4
    settings = {"family": "gamma", "alpha": 0.05, "l1_ratio": l1_ratio}
    fit = jg.fit(x, y, penalty_factor=factor, weights=weights, offset=offset, **settings)
    model = pytest.importorskip("glum").GeneralizedLinearRegressor(
        P1=factor, P2=factor, gradient_tol=1e-10, **settings
    )
    model.fit(x, y, sample_weight=weights, offset=offset)
    assert_allclose(fit.coef, np.append(model.intercept_, model.coef_), atol=1e-7)
    assert ((fit.coef[1:] == 0) == (model.coef_ == 0)).all()


@pytest.mark.parametrize("seed", range(8))
def test_optimality_holds_on_badly_scaled_and_collinear_columns(seed):
    x, y = data(seed=seed)
    rng = np.random.default_rng(seed)
    x[:, 1] = x[:, 0] + 10.0 ** rng.integers(-9, 0) * x[:, 1]
    x = x * 10.0 ** rng.integers(-2, 3, 4) + 10
    alpha, l1_ratio = 10 ** rng.uniform(-5, -1), rng.choice([0.3, 1.0])
    fit = jg.fit(x, y, family="poisson", alpha=alpha, l1_ratio=l1_ratio)
    assert optimality_gap("poisson", x, y, fit.coef, alpha, l1_ratio) < 1e-8


def test_standardize_penalises_columns_of_unit_variance():
    x, y = data()
    x = x * [1, 100, 0.01, 5]
    fit = jg.fit(x, y, family="poisson", alpha=0.05, l1_ratio=0.5, standardize=True)
    scaled = jg.fit(x / x.std(axis=0), y, family="poisson", alpha=0.05, l1_ratio=0.5)
    assert_allclose(fit.coef[1:] * x.std(axis=0), scaled.coef[1:], rtol=1e-9)


def test_a_multinomial_lasso_is_optimal():
    x, y = data("multinomial")
    fit = jg.fit(x, y, family="multinomial", alpha=0.03, l1_ratio=1.0)
    assert optimality_gap("multinomial", x, y, fit.coef, 0.03, 1) < 1e-9 and (fit.coef == 0).any()


def test_bounds_match_bounded_least_squares():
    x, y = data("gaussian")
    lower, upper = np.array([0.2, -np.inf, -1, 0]), np.array([1, -0.3, 1, np.inf])
    fit = jg.fit(x * 3, y, bounds=(lower, upper))
    expected = optimize.lsq_linear(
        with_ones(x * 3), y, (np.append(-np.inf, lower), np.append(np.inf, upper)), "bvls"
    )
    assert_allclose(fit.coef, expected.x, atol=1e-10)
    assert (
        ((fit.coef[1:] == lower) | (fit.coef[1:] == upper)).sum()
        == np.abs(expected.active_mask).sum()
        > 0
    )
    with pytest.raises(ValueError, match="bootstrap"):
        fit.std_errors()


@pytest.mark.parametrize("alpha", [0.002, 0.03, 0.2])
def test_a_group_lasso_over_terms_is_optimal(alpha):
    x, y = data()
    frame = pd.DataFrame(
        {"x": 30 * x[:, 0], "g": np.digitize(x[:, 1], [-1, 0, 1]), "h": np.arange(N) % 3, "y": y}
    )
    formula = "y ~ x + C(g) + C(h)"
    fit = jg.fit(
        formula,
        frame,
        family="poisson",
        alpha=alpha,
        l1_ratio=1.0,
        penalty_groups="terms",
        drop_first=True,
    )
    design = pd.get_dummies(frame[["x", "g", "h"]], columns=["g", "h"], drop_first=True).to_numpy(
        float
    )
    gradient = loss_gradient("poisson", design, y, fit.coef)
    for group in ([1], [2, 3, 4], [5, 6]):
        size, limit = np.linalg.norm(fit.coef[group]), alpha * np.sqrt(len(group))
        if size:
            assert_allclose(gradient[group], -limit * fit.coef[group] / size, atol=1e-9)
        else:
            assert np.linalg.norm(gradient[group]) <= limit
    assert alpha < 0.2 or not fit.coef[5:].any()


def test_a_ridge_fit_counts_effective_degrees_of_freedom():
    x, y = data("gaussian")
    fit, values = jg.fit(x, y, alpha=0.7), np.linalg.svd(x - x.mean(axis=0), compute_uv=False) ** 2
    assert_allclose(N - fit.df_resid, 1 + (values / (values + 0.7 * N)).sum())
    assert list(fit.table()) == ["coef"]


@pytest.mark.parametrize("bounds", [(0, None), (-0.2, 0.3), (-9, 9)])
def test_a_bounded_multinomial_is_as_near_to_a_zero_first_class_as_its_bounds_allow(bounds):
    x, y = data("multinomial", seed=2)
    fit, other = (jg.fit(x[::step], y[::step], "multinomial", bounds=bounds) for step in (1, -1))
    assert_allclose([*fit.coef.ravel(), fit.aic], [*other.coef.ravel(), other.aic], atol=1e-7)
    assert (np.isin(fit.coef, bounds).any(axis=1) | (np.abs(fit.coef[:, 0]) < 1e-12)).all()
    if bounds == (-9, 9):
        free = jg.fit(x, y, "multinomial")
        assert_allclose([fit.coef, fit.std_errors()], [free.coef, free.std_errors()], atol=1e-7)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_wide_lasso_that_all_but_interpolates_is_optimal_in_few_steps(family):
    x, y = data(family, 120, 1200)
    fit = jg.fit(x, y, family=family, alpha=1e-6, l1_ratio=1.0)
    assert optimality_gap(family, x, y, fit.coef, 1e-6, 1.0) < 1e-12
    assert fit.n_iter < 100 and np.count_nonzero(fit.coef) <= 120
