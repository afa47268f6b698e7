"""Predictors that also output the scale of each row's error."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from sklearn.linear_model import ARDRegression, BayesianRidge

from conformalize.data.persistence import storable
from conformalize.data.types import Estimator, Features
from conformalize.models.fit_params import get_weight_parameter_name
from conformalize.models.inspection import is_frozen, unwrap_frozen
from conformalize.models.predictors import (
    PointPredictor,
    Predictor,
    PredictorWrapper,
    RegressionOutputs,
    predict_numbers,
)
from conformalize.models.residual_models import ResidualModel, Residuals
from conformalize.models.training import TrainingData, prepare_model

_FLOOR_FRACTION = 0.05  # of the mean absolute error


def clip_scale(scale: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A positive scale without a fitted floor. The minimum is relative to the prediction, so it has the unit of y."""
    if scale.size and scale.min() > 1e-8 * max(points.max(), -points.min()) + 1e-150:
        return scale  # fast path
    clipped: np.ndarray = np.maximum(scale, 1e-8 * np.abs(points) + 1e-150)
    return clipped


@storable("scale_predictor", "base scale_model floor")
@dataclass
class ScalePredictor(PredictorWrapper):
    scale_model: ResidualModel | Estimator
    floor: np.ndarray

    def predict_outputs(self, X: Features) -> RegressionOutputs:
        outputs = self.base.predict_outputs(X)
        if isinstance(self.scale_model, ResidualModel):
            scale = self.scale_model.predict(X, outputs.point)
        else:
            scale = predict_numbers(self.scale_model, X)
        scale = np.maximum(scale, self.floor) if self.floor.all() else clip_scale(scale, outputs.point)
        return outputs._replace(scale=scale)


@storable("deviation_predictor", "model target_transform")
@dataclass
class DeviationPredictor:
    """For models such as Gaussian processes, whose `predict` takes `return_std`."""

    model: Estimator
    target_transform: None = None

    @classmethod
    def fit(cls, training: TrainingData) -> DeviationPredictor:
        return cls(replace(training, X=_convert_for_return_std(training.estimator, training.X)).fit_model())

    def predict_outputs(self, X: Features) -> RegressionOutputs:
        try:
            outputs = self.model.predict(_convert_for_return_std(self.model, X), return_std=True)
        except TypeError as error:
            raise TypeError(f"scale='std' needs a model whose predict takes return_std: {error}") from error
        point, deviation = (np.asarray(output, dtype=np.float64) for output in outputs)
        if point.shape[1:] == (1,):
            point, deviation = point.ravel(), deviation.ravel()
        return RegressionOutputs(point, point, clip_scale(deviation, point))


def _convert_for_return_std(model: Estimator, X: Features) -> Features:
    """scikit-learn's Bayesian linear models compute `return_std` on the unvalidated X, which fails on polars."""
    return X.to_numpy() if isinstance(model, BayesianRidge | ARDRegression) and isinstance(X, pl.DataFrame) else X


@storable("unit_predictor", "base units")
@dataclass
class UnitPredictor(PredictorWrapper[Predictor[RegressionOutputs]]):
    """Normalizes several targets by their mean absolute errors, so that one threshold can cover them jointly."""

    units: np.ndarray

    def predict_outputs(self, X: Features) -> RegressionOutputs:
        outputs = self.base.predict_outputs(X)
        return outputs._replace(scale=np.broadcast_to(self.units, outputs.point.shape))


def fit_scale_predictor(training: TrainingData, scale_model: Estimator | None) -> ScalePredictor:
    """`scale_model` is None for a `ResidualModel`, a regressor to fit on absolute residuals, or a frozen one."""
    base = training.fit_point()
    if scale_model is not None and is_frozen(scale_model):
        frozen_model = unwrap_frozen(scale_model)
        mean_scale = np.abs(predict_numbers(frozen_model, training.X)).mean(axis=0) if len(training) else 0.0
        return ScalePredictor(base, frozen_model, np.atleast_1d(_FLOOR_FRACTION * mean_scale))
    residuals = Residuals.from_predictor(training, base)
    fitted: ResidualModel | Estimator
    if scale_model is None:
        fitted = ResidualModel.fit(residuals)
    else:
        params = {} if training.weights is None else {get_weight_parameter_name(scale_model): training.weights}
        scale_training = replace(training, y=np.abs(residuals.values).reshape(training.y.shape), params=params)
        fitted = scale_training.fit_model(prepare_model(scale_model, training.seed, training.n_targets))
    return ScalePredictor(base, fitted, _FLOOR_FRACTION * residuals.units)


def fit_unit_predictor(training: TrainingData, predictor: Predictor[RegressionOutputs]) -> UnitPredictor:
    return UnitPredictor(predictor, Residuals.from_predictor(training, PointPredictor(predictor.model)).units)
