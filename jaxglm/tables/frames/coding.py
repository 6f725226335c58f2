"""Which columns a factor has, and which products of them a term has, by formulaic's rules.

A factor is one variable or expression, and a term is a product of factors. A factor whose columns
add up to the intercept has a reduced form, with one column fewer.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from jaxglm.tables.frames.levels import Level

# Which factors may be reduced: all, none, or those whose formula names a reference or contrasts.
DropFirst = bool | Literal["named"]
Contrasts = list[list[float]]  # a row for each level

MAX_STEPS = 2_000_000  # of splitting terms, which doubles with each categorical in a term


class Term(NamedTuple):
    """`scale` times the product of some factors."""

    label: str
    factors: tuple[str, ...]
    scale: float = 1.0


class Part(NamedTuple):
    """A factor, in its full or its reduced form."""

    factor: str
    reduced: bool


class Block(NamedTuple):
    """Some of a term's columns: every product of one column from each part."""

    term: Term
    parts: tuple[Part, ...]


class Coding(NamedTuple):
    """How one factor becomes columns. Every field is a JSON value."""

    full: list[str]  # the names of its columns
    reduced: list[str] | None = None  # and of its reduced form's, if it has one
    base: int = -1  # the column that the reduced form leaves out
    levels: list[Level] | None = None  # None for numbers
    full_contrasts: Contrasts | None = None  # None where the columns are indicators
    reduced_contrasts: Contrasts | None = None
    named: bool = False  # whether the formula asks for the reduced form

    @classmethod
    def indicators(cls, name: str, levels: list[Level], base: int = 0) -> "Coding":
        """A column for each level, or in reduced form for each but the reference."""
        full = [f"{name}[{level}]" for level in levels]
        reduced = [f"{name}[T.{level}]" for place, level in enumerate(levels) if place != base]
        return cls(full, reduced, base, levels)

    def names(self, reduced: bool) -> list[str]:
        """The names of one form's columns."""
        return (self.reduced or []) if reduced else self.full

    def contrasts(self, reduced: bool) -> Contrasts | None:
        """One form's value for each level, unless its columns are indicators or numbers."""
        return self.reduced_contrasts if reduced else self.full_contrasts

    def is_coded(self, reduced: bool) -> bool:
        """Whether this form's columns are indicators, which are kept as integer codes."""
        return self.levels is not None and self.contrasts(reduced) is None

    def has_reference(self, drop_first: DropFirst) -> bool:
        """Whether the setting lets this factor be reduced."""
        return self.named if drop_first == "named" else bool(drop_first)


def split_terms(
    terms: Iterable[Term], codings: Mapping[str, Coding], intercept: bool, drop_first: DropFirst
) -> Iterator[Block]:
    """Split each term into blocks that span what no earlier term does."""
    spanning = {factor for factor, coding in codings.items() if coding.reduced is not None}
    reducible = {factor for factor in spanning if codings[factor].has_reference(drop_first)}
    # A factor that is kept whole still spans the constant, which matters to those that are not.
    whole = spanning - reducible if reducible else set()
    spanned: set[frozenset[Part]] = {frozenset()} if intercept else set()
    steps = 0
    for term in terms:
        steps += 2 ** sum(factor in reducible or factor in whole for factor in term.factors)
        _check_steps(steps, term)
        products = _products(term, reducible, set())
        new = [parts for parts in products if frozenset(parts) not in spanned]
        spanned.update(map(frozenset, _products(term, reducible, whole)))
        steps += len(new) ** 2
        _check_steps(steps, term)
        for parts in _rejoin(new):
            yield Block(term, parts)


def _check_steps(steps: int, term: Term) -> None:
    if steps > MAX_STEPS:
        raise ValueError(
            f"The formula's interactions are past the limit of what can be expanded, at "
            f"{term.label}. Cross fewer categoricals, or combine them into one column."
        )


def _products(term: Term, reducible: set[str], optional: set[str]) -> Iterator[tuple[Part, ...]]:
    """A full factor is its reduced form plus a constant, so a term is a sum over subsets."""
    choices: list[list[tuple[Part, ...]]] = []
    for factor in term.factors:
        choices.append([(Part(factor, factor in reducible),)])
        if factor in reducible or factor in optional:
            choices[-1].append(())
    return (tuple(itertools.chain(*chosen)) for chosen in itertools.product(*choices))


def _rejoin(products: list[tuple[Part, ...]]) -> list[tuple[Part, ...]]:
    """Apply `A + A:reduced = A:full` for as long as it applies."""
    joined: dict[frozenset[Part], tuple[Part, ...]] = {}
    for parts in sorted(products, key=len):
        key = frozenset(parts)
        smaller = {key - {part}: part for part in parts if part.reduced}
        match = next((other for other in joined if other in smaller), None)
        if match is None:
            joined[key] = parts
            continue
        del joined[match]
        extra = smaller[match]
        merged = tuple(Part(part.factor, False) if part == extra else part for part in parts)
        joined = {frozenset(parts): parts for parts in _rejoin([*joined.values(), merged])}
    return list(joined.values())
