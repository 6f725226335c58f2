"""Labels as integer codes: finding the levels, agreeing on them, and coding new rows by them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxglm.errors import listing
from jaxglm.tables.frames.columns import as_series, is_categorical, is_numeric, tidy

if TYPE_CHECKING:
    import pandas as pd

Level = str | int | float | bool
Gather = Callable[[Any], list[Any]]  # takes this process's JSON value, and returns every process's


class Labels(NamedTuple):
    """Row `i` is `classes[codes[i]]`, or missing where the code is -1."""

    codes: np.ndarray
    classes: np.ndarray


def labels(values: Any) -> Labels:
    """Code a 1-D collection. The classes are those that occur: sorted, or in a categorical's own order."""
    return factorize(tidy(as_series(values), "The array of labels"))


def factorize(series: pd.Series) -> Labels:
    """`labels`, for a tidy column."""
    if is_categorical(series):
        codes, found = series.array.codes, series.dtype.categories
        order = np.flatnonzero(
            np.bincount(np.add(codes, 1, dtype=np.intp), minlength=len(found) + 1)[1:]
        )
    else:
        codes, found = series.factorize()
        order = found.argsort()
    ranks = np.full(len(found), -1)
    ranks[order] = np.arange(len(order))
    return Labels(_renumber(codes, ranks), _as_array(found.take(order)))


def _as_array(index: pd.Index) -> np.ndarray:
    if is_numeric(index):
        return index.to_numpy(getattr(index.dtype, "numpy_dtype", None))
    values = index.to_numpy(object)
    return values.astype(str) if index.inferred_type == "string" else values


def _renumber(codes: np.ndarray, table: np.ndarray) -> np.ndarray:
    if np.array_equal(table, np.arange(len(table))):
        return codes.astype(np.int32, copy=False)
    return np.append(table, -1).astype(np.int32).take(codes)  # the code -1 finds the appended entry


def plain(value: Any) -> Level:
    """A value that JSON can hold. Dates, intervals and the like are known by their text."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, Level) else str(value)


def as_levels(classes: np.ndarray) -> list[Level]:
    return [plain(value) for value in classes] if classes.dtype == object else classes.tolist()


def recode(
    found: Labels, levels: Sequence[Level], what: str, otherwise: int | None, remedy: str = ""
) -> np.ndarray:
    """Each row's position in `levels`. A label that is not there gets `otherwise`, or is an error if that is None."""
    places = {level: place for place, level in enumerate(levels)}
    present = as_levels(found.classes)
    if otherwise is None and (new := [level for level in present if level not in places]):
        raise ValueError(
            f"{what} has unseen levels: {listing(new)}. The model knows only {listing(levels)}. {remedy}".strip()
        )
    return _renumber(
        found.codes, np.array([places.get(level, otherwise) for level in present], int)
    )


def alone(value: Any) -> list[Any]:
    """The `gather` of a single process."""
    return [value]


def census(series: pd.Series, found: Labels) -> dict[str, Any]:
    """The levels of one share of the rows, and the order that its dtype declares, as JSON values."""
    declared = as_levels(_as_array(series.dtype.categories)) if is_categorical(series) else None
    return {"levels": as_levels(found.classes), "declared": declared}


def merge_censuses(shares: Iterable[dict[str, Any] | None]) -> dict[str, Any]:
    """The census of all the shares. A declared order holds if they all declare it; otherwise levels are sorted."""
    first, *rest = (share for share in shares if share is not None)
    if not rest:
        return first
    every = [level for share in (first, *rest) for level in share["levels"]]
    seen, declared = set(every), first["declared"]
    if declared is not None and all(share["declared"] == declared for share in rest):
        return {"levels": [level for level in declared if level in seen], "declared": declared}
    if {type(level) for level in every} == {
        int,
        float,
    }:  # a gap made floats of one share, as it would of the whole
        seen = set(map(float, seen))
    return {
        "levels": sorted(seen, key=lambda level: (isinstance(level, str), level)),
        "declared": None,
    }
