"""The parameters, guarantee and calibration size of a fitted model, in a run and in mlflow's logged model."""

from collections.abc import Mapping

import mlflow
from sklearn.base import BaseEstimator

from conformalize import conformal_step
from conformalize_mlflow.runs import (
    MAX_TAG_LENGTH,
    format_model_params,
    get_run_data,
    has_conflicting_params,
    log_values,
    sanitize_key,
)

_GUARANTEE_TAG = "conformalize.guarantee"


def create_logged_model(
    model: BaseEstimator,
    name: str,
    run_id: str | None,
    params: Mapping[str, object] | None,
    tags: Mapping[str, object] | None,
    model_type: str | None,
) -> str:
    """Create mlflow's record of a model, and return its id.

    `Model.log` would let the run's parameters, which may describe another model, override those of `model`.
    """
    step = conformal_step(model)
    experiment_id, run_params = None, {}
    if run_id is not None:
        run = mlflow.get_run(run_id)
        experiment_id, run_params = run.info.experiment_id, run.data.params
    all_params = {**run_params, **format_model_params(model), **(params or {})}
    summary_tags = {_GUARANTEE_TAG: step.guarantee_[:MAX_TAG_LENGTH], "conformalize.n_calibration": step.n_calibration_}
    logged_model = mlflow.initialize_logged_model(
        name,
        source_run_id=run_id,
        tags={key: str(value) for key, value in {**summary_tags, **(tags or {})}.items()},
        params={key: str(value) for key, value in all_params.items()},
        model_type=model_type,
        experiment_id=experiment_id,
    )
    return str(logged_model.model_id)


def log_model_summary(run_id: str, model: BaseEstimator, name: str) -> None:
    """Log the summary under the first key prefix, of "", "name.", "name_2." and so on, that overwrites nothing."""
    step, run_data = conformal_step(model), get_run_data(run_id)
    model_params, guarantee = format_model_params(model), step.guarantee_[:MAX_TAG_LENGTH]
    prefix, attempt_count = "", 0
    while True:
        params = {prefix + key: value for key, value in model_params.items()}
        tag, metric = prefix + _GUARANTEE_TAG, f"{prefix}n_calibration"
        has_other_guarantee = run_data.tags.get(tag, guarantee) != guarantee
        has_other_size = run_data.metrics.get(metric, step.n_calibration_) != step.n_calibration_
        if not (has_other_guarantee or has_other_size or has_conflicting_params(run_data, params)):
            break
        attempt_count += 1
        prefix = sanitize_key(name) + ("." if attempt_count == 1 else f"_{attempt_count}.")
    log_values(run_id, points=[(metric, step.n_calibration_, 0)], params=params, tags={tag: guarantee})
