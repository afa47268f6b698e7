"""Lists of Python objects as polars columns."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timezone
from decimal import Decimal

import numpy as np
import polars as pl

from conformalize.data.dtypes import drop_name

MAX_EXACT_FLOAT64_INTEGER = 2**53
_NONE = type(None)


def build_series(values: Sequence[object], keep_mixed: bool = False) -> pl.Series:
    """A column in which every kind of missing value is null.

    Values of several types get their common supertype, or the dtype Object if `keep_mixed` is true.
    """
    types = set(map(type, values))
    types.discard(_NONE)
    if types == {str}:
        return pl.Series(values, dtype=pl.String)
    if types in ({int}, {bool}):
        return pl.Series(values, strict=False)
    values = [_normalize_value(value) for value in values]
    if keep_mixed and not _has_common_dtype(values):
        return pl.Series(values, dtype=pl.Object)
    return pl.Series(values, strict=False)


def split_by_type(values: Sequence[object]) -> list[tuple[list[int], pl.Series]]:
    """For each type among `values`, the indices that have it and their values as a column."""
    indices_by_type = defaultdict(list)
    for index, value in enumerate(values):
        indices_by_type[_get_type_key(value)].append(index)
    return [(indices, build_series([values[index] for index in indices])) for indices in indices_by_type.values()]


def merge_parts(parts: list[tuple[list[int], pl.Series]]) -> pl.Series:
    """The inverse of `split_by_type`, once the parts have a common supertype."""
    frames = [drop_name(column).to_frame() for _, column in parts]
    order = np.argsort(np.concatenate([indices for indices, _ in parts]))
    return pl.concat(frames, how="vertical_relaxed").to_series().gather(order)


def _normalize_value(value: object) -> object:
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value.astype(f"{value.dtype.kind}8[us]").item()
    if isinstance(value, np.ndarray) and value.dtype == object:  # a list column after pyarrow; polars panics on it
        return value.tolist()
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float | Decimal):
        return value if value == value else None
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime) and isinstance(value.tzinfo, timezone):  # polars has no fixed offsets
        return value.astimezone(UTC)
    return value


def _get_type_key(value: object) -> type | tuple[type, str]:
    if isinstance(value, datetime):
        return datetime, str(value.tzinfo)
    return type(value)


def _has_common_dtype(values: Sequence[object]) -> bool:
    """Whether one dtype holds all values without a change."""
    keys = set(map(_get_type_key, values)) - {_NONE}
    if keys == {int, float}:
        return all(abs(value) <= MAX_EXACT_FLOAT64_INTEGER for value in values if isinstance(value, int))
    return len(keys) <= 1
