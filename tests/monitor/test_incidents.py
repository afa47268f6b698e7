"""Coverage alarms, the alarm log, recovery and re-arming."""

import datetime
import pickle
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.stats import beta, binomtest, kstest
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline

from conformalize import ConformalWarning, ExchangeabilityMonitor, conformal_model
from conformalize.martingales import default_martingale
from tests.monitor.streams import create_monitor, fit_model, generate_rows

FIRST_DAY = datetime.date(2024, 1, 1)


def get_events(monitor, channel):
    return monitor.alarm_log.filter(channel=channel)


def generate_incident_stream(parts):
    """Concatenate the rows of (row count, shift, noise) parts."""
    batches = [generate_rows(count, seed + 1, shift, noise) for seed, (count, shift, noise) in enumerate(parts)]
    return np.concatenate([X for X, _ in batches]), np.concatenate([y for _, y in batches])


def generate_day(day, row_count=200, noise=1.0, regions=("north", "south")):
    X, y = generate_rows(row_count, 100 + day, noise=noise)
    region = np.random.default_rng(day).choice(regions, row_count)
    frame = pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "region": region})
    return frame.with_columns(day=FIRST_DAY + datetime.timedelta(day)), y


@pytest.fixture(scope="module")
def frame_model():
    X, y = generate_day(0, 8_000)
    return conformal_model(LinearRegression(), random_state=0).fit(X.select("a", "b"), y)


def test_alarm_log_three_incidents_logs_each_with_its_recovery():
    monitor = create_monitor(model=fit_model(row_count=8_000), reference=None)
    for seed, noise in enumerate([2.0, 2.75, 8.7]):  # coverage 0.59, 0.45 and 0.15
        monitor.update(*generate_rows(2_000, 2 * seed + 1))
        assert monitor.get_status().level == "ok"
        monitor.update(*generate_rows(300, 2 * seed + 2, noise=noise))
        status = monitor.get_status()
        assert status.level == "undercoverage"
        assert abs(status.since - (2_300 * seed + 2_000)) < 30
        assert status.ci_low < status.coverage < status.ci_high < 0.7
    monitor.update(*generate_rows(2_000, 9))
    for channel in "coverage", "errors":
        events = get_events(monitor, channel)
        assert events["event"].to_list() == ["alarm", "recovery"] * 3
        delays = events["index"][::2] - pl.Series([2_000, 4_300, 6_600])
        assert delays.is_between(0, 100).all()
        assert events["segment"].is_null().all()
        assert monitor.alarms[channel].index == events["index"][0]
    status = monitor.get_status()
    assert (status.level, status.since) == ("ok", monitor.alarm_log["index"][-1])
    assert status.ci_low < 0.9 < status.ci_high
    assert monitor.alarm.index == monitor.alarm_log["index"][0]


def test_alarm_log_two_feature_incidents_is_independent_of_batching():
    X, y = generate_incident_stream([(300, 0, 1), (150, 3, 4), (1_200, 0, 1), (150, -3, 4), (900, 0, 1)])
    unbatched, batched = create_monitor(), create_monitor()
    expected = unbatched.update(X, y)
    results = [batched.update(X[rows], y[rows]) for rows in np.array_split(np.arange(len(y)), 70)]
    assert_frame_equal(pl.concat(results), expected, check_exact=True)
    assert_frame_equal(batched.alarm_log, unbatched.alarm_log)
    assert_frame_equal(batched.coverage_history, unbatched.coverage_history)
    events = get_events(batched, "features")
    assert events["event"].to_list() == ["alarm", "recovery"] * 2
    assert events["features"].to_list() == [["x0"], [], ["x0"], []]
    assert "lower" in events["findings"][2]


def test_update_after_recovery_ranks_among_all_rows_and_tests_only_new_rows():
    X, y = generate_incident_stream([(300, 0, 1), (100, 0, 5), (1_500, 0, 1)])
    monitor = create_monitor(reference=None)
    never_alarming = create_monitor(reference=None, false_alarm=1e-300)
    result = monitor.update(X, y)
    np.testing.assert_array_equal(result["p_errors"], never_alarming.update(X, y)["p_errors"])
    start = get_events(monitor, "errors")["index"][1] + 1
    test = monitor._state.errors.test
    assert test.build_trees()[0][1] == test.sequential_tests[0].n_seen == len(y) - start
    assert abs(result["log10_martingale_errors"][start] - default_martingale().update([0.5])[0]) < 0.1


