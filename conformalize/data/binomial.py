"""The confidence interval of an empirical coverage."""

import numpy as np
from scipy.special import betaincinv

TAIL_PROBABILITY = 0.025


def compute_confidence_bounds(
    coverage: np.ndarray, sample_size: np.ndarray, tail_probability: float | np.ndarray = TAIL_PROBABILITY
) -> tuple[np.ndarray, np.ndarray]:
    """The Clopper-Pearson interval. `sample_size` may be an effective size, and so need not be an integer."""
    hits, misses = coverage * sample_size, (1 - coverage) * sample_size
    lower = np.where(hits > 0, betaincinv(hits, misses + 1, tail_probability), 0.0)
    upper = np.where(misses > 0, betaincinv(hits + 1, misses, 1 - tail_probability), 1.0)
    return lower, upper
