"""Order statistics over the out-of-fold models' bounds, without an array of calibration rows by test rows.

The plus rule's upper bound is the k-th smallest of n upper bounds, and its lower bound the k-th largest of n lower
bounds. On both sides that is the signed bound at *depth* n + 1 - k in descending order.
"""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from conformalize.data.containers import iter_batches
from conformalize.kernels.searching import select_across_folds
from conformalize.rules.predictions import TargetPredictions
from conformalize.rules.sorted_scores import CategoryIndices, SortedScores

_BATCH_VALUES = 2**16  # fits the CPU cache
_MIN_BATCH_ROWS = 8
_NARROW_WINDOW_FRACTION = 0.15


def select_plus_bound(
    predictions: TargetPredictions,
    pooled: SortedScores,
    by_fold: SortedScores | None,
    level: Fraction,
    categories: CategoryIndices,
    side: int,
) -> np.ndarray:
    assert pooled.model_indices is not None
    depths = pooled.counts + 1 - pooled.compute_ranks(level)
    row_categories = np.broadcast_to(categories, len(predictions)).astype(np.int64)
    if by_fold and predictions.score.is_band and predictions.has_common_transform:
        anchors, scales = predictions.score.compute_band(predictions.base_outputs).get_edge(side)
        scales = np.ones(anchors.shape) if scales is None else np.ascontiguousarray(scales)
        anchors, order = np.multiply(side, anchors, order="C"), np.argsort(row_categories, kind="stable")
        selected = select_across_folds(by_fold.scores, by_fold.offsets, row_categories, order, depths, anchors, scales)
        return predictions.restore_bounds(selected, side)
    selected = np.full(len(predictions), np.inf)
    for category, rows in _group_rows(row_categories):
        if (depth := int(depths[category])) < 1:
            continue
        scores, models = pooled.scores[pooled.get_slice(category)], pooled.model_indices[pooled.get_slice(category)]
        if by_fold:
            selected[rows] = _select_coarse_to_fine(predictions, rows, by_fold, category, depth, side)
        elif predictions.ensemble.weights is not None and _is_additive(predictions):
            selected[rows] = _select_in_window(predictions, rows, models, scores, depth, side)
        else:
            selected[rows] = _select_exhaustively(predictions, rows, models, scores, depth, side)
    return predictions.restore_bounds(selected, side)


def iter_cache_batches(row_count: int, column_count: int) -> Iterator[slice]:
    return iter_batches(row_count, max(_BATCH_VALUES // column_count, _MIN_BATCH_ROWS))


def _group_rows(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    order = np.argsort(values, kind="stable")
    unique_values, starts = np.unique(values[order], return_index=True)
    return zip(unique_values.tolist(), np.split(order, starts[1:]), strict=True)


def _select_at_depth(values: np.ndarray, depth: int) -> np.ndarray:
    values.partition(-depth, axis=-1)
    return values[..., -depth]


def _is_additive(predictions: TargetPredictions) -> bool:
    """Whether a bound is the point prediction plus or minus the threshold."""
    band = predictions.score.compute_band(predictions.base_outputs)
    return predictions.score.is_band and band.high is predictions.base_outputs.point and band.high_scale is None


def _select_exhaustively(
    predictions: TargetPredictions, rows: np.ndarray, models: np.ndarray, scores: np.ndarray, depth: int, side: int
) -> np.ndarray:
    selector, selected = predictions.make_selector(models), np.empty(len(rows))
    for batch in iter_cache_batches(len(rows), len(models)):
        bounds = predictions.compute_signed_bounds(rows[batch], models, selector, scores, side)
        selected[batch] = _select_at_depth(bounds, depth)
    return selected


def _select_in_window(
    predictions: TargetPredictions, rows: np.ndarray, models: np.ndarray, scores: np.ndarray, depth: int, side: int
) -> np.ndarray:
    """A model's prediction deviates from the common one by at most the product of two norms (Cauchy-Schwarz).

    So only scores within that distance of the depth-th score can be selected, and rows with similar norms have the same
    candidates. Most results are far closer, so a narrow window is tried first, and the full one for the remaining rows.
    """
    common, row_vectors, model_vectors = predictions.ensemble.factor_deviations(predictions.base_outputs.point[rows])
    model_norms, selected = _compute_norms(model_vectors)[models], np.empty(len(rows))
    for exponent, pending in _group_rows(np.frexp(_compute_norms(row_vectors))[1]):
        distances = np.ldexp(model_norms, exponent)
        for fraction in (_NARROW_WINDOW_FRACTION, 1.0):
            low, high = (_select_at_depth(scores + sign * fraction * distances, depth) for sign in (-1, 1))
            is_above = scores - distances > high
            is_candidate = ~is_above & (scores + distances >= low)
            window_depth = depth - int(is_above.sum())
            selected[pending] = _select_exhaustively(
                predictions, rows[pending], models[is_candidate], scores[is_candidate], window_depth, side
            )
            offsets = selected[pending] - side * common[pending]
            pending = pending[(offsets < low) | (offsets > high)]
            if not len(pending):
                break
    return selected


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)))


def _select_coarse_to_fine(
    predictions: TargetPredictions, rows: np.ndarray, by_fold: SortedScores, category: int, depth: int, side: int
) -> np.ndarray:
    """For bounds that no kernel can compute. They increase with the score, so every stride-th one brackets the rest."""
    fold_count = len(predictions.ensemble.predictors)
    descending = [by_fold.scores[by_fold.get_slice(category * fold_count + fold)][::-1] for fold in range(fold_count)]
    stride = max(math.isqrt(sum(map(len, descending))) // fold_count, 1)
    skipped_count = max((depth - 1 - fold_count * (stride - 1)) // stride, 0)  # strides entirely above the result
    remaining_depth = depth - skipped_count * stride
    coarse_indices = [np.arange(stride - 1, len(scores), stride) for scores in descending]
    coarse_folds = np.repeat(np.arange(fold_count), [len(indices) for indices in coarse_indices])

    def compute_bounds(batch_rows: np.ndarray, fold: int, indices: np.ndarray) -> np.ndarray:
        model = np.array([fold])
        scores = descending[fold] if len(descending[fold]) else np.zeros(1)
        selector, thresholds = predictions.make_selector(model), scores.take(indices, mode="clip")
        bounds = predictions.compute_signed_bounds(batch_rows, model, selector, thresholds, side)
        return np.where(indices < len(descending[fold]), bounds, -np.inf)

    selected = np.empty(len(rows))
    for batch in iter_cache_batches(len(rows), (len(coarse_folds) + fold_count * remaining_depth) // 8 + 1):
        coarse = np.hstack([compute_bounds(rows[batch], fold, coarse_indices[fold]) for fold in range(fold_count)])
        skipped_folds = coarse_folds[np.argpartition(-coarse, skipped_count, axis=1)[:, :skipped_count]]
        fine = []
        for fold in range(fold_count):
            starts = stride * (skipped_folds == fold).sum(axis=1, keepdims=True)
            fine.append(compute_bounds(rows[batch], fold, starts + np.arange(remaining_depth)))
        selected[batch] = _select_at_depth(np.hstack(fine), remaining_depth)
    return selected
