import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from conformalize.data.errors import ConformalWarning
from conformalize.monitor import ExchangeabilityMonitor
from conformalize.monitor.column_binning import NumericBinning, TextBinning
from tests.binomial import assert_rate


def generate_table(n, seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(12, n))
    columns = {name: z[i] for i, name in enumerate("abcdef")}
    columns |= {
        "near_a": 0.9 * z[0] + 0.4 * z[6],
        "b_squared": z[1] ** 2 + 0.2 * z[7],
        "total": z[2:6].sum(axis=0) + 0.05 * z[8],
        "nullable": np.where(rng.random(n) < 0.3, np.nan, z[9]),
        "level": z[10],
        "grade": np.where(z[10] > 0, "high", "low"),
        "city": rng.choice(["Oslo", "Lima", "Pune", "Kyiv", "Baku"], n, p=[0.35, 0.25, 0.2, 0.12, 0.08]),
        "rate": rng.choice([0.1, 0.2, 0.7], n),
        "rooms": rng.integers(1, 6, n),
        "flag": z[11] > 1,
        "note": [f"ticket {number}" for number in rng.integers(10**9, size=n)],
    }
    return pl.DataFrame(columns)


def create_monitor(reference=None, **params):
    return ExchangeabilityMonitor(
        reference=generate_table(2_000, 0) if reference is None else reference, random_state=0, **params
    )


def set_every_fifth(name, value):
    return pl.when(pl.int_range(pl.len()) % 5 == 0).then(pl.lit(value)).otherwise(name).alias(name)


@pytest.mark.parametrize(
    ("change", "columns", "expected_text"),
    [
        (pl.col("rooms") + 0.5, {"rooms"}, "'rooms' has values that are not in the reference in 100%"),
        (pl.col("nullable") - 1.5, {"nullable"}, "'nullable' is lower"),
        (pl.col("level") + 100, {"level"}, "'level' is higher, and is outside the range of the reference"),
        (pl.col("nullable").fill_nan(0.0), {"nullable"}, "null in 0% of rows"),
        (set_every_fifth("rooms", None), {"rooms"}, "'rooms' is null in"),
        (set_every_fifth("city", None), {"city"}, "'city' is null in"),
        (set_every_fifth("city", "Rome"), {"city"}, "'city' has values that are not in the reference"),
        (pl.col("city").replace({"Pune": "Lima"}), {"city"}, "'city' has a different mix"),
        (pl.col("note") + " (forwarded twice)", {"note"}, "'note'"),
        (pl.col("near_a").reverse(), {"a", "near_a"}, "relation between 'a' and 'near_a' is broken"),
        (pl.col("b_squared").reverse(), {"b", "b_squared"}, "relation"),
        (pl.col("grade").reverse(), {"level", "grade"}, "relation"),
        (pl.col("total").reverse(), {"c", "d", "e", "f", "total"}, "relation"),
    ],
)
def test_update_changed_column_reports_column_and_change_point(change, columns, expected_text):
    monitor = create_monitor()
    assert not monitor.update(generate_table(500, 1))["alarm"].any()
    monitor.update(generate_table(500, 2).with_columns(change))
    alarm = monitor.alarm
    assert (alarm.channel, set(alarm.features)) == ("features", columns)
    assert abs(alarm.change_point - 500) <= max(20, (alarm.index - 500) / 2)
    assert expected_text in str(alarm)


def test_update_thousand_columns_names_changed_ones():
    X = np.random.default_rng(0).normal(size=(900, 1_000))
    X[700:, [77, 901]] += [2, -2]
    monitor = create_monitor(X[:600])
    monitor.update(X[600:])
    assert set(monitor.alarm.features) == {"x77", "x901"}
    assert 100 <= monitor.alarm.index < 130


@pytest.mark.parametrize(
    "outlier", [{"a": 9.0}, {"a": np.inf}, {"city": "Rome"}, {"rooms": None}, {"rate": 0.4}, {"a": 2.2, "near_a": -2.2}]
)
def test_update_single_outlier_has_small_p_value(outlier):
    monitor, rows = create_monitor(), generate_table(3_000, 1)
    assert_rate((monitor.update(rows)["p_features"] <= 0.05).sum(), 3_000, 0.05)
    assert (
        monitor.update(generate_table(1, 2).with_columns(**{k: pl.lit(v) for k, v in outlier.items()}))["p_features"][0]
        < 0.005
    )


def to_pandas(frame):
    return pd.DataFrame(frame.to_dict(as_series=False), index=np.arange(len(frame))[::-1] * 3)


CONVERTERS = {
    "reordered, with an extra column": lambda frame: frame.select(*frame.columns[::-1], extra=pl.lit([1, 2])),
    "lazy": pl.DataFrame.lazy,
    "other dtypes": lambda frame: frame.cast(
        {
            "rate": pl.Float32,
            "rooms": pl.Float64,
            "flag": pl.Int8,
            "city": pl.Categorical,
            "grade": pl.Enum(["low", "high"]),
        }
    ),
    "null for NaN": lambda frame: frame.fill_nan(None),
    "records": lambda frame: frame.to_dicts(),
    "numbers as text": lambda frame: frame.cast({"rooms": pl.String}),
    "pandas": to_pandas,
    "pandas extension types": lambda frame: to_pandas(frame).convert_dtypes().astype({"city": "category"}),
    "object array": lambda frame: np.array(frame.rows(), dtype=object),
}


