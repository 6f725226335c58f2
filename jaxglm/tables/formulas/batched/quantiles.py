"""Exact quantiles of a column that comes a batch at a time, which are the knots of splines."""

from collections.abc import Sequence

import numpy as np

from jaxglm.tables.formulas.batched.tallies import Reads, Summary, Tally, together

BINS = 2**16  # in a histogram
DISTINCT = 2**21  # distinct values that are held at once
MAX_READS = 32  # that counting the distinct values may take

_MARK_STRIDE = 1024  # distinct values from one mark to the next
_SIGN_BIT = 63
_NO_VALUE = "no value lies within its bounds"


def quantiles(shares: np.ndarray, low: float, high: float) -> Reads[np.ndarray]:
    """NumPy's quantiles of the values in [low, high]: one read if few differ, else usually two."""
    [histogram] = yield [_histogram(low, high)]
    if histogram is None:
        raise ValueError(_NO_VALUE)
    _, _, counts = histogram
    positions = shares * (int(counts.sum()) - 1)
    ranks = _ranks_around(positions)
    values = yield from together(*(_select(histogram, rank, low, high) for rank in ranks))
    return np.interp(positions, ranks, values)


def _ranks_around(positions: np.ndarray) -> list[int]:
    return sorted({int(rank) for rank in (*np.floor(positions), *np.ceil(positions))})


def _flip(bits: np.ndarray) -> np.ndarray:
    """Map the bits of floats to integers in the same order, or back."""
    return bits ^ ((bits >> _SIGN_BIT) & np.iinfo(np.int64).max)


def _histogram(low: float, high: float) -> Tally:
    """Counts by leading bits, as (bits dropped, keys, counts). It drops as few as fit in `BINS`."""

    def coarsen(shift: int, keys: np.ndarray, counts: np.ndarray) -> Summary:
        if len(keys) > BINS:
            changes = (keys[1:] ^ keys[:-1]).view(np.uint64)
            more = int(np.partition(changes, -BINS)[-BINS]).bit_length()
            shift += more
            keys = keys >> more
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        return shift, keys[starts], np.add.reduceat(counts, starts)

    def summarise(x: np.ndarray) -> Summary:
        keys = _flip((x + 0.0).view(np.int64))  # -0.0 + 0.0 is 0.0
        return coarsen(0, np.sort(keys), np.ones(len(x), np.int64))

    def merge(parts: list[Summary]) -> Summary:
        common = max(shift for shift, _, _ in parts)
        keys = np.concatenate([np.asarray(keys) >> (common - shift) for shift, keys, _ in parts])
        counts = np.concatenate([counts for _, _, counts in parts])
        order = np.argsort(keys, kind="stable")
        return coarsen(common, keys[order], counts[order])

    return Tally(summarise, merge, low, high)


def _select(histogram: Summary, rank: int, low: float, high: float) -> Reads[float]:
    """The value of this rank, by looking into its bin until that holds only one value."""
    while True:
        shift, keys, counts = histogram
        place = np.searchsorted(np.cumsum(counts), rank, side="right")
        first = int(keys[place]) << shift
        last = first + (1 << shift) - 1
        start, end = _flip(np.array([first, last])).view(np.float64)
        if shift == 0:
            return float(start)
        rank -= counts[:place].sum()
        low = np.fmax(low, start)
        high = np.fmin(high, end)
        [histogram] = yield [_histogram(low, high)]


def _least_distinct(low: float, high: float, limit: int) -> Tally:
    def merge(parts: list[Summary]) -> Summary:
        values = np.concatenate([part[0] for part in parts])
        return (np.unique(values)[:limit].copy(),)

    return Tally(lambda x: (x,), merge, low, high)


def distinct_quantiles(shares: np.ndarray, low: float, high: float) -> Reads[np.ndarray]:
    """NumPy's quantiles of the distinct values in [low, high].

    Counting them takes a read for every `DISTINCT` of them. Marks left on the way let one more read
    find the ranks.
    """
    stride = min(_MARK_STRIDE, DISTINCT)
    marks: list[float] = []
    count = 0
    while True:
        [found] = yield [_least_distinct(low, high, DISTINCT + 1)]
        if found is None:
            raise ValueError(_NO_VALUE)
        values = found[0][:DISTINCT]
        count += len(values)
        marks += values[::stride].tolist()
        if len(found[0]) <= DISTINCT:
            break
        if count >= MAX_READS * DISTINCT:
            raise ValueError(
                f"it has over {count:,} distinct values. Give its `knots`, round the column, or "
                "use bs"
            )
        low = found[0][-1]
    positions = shares * (count - 1)
    ranks = _ranks_around(positions)
    if count <= DISTINCT:
        return np.interp(positions, ranks, values[ranks])
    chosen = yield from _select_distinct(ranks, [*marks, high], stride)
    return np.interp(positions, ranks, chosen)


def _select_distinct(ranks: list[int], marks: Sequence[float], stride: int) -> Reads[list[float]]:
    """The distinct values of these ranks, given a mark at every `stride` of them and at the end."""
    runs = yield [
        _least_distinct(marks[rank // stride], marks[rank // stride + 1], stride) for rank in ranks
    ]
    return [run[0][rank % stride] for rank, run in zip(ranks, runs, strict=True)]
