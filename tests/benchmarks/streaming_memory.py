"""Peak memory of calibrating on, and predicting for, a LazyFrame.

python -m tests.benchmarks.streaming_memory
"""

import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

from conformalize import conformal_model
from tests.benchmarks.harness import print_table

ROWS_PER_FILE, COLUMN_COUNT = 500_000, 20


def measure_peak_megabytes(operation, path, row_count):
    lazy_frame = pl.scan_parquet([path] * (row_count // ROWS_PER_FILE))
    first_rows = lazy_frame.head(1000).collect()
    model = conformal_model(FrozenEstimator(Ridge().fit(first_rows.drop("column_0"), first_rows["column_0"])))
    if operation == "calibrate":
        model.fit(lazy_frame, "column_0")
    else:
        model.fit(first_rows, "column_0").predict_frame(lazy_frame).select(pl.all().mean()).collect()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000  # Linux counts kilobytes


def measure_peaks(path):
    for row_count in (5_000_000, 50_000_000):
        peaks = []
        for operation in ("calibrate", "predict"):  # in separate processes, as ru_maxrss never decreases
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peaks.append(f"{pool.submit(measure_peak_megabytes, operation, path, row_count).result():,}")
        yield f"{row_count:,}", f"{row_count * COLUMN_COUNT * 8 // 10**6:,}", *peaks


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as data_directory:
        path = Path(data_directory) / "rows.parquet"
        pl.DataFrame(np.random.default_rng(0).normal(size=(ROWS_PER_FILE, COLUMN_COUNT))).write_parquet(path)
        print_table(
            ["rows", "the frame (MB)", "calibration's peak (MB)", "prediction's peak (MB)"], measure_peaks(path)
        )
