"""What a model remembers of its training table, so that other tables are read the same way."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from jaxglm.design.matrix import Matrix
from jaxglm.families import Family
from jaxglm.inputs import arrays
from jaxglm.inputs.response import as_response, check_classes, check_response, find_classes
from jaxglm.objective.layout import Data
from jaxglm.tables.frames import Encoded, FrameEncoder, Gather, as_levels, column, is_frame, labels

PER_ROW = ("weights", "freq_weights", "offset", "clusters")


class Table(NamedTuple):
    """Checked rows. `kept` says which of the user's `n_given` rows they are, if not all."""

    data: Data
    kept: np.ndarray | None
    n_given: int


@dataclass(frozen=True)
class Schema:
    """`named` maps a per-row keyword to the column that it named; `given` lists the keywords that were used."""

    columns: tuple[str, ...]
    terms: tuple[str, ...]
    intercept: bool
    encoder: Any = None
    classes: np.ndarray | None = None
    named: Mapping[str, str] = field(default_factory=dict)
    given: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return ["Intercept"] * self.intercept + list(self.columns)

    @property
    def formula(self) -> str | None:
        return getattr(self.encoder, "formula", None)

    @classmethod
    def of(cls, encoder: Any, per_row: Mapping[str, Any]) -> Self:
        named = {key: value for key, value in per_row.items() if isinstance(value, str)}
        return cls(
            encoder.names, encoder.terms, encoder.intercept, encoder, None, named, tuple(per_row)
        )

    def with_classes(self, classes: np.ndarray | None, family: Family) -> Self:
        if classes is not None:
            check_classes(classes, family)
        return replace(self, classes=classes)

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
        """New rows; with a family, their response too. `first` is the number of their first row, for messages."""
        per_row = {key: value for key, value in per_row.items() if value is not None}
        if is_frame(x):
            wanted = ["offset", "weights", "freq_weights"] if weighted else ["offset"]
            present = [
                key
                for key in wanted
                if key in self.named and (key == "offset" or self.named[key] in x.columns)
            ]
            per_row = {key: self.named[key] for key in present} | per_row
        if "offset" in self.given and "offset" not in per_row:
            raise ValueError(
                "The model was fitted with an offset, so these rows need one: pass offset= (0 for none)."
            )
        if self.formula is not None and not is_frame(x):
            raise TypeError(
                f"The model was fitted from a formula, so it needs a data frame, not {type(x).__name__}."
            )
        if self.encoder is None or not is_frame(x):
            matrix, kept = self._plain_matrix(x), None
            n_given = matrix.n_rows
            values = resolve(x, per_row, n_given)
        else:
            n_given, values = len(x), resolve(x, per_row, len(x))
            if family is not None and y is None and self.formula is not None:
                encoded, y = self.encoder.encode_labelled(x, usable=usable(values), unseen=unseen)
            else:
                encoded = self.encoder.encode(x, unseen=unseen)
                if y is not None and family is not None and encoded.kept is not None:
                    y = np.asarray(y)[encoded.kept] if len(y) == n_given else y
            matrix, kept = as_matrix(encoded), encoded.kept
        if family is not None and y is None:
            raise ValueError("These rows need their response: pass y.")
        rows = range(first, first + n_given) if kept is None else first + kept
        if family is not None:
            arrays.check_matrix(matrix, self.columns, rows)
        if matrix.width != len(self.columns):
            raise ValueError(
                "These rows lack the model's candidate column. Refit the chosen model with fit."
            )
        return Table(self.checked(matrix, y, values, kept, family, rows), kept, n_given)

    def _plain_matrix(self, x: Any) -> Matrix:
        matrix = arrays.as_matrix(x)
        if self.encoder is not None and self.columns != tuple(map(str, self.encoder.columns)):
            raise TypeError(
                "The model was fitted on a frame with categorical columns, so it needs a data frame."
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
        rows: Any,
    ) -> Data:
        """The matrix with its per-row columns, under the names that `Rows` uses. `y` has lost its dropped rows."""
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
        encoder = self.encoder and {
            "kind": "formula" if self.formula else "frame",
            **self.encoder.to_json(),
        }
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
        encoder, classes = saved["encoder"], saved["classes"]
        if encoder and encoder["kind"] == "formula":
            from jaxglm.tables.formulas import FormulaEncoder

            encoder = FormulaEncoder.from_json(encoder, trust=trust, context=context)
        elif encoder:
            encoder = FrameEncoder.from_json(encoder)
        if classes is not None:
            classes = np.array(classes, object if len(set(map(type, classes))) > 1 else None)
        columns, terms, given = (tuple(saved[key]) for key in ("columns", "terms", "given"))
        return cls(columns, terms, saved["intercept"], encoder, classes, saved["named"], given)


