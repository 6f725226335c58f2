"""Families and links that users write, against answers found without them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxglm as jg
from jaxglm.families import Link, Multinomial, as_likelihood
from jaxglm.results.metrics import check_metric

RNG = np.random.default_rng(11)
X = RNG.normal(size=(90, 1))
COUNTS = RNG.poisson(np.exp(1 + X[:, 0] / 2))
LABELS = RNG.integers(0, 3, 90)
NO_COLUMNS = X[:, :0]
SOFTMAX = jg.Family(jax.nn.logsumexp)


def square(z):
    return z * z


def test_a_checkpoint_knows_a_family_by_what_it_computes(tmp_path):
    first = jg.fit(X, COUNTS, jg.Family(jnp.exp, name="poisson"), checkpoint=tmp_path)
    again = jg.fit(X, COUNTS, jg.Family(jnp.exp, name="renamed"), checkpoint=tmp_path)
    np.testing.assert_array_equal(again.coef, first.coef)
    for other in (
        jg.Family(lambda eta: eta**2 / 2, name="poisson"),
        jg.Family(jnp.exp, name="poisson", dispersion=None),
        jg.Family(jnp.exp, name="poisson", log_base=lambda y: -y),
    ):
        with pytest.raises(ValueError, match="family"):
            jg.fit(X, COUNTS, other, checkpoint=tmp_path)


def test_a_link_is_not_known_by_its_name(tmp_path):
    impostor = Link("log", square)
    jg.fit(X, COUNTS, "poisson", checkpoint=tmp_path)
    with pytest.raises(ValueError, match="link"):
        jg.fit(X, COUNTS, "poisson", link=impostor, checkpoint=tmp_path)
    assert pickle.loads(pickle.dumps(impostor)).mean(3.0) == 9


@pytest.mark.parametrize("name", ["gaussian", "binomial", "multinomial"])
def test_a_borrowed_name_brings_no_behaviour(name):
    family = jg.Family(jnp.exp, dispersion=None, name=name)
    y = 1 + 4 * (COUNTS > 2)  # two values, which a binomial family would take as labels
    fit = jg.fit(NO_COLUMNS, y, family)
    assert_allclose(fit.coef, np.log(y.mean()))
    assert_allclose(fit.dispersion, y.var(ddof=1) / y.mean())
    assert check_metric("nll", as_likelihood(family, None)) == "nll"


def test_numpy_constants_leave_a_fit_in_float32():
    two = np.float64(2)
    family = jg.Family(lambda eta: jnp.exp(two * eta) / two)
    for options in ({"family": family}, {"family": "poisson", "link": lambda z: jnp.exp(two * z)}):
        fit = jg.fit(NO_COLUMNS, COUNTS, dtype="float32", **options)
        assert_allclose(fit.coef, np.log(COUNTS.mean()) / 2, rtol=1e-5)


def test_moments_of_a_series_do_not_depend_on_how_many_are_asked_for(x64):
    outcomes = np.arange(2.0)
    coin = jg.Family(lambda eta: jax.nn.logsumexp(eta * outcomes))
    for size in (1, 2, 3):
        eta = np.linspace(-1, 2, size)
        assert_allclose(coin.mean(eta), special.expit(eta))
        assert_allclose(coin.variance(eta), special.expit(eta) * special.expit(-eta))
    assert_allclose(SOFTMAX.mean(eta), special.softmax(eta))
    tilted = as_likelihood(jg.Family(lambda eta: jax.nn.logsumexp(eta + outcomes)), None, (2,))
    assert_allclose(tilted.family.mean(np.zeros(2)), special.softmax(outcomes))


def test_moments_are_nan_outside_the_domain():
    exponential = jg.Family(lambda eta: -jnp.log(-eta), start=-1.0)
    assert_allclose(exponential.mean(np.array([-2.0, 2.0])), [0.5, np.nan])
    assert_allclose(exponential.variance(np.array([-2.0, 2.0])), [0.25, np.nan])


def test_solve_converges_only_if_every_weighted_label_is_a_class():
    for label, weight in ((2, 1), (3, 1), (-1, 1), (0.5, 1), (3, 0)):
        y, weights = np.r_[label, LABELS[1:]], np.r_[weight, np.ones(89)]
        found = jg.solve(X, 1.0 * y, Multinomial(3), weights=weights, alpha=0.1)
        assert found.converged == (label == 2 or weight == 0)


def test_a_response_that_no_mean_can_approach_is_refused():
    y = np.eye(3)[LABELS]
    assert_allclose(jg.fit(NO_COLUMNS, y, SOFTMAX).predict(NO_COLUMNS)[0], y.mean(axis=0))
    y[7] *= 2
    with pytest.raises(ValueError, match="y in row 7 is outside the support"):
        jg.fit(NO_COLUMNS, y, SOFTMAX)
    assert not jg.solve(X, y, SOFTMAX).converged


def test_a_mean_is_inverted_where_the_merit_cancels_to_zero(x64):
    eta = np.linspace(0.98, 1.02, 20_001)  # e^η − η·e^η is 0 at η = 1
    assert_allclose(jax.vmap(jg.Family(jnp.exp).natural)(np.exp(eta)), eta, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounded_proportions_have_their_entropy_as_saturated_term(dtype, x64):
    y = np.random.default_rng(0).dirichlet(np.full(5, 0.5), 500)
    y[:100, 0] = 0
    y = (y / y.sum(axis=1, keepdims=True)).astype("float32").astype(dtype)
    saturated = jax.jit(jax.vmap(SOFTMAX.saturated))
    assert_allclose(saturated(y), special.xlogy(y, y).sum(axis=1), atol=1e-5)
    assert np.isnan(saturated(2 * y)).all()


def test_solve_reaches_both_sides_of_the_inverse_link(x64):
    coef, x = np.array([0.3, 1.0]), X[np.abs(X[:, 0] + 0.3) > 0.1]  # no row on the pole itself
    found = jg.solve(x, 1 / (coef[0] + x @ coef[1:]), link="inverse")
    assert_allclose(found.coef, coef, rtol=1e-6)


@pytest.mark.filterwarnings("error")
def test_binomial_proportions_without_trials_bring_a_warning():
    with pytest.warns(UserWarning, match="one trial"):
        jg.fit(NO_COLUMNS, LABELS / 2, "binomial")
    jg.fit(NO_COLUMNS, LABELS / 2, "binomial", weights=np.full(90, 2))
    jg.fit(NO_COLUMNS, LABELS > 0, "binomial")
