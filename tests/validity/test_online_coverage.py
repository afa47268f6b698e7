"""Simulated long-run coverage of the online methods."""

from fractions import Fraction

import numpy as np
import pytest
from scipy.signal import lfilter

from conformalize import conformal_model, from_function
from conformalize.estimators.methods import METHODS
from conformalize.rules import online
from conformalize.rules.schedule import ScheduledRows
from conformalize.rules.tracker import WindowTracker
from tests.binomial import assert_rate
from tests.synthetic import (
    SCORES,
    CentroidClassifier,
    LeastSquaresRegressor,
    calibrate_on_residuals,
    compute_coverage_mask,
    make_classification_data,
    make_regression_data,
)

pytestmark = pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")

FIT_ROWS, STREAM_ROWS = 200, 6000
PAIRS = [
    (method.name, task, score)
    for method in METHODS.values()
    for task in SCORES
    if method.get_default_score(task) and method.is_online
    for score in SCORES[task]
]


def compute_hits(frame, y):
    if "lower" in frame:
        return compute_coverage_mask(frame.select("lower", "upper").to_numpy(), y)
    return np.array([label in labels for label, labels in zip(y, frame["prediction_set"].to_list(), strict=True)])


def run_backtest(residuals, method, **params):
    model = calibrate_on_residuals(residuals[:FIT_ROWS], method=method, **params)
    return model.backtest(np.zeros((len(residuals) - FIT_ROWS, 1)), residuals[FIT_ROWS:])


@pytest.mark.parametrize(("name", "task", "score"), PAIRS)
def test_backtest_every_score_covers_after_shift(name, task, score):
    is_shifted = np.arange(FIT_ROWS + STREAM_ROWS) >= FIT_ROWS
    if task == "regression":
        (X, y), base, params = make_regression_data(FIT_ROWS + STREAM_ROWS), LeastSquaresRegressor(), {"n_resamples": 4}
        y += is_shifted * (2 + 2 * X[:, 2])
    else:
        (X, y), base, params = make_classification_data(FIT_ROWS + STREAM_ROWS), CentroidClassifier(), {}
        X[is_shifted] -= 1.8 * np.eye(4)[y[is_shifted]]
    model = conformal_model(base, name, nonconformity=score, random_state=0, **params).fit(X[:FIT_ROWS], y[:FIT_ROWS])
    assert compute_hits(model.predict_frame(X[FIT_ROWS:]), y[FIT_ROWS:]).mean() < 0.86
    assert_rate(compute_hits(model.backtest(X[FIT_ROWS:], y[FIT_ROWS:]), y[FIT_ROWS:]).sum(), STREAM_ROWS, 0.9)


