"""Many table files as one table, read in batches."""

import codecs
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxglm.errors import listing, unknown
from jaxglm.tables.files.cells import MISSING, Options
from jaxglm.tables.files.kinds import Column, Kind
from jaxglm.tables.files.mixing import interleave, recut
from jaxglm.tables.files.paths import PathLike, expand
from jaxglm.tables.files.reading import TableFile

_BATCH_BYTES = 32 << 20
_LANES = 8  # files or row groups that a shuffled pass reads at once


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
    """Open local CSV, TSV or Parquet files, compressed or not, as one table that need not fit in memory.

    `source` is a file, a glob, a folder, or a list of them. A glob's or folder's files come in sorted order.
    The keywords apply to CSV and TSV, and are needed only where an error asks for them:

    - `decimal`, `thousands`: the marks in numbers, for when 1,234 or 1.234 could be read either way.
    - `encoding`: any that Python knows. The default is UTF-8.
    - `separator`: one character. The default is whichever of tab, semicolon, comma and bar fits.
    - `skip`: the number of rows above the header. By default a title is recognised.
    - `missing`: the cells, besides empty ones, that are missing values. It replaces NA, N/A, NaN, null and the like.
    """
    try:
        codec = codecs.lookup(encoding or "utf-8").name
    except LookupError:
        raise ValueError(
            f"Unknown encoding {encoding!r}. Try 'utf-8', 'cp1252' or 'utf-16'."
        ) from None
    encoding = None if codec.startswith("utf-8") else codec
    options = Options(
        decimal, thousands, encoding, separator, skip, tuple(map(str, _listed(missing)))
    )
    paths = [path.absolute() for one in _listed(source) for path in expand(one)]
    if not paths:
        raise ValueError("scan needs at least one file.")
    return Scan(paths, options)


def _listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | os.PathLike) else list(items)


