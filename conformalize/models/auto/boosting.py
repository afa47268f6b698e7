"""A small gradient booster that costs a fraction of a LightGBM fit, and gives every row an out-of-fold prediction."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conformalize.data.persistence import storable
from conformalize.kernels.oblivious_trees import (
    GAMMA,
    HUBER,
    QUANTILE,
    compute_bin_codes,
    compute_bin_edges,
    grow_trees,
    sum_leaf_values,
)

_BIN_SUBSAMPLE_ROWS = 1500
_EVALUATION_PERIOD = 10  # trees between evaluations of the out-of-fold loss
_MAX_BOOSTERS = 4  # further folds are merged


class BinnedMatrix(NamedTuple):
    codes: np.ndarray  # (features, rows)
    n_bins: np.ndarray

    def append_columns(self, other: BinnedMatrix) -> BinnedMatrix:
        return BinnedMatrix(np.vstack([self.codes, other.codes]), np.concatenate([self.n_bins, other.n_bins]))


@storable("bin_mapper", "edges n_bins")
@dataclass
class BinMapper:
    edges: np.ndarray
    n_bins: np.ndarray

    @classmethod
    def fit(cls, matrix: np.ndarray) -> BinMapper:
        sorted_columns = matrix[:_BIN_SUBSAMPLE_ROWS].T.copy()
        sorted_columns.sort(axis=1)
        edges, n_bins = compute_bin_edges(sorted_columns)
        return cls(edges[:, : n_bins.max()].copy(), n_bins)

    def transform(self, matrix: np.ndarray) -> BinnedMatrix:
        return BinnedMatrix(compute_bin_codes(np.ascontiguousarray(matrix), self.edges, self.n_bins), self.n_bins)


class BoostingParams(NamedTuple):
    max_trees: int
    depth: int
    learning_rate: float
    l2_penalty: float  # added to the total weight of each leaf
    loss: int = HUBER
    n_iter_no_change: int = 20
    max_features: int = 5  # sampled for each split


@storable("tree_ensemble", "features thresholds leaf_values is_multiplicative")
@dataclass
class TreeEnsemble:
    """The mean of one booster for each inner fold. With no trees it predicts 0, or 1 if it is multiplicative."""

    features: np.ndarray
    thresholds: np.ndarray
    leaf_values: np.ndarray
    is_multiplicative: bool

    def predict(self, binned: BinnedMatrix) -> np.ndarray:
        totals = sum_leaf_values(binned.codes, self.features, self.thresholds, self.leaf_values)
        return np.exp(totals) if self.is_multiplicative else totals


class BoostingResult(NamedTuple):
    trees: TreeEnsemble
    out_of_fold: np.ndarray
    gains: np.ndarray  # of each feature


def fit_trees(
    binned: BinnedMatrix,
    targets: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
    params: BoostingParams,
    loss_parameter: float,
    gains: np.ndarray,
    generator: np.random.Generator,
) -> BoostingResult:
    """Fit one booster for each fold in lockstep, with early stopping on the out-of-fold loss.

    `loss_parameter` is described in `grow_trees`. Features with high `gains` are sampled more often.
    """
    masks = [folds % _MAX_BOOSTERS == fold for fold in np.unique(folds % _MAX_BOOSTERS)]
    orders = [np.argsort(mask, kind="stable") for mask in masks]  # training rows first, then held-out rows
    datasets = [
        (binned.codes.take(order, axis=1), targets[order], weights[~mask])
        for order, mask in zip(orders, masks, strict=True)
    ]
    is_multiplicative = params.loss != HUBER
    predictions = np.full((len(masks), len(targets)), float(is_multiplicative))
    fold_gains = np.tile(gains, (len(masks), 1))
    shape = (len(masks), params.max_trees)
    features, thresholds = np.zeros((*shape, params.depth), np.int32), np.zeros((*shape, params.depth), np.uint8)
    leaf_values = np.zeros((*shape, 2**params.depth))
    subsample_size = int(np.clip(len(targets) // 12, 2400, 100_000))

    best_out_of_fold, best_tree_count = predictions[0].copy(), 0
    best_loss = _compute_loss(targets, best_out_of_fold, weights, params.loss, loss_parameter)
    for tree_count in range(_EVALUATION_PERIOD, params.max_trees + 1, _EVALUATION_PERIOD):
        out_of_fold = np.empty(len(targets))
        for fold, mask in enumerate(masks):
            index = fold, slice(tree_count - _EVALUATION_PERIOD, tree_count)
            codes, ordered_targets, training_weights = datasets[fold]
            grow_trees(
                codes,
                binned.n_bins,
                ordered_targets,
                training_weights,
                predictions[fold],
                fold_gains[fold],
                params.loss,
                params.learning_rate,
                loss_parameter,
                params.l2_penalty,
                subsample_size,
                params.max_features,
                generator,
                features[index],
                thresholds[index],
                leaf_values[index],
            )
            out_of_fold[mask] = predictions[fold, np.count_nonzero(~mask) :]
        loss = _compute_loss(targets, out_of_fold, weights, params.loss, loss_parameter)
        if loss < best_loss:
            best_out_of_fold, best_loss, best_tree_count = out_of_fold, loss, tree_count
        elif tree_count - best_tree_count >= params.n_iter_no_change:
            break
    trees = TreeEnsemble(
        np.concatenate(features[:, :best_tree_count]),
        np.concatenate(thresholds[:, :best_tree_count]),
        np.concatenate(leaf_values[:, :best_tree_count] / len(masks)),
        is_multiplicative,
    )
    return BoostingResult(trees, best_out_of_fold, fold_gains.mean(axis=0))


def _compute_loss(
    targets: np.ndarray, predictions: np.ndarray, weights: np.ndarray, loss: int, loss_parameter: float
) -> float:
    if loss == QUANTILE:
        return float(weights @ (loss_parameter * predictions + (targets - predictions).clip(0, None)))
    if loss == GAMMA:
        return float(weights @ (targets / predictions + np.log(predictions)))
    errors = np.abs(targets - predictions)
    clipped_errors = np.minimum(errors, loss_parameter)
    return float(weights @ (clipped_errors * (errors - clipped_errors / 2)))
