"""Access to a conformal model inside Pipelines and searches, which do not forward its methods."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from conformalize.data.containers import count_rows, map_lazy_batches, match_container, to_indexable
from conformalize.data.ranks import Coverage
from conformalize.data.types import Estimator, FeaturesLike, Frame
from conformalize.estimators.base import ConformalEstimator
from conformalize.estimators.classifier import ConformalClassifier
from conformalize.estimators.methods import find_method
from conformalize.estimators.outlier_detector import ConformalOutlierDetector
from conformalize.estimators.probability_task import raise_no_sets
from conformalize.estimators.regressor import ConformalRegressor
from conformalize.models.inspection import is_search, iter_layers
from conformalize.rules.venn_abers import VennAbersRule

type ConformalStep = ConformalEstimator | ConformalOutlierDetector


def conformal_step(estimator: Estimator) -> ConformalStep:
    """The conformal model inside any nesting of Pipelines, searches and frozen estimators.

    Examples
    --------
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.pipeline import make_pipeline
    >>> from conformalize import conformal_model
    >>> conformal_step(make_pipeline(conformal_model(Ridge())))
    ConformalRegressor(estimator=Ridge())
    """
    return _find_step(estimator)[0]


def gives_probabilities(step: ConformalStep) -> bool:
    """Whether the method is Venn-Abers. For a fitted model, that is the method that it had at `fit`."""
    if not isinstance(step, ConformalClassifier):
        return False
    method = find_method(step.method_ if hasattr(step, "state_") else step.method)
    return method is not None and isinstance(method.rule, VennAbersRule)


def find_supervised_step(estimator: Estimator) -> ConformalEstimator:
    """`conformal_step` for code that compares predictions with labels. It raises for an outlier detector."""
    step = conformal_step(estimator)
    if isinstance(step, ConformalOutlierDetector):
        raise TypeError(
            "ConformalOutlierDetector gives p-values, not intervals or label sets, so evaluate, the coverage metrics "
            "and the monitor do not apply. Use its predict_p_values."
        )
    return step


def find_coverage_step(estimator: Estimator) -> ConformalEstimator:
    """`conformal_step` for code that measures coverage. It raises for a model that has no intervals or sets."""
    step = find_supervised_step(estimator)
    if gives_probabilities(step):
        raise_no_sets("a coverage metric or the monitor")
    return step


def transform_to_step(estimator: Estimator, X: FeaturesLike) -> tuple[ConformalEstimator, FeaturesLike]:
    """The result of `find_coverage_step`, and that of `transform_step_input`."""
    return find_coverage_step(estimator), transform_step_input(estimator, X)


def transform_step_input(estimator: Estimator, X: FeaturesLike) -> FeaturesLike:
    """X as transformed by the steps before the conformal model."""
    model, steps = _find_step(estimator)
    if steps:
        model.get_state()  # raises if it is not fitted
        X = to_indexable(X)
    for step in steps:
        X = step.transform(X) if count_rows(X) else X
    return X


def _find_step(estimator: Estimator) -> tuple[ConformalStep, list[TransformerMixin]]:
    steps: list[TransformerMixin] = []
    supervised_steps: list[TransformerMixin] = []
    for layer in iter_layers(estimator):
        if isinstance(layer, ConformalEstimator | ConformalOutlierDetector):
            if supervised_steps and not (hasattr(layer, "state_") and layer.state_.is_recalibrated):
                raise ValueError(
                    f"{type(supervised_steps[0]).__name__} comes before the conformal step and learns from the labels "
                    "of the rows that calibrate, so coverage would fall short. Wrap the whole Pipeline: "
                    "conformal_model(make_pipeline(..., model))."
                )
            return layer, steps
        if isinstance(layer, TransformedTargetRegressor):
            break
        if is_search(layer) and not vars(layer)["refit"]:
            raise NotFittedError("A search with refit=False keeps no model to predict with.")
        if isinstance(layer, Pipeline):
            transformers = [step for _, step in layer.steps[:-1] if step is not None and step != "passthrough"]
            steps += transformers
            if not isinstance(layer.steps[-1][1], FrozenEstimator):  # a frozen one calibrated on rows of its own
                supervised_steps += [part for step in transformers for part in _iter_supervised_parts(step)]
    raise TypeError(
        f"{type(estimator).__name__} does not end in a conformal model. Wrap all of it: conformal_model(model)."
    )


def _iter_supervised_parts(part: object) -> Iterator[BaseEstimator]:
    if isinstance(part, list | tuple):
        for inner in part:
            yield from _iter_supervised_parts(inner)
    elif isinstance(part, BaseEstimator) and not isinstance(part, FrozenEstimator):
        params = part.get_params(deep=False)
        yield from _iter_supervised_parts(list(params.values()))
        if "score_func" in params or hasattr(part, "fit_resample") or get_tags(part).target_tags.required:
            yield part


def predict_interval(estimator: Estimator, X: FeaturesLike, coverage: Coverage = None) -> np.ndarray:
    """`predict_interval` of the conformal regressor inside any nesting of Pipelines and searches.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.model_selection import GridSearchCV
    >>> from conformalize import conformal_model
    >>> X, y = load_diabetes(return_X_y=True)
    >>> search = GridSearchCV(conformal_model(Ridge()), {"estimator__alpha": [0.1, 1]}).fit(X, y)
    >>> predict_interval(search, X).shape
    (442, 2)
    """
    model = conformal_step(estimator)
    if not isinstance(model, ConformalRegressor):
        raise TypeError("This is no model for regression. Use predict_set.")
    return model.predict_interval(transform_step_input(estimator, X), coverage)


def predict_set(estimator: Estimator, X: FeaturesLike, coverage: Coverage = None) -> np.ndarray:
    """`predict_set` of the conformal classifier inside any nesting of Pipelines and searches.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> from conformalize import conformal_model
    >>> X, y = load_iris(return_X_y=True)
    >>> predict_set(make_pipeline(StandardScaler(), conformal_model(GaussianNB())).fit(X, y), X).shape
    (150, 3)
    """
    model = conformal_step(estimator)
    if not isinstance(model, ConformalClassifier):
        raise TypeError("This is no model for classification. Use predict_interval.")
    return model.predict_set(transform_step_input(estimator, X), coverage)


def predict_frame(estimator: Estimator, X: FeaturesLike, coverage: Coverage = None) -> Frame | pl.LazyFrame:
    """`predict_frame` of the conformal model inside any nesting of Pipelines and searches.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.pipeline import make_pipeline
    >>> from conformalize import conformal_model
    >>> X, y = load_diabetes(return_X_y=True)
    >>> predict_frame(make_pipeline(conformal_model(Ridge())).fit(X, y), X, coverage=[0.8]).columns
    ['prediction', 'lower_80', 'upper_80']
    """
    model, steps = _find_step(estimator)
    if not steps:
        return model.predict_frame(X, coverage)

    state = model.get_state()

    def predict_batch(rows: FeaturesLike) -> pl.DataFrame:
        return state.predict_frame(transform_step_input(estimator, rows), coverage)

    return map_lazy_batches(X, predict_batch) if isinstance(X, pl.LazyFrame) else match_container(X, predict_batch(X))
