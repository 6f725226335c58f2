"""Rows beyond memory as checked batches: files, mapped arrays, and arrays too big for a device."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxglm.families import Family
from jaxglm.inputs.arrays import check_matrix
from jaxglm.inputs.response import takes_labels
from jaxglm.inputs.schema import Schema, Table, resolve, usable
from jaxglm.objective.layout import Data
from jaxglm.objective.stream import Batches
from jaxglm.tables.frames import Gather, as_levels, column, labels, recode, take_rows
from jaxglm.tables.frames.levels import Level
from jaxglm.tables.frames.series import is_instance

if TYPE_CHECKING:
    import pandas as pd

    from jaxglm.tables.files import Scan

BATCH_BYTES = 2**25
SAMPLE_BYTES = 2**26
RESIDENT_BYTES = 2**28  # a memory-mapped X below this size is simply used in place
MIXED_RUNS = 64  # stretches of an array that each shuffled batch draws on

_MAX_FILE_ROWS = 3 * 2**17  # in a batch, unless a minibatch needs more
_NUMBER_BYTES = 8
_NUMBERS_BESIDE_TERMS = 4  # that a row of a batch is taken to need, for y, weights and so on
_COLUMNS_PER_NUMBER = 64  # and a number more for this many columns, most of which are coded
_SAMPLE_ROW_BYTES = 16  # beside the matrix
_LABEL_KEYS = ("clusters", "folds")
_SHARED_MODES = ("r", "r+", "w+")  # of a np.memmap; "c" is copy-on-write


def is_scan(data: object) -> bool:
    """Whether this is what `scan` returns."""
    return is_instance(data, "jaxglm.tables.files", "Scan")


class Selection(NamedTuple):
    """The columns of files that a fit reads."""

    columns: list[str]
    text: list[str]  # those that are labels, and so may hold anything
    unread: list[str]  # others, which the formula names only to subtract them


def select_columns(
    formula: str,
    scan: Scan,
    numbers: Sequence[str],
    label_columns: Sequence[str],
    family: Family,
    trust: bool,
    context: Mapping[str, Any] | None = None,
) -> Selection:
    """What a formula and the columns that keywords name need of the files. No rows are read."""
    from jaxglm.tables import formulas

    named = [*numbers, *label_columns]
    header = scan.header([*formulas.possible_columns(formula, trust, context), *named])
    parsed = formulas.check_formula(formula, header, trust, context)
    columns = [*formulas.referenced_columns(formula, header, scan.row_labels), *named]
    text = [*formulas.text_columns(formula), *label_columns]
    if _has_many_classes(family) and parsed.response:
        text += parsed.columns([parsed.response])
    unread = [name for name in parsed.subtracted if name not in columns]
    return Selection(columns or header[:1], text, unread)


def _has_many_classes(family: Family) -> bool:
    return family.kind == "multinomial"


class Files(NamedTuple):
    """Training data in files."""

    schema: Schema
    tables: Callable[[int | None, int], Iterator[Table]]  # takes a seed, and a batch's fewest rows
    levels: dict[str, list[Level]]  # of the clusters and the folds


@dataclass(frozen=True)
class _TrainingFiles:
    """Reads a fit's columns. `numbers` and `groups` map per-row keywords to what they name."""

    scan: Scan
    selection: Selection
    numbers: dict[str, str]
    groups: dict[str, str]

    def frames(self, rows: int | None = None, seed: int | None = None) -> Iterator[pd.DataFrame]:
        from jaxglm.tables.prefetch import prefetch

        columns, text, _ = self.selection
        return prefetch(self.scan.batches(columns, text=text, rows=rows, seed=seed), 1)

    def usable(self, frame: pd.DataFrame) -> np.ndarray | None:
        present = [frame[name].notna().to_numpy() for name in self.groups.values()]
        if self.numbers:
            present.append(usable(resolve(frame, self.numbers, len(frame))))
        return np.all(present, axis=0) if present else None

    def levels(self, key: str, gather: Gather) -> list[Level]:
        name = self.groups[key]
        found: set[Any] = set()
        for frame in self.scan.batches([name], text=[name]):
            found.update(as_levels(labels(frame[name], key).classes))
        return sorted(set().union(*gather(sorted(found))))

    def table(
        self, frame: pd.DataFrame, schema: Schema, family: Family, levels: dict[str, list[Level]]
    ) -> Table:
        n_given = len(frame)
        first = frame.index[0]
        present = self.usable(frame)
        if present is not None and not present.all():
            frame = frame[present]
        data, kept, _ = schema.read(frame, None, self.numbers, family, first=first)
        for key, name in self.groups.items():
            codes = recode(labels(column(frame, name, key)), levels[key], key, None)
            data.columns[key] = take_rows(codes, kept)
        data.columns["row"] = take_rows(np.asarray(frame.index), kept)
        return Table(data, kept, n_given)


