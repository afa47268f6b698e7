"""Simulated coverage of every method with every score that it allows."""

import math

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

from conformalize import conformal_model, from_function
from conformalize.estimators.methods import METHODS
from conformalize.rules.minmax import MinmaxRule
from tests.binomial import assert_rate
from tests.synthetic import (
    METHODS_WITHOUT_COVERAGE,
    SCORES,
    CentroidClassifier,
    LeastSquaresRegressor,
    calibrate_on_residuals,
    compute_coverage_mask,
    make_classification_data,
    make_regression_data,
)

TEST_ROW_COUNT = 300
METHOD_SCORE_PAIRS = [
    (method.name, task, score)
    for method in METHODS.values()
    for task in SCORES
    if method.get_default_score(task) and not method.is_online and method.name not in METHODS_WITHOUT_COVERAGE
    for score in ([None] if method.fixes_score else [name for name in SCORES[task] if name != "auto"])
]


def assert_mean_coverage(coverages, n_calibration, n_test, low, high=None):
    """One fit's coverage varies like the mean of 1 / (1 / n_calibration + 1 / n_test) independent rows."""
    trials = round(len(coverages) / (1 / n_calibration + 1 / n_test))
    assert_rate(round(np.mean(coverages) * trials), trials, low, high)


def compute_coverage(model, X, y):
    if hasattr(model, "predict_set"):
        return model.predict_set(X)[np.arange(len(y)), y].mean()
    return compute_coverage_mask(model.predict_interval(X), y).mean()


def get_expected_range(method):
    if method.resampler.is_single_split:  # 39 rows calibrate, so one tail or two give exactly 36 / 40
        return 0.9, 0.9
    if isinstance(method.rule, MinmaxRule):
        return 0.9, 0.98
    return {"naive": (0.75, 0.9), "jackknife": (0.87, 0.91)}.get(method.name, (0.9, 0.93))


@pytest.mark.parametrize(("name", "task", "score"), METHOD_SCORE_PAIRS)
def test_coverage_every_method_and_score_is_in_expected_range(name, task, score):
    method = METHODS[name]
    n = 78 if method.resampler.is_single_split else 39
    if task == "regression":
        make_rows, base, params = make_regression_data, LeastSquaresRegressor(), {"n_resamples": 12}
    else:
        make_rows, base, params = make_classification_data, CentroidClassifier(), {"allow_empty": True}
    coverages = []
    for seed in range(100 if method.resampler.is_single_split else 30):
        X, y = make_rows(n + TEST_ROW_COUNT, seed)
        model = conformal_model(base, name, nonconformity=score, calibration_size=0.5, random_state=seed, **params)
        coverages.append(compute_coverage(model.fit(X[:n], y[:n]), X[n:], y[n:]))
    assert_mean_coverage(coverages, 39, TEST_ROW_COUNT, *get_expected_range(method))


@pytest.mark.parametrize("n", [9, 19, 100])
@pytest.mark.parametrize("method", ["inductive", "cqr", "lac", "aps", "raps"])
def test_coverage_inductive_equals_rank_over_n_plus_one(method, n):
    is_regression = method in ("inductive", "cqr")
    make_rows, base = (
        (make_regression_data, LeastSquaresRegressor())
        if is_regression
        else (make_classification_data, CentroidClassifier())
    )
    params = {} if is_regression else {"allow_empty": True}
    model = conformal_model(base, method.replace("lac", "inductive"), calibration_size=n, random_state=0, **params)
    model.fit(*make_rows(n + 50, seed=10**6))
    coverages = []
    for seed in range(600):
        X, y = make_rows(n + TEST_ROW_COUNT, seed)
        coverages.append(compute_coverage(model.calibrate(X[:n], y[:n]), X[n:], y[n:]))
    assert_mean_coverage(coverages, n, TEST_ROW_COUNT, math.ceil(0.9 * (n + 1) - 1e-9) / (n + 1))


