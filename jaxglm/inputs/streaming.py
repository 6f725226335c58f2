"""Rows that do not fit in memory, as checked batches: files, memory-mapped arrays, and arrays too big for a device."""

import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxglm.families import Family
from jaxglm.inputs.arrays import check_matrix
from jaxglm.inputs.response import takes_labels
from jaxglm.inputs.schema import Schema, Table, resolve, usable
from jaxglm.objective.layout import Data
from jaxglm.objective.stream import Batches
from jaxglm.tables.frames import Gather, as_levels, column, labels, recode

BATCH_BYTES = 2**25
SAMPLE_BYTES = 2**26
RESIDENT_BYTES = 2**28  # a memory-mapped X below this size is simply used in place
MIXED_RUNS = 64  # stretches of an array that each shuffled batch draws on


def is_scan(data: Any) -> bool:
    return "jaxglm.tables.files" in sys.modules and isinstance(
        data, sys.modules["jaxglm.tables.files"].Scan
    )


def _frames(
    scan: Any, formula: str, names: list[str], verbatim: list[str]
) -> Callable[..., Iterator[Any]]:
    """A reader of the columns that a model uses, with its cluster and fold labels kept as text."""
    from jaxglm.tables.formulas import referenced_columns, text_columns
    from jaxglm.tables.prefetch import prefetch

    wanted, text = (
        [*referenced_columns(formula, scan.columns), *names],
        [*text_columns(formula), *verbatim],
    )
    return lambda **how: prefetch(scan.batches(wanted or scan.columns[:1], text=text, **how), 1)


class Files(NamedTuple):
    """Training data in files."""

    schema: Schema
    tables: Callable[[int | None, int], Iterator[Table]]
    levels: dict[str, list]  # of the clusters and folds columns


def learn_files(
    formula: Any,
    scan: Any,
    per_row: Mapping[str, Any],
    family: Family,
    coding: dict[str, Any],
    gather: Gather,
) -> Files:
    """Read the files for the formula's levels and transforms. `per_row` may also name the column of `folds`."""
    from jaxglm.tables.formulas import FormulaEncoder, check_formula

    if not isinstance(formula, str):
        raise TypeError("Files are fitted through a formula: fit('y ~ x', scan(...)).")
    for key, value in per_row.items():
        if not isinstance(value, str):
            raise TypeError(f"With jaxglm.scan, {key} must name a column of the files.")
    check_formula(formula, scan.columns, coding["trust"], coding["context"])
    grouping = {key: per_row[key] for key in ("clusters", "folds") if key in per_row}
    numeric = {key: name for key, name in per_row.items() if key not in grouping}
    read = _frames(scan, formula, list(per_row.values()), list(grouping.values()))
    left, tilde, right = formula.partition("~")
    if family.name == "multinomial" and "C(" not in left:
        formula = f"C({left.strip()}) {tilde}{right}"

    def complete(frame: Any) -> np.ndarray | None:
        present = [frame[name].notna().to_numpy() for name in grouping.values()]
        present += [] if not numeric else [usable(resolve(frame, numeric, len(frame)))]
        return np.all(present, axis=0) if present else None

    encoder = FormulaEncoder.learn_batches(
        formula,
        lambda: ((f, complete(f)) for f in read()),
        gather=gather,
        exclude=list(per_row.values()),
        **coding,
    )
    if encoder.classes is not None and not takes_labels(family):
        raise ValueError(
            f"{encoder.response_name!r} holds labels, but the {family.name} family needs numbers."
        )
    given = {key: name for key, name in per_row.items() if key != "folds"}
    schema = Schema.of(encoder, given).with_classes(encoder.classes, family)
    levels = {key: _levels(scan, name, gather) for key, name in grouping.items()}

    def tables(seed: int | None, at_least: int) -> Iterator[Table]:
        rows = max(
            at_least, BATCH_BYTES // (8 * (len(set(schema.terms)) + len(schema.columns) // 64 + 4))
        )
        for frame in read(rows=min(rows, max(at_least, 3 * 2**17)), seed=seed):
            first = frame.index[0]
            frame = frame if (whole := complete(frame)) is None or whole.all() else frame[whole]
            data, kept, _ = schema.read(frame, None, numeric, family, first=first)
            for key, name in grouping.items():
                codes = recode(labels(column(frame, name, key)), levels[key], key, None)
                data.columns[key] = codes if kept is None else codes[kept]
            data.columns["row"] = np.asarray(frame.index if kept is None else frame.index[kept])
            yield Table(data, kept, len(frame) if whole is None else len(whole))

    return Files(schema, tables, levels)


