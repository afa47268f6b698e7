"""Online rules: thresholds that adapt as labels arrive."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Self

import numpy as np

from conformalize.data.errors import warn
from conformalize.data.metadata import RowMetadata
from conformalize.data.persistence import storable
from conformalize.data.ranks import compute_min_rows, parse_level
from conformalize.kernels import control
from conformalize.models.predictors import ClassOutputs
from conformalize.models.target_transform import TargetTransform
from conformalize.rules.base import CalibrationData, CalibrationRule
from conformalize.rules.guarantee import CalibrationSummary, describe_guarantee
from conformalize.rules.predictions import ClassPredictions
from conformalize.rules.schedule import Schedule
from conformalize.rules.settings import RuleSettings
from conformalize.rules.sorted_scores import CategoryIndices
from conformalize.rules.thresholds import ThresholdCalibration, compute_tail_level, get_tail_scores
from conformalize.rules.tracker import Controller, PanelTracker, Tracker, WindowTracker
from conformalize.scores.base import NonconformityScore, RowStatistics
from conformalize.scores.classification import ClassScore

ACI = Controller(control.ACI, gain=0.1, panel_gain=0.12)
PID = Controller(control.PID, gain=0.05, panel_gain=0.06)
ENBPI = Controller(control.ENBPI, gain=0.0, panel_gain=0.0)


@dataclass(frozen=True)
class RowThresholds:
    """The thresholds that one tracker serves to the rows of one call. Each row is its own category."""

    thresholds: np.ndarray  # (rows, levels)
    levels: list[Fraction]

    def compute_thresholds(
        self, level: Fraction, categories: CategoryIndices, weights: np.ndarray | None
    ) -> np.ndarray:
        return np.asarray(self.thresholds[categories, self.levels.index(level)])

    def warn_unbounded(self, level: Fraction, categories: CategoryIndices, result: str) -> None:
        warn(
            f"Some rows get {result}: there are under {compute_min_rows(level)} known labels so far, or their series "
            "has missed so often that no finite threshold restores its coverage."
        )


class ServedCalibration(ThresholdCalibration[RowThresholds]):
    def locate_rows(self, metadata: RowMetadata, row_count: int) -> tuple[CategoryIndices, np.ndarray | None]:
        return 0 if metadata.row_indices is None else metadata.row_indices, None


@storable("tracked_calibration", "settings summary schedule trackers")
@dataclass(frozen=True)
class TrackedCalibration:
    settings: RuleSettings
    summary: CalibrationSummary
    schedule: Schedule
    trackers: list[list[Tracker]]  # for each target and tail

    def describe_guarantee(self) -> str:
        text = describe_guarantee(self.settings, self.summary, "", "series")
        return f"{text} It holds for each lead time." if self.schedule.has_leads else text

    def predict_p_values(self, predictions: ClassPredictions, metadata: RowMetadata) -> np.ndarray:
        raise ValueError(
            f"method={self.settings.method_name!r} tracks thresholds, and has no p-values. Use 'inductive'."
        )

    def serve(self, metadata: RowMetadata, row_count: int) -> tuple[ServedCalibration, RowMetadata]:
        schedule = self.schedule
        if schedule.encoder is None and not schedule.has_leads and not 1 < row_count <= schedule.depth:
            row_count = 1  # all rows have the same thresholds
        rows = schedule.locate_rows(metadata, row_count)
        return self._wrap_thresholds([[tracker.serve(rows) for tracker in tails] for tails in self.trackers])

    def update(self, statistics: RowStatistics, metadata: RowMetadata) -> Self:
        return self._advance(statistics, metadata, len(statistics["scores"]))[0]

    def replay(
        self, statistics: RowStatistics, metadata: RowMetadata, batch_size: int
    ) -> tuple[ServedCalibration, RowMetadata]:
        return self._wrap_thresholds(self._advance(statistics, metadata, batch_size)[1])

    def _advance(
        self, statistics: RowStatistics, metadata: RowMetadata, batch_size: int
    ) -> tuple[Self, list[list[np.ndarray]]]:
        schedule, rows = self.schedule.advance(metadata, len(statistics["scores"]), batch_size)
        results = [
            [tracker.advance(scores, rows) for tracker, scores in zip(tails, target_scores, strict=True)]
            for tails, target_scores in zip(self.trackers, get_tail_scores(self.settings, statistics), strict=True)
        ]
        advanced = replace(self, schedule=schedule, trackers=[[tracker for tracker, _ in tails] for tails in results])
        return advanced, [[thresholds for _, thresholds in tails] for tails in results]

    def _wrap_thresholds(self, thresholds: list[list[np.ndarray]]) -> tuple[ServedCalibration, RowMetadata]:
        levels, row_count = _list_tail_levels(self.settings, len(thresholds[0])), len(thresholds[0][0])
        sources = [[RowThresholds(values, levels) for values in tails] for tails in thresholds]
        metadata = RowMetadata(row_indices=np.arange(row_count) if row_count > 1 else None)
        return ServedCalibration(self.settings, self.summary, None, sources), metadata


@dataclass(frozen=True)
class OnlineRule(CalibrationRule):
    is_online = True
    controller: Controller

    def validate(self, settings: RuleSettings) -> None:
        if settings.by_class:
            raise ValueError(
                "Online methods keep a state for each series, known from X, so mondrian cannot be 'class'."
            )

    def compute_statistics[Outputs](
        self,
        settings: RuleSettings,
        score: NonconformityScore[Outputs],
        outputs: Outputs,
        y: np.ndarray,
        transform: TargetTransform | None,
    ) -> RowStatistics:
        statistics = score.compute_statistics(outputs, y, transform)
        if isinstance(outputs, ClassOutputs) and isinstance(score, ClassScore):
            statistics["scores"] = _score_served_sets(settings, score, outputs, statistics)[:, None, None]
        return statistics

    def fit(self, settings: RuleSettings, data: CalibrationData) -> TrackedCalibration:
        schedule = Schedule.create(settings, data.metadata)
        schedule, rows = schedule.advance(data.metadata, data.summary.row_count, batch_size=1)
        tail_scores = get_tail_scores(settings, data.statistics)
        levels = _list_tail_levels(settings, tail_scores.shape[1])

        def start_tracker(scores: np.ndarray) -> Tracker:
            if schedule.encoder is None and not schedule.has_leads:
                return WindowTracker.start(self.controller, levels, scores, schedule.depth)
            return PanelTracker.start(self.controller, levels, scores, rows, schedule, data.class_count is None)

        trackers = [[start_tracker(scores) for scores in target_scores] for target_scores in tail_scores]
        return TrackedCalibration(settings, data.summary, schedule, trackers)


def _list_tail_levels(settings: RuleSettings, tail_count: int) -> list[Fraction]:
    return _compute_tail_levels(tuple(settings.coverage_list or [settings.coverage]), tail_count)


@lru_cache(maxsize=64)  # Fraction arithmetic is a large part of a call for one row
def _compute_tail_levels(coverages: tuple[float, ...], tail_count: int) -> list[Fraction]:
    return [compute_tail_level(parse_level(coverage), tail_count) for coverage in sorted(coverages)]


def _score_served_sets(
    settings: RuleSettings, score: ClassScore, outputs: ClassOutputs, statistics: RowStatistics
) -> np.ndarray:
    """The smallest threshold at which the served set contains each label, so that a tracker counts the served misses.

    That is minus infinity for a label that is added to the set whenever its score does not select it.
    """
    labels = statistics["labels"]
    scores = np.where(labels < 0, np.inf, score.score_labels(outputs, np.maximum(labels, 0)))
    if settings.allow_empty:
        return scores
    is_always_added = statistics["is_predicted"]
    if outputs.decisions is None:  # the prediction is added to empty sets only
        has_smaller_score = score.select_labels(outputs, np.nextafter(scores, -np.inf)[:, None]).any(axis=1)
        is_always_added = is_always_added & ~has_smaller_score
    return np.where(is_always_added, -np.inf, scores)
