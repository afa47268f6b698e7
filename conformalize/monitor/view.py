"""The tables and labels that a monitor's plot and its notebook view share."""

import datetime
import math
from typing import Protocol

import polars as pl

from conformalize.data.binomial import compute_confidence_bounds
from conformalize.data.types import ColumnKey
from conformalize.monitor.events import MonitorStatus
from conformalize.monitor.timestamps import Timestamp

MAX_COVERAGE_POINTS = 200
_INCIDENT_KEYS = ["channel", "segment", "target"]
_TARGET_LABEL = "target " + pl.col("target")


class MonitorView(Protocol):
    """The attributes of `ExchangeabilityMonitor` that the views read."""

    @property
    def time(self) -> ColumnKey | None: ...
    @property
    def n_rows(self) -> dict[str, int]: ...
    @property
    def coverage_history(self) -> pl.DataFrame: ...
    @property
    def segment_coverage(self) -> pl.DataFrame: ...
    @property
    def alarm_log(self) -> pl.DataFrame: ...
    def get_status(self) -> MonitorStatus: ...


def get_positions(monitor: MonitorView, history: pl.DataFrame) -> pl.Series:
    """The horizontal position of each row of a history: its time, or its row index for a monitor without `time`."""
    return history["row" if monitor.time is None else "time"]


def build_coverage_series(monitor: MonitorView) -> pl.DataFrame:
    """`coverage_history` with neighbouring periods pooled into at most 200 points, so that the band stays visible."""
    history = monitor.coverage_history
    if len(history) <= MAX_COVERAGE_POINTS:
        return history
    period_count = math.ceil(len(history) / MAX_COVERAGE_POINTS)
    row_count = pl.col("row_count")
    pooled = history.group_by(point=pl.int_range(pl.len()) // period_count, maintain_order=True).agg(
        pl.last("row", "target"),
        pl.first("time"),
        row_count.sum(),
        coverage=(pl.col("coverage") * row_count).sum() / row_count.sum(),
    )
    ci_low, ci_high = compute_confidence_bounds(pooled["coverage"].to_numpy(), pooled["row_count"].to_numpy())
    return pooled.with_columns(ci_low=ci_low, ci_high=ci_high)


def build_incidents(monitor: MonitorView) -> pl.DataFrame:
    """One row for each alarm, open incidents first and then the most recent.

    `start` (the estimated change point), `alarm` and `end` (the recovery; null while open) are positions as in
    `get_positions`. `label` names the channel, segment and target.
    """
    position, change = ("index", "change_point") if monitor.time is None else ("time", "change_time")
    is_recovery = pl.col("event") == "recovery"
    return (
        monitor.alarm_log.with_columns(
            label=pl.concat_str("channel", "segment", _TARGET_LABEL, separator=": ", ignore_nulls=True),
            start=pl.coalesce(change, position),
            alarm=pl.col(position),
            end=pl.when(is_recovery).then(position).shift(-1).over(_INCIDENT_KEYS),
        )
        .filter(~is_recovery)
        .sort(pl.col("end").is_null(), "alarm", descending=True, maintain_order=True)
    )


def select_overall_undercoverage(incidents: pl.DataFrame) -> pl.DataFrame:
    """The incidents of the `coverage` channel that concern all segments."""
    return incidents.filter(pl.col("segment").is_null(), channel="coverage")


def list_moved_columns(incidents: pl.DataFrame) -> pl.DataFrame:
    """One row for each `column` that an incident names, in the order of the incidents and then of evidence."""
    return incidents.explode("features").rename({"features": "column"}).drop_nulls("column")


def build_segments(monitor: MonitorView) -> pl.DataFrame:
    """The rows of `segment_coverage` that have labels, worst first, with a `label` that names segment and target."""
    label = pl.concat_str("segment", _TARGET_LABEL, separator=": ", ignore_nulls=True)
    return monitor.segment_coverage.filter(pl.col("row_count") > 0).with_columns(label=label)


def format_position(monitor: MonitorView, position: Timestamp) -> str:
    if monitor.time is None:
        return f"row {position:,}"
    if isinstance(position, datetime.datetime):
        return position.isoformat(" ", "minutes").removesuffix(" 00:00")
    return str(position)


def format_status(monitor: MonitorView) -> list[str]:
    """A line with the level and, after the first label, a line with the recent coverage."""
    status = monitor.get_status()
    lines = [f"Status: {status.level}"]
    if status.since is not None:
        lines[0] += f" since {format_position(monitor, status.since)}"
    if status.coverage is not None:
        lines.append(
            f"Recent coverage {status.coverage:.1%} (95% interval {status.ci_low:.1%} to {status.ci_high:.1%})"
        )
    return lines
