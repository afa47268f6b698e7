"""The immutable state of an online rule for one tail of one target."""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, Protocol, Self

import numpy as np

from conformalize.data.paged_array import PagedArray
from conformalize.data.persistence import storable
from conformalize.data.ranks import compute_min_rows, compute_rank
from conformalize.kernels.control import FORECAST_WIDTH, FORECASTER_WIDTH
from conformalize.kernels.panel_tracking import ENTRY_COUNT, LEAD_ROWS, compute_record_width, track_panel
from conformalize.kernels.window_tracking import track_windows
from conformalize.rules.schedule import Schedule, ScheduledRows

MAX_STATE_BYTES = 4 * 2**30
MAX_WINDOW_SIZE = 1_000_000
_WINDOW_SIZE = 500
_MISSES_PER_WINDOW = 20  # at high coverage the window grows, to hold this many scores above its quantile
_NO_SCORES = np.empty(0)


class Controller(NamedTuple):
    """The gains are corrections for one excess miss: of ACI's level in miss rates, or of PID's threshold in scales."""

    code: int
    gain: float
    panel_gain: float  # larger, since each series and lead has few rows


class Tracker(Protocol):
    def serve(self, rows: ScheduledRows) -> np.ndarray:
        """The thresholds of rows that are predicted now, as `(rows, levels)`."""

    def advance(self, scores: np.ndarray, rows: ScheduledRows) -> tuple[Self, np.ndarray]:
        """The tracker after these scores, and the thresholds that their rows were served."""


@storable("window_tracker", "controller gain miss_rates ranks row_counts windows sorted_windows states entries")
@dataclass(frozen=True)
class WindowTracker:
    """Each series has its own window of scores. The last row of the arrays is the state of an unseen series."""

    controller: int
    gain: float
    miss_rates: list[float]
    ranks: np.ndarray
    row_counts: np.ndarray
    windows: np.ndarray
    sorted_windows: np.ndarray
    states: np.ndarray
    entries: np.ndarray

    @classmethod
    def start(cls, controller: Controller, levels: list[Fraction], scores: np.ndarray, horizon: int = 1) -> Self:
        """For one series. The held-out scores fill the window, and do not count as hits or misses."""
        ranks = _build_rank_table(levels, _WINDOW_SIZE)
        tracker = cls(
            controller.code,
            controller.gain,
            [float(1 - level) for level in levels],
            ranks,
            np.zeros(1, np.int64),
            np.zeros((1, len(ranks) - 1)),
            np.zeros((1, len(ranks) - 1)),
            np.zeros((1, len(levels) + FORECASTER_WIDTH)),
            np.zeros((1, horizon, 2 * len(levels) + FORECAST_WIDTH)),
        )
        tracker._run_kernel(scores, np.zeros(len(scores), np.int64), 1, counts_misses=False)
        # All labels so far are known, so the first `horizon` rows are all predicted from the present state.
        tracker.entries[0, :] = tracker.entries[0, (len(scores) - 1) % horizon].copy()
        return tracker

    def serve(self, rows: ScheduledRows) -> np.ndarray:
        series, horizon = np.minimum(rows.series, len(self.row_counts) - 1), self.entries.shape[1]
        slots = (rows.origins.astype(np.int64) - 1) % horizon if horizon > 1 else 0
        return self.entries[series, slots, : len(self.miss_rates)]

    def advance(self, scores: np.ndarray, rows: ScheduledRows) -> tuple[Self, np.ndarray]:
        series_count = len(self.row_counts)
        if series_count > 1:
            series_count = max(series_count, int(rows.series.max()) + 2)
        sources = np.minimum(np.arange(series_count), len(self.row_counts) - 1)
        names = ("row_counts", "windows", "sorted_windows", "states", "entries")
        tracker = replace(self, **{name: getattr(self, name)[sources] for name in names})
        return tracker, tracker._run_kernel(scores, rows.series, rows.batch_size, counts_misses=True)

    def _run_kernel(self, scores: np.ndarray, series: np.ndarray, batch_size: int, counts_misses: bool) -> np.ndarray:
        return track_windows(
            np.array(scores),
            series,
            batch_size,
            self.row_counts,
            self.windows,
            self.sorted_windows,
            self.states,
            self.entries,
            self.ranks.reshape(len(self.ranks), -1),
            np.array(self.miss_rates),
            self.controller,
            self.gain,
            counts_misses,
        )


