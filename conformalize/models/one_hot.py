"""Converts one-hot columns back to category codes, which a small tree splits more efficiently."""

import numpy as np

_MIN_CATEGORIES = 3
_MAX_CATEGORIES = 250  # scikit-learn's histogram boosters take up to 255


def find_one_hot_ranges(matrix: np.ndarray) -> list[tuple[int, int]]:
    """The (start, stop) of each run of adjacent 0/1 columns in which no row has more than one 1."""
    ranges, start = [], 0
    has_one = np.zeros(len(matrix), bool)
    for index, column in enumerate(matrix.T):
        is_one = column == 1
        is_binary = bool((is_one | (column == 0)).all())
        if not is_binary or (has_one & is_one).any() or index - start == _MAX_CATEGORIES:
            ranges.append((start, index))
            start = index if is_binary else index + 1
            has_one[:] = False
        if is_binary:
            has_one |= is_one
    ranges.append((start, matrix.shape[1]))
    return [(start, stop) for start, stop in ranges if stop - start >= _MIN_CATEGORIES]


def get_other_columns(ranges: list[tuple[int, int]], column_count: int) -> list[int]:
    one_hot_columns = {index for start, stop in ranges for index in range(start, stop)}
    return [index for index in range(column_count) if index not in one_hot_columns]


def decode_one_hot(matrix: np.ndarray, ranges: list[tuple[int, int]]) -> np.ndarray:
    """A column of codes for each of `ranges`, followed by the other columns. A row of zeros gets NaN."""
    if not ranges:
        return matrix
    blocks = [matrix[:, start:stop] == 1 for start, stop in ranges]
    codes = [np.where(block.any(axis=1), block.argmax(axis=1), np.nan) for block in blocks]
    return np.column_stack([*codes, matrix[:, get_other_columns(ranges, matrix.shape[1])]])
