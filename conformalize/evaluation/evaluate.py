"""Cross-validated coverage and size, for one model or several."""

from collections.abc import Callable, Mapping
from functools import wraps

import numpy as np
import polars as pl
from sklearn.utils.parallel import Parallel, delayed

from conformalize.data.containers import as_array, count_rows, get_shape, is_frame, split_target, to_indexable
from conformalize.data.groups import encode_groups
from conformalize.data.labels import as_labels, get_label_order, is_ordered_categorical, validate_labels
from conformalize.data.outcomes import to_table
from conformalize.data.parameters import validate_integer
from conformalize.data.ranks import Coverage, parse_levels
from conformalize.data.targets import as_targets
from conformalize.data.types import ColumnLike, Estimator, FeaturesLike, FitParams, RandomState, TargetLike
from conformalize.estimators.classification_task import ClassificationTask
from conformalize.estimators.config import FitConfig
from conformalize.estimators.decision_tasks import is_multilabel
from conformalize.estimators.nesting import find_supervised_step, gives_probabilities
from conformalize.estimators.trained import require_same_length
from conformalize.evaluation.fold_result import (
    evaluate_fold,
    has_transformers,
    is_prefitted,
    read_config,
    takes_kernel_matrix,
)
from conformalize.evaluation.folds import assign_clusters, draw_folds
from conformalize.evaluation.grouping import Grouping, build_group_columns
from conformalize.evaluation.predictions import reorder_targets
from conformalize.evaluation.probability_folds import predict_probability_folds
from conformalize.evaluation.probability_report import ProbabilityEvaluation
from conformalize.evaluation.report import Evaluation
from conformalize.evaluation.risk_report import RiskEvaluation, predict_risk_folds
from conformalize.evaluation.timeline import build_timeline, can_read_metadata
from conformalize.models.cloning import derive_model_seed
from conformalize.models.fit_params import validate_sample_weights
from conformalize.resampling.splitters import CrossValidation

MAX_PREDICTIONS = 10**9
_FOLD_COLUMNS = ["model", "level", "fold", "fit_seconds", "predict_seconds", "test_ratio"]


