"""Plots of the result of `evaluate`."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Protocol

import numpy as np
import polars as pl

from conformalize.data.formatting import format_number, format_percent
from conformalize.plots.style import (
    MAX_POINTS,
    MISS_COLOR,
    REFERENCE_LINE,
    Axes,
    Container,
    Figure,
    LegendEntry,
    add_legend,
    create_figure,
    escape_label,
    get_color,
    prepare_axes,
    set_integer_ticks,
    set_percent_ticks,
    set_row_labels,
    set_value_ticks,
)

MAX_GROUPS = 30
_MAX_GROUP_PANELS = 3


class EvaluationTables(Protocol):
    """The attributes of `conformalize.Evaluation` that the plots read."""

    @property
    def summary(self) -> pl.DataFrame: ...
    @property
    def predictions(self) -> pl.DataFrame: ...
    @property
    def by_size(self) -> pl.DataFrame: ...
    @property
    def by_class(self) -> pl.DataFrame | None: ...
    @property
    def by_group(self) -> pl.DataFrame | None: ...
    @property
    def by_lead(self) -> pl.DataFrame | None: ...
    @property
    def by_series(self) -> pl.DataFrame | None: ...
    @property
    def group_columns(self) -> Mapping[str, pl.Series]: ...
    @property
    def keys(self) -> list[str]: ...
    @property
    def metrics(self) -> list[str]: ...
    @property
    def in_time_order(self) -> bool: ...
    def rolling_coverage(self, window: int | None = None) -> pl.DataFrame: ...


def _split_series(table: pl.DataFrame, keys: list[str]) -> list[tuple[str, pl.DataFrame]]:
    """Partition the table. Each partition's label has the model and the other keys that vary."""
    keys = [key for key in keys if key == "model" or table[key].n_unique() > 1]
    series = []
    for partition in table.partition_by(keys):
        row = partition.row(0, named=True)
        labels = [format_percent(row[key]) if key == "level" else escape_label(row[key]) for key in keys]
        series.append((", ".join(labels), partition))
    return series


def _compute_error_bars(table: pl.DataFrame) -> np.ndarray:
    bounds = table.select("ci_low", "ci_high").to_numpy().T
    return np.asarray(np.abs(bounds - table["emp_coverage"].to_numpy()))


def _draw_coverages(ax: Axes, table: pl.DataFrame, positions: list[float], color: str) -> Container:
    error_bars = _compute_error_bars(table)
    return ax.errorbar(table["emp_coverage"], positions, xerr=error_bars, fmt="o", color=color, markersize=4.5)


def _format_coverage_axis(ax: Axes, levels: Iterable[float]) -> None:
    for level in set(levels):
        ax.axvline(level, **REFERENCE_LINE)
    ax.set_xlabel("coverage, with 95% interval")
    set_percent_ticks(ax.xaxis)


def plot_comparison(evaluation: EvaluationTables, metric: str = "emp_coverage", *, ax: Axes | None = None) -> Axes:
    """One column of `summary` for each model. Significant undercoverage is red.

    Parameters
    ----------
    evaluation : Evaluation
    metric : str, default "emp_coverage"
        A metric column of `summary`, "fit_seconds" or "predict_seconds".
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from conformalize import conformal_model, evaluate
    >>> result = evaluate(conformal_model(Ridge()), *load_diabetes(return_X_y=True))
    >>> plot_comparison(result, "mean_width").get_xlabel()
    'mean width'
    """
    summary = evaluation.summary
    metrics = [*evaluation.metrics, "fit_seconds", "predict_seconds"]
    if metric not in metrics:
        raise ValueError(f"metric must be one of {', '.join(metrics)}, got {metric!r}.")
    series = _split_series(summary, evaluation.keys)
    ax = prepare_axes(ax, 1.2 + 0.4 * min(len(series), 50))
    if metric == "emp_coverage":
        for position, (_, row) in enumerate(series):
            _draw_coverages(ax, row, [position], MISS_COLOR if row["shortfall"][0] else get_color(0))
        _format_coverage_axis(ax, summary["level"])
    else:
        values = summary[metric].to_numpy()
        bars = ax.barh(range(len(values)), np.where(np.isfinite(values), values, 0), height=0.6, color=get_color(0))
        ax.bar_label(bars, [format_number(value) for value in values], padding=3, fontsize="small")
        ax.margins(x=0.18)
        ax.locator_params(axis="x", nbins=5)
        ax.set_xlabel(metric.replace("_", " "))
    set_row_labels(ax, [label for label, _ in series])
    return ax


