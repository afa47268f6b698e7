"""The speed of the martingales and of the monitor."""

import crepes.martingales as crepes
import numpy as np
import polars as pl
from sklearn.linear_model import LinearRegression

from conformalize import conformal_model
from conformalize.martingales import SleeperStayer, semi_online_p_values
from conformalize.monitor import ExchangeabilityMonitor
from tests.benchmarks.harness import time_call

BATCH = 100_000
LONG_STREAM = 10_000_000


def compare_with_crepes():
    scores = np.random.default_rng(0).normal(size=100_000)
    theirs = time_call(lambda: crepes.SleeperStayer().apply(crepes.semi_online_p_values(scores, seed=0)), repeats=1)
    ours = time_call(lambda: SleeperStayer().update(semi_online_p_values(scores, 0)), repeats=20, budget=60)
    return "p-values and Sleeper/Stayer, 100,000 scores", "crepes", theirs, ours, "150x"


def time_start_and_end(name, monitor, generate_batch, rows_per_second, model_seconds=0.0):
    """The fastest of five new batches, early in the stream and after 10 million rows."""

    def time_fastest_batch():
        batches = (generate_batch() for _ in range(5))
        return (
            min(time_call(lambda batch=batch: monitor.update(*batch), repeats=1) for batch in batches) - model_seconds
        )

    monitor.update(*generate_batch())  # compiles
    at_start = time_fastest_batch()
    yield f"{name}, 100,000 rows", f"{rows_per_second:,} rows a second", BATCH / rows_per_second, at_start, "1x"
    while max(monitor.n_rows.values()) < LONG_STREAM:
        monitor.update(*generate_batch())
    yield f"{name}, after 10 million rows", "the start of the stream", at_start, time_fastest_batch(), "about 1x"


def compare_segment_counts():
    rng = np.random.default_rng(0)
    X = pl.DataFrame(rng.normal(size=(BATCH, 2)))
    y = X.to_numpy().sum(axis=1) + rng.normal(size=BATCH)
    model = conformal_model(LinearRegression(), random_state=0).fit(X[:4_000], y[:4_000])
    X = X.with_columns(store=pl.Series(rng.integers(1_000, size=BATCH)).cast(pl.String))
    times = [time_call(lambda by=by: ExchangeabilityMonitor(model, by=by).update(X, y)) for by in (None, "store")]
    return "monitor with 1,000 segments, 100,000 rows", "no segments", *times, "0.5x"


def measure_rows():
    """(work, compared with, their seconds, our seconds, target)"""
    yield compare_with_crepes()
    yield compare_segment_counts()
    rng = np.random.default_rng(0)

    def generate_labeled_rows(n=BATCH):
        X = rng.normal(size=(n, 2))
        return X, X.sum(axis=1) + rng.normal(size=n)

    def generate_correlated_rows(n=BATCH):
        return (rng.normal(size=(n, 20)).cumsum(axis=1),)  # every column has a partner, which is the costly case

    model, X = (
        conformal_model(LinearRegression(), random_state=0).fit(*generate_labeled_rows(4_000)),
        generate_labeled_rows()[0],
    )
    monitor = ExchangeabilityMonitor(model, random_state=0)
    yield from time_start_and_end(
        "monitor on errors", monitor, generate_labeled_rows, 1_000_000, time_call(lambda: model.predict(X))
    )
    monitor = ExchangeabilityMonitor(reference=generate_correlated_rows(4_000)[0], random_state=0)
    yield from time_start_and_end("monitor on 20 features", monitor, generate_correlated_rows, 100_000)
