"""The coverage channel of `ExchangeabilityMonitor`: a daily job on public data, false alarms, and the cost of segments.

python -m tests.benchmarks.coverage_replay DATA_DIRECTORY

The replay has 90 daily batches. Those of house_sales and adult are random rows, sorted by a column as exports are.
Those of bike_hourly are its last 90 days, forecast a day ahead by `pid`. In an incident, a fraction of the labels is
multiplied by 10 or flipped. `pid` is updated with the original labels, or it would end the incident itself.
"""

import copy
import time

import numpy as np
import polars as pl
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.linear_model import LinearRegression

from conformalize import conformal_model
from conformalize.monitor import ExchangeabilityMonitor
from tests.benchmarks.harness import parse_data_directory, print_table

DAY_COUNT = 90
# The days of each incident, and the fraction of corrupted labels.
INCIDENTS = {range(12, 24): 0.5, range(38, 50): 0.4, range(64, 76): 0.85}
BOOSTER_PARAMS = {"n_estimators": 50, "verbose": -1, "n_jobs": 1}
STREAM_COUNT = 2_000
STREAM_LENGTH = 5_000


def split_randomly(frame, rows_per_day, sort_column):
    frame = frame.sample(fraction=1, shuffle=True, seed=0)
    training, stream = frame[: -DAY_COUNT * rows_per_day], frame[-DAY_COUNT * rows_per_day :]
    batches = [batch.sort(sort_column) for batch in stream.iter_slices(rows_per_day)]
    return training, batches


def load_scenarios(directory):
    """Yield a name, an unfitted model, its training rows and the daily batches. The last column is the target."""
    houses = pl.read_parquet(directory / "house_sales.parquet").drop("date")
    model = conformal_model(LGBMRegressor(**BOOSTER_PARAMS), random_state=0)
    yield "house_sales", model, *split_randomly(houses, 150, "sqft_living")

    adult = pl.read_parquet(directory / "adult.parquet")
    adult = adult.with_columns(pl.col(pl.String).rank("dense").cast(pl.Int64) - 1)
    model = conformal_model(LGBMClassifier(**BOOSTER_PARAMS), random_state=0)
    yield "adult", model, *split_randomly(adult, 300, "age")

    days = pl.read_parquet(directory / "bike_hourly.parquet").partition_by("dteday", include_key=False)
    model = conformal_model(LGBMRegressor(**BOOSTER_PARAMS), method="pid", horizon=24, random_state=0)
    yield "bike_hourly", model, pl.concat(days[:-DAY_COUNT]), days[-DAY_COUNT:]


def corrupt_labels(rng, y, day, is_binary):
    fraction = sum(fraction for days, fraction in INCIDENTS.items() if day in days)
    return np.where(rng.random(len(y)) < fraction, 1 - y if is_binary else 10 * y, y)


def replay_batches(name, model, training, batches):
    """Return the day and the type of each coverage event."""
    rng = np.random.default_rng(0)
    model.fit(training[:, :-1], training[:, -1])
    monitor = ExchangeabilityMonitor(model, random_state=0)
    events = []
    for day, batch in enumerate(batches):
        X, y = batch[:, :-1], batch[:, -1].to_numpy()
        served = model.predict_frame(X)
        if name == "bike_hourly":
            model.update(X, y)
        monitor.update(X, corrupt_labels(rng, y, day, name == "adult"), prediction=served, batch_id=day)
        log = monitor.alarm_log.filter(channel="coverage")
        events += [(day, event) for event in log["event"][len(events) :]]
    return events


def summarize_replay(name, events):
    """Count days from 1, which is the first day of the incident or of the healthy period after it."""
    alarm_days = [day for day, event in events if event == "alarm"]
    recovery_days = [day for day, event in events if event == "recovery"]
    alarm_delays, recovery_delays = [], []
    for days in INCIDENTS:
        alarm_delays.append([day + 1 - days.start for day in alarm_days if day in days])
        recovery_delays.append([day + 1 - days.stop for day in recovery_days if days.start <= day < days.stop + 14])
    healthy_alarm_count = len(alarm_days) - sum(map(len, alarm_delays))
    return name, alarm_delays, recovery_delays, healthy_alarm_count


def draw_rows(rng, row_count, final_mean=0.0, final_scale=1.0):
    """The mean of the inputs and the scale of the noise move linearly to their final values."""
    X = rng.normal(size=(row_count, 2)) + np.linspace(0, final_mean, row_count)[:, None]
    return X, X.sum(axis=1) + np.linspace(1, final_scale, row_count) * rng.normal(size=row_count)


def count_false_alarms():
    """Each stream has its own 500 calibration rows, and the default `false_alarm` of 0.01."""
    rng = np.random.default_rng(0)
    scenarios = {
        "unchanged": {},
        "inputs drift by 2 sd": {"final_mean": 2},
        "errors shrink to 0.5": {"final_scale": 0.5},
    }
    model = conformal_model(LinearRegression(), random_state=0).fit(*draw_rows(rng, 100_000))
    counts = {name: {"coverage": 0, "errors": 0} for name in scenarios}
    for seed in range(STREAM_COUNT):
        model.calibrate(*draw_rows(rng, 500))
        for name, changes in scenarios.items():
            monitor = ExchangeabilityMonitor(model, random_state=seed)
            monitor.update(*draw_rows(rng, STREAM_LENGTH, **changes))
            for channel in counts[name]:
                counts[name][channel] += channel in monitor.alarms
    return [(name, STREAM_COUNT, *count.values()) for name, count in counts.items()]


def measure_segment_cost():
    """Yield the CPU time for each row, without and with 1,000 segments, as the best of 15 alternating calls."""
    rng = np.random.default_rng(0)
    X, y = draw_rows(rng, 100_000)
    frame = pl.DataFrame(X, schema=["a", "b"]).with_columns(store=rng.integers(1_000, size=len(y)))
    model = conformal_model(LinearRegression(), random_state=0).fit(frame[:10_000], y[:10_000])
    monitors = [ExchangeabilityMonitor(model, by=by, random_state=0) for by in (None, "store")]
    for monitor in monitors:
        monitor.update(frame[10_000:30_000], y[10_000:30_000])
    for row_count in (1, 200, 50_000):
        seconds = np.empty((15, 2))
        for repeat, index in np.ndindex(seconds.shape):
            monitor = copy.copy(monitors[index])
            start = time.process_time()
            monitor.update(frame[-row_count:], y[-row_count:])
            seconds[repeat, index] = time.process_time() - start
        without, with_segments = seconds.min(axis=0) / row_count * 1e6
        yield row_count, without, with_segments, with_segments / without


def main():
    scenarios = load_scenarios(parse_data_directory(__doc__))
    print_table(
        ["data", "alarm on day", "recovery on day", "alarms in healthy periods"],
        (summarize_replay(scenario[0], replay_batches(*scenario)) for scenario in scenarios),
    )
    print_table(["rows per call", "µs per row, no segments", "1,000 segments", "ratio"], measure_segment_cost())
    print_table(["scenario", "streams", "coverage alarms", "errors alarms"], count_false_alarms())


if __name__ == "__main__":
    main()
