"""Rows that are read afresh on each pass, a batch at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np

from jaxglm.design.basis import Basis
from jaxglm.design.matrix import Matrix
from jaxglm.design.placement import bucket
from jaxglm.objective.layout import Data, Layout
from jaxglm.objective.sources import Memory, Source, spread_rows

Batches = Callable[[int | None, int], Iterator[Data]]


@dataclass
class Stream(Source):
    """Rows that are read afresh on each pass.

    `kept` is a sample of them, and `largest` the rows in a full batch.
    """

    batches: Batches
    layout: Layout
    n_rows: int
    kept: Data
    largest: int
    overlap: Callable[[Iterator], Iterator]
    witness: list | None = None

    def __post_init__(self) -> None:
        self.shape = self.kept.matrix

    def window(self, data: Data, at_least: int) -> Memory:
        """Every batch gets the same shape, and so the same compiled programs."""
        capacity = bucket(-(-max(self.largest, at_least) // len(self.layout.devices.local)))
        with jax.enable_x64(True):
            return Memory(data, self.layout, data.matrix.n_rows, capacity)

    def windows(self, seed: int | None = None, at_least: int = 0) -> Iterator[Memory]:
        batches = _at_least_one(self.batches(seed, at_least), self.kept.take(slice(0)))
        return self.overlap(self.window(data, at_least) for data in batches)

    def sample(self, size: int) -> Memory:
        here = self.kept.matrix.n_rows
        share = size * here / sum(self.layout.devices.gather(here))
        return Memory(self.kept.take(spread_rows(here, math.ceil(share))), self.layout)

    def _changed(self, change: Callable[[Data], Data]) -> Self:
        return replace(
            self, batches=lambda *how: map(change, self.batches(*how)), kept=change(self.kept)
        )

    def having(self, name: str, compute: Callable[[Data], np.ndarray]) -> Self:
        """The same rows with one more column, computed from each batch.

        Its column "row" numbers the rows.
        """
        return self._changed(
            lambda data: data._replace(columns=data.columns | {name: compute(data)})
        )

    def without_columns(self) -> Self:
        other = self._changed(lambda data: data._replace(matrix=Matrix(data.matrix.n_rows)))
        return replace(
            other,
            witness=None,
            layout=replace(self.layout, basis=Basis(np.zeros(1), np.ones(1)), intercept=True),
        )


def _at_least_one(batches: Iterator[Data], empty: Data) -> Iterator[Data]:
    """A process with no rows must still add its zeros to the others' sums."""
    yield next(batches, empty)
    yield from batches
