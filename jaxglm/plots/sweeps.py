"""A sweep's coefficient paths and training curves, and how its points fall into lines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from jaxglm.errors import unknown
from jaxglm.plots import canvas
from jaxglm.results.sweep import FAILED, Sweep

MOST_PATHS = 500  # more grey lines than this add time, and nothing to see


def varied(sweep: Sweep, first: str | None = None) -> list[str]:
    """The grid keys that vary, seed apart: `first`, and then those with the most values."""
    counts = {
        key: len(canvas.ranks(values)[0]) for key, values in sweep.params.items() if key != "seed"
    }
    keys = sorted(
        (key for key in counts if counts[key] > 1), key=lambda key: (key != first, -counts[key])
    )
    if first is not None and first not in keys:
        raise unknown("varied grid key", first, keys)
    return keys


def grouped(sweep: Sweep, keys: Sequence[str]) -> list[np.ndarray]:
    """The points that agree on these keys, in the order of the keys' values."""
    table = np.column_stack(
        [np.zeros(len(sweep)), *(canvas.ranks(sweep.params[key])[1] for key in keys)]
    )
    group = np.unique(table, axis=0, return_inverse=True)[1].ravel()
    return np.split(np.argsort(group, kind="stable"), np.bincount(group).cumsum()[:-1])


def described(sweep: Sweep, keys: Sequence[str], point: int) -> str:
    return ", ".join(f"{key} = {canvas.shown(sweep.params[key][point])}" for key in keys)


def choices(sweep: Sweep) -> dict[str, int]:
    """The best point, and the 1-SE point where it is another, by their labels."""
    if not sweep.has_best:
        return {}
    best, simpler = sweep.best_index, sweep.best_1se_index
    return {"best": best} | (
        {"1-SE": simpler} if sweep.mean_scores[simpler] != sweep.mean_scores[best] else {}
    )


def path(sweep: Sweep, *, ax: Any = None, x: str | None = None, top: int = 10) -> Axes:
    """The slopes along one key, averaged over seeds, with the other keys held at the best point's
    values.
    """
    chosen = choices(sweep)
    key, *others = varied(sweep, x or ("alpha" if "alpha" in varied(sweep) else None))
    line = next(points for points in grouped(sweep, others) if chosen.get("best", 0) in points)
    if len(set(sweep.params[key][line].tolist())) == 1:
        line, others = np.arange(len(sweep)), []  # a random search holds nothing fixed
    held, line = described(sweep, others, line[0]), line[~np.isin(sweep.status[line], FAILED)]

    (axes,) = canvas.panels(ax)
    places = canvas.setting_axis(axes, key, sweep.params[key])
    first = int(sweep.has_intercept)
    labels = _by_class(sweep, sweep.names[first:])
    coef = sweep.coef[line, first:].reshape(len(line), len(labels))
    along = np.unique(places[line])
    slopes = np.array([coef[places[line] == at].mean(axis=0) for at in along]).reshape(
        len(along), len(labels)
    )
    size = np.nan_to_num(np.abs(slopes)).max(axis=0, initial=0)
    named, rest = canvas.largest(size, top), canvas.largest(size, MOST_PATHS)[top:]

    axes.axhline(0, **canvas.GUIDE)
    axes.add_collection(
        LineCollection([np.c_[along, slopes[:, j]] for j in rest], colors="0.8", linewidths=0.7)
    )
    entries = []
    for j, colour in zip(named, canvas.colours(len(named)), strict=True):
        (curve,) = axes.plot(
            along, slopes[:, j], color=colour, marker="." if len(along) < 15 else ""
        )
        entries.append((curve, canvas.shown(labels[j])))
    for (label, point), dashes in zip(chosen.items(), ("--", ":"), strict=False):
        if point in line:
            entries.append(
                (axes.axvline(places[point], color="0.2", linestyle=dashes, linewidth=1), label)
            )
    canvas.legend(axes, entries, f"{top} largest of {len(labels):,}" if len(labels) > top else None)
    axes.set_ylabel("coefficient")
    axes.set_title(
        f"Coefficient paths at {held}" if held else "Coefficient paths", parse_math=False, wrap=True
    )
    return axes


def _by_class(sweep: Sweep, names: list[str]) -> list[str]:
    """A label for each coefficient of these columns."""
    if sweep.coef.ndim == 2:
        return names
    classes = range(sweep.coef.shape[2]) if sweep.classes is None else sweep.classes.tolist()
    return [f"{k}: {name}" for name in names for k in classes]


def history(sweep: Sweep, *, ax: Any = None, top: int = 8) -> Axes:
    """A curve for each point: its validation loss if it has one.

    The best settings are named, and seeds look alike.
    """
    histories, broke = sweep.history, np.isin(sweep.status, FAILED)
    validated = any("validation" in one for one in histories)
    curves = [one.get("validation" if validated else "objective", np.zeros(0)) for one in histories]
    keys = varied(sweep)
    settings = grouped(sweep, keys)
    loss = np.where(broke, np.inf, sweep.objective if sweep.scores is None else sweep.mean_scores)
    merit = np.array([-loss[points].mean() for points in settings])
    named = [k for k in canvas.largest(merit, top) if np.isfinite(merit[k])]
    colours = dict(zip(named, canvas.colours(len(named)), strict=True))

    (axes,) = canvas.panels(ax, width=9)
    handles = {}
    for k, points in enumerate(settings):
        style = (
            dict(color=colours[k], zorder=3) if k in colours else dict(color="0.8", linewidth=0.7)
        )
        for point in points:
            handles[k] = canvas.step_curve(axes, curves[point], sweep.step_unit, **style)
    entries = [(handles[k], described(sweep, keys, settings[k][0])) for k in named if keys]
    if broke.any():
        ends = [np.isfinite(curves[point]).sum() + 1 for point in np.flatnonzero(broke)]
        entries.append(canvas.mark_diverged(axes, np.array(ends)))
    canvas.step_axis(axes, sweep.step_unit)
    canvas.loss_axis(
        axes, "validation deviance" if validated else "objective", np.concatenate(curves)
    )
    canvas.legend(
        axes,
        entries,
        f"{len(named)} lowest of {len(settings):,}" if len(named) < len(settings) else None,
    )
    axes.set_title("History")
    return axes
