"""scikit-learn estimators over `fit` and `sweep`."""

from dataclasses import dataclass, fields
from typing import Any, Self

import jax
import numpy as np

from jaxglm.api.fit import fit
from jaxglm.api.sweep import sweep
from jaxglm.errors import missing_extra, unknown
from jaxglm.families import as_family
from jaxglm.inputs.options import Options
from jaxglm.inputs.response import takes_labels
from jaxglm.results import prediction
from jaxglm.results.fit import Fit
from jaxglm.tables.frames import Labels, is_frame

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.metrics import accuracy_score, r2_score
    from sklearn.utils import Tags
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise missing_extra("jaxglm.sklearn", "scikit-learn 1.6 or later", "sklearn") from error

__all__ = ["GLMClassifier", "GLMClassifierCV", "GLMRegressor", "GLMRegressorCV"]


def _is_plain(array: Any, ndim: int) -> bool:
    """Whether it is sure to pass scikit-learn's checks unchanged.

    They would take as long as a small fit.
    """
    return (
        type(array) is np.ndarray
        and array.ndim == ndim
        and array.dtype.kind in "fib"
        and min(array.shape) > 1
    )


# Dataclasses write the explicit signatures from which scikit-learn reads an estimator's parameters.
@dataclass(kw_only=True, eq=False, repr=False)
class _GLM(BaseEstimator):
    """The keywords of `jaxglm.fit` that do not depend on the rows."""

    link: Any = None
    fit_intercept: bool = True
    drop_first: bool | None = None
    unseen: str = "error"
    l1_ratio: Any = 0.0
    penalty_factor: Any = None
    standardize: bool = False
    bounds: Any = None
    penalty_groups: Any = None
    solver: Any = "auto"
    tol: float | None = None
    max_iter: int | None = None
    start: Any = None
    learning_rate: Any = None
    batch_size: int | None = None
    epochs: int | None = None
    seed: int = 0
    validation: Any = None
    patience: int | None = None
    dtype: Any = None
    devices: Any = None
    progress: bool | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _checked(self, X: Any, reset: bool) -> Any:
        """Frames keep their categories and JAX arrays their device.

        NaN is left to jaxglm, which finds it for free.
        """
        as_given = is_frame(X) or (isinstance(X, jax.Array) and X.ndim == 2) or _is_plain(X, 2)
        fewest = 2 if reset and isinstance(self, _CrossValidated) else 1
        rules = dict(accept_sparse="csr", ensure_all_finite=False, ensure_min_samples=fewest)
        return validate_data(self, X, reset=reset, skip_check_array=as_given, **rules)

    def _response(self, y: np.ndarray) -> tuple[Any, Any]:
        """y as jaxglm takes it, and the family."""
        raise NotImplementedError

    def _arguments(self, X: Any, y: Any, **per_row: Any) -> dict[str, Any]:
        X, y = self._checked(X, reset=True), y if _is_plain(y, 1) else column_or_1d(y, warn=True)
        y, family = self._response(y)
        keywords = {
            f.name: getattr(self, f.name)
            for f in fields(self)
            if f.name in Options.__dataclass_fields__
        }
        return (
            keywords | per_row | {"X": X, "y": y, "family": family, "intercept": self.fit_intercept}
        )

    def _keep(self, result: Fit) -> Self:
        coef, first = np.nan_to_num(result.coef), int(self.fit_intercept)
        if isinstance(self, ClassifierMixin):
            coef = coef.reshape(len(coef), -1)
        self.fit_, self.n_iter_ = result, result.n_iter
        self.coef_, self.intercept_ = coef[first:].T, coef[:first].sum(axis=0)
        return self

    def _predict(self, X: Any, kind: str, offset: Any) -> np.ndarray:
        check_is_fitted(self, "fit_")
        # scikit-learn expects a number for every row, and one that agrees with `coef_`.
        record, rows = self.fit_._record, self._checked(X, reset=False)
        per_row = {"offset": offset}
        (values,) = next(
            prediction.predict(record, rows, kind, per_row, self.unseen, aliased_as_zero=True)
        )
        if is_frame(X) and len(gaps := np.argwhere(~np.isfinite(values))):
            raise ValueError(
                f"Row {gaps[0, 0]} has no finite prediction. "
                "Look for NaN or infinity in X and offset."
            )
        return values


@dataclass(kw_only=True, eq=False, repr=False)
class _Single(_GLM):
    alpha: float = 0.0

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """`sample_weight` is jaxglm's `weights`, and `offset` is added to the linear predictor."""
        return self._keep(fit(**self._arguments(X, y, weights=sample_weight, offset=offset)))


