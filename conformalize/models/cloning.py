"""Unfitted and seeded copies of the user's model."""

import copy
from collections.abc import Callable
from typing import Any

from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator

from conformalize.data.seeds import derive_seed
from conformalize.data.types import Estimator, FitParams, RandomState
from conformalize.models.inspection import has_tags, is_frozen


def replace_parts(model: Any, replacement: Callable[[Estimator], object]) -> Any:
    """A shallow copy in which each parameter value, at any depth, becomes its replacement unless that is None."""
    if isinstance(model, FrozenEstimator | type):
        return model
    if (replaced := replacement(model)) is not None:
        return replaced
    if type(model) in (list, tuple):
        return type(model)(replace_parts(part, replacement) for part in model)
    if type(model) is dict:
        return {key: replace_parts(part, replacement) for key, part in model.items()}
    if isinstance(model, BaseEstimator):
        model = copy.copy(model)
        for name in model.get_params(deep=False).keys() & vars(model).keys():
            setattr(model, name, replace_parts(getattr(model, name), replacement))
    return model


class _CloneProxy:
    """Substitutes for a part that `clone` would fail on."""

    def __init__(self, part: Estimator) -> None:
        self.part = part

    def __sklearn_clone__(self) -> Estimator:
        if _is_catboost(self.part):
            return type(self.part)(**self.part.get_params())
        return copy.deepcopy(self.part)


def _is_catboost(part: object) -> bool:
    """Its constructor copies lists, which `clone` forbids."""
    return any(base.__name__ == "CatBoost" for base in type(part).__mro__)


def _make_clone_proxy(part: Estimator) -> _CloneProxy | None:
    if _is_catboost(part) or (hasattr(part, "fit") and not has_tags(part)):
        return _CloneProxy(part)
    return None


def clone_model(model: Estimator) -> Estimator:
    """`sklearn.clone` for any model."""
    if is_frozen(model):
        return model
    cloned: Estimator = clone(replace_parts(model, _make_clone_proxy))
    return cloned


def derive_model_seed(random_state: RandomState) -> int:
    """A seed that every library accepts, also with a small offset. A generator of the user's is not advanced."""
    return derive_seed(copy.deepcopy(random_state), 2**31 - 2**16)


def seed_splitter[Splitter](splitter: Splitter, seed: int) -> Splitter:
    """A copy that advances neither NumPy's global generator nor one of the user's."""
    splitter = copy.deepcopy(splitter)
    if getattr(splitter, "random_state", 0) is None and getattr(splitter, "shuffle", True):
        vars(splitter)["random_state"] = seed
    return splitter


def clone_with_seed(model: Estimator, seed: int) -> Estimator:
    """A clone in which every unseeded part has the seed, and no part overwrites its input."""
    model = clone_model(model)
    if is_frozen(model) or not has_tags(model):
        return model
    changes: FitParams = {}
    for name, value in model.get_params().items():
        local_name = name.rpartition("__")[2]
        if local_name == "random_state" and value is None:
            changes[name] = seed
        elif local_name in ("copy", "copy_X", "copy_x") and value is False:  # several fits share the same X
            changes[name] = True
        elif hasattr(value, "get_n_splits"):
            changes[name] = seed_splitter(value, seed)
    if changes:
        model.set_params(**changes)
    return model
