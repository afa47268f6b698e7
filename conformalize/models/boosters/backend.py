"""The protocol that each booster library implements."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import polars as pl

from conformalize.data.labels import encode_labels
from conformalize.data.types import Estimator, Features, FitParams
from conformalize.models.boosters.encoder import FeatureEncoder
from conformalize.models.boosters.validation import LabeledRows

OFFSET_REMEDY = (
    "an offset is not part of the booster's predictions, so calibration would omit it. Pass it as a column of X, or "
    "for an exposure, fit y / exposure with sample_weight=exposure"
)


@dataclass(frozen=True)
class FitRequest:
    """The encoded input of one fit."""

    training: LabeledRows
    validation: list[LabeledRows]
    is_holdout: bool  # whether `validation` was split from the training rows, as opposed to passed by the user
    params: FitParams  # the remaining fit arguments, in a dict that the backend may modify
    encoder: FeatureEncoder | None  # None unless X is a frame
    classes: np.ndarray | None  # the label of each code in y, or None if y is not encoded


class BoosterBackend(Protocol):
    """One library's conventions, applied to one booster. A backend holds no state besides that booster."""

    # Constructor parameters and fit arguments that are refused, each with the reason and the remedy.
    unsupported_params: ClassVar[Mapping[str, str]] = {}
    # Fit arguments that set the validation metric. Quantile models do not receive them.
    metric_params: ClassVar[tuple[str, ...]] = ()
    # False if a polars Categorical column crashes a booster that was fitted without the adapter.
    accepts_polars_categorical: ClassVar[bool] = True

    def validate_settings(self, params: FitParams) -> None:
        """Raise if a parameter has a value that is not supported. `params` are the fit arguments."""

    def find_categorical_columns(self, params: FitParams, frame: pl.DataFrame) -> list[int]:
        """The indices of the columns that the user declared categorical."""

    def find_free_text_columns(self, params: FitParams, frame: pl.DataFrame) -> list[int]:
        """The indices of the columns that the booster tokenizes itself."""
        return []

    def requires_label_codes(self, has_validation: bool) -> bool:
        """Whether a classifier's labels must be 0, 1, 2 and so on."""
        return False

    def get_holdout_fraction(self, params: FitParams, row_count: int, has_groups: bool) -> float:
        """The fraction of the training rows to split off for early stopping, if the user passes no validation set."""

    def encode_features(self, encoder: FeatureEncoder, X: Features) -> Features:
        """X in the form that `fit`, `predict` and `predict_proba` receive."""
        return encoder.encode_matrix(X)

    def fit(self, request: FitRequest) -> None:
        """Fit the booster, which is a private copy whose parameters may be modified."""

    def predict(self, X: Features, params: FitParams) -> np.ndarray:
        """The result of the booster's `predict` for encoded features."""

    def predict_proba(self, X: Features, params: FitParams) -> np.ndarray:
        """The result of the booster's `predict_proba` for encoded features."""

    def predict_contributions(self, X: Features) -> np.ndarray:
        """SHAP values for encoded features, as `(rows, features + 1)` or `(rows, outputs, features + 1)`."""

    def attach_feature_names(self, X: Features) -> Features:
        """Encoded features in the container that the booster's scikit-learn methods accept without a warning."""
        return X

    def make_quantile_model(self, quantile: float) -> Estimator | None:
        """An unfitted copy that minimizes, and stops early on, the pinball loss. None if the settings exclude it."""

    def requires_pandas_input(self) -> bool:
        """Whether this booster, fitted without the adapter, reads its categories only from a pandas frame."""
        return False


def is_float_matrix(X: Features, column_count: int) -> bool:
    """Whether X needs none of the checks and conversions of a booster's scikit-learn interface."""
    if type(X) is not np.ndarray:
        return False
    return X.dtype in (np.float64, np.float32) and X.shape[1:] == (column_count,) and len(X) > 0


def require_unencoded_features(parameter: str, request: FitRequest) -> None:
    """Refuse to continue training a model whose category codes may differ from the encoder's."""
    if request.params.get(parameter) is None or request.encoder is None:
        return
    if indices := request.encoder.categorical_indices:
        raise ValueError(
            f"{parameter} is not supported with the categorical column {request.encoder.names[indices[0]]!r}, because "
            f"the initial model has other category codes. Omit {parameter}, or finish training first and pass the "
            "model in a FrozenEstimator."
        )


def stack_binary_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """`(rows, classes)` from the output of a low-level predict, which has only the positive class of two."""
    if probabilities.ndim == 2:
        return probabilities
    return np.column_stack([1.0 - probabilities, probabilities])


def key_by_label_code(parameter: str, weights: dict[int | str, float], classes: np.ndarray) -> dict[int, float]:
    """A weight for each label code. As in scikit-learn, an absent label is an error only if a class has no weight."""
    codes = encode_labels(list(weights), classes).tolist() if weights else []
    by_code = dict(zip(codes, weights.values(), strict=True))
    if -1 in codes and len(by_code) <= len(classes):
        raise ValueError(f"{parameter} has the label {list(weights)[codes.index(-1)]!r}, which the training rows lack.")
    return {code: by_code.get(code, 1) for code in range(len(classes))}
