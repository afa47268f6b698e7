"""The loops of the classic martingales and of the alarm rules. Each updates its state arrays in place."""

import math

import numpy as np

from conformalize.kernels.compiler import kernel

LOG10_E = math.log10(math.e)


@kernel
def sum_values(values: np.ndarray) -> float:
    """A sum in four independent chains, which the processor pipelines."""
    first = second = third = fourth = 0.0
    for group in range(len(values) // 4):
        first += values[4 * group]
        second += values[4 * group + 1]
        third += values[4 * group + 2]
        fourth += values[4 * group + 3]
    for index in range(len(values) // 4 * 4, len(values)):
        first += values[index]
    return (first + second) + (third + fourth)


@kernel
def add_log10(first: float, second: float) -> float:
    high, low = max(first, second), min(first, second)
    if low == -np.inf:
        return high
    return high + LOG10_E * math.log1p(math.exp((low - high) / LOG10_E))


@kernel
def update_jumper(fractions: np.ndarray, log10_value: float, payoffs: np.ndarray, rate: float) -> np.ndarray:
    """The Simple Jumper. Fractions sum to 1 and never fall below `rate / len(fractions)`, so none underflows."""
    path = np.empty(len(payoffs))
    for row in range(len(payoffs)):
        for bet in range(len(fractions)):
            fractions[bet] *= payoffs[row, bet]
        gain = sum_values(fractions)
        log10_value += np.log10(gain)
        path[row] = log10_value
        retained_fraction = (1 - rate) / gain if gain > 0 else 0.0
        for bet in range(len(fractions)):
            fractions[bet] = fractions[bet] * retained_fraction + rate / len(fractions)
    return path


@kernel
def _rescale_units(awake: np.ndarray, sleeping: np.ndarray) -> None:
    """Choose each bet's unit so that its amount and its next increment are at most 1, and one of them is 1."""
    amount, log10_unit, to_common, from_sleeping = awake[0], awake[1], awake[2], awake[3]
    sleeping[1] += np.log10(sleeping[0])
    sleeping[0], sleeping[2] = 1.0, sleeping[1]
    for bet in range(len(amount)):
        log10_capital = log10_unit[bet] + np.log10(amount[bet])
        log10_unit[bet] = max(log10_capital, sleeping[1], -1e300)
        amount[bet] = 10.0 ** (log10_capital - log10_unit[bet])
        sleeping[2] = max(sleeping[2], log10_unit[bet])
    for bet in range(len(amount)):
        # Factors too small to matter become 0, because subnormal numbers are slow.
        log10_to_common, log10_over_sleeping = log10_unit[bet] - sleeping[2], log10_unit[bet] - sleeping[1]
        to_common[bet] = 10.0**log10_to_common if log10_to_common > -200 else 0.0
        from_sleeping[bet] = 10.0**-log10_over_sleeping if log10_over_sleeping < 200 else 0.0
    sleeping[3] = 10.0 ** (sleeping[1] - sleeping[2])


def initialize_stayer_state(
    bet_count: int, log10_bet_capital: float, log10_sleeping_capital: float
) -> tuple[np.ndarray, np.ndarray]:
    """The state of `update_stayer`.

    Bets that never exchange capital diverge beyond the range of floats, so each has its own unit. The rows of
    `awake` are: amount, log10 of its unit, that unit in the common unit, and the sleeping unit in that unit.
    `sleeping` is: amount, log10 of its unit, log10 of the common unit, and its unit in the common unit.
    """
    awake = np.ones((4, bet_count))
    awake[1] = log10_bet_capital
    sleeping = np.array([1.0, log10_sleeping_capital, 0.0, 0.0])
    _rescale_units(awake, sleeping)
    return awake, sleeping


@kernel
def update_stayer(awake: np.ndarray, sleeping: np.ndarray, payoffs: np.ndarray, rate: float) -> np.ndarray:
    """Before each step a fraction `rate` of the sleeping capital is distributed over the bets, where it stays."""
    amount, to_common, from_sleeping = awake[0], awake[2], awake[3]
    common_amounts = np.empty(len(amount))
    path = np.empty(len(payoffs))
    for row in range(len(payoffs)):
        increment = sleeping[0] * rate / len(amount)
        sleeping[0] *= 1 - rate
        payoff = payoffs[row]
        out_of_range_count = 0
        for bet in range(len(amount)):
            new_amount = (amount[bet] + increment * from_sleeping[bet]) * payoff[bet]
            amount[bet] = new_amount
            common_amounts[bet] = new_amount * to_common[bet]
            out_of_range_count += (new_amount > 1e50) | ((new_amount < 1e-50) & (new_amount > 0))
        total = sum_values(common_amounts) + sleeping[0] * sleeping[3]
        if out_of_range_count or sleeping[0] < 1e-20 or total < 1e-100:
            _rescale_units(awake, sleeping)
            total = sum_values(amount * to_common) + sleeping[3]
        path[row] = sleeping[2] + np.log10(total)
    return path


@kernel
def update_plugin(counts: np.ndarray, log10_value: float, p_values: np.ndarray) -> np.ndarray:
    """Bet the histogram of the earlier p-values."""
    path = np.empty(len(p_values))
    total = sum_values(counts)
    for row in range(len(p_values)):
        bin_index = min(int(p_values[row] * len(counts)), len(counts) - 1)
        log10_value += np.log10(counts[bin_index] * len(counts) / (total + row))
        counts[bin_index] += 1
        path[row] = log10_value
    return path


@kernel
def update_restarting_rule(
    log10_inverse: float, log10_previous: float, path: np.ndarray, is_sum: bool
) -> tuple[np.ndarray, float]:
    """S_n times the maximum (CUSUM) or the sum (Shiryaev-Roberts) of 1 / S_i over i < n, and that maximum or sum."""
    statistic = np.empty(len(path))
    for row in range(len(path)):
        if log10_previous > -np.inf:  # a martingale at 0 stays at 0
            term = -log10_previous
            log10_inverse = add_log10(log10_inverse, term) if is_sum else max(log10_inverse, term)
        log10_previous = path[row]
        statistic[row] = log10_previous + log10_inverse
    return statistic, log10_inverse
