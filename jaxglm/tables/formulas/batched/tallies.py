"""Exact statistics of a column that comes a batch at a time.

A statistic is a generator. Each `yield` asks for one read of the data: it hands over tallies, and
gets back their totals.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

Summary = Sequence[Any]  # numbers and non-empty arrays; lists, if it came from another process

_EXHAUSTED = 1e-12  # a Lanczos step this much shorter than the others shows that no value is left


class Tally(NamedTuple):
    """How to summarise the values of a batch that lie in [low, high], and merge the summaries."""

    summarise: Callable[[np.ndarray], Summary]
    merge: Callable[[list[Summary]], Summary]
    low: float = -np.inf
    high: float = np.inf
    asker: int = 0  # which of the statistics that run `together` wants it

    def add(self, total: Summary | None, x: np.ndarray) -> Summary | None:
        """The total after one more batch. None stands for no values."""
        x = x[(x >= self.low) & (x <= self.high)]
        return self.total([total, self.summarise(x)]) if len(x) else total

    def total(self, summaries: list[Summary | None]) -> Summary | None:
        """The summary of all the values in these."""
        present = [summary for summary in summaries if summary is not None]
        return self.merge(present) if present else None


type Reads[T] = Generator[list[Tally], list[Any], T]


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
        totals = yield asked
        answers = {}
        for tally, total in zip(asked, totals, strict=True):
            answers.setdefault(tally.asker, []).append(total)


def extremes() -> Reads[tuple[float, float]]:
    """The least and the greatest value."""

    def summarise(x: np.ndarray) -> Summary:
        return x.min(), x.max()

    [(low, high)] = yield [Tally(summarise, lambda parts: summarise(np.array(parts)))]
    return float(low), float(high)


def mean_of(function: Callable[[np.ndarray], np.ndarray]) -> Reads[np.ndarray]:
    """The mean of each column of `function(x)`."""

    def merge(parts: list[Summary]) -> Summary:
        counts, sums = zip(*parts, strict=True)
        return sum(counts), np.sum(sums, axis=0)

    [(count, sums)] = yield [Tally(lambda x: (len(x), function(x).sum(axis=0)), merge)]
    return sums / count


def recurrence(degree: int) -> Reads[tuple[np.ndarray, np.ndarray]]:
    """The centres and squared norms of the data's monic orthogonal polynomials, from degree 0 up.

    The first are the mean, the count and the sum of squared deviations. Fewer come back if the
    values are too few. A batch shrinks to its Gauss quadrature: degree + 1 weighted points with the
    same moments, which are then pooled. That is stable where sums of powers are not.
    """

    def shrink(origin: float, points: np.ndarray, weights: np.ndarray) -> Summary:
        shift = np.average(points, weights=weights)
        shift = (origin + shift) - origin  # exactly what the new origin gains
        diagonal, beside = _lanczos(points - shift, weights, degree + 1)
        nodes, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside, -1))
        return origin + shift, nodes, weights.sum() * vectors[0] ** 2

    def summarise(x: np.ndarray) -> Summary:
        return shrink(x[0], x - x[0], np.ones(len(x)))

    def merge(parts: list[Summary]) -> Summary:
        common = parts[0][0]
        points = [(origin - common) + np.asarray(nodes) for origin, nodes, _ in parts]
        weights = [weights for _, _, weights in parts]
        return shrink(common, np.concatenate(points), np.concatenate(weights))

    [(origin, nodes, weights)] = yield [Tally(summarise, merge)]
    diagonal, beside = _lanczos(nodes, weights, degree + 1)
    return origin + diagonal, np.cumprod([np.rint(weights.sum()), *beside**2])


def _lanczos(points: np.ndarray, weights: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The Jacobi matrix of weighted points: its diagonal, and the entries beside it."""
    basis = [np.sqrt(weights / weights.sum())]
    diagonal = []
    beside: list[float] = []
    while True:
        step = points * basis[-1]
        diagonal.append(step @ basis[-1])
        before = float(np.linalg.norm(step))
        for vector in basis * 2:  # twice is enough to keep them orthogonal
            step -= (step @ vector) * vector
        norm = float(np.linalg.norm(step))
        if len(basis) == size or norm <= _EXHAUSTED * max([before, *beside]):
            return np.array(diagonal), np.array(beside)
        beside.append(norm)
        basis.append(step / norm)
