"""Many table files as one table, read in batches."""

import codecs
import dataclasses
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxglm.errors import listing, unknown
from jaxglm.tables.files.kinds import Column, Kind
from jaxglm.tables.files.mixing import interleave, recut
from jaxglm.tables.files.options import MISSING, Options
from jaxglm.tables.files.partitions import find_partitions, judge_partition
from jaxglm.tables.files.paths import PathLike, expand, top_folder
from jaxglm.tables.files.reading import TableFile
from jaxglm.tables.files.spelling import respell

Seed = int | Sequence[int] | None

_BATCH_BYTES = 2**25
_TEXT_BYTES = 32  # that a cell is taken to need
_NUMBER_BYTES = 8
_MIXED_PARTS = 8  # files or row groups that a shuffled pass reads at once
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}


def scan(
    source: PathLike | Iterable[PathLike],
    *,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    skip: int | None = None,
    missing: str | Iterable[str] = MISSING,
) -> "Scan":
    """Open local CSV, TSV or Parquet files, compressed or not, as one table of any size.

    `source` is a file, a glob, a folder, or a list of them. A glob's or a folder's files come in
    sorted order, and folders such as `year=2024` become columns. The keywords apply to CSV and TSV,
    and are needed only where an error asks for them:

    - `decimal`, `thousands`: the marks in numbers, where 1,234 or 1.234 could be read either way.
    - `encoding`: any that Python knows. The default is UTF-8.
    - `separator`: one character. The default is whichever of tab, semicolon, comma and bar fits.
    - `skip`: the number of rows above the header. By default a title is recognised.
    - `missing`: the cells, besides empty ones, that are missing values, in place of NA, null etc.
    """
    try:
        codec = codecs.lookup(encoding or "utf-8").name
    except LookupError:
        raise ValueError(
            f"Unknown encoding {encoding!r}. Try 'utf-8', 'cp1252' or 'utf-16'."
        ) from None
    encoding = None if codec.startswith("utf-8") else codec
    cells = tuple(map(str, _listed(missing)))
    options = Options(decimal, thousands, encoding, separator, skip, cells)
    sources = _listed(source)
    paths = [path for one in sources for path in expand(one)]
    if not paths:
        raise ValueError("scan needs at least one file.")
    return Scan(paths, options, top_folder(sources, paths))


def _listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | os.PathLike) else list(items)


class _Part(NamedTuple):
    """A stretch of a file that can be read by itself."""

    table: TableFile
    number: int

    @property
    def n_rows(self) -> int:
        return self.table.reader.n_rows(self.number)


