"""The loops of the monitor's `features` channel."""

import numpy as np

from conformalize.kernels.compiler import kernel


@kernel
def find_numeric_bins(values: np.ndarray, edges: np.ndarray, null_bin: int) -> np.ndarray:
    """The number of edges under each value, with `null_bin` reserved for NaN. There are 255 edges."""
    bins = np.empty(len(values), dtype=np.uint8)
    for row in range(len(values)):
        value, edge_count = values[row], np.uint64(0)
        for step in (128, 64, 32, 16, 8, 4, 2, 1):  # a branchless binary search
            edge_count += np.uint64(step) * np.uint64(edges[edge_count + np.uint64(step - 1)] < value)
        bins[row] = null_bin if np.isnan(value) else np.int64(edge_count) + (np.int64(edge_count) >= null_bin)
    return bins


@kernel
def compute_row_novelty(
    bins: np.ndarray,
    surprisals: np.ndarray,
    normal_scores: np.ndarray,
    axes: np.ndarray,
    axis_precisions: np.ndarray,
    residual_precision: float,
) -> np.ndarray:
    """Each row's maximum surprisal plus its Mahalanobis distance, on a scale on which the two vary about equally.

    `bins` and `surprisals` have the columns first and then the pairs. This is not a matrix product because the last
    bits of one depend on the size of the batch.
    """
    column_count, axis_count = axes.shape
    novelty = np.empty(bins.shape[1])
    projections = np.empty(axis_count)
    for row in range(len(novelty)):
        max_surprisal = squared_distance = 0.0
        for stream in range(len(bins)):
            max_surprisal = max(max_surprisal, surprisals[stream, bins[stream, row]])
        projections[:] = 0.0
        for column in range(column_count):
            z = normal_scores[column, bins[column, row]]
            squared_distance += z * z * residual_precision
            for axis in range(axis_count):
                projections[axis] += z * axes[column, axis]
        for axis in range(axis_count):
            squared_distance += projections[axis] ** 2 * (axis_precisions[axis] - residual_precision)
        novelty[row] = max_surprisal + np.sqrt(2 * max(squared_distance, 0.0)) - np.sqrt(2 * column_count)
    return novelty
