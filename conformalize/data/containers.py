"""Row and column selection in arrays, pandas and polars, and conversion between them. The only narwhals import."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeGuard

import narwhals.dependencies as libraries
import numpy as np
import polars as pl
from scipy import sparse
from sklearn.utils import _safe_indexing

from conformalize.data.dtypes import drop_name
from conformalize.data.python_values import build_series
from conformalize.data.tensors import convert_tensor, is_data_loader, is_tensor, read_loader_features, read_loader_pairs
from conformalize.data.types import ColumnKey, ColumnLike, Features, FeaturesLike, Frame, RowIndex, TargetLike

if TYPE_CHECKING:
    import pandas as pd

type Records = Sequence[Mapping[ColumnKey, object]]

_MAX_BLOCK_COPY_ROWS = 10_000  # up to this size, one copy of a pandas frame is faster than access to each column
_MAX_REPORTED_COLUMNS = 10
_NATIVE_TYPES = (np.ndarray, pl.DataFrame, pl.Series)  # tested first, since a negative answer from narwhals is slow


def is_pandas(X: object) -> TypeGuard[pd.DataFrame]:
    return not isinstance(X, _NATIVE_TYPES) and libraries.is_pandas_dataframe(X)


def is_pandas_series(values: object) -> TypeGuard[pd.Series]:
    return not isinstance(values, _NATIVE_TYPES) and libraries.is_pandas_series(values)


def is_frame(X: object) -> TypeGuard[Frame]:
    return isinstance(X, pl.DataFrame) or is_pandas(X)


def is_records(X: object) -> TypeGuard[Records]:
    """Whether X is a non-empty list with one dict for each row."""
    return isinstance(X, list | tuple) and len(X) > 0 and isinstance(X[0], Mapping)


def is_numeric_pandas(X: object) -> TypeGuard[pd.DataFrame]:
    """Whether X is a pandas frame whose `to_numpy` gives a numeric matrix."""
    return is_pandas(X) and all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in X.dtypes.tolist())


def to_indexable(X: Any) -> Features:
    """X in a container whose rows can be counted and selected. A container with named columns keeps the names."""
    if isinstance(X, np.ndarray):
        if X.dtype.names and X.ndim == 1:
            return _build_frame({name: X[name] for name in X.dtype.names})
        return np.asarray(X)
    if isinstance(X, pl.DataFrame | list | tuple | pl.Series) or is_pandas(X) or is_pandas_series(X):
        return X
    if isinstance(X, pl.LazyFrame):
        return X.collect()
    if sparse.issparse(X):
        return X.tocsr()
    if isinstance(X, Mapping):
        has_only_columns = all(hasattr(value, "__len__") and not isinstance(value, str | bytes) for value in X.values())
        return _build_frame(X) if has_only_columns else [X]
    if is_tensor(X):
        return convert_tensor(X)
    if is_data_loader(X):
        return read_loader_features(X)
    if hasattr(X, "__dask_graph__"):
        return to_indexable(X.compute())
    if hasattr(X, "__arrow_c_stream__") and hasattr(X, "schema"):
        return pl.DataFrame(X)
    if hasattr(X, "__array__"):
        return _build_frame({name: X[name] for name in X.columns}) if hasattr(X, "columns") else np.asarray(X)
    raise TypeError(
        f"X must be an array, a sparse matrix, a list, a dict of columns or a data frame, got {type(X).__name__}."
    )


def _build_frame(columns: Mapping[str, ColumnLike]) -> pl.DataFrame:
    lengths = {name: count_rows(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns of X must have equal lengths, got {lengths}.")
    return pl.DataFrame({str(name): as_series(values, keep_mixed=True) for name, values in columns.items()})


def count_rows(X: Any) -> int:
    return int(X.shape[0]) if hasattr(X, "shape") else len(X)


def get_shape(X: Any) -> tuple[int, ...]:
    if hasattr(X, "shape"):
        return tuple(X.shape)
    # Lists of tokens differ in length, and have no columns.
    is_table = len(X) > 0 and isinstance(X[0], list | tuple | np.ndarray) and len(set(map(len, X))) == 1
    return (len(X), len(X[0])) if is_table else (len(X),)


def take_rows[Container](X: Container, rows: RowIndex) -> Container:
    """The rows at these indices, in the same container."""
    selected: Container = X[rows] if isinstance(X, np.ndarray | pl.DataFrame | pl.Series) else _safe_indexing(X, rows)  # type: ignore[assignment]
    return selected


def get_column_names(X: Frame | pl.LazyFrame) -> list[ColumnKey]:
    if isinstance(X, pl.LazyFrame):
        return list(X.collect_schema().names())
    return list(X.columns if isinstance(X, pl.DataFrame) else X.columns.tolist())


def select_columns(X: Frame | pl.LazyFrame, names: Sequence[ColumnKey]) -> Any:
    """These columns in this order, in the same container. The name `0` matches `"0"`, and no name is a pattern."""
    present = get_column_names(X)
    if present == names:
        return X
    indices = find_columns(present, names)
    if isinstance(X, pl.DataFrame):
        return pl.DataFrame({str(present[index]): X.to_series(index) for index in indices})
    if isinstance(X, pl.LazyFrame):
        return X.select(pl.nth(indices))
    return X.take(indices, axis=1)


def take_columns(X: Features, keys: Sequence[ColumnKey]) -> Features:
    """Columns of a frame by name, and of another container by index. A list of rows gives an array."""
    if is_frame(X):
        selected: Features = select_columns(X, keys)
        return selected
    if isinstance(X, np.ndarray) and X.shape[1:] == (len(keys),) and keys == list(range(len(keys))):
        return X
    indices = list(map(int, keys))
    return sparse.csr_matrix(X)[:, indices] if sparse.issparse(X) else as_matrix(X)[:, indices]


def find_columns(present: Sequence[ColumnKey], names: Sequence[ColumnKey]) -> list[int]:
    """The index in `present` of each of `names`, which must occur exactly once."""
    texts = list(map(str, present))
    indices = {text: index for index, text in enumerate(texts)}
    if missing := [name for name in names if str(name) not in indices]:
        noun = "columns" if len(missing) > 1 else "column"
        raise ValueError(f"X lacks the {noun} {', '.join(map(repr, missing[:_MAX_REPORTED_COLUMNS]))}.")
    if len(indices) < len(texts) and (repeated := [name for name in names if texts.count(str(name)) > 1]):
        raise ValueError(f"X has more than one column named {repeated[0]!r}.")
    return [indices[str(name)] for name in names]


def get_record_values(records: Records, name: ColumnKey) -> list[object]:
    """The value of the key `name` in each record."""
    try:
        return [record[name] for record in records]
    except KeyError:
        pass
    values = []
    for row, record in enumerate(records):
        keys = [key for key in record if str(key) == str(name)]
        if not keys:
            raise ValueError(f"X lacks the column {name!r} in record {row}. Pass None for a missing value.")
        values.append(record[keys[0]])
    return values


def split_target(X: FeaturesLike, y: TargetLike | None) -> tuple[FeaturesLike, TargetLike]:
    """X and y, where y may be the name of a column of X, or None if X is a DataLoader of both."""
    if y is None:
        if not is_data_loader(X):
            raise ValueError("This call requires y to be passed, but the target y is None.")
        return read_loader_pairs(X)
    if not isinstance(y, str):
        return X, y
    rows = to_indexable(X)
    if is_records(rows):
        features = [{name: value for name, value in record.items() if name != y} for record in rows]
        return features, pl.DataFrame({y: build_series(get_record_values(rows, y))})
    if not is_frame(rows):
        raise ValueError(f"y={y!r} names a column, but X has no column names.")
    return select_columns(rows, [name for name in get_column_names(rows) if name != y]), select_columns(rows, [y])


def map_lazy_batches(X: pl.LazyFrame, function: Callable[[pl.DataFrame], pl.DataFrame]) -> pl.LazyFrame:
    """Stream X through a function that returns one row for each input row. polars calls it from several threads."""
    output_schema = function(pl.DataFrame(schema=X.collect_schema())).schema
    return X.map_batches(function, schema=output_schema, streamable=True)


def iter_batches(count: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def as_polars(X: FeaturesLike) -> pl.DataFrame:
    """A frame, records or a dense two-dimensional array as a polars frame. pandas' missing values become nulls."""
    rows = to_indexable(X)
    if isinstance(rows, pl.DataFrame):
        return rows
    if is_pandas(rows):
        return _convert_pandas_frame(rows)
    if is_records(rows):
        names = dict.fromkeys(name for record in rows for name in record)
        return pl.DataFrame({str(name): build_series(get_record_values(rows, name)) for name in names})
    return pl.DataFrame({f"x{index}": as_series(column) for index, column in enumerate(as_matrix(rows).T)})


