"""One CSV or TSV file: find its header, then let DuckDB stream its rows."""

import csv
import glob
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from jaxglm.tables import cells
from jaxglm.tables.cells import Column, Kind, Options, literal

_SEPARATORS = "\t;,|"
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?[\d.]+,(\d{1,2}|\d{4,})")
_MAX_THREADS = 8  # each holds its own buffers


def _split(lines: list[str], separator: str) -> list[list[str]]:
    return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]


def _width(rows: list[list[str]]) -> int:
    """The usual number of cells in a row, judged below any title."""
    widths = [len(row) for row in rows if any(row)]
    counts = Counter(widths[len(widths) // 2 :])
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _separator(lines: list[str]) -> str:
    """The separator that cuts the most lines into the same number of cells."""

    def agreement(separator: str) -> int:
        rows = _split(lines, separator)
        width = _width(rows)
        return sum(len(row) == width for row in rows) if width > 1 else 0

    return max(_SEPARATORS, key=agreement)


def _reach(row: list[str]) -> int:
    """The number of cells up to the last filled one."""
    return max((i + 1 for i, cell in enumerate(row) if cell), default=0)


def _header_index(rows: list[list[str]]) -> int:
    """The first row that spans the table, unless it holds numbers: then what precedes it is no title.

    DuckDB's sniffer is not asked, since it takes data rows for titles when rows are ragged.
    """
    width = _width(rows)
    span = max(_reach(row) for row in rows if len(row) <= width)
    index = next(i for i, row in enumerate(rows) if _reach(row) == span)
    if any(_NUMBER.fullmatch(cell) for cell in rows[index]):
        return next(i for i, row in enumerate(rows) if any(row))
    return index


@contextmanager
def _connect(threads: int = _MAX_THREADS) -> Iterator[duckdb.DuckDBPyConnection]:
    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "temp_directory": "",
        "disabled_optimizers": "in_clause",  # it would add a join for each column
        "threads": min(threads, pa.cpu_count()),
    }
    with duckdb.connect(config=config) as connection:
        connection.execute("SET enable_progress_bar = false")
        try:
            yield connection
        except RuntimeError as error:
            if "interrupted" not in str(error):
                raise
            connection.interrupt()
            raise KeyboardInterrupt from None  # DuckDB turns Ctrl-C into a RuntimeError


class DelimitedFile:
    """UTF-8 text at `path`, which begins with the lines `head`. Errors say what is wrong; the caller says where."""

    parts = 1

    def __init__(self, path: Path, head: list[str], options: Options) -> None:
        self._path, self._options = path, options
        self._separator = options.separator or _separator(head)
        rows = _split(head, self._separator)
        if not any(map(any, rows[options.skip :])):
            raise ValueError("it is empty.")
        top = options.skip or 0
        index = _header_index(rows) if options.skip is None else next(i for i in range(top, len(rows)) if any(rows[i]))
        self._skip = index + 1
        self._decimal_commas = any(_DECIMAL_COMMA.fullmatch(cell) for row in rows[self._skip :] for cell in row)
        self._width = len(rows[index])
        used = max(map(_reach, rows[index:]))  # separators at the end of every line make no column
        self.names = [name or f"Unnamed: {i}" for i, name in enumerate(rows[index][:used])]
        self.columns: dict[str, Column] = {}
        self._rows = 0

    def survey(self, names: Sequence[str]) -> None:
        """Fill in `columns` for these names in one pass, which also checks that every line is a whole row."""
        # Stacked into one column, so that planning takes no longer for a thousand columns than for one.
        stack = f"unnest([{', '.join(map(self._key, names))}]) AS cell, unnest(range({len(names)})) AS j"
        table = f"SELECT {stack} FROM {self._source('store_rejects')}"
        table = f"SELECT j, {cells.cleaned('cell', self._options)} AS v FROM ({table})"
        table = f"SELECT j, v, {cells.plain('v', self._options)} AS x FROM ({table})"
        with _connect() as connection:
            counts = dict(connection.execute(f"SELECT j, {cells.tally('v', 'x')} FROM ({table}) GROUP BY j").fetchall())
            self._check_rejects(connection)
        for j, name in enumerate(names):
            count = counts.get(j, {"rows": 0, "filled": 0})
            self._rows = count["rows"]
            self.columns[name] = cells.judge(count, partial(self._ask, name), self._options, self._decimal_commas)

    def rows(self, part: int) -> int:
        return self._rows

    def read(self, part: int, kinds: dict[str, Kind], rows: int, shared: bool) -> Iterator[pa.Table]:
        """The surveyed columns as these kinds, `rows` at a time. `shared`: other files are being read too."""
        values = ", ".join(cells.value(self._key(n), kind, self.columns[n], self._options) for n, kind in kinds.items())
        with _connect(1 if shared else _MAX_THREADS) as connection:
            for batch in connection.sql(f"SELECT {values} FROM {self._source()}").to_arrow_reader(rows):
                yield pa.Table.from_arrays(batch.columns, names=list(kinds))

    def _key(self, name: str) -> str:
        """Columns go by position in SQL, so that no name is ever parsed."""
        return f"c{self.names.index(name)}"

    def _source(self, on_error: str = "ignore_errors") -> str:
        """SQL for the raw cells of the rows that are not blank.

        Errors can be ignored once `survey` has shown that the only malformed lines are blank ones.
        """
        keys = [f"c{i}" for i in range(self._width)]
        filled = " OR ".join(f"trim({key}) <> ''" for key in keys)
        if len(keys) == 1:
            filled += " OR c0 = ''"  # a lone "" is how pandas writes a missing value in the only column
        return f"""
            read_csv(
                {literal(glob.escape(str(self._path)))}, auto_detect = false, header = false, skip = {self._skip},
                delim = {literal(self._separator)}, quote = '"', escape = '"', allow_quoted_nulls = false,
                columns = {dict.fromkeys(keys, "VARCHAR")}, hive_partitioning = false, {on_error} = true,
                buffer_size = 4194304
            ) WHERE CASE WHEN {filled} THEN true END"""

    def _ask(self, name: str, aggregate: str) -> Any:
        cell = cells.cleaned(self._key(name), self._options)
        table = f"SELECT {cell} AS v, row_number() OVER () AS n FROM {self._source()}"
        with _connect() as connection:
            return connection.execute(f"SELECT {aggregate} FROM ({table})").fetchall()[0][0]

    def _check_rejects(self, connection: duckdb.DuckDBPyConnection) -> None:
        rejected = connection.execute(
            "SELECT line, error_type, csv_line FROM reject_errors WHERE trim(csv_line, ?) <> '' ORDER BY line LIMIT 1",
            [self._separator + " \t\r\n"],
        ).fetchone()
        if rejected is None:
            return
        line, error, text = rejected
        if error == "INVALID ENCODING":
            raise UnicodeError(f"line {line}")
        cause = {
            "MISSING COLUMNS": f"has fewer cells than the header's {self._width}",
            "TOO MANY COLUMNS": f"has more cells than the header's {self._width}",
            "UNQUOTED VALUE": "has an unmatched quote",
            "LINE SIZE OVER MAXIMUM": "is longer than 2 MB, or has an unmatched quote",
        }.get(error, "is malformed, or ends differently from the lines above it")
        raise ValueError(
            f"line {line} {cause}: {text.strip()[:80]!r}. Correct or remove it. If the header is not on line "
            f"{self._skip} or the separator is not {self._separator!r}, pass skip= or separator=."
        )
