"""The scores of risk control. A row or a label is selected if its selection score is at least a threshold."""

from abc import abstractmethod

import numpy as np

from conformalize.data.persistence import storable
from conformalize.data.types import Features
from conformalize.models.factories import PredictorFactory
from conformalize.models.multilabel import fit_multilabel_predictor
from conformalize.models.predictors import ClassOutputs
from conformalize.scores.base import RowStatistics
from conformalize.scores.classification import LAC, take_labels


class SelectionScore(LAC):
    @abstractmethod
    def compute_selection_scores(self, outputs: ClassOutputs) -> np.ndarray:
        """`(rows,)`, or `(rows, labels)`."""

    @abstractmethod
    def find_relevant(self, outputs: ClassOutputs, y: np.ndarray) -> np.ndarray:
        """Whether selection is correct, in the shape of the selection scores."""

    def compute_statistics(self, outputs: ClassOutputs, y: np.ndarray, transform: object = None) -> RowStatistics:
        return {
            "errors": self.compute_errors(outputs, y),
            "scores": self.compute_selection_scores(outputs),
            "is_relevant": self.find_relevant(outputs, y),
        }


@storable("positive_probability", "positive_index")
class PositiveProbability(SelectionScore):
    """For two classes. A label that is not a class counts as negative."""

    name = "positive_probability"

    def __init__(self, positive_index: int) -> None:
        self.positive_index = positive_index

    def compute_selection_scores(self, outputs: ClassOutputs) -> np.ndarray:
        return outputs.probabilities[:, self.positive_index]

    def find_relevant(self, outputs: ClassOutputs, y: np.ndarray) -> np.ndarray:
        return np.asarray(y == self.positive_index)

    def compute_errors(self, outputs: ClassOutputs, y: np.ndarray, transform: object = None) -> np.ndarray:
        errors: np.ndarray = self.compute_selection_scores(outputs) - self.find_relevant(outputs, y)
        return np.asarray(np.abs(errors, out=errors))[:, None]


@storable("prediction_probability")
class PredictionProbability(SelectionScore):
    """For abstention: the probability of the predicted class, as a fraction of the row's total.

    A network in low precision gives exactly 1 to many rows. The other probabilities still order those rows.
    """

    name = "prediction_probability"

    def compute_selection_scores(self, outputs: ClassOutputs) -> np.ndarray:
        totals = np.maximum(outputs.probabilities.sum(axis=1), np.finfo(float).tiny)
        return np.asarray(take_labels(outputs.probabilities, outputs.predict_labels()) / totals)

    def find_relevant(self, outputs: ClassOutputs, y: np.ndarray) -> np.ndarray:
        return np.asarray(outputs.predict_labels() == y)


@storable("label_probabilities")
class LabelProbabilities(SelectionScore):
    """For a multi-label target, which is encoded as a boolean matrix."""

    name = "label_probabilities"

    def make_predictor_factory(self, X: Features) -> PredictorFactory[ClassOutputs]:
        return PredictorFactory(fit_multilabel_predictor)

    def compute_selection_scores(self, outputs: ClassOutputs) -> np.ndarray:
        return outputs.probabilities

    def find_relevant(self, outputs: ClassOutputs, y: np.ndarray) -> np.ndarray:
        return y

    def compute_errors(self, outputs: ClassOutputs, y: np.ndarray, transform: object = None) -> np.ndarray:
        """The Brier score of each row."""
        residuals = outputs.probabilities - y
        return np.asarray(np.einsum("ij,ij->i", residuals, residuals) / y.shape[1])[:, None]