@pytest.mark.parametrize("noise", [0.7, 0.3])
def test_get_status_shrinking_errors_is_drift_and_never_undercoverage(noise):
    for seed in range(10):
        monitor = create_monitor(model=fit_model(row_count=4_000), reference=None, random_state=seed)
        monitor.update(*generate_rows(500, seed + 1))
        monitor.update(*generate_rows(5_000, seed + 50, noise=noise))
        assert monitor.get_status().level == "drift"
        assert monitor.alarm_log.select("channel", "event").rows() == [("errors", "alarm")]


def test_get_status_without_history_recovers_to_the_start_of_the_stream():
    with pytest.warns(ConformalWarning, match="empty history"):
        monitor = create_monitor(model=fit_model("jackknife+"), reference=None)
    monitor.update(*generate_incident_stream([(300, 0, 1), (1_000, 0, 0.2)]))
    assert monitor.get_status().level == "drift"
    monitor.update(*generate_rows(800, 9))
    assert monitor.get_status().level == "ok"


def test_update_one_broken_segment_names_only_that_segment(frame_model):
    regions = [f"r{index}" for index in range(25)]
    monitor = ExchangeabilityMonitor(frame_model, by="region", time="day", random_state=0)
    for day in range(1, 21):
        X, y = generate_day(day, 500, regions=regions)
        monitor.update(X, y + 2 * (day > 10) * (X["region"] == "r7").to_numpy())
    events = get_events(monitor, "coverage")
    assert events.select("event", "segment").rows() == [("alarm", "r7")]
    alarm = monitor.alarms["coverage"]
    assert alarm.time == events["time"][0]
    assert 0 <= (alarm.time - datetime.date(2024, 1, 12)).days <= 2  # the segment has 20 rows a day
    assert "in segment 'r7'" in str(alarm)
    assert monitor.get_status().level == "undercoverage"
    assert abs(monitor.get_status().since - alarm.time).days <= 1
    worst = monitor.segment_coverage
    assert worst["segment"][0] == "r7"
    assert worst["in_alarm"].to_list() == [True] + [False] * 24


@pytest.mark.parametrize("mondrian", ["group", ["group", "flag"]])
def test_update_small_mondrian_segments_names_only_the_broken_one(mondrian):
    rng = np.random.default_rng(0)

    def generate_groups(row_count):
        columns = {"group": rng.integers(25, size=row_count), "flag": rng.integers(2, size=row_count)}
        return pl.DataFrame(columns), rng.normal(size=row_count)

    for seed in range(6):
        model = conformal_model(LinearRegression(), mondrian=mondrian, calibration_size=0.8, random_state=seed)
        monitor = ExchangeabilityMonitor(model.fit(*generate_groups(3_000)), by="group", random_state=seed)
        X, y = generate_groups(40_000)
        monitor.update(X, np.where(X["group"].to_numpy() == 7, 3 * y, y))
        assert set(get_events(monitor, "coverage")["segment"].drop_nulls()) == {"7"}
    assert sum(monitor._state.coverage.test.segment_sizes["group"].values()) == model.n_calibration_


