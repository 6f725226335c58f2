"""Optax solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from support import N, data, newton

import jaxglm as jg
from jaxglm.fitting import epochs
from jaxglm.solvers.shuffle import shuffled

X, Y = data()
EXACT = newton("poisson", X, Y)[0]
MINIBATCH = {"family": "poisson", "batch_size": 64, "epochs": 6}


@pytest.mark.parametrize("solver", ["adam", "lbfgs", optax.lbfgs(), optax.sgd(0.2, 0.5)])
def test_the_full_batch_reaches_the_optimum_whatever_the_units(solver):
    fit = jg.fit(X * [1e4, 1, 1e-3, 1] + 50, Y, family="poisson", solver=solver)
    assert fit.converged
    assert_allclose(fit.coef[1:] * [1e4, 1, 1e-3, 1], EXACT[1:], atol=1e-6)


def test_steps_are_those_of_a_hand_written_loop_and_decay_spares_the_intercept(x64):
    x = (X - X.mean(axis=0)) / X.std(axis=0)
    fit = jg.fit(x, Y, family="poisson", solver=optax.adamw(0.05, weight_decay=0.5), epochs=7)
    optimizer = optax.adamw(0.05, weight_decay=0.5, mask=[False, True])
    params = [jnp.log(Y.mean()), jnp.zeros(4)]
    state, gradient = (
        optimizer.init(params),
        jax.grad(lambda p: (jnp.exp(z := p[0] + x @ p[1]) - Y * z).mean()),
    )
    for _ in range(7):
        updates, state = optimizer.update(gradient(params), state, params)
        params = optax.apply_updates(params, updates)
    assert_allclose(fit.coef, np.hstack(params), atol=1e-7)
    assert (fit.status, fit.converged, len(fit.history["objective"])) == ("finished", False, 7)


def test_adam_solves_the_stated_lasso_with_exact_zeros():
    settings = {"family": "poisson", "alpha": 0.1, "l1_ratio": 0.9, "bounds": (-0.1, None)}
    fit, exact = (
        jg.fit(X * [1, 3, 1, 1], Y, solver="adam", **settings),
        jg.fit(X * [1, 3, 1, 1], Y, **settings),
    )
    assert_allclose(fit.coef, exact.coef, atol=1e-6)
    assert ((fit.coef == 0) == (exact.coef == 0)).all() and (exact.coef == 0).any()


@pytest.mark.parametrize("size", [1, 2, 97, 1000, 4099])
def test_a_shuffle_visits_every_row_once(size):
    first, second = (
        shuffled(jnp.arange(size), jnp.array(size), jax.random.key(seed)) for seed in (0, 1)
    )
    assert sorted(first.tolist()) == list(range(size))
    if size > 100:
        assert (first == second).mean() < 0.02 and abs(
            np.corrcoef(first[1:], first[:-1])[0, 1]
        ) < 0.1


def test_minibatches_follow_the_seed_and_a_rebuilt_optimizer_compiles_nothing():
    def train(seed):
        return jg.fit(
            X, Y, solver=optax.adam(optax.cosine_decay_schedule(0.1, 30)), seed=seed, **MINIBATCH
        ).coef

    first, programs = train(0), epochs._run.jitted()._cache_size()
    assert (
        (train(0) == first).all()
        and (train(1) != first).any()
        and epochs._run.jitted()._cache_size() == programs
    )
    assert_allclose(np.exp(first[0] + X @ first[1:]), np.exp(EXACT[0] + X @ EXACT[1:]), rtol=0.25)


def test_sparse_rows_of_uneven_length_train_as_dense_ones_do():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(N, 60)) * (
        rng.random((N, 60)) < np.where(np.arange(N) == 5, 1, 0.05)[:, None]
    )
    dense, stored = (
        jg.fit(a, Y, solver="sgd", learning_rate=0.02, **MINIBATCH)
        for a in (x, sparse.csr_array(x))
    )
    assert_allclose(stored.coef, dense.coef, atol=1e-10)


def test_patience_stops_early_and_keeps_the_best_epoch():
    held = data(seed=1)
    fit = jg.fit(
        X,
        Y,
        solver="adam",
        learning_rate=0.02,
        validation=held,
        patience=2,
        **MINIBATCH | {"epochs": 50},
    )
    curve = fit.history["validation"]
    assert fit.status == "early_stopped" and len(curve) == fit.n_iter == curve.argmin() + 3
    assert_allclose(fit.score(*held), curve.min())


def test_a_sweep_equals_its_runs_alone_and_a_diverged_one_harms_none():
    grid = {"learning_rate": [0.01, 0.1, 1e4], "seed": [0, 1]}
    with pytest.warns(jg.ConvergenceWarning, match="2 of 6 .* diverged"):
        sweep = jg.sweep(X, Y, solver=optax.sgd, validation=(X, Y), grid=grid, **MINIBATCH)
    for k in range(4):
        alone = jg.fit(
            X, Y, solver=optax.sgd, **{key: v[k] for key, v in sweep.params.items()}, **MINIBATCH
        )
        assert_allclose(sweep.coef[k], alone.coef, atol=1e-10)
        assert_allclose(sweep.scores[k], alone.deviance / N)
    assert (
        np.isfinite(sweep.coef).all()
        and sweep.status[4] == "diverged"
        and sweep.best_params["learning_rate"] == 0.1
    )
    assert sweep.mean_scores[2] == sweep.mean_scores[3] == sweep.scores[2:4].mean()


def test_a_builder_is_given_the_steps_and_its_other_arguments_are_grid_keys():
    def builder(peak, steps):
        assert steps == 30
        return optax.adam(optax.linear_schedule(peak, 0.0, steps))

    x, y = data("multinomial")
    sweep = jg.sweep(
        x,
        y,
        solver=builder,
        grid={"peak": [1e-4, 0.1]},
        cv=2,
        **MINIBATCH | {"family": "multinomial"},
    )
    assert sweep.best_index == 1 and sweep.coef.shape == (2, 5, 3)
    assert sweep.best.deviance < 1.01 * jg.fit(x, y, family="multinomial").deviance


def test_a_grid_key_may_be_left_to_its_default_or_be_needed_as_a_number():
    def builder(learning_rate, steps, warm=0.1):
        return optax.sgd(
            optax.warmup_cosine_decay_schedule(0.0, learning_rate, int(warm * steps), steps)
        )

    grid = [{"learning_rate": 0.1}, {"learning_rate": 0.1, "warm": 0.9}]
    sweep = jg.sweep(X, Y, solver=builder, grid=grid, **MINIBATCH)
    assert sweep.params["warm"].tolist() == [0.1, 0.9]
    assert_allclose(
        sweep.coef[1], jg.fit(X, Y, solver=builder(0.1, 30, 0.9), **MINIBATCH).coef, atol=1e-7
    )
