"""Decide whether a batch is sorted or grouped, and shuffle it."""

import datetime
import math
from collections.abc import Mapping
from numbers import Number

import numpy as np
import polars as pl

from conformalize.data.containers import as_series, count_rows, get_shape, is_frame, is_numeric_pandas, take_rows
from conformalize.data.dtypes import as_numbers, drop_name, is_opaque, is_text
from conformalize.data.types import Features, Frame
from conformalize.kernels.batch_order import compute_order_evidence

# The probability, for each batch and column, that exchangeable rows are taken to be sorted.
MAX_SHUFFLE_PROBABILITY = 1e-12
# The first rows of an ordered column are ordered too, so most columns are rejected without reading more.
SCREENING_ROWS = 64
MIN_ROWS = 3


def compute_sort_keys(column: pl.Series) -> np.ndarray:
    """Return floats in the order of the column's values, with NaN for null."""
    if is_text(column.dtype):
        column = drop_name(column).cast(pl.String).rank("dense")
    return as_numbers(column)


def _read_sort_keys(table: Frame | np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return an array of shape (columns, rows). A column that has no order is all NaN."""
    if isinstance(table, np.ndarray) and table.dtype.kind in "biuf":
        return np.ascontiguousarray(table[:, indices].T, dtype=np.float64)
    columns: list[pl.Series | np.ndarray]  # a pandas Series is used like an array
    if isinstance(table, pl.DataFrame):
        columns = [table.to_series(index) for index in indices.tolist()]
    elif isinstance(table, np.ndarray):
        columns = [table[:, index] for index in indices.tolist()]
    else:
        columns = [values for _, values in table.take(indices, axis=1).items()]
    keys = np.full((len(indices), count_rows(table)), np.nan)
    for row, values in zip(keys, columns, strict=True):
        if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
            row[:] = values.to_numpy() if hasattr(values, "to_numpy") else values
        elif isinstance(values, pl.Series) or _is_convertible(values):
            column = as_series(values)
            if not is_opaque(column.dtype):
                row[:] = compute_sort_keys(column)
    return keys


def _is_convertible(values: np.ndarray) -> bool:
    """polars cannot convert every Python object."""
    return values.dtype != object or isinstance(next(iter(values)), str | Number | datetime.date | None)


def _compute_column_evidence(table: Features) -> dict[int, float]:
    """Return the evidence of each sorted or grouped column, by index."""
    if isinstance(table, list | tuple) and (len(get_shape(table)) == 2 or np.isscalar(table[0])):
        table = np.array(table, dtype=object)
    elif hasattr(table, "to_frame"):  # a pandas or polars Series
        table = table.to_frame()
    if is_numeric_pandas(table):
        table = table.to_numpy(dtype=np.float64)
    if not is_frame(table):
        if not isinstance(table, np.ndarray) or table.ndim > 2:
            return {}
        table = table.reshape(len(table), -1)
    indices = np.arange(table.shape[1])
    is_long = count_rows(table) > SCREENING_ROWS
    if is_long:
        head = take_rows(table, slice(0, SCREENING_ROWS))
        indices = indices[compute_order_evidence(_read_sort_keys(head, indices)) > -np.inf]
    evidence = compute_order_evidence(_read_sort_keys(table, indices))
    is_ordered = evidence > -np.inf
    return dict(zip(indices[is_ordered].tolist(), evidence[is_ordered].tolist(), strict=True))


def accumulate_order_evidence(earlier: Mapping[str, float], tables: Mapping[str, Features]) -> dict[str, float]:
    """Return each ordered column's evidence over the consecutive batches that it ordered, up to this one.

    One small batch can be sorted by coincidence, but a long series of them cannot.
    """
    accumulated = {}
    for name, table in tables.items():
        if count_rows(table) < MIN_ROWS:
            return dict(earlier)
        for index, evidence in _compute_column_evidence(table).items():
            key = f"{name}[{index}]"
            accumulated[key] = max(earlier.get(key, 0.0) + evidence, 0.0)
    return accumulated


def is_order_significant(evidence: Mapping[str, float]) -> bool:
    return max(evidence.values(), default=0.0) > -math.log(MAX_SHUFFLE_PROBABILITY)


def generate_permutation(row_count: int, seed: list[int], periods: np.ndarray | None) -> np.ndarray:
    """Return a random order of the rows. If `periods` is sorted, each row stays within its period."""
    permutation = np.random.default_rng(seed).permutation(row_count)
    if periods is not None and (np.diff(periods) >= 0).all():
        return permutation[np.argsort(periods[permutation], kind="stable")]
    return permutation
