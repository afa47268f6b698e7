"""Detection of training rows among calibration rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import bdtrc

from conformalize.data.containers import take_columns, take_rows
from conformalize.data.persistence import storable
from conformalize.data.row_hashes import fingerprint_rows
from conformalize.data.types import ColumnKey, Features

MAX_STORED_ROWS = 2**16
_MAX_CHECKED_ROWS = 2**14
_MAX_HASHED_VALUES = 2**22  # bounds the time for wide X
_MIN_HASHED_ROWS = 2**11
_SIGNIFICANCE = 1e-4
_MIN_MATCHES = 5

NOT_CHECKED, NO_MATCH = -2, -1


@storable("training_fingerprint", "columns hashes pair_count row_count")
@dataclass(frozen=True)
class TrainingFingerprint:
    """Hashes of a sample of the training rows, each over the model's columns and y."""

    columns: list[ColumnKey] | None
    hashes: np.ndarray  # sorted; of the rows that occur once in the sample
    pair_count: int  # of the rows that occur twice
    row_count: int

    @classmethod
    def fit(
        cls,
        X: Features,
        y: np.ndarray,
        rows: np.ndarray,
        columns: list[ColumnKey] | None,
        validation_sets: Sequence[tuple[Features, np.ndarray]] = (),
    ) -> Self:
        """`validation_sets` were used for early stopping, which also trains the model."""
        max_rows = MAX_STORED_ROWS // (1 + len(validation_sets))
        parts = [_hash_sample(X, y, rows[_sample_evenly(len(rows), X, max_rows)], columns)]
        for features, targets in validation_sets:
            parts.append(_hash_sample(features, targets, _sample_evenly(len(targets), features, max_rows), columns))
        hashes, counts = np.unique(np.concatenate(parts), return_counts=True)
        return cls(columns, hashes[counts == 1], int(np.count_nonzero(counts == 2)), int(counts.sum()))

    def match_rows(self, X: Features, y: np.ndarray) -> np.ndarray:
        """For each row, the index of its hash, NO_MATCH, or NOT_CHECKED if it is outside the sample."""
        matches = np.full(len(y), NOT_CHECKED, np.int32)
        if len(self.hashes):
            rows = _sample_evenly(len(y), X, _MAX_CHECKED_ROWS)
            hashes = _hash_sample(X, y, rows, self.columns)
            indices = np.searchsorted(self.hashes, hashes)
            matches[rows] = np.where(self.hashes.take(indices, mode="clip") == hashes, indices, NO_MATCH)
        return matches

    def require_new_rows(self, matches: np.ndarray) -> None:
        """Raise if more rows match than the natural rate of duplicates explains.

        By the Good-Turing estimate, a new row matches a unique training row with probability 2 * pairs / rows. Both
        counts are near Poisson, so given their sum the number of matches is binomial.
        """
        matched = matches[matches >= 0]
        if not len(matched):
            return
        match_count, checked_count = len(np.unique(matched)), np.count_nonzero(matches != NOT_CHECKED)
        match_probability = 2 * checked_count / (2 * checked_count + self.row_count)
        p_value = bdtrc(match_count - 1, match_count + self.pair_count, match_probability)
        is_small_copy = not self.pair_count and match_count >= max(_MIN_MATCHES, len(self.hashes) * 0.9)
        if p_value < _SIGNIFICANCE or is_small_copy:
            raise ValueError(
                f"At least {len(matched):,} of these {len(matches):,} rows were given to fit and trained the model or "
                "its auxiliary models, so calibrating on them would under-cover. Pass rows that fit has not seen."
            )


def _sample_evenly(row_count: int, X: Features, max_rows: int) -> np.ndarray:
    width = int(np.prod(getattr(X, "shape", ())[1:]))
    count = min(row_count, max_rows, max(_MAX_HASHED_VALUES // max(width, 1), _MIN_HASHED_ROWS))
    return np.asarray(np.arange(count) * row_count // count)


def _hash_sample(X: Features, y: np.ndarray, rows: np.ndarray, columns: list[ColumnKey] | None) -> np.ndarray:
    sample = take_rows(X, rows)
    return fingerprint_rows(sample if columns is None else take_columns(sample, columns), y[rows])
