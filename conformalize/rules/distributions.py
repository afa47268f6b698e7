"""Conformal predictive distributions (Vovk, Shen, Manokhin, Xie 2019): residuals, shifted and scaled to each row."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np

from conformalize.data.containers import iter_batches
from conformalize.kernels.hashing import generate_uniforms
from conformalize.kernels.searching import cumulative_sum_by_category
from conformalize.models.target_transform import TargetTransform
from conformalize.rules.predictions import TargetPredictions
from conformalize.rules.sorted_scores import CategoryIndices, SortedScores


def compute_sample_crps(y: np.ndarray, sorted_samples: np.ndarray) -> np.ndarray:
    """Each row's CRPS against its own sorted, equally likely values."""
    count = sorted_samples.shape[1]
    errors = sorted_samples - y[:, None]
    return np.asarray(np.abs(errors).mean(axis=1) - errors @ (2 * np.arange(count) + 1 - count) / count**2)


@dataclass(frozen=True)
class PredictiveDistributions:
    """One for each row of a batch: `location + scale * residual`, over the residuals of the row's category."""

    residuals: SortedScores
    categories: CategoryIndices
    location: np.ndarray
    scale: np.ndarray | float
    transform: TargetTransform | None

    @classmethod
    def from_predictions(
        cls, residuals: SortedScores, categories: CategoryIndices, predictions: TargetPredictions
    ) -> Self:
        ensemble = predictions.ensemble
        location, scale = predictions.score.compute_location_scale(ensemble.average_outputs(predictions.base_outputs))
        return cls(residuals, categories, location, scale, ensemble.predictors[0].target_transform)

    def compute_quantile(self, level: Fraction) -> np.ndarray:
        """Rounded away from the median, so that a pair of quantiles is a valid interval."""
        outer_level = max(level, 1 - level)
        ranks = self.residuals.compute_ranks(outer_level)
        if level != outer_level:
            ranks = self.residuals.counts + 1 - ranks
        residuals = self.residuals.select_ranks(ranks)[self.categories]
        if np.isinf(residuals).any():
            self.residuals.warn_unbounded(outer_level, self.categories, "infinite quantiles")
        return self._invert_transform(self.location + self.scale * residuals)

    def compute_cdf(self, y: np.ndarray, row_hashes: np.ndarray, seed: int) -> np.ndarray:
        """A uniform variate breaks ties, so that the value at the true y is exactly uniform."""
        standardized = self._standardize(y)
        below = self.residuals.compute_weight_below(standardized, self.categories)
        ties = self.residuals.compute_weight_below(np.nextafter(standardized, np.inf), self.categories) - below
        keys = row_hashes.copy()
        keys[ties > 0] += _count_earlier_copies(keys[ties > 0])  # duplicate rows need independent variates
        total = self.residuals.compute_total_weight(self.categories)
        return np.asarray((below + generate_uniforms(seed, keys) * (ties + 1)) / total)

    def compute_crps(self, y: np.ndarray) -> np.ndarray:
        """Exact, with each residual equally likely. Infinite for a category without calibration rows."""
        if self.transform is not None:
            return self._compute_transformed_crps(y)
        scores, offsets, counts = self.residuals.scores, self.residuals.offsets, self.residuals.counts
        ranks = np.arange(len(scores)) - np.repeat(offsets[:-1], counts)
        sums = np.append(cumulative_sum_by_category(scores, offsets), 0.0)
        pair_weights = 2 * ranks + 1 - np.repeat(counts, counts)
        pair_sums = np.append(cumulative_sum_by_category(scores * pair_weights, offsets), 0.0)
        standardized, count, last = self._standardize(y), counts[self.categories], offsets[1:][self.categories] - 1
        below = self.residuals.compute_weight_below(standardized, self.categories)
        sum_below = np.where(below > 0, sums[last - count + below], 0.0)
        distance = standardized * (2 * below - count) + sums[last] - 2 * sum_below
        divisor = np.maximum(count, 1)
        return np.where(count > 0, self.scale * (distance / divisor - pair_sums[last] / divisor**2), np.inf)

    def _compute_transformed_crps(self, y: np.ndarray) -> np.ndarray:
        # The inverse transform gives each row's distribution another shape, so every value is evaluated.
        crps, scale = np.full(len(y), np.inf), np.broadcast_to(self.scale, len(y))
        categories = np.broadcast_to(self.categories, len(y))
        for category in np.unique(categories[self.residuals.counts[categories] > 0]):
            category_rows = np.flatnonzero(categories == category)
            residuals = self.residuals.scores[self.residuals.get_slice(category)]
            for batch in iter_batches(len(category_rows), 2**18 // len(residuals)):
                rows = category_rows[batch]
                samples = self._invert_transform(self.location[rows, None] + scale[rows, None] * residuals)
                crps[rows] = compute_sample_crps(y[rows], samples)
        return crps

    def _invert_transform(self, values: np.ndarray) -> np.ndarray:
        return values if self.transform is None else self.transform.inverse(values)

    def _standardize(self, y: np.ndarray) -> np.ndarray:
        if self.transform is not None:  # a y outside the transform's domain lies beyond every residual
            transformed = self.transform.forward(y)
            y = np.where(np.isnan(transformed), np.where(y > 0, np.inf, -np.inf), transformed)
        return np.asarray((y - self.location) / self.scale)


def _count_earlier_copies(keys: np.ndarray) -> np.ndarray:
    order = np.argsort(keys, kind="stable")
    counts = np.empty(len(keys), np.uint64)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts
