"""The `errors` channel: it tests whether the model's errors are exchangeable with its held-out errors."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from conformalize.data.persistence import storable
from conformalize.kernels.coverage_history import compute_moving_coverages
from conformalize.kernels.online_ranks import FLOAT_BIN_COUNT, build_count_tree, quantize_floats
from conformalize.monitor.diagnosis import describe_shape
from conformalize.monitor.drift_channel import DRIFT_FIELDS, DriftChannel
from conformalize.monitor.drift_test import DriftSettings
from conformalize.monitor.events import Event
from conformalize.monitor.trace import COVERAGE

RECENT_ROW_COUNT = 500
# Without held-out errors, this many rows at the start of the stream are the baseline for recoveries.
STREAM_BASELINE_SIZE = 500
MAX_TARGET_STREAMS = 8  # each history takes 1 MB


def encode_coverage(misses: np.ndarray) -> np.ndarray:
    """Return the channel's details: for each row, the fraction of its targets that were covered."""
    if misses.shape[1] == 1 and misses.dtype == bool:
        return np.logical_not(misses.T).view(np.uint8)
    return np.array([1 - misses.mean(axis=1)])


def _compute_recent_means(covered: np.ndarray, count: int) -> np.ndarray:
    """Return the mean of the window that ends at each of the last `count` rows. A risk does not count NaN rows."""
    stops = np.arange(len(covered) - count, len(covered)) + 1
    cumulative = np.zeros((2, len(covered) + 1))
    np.cumsum([np.nan_to_num(covered), ~np.isnan(covered)], axis=1, out=cumulative[:, 1:])
    sums, counts = cumulative[:, stops] - cumulative[:, np.maximum(stops - RECENT_ROW_COUNT, 0)]
    return np.asarray(np.divide(sums, counts, out=np.full(count, np.nan), where=counts > 0))


def _build_trees(score_bins: np.ndarray) -> list[np.ndarray]:
    return [build_count_tree(bins, FLOAT_BIN_COUNT) for bins in score_bins]


def _compute_weights(stream_count: int) -> np.ndarray:
    """Give the last stream, which combines the targets, as much weight as all others."""
    weights = np.ones(stream_count)
    weights[-1] = max(stream_count - 1, 1)
    return weights / float(weights.sum())


@storable(
    "errors_channel", f"{DRIFT_FIELDS} recent_rows target_coverage target_names max_error baseline_bins baseline_start"
)
class ErrorsChannel(DriftChannel):
    """One stream for each of `target_names`, then one for the combined error.

    `baseline_start` is the row from which `baseline_bins` is collected, or None if it holds held-out errors.
    """

    name = "errors"
    max_chunk_rows = 32_768  # each chunk copies the histories

    def __init__(
        self,
        held_out_errors: np.ndarray,
        target_names: list[str],
        target_coverage: float,
        max_error: float,
        settings: DriftSettings,
    ) -> None:
        """`held_out_errors` has the shape (streams, rows), and may have no rows."""
        self.max_error = max_error
        bins = self._quantize_errors(held_out_errors)
        super().__init__(_build_trees(bins), _compute_weights(len(bins)), settings)
        self.target_coverage = target_coverage
        self.target_names = target_names
        self._set_baseline(bins)

    def copy_with_baseline(self, held_out_errors: np.ndarray) -> Self:
        channel = copy.copy(self)
        channel._set_baseline(self._quantize_errors(held_out_errors))
        return channel

    def restart(self, replacement: ErrorsChannel) -> tuple[Self, list[Event]]:
        """Continue the stream with the history of an unused channel, and close the open incident."""
        channel = copy.copy(self)
        events = []
        if self.open_alarm is not None:
            events.append(channel._create_recovery(self.row_count - 1, "the model was recalibrated", None))
        channel._rearm(replacement.test.build_trees(), replacement.test.log10_weights)
        channel._set_baseline(replacement.baseline_bins)
        channel.reported_history, channel.max_error = None, replacement.max_error
        channel.target_coverage, channel.target_names = replacement.target_coverage, replacement.target_names
        if len(replacement.test.histories) != len(self.test.histories):
            channel.recent_rows = replacement.recent_rows
        return channel, events

    def _set_baseline(self, bins: np.ndarray) -> None:
        self.baseline_bins = np.sort(bins)  # the order would link the errors to calibration rows
        self.baseline_start = None if bins.shape[1] else self.row_count

    def _record_scores(self, score_bins: Sequence[np.ndarray]) -> None:
        if self.baseline_start is None:
            return
        if (missing_count := self.baseline_start + STREAM_BASELINE_SIZE - self.row_count) > 0:
            self.baseline_bins = np.hstack([self.baseline_bins, [bins[:missing_count] for bins in score_bins]])

    def _get_baseline_trees(self) -> Sequence[np.ndarray]:
        if self.baseline_start is not None and self.open_alarm is not None:
            unchanged_count = max(self.open_alarm.change_point - self.baseline_start, 1)
            self.baseline_bins, self.baseline_start = self.baseline_bins[:, :unchanged_count], None
        return _build_trees(self.baseline_bins)

    def _compute_score_bins(self, scores: np.ndarray) -> Sequence[np.ndarray]:
        return list(self._quantize_errors(scores))

    def _quantize_errors(self, errors: np.ndarray) -> np.ndarray:
        return quantize_floats(np.minimum(errors, self.max_error))

    def _compute_coverages(self, count: int) -> np.ndarray:
        covered = self.recent_rows.get_latest_rows(RECENT_ROW_COUNT + count)[1][0]
        if covered.dtype != np.uint8 and np.isnan(covered).any():
            return np.array([np.full(count, np.nan), _compute_recent_means(covered, count)])
        earlier_sum = self.trace.latest[0, COVERAGE] * self.row_count if self.row_count else 0.0
        if covered.dtype == np.uint8:  # rounding makes the count of one target exact
            earlier_sum = float(round(earlier_sum))
        return compute_moving_coverages(covered, count, RECENT_ROW_COUNT, earlier_sum, self.row_count)

    def _diagnose(self, bins: np.ndarray, details: np.ndarray, stream: int) -> tuple[list[str], str | None, str]:
        target, subject = None, "the model's errors"
        if stream < len(self.target_names):
            target = self.target_names[stream]
            subject += f" on target {target!r}"
        findings = f"{subject} are {describe_shape(bins[stream]) or 'distributed differently'}"
        if (details := details[~np.isnan(details)]).size:
            findings += (
                f", and {details.sum():,.0f} of {details.size:,} labels were covered ({details.mean():.0%}, against a "
                f"target of {100 * self.target_coverage:g}%)"
            )
        return [], target, findings
