"""The outputs of an ensemble for a batch of test rows, together with the score that interprets them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conformalize.data.types import RowIndex
from conformalize.models.ensembles import Ensemble
from conformalize.models.predictors import ClassOutputs, RegressionOutputs, map_outputs
from conformalize.scores.classification import ClassScore
from conformalize.scores.regression import RegressionScore, Thresholds

# From some rows' base predictions to the predictions of selected out-of-fold models.
type ModelSelector = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class TargetPredictions:
    """For one regression target. A *signed bound* is a bound times its side, so that larger is wider on both sides."""

    ensemble: Ensemble[RegressionOutputs]
    score: RegressionScore
    base_outputs: RegressionOutputs  # each field is (rows, base predictions)

    def __len__(self) -> int:
        return len(self.base_outputs.point)

    @property
    def has_common_transform(self) -> bool:
        """Whether the models' bounds are comparable before the inverse target transform."""
        transforms = [predictor.target_transform for predictor in self.ensemble.predictors]
        return len(transforms) == 1 or not any(transform and transform.is_learned for transform in transforms)

    def invert_transform(self, bounds: np.ndarray, predictor_index: int = 0) -> np.ndarray:
        transform = self.ensemble.predictors[predictor_index].target_transform
        return bounds if transform is None else transform.inverse(bounds)

    def compute_mean_bound(self, thresholds: Thresholds, side: int) -> np.ndarray:
        """The bound around the mean of the models' outputs."""
        outputs = self.ensemble.average_outputs(self.base_outputs)
        return self.invert_transform(self.score.compute_bound(outputs, thresholds, side))

    def make_selector(self, model_indices: np.ndarray) -> ModelSelector:
        if self.ensemble.weights is None:
            return lambda base_predictions: base_predictions[:, model_indices]
        weights = np.ascontiguousarray(self.ensemble.weights[model_indices].T)
        return lambda base_predictions: base_predictions @ weights

    def compute_signed_bounds(
        self, rows: RowIndex, model_indices: np.ndarray, selector: ModelSelector, thresholds: Thresholds, side: int
    ) -> np.ndarray:
        """`(rows, models)`, on the common transformed scale if there is one."""
        outputs = map_outputs(lambda field: selector(field[rows]), self.base_outputs)
        bounds = self.score.compute_bound(outputs, thresholds, side)
        if len(model_indices) == 1 and not self.has_common_transform:
            bounds = self.invert_transform(bounds, model_indices[0])
        elif self.ensemble.weights is None and not self.has_common_transform:
            for index in np.unique(model_indices):
                bounds[:, model_indices == index] = self.invert_transform(bounds[:, model_indices == index], index)
        return bounds if side > 0 else np.negative(bounds, out=bounds)

    def restore_bounds(self, signed_bounds: np.ndarray, side: int) -> np.ndarray:
        bounds = side * signed_bounds
        return self.invert_transform(bounds) if self.has_common_transform else bounds


@dataclass(frozen=True)
class ClassPredictions:
    score: ClassScore
    fold_outputs: list[ClassOutputs]  # one for each predictor

    def average_probabilities(self, rows: RowIndex = slice(None)) -> np.ndarray:
        first, *others = (outputs.probabilities[rows] for outputs in self.fold_outputs)
        return sum(others, first) / len(self.fold_outputs) if others else first

    @property
    def has_decisions(self) -> bool:
        """Whether the model has its own decision threshold."""
        return any(outputs.decisions is not None for outputs in self.fold_outputs)

    def predict_labels(self, rows: RowIndex = slice(None)) -> np.ndarray:
        """The index of the point prediction: the majority of the models' decisions, or the most probable label."""
        decisions = [outputs.decisions[rows] for outputs in self.fold_outputs if outputs.decisions is not None]
        votes = np.sum(decisions, axis=0) if decisions else self.average_probabilities(rows)
        return np.asarray(votes.argmax(axis=1))
