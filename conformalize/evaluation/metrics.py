"""Coverage, size and accuracy metrics. Each takes predictions, or a fitted model with X and y."""

from typing import TypeIs

import numpy as np

from conformalize.data.containers import as_array
from conformalize.data.errors import require_finite
from conformalize.data.outcomes import Outcomes, PredictionLike, compute_outcomes, to_table, validate_row_count
from conformalize.data.ranks import Coverage
from conformalize.data.targets import as_targets
from conformalize.data.types import ColumnLike, Estimator, FeaturesLike, TargetLike
from conformalize.estimators.regressor import ConformalRegressor
from conformalize.evaluation.predictions import compute_model_outcomes, prepare_labelled_rows
from conformalize.evaluation.scorers import MetricValue, mark_as_loss, register_scorer
from conformalize.models.fit_params import validate_sample_weights
from conformalize.rules.distributions import compute_sample_crps


def _is_model(argument: TargetLike | Estimator) -> TypeIs[Estimator]:
    # Tested on the type, because a pandas frame has an attribute for each of its columns.
    return hasattr(type(argument), "fit")


def _compute_mean(
    values: np.ndarray, sample_weight: ColumnLike | None, multioutput: str | None, has_level_axis: bool = False
) -> MetricValue:
    """Average an array of shape `(rows, targets, levels)` over the rows, and by default over the targets."""
    if multioutput not in (None, "average", "each"):
        raise ValueError(f"multioutput must be 'average', 'each' or, for emp_coverage, 'joint', got {multioutput!r}.")
    weights = validate_sample_weights({"sample_weight": sample_weight}, len(values))["sample_weight"]
    if weights is not None:  # an infinite width with zero weight must not give NaN
        values, weights = values[weights > 0], weights[weights > 0]
    means: np.ndarray = np.average(values, axis=0, weights=weights)
    if multioutput != "each":
        means = means.mean(axis=0)
    if not has_level_axis:
        means = means[..., 0]
    return means if means.ndim else float(means)


def _resolve_outcomes(
    first: TargetLike | Estimator,
    second: FeaturesLike | None,
    y: TargetLike | None,
    coverage: Coverage,
    side: str | None = None,
) -> Outcomes:
    """Dispatch on the call forms `(model, X, y)`, `(y_true, prediction)` and `(prediction,)`."""
    if _is_model(first):
        if second is None:
            raise TypeError("X and y are required with a model: call metric(model, X, y).")
        return compute_model_outcomes(first, second, y, coverage)[1]
    if y is not None:
        raise TypeError("A third argument requires metric(model, X, y). Pass coverage= and other options by keyword.")
    if second is None:
        return compute_outcomes(None, first, coverage=coverage, side=side)
    return compute_outcomes(first, second, coverage=coverage, side=side)


@register_scorer
def emp_coverage(
    y_true: TargetLike | Estimator,
    prediction: PredictionLike | FeaturesLike,
    classes: TargetLike | None = None,
    *,
    coverage: Coverage = None,
    sample_weight: ColumnLike | None = None,
    multioutput: str | None = None,
) -> MetricValue:
    """The fraction of rows whose interval or set contains the true value. A value on a bound is covered.

    It is also a scorer: `emp_coverage(model, X, y)`, or `scoring=emp_coverage`. Use it for reports, not for tuning: a
    search would select the widest intervals. An online model is scored through `backtest`.

    Parameters
    ----------
    y_true : array-like
        The true values or labels.
    prediction : array or frame
        The result of `predict_interval`, `predict_set` or `predict_frame`.
    classes : array-like, optional
        The label of each column of a set mask: the model's `classes_`. A label that is not among them is a miss.
    coverage : float or list, optional
        The levels to request from a model, or to select from a frame that has several.
    sample_weight : array-like, optional
        A non-negative weight for each row.
    multioutput : {"average", "each", "joint"}, optional
        With several targets: the mean of their coverages, each of them, or the fraction of rows with all covered. The
        default is "average", or "joint" for a model that guarantees joint coverage.

    Returns
    -------
    float or numpy.ndarray
        An array has one value for each level or target.

    Examples
    --------
    >>> emp_coverage([1, 5, 9, 4], [[0, 2], [5, 6], [0, 8], [3, 7]])
    0.75
    >>> emp_coverage(["cat", "dog"], [[True, True], [True, False]], classes=["cat", "dog"])
    0.5
    """
    if _is_model(y_true):
        config, outcomes = compute_model_outcomes(y_true, prediction, classes, coverage)
        if multioutput is None and config.is_joint:
            multioutput = "joint"
    else:
        outcomes = compute_outcomes(y_true, prediction, classes, coverage)
    covered = outcomes.get_coverage_mask()
    if multioutput == "joint":
        covered, multioutput = covered.min(axis=1, keepdims=True), None
    return _compute_mean(covered, sample_weight, multioutput, outcomes.has_level_axis)