class Scan:
    """A table in files. Make one with `scan`, and pass it wherever a formula takes a frame.

    `files` are the paths, and `columns` the names. `row_labels` are those of the columns that were
    a frame's index or R's row names, which a formula's `.` leaves out.
    """

    def __init__(self, paths: Sequence[Path], options: Options, top: Path) -> None:
        self.files = list(paths)
        self._options = options
        self._tables = [TableFile(path, options) for path in paths]
        first, *others = self._tables
        for other in others:
            other.spell_as(first.names)
            if differing := sorted(set(first.names) ^ set(other.names)):
                raise ValueError(
                    f"'{first.path}' and '{other.path}' have different columns: only one has "
                    f"{listing(differing)}."
                )
        for name, values in find_partitions(paths, top).items():
            if name.casefold() not in map(str.casefold, first.names):
                column = judge_partition(values, first.reader.pandas_types.get(name))
                for table, value in zip(self._tables, values, strict=True):
                    table.add_constant(name, value, column)
        self.columns: list[str] = first.names
        self.row_labels = first.reader.row_labels

    def __repr__(self) -> str:
        return f"Scan(files: {listing(self.files, 2)}; columns: {listing(self.columns)})"

    def fingerprint(self) -> dict[str, Any]:
        """Plain values that differ if a file or an option does."""
        options = dataclasses.asdict(self._options) | {"missing": list(self._options.missing)}
        files = [[str(table.path), *table.stamp] for table in self._tables]
        return {"files": files, "options": options}

    def header(self, wanted: Iterable[str]) -> list[str]:
        """`columns`, spelled as they are wanted wherever that differs only in letter case."""
        return respell(self.columns, wanted)

    def count(self) -> int:
        """The number of rows. It is free once any batches have been asked for."""
        for table in self._tables:
            table.survey([])
        return sum(part.n_rows for part in self._parts())

    def batches(
        self,
        columns: Iterable[str] | None = None,
        *,
        rows: int | None = None,
        text: Iterable[str] = (),
        verbatim: Iterable[str] = (),
        seed: Seed = None,
    ) -> Iterator[pd.DataFrame]:
        """Frames of `rows` rows (by default about 32 MB; the last has the rest), with fixed dtypes.

        A column is found whatever its letter case, and named as it was asked for. Its first use
        checks all its cells, before this returns. Columns in `text` may hold anything: they are
        numbers if every cell is one, and otherwise text. Columns in `verbatim` are text regardless.
        Rows are indexed by their place in the pass: in order, or with a `seed` shuffled.
        """
        if rows is not None and rows < 1:
            raise ValueError(f"rows must be at least 1, not {rows}.")
        names = self._find(self.columns if columns is None else _listed(columns))
        for table in self._tables:
            table.survey(list(names.values()))
        if not self.count():
            raise ValueError(f"There are no rows of data in {listing(self.files)}.")
        text = set(_listed(text))
        verbatim = set(_listed(verbatim))
        plan = {
            own: self._plan(own, asked in text, asked in verbatim) for asked, own in names.items()
        }
        sizes = itertools.repeat(rows or _default_rows(plan))
        return _frames(recut(self._stream(plan, seed), sizes), plan, names)

    def read(
        self,
        columns: Iterable[str] | None = None,
        *,
        text: Iterable[str] = (),
        verbatim: Iterable[str] = (),
    ) -> pd.DataFrame:
        """All rows in one frame, with the dtypes that `batches` gives."""
        return next(self.batches(columns, rows=sys.maxsize, text=text, verbatim=verbatim))

    def _parts(self) -> list[_Part]:
        return [_Part(table, k) for table in self._tables for k in range(table.reader.n_parts)]

    def _find(self, wanted: list[str]) -> dict[str, str]:
        """Each wanted column's name in `columns`."""
        if not wanted:
            raise ValueError("Choose at least one column to read.")
        own = dict(zip(self.header(wanted), self.columns, strict=True))
        for name in wanted:
            if name not in own:
                raise unknown(f"column of '{self.files[0]}':", name, self.columns)
        return {name: own[name] for name in wanted}

    def _plan(self, name: str, may_be_text: bool, verbatim: bool) -> Column:
        """The one way to read a column in every file."""
        found = [table.columns[name] for table in self._tables]
        has_spelling = not isinstance(found[0].own_type, pa.BaseExtensionType)
        if verbatim and has_spelling:
            return Column("text", True)
        kind = self._common_kind(name, may_be_text or verbatim)
        levels = None
        if all(column.levels is not None for column in found):
            levels = tuple(dict.fromkeys(level for c in found for level in c.levels or ()))
        own_type = self._common_type(name) if kind == "other" else None
        return Column(kind, any(c.has_missing for c in found), levels=levels, own_type=own_type)

    def _common_kind(self, name: str, may_be_text: bool) -> Kind:
        holders: dict[Kind, Path] = {}
        for table in self._tables:
            column = table.columns[name]
            if column.fault and not may_be_text:
                raise ValueError(f"Column {name!r} of '{table.path}' {column.fault()}")
            if column.kind != "empty":
                holders.setdefault(column.kind, table.path)
        if holders.keys() <= {"integer", "long", "float"}:
            widest: tuple[Kind, ...] = ("float", "long", "integer")
            return next((kind for kind in widest if kind in holders), "float")
        if len(holders) > 1 and not may_be_text:
            kinds = " but ".join(f"{kind} in '{path}'" for kind, path in holders.items())
            raise ValueError(
                f"Column {name!r} is {kinds}. Make the files agree, or write it in C(...)."
            )
        return "text" if len(holders) > 1 else min(holders)

    def _common_type(self, name: str) -> pa.DataType:
        """The type that holds every file's dates or times, whatever their units."""
        columns = [table.columns[name] for table in self._tables]
        schemas = [pa.schema({name: c.own_type}) for c in columns if c.kind == "other"]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").field(name).type
        except pa.ArrowException as error:
            raise ValueError(f"The files disagree on column {name!r}. {error}.") from None

    def _stream(self, plan: Mapping[str, Column], seed: Seed) -> Iterator[pa.Table]:
        rows = _default_rows(plan)
        parts = self._parts()
        if seed is None:
            yield from _read_parts(parts, plan, rows, shared=False)
        else:
            rng = np.random.default_rng(seed)
            parts = [parts[k] for k in rng.permutation(len(parts))]
            hands = [parts[k::_MIXED_PARTS] for k in range(min(_MIXED_PARTS, len(parts)))]
            shared = len(hands) > 1
            each = max(rows // _MIXED_PARTS, 1) if shared else rows
            streams = [_read_parts(hand, plan, each, shared) for hand in hands]
            totals = [sum(part.n_rows for part in hand) for hand in hands]
            yield from interleave(streams, totals, rows, rng)
        for table in self._tables:
            table.check_unchanged()


def _read_parts(
    parts: list[_Part], plan: Mapping[str, Column], rows: int, shared: bool
) -> Iterator[pa.Table]:
    for table, number in parts:
        yield from table.read(number, plan, rows, shared)


def _default_rows(plan: Mapping[str, Column]) -> int:
    n_text = sum(column.kind in ("text", "other") for column in plan.values())
    row_bytes = n_text * _TEXT_BYTES + (len(plan) - n_text) * _NUMBER_BYTES
    return max(_BATCH_BYTES // row_bytes, 1)


def _frames(
    tables: Iterator[pa.Table], plan: Mapping[str, Column], names: Mapping[str, str]
) -> Iterator[pd.DataFrame]:
    start = 0
    for table in tables:
        columns = {asked: _values(table[own], plan[own]) for asked, own in names.items()}
        yield pd.DataFrame(columns, pd.RangeIndex(start, start + len(table)), copy=False)
        start += len(table)


def _values(
    values: pa.ChunkedArray, column: Column
) -> np.ndarray | pd.api.extensions.ExtensionArray:
    """Values whose pandas dtype follows the whole column, not what this batch happens to hold."""
    if column.levels is not None:
        codes = pc.index_in(values, pa.array(column.levels, values.type)).fill_null(-1)
        return pd.Categorical.from_codes(codes.to_numpy(), column.levels)
    if column.kind == "long":
        return pd.arrays.ArrowExtensionArray(values)
    if column.kind in ("text", "other"):
        return values.to_pandas().array
    if column.has_missing and column.kind != "float":
        return values.to_pandas(types_mapper=_NULLABLE.get).array
    return np.require(values.to_numpy(), requirements="W")
