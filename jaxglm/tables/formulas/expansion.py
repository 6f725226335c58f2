"""Multiplying out one side of a formula, such as `(a + b) * c`, into terms in formulaic's order.

sum         = products joined by + and -
product     = interactions joined by *, / and %in%
interaction = powers joined by :
power       = an atom, perhaps with ** or ^ and a whole number
atom        = a name, code, a number, the dot, or a sum in brackets
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxglm.tables.formulas.tokens import Token

MAX_TERMS = 100_000
MAX_PRODUCTS = 1_000_000  # of two terms, on the way there; many of them give the same term

_CLOSING = {"(": ")", "[": "]"}


class Number(NamedTuple):
    """A factor that is a literal: the intercept's 1, or a term's scale."""

    text: str


Product = tuple[str | Number, ...]  # a term, as the text of each of its factors
_Terms = dict[frozenset[str | Number], Product]  # an ordered set, in which a:b is b:a


def expand(tokens: Iterable[Token], dot: Sequence[str]) -> list[Product]:
    """The terms that these tokens stand for, where a `.` is the sum of the names in `dot`."""
    return _Expansion(tokens, dot).terms()


def _single(factors: Iterable[str | Number]) -> _Terms:
    return {frozenset([factor]): (factor,) for factor in factors}


def _too_large() -> ValueError:
    return ValueError(
        f"The formula expands past the limit of {MAX_TERMS:,} terms, or takes over "
        f"{MAX_PRODUCTS:,} products to expand. Lower its powers, or cross fewer variables."
    )


def _add(terms: _Terms, more: _Terms) -> None:
    for key, product in more.items():
        terms.setdefault(key, product)
    if len(terms) > MAX_TERMS:
        raise _too_large()


class _Expansion:
    """A recursive descent, with a method for each rule of the grammar."""

    def __init__(self, tokens: Iterable[Token], dot: Sequence[str]) -> None:
        self._tokens: deque[Token] = deque()
        self._dot = dot
        self._n_products = 0
        for token in tokens:
            if token == Token("number", "0"):
                self._tokens += [Token("operator", "-"), Token("number", "1")]
            else:
                self._tokens.append(token)

    def terms(self) -> list[Product]:
        terms = self._sum() if self._tokens else {}
        if self._tokens:
            raise self._unexpected()
        return list(terms.values())

    def _unexpected(self) -> SyntaxError:
        if not self._tokens:
            return SyntaxError("it ends too soon.")
        return SyntaxError(f"{self._tokens[0].text!r} is not expected where it stands.")

    def _accept(self, *operators: str) -> str | None:
        """Take the next token, if it is one of these operators."""
        if self._tokens and self._tokens[0].kind == "operator":
            return self._tokens.popleft().text if self._tokens[0].text in operators else None
        return None

    def _signs(self) -> list[str]:
        signs = []
        while sign := self._accept("+", "-"):
            signs.append(sign)
        return signs

    def _sum(self) -> _Terms:
        terms: _Terms = {}
        signs = self._signs() or ["+"]
        while signs:
            operand = self._product()
            if signs.count("-") % 2:
                for key in operand:
                    terms.pop(key, None)
            else:
                _add(terms, operand)
            signs = self._signs()
        return terms

    def _product(self) -> _Terms:
        terms = self._interaction()
        while operator := self._accept("*", "/", "%in%"):
            right = self._interaction()
            if operator == "*":
                crossed = self._crossed(terms, right)
                _add(terms, right)
                _add(terms, crossed)
            elif operator == "/":
                terms = self._nested(terms, right)
            else:
                terms = self._nested(right, terms)
        return terms

    def _interaction(self) -> _Terms:
        terms = self._power()
        while self._accept(":"):
            terms = self._crossed(terms, self._power())
        return terms

    def _power(self) -> _Terms:
        base = self._atom()
        if not self._accept("**", "^"):
            return base
        match list(self._power().values()):
            case [(Number(text),)] if text.isdecimal():
                exponent = min(int(text), len(base))  # a higher one adds no term
            case _:
                raise SyntaxError("the power of a sum must be a positive whole number.")
        terms = base
        for _ in range(exponent - 1):
            terms = self._crossed(terms, base)
        return terms

    def _atom(self) -> _Terms:
        if self._accept("."):
            return _single(self._dot)
        if opening := self._accept(*_CLOSING):
            terms = self._sum()
            if not self._accept(_CLOSING[opening]):
                raise self._unexpected()
            return terms
        if not self._tokens or self._tokens[0].kind == "operator":
            raise self._unexpected()
        token = self._tokens.popleft()
        return _single([Number(token.text) if token.kind == "number" else token.text])

    def _crossed(self, left: _Terms, right: _Terms) -> _Terms:
        self._n_products += len(left) * len(right)
        if self._n_products > MAX_PRODUCTS:
            raise _too_large()
        terms: _Terms = {}
        for left_key, left_product in left.items():
            for right_key, right_product in right.items():
                key = left_key | right_key
                if key not in terms:
                    terms[key] = tuple(dict.fromkeys(left_product + right_product))
            if len(terms) > MAX_TERMS:
                raise _too_large()
        return terms

    def _nested(self, outer: _Terms, inner: _Terms) -> _Terms:
        """The outer terms, and each inner term within all their factors."""
        common = tuple(dict.fromkeys(factor for product in outer.values() for factor in product))
        terms = dict(outer)
        _add(terms, self._crossed({frozenset(common): common}, inner))
        return terms
