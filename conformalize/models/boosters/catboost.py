"""CatBoost's parameters, fit arguments and input frames."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import polars as pl

from conformalize.data.containers import as_polars
from conformalize.data.dtypes import as_text
from conformalize.data.encoding import encode_frame
from conformalize.data.types import Estimator, Features, FitParams
from conformalize.models.boosters.backend import OFFSET_REMEDY, BoosterBackend, FitRequest, require_unencoded_features
from conformalize.models.boosters.callbacks import copy_callback
from conformalize.models.boosters.encoder import FeatureEncoder, find_column_indices
from conformalize.models.boosters.validation import HOLDOUT_FRACTION

if TYPE_CHECKING:
    from catboost import CatBoost, Pool

_COLUMN_PARAMS = ("cat_features", "text_features")
_EARLY_STOPPING = ("early_stopping_rounds", "od_wait", "od_type", "od_pval", "use_best_model")
_LOSS = ("loss_function", "objective")
_MULTI_VALUE_LOSSES = ("RMSEWithUncertainty", "MultiQuantile")
_MISSING_CATEGORY = -1  # CatBoost refuses NaN in a categorical column


@dataclass(frozen=True)
class CatBoostBackend(BoosterBackend):
    booster: CatBoost

    unsupported_params: ClassVar[Mapping[str, str]] = {
        "baseline": OFFSET_REMEDY,
        "save_snapshot": "each fit would resume from the snapshot of a fit on other rows. Omit it",
        "embedding_features": "a column must hold scalars. Expand each embedding into numeric columns",
        "column_description": "it describes a file, and X is in memory. Set cat_features and text_features",
        **dict.fromkeys(("graph", "pairs"), "it links rows by index, and each fit gets a subset of the rows. Omit it"),
    }
    accepts_polars_categorical: ClassVar[bool] = False

    def validate_settings(self, params: FitParams) -> None:
        for name in _LOSS:
            loss = self.booster.get_param(name)
            if isinstance(loss, str) and loss.startswith(_MULTI_VALUE_LOSSES):
                raise ValueError(
                    f"{name}={loss!r} is not supported: it predicts several values for one target. Use 'RMSE' with "
                    "method='normalized' or method='cqr', which fit the scale or the quantiles themselves."
                )

    def find_categorical_columns(self, params: FitParams, frame: pl.DataFrame) -> list[int]:
        return find_column_indices("cat_features", self._get_setting("cat_features", params), frame.columns)

    def find_free_text_columns(self, params: FitParams, frame: pl.DataFrame) -> list[int]:
        indices = find_column_indices("text_features", self._get_setting("text_features", params), frame.columns)
        if indices:  # `encode_features` reads them from the booster
            self.booster.set_params(text_features=indices)
        return indices

    def get_holdout_fraction(self, params: FitParams, row_count: int, has_groups: bool) -> float:
        settings = self.booster.get_params() | {name: value for name, value in params.items() if value is not None}
        if fraction := settings.get("eval_fraction"):  # CatBoost splits the rows itself, regardless of groups
            return float(fraction) if has_groups else 0.0
        return HOLDOUT_FRACTION if any(settings.get(name) for name in _EARLY_STOPPING) else 0.0

    def encode_features(self, encoder: FeatureEncoder, X: Features) -> Features:
        frame = as_polars(encoder.select_columns(X))
        text_indices = find_column_indices("text_features", self.booster.get_param("text_features"), encoder.names)
        columns = []
        for index, (name, vocabulary) in enumerate(zip(encoder.names, encoder.vocabularies, strict=True)):
            column = frame.to_series(index)
            if index in text_indices:
                columns.append(as_text(column).fill_null("").alias(name))
            elif vocabulary is None:
                columns.append(pl.Series(name, encode_frame(column.to_frame(), [None])[:, 0]))
            else:
                columns.append(pl.Series(name, vocabulary.encode(column, _MISSING_CATEGORY).astype(np.int32)))
        return pl.DataFrame(columns)

    def fit(self, request: FitRequest) -> None:
        require_unencoded_features("init_model", request)
        params = request.params
        for name in _COLUMN_PARAMS:
            columns = self._get_setting(name, params)
            params.pop(name, None)
            if columns is not None and (request.encoder is None or name == "cat_features"):
                self.booster.set_params(**{name: columns})
        if request.encoder is not None and request.encoder.categorical_indices:
            self.booster.set_params(cat_features=request.encoder.categorical_indices)
        if request.is_holdout and self.booster.get_param("eval_fraction"):
            self.booster.set_params(eval_fraction=0.0)
        if request.validation:
            params["eval_set"] = [self._build_pool(rows.X, rows.y, rows.weights) for rows in request.validation]
        if params.get("callbacks"):
            params["callbacks"] = [copy_callback(callback) for callback in params["callbacks"]]
        request.training.fit_model(self.booster, params)

    def predict(self, X: Features, params: FitParams) -> np.ndarray:
        return np.asarray(self.booster.predict(X, **params))

    def predict_proba(self, X: Features, params: FitParams) -> np.ndarray:
        return np.asarray(self.booster.predict_proba(X, **params))

    def predict_contributions(self, X: Features) -> np.ndarray:
        return np.asarray(self.booster.get_feature_importance(self._build_pool(X), type="ShapValues"))

    def make_quantile_model(self, quantile: float) -> Estimator | None:
        settings = self.booster.get_params()
        for name in (*_LOSS, "eval_metric"):  # the validation metric defaults to the loss
            settings.pop(name, None)
        if settings.get("leaf_estimation_method") == "Newton":  # the pinball loss has no second derivative
            del settings["leaf_estimation_method"]
        model: Estimator = type(self.booster)(**settings, loss_function=f"Quantile:alpha={quantile}")
        return model

    def _get_setting(self, name: str, params: FitParams) -> list[str | int] | None:
        """A list of columns from the fit arguments or else the constructor. CatBoost refuses an array of them."""
        columns = params.get(name)
        if columns is None:
            columns = self.booster.get_param(name)
        return columns.tolist() if hasattr(columns, "tolist") else columns  # type: ignore[no-any-return]

    def _build_pool(self, X: Features, y: np.ndarray | None = None, weights: np.ndarray | None = None) -> Pool:
        from catboost import Pool

        return Pool(X, y, weight=weights, **{name: self.booster.get_param(name) for name in _COLUMN_PARAMS})
