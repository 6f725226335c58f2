"""Figures, scales and text, as all the plots use them."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

LONGEST_NAME = 40
FAILURE = "tab:red"
GUIDE: dict[str, Any] = dict(color="0.6", linewidth=0.8)  # a line to read the data against


class Picture(Figure):
    """A figure that pyplot does not hold, so it is freed like any object, and shows in a notebook
    only as a value.
    """

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def panels(ax: Any, count: int = 1, width: float = 7.5, height: float = 4.4) -> list[Axes]:
    """The user's axes, or up to three new ones to a row."""
    if ax is not None:
        return list(np.ravel(ax))[:count]
    rows, columns = -(-count // 3), min(count, 3)
    size = (width, height) if count == 1 else (1 + 3.6 * columns, 3.8 * rows)
    figure = Picture(figsize=size, layout="constrained")
    axes = [figure.add_subplot(rows, columns, k + 1) for k in range(count)]
    for one in axes:
        one.spines[["top", "right"]].set_visible(False)
    return axes


def shown(value: Any) -> str:
    """A name or a setting, short enough for a label."""
    text = f"{value:.3g}" if isinstance(value, float) else str(value)
    return (
        text
        if len(text) <= LONGEST_NAME
        else f"{text[: LONGEST_NAME // 2]}…{text[1 - LONGEST_NAME // 2 :]}"
    )


def legend(ax: Axes, entries: Sequence[tuple[Any, str]], title: str | None = None) -> None:
    """Beside the axes. Labels are set later, or matplotlib would hide `_x` and typeset `$x$`."""
    if entries:
        handles, labels = zip(*entries, strict=True)
        box = ax.legend(
            handles, ["."] * len(labels), title=title, loc="upper left", bbox_to_anchor=(1.01, 1)
        )
        box.set(frame_on=False, alignment="left")
        box.get_title().set_parse_math(False)
        for text, label in zip(box.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False, fontsize="small")


def colours(count: int) -> list[Any]:
    """Distinct colours for a few things, and an ordered scale for more."""
    return (
        [f"C{k}" for k in range(count)]
        if count <= 10
        else list(colormaps["viridis"](np.linspace(0, 0.9, count)))
    )


def largest(size: np.ndarray, top: int) -> np.ndarray:
    """The positions of the `top` largest sizes, largest first."""
    if top < 1:
        raise ValueError(f"top must be 1 or more, not {top!r}.")
    return np.argsort(-np.nan_to_num(size), kind="stable")[:top]


def is_wide(values: np.ndarray) -> bool:
    """Whether the values are positive and span enough to call for a log scale."""
    finite = values[np.isfinite(values)]
    return bool(len(finite) and finite.min() > 0 and finite.max() > 20 * finite.min())


def setting_axis(ax: Axes, key: str, values: np.ndarray) -> np.ndarray:
    """Make x the axis of a grid key, and return the place of each value on it."""
    ax.set_xlabel(key, parse_math=False)
    if values.dtype.kind not in "fiu":
        levels, places = ranks(values)
        ax.set_xticks(
            range(len(levels)), map(shown, levels), parse_math=False, rotation=20, ha="right"
        )
        return places
    if is_wide(values):
        ax.set_xscale("log")
    elif values.min() == 0 and is_wide(positive := values[values > 0]):
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())))
    return values


def ranks(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The distinct values, sorted if they are numbers, and the position of each among them."""
    distinct = (
        list(dict.fromkeys(values.tolist()))
        if values.dtype == object
        else np.unique(values).tolist()
    )
    position = {value: k for k, value in enumerate(distinct)}
    return distinct, np.array([position[value] for value in values.tolist()])


def loss_axis(ax: Axes, label: str, values: np.ndarray) -> None:
    """Make y an axis of losses, on which a run that blew up leaves the others readable.

    Call it after drawing.
    """
    ax.set_ylabel(label, parse_math=False)
    if is_wide(values):
        finite = values[np.isfinite(values)]
        ax.set_ylim(finite.min() / 1.2, 1.2 * min(finite.max(), 1e3 * np.quantile(finite, 0.25)))
        ax.set_yscale("log")


def step_axis(ax: Axes, unit: str) -> None:
    ax.set_xlabel(unit)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def step_curve(ax: Axes, values: np.ndarray, unit: str, **style: Any) -> Any:
    """Epochs count from 1, whereas iteration 0 is the starting point."""
    return ax.plot(
        np.arange(len(values)) + (unit == "epoch"), values, marker=marker(values), **style
    )[0]


def marker(values: np.ndarray) -> str:
    """Dots on a curve, while there are few enough to tell apart."""
    return "." if len(values) <= 30 else ""


def mark_diverged(ax: Axes, x: np.ndarray, y: np.ndarray | None = None) -> tuple[Any, str]:
    """Crosses, and their legend entry.

    Without y they go along the top edge: their losses have no place on the axis.
    """
    at_top: dict[str, Any] = (
        dict(transform=ax.get_xaxis_transform(), clip_on=False) if y is None else {}
    )
    (crosses,) = ax.plot(x, np.ones(len(x)) if y is None else y, "x", color=FAILURE, **at_top)
    return crosses, f"diverged ({len(x)})"


def plain_numbers(axis: Axis) -> None:
    """Label a log axis of ratios as 0.5, 1, 2. Call it after drawing."""
    low, high = axis.get_view_interval()
    if high < 1e3 * low:
        axis.set_major_locator(MaxNLocator(6) if high < 8 * low else LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
