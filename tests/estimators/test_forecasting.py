"""Batches, lead times, nested levels and panels in the online methods."""

import copy
import pickle
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.signal import lfilter
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from conformalize import conformal_model, from_function, load, save
from conformalize.data.paged_array import PagedArray
from tests.binomial import assert_rate

pytestmark = pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")


def predict_zeros(X):
    return np.zeros(len(X))


def fit_on_errors(rows, method="pid", **params):
    return conformal_model(from_function(predict_zeros), method, **params).fit(rows, "y")


def build_hourly_rows(y, series_count=1):
    """Series are interleaved, in time order."""
    step = np.arange(len(y)) // series_count
    times = pl.Series(np.datetime64("2024-01-01T00", "us") + step.astype("m8[h]"))
    return pl.DataFrame({"time": times, "lead": step % 24 + 1, "shop": np.arange(len(y)) % series_count, "y": y})


def draw_autoregressive(row_count, seed=0, correlation=0.8):
    return lfilter([1], [1, -correlation], np.random.default_rng(seed).normal(size=row_count))


def run_live(model, rows, batch_size):
    model, frames = copy.copy(model), []
    for batch in rows.iter_slices(batch_size):
        frames.append(model.predict_frame(batch))
        model.update(batch, "y")
    return pl.concat(frames)


def is_covered(frame, rows, suffix=""):
    return ((frame[f"lower{suffix}"] <= rows["y"]) & (rows["y"] <= frame[f"upper{suffix}"])).to_numpy()


@pytest.mark.parametrize("method", ["aci", "pid"])
@pytest.mark.parametrize("batch_size", [1, 7, 24, 168])
@pytest.mark.parametrize("params", [{}, {"time": "time"}], ids=["plain", "time"])
def test_backtest_any_batch_size_covers_the_target(method, batch_size, params):
    rows = build_hourly_rows(draw_autoregressive(1000 + 8400))
    frame = fit_on_errors(rows[:1000], method, **params).backtest(rows[1000:], "y", batch_size=batch_size)
    assert 0.88 <= is_covered(frame, rows[1000:]).mean() <= 0.92


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"time": "time"},
        {"horizon": "lead"},
        {"horizon": "lead", "time": "time", "mondrian": "shop"},
        {"mondrian": "shop", "coverage": [0.5, 0.9]},
        {"mondrian": "shop", "time": "time", "side": "upper"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("method", "batch_size"), [("pid", 48), ("aci", 13), ("enbpi", 48)])
def test_backtest_batch_size_equals_live_loop(method, batch_size, params):
    rows = build_hourly_rows(draw_autoregressive(900), 2 if "mondrian" in params else 1)
    rows = rows.with_columns(shop=pl.when(pl.int_range(900) > 700).then(pl.col("shop") * 5).otherwise("shop"))
    if "time" not in params:
        rows = rows.drop("time")
    model = conformal_model(Ridge(), method, n_resamples=4, random_state=0, **params).fit(rows[:480], "y")
    state = pickle.dumps(model.state_.calibration.trackers)
    assert_frame_equal(
        model.backtest(rows[480:], "y", batch_size), run_live(model, rows[480:], batch_size), rel_tol=1e-9
    )
    assert pickle.dumps(model.state_.calibration.trackers) == state


@pytest.mark.parametrize("params", [{}, {"mondrian": "shop"}], ids=["single", "panel"])
def test_integer_horizon_batch_of_that_size_equals_backtest(params):
    rows = build_hourly_rows(draw_autoregressive(960))
    model = fit_on_errors(rows[:480], horizon=24, **params)
    assert_frame_equal(run_live(model, rows[480:], 24), model.backtest(rows[480:], "y"), check_exact=True)


@pytest.mark.parametrize("method", ["aci", "pid"])
@pytest.mark.parametrize("params", [{"horizon": "lead"}, {"time": "time"}], ids=["column", "time"])
def test_leads_daily_cycle_in_errors_cover_every_lead(method, params):
    phase = np.arange(24 * 440) * 2 * np.pi / 24
    noise = np.random.default_rng(0).normal(size=len(phase))
    rows = build_hourly_rows(np.sin(phase) + np.exp(1.5 * np.cos(phase)) * noise)
    model = fit_on_errors(rows[: 24 * 40], method, **params)
    frame = model.backtest(rows[24 * 40 :], "y", batch_size=24)
    coverage = is_covered(frame, rows[24 * 40 :]).reshape(-1, 24).mean(axis=0)
    assert 0.87 < coverage.min() <= coverage.max() < 0.95
    assert "each lead time" in model.guarantee_


def test_integer_horizon_daily_cycle_in_mean_covers_every_hour():
    hours = np.arange(24 * 240)
    rows = build_hourly_rows(3 * np.sin(hours * 2 * np.pi / 24) + np.random.default_rng(0).normal(size=len(hours)))
    frame = run_live(fit_on_errors(rows[:960], horizon=24), rows[960:], 24)
    assert is_covered(frame, rows[960:]).reshape(-1, 24).mean(axis=0).min() > 0.8


