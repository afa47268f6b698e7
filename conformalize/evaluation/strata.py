"""Coverage within groups of rows."""

from numbers import Integral

import numpy as np
import polars as pl

from conformalize.data.binomial import compute_confidence_bounds
from conformalize.data.outcomes import Outcomes, PredictionLike, as_single_column, compute_outcomes, validate_row_count
from conformalize.data.types import ColumnLike, TargetLike

SIZE_BIN_COUNT = 5


def assign_quantile_bins(values: np.ndarray, bin_count: int, tolerance: float = 0.0) -> np.ndarray:
    """Each value's bin index. Equal values share a bin, and at most `bin_count` distinct values get one each."""
    edges = np.unique(values)
    if len(edges) > bin_count:
        edges = np.quantile(values, np.arange(1, bin_count) / bin_count, method="inverted_cdf")
    return np.searchsorted(edges * (1 + tolerance), values)


def assign_size_bins(sizes: np.ndarray, bin_count: int = SIZE_BIN_COUNT) -> np.ndarray:
    # Equal widths differ by rounding error: (a + q) - (a - q) depends on a.
    return assign_quantile_bins(sizes, bin_count, tolerance=1e-6)


def _aggregate_outcomes(outcomes: Outcomes, groups: pl.Series, **extra_columns: pl.Expr) -> pl.DataFrame:
    covered = outcomes.get_coverage_mask()
    if covered.shape[1:] != (1, 1):
        raise ValueError(
            f"prediction must have one target and one level, got {covered.shape[1]} and {covered.shape[2]}. Select a "
            "level from a frame with coverage=."
        )
    rows = pl.DataFrame({"group": groups, "covered": covered.ravel(), "size": outcomes.sizes.ravel()})
    table = rows.group_by("group").agg(
        **extra_columns,
        n=pl.len().cast(pl.Int64),
        **{outcomes.size_metric_name: pl.mean("size")},
        emp_coverage=pl.mean("covered"),
    )
    ci_low, ci_high = compute_confidence_bounds(table["emp_coverage"].to_numpy(), table["n"].to_numpy())
    return table.with_columns(ci_low=ci_low, ci_high=ci_high).sort("group", nulls_last=True)


def coverage_by_group(
    y_true: TargetLike,
    prediction: PredictionLike,
    groups: TargetLike,
    classes: ColumnLike | None = None,
    *,
    coverage: float | None = None,
) -> pl.DataFrame:
    """Coverage and size for each value of `groups`.

    Parameters
    ----------
    y_true, prediction, classes, coverage
        As in `emp_coverage`.
    groups : array-like
        A value for each row. Missing values form a group. Pass `y_true` for coverage by class.

    Returns
    -------
    polars.DataFrame
        `group`, `n`, `mean_width` or `mean_set_size`, `emp_coverage`, and `ci_low` and `ci_high`: an exact 95%
        interval for the coverage of this fitted model, if the rows are independent.

    Examples
    --------
    >>> table = coverage_by_group([1, 5, 9], [[0, 2], [5, 6], [0, 8]], ["north", "south", "south"])
    >>> table.select("group", "n", "emp_coverage").rows()
    [('north', 1, 1.0), ('south', 2, 0.5)]
    """
    outcomes = compute_outcomes(y_true, prediction, classes, coverage)
    column = as_single_column(groups, "groups")
    validate_row_count(len(column), len(outcomes.sizes), "groups")
    return _aggregate_outcomes(outcomes, column)


def size_stratified_coverage(
    y_true: TargetLike,
    prediction: PredictionLike,
    classes: ColumnLike | None = None,
    *,
    bins: int = SIZE_BIN_COUNT,
    coverage: float | None = None,
) -> pl.DataFrame:
    """Coverage for each range of width or set size. It shows whether the small intervals or sets undercover.

    Parameters
    ----------
    y_true, prediction, classes, coverage
        As in `emp_coverage`.
    bins : int, default 5
        The maximum number of ranges. They have about equal row counts.

    Returns
    -------
    polars.DataFrame
        The `smallest` and `largest` size in each range, then the columns of `coverage_by_group`. The minimum of
        `emp_coverage` is the usual single-number summary.

    Examples
    --------
    >>> table = size_stratified_coverage([1, 5, 9, 4], [[0, 1], [3, 4], [0, 9], [0, 8]], bins=2)
    >>> table.select("smallest", "largest", "emp_coverage").rows()
    [(1.0, 1.0, 0.5), (8.0, 9.0, 1.0)]
    """
    if not isinstance(bins, Integral) or bins < 1:
        raise ValueError(f"bins must be a positive integer, got {bins!r}.")
    outcomes = compute_outcomes(y_true, prediction, classes, coverage)
    bin_indices = pl.Series(assign_size_bins(outcomes.sizes.ravel(), bins))
    return _aggregate_outcomes(outcomes, bin_indices, smallest=pl.min("size"), largest=pl.max("size")).drop("group")
