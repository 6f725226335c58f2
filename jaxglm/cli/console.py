"""How a command meets its terminal: one line for each warning or failure, and no traceback."""

import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_INTERRUPTED = 130  # the shell's status for Ctrl-C


def note(label: str, message: object) -> None:
    """Print one line on standard error."""
    with suppress(BrokenPipeError):
        print(f"{label}: {' '.join(str(message).split())}", file=sys.stderr)


def _show_warning(message: Warning | str, *place: object, **more: object) -> None:
    note("Warning", message)


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.strerror}: '{error.filename}'."
    if isinstance(error, ValueError | TypeError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error} (Set JAXGLM_TRACEBACK=1 to see where.)"


@contextmanager
def plain_failures() -> Iterator[None]:
    """Run a command, and turn its warnings and its failure into lines and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a column's name may not fit the locale
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = _show_warning
        try:
            yield
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader has seen enough. Python flushes again on exit, which must not fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except KeyboardInterrupt:
            note("Error", "Interrupted.")
            sys.exit(_INTERRUPTED)
        except Exception as error:
            if os.environ.get("JAXGLM_TRACEBACK"):
                raise
            note("Error", _cause(error))
            sys.exit(1)
