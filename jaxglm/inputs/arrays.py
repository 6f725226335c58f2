"""Checks on X and on the per-row arrays."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxglm.design.matrix import Matrix
from jaxglm.design.placement import SMALL_BYTES

Array = np.ndarray | jax.Array
RowNumbers = np.ndarray | range | None  # the user's number for each row, if it is not its position

_REMEDY = "Drop that row or fill in a finite value."


def is_sparse(x: object) -> bool:
    """Whether this is a SciPy sparse matrix, without importing SciPy to find out."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def as_numbers(values: Any, argument: str) -> Any:
    """A real array, without a copy where possible. A large JAX array stays on its device."""
    if isinstance(values, jax.core.Tracer):
        raise TypeError(
            f"{argument} is being traced by JAX. Inside jit, vmap or grad, use jaxglm.solve."
        )
    if isinstance(values, jax.Array) and values.nbytes > SMALL_BYTES and values.dtype.kind != "c":
        return values
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    try:
        array = np.asarray(values)
        if array.dtype.kind in "OV":
            array = _gaps_as_nan(array).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument} must be a rectangular array of numbers: {error}.") from None
    if array.dtype.kind not in "fiub":
        raise ValueError(
            f"{argument} must hold real numbers, not {array.dtype}. For text columns, pass a data "
            "frame."
        )
    is_usual = array.dtype.isnative and array.itemsize <= np.dtype(float).itemsize
    return array if is_usual else array.astype(float)


def _gaps_as_nan(array: np.ndarray) -> np.ndarray:
    pandas = sys.modules.get("pandas")
    return np.where(pandas.isna(array), np.nan, array) if pandas else array


def as_matrix(x: Any, argument: str = "X") -> Matrix:
    """A NumPy, JAX or SciPy sparse matrix."""
    if not is_sparse(x):
        x = as_numbers(x, argument)
    if x.ndim != 2:
        remedy = f" For a single column, use {argument}.reshape(-1, 1)." if x.ndim == 1 else ""
        raise ValueError(
            f"{argument} must be 2-D, (rows, columns), but has shape {x.shape}.{remedy}"
        )
    if not x.shape[1]:
        return Matrix(x.shape[0])
    if not is_sparse(x):
        return Matrix(x.shape[0], x)
    csr = sys.modules["scipy.sparse"].csr_array(x)
    as_numbers(csr.data[:1], argument)
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return Matrix(x.shape[0], indexed=csr)


def check_matrix(
    matrix: Matrix, names: Sequence[str], rows: RowNumbers = None, argument: str = "X"
) -> None:
    """Refuse NaN and infinity."""
    if found := matrix.first_non_finite():
        row, column, value = found
        where = f"row {row if rows is None else rows[row]}, column {column} ({names[column]!r})"
        raise ValueError(f"{argument} has {_spelled(value)} in {where}. {_REMEDY}")


def _spelled(value: float) -> str:
    return "NaN (a missing value)" if np.isnan(value) else f"an infinite value ({value})"


def per_row(values: Any, argument: str, n_rows: int, wide: bool = False) -> Any:
    """One number per row, or with `wide` one row of numbers."""
    array = as_numbers(values, argument)
    if array.ndim == 0 and argument != "y":
        return np.full(n_rows, array)
    if array.ndim == 2 and array.shape[1] == 1 and not wide:
        array = array[:, 0]
    if array.ndim not in ((1, 2) if wide else (1,)):
        remedy = " For several responses, use fit_many." if argument == "y" else ""
        raise ValueError(
            f"{argument} must have one value per row, but has shape {array.shape}.{remedy}"
        )
    check_length(len(array), argument, n_rows)
    return array


def check_length(length: int, argument: str, n_rows: int) -> None:
    """Refuse an argument that has not one entry for each row of X."""
    if length != n_rows:
        raise ValueError(
            f"{argument} has {length} rows, but X has {n_rows}. Their lengths must match."
        )


def locate(bad: Array, values: Array, rows: RowNumbers) -> tuple[str, float]:
    """The place of the first bad entry, in words, and its value."""
    row, *columns = np.argwhere(np.asarray(bad))[0]
    words = [f"row {row if rows is None else rows[row]}", *(f"column {k}" for k in columns)]
    return ", ".join(words), float(values[row, *columns])


def finite_range(values: Array, argument: str, rows: RowNumbers = None) -> tuple[float, float]:
    """The least and the greatest value, all of which must be finite."""
    if not values.size:
        return np.inf, -np.inf
    low = float(values.min())
    high = float(values.max())
    if not -np.inf < low <= high < np.inf:
        place, value = locate(~np.isfinite(np.asarray(values)), values, rows)
        raise ValueError(f"{argument} has {_spelled(value)} in {place}. {_REMEDY}")
    return low, high


def check_weights(values: Array, argument: str, rows: RowNumbers = None) -> None:
    """Refuse weights that are negative or not finite."""
    low, _ = finite_range(values, argument, rows)
    if low < 0:
        place, value = locate(values < 0, values, rows)
        raise ValueError(
            f"{argument} has the negative value {value:g} in {place}. Weights must be zero or "
            "positive."
        )
