"""A status and a set of aliased columns that are true, whichever method ran."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxglm as jg

pytestmark = pytest.mark.filterwarnings("ignore::jaxglm.ConvergenceWarning")
LEVELS = 4200  # two such factors are too many columns for any Hessian


def two_factors(family, n=130_000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.integers(1, LEVELS, size=n) for name in "ab"})
    frame.loc[:19, "a"] = 0
    frame["x"] = rng.normal(size=n)
    counts = rng.poisson(np.exp(1 + 0.3 * frame.x))
    return frame.assign(y=counts if family == "poisson" else 1.0 * (counts > 2))


@pytest.mark.parametrize("family", ["poisson", "binomial"])
@pytest.mark.parametrize("events", [0, 1])
def test_a_reference_level_is_separated_only_without_events(family, events):
    frame = two_factors(family)
    frame.loc[:19, "y"] = 1 * (np.arange(20) < events)
    fit = jg.fit("y ~ x + C(a) + C(b)", frame, family=family)
    assert fit.status == ("converged" if events else "separation")


def test_a_combination_of_columns_separates_a_huge_model():
    frame = two_factors("poisson")
    frame["z"] = frame.x - 1.0 * (frame.index % 1000 == 0)
    frame.loc[frame.z != frame.x, "y"] = 0
    assert jg.fit("y ~ x + z + C(a) + C(b)", frame, family="poisson").status == "separation"


def test_aliased_columns_are_found_in_a_huge_model():
    frame = two_factors("poisson")
    frame["z"] = 2 * frame.x + (frame.a == 7)
    frame.loc[20:29, ["a", "b"]] = LEVELS  # an island, on which the two factors coincide
    plain = jg.fit("y ~ x + C(a) + C(b)", frame, family="poisson")
    fit = jg.fit("y ~ x + C(a) + C(b) + z", frame, family="poisson")
    assert list(np.array(fit.names)[np.isnan(fit.coef)]) == [f"C(b)[T.{LEVELS}]", "z"]
    assert_allclose(fit.coef[1], plain.coef[1], rtol=1e-5)
    assert_allclose(fit.fitted(), plain.fitted(), rtol=1e-3)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_high_powers_are_fitted_and_a_true_repeat_among_them_is_not(family):
    rng = np.random.default_rng(1)
    x = rng.uniform(3, 9, 200)
    y = rng.poisson(np.exp(2 + np.sin(x)))
    powers = x[:, None] ** np.arange(1, 11)
    fit = jg.fit(np.c_[powers[:, :4], powers[:, 0] - 3 * powers[:, 1], powers[:, 4:]], y, family)
    orthogonal = np.polynomial.legendre.legvander((x - 6) / 3, 10)
    kind = sm.families.Poisson() if family == "poisson" else sm.families.Gaussian()
    want = sm.GLM(y, orthogonal, kind).fit(tol=1e-12)
    assert fit.converged
    assert np.flatnonzero(np.isnan(fit.coef)).tolist() == [5]
    assert_allclose(fit.fitted(), want.mu, rtol=1e-5)
    assert_allclose(abs(fit.table().statistic.iloc[-1]), abs(want.tvalues[-1]), rtol=1e-4)


def test_a_large_column_in_other_units_is_still_aliased():
    rng = np.random.default_rng(2)
    seconds = 1.7e9 + rng.uniform(0, 3000, 500)
    fit = jg.fit(np.c_[seconds, seconds / 3600], rng.normal(size=500))
    assert np.isnan(fit.coef).tolist() == [False, False, True]


@pytest.mark.parametrize("shift", [0, 1e3, 1e5, 1e7])
def test_float32_is_close_to_least_squares_or_says_that_it_is_not(shift):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(300, 2))
    y = shift + x[:, 0] + rng.normal(size=300)
    fit, want = jg.fit(x, y, dtype="float32"), sm.OLS(y, sm.add_constant(x)).fit()
    assert fit.status == ("converged" if shift < 1e5 else "imprecise")
    assert not fit.converged or (np.abs(fit.coef - want.params) < 0.01 * want.bse).all()


@pytest.mark.parametrize(("dtype", "extreme"), [("float32", 1e7), ("float64", 1e20)])
def test_one_extreme_row_is_not_separation(dtype, extreme):
    rng = np.random.default_rng(4)
    x = rng.normal(size=(300, 2))
    y = 1.0 * (rng.logistic(size=300) < x[:, 0])
    x[0, 0], y[0] = -extreme, 0
    fit, want = jg.fit(x, y, "binomial", dtype=dtype), sm.Logit(y[1:], sm.add_constant(x[1:]))
    assert fit.converged
    assert_allclose(fit.coef, want.fit(disp=0).params, atol=1e-5)
