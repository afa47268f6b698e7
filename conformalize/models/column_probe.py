"""Which columns of X change the output of a function, by perturbing one column at a time in a sample of rows."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from enum import Enum, auto
from itertools import batched
from numbers import Real

import numpy as np
import polars as pl
from scipy import sparse

from conformalize.data.containers import as_polars, as_series, get_shape, is_frame, is_pandas, take_rows, to_indexable
from conformalize.data.types import Features, FeaturesLike
from conformalize.models.input_paths import Table, as_table

type ProbedFunction = Callable[[Features], FeaturesLike]

_SAMPLE_ROWS = 2048
_SCREENING_ROWS = 16  # for each column; enough to detect most columns that are read
_CONFIRMATION_ROWS = 512  # for each column that screening did not detect
_MIN_ROWS = 4
_MAX_DENSE_COLUMNS = 1024
_MAX_SPARSE_COLUMNS = 128
_MAX_STAGE_ROWS = 2**14
_MAX_STAGE_ELEMENTS = 2**23
_MAX_CALL_ELEMENTS = 2**21
_MAX_FAILED_CALLS = 32
_RELATIVE_TOLERANCE = 1e-12  # a sum over threads is not reproducible in its last bits


class ColumnEffect(Enum):
    NONE = auto()
    MISSINGNESS = auto()  # the output depends only on whether the value is missing
    VALUE = auto()
    UNKNOWN = auto()  # the function raised or was not deterministic, or X has too many columns


def probe_columns(function: ProbedFunction, X: Features, columns: Sequence[int], seed: int) -> dict[int, ColumnEffect]:
    """The effect of each of the column indices `columns` on `function`, which maps rows to rows. It never raises."""
    effects = dict.fromkeys(columns, ColumnEffect.UNKNOWN)
    if not effects or not get_shape(X)[0]:
        return effects
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        probe = _Probe(function, as_table(X), seed)
        pending = probe.sample_columns(columns)
        for row_count in (_SCREENING_ROWS, _CONFIRMATION_ROWS):
            effects |= probe.run_stage(pending, row_count)
            undetected = (ColumnEffect.NONE, ColumnEffect.MISSINGNESS)
            pending = [column for column in pending if effects[column.index] in undetected]
    return effects


@dataclass
class _ColumnSample:
    index: int
    codes: np.ndarray  # for each sampled row, the index of its distinct value
    donor_rows: np.ndarray  # for each distinct value, a row of X that has it
    is_missing: np.ndarray  # for each distinct value
    synthetic_value: object  # replaces the value of a constant column, which has no donor

    @property
    def is_constant(self) -> bool:
        return len(self.donor_rows) == 1


class _Probe:
    """Compares the outputs for two batches of equal layout, so that equal rows have equal rounding errors.

    A batch has one block of rows for each column, in which that column is perturbed, and an unperturbed control block.
    """

    def __init__(self, function: ProbedFunction, X: Table, seed: int) -> None:
        self.function, self.X = function, X
        generator = np.random.default_rng(seed)
        self.rows = generator.choice(X.shape[0], min(X.shape[0], _SAMPLE_ROWS), replace=False)
        # All columns use the same variates, so that the result for one does not depend on the others.
        self.uniform_variates = generator.random(_CONFIRMATION_ROWS)
        self.row_size = max(sparse.csr_array(X).nnz // X.shape[0] if sparse.issparse(X) else X.shape[1], 1)
        self.failed_calls = 0

    def sample_columns(self, columns: Sequence[int]) -> list[_ColumnSample]:
        """The distinct values of as many of `columns` as the limits allow."""
        max_columns = min(_MAX_DENSE_COLUMNS, _MAX_STAGE_ELEMENTS // (_MIN_ROWS * self.row_size))
        if sparse.issparse(self.X):
            entry_counts = np.bincount(sparse.csr_array(self.X).indices, minlength=self.X.shape[1])[columns]
            densest = np.argsort(-entry_counts, kind="stable")[: min(max_columns, _MAX_SPARSE_COLUMNS)]
            columns = np.asarray(columns)[densest].tolist()
        samples = []
        for index in columns[:max_columns]:
            try:
                samples.append(self._sample_column(index))
            except Exception, pl.exceptions.PanicException:  # a dtype that polars cannot compare
                rows = np.arange(len(self.rows))
                samples.append(_ColumnSample(index, rows, self.rows, np.zeros(len(rows), bool), None))
        return samples

    def _sample_column(self, index: int) -> _ColumnSample:
        # One row with a missing value is added, because the sample may contain none.
        rows = np.append(self.rows, _find_missing_rows(self.X, index)[:1])
        values = _take_column(self.X, index, rows)
        ranks = _rank_values(values)
        _, first_indices, codes = np.unique(ranks, return_index=True, return_inverse=True)
        synthetic_value = None
        if len(first_indices) == 1:
            synthetic_value = _make_other_value(values[0] if ranks[0] else None)
        return _ColumnSample(index, codes, rows[first_indices], ranks[first_indices] == 0, synthetic_value)

    def run_stage(self, columns: list[_ColumnSample], max_rows: int) -> dict[int, ColumnEffect]:
        if not columns:
            return {}
        total_rows = min(_MAX_STAGE_ROWS, _MAX_STAGE_ELEMENTS // self.row_size)
        row_count = min(max(total_rows // len(columns), _MIN_ROWS), max_rows, len(self.rows))
        columns_per_call = max(_MAX_CALL_ELEMENTS // (row_count * self.row_size), 1)
        effects: dict[int, ColumnEffect] = {}
        for batch in batched(columns, columns_per_call, strict=False):
            effects |= self._bisect_failures(batch, row_count)
        return effects

    def _bisect_failures(self, columns: Sequence[_ColumnSample], row_count: int) -> dict[int, ColumnEffect]:
        if self.failed_calls < _MAX_FAILED_CALLS:
            try:
                return self._compare_outputs(columns, row_count)
            except Exception, pl.exceptions.PanicException:  # the user's function may raise anything
                self.failed_calls += 1
        if len(columns) == 1 or self.failed_calls >= _MAX_FAILED_CALLS:
            return {column.index: ColumnEffect.UNKNOWN for column in columns}
        middle = len(columns) // 2
        return self._bisect_failures(columns[:middle], row_count) | self._bisect_failures(columns[middle:], row_count)

    def _compare_outputs(self, columns: Sequence[_ColumnSample], row_count: int) -> dict[int, ColumnEffect]:
        rows = np.tile(self.rows[:row_count], len(columns) + 1)
        is_sparse = sparse.issparse(self.X)
        perturbed, has_values, sparse_values = _copy_rows(self.X, rows), [], []
        for block_index, column in enumerate(columns):
            block = np.arange(row_count) + block_index * row_count
            codes = column.codes[:row_count]
            # A nonzero shift modulo the number of distinct values selects a different value.
            shifts = 1 + (self.uniform_variates[:row_count] * (len(column.donor_rows) - 1)).astype(np.intp)
            donor_codes = (codes + shifts) % len(column.donor_rows)
            if column.is_missing[0] and not column.is_missing[codes[0]]:
                donor_codes[0] = 0
            has_values.append(~column.is_missing[codes] & ~column.is_missing[donor_codes])
            donors = column.donor_rows[donor_codes]
            if is_sparse and column.is_constant:
                sparse_values.append(np.full(row_count, column.synthetic_value))
            elif is_sparse:
                sparse_values.append(_take_column(self.X, column.index, donors).to_numpy())
            elif column.is_constant:
                _assign_value(perturbed, column.index, block, column.synthetic_value)
            else:
                _assign_rows(perturbed, self.X, column.index, rows, block, donors)
        if is_sparse:  # in one step, because each assignment rebuilds the matrix
            column_indices = np.repeat([column.index for column in columns], row_count)
            perturbed = _replace_sparse_entries(perturbed, column_indices, np.concatenate(sparse_values))
        is_changed = _find_changed_rows(self.function(_copy_rows(self.X, rows)), self.function(perturbed))
        *blocks, control = is_changed.reshape(len(columns) + 1, row_count)
        if control.any():
            return {column.index: ColumnEffect.UNKNOWN for column in columns}
        return {
            column.index: _classify_effect(changed, has_value)
            for column, changed, has_value in zip(columns, blocks, has_values, strict=True)
        }


def _rank_values(values: pl.Series) -> np.ndarray:
    """Dense ranks from 1, and 0 for null and NaN."""
    if not values.dtype.is_float():
        return values.rank("dense").fill_null(0).to_numpy()
    numbers = values.to_numpy()  # each polars expression has a fixed cost above that of this sort
    return np.where(np.isnan(numbers), 0, np.unique(numbers, return_inverse=True)[1] + 1)


def _classify_effect(is_changed: np.ndarray, has_value: np.ndarray) -> ColumnEffect:
    if (is_changed & has_value).any():
        return ColumnEffect.VALUE
    return ColumnEffect.MISSINGNESS if is_changed.any() else ColumnEffect.NONE


def _make_other_value(value: object) -> object:
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return "b" if value == "a" else "a"
    if isinstance(value, date | timedelta):
        return value + timedelta(days=1)
    if isinstance(value, Real):
        return 0 if value else 1
    return 1


def _find_missing_rows(X: Table, index: int) -> np.ndarray:
    if isinstance(X, pl.DataFrame):
        return X.to_series(index).is_null().arg_true().to_numpy().astype(np.intp)
    if is_pandas(X):
        return np.flatnonzero(X.iloc[:, index].isna())
    return np.empty(0, np.intp)  # the column of an array is strided, so a scan would read all of X


def _take_column(X: Table, index: int, rows: np.ndarray) -> pl.Series:
    if isinstance(X, pl.DataFrame):
        return X.to_series(index).gather(rows)
    if is_pandas(X):
        return as_series(X.iloc[:, index].take(rows))
    if sparse.issparse(X):
        return pl.Series(np.asarray(X[rows, np.full(len(rows), index)]).ravel())
    return as_series(X[rows, index])


def _copy_rows(X: Table, rows: np.ndarray) -> Table:
    return X.take(rows).reset_index(drop=True) if is_pandas(X) else take_rows(X, rows)


def _assign_rows(batch: Table, X: Table, index: int, rows: np.ndarray, block: np.ndarray, donors: np.ndarray) -> None:
    """Set `batch[block, index]` to `X[donors, index]`, where `batch` is a copy of `X[rows]`. Dtypes are preserved."""
    sources = rows.copy()
    sources[block] = donors
    if isinstance(batch, pl.DataFrame) and isinstance(X, pl.DataFrame):
        batch.replace_column(index, X.to_series(index).gather(sources))
    elif is_pandas(batch) and is_pandas(X):
        batch.isetitem(index, X.iloc[:, index].take(sources).reset_index(drop=True))
    else:
        batch[block, index] = X[donors, index]


def _assign_value(batch: Table, index: int, block: np.ndarray, value: object) -> None:
    if isinstance(batch, pl.DataFrame):
        column = batch.to_series(index)
        if column.dtype == pl.Null:
            column = column.cast(pl.Int64)
        sources = np.arange(len(column))
        sources[block] = len(column)
        extended = pl.concat([column, pl.Series(column.name, [value]).cast(column.dtype)])
        batch.replace_column(index, extended.gather(sources))
    elif is_pandas(batch):
        objects = batch.iloc[:, index].astype(object)
        objects.iloc[block] = value
        dtype = batch.dtypes.iloc[index]
        batch.isetitem(index, objects.astype("category" if dtype.name == "category" else dtype))
    else:
        batch[block, index] = value


def _replace_sparse_entries(batch: sparse.csr_matrix, column_indices: np.ndarray, values: np.ndarray) -> Table:
    """A copy in which row i has `values[i]` in column `column_indices[i]`. The remaining rows are unchanged."""
    entries = batch.tocoo()
    replaced_columns = np.full(batch.shape[0], -1)
    replaced_columns[: len(values)] = column_indices
    is_kept = entries.col != replaced_columns[entries.row]
    nonzero_rows = np.flatnonzero(values)
    data = np.append(entries.data[is_kept], values[nonzero_rows].astype(batch.dtype))
    rows = np.append(entries.row[is_kept], nonzero_rows).astype(entries.row.dtype)
    columns = np.append(entries.col[is_kept], column_indices[nonzero_rows]).astype(entries.col.dtype)
    return type(batch)((data, (rows, columns)), shape=batch.shape)


def _find_changed_rows(baseline_outputs: FeaturesLike, perturbed_outputs: FeaturesLike) -> np.ndarray:
    expected, actual = as_table(to_indexable(baseline_outputs)), as_table(to_indexable(perturbed_outputs))
    if sparse.issparse(expected):
        # Stored NaN would differ from itself.
        matrices = [sparse.csr_array(output, dtype=np.float64, copy=True) for output in (expected, actual)]
        for matrix in matrices:
            matrix.data[np.isnan(matrix.data)] = np.finfo(np.float64).max
        return np.asarray((matrices[0] != matrices[1]).sum(axis=1)).ravel() > 0
    if not is_frame(expected):
        expected, actual = (np.asarray(output).reshape(len(output), -1) for output in (expected, actual))
        if expected.dtype.kind in "biuf":
            is_close = np.isclose(expected, actual, rtol=_RELATIVE_TOLERANCE, atol=0, equal_nan=True)
            return np.asarray(~is_close.all(axis=1))
    is_changed = np.zeros(len(expected), bool)
    for expected_column, actual_column in zip(as_polars(expected), as_polars(actual), strict=True):
        is_changed |= expected_column.ne_missing(actual_column).to_numpy()
    return is_changed
