"""Plots of predictions, evaluations and monitors. They require the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from conformalize.plots.evaluations import (
    plot_calibration,
    plot_comparison,
    plot_coverage_by_group,
    plot_coverage_by_lead,
    plot_evaluation,
    plot_rolling_coverage,
)
from conformalize.plots.monitors import plot_monitor
from conformalize.plots.predictions import plot_fan, plot_intervals, plot_set_sizes
from conformalize.plots.reliability import plot_reliability
from conformalize.plots.style import detached_figure

__all__ = [
    "detached_figure",
    "plot_calibration",
    "plot_comparison",
    "plot_coverage_by_group",
    "plot_coverage_by_lead",
    "plot_evaluation",
    "plot_fan",
    "plot_intervals",
    "plot_monitor",
    "plot_reliability",
    "plot_rolling_coverage",
    "plot_set_sizes",
]
