"""Searches in scores that are sorted within categories. Category c is `scores[offsets[c]:offsets[c + 1]]`."""

import numpy as np

from conformalize.kernels.compiler import kernel

_INTERLEAVED_SEARCHES = 64


@kernel
def _bisect_once(sorted_values: np.ndarray, base: int, size: int, value: float) -> tuple[int, int]:
    """One step of a binary search, without a branch on the data, which the processor could not predict."""
    half = size >> 1
    return base + half * (sorted_values[np.uint64(max(base + half - 1, 0))] < value), size - half


@kernel
def count_in_range(sorted_values: np.ndarray, start: int, stop: int, value: float) -> int:
    base, size = start, stop - start
    while size > 1:
        base, size = _bisect_once(sorted_values, base, size, value)
    return base - start + (size > 0 and sorted_values[base] < value)


@kernel
def count_below(scores: np.ndarray, offsets: np.ndarray, categories: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each value, how many entries of its category are strictly smaller."""
    counts, sizes = np.empty(len(values), np.int64), np.empty(_INTERLEAVED_SEARCHES, np.int64)
    for start in range(0, len(values), _INTERLEAVED_SEARCHES):
        # Each step of a search depends on the previous load, so several searches are interleaved.
        bases, queries, batch_categories = (
            counts[start:],
            values[start:],
            categories[start : start + _INTERLEAVED_SEARCHES],
        )
        max_size = 0
        for i, category in enumerate(batch_categories):
            bases[i], sizes[i] = offsets[category], offsets[category + 1] - offsets[category]
            max_size = max(max_size, sizes[i])
        while max_size > 1:
            for i in range(len(batch_categories)):
                bases[i], sizes[i] = _bisect_once(scores, bases[i], sizes[i], queries[i])
            max_size -= max_size >> 1
        for i, category in enumerate(batch_categories):
            bases[i] += count_in_range(scores, bases[i], bases[i] + sizes[i], queries[i]) - offsets[category]
    return counts


@kernel
def cumulative_sum_by_category(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Running sums that restart in each category, so that large sums do not reduce the precision of small ones."""
    sums = np.empty(len(values))
    for category in range(len(offsets) - 1):
        total = 0.0
        for i in range(offsets[category], offsets[category + 1]):
            total += values[i]
            sums[i] = total
    return sums


@kernel
def select_across_folds(
    scores: np.ndarray,
    offsets: np.ndarray,
    categories: np.ndarray,
    order: np.ndarray,
    depths: np.ndarray,
    anchors: np.ndarray,
    scales: np.ndarray,
) -> np.ndarray:
    """For each row, the depth-th largest of `anchors[row, fold] + scales[row, fold] * score` over all folds' scores.

    `offsets` has a range for each fold of each category, and `order` sorts the rows by category.
    A depth below 1 gives infinity.
    """
    row_count, fold_count = anchors.shape
    selected, start = np.empty(row_count), 0
    while start < row_count:
        category, stop = categories[order[start]], start + 1
        while stop < min(start + _INTERLEAVED_SEARCHES, row_count) and categories[order[stop]] == category:
            stop += 1
        rows, category_offsets = order[start:stop], offsets[category * fold_count :]
        _select_interleaved(scores, category_offsets, depths[category], anchors, scales, rows, selected)
        start = stop
    return selected


@kernel
def _select_interleaved(
    scores: np.ndarray,
    offsets: np.ndarray,
    depth: int,
    anchors: np.ndarray,
    scales: np.ndarray,
    rows: np.ndarray,
    selected: np.ndarray,
) -> None:
    """Fill `selected` for a few rows of one category, interleaving their iterations.

    An iteration probes every fold's list at the same distance from its end. In the list with the largest probe, all
    skipped entries are above the result and are dropped. That takes about folds * log(depth) iterations.
    """
    fold_count, count = anchors.shape[1], len(rows)
    ends, coefficients = np.empty((fold_count, count), np.int64), np.empty((2, fold_count, count))
    for fold in range(fold_count):
        for i, row in enumerate(rows):
            ends[fold, i] = offsets[fold + 1]
            coefficients[0, fold, i], coefficients[1, fold, i] = anchors[row, fold], scales[row, fold]
    largest, best_folds, probed = np.full(count, np.inf), np.zeros(count, np.int64), np.empty(count)
    while depth > 0:
        step = max(depth - 2, 0) // fold_count + 1
        largest[:] = -np.inf
        for fold in range(fold_count):
            first = offsets[fold]
            for i in range(count):  # a loop of its own, so that the next compiles to vector instructions
                probed[i] = scores[np.uint64(max(ends[fold, i] - step, 0))]
            for i in range(count):
                value = coefficients[0, fold, i] + coefficients[1, fold, i] * probed[i]
                is_largest = (value >= largest[i]) & (ends[fold, i] - step >= first)
                best_folds[i] = fold if is_largest else best_folds[i]
                largest[i] = value if is_largest else largest[i]
        for i in range(count):
            ends[np.uint64(best_folds[i]), i] -= step
        depth -= step
    for i, row in enumerate(rows):
        selected[row] = largest[i]