def _convert_pandas_frame(X: pd.DataFrame) -> pl.DataFrame:
    names = list(map(str, X.columns.tolist()))
    if len(set(names)) < len(names):
        find_columns(names, names)  # raises, and names the repeated column
    if len(X) < _MAX_BLOCK_COPY_ROWS and set(X.dtypes.tolist()) == {np.dtype(np.float64)}:
        return pl.DataFrame(dict(zip(names, X.to_numpy().T, strict=True)))
    return pl.DataFrame({str(name): as_series(column) for name, column in X.items()})


def as_matrix(X: Features) -> np.ndarray:
    """An array or a list of rows as a two-dimensional array, in which each value keeps its type."""
    if sparse.issparse(X):
        raise TypeError("X must be a frame or a dense array here, got a sparse matrix.")
    matrix = np.asarray(X)
    if matrix.dtype.kind == "U" and not isinstance(X, np.ndarray):  # NumPy converts numbers beside text to text
        matrix = np.asarray(X, dtype=object)
    if matrix.ndim != 2:
        raise ValueError(f"X must have rows and columns here, but its shape is {matrix.shape}.")
    return matrix


def as_series(values: ColumnLike, keep_mixed: bool = False) -> pl.Series:
    """One column of any container as a polars Series. Needs no pyarrow.

    With `keep_mixed`, each value keeps its type: see `build_series`. Otherwise pandas categories become Categorical.
    """
    if isinstance(values, pl.Series):
        return values
    if is_pandas_series(values) and not isinstance(values.dtype, np.dtype):
        series = _convert_extension_column(values)
        if values.dtype.name != "category" or keep_mixed:
            return series
        texts = series.dt.to_string() if series.dtype == pl.Duration else series.cast(pl.String)
        return texts.cast(pl.Categorical)
    if hasattr(values, "__arrow_c_array__") or hasattr(values, "num_chunks"):
        return pl.Series(values)  # type: ignore[arg-type]
    array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    if array.dtype.kind in "OT":
        return build_series(array.tolist(), keep_mixed)
    if array.dtype.kind in "mM" and np.datetime_data(array.dtype)[0] not in ("ms", "us", "ns"):
        array = array.astype(f"{array.dtype.kind}8[us]")
    return pl.Series(array)


