"""What the results have in common: `Result` for all three, and `Estimates` for one fit and a batch
of fits.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxglm.errors import unknown, warn
from jaxglm.families import Family
from jaxglm.results import comparison, inference, prediction, refits, storage
from jaxglm.results.record import Record

RESIDUALS = ("deviance", "pearson", "response", "working")
SAVED = ("null_deviance", "df_model", "dispersion", "loglik", "parameter_errors")


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The model and its coefficients.

    In a batch or a sweep, what differs among fits has a leading axis.
    """

    _record: Record

    def _out(self, values: np.ndarray) -> Any:
        return values

    @property
    def coef(self) -> np.ndarray:
        """Intercept first; NaN for an aliased column; (p, K) for a vector η."""
        return self._out(self._record.values["coef"])

    @property
    def names(self) -> list[str]:
        return self._record.schema.names

    @property
    def has_intercept(self) -> bool:
        return self._record.schema.intercept

    @property
    def formula(self) -> str | None:
        return self._record.schema.formula

    @property
    def link(self) -> str:
        return self._record.likelihood.link_name

    @property
    def classes(self) -> np.ndarray | None:
        return None if self._record.schema.classes is None else self._record.schema.classes.copy()

    @property
    def device(self) -> str:
        return self._record.device

    @property
    def objective(self) -> Any:
        """Half the weighted mean deviance, plus the penalty."""
        return self._out(self._record.values["objective"])

    @property
    def step_unit(self) -> str:
        """What the history counts: "epoch" for an optax solver, else "iteration"."""
        return "epoch" if self._record.values["history"].ndim == 3 else "iteration"


