"""`Sweep`: a model fitted at each point of a grid, with its scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.results import storage
from jaxglm.results.estimates import Result
from jaxglm.results.fit import Fit, history_of, pick, statuses
from jaxglm.results.summary import Summary
from jaxglm.solvers.status import Status

if TYPE_CHECKING:
    import pandas as pd

FAILED = (Status.DIVERGED, Status.INVALID_START)  # these leave no usable coefficients


@dataclass(frozen=True, repr=False, eq=False)
class Sweep(Result):
    """`params` holds each grid key's value at each point, and `scores` the loss of each point and
    fold.

    `coef` is fitted on all the rows, or with `refit=False` is the mean of the folds' fits.
    """

    params: dict[str, np.ndarray]
    _scores: np.ndarray | None
    _fold_status: np.ndarray | None
    metric: str
    refit: bool

    @property
    def scores(self) -> np.ndarray | None:
        """(points, folds); one column for a validation set; `None` with neither.

        A diverged run scores infinity.
        """
        return self._scores

    @property
    def _codes(self) -> np.ndarray:
        own = self._record.values["status"][:, None]
        return own if self._fold_status is None else np.hstack([own, self._fold_status])

    @property
    def converged(self) -> np.ndarray:
        """Whether all of a point's fits did."""
        return (self._codes == Status.CONVERGED.code).all(axis=1)

    @property
    def status(self) -> np.ndarray:
        return statuses(self._record)

    @property
    def deviance(self) -> np.ndarray:
        return self._record.values["deviance"]

    @property
    def history(self) -> list[dict[str, np.ndarray]]:
        """Each point's `Fit.history`. With `refit=False`, that of its first fold."""
        return [history_of(self._record, point) for point in range(len(self))]

    def __len__(self) -> int:
        return len(self._record)

    def __getitem__(self, index: int) -> Fit:
        if not self.refit:
            raise ValueError(
                "With refit=False no point was fitted on all the rows. Call fit with best_params."
            )
        return pick(self._record, index)

    def __iter__(self) -> Iterator[Fit]:
        return map(self.__getitem__, range(len(self)))

    @cached_property
    def _ranking(self) -> tuple[np.ndarray, np.ndarray]:
        """Each point's mean score and its standard error, both pooled over seeds."""
        if self._scores is None:
            raise ValueError(
                "There are no held-out scores to choose by. Give the sweep cv= or validation=."
            )
        failed = np.isin(self._codes, [status.code for status in FAILED]).any(axis=1, keepdims=True)
        scores = np.where(failed | np.isnan(self._scores), np.inf, self._scores)
        settings = [values.tolist() for key, values in self.params.items() if key != "seed"]
        numbers: dict[tuple, int] = {}
        setting = np.array(
            [
                numbers.setdefault(tuple(v[k] for v in settings), len(numbers))
                for k in range(len(self))
            ]
        )
        mean, error = np.empty(len(self)), np.empty(len(self))
        for same in np.split(
            np.argsort(setting, kind="stable"), np.bincount(setting).cumsum()[:-1]
        ):
            repeats = scores[same].mean(axis=0) if scores.shape[1] > 1 else scores[same, 0]
            mean[same] = repeats.mean()
            error[same] = (
                repeats.std(ddof=1) / len(repeats) ** 0.5
                if len(repeats) > 1 and np.isfinite(repeats).all()
                else np.nan
            )
        return mean, error

    @property
    def mean_scores(self) -> np.ndarray:
        """Over folds and seeds."""
        return self._ranking[0]

    @property
    def score_errors(self) -> np.ndarray:
        """The standard error of each mean score, across folds, or across seeds for a validation
        set.
        """
        return self._ranking[1]

    @property
    def has_best(self) -> bool:
        """Whether any point has a finite held-out score.

        The `best` attributes raise if none has.
        """
        return self._scores is not None and bool(np.isfinite(self.mean_scores).any())

    @property
    def best_index(self) -> int:
        if not np.isfinite(self.mean_scores).any():
            raise ValueError(
                "Every point diverged or has no finite score, so none is best. "
                "Try lower learning rates."
            )
        return int(self.mean_scores.argmin())

    @property
    def best_1se_index(self) -> int:
        """The most penalised point whose score is within one standard error of the best."""
        best = self.best_index
        near = np.flatnonzero(
            self.mean_scores <= self.mean_scores[best] + np.nan_to_num(self.score_errors[best])
        )
        strength = self.params.get("weight_decay", np.zeros(len(self)))
        return int(
            near[
                np.lexsort(
                    (self.mean_scores[near], -strength[near], -self._record.values["alpha"][near])
                )[0]
            ]
        )

    @property
    def best_params(self) -> dict[str, Any]:
        return {key: values.tolist()[self.best_index] for key, values in self.params.items()}

    @cached_property
    def best(self) -> Fit:
        return self[self.best_index]

    @cached_property
    def best_1se(self) -> Fit:
        return self[self.best_1se_index]

    def table(self) -> "pd.DataFrame":
        """A row per point."""
        import pandas as pd

        slopes = np.nan_to_num(self.coef).reshape(len(self), len(self.names), -1)[
            :, self.has_intercept :
        ]
        scores = (
            {}
            if self._scores is None
            else {"score": self._scores.mean(axis=1), "score_error": self.score_errors}
        )
        facts = {
            "nonzero": slopes.any(axis=2).sum(axis=1),
            "deviance": self.deviance,
            "status": self.status,
        }
        return pd.DataFrame(
            self.params | self._record.params | scores | facts | {"converged": self.converged}
        ).rename_axis("point")

    def plot(self, kind: str | None = None, **options: Any) -> Any:
        """A matplotlib figure: "path", "scores" or "history"."""
        from jaxglm import plots

        return plots.plot(self, kind, **options)

    def save(self, path: Any) -> None:
        """Write arrays and JSON, atomically.

        A schedule in the grid is kept by its description alone.
        """
        grid = {
            f"grid.{key}": values.astype(str) if values.dtype == object else values
            for key, values in self.params.items()
        }
        scores = {"scores": self._scores, "fold_status": self._fold_status}
        arrays = grid | {key: values for key, values in scores.items() if values is not None}
        storage.write(
            path, "Sweep", self._record, arrays, {"metric": self.metric, "refit": self.refit}
        )

    def __repr__(self) -> str:
        best = (
            f", best {self.metric} {self.mean_scores.min():.6g} at {self.best_params}"
            if self.has_best
            else ""
        )
        return f"<Sweep: {len(self)} points over {', '.join(self.params)}{best}>"

    def _repr_html_(self) -> str:
        return Summary(repr(self))._repr_html_() + self.table().to_html(max_rows=30)
