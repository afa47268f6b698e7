"""The minmax rule: the union of all out-of-fold models' intervals (Barber, Candès, Ramdas, Tibshirani 2021)."""

import numpy as np

from conformalize.data.persistence import storable
from conformalize.rules.base import CalibrationData, CalibrationRule
from conformalize.rules.selection import iter_cache_batches
from conformalize.rules.settings import RuleSettings
from conformalize.rules.sorted_scores import SortedScores
from conformalize.rules.thresholds import BoundQuery, ThresholdCalibration, fit_categories, get_tail_scores


@storable("minmax_calibration", "settings summary encoder tails")
class MinmaxCalibration(ThresholdCalibration[SortedScores]):
    def _compute_bound(self, query: BoundQuery) -> np.ndarray:
        predictions, ensemble = query.predictions, query.predictions.ensemble
        models = np.arange(len(ensemble.predictors if ensemble.weights is None else ensemble.weights))
        selector, thresholds = predictions.make_selector(models), np.broadcast_to(query.thresholds, len(predictions))
        widest = np.empty(len(predictions))
        for rows in iter_cache_batches(len(predictions), len(models)):
            bounds = predictions.compute_signed_bounds(rows, models, selector, thresholds[rows, None], query.side)
            widest[rows] = bounds.max(axis=1)
        return predictions.restore_bounds(widest, query.side)


class MinmaxRule(CalibrationRule):
    def fit(self, settings: RuleSettings, data: CalibrationData) -> MinmaxCalibration:
        encoder, categories, category_count = fit_categories(settings, data)
        tails = [
            [SortedScores.build(scores, categories, category_count) for scores in target_scores]
            for target_scores in get_tail_scores(settings, data.statistics)
        ]
        return MinmaxCalibration(settings, data.summary, encoder, tails)
