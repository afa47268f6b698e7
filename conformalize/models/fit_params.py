"""The keyword arguments that `fit` passes to the wrapped model."""

from collections.abc import Iterator

import numpy as np
from sklearn.pipeline import Pipeline

from conformalize.data.containers import (
    as_array,
    count_rows,
    get_column_names,
    is_frame,
    select_columns,
    take_rows,
    to_indexable,
)
from conformalize.data.row_hashes import hash_rows
from conformalize.data.types import Estimator, Features, FeaturesLike, FitParams, RowIndex, TargetLike

_VALIDATION_TARGET_PARAMS = {"eval_X": "eval_y", "X_val": "y_val"}  # by the parameter that has the features
VALIDATION_PARAMS = ("eval_set", *_VALIDATION_TARGET_PARAMS, *_VALIDATION_TARGET_PARAMS.values())
_INITIAL_MODEL_PARAMS = ("init_model", "xgb_model")
# Arguments that describe validation rows or columns, even if their length equals the number of training rows.
_UNSLICED_SUFFIXES = ("_val", "_eval_set", "_feature", "_features", "_name", "feature_weights", "callbacks")


def strip_step_prefix(name: str) -> str:
    """`sample_weight` for `step__sample_weight`."""
    return name.rpartition("__")[2]


def take_params(params: FitParams, rows: RowIndex, row_count: int) -> FitParams:
    """Select `rows` from each argument that has `row_count` values, and keep the other arguments whole."""
    selected = dict(params)
    for name, value in params.items():
        base_name = strip_step_prefix(name)
        if base_name.startswith("eval_") or base_name.endswith(_UNSLICED_SUFFIXES):
            continue
        is_sequence = isinstance(value, list | tuple) or bool(getattr(value, "shape", ()))
        if is_sequence and count_rows(value) == row_count:
            selected[name] = take_rows(value, rows)
    return selected


def validate_weights(name: str, values: TargetLike, row_count: int) -> np.ndarray:
    """The argument `name` as a float array with one weight for each row."""
    weights = np.asarray(as_array(values), dtype=np.float64)
    if weights.shape != (row_count,):
        raise ValueError(f"{name} has shape {weights.shape}, but X has {row_count} rows.")
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise ValueError(f"{name} must be finite, not negative, and not all zero weights.")
    return weights


def validate_sample_weights(params: FitParams, row_count: int) -> FitParams:
    """A copy of `params` in which each `sample_weight` is validated and converted to a float array."""
    validated = dict(params)
    for name, value in params.items():
        if strip_step_prefix(name) == "sample_weight" and value is not None:
            validated[name] = validate_weights(name, value, row_count)
    return validated


def find_sample_weight(params: FitParams) -> np.ndarray | None:
    return next((value for name, value in params.items() if strip_step_prefix(name) == "sample_weight"), None)


def find_initial_model_param(params: FitParams) -> str | None:
    """The name of an argument that continues training from a fitted model, or None if there is none."""
    for name, value in params.items():
        if strip_step_prefix(name) in _INITIAL_MODEL_PARAMS and value is not None:
            return name
    return None


def get_weight_parameter_name(model: Estimator) -> str:
    """The name of `sample_weight` without metadata routing. A Pipeline passes it to its last step."""
    if isinstance(model, Pipeline):
        step_name, step = model.steps[-1]
        return f"{step_name}__{get_weight_parameter_name(step)}"
    return "sample_weight"


def iter_validation_sets(params: FitParams) -> Iterator[tuple[str, FeaturesLike, TargetLike]]:
    """The argument name, X and y of each validation set in `params`."""
    for name, value in params.items():
        base_name = strip_step_prefix(name)
        if value is None:
            continue
        if base_name == "eval_set":
            for pair in value if isinstance(value, list) else [value]:
                if not isinstance(pair, tuple | list) or len(pair) != 2:
                    raise TypeError(f"{name} must be a list of (X, y) pairs, got a {type(pair).__name__}.")
                yield name, pair[0], pair[1]
        elif base_name in _VALIDATION_TARGET_PARAMS:
            target_name = name.removesuffix(base_name) + _VALIDATION_TARGET_PARAMS[base_name]
            targets = params.get(target_name)
            if targets is None:
                raise ValueError(f"{name} is set, but {target_name} is not. Pass both.")
            if not isinstance(value, tuple):
                yield name, value, targets
            elif isinstance(targets, tuple) and len(targets) == len(value):
                yield from ((name, X, y) for X, y in zip(value, targets, strict=True))
            else:
                raise ValueError(f"{name} is a tuple of length {len(value)}, so {target_name} must be one too.")


def require_disjoint_validation(params: FitParams, X: Features) -> None:
    """Raise if a validation set has rows of X, because early stopping would then depend on calibration rows."""
    validation_sets = list(iter_validation_sets(params))
    if not validation_sets:
        return
    training_hashes, counts = np.unique(hash_rows(X), return_counts=True)
    # A new row equals a row of X about as often as the rows of X equal each other.
    duplicate_rate = counts[counts > 1].sum() / counts.sum()
    for name, X_validation, _ in validation_sets:
        features = to_indexable(X_validation)
        if not count_rows(features):
            raise ValueError(f"{name} has no rows.")
        if is_frame(X) and is_frame(features) and set(get_column_names(X)) <= set(get_column_names(features)):
            features = select_columns(features, get_column_names(X))
        hashes = hash_rows(features)
        max_overlap = duplicate_rate + 0.1 + 2 * np.sqrt(duplicate_rate / len(hashes))
        if features is X or np.isin(hashes, training_hashes).mean() > max_overlap:
            raise ValueError(
                f"{name} holds rows of X, so early stopping would depend on calibration rows. Pass other rows, or omit "
                f"{name}: each fit then holds out a tenth of its training rows."
            )
