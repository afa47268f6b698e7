"""The bets of the default martingale, tabulated on a fixed grid of p-values.

A bet is the density that p-values have after some kind of change. Most are written for z, the normal score of a
p-value, which is standard normal while nothing changes, whatever the distribution of the user's scores.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import gammainc, ndtr, ndtri

from conformalize.kernels.change_mixture import (
    HISTOGRAM_BIN_COUNT,
    LEVEL_COUNT,
    compute_bin_edges,
    compute_stage_fractions,
)

EDGES = compute_bin_edges()
WIDTHS = np.diff(EDGES)
Z_EDGES = -ndtri(EDGES)  # a small p-value is a large score
Z_MIDPOINTS = -ndtri(EDGES[:-1] + WIDTHS / 2)
UNSTAKED_FRACTION = 0.005  # of every bet, so that one outlier cannot reduce its capital to 0
# Moving histograms fit any other shape: fraction of the capital, time constant in rows, bandwidth in bins.
HISTOGRAMS = [(0.01, 300.0, 0.3), (0.025, 45.0, 1.0)]


class ChangeBets(NamedTuple):
    """In the order and the shapes in which `kernels.change_mixture.update_change_mixture` takes them."""

    prior: np.ndarray
    fading: np.ndarray
    fixed: np.ndarray
    signals: np.ndarray
    time_constants: np.ndarray
    adaptive: np.ndarray
    smoothing_kernels: np.ndarray
    histogram_time_constants: np.ndarray


def _tabulate_normal(mean: float, sd: float) -> np.ndarray:
    return np.asarray(-np.diff(ndtr((Z_EDGES - mean) / sd)) / WIDTHS)


def _tabulate_gamma(shape: float) -> np.ndarray:
    """A gamma distribution with mean 0 and variance 1."""
    return np.asarray(-np.diff(gammainc(shape, np.maximum(shape + Z_EDGES * np.sqrt(shape), 0))) / WIDTHS)


def tabulate_uniform(low: float, high: float) -> np.ndarray:
    return np.asarray(np.diff(np.clip(EDGES, low, high)) / (high - low) / WIDTHS)


def mix_with_uniform(fraction: float, density: np.ndarray) -> np.ndarray:
    return np.asarray(1 - fraction + fraction * density)


def _add_reflections(densities: list[np.ndarray]) -> list[np.ndarray]:
    return densities + [density[::-1] for density in densities]


def _absorb_change(density: np.ndarray, fraction: float) -> np.ndarray:
    """The density of p-values once `fraction` of the history comes from after the change."""
    cdf = np.r_[0.0, np.cumsum(density * WIDTHS)]
    return np.asarray(np.diff(np.interp(EDGES, (1 - fraction) * EDGES + fraction * cdf, cdf)) / WIDTHS)


def _build_fading_families() -> list[tuple[float, list[np.ndarray]]]:
    """Changes of location, scale and skew, with their capital fractions. These bets fade as the history changes."""
    means = {0.28: 0.02, 0.55: 0.25, 1.0: 0.11, 1.7: 0.02}
    sds = {0.25: 0.01, 0.5: 0.1, 0.75: 0.015, 1.22: 0.015, 1.55: 0.11, 2.2: 0.03, 3.2: 0.04, 6.0: 0.005}
    location = [(fraction, _add_reflections([_tabulate_normal(mean, 1)])) for mean, fraction in means.items()]
    scale = [(fraction, [_tabulate_normal(0, sd)]) for sd, fraction in sds.items()]
    return [
        *location,
        *scale,
        (0.04, _add_reflections([mix_with_uniform(0.9, _tabulate_gamma(shape)) for shape in (1.5, 4.0)])),
    ]


def _build_fixed_families() -> list[tuple[float, list[np.ndarray]]]:
    """The other kinds of lasting change, with their fractions of the capital."""
    outliers = [
        mix_with_uniform(fraction, tabulate_uniform(0, tail))
        for fraction, tail in [(0.004, 2**-12), (0.02, 2**-9), (0.1, 2**-8), (0.06, 2**-6), (0.4, 2**-6), (0.25, 2**-4)]
    ]
    return [
        # shifts so small that only a long history detects them, and a very large one
        (
            0.01,
            [
                *_add_reflections([_tabulate_normal(mean, 1) for mean in (0.04, 0.12, 3.0)]),
                _tabulate_normal(0, 0.92),
                _tabulate_normal(0, 1.08),
            ],
        ),
        # location and scale at once, which is how a change of scale looks in scores that are never negative
        (
            0.03,
            _add_reflections([_tabulate_normal(*shape) for shape in [(0.4, 0.7), (1.3, 0.6), (0.5, 1.4), (1.2, 1.8)]]),
        ),
        # tails: some of the rows are outliers, on one side or on both
        (0.04, _add_reflections(outliers) + [(density + density[::-1]) / 2 for density in outliers]),
        # bimodal, or heavy-tailed with the same variance
        (
            0.02,
            [(_tabulate_normal(-mean, sd) + _tabulate_normal(mean, sd)) / 2 for mean, sd in [(0.85, 0.53), (1.3, 0.6)]],
        ),
        (0.005, [0.6 * _tabulate_normal(0, 0.5) + 0.4 * _tabulate_normal(0, 1.5)]),
        # truncation on one side
        (0.085, _add_reflections([mix_with_uniform(0.9, tabulate_uniform(0, end)) for end in (0.2, 0.4, 0.6, 0.8)])),
        # one category or value becomes common, or goes missing
        (0.01, [mix_with_uniform(0.25, tabulate_uniform(low / 8, (low + 1) / 8)) for low in range(1, 7)]),
        (0.005, [mix_with_uniform(-0.25, tabulate_uniform(low / 8, (low + 2) / 8)) for low in range(1, 6)]),
    ]


def _build_adaptive_families() -> list[tuple[float, float, np.ndarray, list[list[np.ndarray]]]]:
    """Bets that depend on a moving average: capital fraction, time constant, signal, and the bets at each level."""
    levels = (np.arange(LEVEL_COUNT) + 0.5) / LEVEL_COUNT  # midpoints, scaled to [0, 1]
    correlations = (-0.8, -0.5, -0.25, 0.15, 0.3, 0.5, 0.75, 0.95)
    serial = [[_tabulate_normal(r * z, np.sqrt(1 - r * r)) for r in correlations] for z in 6 * levels - 3]
    gains_and_sds = [(0.3, 1), (0.6, 1), (1, 1), (0.5, 0.85), (0.8, 0.85), (1, 0.85), (0.8, 0.65), (1, 0.55)]
    random_walk = [[_tabulate_normal(gain * level, sd) for gain, sd in gains_and_sds] for level in 4 * levels - 2]
    powers = [(0.25, 1), (0.5, 1), (0.75, 1), (1, 1), (0.5, 0.85), (1, 0.85), (0.5, 1.2), (1, 1.2)]
    volatility = [[_tabulate_normal(0, factor * size**power) for power, factor in powers] for size in 3 * levels + 0.1]
    return [
        (0.04, 1.0, (Z_MIDPOINTS + 3) / 6, serial),
        (0.05, 5.0, (Z_MIDPOINTS + 2) / 4, random_walk),
        (0.01, 6.0, (np.abs(Z_MIDPOINTS) * np.sqrt(np.pi / 2) - 0.1) / 3, volatility),
    ]


def _build_smoothing_kernels(bandwidth: float) -> np.ndarray:
    """What a p-value in each bin adds to a histogram. A fifth is spread evenly, which keeps every bin above 0."""
    bins = np.arange(HISTOGRAM_BIN_COUNT)
    gaussians = np.exp(-0.5 * ((bins[:, None] - bins) / bandwidth) ** 2)
    return mix_with_uniform(0.8, gaussians / gaussians.mean(axis=1, keepdims=True))


@cache
def get_change_bets() -> ChangeBets:
    shifts, families, adaptive_families = _build_fading_families(), _build_fixed_families(), _build_adaptive_families()
    groups = [(fraction, len(bets)) for fraction, bets in shifts + families]
    groups += [(fraction, len(bets[0])) for fraction, _, _, bets in adaptive_families]
    groups += [(fraction, 1) for fraction, _, _ in HISTOGRAMS]
    prior = np.concatenate([np.full(size, fraction / size) for fraction, size in groups])
    fading = np.array(
        [
            [_absorb_change(bet, fraction) for _, bets in shifts for bet in bets]
            for fraction in compute_stage_fractions()
        ]
    )
    fixed = np.array([bet for _, bets in families for bet in bets])
    adaptive = np.array([bets for _, _, _, bets in adaptive_families])
    return ChangeBets(
        prior=prior / prior.sum(),
        fading=np.ascontiguousarray(mix_with_uniform(1 - UNSTAKED_FRACTION, fading).swapaxes(1, 2)),
        fixed=np.ascontiguousarray(mix_with_uniform(1 - UNSTAKED_FRACTION, fixed).T),
        signals=np.column_stack([signal for _, _, signal, _ in adaptive_families]) * LEVEL_COUNT,
        time_constants=np.array([time_constant for _, time_constant, _, _ in adaptive_families]),
        adaptive=np.ascontiguousarray(mix_with_uniform(1 - UNSTAKED_FRACTION, adaptive).swapaxes(2, 3)),
        smoothing_kernels=np.array([_build_smoothing_kernels(bandwidth) for _, _, bandwidth in HISTOGRAMS]),
        histogram_time_constants=np.array([time_constant for _, time_constant, _ in HISTOGRAMS]),
    )


def add_fading_bets(densities: np.ndarray, capital_fraction: float) -> ChangeBets:
    """Return the default bets and `densities`, of shape (stages, bets, bins), which share `capital_fraction`."""
    bets, bet_count = get_change_bets(), densities.shape[1]
    payoffs = mix_with_uniform(1 - UNSTAKED_FRACTION, densities).swapaxes(1, 2)
    return bets._replace(
        prior=np.r_[np.full(bet_count, capital_fraction / bet_count), (1 - capital_fraction) * bets.prior],
        fading=np.ascontiguousarray(np.concatenate([payoffs, bets.fading], axis=2)),
    )
