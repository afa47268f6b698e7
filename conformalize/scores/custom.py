"""Scores defined by the user's functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from conformalize.data.errors import require_finite
from conformalize.data.persistence import storable
from conformalize.models.predictors import ClassOutputs, RegressionOutputs
from conformalize.models.target_transform import TargetTransform
from conformalize.scores.base import RowStatistics
from conformalize.scores.classification import ClassScore
from conformalize.scores.regression import LOWER, UPPER, RegressionScore, Thresholds

type ScoreFunction = Callable[[np.ndarray, np.ndarray], ArrayLike]
type BoundsFunction = Callable[[np.ndarray, np.ndarray], Sequence[ArrayLike]]
type ClassScoreFunction = Callable[[np.ndarray], ArrayLike]


@storable("custom_regression", "score bounds per_tail")
@dataclass(eq=False, repr=False)
class CustomRegression(RegressionScore):
    """`score(y, prediction)`, and `bounds(prediction, threshold)`, which returns (lower, upper), on flat arrays."""

    name = "custom"
    is_unitless = True
    is_band = False
    score: ScoreFunction
    bounds: BoundsFunction

    def compute_bound(self, outputs: RegressionOutputs, thresholds: Thresholds, side: int) -> np.ndarray:
        points, row_thresholds = np.broadcast_arrays(outputs.point, thresholds)
        is_finite = np.isfinite(row_thresholds)
        bounds = np.full(points.shape, side * np.inf)
        bounds[is_finite] = self.bounds(points[is_finite], row_thresholds[is_finite])[side == UPPER]
        if np.isnan(bounds).any():
            raise ValueError("The bounds function of nonconformity returned NaN.")
        return bounds

    def compute_tail_scores(self, outputs: RegressionOutputs, y: np.ndarray, side: int) -> np.ndarray:
        if self.per_tail:  # a y on the other side of the prediction cannot miss this bound
            y = np.maximum(y, outputs.point) if side == UPPER else np.minimum(y, outputs.point)
        return self._call_score(outputs, y)

    def _call_score(self, outputs: RegressionOutputs, y: np.ndarray) -> np.ndarray:
        scores = np.array(self.score(y.ravel(), outputs.point.ravel()), dtype=np.float64)
        if scores.shape != (y.size,):
            raise ValueError(f"The score function returned shape {scores.shape} for {y.size} values.")
        require_finite(scores, "The score function's result")
        return scores.reshape(y.shape)

    def compute_statistics(
        self, outputs: RegressionOutputs, y: np.ndarray, transform: TargetTransform | None
    ) -> RowStatistics:
        if outputs.point.shape == y.shape:  # the base class reports a mismatch
            self._validate_inverse(outputs, y if transform is None else transform.forward(y))
        return super().compute_statistics(outputs, y, transform)

    def _validate_inverse(self, outputs: RegressionOutputs, y: np.ndarray) -> None:
        """The score of y must be the smallest threshold whose interval contains y."""
        scores = self._call_score(outputs, y)
        tolerance = 1e-7 * np.abs(y - outputs.point) + 1e-12 * (np.abs(y) + np.abs(outputs.point))

        def compute_margins(thresholds: np.ndarray) -> np.ndarray:
            lower, upper = (self.compute_bound(outputs, thresholds, side) for side in (LOWER, UPPER))
            return np.asarray(np.minimum(y - lower, upper - y))

        smaller = scores - 1e-3 * np.abs(scores)
        is_invalid = compute_margins(scores) < -tolerance
        is_invalid |= (smaller < scores) & (compute_margins(smaller) > tolerance)
        if is_invalid.any():
            raise ValueError(
                f"The bounds function does not invert the score: y={y[is_invalid][0]:.6g} with prediction "
                f"{outputs.point[is_invalid][0]:.6g} scores {scores[is_invalid][0]:.6g}, but is not on a bound at that "
                "threshold. bounds(prediction, q) must contain exactly the y whose score(y, prediction) is at most q."
            )


@storable("custom_classification", "function")
@dataclass(eq=False, repr=False)
class CustomClassification(ClassScore):
    """`function(probabilities)`, which returns the score of each row and label."""

    name = "custom"
    function: ClassScoreFunction

    def score_all_labels(self, outputs: ClassOutputs) -> np.ndarray:
        scores = np.asarray(self.function(outputs.probabilities.copy()), dtype=np.float64)
        if scores.shape != outputs.probabilities.shape or np.isnan(scores).any():
            raise ValueError(
                f"The score function must return a number, not NaN, for each row and label: shape "
                f"{outputs.probabilities.shape}. It returned shape {scores.shape} with {np.isnan(scores).sum()} NaN."
            )
        return scores
