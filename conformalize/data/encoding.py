"""A frame as a float matrix, for models that accept only numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from conformalize.data.containers import as_polars, count_rows, get_column_names, get_shape, is_frame, select_columns
from conformalize.data.dtypes import as_numbers, drop_name, is_opaque, is_text
from conformalize.data.persistence import storable
from conformalize.data.types import ColumnKey, Features
from conformalize.data.vocabulary import Vocabulary

_MAX_SPARSE_COLUMNS = 100
_MAX_CATEGORIES = 250  # scikit-learn's histogram boosters accept up to 255


def encode_frame(frame: pl.DataFrame, vocabularies: Sequence[Vocabulary | None]) -> np.ndarray:
    """Replace each value of a column that has a vocabulary with its index. Unseen and missing values become NaN."""
    if all(vocabulary is None for vocabulary in vocabularies) and all(dtype == pl.Float64 for dtype in frame.dtypes):
        return frame.to_numpy()
    matrix = np.empty(frame.shape, order="F")
    for index, (column, vocabulary) in enumerate(zip(frame, vocabularies, strict=True)):
        if vocabulary is None:
            matrix[:, index] = np.nan if column.null_count() == len(column) else as_numbers(column)
        else:
            codes = vocabulary.encode(column)
            matrix[:, index] = np.where(codes < 0, np.nan, codes)
    return matrix


@storable("auxiliary_features", "columns vocabularies")
@dataclass
class AuxiliaryFeatures:
    """The columns of X that can be read as numbers, for the library's auxiliary models.

    It skips nested and constant columns, keeps the densest columns of a sparse matrix, and reads no raw documents.
    """

    columns: list[ColumnKey]  # names in a frame, and otherwise indices
    vocabularies: list[Vocabulary | None]

    @classmethod
    def fit(cls, X: Features) -> Self:
        if sparse.issparse(X):
            matrix = sparse.csr_array(X)
            entry_counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
            column_count = min(_MAX_SPARSE_COLUMNS, int(np.count_nonzero(entry_counts)))
            densest = np.argsort(-entry_counts, kind="stable")[:column_count]
            return cls(sorted(densest.tolist()), [None] * len(densest))
        if not is_frame(X) and len(get_shape(X)) != 2:
            return cls([], [])
        frame = as_polars(X)
        keys = get_column_names(X) if is_frame(X) else range(frame.width)
        features = cls([], [])
        for key, column in zip(keys, map(drop_name, frame), strict=True):
            if column.dtype.is_float():
                column = column.fill_nan(None)
            if not is_opaque(column.dtype) and column.n_unique() > 1:
                features.columns.append(key)
                features.vocabularies.append(Vocabulary.fit(column) if is_text(column.dtype) else None)
        return features

    @property
    def categorical(self) -> list[int]:
        """The indices of the text columns that a booster can split as categories."""
        return [
            index
            for index, vocabulary in enumerate(self.vocabularies)
            if vocabulary is not None and len(vocabulary) <= _MAX_CATEGORIES
        ]

    def transform(self, X: Features) -> np.ndarray:
        if not self.columns:
            return np.empty((count_rows(X), 0))
        if is_frame(X):
            return encode_frame(as_polars(select_columns(X, self.columns)), self.vocabularies)
        indices = list(map(int, self.columns))
        if sparse.issparse(X):
            return np.asarray(sparse.csr_array(X)[:, indices].toarray(), np.float64)
        if isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
            return X[:, indices].astype(np.float64, copy=False)
        return encode_frame(as_polars(X)[:, indices], self.vocabularies)
