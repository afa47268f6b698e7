"""What the online kernels share: a sliding window, the feedback on a quantile, and PID's linear forecast.

A threshold starts from a quantile of recent scores. ACI and PID correct it by the *excess misses*: those beyond the
allowed fraction. Once they reach `compute_excess_limit` the threshold is infinite, and no finite score can miss. That
alone proves the long-run guarantee. The rest keeps intervals narrow.
"""

import numpy as np

from conformalize.kernels.compiler import kernel
from conformalize.kernels.searching import count_in_range

ENBPI, ACI, PID = range(3)

# PID forecasts the next score by a ridge regression on exponential moving averages of the scores, each less a long-run
# mean. A rate is the weight of the newest row.
AVERAGE_RATES = (1.0, 0.25, 0.03)
LONG_RATE = 0.001
SCALE_RATE = 0.02
INPUT_COUNT = len(AVERAGE_RATES)
_RIDGE_PENALTY = 0.02
_PRIOR_ROWS = 30  # a new regression is shrunk as if it had also seen this many rows with no signal
_OUTLIER_FRACTION = 0.02

# The columns of a forecaster's state. From AVERAGES on, each name starts one value for each input or pair of inputs.
ERROR_SCALE, LONG_MEAN, AVERAGES = range(3)
SLOPES, MOMENTS, GRAM = (AVERAGES + part * INPUT_COUNT for part in (1, 2, 3))
FORECASTER_WIDTH = GRAM + INPUT_COUNT**2
# An *entry* holds what was known when a row was predicted: the threshold of each level, whether a hit at each level
# reduces the excess, and then these columns.
FORECAST, SCALE, INTERCEPT, INPUTS = range(4)
FORECAST_WIDTH = INPUTS + INPUT_COUNT

_HALF_GAIN_DELAY = 24  # delayed feedback overshoots, so the gain falls with the number of pending rows
_MAX_SURPLUS_FRACTION = 0.9  # of the excess limit, which keeps PID's tangent finite
_MAX_FLOOR_SURPLUS = 10  # misses that hits at the lowest useful threshold may offset
_MAX_FLOAT = np.finfo(np.float64).max


@kernel
def compute_excess_limit(row_count: int, delay: int) -> float:
    """Grows more slowly than the row count. `delay` rows can miss before a threshold can react."""
    return float(50 + 2 * delay + 2 * np.sqrt(row_count))


@kernel
def reduce_gain(gain: float, delay: int) -> float:
    return gain / (1 + (delay - 1) / _HALF_GAIN_DELAY)


@kernel
def insert_score(window: np.ndarray, sorted_window: np.ndarray, earlier_count: int, value: float) -> None:
    """Add a value to a ring buffer and to its sorted copy, replacing the oldest once they are full."""
    size = len(window)
    gap = earlier_count
    if earlier_count >= size:
        gap = count_in_range(sorted_window, 0, size, window[earlier_count % size])
    window[earlier_count % size] = value
    index = count_in_range(sorted_window, 0, min(earlier_count, size), value)
    if index > gap:
        index -= 1
        for i in range(np.uint64(gap), np.uint64(index)):  # unsigned, so that the loops compile to block moves
            sorted_window[i] = sorted_window[i + np.uint64(1)]
    else:
        for i in range(np.uint64(gap - index)):
            sorted_window[np.uint64(gap) - i] = sorted_window[np.uint64(gap - 1) - i]
    sorted_window[index] = value


@kernel
def count_misses(excess: np.ndarray, entry: np.ndarray, score: float, miss_rates: np.ndarray) -> None:
    """Compare a score with the thresholds that its row was served."""
    for level in range(len(miss_rates)):
        if score > entry[level] or score == np.inf:  # no set contains a label that is not a class
            excess[level] += 1 - miss_rates[level]
        else:
            excess[level] -= miss_rates[level] * entry[len(miss_rates) + level]


@kernel
def _compute_finite_range(sorted_window: np.ndarray, count: int) -> float:
    first = 0 if sorted_window[0] > -np.inf else count_in_range(sorted_window, 0, count, -_MAX_FLOAT)
    stop = count if sorted_window[count - 1] < np.inf else count_in_range(sorted_window, 0, count, np.inf)
    return float(sorted_window[stop - 1] - sorted_window[first]) if first < stop else 0.0


@kernel
def _shift_quantile(sorted_window: np.ndarray, count: int, rank: int, level_shift: float, miss_rate: float) -> float:
    """ACI: the quantile at a shifted level.

    Beyond levels 0 and 1 the paper's interval is empty or infinite. This one is extrapolated linearly, by the window's
    range for a shift of twice the miss rate.
    """
    rank += round(level_shift * (count + 1))
    nearest = min(max(rank, 1), count)
    if rank == nearest:
        return float(sorted_window[rank - 1])
    extension = _compute_finite_range(sorted_window, count) * (rank - nearest) / (2 * miss_rate * count)
    return float(sorted_window[nearest - 1] + extension)


