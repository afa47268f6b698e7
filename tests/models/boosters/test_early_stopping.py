import pickle
import threading

import joblib
import lightgbm
import numpy as np
import polars as pl
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor

from conformalize import BoosterAdapter
from conformalize.models.boosters.adapter import adapt_boosters, use_holdout_groups
from conformalize.models.boosters.callbacks import copy_callback
from conformalize.models.boosters.validation import LabeledRows, select_holdout
from tests.models.boosters.factories import (
    LIBRARIES,
    NATIVE_LIBRARIES,
    get_best_iteration,
    make_booster,
    make_seeded_model,
    make_store_frame,
)
from tests.synthetic import make_classification_data, make_mixed_frame, make_regression_data

FRAME, Y = make_mixed_frame(600)
NEW, NEW_Y = make_mixed_frame(200, seed=1)


def make_stopping_booster(library, **params):
    if library == "histogram":
        return make_booster(library, 300, early_stopping=True, n_iter_no_change=3, random_state=0, **params)
    return make_booster(library, 300, early_stopping_rounds=3, **params)


def get_validation_losses(booster):
    if hasattr(booster, "validation_score_"):
        return -booster.validation_score_
    history = booster.evals_result_
    last_set = [name for name in history if name != "learn"][-1]
    (losses,) = history[last_set].values()
    return np.asarray(losses)


@pytest.mark.parametrize("has_validation_set", [False, True])
@pytest.mark.parametrize(
    ("library", "settings", "params"),
    [
        ("lightgbm", {}, {"callbacks": [lightgbm.early_stopping(3, verbose=False)]}),
        ("lightgbm", {"early_stopping_rounds": 3}, {}),
        ("xgboost", {"early_stopping_rounds": 3}, {"verbose": False}),
        ("catboost", {"early_stopping_rounds": 3}, {}),
    ],
)
def test_early_stopping_other_calibration_targets_keeps_model(library, settings, params, has_validation_set):
    if has_validation_set:
        params = params | {"eval_set": [(NEW[:, ::-1], pl.Series(NEW_Y))]}
    base = make_booster(library, 500, **settings)
    model = make_seeded_model(base, cv=[(range(400), range(400, 600))])
    first, second = (clone(model).fit(FRAME, y, **params) for y in (Y, np.r_[Y[:400], -Y[400:]]))
    assert 0 < get_best_iteration(first.estimator_) < 200
    assert_array_equal(first.predict(NEW), second.predict(NEW))


@pytest.mark.parametrize(
    ("library", "settings", "params"),
    [
        ("lightgbm", {"early_stopping_round": 3}, {}),
        ("lightgbm", {"early_stopping": 3}, {}),
        ("lightgbm", {"n_iter_no_change": 3}, {}),
        ("xgboost", {"callbacks": [xgboost.callback.EarlyStopping(rounds=3)]}, {}),
        ("catboost", {"od_type": "Iter"}, {}),
        ("catboost", {"od_pval": 0.01}, {}),
        ("catboost", {"od_wait": 3}, {}),
        ("catboost", {"use_best_model": True}, {}),
        ("catboost", {"eval_fraction": 0.2, "early_stopping_rounds": 3}, {}),
        ("catboost", {}, {"early_stopping_rounds": 3}),
    ],
)
def test_early_stopping_each_alias_is_honoured(library, settings, params):
    adapter = BoosterAdapter(make_booster(library, 150, **settings)).fit(*make_store_frame(), **params)
    assert 0 < get_best_iteration(adapter) < 120


@pytest.mark.parametrize("library", NATIVE_LIBRARIES)
def test_early_stopping_list_of_rows_equals_array(library):
    X, y = make_regression_data(200)
    from_list, from_array = (BoosterAdapter(make_stopping_booster(library)).fit(rows, y) for rows in (X.tolist(), X))
    assert_array_equal(from_list.predict(X), from_array.predict(X))


def test_early_stopping_disabled_trains_on_all_rows():
    X, y = make_regression_data(100)
    adapter = BoosterAdapter(make_booster("lightgbm", early_stopping_rounds=-1)).fit(X, y)
    assert_array_equal(adapter.predict(X), make_booster("lightgbm").fit(X, y).predict(X))


def test_validation_set_native_argument_names_are_accepted():
    model = make_seeded_model(make_stopping_booster("lightgbm"), "cv+").fit(
        FRAME[:200], Y[:200], eval_X=NEW, eval_y=NEW_Y
    )
    assert all(0 < fitted.best_iteration_ < 200 for fitted in model.estimators_)
    model = make_seeded_model(make_stopping_booster("histogram"))
    assert model.fit(FRAME, Y, X_val=NEW, y_val=NEW_Y).estimator_.n_iter_ < 200