MONDRIAN_VALUES = {
    "boolean": pl.Series([False, True]),
    "date": pl.Series([FIRST_DAY, datetime.date(2026, 5, 17)]),
    "datetime": pl.Series([datetime.datetime(2026, 1, 1), datetime.datetime(2026, 1, 1, 7, 11, 13, 17)]),
    "time_zone": pl.Series([0, 1_767_251_473_000]).cast(pl.Datetime("ms", "Asia/Tokyo")),
    "time": pl.Series([datetime.time(6), datetime.time(7, 11, 13)]),
    "float32": pl.Series([0.1, 0.7], dtype=pl.Float32),
    "padded_text": pl.Series(["007", "012"]),
}


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        *((name, pl.DataFrame.clone) for name in MONDRIAN_VALUES),
        ("boolean", pl.DataFrame.to_pandas),
        ("boolean", lambda X: X.cast({"group": pl.Int64})),
        ("date", pl.DataFrame.to_pandas),
        ("date", lambda X: X.cast({"group": pl.String})),
        ("padded_text", lambda X: X.cast({"group": pl.Int64})),
    ],
)
def test_update_mondrian_column_of_any_dtype_uses_segment_calibration_size(name, convert):
    def generate_groups(counts):
        X, y = generate_rows(sum(counts), 0)
        groups = MONDRIAN_VALUES[name].gather(np.repeat([0, 1], counts))
        return pl.DataFrame({"a": X[:, 0], "group": groups}), y

    X, y = generate_groups([970, 30])
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["a"])), LinearRegression()).fit(X, y)
    model = conformal_model(FrozenEstimator(pipeline), mondrian="group").fit(X, y)
    monitor = ExchangeabilityMonitor(model, by="group", random_state=0)
    X, y = generate_groups([20, 10])
    monitor.update(convert(X), y)
    streams = monitor._state.coverage.test.summarize_streams().filter(column="group").sort("row_count")
    expected = [beta.isf(0.00125, 0.1 * (size + 1), 0.9 * (size + 1)) for size in (30, 970)]
    np.testing.assert_allclose(streams["max_miss_rate"], expected)


@pytest.mark.parametrize("side", ["lower", "upper"])
@pytest.mark.parametrize("is_served", [False, True])
def test_update_one_sided_bound_counts_misses_on_that_side_only(side, is_served):
    model = conformal_model(LinearRegression(), side=side, random_state=0).fit(*generate_rows(2_000, 0))
    X, y = generate_rows(400, 1)
    served = model.predict_frame(X)
    for shift in -2, 2:
        monitor = ExchangeabilityMonitor(model, random_state=0)
        monitor.update(X, y + shift, prediction=served if is_served else None)
        is_covered = (served["lower"].to_numpy() <= y + shift) & (y + shift <= served["upper"].to_numpy())
        assert monitor.coverage == pytest.approx(is_covered.mean())
        is_beyond_bound = (shift > 0) == (side == "upper")
        assert monitor.get_status().level == ("undercoverage" if is_beyond_bound else "drift")


@pytest.mark.parametrize("is_served", [False, True])
def test_update_list_of_levels_tests_the_highest_level(is_served):
    model = conformal_model(LinearRegression(), coverage=[0.5, 0.95, 0.8], random_state=0)
    model.fit(*generate_rows(2_000, 0))
    X, y = generate_rows(1_000, 1)
    served = model.predict_frame(X)
    monitor = ExchangeabilityMonitor(model, random_state=0)
    monitor.update(X, y, prediction=served if is_served else None)
    assert monitor.target_coverage == 0.95
    assert monitor.coverage == pytest.approx(pl.Series(y).is_between(served["lower_95"], served["upper_95"]).mean())
    assert monitor.alarm is None


