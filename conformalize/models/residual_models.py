"""Auxiliary models of out-of-sample residuals, for X in any container."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from conformalize.data.persistence import storable
from conformalize.data.types import Estimator, Features
from conformalize.models.model_features import ModelFeatures
from conformalize.models.one_hot import decode_one_hot, find_one_hot_ranges, get_other_columns
from conformalize.models.predictors import PointPredictor
from conformalize.models.training import TrainingData

if TYPE_CHECKING:
    from sklearn.ensemble import HistGradientBoostingRegressor

_MIN_ROWS = 60  # below this, a constant has a lower error than a booster
_BOOSTING_ITERATIONS = 60


@dataclass
class Residuals:
    """Out-of-sample predictions and residuals of the training rows, with shape `(rows, targets)`."""

    training: TrainingData
    model: Estimator  # fitted on all of `training`
    points: np.ndarray
    values: np.ndarray

    @classmethod
    def from_predictor(cls, training: TrainingData, predictor: PointPredictor) -> Residuals:
        points = training.predict_out_of_sample(predictor)
        values = predictor.transform_target(training.y) - points
        return cls(training, predictor.model, points.reshape(len(points), -1), values.reshape(len(points), -1))

    @cached_property
    def features(self) -> ModelFeatures:
        return ModelFeatures.fit(self.model, self.training.X, self.training.seed)

    @cached_property
    def matrix(self) -> np.ndarray:
        return self.features.transform_in_sample(self.training)

    @property
    def units(self) -> np.ndarray:
        """The mean absolute error of each target, or 1 where that is 0."""
        mean_errors = np.abs(self.values).mean(axis=0)
        return np.where(mean_errors > 0, mean_errors, 1.0)


@storable("residual_model", "features boosters units one_hot_ranges")
@dataclass
class ResidualModel:
    """A statistic of the residual, given the model's input and prediction, in units of the mean absolute error."""

    features: ModelFeatures
    boosters: list[HistGradientBoostingRegressor | float]  # for each target; a float is a constant prediction
    units: np.ndarray
    one_hot_ranges: list[tuple[int, int]]  # in the matrix of `features`

    @classmethod
    def fit(cls, residuals: Residuals, quantile: float | None = None) -> ResidualModel:
        """Fit the `quantile` of the residual, or its mean absolute value if `quantile` is None."""
        from sklearn.ensemble import HistGradientBoostingRegressor

        training, units = residuals.training, residuals.units
        targets = residuals.values / units
        if quantile is None:
            targets = np.abs(targets) + 0.01  # the gamma loss needs positive targets
        if len(training) < _MIN_ROWS:
            constants = targets.mean(axis=0) if quantile is None else np.quantile(targets, quantile, axis=0)
            return cls(ModelFeatures([]), constants.tolist(), units, [])
        features = residuals.features
        has_transform_steps = any(block.path.steps for block in features.blocks)
        ranges = find_one_hot_ranges(residuals.matrix) if has_transform_steps else []
        matrix = decode_one_hot(residuals.matrix, ranges)
        is_categorical = np.isin(get_other_columns(ranges, features.column_count), features.categorical)
        categorical = np.flatnonzero(np.r_[np.ones(len(ranges), bool), is_categorical]).tolist()
        boosters = [
            HistGradientBoostingRegressor(
                loss="gamma" if quantile is None else "quantile",
                quantile=quantile,
                max_iter=_BOOSTING_ITERATIONS,
                learning_rate=0.05 if quantile is None else 0.1,
                max_leaf_nodes=6,
                min_samples_leaf=int(np.clip(len(training) // 15, 20, 100)),
                max_bins=255 if categorical else 64,
                categorical_features=categorical or None,
                early_stopping=False,
                random_state=training.seed,
            ).fit(np.column_stack([matrix, point]), target, sample_weight=training.weights)
            for point, target in zip(residuals.points.T, targets.T, strict=True)
        ]
        return cls(features, boosters, units, ranges)

    def predict(self, X: Features, points: np.ndarray) -> np.ndarray:
        return self.predict_from_matrix(self.features.transform(X), points)

    def predict_from_matrix(self, matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
        """`matrix` is the output of `features.transform`, which is the same for all models of one `Residuals`."""
        matrix = decode_one_hot(matrix, self.one_hot_ranges)
        columns = [
            np.full(len(point), booster) if isinstance(booster, float) else booster.predict(np.c_[matrix, point])
            for booster, point in zip(self.boosters, points.reshape(len(points), -1).T, strict=True)
        ]
        return np.reshape(np.column_stack(columns) * self.units, points.shape)
