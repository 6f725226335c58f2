"""The paths that large problems take: sampled and shared curvature, no Hessian at all, and X read
in place.
"""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special
from support import data, loss_gradient, newton, optimality_gap

import jaxglm as jg


@pytest.fixture(scope="module")
def tall():
    return data("binomial", 150_001, 40)


@pytest.mark.parametrize("layout", ["C", "F"])
def test_rows_sorted_by_a_one_hot_group_do_not_stop_the_solver_early(layout):
    rng = np.random.default_rng(0)
    group = np.sort(rng.choice(30, 400_000, p=special.softmax(np.linspace(0, 7, 30))))
    x = np.column_stack([rng.normal(size=(len(group), 10)), group[:, None] == np.arange(1, 30)])
    y = rng.poisson(np.exp(x @ rng.normal(size=39) * 0.3))
    fit, (coef, errors) = (
        jg.fit(np.asarray(x, order=layout), y, family="poisson"),
        newton("poisson", x, y),
    )
    assert fit.converged and np.abs((fit.coef - coef) / errors).max() < 1e-3
    assert_allclose(fit.std_errors(), errors, rtol=1e-5)


def test_a_tall_fit_is_exact_and_notices_a_later_change_to_x(tall):
    x, y = tall[0].copy(), tall[1]
    fit, (coef, errors) = jg.fit(x, y, family="binomial"), newton("binomial", x, y)
    assert_allclose(fit.coef, coef, atol=1e-7)
    z = coef[0] + x @ coef[1:]
    assert_allclose(fit.deviance, 2 * (np.logaddexp(0, z) - y * z).sum(), rtol=1e-11)
    assert_allclose(fit.predict(x, "link"), z, atol=1e-5)
    assert_allclose(fit.std_errors(), errors, rtol=1e-6)
    x[-1, -1] += 1
    assert_allclose(fit.std_errors(), errors, rtol=1e-6)
    if fit.device == "cpu":  # an accelerator has its own copy
        with pytest.raises(ValueError, match="X has changed"):
            fit.std_errors("HC0")


def test_nan_anywhere_in_a_large_x_is_found(tall):
    x, y = tall[0].copy(), tall[1]
    x[-1, 17] = np.nan
    with pytest.raises(ValueError, match="row 150000, column 17"):
        jg.fit(x, y, family="binomial")


def test_what_a_sample_cannot_see(tall):
    x, y = tall[0].copy(), tall[1].copy()
    x[:, 5] = np.arange(len(x)) // 4 == 1000
    y[4000:4004] = [0, 1, 1, 1]
    x[:, 7] = x[:, 1] - 2 * x[:, 3]
    fit = jg.fit(x, y, family="binomial")
    assert np.isnan(fit.coef[8])
    assert_allclose(
        np.delete(fit.coef, 8), newton("binomial", np.delete(x, 7, axis=1), y)[0], atol=1e-6
    )
    y[4000] = 1
    with pytest.warns(jg.ConvergenceWarning, match="separation.*'x5'"):
        jg.fit(x, y, family="binomial")


def test_one_late_hessian_serves_a_wide_fit_and_hides_no_separation():
    x, y = data("binomial", 6000, 300)
    fit = jg.fit(x, y, family="binomial")
    assert_allclose(fit.coef, newton("binomial", x, y)[0], atol=1e-6)
    x[:, 7], y[:40] = np.arange(len(x)) < 40, 1
    for start in (None, np.where(np.arange(301) == 8, 12, fit.coef)):
        with pytest.warns(jg.ConvergenceWarning, match="separation.*'x7'"):
            jg.fit(x, y, family="binomial", start=start)


def test_a_tall_elastic_net_is_optimal(tall):
    fit = jg.fit(*tall, family="binomial", alpha=0.005, l1_ratio=0.8)
    assert (
        optimality_gap("binomial", *tall, fit.coef, 0.005, 0.8) < 1e-7 and (fit.coef == 0).sum() > 5
    )


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_a_large_sweep_is_optimal_at_every_point(l1_ratio):
    x, y = data("poisson", 6000, 80)
    sweep = jg.sweep(x, y, family="poisson", l1_ratio=l1_ratio, grid={"alpha": "auto"}, cv=2)
    assert sweep.converged.all()
    for alpha, coef in zip(sweep.params["alpha"], sweep.coef, strict=True):
        assert optimality_gap("poisson", x, y, coef, alpha, l1_ratio) < 1e-6 * max(alpha, 1)


@pytest.mark.parametrize("alpha", [0.0, 1e-3])
def test_a_large_multinomial_is_optimal(alpha):
    x, y = data("multinomial", 5000, 120)
    fit = jg.fit(x, y, family="multinomial", alpha=alpha)
    assert fit.converged and optimality_gap("multinomial", x, y, fit.coef, alpha, 0) < 1e-6
    assert_allclose(fit.coef.sum(axis=1) if alpha else fit.coef[:, 0], 0, atol=1e-6)