def _make_patchable[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Dispatch through the attribute `implementation`, so that autologging also patches a name imported earlier."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        implementation: Callable[P, R] = vars(wrapper)["implementation"]
        return implementation(*args, **kwargs)

    vars(wrapper)["implementation"] = function
    return wrapper


@_make_patchable
def evaluate(
    model: Estimator | Mapping[str, Estimator],
    X: FeaturesLike,
    y: TargetLike,
    cv: CrossValidation = 5,
    by: Grouping | None = None,
    *,
    coverage: Coverage = None,
    groups: ColumnLike | None = None,
    params: FitParams | None = None,
    n_jobs: int | None = None,
    random_state: RandomState = 0,
    forecast_steps: int = 1,
) -> Evaluation | ProbabilityEvaluation | RiskEvaluation:
    """Cross-validate the coverage and size of one conformal model, or compare several on the same splits.

    Each model is cloned and fitted once per split, for any number of levels. An online model is tested through
    `backtest`.

    Parameters
    ----------
    model : conformal model, or dict of them by name
        Or a Pipeline or search that ends in one. `FrozenEstimator(model)` is tested as it is, with no fit.
    X : rows in any container that `fit` takes
        For a model with a precomputed kernel, the square matrix over all rows.
    y : array-like, or the name of a column of X
    cv : int, splitter, or pairs of (train, test) rows
        A number gives shuffled folds. If a model is online or has `decay`, it gives `TimeSeriesSplit`,
        which splits the distinct values of the model's `time` column if it has one.
    by : column name, list of names, values for each row, function of X, or dict of these by name, optional
        Report coverage for each value of each. Numbers and times with over 30 values are binned into 5 ranges.
    coverage : float or list, optional
        The levels to test. By default each model's own.
    groups : array-like, optional
        No group is on both sides of a split, here or inside a model.
    params : dict, optional
        For `fit`, such as `sample_weight`. Those with a value for each row are sliced. The results are not weighted.
    n_jobs : int, optional
        The number of parallel fits.
    random_state : int, numpy generator or None, default 0
        Seeds the splits, and the models that have no seed of their own.
    forecast_steps : int, default 1
        The number of consecutive times (rows, without `time`) that are predicted before any of their labels is known.
        Above 1, the splits follow time and the result has `by_lead`. A model with an integer `horizon`, or with a
        `horizon` column and `time`, keeps its own schedule.

    Returns
    -------
    Evaluation
        It holds a row for each prediction, and the limit is a billion. For `method="venn_abers"` it is a
        `ProbabilityEvaluation`, with the calibration error. For `method="risk_control"` it is a `RiskEvaluation`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from conformalize import conformal_model
    >>> models = {method: conformal_model(Ridge(), method) for method in ("inductive", "cv+")}
    >>> result = evaluate(models, *load_diabetes(return_X_y=True))
    >>> result.summary.select("model", "level", pl.col("emp_coverage").round(1)).rows()
    [('inductive', 0.9, 0.9), ('cv+', 0.9, 0.9)]
    """
    models = _name_models(model)
    steps = {name: find_supervised_step(estimator) for name, estimator in models.items()}
    has_probabilities = [gives_probabilities(step) for step in steps.values()]
    if any(has_probabilities) and not (all(has_probabilities) and coverage is None):
        raise ValueError(
            "method='venn_abers' has no coverage. Evaluate it without coverage= and without other methods."
        )
    configs = {name: read_config(estimator) for name, estimator in models.items()}
    controls_risk = _validate_guarantees(list(configs.values()), coverage)
    task_names = {step.task_name for step in steps.values()}
    if len(task_names) > 1:
        raise ValueError("The models must be all regressors or all classifiers.")
    X = to_indexable(X)
    group_columns = build_group_columns(by, X)
    X, y = split_target(X, y)
    X = to_indexable(X)
    row_count = count_rows(X)
    if controls_risk and is_multilabel(y):
        y = to_indexable(y)
        require_same_length(row_count, count_rows(y))
        targets = {}
    else:
        values = _validate_target(y, row_count, "classification" in task_names)
        y = y if _needs_label_order(list(configs.values()), y) else values
        targets = {name: _align_target(estimator, y) for name, estimator in models.items()}
    if any(map(takes_kernel_matrix, models.values())) and get_shape(X) != (row_count, row_count):
        raise ValueError(f"X must be a square matrix for a precomputed kernel or distance, got shape {get_shape(X)}.")

    params = dict(params or {})
    group_codes = encode_groups(params.pop("groups", None) if groups is None else groups, row_count)
    params = validate_sample_weights(params, row_count)
    if group_codes is not None:
        params["groups"] = group_codes
    seed = derive_model_seed(random_state)
    forecast_steps = validate_integer(forecast_steps, "forecast_steps", 1, row_count)
    readable = [name for name in models if not has_transformers(models[name]) or can_read_metadata(configs[name], X)]
    timeline = build_timeline([configs[name] for name in readable], X, forecast_steps)
    requires_time_order = forecast_steps > 1 or any(config.is_time_ordered for config in configs.values())
    folds = draw_folds(cv, X, y, group_codes, seed, timeline if requires_time_order else None)

    runs = [(name, _list_levels(config, coverage)) for name, config in configs.items()]
    test_count = sum(len(test) for _, test in folds)
    prediction_count = test_count * sum(len(levels) for _, levels in runs)
    if prediction_count > MAX_PREDICTIONS:
        raise ValueError(f"{prediction_count:,} predictions exceed the limit of {MAX_PREDICTIONS:,}. Use fewer splits.")
    settings: dict[str, str | int] = {
        "cv": _describe_cv(cv),
        "n_splits": len(folds),
        "n_rows": row_count,
        "grouped": group_codes is not None,
    }
    if forecast_steps > 1:
        settings["forecast_steps"] = forecast_steps
    cluster_codes = assign_clusters(timeline, folds, group_codes)
    if all(has_probabilities):
        event, table = predict_probability_folds(models, X, y, folds, params, seed, n_jobs)
        return ProbabilityEvaluation(models, settings, event, table, cluster_codes, group_columns)
    if controls_risk:
        table = predict_risk_folds(models, X, y, folds, params, seed, n_jobs)
        return RiskEvaluation(models, settings, table, cluster_codes, group_columns)
    jobs = [(name, levels, fold_index) for name, levels in runs for fold_index in range(len(folds))]
    fold_results = Parallel(n_jobs)(
        delayed(evaluate_fold)(models[name], X, targets[name], folds[fold_index], levels, params, seed, timeline)
        for name, levels, fold_index in jobs
    )

    predictions, fold_rows = [], []
    for (name, levels, fold_index), result in zip(jobs, fold_results, strict=True):
        keys = [pl.lit(name).alias("model"), pl.lit(fold_index, pl.Int64).alias("fold")]
        predictions.append(result.predictions.select(*keys, pl.all()))
        # A prefitted model has one calibration set for the test rows of all folds.
        sharing_count = test_count if is_prefitted(models[name]) else len(folds[fold_index][1])
        statistics = (result.fit_seconds, result.predict_seconds, sharing_count / result.calibration_size)
        fold_rows += [(name, level, fold_index, *statistics) for level in levels]
    return Evaluation(
        models=models,
        settings=settings,
        predictions=pl.concat(predictions, how="vertical_relaxed"),
        fold_results=pl.DataFrame(fold_rows, _FOLD_COLUMNS, orient="row"),
        cluster_codes=cluster_codes,
        group_columns=group_columns,
        class_conditional_models={name for name, config in configs.items() if config.by_class},
        in_time_order=all(map(timeline.is_ordered, folds)),
    )


def _name_models(model: Estimator | Mapping[str, Estimator]) -> dict[str, Estimator]:
    if isinstance(model, list | tuple):
        raise TypeError(f"model is a {type(model).__name__}. To compare models, pass a dict: {{'ridge': ...}}.")
    if not isinstance(model, Mapping):
        step = find_supervised_step(model)
        return {step.method_ if is_prefitted(model) else str(step.method): model}
    models = {str(name): estimator for name, estimator in model.items()}
    if not models or len(models) < len(model):
        raise ValueError(f"model must hold at least one model, each with a distinct name, got names {list(model)}.")
    return models


def _validate_guarantees(configs: list[FitConfig], coverage: Coverage) -> bool:
    """Whether the models control risks. Raises if one table cannot hold their results."""
    controls_risk = [config.constraints is not None for config in configs]
    if any(controls_risk) and not (all(controls_risk) and coverage is None):
        raise ValueError(
            "method='risk_control' has no coverage level. Evaluate it without coverage= and without other methods."
        )
    if any(config.class_coverage is not None for config in configs):
        raise ValueError(
            "evaluate takes no dict for a model's coverage. Evaluate it with mondrian='class' at a list of those "
            "levels, and read by_class."
        )
    return all(controls_risk)


def _needs_label_order(configs: list[FitConfig], y: TargetLike) -> bool:
    """Whether the ordinal score reads the dtype of y, which an array would lose."""
    is_explicit = any(config.score.name == "ordinal" for config in configs)
    return is_ordered_categorical(y) or (is_explicit and get_label_order(y) is not None)


def _validate_target(y: TargetLike | None, row_count: int, is_classification: bool) -> TargetLike:
    """Validate all of y before any fit, so that an error reports a row index of the user's data."""
    if y is None:
        raise ValueError("evaluate requires y, got None.")
    target = to_table(y)
    values = as_labels(target) if is_classification else as_targets(target)
    if len(values) != row_count:
        raise ValueError(f"X and y have inconsistent numbers of samples: {row_count} and {len(values)} rows.")
    return target if is_frame(target) and np.ndim(values) == 2 else as_array(values)


def _align_target(model: Estimator, y: TargetLike) -> TargetLike:
    """A prefitted model fixes the order of the targets and the spelling of the labels."""
    if not is_prefitted(model):
        return y
    state = find_supervised_step(model).get_state()
    if isinstance(state.task, ClassificationTask):
        validate_labels(y, state.task.labels)
    return reorder_targets(state, y)


def _list_levels(config: FitConfig, coverage: Coverage) -> list[float]:
    levels = config.levels if coverage is None else parse_levels(coverage)[0]
    return [float(level) for level in levels]


def _describe_cv(cv: CrossValidation) -> str:
    return repr(cv) if hasattr(cv, "get_n_splits") or np.isscalar(cv) else "given splits"
