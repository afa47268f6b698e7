"""Online thresholds for many series and lead times, which share two windows of scores.

Each (series, lead) pair has a *record*: its excess misses, its scale relative to the series', and a ring buffer of
entries. The shared windows hold raw scores, for series that have no scale yet, and scores divided by their scale.
"""

import numpy as np

from conformalize.kernels.compiler import kernel
from conformalize.kernels.control import (
    ERROR_SCALE,
    FORECAST,
    FORECAST_WIDTH,
    FORECASTER_WIDTH,
    INTERCEPT,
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

RAW_WINDOW, SCALED_WINDOW = range(2)
# A record starts with a forecaster's state and these columns, followed by the excess of each level and the entries.
# The scale, the averages and the SERIES_ columns are used in the record of a series' first lead only.
SERIES_ROWS, SERIES_TIME, LEAD_ROWS, LEAD_SCALE, LEAD_BIAS, ENTRY_COUNT, PENDING_ROWS, EXCESS = range(
    FORECASTER_WIDTH, FORECASTER_WIDTH + 8
)
_KNOWN_TIME = -1  # the last column of an entry: the time of the series' latest label when it was written

_MIN_SCALE_ROWS = 3
_MIN_CLIPPING_ROWS = 10
_LEAD_RATE = 0.02
_BIAS_RATE = 0.005
_BIAS_PRIOR_ROWS = 20
_GOLDEN_RATIO = 0.6180339887498949  # its multiples modulo 1 sample rows evenly, with no period


def compute_record_width(level_count: int, depth: int) -> int:
    return EXCESS + level_count + depth * (2 * level_count + FORECAST_WIDTH + 1)


@kernel
def _get_entry(record: np.ndarray, level_count: int, number: int) -> np.ndarray:
    width = 2 * level_count + FORECAST_WIDTH + 1
    depth = (len(record) - EXCESS - level_count) // width
    start = EXCESS + level_count + (number % depth if depth > 1 else 0) * width
    return record[start : start + width]


@kernel
def _find_entry(record: np.ndarray, level_count: int, depth: int, origin: float) -> int:
    """The number of the newest entry that was written by the forecast origin, or of the oldest one."""
    newest = int(record[ENTRY_COUNT]) - 1
    if depth == 1 or _get_entry(record, level_count, newest)[_KNOWN_TIME] <= origin:
        return newest
    number = max(newest + 1 - depth, 0)
    while number < newest and _get_entry(record, level_count, number + 1)[_KNOWN_TIME] <= origin:
        number += 1
    return number


@kernel
def _append_entry(
    record: np.ndarray,
    series_record: np.ndarray,
    sorted_windows: np.ndarray,
    window_counts: np.ndarray,
    ranks: np.ndarray,
    miss_rates: np.ndarray,
    controller: int,
    gain: float,
    is_scaled: bool,
    depth: int,
) -> None:
    level_count, size = len(miss_rates), sorted_windows.shape[1]
    entry = _get_entry(record, level_count, int(record[ENTRY_COUNT]))
    forecast, series_rows = entry[2 * level_count :], series_record[SERIES_ROWS]
    entry[_KNOWN_TIME] = series_record[SERIES_TIME] if record[ENTRY_COUNT] else -np.inf
    if is_scaled:
        write_forecast(forecast, series_record, record, record[LEAD_BIAS])
    window, location, scale = RAW_WINDOW, 0.0, 1.0
    forecast[SCALE] = -1.0  # unknown
    if is_scaled and series_rows >= _MIN_SCALE_ROWS:
        # A scale from few rows is uncertain, so it is inflated.
        forecast[SCALE] = series_record[ERROR_SCALE] * (1 + record[LEAD_SCALE]) * (1 + 2 / series_rows)
        scaled_count = min(window_counts[SCALED_WINDOW], size)
        if ranks[scaled_count, level_count - 1] <= scaled_count:
            window, location, scale = SCALED_WINDOW, forecast[FORECAST], forecast[SCALE]
    delay = max(depth, int(record[PENDING_ROWS]))
    write_thresholds(
        entry,
        sorted_windows[window],
        min(window_counts[window], size),
        ranks,
        record[EXCESS:],
        miss_rates,
        controller,
        reduce_gain(gain, delay),
        compute_excess_limit(int(record[LEAD_ROWS]), delay),
        location,
        scale,
    )
    record[ENTRY_COUNT] += 1
    record[PENDING_ROWS] = 0


@kernel
def _update_record(
    record: np.ndarray, series_record: np.ndarray, forecast: np.ndarray, score: float, is_pid: bool
) -> None:
    """Move the scales and means, and for PID the slopes, towards a finite score."""
    series_rows, lead_rows = series_record[SERIES_ROWS], record[LEAD_ROWS]
    error, relative_scale = abs(score - forecast[FORECAST]), 1 + record[LEAD_SCALE]
    has_other_leads = series_rows > lead_rows
    if has_other_leads and series_record[ERROR_SCALE] > 0 and series_rows > _MIN_SCALE_ROWS:
        record[LEAD_SCALE] += max(_LEAD_RATE, 1.5 / (lead_rows + 3)) * (
            error / series_record[ERROR_SCALE] - relative_scale
        )
        record[LEAD_SCALE] = max(record[LEAD_SCALE], -0.999)
    # The rows of one forecast are correlated, so with more leads each row counts less.
    rate = max(SCALE_RATE * np.sqrt(lead_rows / series_rows), 1 / series_rows)
    series_record[ERROR_SCALE] += rate * (
        error / max(relative_scale, 1 + record[LEAD_SCALE]) - series_record[ERROR_SCALE]
    )
    if is_pid:
        update_slopes(record, forecast, score, int(lead_rows))
    if has_other_leads:
        record[LEAD_BIAS] += max(_BIAS_RATE, 1 / (lead_rows + _BIAS_PRIOR_ROWS)) * (score - forecast[INTERCEPT])
    update_averages(series_record, score - record[LEAD_BIAS], int(series_rows))


@kernel
def track_panel(
    scores: np.ndarray,
    series: np.ndarray,
    leads: np.ndarray,
    times: np.ndarray,
    origins: np.ndarray,
    batch_size: int,
    sample_fraction: float,
    records: np.ndarray,
    windows: np.ndarray,
    sorted_windows: np.ndarray,
    window_counts: np.ndarray,
    ranks: np.ndarray,
    miss_rates: np.ndarray,
    controller: int,
    gain: float,
    is_scaled: bool,
    depth: int,
    counts_misses: bool,
) -> np.ndarray:
    """Return the thresholds that each row is served, as `(rows, levels)`, and process the scores in batches.

    With no scores it only serves. At most `sample_fraction` of the rows, and one window's worth of each batch, enter
    the shared windows.
    """
    row_count, level_count, size = len(series), len(miss_rates), windows.shape[1]
    served, entry_numbers = np.empty((row_count, level_count)), np.empty(row_count, np.int64)
    settings = (sorted_windows, window_counts, ranks, miss_rates, controller, gain, is_scaled, depth)
    unscaled_count, is_raw_sorted = 0, True
    for index in range(len(records)):
        unscaled_count += records[index, 0, SERIES_ROWS] < _MIN_SCALE_ROWS
    for start in range(0, row_count, batch_size):
        stop = min(start + batch_size, row_count)
        if is_raw_sorted and is_scaled and unscaled_count == 0 and len(scores) - start > size:
            # No later row of this call reads the raw window, so it is sorted once at the end.
            scaled_count = min(window_counts[SCALED_WINDOW], size)
            is_raw_sorted = ranks[scaled_count, level_count - 1] > scaled_count
        for row in range(start, stop):
            record = records[series[row], leads[row]]
            if record[ENTRY_COUNT] == 0:
                _append_entry(record, records[series[row], 0], *settings)
            entry_numbers[row] = _find_entry(record, level_count, depth, origins[row])
            entry = _get_entry(record, level_count, entry_numbers[row])
            for level in range(level_count):
                served[row, level] = entry[level]
        if not len(scores):
            continue
        for row in range(start, stop):
            record, series_record, score = records[series[row], leads[row]], records[series[row], 0], scores[row]
            entry = _get_entry(record, level_count, entry_numbers[row])
            forecast = entry[2 * level_count :]
            if counts_misses:
                count_misses(record[EXCESS:], entry, score, miss_rates)
            is_first = series_record[SERIES_ROWS] == 0
            series_record[SERIES_TIME] = times[row] if is_first else max(series_record[SERIES_TIME], times[row])
            series_record[SERIES_ROWS] += 1
            unscaled_count -= series_record[SERIES_ROWS] == _MIN_SCALE_ROWS
            record[LEAD_ROWS] += 1
            record[PENDING_ROWS] += 1
            is_sampled = (row - start) * _GOLDEN_RATIO % 1 * (stop - start) < size
            if is_sampled and row * _GOLDEN_RATIO % 1 < sample_fraction:
                if is_raw_sorted:
                    insert_score(windows[RAW_WINDOW], sorted_windows[RAW_WINDOW], window_counts[RAW_WINDOW], score)
                else:
                    windows[RAW_WINDOW, window_counts[RAW_WINDOW] % size] = score
                window_counts[RAW_WINDOW] += 1
                if forecast[SCALE] > 0:
                    scaled = (score - forecast[FORECAST]) / forecast[SCALE]
                    insert_score(
                        windows[SCALED_WINDOW], sorted_windows[SCALED_WINDOW], window_counts[SCALED_WINDOW], scaled
                    )
                    window_counts[SCALED_WINDOW] += 1
            if is_scaled and np.isfinite(score):
                scaled_count = min(window_counts[SCALED_WINDOW], size)
                if forecast[SCALE] > 0 and min(record[LEAD_ROWS], scaled_count) >= _MIN_CLIPPING_ROWS:
                    scaled = (score - forecast[FORECAST]) / forecast[SCALE]
                    clipped = clip_outlier(scaled, sorted_windows[SCALED_WINDOW], scaled_count)
                    score = forecast[FORECAST] + forecast[SCALE] * clipped
                _update_record(record, series_record, forecast, score, controller == PID)
        for row in range(start, stop):
            record = records[series[row], leads[row]]
            if record[PENDING_ROWS]:
                _append_entry(record, records[series[row], 0], *settings)
    if not is_raw_sorted:
        for index in range(min(window_counts[RAW_WINDOW], size)):
            insert_score(windows[RAW_WINDOW], sorted_windows[RAW_WINDOW], index, windows[RAW_WINDOW, index])
    return served


@kernel
def derive_leads(
    series: np.ndarray,
    times: np.ndarray,
    batch_size: int,
    latest_times: np.ndarray,
    lead_counts: np.ndarray,
    time_step: float,
    max_lead_count: int,
) -> np.ndarray:
    """Each row's lead index: the time steps since its series' latest label before the batch, less one.

    A series has as many leads as its longest batch had distinct times, and longer leads share the last. Both state
    arrays are advanced in place.
    """
    leads, time_counts = np.empty(len(series), np.int64), np.zeros(len(latest_times), np.int64)
    for start in range(0, len(series), batch_size):
        stop = min(start + batch_size, len(series))
        for row in range(start, stop):
            step_count = (times[row] - latest_times[series[row]]) / time_step
            leads[row] = round(min(max(step_count, 1.0), lead_counts[series[row]])) - 1
            time_counts[series[row]] = 0
        for row in range(start, stop):
            index = series[row]
            time_counts[index] += times[row] > latest_times[index]
            latest_times[index] = max(times[row], latest_times[index])
            lead_counts[index] = max(lead_counts[index], min(time_counts[index], max_lead_count))
    return leads


@kernel
def count_earlier_rows(series: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each row, `counts` of its series plus the series' earlier rows. `counts` is advanced in place."""
    earlier_counts = np.empty(len(series), np.int64)
    for row in range(len(series)):
        earlier_counts[row] = counts[series[row]]
        counts[series[row]] += 1
    return earlier_counts
