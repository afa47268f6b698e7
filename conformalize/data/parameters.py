"""Validation of scalar parameters."""

import math
from numbers import Integral, Real

import numpy as np


def validate_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def validate_integer(value: object, name: str, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        limits = f"from {minimum}" if maximum == math.inf else f"from {minimum} to {maximum:,}"
        raise ValueError(f"{name} must be a whole number {limits}, got {value!r}.")
    return int(value)


def validate_non_negative(value: object, name: str) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number from 0, got {value!r}.")
    return float(value)


def validate_choice[Choice: str](value: object, name: str, choices: tuple[Choice, ...]) -> Choice:
    for choice in choices:
        if isinstance(value, str) and value == choice:
            return choice
    listed = ", ".join(map(repr, choices[:-1]))
    raise ValueError(f"{name} must be {listed} or {choices[-1]!r}, got {value!r}.")
