"""What a factor evaluates to (numbers or categories), and the coding that this implies."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts
from formulaic.utils.sentinels import UNSET

from jaxglm.errors import unknown
from jaxglm.tables.frames import columns as cols
from jaxglm.tables.frames.layout import Coding
from jaxglm.tables.frames.levels import Level, plain


class Numbers(NamedTuple):
    """One numeric column, or several that are named by `fields`."""

    columns: list[np.ndarray]
    fields: list[Any] | None = None
    base: int | None = None  # the column to leave out, if together they add up to the intercept

    def missing(self) -> Any:
        return np.logical_or.reduce([np.isnan(x) for x in self.columns])

    def take(self, rows: np.ndarray) -> "Numbers":
        return self._replace(columns=[x[rows] for x in self.columns])

    def labels(self) -> pd.Series:
        """The same values as labels, for a factor that was a categorical of numbers in training."""
        return cols.as_series(self.columns[0])

    def coding(self, name: str, found: list[Level]) -> Coding:
        full = [name] if self.fields is None else [f"{name}[{field}]" for field in self.fields]
        return (
            Coding(full)
            if self.base is None
            else Coding(full, full[: self.base] + full[self.base + 1 :], self.base)
        )


class Categories(NamedTuple):
    """A column of labels, and what C(...) said about it."""

    series: pd.Series
    contrasts: Any = None
    levels: list[Level] | None = None
    spans_intercept: bool = True

    def missing(self) -> Any:
        return np.asarray(self.series.array.isna())

    def take(self, rows: np.ndarray) -> "Categories":
        return self._replace(series=cols.take(self.series, rows))

    def labels(self) -> pd.Series:
        return self.series

    def coding(self, name: str, found: list[Level]) -> Coding:
        levels = found if self.levels is None else self.levels
        contrasts = self.contrasts() if isinstance(self.contrasts, type) else self.contrasts
        if contrasts is None or isinstance(contrasts, TreatmentContrasts):
            coding = Coding.indicators(name, levels, _reference(name, levels, contrasts))
        else:
            contrasts = (
                contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts)
            )
            reduced, matrix = _contrast_columns(name, levels, contrasts)
            if isinstance(contrasts, CustomContrasts):  # taken as given, beside an intercept or not
                coding = Coding(reduced, reduced, -1, levels, matrix, matrix)
            else:
                coding = Coding(
                    Coding.indicators(name, levels).full, reduced, -1, levels, None, matrix
                )
        return coding if self.spans_intercept else coding._replace(reduced=None)


def _reference(name: str, levels: list[Level], contrasts: Any) -> int:
    if contrasts is None:
        return 0
    if contrasts.base is UNSET:
        return levels.index(contrasts.get_drop_field(levels, reduced_rank=False))
    if plain(contrasts.base) not in levels:
        raise unknown(f"reference level in {name}:", contrasts.base, levels)
    return levels.index(plain(contrasts.base))


def _contrast_columns(
    name: str, levels: list[Level], contrasts: Any
) -> tuple[list[str], list[list[float]]]:
    if len(levels) == 1:
        return [], [[]]
    try:
        matrix = contrasts.get_coding_matrix(levels, reduced_rank=True)
    except ValueError as error:
        raise ValueError(
            f"The contrasts in {name} do not fit its {len(levels)} levels: {error}"
        ) from error
    pattern = contrasts.get_factor_format(levels, reduced_rank=True)
    fields = contrasts.get_coding_column_names(levels, reduced_rank=True)
    return [pattern.format(name=name, field=field) for field in fields], np.asarray(
        matrix, float
    ).tolist()


def categorical(
    data: Any,
    contrasts: Any = None,
    *,
    levels: Iterable[Any] | None = None,
    spans_intercept: bool = True,
) -> Categories:
    """A formula's C(...). It takes formulaic's arguments, but builds no indicator matrix."""
    series = (
        data.series
        if isinstance(data, Categories)
        else cols.tidy(cols.as_series(data), "Its argument")
    )
    given = None if levels is None else [plain(level) for level in levels]
    if given is not None and not 0 < len(set(given)) == len(given):
        raise ValueError("`levels` must name each level once.")
    return Categories(series, contrasts, given, spans_intercept)


def interpret(value: Any, n_rows: int, what: str) -> Numbers | Categories:
    """Make sense of whatever an expression returned."""
    if not isinstance(value, Categories):
        value = _interpret(value, what)
    for x in [value.series] if isinstance(value, Categories) else value.columns:
        if len(x) != n_rows:
            raise ValueError(f"{what} has {len(x)} values, but there are {n_rows} rows.")
    return value


def _interpret(value: Any, what: str) -> Numbers | Categories:
    notes = getattr(value, "__formulaic_metadata__", None)
    if notes is not None:
        if notes.encoder is not None:
            raise ValueError(
                f"{what} brings its own encoder, which is not supported. Wrap its labels in C(...)."
            )
        value = value.__wrapped__
    if not isinstance(value, Mapping | pd.DataFrame) and np.ndim(value) == 2:
        matrix = np.asarray(value)
        value = dict(
            zip((notes and notes.column_names) or range(matrix.shape[1]), matrix.T, strict=True)
        )
    if isinstance(value, Mapping | pd.DataFrame):
        parts = {
            field: _interpret(x, what)
            for field, x in value.items()
            if not str(field).startswith("__")
        }
        columns = [
            part.columns[0]
            for part in parts.values()
            if isinstance(part, Numbers) and part.fields is None
        ]
        if len(columns) < len(parts):
            raise ValueError(f"{what} has several columns, so each must hold numbers.")
        base = list(parts).index(notes.drop_field) if notes and notes.spans_intercept else None
        return Numbers(columns, list(parts), base)
    if np.ndim(value) != 1:
        raise ValueError(
            f"{what} must give a value for each row, but gives {type(value).__name__}."
        )
    series = cols.tidy(cols.as_series(value), what)
    if (notes and notes.kind.value == "categorical") or cols.has_labels(series, what):
        return Categories(series)
    return Numbers([cols.as_numbers(series)])
