"""`Fit`, one fitted model, and `Fits`, a batch of them."""

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxglm.errors import unknown, warn
from jaxglm.families import Family
from jaxglm.inputs import streaming
from jaxglm.results import inference, prediction, refits, storage
from jaxglm.results.record import Record
from jaxglm.results.summary import Summary, summarise
from jaxglm.solvers.status import Status

if TYPE_CHECKING:
    import pandas as pd

RESIDUALS = ("deviance", "pearson", "response", "working")


@dataclass(frozen=True, repr=False, eq=False)
class Estimates:
    """What one fit and a batch have in common. In a batch, each statistic has a leading axis."""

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
    def formula(self) -> str | None:
        return self._record.schema.formula

    @property
    def family(self) -> Family:
        """With any estimates in `family.params`."""
        return self._record.likelihood.family.with_params(**{k: self._out(v) for k, v in self._record.params.items()})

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
    def objective(self) -> Any:
        """Half the weighted mean deviance, plus the penalty."""
        return self._out(self._record.values["objective"])

    @property
    def n_obs(self) -> Any:
        return self._out(self._record.values["n_obs"])

    @property
    def deviance(self) -> Any:
        deviance = self._record.values["deviance"]
        if np.isnan(deviance[self._record.converged]).any():
            warn("The deviance is NaN: the family's saturated term is infinite, or it needs `saturated` to find it.")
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
        return self._out(np.log(self._record.values["n_obs"]) * self._record.n_parameters - 2 * self._record.loglik)

    def cov(self, kind: str | None = None, clusters: Any = None) -> np.ndarray:
        """The covariance of the flattened coefficients. `kind` is "model", "HC0" to "HC3", or "cluster"."""
        root = self._record.covariance(kind, clusters)
        aliased = np.isnan(self._record.values["coef"]).reshape(len(root), 1, -1)
        return self._out(np.where(aliased | aliased.mT, np.nan, root.mT @ root))

    def std_errors(self, kind: str | None = None, clusters: Any = None) -> np.ndarray:
        errors = self._record.covariance(kind, clusters, diagonal=True)
        return self._out(errors.reshape(self._record.values["coef"].shape))

    def conf_int(
        self, level: float = 0.95, method: str = "wald", kind: str | None = None, clusters: Any = None
    ) -> np.ndarray:
        """Lower and upper limits, along a last axis. `method` is "wald" or "profile"."""
        record = self._record
        if method not in ("wald", "profile"):
            raise unknown("method", method, ("wald", "profile"))
        if method == "wald":
            margin = inference.quantile(record, level)[:, None] * record.covariance(kind, clusters, diagonal=True)
            limits = record.values["coef"].reshape(len(record), -1, 1) + margin[..., None] * [-1, 1]
        elif record.resolve_kind(kind, clusters) != "model":
            raise ValueError('A profile interval rests on the model\'s likelihood, so it needs kind="model".')
        else:
            limits = np.full((len(record), record.values["coef"][0].size, 2), np.nan)
            for k in np.flatnonzero(record.textbook | (len(record) == 1)):
                limits[k] = refits.profile_intervals(record.take([k]), level)
        return self._out(limits.reshape(*record.values["coef"].shape, 2))

    def wald_test(self, hypothesis: Any = None, value: Any = 0.0, kind: str | None = None, clusters: Any = None) -> Any:
        """Test that columns or terms are zero (all slopes by default), an equation ("a = 2 * b"), or R·coef = value.

        The result has `statistic`, `df` and `p_value`: a chi-squared test, or F where the dispersion is estimated.
        """
        return self._tabulate(inference.wald_test(self._record, hypothesis, value, kind, clusters))

    def _tabulate(self, columns: dict[str, np.ndarray]) -> Any:
        import pandas as pd

        return pd.DataFrame(columns).rename_axis("model")

    def residuals(self, kind: str = "deviance") -> np.ndarray:
        """For each row that was fitted: "deviance", "pearson", "response" or "working"."""
        if kind not in RESIDUALS[: 3 if self._record.likelihood.shape else 4]:
            raise unknown("kind of residual", kind, RESIDUALS[: 3 if self._record.likelihood.shape else 4])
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

    def save(self, path: Any) -> None:
        """Write arrays and JSON, atomically. The file holds the table's statistics, but none of the training rows."""
        record = self._record
        for name in ("null_deviance", "df_model", "dispersion", "loglik") if record.training else ():
            with contextlib.suppress(ValueError):  # too large to compute; the loaded model will say that it lacks it
                getattr(record, name)
        if record.training and record.textbook.any():
            with contextlib.suppress(ValueError):
                record.covariance(None, None)
        storage.write(path, type(self).__name__, record)