def learn_files(
    formula: Any,
    scan: Scan,
    per_row: Mapping[str, Any],
    family: Family,
    coding: dict[str, Any],
    gather: Gather,
) -> Files:
    """Read the files for a formula's levels and transforms. `per_row` may also name the `folds`."""
    from jaxglm.tables.formulas import FormulaEncoder

    if not isinstance(formula, str):
        raise TypeError("Files are fitted through a formula: fit('y ~ x', scan(...)).")
    files = _training_files(formula, scan, per_row, family, coding)
    left, tilde, right = formula.partition("~")
    if _has_many_classes(family) and "C(" not in left:
        formula = f"C({left.strip()}) {tilde}{right}"
    encoder = FormulaEncoder.learn_batches(
        formula,
        lambda: ((frame, files.usable(frame)) for frame in files.frames()),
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
    levels = {key: files.levels(key, gather) for key in files.groups}

    def tables(seed: int | None, at_least: int) -> Iterator[Table]:
        for frame in files.frames(max(at_least, _file_batch_rows(schema)), seed):
            yield files.table(frame, schema, family, levels)

    reduced, renumber = schema.with_weighted_classes(
        (table.data for table in tables(None, 0)), family, gather
    )

    def renumbered(seed: int | None, at_least: int) -> Iterator[Table]:
        return (table._replace(data=renumber(table.data)) for table in tables(seed, at_least))

    return Files(reduced, renumbered, levels)


def _training_files(
    formula: str, scan: Scan, per_row: Mapping[str, Any], family: Family, coding: dict[str, Any]
) -> _TrainingFiles:
    for key, value in per_row.items():
        if not isinstance(value, str):
            raise TypeError(f"With jaxglm.scan, {key} must name a column of the files.")
    groups = {key: per_row[key] for key in _LABEL_KEYS if key in per_row}
    numbers = {key: name for key, name in per_row.items() if key not in groups}
    selection = select_columns(
        formula,
        scan,
        list(numbers.values()),
        list(groups.values()),
        family,
        coding["trust"],
        coding["context"],
    )
    return _TrainingFiles(scan, selection, numbers, groups)


def _file_batch_rows(schema: Schema) -> int:
    n_numbers = len(set(schema.terms)) + _NUMBERS_BESIDE_TERMS
    n_numbers += len(schema.columns) // _COLUMNS_PER_NUMBER
    return min(BATCH_BYTES // (_NUMBER_BYTES * n_numbers), _MAX_FILE_ROWS)


def shared_codes(
    x: Any, y: Any, clusters: Any, kept: np.ndarray | None, gather: Gather
) -> np.ndarray:
    """Cluster codes on which all processes agree."""
    if isinstance(clusters, str):
        clusters = column(y if isinstance(x, str) else x, clusters, "clusters")
    coded = labels(take_rows(clusters, kept), "clusters")
    levels = sorted(set().union(*gather(as_levels(coded.classes))))
    return recode(coded, levels, "clusters", None)


def model_frames(
    scan: Scan, schema: Schema, more: Iterable[str] = (), rows: int | None = None
) -> Iterator[pd.DataFrame]:
    """Batches of the columns that a fitted model reads, and of any of `more` in the files."""
    if schema.encoder is None:
        raise TypeError(
            "The model was fitted on an array, whose columns have no names to look for in files."
        )
    needed = [str(name) for name in schema.encoder.columns]
    optional = [*schema.named.values(), *map(str, more)]
    header = scan.header([*needed, *optional])
    columns = needed + [name for name in optional if name in header]
    verbatim = [name for name in columns if schema.encoder.contents.get(name) == "text"]
    return scan.batches(columns or header[:1], rows=rows, verbatim=verbatim)


def read_whole(scan: Scan, schema: Schema) -> pd.DataFrame:
    """One frame with everything that a fitted model reads, its response included."""
    response = getattr(schema.encoder, "response_columns", ())
    return next(model_frames(scan, schema, response, sys.maxsize))


def _mapping(array: object) -> mmap.mmap | None:
    """The mapping behind an array, if dropping its pages is sure to lose nothing.

    That is so if it cannot be written, or if NumPy mapped it to write through to a file. Any other
    may be private, with the only copy of its data in those pages, and Python cannot tell.
    """
    writes_through = False
    while isinstance(array, np.ndarray | memoryview):
        writes_through = isinstance(array, np.memmap) and array.mode in _SHARED_MODES
        array = array.base if isinstance(array, np.ndarray) else array.obj
    if not isinstance(array, mmap.mmap) or not hasattr(mmap, "MADV_DONTNEED"):
        return None
    with memoryview(array) as view:
        return array if writes_through or view.readonly else None


def is_large_mapping(array: Any) -> bool:
    """Whether this is a mapped file that is better streamed than used in place."""
    return _mapping(array) is not None and array.nbytes > RESIDENT_BYTES


def array_batches(data: Data, names: Sequence[str]) -> Batches:
    """An array a batch at a time. A mapped file's pages are let go after each batch."""
    mappings = list(filter(None, map(_mapping, (data.matrix.dense, *data.columns.values()))))
    private = {name: np.array(v) for name, v in data.columns.items() if _mapping(v) is None}
    data = data._replace(columns=data.columns | private)
    checked = False

    def batches(seed: int | None, at_least: int) -> Iterator[Data]:
        nonlocal checked
        size = max(at_least, _array_batch_rows(data), MIXED_RUNS)
        for rows in _batch_rows(data.matrix.n_rows, size, seed):
            batch = data.take(slice(rows[0], rows[-1] + 1) if seed is None else rows)
            if not checked:
                check_matrix(batch.matrix, names, rows)
            yield batch._replace(columns=batch.columns | {"row": rows})
            for mapping in mappings:
                mapping.madvise(mmap.MADV_DONTNEED)
        checked = True

    return batches


def _array_batch_rows(data: Data) -> int:
    """The most rows that fit in a batch and are three times a power of two."""
    thirds = int(BATCH_BYTES * data.matrix.n_rows / data.matrix.nbytes / 3)
    return 3 * 2 ** max(thirds.bit_length() - 1, 0)


def _batch_rows(n_rows: int, size: int, seed: int | None) -> Iterator[np.ndarray]:
    """Each batch's rows, as `MIXED_RUNS` runs of neighbours: in order, or with a seed shuffled."""
    run = math.ceil(size / MIXED_RUNS)
    starts = np.arange(0, n_rows, run)
    if seed is not None:
        starts = np.random.default_rng(seed).permutation(starts)
    for chosen in np.split(starts, range(MIXED_RUNS, len(starts), MIXED_RUNS)):
        rows = (chosen[:, None] + np.arange(run)).ravel()
        yield rows[rows < n_rows]


class Census(NamedTuple):
    """What one read of the rows found. `largest` is the most rows in a batch."""

    n_rows: int
    n_obs: float
    largest: int
    sample: Data


def count_observations(data: Data) -> float:
    """The rows that have any weight, each as often as it is repeated."""
    weights = data.columns.get("weights")
    if weights is None:
        return data.matrix.n_rows
    return float(((weights > 0) * data.columns.get("repeats", 1)).sum(dtype=float))


def census(batches: Iterator[Data]) -> Census:
    """Count the rows of one read, and keep an even sample whose size does not grow with them."""
    rng = np.random.default_rng(0)

    def thinned(data: Data, share: float) -> Data:
        return data.take(np.flatnonzero(rng.random(data.matrix.n_rows) < share))

    sizes = [0]
    n_obs = 0.0
    share = 1.0
    parts: list[Data] = []
    for data in batches:
        sizes.append(data.matrix.n_rows)
        n_obs += count_observations(data)
        if data.matrix.n_rows or not parts:
            parts.append(thinned(data, share))
        while sum(map(_sample_bytes, parts)) > SAMPLE_BYTES:
            share /= 2
            parts = [thinned(part, 1 / 2) for part in parts]
    return Census(sum(sizes), n_obs, max(sizes), Data.stack(parts))


def _sample_bytes(data: Data) -> int:
    return data.matrix.nbytes + _SAMPLE_ROW_BYTES * data.matrix.n_rows
