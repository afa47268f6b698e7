"""Alarms on public data: in its published order, where it changes, and shuffled, where it cannot.

python -m tests.benchmarks.monitor_real_data DATA_DIRECTORY
"""

import copy

import numpy as np
import polars as pl
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import RandomForestRegressor

from conformalize import conformal_model
from conformalize.martingales import default_martingale, semi_online_p_values
from conformalize.monitor import ExchangeabilityMonitor
from tests.benchmarks.harness import parse_data_directory, print_table
from tests.benchmarks.monitor_peers import build_peer_pairs

CREPES_DEFAULTS = ["crepes jumper", "crepes step jumper", "crepes stayer", "crepes drifter", "crepes composite"]
CLASSIFIED = {"usps", "elec2", "adult"}
SHUFFLES = {"usps": 20, "elec2": 100, "house_sales": 100, "adult": 40, "diamonds": 40}


def read_dataset(data_directory, name):
    return pl.read_parquet(data_directory / f"{name}.parquet")


def iter_ordered_regressions(data_directory):
    houses = read_dataset(data_directory, "house_sales").sort("date", maintain_order=True)
    yield "house sales by date", houses.drop("date", "price").to_numpy(), houses["price"].to_numpy(), 10_000
    molecules = read_dataset(data_directory, "lipophilicity").sort(
        pl.col("CMPD_CHEMBLID").str.strip_prefix("CHEMBL").cast(int)
    )
    bits = np.array([np.unpackbits(np.frombuffer(packed, np.uint8)) for packed in molecules["fp"]])
    yield "lipophilicity by id", bits, molecules["exp"].to_numpy(), 2_000


def compare_with_crepes(data_directory):
    """Signed residuals of a random forest, and an empty history. Medians over 3 forests and 11 draws for each."""
    martingales = {"default": default_martingale(), **{name: build_peer_pairs()[name][1] for name in CREPES_DEFAULTS}}
    for name, X, y, training_count in iter_ordered_regressions(data_directory):
        alarms = []
        for forest in range(3):
            model = RandomForestRegressor(random_state=forest).fit(X[:training_count], y[:training_count])
            residuals = y[training_count:] - model.predict(X[training_count:])
            for seed in range(11):
                p_values = semi_online_p_values(residuals, 11 * forest + seed)
                paths = [copy.deepcopy(martingale).update(p_values) for martingale in martingales.values()]
                alarms.append([np.argmax(np.r_[path, np.inf] >= 2) for path in paths])
        medians = np.median(alarms, axis=0)
        yield name, *medians.astype(int), f"{medians[0] / medians[1:].min():.2f}"


def run_monitor(name, frame, training_count, seed):
    X, y = frame[:, :-1], frame[:, -1]
    booster_class = LGBMClassifier if name in CLASSIFIED else LGBMRegressor
    booster = booster_class(n_estimators=10, num_leaves=8, max_bin=15, verbose=-1)
    model = conformal_model(booster, random_state=seed).fit(X[:training_count], y[:training_count])
    monitor = ExchangeabilityMonitor(model, reference=X[:training_count], ordered=True, random_state=seed)
    monitor.update(X[training_count:], y[training_count:])
    return monitor


def run_in_published_order(data_directory):
    for name, training_count in ("usps", 7_291), ("elec2", 10_000):
        monitor = run_monitor(name, read_dataset(data_directory, name), training_count, 0)
        rows = [
            monitor.alarms[channel].index if channel in monitor.alarms else "none" for channel in ("errors", "features")
        ]
        yield name, training_count, *rows, f"{monitor.coverage:.3f}", monitor.alarm.findings if monitor.alarm else ""


def run_shuffled(data_directory):
    for name, shuffle_count in SHUFFLES.items():
        frame = read_dataset(data_directory, name)
        samples = (frame.sample(4_000, shuffle=True, seed=seed) for seed in range(shuffle_count))
        yield (
            name,
            shuffle_count,
            sum(run_monitor(name, rows, 1_000, seed).alarm is not None for seed, rows in enumerate(samples)),
        )


if __name__ == "__main__":
    data_directory = parse_data_directory(__doc__)
    print_table(["stream", "default", *CREPES_DEFAULTS, "default over the best"], compare_with_crepes(data_directory))
    print_table(
        ["stream", "training rows", "errors", "features", "coverage", "findings"],
        run_in_published_order(data_directory),
    )
    print_table(["shuffled", "streams of 3,000 rows", "false alarms"], run_shuffled(data_directory))
