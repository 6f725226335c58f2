"""The state that a transform of formulaic would learn from all the rows, a batch at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxglm.tables.formulas.batched.quantiles import distinct_quantiles, quantiles
from jaxglm.tables.formulas.batched.tallies import Reads, extremes, mean_of, recurrence, together
from jaxglm.tables.formulas.transforms import Call, State

_Settings = dict[str, Any]  # a transform's arguments by name
_Range = tuple[float, float]
_Quantiles = Callable[[np.ndarray, float, float], Reads[np.ndarray]]

_EVERYTHING = (-np.inf, np.inf)


def learn_state(call: Call) -> Reads[State]:
    """The reads that find this call's state."""
    try:
        if call.name is None or not call.is_vector:
            raise ValueError(
                f"only {', '.join(_LEARNERS)} of one numeric column can be. Compute it beforehand"
            )
        return (yield from _LEARNERS[call.name](call, call.settings()))
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The term {call.factor!r} cannot be learned in batches: {error}."
        ) from error


def _scale(call: Call, settings: _Settings) -> Reads[State]:
    """Each of `center` and `scale` is True (learn it), False (leave it out), or a number."""
    center = settings.get("center", True)
    scale = settings.get("scale", settings.get("rescale", False))
    ddof = settings.get("ddof", 1)
    state = {
        "ddof": ddof,
        "center": None if center is False else center,
        "scale": None if scale is False else scale,
    }
    if center is not True and scale is not True:
        return state
    centres, norms = yield from recurrence(1)
    mean = centres[0]
    count = norms[0]
    if center is True:
        state["center"] = mean
    if scale is True:
        around = 0.0 if center is False else state["center"]
        squares = norms[1:].sum() + count * (mean - around) ** 2
        state["scale"] = np.sqrt(squares / (count - ddof))
        if not state["scale"] > 0:
            raise ValueError("its column is constant")
    return state


def _poly(call: Call, settings: _Settings) -> Reads[State]:
    if settings["raw"]:
        return {}
    centres, norms = yield from recurrence(settings["degree"])
    if len(norms) <= settings["degree"]:
        raise ValueError("the degree must be less than the number of distinct values")
    return {"alpha": dict(enumerate(centres[:-1])), "norms2": dict(enumerate(norms))}


def _bounds(settings: _Settings, default: _Range) -> _Range:
    low = settings["lower_bound"]
    high = settings["upper_bound"]
    return default[0] if low is None else low, default[1] if high is None else high


def _spline(
    call: Call, settings: _Settings, n_knots: int, find: _Quantiles, within: _Range
) -> Reads[State]:
    """Find the bounds and the inner knots, and let the transform build its state from them."""
    wanted: dict[str, Reads[Any]] = {}
    if settings["lower_bound"] is None or settings["upper_bound"] is None:
        wanted["range"] = extremes()
    if n_knots > 0 and settings["knots"] is None:
        wanted["knots"] = find(np.linspace(0, 1, n_knots + 2)[1:-1], *within)
    answers = yield from together(*wanted.values())
    found = dict(zip(wanted, answers, strict=True))
    if "knots" in found:
        settings = settings | {"df": None, "knots": found["knots"].tolist()}
    state: State = {}
    ends = np.array(_bounds(settings, found.get("range", within)), float)
    call.function(ends, **settings, _state=state)
    return state


def _basis_spline(call: Call, settings: _Settings) -> Reads[State]:
    n_knots = (settings["df"] or 0) - settings["degree"] - bool(settings["include_intercept"])
    is_bounded = settings["extrapolation"] in ("clip", "na", "zero")
    within = _bounds(settings, _EVERYTHING) if is_bounded else _EVERYTHING
    return (yield from _spline(call, settings, n_knots, quantiles, within))


def _cubic_spline(call: Call, settings: _Settings) -> Reads[State]:
    constraints = settings["constraints"]
    n_knots = 0
    if settings["df"] is not None:
        n_constraints = 0 if constraints is None else len(np.atleast_2d(constraints))
        n_knots = settings["df"] - 2 + n_constraints + settings["cyclic"]
    within = _bounds(settings, _EVERYTHING)
    state = yield from _spline(call, settings, n_knots, distinct_quantiles, within)
    if not isinstance(constraints, str):
        return state
    # The constraint is "center": each column of the free basis is to lose its mean.
    free = state | {"constraints": None}
    outside = "clip" if settings["extrapolation"] == "clip" else "extend"

    def basis(x: np.ndarray) -> np.ndarray:
        columns = call.function(x, extrapolation=outside, _state=free)
        return np.column_stack(list(columns.values()))

    means = yield from mean_of(basis)
    return state | {"constraints": means[None]}


_LEARNERS = {
    "center": _scale,
    "scale": _scale,
    "standardize": _scale,
    "poly": _poly,
    "bs": _basis_spline,
    "cr": _cubic_spline,
    "cs": _cubic_spline,
    "cc": _cubic_spline,
}
