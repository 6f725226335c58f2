"""From checked rows to a `Problem`: choose their coordinates, and put them on the devices."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from jaxglm.design.basis import TYPICAL_ROWS, Basis
from jaxglm.families import as_likelihood
from jaxglm.fitting.monitor import Monitor
from jaxglm.fitting.problem import Problem
from jaxglm.inputs import streaming
from jaxglm.inputs.intake import Intake
from jaxglm.inputs.options import Options
from jaxglm.inputs.penalties import penalty_terms
from jaxglm.objective.devices import Devices
from jaxglm.objective.layout import Data, Layout
from jaxglm.objective.sources import Memory, Source
from jaxglm.objective.stream import Stream
from jaxglm.tables.frames import is_frame


def _basis(data: Data, intercept: bool, devices: Devices) -> Basis:
    """Centres and scales for the dense columns, from a few rows that have weight.

    All processes use the same.
    """
    matrix, weights = data.matrix, data.columns.get("weights")
    center, scale = np.zeros(matrix.width + intercept), np.ones(matrix.width + intercept)
    rows = range(matrix.n_rows) if weights is None else np.flatnonzero(np.asarray(weights) > 0)
    if matrix.dense is not None and len(rows):
        few = np.asarray(
            matrix.dense[np.asarray(rows[:: max(len(rows) // TYPICAL_ROWS, 1)])], float
        )
        columns = intercept + matrix.positions[: matrix.n_dense]
        center[columns], scale[columns] = Basis.of(
            few if np.isfinite(few).all() else np.zeros_like(few), intercept
        )
    if devices.across_hosts:
        _, center, scale = map(
            np.array, max(devices.gather([len(rows), center.tolist(), scale.tolist()]))
        )
    return Basis(center, scale)


def working_dtype(dtype: Any, devices: Devices) -> Any:
    if dtype is None:
        return np.float64 if devices.has_float64 else np.float32
    with contextlib.suppress(TypeError):
        if np.dtype(dtype) == np.float32 or (np.dtype(dtype) == np.float64 and devices.has_float64):
            return np.dtype(dtype).type
    raise ValueError(
        f'dtype must be "float32", or "float64" on a device that has it, not {dtype!r}.'
    )


def _sources(intake: Intake, layout: Layout, batch: bool) -> list[Source]:
    """One source; or for a batch of fits, one on each device if all the rows fit there."""
    devices, census, data = intake.devices, intake.census, intake.census.sample
    if intake.batches is not None:
        from jaxglm.tables.prefetch import prefetch

        largest = max(devices.gather(census.largest))
        witness: list | None = (
            None if intake.table is None else []
        )  # files are watched by their size and date
        return [
            Stream(
                intake.batches,
                layout,
                census.n_rows,
                data,
                largest,
                lambda items: prefetch(items, 1),
                witness,
            )
        ]
    if (
        batch
        and len(devices.all) > 1
        and not devices.across_hosts
        and data.matrix.nbytes < devices.free_bytes() / 3
    ):
        return [Memory(data, replace(layout, devices=Devices((device,)))) for device in devices.all]
    return [Memory(data, layout, census.n_rows)]


def prepare(
    intake: Intake, options: Options, batch: bool = False, own_column: bool = False
) -> Problem:
    schema, devices, data = intake.schema, intake.devices, intake.census.sample
    likelihood = as_likelihood(intake.family, options.link, np.shape(data.columns.get("y", 0))[1:])
    if (shape := np.shape(data.columns.get("offset", 0)))[1:] not in ((), likelihood.shape):
        raise ValueError(f"offset must have one value per row, but has shape {shape}.")
    if own_column:
        schema = replace(
            schema, columns=(*schema.columns, "candidate"), terms=(*schema.terms, "candidate")
        )
    if not schema.names:
        raise ValueError("The model has no columns and no intercept, so there is nothing to fit.")
    settings = options.penalty_factor, options.bounds, options.penalty_groups
    terms = penalty_terms(*settings, schema.columns, schema.terms, schema.intercept)

    basis, dtype = _basis(data, schema.intercept, devices), working_dtype(options.dtype, devices)
    source, *replicas = _sources(
        intake, Layout(basis, schema.intercept, dtype, devices, own_column, options.trains), batch
    )
    problem = Problem(
        source, likelihood, schema, options, terms, intake.census.n_obs, Monitor(options.progress)
    )
    problem.replicas, problem.check_finite = tuple(replicas), intake.check_finite
    if options.clusters is not None:
        last = (
            intake.table.data.columns["clusters"].max(initial=0)
            if intake.table
            else len(intake.levels["clusters"])
        )
        problem.n_clusters = max(devices.gather(int(last))) + 1
    if options.validation is not None:
        with devices.failing_together():
            held_out = _validation(options.validation, intake)
        problem.validation = Memory(held_out, source.layout)
    return problem


def _validation(given: Any, intake: Intake) -> Data:
    if streaming.is_scan(given):
        given = streaming.read_whole(given, intake.schema)
    parts: Any = (
        (given, None, {})
        if is_frame(given)
        else (*given, {})[:3]
        if isinstance(given, tuple | list)
        else ()
    )
    if (
        len(parts) < 3
        or not isinstance(parts[2], dict)
        or parts[2].keys() - {"weights", "freq_weights", "offset"}
    ):
        raise ValueError(
            'validation must be (X, y), (X, y, {"weights": w, "offset": '
            "o}), or a frame for a formula."
        )
    try:
        data = intake.schema.read(parts[0], parts[1], parts[2], intake.family).data
    except ValueError as error:
        hint = ' Give it as (X, y, {"offset": o}).' if "offset=" in str(error) else ""
        raise ValueError(f"In validation: {error}{hint}") from None
    if not any(intake.devices.gather(streaming.count_observations(data))):
        raise ValueError("validation has no rows with weight.")
    return data
