"""One validated batch of the stream, and its effect on the monitor's state."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from conformalize.monitor.errors_channel import encode_coverage
from conformalize.monitor.events import Event
from conformalize.monitor.monitor_state import MonitorState


@dataclass(frozen=True, eq=False)
class Batch:
    """The inputs of the channels. `errors` and `column_bins` have one column for each row; a channel skips None."""

    row_count: int
    times: np.ndarray | None = None
    column_bins: np.ndarray | None = None
    errors: np.ndarray | None = None
    misses: np.ndarray | None = None
    segments: dict[str, pl.Series] = field(default_factory=dict)

    def permute_rows(self, order: np.ndarray) -> Batch:
        return Batch(
            len(order),
            None if self.times is None else self.times[order],
            None if self.column_bins is None else self.column_bins[:, order],
            None if self.errors is None else self.errors[:, order],
            None if self.misses is None else self.misses[order],
            {name: values.gather(order) for name, values in self.segments.items()},
        )


@dataclass(frozen=True, eq=False)
class BatchResult:
    """The next state, two arrays for each drift channel, and the index in the batch from which there is an alarm."""

    state: MonitorState
    p_values: dict[str, np.ndarray]
    log10_evidence: dict[str, np.ndarray]
    alarm_start: int


def apply_batch(state: MonitorState, batch: Batch) -> BatchResult:
    p_values, log10_evidence = {}, {}
    errors, features, coverage = state.errors, state.features, state.coverage
    indexed_events: list[tuple[int, Event]] = []  # with the index in this batch

    def collect_events(events: list[Event], first_index: int) -> None:
        indexed_events.extend((event.index - first_index, event) for event in events)

    if errors is not None and batch.errors is not None and batch.misses is not None:
        errors_update = errors.update(encode_coverage(batch.misses), batch.errors, batch.times)
        p_values["errors"], log10_evidence["errors"] = errors_update.p_values, errors_update.log10_evidence
        collect_events(errors_update.events, errors.row_count)
        errors = errors_update.channel
    if features is not None and batch.column_bins is not None:
        features_update = features.update(batch.column_bins, batch.column_bins, batch.times)
        p_values["features"], log10_evidence["features"] = features_update.p_values, features_update.log10_evidence
        collect_events(features_update.events, features.row_count)
        features = features_update.channel
    if coverage is not None and batch.misses is not None and batch.row_count:
        first_index, counted, rows = coverage.test.row_count, batch, None
        if batch.misses.dtype != bool:  # a risk counts only some rows, such as the positives for recall
            rows = np.flatnonzero(~np.isnan(batch.misses[:, 0]))
            counted = batch.permute_rows(rows)
        if counted.row_count and counted.misses is not None:
            coverage, events = coverage.update(counted.misses, counted.segments, counted.times, state.time_column)
            for event in events:
                offset = event.index - first_index
                indexed_events.append((offset if rows is None else int(rows[max(offset, 0)]), event))

    indexed_events.sort(key=lambda item: item[0])
    alarm_start = next((index for index, event in indexed_events if event.event == "alarm"), batch.row_count)
    updated = replace(state, errors=errors, features=features, coverage=coverage)
    updated = updated.record_events([event for _, event in indexed_events])
    return BatchResult(updated, p_values, log10_evidence, 0 if state.first_alarms else alarm_start)
