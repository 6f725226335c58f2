"""Data on which GLM software goes wrong: each gets the right answer, or the right name for its
trouble.
"""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from support import N, data, newton, with_ones

import jaxglm as jg


def is_separated(x, y):
    """By linear programming: some direction makes no row worse and some row better."""
    signed = with_ones(x) * (2 * y - 1)[:, None]
    return (
        -optimize.linprog(-signed.sum(axis=0), -signed, np.zeros(len(y)), bounds=(-1, 1)).fun > 1e-7
    )


@pytest.mark.filterwarnings("ignore::jaxglm.ConvergenceWarning")
@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_separation_is_reported_exactly_when_it_exists(link):
    verdicts = []
    for seed in range(120):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(rng.integers(10, 40), 4))
        x = np.round(x) if seed % 2 else x
        y = 1.0 * (x @ rng.normal(size=4) * 2 + rng.logistic(size=len(x)) > 0)
        fit = jg.fit(x, y, family="binomial", link=link)
        verdicts.append(is_separated(x, y))
        assert fit.status == ("separation" if verdicts[-1] else "converged"), seed
        assert np.isfinite(fit.coef).all()
    assert 20 < sum(verdicts) < 100


def test_an_all_zero_level_is_named_and_gets_no_errors():
    x, y = data()
    frame = pd.DataFrame({"x": x[:, 0], "g": np.array(list("abc"))[np.arange(N) % 3]})
    with pytest.warns(jg.ConvergenceWarning, match=r"separation.*concerned: 'g\[T.c\]'\.$"):
        fit = jg.fit("y ~ x + g", frame.assign(y=y * (frame["g"] != "c")), family="poisson")
    assert not fit.converged and np.isnan(fit.std_errors()).tolist() == [False] * 3 + [True]
    assert jg.fit(
        "y ~ x + g", frame.assign(y=y * (frame["g"] != "c")), family="poisson", alpha=1e-9
    ).converged


def test_a_response_that_is_all_zero_is_separation():
    with pytest.warns(jg.ConvergenceWarning, match="separation"):
        assert np.isfinite(jg.fit(data()[0], np.zeros(N), family="poisson").coef).all()


@pytest.mark.parametrize("extreme", [1e3, 1e6, 1e9])
def test_a_healthy_fit_with_an_extreme_predictor_is_not_accused(extreme):
    x, y = data("binomial")
    expected = newton("binomial", x[1:], y[1:])[0]
    x[0], y[0] = [extreme * np.sign(expected[1]), 0, 0, 0], 1
    fit = jg.fit(x, y, family="binomial")
    assert fit.converged
    assert_allclose(fit.coef, expected, rtol=1e-6)


def test_a_level_with_a_rate_a_billion_times_lower_is_fitted():
    x, y = data()
    x[:, 0] = np.arange(N) < 5
    x[:, 1:], y = 0 * x[:, 1:], np.where(x[:, 0], 1, (y + 1) * 1e9)
    assert_allclose(
        jg.fit(x, y, family="poisson").coef[:2], np.log([y[5:].mean(), 1 / y[5:].mean()]), rtol=1e-7
    )


@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma"])
@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_the_units_of_the_response_do_not_matter(family, unit):
    x, y = data("gamma")
    usual, scaled = jg.fit(x, y, family=family), jg.fit(x, y * unit, family=family)
    assert_allclose(scaled.predict(x), usual.predict(x) * unit, rtol=1e-8)


