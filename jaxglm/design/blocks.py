"""A few rows of X, and the products X·β, Xᵀr and XᵀWX over them.

Each kind of part has `width`, `array`, `squared`, `matvec`, `rmatvec` and `gram`. Coefficients and
residuals may carry a trailing axis, for a vector η.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def scale_rows(factor: Array, values: Array) -> Array:
    """Multiply along the leading axes."""
    return factor.reshape(factor.shape + (1,) * (values.ndim - factor.ndim)) * values


def symmetric(lower: list[list[Array]]) -> Array:
    """The matrix with these pieces on and below its diagonal."""
    count = range(len(lower))
    return jnp.block([[lower[i][j] if j <= i else lower[j][i].mT for j in count] for i in count])


@dataclass(frozen=True)
class DenseBlock:
    """Rows of a dense part.

    A column-major X stays `transposed`: turning it costs more than the products do.
    """

    values: Array
    transposed: bool = False

    @property
    def width(self) -> int:
        return self.values.shape[not self.transposed]

    def array(self) -> Array:
        return self.values.T if self.transposed else self.values

    def squared(self) -> Self:
        return replace(self, values=self.values**2)

    def matvec(self, coef: Array) -> Array:
        if self.width == 1:
            return self.values.reshape((-1,) + (1,) * (coef.ndim - 1)) * coef[0]
        return jnp.tensordot(self.values, coef, (int(not self.transposed), 0))

    def rmatvec(self, residual: Array) -> Array:
        if (
            self.width == 1 and jax.default_backend() != "cpu"
        ):  # a sum fuses with whatever makes the residuals
            return scale_rows(self.values.ravel(), residual).sum(axis=0, keepdims=True)
        if self.transposed:
            return jnp.tensordot(self.values, residual, 1)
        return jnp.moveaxis(jnp.tensordot(residual, self.values, (0, 0)), -1, 0)

    def gram(self, weights: Array, many: int) -> Array:
        """XᵀWX in the dtype of the weights.

        `many` is the number of weight vectors mapped over this call.
        """
        x = self.values.astype(weights.dtype)
        if many >= 2 * self.width:
            # All the Hessians are then one product of the weights with the rows' outer products.
            rows, columns = np.tril_indices(self.width)
            position = np.zeros((self.width, self.width), np.int32)
            position[rows, columns] = position[columns, rows] = np.arange(len(rows))
            x = x if self.transposed else x.T
            return ((x[rows] * x[columns]) @ weights)[position]
        # XLA has no symmetric product, so a wide one is cut into panels and only the lower ones are
        # formed.
        axis, count = int(not self.transposed), range(min(self.width // 200, 3) + 1)
        panels = jnp.array_split(x, len(count), axis)
        weighted = [panel * jnp.expand_dims(weights, axis) for panel in panels]
        return symmetric(
            [
                [jnp.tensordot(weighted[i], panels[j], (1 - axis,) * 2) for j in count[: i + 1]]
                for i in count
            ]
        )


@dataclass(frozen=True)
class IndexedBlock:
    """Rows of categorical codes or of a sparse matrix, as segments of k entries.

    An unused entry has column `width`. Without `values` each entry is 1; without `rows`, segment i
    is row i.
    """

    columns: Array
    values: Array | None
    rows: Array | None
    n_rows: int
    width: int
    dtype: Any

    def _entries(self, factor: Array) -> Array:
        return (
            factor if self.values is None else scale_rows(self.values.astype(factor.dtype), factor)
        )

    def array(self) -> Array:
        rows = jnp.arange(self.n_rows) if self.rows is None else self.rows
        entries = self._entries(jnp.ones(self.columns.shape, self.dtype))
        zeros = jnp.zeros((self.n_rows, self.width + 1), self.dtype)
        return zeros.at[rows[:, None], self.columns].add(entries, **_UNCHECKED)[:, :-1]

    def squared(self) -> Self:
        return self if self.values is None else replace(self, values=self.values**2)

    def matvec(self, coef: Array) -> Array:
        padded = jnp.concatenate([coef, jnp.zeros_like(coef[:1])])
        if (
            self.values is None and 1 < self.columns.shape[1] <= 8
        ):  # a few lookups fuse with their sum
            sums: Any = sum(
                padded.at[codes].get(**_UNCHECKED) for codes in jnp.unstack(self.columns, axis=1)
            )
        else:
            sums = self._entries(padded.at[self.columns].get(**_UNCHECKED)).sum(axis=1)
        if self.rows is None:
            return sums
        return (
            jnp.zeros((self.n_rows, *coef.shape[1:]), sums.dtype)
            .at[self.rows]
            .add(sums, **_UNCHECKED)
        )

    def rmatvec(self, residual: Array) -> Array:
        if self.rows is not None:
            residual = residual.at[self.rows].get(**_UNCHECKED)
        trailing = residual.shape[1:]
        entries = self._entries(jnp.broadcast_to(residual[:, None], self.columns.shape + trailing))
        return (
            jnp.zeros((self.width + 1, *trailing), residual.dtype)
            .at[self.columns]
            .add(entries, **_UNCHECKED)[:-1]
        )

    def _tabulate(self, other: Self, pairs: Any, weights: Array) -> Array:
        """The sum, over pairs of one entry from each part, of their weighted cross-tabulation."""
        shape, pairs = (self.width + 1, other.width + 1), jnp.asarray(pairs)
        columns = self.columns.T * shape[1], other.columns.T
        values = [
            (side, part.values.T)
            for side, part in enumerate((self, other))
            if part.values is not None
        ]

        def add(k: Array, table: Array) -> Array:
            entries = math.prod((rows[pairs[side, k]] for side, rows in values), start=weights)
            return table.at[columns[0][pairs[0, k]] + columns[1][pairs[1, k]]].add(
                entries, **_UNCHECKED
            )

        return lax.fori_loop(
            0, pairs.shape[1], add, jnp.zeros(math.prod(shape), self.dtype)
        ).reshape(shape)[:-1, :-1]

    def gram(self, weights: Array, many: int) -> Array:
        """Cross-tabulate each pair of entries in a row, unless a dense product is the quicker."""
        k = self.columns.shape[1]
        if self.rows is not None or self.width < 6 * k:
            return DenseBlock(self.array()).gram(weights, many)
        weights = weights.astype(self.dtype)
        half = (
            self._tabulate(self, np.triu_indices(k, 1), weights)
            if k > 1
            else jnp.zeros((1, 1), self.dtype)
        )
        return half + half.T + jnp.diag(self.squared().rmatvec(weights))

    def cross(self, other: Self, weights: Array) -> Array:
        pairs = np.indices((self.columns.shape[1], other.columns.shape[1])).reshape(2, -1)
        return self._tabulate(other, pairs, weights)

    def split_last(self, levels: int) -> tuple[Self, Self]:
        """The other categoricals, and the last one, which has the last `levels` columns."""
        rest, values = (
            self.width - levels,
            (None, None) if self.values is None else jnp.split(self.values, [-1], 1),
        )
        others = replace(
            self, columns=jnp.minimum(self.columns[:, :-1], rest), values=values[0], width=rest
        )
        return others, replace(
            self, columns=self.columns[:, -1:] - rest, values=values[1], width=levels
        )


Part = DenseBlock | IndexedBlock


@dataclass(frozen=True)
class Block:
    """Parts side by side.

    Results come part by part; `Design` joins them once they are summed over all blocks.
    """

    parts: tuple[Part, ...]

    def matvec(self, coefs: list[Array]) -> Array:
        first, *rest = (part.matvec(coef) for part, coef in zip(self.parts, coefs, strict=True))
        return sum(rest, first)

    def rmatvec(self, residual: Array) -> list[Array]:
        return [part.rmatvec(residual) for part in self.parts]

    def squared(self) -> Self:
        return replace(self, parts=tuple(part.squared() for part in self.parts))

    def gram(self, weights: Array, many: int, dtype: Any) -> list[list[Array]]:
        """The lower triangle of XᵀWX. Weights with two trailing axes give each piece two leading
        ones.

        The costly pieces, those of a part with itself, are formed in `dtype`.
        """
        if weights.ndim > 1:
            return jax.vmap(lambda one: self.gram(one, many * weights.shape[1], dtype), in_axes=1)(
                weights
            )

        def piece(a: Part, b: Part) -> Array:
            return (
                a.gram(weights.astype(dtype), many).astype(weights.dtype)
                if a is b
                else _cross(a, b, weights)
            )

        return [[piece(a, b) for b in self.parts[: i + 1]] for i, a in enumerate(self.parts)]

    def arrow(
        self, weights: Array, levels: int, many: int
    ) -> tuple[list[list[Array]], list[Array], Array]:
        """XᵀWX around the last categorical: the other columns' part, the border, and its own, which
        is diagonal.
        """
        assert isinstance(self.parts[-1], IndexedBlock)
        others, last = self.parts[-1].split_last(levels)
        rest = Block(self.parts[:-1] + (others,) * bool(others.width))
        border = [_cross(last, part, weights) for part in rest.parts]
        return rest.gram(weights, many, weights.dtype), border, last.squared().rmatvec(weights)


def _cross(a: Part, b: Part, weights: Array) -> Array:
    """AᵀWB."""
    if isinstance(a, IndexedBlock) and isinstance(b, IndexedBlock):
        return a.cross(b, weights)
    if isinstance(b, IndexedBlock) or (isinstance(a, DenseBlock) and a.width < b.width):
        return _cross(b, a, weights).T
    if (
        b.width == 1
    ):  # as a vector, the intercept's product with indicators is seen to be their diagonal again
        return a.rmatvec(weights * b.array()[:, 0])[:, None]
    return a.rmatvec(weights[:, None] * b.array())
