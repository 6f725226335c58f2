"""Learning a formula's levels and transforms from batches of rows, on one process or several."""

import base64
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxglm.tables.formulas.batched.states import learn_state
from jaxglm.tables.formulas.batched.tallies import Summary, Tally, together
from jaxglm.tables.formulas.evaluation import Evaluated, Evaluator
from jaxglm.tables.formulas.factors import Categories, Factor
from jaxglm.tables.formulas.rowwise import check_rowwise, doubtful_factors
from jaxglm.tables.formulas.transforms import Call
from jaxglm.tables.frames import columns as frames
from jaxglm.tables.frames.columns import Batch, Rows
from jaxglm.tables.frames.levels import (
    Census,
    Gather,
    Level,
    census,
    check_exact,
    factorize,
    merge_censuses,
    plain,
)
from jaxglm.tables.frames.series import content

_NO_ROWS = "No rows are left to fit: the data is empty, or every row has a missing value."


class Source:
    """Reads of the data. Looking at its first batch, `head`, does not cost a read of its own."""

    def __init__(self, batches: Callable[[], Iterable[Batch]]) -> None:
        self._batches = batches
        self._open: Iterator[Batch] | None = iter(batches())
        self.head = next(self._open, None)

    def column_names(self) -> list[Level]:
        """The names in the first batch, if there is one."""
        return [] if self.head is None else list(map(plain, frames.column_names(self.head[0])))

    def skip(self) -> None:
        """Move past a first batch that has no row to learn from."""
        self.head = next(self._open, None) if self._open else None

    def read(self) -> Iterator[Batch]:
        """Every batch, but for those skipped."""
        if self._open is None:
            self._open = iter(self._batches())
        elif self.head is not None:
            yield self.head
            self.head = None
        yield from self._open
        self.close()

    def close(self) -> None:
        """End the read that is under way."""
        if isinstance(self._open, Generator):
            self._open.close()
        self._open = None


class _Question(NamedTuple):
    """A tally of the data of the call with this key."""

    key: str
    tally: Tally


class Survey:
    """Fills an evaluator's states, and finds the factors' `levels` and an `example` of each.

    All processes plan their reads by evaluating one shared row, so that one with no rows asks the
    same questions as the others.
    """

    def __init__(self, evaluator: Evaluator, source: Source, gather: Gather) -> None:
        self._evaluator = evaluator
        self._source = source
        self._gather = gather
        self._factors = list(evaluator.formula.factors)
        self._columns = evaluator.formula.columns()
        self._doubtful = doubtful_factors(evaluator)
        row = self._shared_row()
        self.contents = {name: content(series) for name, series in row.columns.items()}
        self.levels: dict[str, list[Level]] = {}
        found = evaluator.evaluate(self._factors, row, drop=False)
        while found.waiting:
            # The levels can share this read, unless what follows may still drop rows.
            is_last = all(map(_drops_no_rows, found.waiting))
            self._learn(found.waiting, _labelled(found) if is_last else [])
            found = evaluator.evaluate(self._factors, row, drop=False)
        if self._doubtful or not self.levels.keys() >= set(_labelled(found)):
            self._read([], _labelled(found))
        self.example: dict[str, Factor] = found.values

    def _shared_row(self) -> Rows:
        """The same complete row, on every process."""
        mine = None
        while mine is None and self._source.head is not None:
            frame, usable = self._source.head
            rows = frames.read(frame, self._columns)
            found = self._evaluator.evaluate(self._factors, rows, usable)
            if found.rows.n_rows:
                check_rowwise(self._evaluator, self._doubtful, found)
                mine = _as_text(found.rows.take(np.array([found.rows.n_rows - 1])))
            else:
                self._source.skip()
        shared = next(filter(None, self._gather(mine)), None)
        if shared is None:
            raise ValueError(_NO_ROWS)
        table = pa.ipc.open_stream(base64.b64decode(shared)).read_all()
        return frames.read(table.to_pandas(ignore_metadata=True), self._columns)

    def _learn(self, calls: list[Call], labelled: list[str]) -> None:
        """Learn these calls' states with shared reads, and in the first these factors' levels."""
        keys = [call.key for call in calls]
        reads = together(*map(learn_state, calls))
        try:
            tallies = next(reads)
            while True:
                questions = [_Question(keys[tally.asker], tally) for tally in tallies]
                tallies = reads.send(self._read(questions, labelled))
                labelled = []
        except StopIteration as stop:
            self._evaluator.states.update(zip(keys, stop.value, strict=True))

    def _read(self, questions: list[_Question], labelled: list[str]) -> list[Summary | None]:
        """One read on every process, which answers the questions and finds the factors' levels."""
        totals: list[Summary | None] = [None] * len(questions)
        censuses: dict[str, Census | None] = dict.fromkeys(labelled)
        n_rows = 0
        with closing(self._source):
            for found in self._evaluated_batches():
                n_rows += found.rows.n_rows
                data = {call.key: call.x for call in found.waiting}
                for place, (key, tally) in enumerate(questions):
                    totals[place] = tally.add(totals[place], data[key])
                for factor in labelled:
                    censuses[factor] = merge_censuses([censuses[factor], _census(found, factor)])
        as_json = [total and [np.asarray(part).tolist() for part in total] for total in totals]
        shares = self._gather({"n_rows": n_rows, "totals": as_json, "censuses": censuses})
        if not any(share["n_rows"] for share in shares):
            raise ValueError(_NO_ROWS)
        for factor in labelled:
            whole = merge_censuses(share["censuses"][factor] for share in shares)
            self.levels[factor] = whole["levels"]
        return [
            question.tally.total([share["totals"][place] for share in shares])
            for place, question in enumerate(questions)
        ]

    def _evaluated_batches(self) -> Iterator[Evaluated]:
        for frame, usable in self._source.read():
            rows = frames.read(frame, self._columns)
            found = self._evaluator.evaluate(self._factors, rows, usable, contents=self.contents)
            if found.rows.n_rows:
                # In every batch, because a column may be constant in the first.
                check_rowwise(self._evaluator, self._doubtful, found)
                yield found


def _drops_no_rows(call: Call) -> bool:
    return call.outermost and call.settings().get("extrapolation") != "na"


def _labelled(found: Evaluated) -> list[str]:
    """The factors whose levels must be found in the data."""
    return [
        factor
        for factor, value in found.values.items()
        if isinstance(value, Categories) and value.levels is None
    ]


def _census(found: Evaluated, factor: str) -> Census:
    series = found.values[factor].labels()
    labels = factorize(series)
    check_exact(labels, f"The term {factor!r}")
    return census(series, labels)


def _as_text(rows: Rows) -> str:
    serialized = pa.ipc.serialize_pandas(pd.DataFrame(rows.columns), preserve_index=False)
    return base64.b64encode(serialized).decode()