@pytest.mark.parametrize("name", CONVERTERS)
def test_update_any_container_gives_same_result(name):
    reference, rows = (generate_table(300, seed).with_columns(set_every_fifth("city", None)) for seed in (0, 1))
    expected = create_monitor(reference).update(rows)
    assert_frame_equal(create_monitor(reference).update(CONVERTERS[name](rows)), expected, check_exact=True)
    if not name.startswith(("reordered", "numbers")):
        assert_frame_equal(create_monitor(CONVERTERS[name](reference)).update(rows), expected)


def test_update_pattern_like_column_names_give_same_result():
    names = {"city": "^c.*$", "rooms": "*", "a": ""}
    reference, rows = (
        pl.DataFrame({names.get(each.name, each.name): each for each in generate_table(300, s)}) for s in (0, 1)
    )
    assert_frame_equal(
        create_monitor(reference).update(rows), create_monitor(generate_table(300, 0)).update(generate_table(300, 1))
    )


def test_text_binning_numeric_codes_match_categories():
    column = TextBinning("code", pl.Series(["1", "1", "2", None, "30"]))
    expected = column.find_bins(pl.Series(["2", "30", None, "1"]))
    for codes in pl.Series([2, 30, None, 1]), pl.Series([2.0, 30.0, np.nan, 1.0]):
        np.testing.assert_array_equal(column.find_bins(codes), expected)


@given(st.lists(st.floats(), min_size=1, max_size=200), st.lists(st.floats(allow_nan=False), max_size=20))
def test_numeric_binning_any_reference_preserves_order(fitting, values):
    column = NumericBinning("x", pl.Series(fitting, dtype=pl.Float64))
    bins = column.find_bins(pl.Series(sorted(values), dtype=pl.Float64))
    below = np.searchsorted(column.edges, sorted(values))
    np.testing.assert_array_equal(bins, below + (below >= column.null_bin))
    assert np.isfinite(column.surprisals).all()


@pytest.mark.parametrize(("origin", "unit"), [(1e9, 1.0), (0.0, 1e-12), (-1e200, 1e195)])
def test_update_affine_transformed_column_gives_same_result(origin, unit):
    X = np.random.default_rng(0).integers(1_000, size=(600, 2)).astype(float)
    transformed = origin + unit * X
    assert_frame_equal(
        create_monitor(transformed[:400]).update(transformed[400:]),
        create_monitor(X[:400]).update(X[400:]),
        abs_tol=0.05,
    )


def test_row_novelty_any_row_equals_surprisal_plus_mahalanobis_distance():
    reference = create_monitor(generate_table(400, 0))._reference
    novelty, bins = reference.novelty, reference.pairs.append_pair_bins(reference.encode_batch(generate_table(50, 1)))
    column_count = len(reference.columns)
    z = np.take_along_axis(novelty.normal_scores, bins[:column_count], axis=1)
    precision = novelty.axes @ np.diag(novelty.axis_precisions) @ novelty.axes.T
    distances = np.sqrt(2 * np.einsum("ir,ij,jr->r", z, precision, z)) - np.sqrt(2 * column_count)
    np.testing.assert_allclose(
        novelty.compute_scores(bins), np.take_along_axis(novelty.surprisals, bins, 1).max(axis=0) + distances
    )


def test_watched_columns_mixed_dtypes_lists_supported_ones():
    def generate_rows(first):
        ids = np.arange(first, first + 200)
        days = [datetime.date(2020, 1, 1) + datetime.timedelta(int(day)) for day in ids]
        waits = pl.duration(minutes="rooms")
        return generate_table(200, first).select(
            "a", id=ids, day=pl.Series(days), wait=waits, tags=pl.lit([1]), empty=None
        )

    with pytest.warns(ConformalWarning, match="'tags'"):
        monitor = create_monitor(generate_rows(0), ignore="id")
    assert monitor.watched_columns == ["a", "wait", "empty"]
    assert list(monitor.skipped_columns) == ["id", "day", "tags"]
    assert "watching 'a', 'wait' and 'empty'; not watching 'id', 'day' and 'tags'" in repr(monitor)
    assert not monitor.update(generate_rows(200).drop("id"))["alarm"].any()
    assert create_monitor(np.eye(10), ignore=range(8)).watched_columns == ["x8", "x9"]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (generate_table(5, 1).drop("city"), "lacks the watched columns 'city'"),
        (generate_table(5, 1).with_columns(rooms="city"), "reference. Column 'rooms' holds text"),
        (generate_table(5, 1).with_columns(city=pl.lit([1])), "reference. Column 'city' has dtype List"),
        (np.zeros((5, 3)), "3 columns, but reference had 17"),
    ],
)
def test_update_invalid_batch_raises_and_keeps_state(batch, message):
    monitor = create_monitor(generate_table(100, 0))
    before = pickle.dumps(monitor)
    with pytest.raises(ValueError, match=message):
        monitor.update(batch)
    assert pickle.dumps(monitor) == before


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"reference": np.eye(9)}, "at least 10 rows"),
        ({"reference": np.zeros((10, 5_001))}, "at most 5,000 columns"),
        ({"ignore": "town"}, "ignore names 'town'"),
        ({"reference": np.eye(10), "ignore": range(10)}, "no numeric, text or categorical column"),
    ],
)
def test_constructor_invalid_reference_raises(params, message):
    with pytest.raises(ValueError, match=message):
        create_monitor(**params)


def test_state_long_stream_has_bounded_size():
    rng = np.random.default_rng(0)

    def generate_rows(n):
        return rng.normal(size=(n, 20)).cumsum(axis=1)

    monitor, sizes = create_monitor(generate_rows(2_000)), []
    for _ in range(2):
        monitor.update(generate_rows(50_000))
        sizes.append(len(pickle.dumps(monitor)))
    assert sizes[1] == pytest.approx(sizes[0], rel=0.001)
    assert sizes[1] < 8e6  # which leaves room for the errors channel
