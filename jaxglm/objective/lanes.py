"""A batch of fits is an axis.

Code is written for one fit, a lane, and mapped over that axis here.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax

LANES = "lanes"


class Common(NamedTuple):
    """Marks a value that every lane shares, and that therefore has no lane axis."""

    value: Any


class Lanes(NamedTuple):
    """What distinguishes the losses of the fits in a batch."""

    likelihood: Common
    params: dict[str, Any]  # the family parameters that differ
    fold: Any  # the fold that each lane holds out; −1 for none
    own: dict[str, Any]  # per-row arrays that differ: y, weights, offset, column


def _is_common(node: Any) -> bool:
    return isinstance(node, Common)


def map_lanes(function: Callable, tree: Any) -> Any:
    """Apply a function to each array that has a lane axis."""
    return jax.tree.map(
        lambda node: node if _is_common(node) else function(node), tree, is_leaf=_is_common
    )


def full_precision() -> AbstractContextManager:
    """Keep an accelerator from rounding float32 products.

    A CPU never does, and asking it to costs its fast kernels.
    """
    return jax.default_matmul_precision("default" if jax.default_backend() == "cpu" else "highest")


def over_lanes(function: Callable, width: int, *args: Any) -> Any:
    """`vmap`, but one lane is simply unpacked: that traces faster and keeps matrix-vector products
    as they are.
    """
    with full_precision():
        if width == 1:
            return jax.tree.map(
                lambda result: result[None], function(*map_lanes(lambda array: array[0], args))
            )
        axes = jax.tree.map(lambda node: None if _is_common(node) else 0, args, is_leaf=_is_common)
        return jax.vmap(function, axes, axis_name=LANES)(*args)
