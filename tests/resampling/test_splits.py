import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, KFold, PredefinedSplit
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from conformalize import ConformalWarning, conformal_model
from conformalize.resampling import loop
from conformalize.scores import CQR, Normalized
from tests import oracles
from tests.synthetic import (
    CentroidClassifier,
    LeastSquaresRegressor,
    RecordingRegressor,
    make_classification_data,
    make_indexed_data,
    make_regression_data,
)


def test_cv_unseeded_splitter_is_drawn_once():
    rng = np.random.default_rng(0)
    model = conformal_model(KNeighborsRegressor(1), "cv+", cv=KFold(5, shuffle=True))
    model.fit(rng.normal(size=(200, 2)), rng.normal(size=200))
    assert model.state_.calibration.tails[0][0].scores.min() > 0


@pytest.mark.parametrize("method", ["inductive", "cv+", "jackknife+", "jackknife+ab"])
def test_default_splits_with_groups_keep_groups_together(method):
    X, y = make_indexed_data(250)
    codes = np.arange(250) % 5
    with pytest.warns(ConformalWarning, match="groups calibrate"):
        model = conformal_model(RecordingRegressor(), method, random_state=0).fit(
            X, y, groups=pl.Series(codes).cast(str)
        )
    for fitted in model.estimators_:
        assert set(np.bincount(codes[np.unique(fitted.row_indices_)], minlength=5)) <= {0, 50}
    assert f"with {2 if method == 'inductive' else 5} calibration groups" in model.guarantee_


@pytest.mark.filterwarnings("error")
def test_cv_splitter_ignoring_groups_raises():
    X, y = make_indexed_data(120)
    with pytest.raises(ValueError, match="use GroupKFold"):
        conformal_model(RecordingRegressor(), "cv+", cv=KFold()).fit(X, y, groups=np.arange(120) % 40)
    assert (
        conformal_model(RecordingRegressor(), "cv+", cv=GroupKFold())
        .fit(X, y, groups=np.arange(120) % 40)
        .n_calibration_
        == 120
    )


def test_cv_fixed_split_selects_given_rows():
    X, y = make_indexed_data(50)
    is_held_out = np.arange(50) % 2 == 1
    for cv in ([(~is_held_out, is_held_out)], PredefinedSplit(is_held_out - 1)):
        model = conformal_model(RecordingRegressor(), cv=cv).fit(X, y)
        assert_array_equal(model.estimator_.row_indices_, np.arange(0, 50, 2))
        assert model.predict_interval(X)[0, 1] == oracles.compute_conformal_quantile(np.abs(y[is_held_out]), 0.9)


def test_default_folds_classification_are_stratified():
    X, y = make_classification_data(200)
    model = conformal_model(DecisionTreeClassifier(), "cv+").fit(X, y)
    counts = np.array([tree.tree_.value[0, 0] * tree.tree_.n_node_samples[0] for tree in model.estimators_])
    assert np.ptp(counts.round(), axis=0).max() <= 1


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("score", [Normalized(), Normalized(Ridge()), CQR(), "raps"], ids=str)
def test_auxiliary_models_permuted_calibration_labels_are_unchanged(score, is_frozen):
    X, y = make_classification_data(2500) if score == "raps" else make_regression_data(400)
    base = CentroidClassifier() if score == "raps" else LeastSquaresRegressor()
    base = FrozenEstimator(base.fit(X, y)) if is_frozen else base
    half = len(y) // 2
    model = conformal_model(base, nonconformity=score, cv=[(range(half), range(half, len(y)))], random_state=0)
    first, second = (
        model.fit(X, labels).state_.ensemble.predictors[0].predict_outputs(X)
        for labels in (y, np.r_[y[:half], y[half:][::-1]])
    )
    np.testing.assert_equal(first, second)


def test_calibrate_new_rows_keeps_model_and_replaces_scores():
    X, y = make_regression_data(300)
    model = conformal_model(Ridge(), random_state=0).fit(X[:200], y[:200])
    points = model.predict(X)
    bounds = model.calibrate(X[200:], y[200:]).predict_interval(X)
    assert model.n_calibration_ == 100
    assert_allclose(bounds[:, 1], points + oracles.compute_conformal_quantile(np.abs(y - points)[200:], 0.9))


@pytest.mark.parametrize("tree", [DecisionTreeRegressor(), DecisionTreeClassifier()])
def test_fit_frozen_model_on_training_rows_warns(tree):
    X, y = make_classification_data(100)
    with pytest.warns(ConformalWarning, match="Nearly all calibration scores are zero"):
        conformal_model(FrozenEstimator(tree.fit(X, y))).fit(X, y)


def test_leave_one_out_slow_fit_warns_after_first_fit(monkeypatch):
    clock = iter([0.0, 400.0])
    monkeypatch.setattr(loop, "perf_counter", lambda: next(clock))
    with pytest.warns(ConformalWarning, match=r"2\.2 hours. method='cv\+'"):
        conformal_model(LeastSquaresRegressor(), "jackknife+").fit(*make_regression_data(20))


def test_leave_one_out_over_memory_limit_raises():
    with pytest.raises(ValueError, match=r"GiB. Use method='cv\+'"):
        conformal_model(KNeighborsRegressor(), "jackknife+").fit(*make_regression_data(50_000))
