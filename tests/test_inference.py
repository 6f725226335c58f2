"""Errors, intervals, tests, residuals and predictions, against statsmodels and first principles."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, stats
from support import N, data, newton, with_ones

import jaxglm as jg

X, Y = data()
FRAME = pd.DataFrame(
    {"a": X[:, 0], "b": X[:, 1], "g": np.array(list("uvw"))[np.arange(N) % 3], "y": Y}
)
FRAME = FRAME.assign(o=X[:, 2] / 5, site=np.arange(N) // 10, z=data("gaussian")[1])


@pytest.fixture(scope="module")
def fit():
    return jg.fit("y ~ g + a + b", FRAME, family="poisson", offset="o")


@pytest.fixture(scope="module")
def reference():
    return smf.glm("y ~ g + a + b", FRAME, family=sm.families.Poisson(), offset=FRAME["o"]).fit(
        tol=1e-13
    )


def test_the_table_and_residuals(fit, reference):
    table = fit.table(level=0.9, exponentiate=True)
    assert_allclose(table["p_value"], reference.pvalues, rtol=1e-6)
    assert_allclose(table[["lower", "upper"]], np.exp(reference.conf_int(0.1)), rtol=1e-7)
    assert_allclose(fit.cov(), reference.cov_params(), rtol=1e-6)
    assert_allclose(fit.bic, reference.bic_llf)
    for kind in ("deviance", "pearson", "response", "working"):
        assert_allclose(fit.residuals(kind), getattr(reference, f"resid_{kind}"), rtol=1e-6)
    assert_allclose(fit.leverage(), reference.get_hat_matrix_diag(), rtol=1e-6)
    assert f"Residual deviance: {reference.deviance:.7g} on 295 degrees of freedom" in fit.summary()


def test_a_gaussian_fit_has_the_errors_and_f_tests_of_least_squares():
    small, large = (jg.fit(formula, FRAME) for formula in ("z ~ a", "z ~ g + a + b"))
    expected = smf.ols("z ~ g + a + b", FRAME).fit()
    assert_allclose(large.conf_int(), expected.conf_int())
    assert_allclose(large.std_errors("HC2"), expected.HC2_se)
    assert_allclose(
        large.wald_test()[["statistic", "p_value"]], [expected.fvalue, expected.f_pvalue]
    )
    assert_allclose(
        jg.anova(small, large)[["statistic", "p_value", "df"]],
        expected.compare_f_test(smf.ols("z ~ a", FRAME).fit()),
    )
    with pytest.raises(ValueError, match="different rows"):
        jg.anova(jg.fit("z ~ a", FRAME[1:]), large)


def test_wald_and_likelihood_ratio_tests(fit, reference):
    for ours, theirs in [
        ("g", "g[T.v] = 0, g[T.w] = 0"),
        ("a = 2 * b + 1",) * 2,
        (np.eye(5)[3:],) * 2,
    ]:
        assert_allclose(
            fit.wald_test(ours).p_value, reference.wald_test(theirs, scalar=True).pvalue, rtol=1e-5
        )
    small = jg.fit("y ~ g + a", FRAME, family="poisson", offset="o")
    assert_allclose(
        jg.anova(small, fit).p_value,
        stats.chi2(1).sf(small.deviance - reference.deviance),
        rtol=1e-6,
    )


def test_clusters_given_to_the_fit_become_the_default(fit):
    clustered = jg.fit("y ~ g + a + b", FRAME, family="poisson", offset="o", clusters="site")
    model = smf.glm("y ~ g + a + b", FRAME, family=sm.families.Poisson(), offset=FRAME["o"])
    expected = model.fit(
        cov_type="cluster", cov_kwds={"groups": FRAME["site"], "use_correction": False}, tol=1e-13
    )
    assert_allclose(clustered.std_errors(), expected.bse * np.sqrt(30 / 29), rtol=1e-6)
    assert_allclose(fit.std_errors(clusters=FRAME["site"].astype(str)), clustered.std_errors())
    assert_allclose(clustered.std_errors("model"), fit.std_errors())


def test_profile_intervals_are_where_the_deviance_has_risen_by_the_quantile():
    x, y = (array[:40] for array in data("binomial"))
    fit, design = jg.fit(x[:, :2] + 3, y, family="binomial"), with_ones(x[:, :2] + 3)
    for j, limits in enumerate(fit.conf_int(0.9, "profile")):
        assert limits[0] < fit.coef[j] < limits[1]
        for limit in limits:
            rest = sm.GLM(
                y, np.delete(design, j, axis=1), sm.families.Binomial(), offset=limit * design[:, j]
            )
            best = optimize.minimize(
                lambda b, rest=rest: -2 * rest.loglike(b), np.delete(fit.coef, j), tol=1e-10
            )
            assert_allclose(best.fun - fit.deviance, stats.chi2(1).ppf(0.9), rtol=1e-5)


def test_the_bootstrap_is_a_refit_on_resampled_rows_and_draws_clusters_whole():
    fit = jg.fit(X, Y, family="poisson")
    draws = fit.bootstrap(400, seed=3)
    rows = np.random.default_rng([3, 5]).integers(N, size=N)
    assert_allclose(draws[5], newton("poisson", X[rows], Y[rows])[0], rtol=1e-8)
    assert_allclose(draws.std(axis=0), fit.std_errors("HC0"), rtol=0.15)
    tripled = jg.fit(
        X[:100].repeat(3, axis=0), Y[:100].repeat(3), family="poisson", clusters=np.arange(N) // 3
    )
    assert_allclose(tripled.bootstrap(400).std(axis=0), tripled.std_errors(), rtol=0.2)


def test_prediction_matches_columns_by_name_and_rereads_the_offset(fit, reference):
    new = FRAME[["o", "g", "b", "a"]][::-7].assign(o=0.5)
    expected = reference.get_prediction(new, offset=new["o"])
    assert_allclose(
        fit.predict(pytest.importorskip("polars").from_pandas(new)), expected.predicted_mean
    )
    assert_allclose(
        fit.predict(new, "link", offset=0.0), np.log(expected.predicted_mean) - 0.5, atol=1e-9
    )
    assert_allclose(fit.mean_interval(new), expected.conf_int(), rtol=1e-7)
    gappy = fit.predict(new.assign(a=[np.nan, *new["a"][1:]]))
    assert np.isnan(gappy[0]) and np.isfinite(gappy[1:]).all()
    for frame, message in [
        (new.drop(columns="o"), "'o'"),
        (new.drop(columns="a"), "'a'"),
        (new.assign(g="new"), "'new'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.predict(frame)
    assert_allclose(
        fit.predict(new.assign(g="new"), unseen="reference"), fit.predict(new.assign(g="u"))
    )


def test_an_array_fit_insists_on_its_offset_and_on_finite_rows():
    fit = jg.fit(X, Y, family="poisson", offset=X[:, 0])
    with pytest.raises(ValueError, match="offset"):
        fit.predict(X)
    with pytest.raises(ValueError, match=r"NaN .* row 1, column 0"):
        fit.predict([[0] * 4, [np.nan] * 4], offset=0)


@pytest.mark.parametrize(
    ("kind", "family", "variance"),
    [
        ("poisson", "poisson", lambda mean: mean),
        ("gamma", "gamma", lambda mean: mean**2),
        ("tweedie", jg.families.Tweedie(1.5), lambda mean: mean**1.5),
        ("negative_binomial", jg.families.NegativeBinomial(2), lambda mean: mean + mean**2 / 2),
    ],
)
def test_samples_have_the_fitted_mean_and_variance(kind, family, variance):
    fit, new = jg.fit(*data(kind), family=family), np.zeros((40_000, 4))
    draws, mean = fit.sample(new, seed=0), np.exp(fit.coef[0])
    assert_allclose([draws.mean(), draws.var()], [mean, fit.dispersion * variance(mean)], rtol=0.05)
    assert (draws == fit.sample(new, seed=0)).all()


def test_a_formula_sees_the_callers_variables():
    def halved(x):
        return x / 2

    assert_allclose(
        jg.fit("z ~ halved(a)", FRAME).coef[1], 2 * np.polyfit(FRAME["a"], FRAME["z"], 1)[0]
    )
