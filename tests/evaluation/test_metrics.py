import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import config_context
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, TimeSeriesSplit, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from conformalize import (
    conformal_model,
    coverage_by_group,
    crps,
    emp_coverage,
    interval_score,
    mean_set_size,
    mean_width,
    neg_crps,
    neg_interval_score,
    neg_mean_set_size,
    neg_mean_width,
    size_stratified_coverage,
)
from tests.synthetic import (
    CONTAINERS,
    compute_coverage_mask,
    convert_to_container,
    make_classification_data,
    make_regression_data,
)

X, Y = make_regression_data(300)
SMALL_INTEGERS = st.integers(-4, 4)


@given(
    st.lists(st.tuples(SMALL_INTEGERS, SMALL_INTEGERS, st.integers(0, 4), st.integers(1, 3)), min_size=1, max_size=12)
)
def test_interval_metrics_random_rows_match_loop(rows):
    y, bounds, weights = zip(*[(y, [low, low + width], weight) for y, low, width, weight in rows], strict=True)
    hits, widths, scores = [], [], []
    for value, (low, high), weight in zip(y, bounds, weights, strict=True):
        hits += [low <= value <= high] * weight
        widths += [high - low] * weight
        scores += [high - low + 10 * (low - value) * (value < low) + 10 * (value - high) * (value > high)] * weight
    for prediction in (bounds, pl.DataFrame(bounds, ["lower", "upper"], orient="row")):
        assert emp_coverage(y, prediction, sample_weight=weights) == pytest.approx(np.mean(hits))
        assert mean_width(prediction, sample_weight=weights) == pytest.approx(np.mean(widths))
        assert interval_score(y, prediction, coverage=0.8, sample_weight=weights) == pytest.approx(np.mean(scores))


@given(SMALL_INTEGERS, st.lists(SMALL_INTEGERS, min_size=1, max_size=8))
def test_crps_values_equal_integral_of_squared_cdf_difference(y, values):
    cdf_differences = [np.mean(np.array(values) <= t) - (y <= t) for t in range(-4, 5)]
    assert crps([y], [values]) == pytest.approx(np.square(cdf_differences).sum())


def test_crps_model_equals_crps_of_residuals():
    model = conformal_model(Ridge(), random_state=0).fit(X, Y)
    values = model.predict(X)[:, None] + model.held_out_errors()
    assert crps(model, X, Y) == pytest.approx(crps(Y, values)) == -neg_crps(model, X, Y)


@pytest.mark.parametrize("container", CONTAINERS)
def test_interval_metrics_all_prediction_formats_agree(container):
    rows, levels = convert_to_container(X, container), [0.5, 0.975]
    model = conformal_model(Ridge(), coverage=0.5, random_state=0).fit(rows, Y)
    bounds, frame = model.predict_interval(rows, levels), model.predict_frame(rows, levels)
    y = pd.Series(Y, index=np.arange(len(Y))[::-1])
    expected = [compute_coverage_mask(bounds[..., j], Y).mean() for j in range(2)]
    assert emp_coverage(y, bounds).tolist() == emp_coverage(y, frame).tolist() == expected
    assert emp_coverage(y, frame, coverage=0.975) == expected[1]
    assert emp_coverage(model, rows, y) == emp_coverage(y, model.predict_frame(rows)) == expected[0]
    assert interval_score(y, frame) == pytest.approx(interval_score(y, bounds, coverage=levels))
    assert interval_score(y, frame)[0] == pytest.approx(-neg_interval_score(model, rows, y))
    assert mean_width(y, bounds)[0] == pytest.approx(-neg_mean_width(model, rows, y))


@pytest.mark.parametrize("container", ["pandas", "polars"])
@pytest.mark.parametrize(
    "labels",
    [
        pl.Series([3, 1, 2]),
        pl.Series([1, -1, -1]),
        pl.Series([True, False, True]),
        pl.Series(["b", "c", "a"]),
        pl.Series(["b", "c", "a"], dtype=pl.Categorical),
        pl.Series(["b", "c", "a"], dtype=pl.Enum(["c", "b", "a"])),
    ],
)
def test_set_metrics_label_dtypes_match_loop(labels, container):
    features, codes = make_classification_data(200, n_classes=3)
    rows, y = convert_to_container(features, container), labels.gather(codes)
    model = conformal_model(LogisticRegression(), coverage=0.6, allow_empty=True, random_state=0).fit(rows, y)
    mask, frame = model.predict_set(rows), model.predict_frame(rows)
    expected = np.mean([label in model.classes_[row].tolist() for label, row in zip(y, mask, strict=True)])
    assert not mask.any(axis=1).all()
    assert emp_coverage(y, mask, model.classes_) == emp_coverage(y, frame) == emp_coverage(model, rows, y) == expected
    assert mean_set_size(mask) == mean_set_size(y, frame) == -neg_mean_set_size(model, rows, y) == mask.sum() / len(y)


