"""Pictures of fits and sweeps, as matplotlib figures."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxglm.errors import listing, missing_extra, unknown
from jaxglm.results.fit import Fit
from jaxglm.results.sweep import Sweep

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise missing_extra("Plotting", "matplotlib", "plot") from error

from jaxglm.plots import fits, scores, sweeps

if TYPE_CHECKING:
    from jaxglm.results.fits import Fits

__all__ = ["kinds", "plot_fit", "plot_sweep"]

_FIT: dict[str, Callable] = dict(coefficients=fits.coefficients, residuals=fits.residuals, history=fits.history)
_SWEEP: dict[str, Callable] = dict(scores=scores.scores, path=sweeps.path, history=sweeps.history)
_NEEDS = {
    "coefficients": "a single Fit, such as fits[0]",
    "residuals": "the training rows, which a saved model does not keep, and finite coefficients",
    "history": "recorded steps, which a single fit or an optax solver keeps",
    "scores": "held-out scores, from cv= or validation=",
    "path": "slopes, and a grid that varies something other than the seed",
}


def kinds(result: "Fit | Fits | Sweep") -> list[str]:
    """The kinds of plot that this result has the numbers for. The first is the default."""
    if isinstance(result, Fit):
        applies = {
            "coefficients": True,
            "residuals": result._record.training is not None and not sweeps.failed(result._record)[0],
            "history": len(result.history["objective"]) > 0,
        }
    elif isinstance(result, Sweep):
        applies = {
            "scores": result.scores is not None,
            "path": bool(sweeps.varied(result)) and len(result.names) > result._record.schema.intercept,
            "history": any(len(fit.history["objective"]) for fit in sweeps.each_fit(result)),
        }
    else:
        applies = {}
    return [kind for kind, holds in applies.items() if holds]


def _plot(result: Any, drawers: dict[str, Callable], kind: str | None, options: dict[str, Any]) -> Figure:
    available = kinds(result)
    kind = kind or next(iter(available or drawers))
    if kind not in drawers:
        raise unknown("kind of plot", kind, drawers)
    if kind not in available:
        others = f" This result has {listing(available)}." if available else ""
        raise ValueError(f"The {kind!r} plot needs {_NEEDS[kind]}.{others}")
    return drawers[kind](result, **options).figure.figure  # the second step leads out of a subfigure


def plot_fit(fit: Fit, kind: str | None = None, **options: Any) -> Figure:
    """Draw "coefficients" (the default), "residuals" or "history", on a new figure or on `ax`."""
    return _plot(fit, _FIT, kind, options)


def plot_sweep(sweep: Sweep, kind: str | None = None, **options: Any) -> Figure:
    """Draw "scores" (the default, where there are any), "path" or "history", on a new figure or on `ax`."""
    return _plot(sweep, _SWEEP, kind, options)
