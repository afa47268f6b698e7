"""The `coverage` channel: it tests whether the served intervals or sets miss more often than the target allows."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from conformalize.data.persistence import storable
from conformalize.monitor.coverage_history import CoverageHistory
from conformalize.monitor.coverage_test import CoverageEvent, CoverageTest
from conformalize.monitor.events import Event
from conformalize.monitor.segments import SegmentLabels
from conformalize.monitor.timestamps import TimeColumn

SEGMENT_STATISTICS = ["row_count", "coverage", "ci_low", "ci_high", "log10_evidence", "in_alarm"]

type SegmentNames = dict[tuple[str | None, str | None], str]


@storable("coverage_channel", "test target_names segment_labels history")
@dataclass(frozen=True, eq=False)
class CoverageChannel:
    """A `CoverageTest` with the names of its streams and its history. `segment_labels` has one entry per column."""

    test: CoverageTest
    target_names: list[str]
    segment_labels: dict[str, SegmentLabels]
    history: CoverageHistory = field(default_factory=CoverageHistory)

    def update(
        self, misses: np.ndarray, segments: Mapping[str, pl.Series], times: np.ndarray | None, time_column: TimeColumn
    ) -> tuple[CoverageChannel, list[Event]]:
        """Return the channel after more rows, and their events. `misses` has the shape (rows, targets)."""
        labels, keys = {}, []
        for name, values in segments.items():
            labels[name], column_keys = self.segment_labels[name].encode_values(values, name)
            keys.append(column_keys)
        test_times = times
        if times is not None and self.test.batch_size > 1:  # the test ends a batch only where the time changes
            test_times = time_column.floor_to_periods(times)
        result = self.test.update(misses, pl.DataFrame(keys) if keys else None, test_times)
        history = self.history.append_rows(misses, result, times, time_column)
        channel = CoverageChannel(result.test, self.target_names, labels, history)
        names = channel._get_segment_names() if result.events else {}
        return channel, [channel._convert_event(event, names) for event in result.events]

    def recalibrate(self, replacement: CoverageChannel) -> CoverageChannel:
        """Continue with the target and the calibration size of an unused channel. Open incidents stay open."""
        test, new_test = copy.copy(self.test), replacement.test
        if (test.target_count, test.batch_size) != (new_test.target_count, new_test.batch_size):
            return replacement
        test.coverage = new_test.coverage
        return replace(self, test=test.recalibrate(new_test.calibration_size, new_test.segment_sizes))

    def find_incident_start(self) -> tuple[int, float | None]:
        """Return the estimated first row of the oldest open incident, and its time."""
        streams = self.test.summarize_streams().filter("in_alarm")
        index, time = streams.sort("start_index").select("start_index", "start_time").row(0)
        return index, time

    def summarize_segments(self) -> pl.DataFrame:
        """Return the streams of segments and targets, with open incidents first and then by upper confidence bound."""
        streams = self.test.summarize_streams().filter(pl.col("column").is_not_null() | pl.col("target").is_not_null())
        names = self._get_segment_names()
        segments = [names.get(key) for key in streams.select("column", "value").rows()]
        targets = [self._get_target_name(target) for target in streams["target"]]
        summary = streams.select(
            pl.Series("segment", segments, pl.String), pl.Series("target", targets, pl.String), *SEGMENT_STATISTICS
        )
        summary = summary.rename({"log10_evidence": "log10_martingale"})
        return summary.sort(~pl.col("in_alarm"), "ci_high", nulls_last=True, maintain_order=True)

    def _get_segment_names(self) -> SegmentNames:
        names: SegmentNames = {}
        for column, labels in self.segment_labels.items():
            prefix = f"{column}=" if len(self.segment_labels) > 1 else ""
            names |= {(column, key): prefix + label for key, label in labels.get_labels_by_key().items()}
        return names

    def _get_target_name(self, target: int | None) -> str | None:
        return None if target is None else self.target_names[target]

    def _convert_event(self, event: CoverageEvent, names: SegmentNames) -> Event:
        segment, target = names.get((event.column, event.value)), self._get_target_name(event.target)
        subject = "coverage"
        if target is not None:
            subject += f" of target {target!r}"
        if segment is not None:
            subject += f" in segment {segment!r}"
        return Event(
            channel="coverage",
            event=event.event,
            segment=segment,
            target=target,
            index=event.index,
            time=event.time,
            change_point=event.start_index,
            change_time=event.start_time,
            log10_evidence=event.log10_evidence,
            findings=(
                f"{subject} is {event.coverage:.0%} over {event.row_count:,} labels, against a target of "
                f"{100 * self.test.coverage:.4g}%"
            ),
        )
