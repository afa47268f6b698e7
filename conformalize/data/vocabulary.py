"""The distinct values of a column, with rare text held only as hashes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2s
from itertools import repeat
from typing import Self

import numpy as np
import polars as pl

from conformalize.data.caching import UncachedState
from conformalize.data.dtypes import as_comparable, as_text, drop_name, is_text
from conformalize.data.persistence import storable

MIN_CLEAR_TEXT_COUNT = 5  # text with fewer occurrences can identify a person, so only its hash is held
_MAX_DICT_LOOKUP_ROWS = 512  # above this, a cast to Enum is faster than a dict
_MAX_TABLE_VALUE = 2**16


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    """The first 64 bits of each text's BLAKE2s digest, which is the same in every version and on every machine."""
    digests = b"".join([blake2s(text.encode()).digest()[:8] for text in texts])
    return np.frombuffer(digests, "<u8")


@storable("vocabulary", "values rare_indices rare_hashes")
@dataclass(frozen=True, eq=False)
class Vocabulary(UncachedState):
    """Maps each distinct non-null value of a column to an index in `range(len(vocabulary))`.

    `values` has the numbers, or the frequent texts, in index order. The rare texts occupy `rare_indices`, and
    `rare_hashes` has their hashes. Both are None if no text is rare.
    """

    values: np.ndarray
    rare_indices: np.ndarray | None = None
    rare_hashes: np.ndarray | None = None

    @classmethod
    def fit(cls, column: pl.Series, counts: pl.Series | None = None) -> Self:
        """Index the distinct values of `column` in sorted order. Null and NaN are not values.

        `counts` has the number of occurrences that each element of `column` represents, and is 1 by default.
        """
        if not is_text(column.dtype):
            values = np.unique(as_comparable(column))
            return cls(values[values == values])
        if counts is None:
            totals = column.alias("value").value_counts()
        else:
            totals = pl.DataFrame({"value": column, "count": counts}).group_by("value").sum()
        distinct, counts = totals.drop_nulls()
        texts = as_text(distinct)
        order = texts.arg_sort()
        return cls.from_counts(texts.gather(order), counts.gather(order).to_numpy())

    @classmethod
    def from_values(cls, values: pl.Series) -> Self:
        """Index distinct `values` in the given order, all in clear."""
        return cls(values.to_numpy() if is_text(values.dtype) else as_comparable(values))

    @classmethod
    def from_counts(cls, texts: pl.Series, counts: np.ndarray) -> Self:
        """Index distinct `texts` in the given order. `counts` has the number of occurrences of each."""
        is_rare = counts < MIN_CLEAR_TEXT_COUNT
        values = np.array(texts.filter(~is_rare).to_list(), dtype=object)
        if not is_rare.any():
            return cls(values)
        return cls(values, np.flatnonzero(is_rare).astype(np.int32), hash_texts(texts.filter(is_rare).to_list()))

    def __len__(self) -> int:
        return len(self.values) + (0 if self.rare_indices is None else len(self.rare_indices))

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind in "OUT"

    @cached_property
    def value_indices(self) -> np.ndarray:
        """The index of each element of `values`."""
        indices = np.arange(len(self))
        return indices if self.rare_indices is None else np.delete(indices, self.rare_indices)

    def encode(self, column: pl.Series, unknown: int = -1) -> np.ndarray:
        """The index of each value of `column`, or `unknown` for a null or a value that is not in the vocabulary."""
        if not len(self):
            return np.full(len(column), unknown)
        if not self.is_text:
            return self.encode_numbers(as_comparable(column), unknown)
        texts = as_text(column)
        if len(texts) <= max(_MAX_DICT_LOOKUP_ROWS, 2 * len(self.values)):
            return self.encode_texts(texts.to_list(), unknown)
        texts = drop_name(texts)
        codes = texts.cast(self._enum, strict=False).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
        indices: np.ndarray = np.append(self.value_indices, unknown)[codes]
        if self.rare_hashes is not None:
            rows = np.flatnonzero((codes < 0) & texts.is_not_null().to_numpy())
            indices[rows] = self._encode_rare_column(texts.gather(rows), unknown)
        return indices

    def encode_texts(self, texts: Sequence[str | None], unknown: int = -1) -> np.ndarray:
        """`encode` for Python strings, without a call to polars."""
        indices = np.fromiter(map(self._indices_by_text.get, texts, repeat(-1)), np.int64, len(texts))
        rows = (indices < 0).nonzero()[0]
        if len(rows):
            indices[rows] = unknown
            if self.rare_hashes is not None:
                candidates = {row: text for row in rows.tolist() if (text := texts[row]) is not None}
                indices[list(candidates)] = self._encode_rare(candidates.values(), unknown)
        return indices

    def has_frequent_text(self, text: str) -> bool:
        return self.is_text and text in self._indices_by_text

    def _encode_rare_column(self, texts: pl.Series, unknown: int) -> np.ndarray:
        distinct = texts.unique()
        if 2 * len(distinct) >= len(texts):
            return self._encode_rare(texts.to_list(), unknown)
        return texts.replace_strict(distinct, pl.Series(self._encode_rare(distinct.to_list(), unknown))).to_numpy()

    def _encode_rare(self, texts: Iterable[str], unknown: int) -> np.ndarray:
        return search_sorted(*self._sorted_hashes, hash_texts(texts), unknown)

    def encode_numbers(self, numbers: np.ndarray, unknown: int = -1) -> np.ndarray:
        """`encode` for an array, if the vocabulary is numeric and not empty."""
        if numbers.dtype.kind != "i" or self._integer_table is None:
            return search_sorted(*self._sorted_numbers, numbers, unknown)
        offset, table = self._integer_table
        indices: np.ndarray = table.take(np.subtract(numbers, offset, dtype=np.int64), mode="clip")
        if unknown != -1:
            indices[indices < 0] = unknown
        return indices

    @cached_property
    def _indices_by_text(self) -> dict[str | None, int]:
        return dict(zip(self.values.tolist(), self.value_indices.tolist(), strict=True))

    @cached_property
    def _enum(self) -> pl.Enum:
        return pl.Enum(self.values.tolist())

    @cached_property
    def _sorted_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.rare_hashes is not None
        assert self.rare_indices is not None
        order = np.argsort(self.rare_hashes)
        return self.rare_hashes[order], self.rare_indices[order].astype(np.int64)

    @cached_property
    def _sorted_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.values)
        return self.values[order], order

    @cached_property
    def _integer_table(self) -> tuple[int, np.ndarray] | None:
        """For small integers, an offset and a table from `value - offset` to index. Its first and last entry are -1."""
        if self.values.dtype.kind != "i" or abs(self.values * 1.0).max() >= _MAX_TABLE_VALUE:
            return None
        offset = int(self.values.min()) - 1
        table = np.full(int(self.values.max()) - offset + 2, -1)
        table[self.values.astype(np.int64) - offset] = np.arange(len(self.values))
        return offset, table


def search_sorted(keys: np.ndarray, indices: np.ndarray, queries: np.ndarray, unknown: int) -> np.ndarray:
    """For each query, the element of `indices` at the equal element of the sorted `keys`, or `unknown`."""
    matches = np.minimum(keys.searchsorted(queries), len(keys) - 1)
    return np.where(keys[matches] == queries, indices[matches], unknown)
