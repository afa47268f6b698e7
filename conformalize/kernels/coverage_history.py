"""The loops that summarize the monitor's coverage over time."""

import numpy as np

from conformalize.kernels.compiler import kernel


@kernel
def compute_moving_coverages(
    covered: np.ndarray, count: int, window_size: int, earlier_sum: float, earlier_count: int
) -> np.ndarray:
    """Return the running mean and the mean over `window_size` rows, at each of the last `count` rows of `covered`.

    `earlier_sum` and `earlier_count` describe all rows of the stream before those.
    """
    cumulative = np.zeros(len(covered) + 1)
    for row in range(len(covered)):
        cumulative[row + 1] = cumulative[row] + covered[row]
    first_row = len(covered) - count
    means = np.empty((2, count))
    for offset in range(count):
        stop = first_row + offset + 1
        start = max(stop - window_size, 0)
        means[0, offset] = (earlier_sum + cumulative[stop] - cumulative[first_row]) / (earlier_count + offset + 1)
        means[1, offset] = (cumulative[stop] - cumulative[start]) / (stop - start)
    return means


@kernel
def append_to_buckets(
    keys: np.ndarray,
    sums: np.ndarray,
    maxima: np.ndarray,
    width: float,
    periods: np.ndarray,
    first_index: int,
    losses: np.ndarray,
    log10_evidence: np.ndarray,
    in_alarm: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """Return the arrays of a `CoverageHistory` after more rows, and whether its keys are still increasing.

    A row joins the last bucket if it has that key, and otherwise starts a bucket. `losses` has the shape (rows,
    targets). If `periods` is empty, a row's period is its index.
    """
    old_count = bucket_count = len(keys)
    last_key = keys[-1] if old_count else -np.inf
    is_sorted = True
    for row in range(len(losses)):
        key = np.floor((periods[row] if len(periods) else first_index + row) / width)
        bucket_count += key != last_key
        is_sorted &= key >= last_key
        last_key = key

    new_keys, new_sums, new_maxima = np.empty(bucket_count), np.zeros((2, bucket_count)), np.empty((4, bucket_count))
    for bucket in range(old_count):
        new_keys[bucket] = keys[bucket]
        for field in range(2):
            new_sums[field, bucket] = sums[field, bucket]
        for field in range(4):
            new_maxima[field, bucket] = maxima[field, bucket]
    bucket = old_count - 1
    for row in range(len(losses)):
        period = periods[row] if len(periods) else float(first_index + row)
        key = np.floor(period / width)
        is_new = bucket < 0 or key != new_keys[bucket]
        bucket += is_new
        new_keys[bucket] = key
        loss_sum = 0.0
        for target in range(losses.shape[1]):
            loss_sum += losses[row, target]
        new_sums[0, bucket] += 1
        new_sums[1, bucket] += loss_sum / losses.shape[1]
        values = (float(first_index + row), log10_evidence[row], 1.0 if in_alarm[row] else 0.0, -period)
        for field in range(4):
            new_maxima[field, bucket] = values[field] if is_new else max(new_maxima[field, bucket], values[field])
    return new_keys, new_sums, new_maxima, is_sorted
