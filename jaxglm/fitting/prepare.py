"""From a user's call to a `Problem`: read and check the rows, and choose where they will live."""

import contextlib
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxglm.design.basis import Basis
from jaxglm.design.matrix import Matrix
from jaxglm.design.placement import is_borrowed
from jaxglm.errors import warn
from jaxglm.families import Family, Multinomial, as_family, as_likelihood
from jaxglm.fitting.monitor import Journal, Monitor, digest
from jaxglm.fitting.problem import Problem
from jaxglm.inputs import arrays, streaming
from jaxglm.inputs.options import Options
from jaxglm.inputs.penalties import penalty_terms
from jaxglm.inputs.schema import Schema, Table, learn
from jaxglm.objective.devices import Devices
from jaxglm.objective.sources import Batches, Data, Layout, Memory, Source, Stream
from jaxglm.solvers.optimizers import program_text
from jaxglm.tables.frames import is_frame


class Intake(NamedTuple):
    """Checked training rows. `table` is None for files, and `batches` for rows that will stay in memory."""

    schema: Schema
    family: Family
    devices: Devices
    table: Table | None
    batches: Batches | None
    census: streaming.Census
    levels: dict[str, list]
    identity: Any  # what a checkpoint hashes


def read(
    x: Any, y: Any, options: Options, labelled: bool = True, folds: str | None = None, streams: bool = True
) -> Intake:
    """Check a call's data. `folds` names a column of files that holds fold labels."""
    family, devices = as_family(options.family), Devices.choose(options.devices, x)
    with devices.failing_together():
        if streaming.is_scan(y) or streaming.is_scan(x):
            per_row = options.per_row | ({"folds": folds} if folds else {})
            intake, dropped = _read_files(x, y, per_row, family, options, devices)
        else:
            intake, dropped = _read_memory(x, y, family, options, devices, labelled, streams)
    n_rows, n_obs, dropped = np.sum(devices.gather([*intake.census[:2], dropped]), axis=0)
    if not n_obs:
        raise ValueError("All weights are zero, so there is nothing to fit. Give at least one row a positive weight.")
    if dropped:
        warn(f"Dropped {dropped:.0f} of {n_rows + dropped:.0f} rows, which have missing values.")
    if family.name == "multinomial" and intake.schema.classes is not None:
        intake = intake._replace(family=Multinomial(len(intake.schema.classes)))
    return intake._replace(census=intake.census._replace(n_rows=int(n_rows), n_obs=n_obs if n_obs % 1 else int(n_obs)))


def _read_files(
    x: Any, scan: Any, per_row: dict, family: Family, options: Options, devices: Devices
) -> tuple[Intake, int]:
    schema, tables, levels = streaming.learn_files(x, scan, per_row, family, options.coding, devices.gather)

    def batches(seed: int | None, at_least: int) -> Iterator[Data]:
        return (table.data for table in tables(seed, at_least) if table.data.matrix.n_rows)

    census = streaming.census(batches(None, 0))
    return Intake(
        schema, family, devices, None, batches, census, levels, scan.fingerprint()
    ), scan.count() - census.n_rows


def _read_memory(
    x: Any, y: Any, family: Family, options: Options, devices: Devices, labelled: bool, streams: bool
) -> tuple[Intake, int]:
    schema, table = learn(x, y, options.per_row, family, options.coding, devices.gather, labelled)
    data, matrix, batches = table.data, table.data.matrix, None
    if devices.across_hosts and "clusters" in data.columns:
        data.columns["clusters"] = streaming.shared_codes(x, y, options.clusters, table.kept, devices.gather)
    too_big = not devices.on_cpu and matrix.nbytes > 0.6 * devices.free_bytes() * len(devices.local)
    beyond = streams and (streaming.is_large_mapping(matrix.dense) or (too_big and not isinstance(x, jax.Array)))
    if any(devices.gather(bool(beyond))):
        batches = streaming.array_batches(
            data, lambda part, rows: arrays.check_matrix(part.matrix, schema.columns, rows)
        )
        census = streaming.census(batches(None, 0))
    else:
        deferred = (is_borrowed(matrix) or isinstance(matrix.dense, jax.Array)) and not devices.across_hosts
        arrays.check_matrix(
            matrix.take(slice(0)) if deferred and matrix.indexed is None else matrix, schema.columns, table.kept
        )
        census = streaming.Census(matrix.n_rows, streaming.count_observations(data), matrix.n_rows, data)
    indexed = matrix.indexed
    contents = (indexed.data, indexed.indices, indexed.indptr) if arrays.is_sparse(indexed) else indexed
    identity = (matrix.dense, contents, data.columns)
    return Intake(schema, family, devices, table, batches, census, {}, identity), table.n_given - matrix.n_rows


