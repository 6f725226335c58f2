"""Rows that can be passed over, and those that fit in the memory of one device or several."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxglm.design.basis import Basis
from jaxglm.design.design import Design
from jaxglm.design.matrix import Matrix
from jaxglm.design.placement import bucket, is_borrowed, padded
from jaxglm.objective import passes
from jaxglm.objective.devices import CORES, concurrently, in_background
from jaxglm.objective.lanes import Lanes
from jaxglm.objective.layout import Data, Layout
from jaxglm.objective.objective import Rows, run_kernel

THREAD_WORK = 2**19  # numbers that a core must have to process before a thread for it pays


@functools.lru_cache(4)
def spread_rows(n_rows: int, size: int, run: int = 1) -> np.ndarray:
    """A `run` of rows from each of many equal stretches: even on sorted data, and out of step with
    periodic data.
    """
    count, slots = -(-size // run), n_rows // run
    if count >= slots:
        return np.arange(n_rows)
    edges = np.arange(count + 1) * slots // count
    chosen = edges[:-1] + (np.random.default_rng(0).random(count) * np.diff(edges)).astype(int)
    return (run * chosen[:, None] + np.arange(run)).ravel()


class Piece(NamedTuple):
    """Rows on one device, where they lie among this process's rows, and the lanes' own columns for
    them.
    """

    rows: Rows
    where: slice
    device: Any
    own: dict[str, Any]


class Source:
    """Rows that can be passed over.

    `n_rows` counts those of every process; `shape` is a few rows of X.
    """

    layout: Layout
    n_rows: int
    shape: Matrix
    data: Data | None = None
    # Where the user's own X is read in place: its first pass and that pass's result, to tell later
    # if it has changed.
    witness: list | None = None

    def windows(self, seed: int | None = None, at_least: int = 0) -> Iterator["Memory"]:
        """The rows, as much at a time as memory holds; mixed, if there is a seed."""
        raise NotImplementedError

    def sample(self, size: int) -> "Memory":
        """About `size` rows, spread over all of them."""
        raise NotImplementedError

    def without_columns(self) -> "Source":
        """The same rows for a model of the intercept alone."""
        raise NotImplementedError

    def for_lane(self, lane: np.ndarray) -> Self:
        """The same rows with the own columns of just this one lane."""
        return self

    def _local_total(self, kernel: Callable, lanes: Lanes, args: tuple, options: dict) -> Any:
        results = (
            result
            for window in self.windows()
            for result in window.run(kernel, lanes, args, options)
        )
        return functools.reduce(_add, results)

    def total(self, kernel: Callable, lanes: Lanes, *args: Any, **options: Any) -> Any:
        """One pass: the kernel's result for each lane, summed over all rows everywhere."""
        sums = self._local_total(kernel, lanes, args, options)
        if self.witness == [] and kernel is passes.sums:
            # The copy does not refer back to the list, so X is freed as soon as the fit is.
            replay = copy.copy(self)
            replay.witness = replay.data = None
            self.witness += [
                functools.partial(replay._local_total, kernel, lanes, args, options),
                np.array(sums["gradient"]),
            ]
        return self.layout.devices.meet(sums)

    def seal(self) -> bool:
        """Stop relying on memory that the user may change unnoticed.

        False means that this takes one more pass.
        """
        self.data = None
        return self.witness != []

    def check_unchanged(self) -> None:
        if self.witness and not np.array_equal(
            self.witness[0]()["gradient"], self.witness[1], equal_nan=True
        ):
            raise ValueError(
                "X has changed since the fit, which reads a large X in place rather than copying "
                "it. "
                "Ask for this statistic before changing X, or fit again."
            )

    def column(self, name: str) -> np.ndarray | None:
        """A per-row column as it was fitted, if there is one."""
        pieces = [
            (p.rows.columns.get(name), p.where) for window in self.windows() for p in window.pieces
        ]
        if pieces[0][0] is None:
            return None
        return np.concatenate([np.asarray(values)[: at.stop - at.start] for values, at in pieces])

    def each(self, kernel: Callable, lanes: Lanes, *args: Any, **options: Any) -> np.ndarray:
        """A per-row kernel's values for this process's rows, as (lanes, rows, …)."""
        parts = [
            np.asarray(values)[:, : piece.where.stop - piece.where.start]
            for window in self.windows()
            for piece, values in zip(
                window.pieces, window.run(kernel, lanes, args, options, False), strict=True
            )
        ]
        return np.concatenate(parts, axis=1)


def _add(first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: np.asarray(a) + np.asarray(b), first, second)


