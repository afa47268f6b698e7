"""The classifier."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from sklearn.base import ClassifierMixin

from conformalize.data.containers import count_rows
from conformalize.data.labels import is_ordered_categorical
from conformalize.data.persistence import storable
from conformalize.data.ranks import Coverage
from conformalize.data.types import (
    ColumnKey,
    ColumnSelection,
    Estimator,
    FeaturesLike,
    RandomState,
    RowFunction,
    TargetLike,
)
from conformalize.estimators.base import ConformalEstimator
from conformalize.estimators.classification_task import ClassificationTask
from conformalize.estimators.config import FitConfig
from conformalize.estimators.decision_tasks import MultilabelTask, fit_decision_task
from conformalize.estimators.metadata import extract_metadata
from conformalize.estimators.probability_task import ProbabilityTask, require_sets
from conformalize.estimators.trained import Batch
from conformalize.models.predictors import ClassOutputs
from conformalize.resampling.splitters import CrossValidation
from conformalize.rules.base import SetCalibration
from conformalize.rules.constraints import ConstraintsLike
from conformalize.rules.predictions import ClassPredictions
from conformalize.rules.risk_control import RiskCalibration
from conformalize.rules.venn_abers import VennAbersRule
from conformalize.scores.ordinal import Ordinal
from conformalize.scores.registry import ClassScoreLike


@storable(
    "conformal_classifier",
    "estimator method coverage nonconformity cv calibration_size mondrian allow_empty likelihood_ratio decay horizon "
    "constraints confidence pos_label time pretrained n_jobs random_state verbose",
    state="state_",
    metadata_request="_metadata_request",
)
class ConformalClassifier(ClassifierMixin, ConformalEstimator[ClassOutputs, ClassPredictions]):  # type: ignore[misc]
    """A classifier with prediction sets. `conformal_model` makes one, and describes the parameters.

    Attributes
    ----------
    classes_ : array
        The labels, in the order of the columns of sets and probabilities.
    guarantee_ : str
        The coverage that this fitted model guarantees, and under which assumption.
    n_calibration_ : int
        The number of calibration rows.
    coverage_, method_, nonconformity_
        The level, the name of the method and the score object in use.
    threshold_ : float
        For `method="risk_control"`: a row or label is selected if its probability is at least this.
    estimators_ : list
        The fitted clones of the model. `estimator_` is the only one, for methods that keep one.
    choices_ : polars.DataFrame
        What `method="auto"` chose, with a row for each fold.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> X, y = load_iris(return_X_y=True)
    >>> ConformalClassifier(GaussianNB(), method="cv+", random_state=0).fit(X, y).predict_set(X[:1])
    array([[ True, False, False]])
    """

    task_name = "classification"

    def __init__(
        self,
        estimator: Estimator,
        method: str = "inductive",
        *,
        coverage: float | Sequence[float] | Mapping[Hashable, float] = 0.9,
        confidence: float | None = None,
        constraints: ConstraintsLike | None = None,
        pos_label: Hashable = None,
        nonconformity: ClassScoreLike | None = None,
        cv: CrossValidation = None,
        calibration_size: float = 0.25,
        mondrian: ColumnSelection | RowFunction | None = None,
        allow_empty: bool = False,
        likelihood_ratio: RowFunction | None = None,
        decay: float | None = None,
        horizon: int | str | None = None,
        time: ColumnKey | None = None,
        pretrained: bool = False,
        n_jobs: int | None = None,
        random_state: RandomState = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.coverage = coverage
        self.confidence = confidence
        self.constraints = constraints
        self.pos_label = pos_label
        self.nonconformity = nonconformity
        self.cv = cv
        self.calibration_size = calibration_size
        self.mondrian = mondrian
        self.allow_empty = allow_empty
        self.likelihood_ratio = likelihood_ratio
        self.decay = decay
        self.horizon = horizon
        self.time = time
        self.pretrained = pretrained
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def predict(self, X: FeaturesLike) -> np.ndarray:
        """The most probable label, or the decision of a model that has its own threshold.

        With `method="risk_control"`, `threshold_` decides between two classes, and a multi-label model gives the
        result of `predict_set`.

        Parameters
        ----------
        X : rows in any container that `fit` takes

        Returns
        -------
        ndarray of shape (rows,)
        """
        state = self.get_state()
        if isinstance(state.task, MultilabelTask):
            return state.predict_regions(X, None).regions[..., 0]
        return cast(ClassificationTask, state.task).classes.take(state.predict_points(X))

    def predict_proba(self, X: FeaturesLike) -> np.ndarray:
        """Class probabilities: the mean of the out-of-fold models, where the method keeps several.

        With `method="venn_abers"` they are calibrated.

        Parameters
        ----------
        X : rows in any container that `fit` takes

        Returns
        -------
        ndarray of shape (rows, classes)
        """
        state = self.get_state()
        if isinstance(state.task, ProbabilityTask):
            return np.ascontiguousarray(state.predict_regions(X, None).regions[:, :, 0, 0])
        features = state.convert_input(X)
        if not count_rows(features):
            return np.empty((0, state.task.output_count))
        return state.map_batches(features, lambda batch: {"result": batch.predictions.average_probabilities()})[
            "result"
        ]

    def predict_proba_interval(self, X: FeaturesLike) -> np.ndarray:
        """For `method="venn_abers"`: two probabilities for each class, of which one is perfectly calibrated.

        The interval is wide where few calibration rows have a similar score (Vovk, Petej, Fedorova 2015).

        Parameters
        ----------
        X : rows in any container that `fit` takes

        Returns
        -------
        ndarray of shape (rows, classes, 2)

        Examples
        --------
        >>> from conformalize import conformal_model, from_function
        >>> model = conformal_model(from_function(np.ravel, classes=[0, 1]), "venn_abers")
        >>> model.fit([[0.1], [0.2], [0.3], [0.7], [0.8], [0.9]], [0, 0, 0, 1, 1, 1]).predict_proba_interval([[0.95]])
        array([[[0.  , 0.25],
                [0.75, 1.  ]]])
        """
        state = self.get_state()
        if not isinstance(state.task, ProbabilityTask):
            raise TypeError(f"predict_proba_interval needs method='venn_abers', got {state.config.method_name!r}.")
        return np.ascontiguousarray(state.predict_regions(X, None).regions[:, :, 1:, 0])

    def predict_set(self, X: FeaturesLike, coverage: Coverage = None) -> np.ndarray:
        """The labels in each row's prediction set.

        Parameters
        ----------
        X : rows in any container that `fit` takes
        coverage : float or list of floats, optional
            By default the level given at `fit`.

        Returns
        -------
        ndarray of bool, of shape (rows, classes)
            A list of levels adds a last axis.
        """
        state = self.get_state()
        require_sets(state.task, "predict_set")
        _, sets, has_level_axis = state.predict_regions(X, coverage)
        return sets if has_level_axis else sets[..., 0]

    def predict_p_values(self, X: FeaturesLike) -> np.ndarray:
        """Each label's conformal p-value. With `allow_empty`, a set has the labels above 1 - coverage.

        Parameters
        ----------
        X : rows in any container that `fit` takes

        Returns
        -------
        ndarray of shape (rows, classes)
        """
        state = self.get_state()
        require_sets(state.task, "predict_p_values")
        if isinstance(state.calibration, RiskCalibration):
            raise ValueError("method='risk_control' has no p-values. Use predict_proba, or method='inductive'.")
        features, calibration = state.convert_input(X), cast(SetCalibration, state.calibration)
        if not count_rows(features):
            return np.empty((0, state.task.output_count))
        metadata = extract_metadata(state.config, features, with_times=False)

        def compute_p_values(batch: Batch[ClassPredictions]) -> dict[str, np.ndarray]:
            return {"result": calibration.predict_p_values(batch.predictions, metadata.take_rows(batch.rows))}

        return state.map_batches(features, compute_p_values)["result"]

    @property
    def classes_(self) -> np.ndarray:
        return cast(ClassificationTask, self.get_state().task).classes

    @property
    def threshold_(self) -> float:
        calibration = self.get_state().calibration
        if not isinstance(calibration, RiskCalibration):
            raise AttributeError("threshold_ is for method='risk_control'.")
        return calibration.threshold

    def _fit_task(self, config: FitConfig, y: TargetLike) -> tuple[ClassificationTask, np.ndarray]:
        if isinstance(config.method.rule, VennAbersRule):
            return ProbabilityTask.fit(config, y, self.estimator)
        if config.method.rule.controls_risk:
            return fit_decision_task(config, y, self.estimator)
        if self.nonconformity is None and config.score.name == "lac" and is_ordered_categorical(y):
            config = replace(config, score=Ordinal())
        return ClassificationTask.fit(config, y, self.estimator)
