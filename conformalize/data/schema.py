"""The form that X had at fit, and the one conversion of any container to that form."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
import polars as pl
from scipy import sparse

from conformalize.data.caching import UncachedState
from conformalize.data.column_converter import MIN_UNSEEN_WARNING_ROWS, ColumnConverter
from conformalize.data.column_profile import ColumnProfile, profile_column
from conformalize.data.containers import (
    as_matrix,
    as_polars,
    as_series,
    find_columns,
    get_column_names,
    get_record_values,
    get_shape,
    is_frame,
    is_numeric_pandas,
    is_pandas,
    is_records,
    select_columns,
    to_indexable,
)
from conformalize.data.dtypes import drop_name
from conformalize.data.pandas_columns import (
    PandasColumnConverter,
    PandasValues,
    build_object_array,
    build_pandas_frame,
    parse_dtype,
    profile_objects,
    profile_pandas_column,
    replace_pandas_columns,
)
from conformalize.data.persistence import storable
from conformalize.data.python_values import build_series
from conformalize.data.types import ColumnKey, Features, FeaturesLike

if TYPE_CHECKING:
    import pandas as pd

# "other" is a container without recorded columns: a sparse matrix, a list, or an array that is not a matrix.
type Container = Literal["polars", "pandas", "numeric_array", "object_array", "other"]

_EMPTY_PROFILE = ColumnProfile()
_FLOAT64 = np.dtype(np.float64)


@storable("input_schema", "container n_features names template dtype_names profiles ignored_indices key_indices")
@dataclass(frozen=True, eq=False)
class InputSchema(UncachedState):
    """Converts X to the container, column order, dtypes and spelling that it had at fit, or raises.

    Examples
    --------
    >>> schema = InputSchema.fit(pl.DataFrame({"store": ["007", "012"], "area": [1.5, 2.0]}))
    >>> schema.convert([{"area": "3", "store": 7}], "the model").rows()
    [('007', 3.0)]
    """

    container: Container = "other"
    n_features: int | None = None
    names: list[ColumnKey] | None = None
    template: pl.DataFrame | None = None  # no rows, and the dtype of each column's values
    dtype_names: list[str] = field(default_factory=list)  # of each pandas column, or of a numeric array, or "list"
    profiles: dict[int, ColumnProfile] = field(default_factory=dict)  # by column index
    ignored_indices: frozenset[int] = frozenset()
    key_indices: frozenset[int] = frozenset()

    @classmethod
    def fit(cls, X: Features) -> Self:
        """Record the form of X, which is a result of `to_indexable`."""
        if isinstance(X, pl.DataFrame):
            descriptions = [(column.dtype, profile_column(drop_name(column))) for column in X]
            return cls._from_descriptions("polars", get_column_names(X), descriptions, [])
        if is_pandas(X):
            names = get_column_names(X)
            find_columns(names, names)  # raises for a repeated name
            descriptions = [profile_pandas_column(column) for _, column in X.items()]
            return cls._from_descriptions("pandas", names, descriptions, list(map(str, X.dtypes)))
        shape = get_shape(X)
        if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "biuf":
            return cls("numeric_array", shape[1], dtype_names=[X.dtype.name])
        if len(shape) == 2 and _is_object_table(X):
            descriptions = [profile_objects(as_series(column, keep_mixed=True), column) for column in as_matrix(X).T]
            return cls._from_descriptions("object_array", None, descriptions, [])
        if len(shape) == 2 and isinstance(X, list | tuple) and _is_numeric_table(X):
            return cls("numeric_array", shape[1], dtype_names=["list"])
        return cls("other", shape[1] if len(shape) > 1 else None)

    @classmethod
    def _from_descriptions(
        cls,
        container: Container,
        names: list[ColumnKey] | None,
        descriptions: list[tuple[pl.DataType, ColumnProfile | None]],
        dtype_names: list[str],
    ) -> Self:
        template = _build_template(dtype for dtype, _ in descriptions)
        profiles = {index: profile for index, (_, profile) in enumerate(descriptions) if profile is not None}
        return cls(container, len(descriptions), names, template, dtype_names, profiles)

    def get_feature_count(self) -> int:
        """scikit-learn's `n_features_in_`."""
        if self.n_features is None:
            raise AttributeError("n_features_in_ is not defined, because X had no columns at fit.")
        return self.n_features

    def get_feature_names(self) -> np.ndarray:
        """scikit-learn's `feature_names_in_`."""
        if self.names is None or not all(isinstance(name, str) for name in self.names):
            raise AttributeError("feature_names_in_ is not defined, because X had no string column names at fit.")
        return np.array(self.names, dtype=object)

    def restrict(self, columns: Iterable[ColumnKey], key_columns: Iterable[ColumnKey] = ()) -> Self:
        """A schema that holds values only of `columns`, and accepts any dtype and values in the other columns.

        Parameters
        ----------
        columns : iterable of names or indices
            The columns that affect a result. The others must still be present in X.
        key_columns : iterable of names or indices
            The columns that define Mondrian categories or series. If one has a fixed list of categories, an unseen
            value is appended to the list. In other such columns it becomes null.
        """
        key_indices = self._find_indices(key_columns)
        used = self._find_indices(columns) | key_indices
        return replace(
            self,
            template=None if self.template is None else self._restrict_template(self.template, used),
            profiles={index: profile for index, profile in self.profiles.items() if index in used},
            ignored_indices=frozenset(range(self.n_features or 0)) - used,
            key_indices=key_indices,
        )

    @staticmethod
    def _restrict_template(template: pl.DataFrame, used: frozenset[int]) -> pl.DataFrame:
        """Only the template of a version 1 file has Enum dtypes."""
        dtypes = enumerate(template.schema.items())
        replaced = {name: pl.String for index, (name, dtype) in dtypes if dtype == pl.Enum and index not in used}
        return pl.DataFrame(schema={**template.schema, **replaced})

    def _find_indices(self, columns: Iterable[ColumnKey]) -> frozenset[int]:
        """An integer that is not a name is an index."""
        indices_by_name = {str(name): index for index, name in enumerate(self.names or [])}
        width, indices = self.n_features or 0, set()
        for key in columns:
            if indices_by_name and str(key) in indices_by_name:
                indices.add(indices_by_name[str(key)])
            elif not isinstance(key, str) and -width <= key < width:
                indices.add(int(key) % width)
            else:
                raise ValueError(f"X had no column {key!r} at fit.")
        return frozenset(indices)

    def convert(self, X: FeaturesLike, owner: str) -> Features:
        """X as it was at fit. X itself is returned if it needs no change, and is never modified.

        Raises TypeError for a column whose values cannot be read as the fitted dtype, and ValueError for a missing
        column. `owner` is the name of the caller in messages.
        """
        if type(X) is np.ndarray and X.dtype is self._array_dtype and X.shape[1:] == (self.n_features,):
            return X
        if self.container == "pandas" and is_pandas(X):
            return self._convert_pandas(X)
        rows = self._select_fitted_columns(to_indexable(X), owner)
        if self.container == "other":
            return as_polars(rows).to_numpy() if is_frame(rows) else rows
        if self.container == "numeric_array":
            return self._convert_to_numeric_array(rows)
        if self.container == "pandas" and is_pandas(rows):
            return self._convert_pandas(rows)
        if self.container == "polars" and isinstance(rows, pl.DataFrame):
            return self._convert_polars(rows)
        columns = self._read_columns(rows)
        for converter, column in zip(self._converters, columns, strict=True):
            converter.warn_if_unseen(column)
        return self._build_container(columns)

    def _select_fitted_columns(self, X: Features, owner: str) -> Features:
        if self.names is not None:
            if is_frame(X):
                selected: Features = select_columns(X, self.names)
                return selected
            if is_records(X):
                return X
            if isinstance(X, list) and X and set(getattr(X[0], "_fields", [None])) >= set(self.names):
                return [dict(zip(row._fields, row, strict=True)) for row in X]  # named tuples
        if self.n_features is not None:
            if is_records(X):
                raise ValueError(f"X is a list of dicts, but {owner} was fitted on columns without names.")
            shape = get_shape(X)
            if len(shape) < 2:
                raise ValueError(f"X has shape {shape}, but needs rows and columns. Reshape your data to (rows, -1).")
            if shape[1] != self.n_features:
                raise ValueError(
                    f"X has {shape[1]} features, but {owner} is expecting {self.n_features} features as input."
                )
        return X

    def _read_columns(self, X: Features) -> list[pl.Series]:
        """Each column with the types that its values have in X."""
        if isinstance(X, pl.DataFrame):
            return X.get_columns()
        if is_records(X):
            return [build_series(get_record_values(X, name), keep_mixed=True) for name in self.names or []]
        if is_pandas(X):
            if set(X.dtypes.tolist()) == {_FLOAT64}:
                return as_polars(X).get_columns()
            return [as_series(column, keep_mixed=True) for _, column in X.items()]
        if isinstance(X, list | tuple):
            return [build_series(values, keep_mixed=True) for values in zip(*X, strict=True)]
        return [as_series(column, keep_mixed=True) for column in as_matrix(X).T]

    def _build_container(self, columns: list[pl.Series]) -> Features:
        pairs = list(zip(self._converters, columns, strict=True))
        if self.container == "polars":
            return pl.DataFrame(
                {
                    str(converter.name): converter.convert_to_polars(column, is_from_polars=False)
                    for converter, column in pairs
                }
            )
        if self.container == "object_array":
            return np.column_stack(
                [build_object_array(converter.cast(column), converter) for converter, column in pairs]
            )
        values = [
            converter.build_values(converter.converter.cast(column))
            for converter, column in zip(self._pandas_converters, columns, strict=True)
        ]
        return build_pandas_frame(values, self._pandas_names)

    def _convert_polars(self, X: pl.DataFrame) -> pl.DataFrame:
        if X.height >= MIN_UNSEEN_WARNING_ROWS:
            for index in self._category_indices:
                self._converters[index].warn_if_unseen(X.to_series(index))
        dtypes = X.dtypes
        indices: Iterable[int] = self._marker_indices
        if dtypes != self._matched_dtypes[0]:
            indices = range(len(dtypes))
        changed = {}
        for index in indices:
            column = X.to_series(index)
            converted = self._converters[index].convert_to_polars(column, is_from_polars=True)
            if converted is not column:
                changed[index] = converted
        if not changed:
            self._matched_dtypes[0] = dtypes
            return X
        return pl.DataFrame({column.name: changed.get(index, column) for index, column in enumerate(X)})

    def _convert_pandas(self, X: pd.DataFrame) -> pd.DataFrame:
        if X.columns.tolist() != self.names:  # `set_axis` restores integer names that a file has as text
            X = select_columns(X, self.names or []).set_axis(self._pandas_names, axis="columns")
        if self._category_indices and len(X) >= MIN_UNSEEN_WARNING_ROWS:
            for index in self._category_indices:
                self._pandas_converters[index].warn_if_unseen(X, index)
        dtypes = X.dtypes.tolist()
        if self._is_float64 and set(dtypes) != {_FLOAT64} and is_numeric_pandas(X):
            return X.astype(_FLOAT64)
        changed: dict[int, PandasValues] = {}
        for index, (converter, dtype) in enumerate(zip(self._pandas_converters, dtypes, strict=True)):
            if (
                not converter.accepts_dtype(dtype)
                and (values := converter.convert_pandas(X.iloc[:, index])) is not None
            ):
                changed[index] = values
        return replace_pandas_columns(X, changed) if changed else X

    def _convert_to_numeric_array(self, X: Features) -> Features:
        dtype = self._array_dtype
        if sparse.issparse(X) or (dtype is None and isinstance(X, list | tuple) and _is_numeric_table(X)):
            return X
        matrix = _read_matrix(X)
        if matrix is None or matrix.dtype.kind not in "biufc":
            columns = zip(self._converters, self._read_columns(X), strict=True)
            matrix = np.column_stack([_to_numbers(converter.cast(column)) for converter, column in columns])
        if dtype is None or matrix.dtype == dtype or matrix.dtype.kind == "c":
            return matrix
        if dtype.kind == "f":
            return matrix.astype(dtype)
        with np.errstate(invalid="ignore"):
            exact = matrix.astype(dtype)
        return exact if (exact == matrix).all() else matrix

    @cached_property
    def _converters(self) -> list[ColumnConverter]:
        keys = self.names or range(self.n_features or 0)
        if self.template is not None:
            dtypes = self.template.dtypes
        elif self.container == "pandas":  # only in a version 1 file
            dtypes = list(map(parse_dtype, self.dtype_names))
        else:
            dtypes = [pl.Int64() if "int" in self.dtype_names[0] else pl.Float64()] * len(keys)
        return [
            ColumnConverter(
                key,
                dtype,
                self.profiles.get(index, _EMPTY_PROFILE),
                is_ignored=index in self.ignored_indices,
                is_key=index in self.key_indices,
            )
            for index, (key, dtype) in enumerate(zip(keys, dtypes, strict=True))
        ]

    @cached_property
    def _array_dtype(self) -> np.dtype | None:
        is_array = self.container == "numeric_array" and self.dtype_names != ["list"]
        return np.dtype(self.dtype_names[0]) if is_array else None

    @cached_property
    def _is_float64(self) -> bool:
        return set(self.dtype_names) == {"float64"}

    @cached_property
    def _pandas_converters(self) -> list[PandasColumnConverter]:
        return list(map(PandasColumnConverter, self._converters, self.dtype_names, strict=True))

    @cached_property
    def _pandas_names(self) -> pd.Index:
        import pandas as pd

        return pd.Index(self.names)

    @cached_property
    def _category_indices(self) -> list[int]:
        return [index for index, converter in enumerate(self._converters) if converter.vocabulary is not None]

    @cached_property
    def _marker_indices(self) -> list[int]:
        return [index for index, profile in self.profiles.items() if profile.missing_marker is not None]

    @cached_property
    def _matched_dtypes(self) -> list[list[pl.DataType] | None]:
        """One element: the dtypes of the last polars frame that needed no change."""
        return [None]


