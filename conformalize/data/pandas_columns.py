"""The pandas side of `InputSchema`. pandas is optional, so each function that needs it imports it."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from conformalize.data.category_list import CategoryList
from conformalize.data.column_converter import PROBE_ROWS, ColumnConverter
from conformalize.data.column_profile import ColumnProfile, profile_categories, profile_column
from conformalize.data.containers import as_series, stringify_objects
from conformalize.data.dtypes import drop_name
from conformalize.data.python_values import build_series

if TYPE_CHECKING:
    import pandas as pd

type PandasDtype = np.dtype | pd.api.extensions.ExtensionDtype
type PandasValues = np.ndarray | pd.api.extensions.ExtensionArray

_OBJECT = np.dtype(object)
_TEXT_DTYPE_PREFIXES = ("str", "large_string")


def profile_pandas_column(column: pd.Series) -> tuple[pl.DataType, ColumnProfile | None]:
    """The polars dtype of the values, and their profile. The dtype is Null if polars has none for them."""
    if isinstance(column.dtype, np.dtype) and column.dtype != object:
        return as_series(column.to_numpy()[:0]).dtype if column.dtype.kind != "c" else pl.Null(), None
    if column.dtype.name == "category":
        profile = _profile_category_column(column)
        return pl.Null() if profile.categories is None else profile.categories.dtype, profile
    if column.dtype.kind in "biuf":
        return parse_dtype(str(column.dtype)), None
    values = drop_name(as_series(column, keep_mixed=True))
    return profile_objects(values, column.to_numpy() if column.dtype == object else None)


def profile_objects(values: pl.Series, objects: np.ndarray | None) -> tuple[pl.DataType, ColumnProfile]:
    """Like `profile_pandas_column`. `objects` is the object array that `values` was read from, if there is one."""
    profile = profile_column(values) or ColumnProfile()
    if objects is not None and values.has_nulls():  # encoders distinguish None from NaN
        is_none = objects[values.is_null().arg_max()] is None
        profile = replace(profile, missing_marker="null" if is_none else "nan")
    if values.dtype.is_decimal():  # Python's Decimal has no fixed scale
        return pl.Decimal(38, getattr(values.dtype, "scale", 0)), profile
    return pl.Null() if values.dtype == pl.Object else values.dtype, profile


def _profile_category_column(column: pd.Series) -> ColumnProfile:
    categories, codes = column.array.categories, column.array.codes
    values = stringify_objects(build_series(categories.tolist()))
    if categories.dtype == np.float32:
        values = values.cast(pl.Float32)
    if hasattr(categories, "left") and categories.left.dtype.kind in "iuf":
        intervals = categories.left.to_numpy(), categories.right.to_numpy(), categories.closed
        return ColumnProfile(categories=CategoryList(None, values, column.array.ordered, intervals))
    counts = np.bincount(codes[codes >= 0], minlength=len(categories))
    return profile_categories(values, counts, column.array.ordered)


def parse_dtype(name: str) -> pl.DataType:
    """The polars dtype for the values of a pandas dtype, or Null if the name does not determine it."""
    import pandas as pd

    if name.startswith(_TEXT_DTYPE_PREFIXES) and not name.startswith("struct"):
        return pl.String()
    dtype = _parse_pandas_dtype(name)
    if dtype is None or dtype.kind not in "biufmM":
        return pl.Null()
    if dtype.kind in "mM":
        return as_series(pd.Series([0], dtype=dtype)).dtype
    return as_series(np.empty(0, getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)))).dtype


def _parse_pandas_dtype(name: str) -> PandasDtype | None:
    import pandas as pd

    try:
        return pd.api.types.pandas_dtype(name)
    except TypeError, NotImplementedError, ImportError:  # pyarrow dtypes with parameters cannot be parsed
        return None


def build_object_array(values: pl.Series, converter: ColumnConverter) -> np.ndarray:
    """Python objects, with the marker of missing values that the column had at fit."""
    objects = np.fromiter(values.to_list(), object, len(values))
    if values.has_nulls() and converter.profile.missing_marker != "null":
        objects[values.is_null().to_numpy()] = np.nan
    return objects


class PandasColumnConverter:
    """Builds the column that a model fitted on pandas expects."""

    def __init__(self, converter: ColumnConverter, dtype_name: str) -> None:
        self.converter, self.dtype_name = converter, dtype_name
        converter.dtype_name = dtype_name
        self.dtype = _parse_pandas_dtype(dtype_name)
        self._is_object = dtype_name == "object"
        self._matched_dtype: PandasDtype | None = None

    def accepts_dtype(self, dtype: PandasDtype) -> bool:
        """Whether every column of this dtype can be passed on unchanged."""
        if dtype is self._matched_dtype:
            return True
        if self.converter.categories is not None:
            is_match = dtype.name == "category" and self._has_fitted_categories(dtype, self.converter.categories)
        elif self._is_object or self.dtype_name.startswith("dictionary"):  # an Arrow dictionary is always decoded
            is_match = False
        else:
            is_match = (self.dtype is not None and dtype == self.dtype) or str(dtype) == self.dtype_name
        if is_match:
            self._matched_dtype = dtype
        return is_match

    def warn_if_unseen(self, X: pd.DataFrame, index: int) -> None:
        """`ColumnConverter.warn_if_unseen`, which converts the whole column only if no first value was seen at fit."""
        vocabulary, first = self.converter.vocabulary, X.iat[0, index]
        if vocabulary is None or (isinstance(first, str) and vocabulary.has_frequent_text(first)):
            return
        column = X.iloc[:, index]
        if not self.converter.has_seen_value(as_series(column.iloc[:PROBE_ROWS], keep_mixed=True), column.dtype):
            self.converter.warn_if_unseen(as_series(column, keep_mixed=True))

    def convert_pandas(self, column: pd.Series) -> PandasValues | None:
        """The converted values, or None if `column` can be passed on unchanged."""
        import pandas as pd

        converter, dtype = self.converter, column.dtype
        if self._is_object and converter.dtype == pl.Null:
            objects = column.to_numpy(dtype=object)
            return np.where(pd.isna(objects), None if converter.profile.missing_marker == "null" else np.nan, objects)
        if self._is_object and dtype == _OBJECT:
            if converter.is_ignored:
                return None
            if converter.is_text and pd.api.types.infer_dtype(column.to_numpy(), skipna=False) == "string":
                return None
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf" and self.dtype_name in ("float32", "float64"):
            return column.to_numpy(self.dtype)
        values = converter.cast(as_series(column, keep_mixed=True), dtype)
        if converter.dtype.is_nested() and self._is_object and dtype == _OBJECT:
            return None  # polars would convert arrays and tuples to lists
        return self.build_values(values)

    def build_values(self, values: pl.Series) -> PandasValues:
        """A pandas column for the result of `ColumnConverter.cast`."""
        import pandas as pd

        converter = self.converter
        if converter.categories is not None:
            return self._build_categorical(values, converter.categories)
        if self.dtype_name == "category":  # an ignored column
            return pd.Categorical(
                stringify_objects(values).to_list() if not values.dtype.is_nested() else [None] * len(values)
            )
        if self._is_object or values.dtype == pl.Object:
            return build_object_array(values, converter)
        if values.dtype != converter.dtype and converter.dtype != pl.Null:  # a wider number, or an ignored column
            return values.to_numpy(writable=True)
        if isinstance(self.dtype, np.dtype):
            if values.dtype == pl.Boolean and values.has_nulls():
                return values.cast(pl.Float64).to_numpy(writable=True)
            array = values.to_numpy(writable=True)
            return array.astype(self.dtype, copy=False) if self.dtype.kind in "mM" else array
        if self.dtype is None:
            return pd.arrays.ArrowExtensionArray(values.to_arrow(compat_level=pl.CompatLevel.oldest()))
        if isinstance(self.dtype, pd.DatetimeTZDtype):
            return pd.array(values.to_numpy()).tz_localize("UTC").astype(self.dtype)
        try:
            return pd.array(values.to_list(), dtype=self.dtype)
        except TypeError, ValueError:
            if converter.is_ignored:
                return build_object_array(values, converter)
            raise TypeError(
                f"Column {converter.name!r} has dtype {values.dtype}, but had dtype {self.dtype_name} at fit."
            ) from None

    def _has_fitted_categories(self, dtype: pd.CategoricalDtype, categories: CategoryList) -> bool:
        if dtype.ordered != categories.is_ordered:
            return False
        if categories.lookup.rare_indices is None:
            given, fitted = dtype.categories, self._category_dtype.categories
            is_text = given.inferred_type == "string"
            return bool((is_text or given.dtype == fitted.dtype) and given.equals(fitted))
        return categories.has_same_values(build_series(dtype.categories.tolist(), keep_mixed=True))

    def _build_categorical(self, values: pl.Series, categories: CategoryList) -> pd.Categorical:
        import pandas as pd

        codes, names = categories.encode(values, self.converter.is_key and categories.intervals is None)
        dtype = self._category_dtype if names is None else pd.CategoricalDtype(names.to_list(), categories.is_ordered)
        return pd.Categorical.from_codes(codes, dtype=dtype, validate=False)

    @cached_property
    def _category_dtype(self) -> pd.CategoricalDtype:
        import pandas as pd

        categories = self.converter.categories
        assert categories is not None
        if categories.intervals is not None:
            return pd.CategoricalDtype(pd.IntervalIndex.from_arrays(*categories.intervals), categories.is_ordered)
        return pd.CategoricalDtype(categories.clear_values.to_list(), categories.is_ordered)


def build_pandas_frame(columns: list[PandasValues], names: pd.Index) -> pd.DataFrame:
    import pandas as pd

    frame = pd.DataFrame({key: _preserve_dtype(values, None) for key, values in enumerate(columns)}, copy=False)
    frame.columns = names
    return frame


def replace_pandas_columns(X: pd.DataFrame, values_by_index: dict[int, PandasValues]) -> pd.DataFrame:
    frame = X.copy(deep=False)
    for index, values in values_by_index.items():
        frame.isetitem(index, _preserve_dtype(values, frame.index))
    return frame


def _preserve_dtype(values: PandasValues, index: pd.Index | None) -> PandasValues | pd.Series:
    """pandas would infer a dtype for a bare object array."""
    import pandas as pd

    return pd.Series(values, index, object, copy=False) if values.dtype == object else values
