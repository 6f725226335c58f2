"""Open one table file, whatever its format and compression."""

import csv
import io
import itertools
import lzma
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import duckdb
import pyarrow as pa

from jaxglm.errors import listing
from jaxglm.tables.files.cells import Options
from jaxglm.tables.files.delimited import DelimitedFile
from jaxglm.tables.files.kinds import Kind
from jaxglm.tables.files.parquet import ParquetFile
from jaxglm.tables.files.paths import CODECS, FORMATS, PARQUET, extension

_ARROW = {"integer": pa.int64(), "boolean": pa.bool_(), "text": pa.large_string()}
_HEAD_LINES = 200


def _decompressed(path: Path) -> IO[bytes]:
    suffix = path.suffix.lower()
    return (
        lzma.open(path)
        if suffix == ".xz"
        else pa.input_stream(path, compression=CODECS.get(suffix))
    )


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class TableFile:
    """A CSV, TSV or Parquet file as it was when opened. Every failure is a ValueError that names it."""

    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.stamp, self._options = path, _stamp(path), options
        with self._reading():
            self._reader = self._open()
        self.names, self.columns, self.parts = (
            self._reader.names,
            self._reader.columns,
            self._reader.parts,
        )

    def survey(self, names: Sequence[str]) -> None:
        """Make sure that `columns` describes these columns."""
        with self._reading():
            if repeated := [name for name in names if self.names.count(name) > 1]:
                raise ValueError(
                    f"more than one column is named {listing(repeated)}. Rename all but one."
                )
            if new := [name for name in names if name not in self.columns]:
                self._reader.survey(new)

    def rows(self, part: int) -> int:
        """The number of rows in one of the parts that can be read independently. Known after any survey."""
        return self._reader.rows(part)

    def read(
        self, part: int, kinds: dict[str, Kind], rows: int, shared: bool = False
    ) -> Iterator[pa.Table]:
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
            raise ValueError(
                f"'{self.path}' changed after it was opened. Let its writer finish, then scan it again."
            )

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
        except (
            ValueError,
            OSError,
            EOFError,
            csv.Error,
            lzma.LZMAError,
            duckdb.Error,
            pa.ArrowException,
        ) as error:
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
            raise ValueError(
                "it is a workbook or a zip archive. Save or extract the table as CSV or Parquet."
            )
        suffix = self.path.suffix.lower()
        if suffix in PARQUET or (magic == b"PAR1" and suffix not in FORMATS):
            return ParquetFile(self.path)
        if extension(self.path) in PARQUET:
            with _decompressed(self.path) as source, open(copy := self._scratch(), "wb") as target:
                shutil.copyfileobj(source, target)
            return ParquetFile(copy)
        with self._text() as text:
            head = [line.removeprefix("\ufeff") for line in itertools.islice(text, _HEAD_LINES)]
            mixed_line_ends = isinstance(text.newlines, tuple)
        wrapped_first_cell = bool(head) and head[0].count('"') == 1 and head[0].startswith('"')
        # DuckDB needs UTF-8 with one kind of line end, plain or in gzip: it reads a truncated .zst without a word.
        # It also misses a quote that follows a byte-order mark, and would take the rest of that cell for a row.
        if (
            self._options.encoding
            or mixed_line_ends
            or wrapped_first_cell
            or suffix in (".zst", ".bz2", ".lz4", ".xz")
        ):
            with (
                self._text() as text,
                open(copy := self._scratch(), "w", encoding="utf-8") as plain,
            ):
                shutil.copyfileobj(text, plain, 1 << 20)
            return DelimitedFile(copy, head, self._options)
        return DelimitedFile(self.path, head, self._options)

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(
            _decompressed(self.path), encoding=self._options.encoding or "utf-8-sig"
        )

    def _scratch(self) -> Path:
        """A temporary path that lasts as long as this object."""
        folder = tempfile.mkdtemp(prefix="jaxglm-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder, "table")
