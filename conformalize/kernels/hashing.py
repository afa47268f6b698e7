"""Row hashes, and counter-based uniform variates that depend only on a seed and a key."""

import numpy as np

from conformalize.kernels.compiler import kernel


@kernel
def mix_bits(state: np.uint64, value: np.uint64) -> np.uint64:
    """Mix 64 bits into a hash state, with the SplitMix64 finaliser."""
    bits = (state ^ value) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def generate_uniform(seed: int, key: int) -> float:
    """The variate in the open interval (0, 1) that belongs to `key`."""
    bits = mix_bits(mix_bits(np.uint64(0), np.uint64(seed)), np.uint64(key))
    return (np.float64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel
def generate_uniforms(seed: int, keys: np.ndarray) -> np.ndarray:
    variates = np.empty(len(keys))
    for i in range(len(keys)):
        variates[i] = generate_uniform(seed, keys[i])
    return variates


@kernel
def _hash_entry(value: float, column: int) -> np.uint64:
    """Zero for a zero, so that sparse and dense rows agree. Rounded to float32, so that float32 and float64 agree."""
    rounded = np.float32(value)
    bits = np.uint64(rounded.view(np.uint32)) if rounded == rounded else np.uint64(1)
    bits = (bits | np.uint64(column) << np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
    return (bits ^ (bits >> np.uint64(32))) if rounded != 0 else np.uint64(0)


@kernel
def add_dense_hashes(hashes: np.ndarray, matrix: np.ndarray, first_column: int) -> None:
    for row in range(matrix.shape[0]):
        total = hashes[row]
        for column in range(matrix.shape[1]):
            total += _hash_entry(matrix[row, column], first_column + column)
        hashes[row] = total


@kernel
def add_sparse_hashes(hashes: np.ndarray, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> None:
    for row in range(len(hashes)):
        for entry in range(indptr[row], indptr[row + 1]):
            hashes[row] += _hash_entry(data[entry], indices[entry])
