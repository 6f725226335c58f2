"""From the values of factors to the columns of a design, with formulaic's names and order.

Whatever involves indicators stays coded.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from jaxglm.design.coded import Coded
from jaxglm.errors import unknown
from jaxglm.tables.frames.coding import Block, Coding, DropFirst, Term, split_terms
from jaxglm.tables.frames.levels import Labels, recode

Value = Labels | list[np.ndarray]  # of a factor: its labels, or its numeric columns
Piece = np.ndarray | Coded

# Limits on a formula's interactions, all together. A single factor is bounded by the data.
MAX_COLUMNS = 5_000_000
MAX_ARRAYS = 100_000  # each of which has a number for every row

UNSEEN = ("error", "reference")
_UNSEEN_REMEDY = 'To score such rows as the reference level, pass unseen="reference".'


class Encoded(NamedTuple):
    """A design's columns, without the intercept, for the input rows at `kept` (None for all).

    If there is an `order`, the encoder's column `j` is column `order[j]` of the joined pieces.
    """

    pieces: list[Piece]
    kept: np.ndarray | None
    n_rows: int
    order: np.ndarray | None = None


class Layout:
    """Which columns the terms have (`names`, and the `terms` they are in), and how to fill them."""

    def __init__(
        self,
        terms: Iterable[Term],
        codings: Mapping[str, Coding],
        intercept: bool,
        drop_first: DropFirst,
    ) -> None:
        self.codings = codings
        self.drop_first: DropFirst = "named" if drop_first == "named" else bool(drop_first)
        blocks = split_terms(terms, codings, intercept, drop_first)
        self._blocks = [block for block in blocks if all(self._names(block))]
        self._check_size()
        names: list[str] = []
        labels: list[str] = []
        order: list[int] = []
        for block in self._blocks:
            places = self._places(block)
            order += (len(names) + places).tolist()
            names += [":".join(chosen) for chosen in _product(self._names(block))]
            labels += [block.term.label] * len(places)
        self.names = tuple(names)
        self.terms = tuple(labels)
        self._order = None if order == list(range(len(order))) else np.array(order)

    def _names(self, block: Block) -> list[list[str]]:
        return [self.codings[factor].names(reduced) for factor, reduced in block.parts]

    def _is_coded(self, block: Block) -> list[bool]:
        return [self.codings[factor].is_coded(reduced) for factor, reduced in block.parts]

    def _check_size(self) -> None:
        n_columns = 0
        n_arrays = 0
        for block in self._blocks:
            if len(block.parts) == 1:
                continue
            sizes = [len(names) for names in self._names(block)]
            n_columns += math.prod(sizes)
            n_arrays += math.prod(itertools.compress(sizes, np.logical_not(self._is_coded(block))))
            if n_columns > MAX_COLUMNS or n_arrays > MAX_ARRAYS:
                raise ValueError(
                    f"With {block.term.label}, the formula's interactions have {n_columns:,} "
                    f"columns. The limit is {MAX_COLUMNS:,}, or {MAX_ARRAYS:,} for products of "
                    "numbers. Cross fewer factors, or combine categoricals into one column."
                )

    def _places(self, block: Block) -> np.ndarray:
        """Each name's column. Names vary fastest in the first factor, pieces in the coded ones."""
        sizes = [len(names) for names in self._names(block)]
        places = np.arange(math.prod(sizes))
        if len(sizes) == 1:
            return places
        # Factors of one column change no order, and NumPy allows an array only so many axes.
        coded = [c for c, size in zip(self._is_coded(block), sizes, strict=True) if size > 1]
        sizes = [size for size in sizes if size > 1]
        axes = sorted(range(len(sizes)), key=lambda axis: not coded[axis])
        grid = places.reshape([sizes[axis] for axis in axes], order="F")
        return grid.transpose(np.argsort(axes).tolist()).ravel(order="F")

    def encode(
        self,
        values: Mapping[str, Value],
        kept: np.ndarray | None,
        n_rows: int,
        dtype: type[np.floating],
        unseen: str = "error",
    ) -> Encoded:
        """The design's columns, given each factor's value in the `n_rows` kept rows."""
        if unseen not in UNSEEN:
            raise unknown("`unseen` option", unseen, UNSEEN)
        if n_rows:
            arrays = {factor: self._arrays(factor, values[factor], unseen) for factor in values}
        else:
            arrays = {factor: _no_rows(coding) for factor, coding in self.codings.items()}
        pieces: list[Piece] = []
        dense: list[np.ndarray] = []
        for block in self._blocks:
            for column in self._columns(block, arrays, dtype):
                if isinstance(column, Coded):
                    pieces += [*_stack(dense, dtype), column]
                    dense = []
                else:
                    dense.append(column)
        return Encoded([*pieces, *_stack(dense, dtype)], kept, n_rows, self._order)

    def _arrays(self, factor: str, value: Value, unseen: str) -> list[np.ndarray]:
        """A factor's numeric columns, or one array of its codes by the training levels."""
        coding = self.codings[factor]
        if coding.levels is not None:
            assert isinstance(value, Labels)
            reference = coding.base if coding.has_reference(self.drop_first) else -1
            otherwise = None if unseen == "error" else reference
            return [recode(value, coding.levels, repr(factor), otherwise, _UNSEEN_REMEDY)]
        if isinstance(value, Labels):
            raise ValueError(
                f"{factor!r} is categorical here, but was numeric in training. "
                "Convert it to numbers."
            )
        if len(value) != len(coding.full):
            raise ValueError(
                f"{factor!r} gives {len(value)} columns here, but gave {len(coding.full)} in "
                "training."
            )
        return value

    def _columns(
        self, block: Block, arrays: Mapping[str, list[np.ndarray]], dtype: type[np.floating]
    ) -> Iterator[Piece]:
        """Dense columns; or, with coded factors, a `Coded` for each product of the others."""
        coded: Coded | None = None
        numeric: list[list[np.ndarray]] = []
        for factor, reduced in block.parts:
            coding = self.codings[factor]
            if coding.is_coded(reduced):
                indicators = _indicators(coding, arrays[factor][0], reduced)
                coded = indicators if coded is None else _crossed(coded, indicators)
            else:
                numeric.append(_numbers(coding, arrays[factor], reduced))
        if block.term.scale != 1:
            n_rows = len(arrays[block.parts[0].factor][0])
            numeric.insert(0, [np.full(n_rows, block.term.scale)])
        if coded is not None and not numeric:
            yield coded
            return
        for chosen in _product(numeric):
            product = reduce(np.multiply, [np.asarray(column, dtype) for column in chosen])
            yield product if coded is None else coded._replace(values=product)


