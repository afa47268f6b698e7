"""On exchangeable streams, the fraction that ever alarms stays within `false_alarm`.

Ville's inequality is not tight on short streams, so the main rates also have a lower bound: a monitor that never
alarms would satisfy the upper bound.
"""

import numpy as np
import polars as pl
import pytest
from scipy.stats import binom, kstest
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier

from conformalize import conformal_model
from conformalize.martingales import default_martingale, semi_online_p_values
from conformalize.monitor import ExchangeabilityMonitor
from tests.binomial import assert_rate

# A high level needs few streams: at twice this rate, a test fails with probability 0.99.
LEVEL, STREAM_COUNT = 0.3, 100


def assert_within_level(alarms):
    """`alarms` has each stream's set of channels that raised an alarm."""
    assert_rate(sum(bool(channels - {"coverage"}) for channels in alarms), len(alarms), 0, LEVEL)
    assert_rate(sum("coverage" in channels for channels in alarms), len(alarms), 0, LEVEL)


def test_assert_within_level_twice_the_level_fails():
    count = int(binom.ppf(0.02, STREAM_COUNT, 2 * LEVEL))
    with pytest.raises(AssertionError):
        assert_within_level([{"errors"}] * count + [set()] * (STREAM_COUNT - count))


def generate_tied_rows(n, rng):
    X = np.round(rng.normal(size=(n, 2)).cumsum(axis=1))
    return X, X[:, 0] + np.round(rng.normal(size=n))


def test_default_martingale_exchangeable_scores_stays_within_level():
    rng = np.random.default_rng(0)
    streams = (semi_online_p_values(rng.integers(50, size=1_000), seed) for seed in range(2_000))
    peaks = np.array([default_martingale().update(p_values).max() for p_values in streams])
    for threshold in 5, 20, 100:
        assert_rate(np.sum(peaks >= np.log10(threshold)), 2_000, 0.2 / threshold, 1 / threshold)


def iter_tied_streams(stream_count, false_alarm, batch_sizes):
    """Monitors that have each taken an unchanged stream, and what they returned."""
    rng = np.random.default_rng(0)
    model = conformal_model(FrozenEstimator(LinearRegression().fit(*generate_tied_rows(100, rng)))).fit(
        *generate_tied_rows(30, rng)
    )
    for seed in range(stream_count):
        model.calibrate(*generate_tied_rows(30, rng))
        monitor = ExchangeabilityMonitor(
            model, generate_tied_rows(60, rng)[0], false_alarm=false_alarm, random_state=seed
        )
        yield monitor, pl.concat(monitor.update(*generate_tied_rows(n, rng)) for n in batch_sizes)


def test_monitor_ties_and_batches_stays_within_level():
    peaks = []
    for monitor, result in iter_tied_streams(2_000, 0.1, [20, 200]):
        peaks.append(max(result["log10_martingale_errors"].max(), result["log10_martingale_features"].max()))
        assert bool(monitor.alarms.keys() - {"coverage"}) == (peaks[-1] >= np.log10(20))
    for level in 0.1, 0.01:
        assert_rate(np.sum(np.array(peaks) >= np.log10(2 / level)), 2_000, level / 10, level)


def test_monitor_daily_batches_with_200_calibration_rows_stays_within_level():
    """A fixed history would mistake the sampling noise of those rows for a change."""
    rng = np.random.default_rng(0)
    alarms = []
    for seed in range(STREAM_COUNT):
        X = rng.normal(size=(20_800, 1))
        y = X[:, 0] + rng.normal(size=len(X))
        model = conformal_model(LinearRegression(), random_state=seed).fit(X[:800], y[:800])
        monitor = ExchangeabilityMonitor(model, false_alarm=LEVEL, random_state=seed)
        for day in np.split(np.arange(800, len(X)), 10):
            monitor.update(X[day], y[day])
        alarms.append(set(monitor.alarms))
    assert_within_level(alarms)


