import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from conformalize.kernels import change_mixture as grid
from conformalize.martingales import ChangeMixture, default, default_martingale, semi_online_p_values
from conformalize.martingales.change_bets import EDGES, WIDTHS, get_change_bets


def compute_reference_mixture(p_values, n_history):
    """Every (waking row, bet) has its own capital."""
    bets = get_change_bets()
    fading_count = bets.fading.shape[2]
    stage_edges = np.outer(2.0 ** np.arange(-10, -1), [1, 1.5]).ravel()[1:]
    capital, sleeping = np.zeros((len(p_values), len(bets.prior))), 1 - default.INITIAL_AWAKE_FRACTION
    capital[0] = default.INITIAL_AWAKE_FRACTION * bets.prior
    averages, histograms, path = WIDTHS @ bets.signals, np.ones((2, 32)), []
    for row, p in enumerate(p_values):
        bin_index, histogram_bin = np.searchsorted(EDGES, p) - 1, int(32 * p)
        woken = sleeping * default.WAKE_EXPONENT / (default.WAKE_OFFSET + row)
        sleeping -= woken
        capital[row] += woken * bets.prior
        ages = (row + 1 - np.arange(len(p_values))) @ capital[:, :fading_count] / capital[:, :fading_count].sum(axis=0)
        stages = np.searchsorted(stage_edges, ages / (n_history + row + 1), side="right")
        adaptive = bets.adaptive[np.arange(3), np.clip(averages, 0, 23).astype(int), bin_index].ravel()
        capital *= np.r_[
            bets.fading[stages, bin_index, np.arange(fading_count)],
            bets.fixed[bin_index],
            adaptive,
            histograms[:, histogram_bin],
        ]
        averages += (bets.signals[bin_index] - averages) / bets.time_constants
        histograms += (bets.smoothing_kernels[:, histogram_bin] - histograms) / bets.histogram_time_constants[:, None]
        path.append(np.log10(sleeping + capital.sum()))
    return path


@pytest.mark.parametrize("n_history", [0, 3_000])
def test_update_any_history_size_equals_reference(n_history):
    p_values = np.random.default_rng(0).random(300) ** np.repeat([1, 5], 150)
    expected = compute_reference_mixture(p_values, n_history)
    assert expected[-1] > 60  # far enough for the kernel to change its unit
    np.testing.assert_allclose(default_martingale(n_history).update(p_values), expected, atol=1e-9)


@given(st.floats(0, 1) | st.sampled_from(EDGES.tolist()) | st.floats(0, 1e-4))
def test_find_bin_any_p_value_is_within_edges(p):
    bin_index = grid.find_bin(p)
    assert EDGES[bin_index] <= p <= EDGES[bin_index + 1]


def test_change_bets_each_table_integrates_to_one():
    bets = get_change_bets()
    for table in bets.fading, bets.fixed, bets.adaptive:
        assert table.min() > 0
        np.testing.assert_allclose(WIDTHS @ table, 1, rtol=1e-12)


@pytest.mark.parametrize(("power", "min_wake_rate"), [(1, None), (3, None), (1, 0.01)])
def test_update_uniform_p_value_preserves_expected_capital(power, min_wake_rate):
    martingale = ChangeMixture(min_wake_rate=min_wake_rate)
    martingale.update(np.random.default_rng(0).random(400) ** power)
    gains = [copy.deepcopy(martingale).update([p])[0] - martingale.log10_value for p in EDGES[:-1] + WIDTHS / 2]
    assert WIDTHS @ 10 ** np.array(gains) == pytest.approx(1, rel=1e-10)


ROWS = np.arange(1_000)
CHANGES = {
    "up": (lambda z: z + 1, 40),
    "down": (lambda z: z - 1, 40),
    "wider": (lambda z: 2 * z, 35),
    "narrower": (lambda z: z / 2, 60),
    "tails": (lambda z: z + 6 * (ROWS % 20 == 0), 200),
    "skew": (lambda z: (1 - z**2) / 2**0.5, 70),
    "drift": (lambda z: z + ROWS / 500, 350),
    "transient": (lambda z: z + 2 * (ROWS < 20), 20),
    "serial": (lambda z: lfilter([0.6], [1, -0.8], z), 70),
    "alternating": (lambda z: lfilter([0.6], [1, 0.8], z), 70),
    "rounded": (lambda z: np.round(z * 2) / 2, 400),
}


@pytest.mark.parametrize("name", CHANGES)
def test_update_each_change_type_detected_within_max_delay(name):
    change, max_delay = CHANGES[name]
    delays = []
    for seed in range(21):
        z = np.random.default_rng(seed).normal(size=4_000)
        path = default_martingale().update(semi_online_p_values(np.r_[z[:3_000], change(z[3_000:])], seed))
        delays.append(np.argmax(np.r_[path, np.inf] >= 2) - 3_000)
    assert 0 <= np.median(delays) <= max_delay


def test_update_after_million_rows_detects_change_and_stays_finite():
    martingale = default_martingale()
    quiet = martingale.update(np.random.default_rng(0).random(1_000_000))
    assert -1.5 < quiet.min() < quiet.max() < 2
    shifted = martingale.update(np.full(5_000, 0.001))
    assert shifted[9] > 2
    assert 5_000 < shifted[-1] < np.inf
    assert martingale.update(np.full(100, 0.999))[-1] > shifted[-1]  # and the opposite change is found too
