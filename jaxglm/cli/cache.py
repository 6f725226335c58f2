"""The per-user compilation cache, which makes a second run quick. The library never turns it on."""

import os
import warnings
from pathlib import Path

import jax
import platformdirs


def private_folder() -> Path | None:
    """The cache's folder, if there is one that only this user can write: its entries are machine
    code.
    """
    chosen = os.environ.get("JAXGLM_CACHE")
    if chosen is not None and chosen.lower() in ("", "0", "off"):
        return None
    try:
        folder = Path(chosen or platformdirs.user_cache_dir("jaxglm")).expanduser() / "compiled"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):  # the second is for a user with no home
        return None
    exposed = hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o077)
    return None if exposed else folder


def enable() -> None:
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or (folder := private_folder()) is None:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", 0)
    # On a full disk or a damaged entry JAX just compiles again, but it would warn for every
    # program.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
