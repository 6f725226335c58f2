"""The plots of one fit. Each returns its first axes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from jaxglm.plots import canvas
from jaxglm.results.fit import Fit
from jaxglm.results.inference import check_level

BINS = 20
TAIL = (
    50  # how many of the lowest and of the highest residuals are drawn, however many rows there are
)


def coefficients(
    fit: Fit,
    *,
    ax: Any = None,
    top: int = 30,
    level: float = 0.95,
    errors: str | None = None,
    clusters: Any = None,
    exponentiate: bool = False,
    intercept: bool = False,
) -> Axes:
    """Estimates, with Wald intervals where the fit has them, and a colour for each class."""
    names, table = fit.names, _estimates(fit, errors, clusters, check_level(level))
    first = int(fit.has_intercept and not intercept and len(names) > 1)
    rows = first + np.sort(canvas.largest(np.abs(table["coef"][first:]).max(axis=1), top))
    classes = _classes_to_draw(fit, table["coef"])
    scale = np.exp if exponentiate else np.asarray

    (axes,) = canvas.panels(ax, height=1.4 + len(rows) * min(0.16 + 0.08 * len(classes), 0.6))
    axes.axvline(float(exponentiate), **canvas.GUIDE)
    entries = []
    for place, ((k, label), colour) in enumerate(
        zip(classes.items(), canvas.colours(len(classes)), strict=True)
    ):
        y = np.arange(len(rows)) + 0.7 * (place - (len(classes) - 1) / 2) / len(classes)
        if "lower" in table:
            axes.hlines(
                y, scale(table["lower"][rows, k]), scale(table["upper"][rows, k]), color=colour
            )
        (dots,) = axes.plot(scale(table["coef"][rows, k]), y, "o", color=colour, markersize=4)
        entries.append((dots, label))
    labels = [
        canvas.shown(names[j]) + " (aliased)" * bool(np.isnan(table["coef"][j]).all()) for j in rows
    ]
    axes.set_yticks(range(len(rows)), labels, parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(axis="y", color="0.93")
    axes.set_axisbelow(True)
    if exponentiate:
        axes.set_xscale("log")
        canvas.plain_numbers(axes.xaxis)
    note = (
        f", with {100 * level:g}% interval"
        if "lower" in table
        else " (penalised)" * bool(fit.alpha)
    )
    axes.set_xlabel(("exp(coefficient)" if exponentiate else "coefficient") + note)
    count = len(names) - first
    title = (
        "Coefficients"
        if len(rows) == count
        else f"The {len(rows)} largest of {count:,} coefficients"
    )
    axes.set_title(title + ("" if fit.converged else f" ({fit.status})"))
    if fit.coef.ndim == 2 and len(entries) <= 20:
        reference = None if fit.classes is None or 0 in classes else canvas.shown(fit.classes[0])
        canvas.legend(axes, entries, "class" if reference is None else f"class against {reference}")
    return axes


def _estimates(fit: Fit, errors: str | None, clusters: Any, level: float) -> dict[str, np.ndarray]:
    """The columns of the fit's table, each as (terms, classes)."""
    try:
        table = dict(fit.table(errors, clusters, level))
    except ValueError:
        if errors is not None or clusters is not None:
            raise
        table = {
            "coef": fit.coef
        }  # too many columns for a covariance, or a loaded point of a sweep
    return {key: np.asarray(values).reshape(len(fit.names), -1) for key, values in table.items()}


def _classes_to_draw(fit: Fit, coef: np.ndarray) -> dict[int, str]:
    """Each class's label by its position, without a reference class, which is always zero."""
    labels = range(coef.shape[1]) if fit.classes is None else fit.classes.tolist()
    drawn = np.flatnonzero(np.nan_to_num(coef).any(axis=0)).tolist() or range(coef.shape[1])
    return {k: canvas.shown(labels[k]) for k in drawn}


