"""A formula as a design: learning its levels and transforms, applying them, and saving them."""

import copy
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Self

import numpy as np

from jaxglm.errors import listing
from jaxglm.tables.formulas import safety
from jaxglm.tables.formulas.evaluation import Evaluated, Evaluator
from jaxglm.tables.formulas.factors import Factor, Numbers
from jaxglm.tables.formulas.names import Context, check_subtracted, outside_names
from jaxglm.tables.formulas.packing import pack, pack_constants, unpack
from jaxglm.tables.formulas.rowwise import check_rowwise, doubtful_factors
from jaxglm.tables.formulas.syntax import Formula, parse
from jaxglm.tables.frames import columns as frames
from jaxglm.tables.frames.coding import Coding, DropFirst
from jaxglm.tables.frames.columns import Batch, Frame, Rows
from jaxglm.tables.frames.layout import Encoded, Layout, Value
from jaxglm.tables.frames.levels import (
    Gather,
    Labels,
    Level,
    alone,
    as_classes,
    as_levels,
    check_exact,
    factorize,
    plain,
    recode,
)
from jaxglm.tables.frames.series import as_series, content, is_vector, tidy

Response = np.ndarray | Labels | None


class FormulaEncoder:
    """Turns frames into a formula's design columns and response, by what it learned in training.

    `columns` and `response_columns` are the frame's, and `contents` says what each held. `names`
    are the design's. `classes` are the response's, if it holds labels.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        columns: Iterable[Hashable],
        contents: Mapping[str, str],
        codings: Mapping[str, Coding],
        intercept: bool,
        drop_first: DropFirst,
        lacking: Sequence[str] = (),
    ) -> None:
        parsed = evaluator.formula
        self._evaluator = evaluator
        self._parsed = parsed
        self._lacking = list(lacking)  # the caller's functions, if a loaded model was given none
        self._originals = {str(name): name for name in columns}
        self.formula = parsed.text
        self.contents = dict(contents)
        self.intercept = bool(intercept and parsed.intercept)
        self._layout = Layout(parsed.terms, codings, self.intercept, drop_first)
        self.names = self._layout.names
        self.terms = self._layout.terms
        self.columns = self._columns_of(parsed.predictors)
        self.response_name = parsed.response
        self.response_columns: tuple[Hashable, ...] = ()
        self.classes: np.ndarray | None = None
        if parsed.response is not None:
            self.response_columns = self._columns_of([parsed.response])
            self.classes = _classes(parsed.response, codings[parsed.response])

    def _columns_of(self, factors: Iterable[str]) -> tuple[Hashable, ...]:
        return tuple(self._originals.get(name, name) for name in self._parsed.columns(factors))

    @classmethod
    def learn(
        cls,
        formula: str,
        frame: Frame,
        *,
        intercept: bool = True,
        drop_first: DropFirst = True,
        usable: np.ndarray | None = None,
        trust: bool = True,
        context: Context | None = None,
        exclude: Sequence[Hashable] = (),
    ) -> tuple[Self, Encoded, Response]:
        """The encoder, design and response of the complete and `usable` rows, and of no others.

        A `.` stands for the columns that are neither in the response nor in `exclude`.
        """
        names = frames.column_names(frame)
        vectors = _callers_vectors(frame, context if trust and context else {})
        evaluator = _evaluator(formula, names, exclude, trust, context, vectors)
        check_subtracted(evaluator.formula, [str(name) for name in names])
        rows = _read_with_vectors(frame, evaluator.formula.columns(), vectors)
        found = evaluator.evaluate(list(evaluator.formula.factors), rows, usable, learn=True)
        if not found.rows.n_rows:
            raise _no_rows(rows)
        check_rowwise(evaluator, doubtful_factors(evaluator), found)
        values = _values(found, ())
        levels = {}
        for factor, value in values.items():
            if isinstance(value, Labels):
                check_exact(value, f"The term {factor!r}")
                levels[factor] = as_levels(value.classes)
        contents = {name: content(series) for name, series in rows.columns.items()}
        codings = _codings(found.values, levels)
        encoder = cls(evaluator, names, contents, codings, intercept, drop_first)
        return encoder, encoder._design(rows, found, values, "error"), encoder._response(values)

    @classmethod
    def learn_batches(
        cls,
        formula: str,
        batches: Callable[[], Iterable[Batch]],
        *,
        intercept: bool = True,
        drop_first: DropFirst = True,
        trust: bool = True,
        context: Context | None = None,
        exclude: Sequence[Hashable] = (),
        gather: Gather = alone,
    ) -> Self:
        """The encoder that `learn` would find from every process's batches put together.

        Each call of `batches` is one read of the data. All processes must call this together.
        """
        from jaxglm.tables.formulas.batched.survey import Source, Survey

        with closing(Source(batches)) as source:
            names = next(filter(None, gather(source.column_names())), None)
            if names is None:
                raise ValueError("The data has no rows.")
            evaluator = _evaluator(formula, names, exclude, trust, context)
            survey = Survey(evaluator, source, gather)
        codings = _codings(survey.example, survey.levels)
        return cls(evaluator, names, survey.contents, codings, intercept, drop_first)

    def encode(self, frame: Frame, *, unseen: str = "error") -> Encoded:
        """The design columns of a frame's complete rows. The response is not read."""
        rows, found, values = self._evaluate(frame, self._parsed.predictors, None)
        return self._design(rows, found, values, unseen)

    def encode_labelled(
        self, frame: Frame, *, usable: np.ndarray | None = None, unseen: str = "error"
    ) -> tuple[Encoded, Response]:
        """The design columns and the response of a frame's complete and `usable` rows."""
        rows, found, values = self._evaluate(frame, list(self._parsed.factors), usable)
        return self._design(rows, found, values, unseen), self._response(values)

    def _evaluate(
        self, frame: Frame, factors: list[str], usable: np.ndarray | None
    ) -> tuple[Rows, Evaluated, dict[str, Value]]:
        if self._lacking:
            raise ValueError(
                f"The formula {self.formula!r} uses {listing(self._lacking)}, which could not be "
                "saved with it. Supply them in `context` when loading, with trust=True."
            )
        rows = frames.read(frame, self._parsed.columns(factors))
        found = self._evaluator.evaluate(factors, rows, usable, contents=self.contents)
        if not found.rows.n_rows:
            return rows, found, {}
        if found.waiting:
            raise ValueError(
                f"The saved model lacks the training state of {found.waiting[0].factor!r}."
            )
        labelled = {f for f in factors if self._layout.codings[f].levels is not None}
        return rows, found, _values(found, labelled)

    def _design(
        self, given: Rows, found: Evaluated, values: Mapping[str, Value], unseen: str
    ) -> Encoded:
        predictors = {factor: values[factor] for factor in self._parsed.predictors if values}
        dtype = frames.precision(given.columns[str(name)] for name in self.columns)
        return self._layout.encode(predictors, found.rows.kept, found.rows.n_rows, dtype, unseen)

    def _response(self, values: Mapping[str, Value]) -> Response:
        if self.response_name is None:
            return None
        value = values.get(self.response_name)  # None if there are no rows
        what = f"The response {self.response_name!r}"
        if self.classes is None:
            if isinstance(value, Labels):
                raise ValueError(
                    f"{what} is categorical here, but was numeric in training. "
                    "Convert it to numbers."
                )
            return np.empty(0) if value is None else value[0]
        if not isinstance(value, Labels):
            return Labels(np.empty(0, np.int32), self.classes)
        return Labels(recode(value, as_levels(self.classes), what, None), self.classes)

    def to_json(self) -> dict[str, Any]:
        """Everything learned, as JSON values, with the caller's constants but not its functions."""
        context = self._evaluator.context
        constants = pack_constants(context)
        codings = {f: self._layout.codings[f]._asdict() for f in self._parsed.factors}
        named = [factor for factor, coding in codings.items() if coding.pop("named")]
        return {
            "formula": self.formula,
            "legacy": self._parsed.legacy,
            "columns": [plain(name) for name in self._columns_of(self._parsed.factors)],
            "dot": self._parsed.dot,
            "contents": self.contents,
            "codings": list(codings.values()),
            "named": named,
            "states": pack(self._evaluator.states),
            "constants": constants,
            "needs": [name for name in context if name not in constants] + self._lacking,
            "intercept": self.intercept,
            "drop_first": self._layout.drop_first,
        }

    @classmethod
    def from_json(
        cls, saved: Mapping[str, Any], *, trust: bool = False, context: Context | None = None
    ) -> Self:
        """The saved encoder. Unless trusted, its formula is checked; nothing else in it is run."""
        names = [str(name) for name in saved["columns"]]
        parsed = parse(saved["formula"], names, saved["dot"], saved.get("legacy", True))
        if not trust:
            safety.check(parsed)
        context = context if trust and context else {}
        lacking = [name for name in saved["needs"] if name not in context]
        known = {name: unpack(value) for name, value in saved["constants"].items()}
        known |= {name: context[name] for name in saved["needs"] if name in context}
        used = known if lacking else outside_names(parsed, names, known, trust)
        named = set(saved.get("named", ()))
        codings = {
            factor: Coding(**coding, named=factor in named)
            for factor, coding in zip(parsed.factors, saved["codings"], strict=True)
        }
        return cls(
            Evaluator(parsed, used, unpack(saved["states"])),
            saved["columns"],
            saved["contents"],
            codings,
            saved["intercept"],
            saved["drop_first"],
            lacking,
        )


