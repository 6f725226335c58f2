"""X as the user gave it: a dense part, and a part of codes or sparse columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from jaxglm.design.coded import Coded

MANY_LEVELS = 300


class Codes(NamedTuple):
    """Several `Coded` terms side by side: k entries a row, of which the unused have column `width`.

    The last entry's term has the last `last_factor` columns. A term of very many levels is put
    there.
    """

    columns: np.ndarray
    values: np.ndarray | None
    width: int
    last_factor: int

    @classmethod
    def join(cls, terms: Sequence[Coded]) -> "Codes":
        shape, width = (len(terms), len(terms[0].codes)), sum(term.width for term in terms)
        columns, first = np.empty(shape, np.int32), 0
        for out, term in zip(columns, terms, strict=True):
            np.take(
                np.append(first + np.arange(term.width), width).astype(np.int32),
                term.codes,
                out=out,
                mode="wrap",
            )
            first += term.width
        if all(term.values is None for term in terms):
            return cls(columns.T, None, width, terms[-1].width)
        values = [np.ones(shape[1]) if term.values is None else term.values for term in terms]
        return cls(columns.T, np.array(values, float).T, width, terms[-1].width)

    def to_sparse(self) -> Any:
        from scipy import sparse

        used = self.columns < self.width
        values = np.ones(used.sum()) if self.values is None else self.values[used]
        starts = np.append(0, used.sum(axis=1).cumsum())
        return sparse.csr_array((values, self.columns[used], starts), shape=(len(used), self.width))


@dataclass(frozen=True)
class Matrix:
    """The columns of X, without an intercept.

    Stored column i (dense ones first) is the user's column `order[i]`.
    """

    n_rows: int
    dense: Any = None
    indexed: Any = None  # Codes, or a CSR matrix
    order: np.ndarray | None = None

    @classmethod
    def from_pieces(
        cls, pieces: Sequence[Any], n_rows: int, order: np.ndarray | None = None
    ) -> Self:
        """Gather dense arrays and `Coded` terms.

        Their i-th column is the user's column `order[i]`, or i.
        """
        widths = [piece.width if isinstance(piece, Coded) else piece.shape[1] for piece in pieces]
        pieces, widths = (
            [p for p, width in zip(pieces, widths, strict=True) if width],
            [w for w in widths if w],
        )
        ranks = np.array([isinstance(piece, Coded) for piece in pieces], int)
        if ranks.any() and max(ranks * widths) > MANY_LEVELS:
            ranks[np.argmax(ranks * widths)] = 2
        terms = [pieces[k] for k in np.argsort(ranks, kind="stable") if ranks[k]]
        arrays = [piece for piece in pieces if not isinstance(piece, Coded)]
        dense = (
            np.concatenate([array.T for array in arrays]).T
            if len(arrays) > 1
            else next(iter(arrays), None)
        )
        stored = np.argsort(np.repeat(ranks, np.array(widths, int)), kind="stable")
        stored = stored if order is None else order[stored]
        in_order = np.array_equal(stored, np.arange(len(stored)))
        return cls(
            n_rows, dense, Codes.join(terms) if terms else None, None if in_order else stored
        )

    @property
    def n_dense(self) -> int:
        return 0 if self.dense is None else self.dense.shape[1]

    @property
    def width(self) -> int:
        if self.indexed is None:
            return self.n_dense
        return self.n_dense + (
            self.indexed.width if isinstance(self.indexed, Codes) else self.indexed.shape[1]
        )

    @property
    def entries_per_row(self) -> float:
        """The mean number of entries that a row has in the indexed part."""
        if self.indexed is None:
            return 0
        return (
            self.indexed.columns.shape[1]
            if isinstance(self.indexed, Codes)
            else self.indexed.nnz / max(self.n_rows, 1)
        )

    @property
    def last_factor(self) -> int:
        return self.indexed.last_factor if isinstance(self.indexed, Codes) else 0

    @property
    def nbytes(self) -> int:
        return int(
            (0 if self.dense is None else self.dense.nbytes)
            + 12 * self.entries_per_row * self.n_rows
        )

    @property
    def positions(self) -> np.ndarray:
        """The user's column for each stored one."""
        return np.arange(self.width) if self.order is None else self.order

    def take(self, rows: np.ndarray | slice) -> Self:
        indexed = self.indexed
        if isinstance(indexed, Codes):
            values = None if indexed.values is None else indexed.values[rows]
            indexed = indexed._replace(columns=indexed.columns[rows], values=values)
        elif indexed is not None:
            indexed = indexed[rows]
        n_rows = len(range(self.n_rows)[rows]) if isinstance(rows, slice) else len(rows)
        dense = None if self.dense is None else _take_rows(self.dense, rows)
        return replace(self, n_rows=n_rows, dense=dense, indexed=indexed)

    def select(self, columns: np.ndarray) -> Self:
        """These of the user's columns, in this order."""
        stored = np.argsort(self.positions)[columns]
        dense, indexed = (
            stored[stored < self.n_dense],
            stored[stored >= self.n_dense] - self.n_dense,
        )
        return replace(
            self,
            dense=self.dense[:, dense] if len(dense) else None,
            indexed=self._by_column[:, indexed].tocsr() if len(indexed) else None,
            order=np.argsort(stored >= self.n_dense, kind="stable")
            if len(dense) and len(indexed)
            else None,
        )

    @cached_property
    def _by_column(self) -> Any:
        return (
            self.indexed.to_sparse() if isinstance(self.indexed, Codes) else self.indexed
        ).tocsc()

    @classmethod
    def stack(cls, matrices: Sequence[Self]) -> Self:
        """The rows of matrices with the same columns."""
        first = matrices[0]
        dense = (
            None if first.dense is None else np.concatenate([matrix.dense for matrix in matrices])
        )
        indexed = first.indexed
        if isinstance(indexed, Codes):
            values = (
                None
                if indexed.values is None
                else np.concatenate([m.indexed.values for m in matrices])
            )
            indexed = indexed._replace(
                columns=np.concatenate([m.indexed.columns for m in matrices]), values=values
            )
        elif indexed is not None:
            from scipy import sparse

            indexed = sparse.vstack([matrix.indexed for matrix in matrices], "csr")
        return cls(sum(matrix.n_rows for matrix in matrices), dense, indexed, first.order)

    def first_non_finite(self) -> tuple[int, int, float] | None:
        """The row, the user's column and the value of an entry that is NaN or infinite."""
        step = max(2**21 // max(self.n_dense, 1), 1)
        for start in range(0, self.n_rows if self.n_dense else 0, step):
            rows = np.asarray(self.dense[start : start + step])
            if not np.isfinite(rows).all():
                row, column = np.argwhere(~np.isfinite(rows))[0]
                return start + int(row), int(self.positions[column]), float(rows[row, column])
        values = (
            self.indexed.values
            if isinstance(self.indexed, Codes)
            else getattr(self.indexed, "data", None)
        )
        if values is not None and not np.isfinite(values).all():
            entries = self._by_column.tocoo()
            for at in np.flatnonzero(~np.isfinite(entries.data))[:1]:
                return (
                    int(entries.row[at]),
                    int(self.positions[self.n_dense + entries.col[at]]),
                    entries.data[at],
                )
        return None


def _take_rows(dense: Any, rows: np.ndarray | slice) -> Any:
    if isinstance(rows, slice) or not isinstance(dense, np.ndarray):
        return dense[rows]
    if dense.flags.f_contiguous:
        return dense.T.take(rows, axis=1).T
    return dense.take(rows, axis=0) if dense.flags.c_contiguous else dense[rows]
