"""Classification: labels and label sets."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Self, cast

import numpy as np
import polars as pl
from scipy.special import bdtr
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from conformalize.data.containers import as_array
from conformalize.data.dtypes import is_text
from conformalize.data.errors import warn
from conformalize.data.labels import as_labels, build_label_lists, get_label_order, order_by_class, validate_labels
from conformalize.data.metadata import RowMetadata
from conformalize.data.persistence import storable
from conformalize.data.ranks import select_threshold
from conformalize.data.types import Estimator, Features, TargetLike
from conformalize.estimators.config import FitConfig
from conformalize.models.ensembles import Ensemble
from conformalize.models.factories import PredictorFactory
from conformalize.models.inspection import unwrap_frozen
from conformalize.models.predictors import ClassOutputs
from conformalize.models.training import TrainingData
from conformalize.rules.base import Calibration, CalibrationData, SetCalibration
from conformalize.rules.predictions import ClassPredictions
from conformalize.scores.base import RowStatistics
from conformalize.scores.classification import ClassScore, take_labels
from conformalize.scores.ordinal import Ordinal

_MAX_CLASS_COVERAGE_GAP = 0.25
_CLASS_COVERAGE_SIGNIFICANCE = 0.001


@storable("classification_task", "score classes labels allow_empty has_fixed_classes")
@dataclass(frozen=True)
class ClassificationTask:
    score: ClassScore
    classes: np.ndarray
    labels: pl.Series  # the classes in the dtype of y
    allow_empty: bool
    has_fixed_classes: bool  # they come from a frozen model, not from y

    @classmethod
    def fit(cls, config: FitConfig, y: TargetLike, estimator: Estimator) -> tuple[Self, np.ndarray]:
        """The task, and the encoded y."""
        if isinstance(y, np.ndarray) and y.shape[1:] == (1,):
            y = column_or_1d(y, warn=True)
        values = as_labels(y)
        fixed_classes = getattr(unwrap_frozen(estimator), "classes_", None) if config.is_frozen else None
        if fixed_classes is not None:
            classes = np.asarray(fixed_classes)
        else:
            classes = np.sort(as_array(values.unique()))
            if not is_text(values.dtype):
                check_classification_targets(np.tile(classes, 3))  # without repeats it warns of a continuous target
        score, labels = cast(ClassScore, config.score), _cast_classes(as_labels(classes), values.dtype)
        if config.class_coverage is not None:
            order_by_class(config.class_coverage, labels, "coverage")  # raises before the model is fitted
        if isinstance(score, Ordinal):
            score = score.bind_classes(labels, get_label_order(y))
        task = cls(score, classes, labels, config.allow_empty, fixed_classes is not None)
        return task, task.encode_target(values)

    @property
    def target_names(self) -> None:
        return None

    @property
    def output_count(self) -> int:
        return len(self.classes)

    def encode_target(self, y: TargetLike) -> np.ndarray:
        return validate_labels(y, self.labels)

    def make_predictor_factory(self, X: Features) -> PredictorFactory[ClassOutputs]:
        return self.score.make_predictor_factory(X)

    def adjust_fit_statistics(
        self, statistics: RowStatistics, training: TrainingData, config: FitConfig
    ) -> RowStatistics:
        """A label of one row or group is in `classes` only because of that one. On a new row it would be a miss."""
        if self.has_fixed_classes or config.claim is None:
            return statistics
        labels = training.y
        if training.groups is not None:  # one for each group that has the label
            labels = np.unique(training.groups.astype(np.int64) * self.output_count + labels) % self.output_count
        is_singleton = (np.bincount(labels) == 1)[statistics["labels"]]
        if not is_singleton.any():
            return statistics
        return statistics | {
            "scores": np.where(is_singleton[:, None, None], np.inf, statistics["scores"]),
            "labels": np.where(is_singleton, -1, statistics["labels"]),
        }

    def validate_calibration(self, data: CalibrationData, config: FitConfig) -> None:
        if config.by_class:
            return
        reachable_level = data.summary.compute_reachable_level(config.level, config.confidence)
        if reachable_level < config.coverage:
            warn(
                f"coverage={config.coverage:g} is not reachable: {data.summary.describe_unseen_labels()}, so even "
                f"all classes cover about {reachable_level:g}. Merge rare labels into one class, or lower coverage."
            )
        elif config.mondrian is None and not config.method.is_online:
            self._warn_of_undercovered_class(data.statistics, config)

    def _warn_of_undercovered_class(self, statistics: RowStatistics, config: FitConfig) -> None:
        scores, labels = statistics["scores"].ravel(), statistics["labels"]
        is_covered = scores <= select_threshold(np.sort(scores), config.level, config.confidence)
        if not self.allow_empty:
            is_covered |= statistics["is_predicted"]
        counts = np.bincount(labels + 1, minlength=self.output_count + 1)[1:]
        hits = np.bincount(labels[is_covered] + 1, minlength=self.output_count + 1)[1:]
        is_low = hits < (config.coverage - _MAX_CLASS_COVERAGE_GAP) * counts
        p_values = np.where(is_low, bdtr(hits, counts, config.coverage), 1.0)
        if p_values.min() < _CLASS_COVERAGE_SIGNIFICANCE / self.output_count:
            index = int(p_values.argmin())
            warn(
                f"The class {self.labels[index]!r} is covered in only {hits[index]:,} of its {counts[index]:,} "
                f"calibration rows, because coverage={config.coverage:g} holds on average over all classes. Pass "
                'mondrian="class" to cover each class.'
            )

    def predict_batch(self, ensemble: Ensemble[ClassOutputs], X: Features, rows: slice) -> ClassPredictions:
        return ClassPredictions(self.score, ensemble.predict_each(X, rows))

    def get_mean_outputs(self, predictions: ClassPredictions) -> ClassOutputs:
        (outputs,) = predictions.fold_outputs  # every classification method that scores new rows has one split
        return outputs

    def get_first_outputs(self, predictions: ClassPredictions) -> ClassOutputs:
        return predictions.fold_outputs[0]

    def compute_points(self, calibration: Calibration, predictions: ClassPredictions) -> np.ndarray:
        return predictions.predict_labels()

    def allocate_points(self, row_count: int) -> np.ndarray:
        return np.empty(row_count, np.int64)

    def allocate_regions(self, row_count: int, level_count: int) -> np.ndarray:
        return np.empty((level_count, row_count, len(self.classes)), bool).transpose(1, 2, 0)

    def write_regions(
        self,
        calibration: Calibration,
        predictions: ClassPredictions,
        metadata: RowMetadata,
        levels: list[Fraction],
        out: np.ndarray,
    ) -> None:
        cast(SetCalibration, calibration).predict_sets(predictions, metadata, levels, out)
        if not self.allow_empty:
            self._add_predictions(predictions, out)
        if isinstance(self.score, Ordinal):
            self.score.fill_gaps(out)

    @staticmethod
    def _add_predictions(predictions: ClassPredictions, out: np.ndarray) -> None:
        if predictions.has_decisions:  # a decision threshold can select a label that no score ranks first
            out[np.arange(len(out)), predictions.predict_labels()] = True
        else:
            rows, level_indices = np.nonzero(~out.any(axis=1))
            out[rows, predictions.predict_labels(rows), level_indices] = True

    def compute_coverage_mask(self, regions: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.asarray(take_labels(regions, y) & (y >= 0))[:, None]

    def build_frame(self, points: np.ndarray, regions: np.ndarray, suffixes: list[str]) -> pl.DataFrame:
        columns = [self.labels[points].alias("prediction")]
        for index, suffix in enumerate(suffixes):
            label_lists, sizes = build_label_lists(regions[:, :, index], self.labels)
            columns += [label_lists.alias(f"prediction_set{suffix}"), pl.Series(f"set_size{suffix}", sizes)]
        return pl.DataFrame(columns)


def _cast_classes(classes: pl.Series, dtype: pl.DataType) -> pl.Series:
    """The classes in the dtype of y, unless a frozen model has a class that this dtype cannot represent."""
    if is_text(classes.dtype) != is_text(dtype):
        return classes
    converted = classes.cast(dtype, strict=False)
    return classes if converted.has_nulls() or converted.n_unique() < len(converted) else converted
