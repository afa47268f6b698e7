"""The splits on which all compared models are tested."""

import math
from collections.abc import Iterator
from numbers import Integral

import numpy as np
from sklearn.model_selection import TimeSeriesSplit

from conformalize.data.containers import count_rows
from conformalize.data.splits import Split, make_random_folds
from conformalize.data.types import Features, TargetLike
from conformalize.evaluation.timeline import Timeline
from conformalize.resampling.splitters import CrossValidation, draw_splits

MAX_FOLDS = 100_000


def draw_folds(
    cv: CrossValidation, X: Features, y: TargetLike, groups: np.ndarray | None, seed: int, timeline: Timeline | None
) -> list[Split]:
    """With a `timeline`, every split must test on rows after its training rows."""
    if isinstance(cv, Integral):
        unit_count = count_rows(X) if groups is None else int(groups.max()) + 1
        max_folds = min(unit_count, MAX_FOLDS)
        if not 2 <= int(cv) <= max_folds:
            raise ValueError(f"cv must be from 2 to {max_folds:,} folds for these rows and groups, got {cv}.")
        if timeline is None:
            return make_random_folds(count_rows(X), int(cv), seed, groups)
        cv = _make_rolling_splitter(int(cv), timeline)
    if timeline is not None and isinstance(cv, TimeSeriesSplit):
        cv = _split_time_steps(cv, timeline.steps)
    folds = draw_splits(cv, X, y, groups, seed)
    if len(folds) > MAX_FOLDS:
        raise ValueError(f"cv must give at most {MAX_FOLDS:,} splits, got {len(folds):,}.")
    if timeline is None:
        return folds
    for fold_index, fold in enumerate(folds):
        if not timeline.is_ordered(fold):
            raise ValueError(
                f"Split {fold_index} of cv trains on rows after its test rows, but an online model, decay or "
                "forecast_steps requires time order. Use TimeSeriesSplit, or a number of folds."
            )
    return [timeline.sort_split(fold) for fold in folds]


def _make_rolling_splitter(fold_count: int, timeline: Timeline) -> TimeSeriesSplit:
    """Each fold tests a whole number of forecasts."""
    step_count = int(timeline.steps.max()) + 1
    forecast_count = step_count // (fold_count + 1) // timeline.forecast_steps
    if not forecast_count:
        raise ValueError(
            f"cv={fold_count} with forecast_steps={timeline.forecast_steps} requires at least "
            f"{(fold_count + 1) * timeline.forecast_steps:,} time steps, got {step_count:,}."
        )
    return TimeSeriesSplit(fold_count, test_size=forecast_count * timeline.forecast_steps)


def _split_time_steps(splitter: TimeSeriesSplit, steps: np.ndarray) -> Iterator[Split]:
    """Split the distinct times, so that the rows of all series at one time stay together."""
    for train, test in splitter.split(np.arange(steps.max() + 1)):
        yield np.flatnonzero(np.isin(steps, train)), np.flatnonzero(np.isin(steps, test))


def assign_clusters(timeline: Timeline, folds: list[Split], groups: np.ndarray | None) -> np.ndarray:
    """A code for each row, shared by rows whose misses may be correlated: a group, or neighbours in time."""
    if groups is not None:
        return groups
    if not all(map(timeline.is_ordered, folds)):
        return np.arange(len(timeline.steps))
    step_count = sum(len(np.unique(timeline.steps[test])) for _, test in folds)
    cluster_size: int = max(math.isqrt(step_count), timeline.forecast_steps)
    return timeline.steps.astype(np.int64) // cluster_size
