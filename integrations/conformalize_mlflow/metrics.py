"""Coverage inside `mlflow.models.evaluate`."""

import numpy as np
import pandas as pd
from mlflow.models import EvaluationMetric, make_metric

from conformalize import emp_coverage


def coverage_metric(name: str = "emp_coverage") -> EvaluationMetric:
    """Return `emp_coverage` as one of the `extra_metrics` of `mlflow.models.evaluate`, for intervals or sets.

    Pass `predictions="prediction"` and no `model_type`, which would hide the model's other columns from the metric.

    Parameters
    ----------
    name : str
        The name of the metric in the result and in the run.

    Returns
    -------
    mlflow.models.EvaluationMetric

    Examples
    --------
    >>> import mlflow
    >>> rows = pd.DataFrame({"y": [1.0, 9.0], "prediction": 1.0, "lower": 0.0, "upper": 2.0})
    >>> with mlflow.start_run():
    ...     result = mlflow.models.evaluate(
    ...         data=rows, targets="y", predictions="prediction", extra_metrics=[coverage_metric()]
    ...     )
    >>> result.metrics["emp_coverage"]
    0.5
    """
    metric: EvaluationMetric = make_metric(eval_fn=_compute_coverage, greater_is_better=True, name=name)  # type: ignore[no-untyped-call]
    return metric


def _compute_coverage(
    predictions: pd.Series,
    targets: pd.Series,
    lower: pd.Series | None = None,
    upper: pd.Series | None = None,
    unbounded: pd.Series | None = None,
    prediction_set: pd.Series | None = None,
) -> float:
    if lower is None and prediction_set is None:
        raise ValueError(
            "mlflow passed no lower, upper or prediction_set column. Call mlflow.models.evaluate with "
            "predictions='prediction' and without model_type, or put the columns of predict_frame into data."
        )
    # mlflow passes the output columns by parameter name, with indexes that may differ.
    outputs = {"lower": lower, "upper": upper, "unbounded": unbounded, "prediction_set": prediction_set}
    columns = {name: pd.Series(column).reset_index(drop=True) for name, column in outputs.items() if column is not None}
    # mlflow first tests a metric on one row, for which it truncates `targets` but not the other columns.
    return float(emp_coverage(np.asarray(targets), pd.DataFrame(columns).head(len(targets))))
