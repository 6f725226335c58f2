"""A sweep's coefficient paths and training curves, and how its points fall into lines."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from jaxglm.errors import unknown
from jaxglm.plots import canvas
from jaxglm.plots.fits import draw_curve, is_trained, largest
from jaxglm.results import inference
from jaxglm.results.fit import Fit, pick, statuses
from jaxglm.results.record import Record
from jaxglm.results.sweep import Sweep
from jaxglm.solvers.status import Status

MOST_PATHS = 500  # more grey lines than this add time, and nothing to see


def failed(record: Record) -> np.ndarray:
    return np.isin(statuses(record), [Status.DIVERGED, Status.INVALID_START])


def each_fit(sweep: Sweep) -> Iterator[Fit]:
    """Without a refit, these are the first fold's."""
    return (pick(sweep._record, k) for k in range(len(sweep)))


def varied(sweep: Sweep, first: str | None = None) -> list[str]:
    """The grid keys that vary, seed apart: `first`, and then those with the most values."""
    counts = {key: len(canvas.ranks(values)[0]) for key, values in sweep.params.items() if key != "seed"}
    keys = sorted((key for key in counts if counts[key] > 1), key=lambda key: (key != first, -counts[key]))
    if first is not None and first not in keys:
        raise unknown("varied grid key", first, keys)
    return keys


def grouped(sweep: Sweep, keys: Sequence[str]) -> list[np.ndarray]:
    """The points that agree on these keys, in the order of the keys' values."""
    table = np.column_stack([np.zeros(len(sweep)), *(canvas.ranks(sweep.params[key])[1] for key in keys)])
    group = np.unique(table, axis=0, return_inverse=True)[1].ravel()
    return np.split(np.argsort(group, kind="stable"), np.bincount(group).cumsum()[:-1])


def described(sweep: Sweep, keys: Sequence[str], point: int) -> str:
    return ", ".join(f"{key} = {canvas.shown(sweep.params[key][point])}" for key in keys)


def choices(sweep: Sweep) -> dict[str, int]:
    """The best point, and the 1-SE point where it is another, by their labels."""
    if sweep.scores is None or not np.isfinite(sweep.mean_scores).any():
        return {}
    best, simpler = sweep.best_index, sweep.best_1se_index
    return {"best": best} | ({"1-SE": simpler} if sweep.mean_scores[simpler] != sweep.mean_scores[best] else {})


def path(sweep: Sweep, *, ax: Any = None, x: str | None = None, top: int = 10) -> Axes:
    """The slopes along one key, averaged over seeds, with the other keys held at the best point's values."""
    keys, chosen, record = varied(sweep), choices(sweep), sweep._record
    key, *others = varied(sweep, x or ("alpha" if "alpha" in keys else None))
    line = next(points for points in grouped(sweep, others) if chosen.get("best", 0) in points)
    if len(set(sweep.params[key][line].tolist())) == 1:
        line, others = np.arange(len(sweep)), []  # a random search holds nothing fixed
    held, line = described(sweep, others, line[0]), line[~failed(record)[line]]

    (axes,) = canvas.panels(ax)
    places = canvas.setting_axis(axes, key, sweep.params[key])
    first = record.schema.intercept * sweep.coef[0, 0].size
    labels, coef = inference.coefficient_labels(record)[first:], sweep.coef.reshape(len(sweep), -1)[line, first:]
    along = np.unique(places[line])
    slopes = np.array([coef[places[line] == at].mean(axis=0) for at in along]).reshape(len(along), len(labels))
    size = np.nan_to_num(np.abs(slopes)).max(axis=0, initial=0)
    named, rest = largest(size, top), largest(size, MOST_PATHS)[top:]

    axes.axhline(0, color="0.6", linewidth=0.8)
    axes.add_collection(LineCollection([np.c_[along, slopes[:, j]] for j in rest], colors="0.8", linewidths=0.7))
    entries = []
    for j, colour in zip(named, canvas.colours(len(named)), strict=True):
        label = labels[j] if isinstance(labels[j], str) else "{}: {}".format(*labels[j][::-1])
        (curve,) = axes.plot(along, slopes[:, j], color=colour, marker="." if len(along) < 15 else "")
        entries.append((curve, canvas.shown(label)))
    for (label, point), dashes in zip(chosen.items(), ("--", ":"), strict=False):
        if point in line:
            entries.append((axes.axvline(places[point], color="0.2", linestyle=dashes, linewidth=1), label))
    canvas.legend(axes, entries, f"{top} largest of {len(labels):,}" if len(labels) > top else None)
    axes.set_ylabel("coefficient")
    axes.set_title(f"Coefficient paths at {held}" if held else "Coefficient paths", parse_math=False, wrap=True)
    return axes


def history(sweep: Sweep, *, ax: Any = None, top: int = 8) -> Axes:
    """A curve for each point: its validation loss if it has one. The best settings are named, and seeds look alike."""
    histories, broke = [fit.history for fit in each_fit(sweep)], failed(sweep._record)
    validated = any("validation" in one for one in histories)
    curves = [one.get("validation" if validated else "objective", np.zeros(0)) for one in histories]
    keys = varied(sweep)
    settings = grouped(sweep, keys)
    loss = np.where(broke, np.inf, sweep.objective if sweep.scores is None else sweep.mean_scores)
    merit = np.array([-loss[points].mean() for points in settings])
    named = [k for k in largest(merit, top) if np.isfinite(merit[k])]
    colours = dict(zip(named, canvas.colours(len(named)), strict=True))

    (axes,) = canvas.panels(ax, width=9)
    handles = {}
    for k, points in enumerate(settings):
        style = dict(color=colours[k], zorder=3) if k in colours else dict(color="0.8", linewidth=0.7)
        for point in points:
            handles[k] = draw_curve(axes, curves[point], is_trained(sweep._record), **style)
    entries = [(handles[k], described(sweep, keys, settings[k][0])) for k in named if keys]
    if broke.any():
        ends = [np.isfinite(curves[point]).sum() + 1 for point in np.flatnonzero(broke)]
        entries.append((mark_diverged(axes, np.array(ends)), f"diverged ({broke.sum()})"))
    canvas.step_axis(axes, is_trained(sweep._record))
    canvas.loss_axis(axes, "validation deviance" if validated else "objective", np.concatenate(curves))
    canvas.legend(axes, entries, f"{len(named)} lowest of {len(settings):,}" if len(named) < len(settings) else None)
    axes.set_title("History")
    return axes


def mark_diverged(axes: Axes, x: np.ndarray) -> Any:
    """Crosses along the top edge, for losses that have no place on the axis."""
    at_top = dict(transform=axes.get_xaxis_transform(), clip_on=False)
    return axes.plot(x, np.ones(len(x)), "x", color=canvas.FAILURE, **at_top)[0]  # type: ignore[arg-type]
