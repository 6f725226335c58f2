"""Transforms' states and the caller's constants as JSON values, and back."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from jaxglm.tables.frames.levels import Level


def pack_constants(context: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the caller's variables that are plain data, packed."""
    packed = {}
    for name, value in context.items():
        with suppress(ValueError):
            packed[name] = pack(value)
    return packed


def pack(value: Any) -> Any:
    """As JSON values, keeping what JSON would lose: arrays, tuples, infinities and keys that are not text."""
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
    if isinstance(value, list):
        return [unpack(item) for item in value]
    if isinstance(value, dict):
        [(kind, content)] = value.items()
        makers: dict[str, Any] = {"float": float, "tuple": tuple, "array": np.array, "dict": dict}
        return makers[kind](unpack(content))
    return value
