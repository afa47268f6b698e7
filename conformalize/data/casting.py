"""Casts between polars dtypes that keep each value or raise. No value's result depends on another value."""

from collections.abc import Callable
from datetime import datetime, time

import numpy as np
import polars as pl

from conformalize.data.dtypes import is_text, is_timestamp
from conformalize.data.durations import parse_duration
from conformalize.data.python_values import build_series, merge_parts, split_by_type

_BOOLEANS_BY_TEXT = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_MAX_NANOSECOND_DAYS = 106_751  # 2**63 nanoseconds


class CastError(TypeError):
    """The values cannot be read as the target dtype. The message gives the reason or the remedy."""


def cast_values(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    """The values of an unnamed `column` as `dtype`, which is not a text dtype.

    Numbers that an integer or decimal `dtype` cannot hold give a wider numeric dtype.
    """
    if column.dtype == dtype:
        return column
    if column.null_count() == len(column) or (column.dtype.is_float() and column.is_nan().all()):
        return pl.Series(dtype=dtype).clear(len(column))
    if column.dtype == pl.Object:
        return cast_mixed_values(column, lambda part: cast_values(part, dtype))
    if is_text(column.dtype):
        column = column.cast(pl.String)
    if dtype.is_numeric():
        return _cast_to_number(column, dtype)
    if dtype == pl.Boolean:
        return _cast_to_boolean(column)
    if is_timestamp(dtype):
        return _cast_to_timestamp(column, dtype)
    if dtype == pl.Time and column.dtype == pl.String:
        return _parse_distinct(column, _parse_time)
    if dtype == pl.Duration and column.dtype == pl.String:
        return cast_values(_parse_distinct(column, parse_duration), dtype)
    if dtype == pl.Duration and column.dtype == pl.Duration:
        return _cast_time_unit(column, dtype)
    if dtype.is_nested() and column.dtype.is_nested():
        return _cast_nested(column, dtype)
    raise CastError("Convert it to the fitted dtype.")


def cast_mixed_values(column: pl.Series, cast: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Apply `cast` separately to the values of each Python type in an Object column."""
    parts = split_by_type(column.to_list())
    for _, part in parts:
        if part.dtype == pl.Object:
            raise CastError(f"Values of type {type(part[0]).__name__} cannot be converted.")
    return merge_parts([(indices, cast(part)) for indices, part in parts])


def _reject_values(column: pl.Series, is_invalid: pl.Series, reason: str) -> None:
    if is_invalid.any():
        raise CastError(f"The value {column.filter(is_invalid)[0]!r} {reason}.")


def _cast_to_number(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    if column.dtype == pl.Boolean:
        column = column.cast(pl.Int8)
    if column.dtype == pl.String or column.dtype.is_decimal():  # polars' cast from Decimal can be off by one ulp
        column = _parse_numbers(column.cast(pl.String), dtype)
    if not column.dtype.is_numeric():
        raise CastError("Convert it to numbers.")
    if dtype.is_float():
        return column.cast(dtype)
    if column.dtype.is_float():
        column = column.fill_nan(None)
    source = column.cast(pl.String) if dtype.is_decimal() else column
    exact = source.cast(dtype, strict=False)
    restored = exact.cast(pl.String) if dtype.is_decimal() else exact
    if restored.cast(column.dtype, strict=False).equals(column):
        return exact
    return column if column.dtype.is_integer() else column.cast(pl.Float64)


def _parse_numbers(texts: pl.Series, dtype: pl.DataType) -> pl.Series:
    texts = texts.str.strip_chars()
    numbers = texts.cast(pl.Float64, strict=False)
    _reject_values(texts, numbers.is_null() & (texts != ""), "is not a number")
    if dtype.is_integer():  # float64 would merge large identifiers
        integers = texts.str.replace(r"\.0*$", "").cast(pl.Int128, strict=False)
        if integers.null_count() == numbers.fill_nan(None).null_count():
            for integer_dtype in (dtype, pl.Int64()):
                if (exact := integers.cast(integer_dtype, strict=False)).null_count() == integers.null_count():
                    return exact
    return numbers


def _cast_to_boolean(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        texts = column.str.strip_chars().str.to_lowercase()
        booleans = texts.replace_strict(_BOOLEANS_BY_TEXT, default=None, return_dtype=pl.Boolean)
        _reject_values(column, booleans.is_null() & (texts != ""), "is not a boolean")
        return booleans
    if not column.dtype.is_numeric():
        raise CastError("Convert it to booleans.")
    numbers = column.cast(pl.Float64).fill_nan(None)
    _reject_values(column, (numbers != 0) & (numbers != 1), "is not 0 or 1")
    return numbers == 1


def _cast_to_timestamp(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    if column.dtype == pl.String:
        return cast_values(_parse_distinct(column, datetime.fromisoformat), dtype)
    if not is_timestamp(column.dtype):
        raise CastError("A number has no time unit or epoch. Convert it to dates, datetimes or ISO 8601 text.")
    time_zone, given_time_zone = getattr(dtype, "time_zone", None), getattr(column.dtype, "time_zone", None)
    if time_zone is not None and given_time_zone is None:
        raise CastError("The values have no time zone. Set the time zone in which they were recorded.")
    if time_zone is None and given_time_zone is not None:
        raise CastError("The values have a time zone. Convert them to the local time used at fit, and remove it.")
    if dtype == pl.Date:
        _reject_values(column, column.dt.time() != time(), "has a time of day")
        return column.cast(pl.Date)
    if time_zone is not None:
        column = column.dt.convert_time_zone(time_zone)
    return _cast_time_unit(column, dtype)


def _cast_time_unit(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    if getattr(dtype, "time_unit", None) == "ns" and getattr(column.dtype, "time_unit", None) != "ns":
        days = column.dt.total_days() if dtype == pl.Duration else column.dt.epoch("d")
        _reject_values(column, days.abs() >= _MAX_NANOSECOND_DAYS, "is outside the range of nanosecond precision")
    return column.cast(dtype)


def _parse_time(text: str) -> time:
    parsed = time.fromisoformat(text)
    if parsed.tzinfo is not None:
        raise CastError(f"The value {text!r} has a time zone.")
    return parsed


def _parse_distinct(texts: pl.Series, parse: Callable[[str], object]) -> pl.Series:
    """Parse each distinct text separately, because polars would infer one format from the first rows."""
    indices: dict[str | None, int] = {}
    rows = np.array([indices.setdefault(text, len(indices)) for text in texts.to_list()])
    parsed = []
    for text in indices:
        try:
            parsed.append(parse(text.strip()) if text else None)
        except ValueError:
            raise CastError(f"The value {text!r} is not in ISO 8601 format.") from None
    values = build_series(parsed, keep_mixed=True)
    if values.dtype == pl.Object:
        return pl.Series([parsed[row] for row in rows], dtype=pl.Object)
    return values.gather(rows)


def _cast_nested(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    try:
        if isinstance(dtype, pl.Struct):
            column = pl.DataFrame({field.name: column.struct.field(field.name) for field in dtype.fields}).to_struct()
        cast = column.cast(dtype)
        return cast if cast.cast(column.dtype).equals(column) else column
    except pl.exceptions.PolarsError:
        raise CastError("Convert it to the fitted dtype.") from None
