"""The warnings that jaxglm issues, and the wording shared by its errors."""

import difflib
import inspect
import os
import warnings
from collections.abc import Iterable


class ConvergenceWarning(UserWarning):
    """A fit did not reach a finite optimum. The message names the cause and the remedy."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the first caller outside this package."""
    package, frame, level = os.path.dirname(__file__) + os.sep, inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def listing(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, quoted, and a count of the rest."""
    shown = [repr(str(item)) for item in items]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def unknown(what: str, name: object, choices: Iterable[object]) -> ValueError:
    """The error for a name that is not among the choices, with the nearest one."""
    known = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return ValueError(f"Unknown {what} {name!r}.{hint} Choose from {listing(known, 30)}.")


def missing_extra(what: str, package: str, extra: str) -> ImportError:
    """The error for an optional dependency that is not installed."""
    return ImportError(
        f'{what} needs {package}. In the jaxglm checkout, run: pip install ".[{extra}]"'
    )