class Scan:
    """A table in files. Make one with `scan`, and pass it wherever a formula takes a frame."""

    def __init__(self, paths: Sequence[Path], options: Options) -> None:
        self.files, self._options = list(paths), options
        self._tables = [TableFile(path, options) for path in paths]
        first = self._tables[0]
        self.columns: list[str] = first.names
        for other in self._tables[1:]:
            if differing := sorted(set(first.names) ^ set(other.names)):
                raise ValueError(
                    f"'{first.path}' and '{other.path}' have different columns: only one has {listing(differing)}."
                )

    def __repr__(self) -> str:
        return f"Scan(files: {listing(self.files, 2)}; columns: {listing(self.columns)})"

    def fingerprint(self) -> dict[str, Any]:
        """Plain values that differ if a file or an option does."""
        options = dataclasses.asdict(self._options) | {"missing": list(self._options.missing)}
        return {
            "files": [[str(table.path), *table.stamp] for table in self._tables],
            "options": options,
        }

    def count(self) -> int:
        """The number of rows. It is free once any batches have been asked for."""
        for table in self._tables:
            table.survey(list(table.columns) or [min(table.names, key=table.names.count)])
        return sum(table.rows(part) for table, part in self._parts())

    def batches(
        self,
        columns: Iterable[str] | None = None,
        *,
        rows: int | None = None,
        text: Iterable[str] = (),
        verbatim: Iterable[str] = (),
        seed: int | Sequence[int] | None = None,
    ) -> Iterator[pd.DataFrame]:
        """Frames of `rows` rows (about 32 MB by default; the last has the rest), all with the same dtypes.

        The first use of a column checks all its cells, before this returns. Columns in `text` may hold anything:
        they are numbers if every cell is one, and otherwise text. Columns in `verbatim` are text regardless.
        Rows come in order, indexed by their position in the whole table; with a `seed` they are shuffled.
        """
        if rows is not None and rows < 1:
            raise ValueError(f"rows must be at least 1, not {rows}.")
        plan = self._plan(columns, text, verbatim)
        return _frames(
            recut(self._stream(plan, seed), itertools.repeat(rows or _default_rows(plan))), plan
        )

    def read(
        self,
        columns: Iterable[str] | None = None,
        *,
        text: Iterable[str] = (),
        verbatim: Iterable[str] = (),
    ) -> pd.DataFrame:
        """All rows in one frame, with the dtypes that `batches` gives."""
        return next(self.batches(columns, rows=2**62, text=text, verbatim=verbatim))

    def _parts(self) -> list[tuple[TableFile, int]]:
        return [(table, part) for table in self._tables for part in range(table.parts)]

    def _plan(
        self, columns: Iterable[str] | None, text: Iterable[str], verbatim: Iterable[str]
    ) -> dict[str, Column]:
        names = list(dict.fromkeys(self.columns if columns is None else _listed(columns)))
        if not names:
            raise ValueError("Choose at least one column to read.")
        for name in names:
            if name not in self.columns:
                raise unknown(f"column of '{self.files[0]}':", name, self.columns)
        for table in self._tables:
            table.survey(names)
        if not self.count():
            raise ValueError(f"There are no rows of data in {listing(self.files)}.")
        text, verbatim = set(_listed(text)), set(_listed(verbatim))
        return {
            name: Column("text", True) if name in verbatim else self._agree(name, name in text)
            for name in names
        }

    def _agree(self, name: str, may_be_text: bool) -> Column:
        """The one way to read a column in every file."""
        found = [table.columns[name] for table in self._tables]
        holders: dict[Kind, Path] = {}
        for table, column in zip(self._tables, found, strict=True):
            if column.fault and not may_be_text:
                raise ValueError(f"Column {name!r} of '{table.path}' {column.fault()}")
            if column.kind != "empty":
                holders.setdefault(column.kind, table.path)
        if "float" in holders:
            holders.pop("integer", None)
        if len(holders) > 1 and not may_be_text:
            kinds = " but ".join(f"{kind} in '{path}'" for kind, path in holders.items())
            raise ValueError(
                f"Column {name!r} is {kinds}. Make the files agree, or write it in C(...)."
            )
        kind: Kind = "text" if len(holders) > 1 else next(iter(holders), "float")
        declared = [column.levels for column in found if column.levels is not None]
        levels = (
            tuple(dict.fromkeys(itertools.chain(*declared)))
            if len(declared) == len(found)
            else None
        )
        return Column(kind, any(column.has_missing for column in found), levels=levels)

    def _stream(
        self, plan: dict[str, Column], seed: int | Sequence[int] | None
    ) -> Iterator[pa.Table]:
        kinds, rows, parts = (
            {name: column.kind for name, column in plan.items()},
            _default_rows(plan),
            self._parts(),
        )

        def lane(parts: list[tuple[TableFile, int]], shared: bool) -> Iterator[pa.Table]:
            for table, part in parts:
                yield from table.read(
                    part, kinds, max(rows // _LANES, 1) if shared else rows, shared
                )

        if seed is None:
            yield from lane(parts, shared=False)
        else:
            rng = np.random.default_rng(seed)
            parts = [parts[i] for i in rng.permutation(len(parts))]
            dealt = [parts[i::_LANES] for i in range(min(_LANES, len(parts)))]
            totals = [sum(table.rows(part) for table, part in hand) for hand in dealt]
            yield from interleave(
                [lane(hand, shared=len(dealt) > 1) for hand in dealt], totals, rows, rng
            )
        for table in self._tables:
            table.check_unchanged()


def _default_rows(plan: dict[str, Column]) -> int:
    return max(
        _BATCH_BYTES // sum(32 if column.kind == "text" else 8 for column in plan.values()), 1
    )


def _frames(tables: Iterator[pa.Table], plan: dict[str, Column]) -> Iterator[pd.DataFrame]:
    start = 0
    for table in tables:
        index = pd.RangeIndex(start, start := start + len(table))
        yield pd.DataFrame(
            {name: _values(table[name], column) for name, column in plan.items()}, index, copy=False
        )


def _values(values: pa.ChunkedArray, column: Column) -> Any:
    """Pandas values whose dtype follows the whole column, not what this batch happens to hold."""
    if column.levels is not None:
        codes = pc.index_in(values, pa.array(column.levels, values.type)).fill_null(-1)
        return pd.Categorical.from_codes(codes.to_numpy(), column.levels)
    if column.kind == "text":
        return values.to_pandas().array
    if column.has_missing and column.kind != "float":
        return values.to_pandas(
            types_mapper={pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}.get
        ).array
    return np.require(values.to_numpy(), requirements="W")
