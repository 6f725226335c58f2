"""From the values of factors to the columns of a design, with formulaic's names and order.

A factor is one variable or expression, and a term is a product of factors. Whatever involves indicators stays coded.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from jaxglm.design.coded import Coded
from jaxglm.errors import unknown
from jaxglm.tables.frames.levels import Labels, Level, recode

MAX_COLUMNS = 50_000_000  # in one term: beyond this the names alone would fill the memory
UNSEEN_REMEDY = 'To score such rows as the reference level, pass unseen="reference".'

Value = Labels | list[np.ndarray]  # of a factor: its labels, or its numeric columns
Part = tuple[str, bool]  # a factor, and whether it is reduced by one column


class Encoded(NamedTuple):
    """The columns of a design, without the intercept, for the input rows at positions `kept` (None for all).

    Where `order` is not None, the encoder's column `j` is column `order[j]` of the pieces set side by side.
    """

    pieces: list[np.ndarray | Coded]
    kept: np.ndarray | None
    n_rows: int
    order: np.ndarray | None = None


class Term(NamedTuple):
    """`scale` times the product of some factors."""

    label: str
    factors: tuple[str, ...]
    scale: float = 1.0


class Coding(NamedTuple):
    """How one factor becomes columns. Every field is a JSON value."""

    full: list[str]  # the names of its columns
    reduced: list[str] | None = (
        None  # and with one fewer, for a factor whose columns add up to the intercept
    )
    base: int = -1  # the column that the reduced form leaves out
    levels: list[Level] | None = None  # None for numbers
    full_contrasts: list[list[float]] | None = (
        None  # a row per level, where the columns are not indicators
    )
    reduced_contrasts: list[list[float]] | None = None

    @classmethod
    def indicators(cls, name: str, levels: list[Level], base: int = 0) -> "Coding":
        reduced = [f"{name}[T.{level}]" for place, level in enumerate(levels) if place != base]
        return cls([f"{name}[{level}]" for level in levels], reduced, base, levels)

    def names(self, reduced: bool) -> list[str]:
        return (self.reduced or []) if reduced else self.full

    def contrasts(self, reduced: bool) -> list[list[float]] | None:
        return self.reduced_contrasts if reduced else self.full_contrasts

    def is_coded(self, reduced: bool) -> bool:
        return self.levels is not None and self.contrasts(reduced) is None

    def apply(self, value: Any, reduced: bool) -> Any:
        """From level codes or numeric columns, to the codes of indicators or a list of columns."""
        if self.levels is None:
            return [x for place, x in enumerate(value) if not (reduced and place == self.base)]
        if (contrasts := self.contrasts(reduced)) is not None:
            return [np.append(scores, 0.0).take(value) for scores in np.transpose(contrasts)]
        return np.where(value == self.base, -1, value - (value > self.base)) if reduced else value


class Layout:
    """Which columns the terms have, and how to fill them."""

    def __init__(
        self,
        terms: Iterable[Term],
        codings: Mapping[str, Coding],
        intercept: bool,
        drop_first: bool,
    ):
        self.codings, self.drop_first = codings, drop_first
        self.blocks: list[tuple[Term, tuple[Part, ...]]] = []
        names: list[str] = []
        labels: list[str] = []
        order: list[int] = []
        for term, parts in _blocks(terms, codings, intercept, drop_first):
            choices = [codings[factor].names(reduced) for factor, reduced in parts]
            width = math.prod(map(len, choices))
            if width > MAX_COLUMNS:
                raise ValueError(
                    f"The term {term.label} has {width:,} columns. Combine its factors into one column."
                )
            if width:
                self.blocks.append((term, parts))
                order += (len(names) + self._order(parts)).tolist()
                names += [":".join(chosen) for chosen in _product(choices)]
                labels += [term.label] * width
        self.names, self.terms = tuple(names), tuple(labels)
        self.order = None if order == list(range(len(order))) else np.array(order)

    def _order(self, parts: tuple[Part, ...]) -> np.ndarray:
        """Names vary fastest in the first factor, but pieces in the coded factors. This finds each name's column."""
        sizes = [len(self.codings[factor].names(reduced)) for factor, reduced in parts]
        if len(parts) == 1:
            return np.arange(sizes[0])
        axes = sorted(
            range(len(parts)),
            key=lambda axis: not self.codings[parts[axis][0]].is_coded(parts[axis][1]),
        )
        places = np.arange(math.prod(sizes)).reshape([sizes[axis] for axis in axes], order="F")
        return places.transpose(np.argsort(axes).tolist()).ravel(order="F")

    def encode(
        self,
        values: Mapping[str, Value],
        kept: np.ndarray | None,
        n_rows: int,
        dtype: type,
        unseen: str = "error",
    ) -> Encoded:
        """The design's columns, given each factor's value in the `n_rows` kept rows."""
        if unseen not in ("error", "reference"):
            raise unknown("`unseen` option", unseen, ["error", "reference"])
        used = dict.fromkeys(
            factor for _, parts in self.blocks for factor, _ in parts
        ) | dict.fromkeys(values)
        checked = {
            factor: self._check(factor, values[factor] if n_rows else None, unseen)
            for factor in used
        }
        columns = (
            column
            for term, parts in self.blocks
            for column in self._block(term, parts, checked, dtype)
        )
        pieces: list[np.ndarray | Coded] = []
        for coded, run in itertools.groupby(columns, lambda column: isinstance(column, Coded)):
            alike = list(run)
            pieces += alike if coded else [_stack(alike, dtype)]
        return Encoded(pieces, kept, n_rows, self.order)

    def _check(self, factor: str, value: Value | None, unseen: str) -> Any:
        """A factor's codes by the training levels, or its numeric columns. None stands for no rows."""
        coding = self.codings[factor]
        if value is None:
            return (
                [np.empty(0)] * len(coding.full) if coding.levels is None else np.empty(0, np.int32)
            )
        if coding.levels is not None:
            assert isinstance(value, Labels)
            reference = coding.base if self.drop_first else -1
            return recode(
                value,
                coding.levels,
                repr(factor),
                None if unseen == "error" else reference,
                UNSEEN_REMEDY,
            )
        if isinstance(value, Labels):
            raise ValueError(
                f"{factor!r} is categorical here, but was numeric in training. Convert it to numbers."
            )
        if len(value) != len(coding.full):
            raise ValueError(
                f"{factor!r} gives {len(value)} columns here, but gave {len(coding.full)} in training."
            )
        return value

    def _block(
        self, term: Term, parts: tuple[Part, ...], values: Mapping[str, Any], dtype: type
    ) -> Iterator[Any]:
        """Dense columns; or, if any factor is coded, one `Coded` for each product of the others' columns."""
        codes, width = None, 1
        numeric = [] if term.scale == 1 else [[term.scale]]
        for factor, reduced in parts:
            coding = self.codings[factor]
            value = coding.apply(values[factor], reduced)
            if coding.is_coded(reduced):
                codes = (
                    value
                    if codes is None
                    else np.where((codes < 0) | (value < 0), -1, codes + width * value)
                )
                width *= len(coding.names(reduced))
            else:
                numeric.append(value)
        for chosen in _product(numeric):
            x: Any = (
                reduce(np.multiply, (np.asarray(column, dtype) for column in chosen))
                if chosen
                else None
            )
            if codes is None:
                yield x
            else:
                yield Coded(codes, width, x if x is None or x.ndim else np.full(len(codes), x))


