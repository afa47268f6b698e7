"""XGBoost's parameters, fit arguments and low-level prediction."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import polars as pl
from sklearn.base import clone, is_classifier

from conformalize.data.dtypes import is_text
from conformalize.data.types import Estimator, Features, FitParams
from conformalize.models.boosters.backend import (
    OFFSET_REMEDY,
    BoosterBackend,
    FitRequest,
    is_float_matrix,
    require_unencoded_features,
    stack_binary_probabilities,
)
from conformalize.models.boosters.callbacks import has_early_stopping_callback
from conformalize.models.boosters.encoder import FeatureEncoder, find_column_indices, order_by_column, sanitize_names
from conformalize.models.boosters.validation import HOLDOUT_FRACTION

if TYPE_CHECKING:
    from xgboost import Booster, XGBModel

_FORBIDDEN_NAME_CHARACTERS = "[]<\0"


@dataclass(frozen=True)
class XGBoostBackend(BoosterBackend):
    booster: XGBModel

    unsupported_params: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("base_margin", "base_margin_eval_set"), OFFSET_REMEDY),
        "class_weight": "XGBoost ignores it. Set scale_pos_weight, or pass sample_weight to fit",
    }

    def validate_settings(self, params: FitParams) -> None:
        settings = self.booster.get_params()
        if is_classifier(self.booster) and settings["objective"] == "binary:logitraw":
            raise ValueError(
                "objective='binary:logitraw' is not supported: predict_proba would return raw scores. Use "
                "objective='binary:logistic'."
            )
        for name in ("quantile_alpha", "expectile_alpha"):
            if np.size(settings.get(name, 0)) > 1:
                raise ValueError(
                    f"{name}={settings[name]!r} is not supported: it predicts several values for one target. Set one "
                    "value. method='cqr' fits the lower and upper quantiles itself."
                )

    def find_categorical_columns(self, params: FitParams, frame: pl.DataFrame) -> list[int]:
        types = self.booster.feature_types
        if types is None:
            return []
        if len(types) != frame.width:
            raise ValueError(f"feature_types has length {len(types)}, but X has {frame.width} columns.")
        for feature_type, column in zip(types, frame, strict=True):
            if feature_type != "c" and is_text(column.dtype):
                raise ValueError(
                    f"feature_types has {feature_type!r} for the text column {column.name!r}. Use 'c', or convert the "
                    "column to numbers."
                )
        return [index for index, feature_type in enumerate(types) if feature_type == "c"]

    def requires_label_codes(self, has_validation: bool) -> bool:
        return True

    def get_holdout_fraction(self, params: FitParams, row_count: int, has_groups: bool) -> float:
        stops_early = self.booster.early_stopping_rounds or has_early_stopping_callback(self.booster.callbacks)
        return HOLDOUT_FRACTION if stops_early else 0.0

    def fit(self, request: FitRequest) -> None:
        require_unencoded_features("xgb_model", request)
        params = request.params
        for callback in self.booster.callbacks or ():
            if has_early_stopping_callback([callback]):  # a clone keeps the history of the user's own earlier fit
                vars(callback).update(stopping_history={}, best_scores={}, current_rounds=0)
        if request.validation:
            params["eval_set"] = [(rows.X, rows.y) for rows in request.validation]
            if any(rows.weights is not None for rows in request.validation):
                params["sample_weight_eval_set"] = [rows.weights for rows in request.validation]
        if request.encoder is None:
            request.training.fit_model(self.booster, params)
            return
        names = sanitize_names(request.encoder.names, _FORBIDDEN_NAME_CHARACTERS)
        self._declare_columns(request.encoder)
        if params.get("xgb_model") is not None:
            params["xgb_model"] = _load_without_names(params["xgb_model"], names)
        request.training.fit_model(self.booster, params)
        if self.booster.booster != "gblinear":  # its predict would refuse a matrix without names
            self.booster.get_booster().feature_names = names

    def predict(self, X: Features, params: FitParams) -> np.ndarray:
        if params or hasattr(self.booster, "n_classes_") or not self._accepts_low_level_call(X):
            return np.asarray(self.booster.predict(X, **params))
        return self._predict_low_level(X)

    def predict_proba(self, X: Features, params: FitParams) -> np.ndarray:
        predicts_labels = self.booster.objective == "multi:softmax"
        if params or predicts_labels or not self._accepts_low_level_call(X):
            return np.asarray(self.booster.predict_proba(X, **params))
        return stack_binary_probabilities(self._predict_low_level(X))

    def predict_contributions(self, X: Features) -> np.ndarray:
        from xgboost import DMatrix

        matrix = DMatrix(
            X, missing=self.booster.missing, feature_types=self.booster.feature_types, enable_categorical=True
        )
        return self.booster.get_booster().predict(
            matrix, pred_contribs=True, validate_features=False, iteration_range=self._get_iteration_range()
        )

    def make_quantile_model(self, quantile: float) -> Estimator | None:
        if self.booster.booster == "gblinear":
            return None  # the quantile objective refits tree leaves
        model = clone(self.booster)
        model.set_params(objective="reg:quantileerror", quantile_alpha=quantile, eval_metric=None)
        if "disable_default_eval_metric" in model.get_params():
            model.set_params(disable_default_eval_metric=False)
        for callback in model.callbacks or ():
            if has_early_stopping_callback([callback]) and hasattr(callback, "metric_name"):
                callback.metric_name = callback.maximize = None
        quantile_model: Estimator = model
        return quantile_model

    def _declare_columns(self, encoder: FeatureEncoder) -> None:
        """Declare the categorical columns, and replace names in constraints with indices."""
        booster, names = self.booster, encoder.names
        if encoder.categorical_indices:
            for parameter, value in (("booster", "gblinear"), ("tree_method", "exact")):
                if getattr(booster, parameter) == value:
                    raise ValueError(
                        f"{parameter}={value!r} does not support the categorical column "
                        f"{names[encoder.categorical_indices[0]]!r}. Omit {parameter}, or one-hot encode the column."
                    )
            types = booster.feature_types
            if types is None:
                types = ["q" if vocabulary is None else "c" for vocabulary in encoder.vocabularies]
            booster.set_params(enable_categorical=True, feature_types=list(types))
        monotone, interaction = booster.monotone_constraints, booster.interaction_constraints
        if isinstance(monotone, dict):
            booster.set_params(monotone_constraints=tuple(order_by_column("monotone_constraints", monotone, names)))
        if interaction is not None and not isinstance(interaction, str):
            indices = [find_column_indices("interaction_constraints", group, names) for group in interaction]
            booster.set_params(interaction_constraints=json.dumps(indices))

    def _accepts_low_level_call(self, X: Features) -> bool:
        is_subclass = type(self.booster).__module__ != "xgboost.sklearn"  # it may override predict
        if is_subclass or self.booster.booster == "gblinear":
            return False
        return is_float_matrix(X, self.booster.get_booster().num_features())

    def _get_iteration_range(self) -> tuple[int, int]:
        best_iteration = self.booster.get_booster().attr("best_iteration")
        if best_iteration is None or self.booster.booster == "gblinear":
            return 0, 0  # all iterations
        return 0, int(best_iteration) + 1

    def _predict_low_level(self, X: Features) -> np.ndarray:
        predictions: np.ndarray = self.booster.get_booster().inplace_predict(
            X, iteration_range=self._get_iteration_range(), missing=self.booster.missing, validate_features=False
        )
        return predictions


def _load_without_names(initial_model: Booster | XGBModel | str | os.PathLike[str], names: list[str]) -> Booster:
    """A copy of `xgb_model` that can continue training on a matrix whose columns are `names`."""
    from xgboost import Booster, XGBModel

    if isinstance(initial_model, XGBModel):
        initial_model = initial_model.get_booster()
    booster = initial_model.copy() if isinstance(initial_model, Booster) else Booster(model_file=initial_model)
    if booster.feature_names is not None and list(booster.feature_names) != names:
        raise ValueError(f"xgb_model has the features {booster.feature_names}, but X has the columns {names}.")
    booster.feature_names = None
    return booster
