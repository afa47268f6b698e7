"""Which columns of the reference are watched, and how they are found in a batch."""

from collections.abc import Collection, Iterable

import numpy as np
import polars as pl

from conformalize.data.containers import as_polars, is_frame, is_pandas, select_columns
from conformalize.data.dtypes import drop_name, is_text, is_timestamp
from conformalize.data.errors import warn
from conformalize.data.persistence import storable
from conformalize.data.schema import InputSchema
from conformalize.data.types import ColumnKey, Features
from conformalize.monitor.column_binning import is_all_null, is_numeric
from conformalize.monitor.time_features import find_time_features
from conformalize.monitor.timestamps import parse_times

MAX_COLUMNS = 5_000

type ColumnKeys = ColumnKey | Iterable[ColumnKey] | None


def parse_column_keys(keys: ColumnKeys, parameter: str) -> list[ColumnKey]:
    if keys is None:
        return []
    entries = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if not all(isinstance(entry, str | int | np.integer) and not isinstance(entry, bool) for entry in entries):
        raise TypeError(f"{parameter} must be a column name or index, or a list of them, got {keys!r}.")
    return list(dict.fromkeys(entry if isinstance(entry, str) else int(entry) for entry in entries))


def read_column(X: Features, key: ColumnKey, parameter: str) -> pl.Series:
    """Return a column of a frame by name, or of an array by index."""
    if is_frame(X):
        if str(key) not in map(str, X.columns):
            raise ValueError(f"X lacks the column {key!r}, which {parameter}= names.")
        return drop_name(as_polars(select_columns(X, [key])).to_series())
    if not (isinstance(X, np.ndarray) and X.ndim == 2 and isinstance(key, int) and 0 <= key < X.shape[1]):
        raise ValueError(f"{parameter}={key!r} requires X to be a frame, or an array with a column of that index.")
    return drop_name(as_polars(X[:, [key]]).to_series())


def format_names(names: list[str], max_count: int = 10) -> str:
    items = [repr(name) for name in names[:max_count]]
    if len(names) > max_count:
        items.append(f"{len(names) - max_count:,} more")
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


@storable("column_layout", "is_named names watched skipped schema")
class ColumnLayout:
    """Frames are matched by name. An array on either side is matched by position.

    `skipped` has the reason for each column that is not watched. `model_inputs` is None if they are unknown. `schema`
    is that of the watched columns, and None in a migrated monitor.
    """

    def __init__(
        self,
        reference: pl.DataFrame,
        is_named: bool,
        ignore: list[ColumnKey],
        time: ColumnKey | None,
        model_inputs: Collection[ColumnKey] | None,
    ) -> None:
        self.is_named = is_named
        self.names = reference.columns
        ignored = self._get_names(ignore)
        if unknown := sorted(ignored.difference(self.names)):
            raise ValueError(
                f"ignore names {format_names(unknown)}, but the columns of reference are {format_names(self.names)}."
            )
        time_names = self._get_names([] if time is None else [time])
        input_names = set(self.names) if model_inputs is None else self._get_names(model_inputs)
        reasons, unsupported = {}, []
        for name, dtype in reference.schema.items():
            if name in ignored:
                reasons[name] = "ignored"
            elif name in time_names or is_timestamp(dtype) or dtype == pl.Time:
                reasons[name] = "date or time"
            elif name not in input_names:
                reasons[name] = "not a model input"
            elif not (is_numeric(dtype) or is_text(dtype) or dtype == pl.Null):
                reasons[name] = f"type {dtype}"
                unsupported.append(name)
        self._validate_watched_count(reasons)
        reasons |= _find_time_reasons(reference, time_names, reasons)
        self._validate_watched_count(reasons)
        self.watched = [name for name in self.names if name not in reasons]
        self.skipped = {name: reasons[name] for name in self.names if name in reasons}
        self.schema: InputSchema | None = _fit_schema([reference.get_column(name) for name in self.watched])
        if unsupported:
            warn(
                f"Columns {format_names(unsupported)} are neither numeric nor text, and are not watched. Add them to "
                "ignore=."
            )

    def _get_names(self, keys: Iterable[ColumnKey]) -> set[str]:
        prefix = "" if self.is_named else "x"
        return {key if isinstance(key, str) else f"{prefix}{key}" for key in keys}

    def _validate_watched_count(self, reasons: dict[str, str]) -> None:
        count = len(self.names) - len(reasons)
        if count == 0:
            raise ValueError(f"reference has no numeric, text or categorical column to watch. Skipped: {reasons}.")
        if count > MAX_COLUMNS:
            raise ValueError(
                f"The monitor watches at most {MAX_COLUMNS:,} columns, and reference has {count:,}. List some in "
                "ignore=, or pass an embedding."
            )

    def select_watched(self, X: Features) -> list[pl.Series]:
        """Return the watched columns of X, in the order of the reference."""
        # The other columns of a pandas frame may be slow or impossible to convert.
        if self.is_named and is_pandas(X) and X.shape[1] > len(self.watched):
            watched = set(self.watched)
            X = X.loc[:, [str(name) in watched for name in X.columns]]
        columns = {column.name: column for column in as_polars(X).get_columns()}
        if not (is_frame(X) and (self.is_named or columns.keys() >= set(self.names))):
            if len(columns) != len(self.names):
                raise ValueError(f"X has {len(columns)} columns, but reference had {len(self.names)}.")
            columns = dict(zip(self.names, columns.values(), strict=True))
        if missing := [name for name in self.watched if name not in columns]:
            raise ValueError(
                f"X lacks the watched columns {format_names(missing)}. If they are not inputs, build the monitor with "
                "them in ignore=."
            )
        selected = [columns[name] for name in self.watched]
        if self.schema is not None and not _has_fitted_kinds(selected, self.schema):
            try:
                frame = self.schema.convert(pl.DataFrame(dict(zip(self.watched, selected, strict=True))), "the monitor")
            except TypeError as error:
                raise ValueError(f"X does not match reference. {error}") from None
            selected = as_polars(frame).get_columns()
        return [drop_name(column) for column in selected]


def _fit_schema(columns: list[pl.Series]) -> InputSchema:
    """Widen the dtypes, because a new category or a new number is drift to detect, and no invalid input."""
    widened = {}
    for column in columns:
        dtype = column.dtype
        if is_all_null(column):
            widened[column.name] = pl.Series(dtype=pl.Null).clear(len(column))
        elif is_text(dtype):
            widened[column.name] = column.cast(pl.String)
        else:  # only the dtype is recorded
            widened[column.name] = pl.Series(dtype=dtype if dtype == pl.Duration else pl.Float64).clear(len(column))
    return InputSchema.fit(pl.DataFrame(widened))


def _has_fitted_kinds(columns: list[pl.Series], schema: InputSchema) -> bool:
    """Return whether each column is text or numeric as in the reference, which the binnings take unconverted."""
    assert schema.template is not None
    pairs = zip((column.dtype for column in columns), schema.template.dtypes, strict=True)
    return all(is_text(dtype) if fitted == pl.String else is_numeric(dtype) for dtype, fitted in pairs)


def _find_time_reasons(reference: pl.DataFrame, time_names: set[str], skipped: Collection[str]) -> dict[str, str]:
    candidates = {column.name: column for column in reference if column.name not in skipped}
    reasons = {}
    for column in reference:
        is_stream_time = column.name in time_names
        if is_stream_time or is_timestamp(column.dtype):
            times = parse_times(drop_name(column), column.name)
            for name in find_time_features(candidates, times, is_stream_time):
                reasons[name] = f"function of {column.name!r}"
    return reasons