def test_segment_coverage_long_batches_count_known_new_and_null_values():
    X, y = generate_rows(12_000, 1)
    frame = pl.DataFrame(X, schema=["a", "b"])
    model = conformal_model(LinearRegression(), random_state=0).fit(frame[:800], y[:800])
    monitor = ExchangeabilityMonitor(model, by="store", random_state=0)
    for values in [None], ["a", None, "b"], ["c", "b"]:
        monitor.update(frame.with_columns(store=pl.Series(values * (len(y) // len(values)), dtype=pl.String)), y)
    counts = dict(monitor.segment_coverage.select("segment", "row_count").rows())
    assert counts == {"null": 16_000, "a": 4_000, "b": 10_000, "c": 6_000}


def test_segment_coverage_integer_float_and_text_codes_are_one_segment(frame_model):
    monitor = ExchangeabilityMonitor(frame_model, by=["store", "region"])
    X, y = generate_day(1, 30, regions=["north"])
    for store in pl.lit(7), pl.lit(7.0), pl.lit("7"), pl.lit(None):
        monitor.update(X.with_columns(store=store), y)
    counts = dict(monitor.segment_coverage.select("segment", "row_count").rows())
    assert counts == {"store=7": 90, "store=null": 30, "region=north": 120}


def test_update_second_target_breaks_names_that_target():
    def generate_targets(row_count, seed, noise):
        X, y = generate_rows(row_count, seed)
        second = X[:, 0] + noise * np.random.default_rng(seed + 1).normal(size=row_count)
        return X, pl.DataFrame({"price": y, "days": second})

    model = conformal_model(LinearRegression(), random_state=0).fit(*generate_targets(4_000, 0, 1))
    for has_prediction in False, True:
        monitor = ExchangeabilityMonitor(model, random_state=0)
        X, y = generate_targets(400, 2, 3)
        monitor.update(X, y, model.predict_frame(X) if has_prediction else None)
        assert (monitor.alarms["coverage"].target, monitor.alarms["errors"].target) == ("days", "days")
        assert "price" not in monitor.alarm_log["target"].to_list()
        assert "target 'days'" in str(monitor.alarms["coverage"])
        assert monitor.coverage == pytest.approx((0.9 + 0.42) / 2, abs=0.04)


def test_coverage_history_daily_batches_has_each_days_coverage(frame_model):
    monitor = ExchangeabilityMonitor(frame_model, time="day", random_state=0)
    covered_counts = {}
    for day in 1, 3, 2:  # late labels
        X, y = generate_day(day)
        lower, upper = frame_model.predict_interval(X).T
        covered_counts[X["day"][0]] = int(((lower <= y) & (y <= upper)).sum())
        monitor.update_labels(X, y)
    history = monitor.coverage_history
    assert history["time"].to_list() == sorted(covered_counts)
    for day, *values in history.select("time", "coverage", "ci_low", "ci_high").rows():
        assert values == pytest.approx(
            [covered_counts[day] / 200, *binomtest(covered_counts[day], 200).proportion_ci()]
        )
    assert monitor.history["time"].unique(maintain_order=True).to_list() == list(covered_counts)


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        (pl.col("day").cast(pl.String), datetime.date(2024, 1, 2)),
        (pl.col("day").dt.strftime("%Y-%m-%dT05:30:00"), datetime.datetime(2024, 1, 2, 5, 30)),
        (pl.col("day").cast(pl.Datetime("ns", "UTC")), datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC)),
        (pl.col("day").dt.day(), 2),
    ],
)
def test_alarm_time_any_dtype_is_the_rows_time(frame_model, time, expected):
    monitor = ExchangeabilityMonitor(frame_model, time="day", random_state=0)
    X, y = generate_day(1, noise=5)
    monitor.update(X.with_columns(time), y)
    assert monitor.alarm.time == monitor.get_status().since == expected


def test_coverage_history_local_time_zone_has_local_days(frame_model):
    monitor = ExchangeabilityMonitor(frame_model, time="day", random_state=0)
    X, y = generate_day(1, 48)
    hours = pl.datetime_range(FIRST_DAY, datetime.datetime(2024, 1, 2, 23), "1h", time_zone="Asia/Tokyo", eager=True)
    monitor.update(X.with_columns(day=hours), y)
    assert monitor.coverage_history.select("time", "row_count").rows() == [(hours[0], 24), (hours[24], 24)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X: X.drop("day"), "lacks the column 'day', which time= names"),
        (lambda X: X.drop("region"), "lacks the column 'region', which by= names"),
        (lambda X: X.with_columns(day=pl.lit(None, pl.Date)), "has a null"),
        (lambda X: X.with_columns(day=pl.lit("Monday")), "ISO 8601"),
        (lambda X: X.with_columns(day=3), "had Date in earlier batches"),
        (lambda X: X.with_columns(region=pl.lit([1])), "by column 'region' must hold"),
    ],
)
def test_update_invalid_time_or_segment_raises_and_keeps_state(frame_model, change, message):
    monitor = ExchangeabilityMonitor(frame_model, by="region", time="day")
    X, y = generate_day(1)
    monitor.update(X, y)
    lineage = monitor.lineage
    with pytest.raises(ValueError, match=message):
        monitor.update(change(X), y)
    assert (monitor.lineage, monitor.n_rows["errors"]) == (lineage, 200)


