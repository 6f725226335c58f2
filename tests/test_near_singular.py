"""Tests and fits where some quantity is zero, or nearly so, up to rounding."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxglm as jg
from jaxglm.sklearn import GLMRegressor

pytestmark = pytest.mark.filterwarnings("ignore::jaxglm.ConvergenceWarning")


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=200), "g": np.arange(200) % 10})
    return frame.assign(y=rng.poisson(np.exp(1 + 0.3 * frame.x + 0.1 * frame.g)))


def test_exact_tables_have_an_infinite_theta():
    rng = np.random.default_rng(1)
    X = np.c_[np.arange(6) // 3, np.eye(3)[np.arange(6) % 3, 1:]]
    Y = (rng.integers(1, 30, (2, 1, 200)) * rng.integers(1, 30, (3, 200))).reshape(6, 200)
    fits = jg.fit_many(X, Y, "negative_binomial")
    assert fits.converged.all()
    assert np.isinf(fits.family.params["theta"]).all()
    assert_allclose(fits.fitted(), Y.T, rtol=1e-6)


@pytest.mark.parametrize("kind", ["model", "HC0"])
def test_raw_powers_are_tested_as_orthogonal_ones_are(kind):
    year = np.arange(1860.0, 1960)
    y = np.random.default_rng(2).poisson(np.exp(1 + 0.5 * np.sin(year / 15)))
    fit = jg.fit(year[:, None] ** np.arange(1, 6), y, "poisson")
    orthogonal = np.polynomial.legendre.legvander((year - 1910) / 50, 5)
    model = sm.GLM(y, orthogonal, sm.families.Poisson())
    want = model.fit(tol=1e-12, cov_type="nonrobust" if kind == "model" else kind)
    test = fit.wald_test(kind=kind)
    assert test.df == 5
    assert_allclose(test.statistic, want.wald_test(np.eye(6)[1:], scalar=True).statistic, rtol=1e-3)
    assert_allclose(fit.table(kind).statistic.iloc[-1], want.tvalues[-1], rtol=1e-3)


def test_an_effect_of_each_cluster_cannot_be_tested(frame):
    with pytest.raises(ValueError, match="singular"):
        jg.fit("y ~ x + C(g)", frame, clusters="g").wald_test("C(g)")


def test_a_cluster_test_refuses_an_added_infinite_coefficient(frame):
    frame["flag"] = 1 * (frame.index < 5)
    frame.loc[:4, "y"] = 0
    fits = [jg.fit(f, frame, "poisson", clusters="g") for f in ("y ~ x", "y ~ x + flag")]
    with pytest.raises(ValueError, match="infinite"):
        jg.anova(*fits)


def test_an_estimator_can_give_an_unseen_level_no_effect(frame):
    X = frame[["x"]].assign(g=frame.g.astype(str))
    model = GLMRegressor(alpha=0.1, unseen="reference").fit(X, frame.y)
    assert_allclose(model.predict(X.assign(g="new")), model.intercept_ + model.coef_[0] * X.x)
