"""The state that each of formulaic's transforms would learn from all the rows, learned a batch at a time."""

from typing import Any

import numpy as np

from jaxglm.tables.formulas.batched.tallies import (
    Reads,
    distinct_quantiles,
    extremes,
    mean_of,
    quantiles,
    recurrence,
    together,
)
from jaxglm.tables.formulas.evaluation import Call
from jaxglm.tables.formulas.names import FUNCTIONS

State = dict[Any, Any]


def learn_state(call: Call) -> Reads[State]:
    """The reads that find this call's state."""
    learner = next(
        (learner for name, learner in _LEARNERS.items() if FUNCTIONS[name] is call.function), None
    )
    try:
        if learner is None or not call.is_vector:
            raise ValueError(
                f"only {', '.join(_LEARNERS)} of one numeric column can be. Compute it beforehand"
            )
        return (yield from learner(call, call.settings))
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The term {call.factor!r} cannot be learned in batches: {error}."
        ) from error


def _scale(call: Call, settings: dict[str, Any]) -> Reads[State]:
    center, scale = (
        settings.get("center", True),
        settings.get("scale", settings.get("rescale", False)),
    )
    ddof = settings.get("ddof", 1)
    state = {
        "ddof": ddof,
        "center": None if center is False else center,
        "scale": None if scale is False else scale,
    }
    if center is True or scale is True:
        (mean, *_), (count, *squares) = yield from recurrence(1)
        if center is True:
            state["center"] = mean
        if scale is True:
            around = 0.0 if center is False else state["center"]
            state["scale"] = np.sqrt((sum(squares) + count * (mean - around) ** 2) / (count - ddof))
            if not state["scale"] > 0:
                raise ValueError("its column is constant")
    return state


def _poly(call: Call, settings: dict[str, Any]) -> Reads[State]:
    if settings["raw"]:
        return {}
    centres, norms = yield from recurrence(settings["degree"])
    if len(norms) <= settings["degree"]:
        raise ValueError("the degree must be less than the number of distinct values")
    return {"alpha": dict(enumerate(centres[:-1])), "norms2": dict(enumerate(norms))}


def _bounds(settings: dict[str, Any], default: tuple[float, float]) -> tuple[float, float]:
    low, high = settings["lower_bound"], settings["upper_bound"]
    return default[0] if low is None else low, default[1] if high is None else high


def _spline(
    call: Call, settings: dict[str, Any], inner: int, find: Any, within: tuple[float, float]
) -> Reads[State]:
    """Find the bounds and `inner` knots, and let the transform build its state from them."""
    wanted = [extremes()] if None in (settings["lower_bound"], settings["upper_bound"]) else []
    if inner > 0 and settings["knots"] is None:
        *ranges, knots = yield from together(
            *wanted, find(np.linspace(0, 1, inner + 2)[1:-1], *within)
        )
        settings = settings | {"df": None, "knots": knots.tolist()}
    else:
        ranges = yield from together(*wanted)
    state: State = {}
    call.function(
        np.array(_bounds(settings, ranges[0] if ranges else within), float),
        **settings,
        _state=state,
    )
    return state


def _basis_spline(call: Call, settings: dict[str, Any]) -> Reads[State]:
    inner = (settings["df"] or 0) - settings["degree"] - bool(settings["include_intercept"])
    everything = (-np.inf, np.inf)
    within = (
        _bounds(settings, everything)
        if settings["extrapolation"] in ("clip", "na", "zero")
        else everything
    )
    return (yield from _spline(call, settings, inner, quantiles, within))


def _cubic_spline(call: Call, settings: dict[str, Any]) -> Reads[State]:
    constraints = settings["constraints"]
    n_constraints = 0 if constraints is None else len(np.atleast_2d(constraints))
    inner = 0 if settings["df"] is None else settings["df"] - 2 + n_constraints + settings["cyclic"]
    state = yield from _spline(
        call, settings, inner, distinct_quantiles, _bounds(settings, (-np.inf, np.inf))
    )
    if isinstance(
        constraints, str
    ):  # "center": each column of the unconstrained basis is to lose its mean
        free = state | {"constraints": None}
        outside = "clip" if settings["extrapolation"] == "clip" else "extend"

        def basis(x: np.ndarray) -> np.ndarray:
            return np.column_stack(
                list(call.function(x, extrapolation=outside, _state=free).values())
            )

        state["constraints"] = (yield from mean_of(basis))[None]
    return state


_LEARNERS = {
    **dict.fromkeys(["center", "scale", "standardize"], _scale),
    "poly": _poly,
    "bs": _basis_spline,
    **dict.fromkeys(["cr", "cs", "cc"], _cubic_spline),
}
