"""Simulated coverage under covariate shift and under drift."""

import numpy as np
import pytest
from scipy.special import softmax

from conformalize import conformal_model, estimate_likelihood_ratio, from_function
from tests.binomial import assert_rate
from tests.synthetic import calibrate_on_residuals, compute_coverage_mask

pytestmark = pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")

MEAN_SHIFT = 0.8


def compute_true_ratio(X):
    return np.exp(MEAN_SHIFT * X[:, 0])


def draw_rows(rng, n, mean, task):
    """The model's error increases with the first column."""
    X = rng.normal(size=(n, 4)) + np.array([mean, 0, 0, 0])
    noise = np.exp(0.8 * X[:, :1]) * rng.normal(size=(n, 3))
    return X, noise[:, 0] if task == "regression" else (X[:, 1:] + 0.6 * noise).argmax(axis=1)


def compute_coverage(task, ratio, source, target, **params):
    X, y = target
    if task == "regression":
        model = conformal_model(from_function(lambda X: np.zeros(len(X))), likelihood_ratio=ratio, **params)
        return compute_coverage_mask(model.fit(*source).predict_interval(X), y).mean()
    frozen = from_function(lambda X: softmax(X[:, 1:], axis=1), [0, 1, 2])
    model = conformal_model(frozen, likelihood_ratio=ratio, allow_empty=True, random_state=0, **params)
    return model.fit(*source).predict_set(X)[np.arange(len(y)), y].mean()


@pytest.mark.parametrize(
    ("task", "score"),
    [("regression", "absolute"), ("regression", "signed"), ("classification", "lac"), ("classification", "aps")],
)
def test_likelihood_ratio_true_ratio_restores_coverage(task, score):
    rng = np.random.default_rng(0)
    samples = [(draw_rows(rng, 1000, 0, task), draw_rows(rng, 500, MEAN_SHIFT, task)) for _ in range(30)]
    unweighted, weighted = (
        np.mean([compute_coverage(task, ratio, *rows, nonconformity=score) for rows in samples])
        for ratio in (None, compute_true_ratio)
    )
    assert unweighted < 0.87
    # Uncovered rows have a weight of about 4, so each sample has the variance of 200 independent rows.
    assert_rate(round(weighted * 6000), 6000, 0.9, 0.905)


def test_likelihood_ratio_small_sample_keeps_coverage():
    rng, task = np.random.default_rng(0), "regression"
    coverages = [
        compute_coverage(task, compute_true_ratio, draw_rows(rng, 15, 0, task), draw_rows(rng, 100, MEAN_SHIFT, task))
        for _ in range(150)
    ]
    assert_rate(round(np.mean(coverages) * 1500), 1500, 0.9, 0.97)


def test_likelihood_ratio_estimated_on_calibration_rows_restores_coverage():
    rng, task, coverages = np.random.default_rng(0), "regression", []
    for _ in range(4):
        source, target = draw_rows(rng, 3000, 0, task), draw_rows(rng, 3000, MEAN_SHIFT, task)
        coverages.append(compute_coverage(task, estimate_likelihood_ratio(source[0], target[0]), source, target))
    assert_rate(round(np.mean(coverages) * 3000), 3000, 0.9)


def test_decay_after_regime_change_restores_coverage():
    rng, row = np.random.default_rng(0), np.zeros((500, 1))
    samples = [(rng.normal(size=2400) * np.repeat([1, 3], [2000, 400]), 3 * rng.normal(size=500)) for _ in range(30)]
    unweighted, decayed = (
        np.mean(
            [
                compute_coverage_mask(calibrate_on_residuals(residuals, decay=decay).predict_interval(row), y_test)
                for residuals, y_test in samples
            ]
        )
        for decay in (None, 0.99)
    )
    assert unweighted < 0.6
    # Each sample has 199 effective calibration rows and 500 test rows.
    assert_rate(round(decayed * 4000), 4000, 0.9, 0.91)
