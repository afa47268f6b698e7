"""Boosting with oblivious trees: all nodes of a level have the same split, so a leaf index is a bit string.

`codes` is `(features, rows)`, with bin indices from 0 to 255. A bit is 1 if the code exceeds the threshold.
"""

import numpy as np

from conformalize.kernels.compiler import kernel

# Trees are additive under HUBER, and multiply a positive prediction under GAMMA and QUANTILE.
HUBER, GAMMA, QUANTILE = 0, 1, 2

_CANDIDATE_THRESHOLDS = 32  # evenly spaced among a feature's 255, with a random offset
_FIXED_POINT_SCALE = 256  # a gradient and a weight are packed into one integer, and summed in one addition
_MIN_BIN_SIZE = 5  # from the edges between all consecutive values, a saved file would reveal the values


@kernel
def compute_bin_edges(sorted_columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of sorted values, up to 255 edges of equal-frequency bins, and the number of bins."""
    n_features, row_count = sorted_columns.shape
    edges, n_bins = np.zeros((n_features, 255)), np.ones(n_features, np.int64)
    for j in range(n_features):
        values, bin_start = sorted_columns[j], 0
        boundaries = np.flatnonzero(values[1:] > values[:-1]) + 1
        for i in boundaries:
            bin_size = i - bin_start
            if bin_size >= _MIN_BIN_SIZE and (len(boundaries) <= 255 or bin_size * 255 >= row_count):
                edges[j, n_bins[j] - 1] = values[i - 1] / 2 + values[i] / 2
                n_bins[j] += 1
                bin_start = int(i)
    return edges, n_bins


@kernel
def compute_bin_codes(matrix: np.ndarray, edges: np.ndarray, n_bins: np.ndarray) -> np.ndarray:
    """For each value of a `(rows, features)` matrix, the count of its feature's edges below it."""
    row_count, n_features = matrix.shape
    codes = np.empty((n_features, row_count), np.uint8)
    values, indices = np.empty(64), np.empty(64, np.uint64)
    for start in range(0, row_count, 64):  # batches keep both the reads and the writes in cache
        count = min(64, row_count - start)
        for j in range(n_features):
            for i in range(count):
                values[i], indices[i] = matrix[start + i, j], 0
            remaining = n_bins[j] - 1
            while remaining > 0:  # the binary searches of a batch run in lockstep, without branches
                half = np.uint64(max(remaining >> 1, 1))
                for i in range(count):
                    indices[i] += half * np.uint64(edges[j, indices[i] + half - np.uint64(1)] < values[i])
                remaining -= np.int64(half)
            for i in range(count):
                codes[j, start + i] = indices[i]
    return codes


@kernel
def score_thresholds(
    bins: np.ndarray, leaves: np.ndarray, packed: np.ndarray, penalty: float, histogram: np.ndarray, scores: np.ndarray
) -> None:
    """For a threshold after each bin, the sum over all child nodes of gradient^2 / (weight + penalty).

    `packed` holds a gradient in its upper 32 bits and a weight in the lower. `histogram` is a leaves x bins buffer.
    """
    bin_count, l2_penalty = len(scores), np.float32(penalty)
    histogram[:] = 0
    for i in range(len(bins)):
        histogram[np.uint64(leaves[i] * bin_count + bins[i])] += packed[i]
    scores[:] = 0
    for start in range(0, len(histogram), bin_count):
        cumulative, total = histogram[start : start + bin_count], 0
        for b in range(bin_count):
            total += cumulative[b]
            cumulative[b] = total
        if total == 0:
            continue
        for b in range(bin_count):
            remainder = total - cumulative[b]
            left, right = np.float32(np.int32(cumulative[b] >> 32)), np.float32(np.int32(remainder >> 32))
            left_weight, right_weight = np.float32(np.int32(cumulative[b])), np.float32(np.int32(remainder))
            scores[b] += left * left / (left_weight + l2_penalty) + right * right / (right_weight + l2_penalty)


@kernel
def _update_leaf_indices(leaves: np.ndarray, codes: np.ndarray, threshold: np.uint8) -> None:
    for i in range(len(leaves)):
        leaves[i] = 2 * leaves[i] + (codes[i] > threshold)


@kernel
def _find_best_split(
    codes: np.ndarray,
    n_bins: np.ndarray,
    candidates: np.ndarray,
    start: int,
    leaves: np.ndarray,
    n_leaves: int,
    packed: np.ndarray,
    penalty: float,
    generator: np.random.Generator,
) -> tuple[int, int, float]:
    """The feature, threshold and gain of the best split, over `len(packed)` rows from `start`."""
    bins = np.empty(len(packed), np.uint8)
    histogram, scores = (
        np.empty(n_leaves * (_CANDIDATE_THRESHOLDS + 1), np.int64),
        np.empty(_CANDIDATE_THRESHOLDS + 1, np.float32),
    )
    best_gain, split = -np.inf, (0, 255, 0.0)
    for index, feature in enumerate(candidates):
        if index and feature == candidates[index - 1]:
            continue
        shift = 0
        while (n_bins[feature] - 1) >> shift >= _CANDIDATE_THRESHOLDS:
            shift += 1
        offset = int(generator.random() * (1 << shift))
        bin_count = ((n_bins[feature] - 1 + offset) >> shift) + 1
        column = codes[feature, start:]
        for i in range(len(bins)):
            bins[i] = (np.uint16(column[i]) + np.uint16(offset)) >> np.uint16(shift)
        score_thresholds(
            bins,
            leaves[start:],
            packed,
            penalty * _FIXED_POINT_SCALE,
            histogram[: n_leaves * bin_count],
            scores[:bin_count],
        )
        for b in range(bin_count - 1):
            gain = (scores[b] - scores[bin_count - 1]) / _FIXED_POINT_SCALE
            noisy_gain = gain + np.sqrt(n_leaves) * generator.random()  # breaks near-ties at random
            if noisy_gain > best_gain:
                best_gain, split = noisy_gain, (feature, ((b + 1) << shift) - offset - 1, gain)
    return split


@kernel
def grow_trees(
    codes: np.ndarray,
    n_bins: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    predictions: np.ndarray,
    gains: np.ndarray,
    loss: int,
    learning_rate: float,
    loss_parameter: float,
    penalty: float,
    subsample_size: int,
    candidate_count: int,
    generator: np.random.Generator,
    features: np.ndarray,
    thresholds: np.ndarray,
    leaf_values: np.ndarray,
) -> None:
    """Fill `features`, `thresholds` and `leaf_values` with new trees; update `predictions` and `gains`.

    The first `len(weights)` rows are training rows; the others are only predicted. Splits are searched on
    `subsample_size` rows. `loss_parameter` is the bound at which residuals are clipped, or for QUANTILE the upper
    tail probability.
    """
    row_count, subsample_size = len(weights), min(subsample_size, len(weights))
    if row_count == 0:
        return
    gradients, packed, leaves = (
        np.empty(row_count),
        np.empty(subsample_size, np.int64),
        np.empty(len(predictions), np.uint8),
    )
    sampling_weights = np.sqrt(gains)  # features with high gain are sampled more often
    feature_cdf = np.cumsum(sampling_weights + 0.3 * sampling_weights.mean() + 1e-30)
    candidates = np.empty(candidate_count, np.int64)
    is_multiplicative = loss != HUBER
    for tree in range(len(features)):
        if loss == QUANTILE:
            for i in range(row_count):
                gradients[i] = weights[i] * ((targets[i] > predictions[i]) - loss_parameter) / np.sqrt(loss_parameter)
        else:
            for i in range(row_count):
                residual = targets[i] / predictions[i] - 1 if is_multiplicative else targets[i] - predictions[i]
                gradients[i] = weights[i] * min(max(residual, -loss_parameter), loss_parameter)
        start = min(max(int(generator.random() * row_count) - subsample_size // 2, 0), row_count - subsample_size)
        variance = np.mean(gradients[start : start + subsample_size] ** 2) + 1e-30
        gradient_scale = _FIXED_POINT_SCALE / np.sqrt(variance)
        for i in range(subsample_size):
            packed[i] = (np.int64(gradients[start + i] * gradient_scale) << 32) + np.int64(
                weights[start + i] * _FIXED_POINT_SCALE
            )

        leaves[:] = 0
        for level in range(features.shape[1]):
            uniform_variate = generator.random()
            for k in range(candidate_count):  # ascending, so that duplicates are adjacent
                candidates[k] = np.searchsorted(feature_cdf, feature_cdf[-1] * (k + uniform_variate) / candidate_count)
                uniform_variate = generator.random()
            feature, threshold, gain = _find_best_split(
                codes, n_bins, candidates, start, leaves, 1 << level, packed, penalty, generator
            )
            features[tree, level], thresholds[tree, level] = feature, threshold
            gains[feature] += max(gain - (1 << level), 0) * variance  # the expected gain of noise is 1 for each leaf
            _update_leaf_indices(leaves, codes[feature], thresholds[tree, level])

        gradient_sums, weight_sums = np.zeros(leaf_values.shape[1]), np.full(leaf_values.shape[1], penalty)
        for i in range(row_count):
            gradient_sums[leaves[i]] += gradients[i]
            weight_sums[leaves[i]] += weights[i]
        leaf_values[tree] = learning_rate * gradient_sums / weight_sums
        updates = np.exp(leaf_values[tree]) if is_multiplicative else leaf_values[tree]
        for i in range(len(predictions)):
            predictions[i] = (
                predictions[i] * updates[leaves[i]] if is_multiplicative else predictions[i] + updates[leaves[i]]
            )


@kernel
def sum_leaf_values(
    codes: np.ndarray, features: np.ndarray, thresholds: np.ndarray, leaf_values: np.ndarray
) -> np.ndarray:
    totals, leaves = np.zeros(codes.shape[1]), np.empty(codes.shape[1], np.uint8)
    for tree in range(len(features)):
        leaves[:] = 0
        for level in range(features.shape[1]):
            _update_leaf_indices(leaves, codes[features[tree, level]], thresholds[tree, level])
        for i in range(len(totals)):
            totals[i] += leaf_values[tree, leaves[i]]
    return totals
