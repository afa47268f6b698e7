"""The columns that `by=` specifies, as ordered group labels."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import polars as pl
from scipy import sparse

from conformalize.data.containers import (
    as_polars,
    count_rows,
    get_record_values,
    get_shape,
    is_frame,
    is_records,
    select_columns,
    take_columns,
)
from conformalize.data.dtypes import as_numbers, as_text
from conformalize.data.outcomes import as_single_column, to_table
from conformalize.data.types import ColumnKey, Features, RowFunction, TargetLike
from conformalize.evaluation.strata import assign_quantile_bins

type GroupSource = ColumnKey | TargetLike | RowFunction
type Grouping = GroupSource | Sequence[ColumnKey] | Mapping[str, GroupSource]

MAX_DISTINCT_VALUES = 30
RANGE_COUNT = 5


def build_group_columns(by: Grouping | None, X: Features) -> dict[str, pl.Series]:
    if by is None:
        return {}
    return {name: _as_group_labels(read_column(source, X)) for name, source in _name_sources(by, count_rows(X))}


def _name_sources(by: Grouping, row_count: int) -> list[tuple[str, GroupSource]]:
    if isinstance(by, Mapping):
        return [(str(name), source) for name, source in by.items()]
    if isinstance(by, str | int):
        return [(str(by), by)]
    if isinstance(by, list | tuple) and len(by) < row_count:
        return [(str(key), key) for key in by]
    source = by if callable(by) else to_table(by)
    if is_frame(source):
        return [(column.name, column) for column in as_polars(source)]
    return [(str(getattr(by, "name", None) or "group"), source)]


def read_column(source: GroupSource, X: Features) -> pl.Series:
    if isinstance(source, str | int):
        values = _select_feature(X, source)
    elif callable(source):
        values = source(X)
    else:
        values = source
    column = as_single_column(values, "by")
    if len(column) != count_rows(X):
        raise ValueError(f"by has {len(column)} values, but X has {count_rows(X)} rows.")
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary):
        raise TypeError(f"by must hold numbers, text, booleans or times, got dtype {column.dtype}.")
    return column


def _select_feature(X: Features, key: ColumnKey) -> TargetLike:
    if is_frame(X):
        return select_columns(X, [key])
    if is_records(X):
        return get_record_values(X, key)
    shape = get_shape(X)
    if isinstance(key, int) and len(shape) == 2 and 0 <= key < shape[1]:
        column = take_columns(X, [key])
        return column.toarray() if isinstance(column, sparse.csr_matrix) else column
    raise ValueError(f"by={key!r} names no column of X. Pass a value for each row instead.")


def _as_group_labels(column: pl.Series) -> pl.Series:
    """An Enum in the order of the values. Numbers and times with many distinct values are binned."""
    if column.dtype == pl.Duration:
        column = column.dt.total_seconds(fractional=True)
    distinct_values = column.unique().drop_nulls().sort()
    if len(distinct_values) <= MAX_DISTINCT_VALUES or not (column.dtype.is_numeric() or column.dtype.is_temporal()):
        return as_text(column).cast(pl.Enum(as_text(distinct_values)))
    values = column.drop_nulls()
    bin_indices = np.unique(assign_quantile_bins(as_numbers(values), RANGE_COUNT), return_inverse=True)[1]
    rows = pl.DataFrame({"bin": bin_indices, "value": values})
    ranges = rows.group_by("bin").agg(low=pl.min("value"), high=pl.max("value")).sort("bin")
    names = _format_ranges(ranges.drop("bin"))
    labels = pl.Series(names, dtype=pl.Enum(names))
    return labels.clear(len(column)).scatter(column.is_not_null().arg_true(), labels.gather(bin_indices))


def _format_ranges(ranges: pl.DataFrame) -> list[str]:
    """Floats are rounded, unless that makes two names equal."""
    if ranges["low"].dtype.is_float():
        names = [f"{_format_endpoint(low)} to {_format_endpoint(high)}" for low, high in ranges.iter_rows()]
        if len(set(names)) == len(names):
            return names
    return [f"{low} to {high}" for low, high in ranges.iter_rows()]


def _format_endpoint(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"


def summarize_groups(
    predictions: pl.DataFrame, group_columns: Mapping[str, pl.Series], summarize: Callable[[pl.DataFrame], pl.DataFrame]
) -> pl.DataFrame | None:
    """`summarize` of the predictions with the columns `by` and `group`, for each group column. None without one."""
    tables = []
    for name, column in group_columns.items():
        rows = predictions.with_columns(by=pl.lit(name), group=column.gather(predictions["row"]))
        table = summarize(rows.sort("group", nulls_last=True, maintain_order=True))
        tables.append(table.cast({"group": pl.String}))
    return pl.concat(tables) if tables else None