@pytest.mark.parametrize("has_validation_set", [False, True])
@pytest.mark.parametrize("library", NATIVE_LIBRARIES)
def test_early_stopping_rare_text_label_fits(library, has_validation_set):
    X, y = make_classification_data(400)
    labels = np.array(["a", "b", "c", "d", "rare"])[np.r_[4, y[1:-1], 4]]
    params = {"eval_set": [(X[300:], labels[300:])]} if has_validation_set else {}
    model = make_seeded_model(make_stopping_booster(library, classifier=True), "cv+")
    assert np.mean(model.fit(X[:300], labels[:300], **params).predict(X) == labels) > 0.5


def test_validation_set_rows_of_x_raises():
    X, y = make_regression_data(300)
    model = make_seeded_model(make_stopping_booster("lightgbm"))
    with pytest.raises(ValueError, match="eval_X holds rows of X"):
        model.fit(X, y, eval_X=X[200:].copy(), eval_y=y[200:])
    assert model.fit(np.sign(X[:200]), y[:200], eval_X=np.sign(X[200:]), eval_y=y[200:]).n_calibration_ == 50


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"eval_X": NEW}, "eval_X is set, but eval_y is not"),
        ({"eval_X": (NEW, NEW), "eval_y": NEW_Y}, "eval_y must be one too"),
        ({"eval_set": [(NEW[:0], NEW_Y[:0])]}, "eval_set has no rows"),
        ({"eval_sample_weight": [np.ones(60)]}, "eval_sample_weight has weights for validation set 0"),
        ({"eval_set": (NEW, NEW_Y), "eval_sample_weight": [np.ones(60)]}, r"eval_sample_weight has shape \(60,\)"),
    ],
)
def test_validation_set_inconsistent_arguments_raises(params, message):
    with pytest.raises(ValueError, match=message):
        make_seeded_model(make_stopping_booster("lightgbm")).fit(FRAME, Y, **params)


@pytest.mark.parametrize("method", ["inductive", "auto"])
@pytest.mark.parametrize("library", NATIVE_LIBRARIES)
def test_holdout_sample_weight_applies_to_validation_rows(library, method):
    rng = np.random.default_rng(0)
    x, is_trusted = rng.normal(size=1000), rng.random(1000) < 0.4
    y = np.where(is_trusted, 5 * x, -5 * x) + rng.normal(size=1000)
    model = make_seeded_model(make_stopping_booster(library, learning_rate=0.1), method)
    model.fit(x[:, None], y, sample_weight=np.where(is_trusted, 1, 1e-4))
    assert min(map(get_best_iteration, model.estimators_)) > 15  # the unweighted loss is lowest at iteration 0


@pytest.mark.parametrize(
    ("library", "parameter"),
    [
        ("lightgbm", "eval_sample_weight"),
        ("xgboost", "sample_weight_eval_set"),
        ("catboost", "eval_sample_weight"),
        ("histogram", "sample_weight_val"),
    ],
)
def test_validation_set_weights_equal_row_selection(library, parameter):
    is_selected = NEW_Y > 5
    weights = is_selected if library == "histogram" else [is_selected]
    weighted, selected = (
        BoosterAdapter(make_stopping_booster(library)).fit(FRAME, Y, **params)
        for params in (
            {"eval_set": [(NEW, NEW_Y)], parameter: weights},
            {"eval_set": [(NEW.filter(is_selected), NEW_Y[is_selected])]},
        )
    )
    assert_allclose(get_validation_losses(weighted), get_validation_losses(selected), rtol=1e-5)


@pytest.mark.parametrize("library", ["lightgbm", "histogram"])
def test_holdout_class_weight_equals_sample_weight(library):
    X, y = make_classification_data(400, n_classes=2)
    by_class, by_row = (
        BoosterAdapter(make_stopping_booster(library, classifier=True, class_weight=class_weight))
        for class_weight in ({0: 1, 1: 8}, None)
    )
    with use_holdout_groups([by_class, by_row], np.arange(400)):
        by_class.fit(X, y)
        by_row.fit(X, y, sample_weight=1 + 7 * y)
    assert_allclose(get_validation_losses(by_class), get_validation_losses(by_row), rtol=1e-5)


