"""The training rows of the auxiliary models, as a standardized matrix with inner folds."""

from dataclasses import dataclass

import numpy as np

from conformalize.data.containers import take_rows
from conformalize.data.persistence import storable
from conformalize.data.types import Estimator, Features
from conformalize.models.model_features import ModelFeatures
from conformalize.models.training import TrainingData

SMALL_SAMPLE_ROWS = 1500  # below this, more inner folds and a lower learning rate reduce the error at little cost
_MIN_VALIDATION_ROWS = 20
_MIN_ROWS = 100  # below this, auxiliary models mostly fit noise
_MIN_SUBSAMPLE_ROWS = 1000
_MAX_ROWS = 200_000
_MAX_MATRIX_SIZE = 20_000_000
_MAX_COLUMNS = 1024
_MAX_CATEGORIES = 32  # for each text column; less frequent values get no indicator
_MAX_Z_SCORE = 30.0


@storable("feature_scaler", "features numeric_columns means scales indicator_columns indicator_values")
@dataclass
class FeatureScaler:
    """Converts the input of the user's model to finite standardized numbers.

    Text is one-hot encoded. A missing number is imputed with the mean, and sets an indicator.
    """

    features: ModelFeatures
    numeric_columns: np.ndarray  # indices into the matrix of `features`
    means: np.ndarray
    scales: np.ndarray
    indicator_columns: np.ndarray  # the source column of each indicator
    indicator_values: np.ndarray  # the value that sets each indicator; NaN for a missing value

    @classmethod
    def fit(cls, features: ModelFeatures, encoded: np.ndarray) -> FeatureScaler:
        is_text = features.text_mask
        is_finite = np.isfinite(encoded)
        low = encoded.min(axis=0, where=is_finite, initial=np.inf)
        high = encoded.max(axis=0, where=is_finite, initial=-np.inf)
        numeric_columns = np.flatnonzero(~is_text & (low < high))
        if len(numeric_columns) > _MAX_COLUMNS:  # keep the columns that exceed their minimum most often
            order = np.argsort(-(encoded > low).sum(axis=0)[numeric_columns], kind="stable")
            numeric_columns = np.sort(numeric_columns[order[:_MAX_COLUMNS]])

        values, is_finite_value = encoded.take(numeric_columns, axis=1), is_finite.take(numeric_columns, axis=1)
        mask = True if is_finite_value.all() else is_finite_value
        # Divided by its standard deviation, a rare binary column would dominate all distances.
        is_binary = ((encoded == low) | (encoded == high)).all(axis=0)[numeric_columns]
        scales = np.where(is_binary, (high - low)[numeric_columns] / 2, values.std(axis=0, where=mask))
        indicators = _select_indicators(encoded, is_finite, is_text)
        return cls(features, numeric_columns, values.mean(axis=0, where=mask), scales, *indicators)

    def transform(self, X: Features) -> np.ndarray:
        return self.standardize(np.ascontiguousarray(self.features.transform(X)))

    def standardize(self, encoded: np.ndarray) -> np.ndarray:
        z_scores = encoded.take(self.numeric_columns, axis=1)
        z_scores -= self.means
        z_scores /= self.scales
        z_scores[np.isnan(z_scores)] = 0
        z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE, out=z_scores)
        if len(self.indicator_columns):
            sources = encoded[:, self.indicator_columns]
            indicators = np.where(np.isnan(self.indicator_values), np.isnan(sources), sources == self.indicator_values)
            return np.hstack([z_scores, 2.0 * indicators])
        return z_scores if z_scores.shape[1] else np.zeros((len(encoded), 1))


