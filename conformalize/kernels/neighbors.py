"""Disjoint groups of neighboring rows."""

import numpy as np

from conformalize.kernels.compiler import kernel


@kernel
def assign_neighbors(distances: np.ndarray, neighbor_count: int) -> np.ndarray:
    """For each seed, `neighbor_count` candidates, so that no candidate is assigned twice.

    `distances` has shape `(seeds, candidates)`. In each round, every seed takes its nearest unassigned candidate.
    """
    seed_count, candidate_count = distances.shape
    neighbors = np.empty((seed_count, neighbor_count), np.int64)
    penalties = np.zeros(candidate_count, distances.dtype)  # infinite once a candidate is assigned
    for rank in range(neighbor_count):
        for step in range(seed_count):
            seed = seed_count - 1 - step if rank % 2 else step  # so that no seed is always last
            nearest, min_distance = 0, np.inf
            for candidate in range(candidate_count):
                distance = distances[seed, candidate] + penalties[candidate]
                if distance < min_distance:
                    nearest, min_distance = candidate, distance
            neighbors[seed, rank] = nearest
            penalties[nearest] = np.inf
    return neighbors
