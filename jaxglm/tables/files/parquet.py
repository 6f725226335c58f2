"""One Parquet file, read a row group at a time. Its declared types are trusted."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jaxglm.tables.files.kinds import Column, Kind


def _kind(name: str, declared: pa.DataType) -> Kind:
    if pa.types.is_dictionary(declared):
        return _kind(name, declared.value_type)
    if pa.types.is_nested(declared):
        raise ValueError(
            f"column {name!r} holds {declared}, not one value per row. Leave it out, or flatten it."
        )
    if pa.types.is_null(declared):
        return "empty"
    if pa.types.is_boolean(declared):
        return "boolean"
    if pa.types.is_integer(declared):
        return "integer"
    return "float" if pa.types.is_floating(declared) or pa.types.is_decimal(declared) else "text"


class ParquetFile:
    """The counterpart of `DelimitedFile`, whose parts are row groups."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with pq.ParquetFile(path) as file:
            self._metadata, self._schema = file.metadata, file.schema_arrow
        self.parts: int = self._metadata.num_row_groups
        self.names = [name for name in self._schema.names if not name.startswith("__index_level_")]
        self.columns: dict[str, Column] = {}

    def survey(self, names: Sequence[str]) -> None:
        leaves = {
            self._metadata.schema.column(i).path: i for i in range(self._metadata.num_columns)
        }
        for name in names:
            declared = self._schema.field(name).type
            kind = _kind(name, declared)
            has_missing = self._may_have_nulls(leaves[name])
            levels = (
                self._levels(name) if kind == "text" and pa.types.is_dictionary(declared) else None
            )
            self.columns[name] = Column(kind, has_missing, levels=levels)

    def rows(self, part: int) -> int:
        return self._metadata.row_group(part).num_rows

    def read(
        self, part: int, kinds: dict[str, Kind], rows: int, shared: bool
    ) -> Iterator[pa.Table]:
        # A small buffer in place of whole column chunks keeps memory flat however long the row group is.
        with pq.ParquetFile(
            self._path, metadata=self._metadata, buffer_size=1 << 16, pre_buffer=False
        ) as file:
            for batch in file.iter_batches(rows, row_groups=[part], columns=list(kinds)):
                yield pa.Table.from_batches([batch])

    def _may_have_nulls(self, leaf: int) -> bool:
        statistics = (
            self._metadata.row_group(p).column(leaf).statistics
            for p in range(self.parts)
            if self.rows(p)
        )
        return any(s is None or not s.has_null_count or s.null_count for s in statistics)

    def _levels(self, name: str) -> tuple[str, ...]:
        """A categorical column's own order of levels, which sets the reference level."""
        levels: dict[str, None] = {}
        for part in range(self.parts):
            for table in self.read(part, {name: "text"}, 1 << 20, shared=False):
                levels.update(
                    dict.fromkeys(table[name].chunk(0).dictionary.cast(pa.string()).to_pylist())
                )
        return tuple(levels)
