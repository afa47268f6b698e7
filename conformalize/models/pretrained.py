"""Detection of a trained model that cloning does not reset, such as a Keras network."""

import numpy as np
from sklearn.pipeline import Pipeline

from conformalize.data.types import Estimator
from conformalize.models.boosters.registry import find_backend
from conformalize.models.cloning import clone_model
from conformalize.models.inspection import is_frozen, iter_layers
from conformalize.models.predictors import predict_numbers
from conformalize.models.probabilities import predict_probabilities
from conformalize.models.training import TrainingData

_SAMPLE_ROWS = 500
_MIN_ROWS = 20
_MAX_RELATIVE_LOSS = 0.75  # of the best constant prediction's loss; random initial weights do not reach it


def require_untrained(model: Estimator, training: TrainingData) -> None:
    """Raise if a clone predicts y before it is fitted, since it may have been trained on the calibration rows."""
    layers = list(iter_layers(model))
    is_reset_by_clone = type(layers[-1]).__module__.startswith("sklearn.") or find_backend(layers[-1]) is not None
    if is_reset_by_clone or any(map(is_frozen, layers)) or len(training) < _MIN_ROWS:
        return
    sample = training.take_rows(np.arange(0, len(training), -(-len(training) // _SAMPLE_ROWS)))
    try:
        loss, constant_loss = _compute_losses(layers, sample)
    except Exception:  # an untrained model may fail in any way
        return
    if loss < _MAX_RELATIVE_LOSS * constant_loss:
        raise ValueError(
            f"This {type(layers[-1]).__name__} already predicts y before fit, and cloning does not reset it, so it may "
            "have been trained on the calibration rows. Pass an untrained model, or FrozenEstimator(model) with rows "
            "that it was not trained on. If it was trained on other rows and fit should continue from there, pass "
            "pretrained=True."
        )


def _compute_losses(layers: list[Estimator], sample: TrainingData) -> tuple[float, float]:
    """The loss of the last layer without fitting, and that of the best constant."""
    X, y = sample.X, sample.y
    for layer in layers:
        if isinstance(layer, Pipeline) and len(layer) > 1:
            transformer: Pipeline = clone_model(layer[:-1])
            X = transformer.fit_transform(X, y)
    model = clone_model(layers[-1])
    if sample.classes is None:
        return float(np.mean((predict_numbers(model, X) - y) ** 2)), float(np.mean(y.var(axis=0)))
    indicators = y if y.ndim == 2 else y[:, None] == np.arange(len(sample.classes))
    return float(np.mean((predict_probabilities(model, X) - indicators) ** 2)), float(np.mean(indicators.var(axis=0)))
