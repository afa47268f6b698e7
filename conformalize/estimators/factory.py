"""The factory that selects the estimator class for a model."""

from typing import Any, Literal, cast

from sklearn.utils import get_tags

from conformalize.data.types import Estimator, RowFunction
from conformalize.estimators.classifier import ConformalClassifier
from conformalize.estimators.methods import DEFAULT_METHOD, TaskName, find_method, parse_method
from conformalize.estimators.outlier_detector import ConformalOutlierDetector
from conformalize.estimators.regressor import ConformalRegressor
from conformalize.models.anomaly_scores import is_outlier_detector
from conformalize.models.functions import from_function
from conformalize.models.inspection import has_tags, unwrap_frozen

_TASKS: dict[str, TaskName] = {"regressor": "regression", "classifier": "classification"}


def conformal_model(
    model: Estimator | RowFunction,
    method: str = "inductive",
    *,
    task: TaskName | Literal["outlier_detection"] | None = None,
    **params: Any,
) -> ConformalRegressor | ConformalClassifier | ConformalOutlierDetector:
    """Wrap any model as an unfitted `ConformalRegressor`, `ConformalClassifier` or `ConformalOutlierDetector`.

    Parameters
    ----------
    model : estimator
        Wrap the whole Pipeline or search. A model that is already fitted goes in as `FrozenEstimator(model)`.
    method : str
        `inductive`, `cqr`, `aps`, `raps`, `cv+`, `jackknife+`, `cv_minmax`, `jackknife_minmax`, `jackknife+ab`,
        `jackknife+ab_minmax`, `jackknife`, `naive`, `auto`, `aci`, `pid`, `enbpi`, `risk_control` or `venn_abers`. The
        fitted model's `guarantee_` states its guarantee, and docs/methods.md gives each method's paper.
    task : "regression", "classification" or "outlier_detection", optional
        For an object that has no scikit-learn tags. `ConformalOutlierDetector` lists the parameters that it takes.
    coverage : float, list of floats or dict, default 0.9
        The target. Online methods track these levels, and the others can predict any level. A dict gives a level for
        each class, and implies `mondrian="class"`.
    confidence : float, optional
        For one split: the probability, over calibration sets, that the guarantee holds. By default it holds in
        expectation. Risk control uses 0.9 where there is no guarantee in expectation.
    constraints : dict, optional
        For `risk_control`: lower bounds for "recall" and "precision", and upper bounds for "false_positive_rate",
        "accepted_error" and the mean of a function `loss(y_true, y_pred)` with values from 0 to 1.
    pos_label : label, optional
        For `risk_control` with two classes: the positive class. By default 1 or True.
    nonconformity : str, score object or functions, optional
        By default the method's own score.
    cv : int, splitter or list of (train, held) rows, optional
        By default 5 shuffled folds. A method with one split takes a splitter or list that gives one, and ignores a
        number.
    calibration_size : float or int, default 0.25
        The fraction or count of rows that a method with one split holds out.
    mondrian : "class", column, list of columns or function of X, optional
        Coverage holds within each category. A list can combine "class" with columns. For online methods, each
        category is a series.
    quantile_models : (lower, upper), optional
        Regressors only: explicit models for the `cqr` score.
    likelihood_ratio : function of X, optional
        The density of the target rows over that of the calibration rows, under covariate shift.
    decay : float, optional
        A calibration row's weight falls by this factor for each row after it. The last rows calibrate.
    n_resamples : int, default 30
        Regressors only: the number of bootstrap models.
    multioutput : "each" or "joint", default "each"
        Regressors only: whether coverage holds for each target or for all at once.
    side : "both", "upper" or "lower", default "both"
        Regressors only: the bounds that can miss. The other bound is infinite, or the end of `target_range`.
    target_range : (low, high), optional
        Regressors only: bounds are clipped to it, and a y outside it is an error. None leaves an end open.
    horizon : None, column name or int, default None
        Online methods. None: the rows of one `update` call were all predicted before their labels arrived. A column
        has each row's lead time, and each lead gets its own threshold. An integer is the number of rows of its series
        by which a label lags.
    time : column, optional
        Online methods and `decay`: rows that go back in this column are rejected. With `horizon=None`, lead times
        are derived from it.
    allow_empty : bool, default False
        Classifiers only: by default an empty set gets the most likely label.
    pretrained : bool, default False
        The model was trained before, on other rows, and `fit` may continue from there. Without it, an object that
        cloning does not reset and that already predicts y is rejected.
    n_jobs, random_state, verbose
        As in scikit-learn. `verbose=1` shows a progress bar.

    Returns
    -------
    ConformalRegressor, ConformalClassifier or ConformalOutlierDetector

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> X, y = load_diabetes(return_X_y=True)
    >>> conformal_model(Ridge(), method="cv+").fit(X, y).predict_frame(X).columns
    ['prediction', 'lower', 'upper']
    """
    if task == "outlier_detection" or (task is None and is_outlier_detector(model)):
        if find_method(method) is not DEFAULT_METHOD:
            raise ValueError(f"method must be {DEFAULT_METHOD.name!r} for an outlier detector, got {method!r}.")
        return ConformalOutlierDetector(model, **params)
    estimator = _parse_model(model, task)
    task = _parse_task(estimator, task)
    parse_method(method, task)
    if task == "regression":
        return ConformalRegressor(estimator, method, **params)
    return ConformalClassifier(estimator, method, **params)


def _parse_model(model: Estimator | RowFunction, task: TaskName | None) -> Estimator:
    if isinstance(model, type):
        raise TypeError(f"conformal_model needs a model, not its class: write {model.__name__}().")
    estimator = cast(Estimator, model)
    if any(
        hasattr(unwrap_frozen(estimator), name) for name in ("fit", "predict", "predict_proba", "decision_function")
    ):
        return estimator
    if not callable(model):
        raise TypeError(f"A {type(model).__name__} is no model: it has no predict method.")
    if task != "regression":
        raise TypeError("Wrap a function as from_function(fn), or as from_function(fn, classes) for a classifier.")
    return cast(Estimator, from_function(model))


def _parse_task(estimator: Estimator, task: TaskName | None) -> TaskName:
    tagged_task = _TASKS.get(get_tags(unwrap_frozen(estimator)).estimator_type) if has_tags(estimator) else None
    if task is None:
        if tagged_task is None:
            raise TypeError(
                f"{type(unwrap_frozen(estimator)).__name__} has no tag that marks it as a regressor or a classifier. "
                "Pass task='regression' or task='classification'."
            )
        return tagged_task
    if task not in _TASKS.values() or tagged_task not in (None, task):
        raise ValueError(f"task must be {tagged_task or 'regression or classification'} for this model, got {task!r}.")
    return task
