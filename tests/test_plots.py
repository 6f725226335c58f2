"""What the plots draw, read back from their axes."""

import gc
import io
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy import stats

import jaxglm as jg
from jaxglm import plots

NAMES = ["_hidden", r"$\nosuch{$", "<script>"]
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(300, 3)), columns=NAMES)
y = rng.poisson(np.exp(0.5 + X.to_numpy() @ [0.2, -0.5, 0.05]))
weights = (np.arange(300) >= 20) * 1.0
RATES, ALPHAS = [1e-3, 3e-3, 0.01, 0.03, 0.1, 1e6], [0, 0.001, 0.01, 0.1, 1]


@pytest.fixture(scope="module")
def fit():
    return jg.fit(X, y, "poisson", weights=weights)


@pytest.fixture(scope="module")
def reference():
    return sm.GLM(y[20:], sm.add_constant(X.to_numpy()[20:]), sm.families.Poisson()).fit(tol=1e-12)


@pytest.fixture(scope="module")
def lasso():
    return jg.sweep(X, y, "poisson", l1_ratio=1, grid={"alpha": np.geomspace(1, 1e-3, 12)}, cv=4)


def train(grid):
    with pytest.warns(jg.ConvergenceWarning, match="diverged"):
        return jg.sweep(
            X,
            y,
            "poisson",
            solver="sgd",
            batch_size=100,
            epochs=4,
            validation=(X[:90], y[:90]),
            grid=grid,
        )


@pytest.fixture(scope="module")
def trained():
    return train({"learning_rate": RATES, "alpha": ALPHAS, "seed": [0, 1]})


def rendered(figure):
    """The first axes, once the figure has proved that it can be drawn."""
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure.axes[0]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def marked(ax, marker):
    return next(line.get_xydata() for line in ax.lines if line.get_marker() == marker)


@pytest.mark.parametrize("exponentiate", [False, True])
def test_intervals(fit, reference, exponentiate):
    ax, scale = (
        rendered(fit.plot(level=0.9, exponentiate=exponentiate)),
        np.exp if exponentiate else np.array,
    )
    assert [label.get_text() for label in ax.get_yticklabels()] == NAMES
    np.testing.assert_allclose(marked(ax, "o")[:, 0], scale(reference.params[1:]), rtol=1e-6)
    limits = np.array(ax.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(limits, scale(reference.conf_int(0.1)[1:]), rtol=1e-5)


def test_a_penalised_fit_shows_its_largest_estimates_alone(lasso):
    ax = rendered(lasso[-1].plot(top=2))
    assert [label.get_text() for label in ax.get_yticklabels()] == NAMES[:2]
    assert not ax.collections
    assert "2 largest of 3" in ax.get_title()


def test_multinomial():
    fit = jg.fit(X, np.array(["$a", "$b^$", "_c"])[np.minimum(y, 2)], "multinomial")
    ax = rendered(fit.plot())
    assert legend(ax) == ["$b^$", "_c"]
    np.testing.assert_allclose([line.get_xdata() for line in ax.lines[1:]], fit.coef[1:, 1:].T)
    mean = fit.predict(X)
    expected = np.c_[mean.ravel(), (np.eye(3)[np.minimum(y, 2)] - mean).ravel()]
    np.testing.assert_allclose(
        rendered(fit.plot("residuals")).collections[0].get_offsets(), expected, atol=1e-9
    )


def test_residuals_leave_out_rows_without_weight(fit, reference):
    trend, _, tails = rendered(fit.plot("residuals")).figure.axes
    expected = np.c_[np.log(reference.mu), reference.resid_pearson]
    np.testing.assert_allclose(trend.collections[0].get_offsets(), expected, atol=1e-6)
    expected = np.c_[
        stats.norm.ppf((np.arange(280) + 0.5) / 280), np.sort(reference.resid_deviance)
    ]
    np.testing.assert_allclose(tails.collections[0].get_offsets(), expected, atol=1e-6)


def test_a_sample_of_residuals_keeps_the_extremes(fit, reference):
    drawn = np.sort(
        fit.plot("residuals", max_points=120).axes[0].collections[0].get_offsets()[:, 1]
    )
    ends = np.r_[:50, -50:0]
    assert len(drawn) == 120
    np.testing.assert_allclose(drawn[ends], np.sort(reference.resid_pearson)[ends], atol=1e-6)


def test_history(fit, reference, trained):
    assert rendered(fit.plot("history")).lines[0].get_ydata()[-1] == pytest.approx(
        reference.deviance / 560
    )
    ax = rendered(trained.best.plot("history"))
    assert ax.get_xlabel() == "epoch"
    assert ax.lines[1].get_ydata()[-1] == pytest.approx(trained.best.score(X[:90], y[:90]) / 2)
    assert legend(rendered(trained.plot("history")))[-1] == "diverged (10)"


def test_path(lasso):
    ax = rendered(lasso.plot("path"))
    assert ax.get_xscale() == "log"
    assert legend(ax)[:4] == [NAMES[1], NAMES[0], NAMES[2], "best"]
    np.testing.assert_allclose(
        ax.lines[1].get_xydata(), np.c_[lasso.params["alpha"], lasso.coef[:, 2]][::-1]
    )


def test_cross_validation_curve(lasso):
    ax, alpha = rendered(lasso.plot()), lasso.params["alpha"]
    mean, error = lasso.scores.mean(axis=1), stats.sem(lasso.scores, axis=1)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), np.c_[alpha, mean][::-1])
    band = ax.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(np.unique(band[:, 1]), np.unique([mean - error, mean + error]))
    assert marked(ax, "*")[0, 0] == alpha[mean.argmin()]
    assert marked(ax, "D")[0, 0] == alpha[mean <= mean.min() + error[mean.argmin()]].max()


