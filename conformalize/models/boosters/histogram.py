"""scikit-learn's `HistGradientBoostingRegressor` and `HistGradientBoostingClassifier`."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from sklearn.base import clone

from conformalize.data.types import Estimator, Features, FitParams
from conformalize.models.boosters.backend import BoosterBackend, FitRequest, key_by_label_code
from conformalize.models.boosters.encoder import FeatureEncoder, find_column_indices
from conformalize.models.boosters.validation import apply_class_weight

if TYPE_CHECKING:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

_AUTO_EARLY_STOPPING_ROWS = 10_000  # early_stopping="auto" is enabled above this row count


@dataclass(frozen=True)
class HistogramBackend(BoosterBackend):
    booster: HistGradientBoostingRegressor | HistGradientBoostingClassifier

    def validate_settings(self, params: FitParams) -> None:
        """scikit-learn validates every parameter by name."""

    def find_categorical_columns(self, params: FitParams, frame: pl.DataFrame) -> list[int]:
        columns = self.booster.categorical_features
        if isinstance(columns, str) and columns == "from_dtype":
            return []
        return find_column_indices("categorical_features", columns, frame.columns)

    def requires_label_codes(self, has_validation: bool) -> bool:
        # scikit-learn looks up class_weight by label code, and the codes differ if a training fold lacks a class.
        return isinstance(getattr(self.booster, "class_weight", None), dict)

    def get_holdout_fraction(self, params: FitParams, row_count: int, has_groups: bool) -> float:
        stops_early, size = self.booster.early_stopping, self.booster.validation_fraction
        if stops_early == "auto":
            stops_early = row_count > _AUTO_EARLY_STOPPING_ROWS
        if not (has_groups and stops_early) or size is None:  # scikit-learn splits the rows itself, but not by group
            return 0.0
        return float(size) / row_count if isinstance(size, Integral) else float(size)

    def encode_features(self, encoder: FeatureEncoder, X: Features) -> Features:
        # A frame, because monotonic_cst may name columns.
        return pl.DataFrame(encoder.encode_matrix(X), encoder.names, orient="row")

    def fit(self, request: FitRequest) -> None:
        training, params = request.training, request.params
        if request.encoder is not None and request.encoder.categorical_indices:
            self.booster.set_params(categorical_features=request.encoder.categorical_indices)
            self._validate_interactions(request.encoder)
        if request.classes is not None:
            self._encode_class_weight(request.classes)
        if isinstance(training.X, pl.DataFrame):  # binning fails on a column that has only NaN
            columns = [column.fill_nan(0) if column.is_nan().all() else column for column in training.X]
            training = replace(training, X=pl.DataFrame(columns))
        if len(request.validation) > 1:
            raise ValueError(f"{type(self.booster).__name__} takes one validation set, got {len(request.validation)}.")
        for rows in request.validation:
            if request.is_holdout:
                rows = apply_class_weight(rows, getattr(self.booster, "class_weight", None), training.y)
            params |= {"X_val": rows.X, "y_val": rows.y, "sample_weight_val": rows.weights}
        training.fit_model(self.booster, params)

    def predict(self, X: Features, params: FitParams) -> np.ndarray:
        return np.asarray(self.booster.predict(X, **params))

    def predict_proba(self, X: Features, params: FitParams) -> np.ndarray:
        return np.asarray(self.booster.predict_proba(X, **params))

    def predict_contributions(self, X: Features) -> np.ndarray:
        raise TypeError(
            f"{type(self.booster).__name__} computes no SHAP values. Pass adapter.booster and "
            "adapter.encode_features(X) to an explainer."
        )

    def make_quantile_model(self, quantile: float) -> Estimator | None:
        model: Estimator = clone(self.booster)
        return model.set_params(loss="quantile", quantile=quantile, scoring="loss")

    def _encode_class_weight(self, classes: np.ndarray) -> None:
        weights = self.booster.class_weight
        has_code_keys = isinstance(classes[0], str) and not any(isinstance(key, str) for key in weights)
        if not has_code_keys:
            self.booster.set_params(class_weight=key_by_label_code("class_weight", weights, classes))

    def _validate_interactions(self, encoder: FeatureEncoder) -> None:
        """scikit-learn moves the categorical columns to the front without updating the indices in interaction_cst."""
        constraints, indices = self.booster.interaction_cst, encoder.categorical_indices
        if constraints is None or isinstance(constraints, str) or indices[-1] < len(indices):
            return
        raise ValueError(
            f"interaction_cst={constraints!r} would constrain the wrong columns, because the categorical column "
            f"{encoder.names[indices[-1]]!r} follows a numeric one. Move the categorical columns to the front of X."
        )
