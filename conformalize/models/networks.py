"""Calls to a fitted function or a torch module: in batches, and with an array of numbers as the result."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol, TypeGuard, cast

import numpy as np
from scipy.special import expit, softmax

from conformalize.data.containers import as_array, count_rows, iter_batches, take_rows
from conformalize.data.persistence import storable
from conformalize.data.tensors import convert_tensor
from conformalize.data.types import Features, RowFunction

type OutputKind = Literal["probabilities", "logits"]

# For arrays with more than two dimensions, such as images, whose activations take far more memory than X.
DEFAULT_BATCH_SIZE = 256


class Parameter(Protocol):
    dtype: object
    device: object


class Module(Protocol):
    """The part of `torch.nn.Module` that a call needs."""

    training: bool

    def parameters(self) -> Iterator[Parameter]: ...

    def __call__(self, X: object, /) -> object: ...


def is_module(function: object) -> TypeGuard[Module]:
    return "torch" in sys.modules and isinstance(function, sys.modules["torch"].nn.Module)


def require_evaluation_mode(module: Module) -> None:
    if module.training:
        raise ValueError(
            f"fn is a {type(module).__name__} in training mode, in which dropout and batch normalization make a row's "
            "output random or dependent on other rows. Pass fn.eval()."
        )


@storable("batched_function", "function class_count output batch_size")
@dataclass(frozen=True)
class BatchedFunction:
    function: RowFunction
    class_count: int | None  # None for regression targets and anomaly scores
    output: OutputKind
    batch_size: int | None

    def __call__(self, X: Features) -> np.ndarray:
        row_count, batch_size = count_rows(X), self.batch_size
        if batch_size is None:
            batch_size = DEFAULT_BATCH_SIZE if getattr(X, "ndim", 2) > 2 else row_count
        if row_count <= batch_size:
            outputs = self._call_batch(X)
        else:  # the function may reuse its output buffer
            batches = (take_rows(X, rows) for rows in iter_batches(row_count, batch_size))
            outputs = np.concatenate([self._call_batch(batch).copy() for batch in batches])
        return outputs if self.class_count is None else self._compute_probabilities(outputs)

    def _call_batch(self, X: Features) -> np.ndarray:
        result = _call_module(self.function, X) if is_module(self.function) else _call_function(self.function, X)
        outputs = convert_tensor(result)
        if outputs.shape[:1] != (count_rows(X),):
            raise ValueError(
                f"fn must return an array or a tensor with one entry for each row, but it returned a "
                f"{type(result).__name__} of shape {outputs.shape} for {count_rows(X)} rows."
            )
        return outputs

    def _compute_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        is_sigmoid_column = self.class_count == 2 and outputs.shape[1:] in ((), (1,))
        if is_sigmoid_column:
            values = outputs.astype(np.float64).ravel()
            if self.output == "logits":
                return np.asarray(expit(np.column_stack([-values, values])))
            return np.column_stack([1 - values, values])
        if self.output == "logits" and outputs.ndim == 2:
            return np.asarray(softmax(outputs.astype(np.float64), axis=1))
        return outputs


def _call_function(function: RowFunction, X: Features) -> object:
    try:
        return function(X)
    except (AttributeError, TypeError) as error:
        if "torch" in sys.modules and isinstance(X, np.ndarray):
            error.add_note("fn gets a NumPy array. For tensors, pass the module itself, or call torch.as_tensor in fn.")
        raise


def _call_module(module: Module, X: Features) -> object:
    """Floats take the dtype of the module's parameters. Integers, such as token ids, keep theirs."""
    require_evaluation_mode(module)
    torch, array = sys.modules["torch"], np.array(as_array(cast(np.ndarray, X)), order="C")
    options = {}
    if (parameter := next(module.parameters(), None)) is not None:
        options = {"device": parameter.device, "dtype": parameter.dtype if array.dtype.kind == "f" else None}
    with torch.no_grad():
        return module(torch.as_tensor(array, **options))