@register_scorer
def mean_width(
    first: TargetLike | Estimator,
    second: PredictionLike | FeaturesLike | None = None,
    y: TargetLike | None = None,
    /,
    *,
    coverage: Coverage = None,
    sample_weight: ColumnLike | None = None,
    multioutput: str = "average",
    side: str | None = None,
) -> MetricValue:
    """The mean of upper - lower. It is infinite if any interval is unbounded. The scorer is `neg_mean_width`.

    For one-sided bounds from a model or a frame, it is the mean distance from the point prediction to the bound.

    Parameters
    ----------
    first, second, y
        `(prediction)`, `(y_true, prediction)` or `(model, X, y)`.
    coverage, sample_weight, multioutput
        As in `emp_coverage`.
    side : {"both", "upper", "lower"}, optional
        For predictions whose open side is the end of `target_range`. An infinite side, or a model's own, is detected.

    Returns
    -------
    float or numpy.ndarray
        An array has one value for each level or target.

    Examples
    --------
    >>> mean_width([[0, 2], [5, 6]])
    1.5
    """
    outcomes = _resolve_outcomes(first, second, y, coverage, side)
    if outcomes.are_sets:
        raise TypeError("mean_width requires intervals, got sets. Use mean_set_size.")
    width = _compute_mean(outcomes.sizes, sample_weight, multioutput, outcomes.has_level_axis)
    return mark_as_loss(width, "mean_width") if _is_model(first) else width


@register_scorer
def mean_set_size(
    first: TargetLike | Estimator,
    second: PredictionLike | FeaturesLike | None = None,
    y: TargetLike | None = None,
    /,
    *,
    coverage: Coverage = None,
    sample_weight: ColumnLike | None = None,
) -> MetricValue:
    """The mean number of labels in a set. The scorer is `neg_mean_set_size`.

    Parameters
    ----------
    first, second, y
        `(prediction)`, `(y_true, prediction)` or `(model, X, y)`.
    coverage, sample_weight
        As in `emp_coverage`.

    Returns
    -------
    float or numpy.ndarray
        An array has one value for each level.

    Examples
    --------
    >>> mean_set_size([[True, True, False], [True, False, False]])
    1.5
    """
    if second is not None and not _is_model(first):  # sizes do not depend on y_true, which would require classes
        first, second = second, None
    outcomes = _resolve_outcomes(first, second, y, coverage)
    if not outcomes.are_sets:
        raise TypeError("mean_set_size requires a boolean mask or a frame of sets, got intervals. Use mean_width.")
    size = _compute_mean(outcomes.sizes, sample_weight, None, outcomes.has_level_axis)
    return mark_as_loss(size, "mean_set_size") if _is_model(first) else size


@register_scorer
def interval_score(
    y_true: TargetLike | Estimator,
    prediction: PredictionLike | FeaturesLike,
    y: TargetLike | None = None,
    *,
    coverage: Coverage = None,
    sample_weight: ColumnLike | None = None,
    multioutput: str = "average",
    side: str | None = None,
) -> MetricValue:
    """The Winkler score: the width, plus 2 / (1 - coverage) times the distance from the true value to the interval.

    Lower is better, and the true central quantiles minimize it. For a one-sided bound it is the pinball loss divided
    by 1 - coverage, which the true quantile minimizes. The scorer is `neg_interval_score`.

    Parameters
    ----------
    y_true, prediction, y
        `(y_true, prediction)` or `(model, X, y)`.
    coverage : float or list, optional
        The nominal level of the intervals. It is optional with a model, and with a frame whose columns name levels.
    sample_weight, multioutput
        As in `emp_coverage`.
    side : {"both", "upper", "lower"}, optional
        For predictions whose open side is the end of `target_range`. An infinite side, or a model's own, is detected.

    Returns
    -------
    float or numpy.ndarray
        An array has one value for each level or target.

    Examples
    --------
    >>> interval_score([1, 7], [[0, 2], [4, 6]], coverage=0.5)
    4.0
    """
    outcomes = _resolve_outcomes(y_true, prediction, y, coverage, side)
    score = _compute_mean(outcomes.compute_interval_scores(), sample_weight, multioutput, outcomes.has_level_axis)
    return mark_as_loss(score, "interval_score") if _is_model(y_true) else score


@register_scorer
def crps(
    y_true: TargetLike | Estimator,
    values: FeaturesLike,
    y: TargetLike | None = None,
    *,
    sample_weight: ColumnLike | None = None,
    multioutput: str = "average",
) -> MetricValue:
    """The mean continuous ranked probability score of predictive distributions.

    Lower is better. The scorer is `neg_crps`.

    Parameters
    ----------
    y_true, values, y
        `(model, X, y)` is exact for a regressor's conformal predictive distribution. `(y_true, values)` takes equally
        likely values for each row, such as evenly spaced quantiles, as `(rows, values)` or `(rows, targets, values)`.
    sample_weight, multioutput
        As in `emp_coverage`.

    Returns
    -------
    float or numpy.ndarray
        An array has one value for each target.

    Examples
    --------
    >>> crps([1.0], [[0.0, 2.0]])
    0.5
    """
    if _is_model(y_true):
        scores = _compute_model_crps(y_true, values, y)
    else:
        scores = _compute_values_crps(as_targets(to_table(y_true)), to_table(values))
    if not len(scores):
        raise ValueError("crps requires at least one row, got 0.")
    score = _compute_mean(scores.reshape(len(scores), -1, 1), sample_weight, multioutput)
    return mark_as_loss(score, "crps") if _is_model(y_true) else score


