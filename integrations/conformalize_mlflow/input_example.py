"""The first rows of `input_example`, and what a saved model stores of them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pandas as pd
import polars as pl
from sklearn.base import BaseEstimator

from conformalize import conformal_step
from conformalize.interop import (
    Features,
    FeaturesLike,
    as_polars,
    find_model_columns,
    get_shape,
    is_frame,
    is_records,
    select_columns,
    take_rows,
    to_indexable,
)

# Stored in the MLmodel file. "column" is one-dimensional input, such as a list of documents.
type Container = Literal["polars", "pandas", "array", "column"]

_MAX_SAMPLE_ROWS = 1_000


@dataclass(frozen=True)
class InputExample:
    model: BaseEstimator
    rows: Features  # a frame has only the columns that the model takes
    container: Container

    @classmethod
    def from_data(cls, model: BaseEstimator, data: FeaturesLike) -> Self:
        rows = to_indexable(data.head(_MAX_SAMPLE_ROWS) if isinstance(data, pl.LazyFrame) else data)
        names = getattr(model, "feature_names_in_", None)
        if len(get_shape(rows)) == 1 and not is_records(rows) and hasattr(model, "n_features_in_"):  # one row
            is_named_row = isinstance(rows, pd.Series) and names is not None
            rows = [pd.Series(rows).to_dict()] if is_named_row else np.asarray(rows)[np.newaxis]
        rows = take_rows(rows, slice(0, _MAX_SAMPLE_ROWS))
        if is_records(rows):
            rows = pd.DataFrame(rows)
        if is_frame(rows):
            container: Container = "polars" if isinstance(rows, pl.DataFrame) else "pandas"
            return cls(model, rows if names is None else select_columns(rows, list(names)), container)
        if len(get_shape(rows)) == 1:
            return cls(model, pd.Series(list(rows)), "column")
        return cls(model, rows if hasattr(rows, "shape") else np.asarray(rows), "array")

    @cached_property
    def frame(self) -> pl.DataFrame | None:
        return as_polars(self.rows) if is_frame(self.rows) else None

    @cached_property
    def template(self) -> pl.DataFrame | None:
        """The example's names and dtypes, if steps precede the conformal model and so bypass its input schema."""
        if self.frame is None or conformal_step(self.model) is self.model:
            return None
        dtypes = dict(self.frame.schema)
        for name, dtype in dtypes.items():
            if dtype == pl.Enum and name in self._unused_names:  # an Enum dtype lists the column's values
                dtypes[name] = pl.String()
        return pl.DataFrame(schema=dtypes)

    def write_json(self, file: Path, row_count: int) -> None:
        """Write the first rows of a frame, with null in each column that the model does not read."""
        rows = pd.DataFrame(as_polars(self.rows).head(row_count).to_pandas())
        rows[self._unused_names] = None
        rows.to_json(file, orient="split", index=False, date_format="iso")

    @cached_property
    def _unused_names(self) -> list[str]:
        names = as_polars(self.rows).columns
        if conformal_step(self.model) is self.model:
            return [names[index] for index in self.model.state_.schema.ignored_indices]
        used_names = set(map(str, find_model_columns(self.model, self.rows, seed=0) or []))
        return [name for name in names if name not in used_names]
