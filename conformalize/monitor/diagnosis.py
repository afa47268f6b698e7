"""Estimate when and how the p-values changed. They are given as bins of the default martingale's grid."""

import numpy as np
from scipy.special import logsumexp

from conformalize.kernels.change_mixture import BETS_PER_AVERAGE, BIN_COUNT, LEVEL_COUNT
from conformalize.martingales.change_bets import Z_MIDPOINTS, get_change_bets


def _get_static_bets() -> tuple[np.ndarray, np.ndarray]:
    """The log payoffs, as (bins, bets), and the log prior of the bets that do not depend on earlier rows."""
    bets = get_change_bets()
    payoffs = np.hstack([bets.fading[0], bets.fixed])
    return np.log(payoffs), np.log(bets.prior[: payoffs.shape[1]])


def estimate_changed_count(bins: np.ndarray) -> int:
    """The posterior median of how many of these rows, counted from the last, came after the change."""
    bets = get_change_bets()
    log_payoffs, log_prior = _get_static_bets()
    previous = np.r_[BIN_COUNT // 2, bins[:-1]]
    levels = np.clip(bets.signals[previous, 0], 0, LEVEL_COUNT - 1).astype(int)  # the first average is the last row
    log_posterior = np.full(len(bins), -np.inf)
    for bet in range(len(log_prior) + BETS_PER_AVERAGE):
        serial = bet - len(log_prior)
        gains = log_payoffs[bins, bet] if serial < 0 else np.log(bets.adaptive[0, levels, bins, serial])
        log_posterior = np.logaddexp(log_posterior, np.log(bets.prior[bet]) + np.cumsum(gains[::-1]))
    mass = np.cumsum(np.exp(log_posterior - log_posterior.max()))
    return int(np.searchsorted(mass, mass[-1] / 2)) + 1


def compute_log_evidence(bins: np.ndarray) -> np.ndarray:
    """For each row of `bins`, the log Bayes factor of a change at its start."""
    log_payoffs, log_prior = _get_static_bets()
    counts = np.array([np.bincount(stream, minlength=BIN_COUNT) for stream in bins])
    return np.asarray(logsumexp(counts @ log_payoffs + log_prior, axis=1))


def describe_shape(bins: np.ndarray) -> str | None:
    """Describe the most likely change of the scores behind these p-values, or return None if none is significant."""
    z = Z_MIDPOINTS[bins]
    centered = z - z.mean()
    variance = (centered @ centered + 1) / len(z)
    correlation = (centered[1:] @ centered[:-1]) / (variance * len(z))
    # Twice the log likelihood ratio per row of each hypothesis.
    hypotheses = {
        "higher" if z.mean() > 0 else "lower": z.mean() ** 2,
        "more spread out" if variance > 1 else "less spread out": variance - 1 - np.log(variance),
        "correlated from one row to the next": -np.log1p(-(correlation**2)),
    }
    best = max(hypotheses, key=hypotheses.__getitem__)
    return best if hypotheses[best] * len(z) > 8 else None
