"""The decorator that compiles every kernel."""

from collections.abc import Callable
from functools import cached_property, update_wrapper
from types import FunctionType
from typing import cast


def kernel[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile on first use and cache the machine code.

    Kernels are serial and release the GIL, because numba's parallel layers abort inside polars' threads or after a
    fork. Callers that need more cores use threads.
    """
    return update_wrapper(_LazyKernel(function), function)


class _LazyKernel[**Arguments, Result]:
    """Defers the import of numba, which is slow and which many models never need."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self.function = function

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return self.dispatcher(*arguments, **keywords)

    @cached_property
    def dispatcher(self) -> Callable[Arguments, Result]:
        import numba

        # numba must find its own dispatchers under the names of the kernels that this one calls.
        function = cast(FunctionType, self.function)
        for name in function.__code__.co_names:
            if isinstance(callee := function.__globals__.get(name), _LazyKernel):
                function.__globals__[name] = callee.dispatcher
        try:
            return numba.njit(cache=True, nogil=True, error_model="numpy")(self.function)
        except RuntimeError:  # without a writable cache directory, each process compiles
            return numba.njit(nogil=True, error_model="numpy")(self.function)
