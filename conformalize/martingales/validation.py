"""Input validation that the martingales, the bets and the monitor share."""

from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from conformalize.kernels.unit_interval import is_in_unit_interval


def to_float_vector(values: ArrayLike, name: str) -> np.ndarray:
    """A writable, contiguous float64 vector: the one array type that the kernels are compiled for."""
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype == np.float64 and values.flags.carray:
        return values
    try:
        vector = np.require(np.atleast_1d(np.asarray(values)), np.float64, ["C", "W"])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers: {error}") from error
    if vector.ndim == 2 and vector.shape[1] == 1:
        return vector.ravel()
    if vector.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, but the shape is {vector.shape}.")
    return vector


def require_all(is_valid: np.ndarray, values: np.ndarray, requirement: str) -> None:
    if not is_valid.all():
        invalid_rows = np.flatnonzero(~is_valid)
        row = invalid_rows[0]
        raise ValueError(
            f"{requirement}, but {len(invalid_rows)} of {len(values)} are not, first {values[row]} in row {row}."
        )


def validate_p_values(values: ArrayLike) -> np.ndarray:
    p_values = to_float_vector(values, "p-values")
    if not is_in_unit_interval(p_values):
        require_all((p_values >= 0) & (p_values <= 1), p_values, "p-values must be between 0 and 1")
    return p_values


def validate_fraction(value: object, name: str) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must be in (0, 1), got {value!r}.")
    return float(value)


def validate_count(value: object, name: str, maximum: int, minimum: int = 1) -> int:
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise ValueError(f"{name} must be an integer in [{minimum}, {maximum:,}], got {value!r}.")
    return int(value)
