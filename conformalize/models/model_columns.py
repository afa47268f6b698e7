"""The columns of X that a fitted model reads."""

from functools import partial

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from conformalize.data.containers import get_shape
from conformalize.data.types import ColumnKey, Features, FeaturesLike
from conformalize.models.column_probe import ColumnEffect, probe_columns
from conformalize.models.input_paths import (
    ColumnSubset,
    InputPath,
    find_named_columns,
    get_column_keys,
    iter_input_paths,
)

_MAX_PROBED_ARRAY_COLUMNS = 64

# Each input column of these scikit-learn transformers reaches their output, so they need no probe.
_COLUMN_PRESERVING_TRANSFORMERS = frozenset(
    {
        "MaxAbsScaler",
        "MinMaxScaler",
        "Normalizer",
        "OneHotEncoder",
        "OrdinalEncoder",
        "PCA",
        "PolynomialFeatures",
        "PowerTransformer",
        "QuantileTransformer",
        "RobustScaler",
        "SimpleImputer",
        "SplineTransformer",
        "StandardScaler",
    }
)


def find_model_columns(fitted_model: object, X: Features, seed: int) -> list[ColumnKey] | None:
    """The columns of X that reach a final estimator of `fitted_model`, in the order of X.

    The keys are names for a frame and indices otherwise. The result is None if X is not two-dimensional, and empty if
    no column has an effect. Transform steps and opaque models are probed on a sample of X. A column counts as read if
    its probe fails or X is too wide to probe it. An effect on a very small fraction of rows can be missed, so the
    model must still receive the other columns unchanged.
    """
    all_keys = get_column_keys(X)
    if all_keys is None:
        return None
    keys = find_named_columns(fitted_model, all_keys)
    if keys != all_keys:
        X = ColumnSubset(keys).transform(X)
    is_read = np.zeros(len(keys), bool)
    for path in iter_input_paths(fitted_model, exhaustive=True):
        candidates = _find_selected_columns(path.steps[0], keys) if path.steps else np.ones(len(keys), bool)
        if _reads_all_candidates(path):
            is_read |= candidates
        else:
            indices = np.flatnonzero(candidates & ~is_read).tolist()
            effects = probe_columns(partial(_compute_outputs, path), X, indices, seed)
            is_read[[index for index, effect in effects.items() if effect is not ColumnEffect.NONE]] = True
        if is_read.all():
            break
    read_keys = {keys[index] for index in np.flatnonzero(is_read).tolist()}
    return [key for key in all_keys if key in read_keys]


def find_hashed_columns(fitted_model: object, X: Features, seed: int, is_frozen: bool) -> list[ColumnKey] | None:
    """`find_model_columns` for row hashes and the schema. Auxiliary models must not use it.

    A frozen model without transform steps counts as reading every column of a wide numeric array, such as embeddings.
    The cost of a probe is quadratic in the width, and there it would be many times the cost of calibration.
    """
    is_numeric_matrix = isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "biuf"
    is_wide = is_numeric_matrix and get_shape(X)[1] > _MAX_PROBED_ARRAY_COLUMNS
    if is_frozen and is_wide and not any(path.steps for path in iter_input_paths(fitted_model, exhaustive=True)):
        return get_column_keys(X)
    return find_model_columns(fitted_model, X, seed)


def predict_continuous(model: object, X: Features) -> FeaturesLike:
    """The model's most informative output."""
    names = ("predict_proba", "decision_function", "score_samples")
    method_name = next((name for name in names if hasattr(model, name)), "predict")
    outputs: FeaturesLike = getattr(model, method_name)(X)
    return outputs


def _compute_outputs(path: InputPath, X: Features) -> FeaturesLike:
    X = path.transform(X)
    return X if path.opaque_model is None else predict_continuous(path.opaque_model, X)


def _reads_all_candidates(path: InputPath) -> bool:
    """Whether every column that `_find_selected_columns` keeps is known to reach a transparent final estimator."""
    steps = path.steps[1:] if path.steps and _only_selects_columns(path.steps[0]) else path.steps
    return path.opaque_model is None and all(map(_preserves_columns, steps))


def _only_selects_columns(step: BaseEstimator) -> bool:
    if type(step) is not ColumnTransformer:
        return _is_selector(step)
    return all(
        isinstance(selection, list) and (transformer == "drop" or _preserves_columns(transformer))
        for _, transformer, selection in step.transformers_
    )


def _preserves_columns(step: BaseEstimator) -> bool:
    if type(step) is Pipeline:
        return all(_preserves_columns(nested_step) for _, nested_step in step.steps)
    if type(step) is FunctionTransformer:  # a ColumnTransformer fits one for "passthrough"
        return step.func is None
    return type(step).__module__.startswith("sklearn.") and type(step).__name__ in _COLUMN_PRESERVING_TRANSFORMERS


def _is_selector(step: object) -> bool:
    return type(step).__module__.startswith("sklearn.feature_selection.")


def _find_selected_columns(step: BaseEstimator, keys: list[ColumnKey]) -> np.ndarray:
    """A mask that excludes the columns which `step` drops by its public attributes, however wide X is."""
    if getattr(step, "n_features_in_", None) != len(keys):
        return np.ones(len(keys), bool)
    if _is_selector(step) and hasattr(step, "get_support"):
        return np.asarray(step.get_support())
    if type(step) is not ColumnTransformer:  # a subclass may select other columns
        return np.ones(len(keys), bool)
    is_selected = np.zeros(len(keys), bool)
    indices_by_key = {key: index for index, key in enumerate(keys)}
    for _, transformer, selection in step.transformers_:
        if isinstance(transformer, str) and transformer == "drop":
            continue
        items = np.atleast_1d(np.asarray(selection, dtype=object)).tolist()
        if all(isinstance(item, str) and item in indices_by_key for item in items):
            is_selected[[indices_by_key[item] for item in items]] = True
        elif all(isinstance(item, int | np.integer | np.bool_) for item in items):
            is_selected[np.array(items)] = True
        else:  # a slice, for example
            is_selected[:] = True
    return is_selected