def build_overlapping_forecasts(day_count, lead_count):
    """The errors of a persistence forecast of a random walk, from every day and for every lead."""
    walk = np.random.default_rng(0).normal(size=day_count + lead_count).cumsum()
    origin, lead = np.divmod(np.arange(day_count * lead_count), lead_count)
    day = origin + lead + 1
    return pl.DataFrame({"origin": origin, "lead": lead + 1, "day": day, "y": walk[day] - walk[origin]})


@pytest.mark.parametrize("dtype", ["steps", "duration"])
def test_overlapping_origins_judge_the_served_bounds(dtype):
    rows = build_overlapping_forecasts(260, 5)
    known, later = rows.filter(pl.col("day") <= 200).sort("day"), rows.filter(pl.col("day") > 200)

    def convert(frame):
        if dtype == "steps":
            return frame
        return frame.with_columns(day=pl.col("day").cast(pl.Date), lead=pl.duration(days="lead"))

    fitted = fit_on_errors(convert(known), horizon="lead", time="day")
    model, served = copy.copy(fitted), []
    for today in range(200, 255):
        served.append(model.predict_frame(convert(later.filter(origin=today))))
        model.update(convert(later.filter(day=today + 1).sort("lead")), "y")
    by_day = later.sort("day", "lead")
    replayed = pl.concat([by_day, fitted.backtest(convert(by_day), "y", batch_size=5)], how="horizontal")
    replayed = replayed.filter(pl.col("origin").is_between(200, 254)).sort("origin", "lead")
    assert_frame_equal(replayed.select("prediction", "lower", "upper"), pl.concat(served), check_exact=True)


def test_overlapping_origins_cover_every_lead_with_growing_width():
    rows = build_overlapping_forecasts(2300, 7).sort("day", "lead")
    model, test = fit_on_errors(rows[:2100], horizon="lead", time="day"), rows[2100:]
    frame = model.backtest(test, "y", batch_size=7)
    summary = test.with_columns(hit=is_covered(frame, test), width=frame["upper"] - frame["lower"])
    summary = summary.group_by("lead").agg(pl.mean("hit", "width")).sort("lead")
    assert summary["hit"].is_between(0.885, 0.915).all()
    np.testing.assert_allclose(summary["width"], 3.29 * np.sqrt(np.arange(1, 8)), rtol=0.25)


@pytest.mark.parametrize("method", ["aci", "pid", "enbpi"])
@pytest.mark.parametrize("params", [{}, {"horizon": "lead"}], ids=["single", "leads"])
def test_level_list_tracks_each_level_and_nests(method, params):
    rows, levels = build_hourly_rows(draw_autoregressive(24 * 400)).drop("time"), [0.8, 0.5, 0.95]
    model = conformal_model(Ridge(), method, coverage=levels, n_resamples=4, random_state=0, **params)
    frame = model.fit(rows[:2400], "y").backtest(rows[2400:], "y", batch_size=24)
    for level in levels:
        assert is_covered(frame, rows[2400:], f"_{level * 100:.0f}").mean() == pytest.approx(level, abs=0.02)
    ordered = frame.select("lower_95", "lower_80", "lower_50", "upper_50", "upper_80", "upper_95").to_numpy()
    assert (np.diff(ordered, axis=1) >= 0).all()
    assert model.predict_interval(rows[:3]).shape == (3, 2, 3)
    np.testing.assert_array_equal(model.predict_interval(rows[:3], 0.5), model.predict_interval(rows[:3])[..., 1])
    with pytest.raises(ValueError, match="List every level"):
        model.predict_interval(rows[:3], 0.9)


def build_panel(series_count, day_count, seed=0):
    """The series' scales span four orders of magnitude."""
    day, shop = np.divmod(np.arange(series_count * day_count), series_count)
    scale = 10 ** (shop * 0.618 % 1 * 4)
    return pl.DataFrame({"day": day, "shop": shop, "y": scale * np.random.default_rng(seed).normal(size=len(day))})


@pytest.mark.parametrize("method", ["aci", "pid"])
def test_panel_new_series_is_finite_at_once_and_covered_in_the_long_run(method):
    rows = build_panel(120, 405)
    model = fit_on_errors(rows.filter(pl.col("day") < 5, pl.col("shop") < 60), method, mondrian="shop", time="day")
    test = rows.filter(pl.col("day") >= 5)
    frame = model.backtest(test, "y", batch_size=120)
    assert np.isfinite(frame.to_numpy()).all()
    hits = is_covered(frame, test).reshape(-1, 120)
    assert_rate(hits[:20, 60:].sum(), 1200, 0.88, 0.94)
    assert 0.875 < hits.mean(axis=0).min() <= hits.mean(axis=0).max() < 0.925
    relative_widths = ((frame["upper"] - frame["lower"]) / 10 ** (test["shop"] * 0.618 % 1 * 4)).to_numpy()
    assert np.median(relative_widths[120 * 20 :]) == pytest.approx(3.29, rel=0.12)


