"""The conversion of a frame to the float matrix that a booster receives."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import polars as pl

from conformalize.data.containers import as_polars, as_series, is_frame, is_numeric_pandas, is_pandas, select_columns
from conformalize.data.dtypes import as_text, is_text
from conformalize.data.encoding import encode_frame
from conformalize.data.persistence import storable
from conformalize.data.types import ColumnKey, Features
from conformalize.data.vocabulary import Vocabulary

if TYPE_CHECKING:
    import pandas as pd

_MAX_OBJECT_ROWS = 256  # above this, converting each value to a Python object is slower than reading each column
_NUMBER_TYPES = {float, int, bool}
_TEXT_TYPES = {str, type(None)}


@storable("booster_encoder", "columns vocabularies")
@dataclass(frozen=True, eq=False)
class FeatureEncoder:
    """The training frame's columns, and a vocabulary for each categorical one."""

    columns: list[ColumnKey]
    vocabularies: list[Vocabulary | None]

    @classmethod
    def fit(
        cls, columns: list[ColumnKey], frame: pl.DataFrame, categorical: Collection[int], free_text: Collection[int]
    ) -> Self:
        """Columns at the indices `categorical` get a vocabulary, and so does text that is not in `free_text`."""
        vocabularies: list[Vocabulary | None] = []
        for index, column in enumerate(frame):
            if index not in free_text and (index in categorical or is_text(column.dtype)):
                vocabularies.append(Vocabulary.fit(as_text(column)))
            else:
                vocabularies.append(None)
        return cls(columns, vocabularies)

    @property
    def names(self) -> list[str]:
        return [str(column) for column in self.columns]

    @property
    def categorical_indices(self) -> list[int]:
        return [index for index, vocabulary in enumerate(self.vocabularies) if vocabulary is not None]

    def select_columns(self, X: Features) -> Features:
        """The training columns of a frame, in training order. An array is read by position."""
        return select_columns(X, self.columns) if is_frame(X) else X

    def encode_matrix(self, X: Features) -> np.ndarray:
        """X as float64. A category becomes its index, and an unseen or null value becomes NaN."""
        X = self.select_columns(X)
        if is_pandas(X):
            if not self.categorical_indices and is_numeric_pandas(X):
                return np.asarray(X, np.float64)
            if len(X) <= _MAX_OBJECT_ROWS:
                return self._encode_small_pandas(X)
        return encode_frame(as_polars(X), self.vocabularies)

    def _encode_small_pandas(self, X: pd.DataFrame) -> np.ndarray:
        """Read all values in one call, because pandas takes longer to return a column than to convert a few rows."""
        matrix = np.empty(X.shape, order="F")
        columns = X.to_numpy(dtype=object).T.tolist()
        for index, (values, vocabulary) in enumerate(zip(columns, self.vocabularies, strict=True)):
            types = set(map(type, values))
            if vocabulary is not None and float in types:  # NaN marks missing text
                values = [None if type(value) is float and value != value else value for value in values]
                types = set(map(type, values))
            if vocabulary is None and types <= _NUMBER_TYPES:
                matrix[:, index] = values
            elif vocabulary is not None and types <= _TEXT_TYPES:
                codes = vocabulary.encode_texts(values)
                matrix[:, index] = np.where(codes < 0, np.nan, codes)
            else:
                column = as_series(X.iloc[:, index]).alias(str(self.columns[index]))
                matrix[:, index] = encode_frame(column.to_frame(), [vocabulary])[:, 0]
        return matrix


def find_column_indices(parameter: str, columns: Iterable[ColumnKey] | None, names: list[str]) -> list[int]:
    """The indices of the columns that `parameter` lists by name, by index or as a Boolean mask."""
    if columns is None:
        return []
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        raise TypeError(f"{parameter} must be a list of column names or indices, got {columns!r}.")
    keys = list(columns)
    if keys and all(isinstance(key, bool | np.bool_) for key in keys):
        if len(keys) != len(names):
            raise ValueError(f"{parameter} is a mask of length {len(keys)}, but X has {len(names)} columns.")
        return [index for index, is_selected in enumerate(keys) if is_selected]
    for key in keys:
        if key not in (names if isinstance(key, str) else range(len(names))):
            label = repr(str(key)) if isinstance(key, str) else key
            raise ValueError(f"{parameter} names the column {label}, which X lacks.")
    return [names.index(key) if isinstance(key, str) else int(key) for key in keys]


def order_by_column[K: ColumnKey](parameter: str, values: dict[K, int], names: list[str]) -> list[int]:
    """One value for each column, from a dict by name or index. A column without an entry gets 0."""
    by_index = dict(zip(find_column_indices(parameter, values, names), values.values(), strict=True))
    return [by_index.get(index, 0) for index in range(len(names))]


def sanitize_names(names: list[str], forbidden: str) -> list[str]:
    """Distinct feature names in which an underscore replaces each character of `forbidden`."""
    replacements = str.maketrans(dict.fromkeys(forbidden, "_"))
    sanitized: dict[str, None] = {}
    for name in names:
        candidate = name.translate(replacements)
        while not candidate or candidate in sanitized:
            candidate += "_"
        sanitized[candidate] = None
    return list(sanitized)
