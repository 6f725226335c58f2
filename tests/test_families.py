"""Each built-in family and link against SciPy, and in the tails."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxglm import families as F

MEAN, PHI = 2.5, 0.4
REFERENCES = {
    "gaussian": (F.Gaussian(), PHI, stats.norm(MEAN, PHI**0.5), [-3.0, 0.0, 2.4]),
    "poisson": (F.Poisson(), 1, stats.poisson(MEAN), [0.0, 1.0, 7.0, 40.0]),
    "gamma": (F.Gamma(), PHI, stats.gamma(1 / PHI, scale=MEAN * PHI), [1e-3, 2.5, 30.0]),
    "inverse_gaussian": (
        F.InverseGaussian(),
        PHI,
        stats.invgauss(MEAN * PHI, scale=1 / PHI),
        [0.1, 2.5, 30.0],
    ),
    "negative_binomial": (
        F.NegativeBinomial(0.7),
        1,
        stats.nbinom(0.7, 0.7 / (0.7 + MEAN)),
        [0.0, 3.0, 90.0],
    ),
    "negative_binomial at infinity": (
        F.NegativeBinomial(np.inf),
        1,
        stats.poisson(MEAN),
        [0.0, 3.0, 20.0],
    ),
    "tweedie 1": (F.Tweedie(1), 1, stats.poisson(MEAN), [0.0, 3.0]),
    "tweedie 2": (F.Tweedie(2), PHI, stats.gamma(1 / PHI, scale=MEAN * PHI), [0.3, 9.0]),
    "tweedie 3": (F.Tweedie(3), PHI, stats.invgauss(MEAN * PHI, scale=1 / PHI), [0.3, 9.0]),
}


def log_density(family, mean, y, dispersion=1.0, weight=1.0):
    likelihood = F.as_likelihood(family, None)
    z = likelihood.predictor(jnp.asarray(mean))
    density = jax.vmap(
        lambda y: likelihood.log_density(z, y, jnp.asarray(float(dispersion)), weight)
    )
    return jax.jit(density)(jnp.asarray(y))


@pytest.mark.parametrize("name", REFERENCES)
def test_density_mean_and_variance_match_scipy(name, x64):
    family, dispersion, reference, ys = REFERENCES[name]
    expected = reference.logpmf(ys) if hasattr(reference.dist, "pmf") else reference.logpdf(ys)
    np.testing.assert_allclose(log_density(family, MEAN, ys, dispersion), expected, rtol=1e-11)
    eta = family.natural(jnp.array(MEAN))
    np.testing.assert_allclose(family.mean(eta), reference.mean(), rtol=1e-11)
    np.testing.assert_allclose(family.variance(eta, dispersion), reference.var(), rtol=1e-11)


def test_binomial_counts_its_trials(x64):
    successes = np.array([0, 3, 12])
    density = log_density(F.Binomial(), 0.3, successes / 12, weight=12.0)
    np.testing.assert_allclose(density, stats.binom(12, 0.3).logpmf(successes), rtol=1e-12)
    np.testing.assert_allclose(
        F.Binomial().variance(np.array([0.0, 2.0])), [0.25, stats.logistic.pdf(2)]
    )


def test_multinomial_moments_and_density(x64):
    eta, family = np.array([0.2, -1.0, 0.5]), F.Multinomial(3)
    reference = stats.multinomial(1, special.softmax(eta))
    np.testing.assert_allclose(family.mean(np.stack([eta, eta]))[1], reference.mean())
    np.testing.assert_allclose(family.variance(eta), reference.cov())
    np.testing.assert_allclose(
        log_density(family, reference.mean(), [0.0, 1.0, 2.0]), reference.logpmf(np.eye(3))
    )


@pytest.mark.parametrize("power", [1.05, 1.5, 1.9])
@pytest.mark.parametrize("dispersion", [0.002, 0.3, 20.0])
def test_tweedie_density_is_the_poisson_sum_of_gammas(power, dispersion, x64):
    ys, claims = np.array([0.01, 2.0, 35.0]), np.arange(1, 60_000)[:, None]
    rate = MEAN ** (2 - power) / (dispersion * (2 - power))
    sizes = stats.gamma(
        claims * (2 - power) / (power - 1), scale=dispersion * (power - 1) * MEAN ** (power - 1)
    )
    expected = [
        -rate,
        *special.logsumexp(stats.poisson(rate).logpmf(claims) + sizes.logpdf(ys), axis=0),
    ]
    family = F.Tweedie(power)
    np.testing.assert_allclose(
        log_density(family, MEAN, [0.0, *ys], dispersion), expected, rtol=1e-8
    )
    np.testing.assert_allclose(family.variance(family.natural(jnp.array(MEAN))), MEAN**power)


@pytest.mark.parametrize("name", REFERENCES)
def test_stable_deviance_is_the_one_the_log_partition_implies(name, x64):
    family, _, _, ys = REFERENCES[name]
    y, z = jnp.array(ys[-1]), jnp.array(0.3)
    eta, saturated = family.natural(jnp.exp(z)), family.natural(y)
    implied = 2 * (
        y * (saturated - eta) - family.log_partition(saturated) + family.log_partition(eta)
    )
    np.testing.assert_allclose(F.as_likelihood(family, "log").deviance(z, y), implied, rtol=1e-9)


@pytest.mark.parametrize("name", F.LINKS)
def test_links_invert_and_their_logarithms_agree(name, x64):
    link, means = F.LINKS[name], np.array([1e-7, 0.2, 0.5, 0.9])
    z = link.predictor(jnp.asarray(means))
    np.testing.assert_allclose(link.mean(z), means, rtol=1e-9)
    np.testing.assert_allclose(link.log_mean(z), np.log(means), rtol=1e-9)
    np.testing.assert_allclose(link.log_complement(z), np.log1p(-means), rtol=1e-8)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(
    ("link", "reference"),
    [
        ("logit", stats.logistic),
        ("probit", stats.norm),
        ("cloglog", stats.gumbel_l),
        ("cauchit", stats.cauchy),
    ],
)
def test_binomial_tails(link, reference, double):
    z = np.array([-35.0, -21.0, -13.0, -7.5, -4.0, 0.0, 1.5, 4.0, 7.5, 21.0])
    with jax.enable_x64(double):
        likelihood = F.as_likelihood(F.Binomial(), link)
        for y, log_probability, sign in [
            (1.0, reference.logcdf(z), -1),
            (0.0, reference.logsf(z), 1),
        ]:
            ys, tolerance = (
                jnp.full(len(z), y),
                {"rtol": 1e-9 if double else 2e-4, "atol": 1e-14 if double else 1e-7},
            )
            loss, slope = jax.jit(jax.vmap(likelihood.loss_and_slope))(jnp.asarray(z), ys)
            np.testing.assert_allclose(loss, -log_probability, **tolerance)
            hazard = np.exp(
                z if (link, y) == ("cloglog", 0) else reference.logpdf(z) - log_probability
            )
            np.testing.assert_allclose(slope, sign * hazard, **tolerance)
            for expected in (False, True):
                assert np.isfinite(
                    jax.vmap(likelihood.curvature, (0, 0, None))(jnp.asarray(z), ys, expected)
                ).all()


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(
    ("family", "variance"),
    [
        (F.Poisson(), lambda mean: mean),
        (F.Gamma(), lambda mean: mean**2),
        (F.InverseGaussian(), lambda mean: mean**3),
        (F.Tweedie(1.4), lambda mean: mean**1.4),
        (F.NegativeBinomial(2.0), lambda mean: mean + mean**2 / 2),
    ],
)
def test_log_link_tails(family, variance, double):
    z, y = np.array([-25.0, -8.0, 0.0, 8.0, 25.0]), np.full(5, 3.0)
    with jax.enable_x64(double):
        likelihood, mean, rtol = (
            F.as_likelihood(family, "log"),
            np.exp(z),
            1e-10 if double else 1e-4,
        )
        slope = jax.vmap(likelihood.loss_and_slope)(jnp.asarray(z), jnp.asarray(y))[1]
        np.testing.assert_allclose(slope, (mean - y) * mean / variance(mean), rtol=rtol)
        information = jax.vmap(likelihood.curvature, (0, 0, None))(
            jnp.asarray(z), jnp.asarray(y), True
        )
        np.testing.assert_allclose(information, mean**2 / variance(mean), rtol=rtol)


def test_logistic_curvature_survives_in_float32():
    np.testing.assert_allclose(
        F.Binomial().variance(np.float32([-40, 40])), np.exp(-40.0), rtol=1e-5
    )


def test_missing_closed_forms_are_found_numerically(x64):
    poisson, ys = F.Family(log_partition=jnp.exp), jnp.array([0.0, 1e-6, 1.0, 7.0, 3e9])
    np.testing.assert_allclose(
        jax.vmap(poisson.saturated)(ys), special.xlogy(ys, ys) - ys, rtol=1e-10, atol=1e-14
    )
    assert np.isnan(poisson.saturated(jnp.array(-1.0)))
    gamma = F.Family(log_partition=lambda eta: -jnp.log(-eta), start=-1.0)
    np.testing.assert_allclose(jax.vmap(gamma.natural)(ys[1:]), -1 / ys[1:], rtol=1e-12)
    softmax = F.Family(log_partition=jax.nn.logsumexp, statistic=lambda y: jax.nn.one_hot(y, 3))
    np.testing.assert_allclose(softmax.saturated(jnp.array(1.0)), 0, atol=1e-12)
    cube = F.as_likelihood(poisson, lambda z: z**3)
    np.testing.assert_allclose(cube.predictor(jnp.array(27.0)), 3)


def test_families_compare_and_pickle_by_value():
    assert F.Tweedie(1.5) == F.Tweedie(1.5) != F.Tweedie(1.6)
    assert F.as_family("POISSON") == F.Poisson()
    for family in (F.NegativeBinomial(2), F.Multinomial(4), F.Gamma()):
        assert pickle.loads(pickle.dumps(family)) == family


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: F.as_family("poison"), "Did you mean 'poisson'"),
        (lambda: F.as_likelihood(F.Poisson(), "logg"), "Did you mean 'log'"),
        (lambda: F.Tweedie(0.5), "power must be 1 or more"),
        (lambda: F.NegativeBinomial(-1), "theta must be positive"),
        (lambda: F.Family(log_partition=jnp.exp, statistik=abs), "no part 'statistik'"),
        (lambda: F.Family(log_partition=3), "must be a function"),
    ],
)
def test_bad_definitions_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
