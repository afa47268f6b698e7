"""The monitor's `time` column. Internally a time is a float: microseconds since the epoch, or the number itself."""

import datetime
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from conformalize.data.dtypes import is_text, is_timestamp
from conformalize.data.persistence import storable
from conformalize.data.types import ColumnKey

type Timestamp = datetime.date | int | float

MICROSECONDS_PER_DAY = 86_400e6


def parse_times(values: pl.Series, name: str) -> pl.Series:
    """Return `values` as dates, datetimes or numbers. Text must be in ISO 8601 format."""
    if is_text(values.dtype):
        texts = values.cast(pl.String)
        try:
            if texts.str.len_bytes().max() == len("YYYY-MM-DD"):
                return texts.str.to_date("%Y-%m-%d")
            return texts.str.to_datetime(time_unit="us")
        except pl.exceptions.PolarsError as error:
            raise ValueError(f"time column {name!r} must hold ISO 8601 dates, got text like {texts[0]!r}.") from error
    if not (is_timestamp(values.dtype) or values.dtype.is_numeric()):
        raise ValueError(f"time column {name!r} must hold dates, datetimes or numbers, got dtype {values.dtype}.")
    return values


@storable("time_column", "name dtype")
@dataclass(frozen=True)
class TimeColumn:
    """The column's name, and the dtype of the first batch. Both are None for a monitor without `time`."""

    name: ColumnKey | None = None
    dtype: pl.DataType | None = None

    @property
    def has_dates(self) -> bool:
        return self.dtype is not None and is_timestamp(self.dtype)

    def extract_times(self, values: pl.Series) -> tuple[Self, np.ndarray]:
        """Return this column with its dtype set, and the times of a batch."""
        values = parse_times(values, str(self.name))
        dtype = values.dtype if self.dtype is None else self.dtype
        if is_timestamp(dtype) != is_timestamp(values.dtype):
            raise ValueError(f"time column {self.name!r} has dtype {values.dtype}, but had {dtype} in earlier batches.")
        numbers = values.dt.epoch("us") if is_timestamp(dtype) else values
        times = numbers.cast(pl.Float64).to_numpy()
        is_valid = np.isfinite(times)
        if not is_valid.all():
            raise ValueError(f"time column {self.name!r} has a null or infinity, first in row {is_valid.argmin()}.")
        return replace(self, dtype=dtype), times

    def floor_to_periods(self, times: np.ndarray) -> np.ndarray:
        """Return the start of each time's day, in the column's time zone. A numeric time is its own period."""
        if not self.has_dates:
            return times
        if getattr(self.dtype, "time_zone", None) is None:
            return np.asarray(times - times % MICROSECONDS_PER_DAY)
        return self.decode_times(pl.Series(times)).dt.truncate("1d").dt.epoch("us").cast(pl.Float64).to_numpy()

    def decode_times(self, times: pl.Series) -> pl.Series:
        """Invert `extract_times`. NaN becomes null."""
        times = times.fill_nan(None)
        if self.dtype is None:
            return times
        if self.has_dates:
            times = times.cast(pl.Int64).cast(pl.Datetime("us"))
        return times.cast(self.dtype)

    def decode_time(self, time: float | None) -> Timestamp | None:
        if time is None:
            return None
        decoded: Timestamp = self.decode_times(pl.Series([time], dtype=pl.Float64)).item()
        return decoded
