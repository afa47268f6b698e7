"""Coverage by period, in a table of bounded size."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from conformalize.data.binomial import compute_confidence_bounds
from conformalize.data.persistence import storable
from conformalize.kernels.coverage_history import append_to_buckets
from conformalize.monitor.coverage_test import CoverageUpdate
from conformalize.monitor.timestamps import MICROSECONDS_PER_DAY, TimeColumn

MAX_BUCKETS = 1_000
ROWS_PER_BUCKET = 100
MIN_NUMERIC_WIDTH = 2.0**-10


@storable("coverage_history", "width keys sums maxima")
@dataclass(frozen=True, eq=False)
class CoverageHistory:
    """A bucket has the rows whose period, or index without times, is in `[key * width, (key + 1) * width)`.

    The rows of `sums` are the row count and the loss. Those of `maxima` are the row index, the log10 evidence, whether
    an incident was open, and minus the period. `width` doubles whenever there are too many buckets.
    """

    width: float | None = None
    keys: np.ndarray = field(default_factory=lambda: np.empty(0))
    sums: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))
    maxima: np.ndarray = field(default_factory=lambda: np.empty((4, 0)))

    def append_rows(
        self, losses: np.ndarray, result: CoverageUpdate, times: np.ndarray | None, time_column: TimeColumn
    ) -> CoverageHistory:
        """`losses` has the shape (rows, targets), and `result` is the coverage test's for these rows."""
        width = float(self.width or _get_initial_width(time_column))
        periods = np.empty(0) if times is None else np.array(time_column.floor_to_periods(times))
        first_index = result.test.row_count - len(losses)
        keys, sums, maxima, is_sorted = append_to_buckets(
            self.keys,
            self.sums,
            self.maxima,
            width,
            periods,
            first_index,
            losses,
            result.log10_evidence,
            result.in_alarm,
        )
        if not is_sorted:
            order = np.argsort(keys, kind="stable")
            keys, sums, maxima = keys[order], sums.take(order, axis=1), maxima.take(order, axis=1)
        elif len(keys) <= MAX_BUCKETS:
            return CoverageHistory(width, keys, sums, maxima)
        while True:
            starts = np.flatnonzero(np.diff(keys, prepend=-np.inf))
            keys = keys[starts]
            sums, maxima = np.add.reduceat(sums, starts, axis=1), np.maximum.reduceat(maxima, starts, axis=1)
            if len(keys) <= MAX_BUCKETS:
                return CoverageHistory(width, keys, sums, maxima)
            width, keys = 2 * width, keys // 2

    def to_frame(self, target_coverage: float, time_column: TimeColumn) -> pl.DataFrame:
        (row_counts, missed), (rows, log10_evidence, in_alarm, negated_periods) = self.sums, self.maxima
        coverage = (row_counts - missed) / row_counts
        ci_low, ci_high = compute_confidence_bounds(coverage, row_counts)
        times = -negated_periods if time_column.name is not None else np.full(len(rows), np.nan)
        return pl.DataFrame(
            {
                "row": rows.astype(np.int64),
                "time": time_column.decode_times(pl.Series(times)),
                "row_count": row_counts.astype(np.int64),
                "coverage": coverage,
                "ci_low": ci_low,
                "ci_high": ci_high,
                "target": np.full(len(rows), target_coverage),
                "log10_martingale": log10_evidence,
                "in_alarm": in_alarm > 0,
            }
        )


def _get_initial_width(time_column: TimeColumn) -> float:
    if time_column.name is None:
        return ROWS_PER_BUCKET
    if time_column.has_dates:
        return MICROSECONDS_PER_DAY / 2  # separates local days of 23 hours too
    return MIN_NUMERIC_WIDTH
