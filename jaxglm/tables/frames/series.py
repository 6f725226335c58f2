"""One column as a tidy pandas Series, however it was stored.

A tidy Series is indexed by position, and its numbers have a NumPy dtype. There are two exceptions,
which floats would spoil: integers and booleans with gaps stay nullable, and integers beyond 64
bits are Arrow decimals.

pandas is imported only when it is used, so that a fit to arrays never pays for it.
"""

from __future__ import annotations

import datetime
import sys
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxglm.errors import listing

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

Content = Literal["numbers", "dates", "text"]

EXACT_INTEGERS = 2**53  # a float64 holds every integer below this
LONG_DIGITS = 76  # the most that an Arrow decimal holds

_TEMPORAL = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


def is_instance(value: object, library: str, kind: str) -> bool:
    """`isinstance`, without importing the library: if it is not loaded, it has no instances."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def is_vector(value: object) -> bool:
    """Whether this is a Series or a 1-D NumPy array."""
    if type(value) is np.ndarray:
        return value.ndim == 1
    return is_instance(value, "pandas", "Series") or is_instance(value, "polars", "Series")


def as_series(values: Any) -> pd.Series:
    """Any 1-D collection as a pandas Series that is indexed by position."""
    import pandas as pd

    if is_instance(values, "polars", "Series"):
        return _from_polars(values)
    if isinstance(values, pd.Series):
        index = values.index
        if isinstance(index, pd.RangeIndex) and index.start == 0 and index.step == 1:
            return values
        return pd.Series(values.array, dtype=values.dtype, copy=False)
    if is_instance(values, "pyarrow", "Array") or is_instance(values, "pyarrow", "ChunkedArray"):
        return pd.Series(pd.arrays.ArrowExtensionArray(values))
    if not isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        # NumPy would turn the list [1, "a"] into text.
        values = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
        if values.ndim != 1:
            raise ValueError(
                f"Expected one value per row, but got an array of shape {values.shape}."
            )
    dtype = object if values.dtype.kind in "US" else values.dtype
    return pd.Series(values, dtype=dtype, copy=False)


def _from_polars(series: pl.Series) -> pd.Series:
    import pandas as pd
    import polars as pl

    dtype = series.dtype
    if isinstance(dtype, pl.Enum):
        codes = series.to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
        return pd.Series(pd.Categorical.from_codes(codes, dtype.categories.to_list()))
    if dtype == pl.Categorical:  # its stored order is only the order of arrival
        converted = series.to_pandas()
        return converted.cat.reorder_categories(converted.cat.categories.sort_values())
    if dtype == pl.String:
        return pd.Series(pd.arrays.ArrowStringArray(series.to_arrow()))
    if str(dtype) in ("Int128", "UInt128"):  # which neither NumPy nor Arrow has
        return pd.Series(series.to_list(), dtype=object)
    is_whole = dtype.is_integer() or dtype == pl.Boolean
    if is_whole and series.has_nulls():
        masked = pd.arrays.BooleanArray if dtype == pl.Boolean else pd.arrays.IntegerArray
        filled = series.fill_null(strategy="zero").to_numpy()
        return pd.Series(masked(filled, series.is_null().to_numpy()))
    if is_whole or dtype.is_float():
        return pd.Series(series.to_numpy(), copy=False)
    return series.to_pandas()


def tidy(series: pd.Series, what: str) -> pd.Series:
    """The same values in their tidy form. `what` names them in an error."""
    import pandas as pd

    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if isinstance(series.dtype, pd.ArrowDtype) and not is_long(series):
        series = _from_arrow(series)
    if series.dtype == object:
        series = _from_objects(series, what)
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return series
    if dtype.kind in "biu" and not series.hasnans:
        return as_series(series.to_numpy(dtype.numpy_dtype))
    if dtype.kind == "f":
        floats = np.float32 if dtype.numpy_dtype == np.float32 else np.float64
        return as_series(series.to_numpy(floats, na_value=np.nan))
    return series


def _from_arrow(series: pd.Series) -> pd.Series:
    """Convert the Arrow types that pandas can hold but cannot compute with."""
    import pyarrow as pa
    import pyarrow.compute as pc

    values = series.array.__arrow_array__()
    stored = values.type
    if pa.types.is_run_end_encoded(stored):
        return _from_arrow(as_series(pc.run_end_decode(values)))
    if pa.types.is_string_view(stored):
        return as_series(values.cast(pa.large_string()))
    if pa.types.is_dictionary(stored) and pa.types.is_string_view(stored.value_type):
        values = values.cast(pa.dictionary(stored.index_type, pa.large_string()))
    if pa.types.is_dictionary(stored):
        return values.to_pandas()
    is_text = pa.types.is_string(stored) or pa.types.is_large_string(stored)
    if is_text or (pa.types.is_primitive(stored) and not pa.types.is_null(stored)):
        return series
    return values.to_pandas()


def _from_objects(series: pd.Series, what: str) -> pd.Series:
    import pandas as pd

    found = pd.api.types.infer_dtype(series, skipna=True)
    if found in ("mixed", "mixed-integer"):
        types = sorted({type(value).__name__ for value in series.dropna()})
        if types != ["UUID"]:
            raise ValueError(
                f"{what} holds values of mixed or unusable types ({listing(types)}). "
                "Give it one type."
            )
    if found == "boolean":
        return series.astype("boolean")
    if found not in ("integer", "floating", "mixed-integer-float", "decimal"):
        return series
    floats = as_series(series.to_numpy(np.float64, na_value=np.nan))
    if floats.abs().max() < EXACT_INTEGERS:
        return floats.astype("Int64") if found == "integer" else floats
    if found in ("integer", "decimal") and _are_whole(series.dropna(), floats):
        return _exact_integers(series)
    return floats


def _are_whole(values: pd.Series, floats: pd.Series) -> bool:
    return floats.abs().max() < 10.0**LONG_DIGITS and all(value == int(value) for value in values)


def _exact_integers(series: pd.Series) -> pd.Series:
    import pyarrow as pa

    gaps = series.isna()
    integers = [None if gap else int(value) for value, gap in zip(series, gaps, strict=True)]
    try:
        return as_series(pa.array(integers, pa.int64()))
    except OverflowError:
        return as_series(pa.array(integers, pa.decimal256(LONG_DIGITS, 0)))


def take(series: pd.Series, rows: np.ndarray) -> pd.Series:
    """The rows of a tidy column at these positions."""
    import pandas as pd

    taken = pd.Series(series.array.take(rows), dtype=series.dtype, copy=False)
    return tidy(taken, "") if is_numeric(taken) else taken


def is_long(values: pd.Series | pd.Index) -> bool:
    """Whether these are the Arrow decimals that hold integers beyond 64 bits."""
    stored = getattr(values.dtype, "pyarrow_dtype", None)
    return stored is not None and str(stored) == f"decimal256({LONG_DIGITS}, 0)"


def is_numeric(values: pd.Series | pd.Index) -> bool:
    """Whether a tidy column holds real numbers or booleans. A categorical never does."""
    return values.dtype.kind in "biuf" or is_long(values)


def is_categorical(series: pd.Series) -> bool:
    """Whether the column's dtype declares its levels."""
    return series.dtype.name == "category"


