"""The cost of the input contract, as fractions of a LightGBM fit and of a LightGBM prediction for one pandas row."""

from functools import partial

import numpy as np
import polars as pl
from lightgbm import LGBMRegressor

from conformalize.data.schema import InputSchema
from tests.benchmarks.harness import print_table, time_interleaved

ROW_COUNT = 1_000_000
TEXT_COLUMNS = ["cut", "color", "clarity"]


def fit_and_convert(X):
    return InputSchema.fit(X).convert(X, "the benchmark")


def repeat_call(function, *arguments):
    for _ in range(100):
        function(*arguments)


def main():
    rng = np.random.default_rng(0)
    grades = pl.Series(["Fair", "Good", "Very Good", "Premium", "Ideal"])
    numeric_columns = {f"x{index}": rng.random(ROW_COUNT) for index in range(6)}
    X = pl.DataFrame(numeric_columns | {name: grades.gather(rng.integers(5, size=ROW_COUNT)) for name in TEXT_COLUMNS})
    y = sum(numeric_columns.values()) + rng.normal(size=ROW_COUNT)
    frames = {"polars": X, "pandas": X.to_pandas()}
    frames["pandas category"] = categories = frames["pandas"].astype(dict.fromkeys(TEXT_COLUMNS, "category"))
    frames["pandas object"] = frames["pandas"].astype(dict.fromkeys(TEXT_COLUMNS, object))
    booster = LGBMRegressor(verbose=-1)
    rows = []
    for name, frame in frames.items():
        booster_fit_seconds, schema_fit_seconds = time_interleaved(
            partial(booster.fit, categories, y), partial(fit_and_convert, frame), repeats=2
        )
        convert = InputSchema.fit(frame).convert
        predict_seconds, row_seconds, record_seconds = time_interleaved(
            partial(repeat_call, booster.predict, categories[:1]),
            partial(repeat_call, convert, frame[:1], "the benchmark"),
            partial(repeat_call, convert, X.row(0, named=True), "the benchmark"),
        )
        rows.append(
            [
                name,
                schema_fit_seconds / booster_fit_seconds,
                row_seconds / predict_seconds,
                record_seconds / predict_seconds,
            ]
        )
    print_table(["fitted on", "schema / fit", "one row / predict", "one dict / predict"], rows)


if __name__ == "__main__":
    main()
