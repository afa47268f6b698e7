"""Conformal p-values and the Benjamini-Hochberg selection against their definitions, and their error rates."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformalize import ConformalOutlierDetector
from tests.binomial import assert_rate

pytestmark = pytest.mark.filterwarnings("ignore:No row can be an outlier")

SCORES = st.sampled_from([-np.inf, *range(12), np.inf])


def fit_on_scores(scores, **params):
    return ConformalOutlierDetector(np.asarray, **params).fit(np.array(scores, float))


def compute_exact_p_values(calibration_scores, scores):
    return [Fraction(1 + sum(c >= s for c in calibration_scores), len(calibration_scores) + 1) for s in scores]


def select_by_definition(p_values, fdr):
    cutoffs = [p for rank, p in enumerate(sorted(p_values), 1) if p <= fdr * rank / len(p_values)]
    return [p <= max(cutoffs, default=0) for p in p_values]


@given(
    st.lists(SCORES, min_size=1, max_size=40),
    st.lists(SCORES | st.just(20), max_size=20),
    st.sampled_from(["0.1", "0.3", "0.5", "0.75", "0.41234567890123456"]),
)
def test_detector_tied_and_infinite_scores_match_definition(calibration_scores, scores, rate):
    fdr, p_values = Fraction(str(float(rate))), compute_exact_p_values(calibration_scores, scores)
    detector, X = fit_on_scores(calibration_scores, coverage=0.7), np.array(scores, float)
    assert detector.predict_p_values(X).tolist() == list(map(float, p_values))
    assert detector.select_outliers(X, float(rate)).tolist() == select_by_definition(p_values, fdr)
    is_flagged = [p <= Fraction(3, 10) for p in p_values]
    assert (detector.predict(X) == -1).tolist() == (detector.decision_function(X) < 0).tolist() == is_flagged


def test_select_outliers_p_value_equal_to_cutoff_is_selected():
    detector = fit_on_scores(range(29))  # the smallest p-value is 1/30, which equals 0.1 * 1/3
    assert detector.select_outliers(np.array([99.0, 0, 0])).tolist() == [True, False, False]
    assert not detector.select_outliers(np.array([99.0, 0, 0, 0])).any()


def test_error_rates_over_calibration_sets_equal_their_targets():
    """With (n + 1) fdr / m a whole number, the false discovery rate is exactly fdr times the fraction of inliers."""
    generator, trial_count = np.random.default_rng(0), 4000
    detector = fit_on_scores([0.0], coverage=0.9)
    false_discoveries = flagged_inliers = found_outliers = 0
    for _ in range(trial_count):
        detector.calibrate(generator.normal(size=49))
        scores = generator.normal(size=10) + np.repeat([0, 3], [8, 2])
        selected = np.flatnonzero(detector.select_outliers(scores, fdr=0.2))
        false_discoveries += len(selected) > 0 and generator.choice(selected) < 8  # its mean is the rate
        flagged_inliers += detector.predict(scores)[0] == -1
        found_outliers += 9 in selected
    assert_rate(false_discoveries, trial_count, 0.2 * 0.8)
    assert_rate(flagged_inliers, trial_count, 0.1)
    assert found_outliers > 0.75 * trial_count