@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        (GradientBoostingRegressor(n_estimators=2), "cqr"),
        (KNeighborsRegressor(1), "cv+"),
        (DecisionTreeClassifier(), "inductive"),
        (DecisionTreeClassifier(), "cv+"),
        (LogisticRegression(), "aps"),
    ],
)
def test_monitor_each_model_type_stays_within_level(estimator, method):
    rng = np.random.default_rng(0)
    alarms, first_p_values = [], []
    for seed in range(STREAM_COUNT):
        X = rng.normal(size=(500, 2))
        y = X[:, 0] + rng.normal(size=500)
        y = y > 0 if hasattr(estimator, "predict_proba") else y
        params = {"cv": 2} if method == "cv+" else {}
        model = conformal_model(estimator, method=method, random_state=seed, **params).fit(X[:200], y[:200])
        monitor = ExchangeabilityMonitor(model, false_alarm=LEVEL, random_state=seed)
        first_p_values += monitor.update(X[200:], y[200:])["p_errors"][:40].to_list()
        alarms.append(set(monitor.alarms))
    assert_within_level(alarms)
    assert kstest(first_p_values, "uniform").pvalue > 1e-3  # detects an initial history with another distribution


def test_monitor_shuffled_real_data_stays_within_level():
    X = load_breast_cancer().data[:, :12]
    alarms, first_p_values = [], []
    for seed in range(STREAM_COUNT):
        shuffled = np.random.default_rng(seed).permutation(X)
        monitor = ExchangeabilityMonitor(reference=shuffled[:100], false_alarm=LEVEL, random_state=seed)
        first_p_values += monitor.update(shuffled[100:])["p_features"][:40].to_list()
        alarms.append(set(monitor.alarms))
    assert_within_level(alarms)
    assert kstest(first_p_values, "uniform").pvalue > 1e-3


def run_unseen_labels(rng, **params):
    labels = np.where(rng.random(2_200) < 0.09, rng.integers(3, 10**9, size=2_200), rng.integers(3, size=2_200))
    X = rng.normal(size=(2_200, 1)) + np.minimum(labels, 3)[:, None]
    model = conformal_model(DecisionTreeClassifier(max_depth=2), random_state=0).fit(X[:1_200], labels[:1_200])
    monitor = ExchangeabilityMonitor(model, **params)
    monitor.update(X[1_200:], labels[1_200:])
    return monitor


def run_weighted_model(rng, **params):
    X = rng.normal(size=(1_600, 1)) + (np.arange(1_600) >= 600)[:, None]
    y = X[:, 0] + np.exp(X[:, 0] / 2) * rng.normal(size=1_600)
    model = conformal_model(LinearRegression(), likelihood_ratio=lambda X: np.exp(X[:, 0]), random_state=0)
    monitor = ExchangeabilityMonitor(model.fit(X[:600], y[:600]), **params)
    monitor.update(X[600:], y[600:])
    return monitor


def run_oversampled_reference(rng, **params):
    X = rng.normal(size=(1_000, 3))
    minority = X[:400][X[:400, 0] > 1]
    monitor = ExchangeabilityMonitor(reference=np.r_[X[:400], rng.choice(minority, 270)], **params)
    monitor.update(X[400:])
    return monitor


def run_sorted_exports(rng, **params):
    monitor = ExchangeabilityMonitor(reference=rng.normal(size=(200, 1)), **params)
    for _ in range(10):
        monitor.update(np.sort(rng.normal(size=(50, 1)), axis=0))
    return monitor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("run", [run_unseen_labels, run_weighted_model, run_oversampled_reference, run_sorted_exports])
def test_monitor_healthy_stream_stays_within_level(run):
    rng = np.random.default_rng(0)
    assert_within_level([set(run(rng, false_alarm=LEVEL, random_state=seed).alarms) for seed in range(STREAM_COUNT)])


def test_monitor_after_recovery_stays_within_level():
    rng = np.random.default_rng(0)
    alarm_count = 0
    for seed in range(STREAM_COUNT):
        monitor = ExchangeabilityMonitor(reference=rng.normal(size=(200, 1)), false_alarm=LEVEL, random_state=seed)
        monitor.update(rng.normal(size=(3_000, 1)) + 4 * (np.arange(3_000) < 150)[:, None])
        events = monitor.alarm_log["event"]
        alarm_count += len(events) > 2
        assert events[0] == "alarm"
    assert_rate(alarm_count, STREAM_COUNT, LEVEL / 3, LEVEL)
