"""The state of the coverage test for streams that partition the rows, and its events and estimates."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import polars as pl
from scipy.special import betaincinv

from conformalize.data.persistence import storable
from conformalize.kernels import coverage_bets as layout
from conformalize.kernels.coverage_bets import update_streams

# The alternatives, as odds ratios to the largest accepted miss rate. A batch mean varies less, so its bets are larger.
ROW_ODDS_RATIOS = np.array([1.15, 1.35, 1.7, 2.3, 3.3, 5.0, 10.0, 50.0])
BATCH_ODDS_RATIOS = np.array([2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 256.0, 1024.0])
# Half of the prior over start times lies within three times this many rows or batches.
ROW_PRIOR_SCALE = 2_000
BATCH_PRIOR_SCALE = 30


@storable(
    "coverage_event", "event index time start_index start_time column value target row_count coverage log10_evidence"
)
@dataclass(frozen=True)
class CoverageEvent:
    """An alarm or a recovery of one stream.

    `start_index` estimates the first row of the incident, or the first row after it. `row_count` and `coverage`
    describe the stream from there to `index`. `column` is None for all rows, and `target` is None for all targets.
    """

    event: Literal["alarm", "recovery"]
    index: int
    time: float | None
    start_index: int
    start_time: float | None
    column: str | None
    value: str | None
    target: int | None
    row_count: int
    coverage: float
    log10_evidence: float


class Batches(NamedTuple):
    """The division of consecutive rows into batches, with the prior probability that a change starts at each batch."""

    first_index: int
    times: np.ndarray
    ends: np.ndarray
    start_weights: np.ndarray
    batch_size: int


def compute_start_weights(earlier_count: int, batch_count: int, batch_size: int) -> np.ndarray:
    """Return the prior of the next `batch_count` start times. It sums to less than 1 over all time.

    The density falls as t ** -1.5, so detection delays grow only with the logarithm of the age of the test.
    """
    scale = ROW_PRIOR_SCALE if batch_size == 1 else BATCH_PRIOR_SCALE
    first_age = scale + earlier_count + 1
    age = np.arange(first_age, first_age + batch_count, dtype=np.float64)
    age *= np.sqrt(age)
    weights: np.ndarray = np.divide(0.5 * math.sqrt(scale), age, out=age)
    return weights


def _convert_time(time: float) -> float | None:
    return None if math.isnan(time) else float(time)


@storable("coverage_stream_group", "column target budget_fraction streams bets")
@dataclass(frozen=True, eq=False)
class StreamGroup:
    """One stream for each value of `column`, or one for all rows, on the losses of `target` or on their mean.

    A row adds its start weight to its own stream only. The capitals of any number of streams therefore sum to one
    supermartingale, and a new segment needs no budget of its own. `budget_fraction` is the group's part of
    `false_alarm`.
    """

    column: str | None
    target: int | None
    budget_fraction: float
    streams: np.ndarray
    bets: np.ndarray

    @classmethod
    def create_empty(cls, column: str | None, target: int | None, budget_fraction: float) -> Self:
        bets = np.zeros((0, layout.BET_SIZE, len(ROW_ODDS_RATIOS)))
        return cls(column, target, budget_fraction, np.zeros((0, layout.STREAM_SIZE)), bets)

    def copy(self) -> StreamGroup:
        return StreamGroup(self.column, self.target, self.budget_fraction, self.streams.copy(), self.bets.copy())

    def copy_with_miss_rates(self, max_miss_rates: np.ndarray) -> Self:
        """Return a copy with one stream for each of `max_miss_rates`. Additional streams start empty."""
        new_count = len(max_miss_rates) - len(self.streams)
        streams = np.concatenate([self.streams, np.zeros((new_count, layout.STREAM_SIZE))])
        streams[:, layout.MAX_MISS_RATE] = max_miss_rates
        bets = np.concatenate([self.bets, np.zeros((new_count, *self.bets.shape[1:]))])
        return replace(self, streams=streams, bets=bets)

    @property
    def max_miss_rates(self) -> np.ndarray:
        return self.streams[:, layout.MAX_MISS_RATE]

    @property
    def alarm_count(self) -> int:
        return int(np.count_nonzero(self.streams[:, layout.IN_ALARM]))

    def update_in_place(
        self,
        losses: np.ndarray,
        stream_indices: np.ndarray,
        values: Collection[str | None],
        batches: Batches,
        false_alarm: float,
    ) -> tuple[np.ndarray, list[CoverageEvent]]:
        """Return each row's evidence, which raises an alarm at 1 / `false_alarm`, and the events."""
        capitals, raw_events = update_streams(
            self.streams,
            self.bets,
            ROW_ODDS_RATIOS if batches.batch_size == 1 else BATCH_ODDS_RATIOS,
            1 / (false_alarm * self.budget_fraction),
            stream_indices,
            losses,
            batches.times,
            batches.first_index,
            batches.ends,
            batches.start_weights,
            batches.batch_size,
        )
        values_by_index = list(values) if raw_events else []
        events = [
            CoverageEvent(
                event="alarm" if in_alarm else "recovery",
                index=batches.first_index + row,
                time=_convert_time(batches.times[row]),
                start_index=int(start_index),
                start_time=_convert_time(start_time),
                column=self.column,
                value=values_by_index[stream],
                target=self.target,
                row_count=int(row_count),
                coverage=1 - loss_sum / row_count,
                log10_evidence=math.log10(max(capital * self.budget_fraction, 1.0)),
            )
            for row, stream, in_alarm, start_index, start_time, row_count, loss_sum, capital in raw_events
        ]
        capitals *= self.budget_fraction
        return capitals, events

    def estimate_coverages(self, confidence: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each stream's moving average of coverage and its Clopper-Pearson interval; NaN without rows.

        The sample size is Kish's effective size, divided by the overdispersion of the batch means.
        """
        columns = self.streams.T
        with np.errstate(invalid="ignore", divide="ignore"):
            coverage = np.clip(1 - columns[layout.WINDOW_LOSS] / columns[layout.WINDOW_WEIGHT], 0, 1)
            overdispersion = np.fmax(columns[layout.OBSERVED_VARIANCE] / columns[layout.BINOMIAL_VARIANCE], 1)
            sample_size = columns[layout.WINDOW_WEIGHT] ** 2 / columns[layout.WINDOW_SQUARED_WEIGHT] / overdispersion
        covered, missed = coverage * sample_size, (1 - coverage) * sample_size
        tail = (1 - confidence) / 2
        low = np.where(covered == 0, 0.0, betaincinv(covered, missed + 1, tail))
        high = np.where(missed == 0, 1.0, betaincinv(covered + 1, missed, 1 - tail))
        return coverage, low, high

    def summarize_streams(self, values: Collection[str | None], confidence: float) -> pl.DataFrame:
        columns = self.streams.T
        coverage, low, high = self.estimate_coverages(confidence)
        in_alarm = columns[layout.IN_ALARM] > 0
        start_index = np.where(in_alarm, columns[layout.INCIDENT_MARK + layout.MARK_INDEX], np.nan)
        return pl.DataFrame(
            {
                "column": pl.Series([self.column] * len(values), dtype=pl.String),
                "value": pl.Series(list(values), dtype=pl.String),
                "target": pl.Series([self.target] * len(values), dtype=pl.Int64),
                "row_count": columns[layout.ROW_COUNT].astype(np.int64),
                "coverage": coverage,
                "ci_low": low,
                "ci_high": high,
                "max_miss_rate": self.max_miss_rates.copy(),
                "log10_evidence": np.log10(np.maximum(columns[layout.TOTAL_CAPITAL] * self.budget_fraction, 1)),
                "in_alarm": in_alarm,
                "start_index": pl.Series(start_index, nan_to_null=True).cast(pl.Int64),
                "start_time": np.where(in_alarm, columns[layout.INCIDENT_MARK + layout.MARK_TIME], np.nan),
            },
            nan_to_null=True,
        )
