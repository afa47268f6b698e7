"""The predictor of a classifier."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit, softmax
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV

from conformalize.data.containers import count_rows
from conformalize.data.labels import encode_labels
from conformalize.data.persistence import storable
from conformalize.data.types import Estimator, Features
from conformalize.models.inspection import iter_layers
from conformalize.models.predictors import ClassOutputs, ScoreOptions
from conformalize.models.variates import VariateGenerator


@storable("probability_predictor", "model class_indices class_count options variate_generator")
@dataclass(frozen=True)
class ProbabilityPredictor:
    model: Estimator
    class_indices: np.ndarray  # the index of each of the model's classes among all classes
    class_count: int
    options: ScoreOptions = field(default_factory=dict)
    variate_generator: VariateGenerator | None = None

    @property
    def target_transform(self) -> None:
        return None

    def predict_outputs(self, X: Features) -> ClassOutputs:
        variates = None if self.variate_generator is None else self.variate_generator.generate(X)
        probabilities = predict_probabilities(self.model, X)
        if probabilities.shape != (count_rows(X), len(self.class_indices)):
            raise ValueError(
                f"The model returned shape {probabilities.shape} for {count_rows(X)} rows and "
                f"{len(self.class_indices)} classes."
            )
        if not np.array_equal(self.class_indices, np.arange(self.class_count)):
            aligned = np.zeros((len(probabilities), self.class_count))  # 0 for classes absent from the training rows
            aligned[:, self.class_indices] = probabilities
            probabilities = aligned
        return ClassOutputs(probabilities, self.options, variates, self._predict_decisions(X))

    def _predict_decisions(self, X: Features) -> np.ndarray | None:
        for layer in iter_layers(self.model):
            if isinstance(layer, FixedThresholdClassifier | TunedThresholdClassifierCV):
                indices = self.class_indices[encode_labels(self.model.predict(X), layer.classes_)]
                return np.asarray(np.eye(self.class_count)[indices])
        return None


def predict_probabilities(model: Estimator, X: Features) -> np.ndarray:
    if hasattr(model, "predict_proba"):
        probabilities = np.ascontiguousarray(model.predict_proba(X), dtype=np.float64)
        if probabilities.ndim == 1:  # one sigmoid output: the probability of the second class
            return np.column_stack([1 - probabilities, probabilities])
        return probabilities
    if not hasattr(model, "decision_function"):
        raise TypeError(f"{type(model).__name__} has neither predict_proba nor decision_function to rank labels by.")
    margins = np.asarray(model.decision_function(X), dtype=np.float64)
    if margins.ndim == 1:
        return np.asarray(expit(np.column_stack([-margins, margins])))
    if any(getattr(layer, "decision_function_shape", "") == "ovo" for layer in iter_layers(model)):
        raise ValueError("A one-vs-one decision_function ranks no labels. Set decision_function_shape='ovr'.")
    return np.asarray(softmax(margins, axis=1))