@storable(
    "panel_tracker", "controller gain miss_rates ranks is_scaled depth records windows sorted_windows window_counts"
)
@dataclass(frozen=True)
class PanelTracker:
    """Many series or leads. Each has its own scale and excess misses, and they share the windows of scores."""

    controller: int
    gain: float
    miss_rates: list[float]
    ranks: np.ndarray
    is_scaled: bool  # False for sets, whose scores have no unit
    depth: int
    records: PagedArray  # (series, leads, columns)
    windows: np.ndarray
    sorted_windows: np.ndarray
    window_counts: np.ndarray

    @classmethod
    def start(
        cls,
        controller: Controller,
        levels: list[Fraction],
        scores: np.ndarray,
        rows: ScheduledRows,
        schedule: Schedule,
        is_scaled: bool,
    ) -> Self:
        """The held-out scores set the scales and fill the windows, and do not count as hits or misses."""
        ranks = _build_rank_table(levels, 2 * _WINDOW_SIZE)
        shape = (int(rows.leads.max()) + 1, compute_record_width(len(levels), schedule.depth))
        _validate_state_size(schedule.series_count, shape)
        tracker = cls(
            controller.code,
            controller.panel_gain,
            [float(1 - level) for level in levels],
            ranks,
            is_scaled,
            schedule.depth,
            PagedArray.create(shape),
            np.zeros((2, len(ranks) - 1)),
            np.zeros((2, len(ranks) - 1)),
            np.zeros(2, np.int64),
        )
        records = np.zeros((schedule.series_count, *shape))
        # A sample of all rows, because the last ones may all belong to one series.
        tracker._run_kernel(records, scores, rows, sample_fraction=len(ranks) / len(scores), counts_misses=False)
        # All labels so far are known, so each record starts with one entry from the present state.
        records[:, :, ENTRY_COUNT] = 0
        series, leads = (np.array(indices) for indices in np.nonzero(records[:, :, LEAD_ROWS]))
        origins = np.full(len(series), np.inf)
        tracker._run_kernel(records, _NO_SCORES, ScheduledRows(series, leads, origins, origins, len(series)))
        return replace(tracker, records=tracker.records.replace_rows(np.arange(len(records)), records))

    def serve(self, rows: ScheduledRows) -> np.ndarray:
        series, rows = _renumber_series(rows)
        records = self.records.take_rows(series)
        missing_count = int(rows.leads.max()) + 1 - records.shape[1]
        if missing_count > 0:
            records = np.pad(records, [(0, 0), (0, missing_count), (0, 0)])
        return self._run_kernel(records, _NO_SCORES, rows)

    def advance(self, scores: np.ndarray, rows: ScheduledRows) -> tuple[Self, np.ndarray]:
        series, rows = _renumber_series(rows)
        paged, (lead_count, width) = self.records, self.records.row_shape
        if (new_lead_count := int(rows.leads.max()) + 1) > lead_count:
            paged = paged.pad_rows(new_lead_count)
        _validate_state_size(int(series[-1]) + 1, (max(lead_count, new_lead_count), width))
        names = ("windows", "sorted_windows", "window_counts")
        tracker, records = (
            replace(self, **{name: getattr(self, name).copy() for name in names}),
            paged.take_rows(series),
        )
        served = tracker._run_kernel(records, scores, rows)
        return replace(tracker, records=paged.replace_rows(series, records)), served

    def _run_kernel(
        self,
        records: np.ndarray,
        scores: np.ndarray,
        rows: ScheduledRows,
        sample_fraction: float = 1.0,
        counts_misses: bool = True,
    ) -> np.ndarray:
        return track_panel(
            np.array(scores),
            *rows,
            sample_fraction,
            records,
            self.windows,
            self.sorted_windows,
            self.window_counts,
            self.ranks,
            np.array(self.miss_rates),
            self.controller,
            self.gain,
            self.is_scaled,
            self.depth,
            counts_misses,
        )


def _renumber_series(rows: ScheduledRows) -> tuple[np.ndarray, ScheduledRows]:
    """The distinct series, and the rows with indices into those."""
    offset = rows.series.min()
    is_present = np.bincount(rows.series - offset) > 0
    indices = np.cumsum(is_present, dtype=np.int64) - 1
    return np.flatnonzero(is_present) + offset, rows._replace(series=indices[rows.series - offset])


def _build_rank_table(levels: list[Fraction], min_window_size: int) -> np.ndarray:
    """The conformal rank of each level among 0, 1, 2, ... scores, up to the size of the window."""
    size = max(min_window_size, _MISSES_PER_WINDOW * compute_min_rows(max(levels)))
    if size > MAX_WINDOW_SIZE:
        raise ValueError(
            f"Tracking this coverage needs a window of {size:,} scores, and the limit is {MAX_WINDOW_SIZE:,}. Use "
            "coverage=0.9999 or less."
        )
    return np.column_stack([compute_rank(np.arange(size + 1, dtype=object), level) for level in levels]).astype(
        np.int64
    )


def _validate_state_size(series_count: int, row_shape: tuple[int, int]) -> None:
    size = 8 * series_count * row_shape[0] * row_shape[1]
    if size > MAX_STATE_BYTES:
        raise ValueError(
            f"Tracking {series_count:,} series at these levels and this horizon needs {size / 2**30:.1f} GiB for each "
            f"tail, and the limit is {MAX_STATE_BYTES // 2**30} GiB. Split the series over several models."
        )
