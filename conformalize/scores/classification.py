"""Classification scores: a number for each row and label, small for labels that conform."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from sklearn.base import BaseEstimator

from conformalize.data.persistence import storable
from conformalize.data.types import Estimator, Features
from conformalize.models.factories import PredictorFactory, make_probability_factory
from conformalize.models.predictors import ClassOutputs
from conformalize.scores.base import RowStatistics


class ClassScore(BaseEstimator, ABC):  # type: ignore[misc]
    """A new score defines `score_all_labels`. `score_labels` and `select_labels` may be overridden for speed."""

    name: ClassVar[str]

    @abstractmethod
    def score_all_labels(self, outputs: ClassOutputs) -> np.ndarray:
        """`(rows, classes)`."""

    def score_labels(self, outputs: ClassOutputs, labels: np.ndarray) -> np.ndarray:
        """The score of one label in each row."""
        return take_labels(self.score_all_labels(outputs), labels)

    def select_labels(self, outputs: ClassOutputs, thresholds: np.ndarray | float) -> np.ndarray:
        """The labels whose score is at most the threshold. `thresholds` broadcasts against (rows, classes)."""
        return self.score_all_labels(outputs) <= thresholds

    def validate(self) -> None:
        pass

    def get_auxiliary_models(self) -> list[Estimator]:
        return []

    def make_predictor_factory(self, X: Features) -> PredictorFactory[ClassOutputs]:
        return make_probability_factory(None)

    def compute_errors(self, outputs: ClassOutputs, y: np.ndarray, transform: object = None) -> np.ndarray:
        """One less the probability of the true label. Infinite for a label that is not a class."""
        return np.where(y < 0, np.inf, 1 - take_labels(outputs.probabilities, y))[:, None]

    def compute_statistics(self, outputs: ClassOutputs, y: np.ndarray, transform: object = None) -> RowStatistics:
        """Also "labels", and "is_predicted": whether the label is the model's point prediction."""
        scores = np.where(y < 0, np.inf, self.score_labels(outputs, np.maximum(y, 0)))
        return {
            "errors": self.compute_errors(outputs, y),
            "scores": scores[:, None, None],
            "labels": y,
            "is_predicted": outputs.predict_labels() == y,
        }


def take_labels(matrix: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's entry in the column of its label."""
    selected: np.ndarray = matrix[np.arange(len(labels)), labels]
    return selected


@storable("lac")
class LAC(ClassScore):
    """`1 - probability`: the smallest sets on average (Sadinle, Lei, Wasserman 2019).

    Examples
    --------
    >>> LAC().name
    'lac'
    """

    name = "lac"

    def score_all_labels(self, outputs: ClassOutputs) -> np.ndarray:
        return np.asarray(1 - outputs.probabilities)

    def score_labels(self, outputs: ClassOutputs, labels: np.ndarray) -> np.ndarray:
        return np.asarray(1 - take_labels(outputs.probabilities, labels))


@storable("margin")
class Margin(ClassScore):
    """The largest probability of another label, less the label's own (Johansson, Linusson, Löfström, Boström 2017).

    Examples
    --------
    >>> Margin().name
    'margin'
    """

    name = "margin"

    def score_all_labels(self, outputs: ClassOutputs) -> np.ndarray:
        probabilities = outputs.probabilities
        rows, top_labels = np.arange(len(probabilities)), probabilities.argmax(axis=1)
        scores: np.ndarray = probabilities[rows, top_labels][:, None] - probabilities
        scores[rows, top_labels] = np.inf
        scores[rows, top_labels] = -scores.min(axis=1, initial=1.0)
        return scores
