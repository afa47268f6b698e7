"""The transform steps through which X reaches each final estimator of a fitted model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from conformalize.data.containers import get_column_names, get_shape, is_frame, select_columns, to_indexable
from conformalize.data.persistence import storable
from conformalize.data.types import ColumnKey, Features, FeaturesLike, Frame
from conformalize.models.boosters.adapter import BoosterAdapter
from conformalize.models.inspection import is_search

type Table = np.ndarray | sparse.csr_matrix | Frame

# An estimator of these packages passes every column of its input to its learning algorithm, unless it has a nested
# estimator or one of `_COLUMN_PARAMETERS`.
_KNOWN_PACKAGES = frozenset({"sklearn", "lightgbm", "xgboost", "catboost"})
_COLUMN_PARAMETERS = frozenset(
    {
        "ignored_features",
        "feature_weights",
        "interaction_constraints",
        "feature_contri",
        "feature_contrib",
        "feature_penalty",
        "fc",
        "fp",
    }
)
# Classes are matched by name, so that importing the library does not import these parts of scikit-learn.
_VOTING = ("VotingRegressor", "VotingClassifier")
_STACKING = ("StackingRegressor", "StackingClassifier")
_FEATURE_ELIMINATION = ("RFE", "RFECV")
_CHAINS = ("RegressorChain", "ClassifierChain")


class Transformer(Protocol):
    def transform(self, X: Features, /) -> FeaturesLike: ...


@storable("column_subset", "keys to_array")
@dataclass
class ColumnSubset:
    """Selects columns by name from a frame, and by index from other containers or if `to_array` is set."""

    keys: list[ColumnKey]
    to_array: bool = False

    def transform(self, X: Features) -> Features:
        X = to_indexable(X)
        if is_frame(X) and not self.to_array:
            return select_columns(X, self.keys)
        table = as_table(X)
        matrix = table.to_numpy() if is_frame(table) else table
        return matrix[:, [int(key) for key in self.keys]]


@storable("input_path", "steps")
@dataclass(frozen=True)
class InputPath:
    """The way of X to one final estimator. Only `steps` is needed after `fit`."""

    steps: tuple[Transformer, ...] = ()
    # The final estimator, if only its predictions show which columns it reads.
    opaque_model: object = None
    # The transformers that were applied to y before `steps` were fitted.
    target_transformers: tuple[Transformer, ...] = ()
    is_frozen: bool = False

    def transform(self, X: Features) -> Features:
        """The input of the final estimator."""
        outputs: Any = X  # steps may pass any type to each other
        for step in self.steps:
            outputs = step.transform(outputs)
        return to_indexable(outputs)

    def append_steps(self, *steps: Transformer) -> InputPath:
        return replace(self, steps=(*self.steps, *steps))


def as_table(X: Features) -> Table:
    """A list or a series as an array. Frames, arrays and sparse matrices are unchanged."""
    if is_frame(X) or isinstance(X, np.ndarray | sparse.csr_matrix | sparse.csr_array):
        return X
    array = np.asarray(X)
    # NumPy would convert the numbers in a row with text to strings.
    return np.asarray(X, dtype=object) if array.dtype.kind == "U" else array


def get_column_keys(X: Features) -> list[ColumnKey] | None:
    """The column names of a frame, the column indices of another two-dimensional X, and otherwise None."""
    if is_frame(X):
        return list(get_column_names(X))
    shape = get_shape(X)
    return list(range(shape[1])) if len(shape) == 2 else None


def find_named_columns(model: object, keys: list[ColumnKey]) -> list[ColumnKey]:
    """The keys of the columns that `model` was fitted on, which may be fewer if it is frozen."""
    names = getattr(model, "feature_names_in_", None)
    if names is None:
        names = getattr(model, "feature_names_", None)  # CatBoost
    if names is None or len(names) == 0:
        return keys
    # LightGBM stores a space in a name as an underscore.
    keys_by_name = {str(key).replace(" ", "_"): key for key in keys} | {str(key): key for key in keys}
    if not all(str(name) in keys_by_name for name in names):
        return keys
    return [keys_by_name[str(name)] for name in names]


def iter_input_paths(model: BaseEstimator, exhaustive: bool, path: InputPath | None = None) -> Iterator[InputPath]:
    """A path for each final estimator of the fitted `model`, as a continuation of `path`.

    If `exhaustive` is False, an ensemble of clones is represented by its first estimator, and an estimator whose input
    includes the predictions of others is omitted.
    """
    path = path or InputPath()
    if isinstance(model, FrozenEstimator):
        yield from iter_input_paths(model.estimator, exhaustive, replace(path, is_frozen=True))
    elif isinstance(model, Pipeline) and _has_library_predict(model):
        # "passthrough", None and the samplers of imbalanced-learn have no `transform`.
        steps = [step for _, step in model.steps[:-1] if hasattr(step, "transform")]
        yield from iter_input_paths(model.steps[-1][1], exhaustive, path.append_steps(*steps))
    elif isinstance(model, TransformedTargetRegressor) and _has_library_predict(model):
        path = replace(path, target_transformers=(*path.target_transformers, model.transformer_))
        yield from iter_input_paths(model.regressor_, exhaustive, path)
    elif is_search(model) and hasattr(model, "best_estimator_"):
        yield from iter_input_paths(model.best_estimator_, exhaustive, path)
    elif _reads_all_columns(model):
        yield path
    elif _get_package(type(model)) == "sklearn":
        yield from _iter_ensemble_paths(model, exhaustive, path)
    else:
        yield replace(path, opaque_model=model)


def _iter_ensemble_paths(model: BaseEstimator, exhaustive: bool, path: InputPath) -> Iterator[InputPath]:
    """The paths of a scikit-learn meta-estimator."""
    class_name = type(model).__name__
    opaque_path = replace(path, opaque_model=model)
    if class_name in _STACKING and model.passthrough:
        if _reads_all_columns(model.final_estimator_):
            yield path
        elif exhaustive:
            yield opaque_path
    estimators = _get_fitted_estimators(model)
    if not estimators or (class_name in _CHAINS and exhaustive):
        yield opaque_path
        return
    if not exhaustive and class_name not in _VOTING + _STACKING:
        estimators = estimators[:1]
    for index, estimator in enumerate(estimators):
        column_indices = _get_array_columns(model, estimator, index)
        steps = [] if column_indices is None else [ColumnSubset(column_indices.tolist(), to_array=True)]
        yield from iter_input_paths(estimator, exhaustive, path.append_steps(*steps))


def _get_fitted_estimators(model: BaseEstimator) -> list[object]:
    """The nested estimators that receive X and contribute to the prediction."""
    if hasattr(model, "calibrated_classifiers_"):
        return [calibrated.estimator for calibrated in model.calibrated_classifiers_]
    if type(model).__name__ in _VOTING and model.weights is not None:
        pairs = zip(model.estimators, model.weights, strict=True)
        return [model.named_estimators_[name] for (name, estimator), weight in pairs if weight and estimator != "drop"]
    if hasattr(model, "estimators_"):
        return list(model.estimators_)
    return [model.estimator_] if hasattr(model, "estimator_") else []


def _get_array_columns(model: BaseEstimator, estimator: object, index: int) -> np.ndarray | None:
    """The column indices that `estimator` receives as an array, or None if it receives X unchanged."""
    if hasattr(model, "estimators_features_"):  # bagging
        return np.asarray(model.estimators_features_[index])
    if type(model).__name__ in _FEATURE_ELIMINATION:
        return np.flatnonzero(model.support_)
    if hasattr(model, "feature_names_in_") and not hasattr(estimator, "feature_names_in_"):
        is_converted = isinstance(estimator, BaseEstimator) and hasattr(estimator, "n_features_in_")
        return np.arange(model.n_features_in_) if is_converted else None
    return None


def _reads_all_columns(model: BaseEstimator) -> bool:
    if isinstance(model, BoosterAdapter):
        model = model.booster
    if _get_package(type(model)) not in _KNOWN_PACKAGES or isinstance(model, Pipeline | FrozenEstimator):
        return False
    if is_search(model) or type(model).__name__ in _VOTING + _STACKING + _FEATURE_ELIMINATION:
        return False
    if not hasattr(model, "get_params"):  # a native booster
        return True
    params = model.get_params(deep=False)
    if any(params.get(name) is not None for name in _COLUMN_PARAMETERS):
        return False
    nested_estimator = params.get("estimator")
    return nested_estimator is None or _reads_all_columns(nested_estimator)


def _has_library_predict(model: BaseEstimator) -> bool:
    """False for a subclass that overrides `predict`, and so may drop columns itself."""
    owner = next(cls for cls in type(model).__mro__ if "predict" in vars(cls))
    return _get_package(owner) in ("sklearn", "imblearn")


def _get_package(cls: type) -> str:
    return cls.__module__.partition(".")[0]