def residuals(fit: Fit, *, ax: Any = None, max_points: int = 5000) -> Axes:
    """Trend, spread and tails.

    Only the last uses deviance residuals, whose mean is not zero for small counts.
    """
    live = slice(None) if (weights := fit.weights) is None else weights > 0
    by_class = fit.coef.ndim == 2
    along, kind, x_label = (
        ("mean", "response", "fitted mean, all classes")
        if by_class
        else ("link", "Pearson", "linear predictor")
    )
    x, gaps = fit.fitted(along)[live].ravel(), fit.residuals(kind.lower())[live].ravel()
    axes = canvas.panels(ax, 1 if by_class else 3)

    drawn = _some(gaps, max_points)
    dots: dict[str, Any] = dict(
        s=9, alpha=0.6 if len(drawn) < 500 else 0.25, linewidths=0, rasterized=True
    )
    bins = np.searchsorted(
        np.quantile(x, np.linspace(0, 1, np.clip(len(x) // 50, 2, BINS) + 1)[1:-1]), x
    )
    counts = np.bincount(bins)

    def binned(values: np.ndarray) -> np.ndarray:
        return np.bincount(bins, values)[counts > 0] / counts[counts > 0]

    views = [
        ("Trend", f"{kind} residual", gaps, binned(gaps), "mean"),
        (
            "Spread",
            f"|{kind} residual|",
            np.abs(gaps),
            np.sqrt(binned(gaps**2)),
            "root mean square",
        ),
    ]
    for one, (title, label, values, line, summary) in zip(axes, views, strict=False):
        one.axhline(0, **canvas.GUIDE)
        one.scatter(x[drawn], values[drawn], **dots)
        one.plot(binned(x), line, ".-", color="C1", label=f"binned {summary}")
        one.set(title=title, xlabel=x_label, ylabel=label, ymargin=0.14)  # room for the legend
        one.legend(loc="upper right", fontsize="small")
    if len(drawn) < len(x):
        axes[0].set_title(f"Trend ({len(drawn):,} of {len(x):,} drawn)")
    if len(axes) == 3:
        _quantiles(axes[2], np.sort(fit.residuals("deviance")[live]), max_points)
    return axes[0]


def _some(values: np.ndarray, count: int) -> np.ndarray:
    """The positions of a fixed sample of the values, and of the extremes, which a sample would
    miss.
    """
    if len(values) <= max(count, 2 * TAIL):
        return np.arange(len(values))
    order = np.argpartition(values, [TAIL, -TAIL])
    sample = np.random.default_rng(0).choice(
        order[TAIL:-TAIL], max(count - 2 * TAIL, 0), replace=False
    )
    return np.concatenate([order[:TAIL], sample, order[-TAIL:]])


def _quantiles(axes: Axes, ordered: np.ndarray, count: int) -> None:
    drawn = np.sort(_some(np.arange(len(ordered)), count))
    axes.scatter(
        special.ndtri((drawn + 0.5) / len(ordered)),
        ordered[drawn],
        s=9,
        linewidths=0,
        rasterized=True,
    )
    low, high = np.quantile(ordered, [0.25, 0.75])
    if np.isfinite(high - low):
        axes.axline(
            (0, (low + high) / 2), slope=(high - low) / (2 * special.ndtri(0.75)), **canvas.GUIDE
        )
    axes.set(title="Tails", xlabel="normal quantile", ylabel="deviance residual")


def history(fit: Fit, *, ax: Any = None) -> Axes:
    """The objective at each step, and any validation loss on the objective's scale."""
    (axes,) = canvas.panels(ax)
    curves = {"training objective": fit.history["objective"]}
    if "validation" in fit.history:
        curves["validation deviance / 2"] = fit.history["validation"] / 2
    entries = [
        (canvas.step_curve(axes, values, fit.step_unit), label) for label, values in curves.items()
    ]
    canvas.step_axis(axes, fit.step_unit)
    canvas.loss_axis(
        axes, "loss" if len(curves) > 1 else "objective", np.concatenate(list(curves.values()))
    )
    canvas.legend(axes, entries if len(curves) > 1 else [])
    axes.set_title(f"History ({fit.status})")
    return axes