def _shards(data: Data, devices: tuple) -> list[tuple[Data, slice, Any]]:
    """The rows divided among devices: as they already lie, for an array that is sharded by rows."""
    x, n_rows = data.matrix.dense, data.matrix.n_rows
    if len(devices) == 1:
        return [(data, slice(0, n_rows), devices[0])]
    shards = {s.device: s for s in x.addressable_shards} if isinstance(x, jax.Array) else {}
    if set(shards) == set(devices) and all(
        s.data.shape == (n_rows // len(devices), x.shape[1]) for s in shards.values()
    ):
        bare, pieces = Data(replace(data.matrix, dense=None), data.columns), []
        for shard in sorted(shards.values(), key=lambda shard: shard.index[0].start):
            part = bare.take(shard.index[0])
            pieces.append(
                (
                    part._replace(matrix=replace(part.matrix, dense=shard.data)),
                    shard.index[0],
                    shard.device,
                )
            )
        return pieces
    edges = [n_rows * k // len(devices) for k in range(len(devices) + 1)]
    return [
        (data.take(at), at, d) for d, at in zip(devices, map(slice, edges, edges[1:]), strict=False)
    ]


class Memory(Source):
    """Rows that fit in the devices' memory, divided among them."""

    def __init__(
        self, data: Data, layout: Layout, n_rows: int | None = None, capacity: int | None = None
    ) -> None:
        self.data, self.layout, self.shape = data, layout, data.matrix
        self.n_rows = sum(layout.devices.gather(data.matrix.n_rows)) if n_rows is None else n_rows
        shards = _shards(data, layout.devices.local)
        row_length = None
        if layout.shuffles and len(layout.devices.all) > 1 and capacity is None:
            csr, most = data.matrix.indexed, max(part.matrix.n_rows for part, _, _ in shards)
            longest = int(np.diff(csr.indptr).max(initial=1)) if hasattr(csr, "indptr") else 0
            # One spare row makes each piece a copy, where one read in place would bring its own
            # alignment.
            capacity, row_length = np.max(
                layout.devices.gather([most + 1, longest]), axis=0
            ).tolist()
        self.pieces = [
            Piece(layout.rows(part, d, capacity, row_length), at, d, {}) for part, at, d in shards
        ]
        self.witness = (
            []
            if layout.devices.on_cpu and any(is_borrowed(part.matrix) for part, _, _ in shards)
            else None
        )

    def _changed(self, change: Callable[[Piece], Piece]) -> Self:
        other = copy.copy(self)
        other.pieces = [change(piece) for piece in self.pieces]
        return other

    def having(self, name: str, values: np.ndarray) -> Self:
        """The same rows with one more per-row column."""

        def add(piece: Piece) -> Piece:
            column = self.layout.column(
                name, values[piece.where], piece.rows.capacity, piece.device
            )
            return piece._replace(
                rows=replace(piece.rows, columns=piece.rows.columns | {name: column})
            )

        other = self._changed(add)
        other.data = self.data and self.data._replace(columns=self.data.columns | {name: values})
        return other

    def owning(self, own: dict[str, Any]) -> Self:
        """The same rows with columns, each (lanes, rows), that differ from lane to lane."""

        def add(piece: Piece) -> Piece:
            place = functools.partial(
                self.layout.column, capacity=piece.rows.capacity, device=piece.device, axis=1
            )
            return piece._replace(
                own={name: place(name, values[:, piece.where]) for name, values in own.items()}
            )

        other = self._changed(add)
        other.data = None
        return other

    def for_lane(self, lane: np.ndarray) -> Self:
        return self._changed(
            lambda piece: piece._replace(
                own={name: values[lane] for name, values in piece.own.items()}
            )
        )

    def without_columns(self) -> Self:
        design = Design((), None, True)
        other = self._changed(lambda piece: piece._replace(rows=replace(piece.rows, design=design)))
        other.data, other.shape, other.witness = None, Matrix(1), None
        other.layout = replace(
            self.layout, basis=Basis(np.zeros(1), np.ones(1)), intercept=True, own_column=False
        )
        return other

    def windows(self, seed: int | None = None, at_least: int = 0) -> Iterator["Memory"]:
        yield self

    def sample(self, size: int) -> "Memory":
        """The rows are gathered block by block, in each pass, which is quicker than copying them
        once.
        """
        by_column = any(
            getattr(part, "column_major", False) for part in self.pieces[0].rows.design.parts
        )

        def thinned(piece: Piece) -> Piece:
            held = piece.where.stop - piece.where.start
            rows = spread_rows(held, math.ceil(size * held / self.n_rows), 8 if by_column else 1)
            sample = padded(rows, bucket(len(rows)), np.int64, self.layout.target(piece.device))
            return piece._replace(
                rows=replace(piece.rows, sample=sample), where=slice(0, len(rows))
            )

        other = self._changed(thinned)
        other.data, other.n_rows, other.witness = None, min(size, self.n_rows), None
        return other

    def _launch(self, kernel: Callable, options: dict, rows: Rows, lanes: Lanes, *args: Any) -> Any:
        light = (
            rows.capacity * len(lanes.fold) < 2**15
            or rows.sample is not None
            or kernel is passes.survey
        )
        return run_kernel(
            kernel,
            tuple(sorted(options.items())),
            rows,
            lanes,
            *args,
            effort="some" if light else "full",
        )

    def compile_ahead(self, kernel: Callable, lanes: Lanes, *args: Any, **options: Any) -> None:
        """Start a pass over no rows on another core, so that its program is ready when it is
        wanted.
        """
        piece = self.pieces[0]
        task = replace(piece.rows, span=np.array([0, 0])), lanes._replace(own=piece.own)
        in_background(lambda: self._launch(kernel, options, *task, *args))

    def run(
        self, kernel: Callable, lanes: Lanes, args: tuple, options: dict, split: bool = True
    ) -> Iterator:
        """The kernel's result for each piece, or with `split` for each core's share of it."""
        if len(self.pieces) > 1:
            args = jax.tree.map(np.asarray, args)
        numbers = self.shape.n_dense + 4 * self.shape.entries_per_row + 8 * len(lanes.fold)
        # Products that are both wide and batched are large enough for XLA to share out among the
        # cores itself.
        split = (
            split
            and self.layout.devices.on_cpu
            and not (len(lanes.fold) >= 8 and self.shape.n_dense > 4096)
        )
        tasks = []
        for piece in self.pieces:
            n_rows = piece.where.stop - piece.where.start
            shares = min(
                CORES // len(self.pieces), int(n_rows * numbers // THREAD_WORK), n_rows // 256
            )
            shares = max(shares, 1) if split else 1
            spans = (np.array([k, k + 1]) * n_rows // shares for k in range(shares))
            tasks += [
                (replace(piece.rows, span=span), lanes._replace(own=piece.own)) for span in spans
            ]
        return concurrently(lambda task: self._launch(kernel, options, *task, *args), tasks)