def build_streams():
    noise, time = np.random.default_rng(0).normal(size=FIT_ROWS + STREAM_ROWS), np.arange(FIT_ROWS + STREAM_ROWS)
    return {
        "trend": noise + time / 100,
        "jumps": noise + 20 * (time // 700 % 2),
        "growing noise": noise * np.exp(time / 600),
        "shrinking noise": noise * np.exp(-time / 600),
        "heavy tails": noise / np.roll(noise, 1),
        "random walk": np.cumsum(noise),
    }


@pytest.mark.parametrize(("horizon", "coverage"), [(1, 0.9), (12, 0.9), (1, 0.5), (1, 0.99)])
@pytest.mark.parametrize("stream", build_streams())
@pytest.mark.parametrize("method", ["aci", "pid"])
def test_backtest_drifting_stream_covers_target(method, stream, horizon, coverage):
    y = build_streams()[stream]
    frame = run_backtest(y, method, horizon=horizon, coverage=coverage)
    # Narrowing takes hits: ACI's level needs 190 fewer misses to cross its window, and at 0.99 a tail has only 30.
    is_slow = (method, stream) == ("aci", "trend") or (stream, coverage) == ("shrinking noise", 0.99)
    assert_rate(
        compute_hits(frame, y[FIT_ROWS:]).sum(),
        STREAM_ROWS,
        coverage,
        min(coverage + 0.03, 0.9995) if is_slow else None,
    )
    assert frame["upper"].is_finite().all()


@pytest.mark.parametrize("horizon", [1, 7])
@pytest.mark.parametrize("rule", ["aci", "pid", "enbpi"])
def test_tracker_adversarial_scores_stay_within_miss_bound(rule, horizon):
    """Scores that exceed their threshold by one ulp keep the window's range near 0."""
    tracker = WindowTracker.start(getattr(online, rule.upper()), [Fraction(9, 10)], np.ones(20), horizon)
    index, misses, count = np.zeros(1, np.int64), 0, 2000

    def schedule_row(origin):
        return ScheduledRows(index, index, index, np.array([origin]), 1)

    served = [tracker.serve(schedule_row(20))[0, 0]] * horizon
    for row in range(count):
        score = np.nextafter(served[row], np.inf) if np.isfinite(served[row]) else 1.0
        tracker, thresholds = tracker.advance(np.array([score]), schedule_row(0))
        assert thresholds[0, 0] == served[row]
        misses += score > served[row]
        served.append(tracker.serve(schedule_row(21 + row))[0, 0])
    bound = 0.1 * count + 50 + 3 * horizon + 2 * np.sqrt(count + 20)
    assert misses == count if rule == "enbpi" else 0.1 * count < misses <= bound


@pytest.mark.parametrize("method", ["aci", "pid"])
def test_backtest_constant_period_keeps_later_coverage(method):
    y = np.r_[np.full(FIT_ROWS + 20_000, 0.1), np.random.default_rng(0).normal(size=2000)]
    frame = run_backtest(y, method)
    assert (frame["lower"][:20_000] == 0.1).all()
    assert (frame["upper"][:20_000] == 0.1).all()
    assert_rate(compute_hits(frame, y[FIT_ROWS:])[20_000:].sum(), 2000, 0.9)


@pytest.mark.parametrize("method", ["aci", "pid"])
def test_backtest_tied_scores_cover_at_least_target(method):
    y = np.random.default_rng(0).poisson(0.3, FIT_ROWS + STREAM_ROWS).astype(float)
    assert_rate(compute_hits(run_backtest(y, method), y[FIT_ROWS:]).sum(), STREAM_ROWS, 0.9, 0.95)


def run_two_class_aci(confidence, accuracy, allow_empty=False, unknown=0.0):
    """Which rows ACI covers for a model that favours class 0."""
    rng = np.random.default_rng(0)
    X = np.column_stack([confidence, 1 - confidence])
    y = np.where(rng.random(len(X)) < unknown, 2, rng.random(len(X)) > accuracy)
    model = conformal_model(from_function(lambda X: X, [0, 1]), "aci", allow_empty=allow_empty).fit(
        X[:FIT_ROWS], y[:FIT_ROWS]
    )
    return compute_hits(model.backtest(X[FIT_ROWS:], y[FIT_ROWS:]), y[FIT_ROWS:])


@pytest.mark.parametrize("allow_empty", [False, True])
def test_sets_accurate_period_keeps_later_coverage(allow_empty):
    is_easy = np.arange(FIT_ROWS + STREAM_ROWS) < FIT_ROWS + 4000
    confidence = np.random.default_rng(1).uniform(0.5, 1, FIT_ROWS + STREAM_ROWS)
    is_covered = run_two_class_aci(confidence, np.where(is_easy, 0.99, 0.6), allow_empty)
    assert_rate(is_covered[:4000].sum(), 4000, 0.9 if allow_empty else 0.99)
    assert_rate(is_covered[4000:].sum(), 2000, 0.9)


def test_sets_filled_count_towards_target():
    """At this accuracy many unfilled sets are empty, and filling them would raise coverage well past the target."""
    confidence = np.random.default_rng(1).uniform(0.5, 1, FIT_ROWS + 30_000)
    accuracy = np.where(np.arange(len(confidence)) // 100 % 2, 1.0, 0.75)
    assert_rate(run_two_class_aci(confidence, accuracy).sum(), 30_000, 0.9)


def test_sets_unknown_labels_count_as_misses():
    confidence = np.random.default_rng(1).uniform(0.5, 1, FIT_ROWS + STREAM_ROWS)
    assert_rate(run_two_class_aci(confidence, confidence, unknown=0.05).sum(), STREAM_ROWS, 0.9)


def test_pid_autoregressive_errors_narrow_intervals():
    y = lfilter([1], [1, -0.95], np.random.default_rng(0).normal(size=FIT_ROWS + STREAM_ROWS))
    frame = run_backtest(y, "pid")
    assert (frame["upper"] - frame["lower"]).mean() == pytest.approx(2 * 1.645, rel=0.05)  # that of the innovations


@pytest.mark.parametrize("method", ["aci", "pid"])
def test_integer_horizon_batches_of_its_size_cover_target(method):
    y = lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=FIT_ROWS + STREAM_ROWS))
    model, X, hit_count = calibrate_on_residuals(y[:FIT_ROWS], method=method, horizon=20), np.zeros((20, 1)), 0
    for batch in y[FIT_ROWS:].reshape(-1, 20):
        hit_count += compute_coverage_mask(model.predict_interval(X), batch).sum()
        model.update(X, batch)
    assert_rate(hit_count // 5, STREAM_ROWS // 5, 0.9)  # about five consecutive rows miss together
