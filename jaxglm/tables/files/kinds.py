"""The terms in which every format describes its columns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Kind = Literal["empty", "integer", "float", "boolean", "text"]


@dataclass(frozen=True)
class Column:
    """What one file holds in one column."""

    kind: Kind
    has_missing: bool
    mark: str | None = None  # the decimal mark, where numbers need more than a plain cast
    levels: tuple[str, ...] | None = None  # the categories that the file declares, in its order
    fault: Callable[[], str] | None = (
        None  # for text that looks meant as numbers: finds and words the cause
    )
