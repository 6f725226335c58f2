"""`fit_many`: each model equals the same fit alone."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import N, data, newton

import jaxglm as jg

X = data()[0]


def test_each_response_equals_its_own_fit_and_a_bad_one_spoils_nothing():
    rng = np.random.default_rng(0)
    offset, weights = rng.normal(size=(N, 600)) / 3, rng.integers(0, 3, (N, 600))
    counts = rng.poisson(
        np.exp(X @ rng.normal(size=(4, 600)) * np.geomspace(0.1, 1.5, 600) + offset)
    )
    counts[:, 7] = 0
    with pytest.warns(
        jg.ConvergenceWarning, match=r"1 of 600 models \(numbers 7\).*separation"
    ) as caught:
        fits = jg.fit_many(X, counts, family="poisson", offset=offset, weights=weights)
    assert (
        len(caught) == 1 and fits.status[7] == "separation" and np.isnan(fits.std_errors()[7]).all()
    )
    assert fits.converged.sum() == 599 and len(fits.table()) == 600
    for j in (0, 8, 255, 256, 598, 599):
        coef, errors = newton("poisson", X, counts[:, j], weights[:, j], offset[:, j])
        assert_allclose(fits.coef[j], coef, rtol=1e-7)
        assert_allclose(fits.std_errors()[j], errors, rtol=1e-7)
        assert_allclose(
            fits.table(term="x1")["p_value"][j], 2 * stats.norm.sf(abs(coef / errors)[2]), rtol=1e-4
        )
        assert fits[j].n_obs == (weights[:, j] > 0).sum()


def test_each_response_gets_its_own_theta():
    rng = np.random.default_rng(1)
    counts = np.column_stack(
        [rng.negative_binomial(t, t / (t + 5), N) for t in (0.3, 2, 9)] + [rng.binomial(9, 0.5, N)]
    )
    with pytest.warns(jg.ConvergenceWarning, match="1 of 4 models: theta is infinite"):
        fits = jg.fit_many(X, counts, family="negative_binomial")
    assert fits.converged.all() and fits.family.params["theta"][3] == np.inf
    assert_allclose(fits.coef[3], newton("poisson", X, counts[:, 3])[0], rtol=1e-8)
    for j in range(3):
        alone = jg.fit(X, counts[:, j], family="negative_binomial")
        assert_allclose(fits[j].family.params["theta"], alone.family.params["theta"], rtol=1e-6)
        assert_allclose(fits.loglik[j], alone.loglik)
    given = jg.fit_many(X, counts, family=jg.families.NegativeBinomial(fits.family.params["theta"]))
    assert_allclose(given.coef, fits.coef, rtol=1e-7)


def test_candidates_are_each_added_to_the_shared_columns():
    x, y = data("binomial")
    candidates = np.column_stack([1e6 + 1e3 * x[:, 2], x[:, 3], x[:, 0] - x[:, 1]])
    fits = jg.fit_many(x[:, :2], y, family="binomial", candidates=candidates)
    base = jg.fit(x[:, :2], y, family="binomial")
    assert fits.names[-1] == "candidate" and np.isnan(fits.coef[2, 3])
    for j in range(2):
        coef, errors = newton(
            "binomial", np.column_stack([x[:, :2], candidates[:, j] - candidates[0, j]]), y
        )
        assert_allclose(fits.coef[j, 1:], coef[1:], rtol=1e-7)
        assert_allclose(
            fits.wald_test("candidate")["statistic"][j], (coef / errors)[3] ** 2, rtol=1e-6
        )
        assert_allclose(jg.anova(base, fits)["statistic"][j], base.deviance - fits.deviance[j])


def test_a_formula_drops_the_same_rows_from_every_response():
    frame = pd.DataFrame(
        {"x": np.where(np.arange(N) == 3, np.nan, X[:, 0]), "a": X[:, 1], "b": X[:, 2]}
    )
    with pytest.warns(UserWarning, match="Dropped 1 of 300"):
        fits = jg.fit_many("~ x", frame, responses=["a", "b"])
    kept = frame.dropna()
    assert_allclose(fits.coef, np.polyfit(kept["x"], kept[["a", "b"]], 1).T[:, ::-1])
    assert fits.table()["name"].tolist() == ["a", "b"] and fits.predict(frame).shape == (N, 2)
