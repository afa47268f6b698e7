"""The isotonic regressions of a Venn-Abers predictor, for every position of a test score at once."""

import numpy as np

from conformalize.kernels.compiler import kernel


@kernel
def count_by_score(scores: np.ndarray, positive_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From sorted scores: the distinct ones, and the cumulative counts of rows and of positives, starting at 0."""
    distinct_scores = np.empty(len(scores))
    row_sums, positive_sums = np.zeros(len(scores) + 1, np.int64), np.zeros(len(scores) + 1, np.int64)
    distinct_count, positive_count = 0, 0
    for index, score in enumerate(scores):
        if index == 0 or score != scores[index - 1]:
            distinct_scores[distinct_count] = score
            distinct_count += 1
        if positive_count < len(positive_scores):
            positive_count += positive_scores[positive_count] == score
        row_sums[distinct_count], positive_sums[distinct_count] = index + 1, positive_count
    return distinct_scores[:distinct_count], row_sums[: distinct_count + 1], positive_sums[: distinct_count + 1]


@kernel
def _is_convex(xs: np.ndarray, ys: np.ndarray, left: int, middle: int, right: int) -> bool:
    """Whether the point `middle` is strictly below the chord from `left` to `right`. Integers make this exact."""
    return bool((ys[middle] - ys[left]) * (xs[right] - xs[left]) < (ys[right] - ys[left]) * (xs[middle] - xs[left]))


@kernel
def _push_corner(xs: np.ndarray, ys: np.ndarray, size: int, x: int, y: int) -> int:
    """Extend a lower convex hull to the left. The stack `xs[:size]` has its leftmost corner on top."""
    xs[size], ys[size] = x, y
    while size > 1 and not _is_convex(xs, ys, size, size - 1, size - 2):
        size -= 1
        xs[size], ys[size] = x, y
    return size + 1


@kernel
def compute_upper_probabilities(row_sums: np.ndarray, positive_sums: np.ndarray) -> np.ndarray:
    """Entry j is the isotonic fit at a positive test row that follows the first j distinct scores.

    The arguments are the cumulative counts of rows and of positives over the distinct scores, starting at 0. The fit
    is a slope of the lower convex hull of those points, after the points left of the test row have moved by (-1, -1).
    Each point enters the stack at most twice, so the time is linear (Vovk, Petej, Fedorova 2015).
    """
    point_count = len(row_sums)
    xs, ys = np.empty(point_count + 1, np.int64), np.empty(point_count + 1, np.int64)
    size = 0
    for index in range(point_count - 1, -1, -1):
        size = _push_corner(xs, ys, size, row_sums[index], positive_sums[index])
    size = _push_corner(xs, ys, size, -1, -1)
    slopes = np.empty(point_count)
    for index in range(point_count):
        x, y = row_sums[index] - 1, positive_sums[index] - 1
        run, rise = xs[size - 2] - xs[size - 1], ys[size - 2] - ys[size - 1]
        if (y - ys[size - 1]) * run < (x - xs[size - 1]) * rise:  # the moved point is below the leftmost edge
            size = _push_corner(xs, ys, size - 1, x, y)
        slopes[index] = (ys[size - 2] - ys[size - 1]) / (xs[size - 2] - xs[size - 1])
    return slopes
