"""Exact statistics of a column that comes a batch at a time, in memory that does not grow with the rows.

A statistic is a generator. Each `yield` asks for one read of the data: it hands over tallies, and gets their totals.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

BINS = 2**16  # in a histogram
DISTINCT = 2**21  # distinct values that are held at once
MAX_SWEEPS = 32  # reads that counting the distinct values may take

Summary = Sequence[
    Any
]  # of numbers and non-empty arrays; lists, once it has come from another process
T = TypeVar("T")


class Tally(NamedTuple):
    """How to summarise the values of a batch that lie in [low, high], and how to merge summaries."""

    summarise: Callable[[np.ndarray], Summary]
    merge: Callable[[list[Summary]], Summary]
    low: float = -np.inf
    high: float = np.inf
    asker: int = 0  # which of the statistics that run `together` wants it

    def add(self, total: Summary | None, x: np.ndarray) -> Summary | None:
        x = x[(x >= self.low) & (x <= self.high)]
        return self.total([total, self.summarise(x)]) if len(x) else total

    def total(self, summaries: list[Summary | None]) -> Summary | None:
        present = [summary for summary in summaries if summary is not None]
        return self.merge(present) if present else None


Reads = Generator[list[Tally], list[Any], T]


def together(*statistics: Reads[Any]) -> Reads[list[Any]]:
    """Several statistics, sharing their reads."""
    results: list[Any] = [None] * len(statistics)
    answers: dict[int, Any] = dict.fromkeys(range(len(statistics)))
    while True:
        asked: list[Tally] = []
        for place, answer in answers.items():
            try:
                asked += [tally._replace(asker=place) for tally in statistics[place].send(answer)]
            except StopIteration as stop:
                results[place] = stop.value
        if not asked:
            return results
        answers = {}
        for tally, total in zip(asked, (yield asked), strict=True):
            answers.setdefault(tally.asker, []).append(total)


def _joined(summaries: list[Summary], part: int) -> np.ndarray:
    return np.concatenate([np.atleast_1d(summary[part]) for summary in summaries])


def extremes() -> Reads[tuple[float, float]]:
    """The least and the greatest value."""
    [(low, high)] = yield [
        Tally(lambda x: (x.min(), x.max()), lambda s: (_joined(s, 0).min(), _joined(s, 1).max()))
    ]
    return float(low), float(high)


def mean_of(function: Callable[[np.ndarray], np.ndarray]) -> Reads[np.ndarray]:
    """The mean of each column of `function(x)`."""
    [(count, sums)] = yield [
        Tally(
            lambda x: (len(x), function(x).sum(0)),
            lambda s: (_joined(s, 0).sum(), np.sum([p[1] for p in s], 0)),
        )
    ]
    return sums / count


def recurrence(degree: int) -> Reads[tuple[np.ndarray, np.ndarray]]:
    """The centres and squared norms of the data's monic orthogonal polynomials, from degree 0 up, in one read.

    The first are the mean, the count and the sum of squared deviations. Fewer come back if the values are too few.
    A batch shrinks to its Gauss quadrature: degree + 1 weighted points with the same moments, which are then pooled.
    That is stable where sums of powers are not.
    """

    def shrink(origin: float, points: np.ndarray, weights: np.ndarray) -> Summary:
        shift = np.average(points, weights=weights)
        shift = (origin + shift) - origin  # exactly what the new origin gains
        diagonal, beside = _lanczos(points - shift, weights, degree + 1)
        nodes, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside, -1))
        return origin + shift, nodes, weights.sum() * vectors[0] ** 2

    def merge(parts: list[Summary]) -> Summary:
        origin = parts[0][0]
        return shrink(
            origin,
            np.concatenate([(p[0] - origin) + np.asarray(p[1]) for p in parts]),
            _joined(parts, 2),
        )

    [(origin, nodes, weights)] = yield [
        Tally(lambda x: shrink(x[0], x - x[0], np.ones(len(x))), merge)
    ]
    diagonal, beside = _lanczos(nodes, weights, degree + 1)
    return origin + diagonal, np.cumprod([np.rint(weights.sum()), *beside**2])


def _lanczos(points: np.ndarray, weights: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The Jacobi matrix of weighted points: its diagonal, and the entries beside it."""
    basis, diagonal = [np.sqrt(weights / weights.sum())], []
    beside: list[Any] = []
    while True:
        step = points * basis[-1]
        diagonal.append(step @ basis[-1])
        before = np.linalg.norm(step)
        for vector in basis * 2:  # twice is enough to keep them orthogonal
            step -= (step @ vector) * vector
        norm = np.linalg.norm(step)
        if len(basis) == size or norm <= 1e-12 * max([before, *beside]):
            return np.array(diagonal), np.array(beside)
        beside.append(norm)
        basis.append(step / norm)


