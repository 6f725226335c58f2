"""Write frames to one CSV, TSV or Parquet file."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaxglm.atomic import atomic_path
from jaxglm.errors import listing
from jaxglm.tables.files.paths import CODECS, FORMATS, PathLike, extension

_WRITE_ROWS = 1 << 16


def write_table(frames: pd.DataFrame | Iterable[pd.DataFrame], path: PathLike) -> None:
    """Write a frame, or a stream of frames with the same columns, atomically and without the index.

    The extension picks CSV, TSV or Parquet, and may be followed by .gz, .zst, .bz2 or .lz4. In CSV and TSV a missing
    value is NA, and text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    form, suffix = extension(Path(path)), Path(path).suffix.lower()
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
            raise ValueError(
                f"Cannot write columns {listing(table.column_names)} below {listing(names)}."
            )
        yield table


def _lines(columns: list[pa.Array], separator: str) -> pa.Buffer:
    """Delimited text for these columns. Arrow's own writer would leave a row of missing values blank."""
    lines = pc.binary_join_element_wise(*map(_spelled, columns), separator)
    lines = pc.binary_join_element_wise(lines, "", "\n")
    return pc.binary_join(pa.ListArray.from_arrays(np.array([0, len(lines)], np.int32), lines), "")[
        0
    ].as_buffer()


def _spelled(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    text = column.cast(pa.string())
    if not (pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type)):
        text = pc.replace_substring_regex(text, r"^(\s*[-=+@])", r"'\1")
        text = pc.replace_substring_regex(
            pc.replace_substring(text, '"', '""'), r'(?s)^(.*[",;|\t\r\n].*)$', r'"\1"'
        )
        text = pc.if_else(pc.equal(pc.utf8_trim_whitespace(text), ""), '""', text)
    return text.fill_null("NA")
