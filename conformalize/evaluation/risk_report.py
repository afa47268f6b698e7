"""The result of `evaluate` under risk control: each constrained metric on the test rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import numpy as np
import polars as pl

from conformalize.data.binomial import TAIL_PROBABILITY, compute_confidence_bounds
from conformalize.data.containers import take_rows
from conformalize.data.splits import Split
from conformalize.data.types import Estimator, Features, FitParams, TargetLike
from conformalize.estimators.decision_tasks import DecisionTask
from conformalize.estimators.nesting import transform_to_step
from conformalize.evaluation.effective_size import compute_effective_sizes
from conformalize.evaluation.fold_result import fit_fold, is_prefitted, map_folds, take_features
from conformalize.evaluation.grouping import summarize_groups
from conformalize.evaluation.rendering import render_html_table, render_text_table
from conformalize.rules.risk_control import RiskCalibration

_KEYS = ["model", "metric", "bound"]


@dataclass(repr=False, eq=False)
class RiskEvaluation:
    """The result of `evaluate` for `method="risk_control"`. Print it, or display it in a notebook, for the summary.

    The tables are polars frames with a row for each `model` and constraint, and these columns:

    - `metric` and `bound`, as in `constraints`;
    - `n`, the number of predictions that the metric counts, such as the positives for recall;
    - `value`, the metric on those, and `ci_low` and `ci_high`, a conservative 95% interval. They are null if `n` is 0;
    - `violated`, true if the metric is significantly on the wrong side of its bound, after a Bonferroni correction;
    - `selected`, the fraction of rows that are positive or accepted, or the mean number of labels.

    Attributes
    ----------
    predictions : polars.DataFrame
        A row for each prediction and constraint: `model`, `fold`, `row` (its index in X), `metric`, `bound`,
        `selected`, and the `loss`, which is null if the metric does not count the row.
    models : dict
        The models as given, by name. They were not fitted.
    settings : dict
        How the rows were split.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from conformalize import conformal_model, evaluate
    >>> model = conformal_model(GaussianNB(), "risk_control", constraints={"recall": 0.9})
    >>> evaluate(model, *load_breast_cancer(return_X_y=True)).summary.select("metric", "n", "violated").row(0)
    ('recall', 357, False)
    """

    models: dict[str, Estimator]
    settings: dict[str, str | int]
    predictions: pl.DataFrame
    cluster_codes: np.ndarray
    group_columns: dict[str, pl.Series]

    @cached_property
    def summary(self) -> pl.DataFrame:
        """The table over all splits."""
        return self._summarize(self.predictions, [])

    @cached_property
    def per_fold(self) -> pl.DataFrame:
        """The table for each `fold`."""
        return self._summarize(self.predictions, ["fold"])

    @cached_property
    def by_group(self) -> pl.DataFrame | None:
        """The table for each `group`, as text, of each column in `by`. None without `by`."""
        return summarize_groups(self.predictions, self.group_columns, partial(self._summarize, strata=["by", "group"]))

    @property
    def findings(self) -> list[str]:
        """Sentences that report significant violations."""
        violations = [
            f"{row['model']} has {row['metric']} {row['value']:.3g}, which significantly violates {row['bound']:g}."
            for row in self.summary.filter("violated").iter_rows(named=True)
        ]
        return violations or ["No constraint is significantly violated."]

    def __repr__(self) -> str:
        return render_text_table(f"{self.settings['n_rows']:,} rows", self._format_table(), self.findings)

    def _repr_html_(self) -> str:
        return render_html_table(f"{self.settings['n_rows']:,} rows", self._format_table(), self.findings)

    def _format_table(self) -> list[list[str]]:
        table = self.summary.select(*_KEYS, "value", "ci_low", "ci_high", "selected")
        rows = [
            [name, metric, *("" if value is None else f"{value:.4f}" for value in values)]
            for name, metric, *values in table.iter_rows()
        ]
        return [table.columns, *rows]

    def _summarize(self, predictions: pl.DataFrame, strata: list[str]) -> pl.DataFrame:
        keys = [*_KEYS, *strata]
        table = predictions.group_by(keys, maintain_order=True).agg(
            pl.first("is_lower_bound"), pl.mean("selected"), n=pl.count("loss").cast(pl.Int64), risk=pl.mean("loss")
        )
        counted = predictions.drop_nulls("loss")
        counted = counted.with_columns(
            covered=1 - pl.col("loss"), cluster=self.cluster_codes[counted["row"].to_numpy()]
        )
        table = table.join(
            compute_effective_sizes(counted, keys), keys, "left", nulls_equal=True, maintain_order="left"
        )
        risks, sizes = table["risk"].fill_null(0).to_numpy(), table["effective_size"].fill_null(1).to_numpy()
        low, high = compute_confidence_bounds(risks, sizes)
        corrected_low, _ = compute_confidence_bounds(risks, sizes, TAIL_PROBABILITY / len(table))
        is_lower_bound, bounds = table["is_lower_bound"].to_numpy(), table["bound"].to_numpy()
        estimates = np.where(is_lower_bound, 1 - np.array([risks, high, low]), np.array([risks, low, high]))
        estimates[:, table["n"].to_numpy() == 0] = np.nan
        return table.select(
            *keys,
            "n",
            *pl.DataFrame(estimates, ["value", "ci_low", "ci_high"], orient="col").fill_nan(None),
            pl.Series("violated", corrected_low > np.where(is_lower_bound, 1 - bounds, bounds)),
            "selected",
        )


def predict_risk_folds(
    models: Mapping[str, Estimator],
    X: Features,
    y: TargetLike,
    folds: list[Split],
    params: FitParams,
    seed: int,
    n_jobs: int | None,
) -> pl.DataFrame:
    """The `predictions` of a `RiskEvaluation`."""
    test_count = sum(len(test) for _, test in folds)
    predict_fold = partial(_predict_fold, X=X, y=y, params=params, seed=seed, test_count=test_count)
    return map_folds(predict_fold, models, folds, n_jobs)


def _predict_fold(
    model: Estimator, split: Split, X: Features, y: TargetLike, params: FitParams, seed: int, test_count: int
) -> pl.DataFrame:
    train, test = split
    # A prefitted model has one calibration set for the test rows of all folds.
    sharing_count = test_count if is_prefitted(model) else len(test)
    step, X_test = transform_to_step(fit_fold(model, X, y, train, params, seed), take_features(model, X, test, train))
    state = step.get_state()
    task, calibration = cast(DecisionTask, state.task), cast(RiskCalibration, state.calibration)
    is_relevant, is_selected = task.parse_decisions(state.predict_frame(X_test), task.encode_target(take_rows(y, test)))
    rows = pl.DataFrame({"row": test, "selected": is_selected.reshape(len(test), -1).sum(axis=1)})
    return pl.concat(
        rows.with_columns(
            metric=pl.lit(constraint.name),
            bound=constraint.bound,
            is_lower_bound=constraint.is_lower_bound,
            loss=pl.Series(constraint.compute_losses(is_relevant, is_selected), nan_to_null=True),
            test_ratio=sharing_count / calibration.summary.row_count,
        )
        for constraint in calibration.constraints
    )