def check_formula(
    formula: str, columns: Sequence[str], trust: bool, context: Context | None = None
) -> Formula:
    """Refuse a formula that these columns cannot serve, before any rows are read."""
    parsed = _evaluator(formula, columns, (), trust, context).formula
    check_subtracted(parsed, columns)
    return parsed


def _evaluator(
    formula: str,
    columns: Sequence[Hashable],
    exclude: Sequence[Hashable],
    trust: bool,
    context: Context | None,
    vectors: Collection[str] = (),
) -> Evaluator:
    names = [str(name) for name in columns]
    excluded = {str(name) for name in exclude}
    parsed = parse(formula, [*names, *vectors], [name for name in names if name not in excluded])
    if not trust:
        safety.check(parsed)
    used = outside_names(parsed, names, context if trust and context else {}, trust)
    # Copied, so that the caller's later changes to a list of knots cannot reach the predictions.
    copies = {name: copy.deepcopy(used[name]) for name in pack_constants(used)}
    return Evaluator(parsed, used | copies, {})


def _callers_vectors(frame: Frame, context: Context) -> dict[str, object]:
    """The caller's variables with a value for each row. As columns, they lose the same rows."""
    return {
        name: value
        for name, value in context.items()
        if is_vector(value) and len(value) == len(frame) and name not in frame.columns
    }


