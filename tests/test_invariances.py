"""What must not change a fit: the order, units, layout and home of its rows, or what else is being
fitted.

Every test has the same columns, and rows that pad to one size, so that the compiled programs are
shared. A new layout or batch compiles anew for each model, so those tests take one.
"""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from support import N, data, newton, with_ones

import jaxglm as jg
from jaxglm.inputs import streaming

LEVELS = 25
MODELS = {
    "poisson": dict(family="poisson"),
    "poisson-lasso": dict(family="poisson", alpha=0.02, l1_ratio=1.0, standardize=True),
    "probit-bounds": dict(
        family="binomial", link="probit", alpha=0.05, standardize=True, bounds=(0, None)
    ),
    "multinomial-ridge": dict(family="multinomial", alpha=0.05, standardize=True),
}
SEEDS = range(5)


class Case(NamedTuple):
    """A model and its rows. The columns are a number, a factor's indicators, and another number."""

    model: dict
    x: np.ndarray
    y: np.ndarray
    level: np.ndarray
    per_row: dict
    rng: np.random.Generator

    def fit(self, x=None, rows=slice(None), **changes):
        x = self.x[rows] if x is None else x
        return jg.fit(x, self.y[rows], **self.model | self.at(rows) | changes)

    def at(self, rows):
        return {key: values[rows] for key, values in self.per_row.items()}

    @property
    def frame(self):
        return pd.DataFrame(
            {"a": self.x[:, 0], "g": [f"{k:02}" for k in self.level], "b": self.x[:, -1]}
        )


def make_case(name, seed):
    model, rng = MODELS[name], np.random.default_rng([seed, 1])
    x, y = data(model["family"], seed=seed)
    level = rng.permutation(N) % LEVELS
    per_row = {"weights": rng.uniform(0.5, 2, N) * (rng.random(N) > 0.05)}
    if model["family"] != "multinomial":
        per_row["offset"] = rng.normal(size=N) / 4
    y = y + (model["family"] == "poisson")  # a level of zeros alone would be separation
    return Case(
        model,
        np.column_stack([x[:, 0], level[:, None] == np.arange(1, LEVELS), x[:, 1]]),
        y,
        level,
        per_row,
        rng,
    )


def cases(*names):
    """Run a test on these models, by default all, with each seed."""

    def decorate(test):
        pairs = [(name, seed) for name in names or MODELS for seed in SEEDS]
        return pytest.mark.parametrize(
            "case", pairs, ids=lambda pair: "{}-{}".format(*pair), indirect=True
        )(test)

    return decorate


@pytest.fixture
def case(request):
    with jax.enable_x64(False):
        yield make_case(*request.param)


def assert_same(fit, expected, rtol=1e-9):
    assert fit.converged and expected.converged
    assert_allclose(fit.coef, expected.coef, rtol=rtol, atol=1e-12)
    assert_allclose(
        [fit.deviance, fit.objective], [expected.deviance, expected.objective], rtol=rtol
    )
    assert fit.n_obs == expected.n_obs
    if expected.has_std_errors:
        assert_allclose(fit.std_errors(), expected.std_errors(), rtol=rtol)


@cases("poisson")
def test_the_fit_that_the_others_are_held_to_is_right(case):
    fit, (coef, errors) = case.fit(), newton("poisson", case.x, case.y, **case.per_row)
    assert_allclose([fit.coef, fit.std_errors()], [coef, errors], rtol=1e-9)


@cases()
def test_row_order(case):
    expected = case.fit()
    for order in (case.rng.permutation(N), np.argsort(case.y), np.argsort(case.level)):
        assert_same(case.fit(rows=order), expected)


@cases()
def test_column_units_and_origins(case):
    """A penalty ignores units only under `standardize`, which these models set."""
    width = case.x.shape[1]
    scale, shift = 10.0 ** case.rng.integers(-9, 9, width), case.rng.normal(size=width) * 1e4
    moved, expected = case.fit((case.x + shift) * scale), case.fit()
    assert_allclose(moved.coef[1:].T * scale, expected.coef[1:].T, rtol=1e-7)
    assert_allclose(moved.objective, expected.objective, rtol=1e-9)
    if expected.has_std_errors:
        assert_allclose(moved.std_errors()[1:] * scale, expected.std_errors()[1:], rtol=1e-7)


