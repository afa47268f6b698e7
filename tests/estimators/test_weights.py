"""`likelihood_ratio`, `decay` and `estimate_likelihood_ratio`."""

import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from conformalize import ConformalWarning, conformal_model, estimate_likelihood_ratio, from_function
from conformalize.models import likelihood_ratio
from tests.synthetic import (
    CentroidClassifier,
    LeastSquaresRegressor,
    RecordingRegressor,
    calibrate_on_residuals,
    get_first_column,
    make_classification_data,
    make_indexed_data,
    make_mixed_frame,
    make_regression_data,
)

ignore_unbounded_warning = pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")


def compute_exact_threshold(scores, weights, test_weight, level):
    """The level's quantile of the weighted scores, with the new row's weight at infinity. In exact arithmetic."""
    for candidate in sorted(scores):
        weight_below = sum(weight for score, weight in zip(scores, weights, strict=True) if score <= candidate)
        if weight_below and weight_below >= level * (sum(weights) + test_weight):
            return candidate
    return np.inf


def make_weighted_model(**params):
    """X holds the prediction, the ratio and a category."""
    return conformal_model(from_function(get_first_column), likelihood_ratio=lambda X: X[:, 1], **params)


@ignore_unbounded_warning
@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 9), st.integers(0, 1)), max_size=40),
    st.integers(1, 19),
    st.sampled_from([1.0, 0.1, 1e-200, 3e200]),
    st.sampled_from([None, 0.5]),
)
def test_weighted_threshold_any_weight_scale_matches_oracle(rows, twentieths, unit, decay):
    rows = [*rows[:12] * bool(decay), *rows * (not decay), (3, 1, 0)]
    X = np.array([[0, weight * unit, category] for _, weight, category in rows])
    model = make_weighted_model(coverage=twentieths / 20, mondrian=2, decay=decay).fit(X, [row[0] for row in rows])
    decayed_rows = [
        (score, weight * Fraction(decay or 1) ** (len(rows) - index), category)
        for index, (score, weight, category) in enumerate(rows)
    ]
    for category in (0, 1):
        scores, weights = ([row[field] for row in decayed_rows if row[2] == category] for field in (0, 1))
        actual = model.predict_interval(np.array([[0, test_weight * unit, category] for test_weight in (0, 1, 7)]))[
            :, 1
        ]
        assert actual.tolist() == [
            compute_exact_threshold(scores, weights, test_weight, Fraction(twentieths, 20)) for test_weight in (0, 1, 7)
        ]


@ignore_unbounded_warning
@pytest.mark.parametrize("n", [8, 9, 19, 74, 99])
def test_predict_frame_equal_weights_equals_unweighted(n):
    levels = [0.5, 0.68, 0.9]
    for make_rows, base, score in (
        (make_regression_data, LeastSquaresRegressor(), "signed"),
        (make_classification_data, CentroidClassifier(), "aps"),
    ):
        X, y = make_rows(200)
        split = [(np.arange(n, 200), np.arange(n))]
        results = [
            conformal_model(base, nonconformity=score, cv=split, random_state=0, **params).fit(X, y)
            for params in ({}, {"likelihood_ratio": lambda X: np.full(len(X), 0.3)}, {"decay": 1})
        ]
        assert all(model.predict_frame(X, levels).equals(results[0].predict_frame(X, levels)) for model in results)


def test_weighted_p_values_match_oracle_and_sets():
    (X, y), (X_test, _) = make_classification_data(120), make_classification_data(50, seed=1)
    split, ratio = [(np.arange(60), np.arange(60, 120))], lambda X: np.exp(X[:, 0] / 4)
    model = conformal_model(CentroidClassifier(), cv=split, likelihood_ratio=ratio, allow_empty=True).fit(X, y)
    scores, weights = 1 - model.predict_proba(X[60:])[np.arange(60), y[60:]], ratio(X[60:])
    above = (scores >= 1 - model.predict_proba(X_test)[:, :, None]) @ weights
    expected = (above + ratio(X_test)[:, None]) / (weights.sum() + ratio(X_test)[:, None])
    np.testing.assert_allclose(model.predict_p_values(X_test), expected)
    np.testing.assert_array_equal(model.predict_set(X_test), expected > 0.1)


@pytest.mark.parametrize("invalid_ratio", [-1.0, np.nan, np.inf])
def test_likelihood_ratio_invalid_value_raises_and_keeps_state(invalid_ratio):
    X, y = np.ones((30, 2)), np.arange(30.0)
    model, X_invalid = make_weighted_model().fit(X, y), X.copy()
    X_invalid[4, 1], before = invalid_ratio, model.predict_interval(X)
    for call in (
        lambda: model.fit(X_invalid, -y),
        lambda: model.calibrate(X_invalid, -y),
        lambda: model.predict_frame(X_invalid),
    ):
        with pytest.raises(ValueError, match="finite and not negative, but is not in 1 rows, first in row 4"):
            call()
    with pytest.raises(ValueError, match="0 for every calibration row"):
        model.calibrate(0 * X, y)
    np.testing.assert_array_equal(model.predict_interval(X), before)


