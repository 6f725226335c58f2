"""One Parquet file, read a row group at a time. Its declared types are trusted."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from jaxglm.tables.files.kinds import Column, Kind
from jaxglm.tables.frames.series import EXACT_INTEGERS

_BUFFER_BYTES = 2**16  # in place of whole column chunks, so that long row groups cost no memory
_SURVEY_ROWS = 2**20
_EXACT_DIGITS = 15  # in a float
_BEYOND_INT64 = 2**63

# This makes pandas register its Arrow types. Without them, periods would be read as integers.
pa.array(pd.array([], "period[D]"))


class ParquetFile:
    """A `Reader` whose parts are row groups."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with pq.ParquetFile(path) as file:
            self._metadata = file.metadata
            self._schema = file.schema_arrow
        leaves = range(self._metadata.num_columns)
        self._leaves = {self._metadata.schema.column(leaf).path: leaf for leaf in leaves}
        self.n_parts: int = self._metadata.num_row_groups
        self.names = [name for name in self._schema.names if not name.startswith("__index_level_")]
        frame = self._schema.pandas_metadata or {}
        self.row_labels = [name for name in frame.get("index_columns", ()) if name in self.names]
        self.pandas_types = {str(c["name"]): c["pandas_type"] for c in frame.get("columns", ())}

    def survey(self, names: Sequence[str]) -> list[Column]:
        """What these columns hold, from the file's own account of them where that is enough."""
        return [self._column(name) for name in names]

    def n_rows(self, part: int) -> int:
        """The number of rows in a row group."""
        return self._metadata.row_group(part).num_rows

    def read(
        self, part: int, kinds: Mapping[str, Kind], rows: int, shared: bool
    ) -> Iterator[pa.RecordBatch]:
        """These columns of a row group, as they are stored."""
        with pq.ParquetFile(
            self._path, metadata=self._metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False
        ) as file:
            for batch in file.iter_batches(rows, row_groups=[part], columns=list(kinds)):
                yield batch.select(list(kinds))

    def _column(self, name: str) -> Column:
        declared = self._schema.field(name).type
        is_coded = pa.types.is_dictionary(declared)
        stored = declared.value_type if is_coded else declared
        kind = self._kind(name, stored)
        has_missing = any(
            s is None or not s.has_null_count or s.null_count for s in self._statistics(name)
        )
        levels = self._levels(name) if is_coded and kind == "text" else None
        return Column(kind, has_missing, levels=levels, own_type=stored)

    def _kind(self, name: str, stored: pa.DataType) -> Kind:
        if pa.types.is_nested(stored):
            raise ValueError(
                f"column {name!r} holds {stored}, not one value per row. Leave it out, or "
                "flatten it."
            )
        if pa.types.is_null(stored):
            return "empty"
        if pa.types.is_boolean(stored):
            return "boolean"
        if pa.types.is_integer(stored):
            is_long = pa.types.is_uint64(stored) and self._may_reach(name, _BEYOND_INT64)
            return "long" if is_long else "integer"
        if pa.types.is_decimal(stored) and stored.scale == 0 and stored.precision > _EXACT_DIGITS:
            return "long" if self._may_reach(name, EXACT_INTEGERS) else "float"
        if pa.types.is_floating(stored) or pa.types.is_decimal(stored):
            return "float"
        is_other = pa.types.is_temporal(stored) or isinstance(stored, pa.BaseExtensionType)
        return "other" if is_other else "text"

    def _statistics(self, name: str) -> list[pq.Statistics | None]:
        """What the file records of a column in each row group."""
        if name not in self._leaves:
            return [None]
        groups = [self._metadata.row_group(part) for part in range(self.n_parts)]
        return [group.column(self._leaves[name]).statistics for group in groups if group.num_rows]

    def _may_reach(self, name: str, size: int) -> bool:
        return any(
            s is None or (max(-s.min, s.max) >= size if s.has_min_max else s.num_values)
            for s in self._statistics(name)
        )

    def _levels(self, name: str) -> tuple[str, ...]:
        """A categorical column's own order of levels, which sets the reference level."""
        levels: dict[str, None] = {}
        for part in range(self.n_parts):
            for batch in self.read(part, {name: "text"}, _SURVEY_ROWS, shared=False):
                levels |= dict.fromkeys(batch[name].dictionary.cast(pa.string()).to_pylist())
        return tuple(levels)
