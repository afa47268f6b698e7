"""Index pairs from the user's `cv`, and the splits that are not plain random partitions."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Protocol, runtime_checkable

import numpy as np
from sklearn.utils.metadata_routing import get_routing_for_object

from conformalize.data.containers import as_array, count_rows
from conformalize.data.splits import MAX_SPLIT_ROWS, Split, split_by_mask, validate_split_count
from conformalize.data.types import ColumnLike, Features, TargetLike
from conformalize.models.cloning import seed_splitter

type IndexPairs = Iterable[tuple[ColumnLike, ColumnLike]]


@runtime_checkable
class Splitter(Protocol):
    """scikit-learn's interface for cross-validation."""

    def split(self, X: Features, y: np.ndarray, /, *groups: np.ndarray | None) -> IndexPairs: ...


type CrossValidation = int | Splitter | IndexPairs | None


def accepts_groups(splitter: object) -> bool:
    return bool(get_routing_for_object(splitter).consumes("split", ["groups"]))


def gives_folds(cv: CrossValidation) -> bool:
    """False for None, and for a splitter or a list that is known to give one split."""
    if isinstance(cv, Sized):
        return len(cv) != 1
    return cv is not None and getattr(cv, "n_splits", None) != 1


def draw_splits(cv: object, X: Features, y: TargetLike, groups: np.ndarray | None, seed: int) -> list[Split]:
    """The splits of a splitter or of a list of index pairs. No row or group may be on both sides of one."""
    row_count = count_rows(X)
    if isinstance(cv, str) or not (isinstance(cv, Splitter) or np.iterable(cv)):
        raise ValueError(f"cv must be a number of folds, a splitter or a list of (train, test) indices, got {cv!r}.")
    pairs = _run_splitter(cv, X, as_array(y), groups, seed) if isinstance(cv, Splitter) else cv
    splits = [
        (_parse_indices(train, row_count), _parse_indices(held_out, row_count))
        for train, held_out in islice(pairs, MAX_SPLIT_ROWS // row_count + 1)
    ]
    validate_split_count(len(splits), row_count)
    if not splits:
        raise ValueError("cv gives no splits.")
    for index, (train, held_out) in enumerate(splits):
        if np.isin(held_out, train).any():
            raise ValueError(f"Split {index} of cv has rows on both sides, so it tests on rows that it trains on.")
        if groups is not None and np.isin(groups[held_out], groups[train]).any():
            raise ValueError(
                f"Split {index} of cv has a group on both sides: use GroupKFold or GroupShuffleSplit, or leave cv at "
                "its default."
            )
    return splits


def _run_splitter(splitter: Splitter, X: Features, y: np.ndarray, groups: np.ndarray | None, seed: int) -> IndexPairs:
    # scikit-learn's splitters warn about groups that they ignore.
    group_arguments = [groups] if accepts_groups(splitter) or not hasattr(splitter, "get_metadata_routing") else []
    if hasattr(splitter, "get_n_splits"):
        validate_split_count(splitter.get_n_splits(X, y, *group_arguments), len(y))
    return seed_splitter(splitter, seed).split(X, y, *group_arguments)


def _parse_indices(rows: ColumnLike, row_count: int) -> np.ndarray:
    indices = as_array(rows)
    if indices.dtype == bool and indices.shape == (row_count,):
        indices = np.flatnonzero(indices)
    is_index_vector = indices.ndim == 1 and indices.dtype.kind in "iu" and len(indices) > 0
    if not is_index_vector or indices.min() < 0 or indices.max() >= row_count:
        raise ValueError(f"Each side of a split in cv must have at least one row index from 0 to {row_count - 1}.")
    return indices


def make_latest_split(
    row_count: int, held_out_count: int, series: np.ndarray | int, groups: np.ndarray | None
) -> Split:
    """Hold out the same fraction from the end of every series, and every group with a row in that fraction."""
    series_indices = np.broadcast_to(series, row_count)
    order, sizes = np.argsort(series_indices, kind="stable"), np.bincount(series_indices)
    later_row_counts = np.empty(row_count, np.int64)
    later_row_counts[order] = np.repeat(np.cumsum(sizes), sizes) - np.arange(row_count) - 1
    is_held_out = later_row_counts < -(-sizes[series_indices] * held_out_count // row_count)
    if groups is not None:
        is_held_out = np.isin(groups, groups[is_held_out])
    if is_held_out.all():
        raise ValueError("Holding out the latest rows of every series and group leaves no rows to fit on.")
    return split_by_mask(is_held_out)


def iter_leave_one_out_splits(codes: np.ndarray) -> Iterator[Split]:
    """One split for each code. A list of them would take quadratic memory."""
    return (split_by_mask(codes == code) for code in range(codes.max() + 1))


def draw_bootstrap_samples(row_count: int, sample_count: int, seed: int, groups: np.ndarray | None) -> list[np.ndarray]:
    """The row indices of each sample. Rows, or whole groups, are drawn with replacement."""
    validate_split_count(sample_count, row_count)
    generator = np.random.default_rng(seed)
    codes = np.arange(row_count) if groups is None else groups
    unit_count = codes.max() + 1
    draws = (generator.integers(unit_count, size=unit_count) for _ in range(sample_count))
    return [np.repeat(np.arange(row_count), np.bincount(units, minlength=unit_count)[codes]) for units in draws]
