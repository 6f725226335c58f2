"""The formats by their suffixes, and the terms in which each describes its columns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

PARQUET = (".parquet", ".pq")
FORMATS = (".csv", ".tsv", *PARQUET)
CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4"}  # Arrow's; .xz is read by Python's own

Kind = Literal["empty", "integer", "float", "boolean", "text"]


@dataclass(frozen=True)
class Column:
    """What one file holds in one column."""

    kind: Kind
    has_missing: bool
    mark: str | None = None  # the decimal mark, where numbers need more than a plain cast
    levels: tuple[str, ...] | None = None  # the categories that the file declares, in its order
    fault: Callable[[], str] | None = None  # for text that looks meant as numbers: finds and words the cause


def extension(path: Path) -> str:
    """The suffix that names the format, below any compression."""
    return (path.with_suffix("") if path.suffix.lower() in (*CODECS, ".xz") else path).suffix.lower()
