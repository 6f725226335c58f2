"""Which files a source names, and what their suffixes say."""

import glob
import os
import re
from pathlib import Path

PARQUET = (".parquet", ".pq")
FORMATS = (".csv", ".tsv", *PARQUET)
CODECS = {
    ".gz": "gzip",
    ".zst": "zstd",
    ".bz2": "bz2",
    ".lz4": "lz4",
}  # Arrow's; .xz is read by Python's own

PathLike = str | os.PathLike[str]


def extension(path: Path) -> str:
    """The suffix that names the format, below any compression."""
    return (
        path.with_suffix("") if path.suffix.lower() in (*CODECS, ".xz") else path
    ).suffix.lower()


def expand(source: PathLike) -> list[Path]:
    """The files that a path, a glob or a folder stands for."""
    name = os.path.expanduser(source)
    if re.match(r"\w[\w+.-]+://", name):
        raise ValueError(f"Cannot read '{name}': only local files can be read. Download it first.")
    found = []
    for path in map(
        Path, [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    ):
        found += _tables_in(path) if path.is_dir() else [path]
    if not found:
        raise ValueError(f"No CSV, TSV or Parquet file matches '{name}' (from '{Path.cwd()}').")
    if odd := [path for path in found if not path.is_file()]:
        raise ValueError(
            f"Cannot read '{odd[0]}': it is not a regular file. Save the data to one first."
        )
    return list(dict.fromkeys(found))


def _tables_in(folder: Path) -> list[Path]:
    """The table files below a folder, less the hidden ones and the _underscored ones that Spark leaves."""
    return sorted(
        path
        for path in folder.rglob("*")
        if extension(path) in FORMATS
        and not path.is_dir()
        and not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
    )
