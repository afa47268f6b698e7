import pickle

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from conformalize import conformal_model
from conformalize.data.errors import ConformalWarning
from conformalize.martingales import Cusum, ShiryaevRoberts, SimpleJumper, SleeperDrifter, default_martingale
from conformalize.monitor import ExchangeabilityMonitor
from tests.monitor.streams import create_monitor, fit_model, generate_rows


def generate_changing_stream():
    """The inputs move at row 150 and the errors at row 100."""
    parts = generate_rows(100, 1), generate_rows(50, 2, noise=5), generate_rows(100, 3, shift=3, noise=5)
    return np.concatenate([X for X, _ in parts]), np.concatenate([y for _, y in parts])


@pytest.mark.parametrize("params", [{}, {"rule": "shiryaev_roberts"}, {"martingale": SimpleJumper()}])
def test_update_any_batching_or_pickling_gives_same_result(params):
    X, y = generate_changing_stream()
    unbatched = create_monitor(**params)
    expected = unbatched.update(X, y)
    for split_indices in ([0, 7, 7, 103, 200], range(1, len(y))):
        monitor, results = create_monitor(**params), []
        for batch in np.split(np.arange(len(y)), split_indices):
            monitor = pickle.loads(pickle.dumps(monitor)) if len(batch) > 1 else monitor
            results.append(monitor.update(X[batch], y[batch]))
        assert_frame_equal(pl.concat(results), expected, check_exact=True)
        assert_frame_equal(monitor.history, unbatched.history, check_exact=True)
        assert_frame_equal(monitor.alarm_log, unbatched.alarm_log)
        assert (monitor.alarm, monitor.alarms) == (unbatched.alarm, unbatched.alarms)
    assert unbatched.alarm is not None


def test_alarm_changing_stream_is_first_threshold_crossing():
    monitor = create_monitor()
    result = monitor.update(*generate_changing_stream())
    assert result.columns == ["p_errors", "p_features", "log10_martingale_errors", "log10_martingale_features", "alarm"]
    assert monitor.log10_threshold == pytest.approx({"errors": np.log10(200), "features": np.log10(200), "coverage": 2})
    for name, changed_at in ("errors", 100), ("features", 150):
        alarm, path = monitor.alarms[name], result[f"log10_martingale_{name}"]
        assert alarm.index == (path >= np.log10(200)).arg_max()
        assert alarm.log10_evidence == path[alarm.index]
        assert abs(alarm.change_point - changed_at) <= 3
    assert monitor.alarm == monitor.alarms["errors"]
    assert result["alarm"].to_list() == [row >= monitor.alarm.index for row in range(250)]
    assert "errors are more spread out" in str(monitor.alarm)
    assert "against a target of 90%" in str(monitor.alarm)


def test_update_errors_are_ranked_among_held_out_and_earlier_ones():
    X, y = generate_rows(300, 1)
    history, errors = fit_model().held_out_errors().tolist(), fit_model().observe(X, y)[0]
    result = create_monitor(reference=None).update(X, y)
    path = default_martingale(len(history)).update(result["p_errors"])
    np.testing.assert_array_equal(result["log10_martingale_errors"], path)
    for error, p in zip(errors, result["p_errors"], strict=True):
        history.append(error)
        differences, rounding = np.array(history) - error, abs(error) / 127
        assert np.mean(differences > rounding) <= p <= np.mean(differences >= -rounding)


def test_update_shift_from_first_row_raises_alarm():
    monitor, (X, y) = create_monitor(reference=None), generate_rows(50, 1)
    monitor.update(X, y + 1.5)
    assert monitor.alarm.index < 20
    assert monitor.alarm.change_point <= 3
    assert "errors are higher" in str(monitor.alarm)


def test_update_after_million_rows_alarms_with_bounded_history():
    monitor = create_monitor(reference=None)
    monitor.update(*generate_rows(1_000_000, 1))
    assert monitor.alarm is None
    result = monitor.update(*generate_rows(5_001, 2, noise=10))
    assert monitor.alarm.index < 1_000_010
    assert 1_000 < result["log10_martingale_errors"][-1] < np.inf
    history = monitor.history
    assert 1_000 <= len(history) <= 2_002
    assert {0, monitor.alarm.index, 1_005_000} <= set(history["row"])
    assert history["row"].is_sorted()
    assert len(pickle.dumps(monitor)) < 2e6


def test_update_labels_late_labels_equal_prompt_labels():
    X, y = generate_rows(3_000, 1)
    prompt, late = create_monitor(), create_monitor()
    expected = prompt.update(X, y)
    assert late.update(X).columns == ["p_features", "log10_martingale_features", "alarm"]
    assert (late.coverage, late.recent_coverage, late.n_rows) == (
        None,
        None,
        {"errors": 0, "features": 3_000, "coverage": 0},
    )
    result = pl.concat(late.update_labels(X[batch], y[batch]) for batch in np.split(np.arange(3_000), [300, 1_901]))
    assert_frame_equal(result, expected.select("p_errors", "log10_martingale_errors", "alarm"))
    assert_frame_equal(late.history, prompt.history)

    lower, upper = fit_model().predict_interval(X).T
    covered = (lower <= y) & (y <= upper)
    assert (late.coverage, late.recent_coverage) == (covered.mean(), covered[-500:].mean())
    for row, running, recent in (
        late.history.filter(channel="errors").select("row", "coverage", "recent_coverage").rows()
    ):
        assert (running, recent) == (covered[: row + 1].mean(), covered[: row + 1][-500:].mean())
    assert late.history.filter(channel="features")["coverage"].is_null().all()


