"""The coverage that is reachable when some labels are outside `classes_`, since no set contains those."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np
import polars as pl
from scipy.special import betaincinv

from conformalize.data.categories import CategoryEncoder
from conformalize.data.persistence import storable
from conformalize.data.ranks import compute_tolerance_rank

_SIGNIFICANCE = 0.01


@storable("unseen_labels", "category_fractions effective_sizes unseen_fractions")
@dataclass(frozen=True)
class UnseenLabels:
    """Weighted statistics of each Mondrian category that has such labels, or of all rows as one category."""

    category_fractions: np.ndarray  # of all rows
    effective_sizes: np.ndarray
    unseen_fractions: np.ndarray  # of the category's rows

    @classmethod
    def fit(
        cls, is_unseen: np.ndarray, keys: pl.DataFrame | None, weights: np.ndarray | None, groups: np.ndarray | None
    ) -> Self | None:
        """None if no row with a positive weight has such a label."""
        if not is_unseen.any():
            return None
        categories = np.zeros(len(is_unseen), np.int64)
        if keys is not None:
            categories = CategoryEncoder.fit(keys).encode(keys).astype(np.int64)
        weights = np.ones(len(is_unseen)) if weights is None else weights / weights.max()
        totals, unseen = np.bincount(categories, weights), np.bincount(categories, weights * is_unseen)
        if groups is not None:  # the rows of a group in one category count as one observation
            pairs, pair_indices = np.unique(groups.astype(np.int64) * len(totals) + categories, return_inverse=True)
            categories, weights = pairs % len(totals), np.bincount(pair_indices, weights)
        squares = np.bincount(categories, weights**2)
        indices = np.flatnonzero((unseen > 0) & (squares > 0))
        if not len(indices):
            return None
        affected = totals[indices]
        return cls(affected / totals.sum(), affected**2 / squares[indices], unseen[indices] / affected)

    @property
    def overall_fraction(self) -> float:
        return float(self.category_fractions @ self.unseen_fractions)

    def compute_reachable_levels(self, level: Fraction, confidence: float | None) -> np.ndarray:
        """For each category, `level`, or a lower confidence bound on the fraction of labels in `classes_`."""
        levels = np.full(len(self.effective_sizes), float(level))
        significance = _SIGNIFICANCE if confidence is None else min(_SIGNIFICANCE, 1 - confidence)
        for index, size in enumerate(self.effective_sizes.round().astype(int).tolist()):
            seen_count = size * (1 - self.unseen_fractions[index])
            if compute_tolerance_rank(size, level, confidence) > seen_count + 1e-6:
                bound = betaincinv(max(seen_count, 1e-9), size - seen_count + 1, significance)
                levels[index] = min(float(level), math.floor(1000 * bound) / 1000)
        return levels
