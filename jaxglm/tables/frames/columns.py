"""Reading the columns of a pandas or polars frame, by name, as tidy pandas Series. Row labels play no part.

pandas is imported only when it is used, so that a fit to arrays never pays for it.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.errors import listing, unknown

if TYPE_CHECKING:
    import pandas as pd


def _is(obj: object, library: str, kind: str) -> bool:
    # Nothing can be an instance of a library that has not been imported.
    return isinstance(obj, getattr(sys.modules.get(library), kind, ()))


def is_frame(obj: object) -> bool:
    """Whether this is a pandas or polars DataFrame."""
    return _is(obj, "pandas", "DataFrame") or _is(obj, "polars", "DataFrame")


def is_vector(obj: Any) -> bool:
    """Whether this is a Series or a 1-D NumPy array."""
    return (
        _is(obj, "pandas", "Series")
        or _is(obj, "polars", "Series")
        or (type(obj) is np.ndarray and obj.ndim == 1)
    )


def column_names(frame: Any) -> list[Hashable]:
    """The names of a frame's columns."""
    if not is_frame(frame):
        raise TypeError(
            f"The data must be a pandas or polars DataFrame, not {type(frame).__name__}."
        )
    return list(frame.columns)


def select(frame: Any, wanted: Iterable[Hashable], what: str = "column") -> dict[str, pd.Series]:
    """The wanted columns as they are. Names are compared as text, which is how a saved model holds them."""
    places: dict[str, list[int]] = {}
    for place, name in enumerate(column_names(frame)):
        places.setdefault(str(name), []).append(place)
    found = {}
    for name in map(str, wanted):
        if name not in places:
            raise unknown(what, name, places)
        if len(places[name]) > 1:
            raise ValueError(
                f"The frame has {len(places[name])} columns named {name!r}. Rename or drop the repeats."
            )
        place = places[name][0]
        found[name] = as_series(
            frame.to_series(place) if _is(frame, "polars", "DataFrame") else frame.iloc[:, place]
        )
    return found


def read(frame: Any, wanted: Iterable[Hashable]) -> dict[str, pd.Series]:
    """The wanted columns, tidied."""
    return {
        name: tidy(series, f"Column {name!r}") for name, series in select(frame, wanted).items()
    }


def column(frame: Any, name: Hashable, argument: str) -> np.ndarray:
    """The column that a keyword such as `weights` names. Numbers with gaps become floats with NaN."""
    series = tidy(select(frame, [name], f"`{argument}` column")[str(name)], f"Column {name!r}")
    return as_numbers(series) if is_numeric(series) else series.to_numpy()


def as_series(values: Any) -> pd.Series:
    """Any 1-D collection as a pandas Series whose rows are labelled by position."""
    import pandas as pd

    if _is(values, "polars", "Series"):
        return _from_polars(values)
    if isinstance(values, pd.Series):
        if (
            isinstance(values.index, pd.RangeIndex)
            and values.index.start == 0
            and values.index.step == 1
        ):
            return values
        return pd.Series(values.array, dtype=values.dtype, copy=False)
    if not isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        # NumPy would turn the list [1, "a"] into text.
        values = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
        if values.ndim != 1:
            raise ValueError(
                f"Expected one value per row, but got an array of shape {values.shape}."
            )
    return pd.Series(
        values, dtype=object if values.dtype.kind in "US" else values.dtype, copy=False
    )


def _from_polars(series: Any) -> pd.Series:
    import pandas as pd
    import polars as pl

    kind = series.dtype
    if kind == pl.Enum:
        codes = series.to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
        return pd.Series(pd.Categorical.from_codes(codes, kind.categories.to_list()))
    if kind == pl.Categorical:  # its stored order is only the order of arrival
        converted = series.to_pandas()
        return converted.cat.reorder_categories(converted.cat.categories.sort_values())
    if kind == pl.String:
        return pd.Series(pd.arrays.ArrowStringArray(series.to_arrow()))
    if kind.is_integer() or kind == pl.Boolean:
        if not series.has_nulls():
            return pd.Series(series.to_numpy(), copy=False)
        masked = pd.arrays.BooleanArray if kind == pl.Boolean else pd.arrays.IntegerArray
        return pd.Series(
            masked(series.fill_null(strategy="zero").to_numpy(), series.is_null().to_numpy())
        )
    return pd.Series(series.to_numpy(), copy=False) if kind.is_float() else series.to_pandas()


def tidy(series: pd.Series, what: str) -> pd.Series:
    """Give numbers a NumPy dtype, however they were stored. Integers and booleans with gaps stay nullable."""
    import pandas as pd

    if series.dtype == object:
        content = pd.api.types.infer_dtype(series, skipna=True)
        if content in ("mixed", "mixed-integer"):
            types = sorted({type(value).__name__ for value in series.dropna()})
            raise ValueError(
                f"{what} holds values of mixed or unusable types ({listing(types)}). Give it one type."
            )
        if content in ("floating", "mixed-integer-float", "decimal"):
            return as_series(series.to_numpy(np.float64, na_value=np.nan))
        if content in ("integer", "boolean"):
            series = series.astype("Int64" if content == "integer" else "boolean")
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return series
    if isinstance(dtype, pd.SparseDtype):
        return tidy(series.sparse.to_dense(), what)
    if isinstance(dtype, pd.ArrowDtype) and hasattr(dtype.pyarrow_dtype, "index_type"):
        return series.array.__arrow_array__().to_pandas()  # a dictionary array is a categorical
    if dtype.kind in "biu":
        return series if series.hasnans else as_series(series.to_numpy(dtype.numpy_dtype))
    if pd.api.types.is_numeric_dtype(dtype):
        single = dtype.kind == "f" and dtype.itemsize == 4
        return as_series(series.to_numpy(np.float32 if single else np.float64, na_value=np.nan))
    return series


def is_numeric(values: Any) -> bool:
    """Whether a tidy column holds real numbers or booleans. A categorical never does."""
    return values.dtype.kind in "biuf"


def is_categorical(series: pd.Series) -> bool:
    return series.dtype.name == "category"


def has_labels(series: pd.Series, what: str) -> bool:
    """True for labels and False for numbers. Anything else cannot enter a model as it is."""
    import pandas as pd

    if is_numeric(series):
        return False
    content = pd.api.types.infer_dtype(series.iloc[:100], skipna=True)
    if series.dtype.kind in "Mmc" or content.startswith(("date", "time", "period", "complex")):
        raise ValueError(
            f"{what} holds {content} values. Convert it to real numbers (days since some start, say) or to categories."
        )
    return True


def as_numbers(series: pd.Series) -> np.ndarray:
    """A tidy numeric column as an array, with NaN in any gaps."""
    return (
        series.to_numpy()
        if isinstance(series.dtype, np.dtype)
        else series.to_numpy(np.float64, na_value=np.nan)
    )


def content(series: pd.Series) -> str:
    """What the values are, however they are stored: "numbers" or "text" (which stands for all the rest)."""
    return (
        "numbers"
        if is_numeric(series.dtype.categories if is_categorical(series) else series)
        else "text"
    )


def take(series: pd.Series, rows: np.ndarray) -> pd.Series:
    """The rows at these positions."""
    import pandas as pd

    taken = pd.Series(series.array.take(rows), dtype=series.dtype, copy=False)
    return tidy(taken, "") if is_numeric(taken) else taken


def complete(
    columns: dict[str, pd.Series],
    n_rows: int,
    usable: np.ndarray | None,
    contents: Mapping[str, str] | None,
) -> tuple[dict[str, pd.Series], np.ndarray | None, int]:
    """The usable rows that have no missing value, their positions (None for all), and their number.

    Where `contents` were learned, numbers in place of text are refused, and the reverse: 1 would differ from "1".
    """
    missing = np.zeros(n_rows, bool) if usable is None else ~np.asarray(usable, bool)
    if missing.shape != (n_rows,):
        raise ValueError(f"`usable` has shape {missing.shape}, but the frame has {n_rows} rows.")
    for series in columns.values():
        missing |= np.asarray(series.array.isna())
    kept = np.flatnonzero(~missing) if missing.any() else None
    if kept is not None:
        columns, n_rows = {name: take(series, kept) for name, series in columns.items()}, len(kept)
    for name, series in columns.items():
        if contents and n_rows and content(series) != contents[name]:
            raise ValueError(
                f"Column {name!r} holds {content(series)} here, but {contents[name]} in the rows that the model "
                f"learned from. Convert it to {contents[name]}."
            )
    return columns, kept, n_rows


def precision(columns: Iterable[pd.Series]) -> type[np.floating]:
    """float32 if every numeric column is, and float64 otherwise."""
    return (
        np.float32
        if {s.dtype for s in columns if is_numeric(s)} == {np.dtype(np.float32)}
        else np.float64
    )
