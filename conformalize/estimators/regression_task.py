"""Regression: numeric targets and intervals."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Self, cast

import numpy as np
import polars as pl

from conformalize.data.containers import get_column_names, select_columns
from conformalize.data.metadata import RowMetadata
from conformalize.data.persistence import storable
from conformalize.data.targets import as_targets, to_named_targets
from conformalize.data.types import Features, TargetLike
from conformalize.estimators.config import FitConfig
from conformalize.models.ensembles import Ensemble
from conformalize.models.factories import PredictorFactory, make_unit_factory
from conformalize.models.predictors import RegressionOutputs, map_outputs
from conformalize.models.training import TrainingData
from conformalize.rules.base import Calibration, CalibrationData, IntervalCalibration
from conformalize.rules.predictions import TargetPredictions
from conformalize.rules.thresholds import compute_tail_level, get_tail_scores
from conformalize.scores.base import RowStatistics
from conformalize.scores.regression import RegressionScore


class EnsembleOutputs(NamedTuple):
    ensemble: Ensemble[RegressionOutputs]
    base_outputs: RegressionOutputs  # each field is (rows, base predictions), or (rows, targets, base predictions)


@storable("regression_task", "score target_count target_names is_joint target_range")
@dataclass(frozen=True)
class RegressionTask:
    score: RegressionScore
    target_count: int
    target_names: list[str] | None  # for several targets in a frame
    is_joint: bool
    target_range: tuple[float, float] | None

    @classmethod
    def fit(cls, config: FitConfig, y: TargetLike) -> tuple[Self, np.ndarray]:
        """The task, and the encoded y."""
        frame = to_named_targets(y)
        values = as_targets(y if frame is None else frame)
        target_count, names = _count_targets(values), None
        if target_count > 1 and frame is not None:
            names = [str(name) for name in get_column_names(frame)]
        score = cast(RegressionScore, config.score)
        task = cls(score, target_count, names, config.is_joint and target_count > 1, config.target_range)
        return task, task._validate_range(values)

    @property
    def classes(self) -> None:
        return None

    @property
    def output_count(self) -> int:
        return self.target_count

    def encode_target(self, y: TargetLike) -> np.ndarray:
        if self.target_names and (frame := to_named_targets(y)) is not None:
            y = select_columns(frame, self.target_names)
        values = as_targets(y)
        if _count_targets(values) != self.target_count:
            raise ValueError(f"y has {_count_targets(values)} columns, but had {self.target_count} at fit.")
        return self._validate_range(values)

    def _validate_range(self, values: np.ndarray) -> np.ndarray:
        if self.target_range is not None:
            outside = np.nonzero((values < self.target_range[0]) | (values > self.target_range[1]))
            if len(outside[0]):
                value, row = values[outside][0], outside[0][0]
                raise ValueError(f"y must be within target_range={self.target_range}, got {value} in row {row}.")
        return values

    def make_predictor_factory(self, X: Features) -> PredictorFactory[RegressionOutputs]:
        factory = self.score.make_predictor_factory(X)
        return make_unit_factory(factory) if self.is_joint and not self.score.is_unitless else factory

    def adjust_fit_statistics(
        self, statistics: RowStatistics, training: TrainingData, config: FitConfig
    ) -> RowStatistics:
        return statistics

    def validate_calibration(self, data: CalibrationData, config: FitConfig) -> None:
        if not self.score.divides_by_model_output:
            return
        scores = get_tail_scores(config, data.statistics)
        fraction = (scores == np.inf).mean(axis=2).max()
        if fraction > 1 - compute_tail_level(config.level, scores.shape[1]):
            raise ValueError(
                f"nonconformity={self.score.name!r} divides each error by a prediction or scale that is 0 in "
                f"{fraction:.0%} of the calibration rows, so no finite bounds reach coverage={config.coverage:g}. Use "
                "nonconformity='normalized' with its default scale, or 'absolute'."
            )

    def predict_batch(self, ensemble: Ensemble[RegressionOutputs], X: Features, rows: slice) -> EnsembleOutputs:
        return EnsembleOutputs(ensemble, ensemble.predict_base(X, rows))

    def split_targets(self, predictions: EnsembleOutputs) -> list[TargetPredictions]:
        ensemble, outputs = predictions
        if self.target_count == 1:
            return [TargetPredictions(ensemble, self.score, outputs)]
        return [
            TargetPredictions(ensemble, self.score, map_outputs(lambda field, index=index: field[:, index], outputs))
            for index in range(self.target_count)
        ]

    def get_mean_outputs(self, predictions: EnsembleOutputs) -> RegressionOutputs:
        return predictions.ensemble.average_outputs(predictions.base_outputs)

    def get_first_outputs(self, predictions: EnsembleOutputs) -> RegressionOutputs:
        return map_outputs(lambda field: field[..., 0], predictions.base_outputs)

    def compute_points(self, calibration: Calibration, predictions: EnsembleOutputs) -> np.ndarray:
        return predictions.ensemble.average_predictions(predictions.base_outputs.prediction)

    def allocate_points(self, row_count: int) -> np.ndarray:
        return np.empty((row_count, self.target_count) if self.target_count > 1 else row_count)

    def allocate_regions(self, row_count: int, level_count: int) -> np.ndarray:
        # Column-major, so that each bound is contiguous and becomes a frame's column without a copy.
        return np.empty((row_count, self.target_count, 2, level_count), order="F")

    def write_regions(
        self,
        calibration: Calibration,
        predictions: EnsembleOutputs,
        metadata: RowMetadata,
        levels: list[Fraction],
        out: np.ndarray,
    ) -> None:
        cast(IntervalCalibration, calibration).predict_bounds(self.split_targets(predictions), metadata, levels, out)

    def compute_coverage_mask(self, regions: np.ndarray, y: np.ndarray) -> np.ndarray:
        y = y.reshape(len(y), -1)
        is_covered = (regions[..., 0] <= y) & (y <= regions[..., 1])
        return np.asarray(is_covered.all(axis=1, keepdims=True) if self.is_joint else is_covered)

    def build_frame(self, points: np.ndarray, regions: np.ndarray, suffixes: list[str]) -> pl.DataFrame:
        prefixes = [""]
        if self.target_count > 1:
            prefixes = [f"{name}_" for name in self.target_names or range(self.target_count)]
        columns = {}
        for target, prefix in enumerate(prefixes):
            columns[f"{prefix}prediction"] = points[:, target] if prefix else points
            for index, suffix in enumerate(suffixes):
                columns[f"{prefix}lower{suffix}"] = regions[:, target, 0, index]
                columns[f"{prefix}upper{suffix}"] = regions[:, target, 1, index]
        return pl.DataFrame([pl.Series(name, np.ascontiguousarray(values)) for name, values in columns.items()])


def _count_targets(values: np.ndarray) -> int:
    return int(values.shape[1]) if values.ndim == 2 else 1
