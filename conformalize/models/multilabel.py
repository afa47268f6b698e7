"""The predictor of a multi-label classifier."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from conformalize.data.containers import count_rows
from conformalize.data.persistence import storable
from conformalize.data.types import Estimator, Features
from conformalize.models.predictors import ClassOutputs
from conformalize.models.training import TrainingData


@storable("multilabel_predictor", "model label_count")
@dataclass(frozen=True)
class MultilabelPredictor:
    model: Estimator
    label_count: int

    @property
    def target_transform(self) -> None:
        return None

    def predict_outputs(self, X: Features) -> ClassOutputs:
        probabilities = np.ascontiguousarray(_predict_label_probabilities(self.model, X), dtype=np.float64)
        if probabilities.shape != (count_rows(X), self.label_count):
            raise ValueError(
                f"The model gave shape {probabilities.shape} for {count_rows(X)} rows and {self.label_count} labels."
            )
        return ClassOutputs(probabilities, {})


def fit_multilabel_predictor(training: TrainingData) -> MultilabelPredictor:
    if not training.is_frozen:
        training = replace(training, y=training.y.astype(np.int64), classes=None)
    return MultilabelPredictor(training.fit_model(), training.n_targets)


def _predict_label_probabilities(model: Estimator, X: Features) -> np.ndarray:
    if not hasattr(model, "predict_proba"):
        if not hasattr(model, "decision_function"):
            raise TypeError(f"{type(model).__name__} has neither predict_proba nor decision_function.")
        return np.asarray(expit(model.decision_function(X)))
    probabilities = model.predict_proba(X)
    if not isinstance(probabilities, list) or np.ndim(probabilities[0]) != 2:
        return np.asarray(probabilities)
    # One matrix for each label. It has one column if the label was constant in the training rows.
    classes = getattr(model, "classes_", [(0, 1)] * len(probabilities))
    return np.column_stack(
        [matrix @ (np.asarray(values) == 1) for matrix, values in zip(probabilities, classes, strict=True)]
    )
