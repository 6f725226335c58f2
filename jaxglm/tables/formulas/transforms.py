"""Calls of the transforms that learn a state from their data, such as `center` and `bs`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxglm.errors import warn
from jaxglm.tables.formulas.names import standard_name

State = dict[Any, Any]  # each transform has its own keys

MAX_DEGREE = 100
MAX_SPLINE_COLUMNS = 1_000

_SPLINES = ("bs", "cc", "cr", "cs")
_FIRST_ROWS = 1_000  # which nearly always show that a polynomial has enough distinct values


class Call(NamedTuple):
    """A call of a transform on the data `x`."""

    key: str  # where its state is kept
    factor: str
    outermost: bool  # whether its value is the factor's
    function: Callable[..., Any]
    x: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str | None:
        """The transform's name, unless it is the caller's own."""
        return standard_name(self.function)

    @property
    def is_vector(self) -> bool:
        """Whether the data is one column of numbers."""
        return type(self.x) is np.ndarray and self.x.ndim == 1 and self.x.dtype == np.float64

    def settings(self, defaults: bool = True) -> dict[str, Any]:
        """Its arguments by name, without the data."""
        bound = inspect.signature(self.function).bind(self.x, *self.args, **self.kwargs)
        if defaults:
            bound.apply_defaults()
        arguments = list(bound.arguments.items())[1:]
        return {name: value for name, value in arguments if not name.startswith("_")}

    def check_size(self) -> None:
        """Refuse a basis that is past the limits, before it is built."""
        if self.name not in ("poly", *_SPLINES):
            return
        settings = self.settings()
        if settings.get("degree", 0) > MAX_DEGREE:
            raise ValueError(f"Its degree is past the limit of {MAX_DEGREE}.")
        if max(settings.get("df") or 0, np.size(settings.get("knots", ()))) > MAX_SPLINE_COLUMNS:
            raise ValueError(f"Its columns are past the limit of {MAX_SPLINE_COLUMNS:,}.")

    def run(self, state: State) -> object:
        """The transform's value. An empty state is filled from these rows."""
        kwargs = self.kwargs
        if self.name == "bs" and "extrapolation" not in self.settings(defaults=False):
            # formulaic would refuse a value beyond the training range. R warns, and goes on.
            kwargs = kwargs | {"extrapolation": "extend"}
            self._warn_of_extrapolation(state)
        if self.name == "poly" and not state:
            self._check_distinct()
        return self.function(self.x, *self.args, **kwargs, _state=state)

    def _warn_of_extrapolation(self, state: State) -> None:
        low = state.get("lower_bound", -np.inf)
        high = state.get("upper_bound", np.inf)
        if np.any((self.x < low) | (self.x > high)):
            warn(
                f"{self.factor} is extrapolated beyond its bounds, {low:g} to {high:g}. "
                "Give it extrapolation='extend' or 'clip' to choose how, without this warning."
            )

    def _check_distinct(self) -> None:
        settings = self.settings()
        if settings["raw"] or len(np.unique(self.x[:_FIRST_ROWS])) > settings["degree"]:
            return
        if len(np.unique(self.x)) <= settings["degree"]:
            raise ValueError("The degree must be less than the number of distinct values.")
