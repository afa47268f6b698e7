"""The plot of a monitor."""

from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

from conformalize.data.formatting import format_percent
from conformalize.monitor import ExchangeabilityMonitor
from conformalize.monitor.view import (
    build_coverage_series,
    build_incidents,
    build_segments,
    format_status,
    get_positions,
    list_moved_columns,
    select_overall_undercoverage,
)
from conformalize.plots.style import (
    MISS_COLOR,
    REFERENCE_LINE,
    Artist,
    Axes,
    Figure,
    LegendEntry,
    add_legend,
    create_figure,
    escape_label,
    get_color,
    prepare_axes,
    set_integer_ticks,
    set_percent_ticks,
    set_row_labels,
    set_value_ticks,
)

MAX_INCIDENT_ROWS = 10
MAX_COLUMN_ROWS = 6
MAX_SEGMENT_ROWS = 8
_LINEAR_RANGE = 5
_DRIFT_COLOR = get_color(1)
_COLUMN_COLOR = get_color(6)


def plot_monitor(monitor: ExchangeabilityMonitor, *, ax: Axes | None = None, figure: Figure | None = None) -> Axes:
    """Draw a monitor's status, by date if it has `time`.

    The panels, as far as they apply, show the coverage with its 95% interval and target, the incidents and the columns
    that moved, the martingales of the drift channels, and the worst segments.

    Parameters
    ----------
    monitor : ExchangeabilityMonitor
    ax : matplotlib.axes.Axes, optional
        Draw only the martingales, on these axes.
    figure : matplotlib.figure.Figure, optional
        Draw all panels on this figure, which is resized to hold them. By default a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The panel of the martingales. Its `figure` holds all panels.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> monitor = ExchangeabilityMonitor(reference=rng.normal(size=(500, 2)), random_state=0)
    >>> _ = monitor.update(rng.normal(size=(100, 2)) + 2)
    >>> [text.get_text() for text in plot_monitor(monitor).get_legend().get_texts()]
    ['features', 'threshold', 'change point', 'alarm']
    """
    if ax is not None and figure is not None:
        raise ValueError("ax and figure are mutually exclusive: ax draws one panel, and figure draws all.")
    incidents = build_incidents(monitor)
    if ax is not None:
        _draw_martingales(monitor, incidents, prepare_axes(ax))
        _format_stream_axis(monitor, ax)
        return ax

    panels: list[tuple[float, Callable[[Axes], None]]] = []
    if len(monitor.coverage_history):
        panels.append((2.4, partial(_draw_coverage, monitor, incidents)))
    if len(incidents):
        timeline = _build_timeline(incidents)
        label_count = incidents["label"].n_unique() + list_moved_columns(incidents)["column"].n_unique()
        omitted_count = label_count - timeline["y"].n_unique()
        panels.append(
            (0.2 + 0.25 * timeline["y"].n_unique(), partial(_draw_timeline, monitor, timeline, omitted_count))
        )
    panels.append((1.7, partial(_draw_martingales, monitor, incidents)))
    heights = [height for height, _ in panels]
    segments = build_segments(monitor)
    if len(segments):
        heights.append(0.2 + 0.22 * min(len(segments), MAX_SEGMENT_ROWS))

    if figure is None:
        figure = create_figure()
    figure.set(layout_engine="constrained", size_inches=(8, sum(heights) + 0.6 * len(heights) + 0.7))
    figure.suptitle("\n".join(format_status(monitor)), fontsize="medium")
    grid = figure.add_gridspec(len(heights), 1, height_ratios=heights)
    for index, (_, draw_panel) in enumerate(panels):
        ax = prepare_axes(figure.add_subplot(grid[index], sharex=ax))
        draw_panel(ax)
        ax.xaxis.get_offset_text().set_visible(index == len(panels) - 1)
    assert ax is not None
    _format_stream_axis(monitor, ax)
    if len(segments):
        _draw_segments(monitor, segments, prepare_axes(figure.add_subplot(grid[-1])))
    return ax


