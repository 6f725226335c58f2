"""Open one table file, whatever its format and compression."""

import csv
import io
import itertools
import lzma
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa

from jaxglm.errors import listing
from jaxglm.tables.files.kinds import Column, Reader
from jaxglm.tables.files.options import Options
from jaxglm.tables.files.paths import CODECS, COMPRESSED, FORMATS, PARQUET, extension
from jaxglm.tables.files.spelling import respell

_HEAD_LINES = 200
_COPY_CHARACTERS = 2**20
_PARQUET_MAGIC = b"PAR1"
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_READ_ERRORS = (ValueError, OSError, EOFError, csv.Error, lzma.LZMAError, pa.ArrowException)


def _decompressed(path: Path) -> IO[bytes]:
    suffix = path.suffix.lower()
    if suffix == ".xz":
        return lzma.open(path)
    return pa.input_stream(path, compression=CODECS.get(suffix))


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class TableFile:
    """A CSV, TSV or Parquet file as it was when opened. A failure is a ValueError that names it.

    `columns` describes those of its `names` that have been surveyed.
    """

    def __init__(self, path: Path, options: Options) -> None:
        self.path = path
        self.stamp = _stamp(path)
        self._options = options
        with self._reading():
            self.reader = self._open()
        self.names = list(self.reader.names)
        self.columns: dict[str, Column] = {}
        self._stored = {name: name for name in self.names}  # each name as the reader knows it
        self._constants: dict[str, str | None] = {}

    def spell_as(self, names: Sequence[str]) -> None:
        """Know the columns by these names, where they differ only in letter case."""
        self.names = respell(self.reader.names, names)
        self._stored = dict(zip(self.names, self.reader.names, strict=True))

    def add_constant(self, name: str, text: str | None, column: Column) -> None:
        """Add a column that has the same value in every row."""
        self.names.append(name)
        self.columns[name] = column
        self._constants[name] = text

    def survey(self, names: Sequence[str]) -> None:
        """Make sure that `columns` describes these columns, and that the rows are counted."""
        counts = Counter(self.names)
        new = [name for name in names if name not in self.columns]
        if not new and self.columns.keys() == self._constants.keys():
            new = [min(self._stored, key=counts.__getitem__)]
        with self._reading():
            if repeated := [name for name in new if counts[name] > 1]:
                raise ValueError(
                    f"more than one column is named {listing(repeated)}. Rename all but one."
                )
            if new:
                found = self.reader.survey([self._stored[name] for name in new])
                self.columns.update(zip(new, found, strict=True))

    def read(
        self, part: int, plan: Mapping[str, Column], rows: int, shared: bool = False
    ) -> Iterator[pa.Table]:
        """One part's surveyed columns as the plan says, at most `rows` at a time."""
        schema = pa.schema({name: column.arrow_type for name, column in plan.items()})
        with self._reading():
            left = self.reader.n_rows(part)
            for size, arrays in self._stored_batches(part, plan, rows, shared):
                self.check_unchanged()
                left -= size
                for name in plan.keys() & self._constants.keys():
                    text = pa.array([self._constants[name]], pa.string())
                    arrays[name] = pa.repeat(text.cast(plan[name].arrow_type)[0], size)
                table = pa.table({name: arrays[name] for name in plan})
                yield table if table.schema == schema else table.cast(schema)
            if left:
                raise ValueError("two passes over it found different numbers of rows.")

    def _stored_batches(
        self, part: int, plan: Mapping[str, Column], rows: int, shared: bool
    ) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        """Each batch's number of rows, and those of its columns that are in the file itself."""
        names = [name for name in plan if name not in self._constants]
        if not names:
            for left in range(self.reader.n_rows(part), 0, -rows):
                yield min(left, rows), {}
            return
        kinds = {self._stored[name]: plan[name].kind for name in names}
        for batch in self.reader.read(part, kinds, rows, shared):
            yield len(batch), dict(zip(names, batch.columns, strict=True))

    def check_unchanged(self) -> None:
        """Refuse a file whose size or time is not what it was when opened."""
        if not self.path.exists() or _stamp(self.path) != self.stamp:
            raise ValueError(
                f"'{self.path}' changed after it was opened. Let its writer finish, then scan it "
                "again."
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self.check_unchanged()
        try:
            yield
        except UnicodeError:
            raise ValueError(
                f"Cannot read '{self.path}': it is not {self._options.encoding or 'UTF-8'} text. "
                "Name its encoding, such as encoding='cp1252' or encoding='utf-16', or save it as "
                "UTF-8 CSV or as Parquet."
            ) from None
        except _READ_ERRORS as error:
            self.check_unchanged()
            cause = str(error).partition("\n")[0]
            raise ValueError(f"Cannot read '{self.path}': {cause}") from error
        self.check_unchanged()

    def _open(self) -> Reader:
        with open(self.path, "rb") as raw:
            magic = raw.read(len(_PARQUET_MAGIC))
        if not magic:
            raise ValueError("it is empty.")
        if magic in _WORKBOOK_MAGIC:
            raise ValueError(
                "it is a workbook or a zip archive. Save or extract the table as CSV or Parquet."
            )
        is_unlabelled = magic == _PARQUET_MAGIC and self.path.suffix.lower() not in FORMATS
        if is_unlabelled or self.path.suffix.lower() in PARQUET:
            return self._open_parquet(self.path)
        if extension(self.path) not in PARQUET:
            return self._open_delimited()
        copy = self._scratch()
        with _decompressed(self.path) as source, open(copy, "wb") as target:
            shutil.copyfileobj(source, target)
        return self._open_parquet(copy)

    def _open_parquet(self, path: Path) -> Reader:
        from jaxglm.tables.files.parquet import ParquetFile

        return ParquetFile(path)

    def _open_delimited(self) -> Reader:
        from jaxglm.tables.files.delimited import DelimitedFile

        with self._text() as text:
            head = [line.removeprefix("\ufeff") for line in itertools.islice(text, _HEAD_LINES)]
            mixes_line_ends = isinstance(text.newlines, tuple)
        # DuckDB needs UTF-8 with one kind of line end. It reads a truncated .zst without a word,
        # so it gets only gzip. And it misses a quote that follows a byte-order mark, and would
        # take the rest of that cell for a row.
        is_unsafely_compressed = self.path.suffix.lower() in set(COMPRESSED) - {".gz"}
        wraps_first_cell = bool(head) and head[0].startswith('"') and head[0].count('"') == 1
        path = self.path
        if self._options.encoding or mixes_line_ends or is_unsafely_compressed or wraps_first_cell:
            path = self._scratch()
            with self._text() as text, open(path, "w", encoding="utf-8") as copy:
                shutil.copyfileobj(text, copy, _COPY_CHARACTERS)
        return DelimitedFile(path, head, self._options)

    def _text(self) -> io.TextIOWrapper:
        encoding = self._options.encoding or "utf-8-sig"
        return io.TextIOWrapper(_decompressed(self.path), encoding=encoding)

    def _scratch(self) -> Path:
        """A temporary path that lasts as long as this object."""
        folder = tempfile.mkdtemp(prefix="jaxglm-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder, "table")
