"""The predictor of `method="auto"` for regressors: a band around a stack of the user's model and auxiliary models."""

from dataclasses import dataclass

import numpy as np

from conformalize.data.persistence import storable
from conformalize.data.types import Estimator, Features
from conformalize.models.auto.boosting import BinMapper, BinnedMatrix
from conformalize.models.auto.conditional_mean import (
    ConditionalMeanModel,
    MeanEstimate,
    fit_conditional_mean,
    fit_pilot_trees,
)
from conformalize.models.auto.error_scale import ErrorScaleModel, fit_error_scale
from conformalize.models.auto.log_transform import LogTransform
from conformalize.models.auto.sample import FeatureScaler, InnerSplit, TrainingSample
from conformalize.models.model_columns import find_model_columns
from conformalize.models.predictors import PointPredictor, RegressionOutputs, predict_finite_outputs, predict_numbers
from conformalize.models.training import TrainingData

_MODEL_WEIGHT_GRID = np.linspace(0, 1, 21)
_REFIT_MODEL_WEIGHT = 0.75  # above this stacking weight, the user's model is refitted on all rows
_MAX_ERROR_RATIO = 0.8  # of mean absolute errors, for one predictor to replace another
_MIN_SIDE_FRACTION = 0.1  # of a side's length, which remains after clipping to the target bounds
_MIN_EXPECTED_EXCEEDANCES = 2.0
_DEFAULT_CHOICES = {
    "model": 1.0,
    "linear": 0.0,
    "kernel": 0.0,
    "trees": 0.0,
    "bend": 0.0,
    "adaptive": False,
    "floor": -np.inf,
    "ceiling": np.inf,
}


@storable("target_band", "transform mean_model model_weight scale_model target_bounds")
@dataclass
class TargetBand:
    """The auxiliary models of one target. `mean_model` and `scale_model` predict on the scale of `transform`."""

    transform: LogTransform
    mean_model: ConditionalMeanModel
    model_weight: float  # the stacking weight of the user's model
    scale_model: ErrorScaleModel
    target_bounds: np.ndarray  # the estimated support of the target; infinite where it is unbounded

    def predict(self, matrix: np.ndarray, binned: BinnedMatrix, model_predictions: np.ndarray) -> np.ndarray:
        """The lower end, the point prediction and the upper end, with shape `(3, rows)`."""
        means, max_similarity = self.mean_model.predict(matrix, binned)
        means += self.model_weight * (self.transform.apply(model_predictions) - means)
        offsets = self.scale_model.predict_offsets(binned, MeanEstimate(means, max_similarity))
        ends, points = self.transform.invert(means + offsets), self.transform.invert(means)
        # A side of length 0 could not be widened by any threshold.
        min_lengths = _MIN_SIDE_FRACTION * np.abs(ends - points)
        points = points.clip(*self.target_bounds)
        low, high = ends.clip(*self.target_bounds)
        return np.array([np.minimum(low, points - min_lengths[0]), points, np.maximum(high, points + min_lengths[1])])

    def describe_choices(self) -> dict[str, float]:
        auxiliary_weights = self.mean_model.stacking_weights
        curvature = self.transform.curvature
        return _DEFAULT_CHOICES | {
            "model": self.model_weight,
            **{name: (1 - self.model_weight) * weight for name, weight in auxiliary_weights.items()},
            "bend": curvature if self.transform.unit > 0 else -curvature,
            "adaptive": len(self.scale_model.scale_trees.leaf_values) > 0,
            "floor": float(self.target_bounds[0]),
            "ceiling": float(self.target_bounds[1]),
        }


@storable("band_predictor", "model scaler bin_mapper bands target_transform")
@dataclass
class BandPredictor:
    model: Estimator
    scaler: FeatureScaler
    bin_mapper: BinMapper
    bands: list[TargetBand]
    target_transform: None = None  # each band has its own

    def predict_outputs(self, X: Features) -> RegressionOutputs:
        predictions = predict_numbers(self.model, X)
        if not np.isfinite(predictions).all():  # the caller raises an error that names the row
            return RegressionOutputs(predictions, predictions)
        matrix = self.scaler.transform(X)
        binned = self.bin_mapper.transform(matrix)
        columns = predictions.reshape(len(matrix), len(self.bands)).T
        outputs = [band.predict(matrix, binned, column) for band, column in zip(self.bands, columns, strict=True)]
        low, point, high = np.stack(outputs, axis=-1).reshape(3, *predictions.shape)
        return _build_band_outputs(point, low, high)

    def describe_choices(self) -> list[dict[str, float]]:
        return [{"target": target, **band.describe_choices()} for target, band in enumerate(self.bands)]


@storable("constant_band_predictor", "model half_widths target_transform")
@dataclass
class ConstantBandPredictor:
    """The user's model with a band of constant width, for too few rows. It gives the intervals of `cv+`."""

    model: Estimator
    half_widths: np.ndarray  # for each target
    target_transform: None = None

    @classmethod
    def fit(cls, training: TrainingData) -> ConstantBandPredictor:
        y = training.y.reshape(len(training), -1)
        magnitudes = np.abs(y).max(axis=0)
        half_widths = np.select([np.ptp(y, axis=0) > 0, magnitudes > 0], [y.std(axis=0), magnitudes], 1.0)
        return cls(training.fit_model(), half_widths)

    def predict_outputs(self, X: Features) -> RegressionOutputs:
        point = predict_numbers(self.model, X)
        return _build_band_outputs(point, point - self.half_widths, point + self.half_widths)

    def describe_choices(self) -> list[dict[str, float]]:
        return [{"target": target, **_DEFAULT_CHOICES} for target in range(len(self.half_widths))]


