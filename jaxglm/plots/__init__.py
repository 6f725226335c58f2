"""Pictures of fits and sweeps, as matplotlib figures."""

from collections.abc import Callable
from typing import Any

from jaxglm.errors import listing, missing_extra, unknown
from jaxglm.results.estimates import Result
from jaxglm.results.fit import Fit
from jaxglm.results.sweep import FAILED, Sweep

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise missing_extra("Plotting", "matplotlib", "plot") from error

from jaxglm.plots import fits, scores, sweeps

__all__ = ["kinds", "plot"]

_FIT: dict[str, Callable] = dict(
    coefficients=fits.coefficients, residuals=fits.residuals, history=fits.history
)
_SWEEP: dict[str, Callable] = dict(scores=scores.scores, path=sweeps.path, history=sweeps.history)
_NEEDS = {
    "coefficients": "a single Fit, such as fits[0]",
    "residuals": "the training rows, which a saved model does not keep, and finite coefficients",
    "history": "recorded steps, which a single fit or an optax solver keeps",
    "scores": "held-out scores, from cv= or validation=",
    "path": "slopes, and a grid that varies something other than the seed",
}


def kinds(result: Result) -> list[str]:
    """The kinds of plot that this result has the numbers for. The first is the default."""
    if isinstance(result, Fit):
        applies = {
            "coefficients": True,
            "residuals": result.has_training_rows and result.status not in FAILED,
            "history": len(result.history["objective"]) > 0,
        }
    elif isinstance(result, Sweep):
        applies = {
            "scores": result.scores is not None,
            "path": bool(sweeps.varied(result)) and len(result.names) > result.has_intercept,
            "history": any(len(history["objective"]) for history in result.history),
        }
    else:
        applies = {}
    return [kind for kind, holds in applies.items() if holds]


def plot(result: Result, kind: str | None = None, **options: Any) -> Figure:
    """Draw one of the result's `kinds`, on a new figure or on `ax`."""
    available, drawers = kinds(result), _SWEEP if isinstance(result, Sweep) else _FIT
    kind = kind or next(iter(available or drawers))
    if kind not in drawers:
        raise unknown("kind of plot", kind, drawers)
    if kind not in available:
        others = f" This result has {listing(available)}." if available else ""
        raise ValueError(f"The {kind!r} plot needs {_NEEDS[kind]}.{others}")
    return drawers[kind](
        result, **options
    ).figure.figure  # the second step leads out of a subfigure
