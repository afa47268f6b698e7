"""Classification under risk control: decisions between two classes, abstention, and multi-label sets."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import cast

import numpy as np
import polars as pl
from scipy import sparse

from conformalize.data.containers import as_array, get_column_names, get_shape, is_frame, select_columns, to_indexable
from conformalize.data.labels import as_labels, encode_labels, find_positive_index
from conformalize.data.metadata import RowMetadata
from conformalize.data.persistence import storable
from conformalize.data.types import Estimator, Features, Frame, TargetLike
from conformalize.estimators.classification_task import ClassificationTask
from conformalize.estimators.config import FitConfig
from conformalize.models.inspection import unwrap_frozen
from conformalize.models.training import TrainingData
from conformalize.rules.base import Calibration, CalibrationData
from conformalize.rules.constraints import Constraint
from conformalize.rules.predictions import ClassPredictions
from conformalize.rules.risk_control import RiskCalibration
from conformalize.scores.base import RowStatistics
from conformalize.scores.selection import LabelProbabilities, PositiveProbability, PredictionProbability, SelectionScore

_FIELDS = "score classes labels allow_empty has_fixed_classes"


@dataclass(frozen=True)
class DecisionTask(ClassificationTask, ABC):
    score: SelectionScore

    @abstractmethod
    def parse_decisions(self, prediction: pl.DataFrame, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The masks `is_relevant` and `is_selected`, from a result of `predict_frame` and the encoded y."""

    def compute_losses(self, constraints: list[Constraint], prediction: pl.DataFrame, y: TargetLike) -> np.ndarray:
        """`(rows, constraints)`, with NaN for the rows that a constraint does not count."""
        encoded = self.encode_target(y)
        if len(prediction) != len(encoded):
            raise ValueError(f"prediction has {len(prediction)} rows, but y has {len(encoded)}.")
        masks = self.parse_decisions(prediction, encoded)
        return np.column_stack([constraint.compute_losses(*masks) for constraint in constraints])

    def adjust_fit_statistics(
        self, statistics: RowStatistics, training: TrainingData, config: FitConfig
    ) -> RowStatistics:
        return statistics  # a class that was not in the training rows is never predicted, so it is already an error

    def validate_calibration(self, data: CalibrationData, config: FitConfig) -> None:
        pass

    def _select_candidates(self, calibration: Calibration, predictions: ClassPredictions) -> np.ndarray:
        scores = self.score.compute_selection_scores(predictions.fold_outputs[0])
        return scores >= cast(RiskCalibration, calibration).threshold


