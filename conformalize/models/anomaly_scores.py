"""The predictor of an outlier detector: one anomaly score for each row, which is larger for outliers."""

import copy
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from conformalize.data.containers import count_rows
from conformalize.data.persistence import storable
from conformalize.data.types import Estimator, Features, RowFunction
from conformalize.models.cloning import clone_model, replace_parts
from conformalize.models.functions import FunctionRegressor, from_function
from conformalize.models.inspection import has_tags, is_frozen, is_pairwise, iter_layers, unwrap_frozen
from conformalize.models.training import TrainingData


def is_outlier_detector(model: Estimator | RowFunction) -> bool:
    """By scikit-learn's tags, through any Pipelines, searches and frozen estimators."""
    estimator = cast(Estimator, model)
    if isinstance(model, type) or not has_tags(estimator):
        return False
    return bool(get_tags(unwrap_frozen(estimator)).estimator_type == "outlier_detector")


def parse_detector(detector: Estimator | RowFunction) -> Estimator:
    """An estimator that can score new rows, or a frozen function. The user's object is not modified."""
    if isinstance(detector, type):
        raise TypeError(f"estimator must be a model, not its class: write {detector.__name__}().")
    if callable(detector) and not hasattr(detector, "score_samples"):
        owner, name = getattr(detector, "__self__", None), getattr(detector, "__name__", "")
        if type(owner).__module__.startswith("sklearn.") and name in ("score_samples", "decision_function"):
            raise ValueError(
                f"A scoring function must be larger for outliers, but {type(owner).__name__}.{name} is smaller. Pass "
                "FrozenEstimator(model)."
            )
        return cast(Estimator, from_function(detector))
    estimator = cast(Estimator, detector)
    model = unwrap_frozen(estimator)
    if isinstance(model, FunctionRegressor):
        return estimator
    if not hasattr(_enable_novelty(model), "score_samples"):
        raise TypeError(
            f"estimator must have score_samples, which {type(model).__name__} lacks. Otherwise pass a function of X "
            "that is larger for outliers."
        )
    if is_pairwise(estimator):
        raise ValueError("estimator takes a precomputed matrix, which cannot be split. Pass FrozenEstimator(model).")
    if is_frozen(estimator) and isinstance(model, BaseEstimator):
        check_is_fitted(model, msg="This %(name)s is frozen, but was never fitted.")
    return estimator


def _enable_novelty(model: Estimator) -> Estimator:
    """`LocalOutlierFactor` scores new rows only with `novelty=True`. The flag has no effect on its fitted state."""
    from sklearn.neighbors import LocalOutlierFactor  # slow to import, and most models never need it

    if not any(isinstance(layer, LocalOutlierFactor) for layer in iter_layers(model)):
        return model

    def replace_detector(part: Estimator) -> Estimator | None:
        return copy.copy(part).set_params(novelty=True) if isinstance(part, LocalOutlierFactor) else None

    return cast(Estimator, replace_parts(model, replace_detector))


@storable("anomaly_predictor", "model")
@dataclass(frozen=True)
class AnomalyPredictor:
    model: Estimator

    @classmethod
    def fit(cls, training: TrainingData) -> Self:
        model = _enable_novelty(unwrap_frozen(training.estimator))
        if not training.is_frozen:
            model = clone_model(model)
            model.fit(training.X, **training.params)
        return cls(model)

    @property
    def target_transform(self) -> None:
        return None

    def predict_outputs(self, X: Features) -> np.ndarray:
        """Scores may be infinite, as a log density may."""
        if isinstance(self.model, FunctionRegressor):
            scores = np.asarray(self.model.predict(X), dtype=np.float64)
        else:
            scores = -np.asarray(self.model.score_samples(X), dtype=np.float64)  # type: ignore[attr-defined]
        if scores.shape not in ((count_rows(X),), (count_rows(X), 1)):
            raise ValueError(f"The model must return one score for each of {count_rows(X)} rows, got {scores.shape}.")
        if np.isnan(scores.max()):
            raise ValueError(f"The model's score is NaN in {np.isnan(scores).sum()} of {len(scores)} rows.")
        return scores.ravel()
