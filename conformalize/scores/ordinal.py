"""The score whose sets are ranges of ordered labels."""

import copy
from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np
import polars as pl

from conformalize.data.dtypes import is_text
from conformalize.data.labels import encode_labels
from conformalize.data.persistence import storable
from conformalize.models.predictors import ClassOutputs
from conformalize.scores.classification import ClassScore


@storable("ordinal", "order", class_indices="class_indices_")
class Ordinal(ClassScore):
    """Each set is the smallest range of labels that holds all labels above one probability.

    Parameters
    ----------
    order : sequence of labels, optional
        By default the order of an ordered pandas Categorical or a polars Enum, or else that of numbers.

    Examples
    --------
    >>> Ordinal(["low", "medium", "high"]).name
    'ordinal'
    """

    name = "ordinal"
    class_indices_: np.ndarray  # from the lowest label to the highest

    def __init__(self, order: Sequence[Hashable] | None = None) -> None:
        self.order = order

    def bind_classes(self, classes: pl.Series, dtype_order: Sequence[Hashable] | None) -> Self:
        """A copy that scores these classes. `dtype_order` comes from the dtype of y."""
        order = dtype_order if self.order is None else self.order
        if order is None and is_text(classes.dtype):
            raise ValueError(
                f"nonconformity='ordinal' needs the order of the labels {classes.head(5).to_list()}. Pass y as an "
                "ordered Categorical or an Enum, or pass nonconformity=scores.Ordinal([lowest, ..., highest])."
            )
        indices = np.argsort(classes.to_numpy()) if order is None else encode_labels(list(order), classes)
        indices = indices[indices >= 0]
        if sorted(indices) != list(range(len(classes))):
            raise ValueError(f"order must list each of the classes {classes.head(10).to_list()} once, got {order!r}.")
        bound = copy.copy(self)
        bound.class_indices_ = indices
        return bound

    def score_all_labels(self, outputs: ClassOutputs) -> np.ndarray:
        return np.asarray(1 - self._compute_envelope(outputs.probabilities))

    def fill_gaps(self, sets: np.ndarray) -> None:
        """Extend each set to a range, in place. Several folds, or a threshold for each class, can leave a gap."""
        sets[...] = self._compute_envelope(sets)

    def _compute_envelope(self, values: np.ndarray) -> np.ndarray:
        """The smallest upper bound on `values` that is unimodal along the ordered classes, which are axis 1."""
        ordered = values[:, self.class_indices_]
        rising = np.maximum.accumulate(ordered, axis=1)
        falling = np.maximum.accumulate(ordered[:, ::-1], axis=1)[:, ::-1]
        return np.asarray(np.minimum(rising, falling)[:, np.argsort(self.class_indices_)])
