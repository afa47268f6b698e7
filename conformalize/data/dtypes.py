"""Tests and conversions of polars dtypes."""

import numpy as np
import polars as pl

_MICROSECONDS_PER_DAY = 86_400e6
_TEXT_DTYPES = (pl.String, pl.Categorical, pl.Enum)


def is_text(dtype: pl.DataType) -> bool:
    return dtype.base_type() in _TEXT_DTYPES


def is_opaque(dtype: pl.DataType) -> bool:
    """Whether values of this dtype can be read neither as numbers nor as text."""
    return dtype.is_nested() or dtype.base_type() in (pl.Object, pl.Binary)


def is_timestamp(dtype: pl.DataType) -> bool:
    return dtype.base_type() in (pl.Date, pl.Datetime)


def drop_name(column: pl.Series) -> pl.Series:
    """`column` without a name. Many Series methods select by name, and read `*` and `^...$` as patterns."""
    return column.alias("")


def as_numbers(column: pl.Series) -> np.ndarray:
    """Numbers, booleans and temporal values as float64, with NaN for null. Temporal values are in days."""
    dtype = column.dtype
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        return column.cast(pl.Float64).to_numpy()
    if not dtype.is_temporal():
        raise TypeError(f"Column {column.name!r} has dtype {dtype}, which is not numeric. Convert or drop it.")
    if is_timestamp(dtype):
        microseconds = drop_name(column).dt.epoch("us")
    else:
        microseconds = drop_name(column).cast(pl.Duration("us")).dt.total_microseconds()
    return np.asarray(microseconds.cast(pl.Float64).to_numpy() / _MICROSECONDS_PER_DAY)


def as_text(column: pl.Series) -> pl.Series:
    if column.dtype.is_float():  # pandas converts integers to floats if one is null
        return drop_name(column).fill_nan(None).cast(pl.String).str.strip_suffix(".0").alias(column.name)
    return column.cast(pl.String)


def as_comparable(column: pl.Series) -> np.ndarray:
    """Like `as_numbers`, but integers keep their dtype, because float64 would merge large identifiers."""
    if column.dtype == pl.Boolean:
        return column.cast(pl.Int8).to_numpy()
    return column.to_numpy() if column.dtype.is_integer() else as_numbers(column)
