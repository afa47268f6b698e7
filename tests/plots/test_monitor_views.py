"""`plot_monitor` and the notebook view."""

import datetime
import io
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from matplotlib import dates
from scipy.stats import binomtest

from conformalize import ExchangeabilityMonitor, conformal_model, from_function, plots
from conformalize.monitor.view import build_coverage_series, build_incidents

MARKUP_NAME = r"<b>_$\frac$"
FIRST_DAY = datetime.date(2026, 3, 1)


def simulate_days(days, rng, row_count=150):
    """All errors are large on days 5 to 8. From day 30, one segment's errors are large, and a column is shifted."""
    day = np.repeat(days, row_count)
    segment = rng.choice([MARKUP_NAME, *"abcde"], len(day))
    scale = np.where(((day >= 5) & (day < 9)) | ((day >= 30) & (segment == MARKUP_NAME)), 4, 1)
    X = pl.DataFrame(
        {
            "date": np.datetime64(FIRST_DAY) + day,
            "segment": segment,
            MARKUP_NAME: rng.normal(size=len(day)) + 2 * (day >= 30),
        }
    )
    return X, scale * rng.normal(size=len(day))


def predict_zeros(X):
    return np.zeros(len(X))


def predict_from_last_column(X):
    return 1e-3 * X[MARKUP_NAME].to_numpy()


def make_monitor(time="date"):
    rng = np.random.default_rng(0)
    X, y = simulate_days([0], rng, 3_000)
    model = conformal_model(from_function(predict_from_last_column)).fit(X, y)
    return ExchangeabilityMonitor(model, X, by="segment", time=time, random_state=0)


@pytest.fixture(scope="module")
def monitor():
    monitor = make_monitor()
    monitor.update(*simulate_days(range(36), np.random.default_rng(1)))
    return monitor


def draw_panels(monitor):
    figure = plots.plot_monitor(monitor, figure=plots.detached_figure()).figure
    figure.savefig(io.BytesIO(), dpi=20)  # fails if a label is parsed as mathtext
    return figure.axes


def get_row_labels(ax):
    return [label.get_text().replace(r"\$", "$") for label in ax.get_yticklabels()]


def parse_tables(html):
    return {
        table.findtext("caption").partition(" (")[0]: [[td.text for td in tr] for tr in table.find("tbody")]
        for table in ElementTree.fromstring(html).iter("table")
    }


def test_build_incidents_repeated_alarms_match_loop(monitor):
    expected, open_incidents = [], {}
    for event in monitor.alarm_log.iter_rows(named=True):
        key = event["channel"], event["segment"]
        if event["event"] == "alarm":
            open_incidents[key] = event["time"]
        else:
            expected.append((*key, open_incidents.pop(key), event["time"]))
    assert expected
    assert open_incidents
    expected += [(*key, alarm, None) for key, alarm in open_incidents.items()]
    actual = build_incidents(monitor).select("channel", "segment", "alarm", "end").rows()
    assert sorted(actual, key=str) == sorted(expected, key=str)
    assert all(end is None for *_, end in actual[: len(open_incidents)])


def test_plot_monitor_with_time_shows_coverage_incidents_columns_and_segments(monitor):
    coverage, timeline, _, segments = draw_panels(monitor)
    history = monitor.coverage_history
    line, target = coverage.lines
    assert list(line.get_xdata()) == list(history["time"].to_numpy())
    assert list(line.get_ydata()) == history["coverage"].to_list()
    assert set(coverage.collections[0].get_paths()[0].vertices[:, 1]) == {*history["ci_low"], *history["ci_high"]}
    assert target.get_ydata()[0] == 0.9

    events = monitor.alarm_log.filter(pl.col("segment").is_null(), channel="coverage")
    alarm, recovery = dates.date2num(events["time"][:2])
    assert (alarm, recovery - alarm) in [(span.get_x(), span.get_width()) for span in coverage.patches]
    labels = get_row_labels(timeline)
    bars = {(labels[int(y)], start, end) for (start, y), (end, _) in timeline.collections[1].get_segments()}
    assert ("coverage", alarm, recovery) in bars
    day_30, day_35 = dates.date2num(FIRST_DAY) + np.array([30, 35])
    assert (f"column {MARKUP_NAME}", day_30, day_35) in bars
    assert get_row_labels(segments)[0] == MARKUP_NAME
    assert list(segments.collections[1].get_offsets()[:, 0]) == monitor.segment_coverage["coverage"].to_list()
    assert "undercoverage since 2026-03-3" in coverage.figure.get_suptitle()


def test_repr_html_lists_incidents_segments_and_columns_as_text(monitor):
    html = monitor._repr_html_()
    assert MARKUP_NAME not in html
    tables = parse_tables(html)
    open_incidents = [row[0] for row in tables["Incidents"] if row[3] == "open"]
    assert f"coverage: {MARKUP_NAME}" in open_incidents
    worst = monitor.segment_coverage.row(0, named=True)
    assert tables["Worst segments"][0][::2] == [MARKUP_NAME, f"{worst['coverage']:.1%}", "alarm"]
    (column,) = tables["Columns that moved"]
    assert [column[0], *column[2:]] == [MARKUP_NAME, "2026-03-31", "open"]
    _, line = ElementTree.fromstring(html).iter("polyline")
    heights = [float(point.split(",")[1]) for point in line.get("points").split()]
    assert np.corrcoef(heights, monitor.coverage_history["coverage"])[0, 1] < -0.9999


TIME_COLUMNS = {
    "none": None,
    "integer": pl.col("date").cast(pl.Int64),
    "zoned": pl.col("date").cast(pl.Datetime("ms")).dt.replace_time_zone("Asia/Tokyo"),
}


@pytest.mark.parametrize("time", TIME_COLUMNS.values(), ids=TIME_COLUMNS)
def test_views_any_time_column_render_before_and_after_alarm(time):
    monitor = make_monitor(None if time is None else "date")
    assert len(draw_panels(monitor)) == 1
    assert parse_tables(monitor._repr_html_()) == {}
    X, y = simulate_days(range(3, 8), np.random.default_rng(1))
    monitor.update(X if time is None else X.with_columns(time), y)
    assert len(draw_panels(monitor)) == 4
    assert "coverage" in [row[0] for row in parse_tables(monitor._repr_html_())["Incidents"]]


def test_build_coverage_series_many_periods_are_pooled():
    rng = np.random.default_rng(0)
    model = conformal_model(from_function(predict_zeros)).fit(np.zeros((999, 1)), rng.normal(size=999))
    monitor, y = ExchangeabilityMonitor(model, random_state=0), rng.normal(size=30_000)
    monitor.update(np.zeros((30_000, 1)), y)
    covered_counts = (np.abs(y) <= model.predict_interval(np.zeros((1, 1)))[0, 1]).reshape(150, 200).sum(axis=1)
    series = build_coverage_series(monitor)
    np.testing.assert_allclose(series["coverage"], covered_counts / 200)
    assert series.select("ci_low", "ci_high").row(0) == pytest.approx(binomtest(covered_counts[0], 200).proportion_ci())
