"""Open one table file, whatever its format and compression, and write one."""

import csv
import io
import itertools
import lzma
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaxglm.atomic import atomic_path
from jaxglm.errors import listing
from jaxglm.tables.cells import Kind, Options
from jaxglm.tables.delimited import DelimitedFile
from jaxglm.tables.parquet import ParquetFile

FORMATS = (".csv", ".tsv", ".parquet", ".pq")
_CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
_ARROW = {"integer": pa.int64(), "boolean": pa.bool_(), "text": pa.large_string()}
_HEAD_LINES = 200
_WRITE_ROWS = 1 << 16


def extension(path: Path) -> str:
    """The suffix that names the format, below any compression."""
    return (path.with_suffix("") if path.suffix.lower() in (*_CODECS, ".xz") else path).suffix.lower()


def _decompressed(path: Path) -> IO[bytes]:
    suffix = path.suffix.lower()
    return lzma.open(path) if suffix == ".xz" else pa.input_stream(path, compression=_CODECS.get(suffix))


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class TableFile:
    """A CSV, TSV or Parquet file as it was when opened. Every failure is a ValueError that names it."""

    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.stamp, self._options = path, _stamp(path), options
        with self._reading():
            self._reader = self._open()
        self.names, self.columns, self.parts = self._reader.names, self._reader.columns, self._reader.parts

    def survey(self, names: Sequence[str]) -> None:
        """Make sure that `columns` describes these columns."""
        with self._reading():
            if repeated := [name for name in names if self.names.count(name) > 1]:
                raise ValueError(f"more than one column is named {listing(repeated)}. Rename all but one.")
            if new := [name for name in names if name not in self.columns]:
                self._reader.survey(new)

    def rows(self, part: int) -> int:
        """The number of rows in one of the parts that can be read independently. Known after any survey."""
        return self._reader.rows(part)

    def read(self, part: int, kinds: dict[str, Kind], rows: int, shared: bool = False) -> Iterator[pa.Table]:
        """One part's surveyed columns as these kinds, at most `rows` at a time."""
        schema = pa.schema({name: _ARROW.get(kind, pa.float64()) for name, kind in kinds.items()})
        with self._reading():
            left = self.rows(part)
            for table in self._reader.read(part, kinds, rows, shared):
                self.check_unchanged()
                left -= len(table)
                yield table if table.schema == schema else table.cast(schema)
            if left:
                raise ValueError("two passes over it found different numbers of rows.")

    def check_unchanged(self) -> None:
        if not self.path.exists() or _stamp(self.path) != self.stamp:
            raise ValueError(f"'{self.path}' changed after it was opened. Let its writer finish, then scan it again.")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self.check_unchanged()
        try:
            yield
        except UnicodeError:
            raise ValueError(
                f"Cannot read '{self.path}': it is not {self._options.encoding or 'UTF-8'} text. Name its encoding, "
                "such as encoding='cp1252' or encoding='utf-16', or save it as UTF-8 CSV or as Parquet."
            ) from None
        except (ValueError, OSError, EOFError, csv.Error, lzma.LZMAError, duckdb.Error, pa.ArrowException) as error:
            self.check_unchanged()
            cause = str(error).partition("\n")[0]
            raise ValueError(f"Cannot read '{self.path}': {cause}") from error
        self.check_unchanged()

    def _open(self) -> DelimitedFile | ParquetFile:
        with open(self.path, "rb") as raw:
            magic = raw.read(4)
        if not magic:
            raise ValueError("it is empty.")
        if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise ValueError("it is a workbook or a zip archive. Save or extract the table as CSV or Parquet.")
        if self.path.suffix.lower() in (".parquet", ".pq") or (magic == b"PAR1" and self.path.suffix not in FORMATS):
            return ParquetFile(self.path)
        if extension(self.path) in (".parquet", ".pq"):
            with _decompressed(self.path) as source, open(copy := self._scratch(), "wb") as target:
                shutil.copyfileobj(source, target)
            return ParquetFile(copy)
        with self._text() as text:
            head = [line.removeprefix("\ufeff") for line in itertools.islice(text, _HEAD_LINES)]
            mixed_line_ends = isinstance(text.newlines, tuple)
        # DuckDB needs UTF-8 with one kind of line end, plain or in gzip: it reads a truncated .zst without a word.
        if self._options.encoding or mixed_line_ends or self.path.suffix.lower() in (".zst", ".bz2", ".lz4", ".xz"):
            with self._text() as text, open(copy := self._scratch(), "w", encoding="utf-8") as plain:
                shutil.copyfileobj(text, plain, 1 << 20)
            return DelimitedFile(copy, head, self._options)
        return DelimitedFile(self.path, head, self._options)

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(_decompressed(self.path), encoding=self._options.encoding or "utf-8")

    def _scratch(self) -> Path:
        """A temporary path that lasts as long as this object."""
        folder = tempfile.mkdtemp(prefix="jaxglm-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder, "table")


def write_table(frames: pd.DataFrame | Iterable[pd.DataFrame], path: str | os.PathLike[str]) -> None:
    """Write a frame, or a stream of frames with the same columns, atomically and without the index.

    The extension picks CSV, TSV or Parquet, and may be followed by .gz, .zst, .bz2 or .lz4. In CSV and TSV a missing
    value is NA, and text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    form, suffix = extension(Path(path)), Path(path).suffix.lower()
    if form not in FORMATS or suffix not in (form, *_CODECS):
        raise ValueError(f"Cannot write '{path}': end its name in .csv, .tsv or .parquet, optionally with .gz.")
    with atomic_path(path) as temporary, pa.output_stream(temporary, compression=_CODECS.get(suffix)) as sink:
        tables = _tables([frames] if isinstance(frames, pd.DataFrame) else frames)
        first = next(tables, None)
        if first is None:
            raise ValueError(f"Cannot write '{path}': there is no frame to write.")
        tables = itertools.chain([first], tables)
        if form in (".csv", ".tsv"):
            separator = "," if form == ".csv" else "\t"
            sink.write(_lines([pa.array([name]) for name in first.column_names], separator))
            for table in tables:
                for batch in table.to_batches(_WRITE_ROWS):
                    sink.write(_lines(batch.columns, separator))
        else:
            with pq.ParquetWriter(sink, first.schema) as writer:
                for table in tables:
                    writer.write_table(table.cast(first.schema))


def _tables(frames: Iterable[pd.DataFrame]) -> Iterator[pa.Table]:
    names = None
    for frame in frames:
        table = pa.Table.from_pandas(frame.rename(columns=str), preserve_index=False)
        names = names or table.column_names
        if table.column_names != names:
            raise ValueError(f"Cannot write columns {listing(table.column_names)} below {listing(names)}.")
        yield table


def _lines(columns: list[pa.Array], separator: str) -> pa.Buffer:
    """Delimited text for these columns. Arrow's own writer would leave a row of missing values blank."""
    lines = pc.binary_join_element_wise(*map(_spelled, columns), separator)
    lines = pc.binary_join_element_wise(lines, "", "\n")
    return pc.binary_join(pa.ListArray.from_arrays(np.array([0, len(lines)], np.int32), lines), "")[0].as_buffer()


def _spelled(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    text = column.cast(pa.string())
    if not (pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type)):
        text = pc.replace_substring_regex(text, r"^(\s*[-=+@])", r"'\1")
        text = pc.replace_substring_regex(pc.replace_substring(text, '"', '""'), r'(?s)^(.*[",;|\t\r\n].*)$', r'"\1"')
        text = pc.if_else(pc.equal(pc.utf8_trim_whitespace(text), ""), '""', text)
    return text.fill_null("NA")
