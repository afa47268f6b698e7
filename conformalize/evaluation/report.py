"""The result of `evaluate`, and its tables."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from conformalize.data.binomial import TAIL_PROBABILITY, compute_confidence_bounds
from conformalize.data.types import Estimator
from conformalize.evaluation.effective_size import compute_effective_sizes
from conformalize.evaluation.findings import build_findings
from conformalize.evaluation.rendering import render_html, render_text
from conformalize.evaluation.strata import assign_size_bins

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TIMING_COLUMNS = ["fit_seconds", "predict_seconds"]
_MAX_DEFAULT_WINDOW = 500


@dataclass(repr=False, eq=False)
class Evaluation:
    """The result of `evaluate`. Print it, or display it in a notebook, for the summary and the findings.

    The tables are polars frames. Each has a row for each `model` and `level`, and with several targets for each
    `output`, and these columns:

    - `n`, the number of predictions, and `emp_coverage`, the fraction of them that contain the true value;
    - `ci_low` and `ci_high`, a conservative 95% interval for the method's true coverage. It accounts for the sampling
      error of the calibration sets, for groups, for rows that are tested twice, and in time order for autocorrelation;
    - `shortfall`, true if the coverage is significantly below the level. Tables of folds, sizes, classes or groups
      apply a Bonferroni correction;
    - `mean_width`, `interval_score` and `unbounded` (the fraction of infinite intervals), or `mean_set_size` and
      `filled` (the fraction of sets that would be empty, or lack a thresholded prediction, had the predicted label not
      been added; null for an online model that adds it).

    Attributes
    ----------
    predictions : polars.DataFrame
        A row for each prediction: `model`, `fold`, `level`, `row` (its index in X), `y`, the columns of
        `predict_frame`, and `covered`. Forecasts also have `time`, `series` and `lead`, as far as they apply.
    models : dict
        The models as given, by name. They were not fitted.
    settings : dict
        How the rows were split.
    in_time_order : bool
        Whether every split tests on rows after its training rows.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from conformalize import conformal_model, evaluate
    >>> result = evaluate(conformal_model(Ridge()), *load_diabetes(return_X_y=True))
    >>> round(result.coverage, 1), len(result.per_fold), len(result.predictions)
    (0.9, 5, 442)
    """

    models: dict[str, Estimator]
    settings: dict[str, str | int]
    predictions: pl.DataFrame
    fold_results: pl.DataFrame
    cluster_codes: np.ndarray
    group_columns: dict[str, pl.Series]
    class_conditional_models: set[str]
    in_time_order: bool

    @property
    def keys(self) -> list[str]:
        """The columns that identify a row of `summary`."""
        return [name for name in ("model", "level", "output") if name in self.predictions.columns]

    @property
    def metrics(self) -> list[str]:
        """The metric columns of `summary`."""
        return ["emp_coverage", *self._build_size_aggregations()]

    @property
    def coverage(self) -> float:
        """The fraction of all predictions that contain the true value, for one model at one level."""
        if len(self.summary.unique(["model", "level"])) > 1:
            raise ValueError("coverage is undefined for several models or levels. Use summary['emp_coverage'].")
        return float(np.mean(self.summary["emp_coverage"].to_numpy()))

    @cached_property
    def summary(self) -> pl.DataFrame:
        """The table over all splits, with the total seconds for fitting and prediction."""
        timings = self.fold_results.group_by("model", "level").agg(pl.col(_TIMING_COLUMNS).sum())
        return self._aggregate_predictions().join(timings, on=["model", "level"], maintain_order="left")

    @cached_property
    def per_fold(self) -> pl.DataFrame:
        """The table for each `fold`."""
        table = self._aggregate_predictions(self.predictions["fold"])
        return table.join(self.fold_results.drop("test_ratio"), on=["model", "level", "fold"], maintain_order="left")

    @cached_property
    def by_size(self) -> pl.DataFrame:
        """The table for up to five ranges of width or set size, from `smallest` to `largest`."""
        size = "set_size" if self._has_sets else "width"
        bin_indices = np.empty(len(self.predictions), np.int64)
        for partition in self.predictions.select(*self.keys, size).with_row_index().partition_by(self.keys):
            bin_indices[partition["index"].to_numpy()] = assign_size_bins(partition[size].to_numpy())
        table = self._aggregate_predictions(pl.Series("bin", bin_indices), smallest=pl.min(size), largest=pl.max(size))
        return table.drop("bin")

    @cached_property
    def by_class(self) -> pl.DataFrame | None:
        """The table for each true `class`. None for regressors."""
        return self._aggregate_predictions(self.predictions["y"].alias("class")) if self._has_sets else None

    @cached_property
    def by_group(self) -> pl.DataFrame | None:
        """The table for each `group`, as text, of each column in `by`. None without `by`."""
        tables = [
            self._aggregate_predictions(column.gather(self.predictions["row"]).alias("group"))
            .cast({"group": pl.String})
            .insert_column(len(self.keys), pl.lit(name).alias("by"))
            for name, column in self.group_columns.items()
        ]
        return pl.concat(tables) if tables else None

    @cached_property
    def by_lead(self) -> pl.DataFrame | None:
        """The table for each `lead`: the model's `horizon` column, or 1 to `forecast_steps`. None without either."""
        return self._aggregate_predictions(self.predictions["lead"]) if "lead" in self.predictions.columns else None

    @cached_property
    def by_series(self) -> pl.DataFrame | None:
        """The table for each `series`, as text, of an online model with `mondrian`. None without one."""
        return self._aggregate_predictions(self.predictions["series"]) if "series" in self.predictions.columns else None

    def rolling_coverage(self, window: int | None = None) -> pl.DataFrame:
        """Compute the coverage in a sliding window over the test rows.

        Parameters
        ----------
        window : int, optional
            The number of rows. By default a tenth of the test rows, at most 500.

        Returns
        -------
        polars.DataFrame
            `model`, `level`, the window's last `row` and, if the models have one, its `time`, and `emp_coverage`.
        """
        order = ["time", "row"] if "time" in self.predictions.columns else ["row"]
        rows = self.predictions.group_by(*self.keys, *order, maintain_order=True).agg(pl.mean("covered"))
        row_count = len(rows) // len(self.summary)
        if window is None:
            window = min(math.ceil(row_count / 10), _MAX_DEFAULT_WINDOW)
        if not isinstance(window, Integral) or not 1 <= window <= row_count:
            raise ValueError(f"window must be an integer from 1 to the {row_count:,} test rows, got {window!r}.")
        rolling_mean = pl.col("covered").rolling_mean(window).alias("emp_coverage")
        tables = [table.sort(order).select(*self.keys, *order, rolling_mean) for table in rows.partition_by(self.keys)]
        return pl.concat(tables).drop_nulls()

    @property
    def findings(self) -> list[str]:
        """Sentences that report significant undercoverage and unbounded intervals."""
        tables = [
            table
            for table in (self.by_group, self.by_class, self.by_size, self.by_lead, self.by_series)
            if table is not None
        ]
        return build_findings(self.summary, self.keys, tables, self.class_conditional_models)

    def plot(self, figure: Figure | None = None) -> Figure:
        """Draw the applicable panels. `conformalize.plots` has a function for each.

        Parameters
        ----------
        figure : matplotlib.figure.Figure, optional
            It is resized to hold the panels. By default a new pyplot figure.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from conformalize.plots import plot_evaluation  # matplotlib is optional

        return plot_evaluation(self, figure)

    def __repr__(self) -> str:
        return render_text(self._format_title(), self.summary, self.keys, self.findings)

    def _repr_html_(self) -> str:
        return render_html(self._format_title(), self.summary, self.keys, self.findings)

    def _format_title(self) -> str:
        split_count = self.settings["n_splits"]
        title = f"{self.settings['n_rows']:,} rows, {split_count} {'split' if split_count == 1 else 'splits'}"
        return f"{title} in time order" if self.in_time_order else title

    @property
    def _has_sets(self) -> bool:
        return "set_size" in self.predictions.columns

    def _build_size_aggregations(self) -> dict[str, pl.Expr]:
        if self._has_sets:
            return {"mean_set_size": pl.mean("set_size"), "filled": pl.mean("filled")}
        return {
            "mean_width": pl.mean("width"),
            "interval_score": pl.mean("interval_score"),
            "unbounded": pl.col("width").is_infinite().mean(),
        }

    @cached_property
    def _indexed_predictions(self) -> pl.DataFrame:
        """The predictions with `summary_index`, one integer that groups faster than the key columns."""
        keys = self.predictions.select(self.keys).unique(maintain_order=True).with_row_index("summary_index")
        folds = keys.join(self.fold_results.drop(_TIMING_COLUMNS), on=["model", "level"])
        rows = self.predictions.join(folds, on=[*self.keys, "fold"], maintain_order="left")
        return rows.with_columns(cluster=self.cluster_codes[rows["row"].to_numpy()])

    def _aggregate_predictions(self, *strata: pl.Series, **extra_columns: pl.Expr) -> pl.DataFrame:
        rows = self._indexed_predictions.with_columns(strata)
        stratum_names = [column.name for column in strata]
        keys = ["summary_index", *stratum_names]
        sizes = self._build_size_aggregations()
        aggregations = extra_columns | {"n": pl.len().cast(pl.Int64), "emp_coverage": pl.mean("covered")}
        table = (
            rows.group_by(keys)
            .agg(pl.col(self.keys).first(), **aggregations, **sizes)
            .join(compute_effective_sizes(rows, keys), on=keys, nulls_equal=True)
            .sort(keys, nulls_last=True)
        )
        coverage, effective_size = table["emp_coverage"].to_numpy(), table["effective_size"].to_numpy()
        ci_low, ci_high = compute_confidence_bounds(coverage, effective_size)
        test_counts = table.select(pl.len().over("summary_index")).to_series().to_numpy()
        _, corrected_ci_high = compute_confidence_bounds(coverage, effective_size, TAIL_PROBABILITY / test_counts)
        shortfall = corrected_ci_high < table["level"].to_numpy()
        table = table.with_columns(ci_low=ci_low, ci_high=ci_high, shortfall=shortfall)
        return table.select(*self.keys, *stratum_names, *aggregations, "ci_low", "ci_high", "shortfall", *sizes)
