"""Ties, extreme ranks and empty categories, where an off-by-one error or a strict comparison would show."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import KFold
from sklearn.preprocessing import PowerTransformer

from conformalize import ConformalWarning, conformal_model, from_function
from conformalize.kernels.control import count_misses
from conformalize.rules import thresholds
from tests import oracles
from tests.synthetic import (
    LeastSquaresRegressor,
    calibrate_on_residuals,
    compute_coverage_mask,
    compute_uniform_variates,
    get_first_column,
    make_regression_data,
)

ORIGIN = np.zeros((1, 1))
ZERO_REGRESSOR = DummyRegressor(strategy="constant", constant=0)
CUSTOM_SCORE = (lambda y, point: np.abs(y - point), lambda point, q: (point - q, point + q))


def test_predict_quantiles_extreme_ranks_are_extreme_residuals():
    assert calibrate_on_residuals(np.arange(1, 10)).predict_quantiles(ORIGIN, [0.1, 0.9]).tolist() == [[1, 9]]


def test_predict_interval_level_with_many_digits_does_not_overflow():
    X, y = np.zeros((2000, 1)), np.arange(1.0, 2001)
    model = conformal_model(from_function(get_first_column), mondrian=0).fit(X, y)
    assert model.predict_interval(ORIGIN, 0.9000000000000001).tolist() == [[-1801, 1801]]


@pytest.mark.parametrize("method", ["cv+", "jackknife+", "jackknife+ab"])
def test_plus_rule_minimum_row_count_gives_largest_score(method):
    model = conformal_model(ZERO_REGRESSOR, method, random_state=0).fit(np.zeros((9, 1)), np.arange(1.0, 10))
    assert model.predict_interval(ORIGIN).tolist() == [[-9, 9]]


def test_plus_sets_scores_tied_with_threshold_are_included():
    X, y = np.zeros((40, 1)), np.arange(40) % 2
    assert conformal_model(DummyClassifier(), "cv+", allow_empty=True).fit(X, y).predict_set(ORIGIN).all()


@pytest.mark.parametrize("fold_count", [2, 3, 5])
def test_plus_rule_custom_score_matches_oracle_at_every_rank(fold_count):
    (X, y), X_test, cv = make_regression_data(199), make_regression_data(20, seed=1)[0] * 20, KFold(fold_count)

    levels = [rank / 200 for rank in range(101, 200)]
    bounds = (
        conformal_model(Ridge(), "cv+", cv=cv, nonconformity=CUSTOM_SCORE).fit(X, y).predict_interval(X_test, levels)
    )
    predictions = oracles.predict_out_of_fold(Ridge(), X, y, cv.split(X), X_test)
    assert_allclose(
        bounds, np.dstack([oracles.compute_absolute_plus_bounds(*predictions, y, level) for level in levels])
    )


@pytest.mark.parametrize("side", ["lower", "upper"])
def test_predict_interval_one_side_uses_signed_errors_of_that_side(side):
    bounds = calibrate_on_residuals(np.arange(1, 20), side=side).predict_interval(ORIGIN)
    assert bounds.tolist() == [[2, np.inf] if side == "lower" else [-np.inf, 18]]


def test_predict_interval_joint_targets_covers_rank_of_rows():
    rng = np.random.default_rng(0)
    X = rng.uniform(1, 2, (99, 2))
    y = X + rng.normal(size=(99, 2))
    model = conformal_model(from_function(np.asarray), nonconformity="relative", multioutput="joint").fit(X, y)
    bounds = model.predict_interval(X)
    assert (
        np.count_nonzero(compute_coverage_mask(bounds[:, 0], y[:, 0]) & compute_coverage_mask(bounds[:, 1], y[:, 1]))
        == 90
    )


def test_predict_interval_crossed_bounds_collapse_to_midpoint():
    quantile_models = (from_function(lambda X: -X[:, 0]), from_function(get_first_column))
    model = conformal_model(from_function(get_first_column), "cqr", quantile_models=quantile_models)
    model.fit(np.full((20, 1), 10.0), np.ones(20))
    assert model.predict_interval(np.array([[1.0], [12.0]])).tolist() == [[0, 0], [-3, 3]]


def test_predict_p_values_by_class_ignore_unseen_labels():
    X, y = np.tile([0.6, 0.4], (50, 1)), np.repeat([0, 1, 2], [24, 24, 2])
    model = conformal_model(from_function(np.asarray, [0, 1]), mondrian="class").fit(X, y)
    assert_allclose(model.predict_p_values(np.eye(2)), [[1, 1 / 25], [1 / 25, 1]])


@pytest.mark.filterwarnings("error")
def test_predict_p_values_zero_total_weight_is_one():
    X, y = np.tile([[0.0, 1.0], [1.0, 0.0]], (20, 1)), np.arange(40) // 2 % 2
    model = conformal_model(from_function(np.asarray, [0, 1]), mondrian=0, likelihood_ratio=get_first_column).fit(X, y)
    assert model.predict_p_values(X[:1]).tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("row_count", "mondrian", "keys", "message"),
    [
        (8, None, [0], "there are 8 calibration rows, and"),
        (8, 0, [0], "there are 8 calibration rows in a category, and"),
        (8, 0, [0, 1], "never seen in calibration"),
    ],
)
def test_predict_interval_unbounded_warning_names_cause(row_count, mondrian, keys, message):
    model = calibrate_on_residuals(np.arange(row_count), mondrian=mondrian)
    with pytest.warns(ConformalWarning, match=message):
        model.predict_interval(np.array(keys, dtype=float)[:, None])


def test_predict_interval_minimum_row_count_with_decay_warns_of_weight():
    with pytest.warns(ConformalWarning, match="own weight is too large"):
        calibrate_on_residuals(np.arange(9), decay=0.9).predict_interval(ORIGIN)


def test_predict_cdf_tied_residuals_randomizes_duplicate_rows_only():
    model, X = calibrate_on_residuals([1, 2, 2, 3], random_state=0), np.zeros((3, 1))
    variate = compute_uniform_variates(ORIGIN, model.state_.config.seed)[0]
    assert_allclose(model.predict_cdf(X, 2.5), np.full(3, (3 + variate) / 5))
    tied = model.predict_cdf(X, 2.0)
    assert tied[0] == pytest.approx((1 + 3 * variate) / 5)
    assert len(set(tied)) == 3


@pytest.mark.parametrize("y", [-5.0, 9.0])
def test_predict_crps_outside_residual_range_matches_definition(y):
    X, residuals = np.repeat([[0.0], [1.0]], 3, axis=0), np.array([1.0, 2.0, 4.0])
    model = conformal_model(from_function(lambda X: np.zeros(len(X))), mondrian=0).fit(X, np.tile(residuals, 2))
    expected = np.abs(residuals - y).mean() - np.abs(residuals[:, None] - residuals).mean() / 2
    assert_allclose(model.predict_crps(X, y), np.full(6, expected))


def fit_box_cox_target(**params):
    X, y = make_regression_data(100)
    base = TransformedTargetRegressor(LinearRegression(), transformer=PowerTransformer("box-cox")).fit(X, y)
    return conformal_model(FrozenEstimator(base), random_state=0, **params).fit(X, y), X


def test_predict_crps_target_transform_with_unseen_category_is_infinite():
    model, X = fit_box_cox_target(mondrian=lambda X: X[:, 2] > 5)
    assert_array_equal(np.isinf(model.predict_crps(np.array([X[0], [0, 0, 6]]), 20.0)), [False, True])


@pytest.mark.parametrize("y", [-1.0, 0.0])
def test_predict_cdf_below_transform_domain_is_below_every_residual(y):
    model, X = fit_box_cox_target()
    assert (model.predict_cdf(X, y) < 1 / 101).all()


def test_predict_interval_unseen_category_at_rank_one_is_unbounded():
    with pytest.warns(ConformalWarning, match="never seen in calibration"):
        bounds = calibrate_on_residuals(np.arange(9), mondrian=0).predict_interval(np.ones((1, 1)), 0.5)
    assert bounds.tolist() == [[-np.inf, np.inf]]


def test_plus_rule_custom_score_with_three_rows_gives_largest_score():
    model = conformal_model(ZERO_REGRESSOR, "cv+", cv=2, nonconformity=CUSTOM_SCORE, coverage=0.75)
    assert model.fit(np.zeros((3, 1)), [1.0, 2.0, 3.0]).predict_interval(ORIGIN).tolist() == [[-3, 3]]


def test_fit_class_category_combinations_over_limit_raises(monkeypatch):
    X, y = np.tile(np.eye(2), (20, 1)), np.arange(40) // 2 % 2
    model = conformal_model(from_function(np.asarray, [0, 1]), mondrian=["class", 0])
    monkeypatch.setattr(thresholds, "MAX_CLASS_CATEGORIES", 9)  # unseen keys and unseen labels each add one
    assert model.fit(X, y).n_calibration_ == 40
    monkeypatch.setattr(thresholds, "MAX_CLASS_CATEGORIES", 8)
    with pytest.raises(ValueError, match="2 categories for each of 2 classes"):
        model.fit(X, y)


def test_predict_p_values_single_class_ignore_unseen_labels():
    X, y = np.ones((50, 1)), np.repeat([0, 1], [48, 2])
    model = conformal_model(from_function(np.asarray, [0]), nonconformity=lambda p: 1 - p, mondrian="class").fit(X, y)
    assert_allclose(model.predict_p_values(np.array([[1 - 1e-9]])), [[1 / 49]])


def test_jackknife_plus_high_leverage_rows_match_oracle_at_every_rank():
    rng = np.random.default_rng(0)
    X, y, X_test = rng.standard_t(2, (39, 2)), rng.normal(size=39), rng.normal(size=(200, 2)) * 10
    levels = [rank / 40 for rank in range(21, 40)]
    bounds = conformal_model(LinearRegression(), "jackknife+").fit(X, y).predict_interval(X_test, levels)
    predictions = oracles.predict_out_of_fold(LeastSquaresRegressor(), X, y, KFold(39).split(X), X_test)
    assert_allclose(
        bounds, np.dstack([oracles.compute_absolute_plus_bounds(*predictions, y, level) for level in levels])
    )


@pytest.mark.parametrize(
    ("score", "threshold", "expected_excess"), [(1.0, 1.0, -0.25), (1.5, 1.0, 0.75), (np.inf, np.inf, 0.75)]
)
def test_count_misses_only_larger_or_infinite_score_is_miss(score, threshold, expected_excess):
    excess = np.zeros(1)
    count_misses(excess, np.array([threshold, 1.0]), score, np.array([0.25]))
    assert excess.tolist() == [expected_excess]
