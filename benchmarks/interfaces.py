"""The same work through formulas and scikit-learn, and what follows a fit."""

import json
import os
import subprocess
import sys
import tempfile

import numpy as np

import jaxglm as jg
from benchmarks import peers
from benchmarks.data import LOSSES, correlated, objective, response, slopes
from benchmarks.measure import Job
from benchmarks.workloads import workload

FORMULA, GROUPS = "y ~ " + " + ".join(f"x{k}" for k in range(10)) + " + g + h", ("interfaces",)


def _table(n):
    import pandas as pd

    rng, x = np.random.default_rng(7), correlated(n, 10)
    frame = pd.DataFrame(x, columns=[f"x{k}" for k in range(10)])
    frame["g"], frame["h"] = (
        rng.choice([f"level {k}" for k in range(size)], n) for size in (20, 5)
    )
    return frame.assign(y=response("poisson", x @ slopes(10)))


def _statsmodels(frame, tol=1e-8, **settings):
    import statsmodels.api as sm

    return sm.GLM.from_formula(FORMULA, frame, family=sm.families.Poisson()).fit(
        tol=tol, **settings
    )


@workload(
    "robust", "formula fit and `summary()` with HC1 errors, 1M rows", 1, GROUPS, n=1e6, kind="HC1"
)
@workload("formula-small", "formula fit and `summary()`, 1000 rows", 1, GROUPS, n=1000, kind=None)
@workload(
    "formula", "formula fit and `summary()`, 1M rows, 34 columns", 1, GROUPS, n=1e6, kind=None
)
def formula(scale, n, kind):
    frame = _table(int(n * scale))

    def ours():
        fit = jg.fit(FORMULA, frame, family="poisson")
        fit.summary(kind)
        return fit.deviance

    def theirs(tol):
        fit = _statsmodels(frame, tol, cov_type=kind or "nonrobust")
        fit.summary()
        return fit.deviance

    return Job(ours, {"statsmodels": theirs}, lambda deviance: deviance / 2 / len(frame))


@workload("predict", "`predict` from a formula, 1M rows", 1, GROUPS)
def predict(scale):
    frame = _table(int(1e6 * scale))
    ours, theirs = jg.fit(FORMULA, frame[:5000], family="poisson"), _statsmodels(frame[:5000])
    judge = lambda mean: LOSSES["poisson"](np.log(np.asarray(mean)), frame["y"].to_numpy()).mean()  # noqa: E731
    return Job(
        lambda: ours.predict(frame),
        {"statsmodels": lambda _: theirs.predict(frame)},
        judge,
        tolerances=[0],
    )


@workload("save", "`save` and `load` of a formula fit, with its errors, 100k rows", 1, GROUPS)
def save(scale):
    import statsmodels.api as sm

    frame, folder = _table(int(1e5 * scale)), tempfile.TemporaryDirectory()
    fit, reference = jg.fit(FORMULA, frame, family="poisson"), _statsmodels(frame)

    def ours():
        fit.save(path := f"{folder.name}/model.npz")
        return jg.load(path).deviance

    def theirs(tol):
        reference.summary()
        reference.save(path := f"{folder.name}/model.pickle")
        return sm.load(path).deviance

    return Job(
        ours, {"statsmodels": theirs}, lambda deviance: deviance / 2 / len(frame), tolerances=[0]
    )


SCRIPT = """
import sys, pandas, statsmodels.api as sm
frame = pandas.read_csv(sys.argv[1])
fit = sm.GLM.from_formula(sys.argv[2], frame, family=sm.families.Poisson()).fit()
print(fit.summary(), fit.deviance)
"""


@workload(
    "command-small", "`jaxglm fit` on a CSV file, the whole process, 1000 rows", 1, GROUPS, n=1000
)
@workload("command", "`jaxglm fit` on a CSV file, the whole process, 1M rows", 1, GROUPS, n=1e6)
def command(scale, n):
    """The first call fills the command's compilation cache."""
    folder, rows = tempfile.TemporaryDirectory(), int(n * scale)
    _table(rows).to_csv(f"{folder.name}/data.csv", index=False, float_format="%.6g")

    def run(*arguments):
        settings = {
            "cwd": folder.name,
            "env": os.environ | {"JAXGLM_CACHE": folder.name},
            "text": True,
        }
        return subprocess.check_output([sys.executable, *arguments], **settings)

    def ours():
        return json.loads(
            run("-m", "jaxglm", "fit", "data.csv", FORMULA, "--family=poisson", "--json")
        )["deviance"]

    rivals = {
        "pandas and statsmodels": lambda _: float(
            run("-c", SCRIPT, "data.csv", FORMULA).split()[-1]
        )
    }
    return Job(ours, rivals, lambda deviance: deviance / 2 / rows, tolerances=[0])


@workload("estimator-small", "`GLMClassifier` fit and predict, 1000 × 10", 1, GROUPS, n=1000, p=10)
@workload(
    "estimator", "`GLMClassifier` fit and predict on a frame, 500k × 100", 2, GROUPS, n=5e5, p=100
)
def estimator(scale, n, p):
    import pandas as pd
    from sklearn.linear_model import LogisticRegression

    from jaxglm.sklearn import GLMClassifier

    x = correlated(int(n * scale), p)
    y, given = response("binomial", x @ slopes(p)), pd.DataFrame(x) if n > 1000 else x

    def run(model):
        model.fit(given, y).predict_proba(given)
        return np.append(model.intercept_, model.coef_)

    rivals = {
        f"scikit-learn {solver}": lambda tol, solver=solver: run(
            LogisticRegression(C=np.inf, solver=solver, tol=tol)
        )
        for solver in ("lbfgs", "newton-cholesky")
    }
    return Job(lambda: run(GLMClassifier()), rivals, lambda coef: objective("binomial", x, y, coef))


@workload("bootstrap", "fit and 200 bootstrap draws, logistic, 10k × 20", 2, GROUPS)
def bootstrap(scale):
    x = correlated(int(1e4 * scale), 20)
    y = response("binomial", x @ slopes(20))

    def ours():
        fit = jg.fit(x, y, family="binomial")
        fit.bootstrap(200)
        return fit.coef

    def theirs(tol):
        draws = np.random.default_rng(0).integers(len(y), size=(200, len(y)))
        for weights in [*(np.bincount(rows, minlength=len(y)) for rows in draws), None]:
            coef = peers.sklearn("binomial", x, y, weights=weights)["scikit-learn newton-cholesky"](
                tol
            )
        return coef

    return Job(ours, {"scikit-learn loop": theirs}, lambda coef: objective("binomial", x, y, coef))
