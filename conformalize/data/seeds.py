"""Seeds from `random_state` parameters."""

import numpy as np

from conformalize.data.types import RandomState


def derive_seed(random_state: RandomState, below: int = 2**62) -> int:
    """An integer in `range(below)`. NumPy's global generator is never used."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(below, dtype=np.int64))
    try:
        return int(np.random.default_rng(random_state).integers(below))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"random_state must be None, a non-negative integer or a NumPy generator, got {random_state!r}."
        ) from error
