"""Extraction of each row's Mondrian keys, likelihood ratio and time from X."""

from typing import cast

import numpy as np
import polars as pl

from conformalize.data.containers import (
    as_array,
    as_polars,
    as_series,
    count_rows,
    get_column_names,
    get_shape,
    is_frame,
    select_columns,
    stringify_objects,
)
from conformalize.data.dtypes import as_numbers, is_text
from conformalize.data.metadata import RowMetadata
from conformalize.data.types import ColumnKey, ColumnLike, Features, RowFunction
from conformalize.models.likelihood_ratio import LikelihoodRatio
from conformalize.rules.settings import RuleSettings

_NO_METADATA = RowMetadata()


def extract_metadata(settings: RuleSettings, X: Features, with_times: bool = True) -> RowMetadata:
    if list_metadata_columns(settings) == []:
        return _NO_METADATA
    leads, has_durations = None, False
    if settings.lead_column is not None:
        column = _select_keys(X, [settings.lead_column], "horizon").to_series()
        leads, has_durations = _convert_to_numbers(column, "horizon"), column.dtype == pl.Duration
        if (leads < 0).any():
            raise ValueError(f"The horizon column {column.name!r} is negative in row {(leads < 0).argmax()}.")
    times = None
    if with_times and settings.time is not None:
        times = _convert_to_numbers(_select_keys(X, [settings.time], "time").to_series(), "time")
    return RowMetadata(
        keys=None if settings.mondrian is None else _extract_keys(settings.mondrian, X),
        weights=None if settings.likelihood_ratio is None else _compute_ratios(settings.likelihood_ratio, X),
        times=times,
        step_leads=None if has_durations else leads,
        duration_leads=leads if has_durations else None,
    )


def list_metadata_columns(settings: RuleSettings) -> list[ColumnKey] | None:
    """The columns that `extract_metadata` reads, or None if a function may read any."""
    ratio = settings.likelihood_ratio
    ratio_columns = ratio.schema.names if isinstance(ratio, LikelihoodRatio) else None
    if callable(settings.mondrian) or (ratio is not None and ratio_columns is None):
        return None
    return [
        *(settings.mondrian or []),
        *(ratio_columns or []),
        *(key for key in (settings.time, settings.lead_column) if key is not None),
    ]


def resolve_column_keys(X: Features, keys: list[ColumnKey]) -> list[ColumnKey]:
    """For a frame, an integer that is not a column name becomes the name at that index."""
    if not is_frame(X):
        return keys
    names = get_column_names(X)
    is_index = [isinstance(key, int) and key not in names and key < len(names) for key in keys]
    return [names[int(key)] if by_index else key for key, by_index in zip(keys, is_index, strict=True)]


def _select_keys(X: Features, keys: list[ColumnKey], parameter: str) -> pl.DataFrame:
    if is_frame(X):
        return as_polars(select_columns(X, resolve_column_keys(X, keys)))
    table = X if isinstance(X, np.ndarray) and X.ndim == 2 else as_polars(X)
    indices = [key for key in keys if isinstance(key, int) and -table.shape[1] <= key < table.shape[1]]
    if len(indices) < len(keys):
        raise ValueError(f"{parameter} must be a column index or a function, as X has no column names, got {keys!r}.")
    return as_polars(table[:, indices])


def _extract_keys(mondrian: list[ColumnKey] | RowFunction, X: Features) -> pl.DataFrame:
    if callable(mondrian):
        result = mondrian(X)
        is_table = is_frame(result) or len(get_shape(result)) == 2
        keys = as_polars(result) if is_table else as_series(cast(ColumnLike, result)).to_frame()
        if len(keys) != count_rows(X) or not keys.width:
            raise ValueError(f"The mondrian function returned {len(keys)} categories for {count_rows(X)} rows.")
    else:
        keys = _select_keys(X, mondrian, "mondrian")
    columns = [key.alias(f"key_{index}") for index, key in enumerate(keys)]
    return pl.DataFrame([key.cast(pl.String) if is_text(key.dtype) else stringify_objects(key) for key in columns])


def _compute_ratios(likelihood_ratio: RowFunction, X: Features) -> np.ndarray:
    ratios = np.asarray(as_array(likelihood_ratio(X)), dtype=np.float64)
    if ratios.shape not in ((count_rows(X),), (count_rows(X), 1)):
        raise ValueError(f"likelihood_ratio returned shape {ratios.shape} for {count_rows(X)} rows.")
    ratios = ratios.ravel()
    invalid = np.flatnonzero(~(np.isfinite(ratios) & (ratios >= 0)))
    if len(invalid):
        raise ValueError(
            f"likelihood_ratio must be finite and not negative, but is not in {len(invalid)} rows, first in row "
            f"{invalid[0]}: {ratios[invalid[0]]}."
        )
    return ratios


def _convert_to_numbers(column: pl.Series, parameter: str) -> np.ndarray:
    if is_text(column.dtype):
        raise TypeError(f"The {parameter} column {column.name!r} holds text. Parse it into dates or numbers.")
    values = as_numbers(column)
    if not (is_finite := np.isfinite(values)).all():
        raise ValueError(f"The {parameter} column {column.name!r} is missing in row {is_finite.argmin()}.")
    return values
