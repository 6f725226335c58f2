"""Parsing a formula into terms and expressions. Nothing is evaluated here."""

import ast
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from jaxglm.tables.formulas.expansion import Number, Product, expand
from jaxglm.tables.formulas.expressions import (
    calls_in,
    columns_in,
    dotted,
    mark_columns,
    name_node,
    parse_code,
)
from jaxglm.tables.formulas.tokens import Token, tokenize
from jaxglm.tables.frames.coding import Term

_TILDE = Token("operator", "~")
_DOT = Token("operator", ".")
_BRACKETS = {Token("operator", "("), Token("operator", ")")}
_INTERCEPT = [Token("number", "1"), Token("operator", "+")]


class Formula(NamedTuple):
    """A parsed formula."""

    text: str
    response: str | None
    terms: list[Term]  # without the intercept
    intercept: bool
    factors: dict[str, ast.expr]  # each one's expression under its text, the response's first
    written: list[ast.expr]  # every expression in the text, even one that is subtracted
    dot: list[str]  # what a `.` stood for; empty if there is none
    legacy: bool  # whether it has the meaning that it had in a model of jaxglm's first release

    @property
    def predictors(self) -> list[str]:
        """The factors on the right-hand side."""
        return list(dict.fromkeys(factor for term in self.terms for factor in term.factors))

    def columns(self, factors: Iterable[str] | None = None) -> list[str]:
        """The columns that these factors (by default, all) read."""
        chosen = self.factors if factors is None else factors
        return columns_in(self.factors[factor] for factor in chosen)

    @property
    def subtracted(self) -> list[str]:
        """The columns that are written in the formula, but that it does not read."""
        read = set(self.columns())
        return [name for name in columns_in(self.written) if name not in read]


def parse(
    text: str, columns: Collection[str], dot: Sequence[str] = (), legacy: bool = False
) -> Formula:
    """Parse a formula over these columns. A `.` is those in `dot` that the response leaves."""
    if not isinstance(text, str):
        raise TypeError(f"A formula must be a string, not {type(text).__name__}.")
    try:
        return _parse(text, set(columns), dot, legacy)
    except SyntaxError as error:
        raise ValueError(
            f"Cannot parse the formula {text!r}: {error.msg} "
            "(Put backticks around an unusual column name.)"
        ) from error
    except (RecursionError, MemoryError):  # the second is how Python's own parser gives up
        raise ValueError(f"Cannot parse the formula {text!r}: it is nested too deeply.") from None


def _parse(text: str, columns: set[str], dot: Sequence[str], legacy: bool) -> Formula:
    tokens, written = _read_factors(tokenize(text), columns, legacy)
    left, right = _sides(text, tokens)
    responses = _response(text, left, legacy)
    taken = columns_in(written[response] for response in responses)
    dot = [name for name in dot if name not in taken] if _DOT in right else []
    trees = {name: name_node(name, columns) for name in dot} | written

    products = expand([*_INTERCEPT, *right], dot)
    intercept = (Number("1"),) in products
    if legacy and (intercept or "1" not in columns):  # a column named 1 was taken for the intercept
        products = [product for product in products if product != ("1",)]
    terms = _terms(products, trees)
    used = [*responses, *(factor for term in terms for factor in term.factors)]
    factors = {factor: trees[factor] for factor in used}
    response = responses[0] if responses else None
    return Formula(text, response, terms, intercept, factors, list(written.values()), dot, legacy)


def _read_factors(
    tokens: list[Token], columns: set[str], legacy: bool
) -> tuple[list[Token], dict[str, ast.expr]]:
    """The tokens with their code in its standard spelling, and the tree of each name and code."""
    standard = []
    trees: dict[str, ast.expr] = {}
    for kind, text in tokens:
        if kind == "code":
            text, tree = parse_code(text, legacy)
            trees.setdefault(text, mark_columns(tree, columns))
        elif kind == "name":
            trees.setdefault(text, name_node(text, columns))
        standard.append(Token(kind, text))
    return standard, trees


def _sides(text: str, tokens: list[Token]) -> tuple[list[Token], list[Token]]:
    if not tokens or tokens.count(_TILDE) > 1 or tokens[-1] == _TILDE:
        raise ValueError(
            f"A formula looks like 'y ~ x + g', with one '~' and terms after it, but got {text!r}."
        )
    if _TILDE not in tokens:
        return [], tokens
    place = tokens.index(_TILDE)
    return tokens[:place], tokens[place + 1 :]


def _response(text: str, tokens: list[Token], legacy: bool) -> list[str]:
    """The factor on the left-hand side, if there is one."""
    # By the rules for terms, both y - z and y^2 would be y.
    is_lone = sum(token not in _BRACKETS for token in tokens) == 1
    match expand(tokens, ()):
        case [] if not tokens:
            return []
        case [(str(factor),)] if is_lone or legacy:
            return [factor]
    raise ValueError(
        f"The left-hand side of {text!r} must be one response. Write arithmetic in I(...). For "
        "successes out of trials, give the proportion, with the trials as `weights`."
    )


def _terms(products: list[Product], trees: dict[str, ast.expr]) -> list[Term]:
    """The terms other than the intercept, with lower orders first."""
    terms: dict[frozenset[str], Term] = {}
    for product in products:
        if product == (Number("1"),):
            continue
        factors = tuple(factor for factor in product if isinstance(factor, str))
        scale = math.prod(float(factor.text) for factor in product if isinstance(factor, Number))
        if not factors:
            raise SyntaxError("a number other than 0 or 1 can only scale a term, as in 2:x.")
        label = ":".join(_label(factor, trees) for factor in product)
        if frozenset(factors) in terms:
            raise SyntaxError(f"{label} is there twice, with different scales.")
        terms[frozenset(factors)] = Term(label, factors, scale)
    return sorted(terms.values(), key=lambda term: len(term.factors))


def _label(factor: str | Number, trees: dict[str, ast.expr]) -> str:
    if isinstance(factor, Number):
        return factor.text
    return f"`{factor}`" if ":" in factor and isinstance(trees[factor], ast.Name) else factor


def referenced_columns(
    formula: str, available: Sequence[str], exclude: Collection[str] = ()
) -> list[str]:
    """Those of the available columns that the formula reads. Its `.` leaves out `exclude`."""
    dot = [name for name in available if name not in exclude]
    used = set(parse(formula, available, dot).columns())
    return [name for name in dict.fromkeys(available) if name in used]


def text_columns(formula: str) -> list[str]:
    """The columns that the formula wraps directly in C(...)."""
    calls = [call for tree in parse(formula, ()).written for call in calls_in(tree)]
    names = [dotted(call.args[0]) for call in calls if dotted(call.func) == "C" and call.args]
    return list(dict.fromkeys(filter(None, names)))
