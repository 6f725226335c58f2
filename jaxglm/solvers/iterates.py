"""The values that pass between the training loop and an optimizer. They need no optax."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

Params = dict[str, Array]  # "intercept" and "slopes"
Shapes = dict[str, jax.ShapeDtypeStruct]


class View(enum.Enum):
    """How an optimizer is shown the intercept, so that weight decay cannot reach it."""

    TRUE = enum.auto()  # as it is, where nothing decays it
    ZERO = enum.auto()  # from an origin that moves with it, so there is nothing to decay
    MIRRORED = enum.auto()  # with each sign: in the mean step, decay cancels and the size counts


class Iterate(NamedTuple):
    """Where an optimizer stands. Every leaf is a plain array, which a checkpoint can hold."""

    params: Params  # where the next gradient is taken
    slow: Params | None  # lookahead's slow weights
    inner: Any  # the optimizer's own state


class Slope(NamedTuple):
    """The objective at an iterate, and as a function for the optimizers that look further."""

    value: Array
    gradient: Params
    loss: Callable[[Params], Array]
