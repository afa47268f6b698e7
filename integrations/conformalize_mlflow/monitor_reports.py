"""A monitor's tags, metrics and artifacts. All are derived from its state, so a later call repairs them."""

import json
import math
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import mlflow
import polars as pl

from conformalize import ExchangeabilityMonitor
from conformalize_mlflow.monitor_revisions import Revision, read_latest_revision
from conformalize_mlflow.runs import MAX_TAG_LENGTH, MetricPoint, get_run_data, log_figure, log_values

ARTIFACT_DIRECTORY = "monitor"
ALARM_TAG = "conformalize.alarm"
_DETAILS_TAG = f"{ALARM_TAG}.details"
_ALARM_LOG_FILE = f"{ARTIFACT_DIRECTORY}/alarm_log.json"
_EVENT_KEY = ("channel", "event", "segment", "target", "step")
_STATUS_LEVELS = ("ok", "drift", "undercoverage")
_MAX_POINTS_PER_CALL = 400


def build_status_tags(monitor: ExchangeabilityMonitor) -> dict[str, str]:
    status = monitor.get_status()
    return {
        ALARM_TAG: str(monitor.alarm is not None).lower(),
        "conformalize.coverage_alarm": str(status.level == "undercoverage").lower(),
        "conformalize.status": status.level,
        "conformalize.status.since": "" if status.since is None else str(status.since),
    }


def log_reports(run_id: str, monitor: ExchangeabilityMonitor, revision: Revision) -> None:
    """Log the status tags first, so that an alarm is visible even if a later request fails."""
    _log_status_tags(run_id, revision)
    points = [
        *_iter_history_points(run_id, monitor, revision.step_offsets),
        *_iter_status_points(run_id, monitor, revision.step_offsets),
    ]
    log_values(run_id, points=points)
    _append_alarm_log(run_id, monitor, revision.step_offsets)
    _log_alarm_details(run_id, monitor, revision.stream_count)


def _log_status_tags(run_id: str, revision: Revision) -> None:
    log_values(run_id, tags=revision.status_tags)
    # A slow job may just have overwritten the tags of its successor.
    while (latest := read_latest_revision(run_id)).number > revision.number:
        revision = latest
        log_values(run_id, tags=revision.status_tags)


def _read_last_point(run_id: str, name: str) -> tuple[int, float | None]:
    """Return a metric's last step and value from the store, because an earlier call may have failed partway."""
    history = mlflow.MlflowClient().get_metric_history(run_id, name)
    last_point = max(history, key=lambda point: (point.step, point.timestamp), default=None)
    return (-1, None) if last_point is None else (last_point.step, last_point.value)


def _iter_history_points(
    run_id: str, monitor: ExchangeabilityMonitor, step_offsets: dict[str, int]
) -> Iterator[MetricPoint]:
    history, alarm_log = monitor.history, monitor.alarm_log
    drift_channels = [channel for channel in monitor.channels if channel != "coverage"]
    longest_channel = max(drift_channels, key=lambda channel: step_offsets.get(channel, 0) + monitor.n_rows[channel])
    for channel in monitor.channels:
        rows = monitor.coverage_history if channel == "coverage" else history.filter(channel=channel)
        rows = rows.sort("row").with_columns(
            step=pl.col("row") + step_offsets.get(channel, 0),
            log10_threshold=monitor.log10_threshold[channel],
            is_event=pl.col("row").is_in(alarm_log.filter(channel=channel)["index"].to_list()),
        )
        columns = {f"log10_martingale_{channel}": "log10_martingale"}
        if channel == "errors":
            columns |= {"coverage": "coverage", "recent_coverage": "recent_coverage"}
        if channel == longest_channel:
            columns["log10_threshold"] = "log10_threshold"
        if channel == "coverage":
            columns["log10_threshold_coverage"] = "log10_threshold"
        for name, column in columns.items():
            last_step, _ = _read_last_point(run_id, name)
            point_count = 2 if column == "log10_threshold" else _MAX_POINTS_PER_CALL
            new_rows = _downsample_rows(rows.filter(pl.col("step") > last_step), point_count)
            for value, step in new_rows.select(column, "step").iter_rows():
                yield name, value, step


