"""Each rule, and each of its fast paths, against the textbook definition."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import KFold, LeaveOneOut
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import PowerTransformer

from conformalize import conformal_model
from conformalize.kernels.searching import select_across_folds
from conformalize.resampling.splitters import draw_bootstrap_samples
from tests import oracles
from tests.synthetic import LeastSquaresRegressor, make_regression_data

X, Y = make_regression_data(120)
X_TEST = make_regression_data(40, seed=1)[0] * np.geomspace(0.1, 30, 40)[:, None]
LEVELS = [0.6, 0.9, 0.97]


def assert_bounds(model, oracle, X_test=X_TEST, rtol=1e-9):
    bounds = model.predict_interval(X_test, LEVELS)
    for index, level in enumerate(LEVELS):
        assert_allclose(bounds[..., index], oracle(level), rtol=rtol)


@given(st.lists(st.lists(st.integers(-4, 9), max_size=25), min_size=1, max_size=7).filter(any), st.data())
def test_select_across_folds_any_depth_matches_sorting(folds, data):
    depth = data.draw(st.integers(1, sum(map(len, folds))))
    rng = np.random.default_rng(depth)
    anchors, scales = rng.integers(-3, 3, (70, len(folds))) * 1.0, rng.integers(1, 3, (70, len(folds))) * 1.0
    scores, sizes = np.concatenate([np.sort(fold) for fold in folds]).astype(float), [len(fold) for fold in folds]
    fold_indices = np.repeat(np.arange(len(folds)), sizes)
    offsets, one_category = np.cumsum([0, *sizes]), (np.zeros(70, int), np.arange(70), np.array([depth]))
    actual = select_across_folds(scores, offsets, *one_category, anchors, scales)
    assert_array_equal(actual, np.sort(anchors[:, fold_indices] + scales[:, fold_indices] * scores)[:, -depth])


@pytest.mark.parametrize("n_folds", [2, 5, 60])
@pytest.mark.parametrize(
    ("method", "oracle"),
    [("cv+", oracles.compute_absolute_plus_bounds), ("cv_minmax", oracles.compute_absolute_minmax_bounds)],
)
def test_predict_interval_k_folds_matches_oracle(method, oracle, n_folds):
    cv = KFold(n_folds, shuffle=True, random_state=0)
    out_of_fold, test_predictions = oracles.predict_out_of_fold(LeastSquaresRegressor(), X, Y, cv.split(X), X_TEST)
    model = conformal_model(LeastSquaresRegressor(), method, cv=cv).fit(X, Y)
    assert_bounds(model, lambda level: oracle(out_of_fold, test_predictions, Y, level))
    assert_allclose(model.predict(X_TEST), np.mean([fitted.predict(X_TEST) for fitted in model.estimators_], axis=0))


@pytest.mark.parametrize("method", ["cv+", "jackknife+"])
@pytest.mark.parametrize("score", ["signed", "relative", "custom"])
def test_plus_rule_other_point_scores_matches_oracle(method, score):
    cv = KFold(4) if method == "cv+" else None
    out_of_fold, test_predictions = oracles.predict_out_of_fold(Ridge(), X, Y, (cv or LeaveOneOut()).split(X), X_TEST)
    errors = (Y - out_of_fold)[:, None]
    cubed_score = (lambda y, point: np.abs(y - point) ** 3, lambda point, q: (point - np.cbrt(q), point + np.cbrt(q)))
    margins = np.abs(errors / out_of_fold[:, None] * test_predictions) if score == "relative" else np.abs(errors)

    def oracle(level):
        if score == "signed":
            return oracles.compute_plus_bounds(
                test_predictions + errors, test_predictions + errors, round((1 + level) / 2, 6)
            )
        return oracles.compute_plus_bounds(test_predictions - margins, test_predictions + margins, level)

    model = conformal_model(Ridge(), method, cv=cv, nonconformity=cubed_score if score == "custom" else score)
    assert_bounds(model.fit(X, Y), oracle)


@pytest.mark.parametrize("score", ["normalized", "cqr"])
def test_cv_plus_auxiliary_models_matches_oracle(score):
    cv = KFold(3)
    model = conformal_model(LeastSquaresRegressor(), "cv+", cv=cv, nonconformity=score, random_state=0).fit(X, Y)
    lower, upper = [], []
    for predictor, (_, held_out) in zip(model.state_.ensemble.predictors, cv.split(X), strict=True):
        out_of_fold, test_predictions = predictor.predict_outputs(X[held_out]), predictor.predict_outputs(X_TEST)
        if score == "cqr":
            margins, low, high = (
                np.maximum(out_of_fold.low - Y[held_out], Y[held_out] - out_of_fold.high)[:, None],
                test_predictions.low,
                test_predictions.high,
            )
        else:
            margins, low, high = (
                (np.abs(Y[held_out] - out_of_fold.point) / out_of_fold.scale)[:, None] * test_predictions.scale,
                test_predictions.point,
                test_predictions.point,
            )
        lower.append(low - margins)
        upper.append(high + margins)
    assert_allclose(
        model.predict_interval(X_TEST), oracles.compute_plus_bounds(np.vstack(lower), np.vstack(upper), 0.9)
    )


def add_dummy_columns(X):
    """A full set of dummies, which is collinear with the intercept, and an indicator of a single row."""
    return np.c_[X, X[:, 0] > 0, X[:, 0] <= 0, np.arange(len(X)) == 7]


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("base", "expand_features", "is_closed_form"),
    [
        (LinearRegression(), np.asarray, True),
        (LinearRegression(fit_intercept=False), np.asarray, True),
        (LinearRegression(), add_dummy_columns, True),
        (Ridge(3.0), add_dummy_columns, True),
        (Ridge(0.5), lambda X: np.sin(X @ np.arange(450).reshape(3, 150)), True),
        (LinearRegression(), lambda X: X * [1, 1e7, 1], False),
        (LinearRegression(positive=True), np.asarray, False),
    ],
)
def test_jackknife_linear_model_matches_refitting(base, expand_features, is_closed_form, is_weighted):
    train, y, X_test = expand_features(X[:60]), Y[:60], expand_features(X_TEST)
    weights = np.random.default_rng(0).integers(0, 4, 60) * 1.0 if is_weighted else None
    out_of_fold, test_predictions = oracles.predict_out_of_fold(
        base, train, y, LeaveOneOut().split(train), X_test, weights
    )
    model = conformal_model(base, "jackknife+").fit(train, y, sample_weight=weights)
    assert len(model.estimators_) == (1 if is_closed_form else 60)
    assert_bounds(
        model, lambda level: oracles.compute_absolute_plus_bounds(out_of_fold, test_predictions, y, level), X_test, 1e-7
    )
    assert_allclose(model.predict(X_test), test_predictions.mean(axis=0), rtol=1e-7)

    model = conformal_model(base, "jackknife_minmax").fit(train, y, sample_weight=weights)
    assert_bounds(
        model,
        lambda level: oracles.compute_absolute_minmax_bounds(out_of_fold, test_predictions, y, level),
        X_test,
        1e-7,
    )
    model = conformal_model(base, "jackknife").fit(train, y, sample_weight=weights)
    full = model.estimator_.predict(X_test)[None]
    assert_bounds(
        model, lambda level: oracles.compute_absolute_minmax_bounds(out_of_fold, full, y, level), X_test, 1e-7
    )


def test_naive_method_training_residuals_matches_oracle():
    fitted = Ridge().fit(X, Y)
    model = conformal_model(Ridge(), "naive").fit(X, Y)
    assert_bounds(
        model,
        lambda level: oracles.compute_absolute_minmax_bounds(fitted.predict(X), fitted.predict(X_TEST)[None], Y, level),
    )


@pytest.mark.parametrize("is_forest", [False, True])
@pytest.mark.parametrize(
    ("method", "oracle"),
    [
        ("jackknife+ab", oracles.compute_absolute_plus_bounds),
        ("jackknife+ab_minmax", oracles.compute_absolute_minmax_bounds),
    ],
)
def test_bootstrap_any_rule_matches_oracle(method, oracle, is_forest):
    base = RandomForestRegressor(6, random_state=0) if is_forest else Ridge()
    model = conformal_model(base, method, n_resamples=6, random_state=0).fit(X, Y)
    if is_forest:
        base_models, samples = base.fit(X, Y).estimators_, base.estimators_samples_
    else:
        samples = draw_bootstrap_samples(len(Y), 6, model.state_.config.seed, None)
        base_models = [Ridge().fit(X[sample], Y[sample]) for sample in samples]
    out_of_bag = {
        i: [fitted for fitted, sample in zip(base_models, samples, strict=True) if i not in sample]
        for i in range(len(Y))
    }
    rows = [i for i in out_of_bag if out_of_bag[i]]
    out_of_fold = np.array([np.mean([fitted.predict(X[[i]]) for fitted in out_of_bag[i]]) for i in rows])
    test_predictions = np.array([np.mean([fitted.predict(X_TEST) for fitted in out_of_bag[i]], axis=0) for i in rows])
    assert model.n_calibration_ == len(rows) < len(Y)
    assert_bounds(model, lambda level: oracle(out_of_fold, test_predictions, Y[rows], level))


def test_bootstrap_fit_predicts_only_out_of_bag_rows():
    class RecordingRidge(Ridge):
        def predict(self, X):
            vars(self).setdefault("first_input_", X)  # later calls probe which columns the model reads
            return super().predict(X)

    model = conformal_model(RecordingRidge(), "jackknife+ab", n_resamples=6, random_state=0).fit(X, Y)
    samples = draw_bootstrap_samples(len(Y), 6, model.state_.config.seed, None)
    for fitted, sample in zip(model.estimators_, samples, strict=True):
        assert_array_equal(fitted.first_input_, np.delete(X, sample, axis=0))


def test_bootstrap_sample_with_every_row_affects_no_bound():
    rows, target = np.array([[0.0], [1.0]]), np.array([0.0, 5.0])
    model = conformal_model(KNeighborsRegressor(1), "jackknife+ab", coverage=0.6, random_state=0).fit(rows, target)
    assert any(set(sample) == {0, 1} for sample in draw_bootstrap_samples(2, 30, model.state_.config.seed, None))
    # Each row is predicted as the other, with an error of 5.
    assert_allclose(model.predict_interval(rows), [[-5, 10], [-5, 10]])


@pytest.mark.parametrize("method", ["cv+", "jackknife+"])
def test_plus_rule_mondrian_uses_rows_of_category(method):
    cv = KFold(5) if method == "cv+" else None
    out_of_fold, test_predictions = oracles.predict_out_of_fold(Ridge(), X, Y, (cv or LeaveOneOut()).split(X), X_TEST)
    model = conformal_model(Ridge(), method, cv=cv, mondrian=lambda X: X[:, 1] > 0).fit(X, Y)
    for category in (False, True):
        rows, test_rows = (X[:, 1] > 0) == category, (X_TEST[:, 1] > 0) == category
        expected = oracles.compute_absolute_plus_bounds(
            out_of_fold[rows], test_predictions[rows][:, test_rows], Y[rows], 0.9
        )
        assert_allclose(model.predict_interval(X_TEST)[test_rows], expected)


@pytest.mark.parametrize("n_folds", [3, 40])
@pytest.mark.parametrize("is_learned", [False, True])
def test_cv_plus_target_transform_matches_oracle(is_learned, n_folds):
    transform = {"transformer": PowerTransformer("box-cox")} if is_learned else {"func": np.log, "inverse_func": np.exp}
    base, cv, X_test = TransformedTargetRegressor(Ridge(), **transform), KFold(n_folds), X[:15] / 2
    model = conformal_model(base, "cv+", cv=cv).fit(X, Y)
    lower, upper = [], []
    for fitted, (_, held_out) in zip(model.estimators_, cv.split(X), strict=True):
        errors = np.abs(
            fitted.transformer_.transform(Y[held_out, None]) - fitted.regressor_.predict(X[held_out])[:, None]
        )
        for fold_bounds, sign in ((lower, -1), (upper, 1)):
            bounds = fitted.regressor_.predict(X_test) + sign * errors
            fold_bounds.append(fitted.transformer_.inverse_transform(bounds.reshape(-1, 1)).reshape(bounds.shape))
    assert_bounds(model, lambda level: oracles.compute_plus_bounds(np.vstack(lower), np.vstack(upper), level), X_test)


@pytest.mark.parametrize("method", ["inductive", "cv+", "jackknife+"])
def test_predict_interval_large_input_has_linear_memory_and_same_bounds(method):
    train, y = make_regression_data(50_000)
    X_test = make_regression_data(150_000, seed=1)[0]
    model = conformal_model(Ridge(), method, random_state=0).fit(train, y)
    first_and_last = model.predict_interval(X_test[[0, -1]])
    tracemalloc.start()
    bounds = model.predict_interval(X_test)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6
    assert_allclose(bounds[[0, -1]], first_and_last)
    assert_allclose(model.set_params(n_jobs=2).predict_interval(X_test), bounds)
