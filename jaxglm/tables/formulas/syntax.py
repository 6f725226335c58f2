"""Parsing a formula into terms and expressions. Nothing is evaluated here."""

import ast
import math
import re
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos import tokenize

from jaxglm.tables.frames.layout import Term

# When it adds the intercept itself, formulaic's parser runs parts of the left-hand side, before anyone can check them.
_PARSER = DefaultFormulaParser(
    include_intercept=False, feature_flags=DefaultFormulaParser.FeatureFlags.NONE
)
_STRING_OR_BACKTICKS = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`([^`]*)`""")


class Column(ast.Name):
    """A name that is a column of the data. It need not be an identifier."""


class Formula(NamedTuple):
    """A parsed formula. `factors` holds each factor's expression under its text, the response's included."""

    text: str
    response: str | None
    terms: list[Term]
    intercept: bool
    factors: dict[str, ast.expr]
    dot: list[str]  # what a `.` stood for; empty if there is none

    @property
    def predictors(self) -> list[str]:
        """The factors on the right-hand side."""
        return list(dict.fromkeys(factor for term in self.terms for factor in term.factors))

    def columns(self, factors: Iterable[str] | None = None) -> list[str]:
        """The columns that these factors (by default, all) read."""
        trees = (
            self.factors.values()
            if factors is None
            else (self.factors[factor] for factor in factors)
        )
        return _columns(trees)


def _columns(trees: Iterable[ast.expr]) -> list[str]:
    nodes = (
        node for tree in trees for node in ([tree] if isinstance(tree, Column) else ast.walk(tree))
    )
    return list(dict.fromkeys(node.id for node in nodes if isinstance(node, Column)))


def parse(text: str, columns: Collection[str], dot: Sequence[str] = ()) -> Formula:
    """Parse a formula over these columns. A `.` stands for those in `dot` that the response does not read."""
    if not isinstance(text, str):
        raise TypeError(f"A formula must be a string, not {type(text).__name__}.")
    known = set(columns)
    try:
        left, right = _sides(text)
        responses, factors = _side(left, known, ())
        if len(responses) > 1 or any(
            len(term.factors) != 1 or term.scale != 1 for term in responses
        ):
            raise ValueError(
                f"The left-hand side of {text!r} must be one response. For arithmetic, write I({left.strip()}); "
                "for successes out of trials, give the proportion, with the trials as `weights`."
            )
        taken = _columns(factors.values())
        rest = (
            [name for name in dot if name not in taken]
            if any(t.token == "." for t in tokenize(right))
            else []
        )
        terms, more = _side(f"1 + {right}", known, rest)
    except (FormulaicError, SyntaxError, RecursionError) as error:
        reason = str(error).split("\n")[0]
        raise ValueError(
            f"Cannot parse the formula {text!r}: {reason} (Put backticks around an unusual column name.)"
        ) from error
    slopes = [term for term in terms if term.factors]
    return Formula(
        text, next(iter(factors), None), slopes, len(slopes) < len(terms), factors | more, rest
    )


def _sides(text: str) -> tuple[str, str]:
    tildes = [
        token
        for token in tokenize(text)
        if token.kind is token.Kind.OPERATOR and "~" in token.token
    ]
    place = text.index("~", tildes[0].source_start) if tildes else -1
    left, right = text[: max(place, 0)], text[place + 1 :]
    if len(tildes) > 1 or not right.strip():
        raise ValueError(
            f"A formula looks like 'y ~ x + g', with one '~' and terms after it, but got {text!r}."
        )
    return left, right


def _side(
    text: str, columns: set[str], dot: Sequence[str]
) -> tuple[list[Term], dict[str, ast.expr]]:
    context = {"__formulaic_variables_available__": dot, "__formulaic_variables_used_lhs__": ()}
    parsed: Any = _PARSER.get_terms(text, context=context)
    terms, factors = [], {}
    for term in sorted(parsed.root, key=lambda term: term.degree):
        variables = [factor for factor in term.factors if factor.eval_method.value != "literal"]
        scale = math.prod(
            float(factor.expr) for factor in term.factors if factor.eval_method.value == "literal"
        )
        terms.append(Term(str(term), tuple(factor.expr for factor in variables), scale))
        for factor in variables:
            if factor.expr not in factors:
                is_name = factor.eval_method.value == "lookup"
                factors[factor.expr] = (
                    _name(factor.expr, columns) if is_name else _expression(factor.expr, columns)
                )
    return terms, factors


def _name(name: str, columns: set[str]) -> ast.expr:
    return (Column if name in columns else ast.Name)(name, ast.Load())


def _expression(text: str, columns: set[str]) -> ast.expr:
    def unquote(match: re.Match[str]) -> str:
        return match[0] if match[1] is None else f"Q({match[1]!r})"

    tree = ast.parse(_STRING_OR_BACKTICKS.sub(unquote, text).strip(), mode="eval").body
    return _MarkColumns(columns - local_names(tree)).visit(tree)


def local_names(tree: ast.expr) -> set[str]:
    """The names that an expression's own lambdas and comprehensions bind."""
    nodes = list(ast.walk(tree))
    stored = {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def dotted(node: ast.AST) -> str:
    """The text of a name such as `log` or `np.log`, or "" for any other node."""
    if isinstance(node, ast.Attribute):
        return (base := dotted(node.value)) and f"{base}.{node.attr}"
    return node.id if type(node) is ast.Name else ""


class _MarkColumns(ast.NodeTransformer):
    def __init__(self, columns: set[str]):
        self.columns = columns

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _name(node.id, self.columns) if node.id in self.columns else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if (name := dotted(node)) and name in self.columns:  # R's names, such as Sepal.Length
            return _name(name, self.columns)
        return node if dotted(node.value) in ("np", "contr") else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = node.func
        if (
            dotted(function) == "Q"
            and len(node.args) == 1
            and isinstance(node.args[0], ast.Constant)
        ):
            return _name(str(node.args[0].value), self.columns)
        self.generic_visit(node)
        if isinstance(
            function, ast.Name
        ):  # a column named `scale` or `C` does not hide the function
            node.func = function
        return node


def referenced_columns(formula: str, available: Iterable[Hashable]) -> list[Any]:
    """Those of the available columns that the formula reads, on either side."""
    names = {str(name): name for name in available}
    used = set(parse(formula, names, list(names)).columns())
    return [name for text, name in names.items() if text in used]


def text_columns(formula: str) -> list[str]:
    """The columns that the formula wraps directly in C(...)."""
    nodes = (node for tree in parse(formula, ()).factors.values() for node in ast.walk(tree))
    calls = (
        node
        for node in nodes
        if isinstance(node, ast.Call) and dotted(node.func) == "C" and node.args
    )
    return list(dict.fromkeys(name for call in calls if (name := dotted(call.args[0]))))
