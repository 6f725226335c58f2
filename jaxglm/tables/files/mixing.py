"""Recut and mix streams of tables."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa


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
    streams: Sequence[Iterator[pa.Table]],
    totals: Sequence[int],
    rows: int,
    rng: np.random.Generator,
) -> Iterator[pa.Table]:
    """Shuffled tables of about `rows` rows, to which each stream gives in proportion to its size.

    So all streams run out together, and the end of a pass is as well mixed as its start.
    """
    rounds = math.ceil(sum(totals) / rows)
    shares = np.diff(np.outer(totals, np.arange(rounds + 1)) // rounds)
    cut = [
        recut(stream, share[share > 0].tolist())
        for stream, share in zip(streams, shares, strict=True)
    ]
    for taken in shares.T:
        if pieces := [next(stream) for stream, share in zip(cut, taken, strict=True) if share]:
            yield pa.concat_tables(pieces).take(rng.permutation(taken.sum()))
