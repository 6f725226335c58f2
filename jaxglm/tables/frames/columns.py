"""Reading the columns of a pandas or polars frame by name, and keeping its complete rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxglm.errors import unknown
from jaxglm.tables.frames.series import (
    EXACT_INTEGERS,
    as_numbers,
    as_series,
    content,
    is_instance,
    is_numeric,
    take,
    tidy,
)

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

type Frame = pd.DataFrame | pl.DataFrame
type Batch = tuple[Frame, np.ndarray | None]  # a frame, and which of its rows are usable


class Rows(NamedTuple):
    """Tidy columns of `n_rows` rows, which are those at `kept` in their frame (None for all)."""

    columns: dict[str, pd.Series]
    n_rows: int
    kept: np.ndarray | None = None

    def take(self, positions: np.ndarray) -> Rows:
        """Some of these rows."""
        columns = {name: take(series, positions) for name, series in self.columns.items()}
        kept = positions if self.kept is None else self.kept[positions]
        return Rows(columns, len(positions), kept)


def is_frame(value: object) -> bool:
    """Whether this is a pandas or polars DataFrame."""
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "polars", "DataFrame")


def column_names(frame: Frame) -> list[Hashable]:
    """The names of a frame's columns."""
    if not is_frame(frame):
        raise TypeError(
            f"The data must be a pandas or polars DataFrame, not {type(frame).__name__}."
        )
    return list(frame.columns)


def read(frame: Frame, wanted: Iterable[Hashable], what: str = "column") -> Rows:
    """The wanted columns. Names are compared as text, which is how a saved model holds them."""
    names = column_names(frame)
    originals: dict[str, Any] = {str(name): name for name in names}
    counts = Counter(map(str, names))
    columns = {}
    for name in map(str, wanted):
        if name not in originals:
            raise unknown(what, name, originals)
        if counts[name] > 1:
            raise ValueError(
                f"The frame has {counts[name]} columns named {name!r}. Rename or drop the repeats."
            )
        columns[name] = tidy(as_series(frame[originals[name]]), f"Column {name!r}")
    return Rows(columns, len(frame))


def column(frame: Frame, name: Hashable, argument: str) -> np.ndarray:
    """The column that a keyword such as `weights` or `clusters` names.

    Numbers with gaps become floats with NaN, or Python objects if floats would round them.
    """
    series = read(frame, [name], f"`{argument}` column").columns[str(name)]
    values = as_numbers(series) if is_numeric(series) else series.to_numpy()
    became_floats = values.dtype.kind == "f" and series.dtype.kind != "f"
    if became_floats and (np.abs(values) >= EXACT_INTEGERS).any():
        return series.astype(object).to_numpy()
    return values


def take_rows(values: Any, kept: np.ndarray | None) -> Any:
    """The kept rows of an array, list or Series. Labels stay exact, even beside a gap."""
    if kept is None:
        return values
    if isinstance(values, np.ndarray) or np.ndim(values) > 1:
        return np.asanyarray(values)[kept]
    return take(tidy(as_series(values), "A per-row argument"), kept)


def complete(rows: Rows, usable: np.ndarray | None = None, optional: Collection[str] = ()) -> Rows:
    """The `usable` rows that have no missing value, except in the `optional` columns."""
    missing = np.zeros(rows.n_rows, bool) if usable is None else ~np.asarray(usable, bool)
    for name, series in rows.columns.items():
        if name not in optional:
            missing |= np.asarray(series.array.isna())
    return rows.take(np.flatnonzero(~missing)) if missing.any() else rows


def check_contents(rows: Rows, learned: Mapping[str, str]) -> None:
    """Refuse numbers where a model learned from labels, and the reverse: 1 differs from "1"."""
    for name, series in rows.columns.items():
        found = content(series)
        if (found == "numbers") != (learned[name] == "numbers") and series.notna().any():
            raise ValueError(
                f"Column {name!r} holds {found} here, but {learned[name]} in the rows that the "
                f"model learned from. Convert it to {learned[name]}."
            )


def precision(columns: Iterable[pd.Series]) -> type[np.floating]:
    """float32 if every numeric column is, and float64 otherwise."""
    dtypes = {series.dtype for series in columns if is_numeric(series)}
    return np.float32 if dtypes == {np.dtype(np.float32)} else np.float64


def check_row_order(X: object, /, **others: object) -> None:
    """Refuse any of `others` whose pandas index is X's in another order.

    Rows are matched by position, and such an index shows that they would be mismatched. Where X
    has no index, the first of `others` that has one takes its place. Other values are passed over.
    """
    indexes = {
        name: value.index  # type: ignore[attr-defined]
        for name, value in {"the data": X, **others}.items()
        if is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame")
    }
    first = next(iter(indexes), "")
    for name, index in indexes.items():
        if _is_reordered(index, indexes[first]):
            raise ValueError(
                f"The index of {name} is that of {first} in another order, but rows are matched "
                "by position. Put them in one order, as .loc[X.index] does, or pass .to_numpy() "
                "if the positions are right."
            )


def _is_reordered(index: pd.Index, other: pd.Index) -> bool:
    if len(index) != len(other) or index.equals(other):
        return False
    codes, _ = index.to_flat_index().append(other.to_flat_index()).factorize()
    ours, theirs = np.split(codes, 2)
    return not np.array_equal(ours, theirs) and np.array_equal(np.sort(ours), np.sort(theirs))
