"""What `InputSchema` records about the values of one column."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from conformalize.data.category_list import CategoryList
from conformalize.data.dtypes import is_text
from conformalize.data.persistence import storable
from conformalize.data.text_format import TextFormat
from conformalize.data.vocabulary import Vocabulary

# A column is an identifier or free text if nearly all values in a sample are distinct. Counting those would be slow.
_SAMPLE_ROWS = 10_000
_MAX_DISTINCT_FRACTION = 0.9


@storable("column_profile", "vocabulary text_format categories missing_marker")
@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """Each field is None where it does not apply or is unknown."""

    vocabulary: Vocabulary | None = None  # of a text column whose values repeat
    text_format: TextFormat | None = None
    categories: CategoryList | None = None  # if the dtype has a fixed list of categories
    missing_marker: Literal["nan", "null"] | None = None  # if the dtype has both, and the column had only this one


def profile_column(column: pl.Series) -> ColumnProfile | None:
    """The profile of an unnamed column, or None if its dtype describes it fully."""
    if isinstance(column.dtype, pl.Enum):
        counts = np.bincount(column.drop_nulls().to_physical().to_numpy(), minlength=len(column.dtype.categories))
        return profile_categories(column.dtype.categories.alias(""), counts, is_ordered=True)
    if is_text(column.dtype):
        return _profile_text(column)
    if column.dtype.is_float() and column.has_nulls() != bool(column.is_nan().any()):
        return ColumnProfile(missing_marker="null" if column.has_nulls() else "nan")
    return None


def profile_categories(categories: pl.Series, counts: np.ndarray, is_ordered: bool) -> ColumnProfile:
    text_format = TextFormat.fit(categories) if categories.dtype == pl.String else None
    return ColumnProfile(None, text_format, CategoryList.from_counts(categories, counts, is_ordered))


def _profile_text(column: pl.Series) -> ColumnProfile:
    sample = column.gather_every(max(len(column) // _SAMPLE_ROWS, 1)).drop_nulls()
    if len(column) > _SAMPLE_ROWS and sample.n_unique() > _MAX_DISTINCT_FRACTION * len(sample):
        return ColumnProfile(None, TextFormat.fit(column.cast(pl.String)))
    distinct, counts = column.alias("value").value_counts().drop_nulls()
    texts = distinct.cast(pl.String).alias("")
    return ColumnProfile(Vocabulary.fit(texts, counts), TextFormat.fit(texts))
