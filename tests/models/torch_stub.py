"""The behavior of torch that the library depends on, including the conversions that torch rejects."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np


class Tensor:
    def __init__(self, values, dtype=None, requires_grad=False, device="cpu"):
        self.values, self.requires_grad, self.device = np.asarray(values), requires_grad, device
        self.dtype = dtype or f"torch.{self.values.dtype}"

    def detach(self):
        return Tensor(self.values, self.dtype, False, self.device)

    def cpu(self):
        return Tensor(self.values, self.dtype, self.requires_grad)

    def float(self):
        return Tensor(self.values.astype(np.float32), None, self.requires_grad, self.device)

    def numpy(self):
        if self.requires_grad or self.device != "cpu" or self.dtype == "torch.bfloat16":
            raise RuntimeError("This tensor cannot be converted to NumPy.")
        return self.values

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.numpy(), dtype)

    def __len__(self):
        return len(self.values)


class Module:
    """Returns the mean over the last axis, and records its inputs."""

    def __init__(self):
        self.training, self.inputs = True, []

    def eval(self):
        self.training = False
        return self

    def parameters(self):
        yield Tensor([0.0], "torch.bfloat16", True, "cuda")

    def __call__(self, X):
        self.inputs.append(X)
        return Tensor(X.values.mean(axis=-1), "torch.bfloat16", True, X.device)


class SequentialSampler:
    pass


class RandomSampler:
    replacement = False


class WeightedRandomSampler:
    replacement, weights = True, ()


class DataLoader:
    def __init__(self, *arrays, sampler=None, drop_last=False):
        self.dataset = arrays
        self.batch_sampler = SimpleNamespace(sampler=sampler or SequentialSampler(), drop_last=drop_last)

    def __iter__(self):
        rows = np.arange(len(self.dataset[0]))
        if isinstance(self.batch_sampler.sampler, RandomSampler):
            np.random.default_rng().shuffle(rows)
        for start in range(0, len(rows), 32):
            yield [Tensor(array[rows[start : start + 32]]) for array in self.dataset]


def as_tensor(values, dtype=None, device="cpu"):
    return Tensor(values, dtype, False, device)


no_grad = nullcontext
nn = SimpleNamespace(Module=Module)
