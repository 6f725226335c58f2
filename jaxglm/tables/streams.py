"""Recut, mix and read ahead in streams of tables."""

import queue
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

T = TypeVar("T")


def recut(tables: Iterator[pa.Table], sizes: Iterable[int]) -> Iterator[pa.Table]:
    """The same rows in tables of these sizes, until the rows run out."""
    held: list[pa.Table] = []
    for size in sizes:
        count = sum(map(len, held))
        while count < size and (table := next(tables, None)) is not None:
            held.append(table)
            count += len(table)
        if not count:
            return
        joined = pa.concat_tables(held)
        held = [joined.slice(size)] if size < count else []
        yield joined.slice(0, min(size, count))


def interleave(
    streams: Sequence[Iterator[pa.Table]], totals: Sequence[int], rows: int, rng: np.random.Generator
) -> Iterator[pa.Table]:
    """Shuffled tables of about `rows` rows, to which each stream gives in proportion to its total.

    So all streams run out together, and the end of a pass is as well mixed as its start.
    """
    rounds = -(-sum(totals) // rows)
    shares = np.diff(np.outer(totals, np.arange(rounds + 1)) // rounds)
    cut = [recut(stream, share[share > 0].tolist()) for stream, share in zip(streams, shares, strict=True)]
    for taken in shares.T:
        if pieces := [next(stream) for stream, share in zip(cut, taken, strict=True) if share]:
            yield pa.concat_tables(pieces).take(rng.permutation(taken.sum()))


def prefetch(iterator: Iterable[T], depth: int = 2) -> Generator[T, None, None]:
    """The same items, made in a background thread that stays at most `depth` ahead. Its errors are raised here."""
    if depth < 1:
        raise ValueError(f"depth must be at least 1, not {depth}.")
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(depth), threading.Event()

    def work(items: Iterator[T]) -> None:
        try:
            while room.acquire() and not stopped.is_set():
                ready.put((next(items), None))
            getattr(items, "close", lambda: None)()
        except BaseException as error:
            ready.put((None, error))

    worker = threading.Thread(target=work, args=(iter(iterator),), name="jaxglm-prefetch", daemon=True)
    worker.start()
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            room.release()
            yield item
    finally:
        stopped.set()
        room.release()
        worker.join(timeout=2)  # long enough to finish an item, without hanging on a stuck one
