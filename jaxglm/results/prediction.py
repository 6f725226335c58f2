"""Applying fitted coefficients to new rows, through the same design and passes as fitting."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxglm.design.basis import Basis
from jaxglm.errors import unknown, warn
from jaxglm.fitting.prepare import working_dtype
from jaxglm.fitting.problem import Points, Task, groups
from jaxglm.inputs import arrays, streaming
from jaxglm.inputs.options import Options
from jaxglm.inputs.schema import Table
from jaxglm.objective import statistics
from jaxglm.objective.devices import Devices
from jaxglm.objective.lanes import Common, Lanes
from jaxglm.objective.layout import Layout
from jaxglm.objective.sources import Memory
from jaxglm.results import aliases, directions, metrics
from jaxglm.results.record import Record
from jaxglm.tables.frames import is_frame

LANES = 256  # fits that predict side by side
NOT_ESTIMABLE = (
    "the model has aliased columns, and its training rows hold no such combination of values, as "
    "with a cell of an interaction that had no data"
)


class NewRows:
    """A table read by a model's schema and put on a device. Call its methods with x64 enabled."""

    def __init__(
        self,
        record: Record,
        x: Any,
        per_row: dict[str, Any],
        unseen: str,
        y: Any = None,
        use: str = "predict",
    ) -> None:
        if unseen not in ("error", "reference"):
            raise unknown("value of unseen", unseen, ("error", "reference"))
        family = record.likelihood.family
        self.record, self._gaps_allowed = record, is_frame(x)
        self.table: Table = record.schema.read(
            x, y, per_row, family if use == "score" else None, unseen, weighted=use != "predict"
        )
        size, devices = len(record.schema.names), Devices.local_for(x)
        layout = Layout(
            Basis(np.zeros(size), np.ones(size)),
            record.schema.intercept,
            working_dtype(None, devices),
            devices,
        )
        if self.table.data.columns.get("offset", np.zeros(0)).shape[1:] not in (
            (),
            record.likelihood.shape,
        ):
            raise ValueError("offset must have one value per row.")
        self.source = Memory(self.table.data, layout)

    def _task(self, lanes: np.ndarray) -> tuple[Task, np.ndarray]:
        dtype, points = self.source.layout.dtype, Points.of(Options(), len(lanes))
        params = {name: values[lanes].astype(dtype) for name, values in self.record.params.items()}
        likelihood = jax.tree.map(lambda value: np.asarray(value, dtype), self.record.likelihood)
        coef = (
            np.nan_to_num(self.record.values["coef"][lanes]).reshape(len(lanes), -1).astype(dtype)
        )
        return Task(self.source, Lanes(Common(likelihood), params, points.fold, {}), points), coef

    def _groups(self) -> Iterator[np.ndarray]:
        return groups(np.arange(len(self.record)), min(len(self.record), LANES))

    def _as_given(self, values: np.ndarray, filler: float) -> np.ndarray:
        """With the filler in a frame's incomplete rows."""
        _, kept, n_given = self.table
        if kept is None:
            return values
        whole = np.full((len(values), n_given, *values.shape[2:]), filler)
        whole[:, kept] = values
        return whole

    def moved_by(self, along: np.ndarray, slack: np.ndarray, share: float) -> np.ndarray:
        """Which (fits, rows) move along any of their fit's directions."""
        dtype = self.source.layout.dtype
        parts = [
            self._task(at)[0].each(
                directions.departures, along[at].astype(dtype), slack[at].astype(dtype), share=share
            )
            for at in self._groups()
        ]
        return self._as_given(np.concatenate(parts)[: len(self.record)], False)

    @functools.cached_property
    def inestimable(self) -> np.ndarray | None:
        """Which (fits, rows) break a rule that held among the columns in training, if any do."""
        values = self.record.values
        if "aliases" not in values:
            return None
        found = self.moved_by(values["aliases"], values["alias_slack"], aliases.ROUNDING)
        return found if found.any() else None

    def require_estimable(self, purpose: str, rows: np.ndarray | bool = True) -> None:
        if self.inestimable is not None and (found := self.inestimable[0] & rows).any():
            raise ValueError(
                f"Row {found.argmax()} is not estimable, so it cannot be {purpose}: "
                f"{NOT_ESTIMABLE}. Leave such rows out, or add a penalty (alpha)."
            )

    def estimates(self, kind: str, aliased_as_zero: bool = False) -> np.ndarray:
        """`values`, with NaN and a warning for the rows that are not estimable."""
        values = self.values(kind)
        if self.inestimable is not None:
            outcome = "take aliased coefficients to be 0" if aliased_as_zero else "are NaN"
            # The text has no counts, so that the batches of a file show it once.
            warn(f"Some rows are not estimable: {NOT_ESTIMABLE}. Their predictions {outcome}.")
            if not aliased_as_zero:
                values[self.inestimable] = np.nan
        return values

    def values(self, kind: str, *root: np.ndarray) -> np.ndarray:
        """(fits, rows, …), with NaN for a frame's incomplete rows."""
        count, data = len(self.record), self.table.data
        tasks = map(self._task, self._groups())
        parts = [task.each(statistics.row_values, coef, *root, kind=kind) for task, coef in tasks]
        values = np.array(parts[0]) if len(parts) == 1 else np.concatenate(parts)[:count]
        if not np.isfinite(values.sum()) and not self._gaps_allowed:
            arrays.check_matrix(data.matrix, self.record.schema.columns)
            arrays.finite_range(data.columns.get("offset", np.zeros(0)), "offset")
        return self._as_given(values, np.nan)

    def score(self, metric: metrics.Metric) -> float:
        metric = metrics.check_metric(metric, self.record.likelihood)
        if not streaming.count_observations(self.table.data):
            raise ValueError("There are no rows with weight to score.")
        weights = self.table.data.columns.get("weights")
        counted = True if weights is None else self._as_given(np.asarray(weights)[None] > 0, False)
        self.require_estimable("scored", counted)
        dispersion = self.record.dispersion if metric == "nll" else np.ones(1)
        return float(metrics.score(*self._task(np.zeros(1, int)), dispersion, metric)[0])


