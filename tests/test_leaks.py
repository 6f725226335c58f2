"""Answers that must not depend on held-out rows, on the start, or on what a level is called."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxglm as jg

FOLDS = 3


def rare_design(kind, n=4000, p=60, rare=30):
    """Each rare column is in three rows of one fold, and has a large effect."""
    rng = np.random.default_rng(0)
    folds, site = np.arange(n) % FOLDS, np.zeros(n, int)
    site[: 3 * rare] = np.arange(1, rare + 1).repeat(3)
    folds[: 3 * rare] = site[: 3 * rare] % FOLDS
    X = np.c_[rng.normal(size=(n, p)), np.eye(rare + 1)[site, 1:]]
    y = X[:, 0] + X[:, p:] @ rng.normal(0, 10, rare) + rng.normal(size=n)
    given = pd.DataFrame(X[:, :p]).add_prefix("x").assign(site=pd.Categorical(site))
    return (given if kind == "levels" else X), X, y, folds


@pytest.mark.parametrize("kind", ["levels", "columns"])
def test_ridge_folds_equal_the_normal_equations_on_their_own_rows(kind):
    given, X, y, folds = rare_design(kind)
    alphas = np.geomspace(1e-2, 1e-9, 40)
    sweep = jg.sweep(given, y, grid={"alpha": alphas}, cv=folds, drop_first=True)
    for fold in range(FOLDS):
        train = folds != fold
        centred, gap = X - X[train].mean(axis=0), y - y[train].mean()
        gram = centred[train].T @ centred[train] / train.sum()
        pull = centred[train].T @ gap[train] / train.sum()
        coefs = [np.linalg.solve(gram + alpha * np.eye(len(gram)), pull) for alpha in alphas]
        want = [np.mean((gap - centred @ coef)[~train] ** 2) for coef in coefs]
        assert_allclose(sweep.scores[:, fold], want, rtol=1e-3)


@pytest.mark.parametrize("kind", ["levels", "columns"])
def test_a_lasso_fold_gives_an_unseen_free_column_no_effect(kind):
    given, X, y, folds = rare_design(kind)
    factor = np.r_[np.ones(60), np.zeros(30)]
    grid = {"alpha": np.geomspace(0.1, 1e-3, 40)}
    model = dict(l1_ratio=1.0, penalty_factor=factor, drop_first=True)
    sweep = jg.sweep(given, y, grid=grid, cv=folds, **model)
    train = folds != 1
    seen = X[train].any(axis=0)
    alone = jg.fit(
        X[train][:, seen], y[train], alpha=1e-3, l1_ratio=1.0, penalty_factor=factor[seen]
    )
    want = np.mean((y[~train] - alone.predict(X[~train][:, seen])) ** 2)
    assert_allclose(sweep.scores[-1, 1], want, rtol=1e-3)


@pytest.mark.parametrize("start", [[-300, -150], [500, 0], [0, 900]])
def test_a_far_start_reaches_the_same_optimum(start):
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(30, 1)), 1.0 * (rng.random(30) < 0.6)
    want = sm.GLM(y, sm.add_constant(x), sm.families.Binomial()).fit(tol=1e-12)
    assert_allclose(jg.fit(x, y, "binomial", start=start).coef, want.params, rtol=1e-6)


@pytest.fixture
def frame():
    rng = np.random.default_rng(2)
    frame = pd.DataFrame({"x": rng.normal(size=200), "g": rng.choice(list("abc"), 200)})
    return frame.assign(y=frame.x + 2 * (frame.g == "a") + rng.normal(size=200))


def test_renaming_a_level_changes_no_penalised_prediction(frame):
    frames = frame, frame.replace({"g": {"a": "z"}})
    assert_allclose(*(jg.fit("y ~ x * g", f, alpha=0.5).fitted() for f in frames), atol=1e-7)
    sweeps = (jg.sweep(f[["x", "g"]], f.y, grid={"alpha": [1.0, 0.1]}, cv=3) for f in frames)
    assert_allclose(*(sweep.scores for sweep in sweeps), rtol=1e-6)


def test_a_reference_level_can_be_asked_for_under_a_penalty(frame):
    assert len(jg.fit("y ~ g", frame, alpha=0.5).names) == 4
    assert len(jg.fit("y ~ g", frame, alpha=0.5, drop_first=True).names) == 3
    assert len(jg.fit("y ~ C(g, Treatment('b'))", frame, alpha=0.5).names) == 3


def test_a_sweep_names_why_it_has_no_answer(frame):
    with pytest.raises(ValueError, match="constant"):
        jg.sweep(frame[["x"]], np.ones(200), l1_ratio=1.0, grid={"alpha": "auto"})
    rare = np.arange(200) < 3
    with pytest.raises(ValueError, match="one class"):
        jg.sweep(frame[["x"]], rare, "binomial", cv=5, metric="auc", grid={"alpha": [0.3]})


def test_a_damaged_checkpoint_step_is_named(frame, tmp_path):
    call = dict(grid={"alpha": [1.0, 0.1]}, checkpoint=tmp_path)
    jg.sweep("y ~ x", frame, **call)
    step = next(tmp_path.glob("*.npz"))
    step.write_bytes(step.read_bytes()[:100])
    with pytest.raises(ValueError, match=step.name):
        jg.sweep("y ~ x", frame, **call)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_worker_is_refused_only_if_forked_after_jax_started():
    code = """if True:
        import multiprocessing, numpy as np, jaxglm as jg
        def fit(): return jg.fit(np.arange(9.0)[:, None], 2 * np.arange(9.0)).coef[1]
        for _ in range(2):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                print(round(pool.apply_async(fit).get(100)))
            fit()"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["2"]
    assert "spawn" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("keyword", ["weights", "freq_weights"])
def test_a_class_without_weight_is_no_class(frame, keyword):
    labels = np.random.default_rng(3).choice(list("pqrs"), 200)
    counts = labels != "p"
    fit = jg.fit(frame[["x"]], labels, "multinomial", **{keyword: 1 * counts})
    want = sm.MNLogit(labels[counts], sm.add_constant(frame.x[counts].to_numpy())).fit(disp=0)
    assert list(fit.classes) == ["q", "r", "s"]
    assert_allclose(fit.coef[:, 1:], want.params, atol=1e-7)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxglm.ConvergenceWarning")
@pytest.mark.parametrize("side", [0, 1, None])
def test_a_class_missing_from_one_side_of_a_flag_is_separation_among_many(side):
    rng = np.random.default_rng(4)
    X, y = rng.normal(size=(20_000, 60)), rng.integers(50, size=20_000)
    X[:, 0] = rng.random(len(X)) < 0.3
    y[(X[:, 0] == side) & (y == 0)] = 1
    assert jg.fit(X, y, "multinomial").status == ("converged" if side is None else "separation")


def test_a_class_without_weight_in_a_file_is_no_class(frame, tmp_path):
    frame.assign(g=frame.g.mask(frame.index < 9, "b0"), w=1 * (frame.index >= 9)).to_csv(
        tmp_path / "d.csv", index=False
    )
    fit = jg.fit("g ~ x", jg.scan(tmp_path / "d.csv"), "multinomial", weights="w")
    want = sm.MNLogit(frame.g[9:], sm.add_constant(frame.x[9:])).fit(disp=0)
    assert_allclose(fit.coef[:, 1:], want.params, atol=1e-7)
    assert_allclose(fit.predict(frame[9:]), want.predict(), atol=1e-7)
