"""Random partitions of row indices."""

import numpy as np

type Split = tuple[np.ndarray, np.ndarray]  # training indices, held-out indices

MAX_SPLIT_ROWS = 2**30


def validate_split_count(split_count: int, row_count: int) -> None:
    if split_count * row_count > MAX_SPLIT_ROWS:
        raise ValueError(
            f"{split_count:,} folds or resamples of {row_count:,} rows are over the limit of {MAX_SPLIT_ROWS:,} rows "
            "in total. Use fewer, or method='jackknife+' for leave-one-out."
        )


def split_by_mask(is_held_out: np.ndarray) -> Split:
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def make_random_split(row_count: int, held_out_count: int, seed: int, groups: np.ndarray | None = None) -> Split:
    """Never stratified, which would break exchangeability. Whole groups are held out until there are enough rows."""
    generator = np.random.default_rng(seed)
    if groups is None:
        is_held_out = np.zeros(row_count, bool)
        is_held_out[generator.choice(row_count, held_out_count, replace=False, shuffle=False)] = True
        return split_by_mask(is_held_out)
    _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = generator.permutation(len(sizes))
    group_count = min(int(np.searchsorted(np.cumsum(sizes[order]), held_out_count)) + 1, len(sizes) - 1)
    return split_by_mask(np.isin(codes, order[:group_count]))


def make_random_folds(
    row_count: int, fold_count: int, seed: int, groups: np.ndarray | None = None, strata: np.ndarray | None = None
) -> list[Split]:
    """Shuffled rows or groups, assigned round-robin. There are at most as many folds as rows or groups."""
    validate_split_count(fold_count, row_count)
    codes = np.arange(row_count) if groups is None else np.unique(groups, return_inverse=True)[1]
    order = np.random.default_rng(seed).permutation(codes.max() + 1)
    if strata is not None and groups is None:
        order = order[np.argsort(strata[order], kind="stable")]
    folds = np.empty(len(order), np.int64)
    folds[order] = np.arange(len(order)) % fold_count
    return [split_by_mask(folds[codes] == fold) for fold in range(min(fold_count, len(order)))]
