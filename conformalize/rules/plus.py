"""The plus rule, which pairs each calibration score with the model that was not trained on its row.

That is CV+ for intervals (Barber, Candès, Ramdas, Tibshirani 2021), and cross-conformal sets (Vovk 2015).
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import numpy as np

from conformalize.data.metadata import RowMetadata
from conformalize.data.persistence import storable
from conformalize.rules.base import CalibrationData, CalibrationRule
from conformalize.rules.predictions import ClassPredictions
from conformalize.rules.selection import select_plus_bound
from conformalize.rules.settings import RuleSettings
from conformalize.rules.sorted_scores import CategoryIndices, SortedScores
from conformalize.rules.thresholds import BoundQuery, ThresholdCalibration, fit_categories, get_tail_scores
from conformalize.scores.regression import Thresholds

_MAX_SMALL_FOLD_COUNT = 32


@storable("plus_calibration", "settings summary encoder tails fold_tails")
@dataclass(frozen=True)
class PlusCalibration(ThresholdCalibration[SortedScores]):
    fold_tails: list[list[SortedScores]] | None  # the same scores, in categories of category * folds + fold

    def predict_p_values(self, predictions: ClassPredictions, metadata: RowMetadata) -> np.ndarray:
        fold_scores = _score_folds(predictions)
        categories, _ = self.locate_labels(metadata, *fold_scores[0].shape)
        total = self.tails[0][0].compute_total_weight(categories)
        return np.asarray((total - self._count_smaller_scores(fold_scores, categories)) / total)

    def _compute_bound(self, query: BoundQuery) -> np.ndarray:
        target, tail = query.tail_index
        by_fold = None if self.fold_tails is None else self.fold_tails[target][tail]
        return select_plus_bound(
            query.predictions, self.tails[target][tail], by_fold, query.level, query.categories, query.side
        )

    def _make_label_selector(
        self, predictions: ClassPredictions, categories: CategoryIndices
    ) -> Callable[[Fraction, Thresholds], np.ndarray]:
        fold_scores = _score_folds(predictions)

        def select_labels(level: Fraction, thresholds: Thresholds) -> np.ndarray:
            # Only labels on which the folds disagree at the pooled threshold need an exact count.
            is_accepted = [scores <= thresholds for scores in fold_scores]
            sets: np.ndarray = reduce(np.logical_and, is_accepted)
            undecided = np.unravel_index(np.flatnonzero(reduce(np.logical_or, is_accepted) != sets), sets.shape)
            label_categories = np.broadcast_to(categories, sets.shape)[undecided]
            counts = self._count_smaller_scores([scores[undecided] for scores in fold_scores], label_categories)
            sets[undecided] = counts < self.tails[0][0].compute_ranks(level)[label_categories]
            return sets

        return select_labels

    def _count_smaller_scores(self, fold_scores: list[np.ndarray], categories: CategoryIndices) -> np.ndarray:
        """The number of calibration rows whose score is below the label's score under that row's model."""
        assert self.fold_tails is not None
        by_fold, fold_count = self.fold_tails[0][0], len(fold_scores)
        counts = (by_fold.compute_weight_below(s, categories * fold_count + fold) for fold, s in enumerate(fold_scores))
        return reduce(np.add, counts)


def _score_folds(predictions: ClassPredictions) -> list[np.ndarray]:
    return [predictions.score.score_all_labels(outputs) for outputs in predictions.fold_outputs]


class PlusRule(CalibrationRule):
    def fit(self, settings: RuleSettings, data: CalibrationData) -> PlusCalibration:
        assert data.model_indices is not None
        encoder, categories, category_count = fit_categories(settings, data)
        tail_scores = get_tail_scores(settings, data.statistics)
        tails = [
            [SortedScores.build(scores, categories, category_count, data.model_indices) for scores in target_scores]
            for target_scores in tail_scores
        ]
        fold_tails, fold_count = None, data.fold_count
        # A search through the folds' lists costs folds squared, against the row count for a scan of all scores.
        max_fold_count = max(_MAX_SMALL_FOLD_COUNT, data.summary.row_count**0.5)
        if fold_count is not None and (data.class_count is not None or fold_count <= max_fold_count):
            fold_categories = categories * fold_count + data.model_indices
            fold_tails = [
                [SortedScores.build(scores, fold_categories, category_count * fold_count) for scores in target_scores]
                for target_scores in tail_scores
            ]
        return PlusCalibration(settings, data.summary, encoder, tails, fold_tails)
