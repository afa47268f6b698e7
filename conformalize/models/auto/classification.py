"""The predictor of `method="auto"` for classifiers: refined probabilities, and offsets for undercovered classes."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from scipy.stats import binom

from conformalize.data.persistence import storable
from conformalize.data.types import Features
from conformalize.models.auto.ridge import RidgeModel, fit_kernel_ridge
from conformalize.models.auto.sample import FeatureScaler, InnerSplit, TrainingSample
from conformalize.models.predictors import ClassOutputs, PredictorWrapper, predict_finite_outputs
from conformalize.models.probabilities import ProbabilityPredictor
from conformalize.models.training import TrainingData

_IDENTITY_COEFFICIENTS = np.array([1.0, 0.0, 0.0, 0.0])  # reproduce the probabilities of the user's model
_MIN_PROBABILITY = 1e-12
_SMOOTHING_PROBABILITY = 0.01
_MAX_LANDMARKS = 1000
_MAX_MISCOVERAGE_RATIO = 2.0  # of one class to the overall target
_LIFT_CONFIDENCE = 0.6  # with which a class's miscoverage must exceed that limit
_LIFT_ITERATIONS = 4
_MAX_PROBABILITY_EXPONENT = 0.4


@storable("log_linear_pool", "scaler kernel_model class_priors coefficients")
@dataclass
class LogLinearPool:
    """A softmax over features of two probability estimates: the user's model's and a kernel model's."""

    scaler: FeatureScaler
    kernel_model: RidgeModel
    class_priors: np.ndarray
    coefficients: np.ndarray

    def predict_probabilities(self, X: Features, model_probabilities: np.ndarray) -> np.ndarray:
        kernel_probabilities = self.kernel_model.predict(self.scaler.transform(X)).values + self.class_priors
        features = _compute_pool_features(model_probabilities, kernel_probabilities)
        probabilities: np.ndarray = softmax(np.einsum("p,pik->ik", self.coefficients, features), axis=1)
        return probabilities


@storable("pooled_predictor", "base pool options")
@dataclass
class PooledPredictor(PredictorWrapper[ProbabilityPredictor]):
    pool: LogLinearPool | None  # None if there were too few rows to fit one
    options: dict[str, np.ndarray]  # "lifts": the offset that is added to each class's adjusted log probability

    def predict_outputs(self, X: Features) -> ClassOutputs:
        probabilities = self.base.predict_outputs(X).probabilities
        if self.pool is not None and np.isfinite(probabilities).all():
            probabilities = self.pool.predict_probabilities(X, probabilities)
        return ClassOutputs(probabilities, self.options)

    def describe_choices(self) -> list[dict[str, float]]:
        coefficients = _IDENTITY_COEFFICIENTS if self.pool is None else self.pool.coefficients
        choices = {
            "model": float(coefficients[:2].sum()),
            "kernel": float(coefficients[2:].sum()),
            "lifted_classes": int(np.count_nonzero(self.options["lifts"])),
        }
        return [choices]