def _select_indicators(
    encoded: np.ndarray, is_finite: np.ndarray, is_text: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The column index and the value of each indicator: missing numbers, then frequent categories."""
    has_missing = ~is_text & is_finite.any(axis=0) & ~is_finite.all(axis=0)
    indicators = [(column, np.nan) for column in np.flatnonzero(has_missing)]
    for column in np.flatnonzero(is_text):
        codes, counts = np.unique(encoded[is_finite[:, column], column], return_counts=True)
        most_frequent = np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]
        indicators += [(column, codes[index]) for index in most_frequent if counts[index] > 2]
    columns, values = np.array(indicators[:_MAX_COLUMNS]).reshape(-1, 2).T
    return columns.astype(np.intp), values


@dataclass
class InnerSplit:
    """The inner folds of the training rows, and the rows on which the user's model is validated."""

    training: TrainingData
    rows: np.ndarray  # the shuffled indices of the rows with positive weight
    weights: np.ndarray  # this and the following fields have an element for each row of `training`
    folds: np.ndarray  # a group is never split
    validation_mask: np.ndarray

    @classmethod
    def from_training(cls, training: TrainingData) -> InnerSplit | None:
        """None if there are too few rows or groups to fit auxiliary models."""
        row_count = len(training)
        weights = np.ones(row_count) if training.weights is None else np.asarray(training.weights, np.float64)
        if np.count_nonzero(weights > 0) < _MIN_ROWS:
            return None
        folds = np.empty(row_count, np.intp)
        for fold, (_, held_out) in enumerate(training.make_inner_folds(8 if row_count < SMALL_SAMPLE_ROWS else 3)):
            folds[held_out] = fold
        rows = np.random.default_rng(training.seed).permutation(np.flatnonzero(weights > 0))[:_MAX_ROWS]
        # Validating the user's model on all rows would cost one fit for each fold.
        validation_mask = folds % 4 == 0
        if np.bincount(validation_mask[rows], minlength=2).min() < _MIN_VALIDATION_ROWS:
            return None
        return cls(training, rows, weights, folds, validation_mask | training.is_frozen)

    def take_inner_training(self) -> TrainingData:
        """The rows on which the user's model is fitted before it is validated."""
        return self.training.take_rows(np.flatnonzero(~self.validation_mask))

    def subsample_rows(self, column_count: int) -> np.ndarray:
        """As many of `rows` as the memory limit allows, with enough validation and training rows."""
        is_validation = self.validation_mask[self.rows]
        required_counts = [
            np.flatnonzero(mask)[:_MIN_VALIDATION_ROWS].max(initial=0) + 1 for mask in (is_validation, ~is_validation)
        ]
        return self.rows[: max(_MAX_MATRIX_SIZE // max(column_count, 1), _MIN_SUBSAMPLE_ROWS, *required_counts)]


@dataclass
class TrainingSample:
    """Shuffled rows, so that every slice is a random subset."""

    training: TrainingData
    rows: np.ndarray  # indices into `training`
    scaler: FeatureScaler
    matrix: np.ndarray
    weights: np.ndarray  # positive, with mean 1
    folds: np.ndarray
    validation_indices: np.ndarray  # into `rows`

    @classmethod
    def from_split(cls, split: InnerSplit, model: Estimator, in_sample_mask: np.ndarray) -> TrainingSample:
        """The features are the input of `model`, which was fitted on the rows `in_sample_mask` of the training data."""
        training = split.training
        features = ModelFeatures.fit(model, training.X, training.seed)
        rows = split.subsample_rows(features.column_count)
        encoded = np.ascontiguousarray(features.transform(take_rows(training.X, rows)))
        if features.has_target_encoder and not training.is_frozen:
            in_sample_rows, is_in_sample = np.flatnonzero(in_sample_mask), in_sample_mask[rows]
            cross_fitted = features.transform_in_sample(training.take_rows(in_sample_rows))
            encoded = encoded.copy()  # it may be a read-only view of a frame
            encoded[is_in_sample] = cross_fitted[np.searchsorted(in_sample_rows, rows[is_in_sample])]
        scaler, weights = FeatureScaler.fit(features, encoded), split.weights[rows] / split.weights[rows].mean()
        validation_indices = np.flatnonzero(split.validation_mask[rows])
        return cls(training, rows, scaler, scaler.standardize(encoded), weights, split.folds[rows], validation_indices)

    def get_fold_indices(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.folds == fold) for fold in np.unique(self.folds)]

    def take_validation_rows(self) -> tuple[Features, np.ndarray]:
        """X of the validation rows, and their indices into `training`."""
        rows = self.rows[self.validation_indices]
        return take_rows(self.training.X, rows), rows
