"""Calibration scores, sorted within each category, with optional weights."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np

from conformalize.data.errors import warn
from conformalize.data.persistence import storable
from conformalize.data.ranks import compute_min_rows, compute_rank, compute_tolerance_rank, select_threshold
from conformalize.kernels.searching import count_below, cumulative_sum_by_category

# A sum of weights that equals its target in exact arithmetic may round to just below it.
_WEIGHT_TOLERANCE = 1e-12

type CategoryIndices = np.ndarray | int


@storable("sorted_scores", "scores offsets model_indices cumulative_weights weight_unit confidence")
@dataclass(frozen=True)
class SortedScores:
    """A category is a Mondrian category, or one fold's part of it."""

    scores: np.ndarray
    offsets: np.ndarray  # category c is scores[offsets[c]:offsets[c + 1]]
    model_indices: np.ndarray | None = None  # the out-of-fold model of each score
    cumulative_weights: np.ndarray | None = None  # within each category, in units of `weight_unit`
    weight_unit: float = 1.0
    confidence: float | None = None  # with which a threshold reaches its level, for scores without weights

    @classmethod
    def build(
        cls,
        scores: np.ndarray,
        categories: CategoryIndices = 0,
        category_count: int = 1,
        model_indices: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> Self:
        if category_count == 1 and model_indices is None and weights is None:
            return cls(np.sort(scores), np.array([0, len(scores)]))
        # A stable sort of a small integer type is a radix sort.
        codes = np.broadcast_to(categories, len(scores)).astype(np.min_scalar_type(category_count))
        order = np.argsort(scores)
        order = order[np.argsort(codes[order], kind="stable")]
        offsets = np.concatenate([[0], np.cumsum(np.bincount(codes, minlength=category_count))])
        sorted_indices = None if model_indices is None else model_indices[order]
        if weights is None:
            return cls(scores[order], offsets, sorted_indices)
        unit = float(weights.max())  # equal weights become exactly 1
        cumulative_weights = cumulative_sum_by_category(weights[order] / unit, offsets)
        return cls(scores[order], offsets, sorted_indices, cumulative_weights, unit)

    @property
    def counts(self) -> np.ndarray:
        return np.asarray(self.offsets[1:] - self.offsets[:-1])

    def get_slice(self, category: int) -> slice:
        return slice(self.offsets[category], self.offsets[category + 1])

    def compute_ranks(self, level: Fraction) -> np.ndarray:
        """The conformal rank in each category. It exceeds the count where the rows are too few for the level."""
        if self.confidence is not None:
            counts, indices = np.unique(self.counts, return_inverse=True)
            return np.array([compute_tolerance_rank(count, level, self.confidence) for count in counts.tolist()])[
                indices
            ]
        exact_dtype = np.int64 if level.denominator < 2**20 else object  # the product must not overflow
        return compute_rank(self.counts.astype(exact_dtype), level).astype(np.int64)

    def select_ranks(self, ranks: np.ndarray, categories: CategoryIndices | slice = slice(None)) -> np.ndarray:
        """The rank-th smallest score of each category. A rank out of range gives infinity, and is never clamped."""
        indices = self.offsets[:-1][categories] + ranks - 1
        is_in_range = (ranks >= 1) & (ranks <= self.counts[categories])
        return np.where(is_in_range, self.scores.take(indices, mode="clip"), np.where(ranks < 1, -np.inf, np.inf))

    def compute_thresholds(
        self, level: Fraction, categories: CategoryIndices = 0, weights: np.ndarray | None = None
    ) -> np.ndarray | float:
        """The threshold of each test row, given its category and, for weighted scores, its weight."""
        if self.cumulative_weights is not None:
            targets = float(level) * (1 - _WEIGHT_TOLERANCE) * self.compute_total_weight(categories, weights)
            ranks = self._count_below(self.cumulative_weights, categories, targets) + 1
            return np.where(targets > 0, self.select_ranks(ranks, categories), np.inf)
        if len(self.offsets) == 2:  # the common case, without array overhead
            return select_threshold(self.scores, level, self.confidence)
        return self.select_ranks(self.compute_ranks(level)).take(categories)

    def compute_total_weight(self, categories: CategoryIndices = 0, weights: np.ndarray | None = None) -> np.ndarray:
        """The weight of a category together with the test row: n + 1 without weights."""
        test_weights = 1.0 if weights is None else weights / self.weight_unit
        return np.asarray(self._sum_first_weights(self.counts[categories], categories) + test_weights)

    def compute_weight_below(self, values: np.ndarray, categories: CategoryIndices = 0) -> np.ndarray:
        """The weight, or without weights the number, of a category's scores that are strictly below each value."""
        return self._sum_first_weights(self._count_below(self.scores, categories, values), categories)

    def _sum_first_weights(self, counts: np.ndarray, categories: CategoryIndices) -> np.ndarray:
        if self.cumulative_weights is None:
            return counts
        return np.where(counts > 0, self.cumulative_weights[self.offsets[categories] + counts - 1], 0.0)

    def _count_below(self, sorted_values: np.ndarray, categories: CategoryIndices, values: np.ndarray) -> np.ndarray:
        query_categories, queries = np.broadcast_arrays(categories, values)
        counts = count_below(sorted_values, self.offsets, query_categories.flatten(), queries.flatten())
        return counts.reshape(queries.shape)

    def warn_unbounded(self, level: Fraction, categories: CategoryIndices, result: str) -> None:
        """Report the cause of infinite thresholds. `result` describes what the affected rows get."""
        row_count, min_rows = int(np.min(self.counts[categories])), compute_min_rows(level, self.confidence)
        subject = "this coverage" if self.confidence is None else "this coverage at this confidence"
        requirement = f"and {subject} needs at least {min_rows} rows"
        if row_count == 0:
            cause = f"a Mondrian category was never seen in calibration, {requirement}"
        elif row_count < min_rows:
            scope = " in a category" if len(self.counts) > 1 else ""
            cause = f"there are {row_count} calibration rows{scope}, {requirement}"
        elif self.cumulative_weights is not None:
            cause = "their own weight is too large relative to that of the calibration rows"
        else:
            cause = "too many calibration rows have a label that the model has never seen, or an error scale of 0"
        warn(f"Some rows get {result}: {cause}.")
