import numpy as np
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import BayesianRidge, QuantileRegressor, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer, StandardScaler
from xgboost import XGBRegressor

from conformalize import conformal_model, from_function
from conformalize.scores import CQR, Normalized
from tests import oracles
from tests.synthetic import (
    CONTAINERS,
    LeastSquaresRegressor,
    compute_coverage_mask,
    convert_to_container,
    get_first_column,
    make_regression_data,
)

X, Y = make_regression_data(600)
X_TEST, Y_TEST = make_regression_data(2000, seed=1)
LIGHTGBM = LGBMRegressor(n_estimators=40, num_leaves=4, verbose=-1)


def make_column_model(index):
    return from_function(lambda X: np.asarray(X)[:, index])


def wrap_log_target(model):
    return TransformedTargetRegressor(model, func=np.log, inverse_func=np.exp)


@pytest.mark.parametrize(
    ("base", "container"),
    [
        *((LIGHTGBM, container) for container in CONTAINERS),
        (LGBMRegressor(n_estimators=40, num_leaves=4, loss="l2", verbose=-1), "numpy"),
        (XGBRegressor(n_estimators=30, max_depth=2), "polars"),
        ("catboost", "pandas"),
        (HistGradientBoostingRegressor(max_iter=40, max_depth=2), "polars"),
        (GradientBoostingRegressor(n_estimators=40, max_depth=2), "pandas"),
        (QuantileRegressor(alpha=0), "numpy"),
        (make_pipeline(StandardScaler(), LIGHTGBM), "polars"),
        (wrap_log_target(make_pipeline(LIGHTGBM)), "polars"),
        (GridSearchCV(LIGHTGBM, {"num_leaves": [3, 4]}, cv=2), "polars"),
    ],
)
def test_cqr_supported_model_uses_native_quantile_objective(base, container):
    if base == "catboost":
        catboost = pytest.importorskip("catboost")
        base = catboost.CatBoostRegressor(
            iterations=60, depth=2, learning_rate=0.2, verbose=0, allow_writing_files=False
        )
    original_repr = repr(base)
    model = conformal_model(base, "cqr", random_state=0).fit(convert_to_container(X, container), Y)
    X_test = convert_to_container(X_TEST, container)
    low, high = (fitted.predict(X_test) for fitted in model.state_.ensemble.predictors[0].quantile_models)
    assert 0.02 < np.mean(low > Y_TEST) < 0.13
    assert 0.02 < np.mean(high < Y_TEST) < 0.13
    assert_allclose(model.predict(X_test), model.estimator_.predict(X_test))
    assert repr(base) == original_repr


def test_cqr_monotone_constraints_still_covers():
    base = LGBMRegressor(n_estimators=30, monotone_constraints=[1, 0, 0], verbose=-1)
    model = conformal_model(base, "cqr", random_state=0).fit(X, Y)
    assert 0.82 < compute_coverage_mask(model.predict_interval(X_TEST), Y_TEST).mean() < 0.97


@pytest.mark.parametrize("container", CONTAINERS)
def test_cqr_crossing_quantiles_are_sorted_at_any_level(container):
    y = np.random.default_rng(0).normal(size=600)
    model = conformal_model(
        make_column_model(2), "cqr", quantile_models=(make_column_model(0), make_column_model(1))
    ).fit(convert_to_container(X, container), y)
    scores = np.maximum(X[:, :2].min(axis=1) - y, y - X[:, :2].max(axis=1))
    for level in (0.7, 0.95):
        expected = np.sort(X_TEST[:, :2]) + oracles.compute_conformal_quantile(scores, level) * np.array([-1, 1])
        assert_allclose(model.predict_interval(convert_to_container(X_TEST, container), level), expected)


@pytest.mark.parametrize("per_tail", [False, True])
def test_cqr_negative_threshold_gives_ordered_nested_bounds(per_tail):
    wide_quantiles = np.c_[-10 - np.abs(X[:, :1]), 30 + np.abs(X[:, 1:])]
    model = conformal_model(
        make_column_model(2), nonconformity=CQR(per_tail, (make_column_model(0), make_column_model(1)))
    ).fit(wide_quantiles, X[:, 0] ** 3)
    bounds = model.predict_interval(X_TEST * 10, [0.5, 0.95, 0.8])[..., [0, 2, 1]]
    assert (bounds[:, 0] == bounds[:, 1]).any()
    assert (bounds[:, 0] <= bounds[:, 1]).all()
    assert (np.diff(bounds[:, 0]) <= 0).all()
    assert (np.diff(bounds[:, 1]) >= 0).all()


@pytest.mark.parametrize("scale", [make_column_model(1), Ridge()], ids=["frozen", "fitted"])
def test_normalized_non_positive_scale_is_clipped(scale):
    model = conformal_model(FrozenEstimator(Ridge().fit(X, Y)), nonconformity=Normalized(scale), random_state=0)
    bounds = model.fit(X, Y).predict_interval(np.r_[X_TEST, X_TEST * 1000])
    assert np.isfinite(bounds).all()
    assert (np.diff(bounds) > 0).all()
    assert 0.85 < compute_coverage_mask(bounds[:2000], Y_TEST).mean() < 0.95
    assert np.median(np.diff(bounds[:2000])) < 100