def basis_of(data: Data, intercept: bool) -> Basis:
    """Centres and scales for the dense columns, from a few rows that have weight."""
    matrix, weights = data.matrix, data.columns.get("weights")
    center, scale = np.zeros(matrix.width + intercept), np.ones(matrix.width + intercept)
    rows = np.arange(matrix.n_rows) if weights is None else np.flatnonzero(np.asarray(weights) > 0)
    if matrix.dense is not None and len(rows):
        few = np.asarray(matrix.dense[rows[:: max(len(rows) // 48, 1)]], float)
        columns = intercept + matrix.positions[: matrix.n_dense]
        center[columns], scale[columns] = Basis.of(few if np.isfinite(few).all() else np.zeros_like(few), intercept)
    return Basis(center, scale)


def working_dtype(dtype: Any, devices: Devices) -> Any:
    if dtype is None:
        return np.float64 if devices.has_float64 else np.float32
    with contextlib.suppress(TypeError):
        if np.dtype(dtype) == np.float32 or (np.dtype(dtype) == np.float64 and devices.has_float64):
            return np.dtype(dtype).type
    raise ValueError(f'dtype must be "float32", or "float64" on a device that has it, not {dtype!r}.')


def _stream(batches: Batches, census: streaming.Census, layout: Layout) -> Stream:
    from jaxglm.tables.streams import prefetch

    largest = max(layout.devices.gather(census.largest))
    return Stream(batches, layout, census.n_rows, census.sample, largest, lambda items: prefetch(items, 1))


def prepare(intake: Intake, options: Options, batch: bool = False, own_column: bool = False) -> Problem:
    """Put the rows on the devices. A `batch` of fits gives each device all the rows, if they fit, and some fits."""
    schema, devices, census = intake.schema, intake.devices, intake.census
    data = census.sample
    y_shape = data.columns["y"].shape[1:] if "y" in data.columns else ()
    likelihood = as_likelihood(intake.family, options.link, y_shape)
    if data.columns.get("offset", np.zeros(0)).shape[1:] not in ((), likelihood.shape):
        raise ValueError(f"offset must have one value per row, but has shape {data.columns['offset'].shape}.")
    if own_column:
        schema = replace(schema, columns=(*schema.columns, "candidate"), terms=(*schema.terms, "candidate"))
    if not schema.names:
        raise ValueError("The model has no columns and no intercept, so there is nothing to fit.")
    settings = options.penalty_factor, options.bounds, options.penalty_groups
    terms = penalty_terms(*settings, schema.columns, schema.terms, schema.intercept)

    basis = basis_of(data, schema.intercept)
    if devices.across_hosts:
        shares = devices.gather([data.matrix.n_rows, *(part.tolist() for part in basis)])
        basis = Basis(*map(np.array, max(shares, key=lambda share: share[0])[1:]))
    layout = Layout(basis, schema.intercept, working_dtype(options.dtype, devices), devices, own_column, options.trains)
    sources: list[Source]
    if intake.batches is not None:
        sources = [_stream(intake.batches, census, layout)]
    elif batch and len(devices.all) > 1 and not devices.across_hosts and data.matrix.nbytes < devices.free_bytes() / 3:
        sources = [Memory(data, replace(layout, devices=Devices((device,)))) for device in devices.all]
    else:
        sources = [Memory(data, layout, census.n_rows)]
    problem = Problem(sources[0], likelihood, schema, options, terms, census.n_obs, Monitor(options.progress))
    if "clusters" in data.columns:
        codes = intake.table.data.columns["clusters"] if intake.table else np.arange(len(intake.levels["clusters"]))
        problem.n_clusters = max(devices.gather(int(codes.max(initial=0)))) + 1
    problem.replicas = tuple(sources[1:])
    if intake.table is not None:
        problem.check_finite = lambda: arrays.check_matrix(data.matrix, schema.columns, intake.table.kept)  # type: ignore[union-attr]
    if options.validation is not None:
        problem.validation = _validation(options.validation, intake, sources[0].layout)
    return problem


def _validation(given: Any, intake: Intake, layout: Layout) -> Source:
    """From (X, y), (X, y, {"weights": w, "offset": o}), or a frame or files that hold the response."""
    schema = intake.schema
    if streaming.is_scan(given):
        given = streaming.read_whole(given, schema)
    x, y, per_row = (given, None, {}) if is_frame(given) else (*given, {})[:3] if _is_pair(given) else (None,) * 3
    if x is None or not isinstance(per_row, dict) or per_row.keys() - {"weights", "freq_weights", "offset"}:
        raise ValueError('validation must be (X, y), (X, y, {"weights": w, "offset": o}), or a frame for a formula.')
    with layout.devices.failing_together():
        try:
            data = schema.read(x, y, per_row, intake.family).data
        except ValueError as error:
            hint = ' Give it as (X, y, {"offset": o}).' if "offset=" in str(error) else ""
            raise ValueError(f"In validation: {error}{hint}") from None
    if not any(layout.devices.gather(streaming.count_observations(data))):
        raise ValueError("validation has no rows with weight.")
    return Memory(data, layout)


def _is_pair(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) in (2, 3)


def _described(value: Any) -> Any:
    """A setting as arrays and plain values."""
    if isinstance(value, Matrix):
        return value.dense
    if is_frame(value) or hasattr(value, "to_numpy"):
        return np.asarray(value).tolist() if np.asarray(value).dtype == object else np.asarray(value)
    return "function" if callable(value) else value


@contextlib.contextmanager
def running(problem: Problem, intake: Intake, **more: Any) -> Iterator[None]:
    """Open the checkpoint, if there is one, for the time of a call. `more` is what else identifies the call."""
    options = problem.options
    if options.checkpoint is not None:
        skipped = {"family", "link", "checkpoint", "progress", "context", "devices", "validation", *options.per_row}
        settings = {f.name: getattr(options, f.name) for f in fields(options) if f.name not in skipped}
        settings = {name: value for name, value in settings.items() if value is not getattr(Options, name)}
        likelihood = problem.likelihood
        unset = {name: 1.5 for name, value in likelihood.family.params.items() if value is None}
        z, y = np.zeros(likelihood.shape), np.zeros(intake.census.sample.columns.get("y", np.zeros(1)).shape[1:])
        custom = likelihood.family.name == "custom" or likelihood.link_name == "custom"
        formula = program_text(likelihood.with_params(unset).loss, z, y) if custom else None
        held_out = problem.validation and problem.validation.data
        parts = settings | more | {
            "data": (intake.identity, problem.schema.names, problem.schema.formula, problem.schema.named),
            "family or link": (likelihood.family.name, dict(likelihood.family.params), likelihood.link_name, formula),
            "validation": held_out and (held_out.matrix.dense, held_out.columns),
        }  # fmt: skip
        identity = {name: digest(jax.tree.map(_described, value)) for name, value in parts.items()}
        folder = Path(options.checkpoint).expanduser()
        with intake.devices.failing_together():
            if intake.devices.across_hosts:
                folder /= f"process-{jax.process_index()}"
            problem.monitor.journal = Journal(folder, identity)
            problem.monitor.agree = intake.devices.gather
    try:
        yield
    finally:
        problem.monitor.close()