def _flip(bits: np.ndarray) -> np.ndarray:
    """Map the bits of floats to integers in the same order, or back."""
    return bits ^ ((bits >> 63) & np.int64(2**63 - 1))


def _histogram(low: float, high: float) -> Tally:
    """Counts by leading bits, of which it drops as few as will fit in `BINS`. With none dropped it is exact."""

    def coarsen(shift: int, keys: np.ndarray, counts: np.ndarray) -> Summary:
        if len(keys) > BINS:
            changes = (keys[1:] ^ keys[:-1]).view(np.uint64)
            more = int(np.partition(changes, -BINS)[-BINS]).bit_length()
            shift, keys = shift + more, keys >> more
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        return shift, keys[starts], np.add.reduceat(counts, starts)

    def merge(parts: list[Summary]) -> Summary:
        shift = max(part[0] for part in parts)
        keys = np.concatenate([np.asarray(part[1]) >> (shift - part[0]) for part in parts])
        order = np.argsort(keys, kind="stable")
        return coarsen(shift, keys[order], _joined(parts, 2)[order])

    def summarise(x: np.ndarray) -> Summary:
        return coarsen(
            0, np.sort(_flip((x + 0.0).view(np.int64))), np.ones(len(x), np.int64)
        )  # -0.0 + 0.0 is 0.0

    return Tally(summarise, merge, low, high)


def _neighbours(count: int, shares: np.ndarray) -> tuple[list[int], Callable[[Any], np.ndarray]]:
    """The ranks on either side of each quantile, and how to get the quantiles from the values at those ranks."""
    exact = shares * (count - 1)
    ranks = sorted({int(rank) for rank in (*np.floor(exact), *np.ceil(exact))})
    return ranks, lambda values: np.interp(exact, ranks, values)


def quantiles(shares: np.ndarray, low: float, high: float) -> Reads[np.ndarray]:
    """NumPy's quantiles of the values in [low, high]: one read if few are distinct, and otherwise usually two."""
    [histogram] = yield [_histogram(low, high)]
    if histogram is None:
        raise ValueError("no value lies within its bounds")
    ranks, interpolate = _neighbours(int(histogram[2].sum()), shares)
    return interpolate(
        (yield from together(*(_select(histogram, rank, low, high) for rank in ranks)))
    )


def _select(histogram: Summary, rank: int, low: float, high: float) -> Reads[float]:
    """The value of this rank, by looking into its bin until that holds only one value."""
    while True:
        shift, keys, counts = histogram
        place = np.searchsorted(np.cumsum(counts), rank, side="right")
        first = int(keys[place]) << shift
        start, end = _flip(np.array([first, first + (1 << shift) - 1])).view(np.float64)
        if shift == 0:
            return float(start)
        rank, low, high = rank - counts[:place].sum(), np.fmax(low, start), np.fmin(high, end)
        [histogram] = yield [_histogram(low, high)]


def _least_distinct(low: float, high: float, limit: int) -> Tally:
    def merge(parts: list[Summary]) -> Summary:
        return (np.unique(_joined(parts, 0))[:limit].copy(),)

    return Tally(lambda x: (x,), merge, low, high)


def distinct_quantiles(shares: np.ndarray, low: float, high: float) -> Reads[np.ndarray]:
    """NumPy's quantiles of the distinct values in [low, high].

    Counting them exactly takes a read for every `DISTINCT` of them. Marks left on the way let one more find the ranks.
    """
    stride = min(1024, DISTINCT)
    marks: list[float] = []
    count, start = 0, low
    while True:
        [found] = yield [_least_distinct(start, high, DISTINCT + 1)]
        if found is None:
            raise ValueError("no value lies within its bounds")
        values = found[0][:DISTINCT]
        count += len(values)
        marks += values[::stride].tolist()
        if len(found[0]) <= DISTINCT:
            break
        if count >= MAX_SWEEPS * DISTINCT:
            raise ValueError(
                f"it has over {count:,} distinct values. Give its `knots`, round the column, or use bs"
            )
        start = found[0][-1]
    ranks, interpolate = _neighbours(count, shares)
    if count <= DISTINCT:
        return interpolate(values[ranks])
    ends = [*marks[1:], high]
    runs = yield [
        _least_distinct(marks[rank // stride], ends[rank // stride], stride) for rank in ranks
    ]
    return interpolate([run[0][rank % stride] for rank, run in zip(ranks, runs, strict=True)])
