"""A fitted model's intervals or sets for labelled rows."""

from itertools import pairwise

import numpy as np
import polars as pl

from conformalize.data.containers import is_frame, select_columns, split_target, take_rows
from conformalize.data.outcomes import Outcomes, PredictionLike, compute_outcomes, to_table
from conformalize.data.ranks import Coverage
from conformalize.data.types import Estimator, Features, FeaturesLike, TargetLike
from conformalize.estimators.base import ConformalEstimator
from conformalize.estimators.classification_task import ClassificationTask
from conformalize.estimators.config import FitConfig
from conformalize.estimators.fitted import FittedModel
from conformalize.estimators.nesting import transform_to_step


def reorder_targets(state: FittedModel, y: TargetLike) -> TargetLike:
    """The columns of y in the order that `fit` received them."""
    names, table = state.task.target_names, to_table(y)
    if names and is_frame(table):
        table = select_columns(table, names)
    return table


def replay_batches(
    state: FittedModel, X: Features, y: TargetLike, levels: list[float], batch_sizes: np.ndarray
) -> pl.DataFrame:
    """What an online model serves in a loop of `predict_frame` and `update` over batches of these sizes."""
    config = state.config
    if config.horizon is not None or (config.lead_column is not None and config.time is not None):
        return state.backtest(X, y, coverage=levels)  # each row has its own origin
    if (batch_sizes[:-1] == batch_sizes[0]).all() and batch_sizes[-1] <= batch_sizes[0]:
        return state.backtest(X, y, int(batch_sizes[0]), levels)
    frames = []
    for start, stop in pairwise([0, *np.cumsum(batch_sizes).tolist()]):
        batch = take_rows(X, slice(start, stop))
        frames.append(state.predict_frame(batch, levels))
        state = state.update(batch, take_rows(y, slice(start, stop)))
    return pl.concat(frames)


def prepare_labelled_rows(
    estimator: Estimator, X: FeaturesLike, y: TargetLike | None
) -> tuple[ConformalEstimator, FeaturesLike, TargetLike]:
    """The conformal step of `estimator`, and X and y as that step takes them."""
    if y is None:
        raise TypeError("y is required with a model: call metric(model, X, y).")
    X, y = split_target(X, y)
    step, X = transform_to_step(estimator, X)
    return step, X, reorder_targets(step.get_state(), y)


def compute_model_outcomes(
    estimator: Estimator, X: FeaturesLike, y: TargetLike | None, coverage: Coverage
) -> tuple[FitConfig, Outcomes]:
    """The fitted configuration of `estimator`, and the outcomes of its intervals or sets."""
    step, X, y = prepare_labelled_rows(estimator, X, y)
    state = step.get_state()
    if coverage is None:
        coverage = state.config.coverage
    prediction: PredictionLike
    if state.config.method.is_online:
        prediction = state.backtest(X, y, coverage=coverage)
    elif state.config.side != "both":  # the width of a one-sided bound requires the point predictions
        prediction = state.predict_frame(X, coverage)
    else:
        prediction = state.predict_regions(X, coverage).regions
    classes = state.task.labels if isinstance(state.task, ClassificationTask) else None
    return state.config, compute_outcomes(y, prediction, classes, coverage, state.config.side)
