"""torch tensors and data loaders as NumPy arrays. They are recognized by their interface, so torch is no dependency."""

from collections.abc import Iterator, Mapping
from typing import Protocol, Self, TypeGuard

import numpy as np

MAX_LOADER_BYTES = 16 * 2**30


class Tensor(Protocol):
    @property
    def dtype(self) -> object: ...

    def detach(self) -> Self: ...

    def cpu(self) -> Self: ...

    def float(self) -> Self: ...

    def numpy(self) -> np.ndarray: ...


class BatchSampler(Protocol):
    @property
    def sampler(self) -> object: ...


class DataLoader(Protocol):
    @property
    def batch_sampler(self) -> BatchSampler | None: ...

    def __iter__(self) -> Iterator[object]: ...


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return hasattr(type(value), "detach") and hasattr(type(value), "cpu")


def is_data_loader(value: object) -> TypeGuard[DataLoader]:
    return {"dataset", "batch_sampler"} <= getattr(value, "__dict__", {}).keys()


def convert_tensor(value: object) -> np.ndarray:
    """An array from a tensor on any device, with or without a gradient, or from any array-like."""
    if not is_tensor(value):
        return np.asarray(value)
    tensor = value.detach().cpu()
    if str(tensor.dtype).startswith(("torch.bfloat", "torch.float8")):  # NumPy has no such dtypes
        tensor = tensor.float()
    return tensor.numpy()


def read_loader_features(loader: DataLoader) -> np.ndarray:
    """The first element of every batch. The caller aligns the rows with others, so their order must be fixed."""
    sampler_name = type(_get_sampler(loader)).__name__
    if "Random" in sampler_name or getattr(_get_sampler(loader), "shuffle", False):
        raise ValueError(
            f"X is a DataLoader with a {sampler_name}, so its rows would not match those of y or of the result. Pass "
            "shuffle=False."
        )
    if getattr(loader.batch_sampler, "drop_last", False):
        raise ValueError("X is a DataLoader with drop_last=True, which would omit rows. Pass drop_last=False.")
    return _read_batches(loader, 1)[0]


def read_loader_pairs(loader: DataLoader) -> tuple[np.ndarray, np.ndarray]:
    """X and y from one pass over batches of `(X, y)`, in any order."""
    sampler = _get_sampler(loader)
    if getattr(sampler, "replacement", False) or hasattr(sampler, "weights"):
        raise ValueError(
            f"X is a DataLoader whose {type(sampler).__name__} repeats or weights rows, so they are not exchangeable "
            "with new rows. Pass a DataLoader that gives each row once."
        )
    X, y = _read_batches(loader, 2)
    return X, y


def _get_sampler(loader: DataLoader) -> object:
    if loader.batch_sampler is None:
        raise ValueError("X is a DataLoader with batch_size=None. Pass a batch_size, so that it gives batches of rows.")
    return getattr(loader.batch_sampler, "sampler", loader.batch_sampler)


def _read_batches(loader: DataLoader, element_count: int) -> list[np.ndarray]:
    batches, byte_count = [], 0
    for batch in loader:
        elements = batch if isinstance(batch, list | tuple) else [batch]
        if not element_count <= len(elements) <= 2 or isinstance(elements[0], Mapping | list | tuple):
            expected = "(X, y), because y is None" if element_count == 2 else "X or (X, y)"
            raise ValueError(
                f"Each batch of a DataLoader must be {expected}, with X as one tensor, got {len(elements)} element(s) "
                f"starting with a {type(elements[0]).__name__}."
            )
        # A copy releases the shared memory, and its file descriptor, in which a worker process sends a batch.
        batches.append([convert_tensor(element).copy() for element in elements[:element_count]])
        byte_count += batches[-1][0].nbytes
        if byte_count > MAX_LOADER_BYTES:
            raise ValueError(
                f"X is a DataLoader with more than {MAX_LOADER_BYTES / 2**30:g} GiB of rows, which is the limit. Save "
                "the network's outputs, and pass them as X to from_function(np.asarray, ...)."
            )
    if not batches:
        raise ValueError("X is a DataLoader that gives no batches.")
    return [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]