def _build_template(dtypes: Iterable[pl.DataType]) -> pl.DataFrame:
    """A frame without rows. The profile has the categories of an Enum, and an Object column cannot be stored."""
    replacements = {pl.Enum: pl.String(), pl.Object: pl.Null()}
    return pl.DataFrame(
        schema={str(index): replacements.get(dtype.base_type(), dtype) for index, dtype in enumerate(dtypes)}
    )


def _is_object_table(X: Features) -> bool:
    """Whether a container with rows and columns has text or objects. A list of only text may hold tokens instead."""
    if isinstance(X, list | tuple):
        is_text = {isinstance(value, str) for value in X[0]}
        return is_text == {True, False} and all(value is None or np.isscalar(value) for value in X[0])
    return isinstance(X, np.ndarray) and X.dtype.kind in "OUT"


def _is_numeric_table(rows: Features) -> bool:
    """Whether a list of rows of equal length holds only numbers."""
    try:
        matrix = np.asarray(rows)
    except ValueError:  # nested lists of unequal length
        return False
    return matrix.ndim == 2 and matrix.dtype.kind in "biuf"


def _read_matrix(X: Features) -> np.ndarray | None:
    """X as an array, or None for a frame whose columns must be converted one by one."""
    if isinstance(X, pl.DataFrame):
        return X.to_numpy() if all(dtype.is_integer() or dtype.is_float() for dtype in set(X.dtypes)) else None
    if is_pandas(X):
        return X.to_numpy() if is_numeric_pandas(X) else None
    return np.asarray(X)


def _to_numbers(column: pl.Series) -> np.ndarray:
    """NaN replaces an ignored column that is not numeric."""
    return column.to_numpy() if column.dtype.is_numeric() else np.full(len(column), np.nan)
