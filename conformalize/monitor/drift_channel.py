"""The base class of the drift channels: alarm, diagnosis, recovery and re-arming."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from conformalize.data.seeds import derive_seed
from conformalize.martingales import ChangeMixture
from conformalize.monitor.diagnosis import estimate_changed_count
from conformalize.monitor.drift_test import DriftSettings, DriftTest
from conformalize.monitor.events import Event
from conformalize.monitor.recent_rows import RecentRows
from conformalize.monitor.recovery import RecoveryWindow
from conformalize.monitor.score_history import ScoreHistory
from conformalize.monitor.trace import COVERAGE, LOG10_EVIDENCE, ROW, TIME, Trace

# The stored fields of every drift channel.
DRIFT_FIELDS = "settings test row_count armed_index reported_history open_alarm recovery_window trace"


@dataclass(frozen=True)
class DriftUpdate[Channel]:
    channel: Channel
    p_values: np.ndarray
    log10_evidence: np.ndarray
    events: list[Event]


class DriftChannel(ABC):
    """Public methods return a modified copy. Private methods rebind attributes of that copy, and mutate no value.

    After a recovery the test restarts with empty histories. The new p-values then depend only on later rows, so the
    false-alarm bound holds again, conditionally on all earlier events.

    The user sees the p-values of the last stream, among all earlier rows. After a recovery `reported_history` continues
    that history. `details` are the subclass's data for a diagnosis, with one column for each row.
    """

    name: ClassVar[str]
    max_chunk_rows: ClassVar[int] = 8_192
    recent_rows = RecentRows()  # the value after loading, for a subclass that does not store it

    def __init__(self, trees: Sequence[np.ndarray], weights: np.ndarray, settings: DriftSettings) -> None:
        self.settings = settings
        log10_weights = np.log10(weights / weights.sum())
        self.test = DriftTest.create(trees, log10_weights, self._select_mixtures(), settings, settings.seed)
        self.row_count = 0
        self.armed_index = 0
        self.reported_history: ScoreHistory | None = None
        self.open_alarm: Event | None = None
        self.recovery_window: RecoveryWindow | None = None
        self.trace = Trace()

    @property
    def _diagnosis_capacity(self) -> int:
        return min(max(2**21 // len(self.test.histories), 1_024), 32_768)

    def update(self, details: np.ndarray, scores: np.ndarray, times: np.ndarray | None) -> DriftUpdate[Self]:
        """Return the channel after more rows. `details` and `scores` have one column for each row."""
        channel = copy.copy(self)
        row_count = details.shape[1]
        p_values, log10_evidence = np.empty((2, row_count))
        events: list[Event] = []
        start = 0
        while start < row_count:
            rows = slice(start, min(start + channel._prepare_chunk(), row_count))
            score_bins = channel._compute_score_bins(np.ascontiguousarray(scores[:, rows]))
            chunk_p_values, stream_evidence = channel._advance_test(score_bins, details[:, rows])
            rows = slice(start, start + len(chunk_p_values))
            p_values[rows], log10_evidence[rows] = chunk_p_values, stream_evidence.max(axis=0)
            channel._record_points(log10_evidence[rows], None if times is None else times[rows])
            if event := channel._detect_event(stream_evidence[:, -1], None if times is None else times[: rows.stop]):
                events.append(event)
            start = rows.stop
        return DriftUpdate(channel, p_values, log10_evidence, events)

    def _prepare_chunk(self) -> int:
        """Start the first recovery window of an open incident, and return the maximum size of the next chunk."""
        max_size = min(self._diagnosis_capacity, self.max_chunk_rows)
        if self.open_alarm is None:
            return max_size
        if self.recovery_window is None:
            delay = self.open_alarm.index + 1 - self.open_alarm.change_point
            baseline, trees = self._get_baseline_trees(), self.test.build_trees()
            self.recovery_window = RecoveryWindow.create_first(baseline, trees, self.row_count, delay)
        return min(max_size, self.recovery_window.stop - self.row_count)

    def _advance_test(self, score_bins: Sequence[np.ndarray], details: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Process a chunk up to its first alarm. Return the reported p-values, and each stream's evidence."""
        result = self.test.update(score_bins)
        threshold = self.settings.log10_threshold
        if self.open_alarm is None and result.log10_evidence[:, :-1].max(initial=-np.inf) >= threshold:
            stop = int((result.log10_evidence.max(axis=0) >= threshold).argmax()) + 1
            score_bins, details = [bins[:stop] for bins in score_bins], details[:, :stop]
            result = self.test.update(score_bins)
        p_values = result.p_values
        if self.reported_history is not None:
            seed = self.settings.seed + len(score_bins) - 1
            self.reported_history, p_values = self.reported_history.rank_and_add(score_bins[-1], seed)
        self.test = result.test
        self._record_scores(score_bins)
        self.recent_rows = self.recent_rows.append_rows(result.p_value_bins, details.copy(), self._diagnosis_capacity)
        return p_values, result.log10_evidence

    def _record_points(self, log10_evidence: np.ndarray, times: np.ndarray | None) -> None:
        count = len(log10_evidence)
        columns = np.empty((TIME if times is None else TIME + 1, count))
        columns[ROW], columns[LOG10_EVIDENCE] = np.arange(self.row_count, self.row_count + count), log10_evidence
        columns[COVERAGE:TIME] = self._compute_coverages(count)
        if times is not None:
            columns[TIME] = times
        self.trace = self.trace.append_points(columns.T)
        self.row_count += count

    def _detect_event(self, stream_evidence: np.ndarray, times: np.ndarray | None) -> Event | None:
        """Return the alarm or the recovery at the latest row, if any. `times` ends at that row."""
        if self.recovery_window is None:
            if stream_evidence.max() < self.settings.log10_threshold:
                return None
            self.trace = self.trace.keep_latest_point()
            self.open_alarm = self._create_alarm(stream_evidence, times)
            return self.open_alarm
        window = self.recovery_window
        if self.row_count < window.stop:
            return None
        trees = self.test.build_trees()
        if not window.matches_baseline(trees):
            self.recovery_window = window.create_next(trees)
            return None
        findings = f"the last {window.stop - window.start:,} rows are distributed as before the change"
        event = self._create_recovery(window.start, findings, times)
        if self.reported_history is None:
            self.reported_history = self.test.histories[-1]
        self._rearm([np.zeros_like(history.tree) for history in self.test.histories], self.test.log10_weights)
        return event

    def _rearm(self, trees: Sequence[np.ndarray], log10_weights: np.ndarray) -> None:
        seed = derive_seed(self.test.seed)
        self.test = DriftTest.create(trees, log10_weights, self._select_mixtures(), self.settings, seed)
        self.armed_index = self.row_count
        self.open_alarm = self.recovery_window = None

    def _create_alarm(self, stream_evidence: np.ndarray, times: np.ndarray | None) -> Event:
        stream = int(stream_evidence.argmax())
        max_count = min(self._diagnosis_capacity, self.row_count - self.armed_index)
        bins, details = self.recent_rows.get_latest_rows(max_count)
        changed_count = estimate_changed_count(bins[stream])
        features, target, findings = self._diagnose(bins[:, -changed_count:], details[:, -changed_count:], stream)
        change_point = self.row_count - changed_count
        if bins.shape[1] < max_count and 2 * changed_count > bins.shape[1]:  # the change may precede the last load
            change_point = min(change_point, self._find_evidence_onset())
        return Event(
            channel=self.name,
            event="alarm",
            target=target,
            index=self.row_count - 1,
            time=self._find_time(self.row_count - 1, times),
            change_point=change_point,
            change_time=self._find_time(change_point, times),
            log10_evidence=float(stream_evidence[stream]),
            features=features,
            findings=findings,
        )

    def _create_recovery(self, change_point: int, findings: str, times: np.ndarray | None) -> Event:
        self.trace = self.trace.keep_latest_point()
        return Event(
            channel=self.name,
            event="recovery",
            target=self.open_alarm.target if self.open_alarm else None,
            index=self.row_count - 1,
            time=self._find_time(self.row_count - 1, times),
            change_point=change_point,
            change_time=self._find_time(change_point, times),
            log10_evidence=0.0,
            findings=findings,
        )

    def _find_evidence_onset(self) -> int:
        """Return the last row at which the evidence was at most its initial value."""
        points = self.trace.get_points()
        is_low = points[:, LOG10_EVIDENCE] <= self.test.log10_weights.max()
        return int(points[is_low, ROW].max(initial=self.armed_index))

    def _find_time(self, row: int, times: np.ndarray | None) -> float | None:
        if times is not None and self.row_count - row <= len(times):
            return float(times[row - self.row_count])
        return self.trace.find_time(row)

    def _select_mixtures(self) -> dict[int, type[ChangeMixture]]:
        """Return the martingale class of each stream that needs more than the default bets."""
        return {}

    def _record_scores(self, score_bins: Sequence[np.ndarray]) -> None:
        """Receive each processed chunk. By default nothing is recorded."""
        return

    def _compute_coverages(self, count: int) -> np.ndarray:
        """Return the running and the recent coverage at each of the last `count` rows, with shape (2, count)."""
        return np.full((2, count), np.nan)

    @abstractmethod
    def _compute_score_bins(self, scores: np.ndarray) -> Sequence[np.ndarray]:
        """Return each stream's scores, as bins of its tree."""

    @abstractmethod
    def _get_baseline_trees(self) -> Sequence[np.ndarray]:
        """Return each stream's distribution before any change."""

    @abstractmethod
    def _diagnose(self, bins: np.ndarray, details: np.ndarray, stream: int) -> tuple[list[str], str | None, str]:
        """Return the changed columns, the changed target and a description, from the rows since the change."""
