"""A monitor's notebook view: HTML tables and an inline SVG chart, which need no plotting library."""

import math
from html import escape

import numpy as np
import polars as pl

from conformalize.data.dtypes import as_numbers
from conformalize.data.formatting import format_percent, render_elements, render_notebook_output, render_table
from conformalize.monitor.timestamps import Timestamp
from conformalize.monitor.view import (
    MonitorView,
    build_coverage_series,
    build_incidents,
    build_segments,
    format_position,
    format_status,
    get_positions,
    list_moved_columns,
    select_overall_undercoverage,
)

MAX_TABLE_ROWS = 10
_WIDTH, _HEIGHT = 640, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 630, 24, 168
_LINE_COLOR, _ALARM_COLOR = "#0072b2", "#c9302c"


def render_monitor_html(monitor: MonitorView) -> str:
    incidents, segments = build_incidents(monitor), build_segments(monitor)
    columns = list_moved_columns(incidents).unique("column", keep="first", maintain_order=True)
    row_counts = ", ".join(f"{channel}: {count:,} rows" for channel, count in monitor.n_rows.items())
    level, *details = format_status(monitor)
    status = f"<b>{escape(level)}</b>{render_elements('div', [*details, row_counts])}"

    incident_rows = [
        [row["label"], *_format_period(monitor, row["start"], row["alarm"], row["end"]), row["findings"]]
        for row in incidents.head(MAX_TABLE_ROWS).iter_rows(named=True)
    ]
    segment_rows = [
        [
            row["label"],
            f"{row['row_count']:,}",
            f"{row['coverage']:.1%}",
            f"{row['ci_low']:.1%} to {row['ci_high']:.1%}",
            "alarm" if row["in_alarm"] else "",
        ]
        for row in segments.head(MAX_TABLE_ROWS).iter_rows(named=True)
    ]
    column_rows = [
        [row["column"], *_format_period(monitor, row["start"], row["alarm"], row["end"])]
        for row in columns.head(MAX_TABLE_ROWS).iter_rows(named=True)
    ]
    period = ["since about", "alarm", "recovery"]
    return render_notebook_output(
        status,
        _render_coverage_chart(monitor, incidents),
        _render_section("Incidents", ["channel", *period, "findings"], incident_rows, len(incidents)),
        _render_section(
            "Worst segments", ["segment", "rows", "coverage", "95% interval", ""], segment_rows, len(segments)
        ),
        _render_section("Columns that moved", ["column", *period], column_rows, len(columns)),
    )


def _format_period(monitor: MonitorView, start: Timestamp, alarm: Timestamp, end: Timestamp | None) -> list[str]:
    recovery = "open" if end is None else format_position(monitor, end)
    return [format_position(monitor, start), format_position(monitor, alarm), recovery]


def _render_section(caption: str, header: list[str], rows: list[list[str]], total_count: int) -> str:
    if not rows:
        return ""
    if total_count > len(rows):
        caption += f" ({len(rows)} of {total_count:,})"
    return f'<div style="white-space:nowrap;overflow-x:auto">{render_table(caption, header, rows)}</div>'


def _render_coverage_chart(monitor: MonitorView, incidents: pl.DataFrame) -> str:
    history = build_coverage_series(monitor)
    if len(history) < 2:
        return ""
    positions = get_positions(monitor, history)
    numbers = as_numbers(positions)
    y_min = math.floor(10 * history.select("ci_low", "target").to_numpy().min()) / 10

    def scale_x(values: pl.Series) -> np.ndarray:
        """Null, the end of an open incident, maps to the right edge."""
        pixels = np.interp(as_numbers(values), (numbers.min(), numbers.max()), (_LEFT, _RIGHT))
        return np.where(np.isnan(pixels), _RIGHT, pixels)

    def scale_y(values: pl.Series) -> np.ndarray:
        return np.asarray(np.interp(values.to_numpy(), (y_min, 1), (_BOTTOM, _TOP)))

    def format_points(column: str, step: int = 1) -> str:
        points = zip(scale_x(positions)[::step], scale_y(history[column])[::step], strict=True)
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)

    periods = select_overall_undercoverage(incidents)
    shapes = [
        f'<rect x="{left:.1f}" y="{_TOP}" width="{max(right - left, 2):.1f}" height="{_BOTTOM - _TOP}" '
        f'fill="{_ALARM_COLOR}" opacity="0.15"/>'
        for left, right in zip(scale_x(periods["alarm"]), scale_x(periods["end"]), strict=True)
    ]
    shapes += [
        f'<polygon points="{format_points("ci_low")} {format_points("ci_high", -1)}" fill="{_LINE_COLOR}" '
        'opacity="0.25"/>',
        f'<polyline points="{format_points("target")}" fill="none" stroke="currentColor" stroke-dasharray="4 3"/>',
        f'<polyline points="{format_points("coverage")}" fill="none" stroke="{_LINE_COLOR}" stroke-width="1.5"/>',
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="currentColor" opacity="0.5"/>',
    ]
    title = f"Coverage with its 95% interval. Dashed: the target, {history['target'][-1]:.1%}. Red: in alarm."
    shapes.append(_render_text(title, _LEFT, 12, "start"))
    ticks = pl.Series([y_min, (y_min + 1) / 2, 1.0])
    for tick, y in zip(ticks, scale_y(ticks), strict=True):
        shapes.append(_render_text(format_percent(tick), _LEFT - 5, y + 4, "end"))
    for index, anchor in {len(history) // 2: "middle", 0: "start", len(history) - 1: "end"}.items():
        x = scale_x(positions)[index]
        shapes.append(_render_text(format_position(monitor, positions[index]), x, _BOTTOM + 15, anchor))
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" style="max-width:100%" role="img" '
        f'aria-label="{title}" font-size="11">{"".join(shapes)}</svg>'
    )


def _render_text(text: str, x: float, y: float, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="currentColor">{escape(text)}</text>'
