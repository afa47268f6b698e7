"""Interval score and coverage by lead time when a whole batch is forecast at once, beside MAPIE's ACI.

python -m tests.benchmarks.forecast_quality DATA_DIRECTORY

LightGBM gets calendar columns and lags of at least the horizon. Each batch is predicted before its labels arrive.
"""

import warnings
from contextlib import suppress
from datetime import datetime

import numpy as np
import polars as pl
from lightgbm import LGBMRegressor
from mapie.conformity_scores import AbsoluteConformityScore
from mapie.regression import TimeSeriesRegressor

from conformalize import conformal_model
from tests.benchmarks.harness import parse_data_directory, print_table

COVERAGE = 0.9
BOOSTER_PARAMS = {"verbose": -1, "n_jobs": 1, "random_state": 0}
MAPIE_SETTINGS = [(is_symmetric, step) for is_symmetric in (True, False) for step in (0.00005, 0.0005, 0.005)]
OUR_SETTINGS = {
    "pid": {"method": "pid"},
    "pid, normalized": {"method": "pid", "nonconformity": "normalized"},
    "pid, target_range": {"method": "pid", "target_range": (0, None)},
    "aci": {"method": "aci"},
}


def build_task(values, period, horizon, test_start, test_batches):
    """Training and test rows for a regular series with `period` rows a day."""
    day_lag = -(-horizon // period) * period
    lags = sorted({horizon, horizon + 1, day_lag, day_lag + period, 7 * period})
    frame = pl.DataFrame({"y": values.astype(float)}).with_row_index("step").cast({"step": pl.Int64})
    frame = frame.with_columns(
        phase=pl.col("step") % period,
        weekday=pl.col("step") // period % 7,
        lead=(pl.col("step") - test_start) % horizon + 1,
        **{f"lag_{lag}": pl.col("y").shift(lag) for lag in lags},
    ).drop("step")
    return frame[:test_start].drop_nulls(), frame[test_start : test_start + test_batches * horizon], horizon


def load_tasks(directory):
    bike = pl.read_parquet(directory / "bike_hourly.parquet")
    bike = bike.with_columns(time=pl.col("dteday").cast(pl.Datetime) + pl.duration(hours="hr"))
    bike = bike.upsample("time", every="1h").fill_null(0)  # an hour without rentals has no row
    counts, electricity = bike["cnt"].to_numpy(), pl.read_parquet(directory / "elec2.parquet")
    july, november = (bike["time"].search_sorted(datetime(*date)) for date in [(2012, 7, 1), (2011, 11, 1)])
    return {
        "bike, 24 hours, from July 2012": build_task(counts, 24, 24, july, 184),
        "bike, 72 hours, from November 2011": build_task(counts, 24, 72, november, 80),
        "NSW demand, 48 half-hours": build_task(electricity["nswdemand"].to_numpy(), 48, 48, 48 * 400, 150),
        "Victoria demand, 6 half-hours": build_task(electricity["vicdemand"].to_numpy(), 48, 6, 48 * 700, 600),
        "NSW price, 48 half-hours": build_task(electricity["nswprice"].to_numpy(), 48, 48, 48 * 400, 150),
    }


def summarize_bounds(bounds, y, horizon):
    """The interval score, the coverage, and the coverage of the worst lead."""
    distances = np.maximum(bounds[:, 0] - y, 0) + np.maximum(y - bounds[:, 1], 0)
    score = np.mean(bounds[:, 1] - bounds[:, 0] + 2 / (1 - COVERAGE) * distances)
    return score, np.mean(distances == 0), (distances == 0).reshape(-1, horizon).mean(axis=0).min()


def run_mapie(model, calibration, test, horizon, is_symmetric, step):
    mapie = TimeSeriesRegressor(model, "aci", cv="prefit", conformity_score=AbsoluteConformityScore(sym=is_symmetric))
    mapie.fit(calibration.drop("y").to_numpy(), calibration["y"].to_numpy())
    bounds = []
    for batch in test.iter_slices(horizon):
        X, y = batch.drop("y").to_numpy(), batch["y"].to_numpy()
        bounds.append(mapie.predict(X, confidence_level=COVERAGE, allow_infinite_bounds=True)[1][..., 0])
        mapie.adapt_conformal_inference(X, y, gamma=step, confidence_level=COVERAGE)
        mapie.update(X, y)
    # In MAPIE's favour: one infinite bound would make its score infinite.
    bounds = np.vstack(bounds)
    return np.where(np.isinf(bounds), bounds.clip(test["y"].min(), test["y"].max()), bounds)


class CachedPredictions(LGBMRegressor):
    """MAPIE predicts each row several times."""

    def predict(self, X):
        cache = vars(self).setdefault("_cache", {})
        if not all(row.tobytes() in cache for row in X):
            cache.update(zip((row.tobytes() for row in X), super().predict(X), strict=True))
        return np.array([cache[row.tobytes()] for row in X])


def compare_methods(name, train, test, horizon):
    y, split = test["y"].to_numpy(), len(train) * 3 // 4
    model = CachedPredictions(**BOOSTER_PARAMS).fit(train[:split].drop("y").to_numpy(), train[:split]["y"].to_numpy())
    peer_bounds = []
    for settings in MAPIE_SETTINGS:
        with suppress(ValueError):  # it raises once its level passes the largest calibration score
            peer_bounds.append(run_mapie(model, train[split:], test, horizon, *settings))
    results = {"MAPIE ACI, best of 6": min(summarize_bounds(bounds, y, horizon) for bounds in peer_bounds)}
    for label, params in OUR_SETTINGS.items():
        ours = conformal_model(LGBMRegressor(**BOOSTER_PARAMS), horizon="lead", random_state=0, **params)
        frame = ours.fit(train, "y").backtest(test, "y", batch_size=horizon)
        results[label] = summarize_bounds(frame.select("lower", "upper").to_numpy(), y, horizon)
    peer_score = next(iter(results.values()))[0]
    for label, (score, coverage, worst_coverage) in results.items():
        yield name, label, score, f"{score / peer_score:.2f}", f"{coverage:.3f}", f"{worst_coverage:.3f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tasks = load_tasks(parse_data_directory(__doc__))
    header = ["series", "method", "interval score", "over MAPIE's", "coverage", "worst lead"]
    print_table(header, (row for name, task in tasks.items() for row in compare_methods(name, *task)))