def _no_rows(coding: Coding) -> list[np.ndarray]:
    return [np.empty(0)] * len(coding.full) if coding.levels is None else [np.empty(0, np.int32)]


def _indicators(coding: Coding, codes: np.ndarray, reduced: bool) -> Coded:
    if reduced:
        codes = np.where(codes == coding.base, -1, codes - (codes > coding.base))
    return Coded(codes, len(coding.names(reduced)))


def _crossed(first: Coded, second: Coded) -> Coded:
    unset = (first.codes < 0) | (second.codes < 0)
    codes = np.where(unset, -1, first.codes + first.width * second.codes)
    return Coded(codes, first.width * second.width)


def _numbers(coding: Coding, arrays: list[np.ndarray], reduced: bool) -> list[np.ndarray]:
    """The columns of a factor that is not coded: its own, or its levels' contrasts."""
    contrasts = coding.contrasts(reduced)
    if contrasts is None:
        return [x for place, x in enumerate(arrays) if not (reduced and place == coding.base)]
    # The code -1 finds the appended zero.
    return [np.append(scores, 0.0).take(arrays[0]) for scores in np.transpose(contrasts)]


def _product[T](choices: Sequence[Sequence[T]]) -> Iterator[tuple[T, ...]]:
    """Every combination, with the first choice varying fastest."""
    return (chosen[::-1] for chosen in itertools.product(*choices[::-1]))


def _stack(columns: list[np.ndarray], dtype: type[np.floating]) -> list[np.ndarray]:
    """The columns, if any, as one array: a view where they lie evenly spaced, as a frame's may."""
    if len(columns) <= 1:
        return [column[:, None] for column in columns]
    first = columns[0]
    alike = all(x.base is first.base and x.strides == first.strides for x in columns)
    if first.base is not None and alike:
        steps = set(np.diff([x.ctypes.data for x in columns]).tolist())
        if len(steps) == 1 and min(steps) > 0:
            shape = (len(first), len(columns))
            strides = (first.strides[0], min(steps))
            return [np.lib.stride_tricks.as_strided(first, shape, strides, writeable=False)]
    return [np.stack(columns, dtype=dtype).T]
