"""Models that drop the column `refund` in different ways, and data in which that column leaks the target."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import BaggingRegressor, StackingRegressor, VotingClassifier, VotingRegressor
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RANSACRegressor, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from conformalize import from_function

COLUMNS = ["size", "refund", "age"]
USED_COLUMNS = ["size", "age"]


def make_leaky_rows(row_count, seed=0):
    """The noise grows with `age`, and `refund` is y plus a little noise."""
    rng = np.random.default_rng(seed)
    size, age = rng.normal(size=(2, row_count))
    y = 2 * size + age + np.exp(age / 2) * rng.normal(size=row_count)
    return np.column_stack([size, y + rng.normal(0, 0.1, row_count), age]), y


def convert_matrix(matrix, container):
    if container == "pandas":
        return pd.DataFrame(matrix, columns=COLUMNS)
    if container == "polars":
        return pl.DataFrame(matrix, schema=COLUMNS)
    if container == "list":
        return matrix.tolist()
    return sparse.csr_array(matrix) if container == "sparse" else matrix


def select_used_columns(X):
    return X[USED_COLUMNS] if hasattr(X, "columns") else np.asarray(X)[:, [0, 2]]


def predict_from_used_columns(X):
    return np.asarray(select_used_columns(X)) @ [2.0, 1.0]


def score_by_position(X, y):
    return np.array([1.0, 0.0, 1.0])


class HiddenSelection(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.model_ = Ridge().fit(select_used_columns(X), y)
        return self

    def predict(self, X):
        return self.model_.predict(select_used_columns(X))


def make_dropping_pipeline(estimator=None, column="refund"):
    dropper = make_column_transformer(("drop", [column]), remainder="passthrough")
    return make_pipeline(dropper, Ridge() if estimator is None else estimator)


def make_function_pipeline():
    return make_pipeline(FunctionTransformer(select_used_columns), Ridge())


def freeze_model(model, columns=COLUMNS):
    X, y = make_leaky_rows(100, seed=99)
    return FrozenEstimator(model.fit(convert_matrix(X, "pandas")[columns], y))


def make_catboost():
    catboost = pytest.importorskip("catboost")
    options = {"iterations": 20, "depth": 3, "thread_count": 1, "verbose": False, "allow_writing_files": False}
    return catboost.CatBoostRegressor(ignored_features=[1], random_seed=0, **options)


@dataclass
class DroppingCase:
    make_model: object
    container: str = "pandas"
    is_classifier: bool = False

    def convert(self, matrix, y):
        return convert_matrix(matrix, self.container), (y > 0).astype(int) if self.is_classifier else y


DROPPING_CASES = {
    "drop": DroppingCase(make_dropping_pipeline),
    "remainder": DroppingCase(
        lambda: make_pipeline(make_column_transformer((StandardScaler(), USED_COLUMNS)), Ridge()), "polars"
    ),
    "array_position": DroppingCase(partial(make_dropping_pipeline, column=1), "array"),
    "sparse_position": DroppingCase(partial(make_dropping_pipeline, column=1), "sparse"),
    "list_function": DroppingCase(make_function_pipeline, "list"),
    "selector": DroppingCase(lambda: make_pipeline(SelectKBest(score_by_position, k=2), Ridge())),
    "second_step": DroppingCase(lambda: make_pipeline(StandardScaler(), SelectKBest(score_by_position, k=2), Ridge())),
    "function_transformer": DroppingCase(make_function_pipeline, "polars"),
    "nested_pipeline": DroppingCase(lambda: make_pipeline("passthrough", make_dropping_pipeline())),
    "search": DroppingCase(lambda: GridSearchCV(make_function_pipeline(), {"ridge__alpha": [1.0]}, cv=2)),
    "target_transform": DroppingCase(
        lambda: TransformedTargetRegressor(make_function_pipeline(), transformer=StandardScaler())
    ),
    "voting": DroppingCase(lambda: VotingRegressor([("a", make_function_pipeline()), ("b", HiddenSelection())])),
    "voting_zero_weight": DroppingCase(
        lambda: VotingRegressor([("a", make_function_pipeline()), ("b", Ridge())], weights=[1, 0]), "array"
    ),
    "stacking": DroppingCase(lambda: StackingRegressor([("a", make_function_pipeline())], cv=2), "array"),
    "bagging": DroppingCase(lambda: BaggingRegressor(make_dropping_pipeline(column=1), n_estimators=2)),
    "ransac": DroppingCase(lambda: RANSACRegressor(make_function_pipeline(), min_samples=0.9, max_trials=1)),
    "frozen_pipeline": DroppingCase(lambda: freeze_model(make_dropping_pipeline())),
    "frozen_fewer_names": DroppingCase(lambda: freeze_model(Ridge(), USED_COLUMNS[::-1])),
    "from_function": DroppingCase(lambda: from_function(predict_from_used_columns), "polars"),
    "from_function_sparse": DroppingCase(lambda: from_function(lambda X: X[:, [0, 2]] @ np.array([2, 1])), "sparse"),
    "custom_estimator": DroppingCase(HiddenSelection, "array"),
    "catboost_ignored": DroppingCase(make_catboost),
    "classifier": DroppingCase(lambda: make_dropping_pipeline(LogisticRegression()), is_classifier=True),
    "calibrated": DroppingCase(
        lambda: CalibratedClassifierCV(make_dropping_pipeline(LogisticRegression()), cv=2), is_classifier=True
    ),
    "voting_classifier": DroppingCase(
        lambda: VotingClassifier([("a", make_dropping_pipeline(LogisticRegression()))], voting="soft"),
        is_classifier=True,
    ),
    "one_vs_rest": DroppingCase(
        lambda: OneVsRestClassifier(make_dropping_pipeline(LogisticRegression())), is_classifier=True
    ),
}
