"""Labels as integer codes: finding the levels, agreeing on them, and coding new rows by them."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np

from jaxglm.errors import listing
from jaxglm.tables.frames.series import (
    EXACT_INTEGERS,
    as_series,
    is_categorical,
    is_long,
    is_numeric,
    tidy,
)

if TYPE_CHECKING:
    import pandas as pd

Level = str | int | float | bool
Gather = Callable[[Any], list[Any]]  # takes this process's JSON value, and returns every process's

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d[\d:.+Z-]*)?")


class Labels(NamedTuple):
    """Row `i` is `classes[codes[i]]`, or missing where the code is -1."""

    codes: np.ndarray
    classes: np.ndarray


class Census(TypedDict):
    """The levels that occur in a share of the rows, and those that its dtype declares."""

    levels: list[Level]
    declared: list[Level] | None


def labels(values: Any, what: str = "The array of labels") -> Labels:
    """Code a 1-D collection. Its classes are sorted, or in a categorical's own order."""
    found = factorize(tidy(as_series(values), what))
    check_exact(found, what)
    return found


def factorize(series: pd.Series) -> Labels:
    """Code a tidy column by the classes that occur in it."""
    if is_categorical(series):
        codes = series.array.codes
        found = series.dtype.categories
        counts = np.bincount(np.add(codes, 1, dtype=np.intp), minlength=len(found) + 1)
        order = np.flatnonzero(counts[1:])
    else:
        codes, found = series.factorize()
        order = found.argsort()
    ranks = np.full(len(found), -1)
    ranks[order] = np.arange(len(order))
    return Labels(_renumber(codes, ranks), _as_array(found.take(order)))


def check_exact(found: Labels, what: str) -> None:
    """Refuse floats so large that distinct identifiers may have been rounded to one."""
    classes = found.classes
    if classes.dtype.kind != "f":
        return
    largest = np.abs(classes[np.isfinite(classes)]).max(initial=0)
    if np.spacing(largest) > 1:
        raise ValueError(
            f"{what} holds {classes.dtype} numbers too large for their last digits to be kept, "
            "so distinct identifiers may have been rounded together. Read them from their source "
            "as integers (dtype 'Int64' allows gaps) or as text. In a formula, write C(name)."
        )


def _as_array(index: pd.Index) -> np.ndarray:
    if is_long(index):
        return np.array([int(value) for value in index], object)
    if is_numeric(index):
        return index.to_numpy(getattr(index.dtype, "numpy_dtype", None))
    values = index.to_numpy(object)
    return values.astype(str) if index.inferred_type == "string" else values


def _renumber(codes: np.ndarray, table: np.ndarray) -> np.ndarray:
    if np.array_equal(table, np.arange(len(table))):
        return codes.astype(np.int32, copy=False)
    return np.append(table, -1).astype(np.int32).take(codes)  # the code -1 finds the appended entry


def plain(value: object) -> Level:
    """A value that JSON can hold. Dates, intervals and the like are known by their text."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, Level) else str(value)


def as_levels(classes: np.ndarray) -> list[Level]:
    """An array of classes as JSON values."""
    return [plain(value) for value in classes] if classes.dtype == object else classes.tolist()


def as_classes(levels: Sequence[Level]) -> np.ndarray:
    """Levels as an array, in which each keeps its type and its value."""
    classes = np.array(levels)
    unchanged = set(map(type, levels)) == set(map(type, classes.tolist()))
    return classes if unchanged else np.array(levels, object)


def recode(
    found: Labels, levels: Sequence[Level], what: str, otherwise: int | None, remedy: str = ""
) -> np.ndarray:
    """Each row's position in `levels`. Any other label gets `otherwise`; if None, an error."""
    places = _places(as_levels(found.classes), levels)
    unseen = [label for label, place in places if place is None]
    if unseen and otherwise is None:
        message = f"{what} has unseen levels: {listing(unseen)}. "
        raise ValueError(f"{message}The model knows only {listing(levels)}. {remedy}".strip())
    table = [otherwise if place is None else place for _, place in places]
    return _renumber(found.codes, np.array(table, int))


def _places(present: list[Level], levels: Sequence[Level]) -> list[tuple[Level, int | None]]:
    """Each label with its position in `levels`: as it is written, or else by what it means."""
    written = {level: place for place, level in enumerate(levels)}
    if all(label in written for label in present):
        return [(label, written[label]) for label in present]
    as_floats = any(isinstance(level, float) for level in levels)
    meant = {_meaning(level, as_floats): place for level, place in written.items()}
    return [(label, written.get(label, meant.get(_meaning(label, as_floats)))) for label in present]


def _meaning(level: Level, as_floats: bool) -> Hashable:
    """What a level stands for. Frames and files write the same date in several ways."""
    import pandas as pd

    if isinstance(level, str) and _ISO_DATE.fullmatch(level):
        with suppress(ValueError):
            return pd.Timestamp(level)
    return float(level) if as_floats and isinstance(level, int) else level


def alone(value: Any) -> list[Any]:
    """The `gather` of a single process."""
    return [value]


def census(series: pd.Series, found: Labels) -> Census:
    """The census of a tidy column, given its labels."""
    declared = as_levels(_as_array(series.dtype.categories)) if is_categorical(series) else None
    return {"levels": as_levels(found.classes), "declared": declared}


def merge_censuses(shares: Iterable[Census | None]) -> Census:
    """The census of all the shares. Levels are sorted, unless all shares declare one order."""
    present = [share for share in shares if share is not None]
    if len(present) == 1:
        return present[0]
    every = [level for share in present for level in share["levels"]]
    seen = set(every)
    declared = present[0]["declared"]
    if declared is not None and all(share["declared"] == declared for share in present):
        return {"levels": [level for level in declared if level in seen], "declared": declared}
    # A gap made floats of one share, as it would have of the whole.
    if set(map(type, every)) == {int, float} and all(abs(float(x)) < EXACT_INTEGERS for x in seen):
        seen = set(map(float, seen))
    ordered = sorted(seen, key=lambda level: (isinstance(level, str), level))
    return {"levels": ordered, "declared": None}
