"""Sorted exports, calendar columns, dropped columns and broken flags."""

import datetime
import itertools
import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from conformalize import ExchangeabilityMonitor, conformal_model, load, save
from conformalize.kernels.batch_order import compute_order_evidence
from conformalize.martingales.change_bets import WIDTHS
from conformalize.monitor.discrete_mixtures import get_minority_bets, get_new_value_bets
from conformalize.monitor.reference import find_original_rows
from tests.monitor.streams import create_monitor, generate_rows


def generate_export(day, row_count=60):
    rng = np.random.default_rng(day + 1_000)
    a, b = rng.normal(size=(2, row_count))
    date = datetime.date(2024, 1, 1) + datetime.timedelta(day)
    frame = pl.DataFrame({"a": a, "b": b, "store": rng.choice(list("pqrs"), row_count)})
    return frame.with_columns(date=date, y=a + b + rng.normal(size=row_count))


def generate_history(day_count=28):
    return pl.concat(generate_export(day) for day in range(-day_count, 0))


@pytest.fixture(scope="module")
def model():
    history = generate_history()
    return conformal_model(LinearRegression(), random_state=0).fit(history.select("a", "b"), history["y"])


ORDERINGS = {
    "by a feature": lambda frame: frame.sort("a"),
    "by the target, descending": lambda frame: frame.sort("y", descending=True),
    "by a column outside the model": lambda frame: frame.with_columns(key=pl.col("a") + 1).sort("key"),
    "by text": lambda frame: frame.with_columns(key=(pl.col("b") + 5).cast(pl.String)).sort("key"),
    "grouped": lambda frame: pl.concat(frame.with_columns(key=pl.col("a").round()).partition_by("key")),
}


@pytest.mark.parametrize("name", ORDERINGS)
def test_update_sorted_exports_alarm_only_if_ordered(model, name):
    reference = generate_history().drop("y")
    monitors = {
        ordered: ExchangeabilityMonitor(model, reference, ordered=ordered, random_state=0)
        for ordered in ("auto", False, True)
    }
    for day in range(30):
        export = ORDERINGS[name](generate_export(day))
        for monitor in monitors.values():
            monitor.update(export.drop("y"), export["y"])
    assert [ordered for ordered, monitor in monitors.items() if monitor.alarm] == [True]


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_update_small_sorted_batches_raise_no_alarm(convert):
    monitor = create_monitor(model=None)
    for seed in range(150):
        X, _ = generate_rows(8, seed + 1)
        monitor.update(convert(X[np.argsort(X[:, 1])]))
    assert monitor.alarm is None


@pytest.mark.parametrize("convert", [np.asarray, list, pd.Series, pl.Series])
def test_update_sorted_labels_in_any_container_raise_no_alarm(convert):
    monitor, (X, y) = create_monitor(), generate_rows(1_000, 1)
    order = np.argsort(y)
    monitor.update(X[order], convert(y[order]))
    assert monitor.alarm is None


def test_update_pandas_sorted_by_text_beside_python_objects_raises_no_alarm():
    X = pd.DataFrame(generate_rows(1_500, 1)[0], columns=["a", "b"])
    monitor = create_monitor(model=None, reference=X[:500])
    monitor.update(X[500:].assign(key=(X["a"] + 9).astype(str), payload=[{"k": object()}] * 1_000).sort_values("key"))
    assert monitor.alarm is None


def test_update_unsorted_batch_equals_ordered():
    X, y = generate_rows(500, 1)
    assert_frame_equal(create_monitor().update(X, y), create_monitor(ordered=True).update(X, y), check_exact=True)


def test_update_shuffled_batch_returns_p_values_in_row_order():
    X, _ = generate_rows(300, 1)
    X[17, 1] = 9.0
    assert create_monitor(ordered=False).update(X)["p_features"].arg_min() == 17