@pytest.mark.parametrize("method", ["aci", "pid"])
def test_panel_adversarial_series_stays_within_the_miss_bound(method):
    model, miss_count = fit_on_errors(build_panel(20, 30), method, mondrian="shop", nonconformity="absolute"), 0
    row = build_panel(1, 1).with_columns(shop=pl.lit(99, pl.Int64))
    for _ in range(300):
        upper = model.predict_interval(row)[0, 1]
        miss_count += np.isfinite(upper)
        model.update(row.with_columns(y=pl.lit(upper * (1 + 1e-9) if np.isfinite(upper) else 1.0)), "y")
    assert 30 < miss_count <= 30 + 53 + 2 * np.sqrt(300)


def test_panel_update_shares_untouched_pages_and_survives_saving(tmp_path):
    rows = build_panel(5000, 5)
    model = fit_on_errors(rows[:20_000], mondrian="shop")
    old_pages = model.state_.calibration.trackers[0][0].records.pages
    new_pages = model.update(rows[-1:].with_columns(shop=-1), "y").state_.calibration.trackers[0][0].records.pages
    assert sum(old is not new for old, new in zip(old_pages, new_pages, strict=True)) == 1 < len(old_pages)
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model", trusted=[predict_zeros])
    assert_frame_equal(loaded.backtest(rows[20_000:], "y"), model.backtest(rows[20_000:], "y"), check_exact=True)


def test_paged_array_random_writes_equal_a_dense_array():
    generator, paged, dense = np.random.default_rng(0), PagedArray.create((2, 2000)), np.zeros((50, 2, 2000))
    for size in (1, 3, 50, 20):
        rows = np.sort(generator.choice(50, size, replace=False))
        previous, previous_dense = paged, dense.copy()
        dense[rows] = generator.normal(size=(size, 2, 2000))
        paged = paged.replace_rows(rows, dense[rows])
        np.testing.assert_array_equal(paged.take_rows(np.arange(50)), dense)
        np.testing.assert_array_equal(previous.take_rows(np.arange(50)), previous_dense)
    np.testing.assert_array_equal(paged.pad_rows(3).take_rows(np.arange(50)), np.pad(dense, [(0, 0), (0, 1), (0, 0)]))


@pytest.mark.parametrize("method", ["aci", "pid"])
def test_fit_trend_trains_on_the_newest_rows(method):
    X = np.arange(400.0)[:, None]
    model = conformal_model(DecisionTreeRegressor(), method).fit(X, X[:, 0])
    assert model.predict([[400.0]]) == 399
    assert model.n_calibration_ == 100
    with pytest.raises(ValueError, match="were given to fit"):
        model.calibrate(X[300:], X[300:, 0])


@pytest.mark.parametrize("regressor", [Ridge(), make_pipeline(StandardScaler(), Ridge())], ids=["bare", "pipeline"])
@pytest.mark.parametrize("container", ["polars", "pandas"])
def test_fit_datetime_time_column_is_not_given_to_a_numeric_model(regressor, container):
    rows = build_hourly_rows(draw_autoregressive(300))
    expected = conformal_model(regressor, "pid").fit(rows[:200].drop("time"), "y").predict(rows[200:])
    rows = rows.to_pandas() if container == "pandas" else rows
    model = conformal_model(regressor, "pid", time="time").fit(rows[:200], "y")
    np.testing.assert_allclose(model.backtest(rows[200:], "y")["prediction"], expected)


@pytest.mark.parametrize(
    ("lead", "message"),
    [
        (pl.lit(None, pl.Int64), "horizon column 'lead' is missing in row 0"),
        (pl.lit(-1), "horizon column 'lead' is negative"),
        (pl.lit("soon"), "horizon column 'lead' holds text"),
        (pl.int_range(2000), "2,000 distinct lead times"),
    ],
)
def test_fit_invalid_lead_column_raises(lead, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_on_errors(build_hourly_rows(np.arange(2000.0)).with_columns(lead=lead), horizon="lead")


def test_predict_with_time_column_depends_on_the_row_alone():
    rows = build_hourly_rows(draw_autoregressive(24 * 60))
    model = fit_on_errors(rows[:480], time="time")
    for batch in rows[480:-24].iter_slices(24):
        model.update(batch, "y")
    bounds = model.predict_interval(rows[-24:])
    np.testing.assert_array_equal(bounds, np.vstack([model.predict_interval(row) for row in rows[-24:].iter_slices(1)]))
    assert np.diff(bounds[0]) < 0.85 * np.diff(bounds[12:]).mean()  # the first lead is the most predictable
    distant = rows[-1:].with_columns(time=datetime(2024, 1, 1) + timedelta(days=900))
    np.testing.assert_array_equal(model.predict_interval(distant), bounds[-1:])
