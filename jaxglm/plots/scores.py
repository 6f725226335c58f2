"""A sweep's held-out scores: curves, a heat map, or the points of a random search."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from jaxglm.errors import unknown
from jaxglm.plots import canvas
from jaxglm.plots.sweeps import choices, described, grouped, varied
from jaxglm.results.sweep import Sweep

MOST_LINES = 10
_MARKS: dict[str, dict[str, Any]] = {
    "best": dict(marker="*", markersize=14),
    "1-SE": dict(marker="D", markersize=7),
}


def scores(sweep: Sweep, *, ax: Any = None, x: str | None = None, style: str | None = None) -> Axes:
    """Mean scores, pooled over folds and seeds. `style` is "lines", "heatmap" or "points"."""
    keys = varied(sweep, x) or list(sweep.params)[:1]
    points = np.array([same[0] for same in grouped(sweep, keys)])  # seeds share their pooled score
    drawers = dict(lines=_lines, heatmap=_heatmap, points=_points)
    style = style or _style(sweep, keys, len(points))
    if style not in drawers:
        raise unknown("style", style, drawers)
    return drawers[style](sweep, keys, points, ax)


def _style(sweep: Sweep, keys: list[str], n_points: int) -> str:
    n_lines = len(grouped(sweep, keys[1:]))
    if len(keys) == 2 and n_lines > 4 and n_points == n_lines * len(grouped(sweep, keys[:1])):
        return "heatmap"
    return "lines" if n_lines == 1 or n_lines <= min(MOST_LINES, n_points / 2) else "points"


def _label(sweep: Sweep) -> str:
    return f"held-out {'1 − AUC' if sweep.metric == 'auc' else sweep.metric}"


def _mark_choices(
    axes: Axes, sweep: Sweep, keys: list[str], x: np.ndarray, y: np.ndarray
) -> list[tuple[Any, str]]:
    entries = []
    for label, point in choices(sweep).items():
        (mark,) = axes.plot(
            x[point], y[point], linestyle="", color="black", mfc="white", zorder=4, **_MARKS[label]
        )
        entries.append(
            (mark, "\n".join([label, *(described(sweep, [key], point) for key in keys)]))
        )
    return entries


def _finish(
    axes: Axes, sweep: Sweep, keys: list[str], points: np.ndarray, x: np.ndarray
) -> list[tuple[Any, str]]:
    """Mark the chosen and the diverged points on axes whose y is the score.

    Returns the legend's entries.
    """
    mean = sweep.mean_scores
    entries = _mark_choices(axes, sweep, keys, x, mean)
    if len(lost := points[~np.isfinite(mean[points])]):
        entries.append(canvas.mark_diverged(axes, x[lost]))
    canvas.loss_axis(axes, _label(sweep), mean[points])
    return entries


def _lines(sweep: Sweep, keys: list[str], points: np.ndarray, ax: Any) -> Axes:
    (axes,) = canvas.panels(ax)
    x, error = canvas.setting_axis(axes, keys[0], sweep.params[keys[0]]), sweep.score_errors
    mean = np.where(np.isfinite(sweep.mean_scores), sweep.mean_scores, np.nan)
    lines, entries = [points[np.isin(points, same)] for same in grouped(sweep, keys[1:])], []
    for line, colour in zip(lines, canvas.colours(len(lines)), strict=True):
        (curve,) = axes.plot(x[line], mean[line], color=colour, marker=canvas.marker(line))
        axes.fill_between(
            x[line],
            (mean - error)[line],
            (mean + error)[line],
            color=colour,
            alpha=0.18,
            linewidth=0,
        )
        entries += (
            [(curve, described(sweep, keys[1:], line[0]))]
            if 1 < len(lines) <= 2 * MOST_LINES
            else []
        )
    canvas.legend(axes, entries + _finish(axes, sweep, keys, points, x))
    axes.set_title("Mean score ± 1 standard error" if np.isfinite(error).any() else "Score", pad=10)
    return axes


def _points(sweep: Sweep, keys: list[str], points: np.ndarray, ax: Any) -> Axes:
    """A panel for each key."""
    panels, points_left = (
        canvas.panels(ax, len(keys)),
        points[np.isfinite(sweep.mean_scores[points])],
    )
    for axes, key in zip(panels, keys, strict=False):
        x = canvas.setting_axis(axes, key, sweep.params[key])
        mean, error = sweep.mean_scores[points_left], sweep.score_errors[points_left]
        axes.errorbar(
            x[points_left], mean, error, fmt="o", markersize=4, ecolor="0.8", elinewidth=1
        )
        entries = _finish(axes, sweep, keys, points, x)
    canvas.legend(panels[:3][-1], entries)
    return panels[0]


def _heatmap(sweep: Sweep, keys: list[str], points: np.ndarray, ax: Any) -> Axes:
    if len(keys) != 2:
        raise ValueError(
            f'A heat map needs a grid that varies two keys, not {len(keys)}. Use style="points".'
        )
    (axes,) = canvas.panels(ax, width=8.5)
    (columns, x), (rows, y) = (canvas.ranks(sweep.params[key]) for key in keys)
    mean = sweep.mean_scores
    scored, lost = points[np.isfinite(mean[points])], points[~np.isfinite(mean[points])]
    cells = np.full((len(rows), len(columns)), np.nan)
    cells[y[scored], x[scored]] = mean[scored]
    # The colours are spent on the better scores, which are the ones to choose between.
    norm = Normalize(*np.quantile(mean[scored], [0, 0.75])) if len(scored) else None
    image = axes.imshow(
        cells, cmap="viridis_r", norm=norm, origin="lower", aspect="auto", interpolation="nearest"
    )
    bar = axes.figure.colorbar(image, ax=axes, extend="max", location="bottom", aspect=40)
    bar.set_label(_label(sweep), parse_math=False)
    for axis, key, levels in zip((axes.xaxis, axes.yaxis), keys, (columns, rows), strict=True):
        ticks = range(0, len(levels), -(-len(levels) // 8))
        axis.set_ticks(ticks, [canvas.shown(levels[k]) for k in ticks], parse_math=False)
        axis.set_label_text(key, parse_math=False)
    entries = _mark_choices(axes, sweep, keys, x, y)
    if len(lost):
        entries.append(canvas.mark_diverged(axes, x[lost], y[lost]))
    canvas.legend(axes, entries)
    axes.set_title("Mean score")
    return axes