def test_emp_coverage_numeric_text_labels_match_numeric_classes():
    assert emp_coverage(["1", "2"], [[True, False], [True, False]], [1, 2]) == 0.5


def test_emp_coverage_unknown_label_is_miss():
    assert emp_coverage(["z", "a"], np.ones((2, 2), bool), ["a", "b"]) == 0.5
    assert emp_coverage(["z", "a"], pl.Series([["a", "b"], ["a"]])) == 0.5
    assert emp_coverage(["z"], pd.DataFrame({"prediction_set": [[]]})) == 0


def test_emp_coverage_multiple_targets_matches_loop():
    y = pl.DataFrame({"a": Y, "b": 100 * make_regression_data(300, seed=1)[1]})
    model = conformal_model(Ridge(), coverage=0.7, random_state=0).fit(X, y)
    bounds, frame = model.predict_interval(X), model.predict_frame(X)
    hits = np.column_stack([compute_coverage_mask(bounds[:, j], y[:, j].to_numpy()) for j in range(2)])
    for y_true, prediction in ((y, bounds), (y.select("b", "a"), frame)):
        assert emp_coverage(y_true, prediction, multioutput="each").tolist() == hits.mean(axis=0).tolist()
        assert emp_coverage(y_true, prediction, multioutput="joint") == hits.all(axis=1).mean()
    assert emp_coverage(model, X, y.select("b", "a")) == pytest.approx(hits.mean())
    joint = model.set_params(multioutput="joint").fit(X, y)
    assert emp_coverage(joint, X, y) == emp_coverage(y, joint.predict_interval(X), multioutput="joint")


