"""The overhead of `evaluate` and of `log_monitor`."""

import os
import tempfile
from contextlib import chdir

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import mlflow
import numpy as np
import polars as pl
from conformalize_mlflow import log_monitor
from lightgbm import LGBMRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold

from conformalize import ExchangeabilityMonitor, conformal_model, evaluate
from tests.benchmarks.comparison import Comparison


def generate_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 10))
    return pl.DataFrame(X), X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(size=row_count)


def compare_evaluation():
    (X, y), cv = generate_data(50_000), KFold(5)
    model = conformal_model(LGBMRegressor(verbose=-1), random_state=0)

    def run():
        str(evaluate(model, X, y, cv))

    def run_folds():
        for train_indices, test_indices in cv.split(X):
            model.fit(X[train_indices], y[train_indices]).predict_frame(X[test_indices])

    name = "evaluate and print: LightGBM, 50,000 rows, 5 folds"
    return Comparison(name, lambda: run, "the bare fits and predictions", lambda: run_folds, "within 10%", budget=15)


def compare_monitor_logging():
    (X, y), (X_stream, y_stream) = generate_data(5_000), generate_data(1_000_000, seed=1)
    y_stream[900_000:] += 1  # so that an alarm and its plot are logged too

    def run_monitor():
        monitor = ExchangeabilityMonitor(conformal_model(Ridge()).fit(X, y), X, random_state=0)
        monitor.update(X_stream, y_stream)
        return monitor

    def prepare():
        monitor = run_monitor()
        mlflow.set_tracking_uri(f"sqlite:///{os.path.abspath('mlflow.db')}")
        mlflow.set_experiment("benchmark")

        def log_run():
            with mlflow.start_run():
                log_monitor(monitor)

        return log_run

    name = "log_monitor: a million rows, both channels, SQLite"
    return Comparison(name, prepare, "monitoring them", lambda: run_monitor, "under 2 s")


def generate_comparisons():
    yield compare_evaluation()
    with tempfile.TemporaryDirectory() as tracking_directory, chdir(tracking_directory):
        yield compare_monitor_logging()


def measure_rows():
    return (comparison.measure() for comparison in generate_comparisons())