@pytest.mark.parametrize("score", ["normalized", "cqr"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_coverage_auxiliary_models_holds_in_noisy_region(score, is_frozen):
    X, y = make_regression_data(24_000)
    base = KNeighborsRegressor(10)
    base = FrozenEstimator(base.fit(X[-2000:], y[-2000:])) if is_frozen else base
    model = conformal_model(base, nonconformity=score, calibration_size=0.6, random_state=0).fit(X[:5000], y[:5000])
    X, y = X[5000:22_000], y[5000:22_000]
    bounds = model.predict_interval(X)
    assert model.n_calibration_ == 3000
    assert_mean_coverage([compute_coverage_mask(bounds, y).mean()], 3000, len(y), 0.9)
    assert compute_coverage_mask(bounds, y)[np.abs(X[:, 1]) > 1.5].mean() > 0.82  # a constant width gives under 0.7


@pytest.mark.parametrize("method", ["inductive", "cv+"])
def test_coverage_rows_sorted_by_target_holds(method):
    X, y = make_regression_data(12_000)
    order = np.argsort(y[:4000])
    model = conformal_model(LeastSquaresRegressor(), method, random_state=0).fit(X[order], y[order])
    assert_mean_coverage([compute_coverage(model, X[4000:], y[4000:])], model.n_calibration_, 8000, 0.9)


@pytest.mark.parametrize("method", ["inductive", "cv+"])
@pytest.mark.parametrize("score", ["lac", "aps"])
def test_coverage_rare_class_with_mondrian_holds(method, score):
    coverages = {"class": [], None: []}
    for seed in range(30):
        rng = np.random.default_rng(seed)
        y = (rng.random(14_000) < 0.02).astype(int)
        X = rng.normal(size=(len(y), 2)) + y[:, None]
        for mondrian, class_coverages in coverages.items():
            model = conformal_model(
                LogisticRegression(), method, nonconformity=score, mondrian=mondrian, allow_empty=True, random_state=0
            )
            sets = model.set_params(calibration_size=0.75).fit(X[:4000], y[:4000]).predict_set(X[4000:])
            class_coverages.append([sets[y[4000:] == label, label].mean() for label in (0, 1)])
    common, rare = np.transpose(coverages["class"])
    assert_mean_coverage(common, 2900, 9800, 0.9, 0.903)
    assert_mean_coverage(rare, 60, 200, 0.9, 0.9 + 1 / 60)
    assert np.mean(coverages[None], axis=0)[1] < 0.6


@pytest.mark.parametrize("method", ["inductive", "cv+", "jackknife+ab"])
def test_coverage_rare_category_with_mondrian_holds(method):
    coverages = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = np.c_[rng.random(9000) < 0.02, rng.normal(size=9000)]
        y = X[:, 1] + (1 + 9 * X[:, 0]) * rng.normal(size=9000)
        model = conformal_model(LeastSquaresRegressor(), method, mondrian=0, calibration_size=0.75, random_state=0)
        rare = 4000 + np.flatnonzero(X[4000:, 0])
        coverages.append(compute_coverage(model.fit(X[:4000], y[:4000]), X[rare], y[rare]))
    assert_mean_coverage(coverages, 60, 100, 0.9, 0.9 + 1 / 60)


@pytest.mark.parametrize("method", ["inductive", "cqr", "cv+"])
def test_coverage_several_targets_holds_for_each_and_jointly(method):
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(14_000, 2)), rng.normal(size=(14_000, 3))
    y = (X[:, :1] + noise[:, :2] + noise[:, 2:]) * [1, 1e6]
    is_covered, widths = {}, {}
    for mode in ("each", "joint"):
        model = conformal_model(
            LeastSquaresRegressor(), method, multioutput=mode, calibration_size=0.75, random_state=0
        )
        bounds = model.fit(X[:4000], y[:4000]).predict_interval(X[4000:])
        is_covered[mode] = (bounds[..., 0] <= y[4000:]) & (y[4000:] <= bounds[..., 1])
        widths[mode] = np.diff(bounds).mean(axis=(0, 2))
    for hits in (*is_covered["each"].T, is_covered["joint"].all(axis=1)):
        assert_mean_coverage([hits.mean()], 3000, 10_000, 0.9)
    assert (widths["joint"] < 1.35 * widths["each"]).all()  # neither target's unit dominates the threshold


def test_coverage_cross_conformal_aps_on_digits_holds():
    X, y = load_digits(return_X_y=True)
    X /= 16
    order = np.random.default_rng(0).permutation(len(y))
    train, test = order[:1000], order[1000:]
    model = conformal_model(LogisticRegression(tol=1e-2), "cv+", nonconformity="aps", allow_empty=True)
    model.set_params(random_state=0).fit(X[train], y[train])
    assert_mean_coverage([compute_coverage(model, X[test], y[test])], 1000, len(test), 0.9, 0.92)


@pytest.mark.parametrize("tail", [0.0, 1e-20])
@pytest.mark.parametrize("score", ["lac", "margin", "aps", "raps", "saps", "top_k"])
def test_coverage_degenerate_probabilities_holds(score, tail):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(6000, 1)), rng.choice(3, 6000, p=[0.8, 0.12, 0.08])
    degenerate_model = from_function(lambda X: np.tile([1, tail, tail], (len(X), 1)), classes=range(3))
    model = conformal_model(degenerate_model, nonconformity=score, allow_empty=True, random_state=0).fit(
        X[:900], y[:900]
    )
    breaks_ties = score in ("saps", "top_k")
    assert_mean_coverage([compute_coverage(model, X[900:], y[900:])], 900, 5100, 0.9, 0.9 if breaks_ties else 1)


def test_predict_cdf_true_value_with_ties_is_uniform():
    rng, values = np.random.default_rng(0), []
    for seed in range(1500):
        y = rng.integers(3, size=6).astype(float)
        values.append(calibrate_on_residuals(y[:5], random_state=seed).predict_cdf(np.zeros((1, 1)), y[5:])[0])
    for level in (0.05, 0.3, 0.5, 0.9):
        assert_rate(np.sum(np.array(values) <= level), len(values), level)