@storable("binary_task", _FIELDS)
@dataclass(frozen=True)
class BinaryTask(DecisionTask):
    """The set of a row holds its decision."""

    score: PositiveProbability

    def compute_points(self, calibration: Calibration, predictions: ClassPredictions) -> np.ndarray:
        is_selected = self._select_candidates(calibration, predictions)
        return (is_selected if self.score.positive_index else ~is_selected).astype(np.int64)

    def write_regions(
        self,
        calibration: Calibration,
        predictions: ClassPredictions,
        metadata: RowMetadata,
        levels: list[Fraction],
        out: np.ndarray,
    ) -> None:
        is_selected = self._select_candidates(calibration, predictions)
        out[:, self.score.positive_index, 0], out[:, 1 - self.score.positive_index, 0] = is_selected, ~is_selected

    def build_frame(self, points: np.ndarray, regions: np.ndarray, suffixes: list[str]) -> pl.DataFrame:
        return self.labels[points].alias("prediction").to_frame()

    def parse_decisions(self, prediction: pl.DataFrame, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = self.encode_target(_get_column(prediction, "prediction"))
        return y == self.score.positive_index, points == self.score.positive_index


@storable("abstention_task", _FIELDS)
@dataclass(frozen=True)
class AbstentionTask(DecisionTask):
    """The set of an accepted row holds its prediction, and that of any other row holds every class."""

    def write_regions(
        self,
        calibration: Calibration,
        predictions: ClassPredictions,
        metadata: RowMetadata,
        levels: list[Fraction],
        out: np.ndarray,
    ) -> None:
        out[...] = ~self._select_candidates(calibration, predictions)[:, None, None]
        out[np.arange(len(out)), predictions.predict_labels()] = True

    def build_frame(self, points: np.ndarray, regions: np.ndarray, suffixes: list[str]) -> pl.DataFrame:
        return pl.DataFrame({"prediction": self.labels[points], "accepted": ~regions[..., 0].all(axis=1)})

    def parse_decisions(self, prediction: pl.DataFrame, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = self.encode_target(_get_column(prediction, "prediction"))
        return points == y, _get_column(prediction, "accepted").cast(pl.Boolean).to_numpy()


@storable("multilabel_task", _FIELDS)
@dataclass(frozen=True)
class MultilabelTask(DecisionTask):
    """y is a boolean matrix. The point prediction is the most probable label, whether or not it is selected."""

    def encode_target(self, y: TargetLike) -> np.ndarray:
        table = to_indexable(y)
        if is_frame(table) and _has_text_names(table) and self.labels.dtype == pl.String:
            table = select_columns(table, self.labels.to_list())
        matrix = sparse.csr_array(table).toarray() if sparse.issparse(table) else as_array(table)
        if matrix.shape[1:] != (len(self.classes),):
            raise ValueError(f"y must have a column for each of {len(self.classes)} labels, got shape {matrix.shape}.")
        if matrix.dtype == bool:
            return np.asarray(matrix)
        is_true, is_false = np.isin(matrix, [1]), np.isin(matrix, [0])
        if not (is_valid := is_true | is_false).all():
            row, column = np.argwhere(~is_valid)[0]
            raise ValueError(f"A multi-label y must hold only 0 and 1, got {matrix[row, column]} in row {row}.")
        return is_true

    def write_regions(
        self,
        calibration: Calibration,
        predictions: ClassPredictions,
        metadata: RowMetadata,
        levels: list[Fraction],
        out: np.ndarray,
    ) -> None:
        out[..., 0] = self._select_candidates(calibration, predictions)

    def compute_coverage_mask(self, regions: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.asarray((regions | ~y).all(axis=1, keepdims=True))

    def parse_decisions(self, prediction: pl.DataFrame, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sets = _get_column(prediction, "prediction_set")
        rows = np.repeat(np.arange(len(y)), sets.list.len().to_numpy())
        is_selected = np.zeros(y.shape, bool)
        if len(rows):
            indices = encode_labels(sets.explode().drop_nulls(), self.labels)
            is_selected[rows[indices >= 0], indices[indices >= 0]] = True
        return y, is_selected


def is_multilabel(y: TargetLike | None) -> bool:
    shape = () if y is None else get_shape(to_indexable(y))
    return len(shape) == 2 and shape[1] > 1


def fit_decision_task(config: FitConfig, y: TargetLike, estimator: Estimator) -> tuple[DecisionTask, np.ndarray]:
    """The task for the shape of y and the constraints, and the encoded y."""
    assert config.constraints is not None
    if isinstance(y, pl.LazyFrame):
        y = y.collect()
    if is_multilabel(y):
        return _fit_multilabel_task(config, to_indexable(y), estimator)
    base, encoded = ClassificationTask.fit(config, y, estimator)
    fields = (base.classes, base.labels, True, base.has_fixed_classes)
    if base.output_count < 2:
        raise ValueError(f"method='risk_control' needs at least two classes, got only {base.labels.to_list()}.")
    if config.constraints[0].metric == "accepted_error":
        _reject_pos_label(config, "accepted_error")
        return AbstentionTask(PredictionProbability(), *fields), encoded
    if base.output_count > 2:
        raise ValueError(
            f"{config.constraints[0].name} in constraints needs two classes, got {base.output_count}. Pass y == label "
            "for one class against the rest, or use accepted_error."
        )
    return BinaryTask(PositiveProbability(find_positive_index(base.labels, config.pos_label)), *fields), encoded


def _fit_multilabel_task(config: FitConfig, y: Features, estimator: Estimator) -> tuple[MultilabelTask, np.ndarray]:
    for constraint in config.constraints or []:
        if constraint.metric in ("false_positive_rate", "accepted_error"):
            raise ValueError(
                f"A multi-label y takes recall, precision or a loss function in constraints, got {constraint.name}."
            )
    _reject_pos_label(config, "a multi-label y")
    label_count = get_shape(y)[1]
    classes = np.arange(label_count)
    if is_frame(y) and _has_text_names(y):
        classes = np.array(get_column_names(y))
    model_classes = getattr(unwrap_frozen(estimator), "classes_", []) if config.is_frozen else []
    if len(model_classes) == label_count and isinstance(model_classes[0], str):
        classes = np.asarray(model_classes)
    task = MultilabelTask(LabelProbabilities(), classes, as_labels(classes), True, True)
    return task, task.encode_target(y)


def _has_text_names(frame: Frame) -> bool:
    return all(isinstance(name, str) for name in get_column_names(frame))


def _reject_pos_label(config: FitConfig, reason: str) -> None:
    if config.pos_label is not None:
        raise ValueError(f"pos_label has no meaning with {reason}, got {config.pos_label!r}. Remove it.")


def _get_column(prediction: pl.DataFrame, name: str) -> pl.Series:
    if name not in prediction.columns:
        raise ValueError(f"prediction must be a result of predict_frame with a column {name!r}.")
    return prediction[name]