def _format_stream_axis(monitor: ExchangeabilityMonitor, ax: Axes) -> None:
    if monitor.time is None:
        ax.set_xlabel("row")
        set_integer_ticks(ax.xaxis)
    else:
        ax.set_xlabel(escape_label(str(monitor.time)))
        set_value_ticks(ax.xaxis, monitor.history["time"].to_numpy().dtype)


def _close_open_incidents(monitor: ExchangeabilityMonitor, incidents: pl.DataFrame) -> np.ndarray:
    """The end of each incident. An open one extends to the latest position of any channel."""
    positions = [get_positions(monitor, history) for history in (monitor.history, monitor.coverage_history)]
    latest = pl.concat([*positions, incidents["alarm"]]).top_k(1)
    return incidents["end"].fill_null(latest[0]).to_numpy()


def _draw_coverage(monitor: ExchangeabilityMonitor, incidents: pl.DataFrame, ax: Axes) -> None:
    history = build_coverage_series(monitor)
    positions, color = get_positions(monitor, history).to_numpy(), get_color(0)
    (line,) = ax.plot(positions, history["coverage"], color=color, linewidth=1.4, marker="." * (len(history) <= 30))
    band: Artist
    if len(history) > 1:
        band = ax.fill_between(positions, history["ci_low"], history["ci_high"], color=color, alpha=0.25, linewidth=0)
    else:
        band = ax.vlines(positions, history["ci_low"], history["ci_high"], color=color, alpha=0.25, linewidth=8)
    target = history["target"][-1]
    entries: list[LegendEntry] = [
        (line, "coverage"),
        (band, "95% interval"),
        (ax.axhline(target, **REFERENCE_LINE), f"target ({format_percent(round(target, 4))})"),
    ]
    periods = select_overall_undercoverage(incidents)
    spans = [
        ax.axvspan(start, end, color=MISS_COLOR, alpha=0.15, linewidth=0.8)
        for start, end in zip(periods["alarm"].to_numpy(), _close_open_incidents(monitor, periods), strict=True)
    ]
    if spans:
        entries.append((spans[0], "in alarm"))
    ax.set_ylabel("coverage")
    set_percent_ticks(ax.yaxis)
    add_legend(ax, entries)


def _build_timeline(incidents: pl.DataFrame) -> pl.DataFrame:
    """The bars to draw: incidents and moved columns, each with its `color` and the `y` of its label."""
    is_coverage = pl.col("channel") == "coverage"
    # Incidents of all rows come first, so that many segments cannot displace them.
    channels = incidents.sort(pl.col("label") != pl.col("channel"), maintain_order=True)
    channels = _keep_first_labels(channels, MAX_INCIDENT_ROWS).sort(~is_coverage, maintain_order=True)
    columns = list_moved_columns(incidents).with_columns(label=pl.format("column {}", "column"))
    columns = _keep_first_labels(columns, MAX_COLUMN_ROWS)
    fields = ["label", "start", "alarm", "end"]
    channel_color = pl.when(is_coverage).then(pl.lit(MISS_COLOR)).otherwise(pl.lit(_DRIFT_COLOR))
    bars = pl.concat(
        [channels.select(*fields, color=channel_color), columns.select(*fields, color=pl.lit(_COLUMN_COLOR))]
    )
    return bars.join(
        bars.select("label").unique(maintain_order=True).with_row_index("y"), on="label", maintain_order="left"
    )


def _keep_first_labels(table: pl.DataFrame, count: int) -> pl.DataFrame:
    return table.filter(pl.col("label").is_in(table["label"].unique(maintain_order=True).head(count).to_list()))


