"""Memory, scaling with the number of rows, and import time."""

import os
import resource
import subprocess
import sys
import tempfile
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression, Ridge

from conformalize import conformal_model
from tests.benchmarks.harness import print_table, time_interleaved
from tests.benchmarks.peer_speed import generate_regression

MEMORY_LIMIT_BYTES = 2 * 10**9
STREAMING_SCRIPT = """
import sys, numpy as np, polars as pl, conformalize_polars
from pathlib import Path
from lightgbm import LGBMRegressor
from conformalize import conformal_model
scan = pl.scan_parquet(sys.argv[1])
model = conformal_model(LGBMRegressor(n_estimators=20, verbose=-1)).fit(scan.head(10_000).collect(), "y")
scan.conformal.predict(model).sink_parquet(sys.argv[2])
print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""
IMPORT_SCRIPT = """
import time, sklearn.ensemble, sklearn.linear_model, sklearn.pipeline, sklearn.model_selection
start = time.perf_counter()
import conformalize
print(time.perf_counter() - start)
"""


def run_script(script, *arguments):
    # With byte code, as in an installed package.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", script, *arguments]
    return float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def measure_peak_allocation(function):
    tracemalloc.start()
    function()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak_bytes / 1e6:.0f} MB"


def measure_scaling(name, estimator, params, row_count):
    """Runs in a separate process, where an allocation above MEMORY_LIMIT_BYTES fails."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    X, y = generate_regression(row_count)
    y = np.digitize(y, [-1, 1]) if isinstance(estimator, LogisticRegression) else y
    model = conformal_model(estimator, **params)

    def fit_and_predict(subset_size):
        model.fit(X[:subset_size], y[:subset_size]).predict_frame(X[:subset_size])

    subset_seconds, full_seconds = time_interleaved(
        lambda: fit_and_predict(row_count // 10), lambda: fit_and_predict(row_count)
    )
    fit_allocation, prediction_peak = (
        measure_peak_allocation(lambda: model.fit(X, y)),
        measure_peak_allocation(lambda: model.predict_frame(X)),
    )
    peak_bytes = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return (
        f"{name}, {row_count:,} x {row_count:,}",
        full_seconds,
        f"{full_seconds / subset_seconds:.1f}x",
        fit_allocation,
        prediction_peak,
        f"{peak_bytes / 1e6:.0f} MB",
    )


def measure_scaling_cases():
    cases = (
        ("inductive", Ridge(), {}, 2_000_000),
        ("pid", Ridge(), {"method": "pid"}, 1_000_000),
        ("cv+", Ridge(), {"method": "cv+"}, 200_000),
        ("Mondrian cv+", Ridge(), {"method": "cv+", "mondrian": is_positive}, 200_000),
        ("jackknife+", Ridge(), {"method": "jackknife+"}, 100_000),
        ("jackknife+ab", Ridge(), {"method": "jackknife+ab"}, 100_000),
        ("auto", Ridge(), {"method": "auto"}, 100_000),
        ("aps", LogisticRegression(), {"method": "aps"}, 1_000_000),
        ("cv+ sets", LogisticRegression(), {"method": "cv+"}, 200_000),
    )
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        yield from pool.map(measure_scaling, *zip(*cases, strict=True))


def is_positive(X):
    return X[:, 0] > 0


def measure_processes():
    X, y = generate_regression(100_000)
    chunk = pl.DataFrame(X).with_columns(y=y, city=pl.Series(np.where(X[:, 0] > 0, "Oslo", "Rome"))).lazy()
    with tempfile.TemporaryDirectory() as data_directory:
        input_path, output_path = Path(data_directory, "in.parquet"), Path(data_directory, "out.parquet")
        for millions in (2, 20):
            pl.concat([chunk] * (10 * millions)).sink_parquet(input_path)
            prediction_peak, copy_peak = (
                np.median([run_script(script, input_path, output_path) for _ in range(3)]) / 1024
                for script in (STREAMING_SCRIPT, STREAMING_SCRIPT.replace(".conformal.predict(model)", ""))
            )
            name = f"Parquet to Parquet with LightGBM, {millions} million rows"
            yield name, f"{prediction_peak:.0f} MB peak; {copy_peak:.0f} MB for a plain polars copy"
    import_seconds, seconds_after_polars = (
        min(run_script(prefix + IMPORT_SCRIPT) for _ in range(5)) for prefix in ("", "import polars")
    )
    yield (
        "`import conformalize` after scikit-learn's estimators",
        f"{import_seconds:.2f} s; {seconds_after_polars:.2f} s after polars too",
    )


def main():
    memory_columns = ["fit allocates", "prediction allocates", "process peak"]
    print_table(["fit and predict", "seconds", "against a tenth of the rows", *memory_columns], measure_scaling_cases())
    print_table(["whole process", "measured"], measure_processes())