def as_matrix(encoded: Encoded) -> Matrix:
    return Matrix.from_pieces(
        encoded.pieces, encoded.n_rows, None if encoded.order is None else encoded.order.argsort()
    )


def resolve(frame: Any, per_row: Mapping[str, Any], n_rows: int) -> dict[str, Any]:
    """Each per-row keyword as an array. Clusters become codes, with −1 for a missing one."""
    values = {}
    for key, value in per_row.items():
        if isinstance(value, str):
            if not is_frame(frame):
                raise ValueError(
                    f"{key}={value!r} names a column, but the data is not a frame. Pass the values."
                )
            value = column(frame, value, key)
        if key == "clusters":
            values[key] = labels(value).codes
            arrays.check_length(len(values[key]), key, n_rows)
        else:
            values[key] = arrays.per_row(
                value, key, n_rows, wide=key == "offset" and np.shape(value)[1:] != (1,)
            )
    return values


def check_clusters(codes: np.ndarray, rows: Any = None) -> None:
    if (codes < 0).any():
        raise ValueError(
            f"clusters has a missing value in {arrays.locate(codes < 0, codes, rows)[0]}. Give it a label."
        )


def usable(values: Mapping[str, Any]) -> np.ndarray | None:
    """Which rows have all their per-row values."""
    missing = [
        v < 0 if key == "clusters" else np.isnan(v).any(axis=tuple(range(1, v.ndim)))
        for key, v in values.items()
    ]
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
    """The schema and rows of training data in memory. `coding` holds the keywords of `FormulaEncoder.learn`."""
    named = [
        *coding.get("exclude", ()),
        *(value for value in per_row.values() if isinstance(value, str)),
    ]
    if isinstance(x, str):
        n_given = len(y) if is_frame(y) else 0
        encoder, encoded, y, values = _learn_formula(
            x, y, per_row, coding | {"exclude": named}, gather
        )
        schema, matrix, kept = Schema.of(encoder, per_row), as_matrix(encoded), encoded.kept
    elif is_frame(x):
        predictors = x[[name for name in x.columns if name not in named]] if named else x
        settings = {key: coding[key] for key in ("intercept", "drop_first")}
        encoder, encoded = FrameEncoder.learn(predictors, **settings, gather=gather)
        schema, matrix, kept, n_given = (
            Schema.of(encoder, per_row),
            as_matrix(encoded),
            None,
            len(x),
        )
        values = resolve(x, per_row, n_given)
    else:
        matrix, kept = arrays.as_matrix(x), None
        names, n_given = tuple(f"x{k}" for k in range(matrix.width)), matrix.n_rows
        schema, values = (
            Schema(names, names, coding["intercept"], given=tuple(per_row)),
            resolve(x, per_row, n_given),
        )
    if labelled and y is None:
        raise ValueError(
            "There is no response: pass y, or put it on the left of the formula, as in 'y ~ x'."
        )
    if not labelled and y is not None:
        raise ValueError(
            "The responses come from `responses`, so the formula must have nothing on its left."
        )
    if not any(gather(matrix.n_rows)):
        raise ValueError("X has no rows, so there is nothing to fit.")
    if labelled:
        y, classes = find_classes(y, family, "weights" in per_row, gather)
        schema = schema.with_classes(classes, family)
    return schema, Table(schema.checked(matrix, y, values, kept, family, kept), kept, n_given)


def _learn_formula(
    formula: str, frame: Any, per_row: Mapping[str, Any], coding: dict[str, Any], gather: Gather
) -> Any:
    from jaxglm.tables.formulas import FormulaEncoder

    if not is_frame(frame):
        raise TypeError(
            f"A formula needs a data frame or jaxglm.scan(...) after it, not {type(frame).__name__}."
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
    return encoder, encoded, y, values
