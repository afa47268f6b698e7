"""Selecting a run, and writing parameters, metrics, tags and figures to it."""

import math
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Number
from typing import TYPE_CHECKING

import mlflow
from mlflow.entities import Metric, Param, RunData, RunTag
from sklearn.base import BaseEstimator

from conformalize import ConformalOutlierDetector, conformal_step

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Name, value and step.
type MetricPoint = tuple[str, float | None, int]

MAX_TAG_LENGTH = 5_000
_MAX_KEY_LENGTH = 200
_MAX_PARAM_LENGTH = 500
_FITTED_PARAM_NAMES = ("decay", "time", "side")


@contextmanager
def use_run(run_id: str | None = None) -> Iterator[str]:
    """Yield `run_id`, or else the id of the active run, or else that of a new run that ends with the block."""
    if run_id is not None:
        yield run_id
    elif (active_run := mlflow.active_run()) is not None:
        yield active_run.info.run_id
    else:
        with mlflow.start_run() as run:
            yield run.info.run_id


@contextmanager
def start_child_run(parent_id: str, name: str) -> Iterator[str]:
    client = mlflow.MlflowClient()
    experiment_id = client.get_run(parent_id).info.experiment_id
    run_id = client.create_run(experiment_id, tags={"mlflow.parentRunId": parent_id}, run_name=name[:250]).info.run_id
    status = "FAILED"
    try:
        yield run_id
        status = "FINISHED"
    finally:
        client.set_terminated(run_id, status)


@contextmanager
def use_run_with_params(kind: str, params: dict[str, str], run_id: str | None = None) -> Iterator[str]:
    """Log `params` to the run of `use_run`, or to a child run if it has other values or a result of this `kind`."""
    tag = f"conformalize.{kind}"
    with use_run(run_id) as selected_id, ExitStack() as stack:
        run_data = get_run_data(selected_id)
        if tag in run_data.tags or has_conflicting_params(run_data, params):
            selected_id = stack.enter_context(start_child_run(selected_id, kind))
        log_values(selected_id, params=params, tags={tag: "true"})
        yield selected_id


def get_run_data(run_id: str) -> RunData:
    return mlflow.MlflowClient().get_run(run_id).data


def has_conflicting_params(run_data: RunData, params: dict[str, str]) -> bool:
    return any(run_data.params.get(name, value) != value for name, value in params.items())


def sanitize_key(text: str) -> str:
    """Return `text` as part of an mlflow key. Text that had to change gets a checksum, so that keys stay distinct."""
    sanitized = re.sub(r"[^\w \-]", "_", text)[:_MAX_KEY_LENGTH]
    return sanitized if sanitized == text else f"{sanitized}_{zlib.crc32(text.encode()):08x}"


def format_model_params(model: BaseEstimator, *, is_fitted: bool = True) -> dict[str, str]:
    """Return the conformal step's parameters, and the string and numeric parameters of the estimators inside it."""
    step = conformal_step(model)
    params = step.get_params()
    if isinstance(step, ConformalOutlierDetector):
        params["coverage"] = step.coverage_ if is_fitted else step.coverage
    elif is_fitted:  # `set_params` after `fit` does not change the fitted model
        config = step.state_.config
        params |= {name: getattr(config, name) for name in params if name in _FITTED_PARAM_NAMES}
        params |= {"method": step.method_, "coverage": config.coverage_list or config.coverage}
    return {
        sanitize_key(name): _format_param(value)
        for name, value in params.items()
        if "__" not in name or isinstance(value, str | Number)
    }


def _format_param(value: object) -> str:
    if isinstance(value, partial):  # its repr includes the bound arguments, which may be training data
        return _format_param(value.func)
    return " ".join(str(getattr(value, "__qualname__", value)).split())[:_MAX_PARAM_LENGTH]


def log_values(
    run_id: str,
    *,
    points: Iterable[MetricPoint] = (),
    params: Mapping[str, str] | None = None,
    tags: Mapping[str, str] | None = None,
) -> None:
    """Write to a run synchronously, even if asynchronous logging is enabled, because later calls read the values.

    Metrics that are not finite are omitted: mlflow would store infinity as the largest float.
    """
    timestamp = int(time.time() * 1000)
    metrics = [
        Metric(name, value, timestamp, step)
        for name, value, step in points
        if value is not None and math.isfinite(value)
    ]
    mlflow.MlflowClient().log_batch(
        run_id,
        metrics,
        [Param(name, value) for name, value in (params or {}).items()],
        [RunTag(name, value) for name, value in (tags or {}).items()],
        synchronous=True,
    )


def log_figure(run_id: str, artifact_path: str, draw: Callable[[Figure], object]) -> None:
    """Draw without pyplot, which would keep the figure open and show it in a notebook."""
    from conformalize.plots import detached_figure  # matplotlib is not installed where a model is served

    figure = detached_figure()
    draw(figure)
    mlflow.MlflowClient().log_figure(run_id, figure, artifact_path)
