"""Selecting a model's input columns in a Spark frame, and reading them from Arrow batches."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import polars as pl
from sklearn.base import BaseEstimator

from conformalize import conformal_step
from conformalize.interop import as_polars

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame

_UTC_NAMES = ("UTC", "Etc/UTC", "GMT", "Etc/GMT", "Z", "+00:00")


def require_spark_frame(spark_df: DataFrame) -> None:
    for package in ("pyspark", "pyarrow", "pandas"):
        if find_spec(package) is None:
            raise ImportError(
                f'conformalize_spark requires {package}. Run `pip install {package}`, or `pip install ".[spark]"` in '
                "a clone of conformalize."
            )
    if not hasattr(spark_df, "mapInArrow"):
        raise TypeError(f"spark_df must be a Spark DataFrame, got {type(spark_df).__name__}.")


def resolve_input_columns(
    model: BaseEstimator, spark_df: DataFrame, columns: Sequence[str] | None, target_names: Sequence[str] = ()
) -> list[str]:
    """Return `columns`, or else the columns that `model` was fitted on, or else all except `target_names`."""
    frame_names = spark_df.columns
    if columns is None:
        columns = getattr(model, "feature_names_in_", [name for name in frame_names if name not in target_names])
    names = list(columns)
    if missing_names := [name for name in [*names, *target_names] if name not in frame_names]:
        raise ValueError(f"The Spark frame has no columns named {missing_names}.")
    if duplicate_names := [name for name in [*names, *target_names] if frame_names.count(name) > 1]:
        raise ValueError(f"The Spark frame has more than one column named {duplicate_names[0]!r}.")
    if (expected_count := getattr(model, "n_features_in_", len(names))) != len(names):
        raise ValueError(
            f"The model takes {expected_count} columns, but would get {len(names)}. List them in columns=."
        )
    return names


class ArrowReader:
    """Reads the Arrow batches of `prepare_frame(spark_df)` as polars frames. Executors get a pickled copy.

    Columns have positional aliases inside Spark, because `mapInArrow` fails on a name that contains a dot.
    """

    def __init__(self, model: BaseEstimator, spark_df: DataFrame, input_names: Sequence[str]) -> None:
        self._aliases = {name: f"column_{index}" for index, name in enumerate(spark_df.columns)}
        self._local_time_aliases = {}
        for name in _find_local_time_columns(model, spark_df, input_names):
            self._local_time_aliases[self._aliases[name]] = f"{self._aliases[name]}_local"
            self._aliases[name] += "_local"

    def prepare_frame(self, spark_df: DataFrame) -> DataFrame:
        """Return the columns under their aliases, followed by the local times that the model reads."""
        rows = spark_df.toDF(*(f"column_{index}" for index in range(len(spark_df.columns))))
        local_times = [rows[alias].cast("timestamp_ntz").alias(new) for alias, new in self._local_time_aliases.items()]
        return rows.select("*", *local_times)

    def get_aliases(self, names: Sequence[str]) -> list[str]:
        return [self._aliases[name] for name in dict.fromkeys(names)]

    def read_columns(self, batch: pa.RecordBatch | pa.Table, names: Sequence[str]) -> pl.DataFrame:
        import pyarrow as pa

        columns = []
        for name in names:
            values = batch.column(self._aliases[name])
            if getattr(values.type, "tz", None):  # the same instants, without a zone name that only Java knows
                values = values.cast(pa.timestamp(values.type.unit, "UTC"))
            columns.append(pl.Series(name, values))
        return pl.DataFrame(columns)


def _find_local_time_columns(model: BaseEstimator, spark_df: DataFrame, input_names: Sequence[str]) -> list[str]:
    """Return the `timestamp` columns that had no time zone at fit. Spark reads such values in the session's zone."""
    timestamp_names = [name for name, dtype in spark_df.dtypes if dtype == "timestamp" and name in input_names]
    if not timestamp_names:
        return []
    if conformal_step(model) is model and hasattr(model, "guarantee_"):
        empty_rows = pl.DataFrame(schema=dict.fromkeys(input_names, pl.Null))
        fitted_rows = as_polars(model.state_.schema.convert(empty_rows, "The model"))
        names = fitted_rows.columns if hasattr(model, "feature_names_in_") else input_names
        zoned_names = [
            name for name, dtype in zip(names, fitted_rows.dtypes, strict=True) if getattr(dtype, "time_zone", None)
        ]
        return [name for name in timestamp_names if name not in zoned_names]
    time_zone = spark_df.sparkSession.conf.get("spark.sql.session.timeZone")
    if time_zone not in _UTC_NAMES:
        raise ValueError(
            f"Column {timestamp_names[0]!r} is a timestamp and spark.sql.session.timeZone is {time_zone!r}, but the "
            "model has no record of the time zone of its training data. Cast the column to timestamp_ntz if that had "
            "none, or set the session's zone to 'UTC'."
        )
    return []
