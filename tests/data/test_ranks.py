from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import LeaveOneOut

from conformalize import ConformalWarning, conformal_model, from_function
from conformalize.data.ranks import compute_min_rows, compute_rank, format_level_suffix, parse_level
from conformalize.rules.sorted_scores import SortedScores
from tests import oracles
from tests.synthetic import calibrate_on_residuals, compute_coverage_mask, get_first_column

ORIGIN = np.zeros((1, 1))


@pytest.mark.parametrize(
    ("n", "coverage", "threshold"),
    [(9, 0.9, 9), (19, 0.9, 18), (99, 0.9, 90), (100, 0.9, 91), (74, 0.68, 51), (5, 5 / 6, 5), (9, np.float32(0.9), 9)],
)
def test_threshold_any_level_is_exact_order_statistic(n, coverage, threshold):
    bounds = calibrate_on_residuals(np.arange(1, n + 1), coverage=coverage).predict_interval(ORIGIN)
    assert bounds.tolist() == [[-threshold, threshold]]


@pytest.mark.parametrize(("n", "rank"), [(9, 1), (19, 2), (29, 3)])
def test_lower_rank_cv_plus_matches_formula(n, rank):
    zero = DummyRegressor(strategy="constant", constant=0)
    for cv in (3, LeaveOneOut()):
        model = conformal_model(zero, "cv+", cv=cv).fit(np.zeros((n, 1)), np.arange(1.0, n + 1))
        assert model.predict_interval(ORIGIN)[0, 0] == np.sort(-np.arange(1, n + 1))[rank - 1]


@pytest.mark.parametrize(("n", "score", "needed"), [(8, "absolute", 9), (18, "signed", 19)])
@pytest.mark.parametrize("method", ["inductive", "cv+", "jackknife+", "cv_minmax", "jackknife+ab"])
def test_predict_interval_too_few_rows_is_infinite(method, n, score, needed):
    total = n + 5 * (method == "inductive")
    model = conformal_model(DummyRegressor(), method, nonconformity=score, calibration_size=n, random_state=0)
    model.fit(np.zeros((total, 1)), np.arange(total))
    with pytest.warns(ConformalWarning, match=f"at least {needed} rows"):
        assert model.predict_interval(ORIGIN).tolist() == [[-np.inf, np.inf]]


@pytest.mark.parametrize("score", ["lac", "aps", "top_k"])
def test_predict_set_too_few_rows_has_all_labels(score):
    probabilities = np.random.default_rng(0).dirichlet([1, 1, 1], 8)
    model = conformal_model(from_function(np.asarray, range(3)), nonconformity=score).fit(probabilities, [0, 1] * 4)
    with pytest.warns(ConformalWarning, match="at least 9 rows"):
        assert model.predict_set(probabilities).all()


@given(st.floats(-1e6, 1e6), st.floats(-1e6, 1e6), st.sampled_from(["absolute", "signed", "relative"]))
@pytest.mark.filterwarnings("ignore:Nearly all")
def test_predict_interval_score_at_threshold_is_covered(prediction, y, score):
    assume(score != "relative" or abs(y - prediction) < 1e8 * abs(prediction))  # a prediction near 0 is refused
    X, y = np.full((19, 1), prediction), np.full(19, y)
    model = conformal_model(from_function(get_first_column), nonconformity=score).fit(X, y)
    assert compute_coverage_mask(model.predict_interval(X), y).all()


@given(st.integers(1, 999))
def test_minimum_row_count_any_level_is_first_finite_rank(thousandths):
    level = parse_level(thousandths / 1000)
    n = compute_min_rows(level)
    assert level == Fraction(thousandths, 1000)
    assert compute_rank(n, level) <= n
    assert compute_rank(n - 1, level) > n - 1


@given(st.lists(st.tuples(st.integers(-5, 5), st.integers(0, 3)), min_size=1), st.integers(1, 99))
def test_thresholds_several_categories_are_independent(rows, percent):
    scores, categories = np.array(rows).T
    sorted_scores = SortedScores.build(scores.astype(float), categories, 5)
    expected = [
        oracles.compute_conformal_quantile(scores[categories == category], percent / 100) for category in range(5)
    ]
    assert sorted_scores.compute_thresholds(Fraction(percent, 100), np.arange(5)).tolist() == expected
    assert sorted_scores.compute_weight_below(np.ones(5), np.arange(5)).tolist() == [
        (scores[categories == c] < 1).sum() for c in range(5)
    ]


@pytest.mark.parametrize("coverage", [0, 1, 90, -0.1, np.nan, "0.9", [], [0.9, 0.9], True])
def test_parse_level_invalid_value_raises(coverage):
    with pytest.raises(ValueError, match="coverage must"):
        calibrate_on_residuals(range(20)).predict_interval(ORIGIN, coverage)


def test_format_level_suffix_any_level_gives_percent():
    assert [format_level_suffix(level) for level in (0.8, 0.975, 0.07, 0.999)] == ["80", "97_5", "7", "99_9"]
