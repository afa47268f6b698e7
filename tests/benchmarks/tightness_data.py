"""Shared by the tightness benchmarks: numeric datasets, splits, and a cache of results."""

import argparse
import pickle
import time
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from threadpoolctl import threadpool_limits

from tests.benchmarks.harness import DATA_DIRECTORY_HELP

COVERAGE = 0.9
MAX_ROW_COUNT = 8000


def parse_arguments(description, datasets, splits=5, needs_data=True):
    parser = argparse.ArgumentParser(description=description)
    if needs_data:
        parser.add_argument("data", type=Path, help=DATA_DIRECTORY_HELP)
    parser.add_argument("--cache", type=Path, help="a directory that caches results; clear it when code changes")
    parser.add_argument("--splits", type=int, default=splits)
    parser.add_argument("--sets", nargs="+", default=datasets)
    return parser.parse_args()


@cache
def load_dataset(data_directory, name):
    """Every library gets the same matrix: text is one-hot encoded, dates are days, fingerprints are bits."""
    frame = pl.read_parquet(data_directory / f"{name}.parquet")
    X, y = frame[:, :-1], frame[:, -1].to_numpy()
    if "fp" in X.columns:
        return np.array([np.unpackbits(np.frombuffer(bits, np.uint8)) for bits in X["fp"]], dtype=float), y
    text_columns = [column for column, dtype in X.schema.items() if dtype == pl.String]
    return (X.to_dummies(text_columns) if text_columns else X).select(
        pl.all().to_physical().cast(pl.Float64)
    ).to_numpy(), y


def split_dataset(X, y, seed, max_row_count=MAX_ROW_COUNT, rescale=True):
    """Shuffled training and test rows, imputed and scaled to the unit range by the training rows."""
    indices = np.random.default_rng(seed).permutation(len(y))[:max_row_count]
    test_indices, train_indices = np.split(indices, [len(indices) // 4])
    if not rescale:
        return X[train_indices], y[train_indices], X[test_indices], y[test_indices]
    preprocessor = make_pipeline(SimpleImputer(), MinMaxScaler()).fit(X[train_indices])
    return (
        preprocessor.transform(X[train_indices]),
        y[train_indices],
        preprocessor.transform(X[test_indices]),
        y[test_indices],
    )


def run_setting(cache_directory, key, setting, *inputs):
    """A setting's predictions, with the CPU seconds of its fit and its prediction, on one thread.

    A setting fits and returns a function that predicts. It returns None where it does not apply.
    """
    path = cache_directory and cache_directory / ("-".join(map(str, key)).replace(" ", "_") + ".pickle")
    if path and path.exists():
        return pickle.loads(path.read_bytes())
    *fit_arguments, X_test = inputs
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        start = time.process_time()
        predict = setting(*fit_arguments)
        fit_end = time.process_time()
        output = predict and predict(X_test)
        result = None if output is None else (output, fit_end - start, time.process_time() - fit_end)
    if path:
        cache_directory.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(result))
    return result