def test_predict_interval_large_test_weight_is_unbounded():
    model = make_weighted_model().fit(np.ones((90, 2)), np.arange(90.0))
    with pytest.warns(ConformalWarning, match="own weight is too large"):
        assert np.isinf(model.predict_interval(np.array([[0, 10.0], [0, 10.1]]))[:, 1]).tolist() == [False, True]


def test_decay_split_calibrates_on_latest_rows():
    X, y = make_indexed_data(100)
    model = conformal_model(RecordingRegressor(), decay=0.99, time=0)
    assert model.fit(X, y).estimator_.row_indices_.tolist() == list(range(75))
    with pytest.raises(ValueError, match="back in time"):
        model.fit(X[::-1], y)
    with pytest.raises(ValueError, match="decay must be"):
        calibrate_on_residuals(y, decay=1.5)


def test_estimate_ratio_known_shift_is_accurate_without_overfitting():
    rng = np.random.default_rng(0)
    source, unseen_source, target = rng.normal(size=(3, 2000, 12))
    target[:, 0] *= 0.5  # a shift that a linear classifier cannot detect
    ratio = estimate_likelihood_ratio(source, target[:1000])
    source_ratios, unseen_ratios = ratio(source), ratio(unseen_source)
    assert np.abs(unseen_ratios - 2 * np.exp(-1.5 * unseen_source[:, 0] ** 2)).mean() < 0.25
    assert ratio.effective_sample_size == pytest.approx(source_ratios.sum() ** 2 / (source_ratios**2).sum())
    assert ratio.effective_sample_size == pytest.approx(2000 * 7**0.5 / 4, rel=0.1)
    # A classifier that was trained on a source row would give it a lower ratio than a copy that differs only in noise.
    log_differences = np.log(source_ratios / ratio(np.column_stack([source[:, 0], unseen_source[:, 1:]])))
    assert abs(log_differences.mean()) < 3 * log_differences.std() / np.sqrt(2000)


def test_estimate_ratio_no_shift_gives_nearly_equal_weights():
    source, target = np.random.default_rng(0).normal(size=(2, 300, 30))
    assert estimate_likelihood_ratio(sparse.csr_matrix(source), target).effective_sample_size > 270


def test_estimate_ratio_duplicate_rows_gives_frequency_ratio(monkeypatch):
    monkeypatch.setattr(likelihood_ratio, "MAX_TRAINING_ROWS", 3000)
    source = pd.DataFrame({"shop": pd.Categorical(np.repeat(["a", "b", "c"], [2000, 1000, 1000]))})
    ratio = estimate_likelihood_ratio(source, pl.DataFrame({"shop": np.repeat(["a", "b", "c"], [250, 625, 125])}))
    np.testing.assert_allclose(ratio(pl.DataFrame({"shop": ["a", "b", "c"]})), [0.5, 2.5, 0.5], rtol=0.1)
    assert ratio.effective_sample_size == pytest.approx(4000 / 1.75, rel=0.1)


def test_estimate_ratio_any_batch_or_container_gives_same_value():
    (source, _), (target, _) = make_mixed_frame(400), make_mixed_frame(600, seed=1)
    target = target.filter(pl.col("city") != "Oslo").with_columns(pl.col("day") + pl.duration(days=2000))
    ratio = estimate_likelihood_ratio(source.with_row_index(), target.lazy(), ignore="index")
    expected = ratio(source)
    assert expected[(source["city"] == "Oslo").fill_null(False)].mean() < 0.1
    columns = {name: source[name].to_list() for name in reversed(source.columns)}
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ratio))(pd.DataFrame(columns)[::-1]), expected[::-1])
    assert ratio(source[7]).tolist() == [expected[7]]
    assert ratio(source[:0]).shape == (0,)


def test_estimate_ratio_nearly_all_null_columns_gives_nearly_equal_weights():
    x = np.random.default_rng(0).normal(size=400)
    rows = pl.DataFrame({"x": x, "number": [1.0, *[None] * 399], "text": ["a", *[None] * 399]})
    assert estimate_likelihood_ratio(rows[:200], rows[200:]).effective_sample_size > 180


def test_estimate_ratio_disjoint_samples_warns():
    with pytest.warns(ConformalWarning, match="unlike any source row"):
        estimate_likelihood_ratio(pl.DataFrame({"year": [2023] * 50}), pl.DataFrame({"year": [2024] * 50}))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (np.eye(40), np.eye(40)[:29], "X_target has 29 rows"),
        (np.eye(40), np.eye(41), "41 features"),
        (pl.DataFrame({"a": range(40)}), pl.DataFrame({"b": range(40)}), "lacks the column 'a'"),
        (["raw text"] * 40, ["other text"] * 40, "no column of numbers"),
    ],
)
def test_estimate_ratio_invalid_samples_raises(source, target, message):
    with pytest.raises(ValueError, match=message):
        estimate_likelihood_ratio(source, target)


def test_predict_interval_category_with_zero_weight_is_unbounded():
    X = np.tile([[0.0], [1.0]], (50, 1))
    model = conformal_model(from_function(get_first_column), mondrian=0, likelihood_ratio=get_first_column)
    with pytest.warns(ConformalWarning, match="infinite bounds"):
        bounds = model.fit(X, np.arange(100.0)).predict_interval(X[:2])
    assert np.isinf(bounds).tolist() == [[True, True], [False, False]]
