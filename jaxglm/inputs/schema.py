"""What a model remembers of its training table, so that other tables are read the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from jaxglm.design.matrix import Matrix
from jaxglm.families import Family
from jaxglm.inputs import arrays
from jaxglm.inputs.arrays import RowNumbers
from jaxglm.inputs.response import as_response, check_classes, check_response, find_classes
from jaxglm.objective.layout import Data
from jaxglm.tables.frames import (
    Encoded,
    FrameEncoder,
    Gather,
    as_classes,
    as_levels,
    check_row_order,
    column,
    is_frame,
    labels,
    take_rows,
)

if TYPE_CHECKING:
    from jaxglm.tables.formulas import FormulaEncoder
    from jaxglm.tables.frames.columns import Frame

PER_ROW = ("weights", "freq_weights", "offset", "clusters")


class Table(NamedTuple):
    """Checked rows. `kept` says which of the user's `n_given` rows they are, if not all."""

    data: Data
    kept: np.ndarray | None
    n_given: int


class _Unchecked(NamedTuple):
    """Rows as they were read. `matrix` and `y` hold the kept rows, and `values` all those given."""

    matrix: Matrix
    y: Any
    values: dict[str, Any]  # of the per-row keywords
    kept: np.ndarray | None
    n_given: int


@dataclass(frozen=True)
class Schema:
    """A model's columns, and how to make them from a table.

    `named` maps a per-row keyword to the column that it named. `given` lists those that were used.
    """

    columns: tuple[str, ...]
    terms: tuple[str, ...]
    intercept: bool
    encoder: FrameEncoder | FormulaEncoder | None = None
    classes: np.ndarray | None = None
    named: Mapping[str, str] = field(default_factory=dict)
    given: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        """The names of the coefficients."""
        return ["Intercept"] * self.intercept + list(self.columns)

    @property
    def formula(self) -> str | None:
        """The formula, if the model has one."""
        return getattr(self.encoder, "formula", None)

    @classmethod
    def of(cls, encoder: FrameEncoder | FormulaEncoder, per_row: Mapping[str, Any]) -> Self:
        """The schema of a fit with this encoder and these per-row keywords."""
        named = {key: value for key, value in per_row.items() if isinstance(value, str)}
        given = tuple(per_row)
        return cls(encoder.names, encoder.terms, encoder.intercept, encoder, None, named, given)

    def with_classes(self, classes: np.ndarray | None, family: Family) -> Self:
        """The same, with the response's classes, which must suit the family."""
        if classes is not None:
            check_classes(classes, family)
        return replace(self, classes=classes)

    def with_weighted_classes(
        self, batches: Iterable[Data], family: Family, gather: Gather
    ) -> tuple[Self, Callable[[Data], Data]]:
        """The same without any class whose rows all have zero weight, and how y is renumbered."""
        weighted = {"weights", "freq_weights"}.intersection(self.given)
        if self.classes is None or len(self.classes) <= 2 or not weighted:
            return self, lambda data: data
        present = np.zeros(len(self.classes), bool)
        for data in batches:
            counts = np.asarray(data.columns["weights"]) > 0
            present[np.asarray(data.columns["y"], int)[counts]] = True
        present = np.logical_or.reduce(gather(present.tolist()))
        if present.all() or not present.any():
            return self, lambda data: data
        numbers = np.where(present, present.cumsum() - 1, 0)

        def renumber(data: Data) -> Data:
            y = numbers[np.asarray(data.columns["y"], int)]
            return data._replace(columns=data.columns | {"y": y})

        return self.with_classes(self.classes[present], family), renumber

    def read(
        self,
        x: Any,
        y: Any,
        per_row: Mapping[str, Any],
        family: Family | None,
        unseen: str = "error",
        first: int = 0,
        weighted: bool = True,
    ) -> Table:
        """New rows, and with a family their response. Messages number the rows from `first`."""
        per_row = self._per_row(x, per_row, weighted)
        check_row_order(x, y=y, **per_row)
        if self.encoder is not None and is_frame(x):
            new = self._read_frame(x, y, per_row, family is not None, unseen)
        else:
            matrix = self._plain_matrix(x)
            new = _Unchecked(matrix, y, resolve(x, per_row, matrix.n_rows), None, matrix.n_rows)
        rows = range(first, first + new.n_given) if new.kept is None else first + new.kept
        if family is not None:
            if new.y is None:
                raise ValueError("These rows need their response: pass y.")
            arrays.check_matrix(new.matrix, self.columns, rows)
        if new.matrix.width != len(self.columns):
            raise ValueError(
                "These rows lack the model's candidate column. Refit the chosen model with fit."
            )
        data = self.checked(new.matrix, new.y, new.values, new.kept, family, rows)
        return Table(data, new.kept, new.n_given)

    def _per_row(self, x: Any, given: Mapping[str, Any], weighted: bool) -> dict[str, Any]:
        """The per-row keywords of new rows: those given, or else the columns named in training."""
        per_row = {}
        if is_frame(x):
            keys = ["offset", "weights", "freq_weights"] if weighted else ["offset"]
            for key in keys:
                if key in self.named and (key == "offset" or self.named[key] in x.columns):
                    per_row[key] = self.named[key]
        per_row |= {key: value for key, value in given.items() if value is not None}
        if "offset" in self.given and "offset" not in per_row:
            raise ValueError(
                "The model was fitted with an offset, so these rows need one: pass offset= "
                "(0 for none)."
            )
        return per_row

    def _read_frame(
        self, frame: Frame, y: Any, per_row: Mapping[str, Any], labelled: bool, unseen: str
    ) -> _Unchecked:
        assert self.encoder is not None
        values = resolve(frame, per_row, len(frame))
        if labelled and y is None and not isinstance(self.encoder, FrameEncoder):
            encoded, y = self.encoder.encode_labelled(frame, usable=usable(values), unseen=unseen)
        else:
            encoded = self.encoder.encode(frame, unseen=unseen)
            if labelled and y is not None and len(y) == len(frame):
                y = take_rows(y, encoded.kept)
        return _Unchecked(as_matrix(encoded), y, values, encoded.kept, len(frame))

    def _plain_matrix(self, x: Any) -> Matrix:
        if self.formula is not None:
            raise TypeError(
                "The model was fitted from a formula, so it needs a data frame, not "
                f"{type(x).__name__}."
            )
        matrix = arrays.as_matrix(x)
        if self.encoder is not None and self.columns != tuple(map(str, self.encoder.columns)):
            raise TypeError(
                "The model was fitted on a frame with categorical columns, so it needs a data "
                "frame."
            )
        if matrix.width != len(self.columns):
            raise ValueError(
                f"X has {matrix.width} columns, but the model was fitted on {len(self.columns)}."
            )
        return matrix

    def checked(
        self,
        matrix: Matrix,
        y: Any,
        values: dict[str, Any],
        kept: np.ndarray | None,
        family: Family | None,
        rows: RowNumbers,
    ) -> Data:
        """The matrix with its checked per-row columns. `y` has lost its dropped rows already."""
        columns = {key: array if kept is None else array[kept] for key, array in values.items()}
        for key in ("weights", "freq_weights"):
            if key in columns:
                arrays.check_weights(columns[key], key, rows)
        if "offset" in columns and family is not None:
            arrays.finite_range(columns["offset"], "offset", rows)
        if "freq_weights" in columns:
            columns["repeats"] = columns.pop("freq_weights")
            columns["weights"] = columns["repeats"] * 1.0 * columns.get("weights", 1.0)
        if "clusters" in columns:
            check_clusters(columns["clusters"], rows)
        if family is not None and y is not None:
            columns["y"] = as_response(y, family, self.classes, matrix.n_rows)
            check_response(columns["y"], family, columns.get("weights"), rows)
        return Data(matrix, columns)

    def to_json(self) -> dict[str, Any]:
        """The schema as JSON values."""
        encoder = None
        if self.encoder is not None:
            encoder = {"kind": "formula" if self.formula else "frame", **self.encoder.to_json()}
        return {
            "columns": self.columns,
            "terms": self.terms,
            "intercept": self.intercept,
            "encoder": encoder,
            "classes": None if self.classes is None else as_levels(self.classes),
            "named": self.named,
            "given": self.given,
        }

    @classmethod
    def from_json(
        cls, saved: Mapping[str, Any], trust: bool, context: Mapping[str, Any] | None
    ) -> Self:
        """The saved schema. `trust` and `context` are for its formula."""
        encoder = saved["encoder"]
        if encoder and encoder["kind"] == "formula":
            from jaxglm.tables.formulas import FormulaEncoder

            encoder = FormulaEncoder.from_json(encoder, trust=trust, context=context)
        elif encoder:
            encoder = FrameEncoder.from_json(encoder)
        return cls(
            tuple(saved["columns"]),
            tuple(saved["terms"]),
            saved["intercept"],
            encoder,
            None if saved["classes"] is None else as_classes(saved["classes"]),
            saved["named"],
            tuple(saved["given"]),
        )


