"""The Python code in a formula as syntax trees, in which the names of columns are marked."""

import ast
import re
import unicodedata
from collections.abc import Collection, Iterable

from jaxglm.tables.formulas.tokens import QUOTED

# A name that is neither an attribute, a function nor a keyword argument.
_VARIABLE = r"(?<![\w.])(?P<variable>[^\W\d]\w*)(?!\w|\s*\(|\s*=[^=])"
_SPECIAL = re.compile(rf"{QUOTED}|{_VARIABLE}|\^")
_NAME_MARK = "__name_in_backticks__"


class Column(ast.Name):
    """A name that is a column of the data. It need not be an identifier."""


def parse_code(code: str, legacy: bool) -> tuple[str, ast.expr]:
    """A factor's text in its standard spelling, and its tree.

    `^` is a power, with the precedence that it has in R. In a `legacy` formula it is Python's.
    A name that is in backticks once gets them throughout, as it does from formulaic.
    """

    quoted = {match["quoted"] for match in _SPECIAL.finditer(code)} - {None}

    def as_python(match: re.Match[str]) -> str:
        name = match["quoted"]
        if match["variable"] in quoted or _is_altered(match["variable"] or ""):
            name = match["variable"]
        if name is not None:
            return f" {_NAME_MARK}({name!r}) "
        return "**" if match[0] == "^" and not legacy else match[0]

    tree = ast.parse(_SPECIAL.sub(as_python, code).strip(), mode="eval").body
    if not legacy:
        _check_comparisons(tree, code)
    tree = _RestoreBackticks().visit(tree)
    return ast.unparse(tree), tree


def _is_altered(name: str) -> bool:
    """Whether Python would read this name as another, as it does with the micro sign."""
    return not unicodedata.is_normalized("NFKC", name)


def _check_comparisons(tree: ast.expr, code: str) -> None:
    """Refuse `a & b > 0`, which is `a & (b > 0)` in R and `(a & b) > 0` in Python."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Compare):
            continue
        for side in (node.left, *node.comparators):
            if not isinstance(side, ast.BinOp) or not isinstance(side.op, ast.BitAnd | ast.BitOr):
                continue
            in_brackets = (
                side.col_offset != node.col_offset and side.end_col_offset != node.end_col_offset
            )
            if not in_brackets or len(node.comparators) > 1:
                raise ValueError(
                    f"In {code!r}, & and | would be applied before the comparison, unlike in R. "
                    "Put each comparison in brackets, as in (x > 0) & (z > 0)."
                )


class _RestoreBackticks(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = _argument_of(_NAME_MARK, node)
        if name is None:
            return self.generic_visit(node)
        return ast.Name(f"`{name}`", ast.Load())


def _argument_of(function: str, call: ast.Call) -> str | None:
    """The one literal that this calls `function` with, if that is what it does."""
    match call.args:
        case [ast.Constant(value=value)] if dotted(call.func) == function:
            return str(value)
    return None


def name_node(name: str, columns: Collection[str]) -> ast.Name:
    """The node for a name, which is a `Column` if it is one of these."""
    return (Column if name in columns else ast.Name)(name, ast.Load())


def mark_columns(tree: ast.expr, columns: Collection[str]) -> ast.expr:
    """The tree, with `Column` nodes for these columns however they are quoted."""
    return _MarkColumns(columns, local_names(tree)).visit(tree)


class _MarkColumns(ast.NodeTransformer):
    def __init__(self, columns: Collection[str], local: set[str]) -> None:
        self._columns = columns
        self._local = local

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return node if node.id in self._local else name_node(node.id.strip("`"), self._columns)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        name = dotted(node)
        if name and name in self._columns:  # R's names, such as Sepal.Length
            return name_node(name, self._columns)
        return node if dotted(node.value) in ("np", "contr") else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if (name := _argument_of("Q", node)) is not None:
            return name_node(name, self._columns)
        function = node.func
        self.generic_visit(node)
        if isinstance(function, ast.Name):  # a column named `scale` does not hide the function
            node.func = function
        return node


def columns_in(trees: Iterable[ast.AST]) -> list[str]:
    """The columns that these expressions read."""
    names: dict[str, None] = {}
    for tree in trees:
        nodes = [tree] if isinstance(tree, Column) else ast.walk(tree)
        names.update((node.id, None) for node in nodes if isinstance(node, Column))
    return list(names)


def calls_in(tree: ast.AST) -> list[ast.Call]:
    """The calls in an expression."""
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def function_name(call: ast.Call) -> str:
    """The name of the function called, which is `log` for `np.log` too."""
    return dotted(call.func).removeprefix("np.")


def local_names(tree: ast.AST) -> set[str]:
    """The names that an expression's own lambdas and comprehensions bind."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
    return names


def dotted(node: ast.AST) -> str:
    """The text of a name such as `log` or `np.log`, or "" for any other node."""
    if isinstance(node, ast.Attribute):
        base = dotted(node.value)
        return f"{base}.{node.attr}" if base else ""
    return node.id if type(node) is ast.Name else ""