def plot_calibration(evaluation: EvaluationTables, *, ax: Axes | None = None) -> Axes:
    """Observed against nominal coverage, for an evaluation at several levels. Below the diagonal is undercoverage.

    Parameters
    ----------
    evaluation : Evaluation
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from conformalize import conformal_model, evaluate
    >>> result = evaluate(conformal_model(Ridge()), *load_diabetes(return_X_y=True), coverage=[0.5, 0.7, 0.9])
    >>> plot_calibration(result).get_xlabel()
    'nominal coverage'
    """
    ax = prepare_axes(ax)
    entries: list[LegendEntry] = []
    levels = evaluation.summary["level"].to_numpy()
    limits = max(levels.min() - 0.03, 0), min(levels.max() + 0.03, 1)
    ax.plot(limits, limits, **REFERENCE_LINE)
    keys = [key for key in evaluation.keys if key != "level"]
    for index, (label, partition) in enumerate(_split_series(evaluation.summary, keys)):
        partition = partition.sort("level")
        line = ax.errorbar(
            partition["level"],
            partition["emp_coverage"],
            _compute_error_bars(partition),
            fmt="o-",
            color=get_color(index),
            ms=4,
        )
        entries.append((line, label))
    ax.set(xlabel="nominal coverage", ylabel="observed coverage")
    set_percent_ticks(ax.xaxis)
    set_percent_ticks(ax.yaxis)
    add_legend(ax, entries)
    return ax


def _get_group_table(evaluation: EvaluationTables, by: str | None) -> tuple[pl.DataFrame, str]:
    choices = list(evaluation.group_columns)
    if evaluation.by_class is not None:
        choices.append("class")
    if evaluation.by_series is not None:
        choices.append("series")
    choices.append("size")
    by = choices[0] if by is None else str(by)
    if evaluation.by_group is not None and by in evaluation.group_columns:
        return evaluation.by_group.filter(pl.col("by") == by), by
    if evaluation.by_class is not None and by == "class":
        return evaluation.by_class.rename({"class": "group"}), by
    if evaluation.by_series is not None and by == "series":
        return evaluation.by_series.rename({"series": "group"}), by
    if by == "size":
        bin_number = pl.int_range(1, pl.len() + 1).over(evaluation.keys)
        return evaluation.by_size.with_columns(group=bin_number), "range of size, smallest first"
    raise ValueError(f"by must be one of {choices}, got {by!r}. Name other columns in evaluate(by=).")