def _compute_model_crps(estimator: Estimator, X: FeaturesLike, y: TargetLike | None) -> np.ndarray:
    step, X, y = prepare_labelled_rows(estimator, X, y)
    if not isinstance(step, ConformalRegressor):
        raise TypeError("crps requires a regressor. For a classifier, use mean_set_size.")
    return step.predict_crps(X, y)


def _compute_values_crps(y: np.ndarray, values: FeaturesLike) -> np.ndarray:
    samples = as_array(values).astype(np.float64)
    if samples.ndim != y.ndim + 1 or samples.shape[1:-1] != y.shape[1:] or not samples.shape[-1]:
        raise ValueError(f"values must have the shape of y_true, {y.shape}, and one more axis, got {samples.shape}.")
    validate_row_count(len(y), len(samples))
    require_finite(samples, "values")
    return compute_sample_crps(y.ravel(), np.sort(samples.reshape(-1, samples.shape[-1]))).reshape(y.shape)


@register_scorer
def neg_mean_width(
    estimator: Estimator, X: FeaturesLike, y: TargetLike, *, sample_weight: ColumnLike | None = None
) -> float:
    """The negated `mean_width`, as a scorer.

    Parameters
    ----------
    estimator : fitted conformal model, or a Pipeline or search that ends in one
    X, y : the rows to score, and their true values
    sample_weight : array-like, optional

    Returns
    -------
    float

    Examples
    --------
    >>> from conformalize import conformal_model, from_function
    >>> X, y = np.zeros((9, 1)), np.arange(1, 10)
    >>> neg_mean_width(conformal_model(from_function(np.ravel)).fit(X, y), X, y)
    -18.0
    """
    return -float(mean_width(estimator, X, y, sample_weight=sample_weight))


@register_scorer
def neg_interval_score(
    estimator: Estimator, X: FeaturesLike, y: TargetLike, *, sample_weight: ColumnLike | None = None
) -> float:
    """The negated `interval_score` at the model's own level, as a scorer. Use it to tune a regressor.

    Parameters
    ----------
    estimator : fitted conformal model, or a Pipeline or search that ends in one
    X, y : the rows to score, and their true values
    sample_weight : array-like, optional

    Returns
    -------
    float

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.model_selection import GridSearchCV
    >>> from conformalize import conformal_model
    >>> model = conformal_model(Ridge(), random_state=0)
    >>> search = GridSearchCV(model, {"estimator__alpha": [100, 0.1]}, scoring=neg_interval_score)
    >>> search.fit(*load_diabetes(return_X_y=True)).best_params_
    {'estimator__alpha': 0.1}
    """
    return -float(interval_score(estimator, X, y, sample_weight=sample_weight))


@register_scorer
def neg_mean_set_size(
    estimator: Estimator, X: FeaturesLike, y: TargetLike, *, sample_weight: ColumnLike | None = None
) -> float:
    """The negated `mean_set_size`, as a scorer.

    Parameters
    ----------
    estimator : fitted conformal model, or a Pipeline or search that ends in one
    X, y : the rows to score, and their true values
    sample_weight : array-like, optional

    Returns
    -------
    float

    Examples
    --------
    >>> from conformalize import conformal_model, from_function
    >>> X, y = np.tile([0.7, 0.3], (9, 1)), ["a"] * 9
    >>> neg_mean_set_size(conformal_model(from_function(np.asarray, ["a", "b"])).fit(X, y), X, y)
    -1.0
    """
    return -float(mean_set_size(estimator, X, y, sample_weight=sample_weight))


@register_scorer
def neg_crps(estimator: Estimator, X: FeaturesLike, y: TargetLike, *, sample_weight: ColumnLike | None = None) -> float:
    """The negated `crps`, as a scorer.

    Parameters
    ----------
    estimator : fitted conformal model, or a Pipeline or search that ends in one
    X, y : the rows to score, and their true values
    sample_weight : array-like, optional

    Returns
    -------
    float

    Examples
    --------
    >>> from conformalize import conformal_model, from_function
    >>> X, y = np.zeros((10, 1)), [-1, 1] * 5
    >>> neg_crps(conformal_model(from_function(np.ravel)).fit(X, y), X, y)
    -0.5
    """
    return -float(crps(estimator, X, y, sample_weight=sample_weight))
