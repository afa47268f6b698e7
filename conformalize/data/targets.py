"""Regression targets."""

import numpy as np

from conformalize.data.containers import as_array, as_polars, is_frame, is_records, to_indexable
from conformalize.data.errors import require_finite
from conformalize.data.types import Frame, TargetLike


def to_named_targets(y: TargetLike) -> Frame | None:
    """y as a frame if its container has column names, so that targets are matched by name. Otherwise None."""
    try:
        table = to_indexable(y)
    except TypeError:  # a range or another sequence of numbers
        return None
    if is_records(table):
        return as_polars(table)
    return table if is_frame(table) else None


def as_targets(y: TargetLike) -> np.ndarray:
    """y as float64 of shape `(rows, targets)`, or `(rows,)` for one target. Numeric text is parsed."""
    values = as_array(y)
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported in y.")
    if values.dtype.kind in "mM":
        raise ValueError(f"y has dtype {values.dtype}, whose numeric value depends on its unit. Convert it to numbers.")
    try:
        values = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"A regressor needs numbers in y: {error}.") from None
    if values.ndim not in (1, 2) or values.shape[1:] == (0,):
        raise ValueError(f"y must have one or more columns of numbers, but its shape is {values.shape}.")
    require_finite(values, "y")
    return values[:, 0] if values.shape[1:] == (1,) else values
