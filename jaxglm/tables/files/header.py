"""What the first lines of delimited text show: its separator, its header and its columns' names."""

import csv
import re
from collections import Counter
from typing import NamedTuple

_SEPARATORS = "\t;,|"
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?[\d.]+,(\d{1,2}|\d{4,})")

UNNAMED = "Unnamed: {}"  # pandas' name for a column without a heading


class Header(NamedTuple):
    """The row that names the columns, and what the rows just below it are like."""

    separator: str
    skip: int  # the rows above the data, this one included
    width: int  # in cells, which may be more than there are names
    names: list[str]
    decimal_commas: bool  # whether the first rows of data have any
    data_width: int  # their usual number of cells


def find_header(lines: list[str], separator: str | None, skip: int | None) -> Header:
    """The header among a file's first lines. The separator and `skip` are found if None."""
    separator = separator or _separator(lines)
    rows = _split(lines, separator)
    filled = [i for i in range(skip or 0, len(rows)) if any(rows[i])]
    if not filled:
        raise ValueError("it is empty.")
    index = _header_index(rows) if skip is None else filled[0]
    data = rows[index + 1 :]
    used = max(map(_reach, rows[index:]))  # separators at the end of every line make no column
    names = [name or UNNAMED.format(i) for i, name in enumerate(rows[index][:used])]
    decimal_commas = any(_DECIMAL_COMMA.fullmatch(cell) for row in data for cell in row)
    return Header(separator, index + 1, len(rows[index]), names, decimal_commas, _width(data))


def _split(lines: list[str], separator: str) -> list[list[str]]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]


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
    """The first row that spans the table. If that holds numbers, what precedes it is no title.

    DuckDB's sniffer is not asked, since it takes data rows for titles when rows are ragged.
    """
    width = _width(rows)
    span = max(_reach(row) for row in rows if len(row) <= width)
    index = next(i for i, row in enumerate(rows) if _reach(row) == span)
    if any(_NUMBER.fullmatch(cell) for cell in rows[index]):
        return next(i for i, row in enumerate(rows) if any(row))
    return index
