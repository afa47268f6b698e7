"""`evaluate` on time series and panels, and the metrics of one-sided bounds."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_pinball_loss
from sklearn.model_selection import TimeSeriesSplit, cross_val_score

from conformalize import (
    conformal_model,
    emp_coverage,
    evaluate,
    from_function,
    interval_score,
    mean_width,
    neg_interval_score,
    plots,
)
from tests.synthetic import make_regression_data

pytestmark = pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")
FIRST_DAY = np.datetime64("2026-01-01")
X, Y = make_regression_data(400)


def predict_zeros(X):
    return np.zeros(len(X))


def make_forecaster(**params):
    return conformal_model(from_function(predict_zeros), "pid", time="date", **params)


def simulate_panel(day_count=180):
    """Three series, sorted by series."""
    noise = np.random.default_rng(0).normal(size=(3, day_count)) * np.array([[1], [3], [10]])
    dates = np.tile(FIRST_DAY + np.arange(day_count), 3)
    return pl.DataFrame({"store": np.repeat(list("abc"), day_count), "date": dates, "y": noise.ravel()})


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("forecast_steps", [1, 7])
def test_evaluate_panel_sorted_by_series_matches_live_loop(forecast_steps, is_ragged):
    panel = simulate_panel()
    if is_ragged:
        panel = panel.filter((pl.col("store") != "b") | (pl.int_range(pl.len()) % 5 > 0))
    model = make_forecaster(mondrian="store")
    result = evaluate(model, panel, "y", 2, coverage=[0.5, 0.8], forecast_steps=forecast_steps)
    assert result.in_time_order

    rows = panel.sort("date", maintain_order=True).with_columns(day=(pl.col("date") - FIRST_DAY).dt.total_days())
    start = 180 - 60 // forecast_steps * forecast_steps
    model.set_params(coverage=[0.5, 0.8]).fit(rows.filter(pl.col("day") < start).drop("day"), "y")
    served = []
    for origin in range(start, 180, forecast_steps):
        batch = rows.filter(pl.col("day").is_between(origin, origin + forecast_steps - 1))
        frame = model.predict_frame(batch.drop("day", "y")).select(lower="lower_80", upper="upper_80")
        served.append(frame.with_columns(time=batch["date"], series=batch["store"], lead=batch["day"] - origin + 1))
        model.update(batch.drop("day"), "y")
    expected = pl.concat(served).drop(["lead"] if forecast_steps == 1 else [])
    actual = result.predictions.filter(fold=1, level=0.8)
    assert_frame_equal(actual.select(expected.columns), expected)
    assert actual["y"].to_list() == panel["y"].gather(actual["row"]).to_list()


def test_evaluate_forecasts_report_and_plot_leads_and_series():
    result = evaluate(make_forecaster(mondrian="store"), simulate_panel(), "y", 2, forecast_steps=7)
    for name, table in (("lead", result.by_lead), ("series", result.by_series)):
        expected = result.predictions.group_by(name).agg(emp_coverage=pl.mean("covered")).sort(name)
        assert_frame_equal(table.select(name, "emp_coverage"), expected)
    assert result.by_lead["lead"].to_list() == list(range(1, 8))
    assert result.rolling_coverage(30)["time"].is_sorted()
    *_, leads, series = result.plot(plots.detached_figure()).axes
    assert list(leads.lines[0].get_ydata()) == result.by_lead["emp_coverage"].to_list()
    assert [label.get_text() for label in series.get_yticklabels()] == list("abc")


def test_evaluate_time_series_split_counts_time_steps():
    cv = TimeSeriesSplit(2, test_size=10)
    predictions = evaluate(make_forecaster(mondrian="store"), simulate_panel(), "y", cv).predictions
    assert predictions.group_by("fold").agg(pl.len(), pl.n_unique("time")).sort("fold").rows() == [
        (0, 30, 10),
        (1, 30, 10),
    ]


def test_evaluate_overlapping_origins_test_only_forecasts_after_training():
    origins, leads = np.repeat(np.arange(200), 4), np.tile([1, 2, 3, 4], 200)
    y = np.random.default_rng(0).normal(size=204)[origins + leads]
    rows = pl.DataFrame({"date": FIRST_DAY + origins + leads, "lead": leads})
    result = evaluate(make_forecaster(horizon="lead"), rows, y, TimeSeriesSplit(2, test_size=50))
    last_training_day = 153
    assert sorted(result.predictions.filter(fold=1)["row"]) == np.flatnonzero(origins >= last_training_day).tolist()
    assert result.by_lead["lead"].to_list() == [1, 2, 3, 4]


@pytest.mark.parametrize("target_range", [None, (0, 100)])
@pytest.mark.parametrize(("side", "quantile"), [("upper", 0.8), ("lower", 0.2)])
def test_metrics_one_sided_bounds_give_pinball_loss_and_margin(side, quantile, target_range):
    model = conformal_model(Ridge(), coverage=0.8, side=side, target_range=target_range, random_state=0)
    summary = evaluate(model, X, Y, [np.split(np.arange(400), [300])]).summary
    X_test, y_test = X[300:], Y[300:]
    frame = model.fit(X[:300], Y[:300]).predict_frame(X_test)
    score = pytest.approx(mean_pinball_loss(y_test, frame[side], alpha=quantile) / 0.2)
    width = pytest.approx((frame[side] - frame["prediction"]).abs().mean())
    stated_side = None if target_range is None else side
    assert interval_score(model, X_test, y_test) == score
    assert interval_score(y_test, model.predict_interval(X_test), coverage=0.8, side=stated_side) == score
    assert mean_width(model, X_test, y_test) == width
    assert mean_width(frame, side=stated_side) == width
    assert summary.select("interval_score", "mean_width", "unbounded").row(0) == (score, width, 0)


def test_scorers_coverage_list_score_highest_level():
    several, single = (conformal_model(Ridge(), coverage=levels, random_state=0) for levels in ([0.5, 0.9], 0.9))
    for scorer in (emp_coverage, neg_interval_score):
        np.testing.assert_allclose(*(cross_val_score(model, X, Y, cv=2, scoring=scorer) for model in (several, single)))
    assert evaluate(several, X, Y, 2).summary["level"].to_list() == [0.5, 0.9]


def test_plot_fan_levels_follow_history():
    frame = conformal_model(Ridge(), coverage=[0.5, 0.9]).fit(X, Y).predict_frame(X[:5])
    ax = plots.plot_fan(frame, history=([-1, 0], [-50, 20]), ax=plots.detached_figure().add_subplot())
    for band, level in zip(ax.collections, (90, 50), strict=True):
        expected = {point for side in ("lower", "upper") for point in enumerate(frame[f"{side}_{level}"], 1)}
        assert set(map(tuple, band.get_paths()[0].vertices)) == expected
    assert ax.get_ylim()[0] < -50
    with pytest.raises(ValueError, match="repeated times"):
        plots.plot_fan(frame, x=[1, 1, 2, 2, 3])
