"""The Bayes-Kelly recursion for a Markov alternative on binary data."""

import numpy as np

from conformalize.kernels.compiler import kernel


@kernel
def update_bayes_kelly(
    posterior: np.ndarray, min_one_count: int, n_seen: int, log10_value: float, p_values: np.ndarray, a: float, b: float
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the path, and the new `posterior` and `min_one_count`.

    `posterior[i, last]` is the probability of `min_one_count + i` ones so far with that last value. Counts at
    either end whose probability has underflowed are dropped, which keeps the array much shorter than the stream.
    """
    weights = np.zeros((len(posterior) + len(p_values), 2))
    low, high = 0, len(posterior)
    for i in range(high):
        weights[i, 0], weights[i, 1] = posterior[i, 0], posterior[i, 1]
    path = np.empty(len(p_values))
    for row in range(len(p_values)):
        n, p_value = n_seen + row + 1, p_values[row]
        if n > 1:
            bet = 0.0
            for i in range(high - 1, low - 1, -1):  # downwards, so that row i + 1 is read before it is written
                one_count, after_zero, after_one = min_one_count + i, weights[i, 0], weights[i, 1]
                zero_weight = (
                    (after_zero * (1 - a) + after_one * (1 - b)) * n / (n - one_count)
                    if p_value >= one_count / n
                    else 0.0
                )
                one_weight = (
                    (after_zero * a + after_one * b) * n / (one_count + 1) if p_value <= (one_count + 1) / n else 0.0
                )
                weights[i, 0], weights[i, 1], weights[i + 1, 1] = zero_weight, 0.0, one_weight
                bet += zero_weight + one_weight
            high += 1
            for i in range(low, high):
                weights[i, 0] /= bet
                weights[i, 1] /= bet
            while weights[low, 0] + weights[low, 1] < 1e-290:
                low += 1
            while weights[high - 1, 0] + weights[high - 1, 1] < 1e-290:
                high -= 1
                weights[high, 0] = weights[high, 1] = 0.0
            log10_value += np.log10(bet)
        path[row] = log10_value
    return path, weights[low:high].copy(), min_one_count + low