def tables(record: Record, x: Any, per_row: dict[str, Any]) -> Iterator[Any]:
    """The batches of files, or the one table that x is."""
    if not streaming.is_scan(x):
        return iter([x])
    for key, value in per_row.items():
        if value is not None and not isinstance(value, str) and np.ndim(value):
            raise TypeError(
                f"With jaxglm.scan, {key} must be a number or name a column of the files."
            )
    return streaming.model_frames(
        x, record.schema, [value for value in per_row.values() if isinstance(value, str)]
    )


def predict(
    record: Record,
    x: Any,
    kind: str,
    per_row: dict[str, Any],
    unseen: str,
    aliased_as_zero: bool = False,
) -> Iterator[np.ndarray]:
    """(fits, rows, …) for each batch of rows."""
    kind = {"response": "mean", "linear": "link"}.get(kind, kind)
    if kind not in ("mean", "link"):
        raise unknown("kind of prediction", kind, ("mean", "link"))
    for table in tables(record, x, per_row):
        with jax.enable_x64(True):
            values = NewRows(record, table, per_row, unseen).estimates(kind, aliased_as_zero)
        yield values


def mean_interval(record: Record, rows: NewRows, root: np.ndarray, quantile: float) -> np.ndarray:
    """Wald limits for the linear predictor, carried through the link."""
    likelihood = record.likelihood
    if likelihood.shape:
        raise ValueError(
            "mean_interval needs a scalar linear predictor. For a vector one, use bootstrap()."
        )
    likelihood = likelihood.with_params({name: values[0] for name, values in record.params.items()})
    z, margin = (
        rows.estimates("link")[0],
        quantile * np.sqrt(rows.values("variance", root.astype(rows.source.layout.dtype))[0]),
    )
    if record.limiting[0]:
        # A row that moves with the infinite coefficients has no finite predictor to put limits on.
        runaway = record.values["runaway"]
        share = directions.NEGLIGIBLE[runaway.dtype.name]
        margin[rows.moved_by(runaway, np.zeros(runaway.shape[:2]), share)[0]] = np.nan
    ends = np.stack([z - margin, z + margin], axis=1)
    return np.sort(
        np.asarray(jax.vmap(likelihood.mean)(jax.numpy.ravel(ends))).reshape(ends.shape), axis=1
    )


def sample(record: Record, rows: NewRows, seed: int | None) -> np.ndarray:
    family = record.likelihood.family.with_params(
        **{name: float(values[0]) for name, values in record.params.items()}
    )
    if family.parts.sampler is None:
        raise ValueError(
            f"The {family.name} family has no sampler. "
            "A custom family can be given one with sampler=."
        )
    rows.require_estimable("sampled")
    mean, (data, _, n_given) = rows.values("mean")[0], rows.table
    if (missing := ~np.isfinite(mean).reshape(n_given, -1).all(axis=1)).any():
        raise ValueError(
            f"Row {missing.argmax()} has a missing value or no finite mean, so it cannot be "
            "sampled."
        )
    weights = np.asarray(data.columns.get("weights", 1.0)) / np.maximum(
        data.columns.get("repeats", 1), 1e-300
    )
    dispersion = np.broadcast_to(record.dispersion[0] / np.where(weights > 0, weights, 1), n_given)
    draws = np.asarray(
        family.call(family.parts.sampler, np.random.default_rng(seed), mean, dispersion)
    )
    classes = record.schema.classes
    return (
        draws
        if classes is None or not np.isin(draws, np.arange(len(classes))).all()
        else classes[draws.astype(int)]
    )