def test_update_prediction_counts_the_served_bounds():
    X, y = generate_rows(300, 1)
    served = fit_model().predict_frame(X).with_columns(upper="prediction")
    expected = ((served["lower"].to_numpy() <= y) & (y <= served["upper"].to_numpy())).mean()
    for prediction in served, pd.DataFrame(served.to_dict()):
        monitor = create_monitor()
        monitor.update(X, y, prediction=prediction)
        assert monitor.coverage == expected
        assert list(monitor.alarms) == ["coverage"]
    with pytest.raises(ValueError, match="300 rows, but there are 299"):
        monitor.update_labels(X, y, prediction=served[1:])


@pytest.mark.parametrize(("params", "column"), [({"side": "upper"}, "upper"), ({"coverage": [0.5, 0.95]}, "upper_95")])
def test_update_one_side_or_several_levels_counts_the_highest_level(params, column):
    model = conformal_model(LinearRegression(), random_state=0, **params).fit(*generate_rows(4_000, 0))
    X, y = generate_rows(600, 1)
    served = model.predict_frame(X)
    lower, upper = served.select(column.replace("upper", "lower"), column).to_numpy().T
    for prediction in None, served:
        for shift in -2, 2:
            monitor = ExchangeabilityMonitor(model, random_state=0)
            monitor.update(X, y + shift, prediction)
            assert monitor.coverage == pytest.approx(np.mean((lower <= y + shift) & (y + shift <= upper)))
            assert ("coverage" in monitor.alarms) == (shift > 0 or "side" not in params)


def test_update_prediction_counts_the_served_sets():
    X, y = generate_rows(900, 1)
    labels = np.where(y > 0, "yes", "no")
    model = conformal_model(LogisticRegression(), random_state=0).fit(X[:600], labels[:600])
    monitor = ExchangeabilityMonitor(model)
    monitor.update(X[600:], labels[600:], model.predict_frame(X[600:]).with_columns(prediction_set=pl.lit(["no"])))
    assert monitor.coverage == np.mean(labels[600:] == "no")


@pytest.mark.parametrize("is_model_first", [True, False])
def test_coverage_online_model_in_either_update_order_is_the_served_coverage(is_model_first):
    model = conformal_model(LinearRegression(), method="pid", random_state=0).fit(*generate_rows(800, 0))
    monitor, covered = ExchangeabilityMonitor(model, random_state=0), []
    for day in range(12):
        X, y = generate_rows(24, day + 1, noise=1 + 3 * (day % 2))
        lower, upper = model.predict_interval(X).T
        covered += ((lower <= y) & (y <= upper)).tolist()
        for receiver in (model, monitor) if is_model_first else (monitor, model):
            receiver.update(X, y)
    assert monitor.coverage == pytest.approx(np.mean(covered))


def test_update_labels_online_model_several_batches_ahead_warns():
    model = conformal_model(LinearRegression(), method="aci", random_state=0).fit(*generate_rows(800, 0))
    monitor, (X, y) = ExchangeabilityMonitor(model), generate_rows(60, 1)
    model.update(X, y)
    with pytest.warns(ConformalWarning, match="Pass prediction="):
        monitor.update_labels(X[:20], y[:20])


def test_update_online_model_with_runs_of_misses_raises_no_coverage_alarm():
    def generate_hours(day_count, seed):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(24 * day_count, 1))
        return X, X[:, 0] + np.repeat(rng.normal(size=day_count), 24) + 0.3 * rng.normal(size=len(X))

    model = conformal_model(LinearRegression(), method="pid", horizon=24, random_state=0).fit(*generate_hours(200, 0))
    monitor, (X, y) = ExchangeabilityMonitor(model, random_state=0), generate_hours(184, 1)
    served = model.backtest(X, y)
    for start in range(0, len(y), 24):
        monitor.update(X[start : start + 24], y[start : start + 24], served[start : start + 24])
    assert monitor.coverage > 0.87
    assert "coverage" not in monitor.alarms


