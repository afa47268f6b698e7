"""The auxiliary estimate of a target's conditional mean: a stack of linear, kernel and tree models."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from conformalize.data.persistence import storable
from conformalize.models.auto.boosting import BinnedMatrix, BoostingParams, BoostingResult, TreeEnsemble, fit_trees
from conformalize.models.auto.ridge import RidgeModel, fit_kernel_ridge, fit_linear_ridge
from conformalize.models.auto.sample import SMALL_SAMPLE_ROWS, TrainingSample

_PILOT_PARAMS = BoostingParams(max_trees=30, depth=4, learning_rate=0.3, l2_penalty=3.0)
_PILOT_ROWS = 2000
_COLUMNS_PER_CANDIDATE = 40  # in a wide X, a split samples more than the default number of features
_TREE_PARAMS = BoostingParams(max_trees=200, depth=6, learning_rate=0.2, l2_penalty=1.0)
_SMALL_SAMPLE_TREE_PARAMS = BoostingParams(max_trees=200, depth=5, learning_rate=0.15, l2_penalty=2.0)
# Boosting starts from this fraction of the ridge prediction. At 1, the errors of the trees would correlate with those
# of the ridge models, and stacking would gain less.
_INIT_SCORE_FRACTION = 0.4
_MAX_LINEAR_COLUMNS = 300  # with more columns the kernel model is nearly linear


class MeanEstimate(NamedTuple):
    means: np.ndarray
    max_similarity: np.ndarray  # to the landmarks of the kernel model


@storable("conditional_mean_model", "ridge_models trees coefficients stacking_weights")
@dataclass
class ConditionalMeanModel:
    ridge_models: dict[str, RidgeModel]
    trees: TreeEnsemble
    coefficients: np.ndarray  # of each ridge model, then of the trees
    stacking_weights: dict[str, float]  # as reported in `choices_`

    def predict(self, matrix: np.ndarray, binned: BinnedMatrix) -> MeanEstimate:
        outputs = {name: model.predict(matrix) for name, model in self.ridge_models.items()}
        predictions = np.column_stack([*(output.values for output in outputs.values()), self.trees.predict(binned)])
        return MeanEstimate((predictions * self.coefficients).sum(axis=1), outputs["kernel"].max_similarity)


def fit_pilot_trees(
    sample: TrainingSample, binned: BinnedMatrix, targets: np.ndarray, generator: np.random.Generator
) -> BoostingResult:
    """A small fit on the first rows' standardized targets, to estimate heteroscedasticity and feature importance."""
    rows = slice(_PILOT_ROWS)
    subset = BinnedMatrix(binned.codes[:, rows], binned.n_bins)
    gains = np.zeros(len(binned.n_bins))
    folds = sample.folds[rows] % 2
    return fit_trees(subset, targets[rows], sample.weights[rows], folds, _PILOT_PARAMS, 2.0, gains, generator)


def fit_conditional_mean(
    sample: TrainingSample,
    binned: BinnedMatrix,
    targets: np.ndarray,
    pilot_gains: np.ndarray,
    generator: np.random.Generator,
) -> tuple[ConditionalMeanModel, MeanEstimate]:
    """The stacked model of standardized `targets`, and its out-of-fold predictions."""
    column_count = len(pilot_gains)
    # With many columns the pilot fit samples each too rarely to rank them, so the weights tend to uniform.
    column_weights = (pilot_gains / (pilot_gains.mean() or 1.0) + 0.1 + (column_count / 400) ** 2) ** 0.4
    ridge_fits = {"kernel": fit_kernel_ridge(sample, targets[:, None], column_weights, 200 + column_count // 2)}
    if column_count <= _MAX_LINEAR_COLUMNS:
        ridge_fits["linear"] = fit_linear_ridge(sample, targets[:, None])
    ridge_predictions = np.column_stack([out_of_fold.values for _, out_of_fold in ridge_fits.values()])
    ridge_weights = _fit_stacking_weights(ridge_predictions, targets, sample.weights)
    init_score = _INIT_SCORE_FRACTION * ridge_predictions @ ridge_weights

    huber_delta = 5 * np.abs(targets - ridge_predictions @ ridge_weights).mean()
    params = _SMALL_SAMPLE_TREE_PARAMS if len(targets) < SMALL_SAMPLE_ROWS else _TREE_PARAMS
    params = params._replace(max_features=max(params.max_features, column_count // _COLUMNS_PER_CANDIDATE))
    boosted = fit_trees(
        binned, targets - init_score, sample.weights, sample.folds, params, huber_delta, pilot_gains, generator
    )
    predictions = np.column_stack([ridge_predictions, init_score + boosted.out_of_fold])
    weights = _fit_stacking_weights(predictions, targets, sample.weights)
    model = ConditionalMeanModel(
        ridge_models={name: ridge_model for name, (ridge_model, _) in ridge_fits.items()},
        trees=boosted.trees,
        coefficients=weights + np.append(weights[-1] * _INIT_SCORE_FRACTION * ridge_weights, 0),
        stacking_weights=dict(zip([*ridge_fits, "trees"], weights.tolist(), strict=True)),
    )
    return model, MeanEstimate(predictions @ weights, ridge_fits["kernel"][1].max_similarity)


def _fit_stacking_weights(predictions: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
    """Non-negative least squares that downweights rows with large errors."""
    errors = np.abs(targets - predictions.mean(axis=1))
    sqrt_weights = np.sqrt(sample_weight / (errors + errors.mean() + 1e-30))
    # The ridge penalty gives collinear predictions equal weights.
    penalty = 0.5 * np.sqrt(errors.mean() + 1e-12) * np.eye(predictions.shape[1])
    design = np.vstack([predictions * sqrt_weights[:, None], penalty])
    weights: np.ndarray = nnls(design, np.append(targets * sqrt_weights, np.zeros(len(penalty))))[0]
    return weights
