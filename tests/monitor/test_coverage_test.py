"""The coverage test against a brute-force oracle, and its false alarms, delays and recoveries in simulation."""

import pickle
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from scipy.stats import beta, binom

from conformalize.monitor import coverage_test
from conformalize.monitor.coverage_streams import BATCH_ODDS_RATIOS, ROW_ODDS_RATIOS, compute_start_weights
from conformalize.monitor.coverage_test import TIME_SERIES_BATCH_SIZE, CoverageTest
from tests.binomial import TAIL_PROBABILITY, assert_rate

STREAM_COUNT = 2_000


def draw_misses(rng, *periods):
    """Each period is a row count and a miss rate."""
    return np.concatenate([rng.random(row_count) < rate for row_count, rate in periods])


def draw_segments(rng, row_count, segment_count):
    return pl.DataFrame({"region": rng.integers(segment_count, size=row_count)})


def assert_false_alarms_within(alarm_count, false_alarm):
    limit = binom.isf(TAIL_PROBABILITY, STREAM_COUNT, false_alarm)
    assert binom.cdf(limit, STREAM_COUNT, 2 * false_alarm) < 0.01, "too few streams to fail at twice the level"
    assert 0 < alarm_count <= limit


def compute_oracle_capitals(losses, segments, batch_size, max_miss_rate):
    """The capital of each row's segment after its batch, as an explicit sum over start times and alternatives."""
    losses, segments = losses.reshape(-1, batch_size), segments.reshape(-1, batch_size)
    odds = (ROW_ODDS_RATIOS if batch_size == 1 else BATCH_ODDS_RATIOS) * max_miss_rate / (1 - max_miss_rate)
    rates = odds / (1 + odds)
    start_weights = compute_start_weights(0, len(losses), batch_size)
    capitals = np.zeros(losses.shape)
    for end, position in np.ndindex(losses.shape):
        is_member = segments == segments[end, position]
        products = np.ones(len(rates))
        for start in range(end, -1, -1):
            if is_member[start].any():
                mean = losses[start, is_member[start]].mean()
                products *= mean * rates / max_miss_rate + (1 - mean) * (1 - rates) / (1 - max_miss_rate)
                capitals[end, position] += start_weights[start] * is_member[start].mean() * products.mean()
    return capitals.ravel()


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("is_binary", [True, False])
def test_update_evidence_matches_oracle(batch_size, is_binary):
    rng = np.random.default_rng(0)
    losses = draw_misses(rng, (40, 0.1), (120, 0.75)) * (1.0 if is_binary else rng.uniform(0.5, 1, 160))
    segments = rng.choice(2, size=160, p=[0.7, 0.3])
    test = CoverageTest(0.9, false_alarm=1e-200, segment_columns=["region"], batch_size=batch_size)
    result = test.update(losses, pl.DataFrame({"region": segments}))

    overall = compute_oracle_capitals(losses, np.zeros(160), batch_size, 0.12) / 2
    by_segment = compute_oracle_capitals(losses, segments, batch_size, 0.12) / 2
    np.testing.assert_allclose(10**result.log10_evidence, np.maximum(np.maximum(overall, by_segment), 1), rtol=1e-9)
    expected = [overall[-1], *(by_segment[segments == value][-1] for value in dict.fromkeys(segments))]
    assert min(expected) > 1
    np.testing.assert_allclose(10 ** result.test.summarize_streams()["log10_evidence"].to_numpy(), expected, rtol=1e-9)


@pytest.mark.parametrize("batch_size", [1, 24])
def test_start_weights_sum_to_at_most_one(batch_size):
    weights = compute_start_weights(0, 2_000_000, batch_size)
    remainder = 2 * len(weights) * weights[-1]  # the integral of a t ** -1.5 tail
    assert 0.98 < weights.sum() + remainder < 1


@pytest.mark.parametrize(("target_count", "columns"), [(1, []), (3, []), (1, ["a", "b"]), (3, ["a", "b"])])
@pytest.mark.parametrize(("calibration_size", "expected"), [(None, 1.0), (500, 0.5)])
def test_budget_fractions_sum_to_betting_fraction(target_count, columns, calibration_size, expected):
    test = CoverageTest(0.9, calibration_size=calibration_size, target_count=target_count, segment_columns=columns)
    assert sum(group.budget_fraction for group in test.groups) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("calibration_size", "expected"),
    [(None, 0.12), (100_000, 0.12), (199, beta.isf(0.005, 20, 180)), (0, beta.isf(0.005, 0.1, 0.9))],
)
def test_max_miss_rate_is_larger_of_tolerance_and_beta_bound(calibration_size, expected):
    assert CoverageTest(0.9, calibration_size=calibration_size).max_miss_rate == pytest.approx(expected)