def test_a_wide_lasso_path_is_optimal_on_every_column():
    x, y = data("binomial", 100, 3000)
    sweep = jg.sweep(x, y, family="binomial", l1_ratio=1.0, grid={"alpha": "auto"})
    assert sweep.converged.all() and not sweep.coef[0, 1:].any() and sweep.coef[1, 1:].any()
    for alpha, coef in zip(sweep.params["alpha"], sweep.coef, strict=True):
        assert optimality_gap("binomial", x, y, coef, alpha, 1) < 1e-6


@pytest.mark.parametrize("l1_ratio", [0.0, 0.9])
def test_a_wide_sparse_matrix_with_uneven_rows_needs_no_hessian(l1_ratio):
    rng, n, p = np.random.default_rng(0), 9000, 20_000
    rows = np.repeat(np.arange(n), (rng.pareto(1.5, n) * 5).astype(int).clip(0, 3000))
    x = sparse.csr_array(
        (rng.random(len(rows)), (rows, (p * rng.random(len(rows)) ** 3).astype(int))), (n, p)
    )
    y = 1.0 * (x @ rng.normal(size=p) + rng.logistic(size=n) > 0)
    fit = jg.fit(x, y, family="binomial", alpha=2e-4, l1_ratio=l1_ratio)
    assert fit.converged and optimality_gap("binomial", x, y, fit.coef, 2e-4, l1_ratio) < 1e-7
    assert "No standard errors" in fit.summary()


def test_an_all_zero_level_among_very_many_is_still_named():
    rng, levels = np.random.default_rng(0), np.arange(90_000) % 9000
    frame = pd.DataFrame({"x": rng.normal(size=len(levels)), "g": pd.Categorical(levels)})
    y = 1 + rng.poisson(np.exp(frame["x"] / 2))
    fit = jg.fit(frame, y, family="poisson")
    assert_allclose(np.bincount(levels, fit.predict(frame)), np.bincount(levels, y), rtol=1e-4)
    with pytest.warns(jg.ConvergenceWarning, match=r"separation.*g\[T.77\]"):
        jg.fit(frame, y * (levels != 77), family="poisson")


def test_a_factor_of_many_levels_is_eliminated_and_gives_the_full_hessians_answer():
    rng, n = np.random.default_rng(0), 20_000
    frame = pd.DataFrame(
        {
            "firm": rng.integers(700, size=n),
            "x": rng.normal(size=n),
            "year": rng.integers(5, size=n),
        }
    )
    frame["y"] = 1 + rng.poisson(np.exp(frame["x"] / 2 + frame["firm"] % 3))
    design = pd.get_dummies(
        frame[["x", "firm", "year"]], columns=["firm", "year"], drop_first=True
    ).to_numpy(float)
    fit = jg.fit("y ~ x + C(firm) + C(year)", frame, family="poisson", tol=1e-9)
    assert np.abs(loss_gradient("poisson", design, frame["y"].to_numpy(), fit.coef)).max() < 1e-10
    nested = jg.fit("y ~ x + C(firm) + C(year) + I(firm % 2)", frame, family="poisson")
    assert np.isnan(nested.coef[-1])
    assert_allclose(nested.coef[:-1], fit.coef, atol=1e-7)


@pytest.mark.parametrize(("noise", "unit"), [(1, 1), (1, 1e-50), (1, 1e50), (1e-3, 1), (1e-7, 1)])
def test_float32_products_cost_a_large_sweep_no_accuracy(noise, unit):
    (x, _), rng, alphas = (
        data(n=40_000, p=60),
        np.random.default_rng(1),
        noise**2 * np.geomspace(1, 1e-5, 128),
    )
    y = x @ rng.normal(size=60) + noise * rng.normal(size=len(x))
    centred = x - x.mean(axis=0)
    gram, moments = centred.T @ centred / len(x), centred.T @ y / len(x)
    exact = np.array([np.linalg.solve(gram + alpha * np.eye(60), moments) for alpha in alphas])
    sweep = jg.sweep(x, unit * y, grid={"alpha": alphas})
    spread = (centred @ exact.T + y.mean() - y[:, None]).std(axis=0)
    assert (np.abs(sweep.coef[:, 1:] / unit - exact).max(axis=1) < 1e-5 * spread).all()


def test_profile_intervals_of_a_large_least_squares_fit_are_exact():
    fit = jg.fit(*data("gaussian", 40_000, 64))
    margins = (fit.conf_int(method="profile") - fit.coef[:, None]) / fit.std_errors()[:, None]
    assert_allclose(np.abs(margins), special.ndtri(0.975), rtol=1e-6)
