"""Small boosters and data sets. A test that asks for CatBoost is skipped where it is not installed."""

import numpy as np
import polars as pl
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from xgboost import XGBClassifier, XGBRegressor

from conformalize import conformal_model

LIBRARIES = ["lightgbm", "xgboost", "catboost", "histogram"]
NATIVE_LIBRARIES = LIBRARIES[:3]


def make_booster(library, rounds=25, classifier=False, **params):
    if library == "lightgbm":
        model_class = LGBMClassifier if classifier else LGBMRegressor
        return model_class(**{"n_estimators": rounds, "learning_rate": 0.2, "verbose": -1, "n_jobs": 1} | params)
    if library == "xgboost":
        model_class = XGBClassifier if classifier else XGBRegressor
        return model_class(**{"n_estimators": rounds, "max_depth": 4, "n_jobs": 1} | params)
    if library == "catboost":
        catboost = pytest.importorskip("catboost")
        model_class = catboost.CatBoostClassifier if classifier else catboost.CatBoostRegressor
        defaults = {"iterations": rounds, "learning_rate": 0.4, "depth": 3, "thread_count": 1}
        return model_class(**defaults | params, verbose=0, allow_writing_files=False)
    model_class = HistGradientBoostingClassifier if classifier else HistGradientBoostingRegressor
    return model_class(**{"max_iter": rounds, "learning_rate": 0.2} | params)


def make_seeded_model(base, *args, **params):
    return conformal_model(base, *args, random_state=0, **params)


def get_best_iteration(model):
    """The zero-based index of the iteration that early stopping selected."""
    if hasattr(model, "booster_"):
        return model.best_iteration_ - 1
    return model.best_iteration_ if hasattr(model, "best_iteration_") else model.best_iteration


def make_store_frame(row_count=400, seed=0):
    """A numeric column, an integer store code whose effect is not monotone, and a text column."""
    rng = np.random.default_rng(seed)
    area, store, city = rng.normal(size=row_count), rng.integers(8, size=row_count), rng.choice(["a", "b"], row_count)
    y = area + 4 * (store % 2) + 2 * (city == "a") + rng.normal(scale=0.5, size=row_count)
    return pl.DataFrame({"area": area, "store": store, "city": city}), y