def test_reset_after_alarm_clears_state_and_draws_new_variates():
    monitor = create_monitor()
    first, stream_id = monitor.update(*generate_changing_stream()), monitor.stream_id
    monitor.reset()
    assert (monitor.alarm, monitor.alarms, monitor.coverage, len(monitor.history)) == (None, {}, None, 0)
    assert len({monitor.stream_id, stream_id, create_monitor().stream_id}) == 3
    assert monitor.alarm_log.is_empty()
    second = monitor.update(*generate_changing_stream())
    for name in "p_errors", "p_features":
        assert (second[name] != first[name]).all()
        np.testing.assert_allclose(second[name], first[name], atol=0.06)  # the same ranks, with other tie-breaking


@pytest.mark.parametrize(("rule", "rule_class"), [("cusum", Cusum), ("shiryaev_roberts", ShiryaevRoberts)])
def test_update_restarting_rule_detects_late_change(rule, rule_class):
    result = create_monitor(reference=None, rule=rule, martingale=SimpleJumper()).update(*generate_rows(200, 1))
    np.testing.assert_allclose(
        result["log10_martingale_errors"], rule_class().update(SimpleJumper().update(result["p_errors"]))
    )
    monitor = create_monitor(reference=None, rule=rule)
    monitor.update(*generate_rows(20_000, 1))
    monitor.update(*generate_rows(100, 2, noise=3))
    assert monitor.log10_threshold == {"errors": 6, "coverage": 2}
    assert 20_000 <= monitor.alarm.index < 20_040


def test_update_invalid_batch_keeps_state():
    X, y = generate_rows(30, 1)
    monitor, untouched = create_monitor(), create_monitor()
    for invalid_batch in (X, np.r_[y[:-1], np.nan]), (X, y[:-1]), (X[:, :1], y), (X[:0], y):
        with pytest.raises(ValueError, match=r"NaN|rows|columns|sample"):
            monitor.update(*invalid_batch)
    assert_frame_equal(monitor.update(X, y), untouched.update(X, y), check_exact=True)


def test_update_failing_martingale_keeps_state():
    X, y = generate_rows(30, 1)
    monitor, untouched = (create_monitor(martingale=SleeperDrifter(M=10_000)) for _ in range(2))
    monitor._state.features.test.sequential_tests[-1].n_seen = 10**8  # at its limit, and last in line
    with pytest.raises(ValueError, match="at most"):
        monitor.update(X, y)
    assert monitor.n_rows == {"errors": 0, "features": 0, "coverage": 0}
    assert_frame_equal(monitor.update_labels(X, y), untouched.update_labels(X, y), check_exact=True)


def test_update_pipeline_classifier_unseen_labels_raise_alarm():
    def generate_labeled_rows(n, seed):
        X, y = generate_rows(n, seed)
        return pl.DataFrame(X), pl.Series(np.where(y > 0, "yes", "no"))

    model = make_pipeline(StandardScaler(), conformal_model(LogisticRegression(), method="aps", random_state=0))
    monitor = ExchangeabilityMonitor(model.fit(*generate_labeled_rows(800, 0)), random_state=0)
    assert not monitor.update(*generate_labeled_rows(500, 1))["alarm"].any()
    assert monitor.update(*generate_labeled_rows(0, 1)).shape == (0, 3)
    monitor.update(generate_labeled_rows(10, 2)[0], ["maybe"] * 10)
    assert 500 <= monitor.alarm.index < 510


def test_constructor_leave_one_out_method_warns_of_empty_history():
    with pytest.warns(ConformalWarning, match="empty history"):
        monitor = create_monitor(model=fit_model("jackknife+"), reference=None)
    monitor.update(*generate_changing_stream())
    assert 100 <= monitor.alarm.index < 130


def compute_x_cos_x_delay(seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-3, 3, (1_000, 1))
    y = X[:, 0] * np.cos(X[:, 0]) + rng.normal(0, 0.3, 1_000)
    model = conformal_model(DecisionTreeRegressor(max_depth=5), random_state=seed).fit(X, y)
    monitor = ExchangeabilityMonitor(model, reference=X, random_state=seed)
    monitor.update(rng.uniform(-5, 5, (200, 1)))
    return monitor.alarm.index + 1


def test_update_x_cos_x_without_labels_alarms_within_25_rows():
    assert np.median([compute_x_cos_x_delay(seed) for seed in range(31)]) <= 25


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ExchangeabilityMonitor(), "Give a fitted conformal model"),
        (lambda: create_monitor(false_alarm=1), "false_alarm must be"),
        (lambda: create_monitor(ordered="yes"), "ordered must be"),
        (lambda: create_monitor(tolerance=0.9), r"tolerance must be in \[0, 0.9\)"),
        (lambda: create_monitor(model=None, by=0), "needs a model"),
        (lambda: create_monitor(by=[0.5]), "by must be"),
        (lambda: create_monitor(time=["day"]), "time must be"),
        (lambda: create_monitor().reset("labels"), "channel must be"),
        (lambda: create_monitor(by="region").update(np.eye(2), [0, 1]), "by='region' requires"),
        (lambda: create_monitor().update(np.eye(2), prediction=np.eye(2)), "prediction needs y"),
        (lambda: create_monitor(rule="page"), "rule must be"),
        (lambda: create_monitor(martingale=SimpleJumper), "Expected an instance"),
        (lambda: create_monitor(random_state=-1), "random_state must be"),
        (lambda: create_monitor(model=LinearRegression()), "conformal"),
        (lambda: create_monitor(reference=None, ignore="id"), "no reference"),
        (lambda: create_monitor(reference=None).update(np.eye(2)), "Without y"),
        (lambda: create_monitor(model=None).update(np.eye(2), [0, 1]), "Labels need a model"),
        (lambda: create_monitor().update_labels(np.eye(2), None), "needs y"),
    ],
)
def test_monitor_invalid_call_raises(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
