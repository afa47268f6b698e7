"""The frames and the status that the monitor reports."""

from typing import Literal

import numpy as np
import polars as pl

from conformalize.monitor import trace
from conformalize.monitor.batch import BatchResult
from conformalize.monitor.coverage_channel import CoverageChannel
from conformalize.monitor.coverage_history import CoverageHistory
from conformalize.monitor.coverage_test import CoverageTest
from conformalize.monitor.events import MonitorStatus
from conformalize.monitor.monitor_state import MonitorState
from conformalize.monitor.timestamps import TimeColumn


def build_update_frame(
    result: BatchResult, channels: list[str], row_count: int, order: np.ndarray | None
) -> pl.DataFrame:
    """Return the result of `update`. A channel that had already taken the batch has null columns."""
    p_values = result.p_values
    if order is not None:
        inverse = np.empty_like(order)
        inverse[order] = np.arange(row_count)
        p_values = {name: values[inverse] for name, values in p_values.items()}
    columns: dict[str, np.ndarray | pl.Series] = {}
    for prefix, arrays in ("p", p_values), ("log10_martingale", result.log10_evidence):
        for name in channels:
            columns[f"{prefix}_{name}"] = (
                arrays[name] if name in arrays else pl.Series(dtype=pl.Float64).clear(row_count)
            )
    columns["alarm"] = np.arange(row_count) >= result.alarm_start
    return pl.DataFrame(columns)


def compute_status(state: MonitorState) -> MonitorStatus:
    level: Literal["ok", "drift", "undercoverage"] = "ok"
    index, time = None, None
    open_alarms = [channel.open_alarm for channel in state.drift_channels.values() if channel.open_alarm]
    if state.coverage is not None and state.coverage.test.in_alarm:
        level = "undercoverage"
        index, time = state.coverage.find_incident_start()
    elif open_alarms:
        level = "drift"
        index, time = min((alarm.change_point, alarm.change_time) for alarm in open_alarms)
    elif state.events:
        index, time = state.events[-1].index, state.events[-1].time
    since = index if state.time_column.name is None else state.time_column.decode_time(time)
    estimate = None if state.coverage is None else state.coverage.test.estimate_coverage()
    if estimate is None:
        return MonitorStatus(level, None, None, None, since)
    return MonitorStatus(level, *estimate, since)


def build_history(state: MonitorState) -> pl.DataFrame:
    frames = []
    for name, channel in state.drift_channels.items():
        columns = channel.trace.get_points().T
        times = columns[trace.TIME] if len(columns) > trace.TIME else np.full(columns.shape[1], np.nan)
        frame = pl.DataFrame(
            {
                "channel": pl.Series([name] * len(times), dtype=pl.String),
                "row": columns[trace.ROW].astype(np.int64),
                "log10_martingale": columns[trace.LOG10_EVIDENCE],
                "coverage": columns[trace.COVERAGE],
                "recent_coverage": columns[trace.RECENT_COVERAGE],
                "time": state.time_column.decode_times(pl.Series(times)),
            },
            nan_to_null=True,
        )
        frames.append(frame)
    return pl.concat(frames)


def build_coverage_history(channel: CoverageChannel | None, time_column: TimeColumn) -> pl.DataFrame:
    if channel is None:
        return CoverageHistory().to_frame(np.nan, time_column)
    return channel.history.to_frame(channel.test.coverage, time_column)


def build_segment_coverage(channel: CoverageChannel | None) -> pl.DataFrame:
    """Without a channel, the frame of a test that has no segments has the right columns and no rows."""
    return (channel or CoverageChannel(CoverageTest(0.9), [], {})).summarize_segments()
