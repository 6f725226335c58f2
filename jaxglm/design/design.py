"""X on a device: stored parts that hand out blocks of rows."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxglm.design.blocks import Block, DenseBlock, IndexedBlock, Part, symmetric


def static(default: Any = None) -> Any:
    """A dataclass field that is part of the compiled program rather than an input to it."""
    return field(default=default, metadata={"static": True})


class Run(NamedTuple):
    """Consecutive rows. Other rows are chosen by an array of their indices."""

    start: Array | int
    size: int


def choose(values: Array, rows: Run | Array, axis: int = 0) -> Array:
    if isinstance(rows, Run):
        return lax.dynamic_slice_in_dim(
            values, rows.start, rows.size, axis, allow_negative_indices=False
        )
    return jnp.take(values, rows, axis, mode="clip")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense:
    """A dense part, centred and scaled as each block is read.

    `values` is the matrix (its transpose if `column_major`), or a flat buffer in which that starts
    at `lead`.
    """

    values: Array
    center: Array
    inverse_scale: Array
    n_rows: int = static()
    column_major: bool = static(False)
    lead: int | None = static()

    @property
    def width(self) -> int:
        return len(self.center)

    def block(self, rows: Run | Array, dtype: Any) -> DenseBlock:
        x = (
            choose(self.values, rows, int(self.column_major))
            if self.lead is None
            else self._from_flat(rows, self.lead)
        )
        shape = (-1, 1) if self.column_major else (1, -1)
        x = (x.astype(self.center.dtype) - self.center.reshape(shape)) * self.inverse_scale.reshape(
            shape
        )
        return DenseBlock(x.astype(dtype), self.column_major)

    def _from_flat(self, rows: Run | Array, lead: int) -> Array:
        def windows(starts: Array, size: int) -> Array:
            return jax.vmap(lambda start: choose(self.values, Run(lead + start, size)))(starts)

        columns = jnp.arange(self.width) * self.n_rows
        if not isinstance(rows, Run):
            if self.column_major:
                return choose(self.values, lead + columns[:, None] + rows)
            return windows(rows.astype(columns.dtype) * self.width, self.width)
        if self.column_major:
            return windows(columns + rows.start, rows.size)
        return choose(
            self.values, Run(lead + rows.start * self.width, rows.size * self.width)
        ).reshape(rows.size, -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Indexed:
    """Categorical codes or a sparse matrix: see `IndexedBlock`.

    Where rows differ much in length, row i holds segments `starts[i]` up to `starts[i + 1]`. No row
    holds more than `longest`, and no `run_rows` consecutive rows hold more than `run_segments`.
    """

    columns: Array
    values: Array | None = None
    rows: Array | None = None
    starts: Array | None = None
    width: int = static()
    longest: int = static(1)
    run_rows: int | None = static()
    run_segments: int = static(0)
    last_factor: int = static(0)  # see `Codes`

    def block(self, rows: Run | Array, dtype: Any) -> IndexedBlock:
        if self.rows is None:
            segments, owners, columns = rows, None, choose(self.columns, rows)
        else:
            segments, owners, used = self._segments(rows)
            columns = jnp.where(used[:, None], choose(self.columns, segments), self.width)
            owners = jnp.clip(owners, 0, rows.size - 1)
        values = None if self.values is None else choose(self.values, segments).astype(dtype)
        return IndexedBlock(columns, values, owners, rows.size, self.width, dtype)

    def _segments(self, rows: Run | Array) -> tuple[Any, Any, Any]:
        """Which segments to read, the row within the block that each belongs to, and whether it
        belongs at all.
        """
        assert self.rows is not None and self.starts is not None
        if isinstance(rows, Run):
            segments = Run(
                self.starts[rows.start], min(self.run_segments, rows.size * self.longest)
            )
            owners = choose(self.rows, segments) - rows.start
            return segments, owners, (owners >= 0) & (owners < rows.size)
        counts = self.starts[rows + 1] - self.starts[rows]
        ends, slots = jnp.cumsum(counts), jnp.arange(min(rows.size * self.longest, len(self.rows)))
        owners = jnp.repeat(jnp.arange(rows.size), counts, total_repeat_length=len(slots))
        return (self.starts[rows + 1] - ends)[owners] + slots, owners, slots < ends[-1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Design:
    """An intercept, then stored parts, then any column that belongs to one fit of a batch.

    Coefficients go in and results come out in the user's order: stored column i is the user's
    column `order[i]`.
    """

    parts: tuple[Dense | Indexed, ...]
    order: Any = None
    intercept: bool = static(True)
    own_column: bool = static(False)

    @property
    def widths(self) -> list[int]:
        return [1] * self.intercept + [part.width for part in self.parts] + [1] * self.own_column

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def last_factor(self) -> int:
        return getattr(self.parts[-1], "last_factor", 0)

    def block(self, rows: Run | Array, dtype: Any, own_column: Array | None = None) -> Block:
        parts: list[Part] = [DenseBlock(jnp.ones((rows.size, 1), dtype))] if self.intercept else []
        parts += [part.block(rows, dtype) for part in self.parts]
        if self.own_column and own_column is not None:
            parts.append(DenseBlock(own_column[:, None]))
        return Block(tuple(parts))

    def split(self, coef: Array) -> list[Array]:
        return jnp.split(
            coef if self.order is None else coef[self.order], np.cumsum(self.widths)[:-1]
        )

    def join(self, pieces: list[Array], axis: int = 0) -> Array:
        return self._to_user_order(jnp.concatenate(pieces, axis), axis)

    def join_gram(self, lower: list[list[Array]]) -> Array:
        """The matrix that `Block.gram` gave in pieces.

        For a vector η, coefficient (j, k) is at j·K + k.
        """
        gram = self._to_user_order(self._to_user_order(symmetric(lower), -1), -2)
        return (
            gram
            if gram.ndim == 2
            else gram.transpose(2, 0, 3, 1).reshape(len(gram) * self.width, -1)
        )

    def _to_user_order(self, values: Array, axis: int) -> Array:
        if self.order is None:
            return values
        return jnp.take(
            values,
            jnp.zeros_like(self.order).at[self.order].set(jnp.arange(self.width, dtype="i4")),
            axis,
        )