def test_update_many_days_in_one_batch_keeps_the_order_of_days(model):
    monitor = ExchangeabilityMonitor(model, time="date", random_state=0)
    export = pl.concat(generate_export(day).sort("y") for day in range(30))
    monitor.update(export.drop("y"), export["y"] + 5 * (export["date"] >= datetime.date(2024, 1, 21)).cast(pl.Int8))
    assert [alarm.time for alarm in monitor.alarms.values()] == [datetime.date(2024, 1, 21)] * 2


@given(st.lists(st.sampled_from([0.0, 1.0, 2.0, 3.0, np.nan]), min_size=1, max_size=6))
def test_compute_order_evidence_random_permutation_exceeds_each_level_rarely(values):
    evidence = compute_order_evidence(np.array(list(itertools.permutations(values))))
    for level in set(evidence[evidence > 0]):
        assert np.mean(evidence >= level) <= 2 * math.exp(-level) * (1 + 1e-9)  # sorted, or grouped


def test_compute_order_evidence_each_order_has_its_log_probability():
    columns = [[1, 2, 3, 4], [4, 3, 3, np.nan], [2, 2, 0, 1], [2, 0, 2, 2], [1, 3, 2, 4], [5, 5, 5, 5]]
    expected = [24 / 2, 12 / 6, 12 / 6, 0, 0, 1]
    np.testing.assert_allclose(np.exp(compute_order_evidence(np.array(columns))), expected)


CALENDAR = {
    "weekday": pl.col("date").dt.weekday(),
    "day_name": pl.col("date").dt.strftime("%A"),
    "is_weekend": pl.col("date").dt.weekday() > 5,
    "month": pl.col("date").dt.month(),
    "year": pl.col("date").dt.year(),
    "trend": pl.col("date").cast(pl.Int32),
}


def test_update_calendar_columns_are_not_watched():
    reference = generate_history().drop("y").with_columns(**CALENDAR, flag=1)
    monitor = ExchangeabilityMonitor(reference=reference, time="date", random_state=0)
    assert monitor.watched_columns == ["a", "b", "store", "flag"]
    assert monitor.skipped_columns["is_weekend"] == "function of 'date'"
    for day in range(40):
        monitor.update(generate_export(day).with_columns(**CALENDAR, flag=1))
    assert monitor.alarm is None


def test_watched_columns_without_time_skip_only_cyclic_columns():
    reference = generate_history().select("date", weekday=CALENDAR["weekday"], age=-CALENDAR["trend"])
    assert ExchangeabilityMonitor(reference=reference).watched_columns == ["age"]


@pytest.mark.parametrize("is_outer_pipeline", [False, True])
def test_update_column_that_the_model_drops_is_not_watched(is_outer_pipeline):
    history = generate_history().drop("date")
    selector = make_column_transformer(("passthrough", ["a", "b"]))
    if is_outer_pipeline:
        model = make_pipeline(selector, conformal_model(LinearRegression(), random_state=0))
    else:
        model = conformal_model(make_pipeline(selector, LinearRegression()), random_state=0)
    monitor = ExchangeabilityMonitor(model.fit(history.drop("y"), history["y"]), history.drop("y"), random_state=0)
    assert monitor.skipped_columns == {"store": "not a model input"}
    export = generate_export(0, 500).with_columns(store=pl.lit("p"))
    monitor.update(export.drop("y", "date"), export["y"])
    assert monitor.alarm is None


@pytest.mark.parametrize("rate", [0.0, 0.01, 0.5])
@pytest.mark.parametrize("change", [pl.col("flag").replace(0, -1), pl.lit(1)], ids=["sentinel", "constant"])
def test_update_broken_flag_names_the_column(rate, change):
    def generate_flags(row_count, seed):
        X, y = generate_rows(row_count, seed)
        flag = (np.random.default_rng(seed).random(row_count) < rate).astype(int)
        return pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "flag": flag}), y + 3 * flag

    X, y = generate_flags(2_000, 0)
    monitor = ExchangeabilityMonitor(conformal_model(LinearRegression(), random_state=0).fit(X, y), X, random_state=0)
    monitor.update(generate_flags(500, 1)[0])
    monitor.update(generate_flags(200, 2)[0].with_columns(flag=change))
    assert monitor.alarm.features == ["flag"]


