"""The `by` columns that are also Mondrian columns of the model, whose segments were calibrated separately."""

import math

import numpy as np
import polars as pl

from conformalize.data.dtypes import as_text, is_text, is_timestamp
from conformalize.data.schema import InputSchema
from conformalize.data.types import ColumnKey, Features
from conformalize.monitor.column_layout import read_column
from conformalize.monitor.segments import hash_segments
from conformalize.monitor.timestamps import MICROSECONDS_PER_DAY
from conformalize.rules.sorted_scores import SortedScores
from conformalize.rules.thresholds import ThresholdCalibration, ThresholdSource

MAX_MONDRIAN_COMBINATIONS = 1_000_000


def find_fitted_dtypes(schema: InputSchema, mondrian: list[ColumnKey]) -> dict[str, pl.DataType | None]:
    """Return each Mondrian column's dtype at fit, by name. It is None for a numeric array."""
    names = [str(name) for name in schema.names or range(schema.n_features or 0)]
    dtypes = {} if schema.template is None else dict(zip(names, schema.template.dtypes, strict=True))
    keys = (names[key] if isinstance(key, int) and names and str(key) not in names else str(key) for key in mondrian)
    return {key: dtypes.get(key) for key in keys}


def read_fitted_column(schema: InputSchema, X: Features, key: ColumnKey, dtype: pl.DataType | None) -> pl.Series:
    """Return a column in its fitted `dtype`, so that 1 and True, or 7 and "007", are one segment as for the model."""
    column = read_column(X, key, "by")
    if dtype is None or column.dtype == dtype or (is_text(dtype) and is_text(column.dtype)):
        return column
    return read_column(schema.convert(X, "the model"), key, "by")


def _format_values(values: pl.Series, dtype: pl.DataType | None) -> list[str]:
    """Return the text that segments have in `dtype`. A vocabulary holds Booleans as integers and times as days."""
    if dtype is None or is_text(dtype):
        return as_text(values).to_list()
    if dtype.is_temporal():
        microseconds = (values * MICROSECONDS_PER_DAY).round().cast(pl.Int64)
        values = microseconds.cast(pl.Datetime("us") if is_timestamp(dtype) else pl.Duration("us"))
    if dtype == pl.Time:
        values = values.dt.total_nanoseconds()
    return as_text(values.cast(dtype)).to_list()


def count_mondrian_rows[Source: ThresholdSource](
    calibration: ThresholdCalibration[Source], dtypes: dict[str, pl.DataType | None], by: list[str]
) -> dict[str, dict[str | None, float]]:
    """Return the calibration size of each segment, by column and key. `dtypes` is from `find_fitted_dtypes`."""
    names, encoder, scores = list(dtypes), calibration.encoder, calibration.tails[0][0]
    if encoder is None or not isinstance(scores, SortedScores) or set(names).isdisjoint(by):
        return {}
    # Text that the encoder holds only as a hash has too few rows for finite bounds, so it has no misses.
    columns = [pl.Series([*vocabulary.values.tolist(), None]) for vocabulary in encoder.vocabularies]
    shape = [len(column) for column in columns]
    if math.prod(shape) > MAX_MONDRIAN_COMBINATIONS:
        return {}
    indices = np.indices(shape).reshape(len(shape), -1)
    combinations = pl.DataFrame(
        {name: column.gather(rows) for name, column, rows in zip(names, columns, indices, strict=True)}
    )
    counts = scores.counts.reshape(encoder.category_count, -1).sum(axis=1)[encoder.encode(combinations)]
    sizes = {}
    for name, column, rows in zip(names, columns, indices, strict=True):
        if name in by:
            keys: list[str | None] = [*hash_segments(_format_values(column[:-1], dtypes[name])), None]
            totals = np.bincount(rows, counts).tolist()
            sizes[name] = {key: total for key, total in zip(keys, totals, strict=True) if total}
    return sizes