@cases()
def test_weights_as_repeated_rows(case):
    counts = case.rng.integers(0, 3, N)
    weighted = case.fit(weights=case.per_row["weights"] * counts)
    repeated = case.fit(rows=np.arange(N).repeat(counts))
    assert_allclose(weighted.coef, repeated.coef, rtol=1e-9)
    assert_allclose(weighted.deviance, repeated.deviance, rtol=1e-9)


@cases("poisson")
def test_frequency_weights_also_count_as_observations(case):
    counts = case.rng.integers(0, 3, N)
    counted, repeated = case.fit(freq_weights=counts), case.fit(rows=np.arange(N).repeat(counts))
    assert_same(counted, repeated)
    assert_allclose([counted.df_resid, counted.bic], [repeated.df_resid, repeated.bic], rtol=1e-9)
    assert_allclose(counted.std_errors("HC3"), repeated.std_errors("HC3"), rtol=1e-9)


@cases("poisson")
def test_dense_sparse_and_coded_columns(case):
    expected, offset = case.fit(), case.per_row["offset"]
    for x in (sparse.csc_matrix(case.x), case.frame):
        fit = case.fit(x)
        assert_same(fit, expected, rtol=1e-8)
        assert_allclose(
            fit.predict(x, offset=offset), np.exp(with_ones(case.x) @ expected.coef + offset)
        )


@cases("poisson-lasso")
def test_a_sweep_against_each_point_and_fold_alone(case):
    folds = np.where(np.arange(N) < 20, -1, np.arange(N) % 3)
    model = {key: value for key, value in case.model.items() if key not in ("alpha", "l1_ratio")}
    grid = {"alpha": [0, 0.02, 0.3], "l1_ratio": [0, 1]}
    sweep = jg.sweep(case.x, case.y, grid=grid, cv=folds, **model, **case.per_row)
    assert sweep.scores.shape == (6, 3) and sweep.converged.all()
    for k, point in enumerate(pd.DataFrame(sweep.params).to_dict("records")):
        assert_same(sweep[k], case.fit(**point))
        for fold in range(3):
            held = folds == fold
            score = case.fit(rows=~held, **point).score(case.x[held], case.y[held], **case.at(held))
            assert_allclose(sweep.scores[k, fold], score, rtol=1e-9)
    assert (
        sweep.best_index == sweep.scores.mean(axis=1).argmin()
        and sweep.best_1se.alpha >= sweep.best.alpha
    )
    assert len(sweep.table()) == 6


@cases("poisson")
def test_many_responses_against_each_alone(case):
    orders = [case.rng.permutation(N) for _ in range(3)]
    columns = {key: values[np.transpose(orders)] for key, values in case.per_row.items()}
    fits = jg.fit_many(case.x, case.y[np.transpose(orders)], **case.model, **columns)
    for j, order in enumerate(orders):
        assert_same(fits[j], case.fit(case.x, order))
        assert (fits[j].weights == columns["weights"][:, j]).all()


@cases("poisson")
def test_streamed_against_in_memory(case, tmp_path, monkeypatch):
    """The rows are sorted, so each batch has levels that the others lack.

    `tol` is the default in memory.
    """
    monkeypatch.setattr(streaming, "BATCH_BYTES", 10_000)
    frame = case.frame.assign(y=case.y, **case.per_row).sort_values("g")
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=100)
    named = {key: key for key in case.per_row}
    streamed = jg.fit(
        "y ~ a + g + b", jg.scan(tmp_path / "rows.parquet"), tol=1e-8, **case.model, **named
    )
    assert_same(streamed, case.fit(), rtol=1e-7)


def test_fits_in_threads_do_not_disturb_each_other():
    """Each thread fits every model, out of step with the others.

    Fitting turns x64 on, for its own thread only.
    """
    work = [
        [make_case(name, seed) for name in np.roll(list(MODELS), seed)] * 2 for seed in range(4)
    ]
    together = Barrier(len(work), timeout=60)

    def fit_all(some):
        together.wait()
        return [case.fit() for case in some], jax.config.jax_enable_x64

    with ThreadPoolExecutor(len(work)) as pool:
        found = list(pool.map(fit_all, work))
    for some, (fits, x64) in zip(work, found, strict=True):
        assert not x64
        for case, fit in zip(some, fits, strict=True):
            assert_same(fit, case.fit())
