"""Per-row values that calibration reads from X beside the model."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import polars as pl

from conformalize.data.types import RowIndex

_COLUMN_PREFIX = "metadata_"


@dataclass(frozen=True)
class RowMetadata:
    """Each field is None unless its parameter is set."""

    keys: pl.DataFrame | None = None  # `mondrian`
    weights: np.ndarray | None = None  # `likelihood_ratio`
    times: np.ndarray | None = None  # `time`
    step_leads: np.ndarray | None = None  # `horizon`, as a column of numbers
    duration_leads: np.ndarray | None = None  # or of durations, in the unit of `times`
    row_indices: np.ndarray | None = None  # into thresholds that were computed for a whole call

    @property
    def leads(self) -> np.ndarray | None:
        return self.step_leads if self.duration_leads is None else self.duration_leads

    def take_rows(self, rows: RowIndex) -> Self:
        return type(self)(**{name: values[rows] for name, values in vars(self).items() if values is not None})

    def to_columns(self) -> list[pl.Series]:
        return [
            values.to_struct(_COLUMN_PREFIX + name)
            if isinstance(values, pl.DataFrame)
            else pl.Series(_COLUMN_PREFIX + name, values)
            for name, values in vars(self).items()
            if values is not None
        ]

    @classmethod
    def from_frame(cls, frame: pl.DataFrame) -> Self:
        """The inverse of `to_columns`."""
        columns = {field.name: frame.get_column(_COLUMN_PREFIX + field.name, default=None) for field in fields(cls)}
        keys = columns.pop("keys")
        arrays = {name: column.to_numpy() for name, column in columns.items() if column is not None}
        return cls(None if keys is None else keys.struct.unnest(), **arrays)


def advance_latest_times(times: np.ndarray, series: np.ndarray | int, previous: np.ndarray) -> np.ndarray:
    """The last time of each series, after validating that no time decreases, also from `previous`."""
    series_indices = np.broadcast_to(series, len(times))
    order = np.argsort(series_indices, kind="stable")
    times, series_indices = times[order], series_indices[order]
    is_first = np.diff(series_indices, prepend=-1) != 0
    is_decreasing = times < np.where(is_first, previous[series_indices], np.roll(times, 1))
    if is_decreasing.any():
        raise ValueError(
            f"Row {order[is_decreasing].min()} goes back in time. Sort the rows by the time column, and pass none "
            "that is older than those of earlier calls."
        )
    latest = previous.copy()
    np.maximum.at(latest, series_indices, times)
    return latest
