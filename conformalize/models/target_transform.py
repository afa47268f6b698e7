"""The scale on which a `TransformedTargetRegressor` works, and on which it is calibrated."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.preprocessing import FunctionTransformer, QuantileTransformer

from conformalize.data.persistence import storable
from conformalize.data.types import Estimator
from conformalize.models.inspection import iter_layers

_PROBES = np.array([0.25, 0.5, 0.75])  # inside the domain of log, root, logit and Box-Cox


@storable("target_transform", "transformer floor reference")
@dataclass
class TargetTransform:
    transformer: TransformerMixin
    floor: float = -np.inf  # 0 where the transform is undefined for negative targets
    reference: float = 0.0  # a value inside the transform's range

    @classmethod
    def from_model(cls, model: Estimator) -> TargetTransform | None:
        """None where the original scale is used: a linear transform changes nothing, and others have no inverse."""
        transformers = [
            layer.transformer_ for layer in iter_layers(model) if isinstance(layer, TransformedTargetRegressor)
        ]
        if (
            not transformers
            or isinstance(transformers[0], QuantileTransformer)
            or getattr(transformers[0], "n_features_in_", 1) != 1
        ):
            return None
        transform = cls(transformers[0])
        probed = transform.forward(_PROBES)
        first, second = np.diff(probed)
        if not (first > 0 and second > 0) or np.isclose(first, second, rtol=1e-12, atol=0):
            return None
        return cls(
            transformers[0],
            -np.inf if np.isfinite(transform.forward(np.array([-1e-300]))[0]) else 0.0,
            float(probed[0]),
        )

    @property
    def is_learned(self) -> bool:
        """Whether it differs from fold to fold."""
        return not isinstance(self.transformer, FunctionTransformer)

    def forward(self, values: np.ndarray) -> np.ndarray:
        """NaN outside the transform's domain."""
        valid = np.isfinite(values) & (values > 0 if getattr(self.transformer, "method", "") == "box-cox" else True)
        return _apply_to_valid(self.transformer.transform, values, valid)

    def inverse(self, bounds: np.ndarray) -> np.ndarray:
        """Bounds on the original scale."""
        restored = _apply_to_valid(self.transformer.inverse_transform, bounds, np.isfinite(bounds))
        # A bound may lie outside the transform's range, where the inverse is wrong: a negative root has a square.
        in_range = np.abs(self.forward(restored) - bounds) <= 1e-6 * np.abs(bounds) + 1e-9 * np.abs(self.reference)
        return np.where(in_range, restored, np.where(bounds > self.reference, np.inf, self.floor))


def _apply_to_valid(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    result = np.full(np.shape(values), np.nan)
    if valid.any():
        with np.errstate(all="ignore"):
            result[valid] = np.asarray(function(values[valid].reshape(-1, 1)), dtype=np.float64).ravel()
    return result
