"""One fit on small arrays: independent answers, custom families, and the forms that inputs take."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from support import N, data, newton, with_ones

import jaxglm as jg

L = sm.families.links
POISSON = jg.Family(log_partition=jnp.exp, log_base=lambda y: -jax.scipy.special.gammaln(y + 1))


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
@pytest.mark.parametrize(
    ("kind", "family", "link", "reference"),
    [
        ("binomial", "quasibinomial", "cauchit", sm.families.Binomial(L.Cauchy())),
        ("gamma", "gamma", "inverse", sm.families.Gamma()),
        ("gamma", "inverse_gaussian", None, sm.families.InverseGaussian(L.Log())),
        ("gamma", "inverse_gaussian", "inverse_squared", sm.families.InverseGaussian()),
        ("gamma", "gaussian", "log", sm.families.Gaussian(L.Log())),
        ("poisson", "poisson", "sqrt", sm.families.Poisson(L.Sqrt())),
    ],
)
def test_links_match_statsmodels(kind, family, link, reference):
    x, y = data(kind)
    x, weights = np.tanh(x), np.random.default_rng(1).uniform(0.5, 2, N)
    fit = jg.fit(x, y, family=family, link=link, weights=weights)
    model = sm.GLM(y, with_ones(x), reference, var_weights=weights)
    expected = model.fit(
        fit.coef * 1.01,
        tol=1e-14,
        tol_criterion="params",
        scale=None if family == "poisson" else "X2",
    )
    assert fit.converged
    assert_allclose(fit.coef, expected.params, rtol=1e-6)
    assert_allclose(fit.std_errors(), expected.bse, rtol=1e-6)
    assert_allclose(fit.deviance, expected.deviance, rtol=1e-9)


def test_a_custom_family_gets_what_a_built_in_gets():
    x, y = data()
    ours, built_in = jg.fit(x, y, family=POISSON), jg.fit(x, y, family="poisson")
    for name in ("coef", "deviance", "null_deviance", "loglik", "aic", "objective"):
        assert_allclose(getattr(ours, name), getattr(built_in, name), rtol=1e-9, err_msg=name)
    assert_allclose(ours.std_errors("HC3"), built_in.std_errors("HC3"), rtol=1e-8)
    assert_allclose(ours.predict(x), built_in.predict(x))


def test_a_custom_family_takes_any_link_and_a_link_may_be_a_function():
    x, y = data("gamma")
    gamma = jg.Family(log_partition=lambda eta: -jnp.log(-eta), start=-1.0, dispersion=None)
    ours, built_in = (
        jg.fit(x, y, family=gamma, link=jax.nn.softplus),
        jg.fit(x, y, family="gamma", link="softplus"),
    )
    assert_allclose(ours.coef, built_in.coef, rtol=1e-7)
    assert_allclose(ours.deviance, built_in.deviance, rtol=1e-9)
    assert_allclose(ours.std_errors(), built_in.std_errors(), rtol=1e-7)


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_vector_family_matches_multinomial_logit():
    x, y = data("multinomial")
    softmax = jg.Family(log_partition=jax.nn.logsumexp, statistic=lambda y: jax.nn.one_hot(y, 3))
    fit, expected = jg.fit(x, y, family=softmax), sm.MNLogit(y, with_ones(x)).fit(disp=0, tol=1e-12)
    assert not fit.coef[:, 0].any()
    assert_allclose(fit.coef[:, 1:], expected.params, rtol=1e-7)
    assert_allclose(fit.std_errors()[:, 1:], expected.bse, rtol=1e-7)
    assert_allclose(fit.deviance, -2 * expected.llf)
    assert_allclose(fit.predict(x), expected.predict(), rtol=1e-7)


def test_a_family_with_no_saturated_model_fits_and_says_so():
    normal = jg.Family(
        log_partition=lambda eta: -(eta[0] ** 2) / (4 * eta[1]) - jnp.log(-2 * eta[1]) / 2,
        statistic=lambda y: jnp.stack([y, y**2]),
        start=[0.0, -0.5],
    )
    rng = np.random.default_rng(0)
    group = np.arange(N) % 2
    y = rng.normal(2 * group, 1 + group)
    fit = jg.fit(group[:, None], y, family=normal)
    assert_allclose(
        fit.predict([[0], [1]]),
        [[y[group == k].mean(), (y[group == k] ** 2).mean()] for k in (0, 1)],
    )
    with pytest.warns(UserWarning, match="saturated"):
        assert np.isnan(fit.deviance)


def test_the_tweedie_power_maximises_the_exact_likelihood():
    x, y = data("tweedie")
    fit = jg.fit(x, y, family="tweedie")
    claims, mean = np.arange(1, 200)[:, None], fit.predict(x)

    def negative_log_likelihood(point):
        power, phi = point
        rate = mean ** (2 - power) / (phi * (2 - power))
        sizes = stats.gamma(
            claims * (2 - power) / (power - 1), scale=phi * (power - 1) * mean ** (power - 1)
        )
        positive = special.logsumexp(
            stats.poisson(rate).logpmf(claims) + sizes.logpdf(np.where(y > 0, y, 1)), axis=0
        )
        return -np.where(y > 0, positive, -rate).sum()

    best = optimize.minimize(
        negative_log_likelihood, [1.5, 1], method="Nelder-Mead", options={"xatol": 1e-7}
    )
    assert_allclose(fit.family.params["power"], best.x[0], rtol=1e-5)


def test_any_array_layout_is_read_and_left_unchanged():
    x, y = data()
    expected, wide = newton("poisson", x, y)[0], np.repeat(x, 2, axis=1)
    for design in (
        np.asfortranarray(x),
        wide[:, ::2],
        x.tolist(),
        x.astype(">f8"),
        pd.DataFrame(x),
    ):
        assert_allclose(
            jg.fit(design, y.astype(int)[:, None], family="POISSON").coef, expected, rtol=1e-9
        )
    assert_allclose(
        jg.fit(jnp.asarray(x), jnp.asarray(y), family="poisson").coef, expected, atol=1e-6
    )
    assert (x == data()[0]).all() and (y == data()[1]).all() and not jax.config.jax_enable_x64


def test_two_labels_of_any_type_make_the_later_the_success():
    x, y = data("binomial")
    expected = newton("binomial", x, y)[0]
    for labels in (
        y > 0,
        np.where(y, "yes", "no"),
        2 * y - 1,
        pd.Categorical.from_codes(y.astype(int), ["z", "a"]),
    ):
        fit = jg.fit(x, labels, family="bernoulli")
        assert_allclose(fit.coef, expected, rtol=1e-9)
        assert fit.classes[1] == np.asarray(labels)[y.argmax()]


def test_a_fit_is_immutable_and_ignores_later_changes_to_small_data():
    x, y = data()
    fit, errors = jg.fit(x, y, family="poisson"), newton("poisson", x, y)[1]
    x[:], y[:] = 0, 0
    assert_allclose(fit.std_errors(), errors)
    with pytest.raises(ValueError, match="read-only"):
        fit.coef[0] = 1
    with pytest.raises(AttributeError):
        fit.deviance = 0


def test_another_alpha_or_a_nearby_row_count_compiles_nothing():
    from jaxglm.objective.objective import run_kernel

    x, y = data()
    jg.fit(x, y, family="poisson", alpha=0.1)
    before = run_kernel.jitted()._cache_size()
    for k in range(40):
        jg.fit(x[: N - k], y[: N - k], family=jg.families.Poisson(), alpha=0.01 * k)
    assert run_kernel.jitted()._cache_size() == before


def test_a_custom_bernoulli_family_needs_only_its_log_partition():
    x, y = data("binomial")
    fit, built_in = (
        jg.fit(x, y, family=jg.Family(log_partition=jax.nn.softplus)),
        jg.fit(x, y, family="binomial"),
    )
    assert_allclose([*fit.coef, fit.deviance], [*built_in.coef, built_in.deviance], rtol=1e-9)


def test_a_parameter_that_trades_off_against_the_coefficients_is_estimated():
    gammaln, (x, y) = jax.scipy.special.gammaln, data("negative_binomial")
    family = jg.Family(
        log_partition=lambda eta, r: -r * jnp.log1p(-jnp.exp(eta)),
        log_base=lambda y, r: gammaln(y + r) - gammaln(r) - gammaln(y + 1),
        params={"r": None},
        start=-1.0,
    )
    fit = jg.fit(x[:, :0], y, family=family)
    best = optimize.minimize_scalar(
        lambda r: -stats.nbinom(r, r / (r + y.mean())).logpmf(y).sum(), (0.5, 3)
    )
    assert fit.converged
    assert_allclose(fit.family.params["r"], best.x, rtol=1e-5)
