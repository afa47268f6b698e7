"""LightGBM's parameter aliases, fit arguments and low-level prediction."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, ClassVar

import joblib
import numpy as np
import polars as pl
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.utils.validation import has_fit_parameter

from conformalize.data.containers import count_rows
from conformalize.data.types import Estimator, Features, FitParams
from conformalize.models.boosters.backend import (
    OFFSET_REMEDY,
    BoosterBackend,
    FitRequest,
    is_float_matrix,
    key_by_label_code,
    require_unencoded_features,
    stack_binary_probabilities,
)
from conformalize.models.boosters.callbacks import copy_callback, has_early_stopping_callback
from conformalize.models.boosters.encoder import FeatureEncoder, find_column_indices, order_by_column, sanitize_names
from conformalize.models.boosters.validation import HOLDOUT_FRACTION, apply_class_weight

if TYPE_CHECKING:
    from lightgbm import LGBMModel

# Each tuple has the names of one parameter, with the main name first.
_CATEGORICAL = ("categorical_feature", "cat_column", "cat_feature", "categorical_column", "categorical_features")
_EARLY_STOPPING = ("early_stopping_round", "early_stopping", "n_iter_no_change", "early_stopping_rounds")
_METRIC = ("metric", "metrics", "metric_types")
_MONOTONE = ("monotone_constraints", "mc", "monotonic_cst", "monotone_constraint")
_OBJECTIVE = ("objective", "app", "loss", "application", "objective_type")
_THREADS = ("num_threads", "n_jobs", "nthread", "nthreads", "num_thread")

_PREDICTION_PARAMS = ("pred_early_stop", "pred_early_stop_freq", "pred_early_stop_margin")
_FORBIDDEN_NAME_CHARACTERS = '",:[]{} \t\r\n\0'
_FILE_ONLY = "LightGBM applies it only to data that it reads from a file"


@dataclass(frozen=True)
class LightGBMBackend(BoosterBackend):
    booster: LGBMModel

    unsupported_params: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("init_score", "eval_init_score"), OFFSET_REMEDY),
        **dict.fromkeys(("ignore_column", "ignore_feature", "blacklist"), f"{_FILE_ONLY}. Drop the columns from X"),
        **dict.fromkeys(("weight_column", "weight"), f"{_FILE_ONLY}. Pass sample_weight to fit"),
        **dict.fromkeys(("label_column", "label"), f"{_FILE_ONLY}. Pass y to fit"),
        **dict.fromkeys(
            ("group", "eval_group", "group_column", "group_id", "query", "query_id", "query_column"),
            "it defines ranking queries. To keep related rows on one side of each split, pass groups to fit",
        ),
    }
    metric_params: ClassVar[tuple[str, ...]] = ("eval_metric",)

    def validate_settings(self, params: FitParams) -> None:
        for name, objective in self._get_settings(_OBJECTIVE).items():
            if callable(objective) and is_classifier(self.booster):
                raise ValueError(
                    f"{name}={objective!r} is not supported: with a custom objective, LightGBM's predict_proba returns "
                    "raw scores. Fit the model first, and pass a function that returns probabilities to from_function."
                )

    def find_categorical_columns(self, params: FitParams, frame: pl.DataFrame) -> list[int]:
        candidates = [("categorical_feature", params.get("categorical_feature"))]
        candidates += self._get_settings(_CATEGORICAL).items()
        names = _get_column_names(params, frame.columns)
        for parameter, columns in candidates:
            if isinstance(columns, str):
                columns = _parse_column_list(parameter, columns)
            if columns is not None:
                return find_column_indices(parameter, columns, names)
        return []

    def requires_label_codes(self, has_validation: bool) -> bool:
        # LightGBM does not encode eval_y, and fails on a class_weight for a class that a training fold lacks.
        return has_validation or isinstance(self.booster.class_weight, dict)

    def get_holdout_fraction(self, params: FitParams, row_count: int, has_groups: bool) -> float:
        has_rounds = any(rounds > 0 for rounds in self._get_settings(_EARLY_STOPPING).values())
        return HOLDOUT_FRACTION if has_rounds or has_early_stopping_callback(params.get("callbacks")) else 0.0

    def fit(self, request: FitRequest) -> None:
        require_unencoded_features("init_model", request)
        params = request.params
        if request.encoder is not None:
            self._declare_columns(request.encoder, params)
        if request.classes is not None:
            self._encode_class_weights(request.classes, params)
        validation = request.validation
        if request.is_holdout and is_classifier(self.booster):
            class_weight = self.booster.get_params()["class_weight"]
            validation = [apply_class_weight(validation[0], class_weight, request.training.y)]
        if validation:
            # LightGBM converts a list of rows to an array only in X.
            params["eval_X"] = tuple(
                np.asarray(rows.X) if isinstance(rows.X, list | tuple) else rows.X for rows in validation
            )
            params["eval_y"] = tuple(rows.y for rows in validation)
            params["eval_sample_weight"] = [rows.weights for rows in validation]
        callbacks = params.get("callbacks") or []
        # record_evaluation writes to the user's dict, which concurrent fits would share. It is filled afterwards.
        recorders = [callback for callback in callbacks if type(callback).__name__ == "_RecordEvaluationCallback"]
        if callbacks:
            params["callbacks"] = [copy_callback(callback) for callback in callbacks if callback not in recorders]
        request.training.fit_model(self.booster, params)
        for recorder in recorders:
            recorder.eval_result.update(self.booster.evals_result_)

    def predict(self, X: Features, params: FitParams) -> np.ndarray:
        if params or not self._accepts_low_level_call(X):
            return self._call_method("predict", X, params)
        if hasattr(self.booster, "classes_"):
            return np.asarray(self.booster.classes_[self.predict_proba(X, params).argmax(axis=1)])
        return self._predict_low_level(X)

    def predict_proba(self, X: Features, params: FitParams) -> np.ndarray:
        if params or not self._accepts_low_level_call(X):
            return self._call_method("predict_proba", X, params)
        return stack_binary_probabilities(self._predict_low_level(X))

    def predict_contributions(self, X: Features) -> np.ndarray:
        dense = X.toarray() if isinstance(X, sparse.csr_matrix) else np.asarray(X)
        values = np.asarray(self.booster.booster_.predict(dense, pred_contrib=True))
        values = values.reshape(count_rows(X), -1, self.booster.n_features_in_ + 1)
        return values[:, 0] if values.shape[1] == 1 else values

    def attach_feature_names(self, X: Features) -> Features:
        if isinstance(X, np.ndarray) and hasattr(self.booster, "feature_names_in_"):
            return pl.DataFrame(X, self.booster.feature_name_, orient="row")
        return X

    def make_quantile_model(self, quantile: float) -> Estimator | None:
        if self._get_settings(_MONOTONE):
            return None  # LightGBM refuses monotone constraints with the quantile objective
        names = ["objective", *self._get_settings(_OBJECTIVE + _METRIC)]
        model: Estimator = clone(self.booster)
        return model.set_params(alpha=quantile, **dict.fromkeys(names, "quantile"))

    def requires_pandas_input(self) -> bool:
        return bool(self.booster.booster_.pandas_categorical)

    def _get_settings(self, names: Iterable[str]) -> FitParams:
        """The parameters among `names` that are set. `get_params` would cost more than the prediction of a row."""
        attributes = vars(self.booster)
        return {name: attributes[name] for name in names if attributes.get(name) is not None}

    def _declare_columns(self, encoder: FeatureEncoder, params: FitParams) -> None:
        """Pass the feature names and the categorical columns, and replace names in constraints with indices."""
        names = _get_column_names(params, encoder.names)
        if has_fit_parameter(self.booster, "feature_name"):  # a subclass may not have it
            params["feature_name"] = sanitize_names(names, _FORBIDDEN_NAME_CHARACTERS)
        params.pop("categorical_feature", None)
        if indices := encoder.categorical_indices:
            params["categorical_feature"] = indices
            self.booster.set_params(**dict.fromkeys(self._get_settings(_CATEGORICAL), indices))
        for name, constraints in self._get_settings(_MONOTONE).items():
            if isinstance(constraints, dict):
                self.booster.set_params(**{name: order_by_column(name, constraints, names)})
        for name, constraints in self._get_settings(["interaction_constraints"]).items():
            if not isinstance(constraints, str):
                self.booster.set_params(**{name: [find_column_indices(name, group, names) for group in constraints]})

    def _encode_class_weights(self, classes: np.ndarray, params: FitParams) -> None:
        class_weight = self.booster.get_params()["class_weight"]
        if isinstance(class_weight, dict):
            self.booster.set_params(class_weight=key_by_label_code("class_weight", class_weight, classes))
        if entries := params.get("eval_class_weight"):
            by_set = dict(entries if isinstance(entries, dict) else enumerate(entries))
            for index, entry in by_set.items():
                if isinstance(entry, dict):
                    by_set[index] = key_by_label_code("eval_class_weight", entry, classes)
            params["eval_class_weight"] = by_set

    def _accepts_low_level_call(self, X: Features) -> bool:
        is_subclass = type(self.booster).__module__ != "lightgbm.sklearn"  # it may override predict
        has_custom_objective = callable(self.booster.objective_)
        return not (is_subclass or has_custom_objective) and is_float_matrix(X, self.booster.n_features_in_)

    def _predict_low_level(self, X: Features) -> np.ndarray:
        # The thread count is that of the scikit-learn interface, because LightGBM keeps it in a global variable.
        n_jobs = next(iter(self._get_settings(_THREADS).values()), None)
        settings = self._get_settings(_PREDICTION_PARAMS)
        return np.asarray(self.booster.booster_.predict(X, num_threads=_count_threads(n_jobs), **settings))

    def _call_method(self, method: str, X: Features, params: FitParams) -> np.ndarray:
        result: np.ndarray = getattr(self.booster, method)(self.attach_feature_names(X), **params)
        return result


@cache
def _count_threads(n_jobs: int | None) -> int:
    if n_jobs is None:
        return int(joblib.cpu_count(only_physical_cores=True))
    if n_jobs < 0:
        return max(int(joblib.cpu_count()) + 1 + n_jobs, 1)
    return n_jobs


def _get_column_names(params: FitParams, frame_names: list[str]) -> list[str]:
    """The fit argument `feature_name` if it is set, and otherwise the names in the frame."""
    names = params.get("feature_name")
    return frame_names if names is None or isinstance(names, str) else [str(name) for name in names]


def _parse_column_list(parameter: str, text: str) -> list[str] | list[int] | None:
    """The columns in "name:a,b" or "0,2", or None for "auto"."""
    if text in ("auto", ""):
        return None
    if text.startswith("name:"):
        return text.removeprefix("name:").split(",")
    if not text.replace(",", "").replace(" ", "").isdecimal():
        raise ValueError(f"{parameter} must be a list, or a string such as '0,2' or 'name:a,b', got {text!r}.")
    return [int(index) for index in text.split(",")]
