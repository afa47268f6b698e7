"""Fitted functions as models."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.frozen import FrozenEstimator

from conformalize.data.labels import as_labels
from conformalize.data.parameters import validate_choice, validate_integer
from conformalize.data.persistence import storable
from conformalize.data.types import ColumnLike, Features, RowFunction, TargetLike
from conformalize.models.networks import BatchedFunction, OutputKind, is_module, require_evaluation_mode


class _FunctionModel(BaseEstimator):  # type: ignore[misc]
    def __init__(self, function: RowFunction, classes: ColumnLike | None = None) -> None:
        self.function = function
        self.classes = classes

    def fit(self, X: Features, y: TargetLike) -> Self:
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True


@storable("function_regressor", "function classes")
class FunctionRegressor(RegressorMixin, _FunctionModel):  # type: ignore[misc]
    def predict(self, X: Features) -> np.ndarray:
        return np.asarray(self.function(X))


@storable("function_classifier", "function classes")
class FunctionClassifier(ClassifierMixin, _FunctionModel):  # type: ignore[misc]
    @property
    def classes_(self) -> np.ndarray:
        return np.asarray(self.classes)

    def predict_proba(self, X: Features) -> np.ndarray:
        return np.asarray(self.function(X))

    def predict(self, X: Features) -> np.ndarray:
        return self.classes_[self.predict_proba(X).argmax(axis=1)]


def from_function(
    fn: RowFunction,
    classes: ColumnLike | None = None,
    *,
    output: OutputKind = "probabilities",
    batch_size: int | None = None,
) -> FrozenEstimator:
    """Adapt a function that is already fitted, such as a network, or the identity on saved predictions.

    Parameters
    ----------
    fn : callable
        Takes X, and returns an array or a tensor: a number for each row, or with `classes` a column for each class.
        One column stands for the second of two classes. A `torch.nn.Module` must be in evaluation mode, and gets
        tensors on its own device. Another function gets a NumPy array where X is a tensor or a DataLoader.
    classes : sequence, optional
        The label of each column.
    output : "probabilities" or "logits", default "probabilities"
        What `fn` returns, with `classes`. Logits go through a softmax, or a sigmoid if there is one column.
    batch_size : int, optional
        The largest number of rows in one call. By default 256 if X has more than two dimensions, and otherwise
        unlimited.

    Returns
    -------
    FrozenEstimator

    Examples
    --------
    >>> import numpy as np
    >>> from conformalize import conformal_model
    >>> X = np.arange(19.0).reshape(-1, 1)
    >>> model = conformal_model(from_function(lambda X: X[:, 0])).fit(X, 2 * X[:, 0] + 1)
    >>> model.predict_interval(np.array([[100.0]]))
    array([[ 82., 118.]])
    """
    if not callable(fn):
        raise TypeError(f"from_function needs a function, not {type(fn).__name__}.")
    validate_choice(output, "output", ("probabilities", "logits"))
    if batch_size is not None:
        batch_size = validate_integer(batch_size, "batch_size", 1)
    if is_module(fn):
        require_evaluation_mode(fn)
    if classes is None:
        if output == "logits":
            raise ValueError("output='logits' needs classes, the label of each column of logits.")
        return FrozenEstimator(FunctionRegressor(BatchedFunction(fn, None, output, batch_size)))
    labels = as_labels(classes)
    if labels.n_unique() < len(labels):
        raise ValueError("classes lists a label more than once.")
    return FrozenEstimator(FunctionClassifier(BatchedFunction(fn, len(labels), output, batch_size), labels.to_list()))
