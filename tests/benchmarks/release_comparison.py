"""The speed benchmark's workloads on this checkout and on another, as time ratios from one run.

python -m tests.benchmarks.release_comparison OTHER_CHECKOUT [--filter REGEX]

Each checkout runs in one worker process, on this checkout's workloads. The workers alternate, and each time is a
minimum. The largest batch of the interface table has 100,000 rows, and the monitor's stream starts empty.
"""

import argparse
import multiprocessing
import os
import re
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

from tests.benchmarks.harness import print_table

MAX_RATIO = 1.10
MIN_SAMPLE_SECONDS = 0.005  # shorter calls are repeated within a sample
ROW_SECONDS = 0.08
MIN_ROUNDS = 2
SINGLE_ROUND_SECONDS = 2  # a longer call is repeated only if it exceeds MAX_RATIO
RETRY_FACTOR = 3


class Worker:
    """The state of a worker process. It imports conformalize after the checkout is on the path."""

    @classmethod
    def start(cls, checkout, name_pattern, use_cpu_time):
        sys.path[:0] = [str(checkout), str(checkout / "integrations")]
        for name in ("conformalize", "conformalize_mlflow", "conformalize_polars"):
            if not Path(path := import_module(name).__file__).is_relative_to(checkout):
                raise ImportError(f"{name} must come from {checkout}, got {path}.")
        del sys.path[:2]  # the workloads come from this checkout
        warnings.simplefilter("ignore")
        cls.module = import_module("tests.benchmarks.release_workloads")
        cls.workloads = (item for item in cls.module.generate_workloads() if re.search(name_pattern, item[0]))
        cls.read_clock = time.process_time if use_cpu_time else time.perf_counter

    @classmethod
    def prepare_next_workload(cls):
        """Returns the workload's name, or None after the last."""
        cls.function = None  # releases the previous workload's data
        for name, prepare in cls.workloads:
            cls.function = prepare()
            return name
        return None

    @classmethod
    def time_sample(cls):
        durations = []
        while sum(durations) < MIN_SAMPLE_SECONDS:
            start = cls.read_clock()
            cls.function()
            durations.append(cls.read_clock() - start)
        return min(durations)

    @classmethod
    def measure_file_size(cls):
        return cls.module.measure_file_size()


def call_concurrently(pools, function):
    return [future.result() for future in [pool.submit(function) for pool in pools]]


def time_workload(pools):
    """The minimum seconds in each pool. Both are sampled for longer while the ratio exceeds MAX_RATIO."""
    minimums, round_count, start = [float("inf")] * 2, 0, time.perf_counter()
    while True:
        for index in (round_count % 2, 1 - round_count % 2):
            minimums[index] = min(minimums[index], pools[index].submit(Worker.time_sample).result())
        round_count += 1
        factor = RETRY_FACTOR if minimums[1] > MAX_RATIO * minimums[0] else 1
        min_rounds = 1 if min(minimums) > SINGLE_ROUND_SECONDS else MIN_ROUNDS
        if round_count >= factor * min_rounds and time.perf_counter() - start >= factor * ROW_SECONDS:
            return minimums


def measure_workloads(pools, ratios):
    while name := call_concurrently(pools, Worker.prepare_next_workload)[0]:
        other_seconds, current_seconds = time_workload(pools)
        ratios[name] = current_seconds / other_seconds
        yield name, other_seconds, current_seconds, f"{ratios[name]:.2f}" + " SLOWER" * (ratios[name] > MAX_RATIO)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="the root directory of the other checkout")
    parser.add_argument("--filter", default="", help="a regular expression that selects workloads by name")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a machine under load")
    options = parser.parse_args()
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    context, ratios = multiprocessing.get_context("spawn"), {}
    other_pool, current_pool = pools = [
        ProcessPoolExecutor(1, context, Worker.start, (checkout.resolve(), options.filter, options.cpu_time))
        for checkout in (options.checkout, Path(__file__).parents[2])
    ]
    with other_pool, current_pool:
        print_table(["workload", "other seconds", "current seconds", "ratio"], measure_workloads(pools, ratios))
        print(
            f"\n{sum(ratio > MAX_RATIO for ratio in ratios.values())} of {len(ratios)} ratios exceed {MAX_RATIO:.2f}."
        )
        for name in [name for name in ratios if name.startswith("input checks")]:
            other_size, current_size = call_concurrently(pools, Worker.measure_file_size)
            print(f"{name}: {ratios[name] - 1:+.1%} time (limit: +5%).")
            print(f"Its saved file: {(current_size - other_size) / 1e6:+.2f} MB (limit: +1 MB).")


if __name__ == "__main__":
    main()
