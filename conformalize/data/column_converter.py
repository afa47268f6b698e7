"""The conversion of one column's values to the form that they had at fit."""

from functools import cached_property

import numpy as np
import polars as pl

from conformalize.data.casting import CastError, cast_values
from conformalize.data.category_list import CategoryList
from conformalize.data.column_profile import ColumnProfile
from conformalize.data.containers import stringify_objects
from conformalize.data.dtypes import drop_name, is_text
from conformalize.data.errors import warn
from conformalize.data.text_format import TextFormat
from conformalize.data.types import ColumnKey
from conformalize.data.vocabulary import Vocabulary

MIN_UNSEEN_WARNING_ROWS = 100
PROBE_ROWS = 8  # a seen value among the first rows rules out the warning
_MAX_DISTINCT_FRACTION = 0.5  # above this, a batch of unseen values is to be expected


class ColumnConverter:
    """Casts values to the fitted dtype and spelling. `InputSchema` builds one for each column, and caches it.

    The dtype Null accepts any values. If `is_ignored`, values that cannot be cast are passed on unchanged.
    """

    def __init__(
        self, name: ColumnKey, dtype: pl.DataType, profile: ColumnProfile, is_ignored: bool, is_key: bool
    ) -> None:
        self.name, self.dtype, self.profile, self.is_ignored, self.is_key = name, dtype, profile, is_ignored, is_key
        self.categories = profile.categories
        if isinstance(dtype, pl.Enum):  # only in a version 1 file
            self.categories = CategoryList(values=dtype.categories)
        self.value_dtype = dtype if self.categories is None else self.categories.dtype
        self.is_text = is_text(self.value_dtype)
        self.dtype_name = str(dtype) if self.categories is None else "Enum"
        self._matched_enum: pl.DataType | None = None

    def cast(self, column: pl.Series, given_dtype: object = None) -> pl.Series:
        """The values as an unnamed column, with text as String. An error names `given_dtype` if it is not None."""
        column = drop_name(column)
        try:
            if self.categories is not None and self.categories.intervals is not None:
                column = stringify_objects(column)
            if self.is_text:
                return self._text_format.restore_text(column, self.vocabulary)
            return column if self.value_dtype == pl.Null else cast_values(column, self.value_dtype)
        except CastError as error:
            if self.is_ignored:
                return column
            given = str(column.dtype if given_dtype is None else given_dtype).partition("(categories")[0]
            content = "holds text of" if is_text(column.dtype) else "has"
            raise TypeError(
                f"Column {self.name!r} {content} dtype {given}, but had dtype {self.dtype_name} at fit. {error}"
            ) from None

    def convert_to_polars(self, column: pl.Series, is_from_polars: bool) -> pl.Series:
        """The column that a model fitted on polars expects. In other containers, NaN is a missing value."""
        dtype = column.dtype
        if self.categories is not None:
            return column if self._is_fitted_enum(dtype) else self._build_enum(self.cast(column), self.categories)
        if dtype != self.dtype:
            column = self.cast(column)
            if self.is_text and column.dtype == pl.String:
                return column.cast(self.dtype)
            dtype = column.dtype
        if not dtype.is_float():
            return column
        if self.profile.missing_marker == "nan":
            return pl.Series(column.to_numpy()) if column.has_nulls() else column
        if is_from_polars and self.profile.missing_marker is None:
            return column
        values = column.to_numpy()
        return pl.Series(values, nan_to_null=True) if np.isnan(values).sum() > column.null_count() else column

    def warn_if_unseen(self, column: pl.Series) -> None:
        """Warn if a large batch of a category column has no value that was seen at fit."""
        vocabulary = self.vocabulary
        if vocabulary is None or self.is_ignored or len(column) < MIN_UNSEEN_WARNING_ROWS:
            return
        if column.dtype == pl.String and vocabulary.has_frequent_text(column[0]):
            return
        if self.has_seen_value(column.head(PROBE_ROWS)):
            return
        values = self.cast(column).drop_nulls()
        if len(values) < MIN_UNSEEN_WARNING_ROWS:
            return
        distinct = values.unique(maintain_order=True)
        has_categories = len(vocabulary.values) > 0 or len(distinct) <= _MAX_DISTINCT_FRACTION * len(values)
        if has_categories and (vocabulary.encode(distinct) < 0).all():
            warn(
                f"None of the {len(values)} values in column {self.name!r} was seen at fit; the first is "
                f"{distinct[0]!r}. Check their spelling. The coverage guarantee does not extend to new categories."
            )

    def has_seen_value(self, column: pl.Series, given_dtype: object = None) -> bool:
        return self.vocabulary is not None and bool((self.vocabulary.encode(self.cast(column, given_dtype)) >= 0).any())

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return self.profile.vocabulary if self.categories is None else self.categories.lookup

    @cached_property
    def _text_format(self) -> TextFormat:
        if self.profile.text_format is not None:
            return self.profile.text_format
        if self.categories is not None:
            return TextFormat.fit(self.categories.clear_values)
        return TextFormat([(0, 0)])  # the spelling is unknown, so numbers are not padded

    def _is_fitted_enum(self, dtype: pl.DataType) -> bool:
        if self.categories is None or not isinstance(dtype, pl.Enum):
            return False
        if dtype != self._matched_enum and not self.categories.has_same_values(dtype.categories):
            return False
        self._matched_enum = dtype
        return True

    def _build_enum(self, texts: pl.Series, categories: CategoryList) -> pl.Series:
        _, names = categories.encode(texts, self.is_key)
        return texts.cast(pl.Enum(categories.clear_values if names is None else names), strict=False)
