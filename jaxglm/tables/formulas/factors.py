"""What a factor evaluates to (numbers or categories), and the coding that this implies."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxglm.tables.frames.coding import Coding
from jaxglm.tables.frames.levels import Level, plain
from jaxglm.tables.frames.series import as_numbers, as_series, has_labels, take, tidy


class Numbers(NamedTuple):
    """One numeric column, or several that are named by `fields`."""

    columns: list[np.ndarray]
    fields: list[Hashable] | None = None
    base: int | None = None  # the column to leave out, if together they add up to the intercept

    def missing(self) -> np.ndarray:
        """Which rows have no value."""
        return np.logical_or.reduce([np.isnan(x) for x in self.columns])

    def take(self, rows: np.ndarray) -> "Numbers":
        """The rows at these positions."""
        return self._replace(columns=[x[rows] for x in self.columns])

    def labels(self) -> pd.Series:
        """The values as labels, for a factor that was a categorical of numbers in training."""
        return as_series(self.columns[0])

    def coding(self, name: str, found: list[Level]) -> Coding:
        """The columns of the factor `name`."""
        full = [name] if self.fields is None else [f"{name}[{field}]" for field in self.fields]
        if self.base is None:
            return Coding(full)
        return Coding(full, full[: self.base] + full[self.base + 1 :], self.base, named=True)


class Categories(NamedTuple):
    """A column of labels, and what C(...) said about it."""

    series: pd.Series
    contrasts: object = None
    levels: list[Level] | None = None
    spans_intercept: bool = True

    def missing(self) -> np.ndarray:
        """Which rows have no value."""
        return np.asarray(self.series.array.isna())

    def take(self, rows: np.ndarray) -> "Categories":
        """The rows at these positions."""
        return self._replace(series=take(self.series, rows))

    def labels(self) -> pd.Series:
        """The label of each row."""
        return self.series

    def coding(self, name: str, found: list[Level]) -> Coding:
        """The columns of the factor `name`, in which these levels were found."""
        levels = found if self.levels is None else self.levels
        if self.contrasts is None:
            coding = Coding.indicators(name, levels)
        else:
            from jaxglm.tables.formulas.contrasts import contrast_coding

            coding = contrast_coding(name, levels, self.contrasts)._replace(named=True)
        return coding if self.spans_intercept else coding._replace(reduced=None)


Factor = Numbers | Categories


def categorical(
    data: object,
    contrasts: object = None,
    *,
    levels: Iterable[object] | None = None,
    spans_intercept: bool = True,
) -> Categories:
    """A formula's C(...). It takes formulaic's arguments, but builds no indicator matrix."""
    series = data.series if isinstance(data, Categories) else tidy(as_series(data), "Its argument")
    given = None if levels is None else [plain(level) for level in levels]
    if given is not None and not 0 < len(set(given)) == len(given):
        raise ValueError("`levels` must name each level once.")
    return Categories(series, contrasts, given, spans_intercept)


def interpret(value: object, n_rows: int, what: str) -> Factor:
    """Make sense of whatever an expression returned."""
    factor = value if isinstance(value, Categories) else _interpret(value, what)
    for x in [factor.series] if isinstance(factor, Categories) else factor.columns:
        if len(x) != n_rows:
            raise ValueError(f"{what} has {len(x)} values, but there are {n_rows} rows.")
    return factor


def _interpret(value: Any, what: str) -> Factor:
    notes = getattr(value, "__formulaic_metadata__", None)
    if notes is not None:
        if notes.encoder is not None:
            raise ValueError(
                f"{what} brings its own encoder, which is not supported. Wrap its labels in C(...)."
            )
        value = value.__wrapped__
    if isinstance(value, Mapping | pd.DataFrame):
        return _several(dict(value.items()), notes, what)
    if np.ndim(value) == 2:
        matrix = np.asarray(value)
        fields = (notes and notes.column_names) or range(matrix.shape[1])
        return _several(dict(zip(fields, matrix.T, strict=True)), notes, what)
    if np.ndim(value) != 1:
        raise ValueError(
            f"{what} must give a value for each row, but gives {type(value).__name__}."
        )
    series = tidy(as_series(value), what)
    if (notes and notes.kind.value == "categorical") or has_labels(series, what):
        return Categories(series)
    return Numbers([as_numbers(series)])


def _several(values: dict[Hashable, object], notes: Any, what: str) -> Numbers:
    """Several named columns. `notes` is what formulaic says of them, or None."""
    fields = [field for field in values if not str(field).startswith("__")]
    columns = []
    for field in fields:
        part = _interpret(values[field], what)
        if not isinstance(part, Numbers) or part.fields is not None:
            raise ValueError(f"{what} has several columns, so each must hold numbers.")
        columns += part.columns
    base = fields.index(notes.drop_field) if notes and notes.spans_intercept else None
    return Numbers(columns, fields, base)
