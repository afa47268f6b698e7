"""Smoothed p-values against a growing history, which is kept as a binary tree of counts.

A tree over `m` ordered bins, a power of two, is an array of `2 m` counts: node 1 holds the total, node `i` has the
children `2 i` and `2 i + 1`, and bin `c` is the leaf `m + c`. Every traversal is branchless.
"""

import numpy as np

from conformalize.kernels.compiler import kernel
from conformalize.kernels.hashing import generate_uniform


def build_count_tree(bins: np.ndarray, bin_count: int) -> np.ndarray:
    """The tree that holds `bins`, with at least `bin_count` leaves."""
    leaf_count = 1 << (max(bin_count, 1) - 1).bit_length()
    tree = np.zeros(2 * leaf_count, dtype=np.int64)
    tree[leaf_count:] = np.bincount(bins, minlength=leaf_count)
    while leaf_count > 1:
        np.add(
            tree[leaf_count : 2 * leaf_count : 2],
            tree[leaf_count + 1 : 2 * leaf_count : 2],
            out=tree[leaf_count // 2 : leaf_count],
        )
        leaf_count //= 2
    return tree


@kernel
def rank_and_add(tree: np.ndarray, bins: np.ndarray, seed: int) -> np.ndarray:
    """Each bin's p-value among those before it. The tie-breaking variate depends only on the history's size."""
    p_values = np.empty(len(bins))
    one = np.uint64(1)
    for row in range(len(bins)):
        node = np.uint64(len(tree) // 2 + bins[row])
        equal_count, history_size, greater_count = tree[node], tree[1], 0
        while node > one:
            greater_count += tree[node ^ one] * np.int64(~node & one)
            tree[node] += 1
            node >>= one
        tree[1] += 1
        p_values[row] = (greater_count + generate_uniform(seed, history_size) * (equal_count + 1)) / (history_size + 1)
    return p_values


@kernel
def rank_without_adding(tree: np.ndarray, bins: np.ndarray, start: int, seed: int) -> np.ndarray:
    """The result of `rank_and_add` from the row `start` on, with `tree` unchanged. Time is quadratic in `len(bins)`."""
    p_values = np.empty(len(bins) - start)
    for row in range(start, len(bins)):
        node = len(tree) // 2 + np.int64(bins[row])
        equal_count, history_size, greater_count = tree[node], tree[1] + row, 0
        while node > 1:
            greater_count += tree[node ^ 1] * (~node & 1)
            node >>= 1
        for earlier in range(row):
            greater_count += bins[earlier] > bins[row]
            equal_count += bins[earlier] == bins[row]
        variate = generate_uniform(seed, history_size)
        p_values[row - start] = (greater_count + variate * (equal_count + 1)) / (history_size + 1)
    return p_values


FLOAT_BIN_COUNT = 2**16


def quantize_floats(scores: np.ndarray) -> np.ndarray:
    """Round scores to 8 significant bits, and number the results in order.

    This grid is fixed before any score is seen, so the bins are as exchangeable as the scores. A grid made from the
    history's quantiles would treat old and new scores differently.
    """
    return _quantize_vector(np.asarray(scores, np.float64).flatten()).reshape(scores.shape)


@kernel
def _quantize_vector(scores: np.ndarray) -> np.ndarray:
    rounded = np.empty(len(scores), dtype=np.float32)
    for row in range(len(scores)):
        rounded[row] = np.float32(scores[row]) + np.float32(0)  # adding 0 turns -0 into 0
    bins = np.empty(len(scores), dtype=np.uint16)
    for row, bits in enumerate(rounded.view(np.int32)):
        high_bits = bits >> 16
        bins[row] = ~high_bits & 0x7FFF if high_bits < 0 else high_bits + 0x8000
    return bins
