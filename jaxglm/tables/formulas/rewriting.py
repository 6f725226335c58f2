"""Rewriting a factor's expression so that it computes as a statistician means it to.

Its columns are read through `READ`, and its calls, numbered, go through `CALL`.
"""

import ast
import copy

import numpy as np
import pandas as pd

from jaxglm.tables.formulas.expressions import Column, calls_in, dotted, function_name
from jaxglm.tables.formulas.safety import ELEMENTWISE
from jaxglm.tables.frames.series import as_numbers, as_series, is_long

READ = "__read"  # takes a column's name
CALL = "__call"  # takes the call's number, the function, and its arguments

_GROWING = {"power", "square", "poly"}
_OF_NUMBERS = ELEMENTWISE.keys() - {"where", "isin"}  # of booleans, most would return float16
_GAP_HANDLERS = {"fillna", "isna", "isnull", "notna", "notnull", "isnan", "nan_to_num"}


def rewrite(tree: ast.expr, legacy: bool) -> ast.Expression:
    """The expression as it is to be run, with `HELPERS`, `READ` and `CALL` among its names."""
    called = set(map(function_name, calls_in(tree)))
    multiplies = any(isinstance(node, ast.Mult | ast.Pow) for node in ast.walk(tree))
    # Products of integers overflow without a word. But in C(...) integers name the levels.
    as_floats = bool(multiplies or called & _GROWING) and "C" not in called
    body = _Rewriter(as_floats, legacy).visit(copy.deepcopy(tree))
    return ast.fix_missing_locations(ast.Expression(body))


def handled_gaps(tree: ast.expr) -> set[str]:
    """The columns whose missing values this expression deals with, as `x.fillna(0)` does."""
    names = set()
    for call in calls_in(tree):
        if isinstance(call.func, ast.Attribute) and call.func.attr in _GAP_HANDLERS:
            operands = [call.func.value, *call.args]
            nodes = (node for operand in operands for node in ast.walk(operand))
            names |= {node.id for node in nodes if isinstance(node, Column)}
    return names


def _widened(series: pd.Series, as_floats: bool, legacy: bool) -> pd.Series:
    """A column whose integers will not wrap around in arithmetic."""
    if series.dtype.kind not in "iu" and not is_long(series):
        return series
    is_unsigned_64 = series.dtype.kind == "u" and series.dtype.itemsize == np.uint64().itemsize
    if is_unsigned_64 and legacy and not as_floats:
        return series
    if as_floats or is_long(series) or (is_unsigned_64 and series.max() > np.iinfo(np.int64).max):
        return as_series(as_numbers(series).astype(np.float64))
    return series.astype(_integers(series))


def _integers(values: pd.Series | np.ndarray) -> str:
    """The widest integer dtype, which is nullable if theirs is."""
    return "int64" if isinstance(values.dtype, np.dtype) else "Int64"


def _counted(operand: object) -> object:
    """Booleans as 0 and 1. NumPy would take their sum for `or`, and pandas a minus for `not`."""
    if isinstance(operand, pd.Series | np.ndarray) and operand.dtype.kind == "b":
        return operand.astype(_integers(operand))
    return operand


def _not_text(operand: object) -> object:
    """An operand of `*`, which would repeat text."""
    if isinstance(operand, pd.Series | np.ndarray) and operand.dtype.kind in "OUS":
        raise TypeError("Only numbers can be multiplied.")
    return operand


HELPERS = {"__widened": _widened, "__counted": _counted, "__not_text": _not_text}


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


class _Rewriter(ast.NodeTransformer):
    def __init__(self, as_floats: bool, legacy: bool) -> None:
        self._as_floats = as_floats
        self._legacy = legacy
        self._n_calls = 0

    def visit_Column(self, node: Column) -> ast.expr:
        series = _call(READ, ast.Constant(node.id))
        return _call("__widened", series, ast.Constant(self._as_floats), ast.Constant(self._legacy))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        number = self._n_calls
        self._n_calls += 1
        first = node.args[0] if node.args else None
        self.generic_visit(node)
        if dotted(node.func) == "C" and isinstance(first, Column):
            node.args[0] = _call(READ, ast.Constant(first.id))  # labels stay exact
        elif function_name(node) in _OF_NUMBERS and not self._legacy:
            node.args = [_call("__counted", argument) for argument in node.args]
        call = _call(CALL, ast.Constant(number), node.func, *node.args)
        call.keywords = node.keywords
        return call

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mult):
            node.left = _call("__not_text", node.left)
            node.right = _call("__not_text", node.right)
        elif isinstance(node.op, ast.Add | ast.Sub | ast.Div | ast.Pow) and not self._legacy:
            node.left = _call("__counted", node.left)
            node.right = _call("__counted", node.right)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.USub) and not self._legacy:
            node.operand = _call("__counted", node.operand)
        return node
