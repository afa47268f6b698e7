"""The interface of a nonconformity score."""

from typing import ClassVar, Protocol

import numpy as np

from conformalize.data.types import Estimator, Features
from conformalize.models.factories import PredictorFactory
from conformalize.models.target_transform import TargetTransform

# Arrays with one entry for each labelled row. Every score gives "errors", `(rows, targets)`, for the monitor and for
# predictive distributions, and "scores", `(rows, targets, tails)`. A rule may add its own.
type RowStatistics = dict[str, np.ndarray]


class NonconformityScore[Outputs](Protocol):
    """Array arithmetic from a predictor's outputs to scores. A score fits no model.

    Scores are scikit-learn estimators, so a search can set `nonconformity__penalty`.
    """

    name: ClassVar[str]

    def validate(self) -> None:
        """Raise for invalid options."""

    def get_auxiliary_models(self) -> list[Estimator]:
        """The user's models among the options."""

    def make_predictor_factory(self, X: Features) -> PredictorFactory[Outputs]:
        """The factory of predictors with the outputs that this score reads, for a fit on X."""

    def compute_errors(self, outputs: Outputs, y: np.ndarray, transform: TargetTransform | None) -> np.ndarray:
        """The statistic "errors" alone."""

    def compute_statistics(self, outputs: Outputs, y: np.ndarray, transform: TargetTransform | None) -> RowStatistics:
        """The statistics of rows that the predictor was not trained on."""
