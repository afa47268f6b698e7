"""Find the columns that are functions of a time column. They change with the calendar, so they are not watched."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from conformalize.data.dtypes import drop_name, is_timestamp
from conformalize.kernels.batch_order import compute_order_evidence
from conformalize.monitor.batch_order import compute_sort_keys

MAX_ROWS = 5_000
MIN_LOG_EVIDENCE = 20.0
# Parts of any date column that count. Others do not: age is a function of a date of birth, and must be watched.
CYCLIC_PARTS = ("weekday", "month", "hour")
CALENDAR_PARTS = (*CYCLIC_PARTS, "minute", "day", "ordinal_day", "week", "quarter", "year", "date")


def _iter_parts(times: pl.Series, parts: tuple[str, ...]) -> Iterator[tuple[str, np.ndarray]]:
    if is_timestamp(times.dtype):
        timestamps = drop_name(times.cast(pl.Datetime) if times.dtype == pl.Date else times)
        for part in parts:
            yield part, compute_sort_keys(getattr(timestamps.dt, part)())


def _is_function_of(keys: np.ndarray, arguments: np.ndarray) -> bool:
    """Return whether rows with equal `arguments` have equal `keys`, more often than coincidence explains."""
    order = np.argsort(arguments)
    is_tied = arguments[order[1:]] == arguments[order[:-1]]
    if not np.array_equal(keys[order[1:][is_tied]], keys[order[:-1][is_tied]], equal_nan=True):
        return False
    frequencies = np.unique(keys, return_counts=True)[1] / len(keys)
    return bool(-np.log(frequencies @ frequencies) * is_tied.sum() > MIN_LOG_EVIDENCE)


def find_time_features(columns: dict[str, pl.Series], times: pl.Series, is_stream_time: bool) -> list[str]:
    """Return the names of the `columns` that `times` determines. `is_stream_time` marks the monitor's `time`."""
    step = -(-len(times) // MAX_ROWS)
    times = drop_name(times).gather_every(step)
    parts = dict(_iter_parts(times, CALENDAR_PARTS if is_stream_time else CYCLIC_PARTS))
    time_keys = compute_sort_keys(times)
    time_order = np.argsort(time_keys, kind="stable")
    names = []
    for name, column in columns.items():
        keys = compute_sort_keys(drop_name(column).gather_every(step))
        # A reference within one month or year has that part constant, so only the column's name identifies it.
        is_named_part = any(part in name.lower() and np.array_equal(keys, values) for part, values in parts.items())
        is_function = is_named_part or any(_is_function_of(keys, values) for values in parts.values())
        if is_stream_time and not is_function:
            is_monotone = compute_order_evidence(keys[None, time_order])[0] > MIN_LOG_EVIDENCE
            is_function = (is_monotone and _is_sorted(keys[time_order])) or _is_function_of(keys, time_keys)
        if is_function:
            names.append(name)
    return names


def _is_sorted(keys: np.ndarray) -> bool:
    differences = np.diff(keys)
    return bool((differences >= 0).all() or (differences <= 0).all())
