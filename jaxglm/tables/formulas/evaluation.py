"""Evaluating a formula's factors on the rows where they all have a value."""

import ast
import builtins
import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxglm.errors import warn
from jaxglm.tables.formulas.factors import Categories, Numbers, interpret
from jaxglm.tables.formulas.names import FUNCTIONS
from jaxglm.tables.formulas.syntax import Column, Formula, dotted
from jaxglm.tables.frames import columns as cols


class Call(NamedTuple):
    """A call of a transform that learns from its data `x`, such as `center` or `bs`."""

    key: str  # where its state is kept
    factor: str
    outermost: bool
    function: Callable[..., Any]
    x: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        """Its arguments by name, with the defaults, but without the data."""
        bound = inspect.signature(self.function).bind(self.x, *self.args, **self.kwargs)
        bound.apply_defaults()
        return {
            name: value
            for name, value in list(bound.arguments.items())[1:]
            if not name.startswith("_")
        }

    @property
    def is_vector(self) -> bool:
        return type(self.x) is np.ndarray and self.x.ndim == 1 and self.x.dtype == np.float64


class Evaluated(NamedTuple):
    """The factors' values in the `n_rows` rows at `kept`, and the calls that hold up the other factors."""

    values: dict[str, Numbers | Categories]
    waiting: list[Call]
    kept: np.ndarray | None
    n_rows: int


class _Wait(Exception):
    """Leaves an expression at a call whose turn has not come."""


