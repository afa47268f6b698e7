"""The `Predictor` protocol, its outputs, and the predictor of a plain regressor."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl
from sklearn.linear_model import LinearRegression, Ridge

from conformalize.data.containers import count_rows, take_rows
from conformalize.data.errors import require_finite
from conformalize.data.persistence import storable
from conformalize.data.row_hashes import fingerprint_rows
from conformalize.data.types import Estimator, Features, RowIndex
from conformalize.models.boosters.registry import find_backend
from conformalize.models.target_transform import TargetTransform

# Values that a classification score reads and that are fitted for one model, such as the penalty of RAPS.
type ScoreOptions = Mapping[str, float | np.ndarray]

_PROBE_ROWS = 8
_MAX_PROBABILITY = np.float64(1.001)


class RegressionOutputs(NamedTuple):
    """Each field is `(rows,)` or `(rows, targets)`. All but `prediction` are on the calibration scale."""

    prediction: np.ndarray
    point: np.ndarray
    scale: np.ndarray | None = None
    low: np.ndarray | None = None
    high: np.ndarray | None = None


class ClassOutputs(NamedTuple):
    probabilities: np.ndarray  # (rows, classes)
    options: ScoreOptions
    uniform_variates: np.ndarray | None = None  # for randomized scores
    decisions: np.ndarray | None = None  # one-hot, from a model that does not predict its most probable label

    def predict_labels(self) -> np.ndarray:
        """The index of each row's point prediction."""
        return np.asarray((self.probabilities if self.decisions is None else self.decisions).argmax(axis=1))


class Predictor[Outputs](Protocol):
    """One fit of the user's model, with any auxiliary models."""

    @property
    def model(self) -> Estimator: ...

    @property
    def target_transform(self) -> TargetTransform | None: ...

    def predict_outputs(self, X: Features) -> Outputs: ...


def map_outputs(function: Callable[..., np.ndarray], *outputs: RegressionOutputs) -> RegressionOutputs:
    """Apply a function to each field. Fields that are the same array are computed once."""
    results: dict[int, np.ndarray] = {}
    for arrays in zip(*outputs, strict=True):
        if arrays[0] is not None and id(arrays[0]) not in results:
            results[id(arrays[0])] = function(*arrays)
    return RegressionOutputs._make([results.get(id(array)) for array in outputs[0]])


def predict_numbers(model: Estimator, X: Features) -> np.ndarray:
    """The model's predictions as float64, `(rows,)` for one target."""
    predictions: np.ndarray
    is_float_matrix = type(X) is np.ndarray and X.dtype == np.float64 and X.ndim == 2
    if is_float_matrix and type(model) in (LinearRegression, Ridge):
        # scikit-learn's validation costs more than the product, and a NaN in X propagates to the result.
        predictions = X @ vars(model)["coef_"].T
        predictions += vars(model)["intercept_"]
    else:
        predictions = np.asarray(model.predict(X), dtype=np.float64)
    if predictions.ndim not in (1, 2) or len(predictions) != count_rows(X):
        raise ValueError(f"The model returned shape {predictions.shape} for {count_rows(X)} rows.")
    return predictions[:, 0] if predictions.shape[1:] == (1,) else predictions


def predict_finite_outputs[Outputs](predictor: Predictor[Outputs], X: Features, rows: RowIndex) -> Outputs:
    """The predictor's outputs, rejected if any is NaN or infinite. `rows` are the user's row numbers for X."""
    outputs = predictor.predict_outputs(X)
    if isinstance(outputs, ClassOutputs):
        _validate_probabilities(outputs.probabilities, rows)
    elif isinstance(outputs, RegressionOutputs):
        for array in {id(array): array for array in outputs if array is not None}.values():
            require_finite(array, "The model's prediction", rows)
    return outputs


def _validate_probabilities(probabilities: np.ndarray, rows: RowIndex) -> None:
    # One pass: as an unsigned integer, a negative number or NaN exceeds every number from 0 to 1.
    if probabilities.dtype == np.float64 and probabilities.view(np.uint64).max() <= _MAX_PROBABILITY.view(np.uint64):
        return
    minimum, maximum = probabilities.min(), probabilities.max()
    if not (minimum >= 0 and maximum <= _MAX_PROBABILITY):  # also true for NaN
        require_finite(probabilities, "The model's prediction", rows)
        raise ValueError(
            f"The model must return probabilities from 0 to 1, got values from {minimum:.3g} to {maximum:.3g}. For "
            "logits, apply a softmax."
        )


def modifies_input[Outputs](predictor: Predictor[Outputs], X: Features) -> bool:
    """Whether prediction overwrites X, as a frozen Pipeline with `StandardScaler(copy=False)` does."""
    package = type(predictor.model).__module__
    if (
        isinstance(X, pl.DataFrame)
        or package.startswith("sklearn.linear_model")
        or find_backend(getattr(predictor.model, "booster", predictor.model)) is not None
    ):
        return False
    rows = np.arange(min(count_rows(X), _PROBE_ROWS))
    sample = take_rows(X, rows)
    probe = copy.deepcopy(sample)
    predictor.predict_outputs(probe)
    return not np.array_equal(fingerprint_rows(sample, rows), fingerprint_rows(probe, rows))


@storable("point_predictor", "model target_transform")
@dataclass(frozen=True)
class PointPredictor:
    model: Estimator
    target_transform: TargetTransform | None = None

    def predict_outputs(self, X: Features) -> RegressionOutputs:
        prediction = predict_numbers(self.model, X)
        return RegressionOutputs(prediction, self.transform_target(prediction))

    def transform_target(self, values: np.ndarray) -> np.ndarray:
        """Targets or predictions on the calibration scale."""
        return values if self.target_transform is None else self.target_transform.forward(values)


@dataclass
class PredictorWrapper[Base: Predictor[object] = PointPredictor]:
    """A predictor that adds outputs to those of the user's model."""

    base: Base

    @property
    def model(self) -> Estimator:
        return self.base.model

    @property
    def target_transform(self) -> TargetTransform | None:
        return self.base.target_transform
