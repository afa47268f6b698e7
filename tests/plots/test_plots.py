import io

import numpy as np
import polars as pl
import pytest
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from sklearn.linear_model import LogisticRegression, Ridge

from conformalize import ExchangeabilityMonitor, conformal_model, emp_coverage, evaluate, plots
from tests.synthetic import compute_coverage_mask, make_classification_data, make_regression_data

X, Y = make_regression_data(300)
MODEL = conformal_model(Ridge(), random_state=0).fit(X, Y)
MARKUP_NAME = r"_$\frac$"


@pytest.fixture
def ax():
    yield plots.detached_figure().add_subplot()
    pyplot.close("all")


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_plot_intervals_misses_are_marked(ax):
    open_figures = pyplot.get_fignums()
    assert plots.plot_intervals(MODEL.predict_frame(X, [0.5, 0.9]), Y, x=X[:, 0], ax=ax) is ax
    missed = ~compute_coverage_mask(MODEL.predict_interval(X), Y)
    assert sorted(map(tuple, ax.collections[-1].get_offsets())) == sorted(zip(X[missed, 0], Y[missed], strict=True))
    assert get_legend_labels(ax)[:2] == ["90% interval", "50% interval"]
    assert pyplot.get_fignums() == open_figures


def test_plot_intervals_infinite_bound_reaches_axis_limit(ax):
    days = pl.Series([19_000, 19_001]).cast(pl.Date)
    plots.plot_intervals([[-np.inf, np.inf], [0, 1]], x=days, ax=ax)
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == ax.get_ylim()


def test_plot_set_sizes_labels_split_hits_and_misses(ax):
    plots.plot_set_sizes(pl.Series([["a"], ["b"], ["a", "b"], []]), ["a"] * 4, ax=ax)
    assert [[bar.get_height() for bar in bars] for bars in ax.containers] == [[0, 0.25, 0.25], [0.25, 0.25, 0]]


@pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")
def test_plot_evaluation_panels_match_tables_and_escape_names(ax):
    models = {MARKUP_NAME: conformal_model(Ridge(), "aci"), "fixed": MODEL}
    result = evaluate(
        models, X, Y, 2, by={MARKUP_NAME: np.where(X[:, 0] > 0, MARKUP_NAME, None)}, coverage=[0.5, 0.7, 0.999]
    )
    figure = result.plot()
    figure.savefig(io.BytesIO(), dpi=20)
    comparison, _, calibration, rolling, groups = figure.axes
    assert [bars.lines[0].get_xdata()[0] for bars in comparison.containers] == result.summary["emp_coverage"].to_list()
    assert list(calibration.containers[1].lines[0].get_ydata()) == result.summary["emp_coverage"][3:].to_list()
    assert get_legend_labels(calibration) == [r"_\$\frac\$", "fixed"]
    series_key = {"model": MARKUP_NAME, "level": 0.5}
    assert (
        list(rolling.lines[0].get_ydata()) == result.rolling_coverage().filter(**series_key)["emp_coverage"].to_list()
    )
    assert (
        list(groups.containers[0].lines[0].get_xdata())
        == result.by_group.filter(**series_key)["emp_coverage"].to_list()
    )
    assert groups.get_yticklabels()[1].get_text() == "missing"


def test_plot_coverage_by_group_many_groups_shows_lowest(ax):
    result = evaluate(MODEL, X, Y + 99 * (np.arange(300) % 50 == 7), by=(np.arange(300) % 50).astype(str))
    labels = plots.plot_coverage_by_group(result, ax=ax).get_yticklabels()
    assert (len(labels), labels[0].get_text()) == (30, "7")


def test_plot_evaluation_classifier_shows_classes(ax):
    figure = evaluate(conformal_model(LogisticRegression()), *make_classification_data(200), 2).plot()
    assert [label.get_text() for label in figure.axes[2].get_yticklabels()] == ["0", "1", "2", "3"]


def test_plot_monitor_alarm_shows_change_point(ax):
    monitor = ExchangeabilityMonitor(MODEL, random_state=0)
    assert get_legend_labels(plots.plot_monitor(monitor)) == ["errors", "threshold"]
    monitor.update(X, Y + 9 * (np.arange(300) > 100))
    path, threshold, change = plots.plot_monitor(monitor, ax=ax).lines
    assert list(path.get_ydata()) == monitor.history["log10_martingale"].to_list()
    assert (threshold.get_ydata()[0], change.get_xdata()[0]) == (2, monitor.alarm.change_point)
    assert ax.collections[0].get_offsets()[0, 0] == monitor.alarm.index


def simulate_intervals(row_count):
    """Widths that vary from row to row, as those of an adaptive score do."""
    rng = np.random.default_rng(0)
    points, scales = rng.uniform(0, 10, row_count), np.exp(rng.normal(0, 0.3, row_count))
    frame = pl.DataFrame({"prediction": points, "lower": points - 1.645 * scales, "upper": points + 1.645 * scales})
    return frame, points + scales * rng.normal(size=row_count)


@pytest.mark.parametrize("row_count", [100, 1_500, 100_000])
def test_plot_intervals_many_rows_leave_band_visible(row_count, ax):
    frame, y = simulate_intervals(row_count)
    plots.plot_intervals(frame, y, x=frame["prediction"], ax=ax)
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1].astype(int)
    rng = np.random.default_rng(1)
    x = rng.uniform(1, 9, 2_000)
    columns, rows = ax.transData.transform(np.c_[x, x + rng.uniform(-1.2, 1.2, 2_000)]).astype(int).T
    is_band_color = pixels[rows, columns, 2] - pixels[rows, columns, 0] > 30
    assert is_band_color.mean() > 0.75


def test_plot_intervals_binned_band_equals_median_bounds(ax):
    frame, y = simulate_intervals(3_003)
    x = np.arange(3_003) % 3
    plots.plot_intervals(frame, y, x=x, ax=ax)
    medians = frame.group_by(pl.Series("x", x)).median()
    expected = {(row["x"], row[side]) for row in medians.iter_rows(named=True) for side in ("lower", "upper")}
    assert set(map(tuple, ax.collections[0].get_paths()[0].vertices)) == expected
    assert get_legend_labels(ax)[-1] == f"missed ({1 - emp_coverage(y, frame):.1%})"


def test_plot_intervals_periodic_rows_samples_every_phase(ax):
    hours = np.arange(48_000) % 24
    plots.plot_intervals(np.c_[hours - 1, hours + 1], hours, x=np.arange(48_000), ax=ax)
    assert set(ax.collections[-2].get_offsets()[:, 1]) == set(range(24))