class Evaluator:
    """Runs a formula's expressions, and keeps what its transforms have learned in `states`."""

    def __init__(
        self, formula: Formula, context: Mapping[str, Any], states: dict[str, dict[Any, Any]]
    ):
        self.formula, self.context, self.states = formula, dict(context), states
        self._trees = {
            text: _Prepare(tree).tree
            for text, tree in formula.factors.items()
            if not isinstance(tree, Column)
        }

    def evaluate(
        self,
        factors: Iterable[str],
        columns: dict[str, pd.Series],
        n_rows: int,
        usable: np.ndarray | None = None,
        *,
        contents: Mapping[str, str] | None = None,
        learn: bool = False,
        drop: bool = True,
    ) -> Evaluated:
        """Evaluate in rounds. A transform runs only after the rows that are NaN so far have been dropped.

        A transform without a state learns one from these rows if `learn`, and otherwise ends the evaluation.
        """
        columns, kept, n_rows = cols.complete(columns, n_rows, usable, contents)
        todo, released = list(factors), set[str]()
        values: dict[str, Numbers | Categories] = {}
        waiting: list[Call] = []
        while todo and n_rows:
            waiting, missing = [], np.zeros(n_rows, bool)
            for factor in todo:
                try:
                    values[factor] = self._factor(factor, columns, n_rows, released)
                    if factor in self._trees:
                        missing |= values[factor].missing()
                except _Wait as wait:
                    waiting.append(call := wait.args[0])
                    if call.is_vector and len(call.x) == n_rows:
                        missing |= np.isnan(call.x)
            if drop and missing.any():
                rows = np.flatnonzero(~missing)
                columns = (
                    {name: cols.take(series, rows) for name, series in columns.items()}
                    if waiting
                    else {}
                )
                values = {factor: value.take(rows) for factor, value in values.items()}
                waiting = [
                    c._replace(x=c.x[rows]) if c.is_vector and len(c.x) == n_rows else c
                    for c in waiting
                ]
                kept, n_rows = rows if kept is None else kept[rows], len(rows)
            for call in waiting:
                if call.key not in self.states and call.is_vector and np.isinf(call.x).any():
                    raise ValueError(
                        f"The term {call.factor!r} cannot learn from infinite values. Drop those rows."
                    )
            if not learn and any(call.key not in self.states for call in waiting):
                break
            released.update(call.key for call in waiting)
            todo = [call.factor for call in waiting]
        return Evaluated(values, waiting, kept, n_rows)

    def _factor(
        self, factor: str, columns: Mapping[str, pd.Series], n_rows: int, released: set[str]
    ) -> Any:
        tree = self.formula.factors[factor]
        if isinstance(tree, Column):
            series = columns[tree.id]
            labelled = cols.has_labels(series, f"Column {tree.id!r}")
            return Categories(series) if labelled else Numbers([cols.as_numbers(series)])

        def call(number: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not getattr(function, "__is_stateful_transform__", False):
                return function(*args, **kwargs)
            x = args[0]
            if cols.is_vector(x) and cols.is_numeric(x):
                x = np.asarray(x, np.float64)
            outermost = number == 0 and isinstance(tree, ast.Call)
            made = Call(f"{factor} #{number}", factor, outermost, function, x, args[1:], kwargs)
            if made.key not in released:
                raise _Wait(made)
            return _transform(made, self.states.setdefault(made.key, {}))

        def read(name: str, as_float: bool) -> pd.Series:
            series = columns[name]
            if series.dtype.kind not in "iu":
                return series
            return series.astype(
                np.float64 if as_float else np.int64 if series.dtype.itemsize < 8 else series.dtype
            )

        names = {
            **FUNCTIONS,
            **self.context,
            "__builtins__": builtins,
            "__call": call,
            "__read": read,
        }
        try:
            with np.errstate(all="ignore"):  # a NaN drops its row, and the caller reports that
                value = eval(compile(self._trees[factor], "<formula>", "eval"), names)
        except (_Wait, Warning):
            raise
        except Exception as error:
            raise ValueError(
                f"Cannot evaluate the term {factor!r}. {type(error).__name__}: {error}"
            ) from error
        return interpret(value, n_rows, f"The term {factor!r}")


def _transform(call: Call, state: dict[Any, Any]) -> Any:
    kwargs = call.kwargs
    if call.function is FUNCTIONS["bs"] and "extrapolation" not in kwargs and len(call.args) < 7:
        # formulaic would refuse a new value that is beyond the training range. R warns, and goes on.
        kwargs = {**kwargs, "extrapolation": "extend"}
        low, high = state.get("lower_bound", -np.inf), state.get("upper_bound", np.inf)
        if np.any((call.x < low) | (call.x > high)):
            warn(
                f"{call.factor} is extrapolated beyond its bounds, {low:g} to {high:g}. "
                "Give it extrapolation='extend' or 'clip' to choose how, without this warning."
            )
    if call.function is FUNCTIONS["poly"] and not state and not call.settings["raw"]:
        degree = call.settings["degree"]
        if len(np.unique(call.x[:1000])) <= degree and len(np.unique(call.x)) <= degree:
            raise ValueError("The degree must be less than the number of distinct values.")
    return call.function(call.x, *call.args, **kwargs, _state=state)


class _Prepare(ast.NodeTransformer):
    """Route an expression's columns through `__read`, and its calls, numbered, through `__call`."""

    def __init__(self, tree: ast.expr):
        nodes = list(ast.walk(tree))
        called = {
            dotted(node.func).removeprefix("np.") for node in nodes if isinstance(node, ast.Call)
        }
        grows = called & {"power", "square", "poly"} or any(
            isinstance(node, ast.Mult | ast.Pow) for node in nodes
        )
        # Products of integers overflow without a word. Inside C(...) they stay integers, which name the levels.
        self.as_float, self.calls = bool(grows) and "C" not in called, 0
        self.tree = ast.fix_missing_locations(ast.Expression(self.visit(copy.deepcopy(tree))))

    def visit_Column(self, node: Column) -> ast.expr:
        return ast.Call(
            ast.Name("__read", ast.Load()), [ast.Constant(node.id), ast.Constant(self.as_float)], []
        )

    def visit_Call(self, node: ast.Call) -> ast.expr:
        number, self.calls = self.calls, self.calls + 1
        self.generic_visit(node)
        return ast.Call(
            ast.Name("__call", ast.Load()),
            [ast.Constant(number), node.func, *node.args],
            node.keywords,
        )