def generate_dominant_flag(rng, row_count, rate):
    return pl.DataFrame(rng.normal(size=(row_count, 4))).with_columns(flag=rng.random(row_count) < rate)


@pytest.mark.parametrize(
    ("rate", "change", "max_median_delay"),
    [
        (0.9, pl.lit(True), 230),
        (0.1, pl.lit(False), 230),
        (0.95, pl.lit(True), 600),
        (0.97, pl.col("flag").cast(pl.Int64).replace(0, -1), 600),
    ],
    ids=["always_true", "always_false", "rare_false_vanishes", "rare_zero_becomes_sentinel"],
)
def test_update_minority_value_of_flag_changes_names_the_column(rate, change, max_median_delay):
    delays = []
    for seed in range(11):
        rng = np.random.default_rng(seed)
        monitor = ExchangeabilityMonitor(reference=generate_dominant_flag(rng, 2_000, rate), random_state=seed)
        monitor.update(generate_dominant_flag(rng, 200, rate))
        monitor.update(generate_dominant_flag(rng, 1_000, rate).with_columns(flag=change))
        is_named = monitor.alarm is not None and monitor.alarm.features == ["flag"]
        delays.append(monitor.alarm.index - 199 if is_named else np.inf)
    assert 0 < np.median(delays) <= max_median_delay


@pytest.mark.parametrize("get_bets", [get_minority_bets, get_new_value_bets])
def test_discrete_bets_uniform_p_values_have_expected_payoff_one(get_bets):
    bets = get_bets()
    assert bets.fading.min() > 0
    np.testing.assert_allclose(WIDTHS @ bets.fading, 1, rtol=1e-12)
    assert bets.prior.sum() == pytest.approx(1, rel=1e-12)


def test_load_flag_column_continues_with_same_evidence(tmp_path):
    rng = np.random.default_rng(0)
    monitor = ExchangeabilityMonitor(reference=generate_dominant_flag(rng, 400, 0.9), random_state=0)
    monitor.update(generate_dominant_flag(rng, 50, 0.9))
    save(monitor, tmp_path / "monitor")
    batch = generate_dominant_flag(rng, 300, 1.0)
    assert_frame_equal(load(tmp_path / "monitor").update(batch), monitor.update(batch), check_exact=True)


@pytest.mark.parametrize("nulls", [[None] * 100, [np.nan] * 100])
@pytest.mark.parametrize("value", ["text", 3.5])
def test_update_all_null_reference_column_is_watched(nulls, value):
    monitor = create_monitor(model=None, reference=pd.DataFrame({"note": nulls}))
    monitor.update(pd.DataFrame({"note": nulls}))
    assert monitor.alarm is None
    monitor.update(pd.DataFrame({"note": [value] * 20}))
    assert monitor.alarm.features == ["note"]


def test_update_zero_padded_codes_read_as_integers_give_same_result():
    reference, batch = (
        pl.DataFrame({"code": [f"{code:04}" for code in np.random.default_rng(seed).integers(80, size=400)]})
        for seed in (0, 1)
    )
    batch = batch.filter(pl.col("code").is_in(reference["code"].implode()))
    expected = create_monitor(model=None, reference=reference).update(batch)
    assert_frame_equal(create_monitor(model=None, reference=reference).update(batch.cast(pl.Int64)), expected)


def test_find_original_rows_removes_copies_and_keeps_natural_repeats():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 3))

    def count_original_rows(rows):
        return len(find_original_rows(pl.DataFrame(rows).get_columns()))

    assert count_original_rows(np.r_[X, X[rng.integers(50, size=400)]]) == 500
    assert count_original_rows(np.tile(X, (3, 1))) == 500
    assert count_original_rows(np.r_[X, np.zeros((200, 3))]) == 700
    assert count_original_rows(X.round()) == 500
    assert count_original_rows(X[np.minimum(rng.zipf(1.2, size=2_000), 499)]) == 2_000
