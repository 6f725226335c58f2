"""The terms in which every format describes its columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import pyarrow as pa

from jaxglm.tables.frames.series import LONG_DIGITS

# "long" is whole numbers beyond 64 bits. "other" is dates, times and so on, which keep their type.
Kind = Literal["empty", "integer", "long", "float", "boolean", "text", "other"]

_ARROW_TYPES: dict[Kind, pa.DataType] = {
    "empty": pa.float64(),
    "integer": pa.int64(),
    "long": pa.decimal256(LONG_DIGITS, 0),
    "float": pa.float64(),
    "boolean": pa.bool_(),
    "text": pa.large_string(),
}


@dataclass(frozen=True)
class Column:
    """What one file holds in one column, or how a scan reads it from all."""

    kind: Kind
    has_missing: bool
    mark: str | None = None  # the decimal mark, where numbers need more than a plain cast
    levels: tuple[object, ...] | None = None  # the categories that the file declares, in its order
    fault: Callable[[], str] | None = None  # words the cause, for text that looks meant as numbers
    own_type: pa.DataType | None = None  # which the kind "other" keeps

    @property
    def arrow_type(self) -> pa.DataType:
        """The type that the column is read as."""
        return _ARROW_TYPES.get(self.kind, self.own_type)


class Reader(Protocol):
    """One file in one format. Its errors say what is wrong, and the caller says where."""

    names: list[str]
    row_labels: list[str]  # the columns that hold what was a frame's index
    pandas_types: dict[str, str]  # of the frame that it was saved from, where that is recorded
    n_parts: int  # that can be read independently

    def survey(self, names: Sequence[str]) -> list[Column]:
        """What these columns hold."""

    def n_rows(self, part: int) -> int:
        """The number of rows in a part. It is known after any survey."""

    def read(
        self, part: int, kinds: Mapping[str, Kind], rows: int, shared: bool
    ) -> Iterator[pa.RecordBatch]:
        """Surveyed columns, in types that cast to these kinds, at most `rows` at a time.

        `shared` says that other files are being read too.
        """
