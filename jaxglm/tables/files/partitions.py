"""Columns that are kept in the names of folders, as in `sales/year=2024/part-0.parquet`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from jaxglm.tables.files.kinds import Column

_MISSING = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = re.compile(r"-?\d+")
_PANDAS_TEXT = ("unicode", "object")


def find_partitions(paths: Sequence[Path], root: Path) -> dict[str, list[str | None]]:
    """The keys that every file has in its folders below `root`, and each file's value."""
    found = [_keys(path.relative_to(root)) for path in paths]
    shared = [key for key in found[0] if all(key in keys for keys in found)]
    return {key: [keys[key] for keys in found] for key in shared}


def _keys(path: Path) -> dict[str, str | None]:
    keys = {}
    for folder in path.parent.parts:
        key, equals, value = folder.partition("=")
        if key and equals:
            keys[unquote(key)] = None if value in (_MISSING, "") else unquote(value)
    return keys


def judge_partition(values: Sequence[str | None], pandas_type: str | None) -> Column:
    """What a partition column holds: the first type that fits, unless pandas recorded text."""
    text = pa.array(values, pa.string())
    candidates = [] if pandas_type in _PANDAS_TEXT else _candidates(values)
    for column in [*candidates, Column("text", None in values)]:
        with suppress(pa.ArrowInvalid):
            typed = text.cast(column.arrow_type)
            break
    if pandas_type != "categorical":
        return column
    levels = tuple(typed.drop_null().unique().sort().to_pylist())
    return Column(column.kind, column.has_missing, levels=levels, own_type=column.own_type)


def _candidates(values: Sequence[str | None]) -> list[Column]:
    has_missing = None in values
    if all(value is None or _WHOLE.fullmatch(value) for value in values):
        return [Column("integer", has_missing), Column("long", has_missing)]
    dates = [pa.date32(), pa.timestamp("us"), pa.timestamp("ns"), pa.timestamp("us", "UTC")]
    return [
        Column("float", has_missing),
        Column("boolean", has_missing),
        *(Column("other", has_missing, own_type=own_type) for own_type in dates),
    ]
