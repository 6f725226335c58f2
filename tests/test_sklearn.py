"""The estimators, against scikit-learn's contract and its own linear models."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
import statsmodels.api as sm
from scipy import sparse
from sklearn import linear_model
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from jaxglm.sklearn import GLMClassifier, GLMClassifierCV, GLMRegressor, GLMRegressorCV

rng = np.random.default_rng(0)
X, offset, weights = rng.normal(size=(120, 3)), rng.normal(size=120) / 2, rng.uniform(0.5, 2, 120)
z = X @ [0.6, -0.4, 0]
counts, noisy = rng.poisson(np.exp(z + offset)), z + rng.normal(size=120)
labels = np.array(["c", "a", "b"])[np.digitize(noisy, [-0.5, 0.5])]
SHORT = dict(alphas=[0.01, 1.0], cv=2)


def close(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(actual, expected, atol=tolerance, strict=True)


@pytest.mark.filterwarnings(
    "ignore::jaxglm.ConvergenceWarning"
)  # much of the checks' data is separable
@parametrize_with_checks(
    [GLMRegressor(), GLMClassifier(), GLMRegressorCV(**SHORT), GLMClassifierCV(**SHORT)]
)
def test_contract(estimator, check):
    check(estimator)


def test_feature_names():
    check_dataframe_column_names_consistency("GLMRegressor", GLMRegressor())


@pytest.mark.parametrize(
    ("container", "intercept"), [(np.asarray, True), (sparse.csc_matrix, False)]
)
def test_poisson_ridge(container, intercept):
    settings = dict(alpha=0.1, fit_intercept=intercept)
    ours = GLMRegressor(family="poisson", **settings).fit(container(X), counts, weights)
    theirs = linear_model.PoissonRegressor(solver="newton-cholesky", tol=1e-12, **settings).fit(
        X, counts, weights
    )
    close(ours.coef_, theirs.coef_)
    close(ours.intercept_, theirs.intercept_)
    close(ours.predict(container(X)), theirs.predict(X))


@pytest.mark.parametrize(
    "y", [labels, labels == "a", 1 + (labels == "a")], ids=["three", "boolean", "one-two"]
)
def test_logistic_ridge(y):
    ours = GLMClassifier(alpha=0.05).fit(X, y, weights)
    theirs = linear_model.LogisticRegression(
        C=20 / weights.sum(), solver="newton-cg", tol=1e-12
    ).fit(X, y, weights)
    close(ours.coef_, theirs.coef_)
    close(ours.intercept_, theirs.intercept_)
    for method in ("predict_proba", "predict_log_proba", "decision_function"):
        close(getattr(ours, method)(X), getattr(theirs, method)(X))
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X), strict=True)


def test_frames_with_categories_and_an_aliased_column():
    frame = pd.DataFrame({"x": X[:, 0], "twice": 2 * X[:, 0], "g": pd.Categorical(labels)})
    model = GLMRegressor(family="poisson").fit(frame, counts, offset=offset)
    design = np.c_[np.ones(120), X[:, 0], labels == "b", labels == "c"]
    reference = sm.GLM(counts, design, sm.families.Poisson(), offset=offset).fit(tol=1e-12)
    assert model.feature_names_in_.tolist() == ["x", "twice", "g"]
    assert model.fit_.names == ["Intercept", "x", "twice", "g[T.b]", "g[T.c]"]
    close(model.coef_, np.insert(reference.params[1:], 1, 0))
    close(pickle.loads(pickle.dumps(model)).predict(frame, offset), reference.mu)
    assert not hasattr(clone(model), "fit_")
    with pytest.raises(ValueError, match="offset"):
        model.predict(frame)
    with pytest.raises(ValueError, match=r"Row 7 .*NaN"):
        model.predict(frame.assign(x=frame.x.mask(frame.index == 7)), offset)


def test_offsets_are_routed_through_a_pipeline_and_a_search():
    with sklearn.config_context(enable_metadata_routing=True):
        model = GLMRegressor(family="poisson").set_fit_request(offset=True)
        model.set_score_request(offset=True).set_predict_request(offset=True)
        pipeline = make_pipeline(StandardScaler(), model)
        search = GridSearchCV(pipeline, {"glmregressor__alpha": [0, 100]}, cv=2).fit(
            X, counts, offset=offset
        )
        predicted = search.best_estimator_.predict(X, offset=offset)

    def reference(train, test):
        design = sm.add_constant(X)
        fitted = sm.GLM(
            counts[train], design[train], sm.families.Poisson(), offset=offset[train]
        ).fit(tol=1e-12)
        return fitted.predict(design[test], offset=offset[test])

    close(
        search.best_score_,
        np.mean([r2_score(counts[b], reference(a, b)) for a, b in KFold(2).split(X)]),
    )
    close(predicted, reference(slice(None), slice(None)))


def test_cross_validation_matches_elastic_net():
    settings = dict(alphas=np.geomspace(1, 1e-3, 8), l1_ratio=[0.5, 1.0])
    groups = np.arange(120) // 7
    ours = GLMRegressorCV(cv=GroupKFold(3), **settings).fit(X, noisy, groups=groups)
    splits = list(GroupKFold(3).split(X, groups=groups))
    theirs = linear_model.ElasticNetCV(cv=splits, tol=1e-12, **settings).fit(X, noisy)
    assert (ours.alpha_, ours.l1_ratio_) == (theirs.alpha_, theirs.l1_ratio_)
    close(ours.scores_, theirs.mse_path_.reshape(16, 3))
    close(ours.coef_, theirs.coef_)
    mean = ours.scores_.mean(axis=1)
    limit = mean.min() + ours.scores_[mean.argmin()].std(ddof=1) / 3**0.5
    assert (
        clone(ours).set_params(rule="1se").fit(X, noisy, groups=groups).alpha_
        == ours.alphas_[mean <= limit].max()
    )


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (GLMRegressor(family="multinomial"), counts, "Use GLMClassifier"),
        (GLMClassifier(family="poisson"), labels, "Use GLMRegressor"),
        (GLMClassifier(family="binomial"), labels, "3 labels"),
        (GLMRegressorCV(rule="1-se"), noisy, "Did you mean '1se'"),
    ],
)
def test_refusals(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)


def test_a_missing_extra_says_how_to_install_it():
    code = "import sys; sys.modules['sklearn'] = None; import jaxglm.sklearn"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[sklearn]"' in ran.stderr
