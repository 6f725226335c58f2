"""Putting arrays on a device: large ones without a copy, small ones padded so that nearby sizes
share a program.
"""

import collections
import functools
import math
from typing import Any

import jax
import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from jaxglm.design.basis import Basis
from jaxglm.design.design import Dense, Design, Indexed
from jaxglm.design.matrix import Codes, Matrix

ALIGNMENT = 64  # XLA on a CPU uses a buffer in place only if it starts on a multiple of this
SMALL_BYTES = 2**18  # below this, handing NumPy arrays to each call beats placing them
COPY_BYTES = 2**25  # above this, X is not copied or padded
CHUNK_BYTES = 2**25
RUN_ROWS = 4096


def bucket(size: int) -> int:
    """The least of 192, 384, 768, … that holds `size`.

    The edges avoid the round numbers that people choose.
    """
    return 192 << ((max(size, 1) - 1) // 192).bit_length()


def is_borrowed(matrix: Matrix) -> bool:
    """Whether `place` may go on reading the user's own memory."""
    return isinstance(matrix.dense, np.ndarray) and matrix.dense.nbytes > COPY_BYTES


def capacity_for(matrix: Matrix) -> int:
    """How many rows to store."""
    return (
        matrix.n_rows
        if is_borrowed(matrix) or isinstance(matrix.dense, jax.Array)
        else bucket(matrix.n_rows)
    )


def _empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < SMALL_BYTES:
        return np.empty(shape, dtype)
    raw = np.empty(size + ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + size].view(dtype).reshape(shape)


def send(array: Any, device: Any) -> Any:
    """The array on the device. `None` is the default CPU, where small arrays stay as they are."""
    if device is None and array.nbytes < SMALL_BYTES:
        return array
    if (
        device is None
        or device.platform == "cpu"
        or array.nbytes < 4 * CHUNK_BYTES
        or len(array) < 4
    ):
        return jax.device_put(array, device)
    return _send_in_chunks(array, device)


@functools.partial(jax.jit, donate_argnums=0)
def _overwrite(whole: jax.Array, chunk: jax.Array, start: Any) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(whole, chunk, start, 0)


def _send_in_chunks(array: np.ndarray, device: Any) -> jax.Array:
    """Chunks are staged on several of the host's cores at once, which is three times as quick as
    one copy.
    """
    whole, step = (
        jax.numpy.empty(array.shape, array.dtype, device=device),
        max(CHUNK_BYTES // array[0].nbytes, 1),
    )
    in_flight: collections.deque = collections.deque()
    for start in np.minimum(np.arange(0, len(array), step), len(array) - step):
        in_flight.append(jax.device_put(array[start : start + step], device))
        whole = _overwrite(whole, in_flight[-1], start)
        if len(in_flight) > 16:
            in_flight.popleft().block_until_ready()
    return whole


def padded(array: Any, capacity: int, dtype: Any, device: Any, axis: int = 0, fill: int = 0) -> Any:
    """A copy on the device, lengthened along one axis."""
    if isinstance(array, jax.Array):
        margins = [(0, capacity - size if k == axis else 0) for k, size in enumerate(array.shape)]
        array = (
            array.astype(dtype)
            if capacity == array.shape[axis]
            else jax.numpy.pad(array.astype(dtype), margins)
        )
        return jax.device_put(array, device)
    copy = _empty((*array.shape[:axis], capacity, *array.shape[axis + 1 :]), dtype)
    before = (slice(None),) * axis
    copy[(*before, slice(array.shape[axis]))] = array
    copy[(*before, slice(array.shape[axis], None))] = fill
    return send(copy, device)


def _from_aligned_start(array: np.ndarray) -> tuple[np.ndarray, int]:
    """A flat view of a contiguous array that begins at the aligned address just before it, and how
    far before.

    The few extra elements share a cache line with the first real one, so they are mapped; nothing
    uses them.
    """
    flat, step = array.reshape(-1), array.itemsize
    lead = flat.ctypes.data % ALIGNMENT // step
    first = as_strided(flat, (lead + 1,), (-step,), writeable=False)[lead:]
    return as_strided(first, (lead + flat.size,), (step,), writeable=False), lead


def _place_dense(x: Any, basis: Basis, capacity: int, dtype: Any, device: Any) -> Dense:
    on_cpu = device is None or device.platform == "cpu"
    center, inverse_scale = basis.center, 1 / basis.scale
    # Centring needs every digit that X has, even when the arithmetic after it is float32.
    wide = (
        np.float32
        if dtype == np.float32 and x.dtype.itemsize <= 4 and x.dtype.kind != "i"
        else np.float64
    )
    if wide != dtype and not on_cpu and isinstance(x, np.ndarray):
        x, center, wide = (
            np.subtract(x, center, out=np.empty(x.shape, dtype), casting="unsafe"),
            0 * center,
            dtype,
        )
    moments = center.astype(wide), inverse_scale.astype(wide)
    if isinstance(x, jax.Array):
        return Dense(padded(x, capacity, x.dtype, device), *moments, capacity)
    column_major = x.nbytes > SMALL_BYTES and abs(x.strides[0]) < abs(x.strides[1])
    x = np.asarray(x.T if column_major else x)
    if (
        x.nbytes <= COPY_BYTES
        or capacity > x.shape[column_major]
        or not (x.flags.c_contiguous and x.flags.aligned)
    ):
        return Dense(
            padded(x, capacity, x.dtype, device, int(column_major)),
            *moments,
            capacity,
            column_major,
        )
    values, lead = _from_aligned_start(x) if on_cpu else (x.view(), None)
    return Dense(send(values, device), *moments, capacity, column_major, lead)


def _segments(
    csr: Any, begins: np.ndarray, ends: np.ndarray, stored: int, k: int, dtype: Any
) -> tuple[Any, Any]:
    """Windows of k entries from `begins`.

    An entry outside its row keeps its value, but goes to the unused column.
    """
    columns, values = _empty((stored, k), np.int32), _empty((stored, k), dtype)
    columns[len(begins) :], values[len(begins) :] = csr.shape[1], 0
    entries = [
        array if len(array) >= k else np.pad(array, (0, k)) for array in (csr.indices, csr.data)
    ]
    for first in range(0, len(begins), 8192):
        at = slice(first, min(first + 8192, len(begins)))
        lows = np.minimum(begins[at], len(entries[0]) - k)
        columns[at], values[at] = (sliding_window_view(array, k)[lows] for array in entries)
        short = np.flatnonzero((ends[at] - lows < k) | (lows < begins[at]))
        positions = lows[short, None] + np.arange(k)
        inside = (positions >= begins[at][short, None]) & (positions < ends[at][short, None])
        columns[first + short] = np.where(inside, columns[first + short], csr.shape[1])
    return columns, values


def _place_sparse(
    csr: Any, capacity: int, dtype: Any, device: Any, row_length: int | None
) -> Indexed:
    """Pad each row to the longest where that wastes little; otherwise cut the rows into short
    segments.
    """
    lengths, width = np.diff(csr.indptr), csr.shape[1]
    lengths = np.pad(lengths, (0, capacity - len(lengths)))
    longest, mean = max(int(lengths.max()), 1), csr.nnz / csr.shape[0]
    # A narrow matrix will need a Gram matrix, which is far quicker from whole rows.
    whole = row_length is not None or longest <= 2 + mean * (4 if width <= 2048 else 1.3)
    k = (
        (row_length or longest)
        if whole
        else int(np.clip(2 ** np.round(np.log2(1 + mean / 4)), 2, 32))
    )
    counts = np.ones_like(lengths) if whole else -(-lengths // k)
    starts = np.append(0, counts.cumsum())
    rows = np.repeat(np.arange(capacity, dtype=np.int32), counts)
    stored, edges = (
        capacity if whole else bucket(len(rows)),
        np.pad(csr.indptr, (0, capacity - csr.shape[0]), "edge"),
    )
    begins = edges[rows] + k * (np.arange(len(rows)) - starts[rows])
    columns, values = _segments(csr, begins, edges[rows + 1], stored, k, dtype)
    if whole:
        return Indexed(send(columns, device), send(values, device), width=width)
    run = min(RUN_ROWS, capacity)
    most = int((starts[run:] - starts[:-run]).max())
    step = 1 << max(most.bit_length() - 4, 0)
    return Indexed(
        send(columns, device),
        send(values, device),
        padded(rows, stored, np.int32, device, fill=-1),
        send(starts, device),
        width=width,
        longest=bucket(192 * int(counts.max())) // 192,
        run_rows=run,
        run_segments=min(most // step * step + step, stored),
    )


def place(
    matrix: Matrix,
    basis: Basis,
    intercept: bool,
    capacity: int,
    dtype: Any,
    device: Any,
    row_length: int | None = None,
) -> Design:
    """X on a device, with room for `capacity` rows. `basis` covers the intercept too, if there is
    one.

    `row_length` pads every row of a sparse matrix to that many entries, so that several pieces get
    one shape.
    """
    parts: list[Dense | Indexed] = []
    if matrix.dense is not None:
        columns = intercept + matrix.positions[: matrix.n_dense]
        parts.append(
            _place_dense(matrix.dense, Basis(*(a[columns] for a in basis)), capacity, dtype, device)
        )
    if isinstance(codes := matrix.indexed, Codes):
        columns = padded(codes.columns, capacity, np.int32, device, fill=codes.width)
        values = None if codes.values is None else padded(codes.values, capacity, dtype, device)
        parts.append(Indexed(columns, values, width=codes.width, last_factor=codes.last_factor))
    elif matrix.indexed is not None:
        parts.append(_place_sparse(matrix.indexed, capacity, dtype, device, row_length))
    order = (
        None
        if matrix.order is None
        else np.append(np.arange(intercept), intercept + matrix.order).astype(np.int32)
    )
    return Design(tuple(parts), order, intercept)
