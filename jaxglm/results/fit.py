"""`Fit`: one fitted model."""

import operator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxglm.inputs import streaming
from jaxglm.results import inference, prediction, refits
from jaxglm.results.estimates import Estimates
from jaxglm.results.record import Record
from jaxglm.results.summary import Summary, summarise
from jaxglm.solvers.status import Status

if TYPE_CHECKING:
    import pandas as pd


class Fit(Estimates):
    """A fitted model. It is immutable, and computes costly statistics when they are first asked
    for.
    """

    def _out(self, values: np.ndarray) -> Any:
        return values[0].item() if values.ndim == 1 else values[0]

    def _tabulate(self, columns: dict[str, np.ndarray]) -> Any:
        return super()._tabulate(columns).iloc[0].rename(None)

    @property
    def status(self) -> Status:
        return Status.from_code(self._record.values["status"][0])

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The `objective` at each iteration or epoch, and the mean `validation` deviance if there
        was one.
        """
        return history_of(self._record, 0)

    @property
    def weights(self) -> np.ndarray | None:
        """`weights` times `freq_weights` for each row that was fitted, or `None` if the rows count
        alike.
        """
        rows = self._record.rows("A row's weight")
        own = rows.problem.members.columns(rows.points.member) if rows.problem.members else {}
        return (
            np.array(own["weights"][0], float)
            if "weights" in own
            else rows.problem.source.column("weights")
        )

    def table(
        self,
        kind: str | None = None,
        clusters: Any = None,
        level: float = 0.95,
        exponentiate: bool = False,
    ) -> "pd.DataFrame":
        """A row per coefficient.

        `exponentiate` turns the estimates and limits into odds or rate ratios.
        """
        import pandas as pd

        columns = inference.columns(self._record, kind, clusters, level, exponentiate)
        labels = inference.coefficient_labels(self._record)
        index = pd.Index(labels).set_names(
            ["term", "class"] if self._record.likelihood.shape else "term"
        )
        return pd.DataFrame({key: values[0] for key, values in columns.items()}, index)

    def summary(self, kind: str | None = None, clusters: Any = None) -> Summary:
        return summarise(self._record, kind, clusters)

    def bootstrap(self, n: int = 1000, seed: int = 0, clusters: Any = None) -> np.ndarray:
        """The coefficients of `n` resamples, fitted as one batch, along a first axis.

        Clusters are drawn whole.
        """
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
        """The "mean" or the "link" for each row of X, which may be `scan(...)`; NaN for a frame's
        incomplete rows, and with a warning for rows that are not estimable.

        `unseen="reference"` scores a new level as the reference level. `out` names a CSV or Parquet
        file to write instead, a batch at a time. Weights do not change a mean.
        """
        batches = (
            values[0]
            for values in prediction.predict(self._record, X, kind, {"offset": offset}, unseen)
        )
        if out is None:
            parts = list(batches)
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        import pandas as pd

        from jaxglm.tables.files import write_table

        shape, classes = self._record.likelihood.shape, self.classes
        names = (
            [f"{kind}[{k}]" for k in (range(shape[0]) if classes is None else classes)]
            if shape
            else [kind]
        )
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
        root = record.covariance(kind, clusters)
        quantile = inference.quantile(record.degrees(kind, clusters), level)[0]
        with jax.enable_x64(True):
            rows = (
                prediction.NewRows(record, x, {"offset": offset}, unseen)
                for x in self.batches(X, offset=offset)
            )
            return np.concatenate(
                [prediction.mean_interval(record, some, root, quantile) for some in rows]
            )

    def sample(
        self,
        X: Any,
        seed: int | None = None,
        *,
        offset: Any = None,
        weights: Any = None,
        unseen: str = "error",
    ) -> np.ndarray:
        """A random response for each row.

        A weight divides the dispersion; for the binomial it is the trials.
        """
        with jax.enable_x64(True):
            return prediction.sample(
                self._record, self._whole(X, None, offset, weights, unseen, "sample"), seed
            )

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
        with jax.enable_x64(True):
            return self._whole(X, y, offset, weights, unseen, "score").score(metric or "deviance")

    def _whole(
        self, X: Any, y: Any, offset: Any, weights: Any, unseen: str, use: str
    ) -> prediction.NewRows:
        X = streaming.read_whole(X, self._record.schema) if streaming.is_scan(X) else X
        return prediction.NewRows(
            self._record, X, {"offset": offset, "weights": weights}, unseen, y, use
        )

    def plot(self, kind: str | None = None, **options: Any) -> Any:
        """A matplotlib figure: "coefficients", "residuals" or "history"."""
        from jaxglm import plots

        return plots.plot(self, kind, **options)

    def __repr__(self) -> str:
        sizes = f"{self.coef.size} coefficients, {self.n_obs:,} observations"
        return f"<Fit: {self.family.name}, {self.link} link, {sizes}, {self.status}>"

    def _repr_html_(self) -> str:
        return Summary(repr(self))._repr_html_() + self.table().to_html(max_rows=60)


def history_of(record: Record, index: int) -> dict[str, np.ndarray]:
    history = record.values["history"][index]
    if history.ndim == 1:
        return {"objective": history[~np.isnan(history)]}
    objective, validation = history[:, : record.values["n_iter"][index]]
    return {"objective": objective} | (
        {} if np.isnan(validation).all() else {"validation": validation}
    )


def statuses(record: Record) -> np.ndarray:
    return np.array([status.value for status in Status])[record.values["status"]]


def pick(record: Record, index: int) -> Fit:
    if not -len(record) <= operator.index(index) < len(record):
        raise IndexError(f"There are {len(record)} fits, so there is no number {index}.")
    return Fit(record.take([index]))
