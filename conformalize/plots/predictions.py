"""Plots of intervals and sets."""

import math

import numpy as np
import polars as pl

from conformalize.data.containers import as_array, is_frame, select_columns
from conformalize.data.formatting import format_percent
from conformalize.data.outcomes import PredictionLike, as_single_column, compute_outcomes, to_table, validate_row_count
from conformalize.data.targets import as_targets
from conformalize.data.types import ColumnLike, TargetLike
from conformalize.plots.style import (
    MAX_POINTS,
    MISS_COLOR,
    Artist,
    Axes,
    LegendEntry,
    add_legend,
    escape_label,
    get_color,
    prepare_axes,
    set_integer_ticks,
    set_percent_ticks,
    set_value_ticks,
)

MAX_UNBINNED_ROWS = 500
_MAX_BINS = 100
_MIN_BIN_SIZE = 10
_ENVELOPE_TAIL = 0.025


def plot_intervals(
    prediction: PredictionLike, y_true: TargetLike | None = None, *, x: TargetLike | None = None, ax: Axes | None = None
) -> Axes:
    """Intervals as a band for each level, with the true values that the widest one misses in red.

    Parameters
    ----------
    prediction : the result of `predict_frame` or `predict_interval`, for one target
        An infinite bound is drawn at the edge. More than 500 rows are grouped into up to 100 bins along the axis. A
        band then shows each bin's median bounds, and a lighter one the range that holds 95% of the widest intervals.
    y_true : array-like, optional
        Of more than 2,000 rows, a random sample is drawn. The percentages in the legend count all rows.
    x : array-like, optional
        A feature or a time for each row. By default the rows are sorted by their prediction.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> plot_intervals([[0, 2], [1, 4], [3, 5]], [1, 5, 4]).get_xlabel()
    'rows, sorted by prediction'
    """
    rows = to_table(prediction)
    y = np.zeros(len(rows)) if y_true is None else as_targets(to_table(y_true))
    outcomes = compute_outcomes(y, rows)
    if outcomes.bounds is None or outcomes.sizes.shape[1] != 1:
        raise ValueError("prediction must hold the intervals of one target. For sets, use plot_set_sizes.")
    lower, upper = (side[:, 0] for side in outcomes.bounds)
    has_points = is_frame(rows) and "prediction" in rows.columns
    with np.errstate(invalid="ignore"):
        points = as_targets(select_columns(rows, ["prediction"])) if has_points else (lower + upper)[:, 0] / 2
    positions, x_label = _compute_positions(x, points)
    order = np.argsort(positions, kind="stable")
    bins = _split_into_bins(positions, order)
    marker_rows = _sample_marker_rows(len(order))

    ax = prepare_axes(ax)
    series = [lower, upper, points] if y_true is None else [lower, upper, points, y]
    limits = _compute_limits(np.concatenate([values[marker_rows].ravel() for values in series]))
    band_positions = positions[[rows[len(rows) // 2] for rows in bins]]
    entries: list[LegendEntry] = []

    def draw_band(level_index: int, tail: float, alpha: float) -> Artist:
        low = np.clip(_compute_bin_quantiles(lower[:, level_index], bins, tail), *limits)
        high = np.clip(_compute_bin_quantiles(upper[:, level_index], bins, 1 - tail), *limits)
        return ax.fill_between(band_positions, low, high, color=get_color(0), alpha=alpha, linewidth=0)

    is_binned = len(bins) < len(order)
    widest_first = np.argsort(-outcomes.sizes.mean(axis=(0, 1)), kind="stable")
    for rank, level_index in enumerate(widest_first):
        label = f"{format_percent(outcomes.levels[level_index])} interval" if outcomes.levels else "interval"
        band = draw_band(level_index, 0.5, min(0.25 + 0.1 * rank, 0.6))
        entries.append((band, f"median {label}" if is_binned else label))
    if is_binned:
        entries.append((draw_band(widest_first[0], _ENVELOPE_TAIL, 0.12), "range of bounds"))
    if has_points:
        median_points = _compute_bin_quantiles(points, bins, 0.5)
        (line,) = ax.plot(band_positions, median_points, color=get_color(0), linewidth=1.4, zorder=4)
        entries.append((line, "prediction"))
    if y_true is not None:
        covered = np.asarray(outcomes.get_coverage_mask().any(axis=(1, 2)))
        entries += _draw_true_values(ax, positions, y, covered, marker_rows)
    ax.set(ylim=limits, xlabel=x_label)
    set_value_ticks(ax.xaxis, positions.dtype)
    set_value_ticks(ax.yaxis, y.dtype)
    add_legend(ax, entries)
    return ax


def plot_fan(
    prediction: PredictionLike,
    y_true: TargetLike | None = None,
    *,
    x: TargetLike | None = None,
    history: tuple[TargetLike, TargetLike] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A fan chart: the nested intervals of one series along time, after its observed history.

    Parameters
    ----------
    prediction : the result of `predict_frame` or `predict_interval`, for one series and one or more levels
    y_true : array-like, optional
        The values that were observed later. Those that the widest interval misses are red.
    x : array-like, optional
        The time of each row. By default the leads 1, 2, ...
    history : (times, values), optional
        The observations before the forecast. Without `x`, the last of their times is 0.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> plot_fan([[0, 2], [-1, 4]], history=([-1, 0], [2, 1])).get_xlabel()
    'lead'
    """
    if x is None:
        x = pl.Series("lead", range(1, len(to_table(prediction)) + 1))
    if as_single_column(x, "x").is_duplicated().any():
        raise ValueError("x has repeated times. plot_fan draws one forecast of one series: select its rows.")
    ax = plot_intervals(prediction, y_true, x=x, ax=ax)
    if history is not None:
        values = as_single_column(history[1], "history").cast(pl.Float64).to_numpy()
        positions, _ = _compute_positions(history[0], values)
        order = np.argsort(positions, kind="stable")
        ax.plot(positions[order], values[order], color="0.25", linewidth=1.2)
        (low, high), (history_low, history_high) = ax.get_ylim(), _compute_limits(values)
        ax.set_ylim(min(low, history_low), max(high, history_high))
    return ax


def _split_into_bins(positions: np.ndarray, order: np.ndarray) -> list[np.ndarray]:
    """The row indices of each bin, from left to right. Equal positions share a bin, unless each row is its own."""
    if len(order) <= MAX_UNBINNED_ROWS:
        return list(order[:, None])
    sorted_positions = positions[order]
    bin_size = max(math.ceil(len(order) / _MAX_BINS), _MIN_BIN_SIZE)
    starts = np.unique(np.searchsorted(sorted_positions, sorted_positions[::bin_size]))
    return np.split(order, starts[1:])


def _compute_bin_quantiles(values: np.ndarray, bins: list[np.ndarray], quantile: float) -> np.ndarray:
    # An order statistic, because interpolation between infinite bounds gives NaN.
    return np.array([np.sort(values[rows])[round(quantile * (len(rows) - 1))] for rows in bins])


def _sample_marker_rows(row_count: int) -> np.ndarray:
    """A seeded random sample. A fixed stride could select the same hour of every day."""
    return np.sort(np.random.default_rng(0).choice(row_count, min(row_count, MAX_POINTS), replace=False))


def _draw_true_values(
    ax: Axes, positions: np.ndarray, y: np.ndarray, covered: np.ndarray, marker_rows: np.ndarray
) -> list[LegendEntry]:
    """Markers shrink as their number grows, so that the bands stay visible. The legend counts all rows."""
    scale = min(1.0, 250 / len(marker_rows)) ** 0.5
    styles = [("covered", covered, "0.25", 9 * scale**1.5), ("missed", ~covered, MISS_COLOR, 10 * scale**0.75)]
    entries: list[LegendEntry] = []
    for label, mask, color, size in styles:
        rows = marker_rows[mask[marker_rows]]
        markers = ax.scatter(positions[rows], y[rows], s=size, color=color, linewidths=0, zorder=3)
        entries.append((markers, f"{label} ({mask.mean():.1%})"))
    return entries


def _compute_positions(x: TargetLike | None, points: np.ndarray) -> tuple[np.ndarray, str]:
    """Each row's horizontal position, and the axis label."""
    if x is None:
        return np.argsort(np.argsort(points)), "rows, sorted by prediction"
    column = as_single_column(x, "x")
    validate_row_count(len(column), len(points), "x")
    if column.has_nulls() or not (column.dtype.is_numeric() or column.dtype.is_temporal()):
        raise ValueError(
            f"x must hold a number or a time for every row, got {column.dtype} with {column.null_count()} nulls."
        )
    return as_array(column), escape_label(str(getattr(x, "name", "") or ""))


def _compute_limits(values: np.ndarray) -> tuple[float, float]:
    finite_values = values[np.isfinite(values)]
    if not len(finite_values):
        finite_values = np.zeros(1)
    margin = 0.05 * (np.ptp(finite_values) or 1.0)
    return finite_values.min() - margin, finite_values.max() + margin


def plot_set_sizes(
    prediction: PredictionLike,
    y_true: TargetLike | None = None,
    classes: ColumnLike | None = None,
    *,
    coverage: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The fraction of sets of each size. With `y_true`, the part of each bar that misses is red.

    Parameters
    ----------
    prediction, y_true, classes, coverage
        As in `emp_coverage`.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> [float(bar.get_height()) for bar in plot_set_sizes([[True, False], [True, True]]).patches]
    [0.5, 0.5]
    """
    outcomes = compute_outcomes(y_true, prediction, classes, coverage)
    if not outcomes.are_sets or outcomes.sizes.shape[2] != 1:
        raise ValueError("prediction must hold sets at one level. Select a level from a frame with coverage=.")
    sizes, size_indices = np.unique(outcomes.sizes.ravel(), return_inverse=True)
    fractions = np.bincount(size_indices) / len(size_indices)
    ax = prepare_axes(ax)
    if outcomes.covered is None:
        ax.bar(sizes, fractions, color=get_color(0))
    else:
        covered = np.bincount(size_indices, outcomes.covered.ravel()) / len(size_indices)
        hits = ax.bar(sizes, covered, color=get_color(0))
        misses = ax.bar(sizes, fractions - covered, bottom=covered, color=MISS_COLOR)
        add_legend(ax, [(hits, f"covered ({covered.sum():.1%})"), (misses, f"missed ({abs(1 - covered.sum()):.1%})")])
    ax.set(xlabel=f"labels in the set (mean {outcomes.sizes.mean():.2f})", ylabel="fraction of rows")
    set_integer_ticks(ax.xaxis)
    set_percent_ticks(ax.yaxis)
    return ax
