"""Write frames to one CSV, TSV or Parquet file."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxglm.atomic import atomic_path
from jaxglm.errors import listing
from jaxglm.tables.files.paths import CODECS, FORMATS, PathLike, extension

_WRITE_ROWS = 2**16
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA_START = r"^(\s*[-=+@])"
_NEEDS_QUOTES = r'(?s)^(.*[",;|\t\r\n].*)$'


def write_table(frames: pd.DataFrame | Iterable[pd.DataFrame], path: PathLike) -> None:
    """Write a frame, or a stream of frames with the same columns, atomically and without the index.

    The extension picks CSV, TSV or Parquet, and may be followed by .gz, .zst, .bz2 or .lz4. In CSV
    and TSV a missing value is NA, and text that a spreadsheet would run gets a leading apostrophe.
    """
    form = extension(Path(path))
    suffix = Path(path).suffix.lower()
    if form not in FORMATS or suffix not in (form, *CODECS):
        raise ValueError(
            f"Cannot write '{path}': end its name in .csv, .tsv or .parquet, optionally with .gz."
        )
    with (
        atomic_path(path) as temporary,
        pa.output_stream(temporary, compression=CODECS.get(suffix)) as sink,
    ):
        tables = _tables([frames] if isinstance(frames, pd.DataFrame) else frames)
        first = next(tables, None)
        if first is None:
            raise ValueError(f"Cannot write '{path}': there is no frame to write.")
        tables = itertools.chain([first], tables)
        if form in _SEPARATORS:
            _write_text(sink, first.schema, tables, _SEPARATORS[form])
        else:
            _write_parquet(sink, first.schema, tables)


def _tables(frames: Iterable[pd.DataFrame]) -> Iterator[pa.Table]:
    names = None
    for frame in frames:
        table = pa.Table.from_pandas(frame.rename(columns=str), preserve_index=False)
        names = names or table.column_names
        if table.column_names != names:
            raise ValueError(
                f"Cannot write columns {listing(table.column_names)} below {listing(names)}."
            )
        yield table


def _write_parquet(sink: pa.NativeFile, schema: pa.Schema, tables: Iterator[pa.Table]) -> None:
    import pyarrow.parquet as pq

    with pq.ParquetWriter(sink, schema) as writer:
        for table in tables:
            writer.write_table(table.cast(schema))


def _write_text(
    sink: pa.NativeFile, schema: pa.Schema, tables: Iterator[pa.Table], separator: str
) -> None:
    """Arrow's own writer would leave a row of missing values blank."""
    sink.write(_lines([pa.array([name]) for name in schema.names], separator))
    for table in tables:
        for batch in table.to_batches(_WRITE_ROWS):
            sink.write(_lines(batch.columns, separator))


def _lines(columns: list[pa.Array], separator: str) -> pa.Buffer:
    lines = pc.binary_join_element_wise(*map(_spelled, columns), separator)
    lines = pc.binary_join_element_wise(lines, "", "\n")
    as_one_list = pa.ListArray.from_arrays(np.array([0, len(lines)], np.int32), lines)
    return pc.binary_join(as_one_list, "")[0].as_buffer()


def _spelled(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    text = column.cast(pa.string())
    if not (pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type)):
        text = pc.replace_substring_regex(text, _FORMULA_START, r"'\1")
        text = pc.replace_substring(text, '"', '""')
        text = pc.replace_substring_regex(text, _NEEDS_QUOTES, r'"\1"')
        text = pc.if_else(pc.equal(pc.utf8_trim_whitespace(text), ""), '""', text)
    return text.fill_null("NA")
