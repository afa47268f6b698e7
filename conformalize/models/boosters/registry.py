"""The table of supported boosters. A new library needs one backend module and one row here."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from conformalize.models.boosters.backend import BoosterBackend
from conformalize.models.boosters.catboost import CatBoostBackend
from conformalize.models.boosters.histogram import HistogramBackend
from conformalize.models.boosters.lightgbm import LightGBMBackend
from conformalize.models.boosters.xgboost import XGBoostBackend

type BackendFactory = Callable[[Any], BoosterBackend]

# By the name of a base class, so that no library is imported.
_BACKENDS: dict[str, BackendFactory] = {
    "LGBMModel": LightGBMBackend,
    "XGBModel": XGBoostBackend,
    "CatBoost": CatBoostBackend,
    "HistGradientBoostingRegressor": HistogramBackend,
    "HistGradientBoostingClassifier": HistogramBackend,
}


def find_backend(model: object) -> BoosterBackend | None:
    """The backend for `model`, or None if it is not a supported booster."""
    model_class: type = type(model)
    factory = _find_factory(model_class)
    return None if factory is None else factory(model)


def get_backend(booster: object) -> BoosterBackend:
    backend = find_backend(booster)
    if backend is None:
        raise TypeError(
            "booster must be a LightGBM, XGBoost, CatBoost or histogram gradient boosting estimator, got "
            f"{type(booster).__name__}."
        )
    return backend


@lru_cache(maxsize=256)
def _find_factory(model_class: type) -> BackendFactory | None:
    return next((_BACKENDS[base.__name__] for base in model_class.__mro__ if base.__name__ in _BACKENDS), None)
