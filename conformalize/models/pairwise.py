"""Models that take precomputed kernel values or distances."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from conformalize.data.containers import as_array, is_frame, take_columns
from conformalize.data.persistence import storable
from conformalize.data.types import Estimator, Features, FitParams

_PREDICTION_METHODS = ("predict", "predict_proba", "decision_function")


@storable("pairwise_model", "model training_indices")
@dataclass(frozen=True)
class PairwiseModel:
    """A model fitted on some of the rows, which therefore reads only their columns. It has that model's attributes."""

    model: Estimator
    training_indices: np.ndarray

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "model":
            raise AttributeError(name)
        attribute = getattr(self.model, name)
        return partial(self._call_method, name) if name in _PREDICTION_METHODS else attribute

    def _call_method(self, name: str, X: Features, **params: FitParams) -> object:
        return getattr(self.model, name)(self.select_columns(X), **params)

    def select_columns(self, X: Features) -> Features:
        return take_columns(as_array(X) if is_frame(X) else X, self.training_indices.tolist())
