"""The thresholds at which calibration rows certify one constraint.

A *candidate* is a row, or one label of a row. It is selected if its score is at least the threshold, and it is
*relevant* if selecting it is correct. Scores and masks are `(rows,)`, or `(rows, labels)` for a multi-label target.
"""

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from conformalize.data.ranks import compute_tolerance_rank
from conformalize.rules.constraints import Constraint
from conformalize.rules.risk_tests import RiskTest, find_rejected_runs, plan_starts

type ThresholdRange = tuple[float, float]  # both ends are certified

_TUNING_FRACTION = 0.2
_WEIGHT_TOLERANCE = 1e-12  # a sum of fractions that equals its target in exact arithmetic may round to just below it


class Certificate(NamedTuple):
    ranges: list[ThresholdRange]
    prefers_high: bool  # selecting nothing violates the constraint, so the highest certified threshold is best


class LossCurve(NamedTuple):
    """Entry i describes the thresholds from `lows[i]` to `highs[i]`. The first entry selects nothing."""

    lows: np.ndarray
    highs: np.ndarray
    loss_sums: np.ndarray
    row_counts: np.ndarray


def certify_constraint(
    constraint: Constraint, scores: np.ndarray, is_relevant: np.ndarray, confidence: float | None, is_alone: bool
) -> Certificate:
    """With probability `confidence`, every certified threshold meets the constraint.

    With None, which is for monotone risks, the threshold at the end of the range meets it in expectation.
    """
    if constraint.metric == "false_positive_rate":
        threshold = _select_order_statistic(scores[~is_relevant], constraint, confidence)
        return Certificate([] if threshold is None else [(math.nextafter(threshold, math.inf), math.inf)], False)
    if constraint.metric == "recall":
        if scores.ndim == 1:
            negated = _select_order_statistic(-scores[is_relevant], constraint, confidence)
            threshold = None if negated is None else -negated
        else:
            threshold = _find_multilabel_recall_threshold(constraint, scores, is_relevant, confidence)
        return Certificate([] if threshold is None else [(0.0, threshold)], True)
    assert confidence is not None
    if scores.ndim == 1 and not callable(constraint.metric):
        return Certificate(_certify_selected_error(constraint, scores, is_relevant, 1 - confidence), False)
    return _certify_bounded_loss(constraint, scores, is_relevant, 1 - confidence, is_alone)


def _select_order_statistic(scores: np.ndarray, constraint: Constraint, confidence: float | None) -> float | None:
    """`scores` is reordered."""
    rank = compute_tolerance_rank(len(scores), constraint.level, confidence)
    if rank > len(scores):
        return None
    scores.partition(rank - 1)
    return float(scores[rank - 1])


def _find_multilabel_recall_threshold(
    constraint: Constraint, scores: np.ndarray, is_relevant: np.ndarray, confidence: float | None
) -> float | None:
    """Conformal risk control (Angelopoulos et al. 2024), or with `confidence` an upper bound (Bates et al. 2021)."""
    indices = np.flatnonzero(is_relevant)
    rows, label_scores = indices // scores.shape[1], scores.ravel()[indices]
    label_counts = np.bincount(rows)
    row_count = int(np.count_nonzero(label_counts))
    order = np.argsort(-label_scores)
    # Extended precision keeps the error of millions of additions under the tolerance.
    recall_sums = np.cumsum((1 / label_counts[rows])[order], dtype=np.longdouble).astype(np.float64)
    if confidence is None:
        index = int(recall_sums.searchsorted(float((row_count + 1) * constraint.level) * (1 - _WEIGHT_TOLERANCE)))
    else:
        test = RiskTest(row_count - recall_sums, np.full(len(order), row_count), constraint.max_risk, is_binary=False)
        index = bisect_left(
            range(len(order)), True, key=lambda i: test.reject_hypotheses(1 - confidence, slice(i, i + 1))[0]
        )
    return float(label_scores[order[index]]) if index < len(order) else None


def _certify_selected_error(
    constraint: Constraint, scores: np.ndarray, is_relevant: np.ndarray, significance: float
) -> list[ThresholdRange]:
    """For the error rate among the selected rows.

    Given the score of rank k + 1, the k rows above it are independent draws of selected rows. A sequence can
    therefore start at a rank that is fixed in advance, with an exact binomial test.
    """
    ascending, error_scores = np.sort(scores), np.sort(scores[~is_relevant])
    first_indices = np.flatnonzero(np.diff(ascending, prepend=-np.inf))[::-1]  # of each distinct score, descending
    row_counts = len(scores) - first_indices
    error_counts = len(error_scores) - error_scores.searchsorted(ascending[first_indices])
    test = RiskTest(error_counts, row_counts, constraint.max_risk, is_binary=True)
    start_counts, significances = plan_starts(len(scores), constraint.max_risk, significance)

    def get_lowest_threshold(index: int) -> float:
        return math.nextafter(ascending[first_indices[index] - 1], math.inf) if first_indices[index] else 0.0

    runs = find_rejected_runs(test, row_counts.searchsorted(start_counts), significances)
    return [(get_lowest_threshold(last), get_lowest_threshold(first)) for first, last in runs]