class Estimates(Result):
    """The statistics and tests of one fit, or of a batch."""

    @property
    def family(self) -> Family:
        """With any estimates in `family.params`."""
        return self._record.likelihood.family.with_params(
            **{k: self._out(v) for k, v in self._record.params.items()}
        )

    @property
    def param_errors(self) -> dict[str, np.ndarray | float]:
        """The standard error of each estimate in `family.params`, from the model's likelihood."""
        return {name: self._out(errors) for name, errors in self._record.parameter_errors.items()}

    @property
    def infinite(self) -> np.ndarray:
        """Which of `coef` run off under separation. Their values only mark where fitting ended."""
        return self._out(self._record.infinite.reshape(self._record.values["coef"].shape))

    @property
    def label(self) -> Any:
        """The name of a model's response or candidate column, where `fit_many` had names.

        Otherwise `None`.
        """
        labels = self._record.values.get("label")
        return None if labels is None else self._out(labels)

    @property
    def alpha(self) -> Any:
        return self._out(self._record.values["alpha"])

    @property
    def l1_ratio(self) -> Any:
        return self._out(self._record.values["l1_ratio"])

    @property
    def converged(self) -> Any:
        return self._out(self._record.converged)

    @property
    def n_iter(self) -> Any:
        return self._out(self._record.values["n_iter"])

    @property
    def n_obs(self) -> Any:
        return self._out(self._record.values["n_obs"])

    @property
    def deviance(self) -> Any:
        deviance = self._record.values["deviance"]
        if np.isnan(deviance[self._record.converged]).any():
            warn(
                "The deviance is NaN: the family's saturated term is infinite, or it needs "
                "`saturated` to find it."
            )
        return self._out(deviance)

    @property
    def null_deviance(self) -> Any:
        return self._out(self._record.null_deviance)

    @property
    def dispersion(self) -> Any:
        """Pearson's estimate, or the family's fixed value."""
        return self._out(self._record.dispersion)

    @property
    def df_resid(self) -> Any:
        return self._out(self._record.df_resid)

    @property
    def loglik(self) -> Any:
        """NaN for a family without a density."""
        return self._out(self._record.loglik)

    @property
    def aic(self) -> Any:
        return self._out(2 * (self._record.n_parameters - self._record.loglik))

    @property
    def bic(self) -> Any:
        return self._out(
            np.log(self._record.values["n_obs"]) * self._record.n_parameters
            - 2 * self._record.loglik
        )

    @property
    def has_std_errors(self) -> Any:
        """Whether textbook errors and p-values hold: the fit converged, or is separated and keeps
        some finite part, with no penalty or binding bound.
        """
        return self._out(self._record.textbook & ~self._record.all_infinite)

    @property
    def has_training_rows(self) -> bool:
        """False once loaded or unpickled, when there are no residuals, leverages or bootstrap
        draws.
        """
        return self._record.training is not None

    def cov(self, kind: str | None = None, clusters: Any = None) -> np.ndarray:
        """The covariance of the flattened coefficients.

        `kind` is "model", "HC0" to "HC3", or "cluster".
        """
        root = self._record.covariance(kind, clusters)
        lacking = self._record.without_error[:, None]
        return self._out(np.where(lacking | lacking.mT, np.nan, root.mT @ root))

    def std_errors(self, kind: str | None = None, clusters: Any = None) -> np.ndarray:
        errors = self._record.covariance(kind, clusters, diagonal=True)
        return self._out(errors.reshape(self._record.values["coef"].shape))

    def conf_int(
        self,
        level: float = 0.95,
        method: str = "wald",
        kind: str | None = None,
        clusters: Any = None,
    ) -> np.ndarray:
        """Lower and upper limits, along a last axis. `method` is "wald" or "profile"."""
        record = self._record
        if method not in ("wald", "profile"):
            raise unknown("method", method, ("wald", "profile"))
        if method == "wald":
            errors = record.covariance(kind, clusters, diagonal=True)
            margin = inference.quantile(record.degrees(kind, clusters), level)[:, None] * errors
            limits = record.values["coef"].reshape(len(record), -1, 1) + margin[..., None] * [-1, 1]
        elif record.resolve_kind(kind, clusters) != "model":
            raise ValueError(
                'A profile interval rests on the model\'s likelihood, so it needs kind="model".'
            )
        elif record.training and record.training.coupled:
            raise ValueError(
                f"A profile interval would treat the estimate of {record.estimated[0]} as known, "
                'and so be too narrow. Use method="wald", or bootstrap().'
            )
        else:
            limits = np.full((len(record), record.values["coef"][0].size, 2), np.nan)
            for k in np.flatnonzero(record.textbook | (len(record) == 1)):
                limits[k] = refits.profile_intervals(record.take([k]), level)
        return self._out(limits.reshape(*record.values["coef"].shape, 2))

    def wald_test(
        self,
        hypothesis: Any = None,
        value: Any = 0.0,
        kind: str | None = None,
        clusters: Any = None,
    ) -> Any:
        """Test that columns or terms are zero (all slopes by default), an equation ("a = 2 * b"),
        or R·coef = value.

        The result has `statistic`, `df` and `p_value`: a chi-squared test, or F where the
        dispersion is estimated or there are clusters.
        """
        return self._tabulate(inference.wald_test(self._record, hypothesis, value, kind, clusters))

    def _tabulate(self, columns: dict[str, np.ndarray]) -> Any:
        import pandas as pd

        return pd.DataFrame(columns).rename_axis("model")

    def residuals(self, kind: str = "deviance") -> np.ndarray:
        """For each row that was fitted: "deviance", "pearson", "response" or "working"."""
        kinds = RESIDUALS[:-1] if self._record.likelihood.shape else RESIDUALS
        if kind not in kinds:
            raise unknown("kind of residual", kind, kinds)
        return self._out(self._record.rows("A residual").rows(kind))

    def fitted(self, kind: str = "mean") -> np.ndarray:
        """The "mean" or the "link" (the linear predictor) for each row that was fitted."""
        if kind not in ("mean", "link"):
            raise unknown("kind of prediction", kind, ("mean", "link"))
        return self._out(self._record.rows("A fitted value").rows(kind))

    def leverage(self) -> np.ndarray:
        """The diagonal of the hat matrix."""
        if self._record.values["shrunk"].any():
            raise ValueError("Leverage is computed for fits with no penalty. Refit without it.")
        return self._out(self._record.rows("Leverage").rows("leverage"))

    def batches(self, X: Any, *, offset: Any = None) -> Iterator[Any]:
        """The rows of `scan(...)` a frame at a time: the columns that this model reads, typed as it
        was fitted.
        """
        return prediction.tables(self._record, X, {"offset": offset})

    def save(self, path: Any) -> None:
        """Write arrays and JSON, atomically.

        The file holds the table's statistics, but none of the training rows.
        """
        record = self._record
        for name in SAVED if record.training else ():
            with contextlib.suppress(
                ValueError
            ):  # too large to compute; the loaded model will say that it lacks it
                getattr(record, name)
        if record.training and record.textbook.any():
            with contextlib.suppress(ValueError):
                record.covariance(None, None)
        storage.write(path, type(self).__name__, record)


def anova(small: Estimates, large: Estimates, test: str | None = None) -> Any:
    """Compare nested fits, or batches of them: the result has `statistic`, `df`, `p_value` and the
    drop in `deviance`.

    The test is the likelihood ratio, or F where the dispersion is estimated; `test="LRT"` or `"F"`
    chooses. With clusters it is a cluster-robust F test. Fits that differ in their rows, weights or
    response, or that are not nested, are refused.
    """
    if not isinstance(small, Estimates) or not isinstance(large, Estimates):
        raise TypeError("anova compares two results of fit or fit_many.")
    return (large if np.ndim(large.converged) else small)._tabulate(
        comparison.compare(small._record, large._record, test)
    )
