"""`update` and `backtest`: reference implementations, causality, series, and invalid input."""

import copy
import math
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from conformalize import ConformalWarning, conformal_model, from_function
from conformalize.rules import online
from conformalize.rules.schedule import ScheduledRows
from conformalize.rules.tracker import WindowTracker
from tests.synthetic import (
    CentroidClassifier,
    LeastSquaresRegressor,
    RecordingRegressor,
    calibrate_on_residuals,
    get_first_column,
    make_classification_data,
    make_indexed_data,
)

pytestmark = pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")

LEVEL = Fraction(9, 10)


def advance_tracker(rule, start, scores, horizon=1, batch_size=1):
    tracker = WindowTracker.start(getattr(online, rule.upper()), [LEVEL], np.asarray(start, float), horizon)
    indices = np.zeros(len(scores), np.int64)
    return tracker.advance(np.asarray(scores, float), ScheduledRows(indices, indices, indices, indices, batch_size))


def track_scores(rule, start, scores, horizon=1, batch_size=1):
    return advance_tracker(rule, start, scores, horizon, batch_size)[1][:, 0]


def draw_drifting_scores(n, seed=0):
    rng = np.random.default_rng(seed)
    return np.cumsum(rng.normal(0, 0.2, n)) + rng.normal(size=n) * (1 + np.arange(n) // 300 % 2)


def draw_drifting_rows(n, seed=0):
    """The second column numbers three interleaved series."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=n), rng.integers(3, size=n)])
    return X, X[:, 0] + draw_drifting_scores(n, seed) * (1 + X[:, 1])


def run_reference_aci(start, scores, step, horizon, batch_size=1):
    """Gibbs and Candès' update of the level, on a sorted list. A step of 0 is EnbPI's sliding window."""
    miss_levels, thresholds = [0.1], []
    for t, score in enumerate(scores):
        known = max(t - horizon + 1, 0) // batch_size * batch_size
        window = sorted([*start, *scores[:known]][-500:])
        n = len(window)
        rank = math.ceil((n + 1) * LEVEL) + round((0.1 - miss_levels[known]) * (n + 1))
        end = np.clip(rank, 1, n)
        thresholds.append(window[end - 1] + (rank - end) * (window[-1] - window[0]) / (0.2 * n))
        miss_levels.append(miss_levels[-1] + step * (0.1 - (score > thresholds[-1])))
    return thresholds


@pytest.mark.parametrize(("rule", "horizon", "step"), [("enbpi", 5, 0), ("aci", 1, 0.01), ("aci", 25, 0.005)])
def test_aci_and_enbpi_equal_reference_loop(rule, horizon, step):
    scores = draw_drifting_scores(1200)
    scores[900:] += 30  # moves ACI's level past 1
    expected = run_reference_aci(scores[:560], scores[560:], step, horizon)
    np.testing.assert_allclose(track_scores(rule, scores[:560], scores[560:], horizon), expected, rtol=1e-12)


def test_aci_batches_equal_reference_loop():
    scores = draw_drifting_scores(1200)
    expected = run_reference_aci(scores[:560], scores[560:], 0.005, 1, batch_size=25)
    actual = track_scores("aci", scores[:560], scores[560:], batch_size=25)
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def run_reference_pid(start, scores):
    long_mean = np.sort(start[:50])[25]
    scale = np.abs(start[:50] - long_mean).mean()
    errors, forecast, threshold, excess_misses, thresholds = (
        list((start[:50] - long_mean) / scale),
        long_mean,
        None,
        0.0,
        [],
    )
    means, slopes, gram, moments = np.full(3, long_mean), np.zeros(3), np.zeros((3, 3)), np.zeros(3)
    for row_count, score in enumerate([*start[50:], *scores], 51):
        if row_count > len(start):
            thresholds.append(threshold)
            excess_misses += (score > threshold) - 0.1
        errors.append((score - forecast) / scale)
        window = np.sort(errors[-500:])
        low, high = window[len(window) // 50], window[-1 - len(window) // 50]
        score = forecast + scale * np.clip(errors[-1], 2 * low - high, 2 * high - low)
        gram = 0.999 * gram + np.outer(means - long_mean, means - long_mean)
        moments = 0.999 * moments + (means - long_mean) * (score - long_mean)
        if gram[0, 0]:
            ridge = np.eye(3) * gram[0, 0] * (0.02 + 30 / (row_count - 50))
            slopes = np.linalg.solve(np.tril(gram) + ridge, moments - np.triu(gram, 1) @ slopes)
        scale += 0.02 * (abs(score - forecast) - scale)
        long_mean += max(0.001, 1 / row_count) * (score - long_mean)
        means += np.array([1, 0.25, 0.03]) * (score - means)
        forecast = long_mean + slopes @ (means - long_mean)
        below = window[: math.ceil((len(window) + 1) * LEVEL)]
        radius = (52 + 2 * math.sqrt(row_count)) * 2 / math.pi
        correction = 0.05 * (below[-1] - below[(len(below) - 1) // 2]) * radius * math.tan(excess_misses / radius)
        threshold = forecast + scale * (below[-1] + correction)
    return thresholds


def test_pid_equals_reference_loop():
    scores = draw_drifting_scores(1200)
    scores[700] = 1000
    np.testing.assert_allclose(
        track_scores("pid", scores[:80], scores[80:]), run_reference_pid(scores[:80], scores[80:]), atol=1e-9
    )


@given(st.lists(st.sampled_from([-np.inf, -1.0, 0.0, 0.5, 2.0, np.inf]), min_size=1, max_size=30), st.integers(0, 99))
def test_window_ties_and_infinities_stays_sorted(values, seed):
    scores = np.random.default_rng(seed).choice(values, 700)
    for rule in ("enbpi", "aci", "pid"):
        tracker, thresholds = advance_tracker(rule, scores[:20], scores[20:], horizon=2)
        assert not np.isnan(thresholds).any()
        np.testing.assert_array_equal(tracker.sorted_windows[0], np.sort(tracker.windows[0]))
        assert np.isfinite(tracker.states).all()


def fit_online_case(method, **params):
    if method == "sets":
        X, y = make_classification_data(330)
        X, base, method = np.insert(X, 1, np.arange(330) % 3, axis=1), CentroidClassifier(), "aci"
    else:
        (X, y), base = draw_drifting_rows(330), LeastSquaresRegressor()
    model = conformal_model(base, method, calibration_size=0.6, random_state=0, **params)
    return model.fit(X[:240], y[:240]), X[240:], y[240:]


@pytest.mark.parametrize(("horizon", "mondrian"), [(1, None), (4, None), (1, 1)])
@pytest.mark.parametrize("method", ["aci", "pid", "enbpi", "sets"])
def test_backtest_integer_horizon_equals_live_loop(method, horizon, mondrian):
    model, X, y = fit_online_case(method, horizon=horizon, mondrian=mondrian)
    X[30::2, 1] = 7  # a series that fit never saw
    state = model.state_
    backtest_frame = model.backtest(X, y)
    assert model.state_ is state
    in_one_call = copy.deepcopy(model).update(X, y)

    frames, pending_rows = [], {}
    for row in range(len(y)):
        frames.append(model.predict_frame(X[[row]]))
        queue = pending_rows.setdefault(X[row, 1] if mondrian else 0, [])
        queue.append(row)
        if len(queue) == horizon:
            known = [queue.pop(0)]
            model.update(X[known], y[known])
    assert_frame_equal(backtest_frame, pl.concat(frames), rel_tol=1e-9)
    for queue in pending_rows.values():
        model.update(X[queue], y[queue])
    assert_frame_equal(in_one_call.predict_frame(X), model.predict_frame(X), rel_tol=1e-9)


@pytest.mark.parametrize("horizon", [1, 6])
@pytest.mark.parametrize("method", ["aci", "pid", "enbpi"])
def test_backtest_changed_label_has_no_effect_before_horizon(method, horizon):
    model, X, y = fit_online_case(method, horizon=horizon)
    changed = (model.backtest(X, y) != model.backtest(X, y + 100 * (np.arange(len(y)) >= 40))).to_numpy().any(axis=1)
    assert changed.argmax() == 40 + horizon


@pytest.mark.parametrize("method", ["aci", "pid"])
def test_backtest_several_prediction_batches_keeps_state(method):
    y = draw_drifting_scores(70_100)
    model = calibrate_on_residuals(y[:100], method=method, nonconformity="absolute")
    upper = model.backtest(np.zeros((70_000, 1)), y[100:])["upper"]
    np.testing.assert_array_equal(upper[-100:], track_scores(method, np.abs(y[:100]), np.abs(y[100:]))[-100:].clip(0))


@pytest.mark.parametrize("unit", [2.0**-40, 1e9])
@pytest.mark.parametrize("method", ["aci", "pid", "enbpi"])
def test_backtest_rescaled_target_rescales_bounds(method, unit):
    X, y = draw_drifting_rows(1500)

    def run_backtest(y):
        return (
            conformal_model(LeastSquaresRegressor(), method, random_state=0)
            .fit(X[:300], y[:300])
            .backtest(X[300:], y[300:])
        )

    np.testing.assert_allclose(run_backtest(y * unit).to_numpy() / unit, run_backtest(y).to_numpy(), atol=1e-7)


def test_predict_too_few_labels_is_unbounded_with_warning():
    model = calibrate_on_residuals(np.arange(18.0), method="aci")
    with pytest.warns(ConformalWarning, match="under 19 known labels"):
        assert model.predict_interval(np.zeros((1, 1))).tolist() == [[-np.inf, np.inf]]


@pytest.mark.parametrize("method", ["aci", "pid"])
def test_fit_holds_out_latest_rows_then_refits_on_all(method, monkeypatch):
    X, y = make_indexed_data(100)
    fitted_rows = []
    original_fit = RecordingRegressor.fit
    monkeypatch.setattr(
        RecordingRegressor, "fit", lambda self, X, y: fitted_rows.append(X[:, 0].tolist()) or original_fit(self, X, y)
    )
    conformal_model(RecordingRegressor(), method).fit(X, y)
    conformal_model(RecordingRegressor(), method, mondrian=lambda X: X[:, 0] < 40).fit(X, y)
    assert fitted_rows == [[*range(75)], [*range(100)], [*range(30), *range(40, 85)], [*range(100)]]


@pytest.mark.parametrize("horizon", [1, 200])
@pytest.mark.parametrize("n", [19, 45, 50, 300])
def test_pid_initial_bounds_match_inductive(n, horizon):
    residuals, row = 1000 + np.random.default_rng(n).normal(size=n), np.zeros((1, 1))
    inductive = calibrate_on_residuals(residuals, nonconformity="signed").predict_interval(row)
    pid = calibrate_on_residuals(residuals, method="pid", horizon=horizon).predict_interval(row)
    np.testing.assert_allclose(pid, inductive, rtol=0, atol=1e-9 if n <= 50 else 0.5)


def test_pid_one_outlier_keeps_thresholds_bounded():
    scores = np.random.default_rng(0).normal(size=600)
    scores[300] = 1e12
    assert np.abs(track_scores("pid", scores[:200], scores[200:])).max() < 4


def build_daily_frame(n=120):
    days = pd.date_range("2024-01-01", periods=n // 2).repeat(2)
    return pd.DataFrame(
        {"day": days, "shop": ["a", "b"] * (n // 2), "y": draw_drifting_scores(n)}, index=np.arange(n)[::-1]
    )


def build_daily_model(**params):
    return conformal_model(from_function(lambda X: np.zeros(len(X))), "pid", time="day", mondrian="shop", **params)


def test_backtest_other_container_gives_same_result():
    frame = build_daily_frame()
    model, new = build_daily_model().fit(frame[:80], "y"), frame[80:]
    expected = model.backtest(new, "y")
    assert expected.index.equals(new.index)
    other = pl.DataFrame({"y": new["y"].to_numpy(), "shop": list(new["shop"]), "day": new["day"].to_numpy()})
    for X in (other, other.cast({"day": pl.Date, "shop": pl.Categorical}), other.lazy()):
        np.testing.assert_array_equal(model.backtest(X, "y").lazy().collect(), expected)
    assert model.backtest(new[:0], "y").columns.tolist() == ["prediction", "lower", "upper"]


def test_update_invalid_rows_raises_and_keeps_state():
    frame = build_daily_frame()
    with pytest.raises(ValueError, match="Row 2 goes back in time"):
        build_daily_model().fit(frame[::-1], "y")
    model, new = build_daily_model().fit(frame[:80], "y"), frame[80:]
    expected = model.backtest(new, "y")
    invalid_batches = [
        (frame[70:], "Row 0 goes back in time"),
        (new.iloc[[0, 1, 4, 5, 2]].assign(shop=["new", "b", "a", "b", "a"]), "Row 4 goes back in time"),
        (new.assign(y=[*new["y"][:-1], np.nan]), "first in row 39"),
        (new.assign(day=pd.NaT), "missing in row 0"),
        (new.drop(columns="shop"), "lacks the column 'shop'"),
    ]
    for rows, message in invalid_batches:
        for call in (model.update, model.backtest):
            with pytest.raises(ValueError, match=message):
                call(rows, "y")
    pd.testing.assert_frame_equal(model.backtest(new, "y"), expected)
    model.update(new[new["shop"] == "a"], "y").update(new[new["shop"] == "b"], "y")  # times are per series
    with pytest.raises(ValueError, match="back in time"):
        model.update(new, "y")


def test_untracked_level_or_oversized_state_raises():
    residuals = np.arange(40.0)
    assert not hasattr(calibrate_on_residuals(residuals), "update")
    with pytest.raises(ValueError, match="List every level"):
        calibrate_on_residuals(residuals, method="aci").predict_interval(np.zeros((1, 1)), 0.8)
    with pytest.raises(ValueError, match="window of"):
        calibrate_on_residuals(residuals, method="aci", coverage=0.999999)
    with pytest.raises(ValueError, match=r"Tracking 2,001 series .* limit is 4 GiB"):
        calibrate_on_residuals(np.arange(2000.0), method="aci", horizon=100_000, mondrian=lambda X: np.arange(len(X)))


def test_update_panel_long_call_equals_short_calls():
    rng = np.random.default_rng(0)
    X, y = np.c_[np.zeros(4500), rng.integers(7, size=4500)], rng.normal(size=4500)
    model = conformal_model(from_function(get_first_column), "pid", mondrian=1, horizon=1).fit(X[:500], y[:500])
    in_one_call = copy.deepcopy(model).update(X[500:], y[500:])
    for start in range(500, 4500, 500):
        model.update(X[start : start + 500], y[start : start + 500])
    # A new series reads the window of raw scores, which a long call sorts only at its end.
    rows = np.c_[np.zeros(8), np.arange(8)]
    np.testing.assert_array_equal(in_one_call.predict_interval(rows), model.predict_interval(rows))
