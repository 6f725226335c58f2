"""Evaluating a formula's factors on the rows where they all have a value."""

import ast
import builtins
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxglm.tables.formulas import names, rewriting
from jaxglm.tables.formulas.expressions import Column, columns_in
from jaxglm.tables.formulas.factors import Categories, Factor, Numbers, interpret
from jaxglm.tables.formulas.syntax import Formula
from jaxglm.tables.formulas.transforms import Call, State
from jaxglm.tables.frames.columns import Rows, check_contents, complete
from jaxglm.tables.frames.series import as_numbers, has_labels, is_long, is_numeric, is_vector


@dataclass
class Evaluated:
    """The factors' values in `rows`, and the calls of transforms that hold up the other factors."""

    rows: Rows
    values: dict[str, Factor] = field(default_factory=dict)
    waiting: list[Call] = field(default_factory=list)

    def missing(self, factors: Sequence[str]) -> np.ndarray:
        """Which rows are NaN in one of these factors, or in the data of a waiting call."""
        missing = np.zeros(self.rows.n_rows, bool)
        for factor in self.values.keys() & factors:
            missing |= self.values[factor].missing()
        for call in filter(self.is_per_row, self.waiting):
            missing |= np.isnan(call.x)
        return missing

    def take(self, positions: np.ndarray) -> "Evaluated":
        """The same for some of the rows."""
        values = {factor: value.take(positions) for factor, value in self.values.items()}
        waiting = [
            call._replace(x=call.x[positions]) if self.is_per_row(call) else call
            for call in self.waiting
        ]
        return Evaluated(self.rows.take(positions), values, waiting)

    def is_per_row(self, call: Call) -> bool:
        """Whether a call's data is one number for each of these rows."""
        return call.is_vector and len(call.x) == self.rows.n_rows


class _Wait(Exception):
    """Leaves an expression at a call whose turn has not come."""

    def __init__(self, call: Call) -> None:
        self.call = call


class Evaluator:
    """Runs a formula's expressions, and keeps what its transforms have learned in `states`."""

    def __init__(self, formula: Formula, context: names.Context, states: dict[str, State]) -> None:
        self.formula = formula
        self.context = dict(context)
        self.states = states
        code = {
            factor: tree for factor, tree in formula.factors.items() if not isinstance(tree, Column)
        }
        try:
            self._trees = {f: rewriting.rewrite(tree, formula.legacy) for f, tree in code.items()}
        except RecursionError:
            raise ValueError(f"The formula {formula.text!r} is nested too deeply.") from None
        self._functions = {f: names.names_in(tree) & names.FUNCTIONS for f, tree in code.items()}
        self._handled_gaps = {
            factor: rewriting.handled_gaps(tree)
            for factor, tree in code.items()
            if not formula.legacy
        }

    def evaluate(
        self,
        factors: Sequence[str],
        rows: Rows,
        usable: np.ndarray | None = None,
        *,
        contents: Mapping[str, str] | None = None,
        learn: bool = False,
        drop: bool = True,
    ) -> Evaluated:
        """Evaluate in rounds, so that a transform runs only once the NaN rows so far are dropped.

        A transform without a state learns one if `learn`, and otherwise ends the evaluation.
        `contents` is what the columns held in the rows that were learned from, if there were any.
        """
        found = Evaluated(complete(rows, usable, self._optional_columns(factors)))
        if contents is None:
            self._check_bare_columns(factors, found.rows)
        else:
            check_contents(found.rows, contents)
        released: set[str] = set()
        while factors and found.rows.n_rows:
            self._run_round(factors, found, released)
            missing = found.missing([factor for factor in factors if factor in self._trees])
            if drop and missing.any():
                found = found.take(np.flatnonzero(~missing))
            unlearned = [call for call in found.waiting if call.key not in self.states]
            _check_finite(unlearned)
            if unlearned and not learn:
                break
            released.update(call.key for call in found.waiting)
            factors = [call.factor for call in found.waiting]
        return found

    def _optional_columns(self, factors: Sequence[str]) -> set[str]:
        """The columns whose missing values are dealt with by each of these that reads them."""
        optional = set().union(*self._handled_gaps.values())
        for factor in factors if optional else ():
            read = set(columns_in([self.formula.factors[factor]]))
            optional -= read - self._handled_gaps.get(factor, set())
        return optional

    def _check_bare_columns(self, factors: Sequence[str], rows: Rows) -> None:
        """Refuse dates and the like, which are not numbers, nor labels unless in C(...)."""
        for factor in factors:
            tree = self.formula.factors[factor]
            if isinstance(tree, Column):
                has_labels(rows.columns[tree.id], f"Column {tree.id!r}")

    def _run_round(self, factors: Sequence[str], found: Evaluated, released: set[str]) -> None:
        found.waiting = []
        for factor in factors:
            try:
                found.values[factor] = self._value(factor, found.rows, released)
            except _Wait as wait:
                found.waiting.append(wait.call)

    def _value(self, factor: str, rows: Rows, released: set[str]) -> Factor:
        tree = self.formula.factors[factor]
        if isinstance(tree, Column):
            series = rows.columns[tree.id]
            if factor == self.formula.response and is_long(series):  # they may be class labels
                return Numbers([series.to_numpy(object)])
            return Numbers([as_numbers(series)]) if is_numeric(series) else Categories(series)

        legacy = self.formula.legacy

        def call(number: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
            if isinstance(function, np.ufunc) and len(args) > function.nin and not legacy:
                raise TypeError(f"{function.__name__} would write its result to its last argument.")
            if not getattr(function, "__is_stateful_transform__", False):
                return function(*args, **kwargs)
            x = args[0]
            if is_vector(x) and is_numeric(x):
                x = np.asarray(x, np.float64)
            outermost = number == 0 and isinstance(tree, ast.Call)
            made = Call(f"{factor} #{number}", factor, outermost, function, x, args[1:], kwargs)
            if made.key not in released:
                made.check_size()
                raise _Wait(made)
            return made.run(self.states.setdefault(made.key, {}))

        namespace = {name: names.function(name) for name in self._functions[factor]}
        namespace |= self.context | rewriting.HELPERS
        namespace |= {"__builtins__": builtins, rewriting.CALL: call}
        namespace[rewriting.READ] = rows.columns.__getitem__
        try:
            with np.errstate(all="ignore"):  # a NaN drops its row, and the caller reports that
                value = eval(compile(self._trees[factor], "<formula>", "eval"), namespace)
        except (_Wait, Warning):
            raise
        except Exception as error:
            raise ValueError(
                f"Cannot evaluate the term {factor!r}. {type(error).__name__}: {error}"
            ) from error
        return interpret(value, rows.n_rows, f"The term {factor!r}")


def _check_finite(unlearned: list[Call]) -> None:
    for call in unlearned:
        if call.is_vector and np.isinf(call.x).any():
            raise ValueError(
                f"The term {call.factor!r} cannot learn from infinite values. Drop those rows."
            )