def _build_band_outputs(point: np.ndarray, low: np.ndarray, high: np.ndarray) -> RegressionOutputs:
    """Scores divide by the length of a side, so it must not round to 0."""
    min_length = 64 * np.spacing(np.abs(point))
    low, high = np.minimum(low, point - min_length), np.maximum(high, point + min_length)
    return RegressionOutputs(point, point, low=low, high=high)


def fit_auto_regressor(training: TrainingData) -> BandPredictor | ConstantBandPredictor:
    split = InnerSplit.from_training(training)
    if split is None or not np.ptp(training.y[split.rows], axis=0).all():
        return ConstantBandPredictor.fit(training)
    model = split.take_inner_training().fit_model()
    sample = TrainingSample.from_split(split, model, ~split.validation_mask)
    targets = training.y[sample.rows].reshape(len(sample.rows), -1).T
    if not np.ptp(targets, axis=1).all():  # the subsample of a wide X may miss rare values
        return ConstantBandPredictor.fit(training)
    outputs = predict_finite_outputs(PointPredictor(model), *sample.take_validation_rows())

    bin_mapper = BinMapper.fit(sample.matrix)
    binned, generator = bin_mapper.transform(sample.matrix), np.random.default_rng(training.seed + 2)
    bands = [
        _fit_target_band(sample, binned, y, predictions, generator)
        for y, predictions in zip(targets, outputs.prediction.reshape(-1, len(targets)).T, strict=True)
    ]
    if max(band.model_weight for band in bands) > _REFIT_MODEL_WEIGHT:
        model = _refit_model(model, training)
    return BandPredictor(model, sample.scaler, bin_mapper, bands)


def _refit_model(model: Estimator, training: TrainingData) -> Estimator:
    """A fit on all rows, or `model` if that fit drops a column which the auxiliary models read through `model`."""
    if training.is_frozen:
        return model
    refitted: Estimator = training.fit_model()
    columns, refitted_columns = (
        set(find_model_columns(fit, training.X, training.seed) or ()) for fit in (model, refitted)
    )
    return refitted if columns <= refitted_columns else model


def _fit_target_band(
    sample: TrainingSample,
    binned: BinnedMatrix,
    y: np.ndarray,
    model_predictions: np.ndarray,
    generator: np.random.Generator,
) -> TargetBand:
    """`model_predictions` are the out-of-sample predictions of the user's model at `sample.validation_indices`."""
    validation_indices = sample.validation_indices
    linear_transform = LogTransform.create_linear(y, y.min()).standardize(y)
    pilot = fit_pilot_trees(sample, binned, linear_transform.apply(y), generator)
    pilot_predictions = linear_transform.invert(pilot.out_of_fold)
    pilot_errors = y[: len(pilot_predictions)] - pilot_predictions
    model_errors = y[validation_indices] - model_predictions
    if _has_lower_error(model_errors, pilot_errors):
        transform = LogTransform.fit(y, model_predictions, model_errors)
    else:
        transform = LogTransform.fit(y, pilot_predictions, pilot_errors)

    targets = transform.apply(y)
    mean_model, (means, max_similarity) = fit_conditional_mean(sample, binned, targets, pilot.gains, generator)
    auxiliary_errors = (targets - means)[validation_indices]
    differences = transform.apply(model_predictions) - means[validation_indices]
    model_weight = _estimate_model_weight(auxiliary_errors, differences, sample.weights[validation_indices])
    means[validation_indices] += model_weight * differences

    rows, folds = np.arange(len(y)), sample.folds
    if _has_lower_error(auxiliary_errors - model_weight * differences, auxiliary_errors):
        # The errors of the other rows exclude the user's model, and would overestimate the scale.
        rows, folds = validation_indices, np.arange(len(validation_indices)) % 4
    subset = BinnedMatrix(binned.codes.take(rows, axis=1), binned.n_bins)
    estimate, coverage = MeanEstimate(means[rows], max_similarity[rows]), sample.training.coverage
    scale_model, offsets = fit_error_scale(subset, estimate, (targets - means)[rows], folds, coverage, generator)
    target_bounds = _estimate_target_bounds(y, transform.invert(means[rows] + offsets), coverage)
    return TargetBand(transform, mean_model, model_weight, scale_model, target_bounds)


def _has_lower_error(errors: np.ndarray, baseline_errors: np.ndarray) -> bool:
    return bool(np.abs(errors).mean() < _MAX_ERROR_RATIO * np.abs(baseline_errors).mean())


def _estimate_model_weight(errors: np.ndarray, differences: np.ndarray, weights: np.ndarray) -> float:
    """The posterior mean of w in `errors = w * differences + noise`, for Laplace noise and a uniform prior."""
    losses = np.array([weights @ np.abs(errors - weight * differences) for weight in _MODEL_WEIGHT_GRID]) + 1e-30
    likelihoods = (losses.min() / losses) ** (weights.sum() ** 2 / (weights @ weights))
    return float(likelihoods @ _MODEL_WEIGHT_GRID / likelihoods.sum())


def _estimate_target_bounds(y: np.ndarray, band_ends: np.ndarray, coverage: float) -> np.ndarray:
    """An extreme of y is a bound if so many bands exceed it that some targets were expected to exceed it too."""
    band_counts = np.array([np.count_nonzero(band_ends[0] < y.min()), np.count_nonzero(band_ends[1] > y.max())])
    expected_exceedances = band_counts * (1 - coverage) / 2
    return np.where(expected_exceedances >= _MIN_EXPECTED_EXCEEDANCES, [y.min(), y.max()], [-np.inf, np.inf])
