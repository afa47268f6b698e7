"""The interface behind which regression and classification differ."""

from fractions import Fraction
from typing import Protocol

import numpy as np
import polars as pl

from conformalize.data.metadata import RowMetadata
from conformalize.data.types import Features, TargetLike
from conformalize.estimators.config import FitConfig
from conformalize.models.ensembles import Ensemble
from conformalize.models.factories import PredictorFactory
from conformalize.models.training import TrainingData
from conformalize.rules.base import Calibration, CalibrationData
from conformalize.scores.base import NonconformityScore, RowStatistics


class Task[Outputs, Predictions](Protocol):
    """The encoding of y, and the form of the results. A *region* is an interval or a label set.

    `Outputs` come from one predictor, and `Predictions` from an ensemble for one batch.
    """

    @property
    def score(self) -> NonconformityScore[Outputs]: ...

    @property
    def classes(self) -> np.ndarray | None: ...

    @property
    def target_names(self) -> list[str] | None: ...

    @property
    def output_count(self) -> int:
        """The number of targets or classes."""

    def encode_target(self, y: TargetLike) -> np.ndarray:
        """Floats, or indices into `classes`."""

    def make_predictor_factory(self, X: Features) -> PredictorFactory[Outputs]: ...

    def adjust_fit_statistics(
        self, statistics: RowStatistics, training: TrainingData, config: FitConfig
    ) -> RowStatistics:
        """Account for what the encoding of y took from the calibration rows. `y` has all rows given to `fit`."""

    def validate_calibration(self, data: CalibrationData, config: FitConfig) -> None:
        """Raise or warn if the calibration rows cannot give the results that the user expects."""

    def predict_batch(self, ensemble: Ensemble[Outputs], X: Features, rows: slice) -> Predictions: ...

    def get_mean_outputs(self, predictions: Predictions) -> Outputs: ...

    def get_first_outputs(self, predictions: Predictions) -> Outputs: ...

    def compute_points(self, calibration: Calibration, predictions: Predictions) -> np.ndarray:
        """Point predictions, encoded like y."""

    def allocate_points(self, row_count: int) -> np.ndarray: ...

    def allocate_regions(self, row_count: int, level_count: int) -> np.ndarray:
        """An array with a first axis over the rows and a last over the levels."""

    def write_regions(
        self,
        calibration: Calibration,
        predictions: Predictions,
        metadata: RowMetadata,
        levels: list[Fraction],
        out: np.ndarray,
    ) -> None: ...

    def compute_coverage_mask(self, regions: np.ndarray, y: np.ndarray) -> np.ndarray:
        """`(rows, targets)` for the regions of one level, with one column for sets and for joint coverage."""

    def build_frame(self, points: np.ndarray, regions: np.ndarray, suffixes: list[str]) -> pl.DataFrame: ...