def test_a_year_beside_its_powers_keeps_its_digits():
    x, y = data()
    year = np.random.default_rng(0).integers(1990, 2025, N).astype(float)
    fit = jg.fit(np.column_stack([x[:, 0], year, year**2, year**3]), y, family="poisson")
    coef, errors = newton(
        "poisson", np.column_stack([x[:, 0], *((year - 2007) ** k for k in (1, 2, 3))]), y
    )
    assert_allclose(fit.coef[[1, 4]], coef[[1, 4]], rtol=1e-6)
    assert_allclose(fit.std_errors()[[1, 4]], errors[[1, 4]], rtol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_float32_tells_a_column_that_it_cannot_resolve_from_one_that_is_aliased(seed):
    x, y = data(seed=seed)
    year = np.random.default_rng(seed).integers(1990, 2025, N).astype(float)
    with pytest.warns(jg.ConvergenceWarning, match="float32"):
        jg.fit(
            np.column_stack([x[:, 0], year, year**2, year**3]), y, family="poisson", dtype="float32"
        )
    x[:, 3] = x[:, 0] + x[:, 1]
    fit = jg.fit(x, y, family="poisson", dtype="float32")
    assert fit.converged and np.isnan(fit.coef[4])


def test_a_perfect_fit_converges():
    x, _ = data()
    assert_allclose(jg.fit(x, 3 + x @ [1, 2, 0, 4]).coef, [3, 1, 2, 0, 4], atol=1e-13)
    assert_allclose(jg.fit(x, np.exp(x[:, 0]), family="poisson").coef, [0, 1, 0, 0, 0], atol=1e-13)
    assert_allclose(jg.fit(x, np.full(N, 0.3), family="binomial").predict(x), 0.3)


def test_more_columns_than_rows_are_aliased_from_the_right():
    x, y = data("gaussian")
    fit = jg.fit(x[:3], y[:3])
    assert np.isnan(fit.coef).tolist() == [False, False, False, True, True]
    assert_allclose(fit.predict(x[:3]), y[:3])


@pytest.mark.filterwarnings("ignore::jaxglm.ConvergenceWarning")
def test_an_identity_link_reaches_an_inner_optimum_or_names_the_edge():
    inner = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        x = rng.random((50, 2))
        y, design = rng.poisson(0.3 + x @ [3, 2]), with_ones(x)
        best = optimize.minimize(
            lambda b, design=design, y=y: (
                design @ b - y * np.log(np.maximum(design @ b, 1e-300))
            ).sum(),
            [2.0, 0, 0],
            method="SLSQP",
            constraints=optimize.LinearConstraint(design, 0),
            options={"ftol": 1e-13},
        )
        fit = jg.fit(x, y, family="poisson", link="identity")
        inner.append((design @ best.x).min() > 1e-6)
        assert fit.status == ("converged" if inner[-1] else "boundary"), seed
        assert fit.predict(x).min() >= -1e-14
        if inner[-1]:
            assert_allclose(fit.coef, best.x, atol=1e-4)
    assert 5 < sum(inner) < 58


def test_a_start_is_found_where_zero_is_outside_the_domain():
    _, y = data("gamma")
    groups = np.arange(N)[:, None] % 2 == np.arange(2)
    fit = jg.fit(groups, y, family="gamma", link="inverse", intercept=False)
    assert_allclose(fit.coef, [1 / y[::2].mean(), 1 / y[1::2].mean()])


def test_running_out_of_iterations_is_said():
    with pytest.warns(jg.ConvergenceWarning, match="max_iter") as caught:
        fit = jg.fit(*data(), family="poisson", max_iter=1)
    assert (fit.status, fit.n_iter, caught[0].filename) == ("max_iter", 1, __file__)


def test_a_tweedie_power_that_runs_to_its_end_is_named():
    with pytest.warns(jg.ConvergenceWarning, match="^the estimate of 'power' ran to the boundary"):
        assert jg.fit(*data(), family="tweedie").status == "boundary"


def with_a_dead_level(kind, n=N, p=4):
    x, y = data(kind, n, p)
    x[:, 2] = np.arange(n) % 20 == 0
    return x, np.where(x[:, 2], y * (y == 1) * (kind == "multinomial"), y)


@pytest.mark.parametrize(
    ("kind", "shape", "settings"),
    [
        ("negative_binomial", (N, 4), {}),
        ("binomial", (N, 4), {"solver": "lbfgs"}),
        ("binomial", (N, 4), {"start": [0, 0, 0, -40, 0]}),
        ("binomial", (N, 4), {"tol": 1e-2}),
        ("multinomial", (5000, 120), {}),
    ],
)
def test_separation_is_seen_on_every_path(kind, shape, settings):
    with pytest.warns(jg.ConvergenceWarning, match="separation.*concerned: 'x2'"):
        assert not jg.fit(*with_a_dead_level(kind, *shape), family=kind, **settings).converged


@pytest.mark.parametrize("seed", range(8))
def test_bounds_that_do_not_bind_leave_an_ordinary_fit(seed):
    x, y = data(seed=seed)
    x[:, 3] = x[:, 0] + x[:, 1]
    fit = jg.fit(x, y, family="poisson", bounds=(-10, 10))
    assert np.isnan(fit.coef[4])
    assert_allclose([fit.coef[:4], fit.std_errors()[:4]], newton("poisson", x[:, :3], y), rtol=1e-7)


@pytest.mark.parametrize("kind", ["binomial", "multinomial"])
def test_float32_does_not_accuse_healthy_fits(kind):
    assert all(
        jg.fit(*data(kind, seed=seed), family=kind, dtype="float32").converged
        for seed in range(100)
    )


def test_one_count_among_zeros_is_separation():
    x = np.random.default_rng(0).normal(size=(3000, 150))
    assert (x @ x[5]).argmax() == 5  # so a plane cuts that row off from all the others
    with pytest.warns(jg.ConvergenceWarning, match="separation"):
        assert jg.fit(x, np.arange(3000) == 5, family="poisson").n_iter < 100


@pytest.mark.parametrize(("link", "power"), [("inverse", -1), ("sqrt", 2)])
def test_a_wide_offset_leaves_no_gaussian_mean_on_the_wrong_side_of_its_link(link, power):
    for seed in range(20):
        (x, _), rng = data(seed=seed), np.random.default_rng(seed)
        design, offset, coef = (
            with_ones(x),
            3 * rng.normal(size=N),
            np.append(0, rng.normal(size=4) / 2),
        )
        coef[0] = 0.7 - (design @ coef + offset).min()
        mean = (design @ coef + offset) ** power
        y = rng.normal(mean, 0.3 * np.median(mean))
        best = optimize.least_squares(
            lambda b, d=design, o=offset, y=y: (d @ b + o) ** power - y, coef
        )
        assert jg.fit(x, y, link=link, offset=offset).deviance <= 2 * best.cost * (1 + 1e-9)
