"""The similarity of rows, for kernel ridge regression."""

import numpy as np

from conformalize.kernels.compiler import kernel


@kernel
def apply_inverse_multiquadric(products: np.ndarray, row_norms: np.ndarray, column_norms: np.ndarray) -> None:
    """Convert inner `products` to `1 / sqrt(1 + distance^2)` in place. Both norms are squared."""
    one = products.dtype.type(1)
    for i in range(len(row_norms)):
        row, offset = products[i], row_norms[i] + one
        for j in range(len(column_norms)):
            row[j] = one / np.sqrt(offset - (row[j] + row[j]) + column_norms[j])