def test_update_tolerance_above_coverage_never_alarms():
    assert CoverageTest(0.5, tolerance=0.6).update(np.ones(5_000)).events == []


@pytest.mark.parametrize("segment_count", [0, 25])
def test_update_miss_rate_at_boundary_bounds_false_alarms(segment_count):
    rng = np.random.default_rng(1)
    test = CoverageTest(0.9, false_alarm=0.1, segment_columns=["region"] if segment_count else [])
    segments = draw_segments(rng, 5_000, segment_count).cast(pl.String) if segment_count else None
    results = (test.update(draw_misses(rng, (5_000, 0.12)), segments) for _ in range(STREAM_COUNT))
    assert_false_alarms_within(sum(bool(result.events) for result in results), 0.1)


def test_update_small_calibration_set_bounds_false_alarms():
    rng = np.random.default_rng(2)
    rates = rng.beta(5, 45, STREAM_COUNT)
    counts = {}
    for size in (49, None):
        test = CoverageTest(0.9, false_alarm=0.1, calibration_size=size)
        counts[size] = sum(bool(test.update(draw_misses(rng, (4_000, rate))).events) for rate in rates)
    assert_false_alarms_within(counts[49], 0.1)
    assert counts[None] > 0.1 * STREAM_COUNT


def test_update_after_recovery_bounds_false_alarms():
    rng = np.random.default_rng(3)
    result = CoverageTest(0.9, false_alarm=0.1).update(np.tile(np.r_[np.ones(20), np.zeros(80)], 3))
    assert [event.event for event in result.events] == ["alarm", "recovery"] * 3
    results = (result.test.update(draw_misses(rng, (4_000, 0.12))) for _ in range(STREAM_COUNT))
    assert_false_alarms_within(sum(bool(result.events) for result in results), 0.1)


def test_update_misses_in_runs_bounds_false_alarms_only_by_batch():
    rng = np.random.default_rng(4)
    streams = np.repeat(rng.random((STREAM_COUNT, 60)) < 0.12, TIME_SERIES_BATCH_SIZE, axis=1)
    by_batch = CoverageTest(0.9, false_alarm=0.1, batch_size=TIME_SERIES_BATCH_SIZE)
    assert_false_alarms_within(sum(bool(by_batch.update(misses).events) for misses in streams), 0.1)
    assert sum(bool(CoverageTest(0.9).update(misses).events) for misses in streams[:50]) > 45


@pytest.mark.parametrize(("rate", "max_delay", "max_recovery_delay"), [(0.2, 550, 330), (0.45, 50, 100)])
def test_update_three_incidents_logs_each_with_start_and_recovery(rate, max_delay, max_recovery_delay):
    rng = np.random.default_rng(5)
    periods = [(2_000, 0.1), (2_500, rate), (3_000, 0.1), (2_500, rate), (50_000, 0.1), (2_500, rate), (2_000, 0.1)]
    changes = np.cumsum([row_count for row_count, _ in periods[:-1]])
    logs = [CoverageTest(0.9, calibration_size=5_000).update(draw_misses(rng, *periods)).events for _ in range(100)]
    exact = [log for log in logs if [event.event for event in log] == ["alarm", "recovery"] * 3]
    assert len(exact) >= 90

    delays = np.median([[event.index for event in log] for log in exact], axis=0) - changes
    assert 0 < delays[0] <= max_delay
    assert delays[2] <= 1.3 * delays[0]
    assert delays[4] <= 1.6 * delays[0]
    assert (delays[1::2] > 0).all()
    assert (delays[1::2] <= max_recovery_delay).all()
    start_errors = np.abs([[event.start_index for event in log] for log in exact] - changes)
    assert (np.median(start_errors, axis=0) < delays / 5).all()


def test_update_incident_becomes_milder_stays_in_alarm():
    rng = np.random.default_rng(6)
    logs = [CoverageTest(0.9).update(draw_misses(rng, (500, 0.9), (5_000, 0.3))).events for _ in range(100)]
    assert sum(len(log) == 1 for log in logs) >= 95


def test_update_events_report_rows_since_start():
    misses = draw_misses(np.random.default_rng(7), (1_000, 0.1), (300, 0.5), (1_000, 0.1))
    result = CoverageTest(0.9).update(misses, times=np.arange(len(misses)) * 10)
    alarm, recovery = result.events
    for event in result.events:
        rows = misses[event.start_index : event.index + 1]
        assert (event.row_count, event.coverage) == (len(rows), pytest.approx(1 - rows.mean()))
        assert (event.time, event.start_time) == (10 * event.index, 10 * event.start_index)
    assert alarm.index == np.argmax(result.log10_evidence >= result.test.log10_threshold)
    assert alarm.log10_evidence == pytest.approx(result.log10_evidence[alarm.index])
    np.testing.assert_array_equal(np.flatnonzero(result.in_alarm), np.arange(alarm.index, recovery.index))
    assert not result.test.in_alarm


