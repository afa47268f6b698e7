"""Columns of every dtype, and the containers and file formats that a frame passes through in production."""

import io
import json
from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl

_TIMES = [datetime(2024, 3, 1, 8, 30), datetime(2024, 7, 2), datetime(2025, 1, 3, 23, 59, 1)]
_DATES = [date(2024, 3, 1), date(2024, 7, 2), date(2025, 1, 3)]

# The distinct values of each kind of column.
LEVELS = {
    "text": pl.Series(["Oslo", "Rome", "Lima"]),
    "codes": pl.Series(["7", "12", "300"]),
    "padded_codes": pl.Series(["007", "012", "300"]),
    "unevenly_padded_codes": pl.Series(["07", "0012", "3"]),
    "colliding_codes": pl.Series(["7", "007", "12"]),
    "decimal_codes": pl.Series(["008.40", "250.00", "13.5"]),
    "long_codes": pl.Series([str(2**60 + offset) for offset in range(3)]),
    "boolean_text": pl.Series(["True", "False"]),
    "date_text": pl.Series(_DATES).cast(pl.String),
    "categorical": pl.Series(["007", "012", "300"], dtype=pl.Categorical),
    "enum": pl.Series(["1", "20", "3"], dtype=pl.Enum(["3", "unused", "1", "20"])),
    "boolean": pl.Series([True, False]),
    "int8": pl.Series([-1, 0, 100], dtype=pl.Int8),
    "int64": pl.Series([7, 12, 300]),
    "float32": pl.Series([0.1, 0.7, 2.0], dtype=pl.Float32),
    "float64": pl.Series([0.1, 0.7, 2.0]),
    "decimal": pl.Series([Decimal("0.10"), Decimal("19.99"), Decimal("3.00")]),
    "date": pl.Series(_DATES),
    "datetime_ms": pl.Series(_TIMES, dtype=pl.Datetime("ms")),
    "datetime_ns": pl.Series(_TIMES, dtype=pl.Datetime("ns")),
    "zoned_datetime": pl.Series(_TIMES).dt.replace_time_zone("Asia/Tokyo"),
    "time": pl.Series(_TIMES).dt.time(),
    "duration": pl.Series([timedelta(seconds=5), timedelta(days=2), timedelta(0)]),
}


def build_frame(kind, has_nulls, row_count=90):
    """A frame with a column `key` of this kind, and a target whose mean and scale depend on it."""
    rng = np.random.default_rng(0)
    levels = LEVELS[kind].extend_constant(None, 1) if has_nulls else LEVELS[kind]
    codes = np.arange(row_count) % len(levels)
    frame = pl.DataFrame({"key": levels.gather(codes), "x": rng.integers(-8, 8, row_count) / 4})
    return frame, 10 * codes + (1 + codes) * rng.normal(size=row_count)


def _round_trip(write, read):
    def convert(frame):
        buffer = io.BytesIO()
        write(frame, buffer)
        return read(io.BytesIO(buffer.getvalue()))

    return convert


def _write_csv(frame, buffer):
    frame.with_columns(pl.col(pl.Duration).dt.to_string()).write_csv(buffer)


def _to_pandas_categories(frame):
    return frame.to_pandas().astype({"key": "category"})


def _to_pandas_objects(frame):
    return pd.DataFrame({column.name: pd.Series(column.to_list(), dtype=object) for column in frame})


# Each keeps every value, so a model that was fitted on any of them must accept the others.
LOSSLESS = {
    "polars": lambda frame: frame,
    "pandas": lambda frame: frame.to_pandas(),
    "pandas_objects": _to_pandas_objects,
    "pandas_categories": _to_pandas_categories,
    "pandas_nullable": lambda frame: frame.to_pandas().convert_dtypes(),
    "pandas_arrow": lambda frame: frame.to_pandas(use_pyarrow_extension_array=True),
    "lazy_reordered": lambda frame: frame.lazy().select("x", "key", extra=1),
    "arrow_table": lambda frame: frame.select("x", "key").to_arrow(),
    "arrow_batch": lambda frame: frame.select("x", "key").rechunk().to_arrow().to_batches()[0],
    "records": lambda frame: frame.select("x", "key").to_dicts(),
    "dict_of_lists": lambda frame: frame.select("x", "key").to_dict(as_series=False),
    "structured_array": lambda frame: frame.select("x", "key").to_pandas().to_records(index=False),
    "parquet_polars_to_pandas": _round_trip(pl.DataFrame.write_parquet, pd.read_parquet),
    "parquet_pandas_to_polars": _round_trip(lambda frame, file: frame.to_pandas().to_parquet(file), pl.read_parquet),
}
# The reader guesses the dtypes.
INFERRED = {
    "csv_polars": _round_trip(_write_csv, pl.read_csv),
    "csv_polars_dates": _round_trip(_write_csv, lambda file: pl.read_csv(file, try_parse_dates=True)),
    "csv_as_text": _round_trip(_write_csv, lambda file: pl.read_csv(file, infer_schema=False)),
    "csv_pandas": _round_trip(lambda frame, file: frame.to_pandas().to_csv(file, index=False), pd.read_csv),
    "json_records": _round_trip(pl.DataFrame.write_json, json.load),
    "json_pandas": _round_trip(pl.DataFrame.write_json, lambda file: pd.read_json(file, precise_float=True)),
}
