"""Colours, axes and legends shared by the plots."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from conformalize.data.errors import make_missing_extra_error

try:
    from matplotlib import dates, ticker
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.container import Container
    from matplotlib.figure import Figure
except ImportError:
    raise make_missing_extra_error("matplotlib", "plot") from None

__all__ = ["Artist", "Axes", "Container", "Figure"]  # re-exported, so that the check for the extra runs first

type LegendEntry = tuple[Artist | Container, str]


class LineStyle(TypedDict):
    color: str
    linestyle: str
    linewidth: float


MISS_COLOR = "#c9302c"
REFERENCE_LINE = LineStyle(color="0.35", linestyle="--", linewidth=1)
MAX_POINTS = 2_000
_PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7f5c3a", "#6a51a3", "#777777"]
_MAX_LABEL_LENGTH = 40
_LEGEND_LINE_LENGTH = 80
_FIGURE_WIDTH = 7.0
_FIGURE_HEIGHT = 4.0


def get_color(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def create_figure(height: float = _FIGURE_HEIGHT) -> Figure:
    from matplotlib import pyplot  # it selects a GUI backend, which a detached figure does not need

    return pyplot.figure(figsize=(_FIGURE_WIDTH, height), layout="constrained")


def detached_figure() -> Figure:
    """Create a figure that pyplot does not manage. It is never shown and needs no closing, which suits a server.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from conformalize.plots import plot_intervals
    >>> figure = detached_figure()
    >>> plot_intervals([[0, 2], [1, 4]], ax=figure.add_subplot()).figure is figure
    True
    """
    return Figure(figsize=(_FIGURE_WIDTH, _FIGURE_HEIGHT), layout="constrained")


def prepare_axes(ax: Axes | None, height: float = _FIGURE_HEIGHT) -> Axes:
    if ax is None:
        ax = create_figure(height).add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def escape_label(text: str) -> str:
    """Truncate a user's text, and escape the dollar signs that matplotlib would parse as mathtext."""
    if len(text) > _MAX_LABEL_LENGTH:
        text = f"{text[: _MAX_LABEL_LENGTH - 1]}…"
    return text.replace("$", r"\$")


def add_legend(ax: Axes, entries: Sequence[LegendEntry]) -> None:
    """Put the legend above the axes. Labels are set afterwards, because matplotlib omits any that start with _."""
    widths = [len(label) + 5 for _, label in entries]
    column_count = len(entries)
    if sum(widths) > _LEGEND_LINE_LENGTH:
        column_count = max(1, _LEGEND_LINE_LENGTH // max(widths))
    legend = ax.legend(
        [handle for handle, _ in entries],
        ["-"] * len(entries),
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=column_count,
        frameon=False,
        fontsize="small",
        borderaxespad=0.1,
        columnspacing=1.0,
        handletextpad=0.4,
    )
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(label)


def set_percent_ticks(axis: Axis) -> None:
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{100 * value:.4g}%"))


def set_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axis.set_major_formatter("{x:,.0f}")


def set_value_ticks(axis: Axis, dtype: np.dtype) -> None:
    """Short labels for dates, and numbers without the offset text that would overlap the legend."""
    if dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=4, maxticks=10)  # type: ignore[no-untyped-call]
        axis.set_major_locator(locator)
        axis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    elif dtype.kind in "iuf":
        axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: _format_tick(value)))


def _format_tick(value: float) -> str:
    # Thousands separators start at five digits, because four may be a year.
    return f"{value:,.10g}" if abs(value) >= 1e4 else f"{value:.10g}"


def set_row_labels(ax: Axes, labels: list[str]) -> None:
    """Label the y positions 0, 1, ... from top to bottom."""
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)
