"""An anytime-valid test for undercoverage: overall, for each target and in each segment."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from scipy.special import betainccinv

from conformalize.data.persistence import storable
from conformalize.kernels.coverage_bets import find_batch_ends
from conformalize.monitor.coverage_streams import Batches, CoverageEvent, StreamGroup, compute_start_weights

__all__ = ["TIME_SERIES_BATCH_SIZE", "CoverageEstimate", "CoverageEvent", "CoverageTest", "CoverageUpdate"]

TIME_SERIES_BATCH_SIZE = 24
MAX_SEGMENTS = 100_000  # for each column
# The part of `false_alarm` that covers a calibration set whose miss rate is above its Beta bound.
CALIBRATION_BUDGET_FRACTION = 0.5
# The value of the single stream of a group that has all rows.
ALL_ROWS: SegmentIndices = {None: 0}
# From this row count on, a cast to an Enum is faster than one dictionary lookup for each row.
MIN_ROWS_FOR_ENUM = 10_000

type SegmentIndices = dict[str | None, int]
type SegmentSizes = Mapping[str, Mapping[str | None, float]]


class CoverageEstimate(NamedTuple):
    coverage: float
    ci_low: float
    ci_high: float


class CoverageUpdate(NamedTuple):
    """The next state, the events by index, and two values for each row.

    `log10_evidence` is the largest among the streams of that row, and at least 0. `in_alarm` is true while any stream
    has an open incident.
    """

    test: CoverageTest
    events: list[CoverageEvent]
    log10_evidence: np.ndarray
    in_alarm: np.ndarray


@storable(
    "coverage_test",
    "coverage tolerance false_alarm calibration_size segment_sizes target_count batch_size row_count batch_count "
    "segment_indices groups pending_losses pending_times pending_indices",
)
class CoverageTest:
    """Test whether the miss rate of any stream exceeds p0, and detect when it has recovered.

    p0 is the larger of `1 - coverage + tolerance` and an upper quantile of the Beta distribution of the miss rate given
    the calibration set (Vovk 2012). Each stream bets on its losses, with a mixture over alternatives and start times.

    The probability that any stream ever raises an alarm although its miss rate has been at most p0 on every row since
    its last recovery is at most `false_alarm`. Proof: stop each bet before the first row of its stream whose
    conditional miss rate exceeds p0. The stopped bets and the unspent start weights of a `StreamGroup` sum to a
    nonnegative supermartingale that starts at 1. A recovery discards all bets of its stream, so a false alarm comes
    from bets that were never stopped. Ville's inequality and a union bound over the groups complete the proof.

    Recoveries, start indices and confidence intervals are estimates without such a guarantee. No method modifies the
    instance. Time and memory do not depend on the number of earlier rows.

    Parameters
    ----------
    coverage : float
        The target coverage.
    tolerance : float
        The accepted shortfall from `coverage`.
    false_alarm : float
        Shared by all streams and by the Beta bounds.
    calibration_size : float, optional
        The effective number of calibration rows. None applies no Beta bound.
    target_count : int
        The number of columns of `losses`. With several, each has its own streams, and their mean has one more.
    segment_columns : sequence of str
        Each value of each column is a segment.
    segment_sizes : mapping, optional
        By column and value, the calibration size of each segment that was calibrated separately. Its miss rate varies
        more than the overall one, so it has its own p0.
    batch_size : int
        With 1, each row is a bet. Otherwise each stream bets on its mean loss in batches of at least this many rows,
        which is valid under any dependence within a batch.

    Examples
    --------
    >>> misses = np.r_[np.arange(1_000) % 10 == 5, np.ones(100), np.arange(1_000) % 10 == 5]
    >>> result = CoverageTest(0.9, calibration_size=2_000).update(misses)
    >>> [(event.event, event.start_index) for event in result.events]
    [('alarm', 1000), ('recovery', 1100)]
    """

    def __init__(
        self,
        coverage: float,
        *,
        tolerance: float = 0.02,
        false_alarm: float = 0.01,
        calibration_size: float | None = None,
        target_count: int = 1,
        segment_columns: Sequence[str] = (),
        segment_sizes: SegmentSizes | None = None,
        batch_size: int = 1,
    ) -> None:
        self.coverage = coverage
        self.tolerance = tolerance
        self.false_alarm = false_alarm
        self.target_count = target_count
        self.batch_size = batch_size
        self.row_count = 0
        self.batch_count = 0
        self.segment_indices: dict[str, SegmentIndices] = {column: {} for column in segment_columns}
        betting_fraction = 1.0 if calibration_size is None else 1 - CALIBRATION_BUDGET_FRACTION
        self.groups = _create_groups(list(self.segment_indices), target_count, betting_fraction)
        # The rows of an incomplete batch: always fewer than `batch_size`.
        self.pending_losses = np.empty((0, target_count))
        self.pending_times = np.empty(0)
        self.pending_indices = {column: np.empty(0, dtype=np.int64) for column in segment_columns}
        self._set_calibration(calibration_size, segment_sizes)

    @property
    def log10_threshold(self) -> float:
        """The `log10_evidence` at which a stream raises an alarm."""
        return -math.log10(self.false_alarm)

    @property
    def max_miss_rate(self) -> float:
        """p0 of the stream of all rows."""
        return float(self.groups[0].max_miss_rates[0])

    @property
    def in_alarm(self) -> bool:
        """Whether any stream has an open incident."""
        return any(group.alarm_count for group in self.groups)

    def update(
        self, losses: np.ndarray, segments: pl.DataFrame | None = None, times: np.ndarray | None = None
    ) -> CoverageUpdate:
        """Return the state after the next rows, and their events.

        Parameters
        ----------
        losses : ndarray of shape (rows,) or (rows, target_count)
            True for a miss, or a loss in [0, 1].
        segments : polars.DataFrame, optional
            The `segment_columns` of these rows. Values are compared as strings, and null is a value.
        times : ndarray of shape (rows,), optional
            Numbers that the events report. With `batch_size` above 1, a batch ends only where the time changes or the
            call ends. In every other case the result is independent of the division of rows into calls.

        Returns
        -------
        CoverageUpdate
        """
        losses = self._validate_losses(losses)
        row_count, pending_count = len(losses), len(self.pending_losses)
        if times is not None and len(times) != row_count:
            raise ValueError(f"times must have one value for each of the {row_count} rows, got {len(times)}.")
        all_times = np.empty(pending_count + row_count)
        all_times[:pending_count] = self.pending_times
        all_times[pending_count:] = np.nan if times is None else times
        losses = np.concatenate([self.pending_losses, losses], dtype=np.float64)
        batches = self._split_batches(all_times)

        updated = copy.copy(self)
        updated.segment_indices, indices = {}, {}
        for column, known_indices in self.segment_indices.items():
            if segments is None or column not in segments.columns or len(segments) != row_count:
                raise ValueError(f"segments must have the column {column!r}, with {row_count} rows.")
            updated.segment_indices[column], new_indices = _encode_segments(segments[column], known_indices)
            indices[column] = np.concatenate([self.pending_indices[column], new_indices])
        updated.groups = [updated._copy_group(group, group.max_miss_rates) for group in self.groups]

        evidence = np.ones(len(losses))
        events: list[CoverageEvent] = []
        mean_losses = losses.mean(axis=1) if self.target_count > 1 else losses[:, 0]
        for group in updated.groups:
            group_evidence, group_events = group.update_in_place(
                mean_losses if group.target is None else np.ascontiguousarray(losses[:, group.target]),
                np.zeros(len(losses), dtype=np.int64) if group.column is None else indices[group.column],
                updated._get_values(group),
                batches,
                self.false_alarm,
            )
            np.maximum(evidence, group_evidence, out=evidence)
            events += group_events
        events.sort(key=lambda event: event.index)

        settled_count = batches.ends[-1] if len(batches.ends) else 0
        updated.pending_losses = losses[settled_count:].copy()
        updated.pending_times = batches.times[settled_count:].copy()
        updated.pending_indices = {column: codes[settled_count:].copy() for column, codes in indices.items()}
        updated.row_count += row_count
        updated.batch_count += len(batches.ends)
        in_alarm = self._compute_alarm_mask(events, row_count)
        return CoverageUpdate(updated, events, np.log10(evidence, out=evidence)[pending_count:], in_alarm)

    def recalibrate(self, calibration_size: float | None, segment_sizes: SegmentSizes | None = None) -> Self:
        """Return a test whose p0 follows from new calibration sizes. Evidence and open incidents are kept."""
        updated = copy.copy(self)
        updated._set_calibration(calibration_size, segment_sizes)
        return updated

    def estimate_coverage(self, confidence: float = 0.95) -> CoverageEstimate | None:
        """Return the present coverage of all rows, or None before the first complete batch.

        It is a moving average over about 500 rows, which restarts at the `start_index` of each event.
        """
        if self.batch_count == 0:
            return None
        return CoverageEstimate(*(float(values[0]) for values in self.groups[0].estimate_coverages(confidence)))

    def summarize_streams(self, confidence: float = 0.95) -> pl.DataFrame:
        """Return one row for each stream, with its present coverage, its p0 and the start of its open incident."""
        return pl.concat(group.summarize_streams(self._get_values(group), confidence) for group in self.groups)

    def _validate_losses(self, losses: np.ndarray) -> np.ndarray:
        losses = np.asarray(losses)
        if losses.ndim == 1:
            losses = losses[:, None]
        if losses.shape[1:] != (self.target_count,):
            raise ValueError(f"losses must have shape (rows, {self.target_count}), got {losses.shape}.")
        if losses.dtype != bool and not (is_valid := (losses >= 0) & (losses <= 1)).all():
            raise ValueError(f"losses must be in [0, 1], got {float(losses[~is_valid][0])}.")
        return losses

    def _split_batches(self, times: np.ndarray) -> Batches:
        is_boundary = np.ones(len(times), dtype=bool)
        if self.batch_size > 1:
            is_boundary[:-1] = times[:-1] != times[1:]  # true for NaN, so rows without a time are all boundaries
        ends = find_batch_ends(is_boundary, self.batch_size)
        start_weights = compute_start_weights(self.batch_count, len(ends), self.batch_size)
        return Batches(self.row_count - len(self.pending_losses), times, ends, start_weights, self.batch_size)

    def _compute_alarm_mask(self, events: list[CoverageEvent], row_count: int) -> np.ndarray:
        if not events:
            return np.full(row_count, self.in_alarm)
        changes = np.zeros(row_count, dtype=np.int64)
        for event in events:
            changes[event.index - self.row_count] += 1 if event.event == "alarm" else -1
        open_counts: np.ndarray = sum(group.alarm_count for group in self.groups) + np.cumsum(changes)
        return open_counts > 0

    def _get_values(self, group: StreamGroup) -> SegmentIndices:
        return ALL_ROWS if group.column is None else self.segment_indices[group.column]

    def _set_calibration(self, calibration_size: float | None, segment_sizes: SegmentSizes | None) -> None:
        self.calibration_size = calibration_size
        self.segment_sizes = {column: dict(sizes) for column, sizes in (segment_sizes or {}).items() if sizes}
        self.groups = [self._copy_group(group, np.empty(0)) for group in self.groups]

    def _copy_group(self, group: StreamGroup, known_rates: np.ndarray) -> StreamGroup:
        """Copy `group` with a stream for each known value, and compute p0 for the streams after `known_rates`."""
        values = self._get_values(group)
        if len(values) == len(known_rates):
            return group.copy()
        # Bonferroni: each target has one overall bound, and the separately calibrated segments share as much again.
        tail = self.false_alarm * CALIBRATION_BUDGET_FRACTION / self.target_count
        if self.segment_sizes:
            tail /= 2
        rates = np.full(len(values) - len(known_rates), self._compute_max_miss_rate(self.calibration_size, tail))
        if group.column is not None and (sizes := self.segment_sizes.get(group.column)):
            segment_tail = tail / sum(map(len, self.segment_sizes.values()))
            for index, value in enumerate(list(values)[len(known_rates) :]):
                if value in sizes:
                    rates[index] = self._compute_max_miss_rate(sizes[value], segment_tail)
        return group.copy_with_miss_rates(np.concatenate([known_rates, rates]))

    def _compute_max_miss_rate(self, calibration_size: float | None, tail: float) -> float:
        rate = min(1 - self.coverage + self.tolerance, 1.0)
        if calibration_size is None:
            return rate
        # The rank is not rounded up, which is conservative and allows a fractional effective size.
        rank = (calibration_size + 1) * self.coverage
        return max(rate, float(betainccinv(calibration_size + 1 - rank, rank, tail)))


def _create_groups(columns: list[str], target_count: int, betting_fraction: float) -> list[StreamGroup]:
    """Divide `betting_fraction` equally among the overall stream, the targets' streams and the segments' streams."""
    targets: list[int | None] = [None]
    parts: list[list[tuple[str | None, int | None]]] = [[(None, None)]]
    if target_count > 1:
        targets = list(range(target_count))
        parts.append([(None, target) for target in targets])
    if columns:
        parts.append([(column, target) for column in columns for target in targets])
    part_fraction = betting_fraction / len(parts)
    return [StreamGroup.create_empty(*key, part_fraction / len(part)) for part in parts for key in part]


def _encode_segments(values: pl.Series, known_indices: SegmentIndices) -> tuple[SegmentIndices, np.ndarray]:
    """Return `known_indices` extended by the new values in order of appearance, and each row's index."""
    if len(values) < MIN_ROWS_FOR_ENUM:
        return _look_up_values(values if values.dtype == pl.String else values.cast(pl.String), known_indices)
    if not isinstance(values.dtype, pl.Enum):
        values = values.cast(pl.String)
        values = values.cast(pl.Enum(values.drop_nulls().unique()))
    distinct = values.unique(maintain_order=True)
    known_indices, distinct_indices = _look_up_values(distinct.cast(pl.String), known_indices)
    distinct_codes = _get_enum_codes(distinct)
    indices_by_code = np.empty(distinct_codes.max() + 2, dtype=np.int64)  # the last entry is for null
    indices_by_code[distinct_codes] = distinct_indices
    return known_indices, indices_by_code[_get_enum_codes(values)]


def _get_enum_codes(values: pl.Series) -> np.ndarray:
    return values.to_physical().cast(pl.Int32).fill_null(-1).to_numpy()


def _look_up_values(values: pl.Series, known_indices: SegmentIndices) -> tuple[SegmentIndices, np.ndarray]:
    keys = values.to_list()
    if new_keys := [key for key in keys if key not in known_indices]:
        known_indices = dict(known_indices)
        for key in new_keys:
            known_indices.setdefault(key, len(known_indices))
        if len(known_indices) > MAX_SEGMENTS:
            raise ValueError(
                f"by column {values.name!r} must have at most {MAX_SEGMENTS:,} distinct values, got "
                f"{len(known_indices):,}. Use a coarser column."
            )
    return known_indices, np.fromiter(map(known_indices.__getitem__, keys), np.int64, len(keys))
