"""Combinations of key values as indices: Mondrian categories, series and groups."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from conformalize.data.caching import UncachedState
from conformalize.data.containers import iter_batches
from conformalize.data.dtypes import as_comparable, is_text
from conformalize.data.persistence import storable
from conformalize.data.vocabulary import Vocabulary, hash_texts, search_sorted

_BATCH_ROWS = 2**16  # fits in the CPU cache
_MIN_DEDUPLICATION_ROWS = 256


@storable("category_encoder", "vocabularies combinations added_hashes added_indices")
@dataclass(frozen=True, eq=False)
class CategoryEncoder(UncachedState):
    """Maps each combination of values in some key columns to an index. Null is a value like any other.

    The categories of `fit` come first, in sorted order. Those of `extend` follow, and are held as hashes.
    """

    vocabularies: list[Vocabulary]
    combinations: list[np.ndarray]  # for each column, the sorted codes that it forms with the columns before it
    added_hashes: np.ndarray | None = None  # sorted
    added_indices: np.ndarray | None = None

    @classmethod
    def fit(cls, keys: pl.DataFrame) -> Self:
        keys = _rename_by_index(keys)
        *columns, counts = keys.group_by(keys.columns).len()
        vocabularies, combinations = [], []
        indices = np.zeros(len(counts), np.int64)
        for column in columns:
            vocabulary = Vocabulary.fit(column, counts)
            codes = _encode_column(column, vocabulary) + indices * (len(vocabulary) + 2)
            distinct_codes, indices = np.unique(codes, return_inverse=True)
            vocabularies.append(vocabulary)
            combinations.append(distinct_codes)
        return cls(vocabularies, combinations)

    def extend(self, keys: pl.DataFrame) -> tuple[Self, np.ndarray]:
        """An encoder that also has the categories in `keys`, and for each of its indices the index in this encoder.

        Existing categories keep their indices. New ones map to this encoder's index for unseen categories.
        """
        unseen_index = self.category_count - 1
        hashes = np.unique(_hash_keys(keys[np.flatnonzero(self.encode(keys) == unseen_index)]))
        indices = unseen_index + np.arange(len(hashes))
        if self.added_hashes is not None and self.added_indices is not None:
            offsets = self.added_hashes.searchsorted(hashes)
            hashes = np.insert(self.added_hashes, offsets, hashes)
            indices = np.insert(self.added_indices, offsets, indices)
        extended = replace(self, added_hashes=hashes, added_indices=indices)
        vars(extended)["_combination_vocabularies"] = self._combination_vocabularies  # shares the lookup tables
        return extended, np.minimum(np.arange(extended.category_count), unseen_index)

    @property
    def category_count(self) -> int:
        """The number of categories, plus one: the last index is shared by all unseen categories."""
        added_count = 0 if self.added_hashes is None else len(self.added_hashes)
        return len(self.combinations[-1]) + added_count + 1

    def encode(self, keys: pl.DataFrame) -> np.ndarray:
        if len(keys) <= _BATCH_ROWS:
            indices = self._encode_fitted(keys)
        else:
            indices = np.empty(len(keys), np.int64)
            for batch in iter_batches(len(keys), _BATCH_ROWS):
                indices[batch] = self._encode_fitted(keys[batch])
        if self.added_hashes is None or self.added_indices is None or not len(self.added_hashes):
            return indices
        rows = np.flatnonzero(indices == len(self.combinations[-1]))
        if len(rows):
            hashes = _hash_keys(keys[rows])
            indices[rows] = search_sorted(self.added_hashes, self.added_indices, hashes, self.category_count - 1)
        return indices

    def _encode_fitted(self, keys: pl.DataFrame) -> np.ndarray:
        first, *others = keys.get_columns()
        # The fitted codes of the first column are consecutive from 0, so they need no second lookup.
        indices: np.ndarray = np.minimum(_encode_column(first, self.vocabularies[0]), len(self.combinations[0]))
        for column, vocabulary, combinations in zip(
            others, self.vocabularies[1:], self._combination_vocabularies, strict=True
        ):
            codes = _encode_column(column, vocabulary) + indices * (len(vocabulary) + 2)
            indices = combinations.encode_numbers(codes, unknown=len(combinations))
        return indices

    @cached_property
    def _combination_vocabularies(self) -> list[Vocabulary]:
        return [Vocabulary(codes) for codes in self.combinations[1:]]


def _encode_column(column: pl.Series, vocabulary: Vocabulary) -> np.ndarray:
    """Vocabulary indices, then one code for null and one for unseen values."""
    codes = vocabulary.encode(column, unknown=len(vocabulary) + 1)
    if column.dtype.is_float():
        return np.where(np.isnan(column.to_numpy()), len(vocabulary), codes)
    if column.has_nulls():
        return np.where(column.alias("").is_null().to_numpy(), len(vocabulary), codes)
    return codes


def _rename_by_index(keys: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame({str(index): column for index, column in enumerate(keys)})


def _hash_keys(keys: pl.DataFrame) -> np.ndarray:
    """A hash of each row that is the same for equal numbers of different dtypes."""
    if len(keys) < _MIN_DEDUPLICATION_ROWS:
        return _hash_each_key(keys)
    keys = _rename_by_index(keys)
    first_rows = keys.with_row_index().select(pl.col("index").first().over(keys.columns)).to_series().to_numpy()
    distinct_rows = np.flatnonzero(first_rows == np.arange(len(keys)))
    hashes = np.empty(len(keys), np.uint64)
    hashes[distinct_rows] = _hash_each_key(keys[distinct_rows])
    return hashes.take(first_rows)


def _hash_each_key(keys: pl.DataFrame) -> np.ndarray:
    return hash_texts(map(repr, zip(*map(_list_canonical_values, keys), strict=True)))


def _list_canonical_values(column: pl.Series) -> list[str | int | float | None]:
    if is_text(column.dtype) or column.dtype.is_integer():
        return column.to_list()
    numbers = [int(number) if number.is_integer() else number for number in as_comparable(column).tolist()]
    return [number if number == number else None for number in numbers]
