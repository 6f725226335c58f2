"""The loss of one fit over rows on one device, and the loop over their blocks."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxglm.compiling import program
from jaxglm.design.blocks import Block, scale_rows
from jaxglm.design.design import Design, Run, choose, static
from jaxglm.families import Likelihood
from jaxglm.objective.blocking import CACHE_BYTES, block_rows
from jaxglm.objective.lanes import Lanes, over_lanes

UNUSED, TRAINING, HELD_OUT = range(3)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """Rows `span[0]` up to `span[1]` of a design and its per-row `columns`; all of them without a
    span.

    The columns are y, and any of weights, repeats, offset, clusters and folds. Folds are a label
    per row, or a role per row and fold. With a `sample` of row numbers, the span counts along that.
    """

    design: Design
    columns: dict[str, Array]
    span: Any = None
    capacity: int = static()
    dtype: Any = static()
    block_bytes: int = static(CACHE_BYTES)
    sample: Any = None


class Batch(NamedTuple):
    """One block of rows, as a lane sees it. A row that does not count has weight 0."""

    x: Block
    columns: dict[str, Array]
    weights: Array

    @property
    def y(self) -> Array:
        return self.columns["y"]

    def predictor(self, coefs: list[Array]) -> Array:
        z = self.x.matvec(coefs)
        if "offset" not in self.columns:
            return z
        offset = self.columns["offset"]
        return z + offset.reshape(offset.shape + (1,) * (z.ndim - offset.ndim))

    def weigh(self, values: Array) -> Array:
        """Weight times value, and 0 for a row that does not count even where its value has
        overflowed.
        """
        counts = (self.weights != 0).reshape((-1,) + (1,) * (values.ndim - 1))
        return jnp.where(counts, scale_rows(self.weights, values), 0)


@dataclass(frozen=True)
class Objective:
    """What a pass is written against. `width` is the number of lanes that run beside this one."""

    rows: Rows
    lane: Lanes
    width: int = 1

    @functools.cached_property
    def likelihood(self) -> Likelihood:
        return self.lane.likelihood.value.with_params(self.lane.params)

    @property
    def design(self) -> Design:
        return self.rows.design

    def split(self, coef: Array) -> list[Array]:
        """Flat coefficients, part by part."""
        return self.design.split(coef.reshape(self.design.width, *self.likelihood.shape))

    def batch(self, rows: Run | Array, counts: Array, role: int = TRAINING) -> Batch:
        columns = {
            name: choose(values, rows)
            for name, values in (self.rows.columns | self.lane.own).items()
        }
        if (folds := columns.get("folds")) is not None:
            fold = self.lane.fold
            if folds.ndim == 1:
                counts &= ((folds == fold) & (fold >= 0)) == (role == HELD_OUT)
            else:
                counts &= jnp.where(fold >= 0, folds[:, fold], TRAINING) == role
        weights = jnp.where(counts, columns.get("weights", 1), 0).astype(self.rows.dtype)
        return Batch(
            self.design.block(rows, self.rows.dtype, columns.get("column")), columns, weights
        )

    def block_rows(self, outputs: int = 1, gram: bool = False) -> int:
        """How many rows a block has, when each row yields `outputs` numbers per lane and class."""
        classes = math.prod(self.likelihood.shape)
        return block_rows(
            self.design,
            self._length,
            self.rows.block_bytes,
            self.width * classes,
            outputs,
            gram * classes,
        )

    def whole(self) -> Batch:
        """All the rows as one block."""
        return self._block(jnp.zeros((), int), self._length)[1]

    def _block(self, number: Array, size: int, role: int = TRAINING) -> tuple[Array, Batch, Array]:
        """A block's first row, its batch, and which of its rows are new: the last block may reach
        back.
        """
        first, stop = self._span
        begin = first + number * size
        start = jnp.minimum(begin, self._length - size)
        index = start + jnp.arange(size)
        new = (index >= begin) & (index < stop)
        rows = (
            Run(start, size)
            if self.rows.sample is None
            else choose(self.rows.sample, Run(start, size))
        )
        return start, self.batch(rows, new, role), new

    @property
    def _length(self) -> int:
        return self.rows.capacity if self.rows.sample is None else len(self.rows.sample)

    @property
    def _span(self) -> Any:
        return (
            (0, self.rows.capacity)
            if self.rows.span is None
            else (self.rows.span[0], self.rows.span[1])
        )

    def _loop(self, body: Callable[[Array, Any], Any], initial: Any, size: int) -> Any:
        first, stop = self._span
        return lax.fori_loop(
            0,
            (stop - first + size - 1) // size,
            lambda k, so_far: body(k.astype(int), so_far),
            initial,
        )

    def fold(self, add: Callable[[Any, Batch], Any], initial: Any, size: int) -> Any:
        return self._loop(
            lambda number, so_far: add(so_far, self._block(number, size)[1]), initial, size
        )

    def total(
        self, function: Callable[[Batch], Any], size: int | None = None, role: int = TRAINING
    ) -> Any:
        """The sum of a function over all blocks."""
        size = size or self.block_rows()
        term = jax.jit(
            lambda number: function(self._block(number, size, role)[1]), inline=True
        )  # traced only once
        zeros = jax.tree.map(jnp.zeros_like, term.eval_shape(jnp.zeros((), int)))
        return self._loop(
            lambda number, sums: jax.tree.map(jnp.add, sums, term(number)), zeros, size
        )

    def each(self, function: Callable[[Batch], Array], size: int) -> Array:
        """A function's value for every stored row."""
        shape = jax.eval_shape(lambda: function(self._block(jnp.zeros((), int), size)[1]))

        def fill(number: Array, values: Array) -> Array:
            start, batch, new = self._block(number, size)
            new, old = (
                new.reshape((-1,) + (1,) * (shape.ndim - 1)),
                choose(values, Run(start, size)),
            )
            return lax.dynamic_update_slice_in_dim(
                values, jnp.where(new, function(batch), old), start, 0
            )

        return self._loop(
            fill, jnp.zeros((self.rows.capacity, *shape.shape[1:]), shape.dtype), size
        )


@program(0, 1)
def run_kernel(kernel: Callable, options: tuple, rows: Rows, lanes: Lanes, *args: Any) -> Any:
    """`kernel(objective, *args, **options)` for each lane.

    This is the one compiled entry to the data.
    """
    width = len(lanes.fold)

    def one(lane: Lanes, *args: Any) -> Any:
        return kernel(Objective(rows, lane, width), *args, **dict(options))

    return over_lanes(one, width, lanes, *args)
