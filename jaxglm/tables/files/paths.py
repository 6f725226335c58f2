"""Which files a source names, and what their suffixes say."""

import glob
import os
import re
from pathlib import Path

PARQUET = (".parquet", ".pq")
FORMATS = (".csv", ".tsv", *PARQUET)
CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4"}  # by Arrow's names
COMPRESSED = (*CODECS, ".xz")  # the last is read by Python's own lzma

PathLike = str | os.PathLike[str]

_URL = re.compile(r"\w[\w+.-]+://")


def extension(path: Path) -> str:
    """The suffix that names the format, below any compression."""
    if path.suffix.lower() in COMPRESSED:
        path = path.with_suffix("")
    return path.suffix.lower()


def expand(source: PathLike) -> list[Path]:
    """The files that a path, a glob or a folder stands for, as absolute paths."""
    name = os.path.expanduser(source)
    if _URL.match(name):
        raise ValueError(f"Cannot read '{name}': only local files can be read. Download it first.")
    matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    found = []
    for path in map(Path, matches):
        found += _tables_in(path) if path.is_dir() else [path]
    if not found:
        raise ValueError(f"No CSV, TSV or Parquet file matches '{name}' (from '{Path.cwd()}').")
    if odd := [path for path in found if not path.is_file()]:
        raise ValueError(
            f"Cannot read '{odd[0]}': it is not a regular file. Save the data to one first."
        )
    return [path.absolute() for path in dict.fromkeys(found)]


def _tables_in(folder: Path) -> list[Path]:
    """The table files below a folder, less hidden ones and the _underscored ones of Spark."""
    return sorted(
        path
        for path in folder.rglob("*")
        if extension(path) in FORMATS
        and not path.is_dir()
        and not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
    )


def top_folder(sources: list[PathLike], files: list[Path]) -> Path:
    """The deepest folder that holds all the sources, and so the files that they stand for."""
    folders = [file.parent for file in files]
    for source in sources:
        path = Path(os.path.expanduser(source)).absolute()
        folders.append(next(folder for folder in (path, *path.parents) if folder.is_dir()))
    return Path(os.path.commonpath(folders))
