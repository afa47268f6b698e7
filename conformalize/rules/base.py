"""The protocols `CalibrationRule` and `Calibration`, and the inputs of a rule."""

from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, Protocol, Self

import numpy as np
import polars as pl

from conformalize.data.metadata import RowMetadata
from conformalize.models.target_transform import TargetTransform
from conformalize.rules.guarantee import CalibrationSummary
from conformalize.rules.predictions import ClassPredictions, TargetPredictions
from conformalize.rules.settings import RuleSettings
from conformalize.scores.base import NonconformityScore, RowStatistics


@dataclass(frozen=True)
class CalibrationData:
    """The calibration rows."""

    statistics: RowStatistics
    metadata: RowMetadata
    summary: CalibrationSummary
    class_count: int | None  # None for regression
    model_indices: np.ndarray | None  # the out-of-fold model of each row
    fold_count: int | None  # None if each row's out-of-fold model is a weighted sum of the predictors
    labels: pl.Series | None = None  # the classes


class Calibration(Protocol):
    """The immutable result of a rule. It also implements the protocols below that apply to it."""

    @property
    def summary(self) -> CalibrationSummary: ...

    def describe_guarantee(self) -> str: ...


class IntervalCalibration(Calibration, Protocol):
    def predict_bounds(
        self, predictions: list[TargetPredictions], metadata: RowMetadata, levels: list[Fraction], out: np.ndarray
    ) -> None:
        """Write the bounds of a batch into `out`, which is `(rows, targets, 2, levels)`."""


class SetCalibration(Calibration, Protocol):
    def predict_sets(
        self, predictions: ClassPredictions, metadata: RowMetadata, levels: list[Fraction], out: np.ndarray
    ) -> None:
        """Write the label sets of a batch into `out`, which is `(rows, classes, levels)`. They may be empty."""

    def predict_p_values(self, predictions: ClassPredictions, metadata: RowMetadata) -> np.ndarray:
        """`(rows, classes)`."""


class OnlineCalibration(Calibration, Protocol):
    def serve(self, metadata: RowMetadata, row_count: int) -> tuple[Calibration, RowMetadata]:
        """A calibration that predicts the rows of one call, and the metadata to pass to it."""

    def update(self, statistics: RowStatistics, metadata: RowMetadata) -> Self:
        """The calibration after these labelled rows."""

    def replay(
        self, statistics: RowStatistics, metadata: RowMetadata, batch_size: int
    ) -> tuple[Calibration, RowMetadata]:
        """Like `serve` in a loop that calls `update` after each batch."""


class CalibrationRule(Protocol):
    """A rule has no state. It is a cell of the method table."""

    is_online: ClassVar[bool] = False  # it fits an OnlineCalibration
    accepts_weights: ClassVar[bool] = False  # `decay` and `likelihood_ratio`
    accepts_confidence: ClassVar[bool] = False
    controls_risk: ClassVar[bool] = False  # it takes `constraints` and `pos_label`, and has no coverage level

    def validate(self, settings: RuleSettings) -> None:
        """Raise for settings that the rule does not support."""
        has_horizon = settings.horizon not in (None, 1) or settings.lead_column is not None
        if has_horizon or (settings.time is not None and settings.decay is None):
            raise ValueError(
                f"method={settings.method_name!r} ignores row order, so it takes no horizon or time. Use 'aci' or "
                "'pid'."
            )

    def compute_statistics[Outputs](
        self,
        settings: RuleSettings,
        score: NonconformityScore[Outputs],
        outputs: Outputs,
        y: np.ndarray,
        transform: TargetTransform | None,
    ) -> RowStatistics:
        """What `fit` needs to know about each labelled row."""
        return score.compute_statistics(outputs, y, transform)

    def fit(self, settings: RuleSettings, data: CalibrationData) -> Calibration: ...
