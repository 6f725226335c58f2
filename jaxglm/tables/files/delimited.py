"""One CSV or TSV file, whose rows DuckDB streams."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import duckdb
import pyarrow as pa

from jaxglm.tables.files import cells
from jaxglm.tables.files.cells import Counts, literal
from jaxglm.tables.files.header import UNNAMED, find_header
from jaxglm.tables.files.kinds import Column, Kind
from jaxglm.tables.files.options import Options

_MAX_THREADS = 8  # each holds its own buffers
_BUFFER_BYTES = 2**22
_SHOWN_CHARACTERS = 80  # of a malformed line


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
        except duckdb.Error as error:
            if "state machine reached an invalid state" not in str(error):
                raise ValueError(str(error)) from error
            raise ValueError(
                "its line ends change partway, as when rows are added on another system. "
                "Save it again with one kind."
            ) from error
        except RuntimeError as error:
            if "interrupted" not in str(error):
                raise
            connection.interrupt()
            raise KeyboardInterrupt from None  # DuckDB turns Ctrl-C into a RuntimeError


class DelimitedFile:
    """A `Reader` of the UTF-8 text at `path`, which begins with the lines `head`."""

    def __init__(self, path: Path, head: list[str], options: Options) -> None:
        self._path = path
        self._options = options
        self._header = find_header(head, options.separator, options.skip)
        self._columns: dict[str, Column] = {}
        self._n_rows = 0
        self.names = self._header.names
        # Columns go by position in SQL, so that no name is ever parsed.
        self._keys = {name: f"c{place}" for place, name in enumerate(self.names)}
        self.row_labels = [name for name in self.names[:1] if name == UNNAMED.format(0)]
        self.pandas_types: dict[str, str] = {}
        self.n_parts = 1

    def survey(self, names: Sequence[str]) -> list[Column]:
        """What these columns hold, from one pass that also checks that every line is a row."""
        # Stacked into one column, so that a thousand columns take no longer to plan than one.
        keys = ", ".join(self._keys[name] for name in names)
        stack = f"unnest([{keys}]) AS cell, unnest(range({len(names)})) AS j"
        query = f"SELECT {stack} FROM {self._source('store_rejects')}"
        query = f"SELECT j, {cells.cleaned('cell', self._options)} AS v FROM ({query})"
        query = f"SELECT j, v, {cells.plain('v', self._options)} AS x FROM ({query})"
        query = f"SELECT j, {cells.tally('v', 'x')} FROM ({query}) GROUP BY j"
        with _connect() as connection:
            tallies = dict(connection.execute(query).fetchall())
            self._check_rejects(connection)
        for place, name in enumerate(names):
            counts = Counts(**tallies.get(place, {}))
            ask = partial(self._ask, name)
            self._columns[name] = cells.judge(
                counts, ask, self._options, self._header.decimal_commas
            )
            self._n_rows = counts.rows
        return [self._columns[name] for name in names]

    def n_rows(self, part: int) -> int:
        """The number of rows that are not blank."""
        return self._n_rows

    def read(
        self, part: int, kinds: Mapping[str, Kind], rows: int, shared: bool
    ) -> Iterator[pa.RecordBatch]:
        """These columns, parsed as these kinds."""
        values = ", ".join(
            cells.value(self._keys[name], kind, self._columns[name], self._options)
            for name, kind in kinds.items()
        )
        with _connect(1 if shared else _MAX_THREADS) as connection:
            query = connection.sql(f"SELECT {values} FROM {self._source()}")
            yield from query.to_arrow_reader(rows)

    def _source(self, on_error: Literal["ignore_errors", "store_rejects"] = "ignore_errors") -> str:
        """SQL for the raw cells of the rows that are not blank.

        Errors can be ignored once `survey` has shown that the only malformed lines are blank ones.
        """
        header = self._header
        keys = [f"c{place}" for place in range(header.width)]
        filled = [f"{cells.trimmed(key)} <> ''" for key in keys]
        if len(keys) == 1:  # a lone "" is how pandas writes a missing value in the only column
            filled.append("c0 = ''")
        return f"""
            read_csv(
                {literal(glob.escape(str(self._path)))}, auto_detect = false, header = false,
                skip = {header.skip}, delim = {literal(header.separator)},
                quote = '"', escape = '"', allow_quoted_nulls = false,
                columns = {dict.fromkeys(keys, "VARCHAR")}, hive_partitioning = false,
                {on_error} = true, buffer_size = {_BUFFER_BYTES}
            ) WHERE CASE WHEN {" OR ".join(filled)} THEN true END"""

    def _ask(self, name: str, aggregate: str) -> Any:
        cell = cells.cleaned(self._keys[name], self._options)
        table = f"SELECT {cell} AS v, row_number() OVER () AS n FROM {self._source()}"
        with _connect() as connection:
            return connection.execute(f"SELECT {aggregate} FROM ({table})").fetchall()[0][0]

    def _check_rejects(self, connection: duckdb.DuckDBPyConnection) -> None:
        header = self._header
        rejected = connection.execute(
            "SELECT line, error_type, csv_line FROM reject_errors "
            "WHERE trim(csv_line, ?) <> '' ORDER BY line LIMIT 1",
            [header.separator + " \t\r\n"],
        ).fetchone()
        if rejected is None:
            return
        line, error, text = rejected
        if error == "INVALID ENCODING":
            raise UnicodeError(f"line {line}")
        cause = {
            "MISSING COLUMNS": f"has fewer cells than the header's {header.width}",
            "TOO MANY COLUMNS": f"has more cells than the header's {header.width}",
            "UNQUOTED VALUE": "has an unmatched quote",
            "LINE SIZE OVER MAXIMUM": "is longer than 2 MB, or has an unmatched quote",
        }.get(error, "is malformed, or ends differently from the lines above it")
        remedy = "Correct or remove it."
        if error == "TOO MANY COLUMNS" and header.data_width == header.width + 1:
            remedy = (
                "So have the lines below it. If they start with row names, as R's write.table "
                "saves them, start the header with a separator, or save with row.names = FALSE."
            )
        raise ValueError(
            f"line {line} {cause}: {text.strip()[:_SHOWN_CHARACTERS]!r}. {remedy} If the header is "
            f"not on line {header.skip} or the separator is not {header.separator!r}, pass skip= "
            "or separator=."
        )