@kernel
def _correct_quantile(
    sorted_window: np.ndarray, count: int, rank: int, gain: float, excess: float, limit: float
) -> float:
    """PID: the quantile, plus a correction in units of its distance from the median of the scores below it.

    For a small excess the tangent is the paper's quantile tracker, and near the limit its saturating integrator.
    """
    quantile = sorted_window[rank - 1]
    unit = quantile - sorted_window[(rank - 1) // 2]
    if not 0 < unit < np.inf:
        unit = _compute_finite_range(sorted_window, count)
    angle_per_miss = np.pi / 2 / limit
    angle = angle_per_miss * max(excess, -_MAX_SURPLUS_FRACTION * limit)
    return float(quantile + gain * unit * np.tan(angle) / angle_per_miss)


@kernel
def write_thresholds(
    entry: np.ndarray,
    sorted_window: np.ndarray,
    count: int,
    ranks: np.ndarray,
    excess: np.ndarray,
    miss_rates: np.ndarray,
    controller: int,
    gain: float,
    limit: float,
    location: float,
    scale: float,
) -> None:
    """Write each level's threshold, `location + scale * corrected quantile`. Levels ascend, and so do the results."""
    level_count, previous = len(miss_rates), -np.inf
    # If the lowest score is tied, as with constant scores or filled sets, a lower threshold gains nothing.
    floor = sorted_window[0] if count > 1 and sorted_window[0] == sorted_window[1] else -np.inf
    for level in range(level_count):
        rank, miss_rate = ranks[count, level], miss_rates[level]
        if rank > count or (controller != ENBPI and excess[level] >= limit):
            offset = np.inf
        elif controller == PID:
            offset = _correct_quantile(sorted_window, count, rank, gain, excess[level], limit)
        else:
            offset = _shift_quantile(sorted_window, count, rank, gain * miss_rate * excess[level], miss_rate)
        offset = max(offset, floor)
        threshold = location + scale * offset if np.isfinite(offset) else offset
        entry[level] = previous = max(threshold, previous)
        # Hits that no threshold could have avoided must not offset a long run of later misses.
        max_surplus = _MAX_SURPLUS_FRACTION * limit
        if rank > count:
            max_surplus = 0.0
        elif offset == floor or scale == 0:
            max_surplus = _MAX_FLOOR_SURPLUS
        entry[level_count + level] = excess[level] > -max_surplus


@kernel
def clip_outlier(value: float, sorted_window: np.ndarray, count: int) -> float:
    """Clip to three times the window's central range, so that one extreme label does not distort a forecast."""
    skipped = int(_OUTLIER_FRACTION * count)
    low, high = sorted_window[skipped], sorted_window[count - 1 - skipped]
    if 0 < high - low < np.inf:
        value = min(max(value, low - (high - low)), high + (high - low))
    return value if np.isfinite(value) else 0.0


@kernel
def update_slopes(state: np.ndarray, forecast: np.ndarray, score: float, row_count: int) -> None:
    """Add a score and the inputs that preceded it to the normal equations, and take one Gauss-Seidel sweep."""
    for i in range(INPUT_COUNT):
        state[MOMENTS + i] += forecast[INPUTS + i] * (score - forecast[INTERCEPT]) - LONG_RATE * state[MOMENTS + i]
        for j in range(INPUT_COUNT):
            pair = GRAM + i * INPUT_COUNT + j
            state[pair] += forecast[INPUTS + i] * forecast[INPUTS + j] - LONG_RATE * state[pair]
    penalty = state[GRAM] * (_RIDGE_PENALTY + _PRIOR_ROWS / row_count)  # in the squared unit of the scores
    for i in range(INPUT_COUNT):
        residual = state[MOMENTS + i]
        for j in range(INPUT_COUNT):
            if j != i:
                residual -= state[GRAM + i * INPUT_COUNT + j] * state[SLOPES + j]
        slope = residual / (state[GRAM + i * INPUT_COUNT + i] + penalty)
        # Constant scores give 0 / 0, and the squares of very large ones overflow.
        state[SLOPES + i] = slope if np.isfinite(slope) else 0.0


@kernel
def update_averages(state: np.ndarray, score: float, row_count: int) -> None:
    state[LONG_MEAN] += max(LONG_RATE, 1 / row_count) * (score - state[LONG_MEAN])
    for i in range(INPUT_COUNT):
        state[AVERAGES + i] += AVERAGE_RATES[i] * (score - state[AVERAGES + i])


@kernel
def write_forecast(forecast: np.ndarray, series_state: np.ndarray, lead_state: np.ndarray, bias: float) -> None:
    """The averages come from `series_state`, and the slopes from `lead_state`."""
    forecast[FORECAST] = forecast[INTERCEPT] = series_state[LONG_MEAN] + bias
    for i in range(INPUT_COUNT):
        forecast[INPUTS + i] = series_state[AVERAGES + i] - series_state[LONG_MEAN]
        forecast[FORECAST] += lead_state[SLOPES + i] * forecast[INPUTS + i]
