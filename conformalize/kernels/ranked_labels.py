"""Scores that depend on a label's rank and on the probability ranked above it.

Every such score is `min(above + variate * probability, cap) + offsets[rank] + variate * slopes[rank]`, and increases
with the rank. Ranks start at 0, and equal probabilities rank in column order.
"""

import numpy as np

from conformalize.kernels.compiler import kernel

# Probabilities are summed as integers. The sum then does not depend on the order, so the three kernels agree exactly.
_FIXED_POINT_UNIT = 2.0**-48


@kernel
def _to_fixed_point(probability: float) -> int:
    return np.float64(probability + 16.0).view(np.int64) - np.float64(16.0).view(np.int64)  # type: ignore[return-value]


@kernel
def _compute_score(above: int, probability: float, rank: int, variate: float, cap: float, steps: np.ndarray) -> float:
    step = float(steps[0, rank] + variate * steps[1, rank])
    return min((above + variate * _to_fixed_point(probability)) * _FIXED_POINT_UNIT, cap) + step


@kernel
def _count_above(probabilities: np.ndarray, probability: float) -> tuple[int, int, int]:
    """The probability above `probability`, the number of labels above it, and the number equal to it."""
    above, greater, equal = 0, 0, 0
    for j in range(len(probabilities)):
        above += _to_fixed_point(probabilities[j]) * (probabilities[j] > probability)
        greater += probabilities[j] > probability
        equal += probabilities[j] == probability
    return above, greater, equal


@kernel
def score_labels(
    probabilities: np.ndarray, labels: np.ndarray, variates: np.ndarray, caps: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """One label's score in each row, without sorting."""
    scores = np.empty(len(labels))
    for i in range(len(labels)):
        probability = probabilities[i, labels[i]]
        above, rank, equal = _count_above(probabilities[i], probability)
        ties = _count_above(probabilities[i, : labels[i]], probability)[2] if equal > 1 else 0
        scores[i] = _compute_score(
            above + ties * _to_fixed_point(probability), probability, rank + ties, variates[i], caps[i], steps
        )
    return scores


@kernel
def score_all_labels(
    probabilities: np.ndarray, order: np.ndarray, variates: np.ndarray, caps: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Every label's score, given each row's labels from most to least likely."""
    scores = np.empty(probabilities.shape)
    for i in range(len(variates)):
        above = 0
        for rank, label in enumerate(order[i]):
            scores[i, label] = _compute_score(above, probabilities[i, label], rank, variates[i], caps[i], steps)
            above += _to_fixed_point(probabilities[i, label])
    return scores


@kernel
def select_labels(
    probabilities: np.ndarray, thresholds: np.ndarray, variates: np.ndarray, caps: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """The labels whose score is at most the row's threshold. Quickselect finds the last of them in linear time."""
    row_count, label_count = probabilities.shape
    is_selected = np.empty((row_count, label_count), np.bool_)
    buffer = np.empty(label_count)
    for i in range(row_count):
        row, candidates = probabilities[i], probabilities[i]
        mass, rank = 0, 0  # of the labels already in the set
        last, accepted_ties, ties = np.inf, 0, 0
        stride = 32
        while len(candidates):
            # The largest of a sample: sets are mostly small, so this drops most labels at once. The stride doubles
            # in each iteration, in case this set is large.
            pivot = candidates[len(candidates) // 2]
            for j in range(stride - 1, len(candidates), stride):
                pivot = max(pivot, candidates[j])
            stride = min(2 * stride, label_count)
            above, greater, equal = _count_above(candidates, pivot)
            accepted_count = 0
            while accepted_count < equal and thresholds[i] >= _compute_score(
                mass + above + accepted_count * _to_fixed_point(pivot),
                pivot,
                rank + greater + accepted_count,
                variates[i],
                caps[i],
                steps,
            ):
                accepted_count += 1
            if accepted_count:
                last, accepted_ties, ties = pivot, accepted_count, equal
                mass, rank = mass + above + equal * _to_fixed_point(pivot), rank + greater + equal
                if accepted_count < equal:
                    break
            kept_count = 0
            for j in range(len(candidates)):
                value = candidates[j]
                buffer[kept_count] = value
                kept_count += (value < pivot) if accepted_count else (value > pivot)
            candidates = buffer[:kept_count]
        for j in range(label_count):
            is_selected[i, j] = row[j] >= last
        j = label_count - 1
        while ties > accepted_ties:
            if row[j] == last:
                is_selected[i, j] = False
                ties -= 1
            j -= 1
    return is_selected
