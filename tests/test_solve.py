"""`solve` inside JAX transformations, and lowering for accelerators."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from support import N, data, newton

import jaxglm as jg
from jaxglm.fitting import epochs, models
from jaxglm.objective import sources


def test_it_follows_float32_under_jit_and_vmap_and_raises_nothing_on_values():
    x, y = data()
    responses = np.stack([y, 2 * y, 0 * y, np.nan * y, y - 1])
    found = jax.jit(jax.vmap(lambda y: jg.solve(x, y, family="poisson")))(responses)
    assert found.coef.dtype == jnp.float32 and found.converged.tolist() == [
        True,
        True,
        False,
        False,
        False,
    ]
    assert [jg.Status.from_code(code) for code in found.status[2:4]] == [
        "separation",
        "invalid_start",
    ]
    assert_allclose(found.coef[0], newton("poisson", x, y)[0], atol=1e-5)
    assert_allclose(found.predict(x)[1], 2 * found.predict(x)[0], rtol=1e-4)


MODELS = {
    "probit ridge": (
        "binomial",
        lambda s: {"family": "binomial", "link": "probit", "alpha": 0.05 * s},
    ),
    "lasso with bounds": (
        "poisson",
        lambda s: {
            "family": "poisson",
            "alpha": 0.08 * s,
            "l1_ratio": 0.9 * s,
            "bounds": (-0.05 * s, None),
            "standardize": True,
        },
    ),
    "group lasso": (
        "gaussian",
        lambda s: {
            "alpha": 0.05,
            "l1_ratio": 1.0,
            "penalty_groups": [0, 0, 1, 1],
            "penalty_factor": jnp.ones(4) * s,
        },
    ),
    "theta": ("negative_binomial", lambda s: {"family": jg.families.NegativeBinomial(2 * s)}),
    "softmax": ("multinomial", lambda s: {"family": jg.families.Multinomial(3), "alpha": 0.02 * s}),
}


@pytest.mark.parametrize("name", MODELS)
def test_derivatives_match_finite_differences(name, x64):
    kind, settings = MODELS[name]
    x, y = data(kind)
    rng = np.random.default_rng(0)
    moves, weights = rng.normal(size=(3, N)), rng.random(N) * (np.arange(N) > 3)

    def outcome(t):
        moved = {"weights": weights + t[0] * moves[0], "offset": t[1] * moves[1]}
        response = y if kind in ("binomial", "multinomial") else y * (1 + t[2])
        solution = jg.solve(x + t[3] * moves[2][:, None], response, **moved, **settings(1 + t[4]))
        return jnp.sin(solution.coef).sum() + (solution.predict(x) ** 2).mean() + solution.objective

    both = jax.jit(jax.value_and_grad(outcome))
    expected = [(both(step)[0] - both(-step)[0]) / 2e-6 for step in 1e-6 * np.eye(5)]
    assert_allclose(both(np.zeros(5))[1], expected, rtol=1e-5, atol=1e-7)


def test_forward_and_second_derivatives_match_the_closed_form(x64):
    x, y = data("gaussian")

    def closed(alpha):
        return jnp.linalg.solve(x.T @ x / N + alpha * jnp.eye(4), x.T @ y / N)

    second = lambda f: jax.jit(jax.jacfwd(jax.jacfwd(f)))(0.3)  # noqa: E731
    assert_allclose(
        second(lambda alpha: jg.solve(x, y, intercept=False, alpha=alpha).coef),
        second(closed),
        rtol=1e-8,
    )


def test_every_program_lowers_for_cuda_and_tpu_with_full_precision_products():
    calls = {}

    def spy(module, name):
        jitted = getattr(module, name)

        def record(*args, **how):
            calls[name, repr(args[:2])[:200], str(jax.tree.structure(args[2:]))] = (
                jitted.jitted(),
                args,
            )
            return jitted(*args, **how)

        return mock.patch.object(module, name, record)

    x, y = data()
    frame = pd.DataFrame({"x": x[:, 0], "g": pd.Categorical(np.arange(N) % 9)})
    settings = {"family": "poisson", "dtype": "float32"}
    with (
        spy(sources, "run_kernel"),
        spy(models, "_mapped"),
        spy(models, "_columns"),
        spy(epochs, "_run"),
    ):
        jg.fit(frame, y, **settings).std_errors("HC3")
        jg.fit(sparse.csr_array(x), y, solver="lbfgs", alpha=0.1, l1_ratio=0.5, **settings)
        jg.fit(x, y, solver="adam", batch_size=50, **settings)
        jg.sweep(*data(n=3000, p=120), grid={"alpha": np.geomspace(1, 0.01, 32)}, **settings)
    assert {name for name, *_ in calls} == {"run_kernel", "_mapped", "_columns", "_run"}
    gradient = jax.jit(
        jax.grad(lambda alpha: jg.solve(x, y, "poisson", alpha=alpha, l1_ratio=0.5).coef.sum())
    )
    jax.clear_caches()
    with jax.enable_x64(True), mock.patch.object(jax, "default_backend", lambda: "gpu"):
        traced = [jitted.trace(*args) for jitted, args in calls.values()]
    for program in [*traced, gradient.trace(0.1)]:
        for platform in ("cuda", "tpu"):
            with jax.enable_x64(program in traced):
                text = program.lower(lowering_platforms=(platform,)).as_text()
            assert all("HIGHEST" in line for line in re.findall(r"stablehlo\.dot_general.*", text))


def test_the_derivative_in_a_count_of_zero_is_its_influence(x64):
    x, y = data()
    design, coef = np.column_stack([np.ones(N), x]), newton("poisson", x, y)[0]
    influence = np.linalg.solve(design.T @ (design * np.exp(design @ coef)[:, None]), design.T)
    assert_allclose(
        jax.grad(lambda y: jg.solve(x, y, "poisson").coef[1])(y), influence[1], atol=1e-12
    )