def test_update_after_calibrate_restarts_errors_and_closes_incidents():
    model = conformal_model(LinearRegression(), random_state=0).fit(*generate_rows(2_000, 0))
    monitor = ExchangeabilityMonitor(model, random_state=0)
    monitor.update(*generate_rows(300, 1, noise=4))
    stream_ids = monitor.stream_ids
    assert monitor.get_status().level == "undercoverage"
    model.calibrate(*generate_rows(1_000, 2, noise=4))
    result = monitor.update(*generate_rows(1_000, 3, noise=4))
    assert kstest(result["p_errors"], "uniform").pvalue > 1e-3
    assert get_events(monitor, "errors").select("event", "findings").row(-1) == (
        "recovery",
        "the model was recalibrated",
    )
    assert get_events(monitor, "coverage")["event"].to_list() == ["alarm", "recovery"]
    assert (monitor.get_status().level, monitor.n_rows["errors"], monitor.stream_ids) == ("ok", 1_300, stream_ids)


def test_update_after_set_params_keeps_the_fitted_target():
    model = conformal_model(LinearRegression(), random_state=0).fit(*generate_rows(2_000, 0))
    monitor = ExchangeabilityMonitor(model.set_params(coverage=0.5), random_state=0)
    monitor.update(*generate_rows(1_000, 1))
    assert monitor.target_coverage == 0.9
    assert monitor.coverage == pytest.approx(0.9, abs=0.04)


def test_update_repeated_batch_id_changes_nothing():
    monitor, (X, y) = create_monitor(), generate_rows(50, 1)
    first = monitor.update(X, batch_id=FIRST_DAY)
    assert monitor.update(X, y, batch_id="2024-01-01")["p_features"].is_null().all()
    assert monitor.n_rows == {"errors": 50, "features": 50, "coverage": 50}
    before = pickle.dumps(monitor)
    retried = monitor.update(X, batch_id=FIRST_DAY)
    monitor.update_labels(X, y, batch_id=FIRST_DAY)
    assert pickle.dumps(monitor) == before
    assert (retried.schema, len(retried)) == (first.schema, 50)
    monitor.update(X, y, batch_id=2)
    assert monitor.n_rows == {"errors": 100, "features": 100, "coverage": 100}


def test_reset_one_channel_keeps_the_others():
    monitor = create_monitor()
    monitor.update(*generate_rows(200, 1, shift=3, noise=5))
    stream_ids, alarms = monitor.stream_ids, monitor.alarms
    monitor.reset("coverage")
    assert monitor.n_rows == {"errors": 200, "features": 200, "coverage": 0}
    assert monitor.alarms == {name: alarms[name] for name in ("errors", "features")}
    assert get_events(monitor, "coverage").is_empty()
    assert monitor.get_status().level == "drift"
    assert [name for name, value in monitor.stream_ids.items() if value != stream_ids[name]] == ["coverage"]


def test_update_interrupted_at_any_line_keeps_state(frame_model):
    monitor = ExchangeabilityMonitor(frame_model, generate_day(0)[0], by="region", time="day", random_state=0)
    monitor.update(*generate_day(1, 30))
    X, y = generate_day(2, 30, noise=9)
    state, line_count = monitor._state, 0
    before = pickle.dumps(state)

    def interrupt(frame, event, argument):
        nonlocal line_count
        if not frame.f_globals.get("__name__", "").startswith(("conformalize.monitor", "conformalize.martingales")):
            return None
        line_count += 1
        if line_count == limit:
            raise KeyboardInterrupt
        return interrupt

    previous_tracer = sys.gettrace()
    for limit in range(1, 100_000, 37):  # noqa: B007
        line_count = 0
        sys.settrace(interrupt)
        try:
            monitor.update(X, y, batch_id=2)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous_tracer)
        if monitor._state is not state:
            break
    assert limit > 500
    assert pickle.dumps(state) == before
    assert monitor.n_rows == {"errors": 60, "features": 60, "coverage": 60}
