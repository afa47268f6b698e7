"""The isotonic regressions against a refit for each test score, and their calibration in simulations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.isotonic import IsotonicRegression

from conformalize.rules.venn_abers import IsotonicPair
from tests.binomial import assert_rate


def refit_isotonic_bounds(scores, is_positive, test_scores):
    """`(rows, 2)`, by the definition: one isotonic regression for each test score and each of its two labels."""
    fits = [
        IsotonicRegression().fit(np.append(scores, score), np.append(is_positive, label)).predict([score])[0]
        for score in test_scores
        for label in (0.0, 1.0)
    ]
    return np.reshape(fits, (-1, 2))


def assert_matches_refit(scores, is_positive, test_scores):
    actual = np.column_stack(IsotonicPair.fit(scores, is_positive).predict_bounds(test_scores))
    np.testing.assert_allclose(actual, refit_isotonic_bounds(scores, is_positive, test_scores), rtol=0, atol=1e-12)


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=25))
def test_isotonic_pair_tied_scores_matches_refit(rows):
    scores, is_positive = map(np.array, zip(*rows, strict=True))
    assert_matches_refit(scores / 8, is_positive, np.arange(1, 12) / 16)


@pytest.mark.parametrize("exponent", [0, 0.3, 3])
def test_isotonic_pair_continuous_scores_matches_refit(exponent):
    generator = np.random.default_rng(0)
    scores = generator.random(300)
    is_positive = generator.random(300) < 0.9 * scores**exponent
    assert_matches_refit(scores, is_positive, np.concatenate([scores[:20], np.linspace(0, 1, 30)]))


def test_isotonic_pair_scores_below_float32_resolution_stay_distinct():
    generator = np.random.default_rng(1)
    ranks, is_positive = generator.permutation(200).astype(float), generator.random(200) < 0.4
    expected = IsotonicPair.fit(ranks, is_positive).predict_bounds(ranks)
    np.testing.assert_array_equal(
        IsotonicPair.fit(ranks * 1e-300, is_positive).predict_bounds(ranks * 1e-300), expected
    )


def test_isotonic_pair_end_of_true_label_is_calibrated_and_other_end_is_not():
    generator, trial_count = np.random.default_rng(2), 6000
    scores = generator.random((trial_count, 8))
    labels = generator.random(scores.shape) < 0.1 + 0.7 * scores**3
    bounds = np.array(
        [IsotonicPair.fit(s[1:], y[1:]).predict_bounds(s[:1]) for s, y in zip(scores, labels, strict=True)]
    )[..., 0].round(9)
    test_labels = labels[:, 0]
    selected = np.where(test_labels, bounds[:, 1], bounds[:, 0])
    for probability in np.unique(selected):
        assert_rate(test_labels[selected == probability].sum(), np.sum(selected == probability), probability)
    assert bounds[:, 0].mean() + 0.1 < test_labels.mean() < bounds[:, 1].mean() - 0.1
