"""The loop of the default martingale, and the grid of p-values on which its bets are tabulated."""

import numpy as np

from conformalize.kernels.capital import sum_values
from conformalize.kernels.compiler import kernel

# Each half of [0, 1] has 8 bins in each of 15 octaves of the distance to its end, and one bin for the last 2**-16.
HALF_BIN_COUNT = 8 * 15 + 1
BIN_COUNT = 2 * HALF_BIN_COUNT
# The fraction of the history that came after a change is quantized in half octaves, from 2**-10 to 2**-1.
STAGE_COUNT = 18
LEVEL_COUNT = 24  # quantization levels of a moving average
BETS_PER_AVERAGE = 8
HISTOGRAM_BIN_COUNT = 32
# This fraction of all capital is redistributed on each row, so that no bet's capital underflows.
REDISTRIBUTED_FRACTION = 1e-30


def compute_bin_edges() -> np.ndarray:
    lower = np.r_[0.0, np.outer(2.0 ** np.arange(-16, -1), 1 + np.arange(8) / 8).ravel()]
    return np.concatenate([lower, [0.5], 1 - lower[::-1]])


def compute_stage_fractions() -> np.ndarray:
    """The midpoint of each stage. The first stage includes every smaller fraction, and is treated as 0."""
    return np.append(0.0, np.outer(2.0 ** np.arange(-10, -1), [1.25, 1.75]).ravel()[1:])


@kernel
def find_bin(p_value: float) -> int:
    """Read the bin from the exponent and the first three mantissa bits of the distance to the nearer end."""
    bits = int(np.float64(min(p_value, 1 - p_value)).view(np.int64)) >> 49
    from_end = min(max(bits - (1023 - 16) * 8 + 1, 0), HALF_BIN_COUNT - 1)
    return from_end if p_value < 0.5 else BIN_COUNT - 1 - from_end


@kernel
def find_bins(p_values: np.ndarray) -> np.ndarray:
    bins = np.empty(len(p_values), dtype=np.uint8)
    for row in range(len(p_values)):
        bins[row] = find_bin(p_values[row])
    return bins


@kernel
def update_change_mixture(
    capital: np.ndarray,
    age_weighted_capital: np.ndarray,
    totals: np.ndarray,
    averages: np.ndarray,
    histograms: np.ndarray,
    wake_rates: np.ndarray,
    history_size: int,
    p_values: np.ndarray,
    prior: np.ndarray,
    fading: np.ndarray,
    fixed: np.ndarray,
    signals: np.ndarray,
    time_constants: np.ndarray,
    adaptive: np.ndarray,
    smoothing_kernels: np.ndarray,
    histogram_time_constants: np.ndarray,
) -> np.ndarray:
    """Wake capital into the bets by `prior`, and apply their payoffs. The first five arrays are the state.

    `capital` lists the fading bets, the fixed bets, the adaptive bets and the histogram bets. `totals` is the sleeping
    capital, the total, and log10 of their unit. `age_weighted_capital` is a fading bet's capital times the mean number
    of rows since it woke, which selects a stage of `fading[stage, bin, bet]`. Each of `averages` is a moving average of
    `signals[bin, average]`, and selects a level of `adaptive[average, level, bin, bet]`. A histogram is a moving
    average of `smoothing_kernels[histogram, histogram_bin]`.
    """
    path = np.empty(len(p_values))
    sleeping, total, log10_unit = totals[0], totals[1], totals[2]
    fading_count, fixed_count = len(age_weighted_capital), fixed.shape[1]
    fixed_capital, fixed_prior = capital[fading_count:], prior[fading_count:]
    fractions = np.empty(fading_count)
    fraction_bits = fractions.view(np.int64)
    for row in range(len(p_values)):
        p_value = p_values[row]
        bin_index = np.uint64(find_bin(p_value))
        woken = sleeping * wake_rates[row]
        sleeping += REDISTRIBUTED_FRACTION * total - woken
        woken += REDISTRIBUTED_FRACTION * total

        # The table lookup is a separate loop, so that the compiler can vectorize the division.
        for bet in range(fading_count):
            stake = capital[bet] + woken * prior[bet]
            stake_by_age = age_weighted_capital[bet] + stake
            capital[bet], age_weighted_capital[bet] = stake, stake_by_age
            fractions[bet] = stake_by_age / (stake * (history_size + row + 1))
        for bet in range(fading_count):
            stage = np.uint64(min(max((fraction_bits[bet] >> 51) - (1023 - 10) * 2, 0), STAGE_COUNT - 1))
            payoff = fading[stage, bin_index, bet]
            capital[bet] *= payoff
            age_weighted_capital[bet] *= payoff

        for bet in range(fixed_count):
            fixed_capital[bet] = (fixed_capital[bet] + woken * fixed_prior[bet]) * fixed[bin_index, bet]

        for average in range(len(averages)):
            level = np.uint64(min(max(averages[average], 0.0), LEVEL_COUNT - 1))
            for offset in range(BETS_PER_AVERAGE):
                bet_index = np.uint64(fading_count + fixed_count + average * BETS_PER_AVERAGE + offset)
                capital[bet_index] = (capital[bet_index] + woken * prior[bet_index]) * adaptive[
                    average, level, bin_index, offset
                ]
            averages[average] += (signals[bin_index, average] - averages[average]) / time_constants[average]

        histogram_bin = np.uint64(min(int(p_value * HISTOGRAM_BIN_COUNT), HISTOGRAM_BIN_COUNT - 1))
        for histogram in range(len(histograms)):
            bet_index = np.uint64(len(capital) - len(histograms) + histogram)
            capital[bet_index] = (capital[bet_index] + woken * prior[bet_index]) * histograms[histogram, histogram_bin]
            densities, smoothing_kernel, rate = (
                histograms[histogram],
                smoothing_kernels[histogram, histogram_bin],
                1 / histogram_time_constants[histogram],
            )
            for index in range(len(densities)):
                densities[index] += (smoothing_kernel[index] - densities[index]) * rate

        total = sleeping + sum_values(capital)
        path[row] = log10_unit + np.log10(total)
        if not 1e-50 < total < 1e50:
            for bet in range(len(capital)):
                capital[bet] /= total
            for bet in range(fading_count):
                age_weighted_capital[bet] /= total
            sleeping, total, log10_unit = sleeping / total, 1.0, path[row]
    totals[0], totals[1], totals[2] = sleeping, total, log10_unit
    return path