def test_update_batch_mode_detects_incident_and_recovery():
    rng = np.random.default_rng(8)
    test = CoverageTest(0.9, batch_size=24)
    start_times = []
    for _ in range(20):
        misses = draw_misses(rng, (20 * 100, 0.1), (15 * 100, 0.7), (15 * 100, 0.1))
        alarm, recovery = test.update(misses, times=np.repeat(np.arange(50), 100)).events
        assert 23 <= alarm.time <= 26
        start_times.append(alarm.start_time)
        assert 36 <= recovery.time <= 41
        assert alarm.index % 100 == recovery.index % 100 == 99
    assert np.median(start_times) == 20


@pytest.mark.parametrize("is_mondrian", [False, True])
def test_update_one_broken_segment_names_only_that_segment(is_mondrian):
    rng = np.random.default_rng(9)
    sizes = {"region": {str(value): 99 for value in range(25)}} if is_mondrian else None
    test = CoverageTest(0.9, calibration_size=2_499, segment_columns=["region"], segment_sizes=sizes)
    segments = draw_segments(rng, 20_000, 25)
    codes = segments["region"].to_numpy()
    is_broken = (codes == 7) & (np.arange(20_000) >= 10_000)
    false_count = 0
    for _ in range(100):
        rates = rng.beta(10, 90, 25)[codes] if is_mondrian else rng.beta(250, 2_250)
        events = test.update(rng.random(20_000) < np.where(is_broken, 0.55, rates), segments).events
        named = {event.value for event in events if event.column == "region"}
        assert "7" in named
        false_count += len(named) > 1
    assert_rate(false_count, 100, 0, 0.01)


def test_update_separately_calibrated_segments_get_own_beta_bounds():
    sizes = {"region": {"small": 19, None: 199}}
    test = CoverageTest(0.9, calibration_size=999, segment_columns=["region"], segment_sizes=sizes)
    test = test.update(np.zeros(3), pl.DataFrame({"region": ["new", "small", None]})).test
    overall = beta.isf(0.0025, 100, 900)
    expected = [overall, overall, beta.isf(0.00125, 2, 18), beta.isf(0.00125, 20, 180)]
    np.testing.assert_allclose(test.summarize_streams()["max_miss_rate"], expected)


def test_update_second_target_broken_names_that_target():
    rng = np.random.default_rng(10)
    misses = np.column_stack([draw_misses(rng, (500, 0.1), (500, rate)) for rate in (0.1, 0.4, 0.1)])
    events = CoverageTest(0.9, target_count=3).update(misses).events
    assert events[0].target == 1
    assert {event.target for event in events} <= {1, None}


