"""The ordered categories of a pandas category or polars Enum column, without rare text in clear."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from conformalize.data.caching import UncachedState
from conformalize.data.persistence import storable
from conformalize.data.types import Frame
from conformalize.data.vocabulary import Vocabulary

# A rare category that a batch does not contain is named with this prefix and its index, so that codes do not shift.
_PLACEHOLDER_PREFIX = "\ufffcrare category "


@storable("category_list", "vocabulary values is_ordered intervals")
@dataclass(frozen=True, eq=False)
class CategoryList(UncachedState):
    """Text categories are in `vocabulary`. Other categories, and those from a version 1 file, are in `values`."""

    vocabulary: Vocabulary | None = None
    values: pl.Series | None = None
    is_ordered: bool = False
    intervals: tuple[np.ndarray, np.ndarray, str] | None = None  # left and right ends, and the closed side

    @classmethod
    def from_counts(cls, categories: pl.Series, counts: np.ndarray, is_ordered: bool) -> Self:
        if categories.dtype == pl.String:
            return cls(Vocabulary.from_counts(categories, counts), None, is_ordered)
        return cls(None, categories, is_ordered)

    @property
    def dtype(self) -> pl.DataType:
        return pl.String() if self.values is None else self.values.dtype

    @cached_property
    def lookup(self) -> Vocabulary:
        """Maps a category to its code."""
        return self.vocabulary if self.vocabulary is not None else Vocabulary.from_values(self.clear_values)

    @cached_property
    def clear_values(self) -> pl.Series:
        """The categories in code order, with a placeholder for each rare text."""
        if self.values is not None:
            return self.values.alias("")
        texts = _PLACEHOLDER_PREFIX + pl.Series(np.arange(len(self.lookup))).cast(pl.String)
        frequent = pl.Series(self.lookup.values.tolist(), dtype=pl.String)
        return texts.scatter(self.lookup.value_indices, frequent).alias("")

    def encode(self, column: pl.Series, keeps_unseen: bool) -> tuple[np.ndarray, pl.Series | None]:
        """The code of each value, and the categories that name the codes, or None if those are `clear_values`.

        An unseen value gets -1 like a null, or a code after the fitted ones if `keeps_unseen` is true.
        """
        codes, categories = self.lookup.encode(column), None
        if self.lookup.rare_indices is not None and len(rows := np.flatnonzero(self._is_rare[codes])):
            categories = self.clear_values.clone().scatter(codes[rows], column.gather(rows))
        if keeps_unseen and len(rows := np.flatnonzero(codes < 0)):
            unseen = column.gather(rows)
            if unseen.dtype.is_float():
                unseen = unseen.fill_nan(None)
            added = unseen.drop_nulls().unique(maintain_order=True)
            added_codes = Vocabulary.from_values(added).encode(unseen)
            codes[rows] = np.where(added_codes < 0, -1, added_codes + len(self.lookup))
            frames = [(self.clear_values if categories is None else categories).to_frame(), added.to_frame()]
            categories = pl.concat(frames, how="vertical_relaxed").to_series()
        return codes, categories

    def has_same_values(self, categories: pl.Series) -> bool:
        """Whether `categories` are the fitted ones, in the same order."""
        if categories.dtype != self.dtype or len(categories) != len(self.lookup):
            return False
        return bool((self.lookup.encode(categories) == np.arange(len(categories))).all())

    @cached_property
    def _is_rare(self) -> np.ndarray:
        """For each code, and last for -1."""
        mask = np.zeros(len(self.lookup) + 1, bool)
        mask[self.lookup.rare_indices] = True
        return mask


def drop_placeholder_categories(X: Frame) -> Frame:
    """X without the placeholders in the dtypes of its columns, for a model that matches categories by value."""
    if isinstance(X, pl.DataFrame):
        return pl.DataFrame({column.name: _drop_enum_placeholders(column) for column in X})
    X = X.copy(deep=False)
    for name, dtype in X.dtypes.items():
        if dtype.name == "category" and dtype.categories.inferred_type == "string":
            X[name] = X[name].cat.set_categories(
                dtype.categories[~dtype.categories.str.startswith(_PLACEHOLDER_PREFIX)]
            )
    return X


def _drop_enum_placeholders(column: pl.Series) -> pl.Series:
    if not isinstance(column.dtype, pl.Enum):
        return column
    categories = column.dtype.categories
    return column.cast(pl.String).cast(pl.Enum(categories.filter(~categories.str.starts_with(_PLACEHOLDER_PREFIX))))