@pytest.mark.parametrize("library", LIBRARIES)
def test_holdout_repeated_rows_with_groups_stops_on_noise(library):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(100), 8)
    X, y = rng.normal(size=(100, 5))[groups], rng.normal(size=100)[groups]
    template = adapt_boosters(TransformedTargetRegressor(make_stopping_booster(library)))
    ungrouped, grouped = clone(template).fit(X, y), clone(template)
    with use_holdout_groups(grouped, groups):
        grouped.fit(X, y)
    assert len(get_validation_losses(grouped.regressor_)) < 20 < len(get_validation_losses(ungrouped.regressor_))
    assert b"_groups" not in pickle.dumps(grouped)


@pytest.mark.parametrize("method", ["cv+", "jackknife+ab"])
def test_holdout_groups_or_bootstrap_copies_stops_on_noise(method):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(100), 6) if method == "cv+" else np.arange(600)
    X, y = rng.normal(size=(600, 5))[groups], rng.normal(size=600)[groups]
    model = make_seeded_model(make_stopping_booster("lightgbm", min_child_samples=3), method)
    model.fit(X, y, groups=groups if method == "cv+" else None)
    assert np.median([get_best_iteration(fitted) for fitted in model.estimators_]) < 3


@pytest.mark.parametrize("seed", range(20))
def test_select_holdout_unequal_groups_keeps_groups_and_classes(seed):
    rng = np.random.default_rng(seed)
    groups, y = np.minimum(rng.zipf(1.5, 300), 60), np.minimum(rng.zipf(2, 300), 8)
    is_held_out = select_holdout(LabeledRows(np.zeros((300, 1)), y, None), 0.1, groups, True)
    assert 0 < is_held_out.mean() < 0.5
    assert not set(groups[is_held_out]) & set(groups[~is_held_out])
    assert set(y[~is_held_out]) == set(y)


def test_select_holdout_one_group_or_one_row_splits_rows_or_raises():
    rows = LabeledRows(np.zeros((50, 1)), np.zeros(50), None)
    assert select_holdout(rows, 0.1, np.zeros(50, int), False).sum() == 5
    with pytest.raises(ValueError, match="Early stopping needs validation rows"):
        select_holdout(rows.take_rows(np.arange(1)), 0.1, None, False)


@pytest.mark.parametrize(
    "backend",
    [
        "threading",
        "multiprocessing",
    ],
)
def test_callback_parallel_fits_equal_sequential_fits(backend):
    X, y = make_regression_data(1000)
    callback = lightgbm.early_stopping(5, verbose=False)
    model = make_seeded_model(make_booster("lightgbm", 300, learning_rate=0.05), "cv+")
    expected = clone(model).fit(X, y, callbacks=[callback]).predict_interval(X)
    with joblib.parallel_config(backend=backend):
        model.set_params(n_jobs=2).fit(X, y, callbacks=[callback])
    assert_array_equal(model.predict_interval(X), expected)
    assert callback.best_iter == []


def test_callback_stateful_catboost_starts_fresh_in_each_fit():
    class StopAfterFive:
        def __init__(self):
            self.iterations = []

        def after_iteration(self, info):
            self.iterations.append(info.iteration)
            return len(self.iterations) < 5

    model = make_seeded_model(make_booster("catboost"), "cv+").fit(
        *make_regression_data(100), callbacks=[StopAfterFive()]
    )
    assert {fitted.tree_count_ for fitted in model.estimators_} == {5}


def test_copy_callback_lock_is_shared_and_containers_are_not():
    callback = lightgbm.log_evaluation()
    callback.lock, callback.history = threading.Lock(), {"loss": []}
    duplicate = copy_callback(callback)
    duplicate.history["loss"].append(1)
    assert duplicate.lock is callback.lock
    assert callback.history == {"loss": []}


def test_callback_record_evaluation_fills_dict():
    history = {}
    model = make_seeded_model(make_stopping_booster("lightgbm"))
    model.fit(FRAME, Y, callbacks=[lightgbm.record_evaluation(history)])
    assert len(history["valid_0"]["l2"]) == model.estimator_.best_iteration_ + 3


def test_callback_xgboost_fitted_before_starts_fresh():
    X, y = make_regression_data(300)

    def make_model():
        return make_booster("xgboost", 50, callbacks=[xgboost.callback.EarlyStopping(rounds=2, save_best=True)])

    fitted = make_model().fit(X, y, eval_set=[(X, y)], verbose=False)
    bounds = [make_seeded_model(model, "cv+").fit(X, y).predict_interval(X) for model in (fitted, make_model())]
    assert_array_equal(*bounds)
