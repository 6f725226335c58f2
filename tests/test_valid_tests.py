"""Tests that must hold their level or be refused: nesting, clusters and estimated parameters."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import jaxglm as jg

N, G = 240, 8
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(N, 3)), columns=["x", "u", "v"])
FRAME["site"] = np.arange(N) % G
FRAME["year"] = np.arange(N) // 20
FRAME["w"] = RNG.uniform(1, 2, N)
FRAME["y"] = RNG.poisson(np.exp(0.5 + 0.3 * FRAME.x + 0.3 * RNG.normal(size=G)[FRAME.site]))


def poisson(formula, frame=FRAME, **keywords):
    return jg.fit(formula, frame, family="poisson", **keywords)


def reference(formula, **keywords):
    return smf.glm(formula, FRAME, family=sm.families.Poisson()).fit(tol=1e-13, **keywords)


def clustered_reference(formula):
    """The coefficients, and their covariance with the factor G/(G − 1)."""
    how = {"groups": FRAME.site, "use_correction": False}
    found = reference(formula, cov_type="cluster", cov_kwds=how)
    return found.params.to_numpy(), found.cov_params().to_numpy() * G / (G - 1)


@pytest.mark.parametrize(
    ("formula", "keywords", "message"),
    [
        ("year ~ x", {}, "responses"),
        ("y ~ x", {"weights": "w"}, "weights"),
        ("y ~ x", {"frame": FRAME.assign(x=FRAME.v)}, "not nested"),
        ("y ~ v", {}, "not nested"),
        ("y ~ x", {"offset": "v"}, "not nested"),
        ("y ~ x", {"clusters": "site"}, "clusters"),
    ],
)
def test_anova_refuses_other_data_and_other_columns(formula, keywords, message):
    with pytest.raises(ValueError, match=message):
        jg.anova(poisson(formula, **keywords), poisson("y ~ x + u"))


def test_anova_refuses_as_many_other_rows():
    with pytest.raises(ValueError, match="different rows"):
        jg.anova(poisson("y ~ x", FRAME[1:]), poisson("y ~ x + u", FRAME[:-1]))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_nesting_is_by_span_and_not_by_name(dtype):
    small = poisson("y ~ x", dtype=dtype)
    drop = reference("y ~ x").deviance - reference("y ~ x + I(x**2)").deviance
    assert_allclose(jg.anova(small, poisson("y ~ poly(x, 2)")).statistic, drop, atol=1e-3)
    assert jg.anova(small, poisson("y ~ bs(x, df=5)", dtype=dtype)).df == 4


def test_multinomial_fits_are_nested_by_span():
    frame = FRAME.assign(y=FRAME.y.clip(0, 2))
    small, other, large = (
        jg.fit(formula, frame, family="multinomial", clusters="site")
        for formula in ("y ~ x", "y ~ v", "y ~ x + u")
    )
    assert_allclose(jg.anova(small, large).p_value, large.wald_test("u").p_value)
    with pytest.raises(ValueError, match="not nested"):
        jg.anova(other, large)


def test_cluster_tests_use_t_and_f_on_one_less_than_the_clusters(tmp_path):
    coef, cov = clustered_reference("y ~ x + u + v")
    errors, t = np.sqrt(np.diag(cov)), stats.t(G - 1)
    f = coef[2:] @ np.linalg.solve(cov[2:, 2:], coef[2:]) / 2
    joint = [f, 2, G - 1, stats.f(2, G - 1).sf(f)]
    fits = [poisson(formula, clusters="site") for formula in ("y ~ x", "y ~ x + u + v")]
    for k, fit in enumerate(fits):
        fit.save(tmp_path / f"{k}.npz")
    origin = pd.DataFrame({"x": [0.0], "u": 0.0, "v": 0.0})
    for small, large in fits, [jg.load(tmp_path / f"{k}.npz") for k in range(2)]:
        limits = coef[:, None] + np.outer(errors, t.ppf([0.025, 0.975]))
        assert_allclose(large.table().p_value, 2 * t.sf(abs(coef / errors)), rtol=1e-6)
        assert_allclose(large.conf_int(), limits, rtol=1e-6)
        assert_allclose(large.mean_interval(origin), np.exp(limits[:1]), rtol=1e-6)
        assert_allclose(large.wald_test(["u", "v"]), joint, rtol=1e-6)
        assert_allclose(jg.anova(small, large).drop("deviance"), joint, rtol=1e-6)
        assert "Clusters: 8 (t on 7 degrees of freedom)" in large.summary()
    later = poisson("y ~ x + u + v").wald_test(["u", "v"], clusters="site")
    assert_allclose(later, joint, rtol=1e-6)
    with pytest.raises(ValueError, match="independent"):
        jg.anova(*fits, test="LRT")


def test_cluster_anova_finds_the_constraint_between_any_nested_fits(tmp_path):
    coef, cov = clustered_reference("y ~ x + u")
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    for rows in FRAME, jg.scan(tmp_path / "rows.csv"):
        large = poisson("y ~ x + u", rows, clusters="site")
        for small, contrast, value in (
            (poisson("y ~ I(x + u)", clusters="site"), np.array([0, 1, -1]), 0),
            (poisson("y ~ x", offset="u", clusters="site"), np.array([0, 0, 1]), 1),
        ):
            expected = (contrast @ coef - value) ** 2 / (contrast @ cov @ contrast)
            assert_allclose(jg.anova(small, large).statistic, expected, rtol=1e-6)


def test_clusters_without_weight_do_not_count():
    fit = poisson("y ~ x", clusters="site", weights=1.0 * (FRAME.site > 1))
    assert fit.wald_test("x").df_resid == G - 3


def test_more_constraints_than_the_clusters_can_bear_are_refused():
    small, large = (poisson(f, clusters="site") for f in ("y ~ x", "y ~ x + C(year)"))
    for test in (lambda: large.wald_test("C(year)"), lambda: jg.anova(small, large)):
        with pytest.raises(ValueError, match="8 clusters can test at most 7"):
            test()


def test_a_file_without_the_number_of_clusters_opens_and_warns(tmp_path):
    fit, path = poisson("y ~ x", clusters="site"), tmp_path / "old.npz"
    fit.save(path)
    with np.load(path) as archive:
        arrays = {key: archive[key] for key in archive if key != "fits.n_clusters"}
    np.savez(path, **arrays)
    with pytest.warns(UserWarning, match="number of clusters"):
        assert_allclose(jg.load(path).table().std_error, fit.std_errors())


def test_cluster_tests_hold_their_level():
    """The treatment is given to whole clusters, and has no effect."""
    rng, draws = np.random.default_rng(1), 2000
    frame = FRAME.assign(treated=FRAME.site % 2)
    responses = rng.normal(size=(N, draws)) + rng.normal(size=(G, draws))[FRAME.site]
    small, large = (
        jg.fit_many(formula, frame, responses=responses, clusters="site")
        for formula in ("~ x", "~ x + treated")
    )
    # The t statistic is the exact one, on G − 2 degrees, times √((G − 1)/(G − 2)).
    level = 2 * stats.t(G - 2).sf(stats.t(G - 1).ppf(0.975) * np.sqrt((G - 2) / (G - 1)))
    for found in large.table(term="treated"), large.wald_test("treated"), jg.anova(small, large):
        assert abs((found.p_value < 0.05).mean() - level) < 3 * np.sqrt(level / draws)
    assert level < 0.075 < 0.4 < (large.wald_test("treated", kind="model").p_value < 0.05).mean()


def test_frequencies_that_are_shares_are_refused():
    small, large = (jg.fit(f, FRAME, freq_weights=np.full(N, 1 / N)) for f in ("y ~ 1", "y ~ x"))
    for ask in large.std_errors, lambda: large.cov("HC1"), lambda: jg.anova(small, large):
        with pytest.raises(ValueError, match="freq_weights add up to 1 "):
            ask()


def test_the_summary_says_which_label_is_the_event():
    frame = FRAME.assign(y=np.where(FRAME.y > 1, "case", "control"))
    fit = jg.fit("y ~ 1", frame, family="binomial")
    assert_allclose(special.expit(fit.coef), (frame.y == "control").mean())
    assert "Event: 'control', against 'case'" in fit.summary()


@pytest.mark.parametrize("power", [1.5, None])
def test_the_tweedie_likelihood_is_at_its_best_dispersion(power):
    rng = np.random.default_rng(2)
    y = rng.gamma(rng.poisson(1.5, N), np.exp(FRAME.x / 2))
    fit = jg.fit(FRAME[["x"]], y, family=jg.families.Tweedie(power))
    p, mean, claims = fit.family.params["power"], fit.fitted(), np.arange(1, 100)[:, None]

    def loss(phi):
        rate = mean ** (2 - p) / (phi * (2 - p))
        sizes = stats.gamma(claims * (2 - p) / (p - 1), scale=phi * (p - 1) * mean ** (p - 1))
        terms = stats.poisson(rate).logpmf(claims) + sizes.logpdf(np.where(y > 0, y, 1))
        return -np.where(y > 0, special.logsumexp(terms, axis=0), -rate).sum()

    assert_allclose(fit.loglik, -optimize.minimize_scalar(loss, bounds=(0.5, 5)).fun, rtol=1e-9)


def test_errors_allow_for_a_parameter_that_trades_off_against_the_coefficients():
    """A gamma family with η = −rate, whose shape is estimated."""
    family = jg.Family(
        lambda eta, shape: -shape * jax.numpy.log(-eta),
        params={"shape": None},
        start=-1.0,
        log_base=lambda y, shape: (shape - 1) * jax.numpy.log(y) - jax.scipy.special.gammaln(shape),
    )
    y = np.random.default_rng(3).gamma(3, 1 / (1 + FRAME.w))
    fit = jg.fit(FRAME[["w"]], y, family)
    point = np.r_[fit.coef, fit.family.params["shape"]]

    def densities(v):
        return stats.gamma(v[2], scale=-1 / (v[0] + v[1] * FRAME.w.to_numpy())).logpdf(y)

    bread = np.linalg.inv(-approx_hess(point, lambda v: densities(v).sum()))
    influence = approx_fprime(point, densities, centered=True) @ bread[:, :2]
    sums = pd.DataFrame(influence).groupby(FRAME.site).sum().to_numpy()
    assert_allclose(fit.cov(), bread[:2, :2], rtol=1e-4)
    assert_allclose(fit.cov("HC0"), influence.T @ influence, rtol=1e-4)
    assert_allclose(fit.cov(clusters=FRAME.site), sums.T @ sums * G / (G - 1), rtol=1e-4)
    for ask in lambda: fit.cov("HC3"), lambda: fit.conf_int(method="profile"):
        with pytest.raises(ValueError, match="estimate of shape"):
            ask()


def test_a_changed_byte_in_a_saved_model_is_harmless_or_names_the_file(tmp_path):
    fit, path = poisson("y ~ x"), tmp_path / "model.npz"
    fit.save(path)
    whole = path.read_bytes()
    for at in range(0, len(whole), 13):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :])
        try:
            loaded = jg.load(path)
        except ValueError as error:
            assert "model.npz" in str(error)
        else:
            assert_allclose(loaded.coef, fit.coef)


def test_anova_knows_a_custom_family_or_link_by_what_it_computes():
    frame = FRAME.assign(y=1.0 * (FRAME.y > 1))

    def fit(formula, log_partition, name):
        return jg.fit(formula, frame, jg.Family(log_partition, name=name))

    large = fit("y ~ x + u", lambda eta: jax.numpy.exp(eta), "mine")
    deviances = [
        smf.glm(formula, frame, family=sm.families.Poisson()).fit().deviance
        for formula in ("y ~ x", "y ~ x + u")
    ]
    found = jg.anova(fit("y ~ x", lambda z: jax.numpy.exp(z), "another"), large)
    assert_allclose(found.statistic, -np.diff(deviances), rtol=1e-6)
    with pytest.raises(ValueError, match="one family"):
        jg.anova(fit("y ~ x", jax.nn.softplus, "mine"), large)

    large = poisson("y ~ x + u", frame, link=lambda z: jax.numpy.exp(z))
    found = jg.anova(poisson("y ~ x", frame, link=lambda z: jax.numpy.exp(z)), large)
    assert_allclose(found.statistic, -np.diff(deviances), rtol=1e-6)
    with pytest.raises(ValueError, match="same link"):
        jg.anova(poisson("y ~ x", frame, link=lambda z: jax.nn.softplus(z)), large)
