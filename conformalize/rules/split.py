"""The split rule: one quantile of the calibration scores, optionally weighted."""

from dataclasses import dataclass, replace

import numpy as np

from conformalize.data.metadata import RowMetadata
from conformalize.data.persistence import storable
from conformalize.rules.base import CalibrationData, CalibrationRule
from conformalize.rules.distributions import PredictiveDistributions
from conformalize.rules.predictions import ClassPredictions, TargetPredictions
from conformalize.rules.settings import RuleSettings
from conformalize.rules.sorted_scores import SortedScores
from conformalize.rules.thresholds import ThresholdCalibration, fit_categories, get_tail_scores


@storable("split_calibration", "settings summary encoder tails residuals")
@dataclass(frozen=True)
class SplitCalibration(ThresholdCalibration[SortedScores]):
    residuals: list[SortedScores] | None  # for each target, if there are predictive distributions

    def predict_p_values(self, predictions: ClassPredictions, metadata: RowMetadata) -> np.ndarray:
        scores, sorted_scores = predictions.score.score_all_labels(predictions.fold_outputs[0]), self.tails[0][0]
        categories, weights = self.locate_labels(metadata, *scores.shape)
        total = sorted_scores.compute_total_weight(categories, weights)
        at_least = total - sorted_scores.compute_weight_below(scores, categories)
        # With a total weight of 0 there is no evidence against any label.
        return np.asarray(np.divide(at_least, total, out=np.ones(scores.shape), where=total > 0))

    def predict_distributions(
        self, predictions: list[TargetPredictions], metadata: RowMetadata
    ) -> list[PredictiveDistributions]:
        assert self.residuals is not None
        categories, _ = self.locate_rows(metadata, len(predictions[0]))
        return [
            PredictiveDistributions.from_predictions(residuals, categories, target_predictions)
            for residuals, target_predictions in zip(self.residuals, predictions, strict=True)
        ]


class SplitRule(CalibrationRule):
    accepts_weights = True
    accepts_confidence = True

    def fit(self, settings: RuleSettings, data: CalibrationData) -> SplitCalibration:
        encoder, categories, category_count = fit_categories(settings, data)
        weights = compute_calibration_weights(settings, data.metadata, data.summary.row_count)
        tails = [
            [SortedScores.build(scores, categories, category_count, weights=weights) for scores in target_scores]
            for target_scores in get_tail_scores(settings, data.statistics)
        ]
        if settings.confidence is not None:
            confidence = 1 - (1 - settings.confidence) / len(tails[0])  # a union bound over the tails
            tails = [[replace(scores, confidence=confidence) for scores in target_tails] for target_tails in tails]
        residuals = None
        if data.class_count is None and weights is None:
            residuals = [
                SortedScores.build(errors, categories, category_count) for errors in data.statistics["errors"].T
            ]
        return SplitCalibration(settings, data.summary, encoder, tails, residuals)


def compute_calibration_weights(settings: RuleSettings, metadata: RowMetadata, row_count: int) -> np.ndarray | None:
    weights = metadata.weights
    if settings.decay is not None:
        recency = settings.decay ** np.arange(row_count, 0, -1)
        weights = recency if weights is None else recency * weights
    if weights is not None and not weights.any():
        raise ValueError("likelihood_ratio is 0 for every calibration row.")
    return weights