def fit_auto_classifier(training: TrainingData) -> PooledPredictor:
    assert training.classes is not None
    base, n_classes = training.fit_probabilities(), len(training.classes)
    if (training.y < 0).any():  # labels that a frozen model does not know
        training = training.take_rows(np.flatnonzero(training.y >= 0))
    split = InnerSplit.from_training(training)
    if split is None:
        return PooledPredictor(base, None, {"lifts": np.zeros(n_classes)})
    sample = TrainingSample.from_split(split, base.model, np.ones(len(training), bool))
    outputs = predict_finite_outputs(split.take_inner_training().fit_probabilities(), *sample.take_validation_rows())

    labels = training.y[sample.rows]
    one_hot = labels[:, None] == np.arange(n_classes)
    class_priors, column_count = sample.weights @ one_hot / len(labels), sample.matrix.shape[1]
    landmark_count = min(150 + 50 * n_classes + column_count // 2, _MAX_LANDMARKS)
    kernel_model, out_of_fold = fit_kernel_ridge(sample, one_hot - class_priors, np.ones(column_count), landmark_count)

    validation_indices = sample.validation_indices
    validation_labels = labels[validation_indices]
    features = _compute_pool_features(outputs.probabilities, out_of_fold.values[validation_indices] + class_priors)
    coefficients = _fit_pool_coefficients(features, validation_labels, sample.weights[validation_indices])
    pooled_probabilities = softmax(np.tensordot(coefficients, features, 1), axis=1)
    true_label_scores = compute_adjusted_log_probabilities(pooled_probabilities)[one_hot[validation_indices]]
    lifts = compute_class_lifts(true_label_scores, validation_labels, n_classes, training.coverage)
    pool = LogLinearPool(sample.scaler, kernel_model, class_priors, coefficients)
    return PooledPredictor(base, pool, {"lifts": lifts})


def compute_adjusted_log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Log probabilities, increased in rows with a low maximum, whose large sets would otherwise undercover."""
    log_probabilities = np.log(probabilities.clip(np.finfo(float).tiny, None))
    adjusted: np.ndarray = log_probabilities - _MAX_PROBABILITY_EXPONENT * log_probabilities.max(axis=1, keepdims=True)
    return adjusted


def _compute_pool_features(model_probabilities: np.ndarray, kernel_probabilities: np.ndarray) -> np.ndarray:
    """Shape `(4, rows, classes)`. Two features for each source let the pool discount extreme probabilities."""
    model_probabilities = model_probabilities.clip(0, None)
    return np.array(
        [
            np.log(model_probabilities + _MIN_PROBABILITY),
            np.log(model_probabilities + _SMOOTHING_PROBABILITY),
            np.log(kernel_probabilities.clip(0, None) + _SMOOTHING_PROBABILITY),
            4 * kernel_probabilities,  # about the slope of the logarithms
        ]
    )


def _fit_pool_coefficients(features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The maximum a posteriori estimate under a normal prior with mean `_IDENTITY_COEFFICIENTS`."""
    rows = np.arange(len(labels))
    observed = features[:, rows, labels] @ weights

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(np.tensordot(coefficients, features, 1), axis=1)
        deviation = coefficients - _IDENTITY_COEFFICIENTS
        expected = np.tensordot(features, np.exp(log_probabilities) * weights[:, None], 2)
        return deviation @ deviation - weights @ log_probabilities[rows, labels], 2 * deviation + expected - observed

    # The first coefficient stays positive, so that the user's model breaks ties between labels.
    bounds = [(0.01, None), *[(0, None)] * 3]
    result = minimize(compute_loss_and_gradient, _IDENTITY_COEFFICIENTS, jac=True, method="L-BFGS-B", bounds=bounds)
    return np.asarray(result.x)


def compute_class_lifts(
    true_label_scores: np.ndarray, labels: np.ndarray, n_classes: int, coverage: float
) -> np.ndarray:
    """The minimal offset for each class that limits its miscoverage to `_MAX_MISCOVERAGE_RATIO` times the target.

    `true_label_scores` are adjusted log probabilities. An offset for one class raises the threshold for all classes,
    so the offsets are iterated.
    """
    counts = np.bincount(labels, minlength=n_classes)
    max_miscoverage = min(_MAX_MISCOVERAGE_RATIO * (1 - coverage), 1)
    allowed_misses = binom.ppf(_LIFT_CONFIDENCE, counts, max_miscoverage).astype(np.intp)
    sorted_scores = true_label_scores[np.lexsort((true_label_scores, labels))]
    min_covered_scores = np.full(n_classes, np.inf)
    is_constrained = allowed_misses < counts - 1  # a single row does not constrain its class
    min_covered_scores[is_constrained] = sorted_scores[(counts.cumsum() - counts + allowed_misses)[is_constrained]]
    lifts = np.zeros(n_classes)
    for _ in range(_LIFT_ITERATIONS):
        threshold = np.quantile(true_label_scores + lifts[labels], 1 - coverage)
        lifts = (threshold - min_covered_scores).clip(0, None)
    return lifts
