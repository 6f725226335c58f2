"""A sweep's grid, as a value per point for each key."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxglm.errors import unknown
from jaxglm.families import Family
from jaxglm.families.builtin import BuiltIn
from jaxglm.inputs.options import Options, check_setting
from jaxglm.solvers.optimizers import REQUIRED, RUN_SETTINGS, as_builder, hyperparameters

AUTO = "auto"
AUTO_ALPHAS = 100
MOST_POINTS = 10**6


def _values(key: str, given: Any) -> list[Any]:
    if isinstance(given, str) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        given = [given]
    values = given.tolist() if hasattr(given, "tolist") else list(given)
    if not values:
        raise ValueError(f"The grid is empty: {key!r} has no values.")
    return values


def _points(grid: Any) -> list[dict[str, Any]]:
    if not isinstance(grid, Mapping | list | tuple) or not all(
        isinstance(g, Mapping) for g in ([grid] if isinstance(grid, Mapping) else grid)
    ):
        raise TypeError(
            "grid must be a dict of values to combine, or a list of dicts with one point each."
        )
    points: list[dict[str, Any]] = []
    for part in [grid] if isinstance(grid, Mapping) else grid:
        axes = {key: _values(key, values) for key, values in part.items()}
        if len(points) + np.prod([float(len(values)) for values in axes.values()]) > MOST_POINTS:
            raise ValueError(
                f"The grid has more than {MOST_POINTS:,} points. "
                "Use a list of random points instead."
            )
        points += [
            dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())
        ]
    if not any(points):
        raise ValueError("The grid is empty. Give at least one key, as in grid={'alpha': 'auto'}.")
    return points


def expand(grid: Any, options: Options, family: Family) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each key's value at each point, and each point's place on an "auto" path, from 0 to 1, or NaN
    if not on one.
    """
    points = _points(grid)
    keys = list(dict.fromkeys(key for point in points for key in point))
    usable = ["alpha", "l1_ratio", *family.params]
    if options.trains:
        usable += [*RUN_SETTINGS, *hyperparameters(as_builder(options.solver))]
    for key in keys:
        if key not in usable:
            raise unknown("grid key (nothing in this sweep uses it):", key, usable)
        if usable.count(key) > 1:
            raise ValueError(
                f"The grid key {key!r} could mean two settings. "
                "Rename the family's or solver's argument."
            )

    places: list[float] = []
    rows: list[list[Any]] = []
    for point in points:
        automatic = isinstance(point.get("alpha"), str) and point["alpha"].lower() == AUTO
        row = [
            1.0 if automatic and key == "alpha" else _setting(key, point, options, family)
            for key in keys
        ]
        places += np.linspace(0, 1, AUTO_ALPHAS).tolist() if automatic else [np.nan]
        rows += [row] * (AUTO_ALPHAS if automatic else 1)
    floats = {"alpha", "l1_ratio", "learning_rate", "weight_decay", *family.params}
    table = {
        key: _array(column, key in floats)
        for key, column in zip(keys, zip(*rows, strict=True), strict=True)
    }
    if isinstance(family, BuiltIn):
        type(family)(**{key: table[key] for key in keys if key in family.params})
    return table, np.array(places)


def _setting(key: str, point: Mapping[str, Any], options: Options, family: Family) -> Any:
    """The point's value, or else the one given outside the grid, or the default."""
    value = point[key] if key in point else family.params.get(key, getattr(options, key, None))
    if value is None and options.trains:
        value = hyperparameters(as_builder(options.solver)).get(key)
    if value is None or value is REQUIRED:
        raise ValueError(
            f"The grid's point {point} has no value for {key!r}, which other points have. "
            "Give it one."
        )
    return check_setting(key, value.item() if getattr(value, "ndim", None) == 0 else value)


def _array(values: tuple, real: bool) -> np.ndarray:
    if all(isinstance(value, int | float) for value in values):
        return np.array(values, float if real else None)
    array = np.empty(len(values), object)
    array[:] = values
    return array
