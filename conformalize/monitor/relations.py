"""Dependence between the columns of the reference: nonlinear in pairs, and linear among all."""

from collections.abc import Sequence

import numpy as np
from sklearn.utils.extmath import randomized_svd

from conformalize.data.containers import iter_batches
from conformalize.data.persistence import storable
from conformalize.kernels.novelty import compute_row_novelty
from conformalize.monitor.column_binning import COLUMN_BIN_COUNT, ColumnBinning

SEARCH_ROWS = 2_000
SEARCH_GROUPS = 4
MAX_AXES = 32


def _look_up_bins(tables: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Map each column's bins through that column's table."""
    return np.take_along_axis(tables, bins, axis=1)


@storable("column_pairs", "column_indices group_count groups ranks surprisals")
class ColumnPairs:
    """Each column with the one it depends on most, if any. A pair's bins run from usual combinations to unusual."""

    def __init__(self, columns: Sequence[ColumnBinning], bins: np.ndarray) -> None:
        row_count = bins.shape[1]
        self.column_indices = _find_dependent_pairs(columns, bins[:, :SEARCH_ROWS])
        self.group_count = int(np.clip(np.sqrt(row_count / 6), 3, 16))
        self.groups = np.array([column.compute_groups(self.group_count) for column in columns])
        self.ranks = np.zeros((len(self.column_indices), COLUMN_BIN_COUNT), dtype=np.uint8)
        self.surprisals = np.zeros((len(self.column_indices), COLUMN_BIN_COUNT))
        for pair in range(len(self.column_indices)):
            counts = np.bincount(self._find_combinations(pair, bins), minlength=self.group_count**2)
            table = counts.reshape(self.group_count, self.group_count)
            expected_counts = np.outer(table.sum(axis=1), table.sum(axis=0)).ravel() / row_count
            order = np.argsort((expected_counts + 0.5) / (counts + 0.5), kind="stable")
            self.ranks[pair, order] = np.arange(len(order))
            self.surprisals[pair, : len(order)] = -np.log(
                (np.cumsum(counts[order][::-1])[::-1] + 0.5) / (row_count + 0.5)
            )

    def _find_combinations(self, pair: int, bins: np.ndarray) -> np.ndarray:
        first, second = self.column_indices[pair]
        offsets = self.groups[first].take(bins[first]) * np.uint8(self.group_count)
        return np.asarray(offsets + self.groups[second].take(bins[second]))

    def append_pair_bins(self, bins: np.ndarray) -> np.ndarray:
        """The columns' bins, followed by the pairs'."""
        return np.vstack(
            [bins, *(ranks.take(self._find_combinations(pair, bins)) for pair, ranks in enumerate(self.ranks))]
        )


def _find_dependent_pairs(columns: Sequence[ColumnBinning], bins: np.ndarray) -> np.ndarray:
    """Chi-squared statistics for all pairs come from products of the standardised indicators of coarse groups."""
    column_count, row_count = bins.shape
    groups = _look_up_bins(np.array([column.compute_groups(SEARCH_GROUPS) for column in columns]), bins)
    indicators = (groups[:, None, :] == np.arange(SEARCH_GROUPS)[:, None]).reshape(-1, row_count).astype(np.float32)
    frequencies = indicators.mean(axis=1, keepdims=True)
    indicators -= frequencies
    indicators /= np.sqrt(np.maximum(frequencies, 1 / row_count))
    # Significant after selecting the best pair, and no weaker than a correlation of about 0.25.
    min_chi_squared = max(25 + 4 * np.log(column_count), 0.05 * row_count)
    pairs = set()
    for batch in iter_batches(column_count, 250):
        products = indicators[batch.start * SEARCH_GROUPS : batch.stop * SEARCH_GROUPS] @ indicators.T
        chi_squared = (
            np.square(products).reshape(-1, SEARCH_GROUPS, column_count, SEARCH_GROUPS).sum(axis=(1, 3)) / row_count
        )
        for column, statistics in enumerate(chi_squared, batch.start):
            statistics[column] = 0
            partner = int(statistics.argmax())
            if statistics[partner] > min_chi_squared:
                pairs.add((min(column, partner), max(column, partner)))
    return np.array(sorted(pairs), dtype=np.int64).reshape(-1, 2)


@storable("row_novelty", "surprisals normal_scores axes axis_precisions residual_precision reference_contributions")
class RowNovelty:
    """A row score: the largest surprisal of a value or pair, plus the Mahalanobis distance of the normal scores.

    The covariance has up to 32 principal axes and one variance for all other directions, so a row costs time in
    proportion to the number of columns.
    """

    def __init__(self, columns: Sequence[ColumnBinning], pairs: ColumnPairs, bins: np.ndarray) -> None:
        column_count, row_count = bins.shape
        self.surprisals = np.vstack([*(column.surprisals for column in columns), pairs.surprisals])
        self.normal_scores = np.array(
            [binning.normal_scores - binning.normal_scores @ binning.frequencies for binning in columns]
        )
        z = _look_up_bins(self.normal_scores, bins)
        if column_count > MAX_AXES:
            axes, singular_values, _ = randomized_svd(z, min(MAX_AXES, row_count), random_state=0)
        else:
            axes, singular_values, _ = np.linalg.svd(z, full_matrices=False)
        self.axes = np.ascontiguousarray(axes)
        variances = singular_values**2 / row_count
        residual_variance = max(np.vdot(z, z) / row_count - variances.sum(), 0) / max(column_count - len(variances), 1)
        floor = 0.01 + 0.2 * min(column_count / row_count, 1)  # small variances are underestimated when rows are few
        self.axis_precisions, self.residual_precision = 1 / (variances + floor), float(1 / (residual_variance + floor))
        self.reference_contributions = self._compute_contributions(bins[:, :SEARCH_ROWS])

    def compute_scores(self, bins_with_pairs: np.ndarray) -> np.ndarray:
        return compute_row_novelty(
            bins_with_pairs,
            self.surprisals,
            self.normal_scores,
            self.axes,
            self.axis_precisions,
            self.residual_precision,
        )

    def compute_excess_contributions(self, bins: np.ndarray) -> np.ndarray:
        """Return each column's contribution to the novelty of these rows, minus that in the reference."""
        return np.asarray(self._compute_contributions(bins) - self.reference_contributions)

    def _compute_contributions(self, bins: np.ndarray) -> np.ndarray:
        z = _look_up_bins(self.normal_scores, bins)
        scaled_axes = self.axes * (self.axis_precisions - self.residual_precision)
        # A row of the precision matrix gives that column's residual, given all the others.
        residuals = scaled_axes @ (self.axes.T @ z) + self.residual_precision * z
        diagonal = (scaled_axes * self.axes).sum(axis=1) + self.residual_precision
        mean_surprisals = _look_up_bins(self.surprisals[: len(bins)], bins).mean(axis=1)
        return np.asarray(mean_surprisals + (residuals**2).mean(axis=1) / diagonal / 2)
