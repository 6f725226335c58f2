"""A formula as a design: learning its levels and transforms, applying them to any frame, and saving them."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxglm.errors import listing
from jaxglm.tables.formulas import safety
from jaxglm.tables.formulas.batched.survey import Batch, Source, Survey
from jaxglm.tables.formulas.evaluation import Evaluated, Evaluator
from jaxglm.tables.formulas.factors import Categories, Numbers
from jaxglm.tables.formulas.names import outside_names
from jaxglm.tables.formulas.packing import pack, pack_constants, unpack
from jaxglm.tables.formulas.syntax import Formula, parse
from jaxglm.tables.frames import columns as cols
from jaxglm.tables.frames.layout import Coding, Encoded, Layout, Value
from jaxglm.tables.frames.levels import (
    Gather,
    Labels,
    Level,
    alone,
    as_levels,
    factorize,
    plain,
    recode,
)

Response = np.ndarray | Labels | None


class FormulaEncoder:
    """Turns frames into the design columns and the response of a formula, by what it learned from training rows."""

    def __init__(
        self,
        evaluator: Evaluator,
        columns: Iterable[Hashable],
        contents: Mapping[str, str],
        codings: Mapping[str, Coding],
        intercept: bool,
        drop_first: bool,
        lacking: Sequence[str] = (),
    ):
        self._evaluator, self._contents, self._lacking = evaluator, dict(contents), list(lacking)
        self._parsed = parsed = evaluator.formula
        self.formula, self.response_name = parsed.text, parsed.response
        self.intercept = bool(intercept and parsed.intercept)
        self._layout = Layout(parsed.terms, codings, self.intercept, drop_first)
        self.names, self.terms = self._layout.names, self._layout.terms
        originals = {str(name): name for name in columns}
        self._columns = [originals.get(name, name) for name in parsed.columns()]
        self.columns = tuple(
            originals.get(name, name) for name in parsed.columns(parsed.predictors)
        )
        responses = [] if parsed.response is None else [parsed.response]
        self.response_columns = tuple(
            originals.get(name, name) for name in parsed.columns(responses)
        )
        self.classes: np.ndarray | None = None
        for coding in (codings[response] for response in responses):
            if coding.levels is not None:
                mixed = len({type(level) for level in coding.levels}) > 1
                self.classes = np.array(coding.levels, dtype=object if mixed else None)
            elif len(coding.full) != 1:
                raise ValueError(
                    f"The response {parsed.response!r} must be one column, but has {len(coding.full)}."
                )

    @classmethod
    def learn(
        cls,
        formula: str,
        frame: Any,
        *,
        intercept: bool = True,
        drop_first: bool = True,
        usable: np.ndarray | None = None,
        trust: bool = True,
        context: Mapping[str, Any] | None = None,
        exclude: Sequence[Hashable] = (),
    ) -> tuple[Self, Encoded, Response]:
        """The encoder, and the design and response of the complete and `usable` rows, from which alone it learns.

        A `.` stands for the columns that are neither in the response nor in `exclude`.
        """
        names = cols.column_names(frame)
        # The caller's arrays with a value for each row become columns, so that they lose the same rows.
        visible = context if trust and context else {}
        arrays = {
            k: v
            for k, v in visible.items()
            if cols.is_vector(v) and len(v) == len(frame) and k not in names
        }
        evaluator = _evaluator(formula, names, exclude, trust, context, list(arrays))
        parsed = evaluator.formula
        columns = cols.read(frame, [name for name in parsed.columns() if name not in arrays])
        columns |= {
            k: cols.tidy(cols.as_series(arrays[k]), repr(k))
            for k in parsed.columns()
            if k in arrays
        }
        found = evaluator.evaluate(parsed.factors, columns, len(frame), usable, learn=True)
        if not found.n_rows:
            raise _no_rows(columns, len(frame))
        values = _values(found, ())
        levels = {
            factor: as_levels(v.classes) for factor, v in values.items() if isinstance(v, Labels)
        }
        contents = {name: cols.content(series) for name, series in columns.items()}
        encoder = cls(
            evaluator, names, contents, _codings(found.values, levels), intercept, drop_first
        )
        return encoder, encoder._design(found, values, columns, "error"), encoder._response(values)

    @classmethod
    def learn_batches(
        cls,
        formula: str,
        batches: Callable[[], Iterable[Batch]],
        *,
        intercept: bool = True,
        drop_first: bool = True,
        trust: bool = True,
        context: Mapping[str, Any] | None = None,
        exclude: Sequence[Hashable] = (),
        gather: Gather = alone,
    ) -> Self:
        """The encoder that `learn` would find from every process's batches put together.

        Each call of `batches` is one read of the data, as (frame, usable) pairs. All processes must call this together.
        """
        with closing(Source(batches)) as source:
            mine = source.head and [plain(name) for name in cols.column_names(source.head[0])]
            names = next((names for names in gather(mine) if names), None)
            if names is None:
                raise _no_rows({}, 0)
            evaluator = _evaluator(formula, names, exclude, trust, context)
            survey = Survey(evaluator, source, gather)
        return cls(
            evaluator,
            names,
            survey.contents,
            _codings(survey.example, survey.levels),
            intercept,
            drop_first,
        )

    def encode(self, frame: Any, *, unseen: str = "error") -> Encoded:
        """The design columns of a frame's complete rows. The response is not read."""
        return self._design(*self._evaluate(frame, self._parsed.predictors, None), unseen)

    def encode_labelled(
        self, frame: Any, *, usable: np.ndarray | None = None, unseen: str = "error"
    ) -> tuple[Encoded, Response]:
        """The design columns and the response of a frame's complete and `usable` rows."""
        found, values, columns = self._evaluate(frame, list(self._parsed.factors), usable)
        return self._design(found, values, columns, unseen), self._response(values)

    def _evaluate(
        self, frame: Any, factors: list[str], usable: np.ndarray | None
    ) -> tuple[Evaluated, dict[str, Value], dict[str, pd.Series]]:
        if self._lacking:
            raise ValueError(
                f"The formula {self.formula!r} uses {listing(self._lacking)}, which could not be saved with it. "
                "Supply them in `context` when loading, with trust=True."
            )
        columns = cols.read(frame, self._parsed.columns(factors))
        found = self._evaluator.evaluate(
            factors, columns, len(frame), usable, contents=self._contents
        )
        if found.waiting and found.n_rows:
            raise ValueError(
                f"The saved model lacks the training state of {found.waiting[0].factor!r}."
            )
        labelled = [factor for factor in factors if self._layout.codings[factor].levels is not None]
        return found, _values(found, labelled) if found.n_rows else {}, columns

    def _design(
        self,
        found: Evaluated,
        values: Mapping[str, Value],
        columns: Mapping[str, pd.Series],
        unseen: str,
    ) -> Encoded:
        predictors = {factor: values[factor] for factor in self._parsed.predictors if found.n_rows}
        dtype = cols.precision(columns[str(name)] for name in self.columns)
        return self._layout.encode(predictors, found.kept, found.n_rows, dtype, unseen)

    def _response(self, values: Mapping[str, Value]) -> Response:
        if self.response_name is None:
            return None
        value, what = values.get(self.response_name), f"The response {self.response_name!r}"
        if self.classes is None:
            if isinstance(value, Labels):
                raise ValueError(
                    f"{what} is categorical here, but was numeric in training. Convert it to numbers."
                )
            return np.empty(0) if value is None else value[0]
        if not isinstance(value, Labels):
            return Labels(np.empty(0, np.int32), self.classes)
        return Labels(recode(value, as_levels(self.classes), what, None), self.classes)

    def to_json(self) -> dict[str, Any]:
        """Everything learned, as JSON values. The caller's constants are included, but of its functions only names."""
        constants = pack_constants(self._evaluator.context)
        return {
            "formula": self.formula,
            "columns": [plain(name) for name in self._columns],
            "dot": self._parsed.dot,
            "contents": self._contents,
            "codings": [self._layout.codings[factor]._asdict() for factor in self._parsed.factors],
            "states": pack(self._evaluator.states),
            "constants": constants,
            "needs": [name for name in self._evaluator.context if name not in constants]
            + self._lacking,
            "intercept": self.intercept,
            "drop_first": bool(self._layout.drop_first),
        }

    @classmethod
    def from_json(
        cls,
        saved: Mapping[str, Any],
        *,
        trust: bool = False,
        context: Mapping[str, Any] | None = None,
    ) -> Self:
        """The saved encoder. Unless trusted, its formula is checked first; nothing else in it is ever run."""
        names = [str(name) for name in saved["columns"]]
        parsed = _checked(saved["formula"], names, saved["dot"], trust)
        given = {
            name: context[name] for name in saved["needs"] if trust and context and name in context
        }
        lacking = [name for name in saved["needs"] if name not in given]
        known = {name: unpack(value) for name, value in saved["constants"].items()} | given
        used = {} if lacking else outside_names(parsed, names, known, trust)
        evaluator = Evaluator(parsed, known if lacking else used, unpack(saved["states"]))
        codings = {
            factor: Coding(**c) for factor, c in zip(parsed.factors, saved["codings"], strict=True)
        }
        settings = saved["intercept"], saved["drop_first"]
        return cls(evaluator, saved["columns"], saved["contents"], codings, *settings, lacking)


