"""Two-sided tolerances for simulated rates."""

from scipy.stats import binom

TAIL_PROBABILITY = 1e-4


def assert_rate(hits, trials, low, high=None):
    """The hits of independent trials are consistent with a true rate between `low` and `high`."""
    high = low if high is None else high
    min_hits, max_hits = binom.ppf(TAIL_PROBABILITY, trials, low), binom.isf(TAIL_PROBABILITY, trials, high)
    assert min_hits <= hits <= max_hits, (
        f"{hits} of {trials} is outside {min_hits:.0f}..{max_hits:.0f} (rate {low:.4f}..{high:.4f})"
    )
