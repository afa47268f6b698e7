"""Queries on the structure of the user's model."""

from collections.abc import Iterator

from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from conformalize.data.types import Estimator


def has_tags(model: Estimator) -> bool:
    return hasattr(unwrap_frozen(model), "__sklearn_tags__")


def unwrap_frozen(model: Estimator) -> Estimator:
    return unwrap_frozen(model.estimator) if isinstance(model, FrozenEstimator) else model


def is_frozen(model: object) -> bool:
    """Whether the model is used without fitting. That includes any object without a `fit` method."""
    return isinstance(model, FrozenEstimator) or not hasattr(model, "fit")


def is_search(model: object) -> bool:
    return all(name in getattr(model, "__dict__", ()) for name in ("estimator", "refit", "scoring"))


def is_pairwise(model: Estimator) -> bool:
    """Whether `fit` takes a square matrix of kernel values or distances between the training rows."""
    return has_tags(model) and not is_frozen(model) and get_tags(model).input_tags.pairwise


def get_first_step(model: Estimator) -> Estimator:
    """The estimator or transformer that receives X unchanged."""
    for layer in iter_layers(model):
        if isinstance(layer, Pipeline) and len(layer) > 1:
            return get_first_step(layer.steps[0][1])
    return layer


def requires_numbers(model: Estimator) -> bool:
    """Whether the first step is one of scikit-learn's that convert all of X to a numeric array."""
    step_class = type(get_first_step(model))
    selects_columns = step_class.__name__ in ("ColumnTransformer", "FunctionTransformer", "FeatureUnion")
    return step_class.__module__.startswith("sklearn.") and not selects_columns


def reads_records(model: Estimator) -> bool:
    """Whether the model may expect X as a list of dicts, as a `DictVectorizer` or the user's own code does."""
    step = get_first_step(model)
    if type(step).__module__.startswith(("sklearn.", "lightgbm.", "xgboost.", "catboost.")):
        return type(step).__name__ in ("DictVectorizer", "FeatureHasher", "FunctionTransformer", "FeatureUnion")
    return True


def get_search_estimator(search: Estimator) -> Estimator:
    """The best estimator of a fitted search, or the template of an unfitted one."""
    estimator: Estimator = vars(search).get("best_estimator_", vars(search)["estimator"])
    return estimator


def iter_layers(model: Estimator) -> Iterator[Estimator]:
    """The model, then each model that it delegates prediction to."""
    yield model
    if isinstance(model, FrozenEstimator):
        yield from iter_layers(model.estimator)
    elif isinstance(model, Pipeline):
        yield from iter_layers(model.steps[-1][1])
    elif isinstance(model, TransformedTargetRegressor):
        yield from iter_layers(getattr(model, "regressor_", model.regressor))
    elif is_search(model):
        yield from iter_layers(get_search_estimator(model))
