"""A separated fit has the statistics of its limit, which is a fit to the rows that remain."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import linalg, optimize, special, stats
from statsmodels.tools.numdiff import approx_hess
from support import N, data, newton, with_ones

import jaxglm as jg

pytestmark = pytest.mark.filterwarnings("ignore::jaxglm.ConvergenceWarning")
X = data()[0]
FRAME = pd.DataFrame({"x": X[:, 0], "u": X[:, 1], "g": np.array(list("abcd"))[np.arange(N) % 4]})
FRAME["site"] = np.arange(N) % 12  # each lies within one level of g


def emptied(levels, family="poisson"):
    """The rows with no events in these levels, and those of the other levels."""
    empty = FRAME.g.isin(list(levels))
    frame = FRAME.assign(y=data(family.removeprefix("quasi"))[1] * ~empty)
    return frame, frame[~empty]


def test_errors_are_those_of_the_other_rows():
    frame, rest = emptied("d")
    with pytest.warns(jg.ConvergenceWarning, match="separation"):
        fit = jg.fit("y ~ x + g", frame, family="poisson")
    coef, errors = newton("poisson", np.c_[rest.x, rest.g == "b", rest.g == "c"], rest.y)
    assert fit.status == "separation" and not fit.converged and fit.has_std_errors
    assert fit.infinite.tolist() == [False] * 4 + [True]
    assert_allclose(fit.coef[:4], coef, rtol=1e-7)
    assert_allclose(fit.std_errors(), [*errors, np.nan], rtol=1e-7)
    assert np.isnan(fit.cov()[4]).all() and fit.table().iloc[4, 1:].isna().all()
    assert "1 infinite" in fit.summary() and "75 are predicted perfectly" in fit.summary()


@pytest.mark.parametrize(
    ("levels", "family", "settings"),
    [
        ("a", "poisson", {}),
        ("ac", "quasipoisson", {}),
        pytest.param("bd", "binomial", {"link": "probit"}, marks=pytest.mark.slow),
        pytest.param("d", "binomial", {"start": [0, 0, 0, 0, -40]}, marks=pytest.mark.slow),
        pytest.param("a", "negative_binomial", {}, marks=pytest.mark.slow),
    ],
)
def test_every_statistic_is_that_of_the_other_rows(levels, family, settings):
    frame, rest = emptied(levels, family)
    fit = jg.fit("y ~ x + g", frame, family=family, **settings)
    limit = jg.fit("y ~ x + g", rest, family=family, link=settings.get("link"))
    finite = ["x"] if "a" in levels else limit.names
    assert fit.status == "separation"
    assert np.array(fit.names)[~fit.infinite].tolist() == finite
    for name in "deviance", "dispersion", "df_resid", "loglik":
        assert_allclose(getattr(fit, name), getattr(limit, name), rtol=1e-7, err_msg=name)
    for kind, clusters in ("model", None), ("HC1", None), ("HC3", None), ("cluster", "site"):
        found, expected = (one.table(kind, clusters).loc[finite] for one in (fit, limit))
        assert_allclose(found, expected, rtol=1e-5, err_msg=kind)
    assert_allclose(fit.wald_test("g"), limit.wald_test("g"), rtol=1e-5)
    assert_allclose(fit.mean_interval(rest), limit.mean_interval(rest), rtol=1e-6)
    assert np.isnan(fit.mean_interval(frame.drop(rest.index))).all()


def test_tests_among_infinite_coefficients(tmp_path):
    frame, rest = emptied("a")
    fit = jg.fit("y ~ x + g", frame, family="poisson")
    expected = smf.glm("y ~ x + g", rest, family=sm.families.Poisson()).fit(tol=1e-13)
    fit.save(tmp_path / "fit.npz")
    for one in fit, jg.load(tmp_path / "fit.npz"):
        assert one.summary() == fit.summary()
        assert np.isnan(one.wald_test("g[T.b]").p_value)
        found = one.wald_test("`g[T.c]` = `g[T.b]`").p_value
        assert_allclose(found, expected.pvalues["g[T.c]"], rtol=1e-6)
    assert pickle.loads(pickle.dumps(fit)).table().equals(fit.table())


@pytest.mark.slow
def test_profile_intervals_are_those_of_the_other_rows():
    fit, limit = (jg.fit("y ~ x + g", rows, family="poisson") for rows in emptied("d"))
    expected = [*limit.conf_int(method="profile"), [np.nan] * 2]
    assert_allclose(fit.conf_int(method="profile"), expected, atol=1e-6)


def test_anova_compares_limits():
    frame, rest = emptied("d")
    plain, levels, slopes, other = (
        jg.fit(f"y ~ {terms}", frame, family="poisson")
        for terms in ("x", "x + g", "x * g", "u + g")
    )
    deviances = [
        smf.glm(f"y ~ {terms}", rows, family=sm.families.Poisson()).fit().deviance
        for terms, rows in (("x", frame), ("x + g", rest), ("x * g", rest))
    ]
    # The empty level counts where it is what is added, but its slope explains nothing more.
    assert_allclose(jg.anova(plain, levels)[:2], [deviances[0] - deviances[1], 3])
    assert_allclose(jg.anova(levels, slopes)[:2], [deviances[1] - deviances[2], 2])
    with pytest.raises(ValueError, match="not nested"):
        jg.anova(other, slopes)


@pytest.mark.parametrize("smaller", ["y ~ x", "y ~ g"])
def test_cluster_anova_is_that_of_the_other_rows(smaller):
    found, expected = (
        jg.anova(*(jg.fit(f, rows, "poisson", clusters="site") for f in (smaller, "y ~ x + g")))
        for rows in emptied("a")
    )
    assert_allclose(found.drop("deviance"), expected.drop("deviance"), rtol=1e-6)


@pytest.mark.parametrize("lacking", [0, 2])
def test_a_class_that_a_level_lacks_leaves_the_others_their_errors(lacking):
    y, flag = data("multinomial")[1].astype(int), np.arange(N) % 5 == 0
    y[flag & (y == lacking)] = 1
    design = np.c_[np.ones(N), X[:, 0], flag]
    fit = jg.fit(design[:, 1:], y, family="multinomial")
    assert fit.infinite[2].tolist() == [False, lacking == 0, True] and not fit.infinite[:2].any()

    def loss(free):
        """Where the flag is set, the lacking class is impossible and one contrast remains."""
        z = design @ np.c_[np.zeros(3), np.r_[free, 0].reshape(3, 2)]
        z[flag, lacking] = -np.inf
        return -special.log_softmax(z, axis=1)[np.arange(N), y].sum()

    free = np.r_[fit.coef[:2, 1:].ravel(), fit.coef[2, 1] - (lacking == 0) * fit.coef[2, 2]]
    errors = np.sqrt(np.diag(np.linalg.inv(approx_hess(free, loss))))
    assert_allclose(fit.deviance, 2 * loss(free))
    assert_allclose(fit.std_errors()[:2, 1:].ravel(), errors[:4], rtol=1e-4)


def test_separation_along_a_sum_of_columns_leaves_the_rows_on_its_border():
    a, b = np.random.default_rng(0).integers(1, 6, (2, N))
    border = a + b == 6
    y = np.where(border, data("binomial")[1], a + b > 6)
    fit = jg.fit(np.c_[a, b, X[:, 0]], y, family="binomial")
    coef, errors = newton("binomial", np.c_[a, X[:, 0]][border], y[border])
    assert_allclose(fit.coef[3], coef[2], rtol=1e-7)
    assert_allclose(fit.std_errors(), [np.nan] * 3 + [errors[2]], rtol=1e-7)


@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_the_infinite_coefficients_are_those_that_a_linear_programme_finds(link):
    rng, n = np.random.default_rng(0), 18
    x = np.c_[np.round(X[:n, :2]), np.arange(n) % 3 == 1, X[:n, 2]]
    responses = 1.0 * (1.5 * x @ rng.normal(size=(4, 60)) + rng.logistic(size=(n, 60)) > 0)
    fits = jg.fit_many(x, responses, family="binomial", link=link)
    bounds = [(None, None)] * 5 + [(0, 1)] * n
    for y, infinite in zip(responses.T, fits.infinite, strict=True):
        # As many rows as possible gain a margin, and none loses.
        rules = np.c_[with_ones(x) * (1 - 2 * y)[:, None], np.eye(n)]
        best = optimize.linprog(np.r_[np.zeros(5), -np.ones(n)], rules, np.zeros(n), bounds=bounds)
        remaining = with_ones(x) * (best.x[5:, None] < 0.5)
        assert (infinite == (abs(linalg.null_space(remaining)) > 1e-9).any(axis=1)).all()
    assert (fits.infinite.any(axis=1) & ~fits.infinite.all(axis=1)).sum() > 5


def test_complete_separation_leaves_no_errors():
    fit = jg.fit(X, X[:, 0] > X[:, 1], family="binomial")
    assert fit.infinite.all() and not fit.has_std_errors and fit.deviance < 1e-8
    assert np.isnan(fit.std_errors()).all() and np.isnan(fit.std_errors("HC1")).all()
    assert np.isnan(fit.wald_test().p_value) and np.isnan(fit.mean_interval(X)).all()


def test_separated_models_of_a_batch_keep_their_errors():
    responses = np.column_stack([emptied(levels)[0].y for levels in ("", "a", "abcd", "bc")])
    fits = jg.fit_many("~ x + g", FRAME, responses=responses, family="poisson")
    assert fits.has_std_errors.tolist() == [True, True, False, True]
    table, tests = fits.table(term="x"), fits.wald_test("x")
    for j, levels in (0, ""), (1, "a"), (3, "bc"):
        rest = emptied(levels)[1]
        columns = np.c_[rest.x, pd.get_dummies(rest.g, drop_first=True)]
        coef, errors = newton("poisson", columns, rest.y)
        assert_allclose([table.std_error[j], fits[j].std_errors()[1]], errors[1], rtol=1e-7)
        assert_allclose(tests.p_value[j], 2 * stats.norm.sf(abs(coef / errors)[1]), rtol=1e-5)
    assert np.isnan(fits.std_errors(clusters="site")[:, 1]).tolist() == [False, False, True, False]
