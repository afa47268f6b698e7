"""When each row of an online method is predicted: its series, its lead time and its forecast origin."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from conformalize.data.categories import CategoryEncoder
from conformalize.data.metadata import RowMetadata, advance_latest_times
from conformalize.data.persistence import storable
from conformalize.kernels.panel_tracking import count_earlier_rows, derive_leads
from conformalize.rules.settings import RuleSettings

MAX_LEAD_COUNT = 1_000
_MAX_DERIVED_RECORDS = 2**21  # series times leads; longer derived leads share the last one


class ScheduledRows(NamedTuple):
    series: np.ndarray
    leads: np.ndarray  # indices
    times: np.ndarray  # with an integer horizon, each row's number within its series
    origins: np.ndarray  # the time up to which labels were known when the row was predicted
    batch_size: int  # this many consecutive rows were predicted before any of their labels


@storable("schedule", "encoder horizon row_counts latest_times time_step lead_counts lead_values lead_spans depth")
@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Arrays have an entry for each series, and a last one for series that were never seen."""

    encoder: CategoryEncoder | None
    depth: int  # the largest number of rows of one series and lead that wait for their labels at once
    latest_times: np.ndarray | None = None  # with a lead column, `(series, leads)`
    time_step: float = 1.0
    # For an integer horizon:
    horizon: int | None = None
    row_counts: np.ndarray | None = None
    # For leads that are derived from the time column:
    lead_counts: np.ndarray | None = None
    # For a lead column:
    lead_values: np.ndarray | None = None
    lead_spans: np.ndarray | None = None  # the time from a row's origin to the row

    @classmethod
    def create(cls, settings: RuleSettings, metadata: RowMetadata) -> Self:
        """A schedule that has seen no rows, for the series and leads of the calibration rows."""
        encoder = None if metadata.keys is None else CategoryEncoder.fit(metadata.keys)
        series_count = 1 if encoder is None else encoder.category_count
        schedule = cls(encoder=encoder, depth=settings.horizon or 1, horizon=settings.horizon)
        if settings.horizon is not None:
            schedule = replace(schedule, row_counts=np.zeros(series_count, np.int64))
        if metadata.leads is not None:
            schedule = replace(schedule, lead_values=_find_lead_values(metadata.leads))
        if metadata.times is None:
            return schedule
        series = schedule._encode_series(metadata, len(metadata.times))
        time_step = _estimate_time_step(metadata.times, series) or 1.0
        if metadata.leads is not None:
            return schedule._add_origins(metadata, series, time_step)
        lead_counts = np.ones(series_count, np.int64) if settings.horizon is None else None
        latest_times = np.full(series_count, -np.inf)
        return replace(schedule, time_step=time_step, latest_times=latest_times, lead_counts=lead_counts)

    @property
    def series_count(self) -> int:
        return 1 if self.encoder is None else self.encoder.category_count

    @property
    def has_leads(self) -> bool:
        return self.lead_values is not None or self.lead_counts is not None

    def locate_rows(self, metadata: RowMetadata, row_count: int) -> ScheduledRows:
        """The schedule of rows that are predicted now."""
        series = self._encode_series(metadata, row_count)
        rows = self._schedule_rows(metadata, series, row_count)[1]
        if self.horizon is None or self.row_counts is None:
            return rows
        # Up to a horizon of rows are the series' next rows. A single row is a full horizon ahead.
        call_counts = np.bincount(series)[series]
        is_next = (call_counts > 1) & (call_counts <= self.horizon)
        return rows._replace(origins=np.where(is_next, rows.origins, self.row_counts[series]))

    def advance(self, metadata: RowMetadata, row_count: int, batch_size: int) -> tuple[Self, ScheduledRows]:
        """The schedule after these labelled rows, and theirs. Raises if a series goes back in time."""
        schedule, series = self._add_series(metadata, row_count)
        advanced, rows = schedule._schedule_rows(metadata, series, batch_size)
        if schedule.latest_times is not None and metadata.times is not None:
            shape = schedule.latest_times.shape
            indices = series if schedule.lead_values is None else series * shape[1] + rows.leads
            latest_times = advance_latest_times(metadata.times, indices, schedule.latest_times.ravel())
            advanced = replace(advanced, latest_times=latest_times.reshape(shape))
        return advanced, rows

    def _schedule_rows(self, metadata: RowMetadata, series: np.ndarray, batch_size: int) -> tuple[Self, ScheduledRows]:
        leads, origins = np.zeros(len(series), np.int64), np.full(len(series), np.inf)
        if self.horizon is not None and self.row_counts is not None:
            row_counts = self.row_counts.copy()
            numbers = count_earlier_rows(series, row_counts) + 1.0
            return replace(self, row_counts=row_counts), ScheduledRows(
                series, leads, numbers, numbers - self.horizon, 1
            )
        times = np.zeros(len(series)) if metadata.times is None else np.array(metadata.times)
        schedule = self
        if self.lead_values is not None and metadata.leads is not None:
            leads = self._encode_leads(metadata.leads)
            if self.lead_spans is not None:
                origins = times - self.lead_spans[leads] + self.time_step / 2  # months differ in length
        elif self.lead_counts is not None and self.latest_times is not None:
            lead_counts, latest_times = self.lead_counts.copy(), self.latest_times.copy()
            max_count = min(max(_MAX_DERIVED_RECORDS // self.series_count, 1), MAX_LEAD_COUNT)
            leads = derive_leads(series, times, batch_size, latest_times, lead_counts, self.time_step, max_count)
            schedule = replace(self, lead_counts=lead_counts)
        return schedule, ScheduledRows(series, leads, times, origins, batch_size)

    def _encode_series(self, metadata: RowMetadata, row_count: int) -> np.ndarray:
        if self.encoder is None or metadata.keys is None:
            return np.zeros(row_count, np.int64)
        return self.encoder.encode(metadata.keys).astype(np.int64)

    def _encode_leads(self, leads: np.ndarray) -> np.ndarray:
        """A lead that calibration did not have shares the state of the next longer one, or of the longest."""
        assert self.lead_values is not None
        return np.minimum(np.searchsorted(self.lead_values, leads), len(self.lead_values) - 1).astype(np.int64)

    def _add_series(self, metadata: RowMetadata, row_count: int) -> tuple[Self, np.ndarray]:
        series = self._encode_series(metadata, row_count)
        if self.encoder is None or metadata.keys is None or series.max() < self.series_count - 1:
            return self, series
        encoder, sources = self.encoder.extend(metadata.keys)
        extended = replace(
            self,
            encoder=encoder,
            row_counts=None if self.row_counts is None else self.row_counts[sources],
            latest_times=None if self.latest_times is None else self.latest_times[sources],
            lead_counts=None if self.lead_counts is None else self.lead_counts[sources],
        )
        return extended, extended._encode_series(metadata, row_count)

    def _add_origins(self, metadata: RowMetadata, series: np.ndarray, time_step: float) -> Self:
        assert self.lead_values is not None
        assert metadata.leads is not None
        assert metadata.times is not None
        spans = self.lead_values * time_step if metadata.duration_leads is None else self.lead_values
        if spans[0] == 0:  # lead 0 is then the first step after the origin
            spans = spans + time_step
        record_indices = series * len(spans) + self._encode_leads(metadata.leads)
        origin_step = _estimate_time_step(metadata.times, record_indices) or spans[-1]
        # With overlapping origins, a spare entry covers labels that arrive in the order of their origins.
        pending_count = math.ceil(spans[-1] / origin_step - 0.25)
        return replace(
            self,
            time_step=time_step,
            lead_spans=spans,
            depth=1 if pending_count <= 1 else pending_count + 1,
            latest_times=np.full((self.series_count, len(spans)), -np.inf),
        )


def _find_lead_values(leads: np.ndarray) -> np.ndarray:
    values = np.unique(leads)
    if len(values) > MAX_LEAD_COUNT:
        raise ValueError(
            f"The horizon column has {len(values):,} distinct lead times, and the limit is {MAX_LEAD_COUNT:,}. "
            "Round them."
        )
    return values


def _estimate_time_step(times: np.ndarray, series: np.ndarray) -> float | None:
    """The median distance between consecutive distinct times of a series."""
    order = np.lexsort((times, series))
    steps = np.diff(times[order])[np.diff(series[order]) == 0]
    return float(np.median(steps[steps > 0])) if steps.any() else None