def as_matrix(encoded: Encoded) -> Matrix:
    """An encoder's pieces as one matrix."""
    order = None if encoded.order is None else encoded.order.argsort()
    return Matrix.from_pieces(encoded.pieces, encoded.n_rows, order)


def resolve(frame: Any, per_row: Mapping[str, Any], n_rows: int) -> dict[str, Any]:
    """Each per-row keyword as an array. Clusters become codes, with −1 for a missing one."""
    check_row_order(frame, **per_row)
    values = {}
    for key, value in per_row.items():
        if isinstance(value, str):
            if not is_frame(frame):
                raise ValueError(
                    f"{key}={value!r} names a column, but the data is not a frame. Pass the values."
                )
            value = column(frame, value, key)
        if key == "clusters":
            values[key] = labels(value, key).codes
            arrays.check_length(len(values[key]), key, n_rows)
        else:
            wide = key == "offset" and np.shape(value)[1:] != (1,)
            values[key] = arrays.per_row(value, key, n_rows, wide)
    return values


def check_clusters(codes: np.ndarray, rows: RowNumbers = None) -> None:
    """Refuse a row that is in no cluster."""
    if (codes < 0).any():
        place, _ = arrays.locate(codes < 0, codes, rows)
        raise ValueError(f"clusters has a missing value in {place}. Give it a label.")


