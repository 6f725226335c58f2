"""A pandas or polars frame as a design: numbers as they are, and text as integer codes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxglm.errors import listing
from jaxglm.tables.frames import columns as cols
from jaxglm.tables.frames.layout import Coding, Encoded, Layout, Term, Value
from jaxglm.tables.frames.levels import (
    Gather,
    Labels,
    Level,
    alone,
    census,
    factorize,
    merge_censuses,
    plain,
)


class FrameEncoder:
    """Makes every column of a frame a term, and later frames into the same design columns."""

    def __init__(
        self,
        columns: Sequence[Hashable],
        contents: Mapping[str, str],
        levels: Mapping[str, list[Level]],
        intercept: bool,
        drop_first: bool,
    ):
        self.columns, self.intercept = tuple(columns), intercept
        self._contents, self._levels = dict(contents), dict(levels)
        codings = {
            name: Coding.indicators(name, levels[name]) if name in levels else Coding([name])
            for name in map(str, columns)
        }
        self._layout = Layout(
            [Term(name, (name,)) for name in codings], codings, intercept, drop_first
        )
        self.names, self.terms = self._layout.names, self._layout.terms

    @classmethod
    def learn(
        cls, frame: Any, *, intercept: bool = True, drop_first: bool = True, gather: Gather = alone
    ) -> tuple[Self, Encoded]:
        """The encoder and the training columns. A missing value is an error, but floats are left to the caller."""
        names = cols.column_names(frame)
        columns = cols.read(frame, names)
        values = {name: _value(name, series) for name, series in columns.items()}
        _refuse_missing(columns, values)
        share = {
            "contents": [[name, cols.content(series)] for name, series in columns.items()],
            "levels": {
                name: census(columns[name], v)
                for name, v in values.items()
                if isinstance(v, Labels)
            },
        }
        first, *rest = shares = [
            s for s in gather(share if len(frame) else None) if s is not None
        ] or [None]
        if first is None:
            raise ValueError("The frame has no rows.")
        for other in rest:
            if (other["contents"], set(other["levels"])) != (
                first["contents"],
                set(first["levels"]),
            ):
                ours, theirs = (
                    {(*c, c[0] in s["levels"]) for c in s["contents"]} for s in (first, other)
                )
                differing = listing(sorted({name for name, *_ in ours ^ theirs})) or "their order"
                raise ValueError(
                    f"The processes' frames disagree on the names or types of columns: {differing}."
                )
        levels = {
            name: merge_censuses(s["levels"][name] for s in shares)["levels"]
            for name in first["levels"]
        }
        contents = dict(first["contents"])
        encoder = cls(
            names if len(frame) else list(contents), contents, levels, intercept, drop_first
        )
        return encoder, encoder._layout.encode(
            values, None, len(frame), cols.precision(columns.values())
        )

    def encode(self, frame: Any, *, unseen: str = "error") -> Encoded:
        """The design columns of a frame's complete rows."""
        columns, kept, n_rows = cols.complete(
            cols.read(frame, self.columns), len(frame), None, self._contents
        )
        values = {
            name: factorize(series) if name in self._levels else _value(name, series)
            for name, series in columns.items()
            if n_rows
        }
        return self._layout.encode(values, kept, n_rows, cols.precision(columns.values()), unseen)

    def to_json(self) -> dict[str, Any]:
        return {
            "columns": [plain(name) for name in self.columns],
            "contents": self._contents,
            "levels": self._levels,
            "intercept": bool(self.intercept),
            "drop_first": bool(self._layout.drop_first),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """The saved encoder. It holds no code, so it needs no trust."""
        return cls(
            saved["columns"],
            saved["contents"],
            saved["levels"],
            saved["intercept"],
            saved["drop_first"],
        )


def _value(name: str, series: Any) -> Value:
    return (
        factorize(series)
        if cols.has_labels(series, f"Column {name!r}")
        else [cols.as_numbers(series)]
    )


def _refuse_missing(columns: Mapping[str, Any], values: Mapping[str, Value]) -> None:
    for name, value in values.items():
        if not isinstance(value, Labels) and isinstance(columns[name].dtype, np.dtype):
            continue
        missing = value.codes < 0 if isinstance(value, Labels) else np.isnan(value[0])
        if missing.any():
            raise ValueError(
                f"Column {name!r} has a missing value in row {missing.argmax()} ({missing.sum()} in all). "
                "Fill or drop those rows, or use a formula, which drops them."
            )
