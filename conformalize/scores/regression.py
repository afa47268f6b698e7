"""Regression scores. Each built-in one defines a band around the prediction that widens with the threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from conformalize.data.parameters import validate_flag
from conformalize.data.persistence import storable
from conformalize.data.types import Estimator, Features
from conformalize.models.factories import (
    DEVIATION_FACTORY,
    POINT_FACTORY,
    PredictorFactory,
    make_quantile_factory,
    make_scale_factory,
)
from conformalize.models.predictors import RegressionOutputs, map_outputs
from conformalize.models.scales import clip_scale
from conformalize.models.target_transform import TargetTransform
from conformalize.scores.base import RowStatistics

LOWER, UPPER = -1, 1

type Thresholds = np.ndarray | float

# A larger ratio of error to scale means that the scale is 0 up to rounding, so no useful threshold covers the row.
_MAX_SCALED_SCORE = 1e9


class Band(NamedTuple):
    """At threshold q the interval is `low - q * low_scale` to `high + q * high_scale`. A scale of None is 1."""

    low: np.ndarray
    high: np.ndarray
    low_scale: np.ndarray | None = None
    high_scale: np.ndarray | None = None

    def get_edge(self, side: int) -> tuple[np.ndarray, np.ndarray | None]:
        return (self.high, self.high_scale) if side == UPPER else (self.low, self.low_scale)


class RegressionScore(BaseEstimator):  # type: ignore[misc]
    """A new score overrides `compute_band`, and `make_predictor_factory` if it needs more than the prediction."""

    name: ClassVar[str]
    is_unitless: ClassVar[bool] = False  # so the scores of different targets are comparable
    is_band: ClassVar[bool] = True  # bounds are linear in the threshold
    divides_by_model_output: ClassVar[bool] = False  # which can be 0
    separates_online_tails: ClassVar[bool] = True  # when given by name, since drift moves errors to one side
    per_tail: bool = False  # each tail has its own threshold and half of the miscoverage

    def validate(self) -> None:
        validate_flag(self.per_tail, "per_tail")

    def get_auxiliary_models(self) -> list[Estimator]:
        return []

    def make_predictor_factory(self, X: Features) -> PredictorFactory[RegressionOutputs]:
        return POINT_FACTORY

    def compute_band(self, outputs: RegressionOutputs) -> Band:
        return Band(outputs.point, outputs.point, outputs.scale, outputs.scale)

    def compute_bound(self, outputs: RegressionOutputs, thresholds: Thresholds, side: int) -> np.ndarray:
        anchor, scale = self.compute_band(outputs).get_edge(side)
        margin = thresholds if scale is None else thresholds * scale
        bounds: np.ndarray = anchor + margin if side == UPPER else anchor - margin
        return bounds

    def compute_tail_scores(self, outputs: RegressionOutputs, y: np.ndarray, side: int) -> np.ndarray:
        """The threshold at which this side's bound equals y."""
        anchor, scale = self.compute_band(outputs).get_edge(side)
        excess: np.ndarray = y - anchor if side == UPPER else anchor - y
        return excess if scale is None else excess / scale

    def compute_location_scale(self, outputs: RegressionOutputs) -> tuple[np.ndarray, np.ndarray | float]:
        band = self.compute_band(outputs)
        location = band.low if band.low is band.high else (band.low + band.high) / 2
        if band.low_scale is None or band.high_scale is None:
            return location, 1.0
        return location, (band.low_scale + band.high_scale) / 2

    def compute_errors(
        self, outputs: RegressionOutputs, y: np.ndarray, transform: TargetTransform | None
    ) -> np.ndarray:
        """Signed residuals in units of the scale. Infinite for a y outside the domain of the transform."""
        errors = self._compute_residuals(outputs, y if transform is None else transform.forward(y))
        return np.where(np.isnan(errors), np.inf, errors)

    def compute_statistics(
        self, outputs: RegressionOutputs, y: np.ndarray, transform: TargetTransform | None
    ) -> RowStatistics:
        if outputs.point.shape != y.shape:
            raise ValueError(f"The model predicts shape {outputs.point.shape} where y has shape {y.shape}.")
        transformed = y if transform is None else transform.forward(y)
        if transform is not None and (is_outside := np.isnan(transformed)).any():
            raise ValueError(f"y={y[is_outside][0]} lies outside the domain of the model's target transform.")
        lower, upper = (
            self._round_up(self.compute_tail_scores(outputs, transformed, side), outputs, y, side, transform)
            for side in (LOWER, UPPER)
        )
        scores = np.stack([lower, upper], axis=-1) if self.per_tail else np.maximum(lower, upper)
        if self.divides_by_model_output:
            scores[scores > _MAX_SCALED_SCORE] = np.inf
        errors = self._compute_residuals(outputs, transformed)
        return {"errors": errors, "scores": scores.reshape(*errors.shape, 1 + self.per_tail)}

    def _compute_residuals(self, outputs: RegressionOutputs, y: np.ndarray) -> np.ndarray:
        location, scale = self.compute_location_scale(outputs)
        return np.reshape((y - location) / scale, (len(y), y.shape[1] if y.ndim == 2 else 1))

    def _round_up(
        self,
        scores: np.ndarray,
        outputs: RegressionOutputs,
        y: np.ndarray,
        side: int,
        transform: TargetTransform | None,
    ) -> np.ndarray:
        """Raise scores by their rounding error, until the bound at each row's score contains its y.

        `prediction + (y - prediction)` can be just below y. With a discrete target that would affect many rows.
        """

        def find_uncovered(outputs: RegressionOutputs, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
            bounds = self.compute_bound(outputs, scores, side)
            bounds = bounds if transform is None else transform.inverse(bounds)
            return np.asarray((bounds < y if side == UPPER else bounds > y) & np.isfinite(scores))

        indices = np.nonzero(find_uncovered(outputs, scores, y))
        if not len(indices[0]):
            return scores
        steps = np.spacing(np.abs(scores[indices]) + 1e-6 * np.abs(outputs.point[indices]) * (scores[indices] == 0))
        for _ in range(64):
            if not len(steps):
                break
            scores[indices] += steps
            selected = map_outputs(lambda field, indices=indices: field[indices], outputs)
            remains = find_uncovered(selected, scores[indices], y[indices])
            indices, steps = tuple(axis[remains] for axis in indices), 2 * steps[remains]
        return scores


@storable("absolute", "per_tail")
class Absolute(RegressionScore):
    """`|y - prediction|`: intervals of one width (Papadopoulos, Proedrou, Vovk, Gammerman 2002).

    Examples
    --------
    >>> Absolute().name
    'absolute'
    """

    name = "absolute"
    separates_online_tails = False


@storable("signed", "per_tail")
class Signed(RegressionScore):
    """`y - prediction`, with each tail calibrated separately. Suits skewed or biased errors.

    Examples
    --------
    >>> Signed().per_tail
    True
    """

    name = "signed"
    per_tail = True


@storable("relative", "per_tail")
@dataclass(eq=False, repr=False)
class Relative(RegressionScore):
    """`|y - prediction| / |prediction|`: widths in proportion to the prediction, which must not be 0.

    Parameters
    ----------
    per_tail : bool
        Calibrate each tail separately.

    Examples
    --------
    >>> Relative(per_tail=True)
    Relative(per_tail=True)
    """

    name = "relative"
    is_unitless = True
    divides_by_model_output = True
    per_tail: bool = False

    def compute_band(self, outputs: RegressionOutputs) -> Band:
        scale = clip_scale(np.abs(outputs.point), outputs.point)
        return Band(outputs.point, outputs.point, scale, scale)


@storable("normalized", "scale per_tail")
@dataclass(eq=False, repr=False)
class Normalized(RegressionScore):
    """`|y - prediction| / scale`: wide where errors are large (Papadopoulos, Gammerman, Vovk 2008).

    Parameters
    ----------
    scale : None, regressor or "std"
        None fits the scale to out-of-sample residuals. A regressor is fitted to their absolute values instead, and a
        frozen one is used unchanged. "std" takes the scale from the model's `predict(X, return_std=True)`.
    per_tail : bool
        Calibrate each tail separately.

    Examples
    --------
    >>> from sklearn.neighbors import KNeighborsRegressor
    >>> Normalized(scale=KNeighborsRegressor())
    Normalized(scale=KNeighborsRegressor())
    """

    name = "normalized"
    is_unitless = True
    divides_by_model_output = True
    scale: Estimator | Literal["std"] | None = None
    per_tail: bool = False

    def validate(self) -> None:
        super().validate()
        if not (self.scale is None or hasattr(self.scale, "predict") or self.scale == "std"):
            raise ValueError(f"scale must be None, a regressor or 'std', got {self.scale!r}.")

    def get_auxiliary_models(self) -> list[Estimator]:
        return [] if self.scale is None or isinstance(self.scale, str) else [self.scale]

    def make_predictor_factory(self, X: Features) -> PredictorFactory[RegressionOutputs]:
        return DEVIATION_FACTORY if isinstance(self.scale, str) else make_scale_factory(self.scale)


@storable("cqr", "per_tail quantile_models")
@dataclass(eq=False, repr=False)
class CQR(RegressionScore):
    """The distance of y outside two predicted quantiles (Romano, Patterson, Candès 2019).

    Parameters
    ----------
    per_tail : bool
        Calibrate each tail separately.
    quantile_models : (lower, upper), optional
        By default the model's own quantile objective, and without one fitted quantiles of its residuals.

    Examples
    --------
    >>> CQR(per_tail=True)
    CQR(per_tail=True)
    """

    name = "cqr"
    per_tail: bool = False
    quantile_models: Sequence[Estimator] | None = None

    def validate(self) -> None:
        super().validate()
        models = self.quantile_models
        if models is None:
            return
        if not isinstance(models, list | tuple) or [hasattr(model, "predict") for model in models] != [True, True]:
            raise ValueError(f"quantile_models must be a (lower, upper) pair of regressors, got {models!r}.")

    def get_auxiliary_models(self) -> list[Estimator]:
        return list(self.quantile_models or [])

    def make_predictor_factory(self, X: Features) -> PredictorFactory[RegressionOutputs]:
        return make_quantile_factory(self.quantile_models)

    def compute_band(self, outputs: RegressionOutputs) -> Band:
        assert outputs.low is not None
        assert outputs.high is not None
        return Band(outputs.low, outputs.high, outputs.scale, outputs.scale)