class Fit(Estimates):
    """A fitted model. It is immutable, and computes costly statistics when they are first asked for."""

    def _out(self, values: np.ndarray) -> Any:
        return values[0].item() if values.ndim == 1 else values[0]

    def _tabulate(self, columns: dict[str, np.ndarray]) -> Any:
        return super()._tabulate(columns).iloc[0].rename(None)

    @property
    def status(self) -> Status:
        return Status.from_code(self._record.values["status"][0])

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The `objective` at each iteration or epoch, and the mean `validation` deviance if there was one."""
        history = self._record.values["history"][0]
        if history.ndim == 1:
            return {"objective": history[~np.isnan(history)]}
        objective, validation = history[:, : self.n_iter]
        return {"objective": objective} | ({} if np.isnan(validation).all() else {"validation": validation})

    def table(
        self, kind: str | None = None, clusters: Any = None, level: float = 0.95, exponentiate: bool = False
    ) -> "pd.DataFrame":
        """A row per coefficient. `exponentiate` turns the estimates and limits into odds or rate ratios."""
        import pandas as pd

        columns, labels = (
            inference.columns(self._record, kind, clusters, level, exponentiate),
            inference.coefficient_labels(self._record),
        )
        index = pd.Index(labels).set_names(["term", "class"] if self._record.likelihood.shape else "term")
        return pd.DataFrame({key: values[0] for key, values in columns.items()}, index)

    def summary(self, kind: str | None = None, clusters: Any = None) -> Summary:
        return summarise(self._record, kind, clusters)

    def bootstrap(self, n: int = 1000, seed: int = 0, clusters: Any = None) -> np.ndarray:
        """The coefficients of `n` resamples, fitted as one batch, along a first axis. Clusters are drawn whole."""
        return refits.bootstrap(self._record, n, seed, clusters)

    def predict(
        self,
        X: Any,
        kind: str = "mean",
        *,
        offset: Any = None,
        weights: Any = None,
        unseen: str = "error",
        out: Any = None,
    ) -> Any:
        """The "mean" or the "link" for each row of X, which may be `scan(...)`; NaN for a frame's incomplete rows.

        `unseen="reference"` scores a new level as the reference level. `out` names a CSV or Parquet file to write
        instead, a batch at a time. Weights do not change a mean.
        """
        batches = (values[0] for values in prediction.predict(self._record, X, kind, {"offset": offset}, unseen))
        if out is None:
            parts = list(batches)
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        import pandas as pd

        from jaxglm.tables.files import write_table

        shape, classes = self._record.likelihood.shape, self.classes
        names = [f"{kind}[{k}]" for k in (range(shape[0]) if classes is None else classes)] if shape else [kind]
        return write_table((pd.DataFrame(values, columns=names) for values in batches), out)

    def mean_interval(
        self,
        X: Any,
        level: float = 0.95,
        *,
        offset: Any = None,
        weights: Any = None,
        kind: str | None = None,
        clusters: Any = None,
        unseen: str = "error",
    ) -> np.ndarray:
        """Confidence limits for each row's mean, as (rows, 2)."""
        record = self._record
        root, quantile = record.covariance(kind, clusters), inference.quantile(record, level)[0]
        with jax.enable_x64(True):
            rows = (
                prediction.NewRows(record, x, {"offset": offset}, unseen)
                for x in prediction.tables(record, X, {"offset": offset})
            )
            return np.concatenate([prediction.mean_interval(record, some, root, quantile) for some in rows])

    def sample(
        self, X: Any, seed: int | None = None, *, offset: Any = None, weights: Any = None, unseen: str = "error"
    ) -> np.ndarray:
        """A random response for each row. A weight divides the dispersion; for the binomial it is the trials."""
        X = streaming.read_whole(X, self._record.schema) if streaming.is_scan(X) else X
        with jax.enable_x64(True):
            rows = prediction.NewRows(self._record, X, {"offset": offset, "weights": weights}, unseen, use="sample")
            return prediction.sample(self._record, rows, seed)

    def score(
        self,
        X: Any,
        y: Any = None,
        metric: Any = "deviance",
        *,
        offset: Any = None,
        weights: Any = None,
        unseen: str = "error",
    ) -> float:
        """A loss on these rows, lower being better. A formula finds y in the frame."""
        X = streaming.read_whole(X, self._record.schema) if streaming.is_scan(X) else X
        with jax.enable_x64(True):
            rows = prediction.NewRows(self._record, X, {"offset": offset, "weights": weights}, unseen, y, "score")
            return rows.score(metric or "deviance")

    def plot(self, kind: str | None = None, **options: Any) -> Any:
        """A matplotlib figure: "coefficients", "residuals" or "history"."""
        from jaxglm import plots

        return plots.plot_fit(self, kind, **options)

    def __repr__(self) -> str:
        sizes = f"{self.coef.size} coefficients, {self.n_obs:,} observations"
        return f"<Fit: {self.family.name}, {self.link} link, {sizes}, {self.status}>"

    def _repr_html_(self) -> str:
        return Summary(repr(self))._repr_html_() + self.table().to_html(max_rows=60)


