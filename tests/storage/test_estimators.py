"""What `save` accepts, `load` opens without `trusted`, with the same predictions."""

import re
from collections import deque
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import Birch
from sklearn.compose import TransformedTargetRegressor, make_column_selector, make_column_transformer
from sklearn.ensemble import (
    ExtraTreesClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge, SGDClassifier
from sklearn.metrics import make_scorer, mean_pinball_loss
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder

from conformalize import UnstorableError, conformal_model, load, save
from tests.synthetic import make_regression_data

pytestmark = pytest.mark.filterwarnings("ignore")

X, Y = make_regression_data(80)
LABELS = (Y > 20) * 1
FRAME = pd.DataFrame({"a": X[:, 0], "city": pd.Categorical(np.where(X[:, 1] > 0, "Oslo", "Rome"))})
LIGHTGBM_PARAMS = {"n_estimators": 4, "n_jobs": 1, "verbose": -1, "min_child_samples": 5}
XGBOOST_PARAMS = {"n_estimators": 4, "n_jobs": 1}
LIGHTGBM_CALLBACKS = [lightgbm.early_stopping(2, verbose=False), lightgbm.log_evaluation(0)]
XGBOOST_CALLBACKS = [
    xgboost.callback.EarlyStopping(rounds=2, save_best=True),
    xgboost.callback.EvaluationMonitor(period=9),
]


def make_encoding_pipeline(encoder):
    selector = make_column_selector(dtype_include="category")
    transformer = make_column_transformer((encoder, selector), remainder="passthrough")
    return make_pipeline(transformer, Ridge())


# The model, X, y, and optionally the parameters of its `fit`.
CASES = {
    "isotonic": (CalibratedClassifierCV(LogisticRegression(), method="isotonic", cv=2), X, LABELS),
    "categorical_forest": (RandomForestRegressor(2, categorical_features=["city"]), FRAME, Y),
    "categorical_extra_trees": (ExtraTreesClassifier(2, categorical_features="from_dtype"), FRAME, LABELS),
    "histogram_early_stopping": (HistGradientBoostingRegressor(max_iter=2, early_stopping=True), FRAME, Y),
    "quantile_boosting": (GradientBoostingRegressor(loss="quantile", n_estimators=2, n_iter_no_change=1), X, Y),
    "sgd": (SGDClassifier("log_loss", average=True), X, LABELS),
    "logistic_cv": (LogisticRegressionCV(alphas=2, cv=2), X, LABELS),
    "sparse_neighbors": (KNeighborsRegressor(), sparse.csr_array(X), Y),
    "ball_tree": (KNeighborsRegressor(algorithm="ball_tree", metric="chebyshev"), X, Y),
    "one_hot": (make_encoding_pipeline(OneHotEncoder(min_frequency=2, dtype=np.float32)), FRAME, Y),
    "ordinal": (make_encoding_pipeline(OrdinalEncoder(dtype=int)).set_output(transform="pandas"), FRAME, Y),
    "target_encoder": (make_encoding_pipeline(TargetEncoder(cv=2)), FRAME, Y),
    "ufuncs": (
        make_pipeline(FunctionTransformer(np.tanh), TransformedTargetRegressor(func=np.log1p, inverse_func=np.expm1)),
        X,
        Y,
    ),
    "search": (
        GridSearchCV(Ridge(), {"alpha": np.arange(1, 3)}, cv=ShuffleSplit(2), scoring=make_scorer(mean_pinball_loss)),
        X,
        Y,
    ),
    "lightgbm_early_stopping": (
        lightgbm.LGBMRegressor(**LIGHTGBM_PARAMS),
        FRAME,
        Y,
        {"eval_X": FRAME, "eval_y": Y, "callbacks": LIGHTGBM_CALLBACKS},
    ),
    "lightgbm_ranker": (lightgbm.LGBMRanker(**LIGHTGBM_PARAMS), X, LABELS, {"group": [80]}),
    "xgboost_callbacks": (
        xgboost.XGBRegressor(callbacks=XGBOOST_CALLBACKS, **XGBOOST_PARAMS),
        X,
        Y,
        {"eval_set": [(X, Y)], "verbose": False},
    ),
    "xgboost_forest": (
        xgboost.XGBClassifier(enable_categorical=True, num_parallel_tree=2, **XGBOOST_PARAMS),
        FRAME,
        LABELS,
    ),
    "xgboost_ranker": (xgboost.XGBRanker(**XGBOOST_PARAMS), X, LABELS, {"group": [80]}),
}
VALUES = [
    date(2020, 1, 2),
    datetime(2020, 1, 2, tzinfo=UTC),
    datetime(2020, 1, 2, tzinfo=ZoneInfo("Europe/Oslo")),
    time(3),
    timedelta(2),
    Decimal("1.50"),
    b"\xff",
    pd.Timestamp("2020-01-02 00:00:00.000000001", tz="Europe/Oslo"),
    pd.Timestamp("2020-01-02"),
    pd.Timedelta(5),
    np.datetime64("2020-01-02"),
    np.str_("a"),
    np.dtype("float32"),
    slice(1, 3),
    {"a": 1, 1: 2, "1": 3},
    {1.5: 1, None: 2},
]


def assert_round_trip(model, rows, path):
    expected = model.predict_frame(rows)
    save(model, path)
    assert load(path).predict_frame(rows).equals(expected)


@pytest.mark.parametrize("name", CASES)
def test_round_trip_fitted_estimator_gives_same_predictions(name, tmp_path):
    estimator, rows, y, *fit_params = CASES[name]
    estimator = clone(estimator).fit(rows, y, **dict(*fit_params))
    task = "classification" if is_classifier(estimator) else "regression"
    assert_round_trip(
        conformal_model(FrozenEstimator(estimator), task=task, random_state=0).fit(rows, y), rows, tmp_path / "model"
    )


@pytest.mark.parametrize("name", ["lightgbm_early_stopping", "xgboost_callbacks", "categorical_forest"])
def test_round_trip_estimator_fitted_by_library_gives_same_predictions(name, tmp_path):
    estimator, rows, y, *fit_params = CASES[name]
    callbacks = {key: value for key, value in dict(*fit_params).items() if key == "callbacks"}
    model = conformal_model(estimator, "cv+", cv=2, random_state=0).fit(rows, y, **callbacks)
    assert_round_trip(model, rows, tmp_path / "model")


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_round_trip_label_or_parameter_value_is_preserved(value, tmp_path):
    model = conformal_model(Ridge()).fit(X, Y)
    model.estimator_.value = value
    save(model, tmp_path / "model")
    assert repr(load(tmp_path / "model").estimator_.value) == repr(value)


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (make_pipeline(Birch(), Ridge()), "a Birch"),
        (xgboost.callback.LearningRateScheduler([0.3]), "LearningRateScheduler"),
        (deque([1]), "deque"),
        ({"pattern": re.compile("a")}, "a Pattern"),
    ],
)
def test_save_unsupported_value_raises_with_its_name(value, name, tmp_path):
    model = conformal_model(Ridge()).fit(X, Y)
    model.estimator_.value = value
    with pytest.raises(UnstorableError, match=name):
        save(model, tmp_path / "model")
