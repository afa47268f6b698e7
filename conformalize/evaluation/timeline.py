"""The order of the rows in time, and each row's series and lead, from the models' `time`, `mondrian` and `horizon`."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from conformalize.data.containers import as_polars, count_rows, get_shape, is_frame
from conformalize.data.dtypes import as_text, is_text
from conformalize.data.splits import Split
from conformalize.data.types import ColumnKey, Features
from conformalize.estimators.config import FitConfig
from conformalize.estimators.metadata import extract_metadata, list_metadata_columns, resolve_column_keys
from conformalize.evaluation.grouping import read_column
from conformalize.rules.schedule import Schedule


@dataclass(frozen=True)
class Timeline:
    steps: np.ndarray  # each row's index among the distinct times; without `time`, its row index
    forecast_steps: int  # this many consecutive steps are predicted before any of their labels is known
    columns: dict[str, pl.Series] = field(default_factory=dict)  # those of `time`, `series` and `lead` that apply
    origin_steps: np.ndarray | None = None  # with a lead column, the last step that was known at each row's origin

    def is_ordered(self, split: Split) -> bool:
        train, test = split
        return bool(self.steps[train].max() <= self.steps[test].min())

    def sort_split(self, split: Split) -> Split:
        """Both sides in time order, without the test rows that were forecast before the last training label."""
        train, test = (rows[np.lexsort((rows, self.steps[rows]))] for rows in split)
        if self.origin_steps is not None:
            test = test[self.origin_steps[test] >= self.steps[train[-1]]]
        if not len(test):
            raise ValueError("A split of cv has no test row whose forecast origin follows its training rows.")
        return train, test

    def count_batch_rows(self, test: np.ndarray) -> np.ndarray:
        """The size of each batch of the sorted test rows."""
        return np.bincount(self._number_steps(test) // self.forecast_steps)

    def describe_rows(self, test: np.ndarray) -> pl.DataFrame:
        """The `time`, `series` and `lead` of the sorted test rows, as far as they apply."""
        columns = {name: column.gather(test) for name, column in self.columns.items()}
        if "lead" not in columns and self.forecast_steps > 1:
            columns["lead"] = pl.Series(self._number_steps(test) % self.forecast_steps + 1)
        return pl.DataFrame(columns)

    def _number_steps(self, test: np.ndarray) -> np.ndarray:
        return np.unique(self.steps[test], return_inverse=True)[1]


def can_read_metadata(config: FitConfig, X: Features) -> bool:
    """Whether X has the columns of `config` itself, for a model whose Pipeline may create or parse them."""
    keys = list_metadata_columns(config)
    if keys is None or not is_frame(X):
        return False
    schema = as_polars(X.head(1)).schema
    numeric_keys = [key for key in (config.time, config.lead_column) if key is not None]
    return all(key in schema for key in keys) and not any(is_text(schema[str(key)]) for key in numeric_keys)


def build_timeline(configs: Iterable[FitConfig], X: Features, forecast_steps: int) -> Timeline:
    """The first model with `time` defines the timeline, or else the first online model."""
    candidates = [config for config in configs if config.time is not None or config.method.is_online]
    time_keys = {config.time for config in candidates} - {None}
    if len(time_keys) > 1:
        raise ValueError(f"The models must have the same time column, got {sorted(map(str, time_keys))}.")
    row_indices = np.arange(count_rows(X))
    if not candidates:
        return Timeline(row_indices, forecast_steps)
    config = max(candidates, key=lambda config: (config.time is not None, config.lead_column is not None))
    metadata = extract_metadata(replace(config, likelihood_ratio=None), X)
    keys = {"time": config.time, "lead": config.lead_column}
    columns = {name: _read_feature(X, key) for name, key in keys.items() if key is not None}
    if metadata.keys is not None and config.method.is_online:
        labels = pl.DataFrame([as_text(key).fill_null("missing") for key in metadata.keys])
        columns["series"] = labels.select(pl.concat_str(pl.all(), separator=", ")).to_series()
    if metadata.times is None:
        return Timeline(row_indices, forecast_steps, columns)
    times, steps = np.unique(metadata.times, return_inverse=True)
    if metadata.leads is None:
        return Timeline(steps, forecast_steps, columns)
    origins = Schedule.create(config, metadata).locate_rows(metadata, len(steps)).origins
    return Timeline(steps, forecast_steps, columns, np.searchsorted(times, origins, side="right") - 1)


def _read_feature(X: Features, key: ColumnKey) -> pl.Series:
    (key,) = resolve_column_keys(X, [key])
    if isinstance(key, int) and not is_frame(X):
        key %= get_shape(X)[1]
    return read_column(key, X)
