"""Write a file so that a reader, or a crash, sees either the old contents or the new."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_OWNER_ONLY = 0o600
_EVERYONE = 0o666  # less the umask, as for any new file
_ACCESS_LIST = "system.posix_acl_access"


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces `path` if the block succeeds.

    A file that is replaced keeps its permissions. Until then only the writer can open the new one.
    """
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
    temporary.touch(_OWNER_ONLY if target.exists() else _EVERYONE, exist_ok=False)
    try:
        yield temporary
        with open(temporary, "rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            _copy_permissions(target, temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    if new.stat().st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG  # those rights were given to another group
    elif hasattr(os, "getxattr"):
        with suppress(OSError):
            os.removexattr(new, _ACCESS_LIST)  # the folder's default, which `old` may not have
        with suppress(OSError):
            os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    with suppress(OSError):  # some file systems have no modes
        new.chmod(mode)
