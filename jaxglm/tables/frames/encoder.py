"""A pandas or polars frame as a design: numbers as they are, and text as integer codes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict

import numpy as np

from jaxglm.errors import listing
from jaxglm.tables.frames import columns as frames
from jaxglm.tables.frames.coding import Coding, DropFirst, Term
from jaxglm.tables.frames.columns import Frame
from jaxglm.tables.frames.layout import Encoded, Layout, Value
from jaxglm.tables.frames.levels import (
    Census,
    Gather,
    Labels,
    Level,
    alone,
    census,
    factorize,
    merge_censuses,
    plain,
)
from jaxglm.tables.frames.series import as_numbers, content, has_labels

if TYPE_CHECKING:
    import pandas as pd


class _Share(TypedDict):
    """What one process found in its rows."""

    names: list[str]
    contents: dict[str, str]
    censuses: dict[str, Census]


class FrameEncoder:
    """Makes every column of a frame a term, and later frames into the same design columns.

    `columns` are the frame's, and `contents` says what each held. `names` are the design's.
    """

    def __init__(
        self,
        columns: Sequence[Hashable],
        contents: Mapping[str, str],
        levels: Mapping[str, list[Level]],
        intercept: bool,
        drop_first: DropFirst,
    ) -> None:
        self.columns = tuple(columns)
        self.contents = dict(contents)
        self.intercept = intercept
        self._levels = dict(levels)
        codings = {
            name: Coding.indicators(name, levels[name]) if name in levels else Coding([name])
            for name in map(str, columns)
        }
        terms = [Term(name, (name,)) for name in codings]
        self._layout = Layout(terms, codings, intercept, drop_first)
        self.names = self._layout.names
        self.terms = self._layout.terms

    @classmethod
    def learn(
        cls,
        frame: Frame,
        *,
        intercept: bool = True,
        drop_first: DropFirst = True,
        gather: Gather = alone,
    ) -> tuple[Self, Encoded]:
        """The encoder and the training design. A gap is an error; NaN is left to the caller."""
        names = frames.column_names(frame)
        columns = frames.read(frame, names).columns
        values = {name: _training_value(name, series) for name, series in columns.items()}
        mine: _Share = {
            "names": list(columns),
            "contents": {name: content(series) for name, series in columns.items()},
            "censuses": {
                name: census(columns[name], value)
                for name, value in values.items()
                if isinstance(value, Labels)
            },
        }
        shares = [share for share in gather(mine if len(frame) else None) if share is not None]
        _check_agreement(shares)
        first = shares[0]
        levels = {
            name: merge_censuses(share["censuses"][name] for share in shares)["levels"]
            for name in first["censuses"]
        }
        names = names if len(frame) else first["names"]
        encoder = cls(names, first["contents"], levels, intercept, drop_first)
        dtype = frames.precision(columns.values())
        return encoder, encoder._layout.encode(values, None, len(frame), dtype)

    def encode(self, frame: Frame, *, unseen: str = "error") -> Encoded:
        """The design columns of a frame's complete rows."""
        rows = frames.complete(frames.read(frame, self.columns))
        frames.check_contents(rows, self.contents)
        values = {
            name: factorize(series) if name in self._levels else _value(name, series)
            for name, series in rows.columns.items()
            if rows.n_rows
        }
        dtype = frames.precision(rows.columns.values())
        return self._layout.encode(values, rows.kept, rows.n_rows, dtype, unseen)

    def to_json(self) -> dict[str, Any]:
        """Everything learned, as JSON values."""
        return {
            "columns": [plain(name) for name in self.columns],
            "contents": self.contents,
            "levels": self._levels,
            "intercept": bool(self.intercept),
            "drop_first": self._layout.drop_first,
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


def _value(name: str, series: pd.Series) -> Value:
    return factorize(series) if has_labels(series, f"Column {name!r}") else [as_numbers(series)]


def _training_value(name: str, series: pd.Series) -> Value:
    value = _value(name, series)
    if isinstance(value, Labels):
        missing = value.codes < 0
    elif isinstance(series.dtype, np.dtype):
        return value
    else:
        missing = np.isnan(value[0])
    if missing.any():
        raise ValueError(
            f"Column {name!r} has a missing value in row {missing.argmax()} ({missing.sum()} in "
            "all). Fill or drop those rows, or use a formula, which drops them."
        )
    return value


def _check_agreement(shares: list[_Share]) -> None:
    if not shares:
        raise ValueError("The frame has no rows.")
    first, *others = map(_description, shares)
    for other in others:
        if other != first:
            differing = sorted({name for name, _, _ in set(first) ^ set(other)})
            raise ValueError(
                "The processes' frames disagree on the names or types of columns: "
                f"{listing(differing) or 'their order'}."
            )


def _description(share: _Share) -> list[tuple[str, str, bool]]:
    return [(name, share["contents"][name], name in share["censuses"]) for name in share["names"]]