def _convert_extension_column(values: pd.Series) -> pl.Series:
    dtype = values.dtype
    if dtype.name == "category":
        return _convert_categories(values)
    if dtype.type is str and dtype.storage == "pyarrow":
        return pl.Series(values.array.__arrow_array__())
    if getattr(dtype, "tz", None) is not None:
        instants = as_series(values.array.tz_convert(None).to_numpy()).dt.replace_time_zone("UTC")
        return instants.dt.convert_time_zone(getattr(dtype.tz, "key", "UTC"))
    try:
        codes, distinct = values.factorize()
    except TypeError, NotImplementedError:  # lists and dicts are not hashable
        return as_series(values.to_numpy(dtype=object))
    return build_series([*distinct.tolist(), None]).gather(codes)  # a missing value has code -1


def _convert_categories(values: pd.Series) -> pl.Series:
    codes, categories = values.array.codes, values.array.categories
    if len(codes) < len(categories):
        used, codes = np.unique(codes, return_inverse=True)
        codes, categories = codes - np.count_nonzero(used < 0), categories[used[used >= 0]]
    return stringify_objects(build_series([*categories.tolist(), None])).gather(codes.astype(np.int64))


def stringify_objects(values: pl.Series) -> pl.Series:
    """Categories that polars has no dtype for, such as the intervals from `pandas.cut`, as their text."""
    if values.dtype != pl.Object:
        return values
    return pl.Series([None if value is None else str(value) for value in values], dtype=pl.String)


def as_array(values: TargetLike) -> np.ndarray:
    """Targets, labels or weights as an array. Missing values become NaN, or None in a text column."""
    if isinstance(values, pl.LazyFrame):
        values = values.collect()
    if is_pandas(values):
        return np.column_stack([as_array(column) for _, column in values.items()])
    if isinstance(values, pl.DataFrame):
        return np.column_stack([as_array(column) for column in values])
    if is_pandas_series(values) and not isinstance(values.dtype, np.dtype):
        return as_array(_convert_extension_column(values))
    if isinstance(values, pl.Series):
        return values.cast(pl.Float64).to_numpy() if values.dtype == pl.Decimal else drop_name(values).to_numpy()
    return convert_tensor(values)


def match_container(X: object, result: pl.DataFrame) -> Frame:
    """`result` as a pandas frame with the index of X if X is a pandas object, and otherwise unchanged."""
    if is_pandas(X) or is_pandas_series(X):
        columns = {column.name: _to_pandas_values(column) for column in result}
        return libraries.get_pandas().DataFrame(columns, index=X.index, copy=False)
    return result


def _to_pandas_values(column: pl.Series) -> np.ndarray:
    if column.dtype != pl.List:
        return column.to_numpy(writable=True)
    # Each allocation of lists triggers the garbage collector, which would take five times as long as the conversion.
    with ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        return np.fromiter(column.to_list(), object, len(column))