def _is_temporal(values: pd.Series | pd.Index) -> bool:
    import pandas as pd

    kind = values.dtype.type
    if values.dtype == object:
        kind = type(next((value for value in values if not pd.isna(value)), None))
    return issubclass(kind, (*_TEMPORAL, pd.Period))


def content(series: pd.Series) -> Content:
    """What a tidy column's values are, however they are stored. Times and durations are "dates"."""
    values = series.dtype.categories if is_categorical(series) else series
    if is_numeric(values):
        return "numbers"
    return "dates" if _is_temporal(values) else "text"


def has_labels(series: pd.Series, what: str) -> bool:
    """True for labels and False for numbers. Anything else cannot enter a model as it is."""
    import pandas as pd

    if is_numeric(series):
        return False
    if _is_temporal(series) or series.dtype.kind == "c":
        raise ValueError(
            f"{what} holds {pd.api.types.infer_dtype(series)} values. Convert it to real numbers "
            "(days since some start, say), or to categories, as C(...) does in a formula."
        )
    return True


def as_numbers(series: pd.Series) -> np.ndarray:
    """A tidy numeric column as an array, with NaN in any gaps."""
    if isinstance(series.dtype, np.dtype):
        return series.to_numpy()
    return series.to_numpy(np.float64, na_value=np.nan)
