"""One CSV or TSV file, whose rows DuckDB streams."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from jaxglm.tables.files import cells
from jaxglm.tables.files.cells import Options, literal
from jaxglm.tables.files.header import find_header
from jaxglm.tables.files.kinds import Column, Kind

_MAX_THREADS = 8  # each holds its own buffers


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
        except duckdb.InvalidInputException as error:
            if "state machine reached an invalid state" not in str(error):
                raise
            raise ValueError(
                "its line ends change partway, as when rows are added on another system. Save it again with one kind."
            ) from error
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
        self._header = find_header(head, options.separator, options.skip)
        self.names = self._header.names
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
            counts = dict(
                connection.execute(
                    f"SELECT j, {cells.tally('v', 'x')} FROM ({table}) GROUP BY j"
                ).fetchall()
            )
            self._check_rejects(connection)
        for j, name in enumerate(names):
            count = counts.get(j, {"rows": 0, "filled": 0})
            self._rows = count["rows"]
            self.columns[name] = cells.judge(
                count, partial(self._ask, name), self._options, self._header.decimal_commas
            )

    def rows(self, part: int) -> int:
        return self._rows

    def read(
        self, part: int, kinds: dict[str, Kind], rows: int, shared: bool
    ) -> Iterator[pa.Table]:
        """The surveyed columns as these kinds, `rows` at a time. `shared`: other files are being read too."""
        values = ", ".join(
            cells.value(self._key(n), kind, self.columns[n], self._options)
            for n, kind in kinds.items()
        )
        with _connect(1 if shared else _MAX_THREADS) as connection:
            for batch in connection.sql(f"SELECT {values} FROM {self._source()}").to_arrow_reader(
                rows
            ):
                yield pa.Table.from_arrays(batch.columns, names=list(kinds))

    def _key(self, name: str) -> str:
        """Columns go by position in SQL, so that no name is ever parsed."""
        return f"c{self.names.index(name)}"

    def _source(self, on_error: str = "ignore_errors") -> str:
        """SQL for the raw cells of the rows that are not blank.

        Errors can be ignored once `survey` has shown that the only malformed lines are blank ones.
        """
        header = self._header
        keys = [f"c{i}" for i in range(header.width)]
        filled = " OR ".join(f"trim({key}) <> ''" for key in keys)
        if len(keys) == 1:
            filled += (
                " OR c0 = ''"  # a lone "" is how pandas writes a missing value in the only column
            )
        return f"""
            read_csv(
                {literal(glob.escape(str(self._path)))}, auto_detect = false, header = false, skip = {header.skip},
                delim = {literal(header.separator)}, quote = '"', escape = '"', allow_quoted_nulls = false,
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
            [self._header.separator + " \t\r\n"],
        ).fetchone()
        if rejected is None:
            return
        line, error, text = rejected
        if error == "INVALID ENCODING":
            raise UnicodeError(f"line {line}")
        cause = {
            "MISSING COLUMNS": f"has fewer cells than the header's {self._header.width}",
            "TOO MANY COLUMNS": f"has more cells than the header's {self._header.width}",
            "UNQUOTED VALUE": "has an unmatched quote",
            "LINE SIZE OVER MAXIMUM": "is longer than 2 MB, or has an unmatched quote",
        }.get(error, "is malformed, or ends differently from the lines above it")
        raise ValueError(
            f"line {line} {cause}: {text.strip()[:80]!r}. Correct or remove it. If the header is not on line "
            f"{self._header.skip} or the separator is not {self._header.separator!r}, pass skip= or separator=."
        )
