"""Online thresholds for series that each have their own window of scores. A series is one row of every array."""

import numpy as np

from conformalize.kernels.compiler import kernel
from conformalize.kernels.control import (
    AVERAGES,
    ERROR_SCALE,
    FORECAST,
    INPUT_COUNT,
    INTERCEPT,
    LONG_MEAN,
    PID,
    SCALE,
    SCALE_RATE,
    clip_outlier,
    compute_excess_limit,
    count_misses,
    insert_score,
    reduce_gain,
    update_averages,
    update_slopes,
    write_forecast,
    write_thresholds,
)

_WARM_UP_ROWS = 50  # too few to forecast from, so until then PID takes the quantile of the scores themselves


@kernel
def _start_forecasts(state: np.ndarray, forecasts: np.ndarray, window: np.ndarray, sorted_window: np.ndarray) -> None:
    """Convert a window of scores to scaled errors, as if their median had been the forecast so far."""
    median, scale = clip_outlier(sorted_window[_WARM_UP_ROWS // 2], sorted_window, _WARM_UP_ROWS), 0.0
    for i in range(_WARM_UP_ROWS):
        scale += abs(clip_outlier(sorted_window[i], sorted_window, _WARM_UP_ROWS) - median) / _WARM_UP_ROWS
    for i in range(_WARM_UP_ROWS):
        window[i] = (window[i] - median) / (scale or 1.0)
        sorted_window[i] = (sorted_window[i] - median) / (scale or 1.0)
    state[ERROR_SCALE], state[LONG_MEAN] = scale, median
    for i in range(INPUT_COUNT):
        state[AVERAGES + i] = median
    for i in range(len(forecasts)):
        forecasts[i, FORECAST], forecasts[i, INTERCEPT], forecasts[i, SCALE] = median, median, scale


@kernel
def track_windows(
    scores: np.ndarray,
    series: np.ndarray,
    batch_size: int,
    row_counts: np.ndarray,
    windows: np.ndarray,
    sorted_windows: np.ndarray,
    states: np.ndarray,
    entries: np.ndarray,
    ranks: np.ndarray,
    miss_rates: np.ndarray,
    controller: int,
    gain: float,
    counts_misses: bool,
) -> np.ndarray:
    """Process the scores in batches, and return the thresholds that each row was served, as `(rows, levels)`.

    A series' entries are a ring buffer over the horizon. Batches of several rows need one series and a horizon of 1.
    For PID a window holds the scaled errors of the forecasts. `ranks[n]` has the conformal ranks among n scores.
    """
    level_count, horizon = len(miss_rates), entries.shape[1]
    served = np.empty((len(scores), level_count))
    for row in range(len(scores)):
        index, score = series[row], scores[row]
        excess, state = states[index, :level_count], states[index, level_count:]
        window, sorted_window, earlier_count = windows[index], sorted_windows[index], row_counts[index]
        entry = entries[index, earlier_count % horizon]  # this row's, and then that of the row one horizon later
        forecast = entry[2 * level_count :]
        for level in range(level_count):
            served[row, level] = entry[level]
        if counts_misses:
            count_misses(excess, entry, score, miss_rates)

        row_count = row_counts[index] = earlier_count + 1
        count = min(row_count, len(window))
        if controller == PID and earlier_count >= _WARM_UP_ROWS:
            error, scale = score - forecast[FORECAST], forecast[SCALE]
            if scale == 0:  # constant scores have no scale
                scale = abs(error) if 0 < abs(error) < np.inf else 1.0
            insert_score(window, sorted_window, earlier_count, error / scale)
            clipped = forecast[FORECAST] + scale * clip_outlier(error / scale, sorted_window, count)
            update_slopes(state, forecast, clipped, row_count - _WARM_UP_ROWS)
            state[ERROR_SCALE] += SCALE_RATE * (abs(clipped - forecast[FORECAST]) - state[ERROR_SCALE])
            update_averages(state, clipped, row_count)
        else:
            insert_score(window, sorted_window, earlier_count, score)
            if controller == PID and row_count == _WARM_UP_ROWS:
                _start_forecasts(state, entries[index, :, 2 * level_count :], window, sorted_window)

        batch_row_count = row % batch_size + 1
        if batch_row_count < batch_size and row + 1 < len(scores):
            continue
        location, scale = 0.0, 1.0
        if controller == PID and row_count >= _WARM_UP_ROWS:
            write_forecast(forecast, state, state, 0.0)
            location, scale = forecast[FORECAST], state[ERROR_SCALE]
            forecast[SCALE] = scale
        delay = max(horizon, batch_row_count)
        limit, reduced_gain = compute_excess_limit(row_count, delay), reduce_gain(gain, delay)
        write_thresholds(
            entry, sorted_window, count, ranks, excess, miss_rates, controller, reduced_gain, limit, location, scale
        )
    return served
