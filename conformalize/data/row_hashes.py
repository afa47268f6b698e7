"""A hash for each row that depends on its values alone, in any batch or container."""

import inspect
import math
import zlib
from collections.abc import Iterable
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from conformalize.data.containers import as_polars, count_rows, is_frame, iter_batches
from conformalize.data.dtypes import as_numbers, drop_name, is_opaque, is_text
from conformalize.data.types import Features
from conformalize.kernels.hashing import add_dense_hashes, add_sparse_hashes, mix_bits

_MAX_DIRECT_CHECKSUM_ROWS = 256  # above this, each distinct text is hashed once
_BATCH_VALUES = 2**18

_mix_arrays = inspect.unwrap(mix_bits)  # the kernel's Python function also works on arrays, and loads no numba


def hash_rows(X: Features) -> np.ndarray:
    """A uint64 for each row. Numbers are rounded to float32 first."""
    # polars' own hash changes between its versions, and a saved model must keep its label sets.
    hashes = np.zeros(count_rows(X), np.uint64)
    if sparse.issparse(X):
        matrix = sparse.csr_array(X)
        add_sparse_hashes(hashes, matrix.data.astype(np.float64), matrix.indices, matrix.indptr)
    elif is_frame(X):
        for index, column in enumerate(as_polars(X)):
            add_dense_hashes(hashes, _column_to_numbers(column)[:, None], index)
    elif isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
        numbers = X if X.dtype == np.float32 else np.asarray(X, np.float64)
        add_dense_hashes(hashes, numbers.reshape(len(X), -1), 0)
    else:
        add_dense_hashes(hashes, _objects_to_numbers(X), 0)
    return hashes


def fingerprint_rows(X: Features, y: np.ndarray) -> np.ndarray:
    """A uint64 for each row of X together with its numeric targets. Unlike `hash_rows`, it loads no numba."""
    targets = y[:, None] if y.ndim == 1 else y
    sums, offset = _sum_weighted_bits(targets, 0), targets.shape[1]
    if sparse.issparse(X):
        matrix = sparse.csr_array(X)
        terms = (
            _get_float32_bits(matrix.data) * _generate_multipliers(offset + matrix.shape[1])[offset + matrix.indices]
        )
        sums += np.diff(np.cumulative_sum(terms, include_initial=True)[matrix.indptr])
    elif is_frame(X):
        for index, column in enumerate(as_polars(X)):
            sums += _sum_weighted_bits(_column_to_numbers(column)[:, None], offset + index)
    elif isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
        sums += _sum_weighted_bits(X.reshape(len(X), math.prod(X.shape[1:])), offset)
    else:
        sums += _sum_weighted_bits(_objects_to_numbers(X), offset)
    return np.asarray(_mix_arrays(sums, np.uint64(0)))


def _sum_weighted_bits(matrix: np.ndarray, first_column: int) -> np.ndarray:
    """A multilinear hash of each row, modulo 2**64."""
    width = matrix.shape[1]
    multipliers = _generate_multipliers(first_column + width)[first_column:]
    sums = np.empty(len(matrix), np.uint64)
    for batch in iter_batches(len(matrix), _BATCH_VALUES // max(width, 1)):
        sums[batch] = _get_float32_bits(matrix[batch]) @ multipliers
    return sums


def _get_float32_bits(numbers: np.ndarray) -> np.ndarray:
    """One bit pattern for every NaN, and 0 for both zeros, so that sparse and dense rows agree."""
    with np.errstate(over="ignore"):
        rounded = numbers.astype(np.float32) + np.float32(0)
    rounded[np.isnan(rounded)] = np.nan
    return rounded.view(np.uint32).astype(np.uint64)


def _generate_multipliers(count: int) -> np.ndarray:
    """`count` odd numbers, of which each depends only on its index."""
    return _generate_multiplier_table(count.bit_length())[:count]


@lru_cache(maxsize=8)
def _generate_multiplier_table(log2_count: int) -> np.ndarray:
    return np.asarray(_mix_arrays(np.arange(2**log2_count, dtype=np.uint64), np.uint64(0)) | np.uint64(1))


def _objects_to_numbers(X: Iterable[Any]) -> np.ndarray:
    """Texts, or lists of any length. Short rows are padded with zeros, which add nothing to a hash."""
    rows = [row if isinstance(row, list | tuple) or np.ndim(row) else [row] for row in X]
    matrix = np.zeros((len(rows), max(map(len, rows), default=0)))
    for numbers, row in zip(matrix, rows, strict=True):
        numbers[: len(row)] = [value if isinstance(value, Real) else _compute_checksum(value) for value in row]
    return matrix


def _column_to_numbers(column: pl.Series) -> np.ndarray:
    if is_text(column.dtype):
        return _text_to_numbers(drop_name(column).cast(pl.String))
    if is_opaque(column.dtype):
        return np.array([_compute_checksum(value) for value in column.to_list()])
    numbers = as_numbers(column)
    if column.dtype.is_temporal():  # float32 would merge times that are minutes apart
        numbers = numbers % 1.0 + numbers // 1.0 * 0.6180339887 % 1.0
    return numbers


def _text_to_numbers(texts: pl.Series) -> np.ndarray:
    if len(texts) <= _MAX_DIRECT_CHECKSUM_ROWS:
        return _compute_text_checksums(texts)
    distinct = texts.unique().drop_nulls()
    checksums = _compute_text_checksums(distinct)
    return texts.replace_strict(distinct, pl.Series(checksums), default=None, return_dtype=pl.Float64).to_numpy()


def _compute_text_checksums(texts: pl.Series) -> np.ndarray:
    return np.array([np.nan if text is None else zlib.crc32(repr(text).encode()) for text in texts.to_list()], float)


def _compute_checksum(value: object) -> float:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return float(zlib.crc32(repr(value).encode()))
