"""A call's training rows, read and checked, whether they are in memory or in files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxglm.design.placement import is_borrowed
from jaxglm.errors import warn
from jaxglm.families import Family, Multinomial, as_family
from jaxglm.inputs import arrays, streaming
from jaxglm.inputs.options import Options
from jaxglm.inputs.schema import Schema, Table, learn
from jaxglm.objective.devices import Devices
from jaxglm.objective.layout import Data
from jaxglm.objective.stream import Batches

DEVICE_SHARE = (
    0.6  # of an accelerator's free memory that X may take before it is streamed from the host
)


@dataclass
class Intake:
    """`table` is None for files, and `batches` for rows that stay in memory.

    The census counts every process's rows.
    """

    schema: Schema
    family: Family
    devices: Devices
    census: streaming.Census
    n_given: int
    identity: Any  # what a checkpoint hashes
    table: Table | None = None
    batches: Batches | None = None
    levels: dict[str, list] = field(default_factory=dict)  # of the files' clusters and folds

    def check_finite(self) -> None:
        if self.table is not None:
            arrays.check_matrix(self.table.data.matrix, self.schema.columns, self.table.kept)


def read(
    x: Any,
    y: Any,
    options: Options,
    *,
    many: bool = False,
    labelled: bool = True,
    reserved: Sequence[str] = (),
) -> Intake:
    """`reserved` columns have another use, as folds or responses, so they are never taken as
    predictors.
    """
    family, devices = as_family(options.family), Devices.choose(options.devices, x)
    with devices.failing_together():
        if streaming.is_scan(y) or streaming.is_scan(x):
            intake = _from_files(x, y, options, family, devices, reserved)
        else:
            coding = options.coding | {"exclude": reserved}
            schema, table = learn(x, y, options.per_row, family, coding, devices.gather, labelled)
            if devices.across_hosts and options.clusters is not None:
                table.data.columns["clusters"] = streaming.shared_codes(
                    x, y, options.clusters, table.kept, devices.gather
                )
            intake = _from_memory(schema, table, family, devices, streams=not many)
    counts = devices.gather([intake.census.n_rows, intake.census.n_obs, intake.n_given])
    n_rows, n_obs, n_given = map(sum, zip(*counts, strict=True))
    if not n_obs:
        raise ValueError(
            "All weights are zero, so there is nothing to fit. "
            "Give at least one row a positive weight."
        )
    if n_rows < n_given:
        warn(f"Dropped {n_given - n_rows} of {n_given} rows, which have missing values.")
    sample = intake.census.sample.columns
    if family.kind == "binomial" and "weights" not in sample and np.any(sample.get("y", 0) % 1):
        warn(
            "y holds proportions but there are no weights, so each row counts as one trial. "
            "Pass the trials as weights, or use the quasibinomial family."
        )
    if family.kind == "multinomial" and intake.schema.classes is not None:
        intake.family = Multinomial(len(intake.schema.classes))
    intake.census = intake.census._replace(n_rows=n_rows, n_obs=n_obs if n_obs % 1 else int(n_obs))
    return intake


def _from_files(
    formula: Any,
    scan: Any,
    options: Options,
    family: Family,
    devices: Devices,
    folds: Sequence[str],
) -> Intake:
    per_row = options.per_row | {"folds": name for name in folds}  # noqa: B035
    schema, tables, levels = streaming.learn_files(
        formula, scan, per_row, family, options.coding, devices.gather
    )

    def batches(seed: int | None, at_least: int) -> Iterator[Data]:
        return (table.data for table in tables(seed, at_least) if table.data.matrix.n_rows)

    census = streaming.census(table.data for table in tables(None, 0))
    return Intake(
        schema, family, devices, census, scan.count(), scan.fingerprint(), None, batches, levels
    )


def _from_memory(
    schema: Schema, table: Table, family: Family, devices: Devices, streams: bool
) -> Intake:
    data, matrix = table.data, table.data.matrix
    census = streaming.Census(
        matrix.n_rows, streaming.count_observations(data), matrix.n_rows, data
    )
    intake = Intake(schema, family, devices, census, table.n_given, data, table)
    on_device = isinstance(matrix.dense, jax.Array)
    too_big = not devices.on_cpu and matrix.nbytes > DEVICE_SHARE * devices.free_bytes() * len(
        devices.local
    )
    beyond_memory = streaming.is_large_mapping(matrix.dense) or (too_big and not on_device)
    if any(devices.gather(bool(streams and beyond_memory))):
        intake.batches = streaming.array_batches(data, schema.columns)
        intake.census = streaming.census(intake.batches(None, 0))
    elif not (is_borrowed(matrix) or on_device) or devices.across_hosts:
        # Searching a large X would cost a pass, so that waits until a sum shows a NaN.
        intake.check_finite()
    return intake
