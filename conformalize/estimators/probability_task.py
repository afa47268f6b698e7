"""Classification with calibrated probabilities in place of label sets."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NoReturn, cast

import numpy as np
import polars as pl

from conformalize.data.metadata import RowMetadata
from conformalize.data.persistence import storable
from conformalize.estimators.classification_task import ClassificationTask
from conformalize.estimators.config import FitConfig
from conformalize.models.training import TrainingData
from conformalize.rules.base import Calibration, CalibrationData
from conformalize.rules.predictions import ClassPredictions
from conformalize.rules.venn_abers import VennAbersCalibration
from conformalize.scores.base import RowStatistics

_COLUMN_PREFIXES = ("probability_", "lower_probability_", "upper_probability_")


def raise_no_sets(operation: str) -> NoReturn:
    raise TypeError(
        f"method='venn_abers' gives probabilities, not label sets, so {operation} does not apply. Use predict_proba "
        "or predict_proba_interval, or fit method='inductive' for sets."
    )


def require_sets(task: object, operation: str) -> None:
    if isinstance(task, ProbabilityTask):
        raise_no_sets(operation)


@storable("probability_task", "score classes labels allow_empty has_fixed_classes")
@dataclass(frozen=True)
class ProbabilityTask(ClassificationTask):
    """A row's region is `(classes, 3)`: each class's probability, and the lower and upper end of its interval."""

    def adjust_fit_statistics(
        self, statistics: RowStatistics, training: TrainingData, config: FitConfig
    ) -> RowStatistics:
        return statistics

    def validate_calibration(self, data: CalibrationData, config: FitConfig) -> None:
        """Few rows give wide intervals, and there is no coverage to warn of."""

    def compute_points(self, calibration: Calibration, predictions: ClassPredictions) -> np.ndarray:
        if predictions.has_decisions:
            return predictions.predict_labels()
        probabilities = cast(VennAbersCalibration, calibration).predict_probabilities(predictions)[0]
        return np.asarray(probabilities.argmax(axis=0))

    def allocate_regions(self, row_count: int, level_count: int) -> np.ndarray:
        return np.empty((level_count, 3, len(self.classes), row_count)).T

    def write_regions(
        self,
        calibration: Calibration,
        predictions: ClassPredictions,
        metadata: RowMetadata,
        levels: list[Fraction],
        out: np.ndarray,
    ) -> None:
        out.T[0] = cast(VennAbersCalibration, calibration).predict_probabilities(predictions)

    def compute_coverage_mask(self, regions: np.ndarray, y: np.ndarray) -> np.ndarray:
        raise_no_sets("coverage")

    def build_frame(self, points: np.ndarray, regions: np.ndarray, suffixes: list[str]) -> pl.DataFrame:
        columns = [self.labels[points].alias("prediction")]
        for index, prefix in enumerate(_COLUMN_PREFIXES):
            columns += [pl.Series(f"{prefix}{label}", regions[:, k, index, 0]) for k, label in enumerate(self.labels)]
        return pl.DataFrame(columns)
