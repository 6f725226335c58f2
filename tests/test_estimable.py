"""A row outside the span of the training rows has no prediction."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import N, data, newton, with_ones

import jaxglm as jg
from jaxglm.sklearn import GLMRegressor

X, Y = data()
FRAME = pd.DataFrame({"g": np.array(list("abc"))[np.arange(N) % 3], "h": X[:, 0] > 0, "y": Y + 1})
CELLS = FRAME.groupby(["g", "h"], as_index=False).y.mean()


def not_estimable():
    return pytest.warns(UserWarning, match="not estimable")


def without(cell):
    return FRAME[(FRAME.g != CELLS.g[cell]) | (FRAME.h != CELLS.h[cell])]


@pytest.mark.parametrize("cell", [0, 3, 5])
def test_only_the_cell_without_data_has_no_prediction(cell, tmp_path):
    fit = jg.fit("y ~ g * h", without(cell), family="poisson")
    expected = CELLS.y.mask(CELLS.index == cell)
    fit.save(tmp_path / "fit.npz")
    CELLS.to_csv(tmp_path / "cells.csv", index=False)
    for one in fit, jg.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(fit)):
        for rows in CELLS, jg.scan(tmp_path / "cells.csv"):
            with not_estimable():
                assert_allclose(one.predict(rows), expected)
    with not_estimable():
        assert (expected.isna().to_numpy() == np.isnan(fit.mean_interval(CELLS)).T).all()
    for ask in fit.score, fit.sample:
        with pytest.raises(ValueError, match=f"Row {cell} is not estimable"):
            ask(CELLS)
    assert abs(fit.score(CELLS, weights=1.0 * expected.notna())) < 1e-12


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_rows_that_keep_the_rule_predict_however_far_out(dtype):
    def columns(x):
        return np.c_[x[:, 0], 2000 + x[:, 1], 1e-3 * (x[:, 0] - x[:, 1]), np.full(len(x), 7)]

    fit, new = jg.fit(columns(X), Y, family="poisson", dtype=dtype), 30 * data(seed=1)[0]
    with warnings.catch_warnings(action="error"):
        assert np.isfinite(fit.predict(columns(X))).all()
        found = fit.predict(columns(new), "link")
    expected = with_ones(new[:, :2]) @ newton("poisson", X[:, :2], Y)[0]
    assert_allclose(found, expected, atol=1e-3)
    with not_estimable():
        assert np.isnan(fit.predict(columns(X[:2]) + np.diag([0, 0, 1e-4, 1])[2:])).all()


def test_a_penalty_determines_every_row():
    sweep = jg.sweep("y ~ g * h", without(5), grid={"alpha": [0, 0.1]}, cv=3, drop_first=True)
    assert np.isfinite(sweep.scores).all() and np.isfinite(sweep[1].predict(CELLS)).all()
    with not_estimable():
        assert np.isnan(sweep[0].predict(CELLS)[5])


def test_each_model_of_a_batch_has_its_own_span():
    weights = np.column_stack([np.ones(N), FRAME.index.isin(without(3).index)])
    fits = jg.fit_many("~ g * h", FRAME, responses=["y", "y"], weights=weights)
    with not_estimable():
        assert_allclose(fits.predict(CELLS).T, [CELLS.y, CELLS.y.mask(CELLS.index == 3)])


def test_every_class_of_such_a_row_is_nan():
    fit = jg.fit("y ~ g * h", without(0).assign(y=lambda rows: rows.y % 3), family="multinomial")
    with not_estimable():
        assert np.isnan(fit.predict(CELLS)).sum(axis=1).tolist() == [3, 0, 0, 0, 0, 0]


def test_an_estimator_warns_but_agrees_with_its_coefficients():
    model = GLMRegressor().fit(np.c_[X[:, :3], X[:, 0]], Y)
    with not_estimable():
        assert_allclose(model.predict(X), X @ model.coef_ + model.intercept_)