def usable(values: Mapping[str, Any]) -> np.ndarray | None:
    """Which rows have all their per-row values. None if there are no such values."""
    missing = []
    for key, array in values.items():
        gaps = array < 0 if key == "clusters" else np.isnan(array)
        missing.append(gaps if gaps.ndim == 1 else gaps.any(axis=1))
    return ~np.any(missing, axis=0) if missing else None


def learn(
    x: Any,
    y: Any,
    per_row: Mapping[str, Any],
    family: Family,
    coding: dict[str, Any],
    gather: Gather,
    labelled: bool,
) -> tuple[Schema, Table]:
    """The schema and the rows of training data in memory.

    `coding` holds the keywords of `FormulaEncoder.learn`. If `x` is a formula, `y` is the frame.
    """
    named = [value for value in per_row.values() if isinstance(value, str)]
    coding = coding | {"exclude": [*coding.get("exclude", ()), *named]}
    if isinstance(x, str):
        schema, given = _learn_formula(x, y, per_row, coding, gather)
    else:
        check_row_order(x, y=y, **per_row)
        schema, given = _learn_columns(x, y, per_row, coding, gather)
    y = given.y
    if labelled and y is None:
        raise ValueError(
            "There is no response: pass y, or put it on the left of the formula, as in 'y ~ x'."
        )
    if not labelled and y is not None:
        raise ValueError(
            "The responses come from `responses`, so the formula must have nothing on its left."
        )
    if not any(gather(given.matrix.n_rows)):
        raise ValueError("X has no rows, so there is nothing to fit.")
    if labelled:
        y, classes = find_classes(y, family, "weights" in per_row, gather)
        schema = schema.with_classes(classes, family)
    data = schema.checked(given.matrix, y, given.values, given.kept, family, given.kept)
    schema, renumber = schema.with_weighted_classes([data], family, gather)
    return schema, Table(renumber(data), given.kept, given.n_given)


def _learn_columns(
    x: Any, y: Any, per_row: Mapping[str, Any], coding: dict[str, Any], gather: Gather
) -> tuple[Schema, _Unchecked]:
    """A frame or an array, each of whose columns is a term."""
    if is_frame(x):
        exclude = coding["exclude"]
        predictors = x[[name for name in x.columns if name not in exclude]] if exclude else x
        encoder, encoded = FrameEncoder.learn(
            predictors,
            intercept=coding["intercept"],
            drop_first=coding["drop_first"],
            gather=gather,
        )
        schema = Schema.of(encoder, per_row)
        matrix = as_matrix(encoded)
    else:
        matrix = arrays.as_matrix(x)
        names = tuple(f"x{k}" for k in range(matrix.width))
        schema = Schema(names, names, coding["intercept"], given=tuple(per_row))
    return schema, _Unchecked(matrix, y, resolve(x, per_row, matrix.n_rows), None, matrix.n_rows)


def _learn_formula(
    formula: str, frame: Any, per_row: Mapping[str, Any], coding: dict[str, Any], gather: Gather
) -> tuple[Schema, _Unchecked]:
    from jaxglm.tables.formulas import FormulaEncoder

    if not is_frame(frame):
        raise TypeError(
            "A formula needs a data frame or jaxglm.scan(...) after it, not "
            f"{type(frame).__name__}."
        )
    values = resolve(frame, per_row, len(frame))
    complete = usable(values)
    if len(gather(None)) == 1:
        encoder, encoded, y = FormulaEncoder.learn(formula, frame, usable=complete, **coding)
    else:
        encoder = FormulaEncoder.learn_batches(
            formula, lambda: [(frame, complete)], gather=gather, **coding
        )
        encoded, y = encoder.encode_labelled(frame, usable=complete)
    given = _Unchecked(as_matrix(encoded), y, values, encoded.kept, len(frame))
    return Schema.of(encoder, per_row), given