def test_normalized_std_scale_uses_model_deviation():
    model = conformal_model(BayesianRidge(), nonconformity=Normalized("std"), cv=[(range(20), range(20, 600))]).fit(
        X, Y
    )
    point, deviation = model.estimator_.predict(X, return_std=True)
    margin = oracles.compute_conformal_quantile((np.abs(Y - point) / deviation)[20:], 0.9)
    assert_allclose(model.predict_interval(X)[:, 1], point + margin * deviation)
    frame = convert_to_container(X, "polars")
    assert_allclose(model.fit(frame, Y).predict_interval(frame)[:, 1], point + margin * deviation)
    assert_allclose(model.predict(frame), point)
    with pytest.raises(TypeError, match="takes return_std"):
        conformal_model(Ridge(), nonconformity=Normalized("std")).fit(X, Y)


@pytest.mark.parametrize("score", ["absolute", "signed", "relative", "normalized", "cqr"])
@pytest.mark.parametrize("unit", [2.0**30, 2.0**-30])
def test_predict_interval_rescaled_target_is_equivariant(score, unit):
    model = conformal_model(LeastSquaresRegressor(), nonconformity=score, random_state=0)
    assert_allclose(model.fit(X, Y * unit).predict_interval(X_TEST) / unit, model.fit(X, Y).predict_interval(X_TEST))


def test_predict_float32_column_is_flattened():
    float32_model = from_function(lambda X: X[:, :1].astype(np.float32))
    model = conformal_model(float32_model).fit(X, Y[:, None])
    assert (model.predict(X_TEST).shape, model.predict(X_TEST).dtype) == ((2000,), np.float64)
    assert_allclose(
        model.predict_interval(X_TEST),
        conformal_model(make_column_model(0)).fit(X, Y).predict_interval(X_TEST),
        rtol=1e-6,
    )


@pytest.mark.parametrize("missing_value", [np.nan, np.inf, None])
@pytest.mark.parametrize("container", CONTAINERS)
def test_fit_missing_target_reports_count_and_row(container, missing_value):
    y = Y.astype(object)
    y[[7, 30]] = missing_value
    y = convert_to_container(y[:, None].astype(float), container) if missing_value is not None else y.tolist()
    with pytest.raises(ValueError, match=r"y has .* in 2 of 600 rows, first in row 7"):
        conformal_model(Ridge()).fit(X, y)


def test_predict_missing_value_reports_count_and_row():
    X_with_nan = X.copy()
    X_with_nan[[11, 40], 0] = np.nan

    class FirstColumnRegressor(RegressorMixin, BaseEstimator):
        def fit(self, X, y):
            return self

        predict = staticmethod(get_first_column)

    with pytest.raises(ValueError, match=r"prediction has .* first in row 40"):
        conformal_model(FirstColumnRegressor(), cv=[(range(20), range(20, 600))]).fit(X_with_nan, Y)
    with pytest.raises(ValueError, match=r"prediction has .* in 2 of 600 rows, first in row 11"):
        conformal_model(FirstColumnRegressor(), "cv+").fit(X, Y).predict_interval(X_with_nan)


@pytest.mark.parametrize("method", ["inductive", "cv+", "cqr"])
def test_log_target_any_method_gives_positive_bounds_and_covers_top_decile(method):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(12_000, 1))
    price = np.exp(10 + 1.5 * rows[:, 0] + 0.5 * rng.normal(size=12_000))
    model = conformal_model(make_pipeline(wrap_log_target(Ridge())), method, random_state=0).fit(
        rows[:4000], price[:4000]
    )
    rows, price = rows[4000:], price[4000:]
    bounds, is_top_decile = model.predict_interval(rows), rows[:, 0] > 1.28
    assert (bounds > 0).all()
    assert 0.84 < compute_coverage_mask(bounds, price)[is_top_decile].mean() < 0.95


def test_square_root_target_negative_bound_becomes_zero():
    counts = np.random.default_rng(0).poisson(np.exp(X[:, 0])).astype(float)
    base = TransformedTargetRegressor(Ridge(), func=np.sqrt, inverse_func=np.square)
    model = conformal_model(base, random_state=0).fit(X, counts)
    bounds = model.predict_interval(X)
    assert bounds.min() == 0
    assert 0.85 < compute_coverage_mask(bounds, counts).mean() < 0.97


@pytest.mark.filterwarnings("ignore:n_quantiles")
@pytest.mark.parametrize(
    "transform", [{"transformer": QuantileTransformer()}, {"func": np.reciprocal, "inverse_func": np.reciprocal}]
)
def test_target_transform_without_increasing_inverse_uses_original_scale(transform):
    model = conformal_model(TransformedTargetRegressor(Ridge(), **transform), random_state=0).fit(X, Y)
    assert_allclose(model.predict_interval(X_TEST).mean(axis=1), model.predict(X_TEST))


def compute_absolute_error(y, prediction):
    return np.abs(y - prediction)


def test_custom_score_absolute_error_equals_built_in():
    custom = conformal_model(
        Ridge(), nonconformity=(compute_absolute_error, lambda point, q: (point - q, point + q)), random_state=0
    )
    built_in = conformal_model(Ridge(), random_state=0)
    assert_array_equal(custom.fit(X, Y).predict_interval(X_TEST), built_in.fit(X, Y).predict_interval(X_TEST))


@pytest.mark.parametrize(
    "bounds", [lambda p, q: (p - 2 * q, p + 2 * q), lambda p, q: (p - q, p + q / 2), lambda p, q: (p + q, p - q)]
)
def test_custom_score_inconsistent_bounds_raises(bounds):
    with pytest.raises(ValueError, match="does not invert the score"):
        conformal_model(Ridge(), nonconformity=(compute_absolute_error, bounds)).fit(X, Y)


def test_calibrate_target_outside_transform_domain_raises():
    model = conformal_model(wrap_log_target(Ridge())).fit(X, Y)
    with pytest.raises(ValueError, match=r"y=-1\.0 lies outside the domain"):
        model.calibrate(X, np.r_[Y[1:], -1])