def _read_with_vectors(frame: Frame, names: list[str], vectors: Mapping[str, object]) -> Rows:
    used = {name: vectors[name] for name in names if name in vectors}
    frames.check_row_order(frame, **used)
    rows = frames.read(frame, [name for name in names if name not in used])
    rows.columns.update({name: tidy(as_series(x), repr(name)) for name, x in used.items()})
    return rows


def _values(found: Evaluated, labelled: Collection[str]) -> dict[str, Value]:
    """Each factor's columns, or its labels. Those in `labelled` have labels whatever they hold."""
    values: dict[str, Value] = {}
    for factor, value in found.values.items():
        if isinstance(value, Numbers) and factor not in labelled:
            values[factor] = value.columns
        else:
            values[factor] = factorize(value.labels())
    return values


def _codings(values: Mapping[str, Factor], levels: Mapping[str, list[Level]]) -> dict[str, Coding]:
    return {
        factor: value.coding(factor, levels.get(factor, [])) for factor, value in values.items()
    }


def _classes(response: str, coding: Coding) -> np.ndarray | None:
    if coding.levels is not None:
        return as_classes(coding.levels)
    if len(coding.full) != 1:
        raise ValueError(
            f"The response {response!r} must be one column, but has {len(coding.full)}."
        )
    return None


def _no_rows(rows: Rows) -> ValueError:
    if not rows.n_rows:
        return ValueError("The data has no rows.")
    if empty := [name for name, series in rows.columns.items() if series.isna().all()]:
        return ValueError(f"No rows are left to fit: every value is missing in {listing(empty)}.")
    return ValueError(
        "No rows are left to fit: each has a missing value, or a term that evaluates to NaN."
    )
