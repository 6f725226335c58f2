"""A few rows of X, and the products X·β, Xᵀr and XᵀWX over them.

Each kind of part has `width`, `array`, `squared`, `matvec`, `rmatvec` and `gram`. Coefficients and residuals may carry
a trailing axis, for a vector η.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def scale_rows(factor: Array, values: Array) -> Array:
    """Multiply along the leading axes."""
    return factor.reshape(factor.shape + (1,) * (values.ndim - factor.ndim)) * values


@dataclass(frozen=True)
class DenseBlock:
    """Rows of a dense part. A column-major X stays `transposed`: turning it costs more than the products do."""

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
        if self.transposed:
            return jnp.tensordot(self.values, residual, 1)
        return jnp.moveaxis(jnp.tensordot(residual, self.values, (0, 0)), -1, 0)

    def gram(self, weights: Array, many: int) -> Array:
        """XᵀWX in the dtype of the weights. `many` is the number of weight vectors mapped over this call."""
        x = self.values.astype(weights.dtype)
        if many >= 2 * self.width:
            # All the Hessians are then one product of the weights with the rows' outer products.
            rows, columns = np.tril_indices(self.width)
            position = np.zeros((self.width, self.width), np.int32)
            position[rows, columns] = position[columns, rows] = np.arange(len(rows))
            x = x if self.transposed else x.T
            return ((x[rows] * x[columns]) @ weights)[position]
        return (x * weights) @ x.T if self.transposed else (x * weights[:, None]).T @ x


@dataclass(frozen=True)
class IndexedBlock:
    """Rows of categorical codes or of a sparse matrix, as segments of k entries.

    An unused entry has column `width`. Without `values` each entry is 1; without `rows`, segment i is row i.
    """

    columns: Array
    values: Array | None
    rows: Array | None
    n_rows: int
    width: int
    dtype: Any

    def _entries(self, factor: Array) -> Array:
        return factor if self.values is None else scale_rows(self.values.astype(factor.dtype), factor)

    def array(self) -> Array:
        rows = jnp.arange(self.n_rows) if self.rows is None else self.rows
        entries = self._entries(jnp.ones(self.columns.shape, self.dtype))
        zeros = jnp.zeros((self.n_rows, self.width + 1), self.dtype)
        return zeros.at[rows[:, None], self.columns].add(entries, **_UNCHECKED)[:, :-1]

    def squared(self) -> Self:
        return self if self.values is None else replace(self, values=self.values**2)

    def matvec(self, coef: Array) -> Array:
        padded = jnp.concatenate([coef, jnp.zeros_like(coef[:1])])
        sums = self._entries(padded.at[self.columns].get(**_UNCHECKED)).sum(axis=1)
        if self.rows is None:
            return sums
        return jnp.zeros((self.n_rows, *coef.shape[1:]), sums.dtype).at[self.rows].add(sums, **_UNCHECKED)

    def rmatvec(self, residual: Array) -> Array:
        if self.rows is not None:
            residual = residual.at[self.rows].get(**_UNCHECKED)
        trailing = residual.shape[1:]
        entries = self._entries(jnp.broadcast_to(residual[:, None], self.columns.shape + trailing))
        return jnp.zeros((self.width + 1, *trailing), residual.dtype).at[self.columns].add(entries, **_UNCHECKED)[:-1]

    def gram(self, weights: Array, many: int) -> Array:
        """Cross-tabulate each pair of entries in a row, unless a dense product is the quicker."""
        k = self.columns.shape[1]
        if self.rows is not None or self.width < 6 * k:
            return DenseBlock(self.array()).gram(weights, many)
        first, second = np.triu_indices(k)
        weights = weights.astype(self.dtype)
        entries = weights[:, None] * np.where(first == second, 0.5, 1).astype(self.dtype)
        if self.values is not None:
            entries *= self.values[:, first] * self.values[:, second]
        side = self.width + 1
        cells = self.columns[:, first] * side + self.columns[:, second]
        half = jnp.zeros(side * side, self.dtype).at[cells].add(entries, **_UNCHECKED).reshape(side, side)[:-1, :-1]
        return half + half.T


Part = DenseBlock | IndexedBlock


@dataclass(frozen=True)
class Block:
    """Parts side by side. Results come part by part; `Design` joins them once they are summed over all blocks."""

    parts: tuple[Part, ...]

    def matvec(self, coefs: list[Array]) -> Array:
        first, *rest = (part.matvec(coef) for part, coef in zip(self.parts, coefs, strict=True))
        return sum(rest, first)

    def rmatvec(self, residual: Array) -> list[Array]:
        return [part.rmatvec(residual) for part in self.parts]

    def squared(self) -> Self:
        return replace(self, parts=tuple(part.squared() for part in self.parts))

    def gram(self, weights: Array, many: int, dtype: Any) -> list[list[Array]]:
        """The lower triangle of XᵀWX. Weights with two trailing axes give each piece two leading ones.

        The costly pieces, those of a part with itself, are formed in `dtype`.
        """
        if weights.ndim > 1:
            return jax.vmap(lambda one: self.gram(one, many * weights.shape[1], dtype), in_axes=1)(weights)

        def piece(a: Part, b: Part) -> Array:
            if a is b:
                return a.gram(weights.astype(dtype), many).astype(weights.dtype)
            if isinstance(b, IndexedBlock) or (isinstance(a, DenseBlock) and a.width < b.width):
                return piece(b, a).T
            return a.rmatvec(weights[:, None] * b.array())

        return [[piece(a, b) for b in self.parts[: i + 1]] for i, a in enumerate(self.parts)]