def _downsample_rows(rows: pl.DataFrame, point_count: int) -> pl.DataFrame:
    """Keep about `point_count` evenly spaced rows, the last row, and those of alarms and recoveries."""
    stride = max(math.ceil(len(rows) / point_count), 1)
    index = pl.int_range(pl.len())
    return rows.filter((index % stride == 0) | (index == pl.len() - 1) | pl.col("is_event"))


def _iter_status_points(
    run_id: str, monitor: ExchangeabilityMonitor, step_offsets: dict[str, int]
) -> Iterator[MetricPoint]:
    status = monitor.get_status()
    last_steps = {name: max(step_offsets.get(name, 0) + count - 1, 0) for name, count in monitor.n_rows.items()}
    points: list[MetricPoint] = [("status_level", _STATUS_LEVELS.index(status.level), max(last_steps.values()))]
    if status.coverage is not None:
        step = last_steps["coverage"]
        points += [
            ("status_coverage", status.coverage, step),
            ("status_ci_low", status.ci_low, step),
            ("status_ci_high", status.ci_high, step),
            ("target_coverage", monitor.target_coverage, step),
        ]
    for name, value, step in points:
        if _read_last_point(run_id, name) != (step, value):
            yield name, value, step


def _append_alarm_log(run_id: str, monitor: ExchangeabilityMonitor, step_offsets: dict[str, int]) -> None:
    """Append the events that the run's table lacks. It keeps the events that `reset` removes from the monitor."""
    # As text, because mlflow would store a date as a timestamp.
    events = monitor.alarm_log.with_columns(pl.selectors.temporal().cast(pl.String)).to_dicts()
    if not events:
        return
    logged_keys = _read_event_keys(run_id)
    new_events = []
    for event in events:
        event["step"] = event["index"] + step_offsets.get(event["channel"], 0)
        if tuple(event[name] for name in _EVENT_KEY) not in logged_keys:
            new_events.append(event)
    if new_events:
        table = {name: [event[name] for event in new_events] for name in new_events[0]}
        mlflow.MlflowClient().log_table(run_id, table, _ALARM_LOG_FILE)


def _read_event_keys(run_id: str) -> set[tuple[object, ...]]:
    client = mlflow.MlflowClient()
    if all(file.path != _ALARM_LOG_FILE for file in client.list_artifacts(run_id, ARTIFACT_DIRECTORY)):
        return set()
    with tempfile.TemporaryDirectory() as directory:
        table = json.loads(Path(client.download_artifacts(run_id, _ALARM_LOG_FILE, directory)).read_bytes())
    indices = [table["columns"].index(name) for name in _EVENT_KEY]
    return {tuple(row[index] for index in indices) for row in table["data"]}


def _log_alarm_details(run_id: str, monitor: ExchangeabilityMonitor, stream_count: int) -> None:
    details = " ".join(map(str, monitor.alarms.values()))[:MAX_TAG_LENGTH]
    if details == get_run_data(run_id).tags.get(_DETAILS_TAG, ""):
        return
    if (first_alarm := monitor.alarm) is not None:
        from conformalize.plots import plot_monitor  # matplotlib is not installed where a model is served

        path = f"{ARTIFACT_DIRECTORY}/alarm" + ("" if stream_count == 1 else f"_{stream_count}")
        later_alarms = [asdict(alarm) for alarm in monitor.alarms.values() if alarm.channel != first_alarm.channel]
        record = asdict(first_alarm) | {"message": str(first_alarm), "later_alarms": later_alarms}
        mlflow.MlflowClient().log_text(run_id, json.dumps(record, indent=2, default=str), f"{path}.json")
        log_figure(run_id, f"{path}.png", lambda figure: plot_monitor(monitor, figure=figure))
    log_values(run_id, tags={_DETAILS_TAG: details})  # last, so that a failed upload is repeated