def create_segmented_stream(row_count):
    rng = np.random.default_rng(11)
    regions = rng.choice(np.array(["north", None, "", "null"]), row_count)
    regions[row_count // 2 :: 3] = "late"
    is_broken = (np.arange(row_count) // (row_count // 4) == 2) & (regions != "north")
    losses = rng.random((row_count, 2)) < np.where(is_broken, 0.8, 0.05)[:, None]
    return losses, pl.DataFrame({"region": regions.tolist(), "flag": rng.random(row_count) < 0.5})


@pytest.mark.parametrize("batch_size", [1, 24])
def test_update_any_division_into_calls_gives_same_result(batch_size):
    row_count = coverage_test.MIN_ROWS_FOR_ENUM
    losses, segments = create_segmented_stream(row_count)
    test = CoverageTest(0.9, target_count=2, segment_columns=["region", "flag"], batch_size=batch_size)
    expected = test.update(losses, segments)
    assert {event.value for event in expected.events if event.column == "region"} == {None, "", "null", "late"}

    cuts = np.r_[0, 0, 1, 2, np.sort(np.random.default_rng(0).integers(2, row_count, 300)), row_count]
    results = []
    for start, end in pairwise(cuts):
        results.append(test.update(losses[start:end], segments[start:end]))
        test = results[-1].test
    assert [event for result in results for event in result.events] == expected.events
    assert test.summarize_streams().equals(expected.test.summarize_streams())
    np.testing.assert_array_equal(np.concatenate([result.in_alarm for result in results]), expected.in_alarm)
    if batch_size == 1:
        evidence = np.concatenate([result.log10_evidence for result in results])
        np.testing.assert_array_equal(evidence, expected.log10_evidence)


def test_update_long_batch_maps_known_new_and_null_segments():
    losses, segments = create_segmented_stream(2 * coverage_test.MIN_ROWS_FOR_ENUM)
    test = CoverageTest(0.9, target_count=2, segment_columns=["region"]).update(losses[:100], segments[:100]).test
    summary = test.update(losses[100:], segments[100:]).test.summarize_streams().filter(column="region", target=0)
    assert dict(summary.select("value", "row_count").rows()) == dict(segments["region"].value_counts().rows())


def test_update_and_recalibrate_leave_instance_unchanged():
    losses, segments = create_segmented_stream(2_000)
    test = CoverageTest(0.9, target_count=2, segment_columns=["region"], batch_size=24)
    test = test.update(losses[:500], segments[:500]).test
    before = pickle.dumps(test)
    test.update(losses[500:], segments[500:])
    test.recalibrate(50)
    assert pickle.dumps(test) == before


def test_update_long_stream_keeps_state_size():
    rng = np.random.default_rng(12)
    short = CoverageTest(0.9).update(draw_misses(rng, (70_000, 0.1))).test
    long = short.update(draw_misses(rng, (300_000, 0.0), (300_000, 1.0))).test
    assert len(pickle.dumps(long)) == len(pickle.dumps(short))
    assert 2 <= long.summarize_streams()["log10_evidence"].item() < 3  # no overflow in a long incident


def test_recalibrate_keeps_open_incident_until_recovery():
    rng = np.random.default_rng(13)
    test = CoverageTest(0.9, calibration_size=5_000).update(draw_misses(rng, (300, 0.6))).test.recalibrate(199)
    assert test.in_alarm
    assert test.max_miss_rate == pytest.approx(beta.isf(0.005, 20, 180))
    assert [event.event for event in test.update(draw_misses(rng, (500, 0.1))).events] == ["recovery"]


@pytest.mark.parametrize(
    ("periods", "expected", "max_width"),
    [
        ([(2_000, 0.1)], 0.9, 0.06),
        ([(2_000, 0.1), (150, 0.6)], 0.4, 0.18),
        ([(1_000, 0.6), (250, 0.1)], 0.9, 0.09),
    ],
)
def test_estimate_coverage_interval_contains_present_coverage(periods, expected, max_width):
    rng = np.random.default_rng(14)
    estimates = [CoverageTest(0.9).update(draw_misses(rng, *periods)).test.estimate_coverage() for _ in range(400)]
    _, low, high = np.transpose(estimates)
    assert_rate(np.sum((low <= expected) & (expected <= high)), 400, 0.95, 0.97)
    assert np.median(high - low) < max_width


def test_estimate_coverage_misses_in_runs_widens_interval():
    rng = np.random.default_rng(15)
    test = CoverageTest(0.9, batch_size=24)
    streams = rng.random((400, 100, 24)) < rng.beta(0.5, 4.5, (400, 100, 1))
    _, low, high = np.transpose([test.update(misses.ravel()).test.estimate_coverage() for misses in streams])
    assert_rate(np.sum((low <= 0.9) & (high >= 0.9)), 400, 0.9, 0.97)  # 0.7 without the overdispersion


def test_estimate_coverage_no_rows_returns_none():
    assert CoverageTest(0.9).update(np.empty(0)).test.estimate_coverage() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"losses": [0, np.nan]}, r"losses must be in \[0, 1\], got nan"),
        ({"losses": [0, 1.5]}, r"losses must be in \[0, 1\], got 1.5"),
        ({"losses": np.zeros((2, 2))}, r"losses must have shape \(rows, 1\)"),
        ({"segments": None}, "segments must have the column 'region'"),
        ({"segments": pl.DataFrame({"region": [1]})}, "with 2 rows"),
        ({"times": np.zeros(3)}, "times must have one value for each of the 2 rows, got 3"),
    ],
)
def test_update_invalid_argument_raises(arguments, message):
    valid = {"losses": np.zeros(2), "segments": pl.DataFrame({"region": [1, 2]})}
    with pytest.raises(ValueError, match=message):
        CoverageTest(0.9, segment_columns=["region"]).update(**valid | arguments)


def test_update_too_many_segments_raises():
    row_count = coverage_test.MAX_SEGMENTS + 1
    with pytest.raises(ValueError, match="by column 'id' must have at most 100,000 distinct values"):
        CoverageTest(0.9, segment_columns=["id"]).update(np.zeros(row_count), pl.DataFrame({"id": range(row_count)}))
