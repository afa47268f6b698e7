"""One model on one split: fit a clone, predict the test rows, and compare with the true values."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from sklearn import config_context, get_config
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed

from conformalize.data.containers import as_array, count_rows, is_frame, take_columns, take_rows, to_indexable
from conformalize.data.dtypes import is_text
from conformalize.data.labels import as_labels
from conformalize.data.outcomes import compute_outcomes, compute_set_membership
from conformalize.data.ranks import format_level_suffix
from conformalize.data.splits import Split
from conformalize.data.targets import as_targets
from conformalize.data.types import Estimator, Features, FeaturesLike, FitParams, TargetLike
from conformalize.estimators.classification_task import ClassificationTask
from conformalize.estimators.config import FitConfig, parse_config
from conformalize.estimators.fitted import FittedModel
from conformalize.estimators.nesting import conformal_step, find_supervised_step, transform_to_step
from conformalize.evaluation.predictions import replay_batches
from conformalize.evaluation.timeline import Timeline
from conformalize.models.cloning import clone_with_seed
from conformalize.models.fit_params import get_weight_parameter_name, take_params
from conformalize.models.inspection import is_frozen, is_pairwise, is_search, iter_layers


@dataclass(frozen=True)
class FoldResult:
    predictions: pl.DataFrame
    fit_seconds: float
    predict_seconds: float
    calibration_size: float


def _get_outer_layers(model: Estimator) -> list[Estimator]:
    """The Pipelines, searches and frozen estimators around the conformal step."""
    layers, step = list(iter_layers(model)), conformal_step(model)
    return layers[: [layer is step for layer in layers].index(True)]


def is_prefitted(model: Estimator) -> bool:
    """Whether the conformal step itself is frozen, and so is the same in every split."""
    return any(map(is_frozen, _get_outer_layers(model)))


def has_transformers(model: Estimator) -> bool:
    """Whether Pipeline steps transform X before the conformal step."""
    return any(isinstance(layer, Pipeline) and len(layer.steps) > 1 for layer in _get_outer_layers(model))


def read_config(model: Estimator) -> FitConfig:
    """The configuration that is tested: the fitted one of a prefitted model, and otherwise that of a new fit."""
    step = find_supervised_step(model)
    if is_prefitted(model):
        return step.get_state().config
    return parse_config(step.get_params(deep=False), step.task_name)


def takes_kernel_matrix(model: Estimator) -> bool:
    """Whether X is a square matrix over the rows. The columns of a frozen model belong to its own training rows."""
    return is_pairwise(model) and not is_prefitted(model)


def fit_fold(model: Estimator, X: Features, y: TargetLike, rows: np.ndarray, params: FitParams, seed: int) -> Estimator:
    """A clone that is fitted on `rows`, unless the conformal step is frozen."""
    fitted = clone_with_seed(model, seed)
    if not is_prefitted(model):
        _fit_model(
            fitted, take_features(model, X, rows, rows), take_rows(y, rows), take_params(params, rows, count_rows(X))
        )
    return fitted


def evaluate_fold(
    model: Estimator,
    X: Features,
    y: TargetLike,
    split: Split,
    levels: list[float],
    params: FitParams,
    seed: int,
    timeline: Timeline,
) -> FoldResult:
    train, test = split
    fit_start = time.perf_counter()
    if read_config(model).method.is_online and not is_prefitted(model):
        model = clone_with_seed(model, seed)
        conformal_step(model).set_params(coverage=levels)
    fitted = fit_fold(model, X, y, train, params, seed)
    predict_start = time.perf_counter()

    step, X_test = transform_to_step(fitted, take_features(model, X, test, train))
    state, y_test = step.get_state(), take_rows(y, test)
    is_online = state.config.method.is_online
    # An online model's thresholds depend on whether its sets are filled, so it is tested as it is.
    if is_online:
        frame = replay_batches(state, to_indexable(X_test), y_test, levels, timeline.count_batch_rows(test))
    else:
        frame = _disable_filling(state).predict_frame(X_test, levels)
    predict_end = time.perf_counter()

    tables, timeline_columns = [], timeline.describe_rows(test)
    for level in levels:
        suffix = f"_{format_level_suffix(level)}"
        if isinstance(state.task, ClassificationTask):
            predicted, sets = frame["prediction"], frame[f"prediction_set{suffix}"]
            filled = _find_filled_sets(state, X_test, level, predicted, sets)
            level_tables = [_tabulate_sets(as_labels(y_test), predicted, sets, filled)]
        else:
            level_tables = _tabulate_intervals(frame, suffix, y_test, level, state)
        tables += [
            table.select(pl.lit(level).alias("level"), pl.Series("row", test), *timeline_columns, pl.all())
            for table in level_tables
        ]
    calibration_size = _get_calibration_size(state, has_groups="groups" in params)
    return FoldResult(pl.concat(tables), predict_start - fit_start, predict_end - predict_start, calibration_size)


def take_features(model: Estimator, X: Features, rows: np.ndarray, train: np.ndarray) -> Features:
    """A precomputed kernel has a column for each row, and the model reads only those of its training rows."""
    features = take_rows(X, rows)
    if not takes_kernel_matrix(model):
        return features
    return take_columns(as_array(features) if is_frame(features) else features, train.tolist())


def _get_calibration_size(state: FittedModel, has_groups: bool) -> float:
    """The effective number of calibration rows, whose sampling error all test rows of the fold share."""
    if state.config.method.is_online:  # the effect of the initial calibration set vanishes
        return np.inf
    if has_groups:  # the design effect of the test rows already accounts for the groups
        return state.calibration.summary.effective_size
    return state.effective_size


def _disable_filling(state: FittedModel) -> FittedModel:
    if not isinstance(state.task, ClassificationTask):
        return state
    return replace(state, task=replace(state.task, allow_empty=True))


def _find_filled_sets(
    state: FittedModel, X: FeaturesLike, level: float, predicted: pl.Series, sets: pl.Series
) -> pl.Series:
    """Whether the model adds its prediction to each of the unfilled `sets`. Null if that is unknown."""
    if state.config.allow_empty:
        return pl.repeat(False, len(sets), eager=True)
    if state.config.method.is_online:
        return pl.repeat(None, len(sets), dtype=pl.Boolean, eager=True)
    sizes = sets.list.len().to_numpy()
    filled = sizes == 0
    # A model with a decision threshold also adds its prediction to non-empty sets.
    rows = np.flatnonzero(~filled & ~compute_set_membership(sets, predicted))
    if len(rows):
        filled[rows] = state.predict_frame(take_rows(to_indexable(X), rows), level)["set_size"].to_numpy() > sizes[rows]
    return pl.Series(filled)


def _fit_model(model: Estimator, X: Features, y: TargetLike, params: FitParams) -> None:
    # Only metadata routing passes groups through a search to the conformal step.
    requires_routing = "groups" in params and any(map(is_search, _get_outer_layers(model)))
    use_routing = get_config()["enable_metadata_routing"] or requires_routing
    if not use_routing:
        prefix = get_weight_parameter_name(model).removesuffix("sample_weight")
        step_names = {name: prefix + name for name in ("groups", "sample_weight")}
        params = {step_names.get(name, name): value for name, value in params.items()}
    with config_context(enable_metadata_routing=use_routing):
        model.fit(X, y, **params)


def _tabulate_intervals(
    frame: pl.DataFrame, suffix: str, y: TargetLike, level: float, state: FittedModel
) -> list[pl.DataFrame]:
    """One table for each target."""
    targets = as_targets(y).reshape(len(frame), -1)
    names = state.task.target_names or [str(index) for index in range(state.task.output_count)]
    tables = []
    for name, values in zip(names, targets.T, strict=True):
        prefix = f"{name}_" if len(names) > 1 else ""
        columns = {"y": values, "prediction": frame[f"{prefix}prediction"]}
        table = pl.DataFrame(columns | {side: frame[prefix + side + suffix] for side in ("lower", "upper")})
        outcomes = compute_outcomes(values, table, coverage=level, side=state.config.side)
        table = table.with_columns(
            width=outcomes.sizes.ravel(),
            interval_score=outcomes.compute_interval_scores().ravel(),
            covered=outcomes.get_coverage_mask().ravel(),
        )
        tables.append(table.select(pl.lit(name).alias("output"), pl.all()) if prefix else table)
    if state.config.is_joint:
        covered = np.all([table["covered"] for table in tables], axis=0)
        tables = [table.with_columns(covered=covered) for table in tables]
    return tables


def _tabulate_sets(labels: pl.Series, predicted: pl.Series, sets: pl.Series, filled: pl.Series) -> pl.DataFrame:
    # One dtype for every split and model, whichever classes each was fitted on.
    dtype = pl.String if is_text(predicted.dtype) else predicted.dtype
    table = pl.DataFrame(
        {"y": labels, "prediction": predicted.cast(dtype), "prediction_set": sets.cast(pl.List(dtype))}
    )
    filled_sets = pl.concat_list("prediction_set", "prediction")
    table = table.with_columns(prediction_set=pl.when(filled).then(filled_sets).otherwise("prediction_set"))
    return table.with_columns(
        set_size=pl.col("prediction_set").list.len().cast(pl.Int64),
        filled=filled,
        covered=compute_set_membership(table["prediction_set"], labels),
    )


def map_folds(
    predict_fold: Callable[[Estimator, Split], pl.DataFrame],
    models: Mapping[str, Estimator],
    folds: list[Split],
    n_jobs: int | None,
) -> pl.DataFrame:
    """The tables of `predict_fold` for every model and split, with the columns `model` and `fold` in front."""
    jobs = [(name, fold_index) for name in models for fold_index in range(len(folds))]
    tables: list[pl.DataFrame] = Parallel(n_jobs)(
        delayed(predict_fold)(models[name], folds[fold_index]) for name, fold_index in jobs
    )
    return pl.concat(
        table.select(pl.lit(name).alias("model"), pl.lit(fold_index, pl.Int64).alias("fold"), pl.all())
        for (name, fold_index), table in zip(jobs, tables, strict=True)
    )
