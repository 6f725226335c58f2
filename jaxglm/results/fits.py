"""`Fits`: a batch of independent models."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.errors import unknown
from jaxglm.results import inference, prediction
from jaxglm.results.estimates import Estimates
from jaxglm.results.fit import Fit, pick, statuses
from jaxglm.results.summary import Summary

if TYPE_CHECKING:
    import pandas as pd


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
        """A row per model. With `term`, the usual columns for it; otherwise `coef[x]`, `p_value[x]`
        and so on.
        """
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
            chosen = {
                f"{key}[{label}]": columns[key][:, k]
                for k, label in enumerate(labels)
                for key in keys
            }
        else:
            chosen = {key: values[:, labels.index(term)] for key, values in columns.items()}
        named = {"name": record.values["label"]} if "label" in record.values else {}
        return self._tabulate(
            named | chosen | record.params | {"deviance": self.deviance, "status": self.status}
        )

    def predict(
        self, X: Any, kind: str = "mean", *, offset: Any = None, unseen: str = "error"
    ) -> np.ndarray:
        """(rows, models), like the responses."""
        parts = list(prediction.predict(self._record, X, kind, {"offset": offset}, unseen))
        return np.concatenate(parts, axis=1).swapaxes(0, 1)

    def __repr__(self) -> str:
        models = f"{len(self):,} {self.family.name} models of {self.coef[0].size} coefficients"
        return f"<Fits: {models}, {self.converged.sum():,} converged>"

    def _repr_html_(self) -> str:
        first = Fits(self._record.take(slice(10)))
        return Summary(repr(self))._repr_html_() + first.table().to_html(max_cols=20)
