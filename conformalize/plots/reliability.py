"""The reliability diagram of calibrated probabilities."""

from typing import Protocol

import numpy as np
import polars as pl

from conformalize.plots.style import (
    REFERENCE_LINE,
    Axes,
    LegendEntry,
    add_legend,
    escape_label,
    get_color,
    prepare_axes,
    set_percent_ticks,
)


class ReliabilityTables(Protocol):
    """The attributes of `conformalize.ProbabilityEvaluation` that the plot reads."""

    @property
    def reliability(self) -> pl.DataFrame: ...
    @property
    def event(self) -> str: ...


def plot_reliability(evaluation: ReliabilityTables, *, ax: Axes | None = None) -> Axes:
    """The observed frequency against the mean probability in each bin. A calibrated model is on the diagonal.

    Parameters
    ----------
    evaluation : ProbabilityEvaluation
        The result of `evaluate` for `method="venn_abers"`.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from conformalize import conformal_model, evaluate
    >>> result = evaluate(conformal_model(GaussianNB(), "venn_abers"), *load_breast_cancer(return_X_y=True))
    >>> plot_reliability(result).get_xlabel()
    'probability that y is 1'
    """
    if not hasattr(type(evaluation), "reliability"):
        raise TypeError(
            f"evaluation must be the result of evaluate for method='venn_abers', got {type(evaluation).__name__}."
        )
    ax = prepare_axes(ax)
    entries: list[LegendEntry] = []
    for index, table in enumerate(evaluation.reliability.partition_by("model")):
        frequencies = table["frequency"].to_numpy()
        error_bars = np.abs(table.select("ci_low", "ci_high").to_numpy().T - frequencies)
        handle = ax.errorbar(table["probability"], frequencies, error_bars, fmt="o-", color=get_color(index), ms=4.5)
        entries.append((handle, escape_label(table["model"][0])))
    entries.append((ax.axline((0, 0), slope=1, **REFERENCE_LINE), "calibrated"))
    ax.set_xlabel(f"probability that {escape_label(evaluation.event)}")
    ax.set_ylabel("frequency, with 95% interval")
    set_percent_ticks(ax.xaxis)
    set_percent_ticks(ax.yaxis)
    add_legend(ax, entries)
    return ax
