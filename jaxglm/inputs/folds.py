"""Cross-validation folds: a label per row, or for overlapping splits a role per row and fold."""

from numbers import Integral
from typing import Any

import numpy as np

from jaxglm.inputs.arrays import check_length
from jaxglm.inputs.schema import Table
from jaxglm.objective.objective import HELD_OUT, TRAINING, UNUSED
from jaxglm.objective.sources import Source
from jaxglm.objective.stream import Stream
from jaxglm.tables.frames import column, is_frame, labels


def is_count(cv: Any) -> bool:
    if isinstance(cv, Integral) and cv < 2:
        raise ValueError(f"cv must be at least 2 folds, not {cv}.")
    return isinstance(cv, Integral)


def hashed(units: np.ndarray, count: int) -> np.ndarray:
    """A fold for each row or cluster number, with no need to see the others.

    Each run of `count` has one of each.
    """
    run = (units // count).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    run = (run ^ (run >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return ((units + (run >> np.uint64(40)).astype(np.int64)) % count).astype(np.int32)


def _dealt(table: Table, count: int, stratified: bool) -> np.ndarray:
    """Shuffle the rows or clusters, and deal them out class by class."""
    columns, rng = table.data.columns, np.random.default_rng(0)
    live = np.asarray(columns.get("weights", np.ones(table.data.matrix.n_rows))) > 0
    units = columns.get("clusters", np.arange(len(live)))
    sizes = np.bincount(units, live)
    if (sizes > 0).sum() < count:
        what = "clusters" if "clusters" in columns else "rows"
        raise ValueError(
            f"cv={count} needs at least {count} {what}, but there are {(sizes > 0).sum()}. "
            "Use fewer folds."
        )
    strata = (
        np.bincount(units, live * np.asarray(columns["y"], float)) / np.maximum(sizes, 1)
        if stratified
        else 0 * sizes
    )
    order = rng.permutation(len(sizes))
    order = order[np.argsort(np.where(sizes > 0, strata, np.inf)[order], kind="stable")]
    folds = np.empty(len(sizes), np.int32)
    folds[order] = np.arange(len(sizes)) % count
    return folds[units]


def _from_labels(given: Any, table: Table) -> np.ndarray:
    coded = labels(given)
    check_length(len(coded.codes), "cv", table.n_given)
    codes = coded.codes if table.kept is None else coded.codes[table.kept]
    if (codes < 0).any():
        raise ValueError(
            "cv has a missing fold label. Use -1 for a row that is always in training."
        )
    held = np.array([label != -1 for label in coded.classes.tolist()]) & (
        np.bincount(codes, minlength=len(coded.classes)) > 0
    )
    return np.where(held, held.cumsum() - 1, -1).astype(np.int32)[codes]


def _from_splits(splits: list, n_rows: int) -> np.ndarray:
    roles = np.full((n_rows, len(splits)), UNUSED, np.int8)
    for k, (train, test) in enumerate(splits):
        roles[train, k] = TRAINING
        if (roles[test, k] == TRAINING).any():
            raise ValueError(f"Split {k} of cv tests on rows that it also trains on.")
        roles[test, k] = HELD_OUT
    return roles


def assign(cv: Any, table: Table, frame: Any, stratified: bool) -> tuple[np.ndarray, int]:
    """Folds for rows in memory, and their number."""
    columns, n_rows = table.data.columns, table.data.matrix.n_rows
    if is_count(cv):
        return _dealt(table, cv, stratified), cv
    if isinstance(cv, str):
        if not is_frame(frame):
            raise ValueError(
                f"cv={cv!r} names a column, but the data is not a frame. Pass the labels."
            )
        folds = _from_labels(column(frame, cv, "cv"), table)
    elif hasattr(cv, "split"):
        groups = {"groups": columns["clusters"]} if "clusters" in columns else {}
        folds = _from_splits(
            list(cv.split(np.zeros((n_rows, 1)), np.asarray(columns["y"]), **groups)), n_rows
        )
    elif not hasattr(cv, "__iter__"):
        raise TypeError(
            f"cv must be a number of folds, a fold label per row, or a splitter, not {cv!r}."
        )
    elif hasattr(cv, "dtype") or not (cv := list(cv)) or np.isscalar(cv[0]):
        folds = _from_labels(cv, table)
    else:
        folds = _from_splits(cv, table.n_given)[slice(None) if table.kept is None else table.kept]
    count = folds.shape[1] if folds.ndim == 2 else int(folds.max()) + 1
    if not count:
        raise ValueError("cv holds out no rows: it needs at least one fold.")
    if "clusters" in columns:
        _check_whole_clusters(folds, columns["clusters"], count)
    return folds, count


def _check_whole_clusters(folds: np.ndarray, clusters: np.ndarray, count: int) -> None:
    for k in range(count):
        role = folds[:, k] if folds.ndim == 2 else np.where(folds == k, HELD_OUT, TRAINING)
        if np.isin(clusters[role == HELD_OUT], clusters[role == TRAINING]).any():
            raise ValueError(
                f"Fold {k} of cv splits a cluster between training and testing, which would leak. "
                "Give cv a number of folds, or a splitter such as GroupKFold."
            )


def weights(source: Source, count: int) -> np.ndarray:
    """How many rows with weight each fold trains on, and how many it holds out."""
    totals = np.zeros((2, count))
    for data in source.batches(None, 0) if isinstance(source, Stream) else [source.data]:
        assert data is not None
        folds = data.columns["folds"][
            np.asarray(data.columns.get("weights", np.ones(data.matrix.n_rows))) > 0
        ]
        if folds.ndim == 2:
            totals += [(folds == role).sum(axis=0) for role in (TRAINING, HELD_OUT)]
        else:
            held = np.bincount(folds[folds >= 0], minlength=count)
            totals += [len(folds) - held, held]
    return np.sum(source.layout.devices.gather(totals.tolist()), axis=0)
