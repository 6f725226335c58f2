"""Refusing a term whose value in one row depends on the other rows, such as `x - x.mean()`.

A term can call anything, so it is judged by what it does: some rows are evaluated alone, and must
get the values that they had among the others. A transform passes, because its state is fixed.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxglm.tables.formulas.evaluation import Evaluated, Evaluator
from jaxglm.tables.formulas.expressions import calls_in, function_name
from jaxglm.tables.formulas.factors import Numbers
from jaxglm.tables.formulas.names import names_in
from jaxglm.tables.formulas.safety import offender
from jaxglm.tables.frames.columns import Rows
from jaxglm.tables.frames.levels import plain
from jaxglm.tables.frames.series import as_numbers, is_numeric

_SPACED_ROWS = 5
# A function may round differently for one row than for many, in float32 too.
_RELATIVE_TOLERANCE = 1e-5
_SPREAD_TOLERANCE = 1e-6  # as a share of the column's standard deviation, for values near zero


class _Outcome(NamedTuple):
    """What a factor came to. If its transform has yet to learn, what that was called with."""

    shared: str  # by all rows: the names of the columns, or the transform's arguments
    numbers: list[np.ndarray]
    labels: pd.Series | None


def doubtful_factors(evaluator: Evaluator) -> list[str]:
    """The factors that are not made only of functions known to work a row at a time."""
    return [
        factor
        for factor, tree in evaluator.formula.factors.items()
        if offender(tree) is not None
        or names_in(tree) & evaluator.context.keys()
        or "isin" in map(function_name, calls_in(tree))  # its second argument may be a column
    ]


def check_rowwise(evaluator: Evaluator, factors: list[str], found: Evaluated) -> None:
    """Refuse any of these factors that depends on other rows. `found` has their values in some."""
    for factor in factors:
        columns = {name: found.rows.columns[name] for name in evaluator.formula.columns([factor])}
        rows = Rows(columns, found.rows.n_rows)
        together = _outcome(found, factor)
        tolerances = [_SPREAD_TOLERANCE * _spread(x) for x in together.numbers]
        for row in _telling_rows(rows, together.numbers):
            try:
                alone = evaluator.evaluate([factor], rows.take(np.array([row])), drop=False)
            except ValueError as error:
                raise _refusal(factor, found) from error
            if not _agree(_outcome(alone, factor), together, row, tolerances):
                raise _refusal(factor, found)


def _outcome(found: Evaluated, factor: str) -> _Outcome:
    for call in found.waiting:
        if call.factor == factor:
            data = [call.x] if found.is_per_row(call) else []
            return _Outcome(repr((call.args, call.kwargs)), data, None)
    value = found.values[factor]
    if isinstance(value, Numbers):
        return _Outcome(repr(value.fields), value.columns, None)
    return _Outcome("labels", [], value.series)


def _agree(alone: _Outcome, together: _Outcome, row: int, tolerances: list[float]) -> bool:
    if alone.shared != together.shared or len(alone.numbers) != len(together.numbers):
        return False
    if alone.labels is not None and together.labels is not None:
        return plain(alone.labels.iloc[0]) == plain(together.labels.iloc[row])
    own = np.array([x[0] for x in alone.numbers], float)
    among_others = np.array([x[row] for x in together.numbers], float)
    return np.allclose(own, among_others, _RELATIVE_TOLERANCE, np.array(tolerances))


def _spread(x: np.ndarray) -> float:
    finite = x[np.isfinite(x)]
    return float(finite.std(dtype=np.float64)) if len(finite) else 0.0


def _telling_rows(rows: Rows, arrays: list[np.ndarray]) -> list[int]:
    """Rows from all over, and the extremes and gaps, where alone a clip or a fill would show."""
    chosen = set(np.linspace(0, rows.n_rows - 1, _SPACED_ROWS).astype(int).tolist())
    inputs = [as_numbers(series) for series in rows.columns.values() if is_numeric(series)]
    for x in (*inputs, *arrays[:1]):
        if not np.isnan(x).all():
            chosen |= {int(np.nanargmin(x)), int(np.nanargmax(x))}
    chosen |= {int(series.isna().argmax()) for series in rows.columns.values()}
    return sorted(chosen)


def _refusal(factor: str, found: Evaluated) -> ValueError:
    if any(call.factor == factor for call in found.waiting):
        return ValueError(
            f"The term {factor!r} cannot be learned in batches: what its transform is given "
            "depends on the other rows. Use center, scale, poly, bs or cr with fixed arguments, "
            "or compute it beforehand."
        )
    return ValueError(
        f"The term {factor!r} depends on the other rows: a row alone does not get the value that "
        "it has among them, so predictions would be wrong. Use center(...) or scale(...), which "
        "are learned once, write its constants out, or compute it beforehand as a column."
    )