def _checked(formula: str, columns: Sequence[str], dot: Sequence[str], trust: bool) -> Formula:
    parsed = parse(formula, columns, dot)
    if not trust:
        safety.check(parsed)
    return parsed


def _evaluator(
    formula: str,
    columns: Sequence[Hashable],
    exclude: Sequence[Hashable],
    trust: bool,
    context: Mapping[str, Any] | None,
    arrays: Sequence[str] = (),
) -> Evaluator:
    names, excluded = [str(name) for name in columns], {str(name) for name in exclude}
    parsed = _checked(
        formula, [*names, *arrays], [name for name in names if name not in excluded], trust
    )
    used = outside_names(parsed, names, context if trust and context else {}, trust)
    # Copied, so that the caller's later changes to a list of knots cannot reach the predictions.
    return Evaluator(
        parsed, used | {name: copy.deepcopy(used[name]) for name in pack_constants(used)}, {}
    )


def _values(found: Evaluated, labelled: Sequence[str]) -> dict[str, Value]:
    return {
        factor: value.columns
        if isinstance(value, Numbers) and factor not in labelled
        else factorize(value.labels())
        for factor, value in found.values.items()
    }


def _codings(
    values: Mapping[str, Numbers | Categories], levels: Mapping[str, list[Level]]
) -> dict[str, Coding]:
    return {
        factor: value.coding(factor, levels.get(factor, [])) for factor, value in values.items()
    }


def _no_rows(columns: Mapping[str, pd.Series], n_rows: int) -> ValueError:
    if not n_rows:
        return ValueError("The data has no rows.")
    if empty := [name for name, series in columns.items() if series.isna().all()]:
        return ValueError(f"No rows are left to fit: every value is missing in {listing(empty)}.")
    return ValueError(
        "No rows are left to fit: each has a missing value, or a term that evaluates to NaN."
    )


def check_formula(
    formula: str, columns: Sequence[str], trust: bool, context: Mapping[str, Any] | None = None
) -> Formula:
    """Refuse a formula that these columns cannot serve, before any rows are read."""
    return _evaluator(formula, columns, (), trust, context).formula