def _product(choices: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    """Every combination, with the first choice varying fastest."""
    return (chosen[::-1] for chosen in itertools.product(*choices[::-1]))


def _blocks(
    terms: Iterable[Term], codings: Mapping[str, Coding], intercept: bool, drop_first: bool
) -> Iterator[tuple[Term, tuple[Part, ...]]]:
    """Split each term into products of full or reduced factors that span what no earlier term does."""
    spanned: set[frozenset[Part]] = {frozenset()} if intercept else set()
    for term in terms:
        # A full categorical is its reduced form plus a constant, so a term is a sum over subsets of them.
        choices = [
            [((factor, True),), ()]
            if drop_first and codings[factor].reduced is not None
            else [((factor, False),)]
            for factor in term.factors
        ]
        subsets = [tuple(itertools.chain(*chosen)) for chosen in itertools.product(*choices)]
        new = [parts for parts in subsets if frozenset(parts) not in spanned]
        spanned.update(map(frozenset, new))
        yield from ((term, parts) for parts in _rejoin(new))


def _rejoin(products: list[tuple[Part, ...]]) -> list[tuple[Part, ...]]:
    """Apply `A + A:reduced = A:full` for as long as it applies."""
    joined: list[tuple[Part, ...]] = []
    for parts in sorted(products, key=len):
        for smaller in joined:
            extra = set(parts) - set(smaller)
            if len(parts) == len(smaller) + 1 and len(extra) == 1 and min(extra)[1]:
                whole = tuple((part[0], False) if part in extra else part for part in parts)
                joined = _rejoin([*(other for other in joined if other != smaller), whole])
                break
        else:
            joined.append(parts)
    return joined


def _stack(columns: list[np.ndarray], dtype: type) -> np.ndarray:
    """Columns side by side: a view if they already lie evenly spaced in one array, as a frame's often do."""
    first = columns[0]
    if len(columns) == 1:
        return first[:, None]
    if first.base is not None and all(
        x.base is first.base and x.strides == first.strides for x in columns
    ):
        steps = set(np.diff([x.ctypes.data for x in columns]).tolist())
        if len(steps) == 1 and min(steps) > 0:
            shape, strides = (len(first), len(columns)), (first.strides[0], min(steps))
            return np.lib.stride_tricks.as_strided(first, shape, strides, writeable=False)
    return np.stack(columns, dtype=dtype).T
