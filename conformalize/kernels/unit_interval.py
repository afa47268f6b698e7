"""A range check without temporary arrays, for vectors that are validated on every update of a stream."""

import numpy as np

from conformalize.kernels.compiler import kernel


@kernel
def is_in_unit_interval(values: np.ndarray) -> bool:
    """Return whether every element of a vector is in [0, 1]. NaN is not."""
    is_valid = True
    for row in range(len(values)):
        is_valid &= (values[row] >= 0) & (values[row] <= 1)
    return is_valid