@dataclass(kw_only=True, eq=False, repr=False)
class _CrossValidated(_GLM):
    alphas: Any = "auto"
    cv: Any = 5
    metric: Any = None
    rule: str = "best"

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, groups: Any = None
    ) -> Self:
        """Fit every penalty on every fold, and keep the chosen one.

        Rows of one of the `groups` share a fold.
        """
        if self.rule not in ("best", "1se"):
            raise unknown("rule", self.rule, ("best", "1se"))
        arguments = self._arguments(X, y, weights=sample_weight, offset=offset, clusters=groups)
        grid = {"l1_ratio": arguments.pop("l1_ratio"), "alpha": self.alphas}
        found = sweep(
            **arguments, grid=grid, cv=5 if self.cv is None else self.cv, metric=self.metric
        )
        result = found.best if self.rule == "best" else found.best_1se
        self.sweep_, self.scores_ = found, found.scores
        self.alphas_, self.l1_ratios_ = found.params["alpha"], found.params["l1_ratio"]
        self.alpha_, self.l1_ratio_ = result.alpha, result.l1_ratio
        return self._keep(result)


@dataclass(kw_only=True, eq=False, repr=False)
class _Regressor(RegressorMixin, _GLM):
    family: Any = "gaussian"

    def _response(self, y: np.ndarray) -> tuple[Any, Any]:
        if as_family(self.family).name == "multinomial":
            raise ValueError("The multinomial family predicts labels. Use GLMClassifier.")
        return y, self.family

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The mean of each row's response."""
        return self._predict(X, "mean", offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """R², as for any regressor. `fit_.score` gives the deviance."""
        return r2_score(y, self.predict(X, offset), sample_weight=sample_weight)


@dataclass(kw_only=True, eq=False, repr=False)
class _Classifier(ClassifierMixin, _GLM):
    family: Any = "auto"

    def _response(self, y: np.ndarray) -> tuple[Any, Any]:
        if _is_plain(y, 1) and ((ones := y == 1) | (y == 0)).all() and 0 < ones.sum() < len(y):
            self.classes_, codes = np.array([0, 1], y.dtype), ones
        else:
            check_classification_targets(y)
            self.classes_, codes = np.unique(y, return_inverse=True)
        automatic = "binomial" if len(self.classes_) <= 2 else "multinomial"
        family = as_family(automatic if self.family == "auto" else self.family)
        if not takes_labels(family):
            raise ValueError(
                f"A classifier's family is binomial or multinomial, not {family.name}. "
                "Use GLMRegressor."
            )
        return Labels(codes.astype(np.int32), self.classes_), family

    def decision_function(self, X: Any, offset: Any = None) -> np.ndarray:
        """The linear predictor: a column for each class, or for two classes one value that favours
        the second.
        """
        z = self._predict(X, "link", offset)
        return z[:, 1] - z[:, 0] if z.shape[1:] == (2,) else z

    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """A column for each of `classes_`."""
        mean = self._predict(X, "mean", offset)
        return mean if mean.ndim == 2 else np.column_stack([1 - mean, mean])

    def predict_log_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X, offset))

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The most probable class.

        Under a link such as cloglog, that is not the sign of the linear predictor.
        """
        likeliest = self.predict_proba(X, offset).argmax(axis=1)
        return self.classes_[likeliest]

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """The accuracy."""
        return accuracy_score(y, self.predict(X, offset), sample_weight=sample_weight)


@dataclass(kw_only=True, eq=False, repr=False)
class GLMRegressor(_Regressor, _Single):
    """A generalised linear model, unpenalised by default.

    The parameters are the keywords of `jaxglm.fit`, with `fit_intercept` for `intercept`. Fitting
    sets `coef_`, `intercept_`, `n_iter_` and `fit_`, the `jaxglm.Fit` with its tables and tests.
    """


@dataclass(kw_only=True, eq=False, repr=False)
class GLMClassifier(_Classifier, _Single):
    """Binomial regression for two classes and multinomial for more. Otherwise as `GLMRegressor`."""


@dataclass(kw_only=True, eq=False, repr=False)
class GLMRegressorCV(_Regressor, _CrossValidated):
    """`GLMRegressor` with its penalty chosen from `alphas` and `l1_ratio`, which may be a list, by
    `jaxglm.sweep`.

    `rule` is "best" or "1se". Fitting also sets `alpha_`, `l1_ratio_`, `sweep_`, and for each point
    of the grid `alphas_`, `l1_ratios_` and a row of `scores_`, which are losses.
    """


@dataclass(kw_only=True, eq=False, repr=False)
class GLMClassifierCV(_Classifier, _CrossValidated):
    """`GLMClassifier` with its penalty chosen as by `GLMRegressorCV`."""
