"""Write a file so that a reader, or a crash, sees either the old contents or the new."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds."""
    target = Path(os.path.realpath(os.path.expanduser(path)))  # write through a link, not over it
    if not target.parent.is_dir():
        raise ValueError(
            f"Cannot write '{path}': the folder '{target.parent}' does not exist. Create it first."
        )
    if target.exists() and not target.is_file():
        raise ValueError(
            f"Cannot write '{path}': it is a folder or a device. Give the name of a file."
        )
    # The suffix is kept because writers such as numpy.savez and savefig go by it.
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp{target.suffix}")
    try:
        yield temporary
        with open(temporary, "rb+") as written:
            os.fsync(written.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