def statuses(record: Record) -> np.ndarray:
    return np.array([status.value for status in Status])[record.values["status"]]


def pick(record: Record, index: int) -> Fit:
    if not -len(record) <= operator.index(index) < len(record):
        raise IndexError(f"There are {len(record)} fits, so there is no number {index}.")
    return Fit(record.take([index]))


class Fits(Estimates):
    """Independent models that share their columns. `fits[j]` is a `Fit`."""

    @property
    def status(self) -> np.ndarray:
        return statuses(self._record)

    def __len__(self) -> int:
        return len(self._record)

    def __getitem__(self, index: int) -> Fit:
        return pick(self._record, index)

    def __iter__(self) -> Iterator[Fit]:
        return map(self.__getitem__, range(len(self)))

    def table(
        self,
        kind: str | None = None,
        clusters: Any = None,
        level: float = 0.95,
        exponentiate: bool = False,
        term: str | None = None,
    ) -> "pd.DataFrame":
        """A row per model. With `term`, the usual columns for it; otherwise `coef[x]`, `p_value[x]` and so on."""
        record = self._record
        columns = inference.columns(record, kind, clusters, level, exponentiate)
        labels = [
            label if isinstance(label, str) else f"{label[0]}, {label[1]}"
            for label in inference.coefficient_labels(record)
        ]
        if term is not None and term not in labels:
            raise unknown("coefficient", term, labels)
        if term is None:
            keys = [key for key in ("coef", "std_error", "p_value") if key in columns]
            chosen = {f"{key}[{label}]": columns[key][:, k] for k, label in enumerate(labels) for key in keys}
        else:
            chosen = {key: values[:, labels.index(term)] for key, values in columns.items()}
        named = {"name": record.values["label"]} if "label" in record.values else {}
        return self._tabulate(named | chosen | record.params | {"deviance": self.deviance, "status": self.status})

    def predict(self, X: Any, kind: str = "mean", *, offset: Any = None, unseen: str = "error") -> np.ndarray:
        """(rows, models), like the responses."""
        parts = list(prediction.predict(self._record, X, kind, {"offset": offset}, unseen))
        return np.concatenate(parts, axis=1).swapaxes(0, 1)

    def __repr__(self) -> str:
        models = f"{len(self):,} {self.family.name} models of {self.coef[0].size} coefficients"
        return f"<Fits: {models}, {self.converged.sum():,} converged>"

    def _repr_html_(self) -> str:
        first = Fits(self._record.take(slice(10)))
        return Summary(repr(self))._repr_html_() + first.table().to_html(max_cols=20)


def anova(small: Estimates, large: Estimates, test: str | None = None) -> Any:
    """Compare nested fits, or batches of them: the result has `statistic`, `df`, `p_value` and the drop in `deviance`.

    The test is the likelihood ratio, or F where the dispersion is estimated; `test="LRT"` or `"F"` chooses.
    """
    if not isinstance(small, Estimates) or not isinstance(large, Estimates):
        raise TypeError("anova compares two results of fit or fit_many.")
    return (small if isinstance(large, Fit) else large)._tabulate(inference.compare(small._record, large._record, test))
