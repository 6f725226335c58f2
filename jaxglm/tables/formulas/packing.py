"""Transforms' states and the caller's constants as JSON values, and back."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from jaxglm.tables.frames.levels import Level

_MAKERS: dict[str, Callable[[Any], object]] = {
    "float": float,
    "tuple": tuple,
    "array": np.array,
    "dict": dict,
}


def pack_constants(context: Mapping[str, object]) -> dict[str, Any]:
    """Those of the caller's variables that are plain data, packed."""
    packed = {}
    for name, value in context.items():
        with suppress(ValueError):
            packed[name] = pack(value)
    return packed


def pack(value: object) -> Any:
    """As JSON, keeping what that would lose: arrays, tuples, infinities and keys of any type."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not np.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, Level):
        return value
    if isinstance(value, list):
        return [pack(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": pack(list(value))}
    if isinstance(value, np.ndarray):
        return {"array": pack(value.tolist())}
    if isinstance(value, dict):
        return {"dict": [[pack(key), pack(item)] for key, item in value.items()]}
    raise ValueError(
        f"A transform's state holds a {type(value).__name__}, which cannot be saved as JSON."
    )


def unpack(value: Any) -> Any:
    """The value that `pack` was given."""
    if isinstance(value, list):
        return [unpack(item) for item in value]
    if isinstance(value, dict):
        [(kind, content)] = value.items()
        return _MAKERS[kind](unpack(content))
    return value
