"""The centers of the kernel basis. Saved files contain them, so they must not reveal a training row.

Each is the centroid of `GROUP_SIZE` distinct neighboring rows, or such a centroid plus noise. The groups come from one
or two partitions of the same rows. With two, the groups and rows are the vertices and edges of a regular bipartite
graph. Such a graph has no bridge, so no linear combination of centroids isolates a row.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from conformalize.kernels.neighbors import assign_neighbors

GROUP_SIZE = 5
MAX_ROWS_PER_LANDMARK = 8  # more candidates give tighter groups, at a linear cost
_TARGET_WEIGHT = 0.3  # of the targets relative to the features, in the distance by which rows are grouped
_VARIANCE_ROWS = 256


class Landmarks(NamedTuple):
    centers: np.ndarray
    memberships: np.ndarray  # (partitions, rows): the index of the centroid that includes the row, or -1


def compute_landmarks(
    rows: np.ndarray, targets: np.ndarray, landmark_count: int, generator: np.random.Generator
) -> Landmarks:
    """`landmark_count` centers near the shuffled `rows`."""
    # Copies of a row count once, or a centroid could equal that row.
    projections = np.einsum("ij,j->i", rows, generator.normal(size=rows.shape[1]))
    _, first_indices, inverse = np.unique(projections, return_index=True, return_inverse=True)
    distinct_indices = np.sort(first_indices)
    if len(distinct_indices) < GROUP_SIZE:
        centers = generator.normal(rows.mean(axis=0), rows.std(axis=0), (landmark_count, rows.shape[1]))
        return Landmarks(centers, np.empty((0, len(rows)), np.int64))

    target_scale = _TARGET_WEIGHT * np.sqrt(
        rows[:_VARIANCE_ROWS].var(axis=0).sum() / (targets.var(axis=0).sum() or 1.0)
    )
    points = np.hstack([rows, target_scale * targets], dtype=np.float32)
    group_count = min(len(distinct_indices) // GROUP_SIZE, landmark_count)
    partitions = [_group_neighbors(points, distinct_indices, group_count)]
    if 2 * group_count <= landmark_count:
        partitions.append(_group_neighbors(points, generator.permutation(partitions[0].ravel()), group_count))
    memberships = np.full((len(partitions), len(rows)), -1)
    for index, groups in enumerate(partitions):
        memberships[index, groups] = index * group_count + np.arange(group_count)[:, None]

    members = np.vstack(partitions).T
    centroids = reduce(np.add, (rows[indices] for indices in members)) / GROUP_SIZE
    deviations = np.sqrt(np.mean((rows[members[0, :_VARIANCE_ROWS]] - centroids[:_VARIANCE_ROWS]) ** 2, axis=0))
    noise = deviations * generator.normal(size=(landmark_count - len(centroids), rows.shape[1]))
    centers = np.vstack([centroids, centroids[np.arange(len(noise)) % len(centroids)] + noise])
    return Landmarks(centers, memberships[:, first_indices[inverse]])


def _group_neighbors(points: np.ndarray, indices: np.ndarray, group_count: int) -> np.ndarray:
    """Disjoint groups of `indices` around the first `group_count` of them, with shape `(groups, GROUP_SIZE)`."""
    seeds, candidates = indices[:group_count], indices[group_count:]
    candidate_points = points[candidates]
    # Half the squared distance, without the term that is constant for each seed.
    distances = np.einsum("ij,ij->i", candidate_points, candidate_points) / 2 - points[seeds] @ candidate_points.T
    return np.column_stack([seeds, candidates[assign_neighbors(distances, GROUP_SIZE - 1)]])