def test_two_axes_pool_seeds_and_show_what_diverged(trained):
    pooled = trained.scores.reshape(6, 5, 2).mean(axis=2).T
    ax = rendered(trained.plot())
    np.testing.assert_allclose(ax.images[0].get_array().filled(np.inf), pooled)
    assert marked(ax, "x").tolist() == [[5, row] for row in range(5)]
    ax = rendered(trained.plot(style="lines"))
    np.testing.assert_allclose([line.get_ydata()[:5] for line in ax.lines[:5]], pooled[:, :5])
    assert marked(ax, "x")[:, 0].tolist() == [1e6] * 5


def test_random_search():
    rates, alphas = np.r_[10 ** rng.uniform(-3, -1, 59), 1e6], 10 ** rng.uniform(-4, 0, 60)
    sweep = train(
        [{"learning_rate": rate, "alpha": alpha} for rate, alpha in zip(rates, alphas, strict=True)]
    )
    for ax, values in zip(rendered(sweep.plot()).figure.axes, (rates, alphas), strict=True):
        assert sorted(marked(ax, "o").tolist()) == sorted(np.c_[values, sweep.scores][:59].tolist())
    rendered(sweep.plot("path"))


def test_kinds_are_those_that_can_be_drawn(fit, lasso, trained, tmp_path):
    assert plots.kinds(fit) == ["coefficients", "residuals", "history"]
    assert plots.kinds(trained) == ["scores", "path", "history"]
    for result in (lasso, trained, fit):
        result.save(tmp_path / "saved.npz")
        loaded = jg.load(tmp_path / "saved.npz")
        assert [kind for kind in plots.kinds(result) if kind != "residuals"] == plots.kinds(loaded)
        for kind in plots.kinds(loaded):
            assert isinstance(loaded.plot(kind), Figure)
    with pytest.raises(ValueError, match="needs the training rows"):
        loaded.plot("residuals")
    with pytest.raises(ValueError, match="Did you mean 'path'"):
        lasso.plot("paths")


def test_results_say_what_they_hold(fit, lasso, trained):
    assert (fit.weights == weights).all() and lasso.best.weights is None
    assert fit.has_intercept and fit.has_std_errors and not lasso.best.has_std_errors
    assert fit.has_training_rows and not pickle.loads(pickle.dumps(fit)).has_training_rows
    assert (fit.step_unit, trained.step_unit, fit.label) == ("iteration", "epoch", None)
    assert trained.has_best and trained.device == fit.device
    np.testing.assert_equal(trained.history, [point.history for point in trained])


def test_figures_belong_to_the_caller(fit):
    pyplot.close("all")  # other tests may have opened some
    figure = fit.plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert not pyplot.get_fignums()
    alive = weakref.ref(figure)
    del figure
    gc.collect()
    assert alive() is None
    own = Figure()
    assert fit.plot("residuals", ax=own.subplots()) is own
    assert len(own.axes) == 1


def test_html_escapes_names(fit):
    fits = jg.fit_many(X, pd.DataFrame({"<script>a": y, "b": y}), "poisson")

    def loss(y, mean):
        return (y - mean) ** 2

    loss.__name__ = "<script>"
    sweep = jg.sweep(
        X, y, "poisson", l1_ratio=1, grid={"alpha": np.geomspace(1, 1e-3, 12)}, cv=4, metric=loss
    )
    assert plots.kinds(fits) == []
    for result in (fit, fit.summary(), fits, sweep):
        assert "<script>" not in result._repr_html_()
        assert "&lt;script&gt;" in result._repr_html_()


def test_a_missing_extra_says_how_to_install_it():
    code = "import sys; sys.modules['matplotlib'] = None; import jaxglm.plots"
    assert (
        'pip install ".[plot]"'
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