def test_metrics_infinite_bounds_are_covered():
    bounds = [[-np.inf, np.inf], [0, 2]]
    assert (emp_coverage([5, 1], bounds), interval_score([5, 1], bounds, coverage=0.9)) == (1, np.inf)
    assert mean_width(bounds, sample_weight=[0, 1]) == 2
    assert emp_coverage([5], pl.DataFrame({"lower": [None], "upper": [None], "unbounded": [True]})) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: emp_coverage([1, 2], [[0, 2]]), "2 rows, but there are 1"),
        (lambda: emp_coverage([1, 2], [1.0, 2.0]), "predict_interval"),
        (lambda: emp_coverage([np.nan], [[0, 2]]), "NaN"),
        (lambda: emp_coverage([1], [[np.nan, 2]]), "NaN or null bound"),
        (lambda: emp_coverage([1], [[3, 2]]), "lower > upper"),
        (lambda: emp_coverage([], np.empty((0, 2))), "no rows"),
        (lambda: emp_coverage([1], [[True, False]]), "classes="),
        (lambda: emp_coverage(["one"], [[True, False]], [1, 2]), "labels like"),
        (lambda: emp_coverage([1], [[0, 2]], sample_weight=[-1]), "not negative"),
        (lambda: emp_coverage([1], pl.DataFrame({"lower_80": [0], "upper_80": [1]}), coverage=0.9), "levels are 80"),
        (lambda: interval_score([1], [[0, 2]]), "coverage=0.9"),
        (lambda: mean_width(np.zeros((3, 2, 2))), "two levels or two targets"),
        (lambda: mean_width([[True, False]]), "mean_set_size"),
        (lambda: mean_set_size([[0.0, 1.0]]), "mean_width"),
        (lambda: crps([1], [1]), "one more axis"),
    ],
)
def test_metrics_invalid_input_raises(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_scorer_cross_validate_gives_fold_coverage():
    model = make_pipeline(StandardScaler(), conformal_model(Ridge(), random_state=0))
    result = cross_validate(model, X, Y, cv=KFold(3), scoring={"c": emp_coverage, "r2": "r2"}, return_estimator=True)
    for fitted, score, (_, test) in zip(result["estimator"], result["test_c"], KFold(3).split(X), strict=True):
        assert score == compute_coverage_mask(fitted[1].predict_interval(fitted[0].transform(X[test])), Y[test]).mean()
    assert cross_val_score(model, X, Y, cv=KFold(3), scoring=emp_coverage).tolist() == result["test_c"].tolist()


def test_scorer_online_model_uses_backtest():
    drifting, cv = Y + np.arange(len(Y)) / 5, TimeSeriesSplit(2)
    model = conformal_model(Ridge(), "aci")
    for score, (train, test) in zip(
        cross_val_score(model, X, drifting, cv=cv, scoring=emp_coverage), cv.split(X), strict=True
    ):
        model.fit(X[train], drifting[train])
        assert score == emp_coverage(drifting[test], model.backtest(X[test], drifting[test]))
        assert score > emp_coverage(drifting[test], model.predict_interval(X[test]))


@pytest.mark.parametrize("in_dict", [False, True])
@pytest.mark.parametrize("loss", [mean_width, interval_score, crps, mean_set_size], ids=repr)
def test_scorer_loss_in_search_raises(loss, in_dict):
    model, data = (LogisticRegression(), make_classification_data(200)) if loss is mean_set_size else (Ridge(), (X, Y))
    scoring = {"scoring": {"a": loss}, "refit": "a"} if in_dict else {"scoring": loss}
    with pytest.raises(TypeError, match=f"neg_{loss}"):
        GridSearchCV(conformal_model(model), {"coverage": [0.5, 0.9]}, **scoring).fit(*data)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("in_dict", [False, True])
@pytest.mark.parametrize("scorer", [emp_coverage, neg_interval_score, neg_crps], ids=repr)
def test_scorer_search_with_weights_is_weighted(scorer, in_dict, routing):
    weights, (train, test) = np.abs(X[:, 1]) ** 3, np.split(np.arange(300), [200])
    with config_context(enable_metadata_routing=routing):
        ridge = Ridge().set_fit_request(sample_weight=True) if routing else Ridge()
        model = conformal_model(ridge, coverage=0.5, random_state=0)
        scoring = {"scoring": {"score": scorer}, "refit": "score"} if in_dict else {"scoring": scorer}
        search = GridSearchCV(model, {"coverage": [0.5]}, cv=[(train, test)], **scoring)
        search.fit(X, Y, sample_weight=weights)
        model.fit(X[train], Y[train], sample_weight=weights[train])
    assert search.best_score_ == pytest.approx(scorer(model, X[test], Y[test], sample_weight=weights[test]))
    assert search.best_score_ != pytest.approx(scorer(model, X[test], Y[test]))


def test_scorer_weight_request_false_is_unweighted():
    unweighted = pickle.loads(pickle.dumps(emp_coverage.set_score_request(sample_weight=False)))
    with config_context(enable_metadata_routing=True):
        model = conformal_model(Ridge().set_fit_request(sample_weight=False), random_state=0)
        scoring = {"unweighted": unweighted, "weighted": emp_coverage}
        result = cross_validate(model, X, Y, scoring=scoring, params={"sample_weight": X[:, 1] ** 2})
    assert result["test_unweighted"].tolist() == cross_val_score(model, X, Y, scoring=emp_coverage).tolist()
    assert result["test_weighted"].mean() < result["test_unweighted"].mean()


def test_coverage_by_group_missing_values_match_exact_binomial():
    groups = pd.Series(np.where(X[:, 1] > 1, None, np.where(X[:, 1] > 0, "b", "a")), index=np.arange(300)[::-1])
    bounds = np.tile([17.0, 23.0], (300, 1))
    table = coverage_by_group(Y, bounds, groups)
    assert table["group"].to_list() == ["a", "b", None]
    for row, mask in zip(table.iter_rows(named=True), [groups == "a", groups == "b", groups.isna()], strict=True):
        exact = binomtest(compute_coverage_mask(bounds, Y)[mask].sum(), mask.sum())
        assert (row["n"], row["emp_coverage"]) == (exact.n, pytest.approx(exact.statistic))
        assert (row["ci_low"], row["ci_high"]) == pytest.approx(exact.proportion_ci())


def test_size_stratified_coverage_rounding_error_gives_one_bin():
    bounds = np.column_stack([Y - 0.1, Y + 0.1]) * 1e-9
    assert len(np.unique(bounds[:, 1] - bounds[:, 0])) > 1
    assert size_stratified_coverage(Y, bounds)["n"].to_list() == [300]
    assert size_stratified_coverage(Y, np.column_stack([0 * Y, Y]), bins=3)["n"].to_list() == [100] * 3
