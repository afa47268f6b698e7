"""Group labels as integer codes."""

import numpy as np

from conformalize.data.categories import CategoryEncoder
from conformalize.data.containers import as_array, as_series
from conformalize.data.types import TargetLike


def encode_groups(groups: TargetLike | None, count: int) -> np.ndarray | None:
    if groups is None:
        return None
    keys = as_series(as_array(groups).ravel()).to_frame()
    if len(keys) != count:
        raise ValueError(f"groups has {len(keys)} values, but X has {count} rows.")
    return CategoryEncoder.fit(keys).encode(keys)
