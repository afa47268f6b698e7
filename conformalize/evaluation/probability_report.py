"""The result of `evaluate` for calibrated probabilities."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from conformalize.data.binomial import compute_confidence_bounds
from conformalize.data.types import Estimator
from conformalize.evaluation.grouping import summarize_groups
from conformalize.evaluation.rendering import render_html_table, render_text_table
from conformalize.evaluation.strata import assign_quantile_bins

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BIN_COUNT = 10
_MEAN_COLUMNS = ["log_loss", "brier_score", "accuracy", "interval_width"]


@dataclass(repr=False, eq=False)
class ProbabilityEvaluation:
    """The result of `evaluate` for `method="venn_abers"`. Print it, or display it in a notebook, for the summary.

    The tables are polars frames with a row for each `model`, and these columns:

    - `n`, the number of predictions;
    - `calibration_error`, the mean distance between the probability of `event` and its frequency, over up to 10 bins
      with equal numbers of rows;
    - `noise_floor`, the value that sampling error alone gives to `calibration_error`, on average;
    - `log_loss`, `brier_score` and `accuracy`, as in scikit-learn;
    - `interval_width`, the mean width of `predict_proba_interval` for `event`.

    Attributes
    ----------
    event : str
        For two labels, that y is the second. Otherwise, that the prediction is correct.
    predictions : polars.DataFrame
        A row for each prediction: `model`, `fold`, `row` (its index in X), the `probability` of the event, whether it
        `occurred`, and the row's term of each mean.
    models : dict
        The models as given, by name. They were not fitted.
    settings : dict
        How the rows were split.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from conformalize import conformal_model, evaluate
    >>> result = evaluate(conformal_model(GaussianNB(), "venn_abers"), *load_iris(return_X_y=True))
    >>> result.event, result.summary["n"].item()
    ('the prediction is correct', 150)
    """

    models: dict[str, Estimator]
    settings: dict[str, str | int]
    event: str
    predictions: pl.DataFrame
    cluster_codes: np.ndarray
    group_columns: dict[str, pl.Series]

    @property
    def metrics(self) -> list[str]:
        """The metric columns of `summary`."""
        return ["calibration_error", "noise_floor", *_MEAN_COLUMNS]

    @cached_property
    def summary(self) -> pl.DataFrame:
        """The table over all splits."""
        return self._summarize(self.predictions, ["model"])

    @cached_property
    def per_fold(self) -> pl.DataFrame:
        """The table for each `fold`."""
        return self._summarize(self.predictions, ["model", "fold"])

    @cached_property
    def by_group(self) -> pl.DataFrame | None:
        """The table for each `group`, as text, of each column in `by`. None without `by`."""
        keys = ["model", "by", "group"]
        return summarize_groups(self.predictions, self.group_columns, lambda rows: self._summarize(rows, keys))

    @cached_property
    def reliability(self) -> pl.DataFrame:
        """For each model and bin: `n`, the mean `probability`, and the `frequency` with its 95% interval.

        The interval, `ci_low` to `ci_high`, counts a group, or a row that is tested twice, as one observation.
        """
        tables = []
        for rows in self.predictions.partition_by("model"):
            bins = self._aggregate_bins(rows)
            ci_low, ci_high = compute_confidence_bounds(bins["frequency"].to_numpy(), bins["cluster_count"].to_numpy())
            table = bins.select(pl.lit(rows["model"][0]).alias("model"), "n", "probability", "frequency")
            tables.append(table.with_columns(ci_low=ci_low, ci_high=ci_high))
        return pl.concat(tables)

    def plot(self, figure: Figure | None = None) -> Figure:
        """Draw the reliability diagram.

        Parameters
        ----------
        figure : matplotlib.figure.Figure, optional
            By default a new pyplot figure.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from conformalize.plots.reliability import plot_reliability  # matplotlib is optional
        from conformalize.plots.style import create_figure

        figure = create_figure() if figure is None else figure
        plot_reliability(self, ax=figure.add_subplot())
        return figure

    def __repr__(self) -> str:
        return render_text_table(self._format_title(), self._format_table(), [])

    def _repr_html_(self) -> str:
        return render_html_table(self._format_title(), self._format_table(), [])

    def _format_title(self) -> str:
        return f"{self.settings['n_rows']:,} rows; calibration of the probability that {self.event}"

    def _format_table(self) -> list[list[str]]:
        table = self.summary.select("model", *self.metrics)
        rows = [[name, *(f"{value:.4f}" for value in values)] for name, *values in table.iter_rows()]
        return [[name.replace("_", " ") for name in table.columns], *rows]

    def _aggregate_bins(self, rows: pl.DataFrame) -> pl.DataFrame:
        rows = rows.with_columns(
            bin=assign_quantile_bins(rows["probability"].to_numpy(), BIN_COUNT),
            cluster=self.cluster_codes[rows["row"].to_numpy()],
        )
        bins = rows.group_by("bin").agg(
            n=pl.len().cast(pl.Int64),
            probability=pl.mean("probability"),
            frequency=pl.mean("occurred"),
            row_count=pl.n_unique("row"),
            cluster_count=pl.n_unique("cluster"),
        )
        return bins.sort("bin")

    def _summarize(self, predictions: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
        probability, weight = pl.col("probability"), pl.col("n") / pl.sum("n")
        # The mean absolute deviation of a normal variable is sqrt(2 / pi) standard deviations.
        noise = (2 / math.pi * probability * (1 - probability) / pl.col("row_count")).sqrt()
        tables = []
        for rows in predictions.partition_by(keys):
            errors = self._aggregate_bins(rows).select(
                pl.sum("n"),
                calibration_error=(probability - pl.col("frequency")).abs().dot(weight),
                noise_floor=noise.dot(weight),
            )
            tables.append(rows.select(pl.col(keys).first(), *errors, pl.col(_MEAN_COLUMNS).mean()))
        return pl.concat(tables)