def _levels(scan: Any, name: str, gather: Gather) -> list:
    found: set = set()
    for frame in scan.batches([name], text=[name]):
        found.update(as_levels(labels(frame[name]).classes))
    return sorted(set().union(*gather(sorted(found))))


def shared_codes(
    x: Any, y: Any, clusters: Any, kept: np.ndarray | None, gather: Gather
) -> np.ndarray:
    """Cluster codes on which all processes agree."""
    values = (
        column(y if isinstance(x, str) else x, clusters, "clusters")
        if isinstance(clusters, str)
        else clusters
    )
    coded = labels(values if kept is None else np.asarray(values)[kept])
    return recode(coded, sorted(set().union(*gather(as_levels(coded.classes)))), "clusters", None)


def model_frames(
    scan: Any, schema: Schema, more: Iterable[str] = (), rows: int | None = None
) -> Iterator[Any]:
    """Batches of the columns that a fitted model reads, and of those among `more` that the files have."""
    if schema.encoder is None:
        raise TypeError(
            "The model was fitted on an array, whose columns have no names to look for in files."
        )
    named = [name for name in (*schema.named.values(), *more) if name in scan.columns]
    columns = [*map(str, schema.encoder.columns), *named] or scan.columns[:1]
    contents = schema.encoder.to_json()["contents"]
    return scan.batches(
        columns, rows=rows, verbatim=[name for name in columns if contents.get(name) == "text"]
    )


def read_whole(scan: Any, schema: Schema) -> Any:
    """One frame with everything that a fitted model reads, its response included."""
    return next(model_frames(scan, schema, getattr(schema.encoder, "response_columns", ()), 2**62))


def _mapping(array: Any) -> mmap.mmap | None:
    """The file mapping behind an array, if its pages can be dropped without losing anything."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.mode == "c":
            return None
        array = array.base
    return array if isinstance(array, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") else None


def is_large_mapping(array: Any) -> bool:
    return _mapping(array) is not None and array.nbytes > RESIDENT_BYTES


def array_batches(data: Data, names: Sequence[str]) -> Batches:
    """An array a batch at a time. A mapped file's pages are let go after each, which keeps memory flat."""
    n_rows, mappings = (
        data.matrix.n_rows,
        list(filter(None, map(_mapping, (data.matrix.dense, *data.columns.values())))),
    )
    data = data._replace(
        columns={name: v if _mapping(v) else np.array(v) for name, v in data.columns.items()}
    )
    checked = False

    def batches(seed: int | None, at_least: int) -> Iterator[Data]:
        nonlocal checked
        size = max(
            at_least,
            3 << int(BATCH_BYTES * n_rows / data.matrix.nbytes / 3).bit_length() - 1,
            MIXED_RUNS,
        )
        run = -(-size // MIXED_RUNS)
        starts = np.arange(0, n_rows, run)
        starts = starts if seed is None else np.random.default_rng(seed).permutation(starts)
        for chosen in np.split(starts, range(MIXED_RUNS, len(starts), MIXED_RUNS)):
            rows = (chosen[:, None] + np.arange(run)).ravel()
            rows = rows[rows < n_rows]
            batch = data.take(slice(rows[0], rows[-1] + 1) if seed is None else rows)
            if not checked:
                check_matrix(batch.matrix, names, rows)
            yield batch._replace(columns=batch.columns | {"row": rows})
            for mapping in mappings:
                mapping.madvise(mmap.MADV_DONTNEED)
        checked = True

    return batches


class Census(NamedTuple):
    n_rows: int
    n_obs: float
    largest: int
    sample: Data


def count_observations(data: Data) -> Any:
    """The rows that have any weight, each as often as it is repeated."""
    weights = data.columns.get("weights")
    if weights is None:
        return data.matrix.n_rows
    return float(((weights > 0) * data.columns.get("repeats", 1)).sum(dtype=float))


def census(batches: Iterator[Data]) -> Census:
    """Count the rows of one read, and keep an even sample whose size does not grow with them."""
    n_rows, n_obs, largest, share, rng = 0, 0.0, 0, 1.0, np.random.default_rng(0)
    parts: list[Data] = []
    for data in batches:
        size = data.matrix.n_rows
        n_rows, n_obs, largest = n_rows + size, n_obs + count_observations(data), max(largest, size)
        if size or not parts:
            parts.append(data.take(np.flatnonzero(rng.random(size) < share)))
        while sum(p.matrix.nbytes + 16 * p.matrix.n_rows for p in parts) > SAMPLE_BYTES:
            share /= 2
            parts = [
                part.take(np.flatnonzero(rng.random(part.matrix.n_rows) < 0.5)) for part in parts
            ]
    return Census(n_rows, n_obs, largest, Data.stack(parts))
