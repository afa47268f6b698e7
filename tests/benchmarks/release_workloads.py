"""The workloads of `release_comparison`. They use only public API, so that they run on earlier releases."""

import tempfile
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.linear_model import LinearRegression

from conformalize import ExchangeabilityMonitor, conformal_model, save
from conformalize.martingales import SleeperStayer, semi_online_p_values
from tests.benchmarks import interface_speed, online_speed, overhead, peer_speed, tracking_speed
from tests.benchmarks.interface_cases import list_cases

BATCH_SIZE = 100_000
MILLION_ROW_MODEL = conformal_model(peer_speed.LIGHTGBM, random_state=0)


def prepare_million_row_fit():
    X, y = peer_speed.generate_regression(1_000_000)
    return partial(MILLION_ROW_MODEL.fit, pl.DataFrame(X).to_pandas(), y)


def measure_file_size():
    with tempfile.TemporaryDirectory() as output_directory:
        path = Path(output_directory, "model.conformal")
        save(MILLION_ROW_MODEL, path)
        return path.stat().st_size


def prepare_martingale():
    scores = np.random.default_rng(0).normal(size=BATCH_SIZE)
    return lambda: SleeperStayer().update(semi_online_p_values(scores, 0))


def prepare_errors_monitor():
    rng = np.random.default_rng(0)
    features = [rng.normal(size=(row_count, 2)) for row_count in (4000, *[BATCH_SIZE] * 20)]
    training, *batches = [(X, X.sum(axis=1) + rng.normal(size=len(X))) for X in features]
    monitor = ExchangeabilityMonitor(conformal_model(LinearRegression(), random_state=0).fit(*training), random_state=0)
    stream = cycle(batches)
    return lambda: monitor.update(*next(stream))


def prepare_features_monitor():
    rng = np.random.default_rng(0)
    reference, *batches = [rng.normal(size=(row_count, 20)).cumsum(axis=1) for row_count in (4000, *[BATCH_SIZE] * 6)]
    monitor, stream = ExchangeabilityMonitor(reference=reference, random_state=0), cycle(batches)
    return lambda: monitor.update(next(stream))


def generate_interface_workloads(case):
    fit_model = cache(partial(interface_speed.fit_model, case))

    @cache
    def bind_interface(interface):
        container = "polars" if interface == "lazy" else interface_speed.CONTAINERS[interface]
        return interface_speed.bind_interface(case, fit_model(container), interface)

    def prepare(interface, batch_size):
        return interface_speed.bind_batch(case, bind_interface(interface), interface, batch_size)

    small_sizes = [size for size in (1, 1000) if size >= case.min_row_count]
    variants = [(interface, size) for size in small_sizes for interface in interface_speed.list_interfaces(case)]
    for interface, size in (*variants, ("pandas", BATCH_SIZE)):
        yield f"interface: {case.name}, {interface}, {size:,} row{'s' * (size > 1)}", partial(prepare, interface, size)


def generate_workloads():
    """Pairs of a name and a function that returns the function to time."""
    yield "input checks: inductive LightGBM fit, 1,000,000 pandas rows", prepare_million_row_fit
    for module in (peer_speed, overhead, online_speed, tracking_speed):
        for comparison in module.generate_comparisons():
            yield f"{module.__name__.rpartition('.')[2]}: {comparison.name}", comparison.prepare
    yield "monitor_speed: p-values and Sleeper/Stayer, 100,000 scores", prepare_martingale
    yield "monitor_speed: monitor on errors, 100,000 rows", prepare_errors_monitor
    yield "monitor_speed: monitor on 20 features, 100,000 rows", prepare_features_monitor
    for case in list_cases():
        yield from generate_interface_workloads(case)