def plot_coverage_by_group(
    result: EvaluationTables | pl.DataFrame,
    by: str | None = None,
    *,
    coverage: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each group's coverage with its 95% interval. Of more than 30 groups, the 30 with the lowest upper bound.

    Parameters
    ----------
    result : the result of `evaluate` or of `coverage_by_group`
    by : str, optional
        For an evaluation: a name given to `evaluate(by=)`, "class", "series" or "size".
        By default the first that applies.
    coverage : float, optional
        A target level to mark. An evaluation's levels are always marked.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from conformalize import coverage_by_group
    >>> table = coverage_by_group([1, 5, 9], [[0, 2], [5, 6], [0, 8]], ["north", "south", "south"])
    >>> [label.get_text() for label in plot_coverage_by_group(table, coverage=0.9).get_yticklabels()]
    ['north', 'south']
    """
    levels = [] if coverage is None else [coverage]
    if isinstance(result, pl.DataFrame):
        table, title, keys = result, by or "", []
    else:
        table, title = _get_group_table(result, by)
        keys = result.keys
        levels += table["level"].to_list()
    table = table.with_columns(pl.col("group").cast(pl.String).fill_null("missing"))
    groups = table["group"].unique(maintain_order=True).to_list()
    title = escape_label(title)
    if len(groups) > MAX_GROUPS:
        title += f" (lowest {MAX_GROUPS} of {len(groups):,})"
        groups = table.sort("ci_high", "emp_coverage")["group"].unique(maintain_order=True).to_list()[:MAX_GROUPS]
    table = table.filter(pl.col("group").is_in(groups))
    series = _split_series(table, keys) if keys else [("", table)]

    ax = prepare_axes(ax, _compute_group_panel_height(len(groups), len(series)))
    entries: list[LegendEntry] = []
    for index, (label, partition) in enumerate(series):
        offset = 0.8 * ((index + 0.5) / len(series) - 0.5)
        positions = [groups.index(group) + offset for group in partition["group"]]
        entries.append((_draw_coverages(ax, partition, positions, get_color(index)), label))
    for position in range(0, len(groups), 2):
        ax.axhspan(position - 0.5, position + 0.5, color="0.95", zorder=0)
    _format_coverage_axis(ax, levels)
    set_row_labels(ax, [escape_label(group) for group in groups])
    ax.set_ylabel(title)
    if keys:
        add_legend(ax, entries)
    return ax


def _compute_group_panel_height(group_count: int, series_count: int) -> float:
    return min(1.4 + min(group_count, MAX_GROUPS) * max(0.22, 0.09 * series_count), 14)


def plot_rolling_coverage(evaluation: EvaluationTables, window: int | None = None, *, ax: Axes | None = None) -> Axes:
    """Coverage along the rows, from `Evaluation.rolling_coverage`. It shows drift that the overall coverage hides.

    Parameters
    ----------
    evaluation : Evaluation
    window : int, optional
        As in `Evaluation.rolling_coverage`.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from conformalize import conformal_model, evaluate
    >>> result = evaluate(conformal_model(Ridge(), "aci"), *load_diabetes(return_X_y=True))
    >>> plot_rolling_coverage(result, 100).get_ylabel()
    'coverage of the last 100 rows'
    """
    table = evaluation.rolling_coverage(window)
    position = "time" if "time" in table.columns else "row"
    ax = prepare_axes(ax)
    entries: list[LegendEntry] = []
    for index, (label, partition) in enumerate(_split_series(table, evaluation.keys)):
        window = evaluation.predictions["row"].n_unique() - len(partition) + 1
        partition = partition.gather_every(math.ceil(len(partition) / MAX_POINTS))
        entries.append(
            (
                ax.plot(
                    partition[position].to_numpy(), partition["emp_coverage"], color=get_color(index), linewidth=1.2
                )[0],
                label,
            )
        )
    for level in table["level"].unique():
        ax.axhline(level, **REFERENCE_LINE)
    ax.set(xlabel=position, ylabel=f"coverage of the last {window:,} rows")
    if position == "time":
        set_value_ticks(ax.xaxis, table["time"].to_numpy().dtype)
    else:
        set_integer_ticks(ax.xaxis)
    set_percent_ticks(ax.yaxis)
    add_legend(ax, entries)
    return ax


def plot_coverage_by_lead(evaluation: EvaluationTables, *, ax: Axes | None = None) -> Axes:
    """Coverage at each lead time, with its 95% interval.

    Parameters
    ----------
    evaluation : Evaluation
        With `forecast_steps` above 1, or of a model with a `horizon` column.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from conformalize import conformal_model, evaluate
    >>> result = evaluate(conformal_model(Ridge(), "aci"), *load_diabetes(return_X_y=True), cv=2, forecast_steps=3)
    >>> plot_coverage_by_lead(result).lines[0].get_xdata().tolist()
    [1, 2, 3]
    """
    table, x_label = evaluation.by_lead, "lead"
    if table is None:
        raise ValueError("evaluation has no leads. Pass forecast_steps= to evaluate, or a model with a horizon column.")
    if table["lead"].dtype == pl.Duration:
        table, x_label = table.with_columns(pl.col("lead").dt.total_hours(fractional=True)), "lead (hours)"
    ax = prepare_axes(ax)
    entries: list[LegendEntry] = []
    for index, (label, partition) in enumerate(_split_series(table, evaluation.keys)):
        leads, color = partition["lead"].to_numpy(), get_color(index)
        entries.append((ax.plot(leads, partition["emp_coverage"], ".-", color=color, linewidth=1.2)[0], label))
        ax.fill_between(leads, partition["ci_low"], partition["ci_high"], color=color, alpha=0.15, linewidth=0)
    for level in table["level"].unique():
        ax.axhline(level, **REFERENCE_LINE)
    ax.set(xlabel=x_label, ylabel="coverage, with 95% interval")
    if table["lead"].dtype.is_integer():
        set_integer_ticks(ax.xaxis)
    set_percent_ticks(ax.yaxis)
    add_legend(ax, entries)
    return ax


def plot_evaluation(evaluation: EvaluationTables, figure: Figure | None = None) -> Figure:
    """Coverage and size side by side, and below them the other applicable panels. `Evaluation.plot` calls this.

    Parameters
    ----------
    evaluation : Evaluation
    figure : matplotlib.figure.Figure, optional
        It is resized to hold the panels.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from conformalize import conformal_model, evaluate
    >>> len(plot_evaluation(evaluate(conformal_model(Ridge()), *load_diabetes(return_X_y=True))).axes)
    2
    """
    series_count = len(evaluation.summary)
    panels: list[tuple[float, Callable[..., Axes]]] = []
    if evaluation.summary["level"].n_unique() > 2:
        panels.append((3.5, plot_calibration))
    if evaluation.in_time_order:
        panels.append((3.0, plot_rolling_coverage))
    if evaluation.by_lead is not None:
        panels.append((3.0, plot_coverage_by_lead))
    groupings = list(evaluation.group_columns)[:_MAX_GROUP_PANELS]
    if not groupings and evaluation.by_class is not None:
        groupings = ["class"]
    if evaluation.by_series is not None and "series" not in groupings:
        groupings.append("series")
    for by in groupings:
        group_count = _get_group_table(evaluation, by)[0]["group"].n_unique()
        panels.append((_compute_group_panel_height(group_count, series_count), partial(plot_coverage_by_group, by=by)))
    heights = [0.9 + 0.33 * min(series_count, 50), *(height for height, _ in panels)]

    if figure is None:
        figure = create_figure()
    figure.set(layout_engine="constrained", size_inches=(8, sum(heights)))
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    plot_comparison(evaluation, ax=figure.add_subplot(grid[0, 0]))
    plot_comparison(evaluation, evaluation.metrics[1], ax=figure.add_subplot(grid[0, 1])).tick_params(labelleft=False)
    for row, (_, draw) in enumerate(panels, 1):
        draw(evaluation, ax=figure.add_subplot(grid[row, :]))
    return figure
