"""Learning a formula's levels and transforms from data that comes in batches, and on several processes."""

import base64
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxglm.tables.formulas.batched.states import learn_state
from jaxglm.tables.formulas.batched.tallies import Tally, together
from jaxglm.tables.formulas.evaluation import Call, Evaluated, Evaluator
from jaxglm.tables.formulas.factors import Categories, Numbers
from jaxglm.tables.formulas.safety import offender
from jaxglm.tables.frames import columns as cols
from jaxglm.tables.frames.levels import Gather, Level, census, factorize, merge_censuses, plain

Batch = tuple[Any, np.ndarray | None]  # a frame, and which of its rows are usable


class Source:
    """Reads of the data. Looking at its first batches does not cost a read of its own."""

    def __init__(self, batches: Callable[[], Iterable[Batch]]):
        self._batches = batches
        self._open: Iterator[Batch] | None = iter(batches())
        self.head = next(self._open, None)

    def skip(self) -> None:
        """Move past a first batch that has no row to learn from."""
        self.head = next(self._open, None) if self._open else None

    def read(self) -> Iterator[Batch]:
        if self._open is None:
            self._open = iter(self._batches())
        elif self.head is not None:
            head, self.head = self.head, None
            yield head
        yield from self._open
        self.close()

    def close(self) -> None:
        getattr(self._open, "close", lambda: None)()
        self._open = None


class Survey:
    """Fills an evaluator's states, and finds the `levels`, `contents` and an `example` value of each factor.

    All processes plan their reads by evaluating one shared row, so one that has no rows asks the same questions.
    """

    def __init__(self, evaluator: Evaluator, source: Source, gather: Gather):
        self._evaluator, self._source, self._gather = evaluator, source, gather
        self._factors, self._columns = list(evaluator.formula.factors), evaluator.formula.columns()
        row = self._shared_row()
        self.contents = {name: cols.content(series) for name, series in row.items()}
        self.levels: dict[str, list[Level]] = {}
        while True:
            self.example, waiting, _, _ = evaluator.evaluate(self._factors, row, 1, drop=False)
            labelled = [
                f for f, v in self.example.items() if isinstance(v, Categories) and v.levels is None
            ]
            if not waiting:
                break
            # The levels can share this read, unless what follows may still drop rows.
            last = all(
                call.outermost and call.settings.get("extrapolation") != "na" for call in waiting
            )
            self._learn(waiting, labelled if last else [])
        if any(factor not in self.levels for factor in labelled):
            self._read([], labelled)

    def _shared_row(self) -> dict[str, pd.Series]:
        mine = None
        while mine is None and self._source.head is not None:
            frame, usable = self._source.head
            columns = cols.read(frame, self._columns)
            found = self._evaluator.evaluate(self._factors, columns, len(frame), usable)
            if not found.n_rows:
                self._source.skip()
                continue
            last = np.array([len(frame) - 1 if found.kept is None else found.kept[-1]])
            row = {name: cols.take(series, last) for name, series in columns.items()}
            self._check_rowwise(found, self._evaluator.evaluate(self._factors, row, 1, drop=False))
            mine = base64.b64encode(
                pa.ipc.serialize_pandas(pd.DataFrame(row), preserve_index=False)
            ).decode()
        shared = next((row for row in self._gather(mine) if row is not None), None)
        if shared is None:
            raise _no_rows()
        return cols.read(pa.ipc.deserialize_pandas(base64.b64decode(shared)), self._columns)

    def _check_rowwise(self, batch: Evaluated, alone: Evaluated) -> None:
        """Refuse the likes of `x - x.mean()`, which would quietly take another mean in each batch."""
        in_batch, by_itself = _last_row(batch), _last_row(alone)
        for factor, tree in self._evaluator.formula.factors.items():
            (notes, numbers), (same_notes, same_numbers) = in_batch[factor], by_itself[factor]
            if offender(tree) and not (
                notes == same_notes and np.allclose(numbers, same_numbers, 1e-5, 0)
            ):
                raise ValueError(
                    f"The term {factor!r} cannot be learned in batches: its value in one row depends on the others. "
                    "Use center, scale, poly, bs or cr with fixed arguments, or compute it beforehand."
                )

    def _learn(self, calls: list[Call], labelled: list[str]) -> None:
        """Learn these calls' states with shared reads. The first read also finds the labelled factors' levels."""
        keys = [call.key for call in calls]
        reads = together(*map(learn_state, calls))
        try:
            tallies = next(reads)
            while True:
                tallies = reads.send(
                    self._read([(keys[tally.asker], tally) for tally in tallies], labelled)
                )
                labelled = []
        except StopIteration as stop:
            self._evaluator.states.update(zip(keys, stop.value, strict=True))

    def _read(self, asked: list[tuple[str, Tally]], labelled: list[str]) -> list[Any]:
        """One read, on every process: totals each tally over its call's data, and finds these factors' levels."""
        totals: list[Any] = [None] * len(asked)
        censuses: dict[str, Any] = dict.fromkeys(labelled)
        n_rows = 0
        with closing(self._source):
            for frame, usable in self._source.read():
                columns = cols.read(frame, self._columns)
                found = self._evaluator.evaluate(
                    self._factors, columns, len(frame), usable, contents=self.contents
                )
                if not found.n_rows:
                    continue
                n_rows += found.n_rows
                data = {call.key: call.x for call in found.waiting}
                totals = [
                    tally.add(total, data[key])
                    for (key, tally), total in zip(asked, totals, strict=True)
                ]
                for factor in labelled:
                    series = found.values[factor].labels()
                    censuses[factor] = merge_censuses(
                        [censuses[factor], census(series, factorize(series))]
                    )
        lists = [total and [np.asarray(part).tolist() for part in total] for total in totals]
        shares = self._gather({"n_rows": n_rows, "totals": lists, "censuses": censuses})
        if not any(share["n_rows"] for share in shares):
            raise _no_rows()
        for factor in labelled:
            self.levels[factor] = merge_censuses(share["censuses"][factor] for share in shares)[
                "levels"
            ]
        return [
            tally.total([share["totals"][place] for share in shares])
            for place, (_, tally) in enumerate(asked)
        ]


def _last_row(found: Evaluated) -> dict[str, tuple[Any, list[float]]]:
    """For each factor, what must be equal and what must be close, whichever rows came with the last one."""
    last: dict[str, tuple[Any, list[float]]] = {
        call.factor: (repr((call.args, call.kwargs)), [call.x[-1]] if call.is_vector else [])
        for call in found.waiting
    }
    for factor, value in found.values.items():
        if isinstance(value, Numbers):
            last[factor] = len(value.columns), [x[-1] for x in value.columns]
        else:
            last[factor] = plain(value.series.iloc[-1]), []
    return last


def _no_rows() -> ValueError:
    return ValueError(
        "No rows are left to fit: the data is empty, or every row has a missing value."
    )
