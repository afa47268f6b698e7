"""The scores of `method="auto"`, whose shape comes from auxiliary models."""

import numpy as np

from conformalize.data.persistence import storable
from conformalize.data.types import Features
from conformalize.models.auto.classification import compute_adjusted_log_probabilities
from conformalize.models.factories import AUTO_CLASSIFICATION_FACTORY, AUTO_REGRESSION_FACTORY, PredictorFactory
from conformalize.models.predictors import ClassOutputs, RegressionOutputs
from conformalize.scores.classification import ClassScore
from conformalize.scores.regression import Band, RegressionScore


@storable("auto_band", "per_tail")
class AutoBand(RegressionScore):
    """The distance of y outside a fitted band, in lengths of that side of the band (as in Sesia, Candès 2020).

    Auxiliary models refine the user's model, select a transform of y, and estimate the scale and skew of the errors.

    Examples
    --------
    >>> from conformalize import conformal_model
    >>> from sklearn.datasets import make_friedman1
    >>> from sklearn.linear_model import Ridge
    >>> model = conformal_model(Ridge(), method="auto", random_state=0).fit(*make_friedman1(200, random_state=0))
    >>> model.nonconformity_, model.choices_["model"].max() < 0.5
    (AutoBand(), True)
    """

    name = "auto"
    is_unitless = True

    def make_predictor_factory(self, X: Features) -> PredictorFactory[RegressionOutputs]:
        return AUTO_REGRESSION_FACTORY

    def compute_band(self, outputs: RegressionOutputs) -> Band:
        assert outputs.low is not None
        assert outputs.high is not None
        # Anchored at the ends, so that all targets that equal a bound of the target's range score exactly 0.
        return Band(outputs.low, outputs.high, outputs.point - outputs.low, outputs.high - outputs.point)


@storable("auto_lac")
class AutoLAC(ClassScore):
    """The negative log of a refined probability, reduced for the classes and rows with the most miscoverage.

    Examples
    --------
    >>> AutoLAC().name
    'auto'
    """

    name = "auto"

    def make_predictor_factory(self, X: Features) -> PredictorFactory[ClassOutputs]:
        return AUTO_CLASSIFICATION_FACTORY

    def score_all_labels(self, outputs: ClassOutputs) -> np.ndarray:
        return np.asarray(-compute_adjusted_log_probabilities(outputs.probabilities) - outputs.options["lifts"])
