"""The predictors of one fit, and the out-of-fold models that they represent."""

import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from sklearn.utils import check_array

from conformalize.data.containers import take_rows
from conformalize.data.persistence import storable
from conformalize.data.types import Features, RowIndex
from conformalize.models.predictors import Predictor, RegressionOutputs, map_outputs, predict_finite_outputs


def _stack_last_axis(*arrays: np.ndarray) -> np.ndarray:
    return np.stack(arrays, axis=-1) if len(arrays) > 1 else arrays[0][..., None]


@storable("ensemble", "predictors weights copies_input")
@dataclass(frozen=True)
class Ensemble[Outputs]:
    """Each calibration row has an out-of-fold model, which was not trained on it.

    Without `weights`, those models are the predictors. Otherwise model i is the sum of the base predictions weighted
    by row i of `weights`: the mean of the bootstrap models that did not sample a row, or a linear model less one row's
    influence.
    """

    predictors: list[Predictor[Outputs]]
    weights: np.ndarray | None = None
    copies_input: bool = False  # for models that overwrite X

    @property
    def base_count(self) -> int:
        """The number of base predictions for each row."""
        return len(self.predictors) if self.weights is None else int(self.weights.shape[1])

    def get_mean_weights(self) -> np.ndarray:
        """The weights with which the base predictions give the point prediction."""
        return np.full(self.base_count, 1 / self.base_count)

    def drop_auxiliary_models(self) -> Self:
        """For point predictions, which need no scale or quantile models."""
        return replace(self, predictors=[getattr(predictor, "base", predictor) for predictor in self.predictors])

    def average_predictions(self, base_predictions: np.ndarray) -> np.ndarray:
        if base_predictions.shape[-1] == 1:
            return base_predictions[..., 0]
        # einsum, because the rounding of a matrix product depends on the batch size.
        return np.asarray(np.einsum("...b,b->...", base_predictions, self.get_mean_weights()))

    def average_outputs(self, base_outputs: RegressionOutputs) -> RegressionOutputs:
        return map_outputs(self.average_predictions, base_outputs)

    def factor_deviations(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each test row's common value, and vectors for rows and for models whose product is a model's deviation."""
        assert self.weights is not None
        common = points.mean(axis=1)
        return common, points - common[:, None], self.weights - 1 / self.base_count

    def predict_each(self, X: Features, rows: RowIndex) -> list[Outputs]:
        """The outputs of each predictor. `rows` are the user's row numbers, for error messages."""
        X = self._convert_input(X)
        return [
            predict_finite_outputs(predictor, copy.deepcopy(X) if self.copies_input else X, rows)
            for predictor in self.predictors
        ]

    def predict_base(self: Ensemble[RegressionOutputs], X: Features, rows: RowIndex) -> RegressionOutputs:
        """Outputs with a last axis over the base predictions."""
        return map_outputs(_stack_last_axis, *self.predict_each(X, rows))

    def predict_out_of_bag(
        self: Ensemble[RegressionOutputs], X: Features, rows: np.ndarray, is_out_of_bag: np.ndarray
    ) -> RegressionOutputs:
        """`predict_base` where `is_out_of_bag` is true. The other entries have weight 0, and are not predicted."""
        X = self._convert_input(X)
        # At least one row for each predictor, since many models reject empty input.
        indices = [np.flatnonzero(column) if column.any() else np.arange(1) for column in is_out_of_bag.T]
        outputs = [
            predict_finite_outputs(predictor, take_rows(X, selected), rows[selected])
            for predictor, selected in zip(self.predictors, indices, strict=True)
        ]

        def scatter_predictions(*arrays: np.ndarray) -> np.ndarray:
            stacked = np.zeros((len(rows), *arrays[0].shape[1:], len(arrays)))
            for base_index, (array, selected) in enumerate(zip(arrays, indices, strict=True)):
                stacked[selected, ..., base_index] = array
            return stacked

        return map_outputs(scatter_predictions, *outputs)

    def _convert_input(self, X: Features) -> Features:
        return X


@storable("forest_trees", "predictors weights copies_input")
class ForestTrees(Ensemble[RegressionOutputs]):
    """The trees of one bagged forest, as bootstrap models."""

    def _convert_input(self, X: Features) -> Features:
        return check_array(X, accept_sparse="csr", dtype=np.float32, ensure_all_finite=False)


@storable(
    "linear_leave_one_out", "predictors weights copies_input feature_means projection intercept_coordinate mean_weights"
)
@dataclass(frozen=True, kw_only=True)
class LinearLeaveOneOut(Ensemble[RegressionOutputs]):
    """The base predictions are the full model's prediction, then the row's coordinates in the influence basis."""

    feature_means: np.ndarray
    projection: np.ndarray
    intercept_coordinate: float
    mean_weights: np.ndarray

    def get_mean_weights(self) -> np.ndarray:
        return self.mean_weights

    def factor_deviations(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        assert self.weights is not None
        return points[:, 0], points[:, 1:], self.weights[:, 1:]

    def predict_base(self, X: Features, rows: RowIndex) -> RegressionOutputs:
        matrix = check_array(X, dtype=np.float64, ensure_all_finite=False)
        point = self.predict_each(matrix, rows)[0].point
        intercepts = np.full(len(matrix), self.intercept_coordinate)
        base_predictions = np.column_stack([point, intercepts, (matrix - self.feature_means) @ self.projection])
        return RegressionOutputs(base_predictions, base_predictions)
