"""Logging the result of `evaluate`."""

from collections.abc import Iterator

import mlflow
import polars as pl

from conformalize import Evaluation, ProbabilityEvaluation
from conformalize_mlflow.runs import (
    MetricPoint,
    format_model_params,
    log_figure,
    log_values,
    sanitize_key,
    start_child_run,
    use_run_with_params,
)

_TABLE_NAMES = ("summary", "per_fold", "by_size", "by_class", "by_group", "reliability")


def log_evaluation(evaluation: Evaluation | ProbabilityEvaluation, *, run_id: str | None = None) -> str:
    """Log the parameters, metrics, tables, findings and plot of an evaluation. Compared models get a child run each.

    The metrics are the columns of `summary`, such as `emp_coverage`, `mean_width` or `mean_set_size`, and
    `interval_score`. Those prefixed with `fold_` have a step for each fold. With several levels the names end as
    in `emp_coverage_80`, and with several targets they start with the target's. An infinite value is omitted, and
    `unbounded` gives the fraction of infinite intervals. The rows of `predictions` are not logged.

    Parameters
    ----------
    evaluation : Evaluation or ProbabilityEvaluation
        The result of `evaluate`.
    run_id : str, optional
        By default the active run, or else a new one. A second evaluation in one run goes to a child run.

    Returns
    -------
    str
        The id of the run that holds the tables.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from conformalize import conformal_model, evaluate
    >>> run_id = log_evaluation(evaluate(conformal_model(Ridge()), *load_diabetes(return_X_y=True)))
    >>> round(mlflow.get_run(run_id).data.metrics["emp_coverage"], 1)
    0.9
    """
    if not isinstance(evaluation, Evaluation | ProbabilityEvaluation):
        raise TypeError(f"evaluation must be the result of evaluate, got {type(evaluation).__name__}.")
    client, model_names = mlflow.MlflowClient(), list(evaluation.models)
    shared_params = {f"evaluation.{name}": str(value) for name, value in evaluation.settings.items()}
    if isinstance(evaluation, Evaluation):
        levels = evaluation.summary["level"].unique(maintain_order=True)
        shared_params["evaluation.levels"] = ", ".join(map(str, levels))
    model_params = {
        name: shared_params | format_model_params(model, is_fitted=False) for name, model in evaluation.models.items()
    }
    has_one_model = len(model_names) == 1
    run_params = model_params[model_names[0]] if has_one_model else shared_params

    with use_run_with_params("evaluation", run_params, run_id) as run_id:
        if has_one_model:
            _log_model_results(run_id, evaluation, model_names[0], {})
        else:
            for name in model_names:
                with start_child_run(run_id, name) as child_id:
                    _log_model_results(child_id, evaluation, name, model_params[name])
        for name in _TABLE_NAMES:
            if (table := getattr(evaluation, name, None)) is not None:
                client.log_table(run_id, table.to_dict(as_series=False), f"evaluation/{name}.json")
        client.log_text(run_id, f"{evaluation}\n", "evaluation/report.txt")
        log_figure(run_id, "evaluation/report.png", evaluation.plot)
    return run_id


def _log_model_results(
    run_id: str, evaluation: Evaluation | ProbabilityEvaluation, model_name: str, params: dict[str, str]
) -> None:
    summary = evaluation.summary.filter(model=model_name)
    per_fold = evaluation.per_fold.filter(model=model_name)
    summary_columns, tags = evaluation.metrics, {}
    if isinstance(evaluation, Evaluation):
        summary_columns = [*evaluation.metrics, "ci_low", "ci_high", "fit_seconds", "predict_seconds"]
        tags = {"conformalize.shortfall": str(summary["shortfall"].any()).lower()}
    points = [*_iter_points(summary, summary_columns, ""), *_iter_points(per_fold, evaluation.metrics, "fold_")]
    log_values(run_id, points=points, params=params, tags=tags)


def _iter_points(table: pl.DataFrame, columns: list[str], prefix: str) -> Iterator[MetricPoint]:
    has_several_levels = "level" in table.columns and table["level"].n_unique() > 1
    for row in table.iter_rows(named=True):
        target_prefix = f"{sanitize_key(row['output'])}_" if "output" in row else ""
        level_suffix = f"_{100 * row['level']:.10g}".replace(".", "_") if has_several_levels else ""
        for column in columns:
            yield f"{target_prefix}{prefix}{column}{level_suffix}", row[column], row.get("fold", 0)