def _draw_timeline(monitor: ExchangeabilityMonitor, timeline: pl.DataFrame, omitted_count: int, ax: Axes) -> None:
    y, colors = timeline["y"].to_numpy(), timeline["color"].to_list()
    starts, alarms = timeline["start"].to_numpy(), timeline["alarm"].to_numpy()
    ends, is_open = _close_open_incidents(monitor, timeline), timeline["end"].is_null().to_numpy()
    onsets = ax.hlines(y, starts, alarms, colors=colors, linewidth=8, alpha=0.3)
    periods = ax.hlines(y, alarms, ends, colors=colors, linewidth=8)
    ax.scatter(alarms, y, color=colors, marker="|", s=64, zorder=3)  # visible even if the incident is short
    entries: list[LegendEntry] = [(onsets, "estimated start to alarm"), (periods, "alarm to recovery")]
    if is_open.any():
        entries.append((ax.scatter(ends[is_open], y[is_open], color="0.15", marker=">", s=30, zorder=4), "open"))
    set_row_labels(ax, [escape_label(label) for label in timeline["label"].unique(maintain_order=True)])
    ax.tick_params(axis="y", labelsize="small")
    if omitted_count:
        ax.text(1, 1.02, f"{omitted_count:,} more in alarm_log", transform=ax.transAxes, ha="right", fontsize="small")
    add_legend(ax, entries)


def _draw_martingales(monitor: ExchangeabilityMonitor, incidents: pl.DataFrame, ax: Axes) -> None:
    history = monitor.history
    channels = [channel for channel in monitor.channels if channel != "coverage"]
    entries: list[LegendEntry] = []
    for index, channel in enumerate(channels):
        path = history.filter(channel=channel)
        positions = get_positions(monitor, path).to_numpy()
        entries.append((ax.plot(positions, path["log10_martingale"], color=get_color(index), lw=1.2)[0], channel))
    thresholds = {monitor.log10_threshold[channel] for channel in channels}
    lines = [ax.axhline(threshold, **REFERENCE_LINE) for threshold in thresholds]
    entries.append((lines[0], "threshold"))

    alarms = incidents.filter(pl.col("channel").is_in(channels))
    if len(alarms):
        latest = alarms.unique("channel", keep="first", maintain_order=True)
        change_lines = [
            ax.axvline(start, color=get_color(channels.index(channel)), linestyle=":", linewidth=1.2)
            for channel, start in zip(latest["channel"], latest["start"].to_numpy(), strict=True)
        ]
        markers = ax.scatter(alarms["alarm"].to_numpy(), alarms["log10_evidence"], color=MISS_COLOR, s=25, zorder=3)
        entries += [(change_lines[0], "change point"), (markers, "alarm")]
    _compress_large_values(ax, history["log10_martingale"].to_numpy())
    ax.set_ylabel("drift evidence\n(log10 martingale)")
    add_legend(ax, entries)


def _compress_large_values(ax: Axes, values: np.ndarray) -> None:
    """Far beyond the threshold the axis is logarithmic, so that large evidence does not flatten earlier values."""
    if np.abs(values[np.isfinite(values)]).max(initial=0) <= 4 * _LINEAR_RANGE:
        return
    ax.set_yscale("asinh", linear_width=_LINEAR_RANGE)
    ticks = 10 ** np.arange(1, 10)
    low, high = ax.get_ylim()
    ax.set_yticks([tick for tick in (*-ticks, 0, *ticks) if low <= tick <= high])
    ax.yaxis.set_major_formatter("{x:,.0f}")
    ax.yaxis.minorticks_off()


def _draw_segments(monitor: ExchangeabilityMonitor, segments: pl.DataFrame, ax: Axes) -> None:
    worst = segments.head(MAX_SEGMENT_ROWS)
    y, colors = np.arange(len(worst)), np.where(worst["in_alarm"], MISS_COLOR, get_color(0)).tolist()
    ax.hlines(y, worst["ci_low"], worst["ci_high"], colors=colors)
    ax.scatter(worst["coverage"], y, color=colors, s=20, zorder=3)
    if monitor.target_coverage is not None:
        ax.axvline(monitor.target_coverage, **REFERENCE_LINE)
    set_row_labels(ax, [escape_label(label) for label in worst["label"]])
    ax.tick_params(axis="y", labelsize="small")
    ax.set_title(f"Worst segments ({len(worst)} of {len(segments):,}). Red: in alarm.", fontsize="small", loc="left")
    ax.set_xlabel("recent coverage, with 95% interval")
    set_percent_ticks(ax.xaxis)
