"""The speed of `backtest` and of weighted prediction."""

from functools import cache, partial

import numpy as np
from mapie.regression import TimeSeriesRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge

from conformalize import conformal_model
from tests.benchmarks.comparison import Comparison
from tests.benchmarks.harness import time_call
from tests.benchmarks.online_quality import run_mapie_loop

MILLION = 1_000_000


@cache
def generate_panel(row_count, seed):
    """The first column is the index of one of 1,000 series."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.integers(1000, size=row_count), rng.normal(size=(row_count, 4))])
    return X, X[:, 1] + rng.normal(size=row_count) + np.sin(np.arange(row_count) / 500)


class ThroughputComparison(Comparison):
    """Subtracts the time of the unwrapped model, and compares the remainder with one second."""

    def measure(self):
        overhead_seconds = time_call(self.prepare(), budget=30) - time_call(self.prepare_baseline())
        return self.name, self.baseline_name, 1.0, overhead_seconds, self.target


def compare_with_mapie(ridge, method):
    calibration, stream = generate_panel(2000, 1), generate_panel(5000, 2)
    peer = TimeSeriesRegressor(ridge, method="aci", cv="prefit")
    return Comparison(
        f"{method} backtest, Ridge, 5,000 rows",
        lambda: partial(conformal_model(FrozenEstimator(ridge), method).fit(*calibration).backtest, *stream),
        "MAPIE's update loop",
        lambda: partial(run_mapie_loop, peer.fit(*calibration), *stream, step_size=0.005),
        "100x",
        repeats=20,
    )


def compare_throughput(name, model, predict_unwrapped, calibration, stream):
    return ThroughputComparison(
        f"{name}, 1 million rows, beyond the model",
        lambda: partial(model.fit(*calibration).backtest, *stream),
        "1 million rows a second",
        lambda: partial(predict_unwrapped, stream[0]),
        "1x",
    )


def compare_weighted_score_counts(ridge):
    def prepare(score_count):
        model = conformal_model(FrozenEstimator(ridge), likelihood_ratio=lambda X: np.exp(X[:, 1] / 4))
        return partial(model.fit(*generate_panel(score_count, 1)).predict_interval, generate_panel(MILLION, 2)[0])

    return Comparison(
        "weighted prediction, 1 million rows, 1 million scores",
        partial(prepare, MILLION),
        "the same with 1,000 scores",
        partial(prepare, 1000),
        "about 0.5x: log n a row",
    )


def generate_comparisons():
    ridge = Ridge().fit(*generate_panel(2000, 0))
    datasets = generate_panel(100_000, 1), generate_panel(MILLION, 2)
    for method in ("aci", "pid"):
        yield compare_with_mapie(ridge, method)
    for method in ("aci", "pid"):
        for suffix, mondrian in (("", None), (", 1,000 series", 0)):
            model = conformal_model(FrozenEstimator(ridge), method, mondrian=mondrian)
            yield compare_throughput(f"{method} backtest{suffix}", model, ridge.predict, *datasets)
    datasets = [(X[:, 1:], y > 0) for X, y in datasets]
    classifier = LogisticRegression().fit(*datasets[0])
    model = conformal_model(FrozenEstimator(classifier), "aci")
    yield compare_throughput("aci backtest, sets", model, classifier.predict_proba, *datasets)
    yield compare_weighted_score_counts(ridge)


def measure_rows():
    return (comparison.measure() for comparison in generate_comparisons())
