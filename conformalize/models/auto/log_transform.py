"""A variance-stabilizing transform of the target."""

from dataclasses import dataclass, replace

import numpy as np

from conformalize.data.persistence import storable

_CURVATURE_GRID = (0.5, 1.5, 4.0, 12.0, 40.0)
_MAX_POINT_MASS = 0.15
_MIN_LOG_LIKELIHOOD_RATIO = 3.0  # of a nonlinear transform to the linear one


@storable("log_transform", "origin unit max_distance curvature mean scale")
@dataclass
class LogTransform:
    """`log(1 + curvature * distance)`, standardized, where `distance = (y - origin) / unit`.

    It extrapolates linearly outside the training range, so it is a bijection of the real line and never overflows.
    """

    origin: float  # the minimum or maximum target
    unit: float  # the mean of `y - origin`; negative if `origin` is the maximum
    max_distance: float
    curvature: float = 0.0  # 0 is linear
    mean: float = 0.0
    scale: float = 1.0

    @classmethod
    def create_linear(cls, y: np.ndarray, origin: float) -> LogTransform:
        unit = float(np.mean(y - origin))
        return cls(origin, unit, float(np.max((y - origin) / unit)))

    @classmethod
    def fit(cls, y: np.ndarray, predictions: np.ndarray, errors: np.ndarray) -> LogTransform:
        """Maximum likelihood for Laplace `errors` whose scale grows linearly with `predictions`."""
        linear = cls.create_linear(y, y.min())
        # A logarithm at a point mass would only widen the gap between that value and the others.
        origins = [origin for origin in (y.min(), y.max()) if np.mean(y == origin) < _MAX_POINT_MASS]
        candidates = [
            replace(cls.create_linear(y, origin), curvature=curvature)
            for origin in origins
            for curvature in _CURVATURE_GRID
        ]

        def compute_loss(transform: LogTransform) -> float:
            distances = transform._compute_distances(predictions).clip(0, transform.max_distance)
            relative_scales = 1 + transform.curvature * distances
            base_scale = np.mean(np.abs(errors / linear.unit) / relative_scales) + 1e-12
            penalty = _MIN_LOG_LIKELIHOOD_RATIO * bool(transform.curvature)
            return float(np.log(base_scale * relative_scales).sum() + penalty)

        return min([linear, *candidates], key=compute_loss).standardize(y)

    def standardize(self, y: np.ndarray) -> LogTransform:
        """An increasing copy that maps y to mean 0 and variance 1."""
        values = self.apply(y)
        return replace(self, mean=float(values.mean()), scale=float(values.std() * np.sign(self.unit)))

    def apply(self, y: np.ndarray) -> np.ndarray:
        values = self._compute_distances(y)
        if self.curvature:
            clipped = values.clip(0, self.max_distance)
            extrapolation = (values - clipped) * self.curvature / (1 + self.curvature * clipped)
            values = np.log1p(self.curvature * clipped) + extrapolation
        return np.asarray((values - self.mean) / self.scale)

    def invert(self, values: np.ndarray) -> np.ndarray:
        values = values * self.scale + self.mean
        if self.curvature:
            clipped = values.clip(0, np.log1p(self.curvature * self.max_distance))
            values = (np.expm1(clipped) + (values - clipped) * np.exp(clipped)) / self.curvature
        return np.asarray(self.origin + self.unit * values)

    def _compute_distances(self, y: np.ndarray) -> np.ndarray:
        return np.asarray((y - self.origin) / self.unit)
