"""Rows on the host, and how they become rows on a device."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxglm.design.basis import Basis
from jaxglm.design.matrix import Matrix
from jaxglm.design.placement import capacity_for, padded, place
from jaxglm.objective.devices import Devices
from jaxglm.objective.objective import Rows


class Data(NamedTuple):
    """Rows on the host: X and the per-row columns of `Rows`."""

    matrix: Matrix
    columns: dict[str, Any]

    def take(self, rows: np.ndarray | slice) -> "Data":
        return Data(
            self.matrix.take(rows), {name: values[rows] for name, values in self.columns.items()}
        )

    @classmethod
    def stack(cls, parts: list["Data"]) -> "Data":
        columns = {
            name: np.concatenate([part.columns[name] for part in parts])
            for name in parts[0].columns
        }
        return cls(Matrix.stack([part.matrix for part in parts]), columns)


@dataclass(frozen=True)
class Layout:
    """How host rows become rows on a device."""

    basis: Basis
    intercept: bool
    dtype: Any
    devices: Devices
    own_column: bool = False
    shuffles: bool = (
        False  # minibatches will be drawn, so rows must be contiguous and all pieces of one shape
    )

    def target(self, device: Any) -> Any:
        return None if device.platform == "cpu" and device == jax.local_devices()[0] else device

    def column(self, name: str, values: Any, capacity: int, device: Any, axis: int = 0) -> Any:
        dtype = values.dtype if name in ("folds", "clusters") else self.dtype
        return padded(values, capacity, dtype, self.target(device), axis)

    def rows(
        self, data: Data, device: Any, capacity: int | None = None, row_length: int | None = None
    ) -> Rows:
        capacity, matrix = capacity or capacity_for(data.matrix), data.matrix
        if self.shuffles and isinstance(matrix.dense, np.ndarray):
            matrix = replace(matrix, dense=np.ascontiguousarray(matrix.dense))
        design = place(
            matrix,
            self.basis,
            self.intercept,
            capacity,
            self.dtype,
            self.target(device),
            row_length,
        )
        return Rows(
            replace(design, own_column=self.own_column),
            {
                name: self.column(name, values, capacity, device)
                for name, values in data.columns.items()
                if name != "row"
            },
            np.array([0, data.matrix.n_rows]),
            capacity,
            self.dtype,
            self.devices.block_bytes(),
        )