def _certify_bounded_loss(
    constraint: Constraint, scores: np.ndarray, is_relevant: np.ndarray, significance: float, is_alone: bool
) -> Certificate:
    """Split fixed-sequence testing: a part of the rows selects the start, and the others test outward from it."""
    scores, is_relevant = scores.reshape(len(scores), -1), is_relevant.reshape(len(scores), -1)
    is_tuning = np.random.default_rng(0).random(len(scores)) < _TUNING_FRACTION
    if is_tuning.all() or not is_tuning.any():
        return Certificate([], False)
    tuning = compute_loss_curve(constraint, scores[is_tuning], is_relevant[is_tuning])
    tuning_test = RiskTest(tuning.loss_sums, tuning.row_counts, constraint.max_risk, is_binary=False)
    exponents = tuning_test.compute_exponents()
    prefers_high = bool(tuning.row_counts[0] > 0 and exponents[0] == 0)
    start_threshold = tuning.highs[exponents.argmax()]

    curve = compute_loss_curve(constraint, scores[~is_tuning], is_relevant[~is_tuning])
    test = RiskTest(curve.loss_sums, curve.row_counts, constraint.max_risk, is_binary=False)
    size = len(curve.lows)
    start = int(np.count_nonzero(curve.lows > start_threshold))
    if not is_alone:  # another constraint may need either direction
        significance /= 2
    if not test.count_rejections(significance, start, start + 1):
        return Certificate([], prefers_high)
    low = high = start_threshold
    if prefers_high or not is_alone:
        high = curve.highs[start + 1 - test.reverse_order().count_rejections(significance, size - 1 - start, size)]
    if not prefers_high or not is_alone:
        low = curve.lows[start - 1 + test.count_rejections(significance, start, size)]
    return Certificate([(float(low), float(high))], prefers_high)


def compute_loss_curve(constraint: Constraint, scores: np.ndarray, is_relevant: np.ndarray) -> LossCurve:
    """The summed loss at every threshold. Both arguments are `(rows, labels)`, with one column for two classes."""
    row_count, label_count = scores.shape
    label_order = np.argsort(-scores, axis=1)
    if callable(constraint.metric):
        losses = _tabulate_losses(constraint, label_order, is_relevant)
    else:
        false_counts = np.cumsum(~np.take_along_axis(is_relevant, label_order, axis=1), axis=1)
        losses = np.column_stack([np.full(row_count, np.nan), false_counts / np.arange(1, label_count + 1)])
    sorted_scores = np.take_along_axis(scores, label_order, axis=1).ravel()
    order = np.argsort(-sorted_scores)
    descending = sorted_scores[order]
    last_indices = np.flatnonzero(np.diff(descending, append=-np.inf))  # of each distinct score

    def accumulate_changes(values: np.ndarray) -> np.ndarray:
        changes = np.cumsum(np.diff(values, axis=1).ravel()[order])[last_indices]
        return np.asarray(values[:, 0].sum() + np.concatenate([[0], changes]))

    distinct = descending[last_indices]
    return LossCurve(
        lows=np.append(np.nextafter(distinct, np.inf), 0.0),
        highs=np.concatenate([[np.inf], distinct]),
        loss_sums=accumulate_changes(np.nan_to_num(losses)),
        row_counts=accumulate_changes(np.isfinite(losses).view(np.int8)),
    )


def _tabulate_losses(constraint: Constraint, label_order: np.ndarray, is_relevant: np.ndarray) -> np.ndarray:
    """`(rows, labels + 1)`: the loss of each row if its first 0, 1, 2, ... labels in `label_order` are selected."""
    ranks = np.argsort(label_order, axis=1)
    if ranks.shape[1] == 1:  # the user's function takes one-dimensional masks for two classes
        ranks, is_relevant = ranks[:, 0], is_relevant[:, 0]
    sizes = range(label_order.shape[1] + 1)
    return np.column_stack([constraint.compute_losses(is_relevant, ranks < size) for size in sizes])
