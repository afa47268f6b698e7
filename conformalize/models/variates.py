"""Uniform variates for randomized scores, as a deterministic function of a row's features."""

import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from conformalize.data.containers import take_columns
from conformalize.data.persistence import storable
from conformalize.data.row_hashes import hash_rows
from conformalize.data.types import ColumnKey, Features
from conformalize.kernels.hashing import generate_uniforms

_MIN_REPEAT_COUNT = 5
_MIN_REPEAT_FRACTION = 0.001


@storable("variate_generator", "seed columns frequent_hashes")
@dataclass(frozen=True)
class VariateGenerator:
    """Equal rows get equal variates, so a row has the same set in any batch.

    One large variate would then under-cover every copy of a frequent row. Such rows get 0, and so the larger set.
    """

    seed: int
    columns: list[ColumnKey] | None  # those that the model reads, or None for all
    frequent_hashes: np.ndarray | None = None

    @classmethod
    def fit(cls, X: Features, columns: list[ColumnKey] | None, seed: int) -> Self:
        hashes, counts = np.unique(hash_columns(X, columns), return_counts=True)
        frequent_hashes = hashes[counts >= max(_MIN_REPEAT_COUNT, _MIN_REPEAT_FRACTION * counts.sum())]
        return cls(seed, columns, frequent_hashes if len(frequent_hashes) else None)

    def generate(self, X: Features) -> np.ndarray:
        hashes = hash_columns(X, self.columns)
        variates = generate_uniforms(self.seed, hashes)
        if self.frequent_hashes is not None:
            variates[np.isin(hashes, self.frequent_hashes)] = 0.0
        return variates


def hash_columns(X: Features, columns: list[ColumnKey] | None) -> np.ndarray:
    return hash_rows(X if columns is None else take_columns(X, columns))


def randomize_frequent_rows(variates: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Independent variates in place of the zeros, for calibration. The labels only seed the generator."""
    is_frequent = variates == 0
    if not is_frequent.any():
        return variates
    generator = np.random.default_rng(zlib.crc32(labels.tobytes()))
    return np.where(is_frequent, generator.random(len(variates)), variates)
