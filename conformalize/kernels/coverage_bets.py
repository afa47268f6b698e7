"""The loop of the coverage test: betting on losses, change point estimates, recovery and moving averages."""

import numpy as np

from conformalize.kernels.compiler import kernel

# Columns of `streams`. Counts and row indices are exact in float64.
MAX_MISS_RATE = 0
IN_ALARM = 1
TOTAL_CAPITAL = 2
WINDOW_WEIGHT = 3
WINDOW_SQUARED_WEIGHT = 4
WINDOW_LOSS = 5
OBSERVED_VARIANCE = 6
BINOMIAL_VARIANCE = 7
BATCH_ROWS = 8
BATCH_LOSS = 9
ROW_COUNT = 10
LOSS_SUM = 11
RECOVERY_CUSUM = 12
# The first of the `MARK_SIZE` columns of each mark.
INCIDENT_MARK = 13
RECOVERY_MARK = 17
STREAM_SIZE = 21

# A mark identifies a row by its index and time, and by the stream's `ROW_COUNT` and `LOSS_SUM` before it.
MARK_INDEX, MARK_TIME, MARK_ROWS, MARK_LOSS = range(4)
MARK_SIZE = 4

# Rows of `bets[stream]`, which has one column for each alternative.
CAPITAL = 0
CUSUM = 1
BET_MARK = 2
BET_SIZE = BET_MARK + MARK_SIZE

WINDOW_DECAY = 1 - 1 / 250  # an effective window of 500 rows
RECOVERY_THRESHOLD = np.log(1e4)
# Bounds on the odds ratio, to `MAX_MISS_RATE`, of the incident against which recovery is tested.
MIN_RECOVERY_ODDS_RATIO = 1.2
MAX_RECOVERY_ODDS_RATIO = 3.0

# The row index, the stream index, `IN_ALARM` after the event, the start index and time, the row count and the loss sum
# since the start, and the capital.
type RawEvent = tuple[int, int, float, float, float, float, float, float]


@kernel
def compute_recovery_log_ratio(max_miss_rate: float, incident_rows: float, incident_loss: float, loss: float) -> float:
    """Return the log likelihood ratio of `max_miss_rate` to the incident's miss rate, for one row with `loss`."""
    rate = incident_loss / incident_rows
    # An alarm selects rows with many misses, so subtract one standard error.
    rate -= np.sqrt(max(rate * (1 - rate), 0.0) / incident_rows)
    odds_ratio = rate * (1 - max_miss_rate) / (max(1 - rate, 1e-12) * max_miss_rate)
    odds_ratio = min(max(odds_ratio, MIN_RECOVERY_ODDS_RATIO), MAX_RECOVERY_ODDS_RATIO)
    return float(np.log1p((odds_ratio - 1) * max_miss_rate) - loss * np.log(odds_ratio))


@kernel
def update_streams(
    streams: np.ndarray,
    bets: np.ndarray,
    odds_ratios: np.ndarray,
    threshold: float,
    stream_indices: np.ndarray,
    losses: np.ndarray,
    times: np.ndarray,
    first_index: int,
    batch_ends: np.ndarray,
    start_weights: np.ndarray,
    batch_size: int,
) -> tuple[np.ndarray, list[RawEvent]]:
    """Update `streams` and `bets` in place. Return the capital of each row's stream, and the events.

    Each batch divides its `start_weights` among its streams by row count, and equally among `odds_ratios`. The payoff
    for odds ratio r and mean loss x is (1 + (r - 1) x) / (1 + (r - 1) p0), which is the likelihood ratio if x is 0 or
    1, and has expectation at most 1 if x has expectation at most p0. Rows after the last batch change nothing.
    """
    capitals = np.empty(len(losses))
    events = []
    bet_count = len(odds_ratios)
    begin = 0
    for batch in range(len(batch_ends)):
        end = batch_ends[batch]
        for row in range(begin, end):
            stream = np.uint64(stream_indices[row])
            streams[stream, BATCH_ROWS] += 1
            streams[stream, BATCH_LOSS] += losses[row]
        weight_per_row = start_weights[batch] / ((end - begin) * bet_count)

        for row in range(begin, end):
            stream = np.uint64(stream_indices[row])
            batch_rows, batch_loss = streams[stream, BATCH_ROWS], streams[stream, BATCH_LOSS]
            if batch_rows == 0:  # the stream's first row in this batch has settled the bet
                capitals[row] = streams[stream, TOTAL_CAPITAL]
                continue
            streams[stream, BATCH_ROWS] = streams[stream, BATCH_LOSS] = 0.0
            mean_loss = batch_loss / batch_rows
            max_miss_rate = streams[stream, MAX_MISS_RATE]
            mark = (float(first_index + row), times[row], streams[stream, ROW_COUNT], streams[stream, LOSS_SUM])
            streams[stream, ROW_COUNT] += batch_rows
            streams[stream, LOSS_SUM] += batch_loss

            # Rows of one batch are dependent, so a large batch counts as no more than `batch_size` rows.
            effective_rows = min(batch_rows, batch_size)
            decay = WINDOW_DECAY if effective_rows == 1 else WINDOW_DECAY**effective_rows
            streams[stream, WINDOW_WEIGHT] = streams[stream, WINDOW_WEIGHT] * decay + batch_rows
            streams[stream, WINDOW_SQUARED_WEIGHT] = streams[stream, WINDOW_SQUARED_WEIGHT] * decay**2 + batch_rows
            streams[stream, WINDOW_LOSS] = streams[stream, WINDOW_LOSS] * decay + batch_loss
            if batch_size > 1:
                rate = streams[stream, WINDOW_LOSS] / streams[stream, WINDOW_WEIGHT]
                observed, binomial = (batch_loss - batch_rows * rate) ** 2, batch_rows * rate * (1 - rate)
                streams[stream, OBSERVED_VARIANCE] = streams[stream, OBSERVED_VARIANCE] * decay + observed
                streams[stream, BINOMIAL_VARIANCE] = streams[stream, BINOMIAL_VARIANCE] * decay + binomial

            event_mark = -1
            if streams[stream, IN_ALARM] == 0:
                total = 0.0
                for bet in range(bet_count):
                    payoff = (1 + (odds_ratios[bet] - 1) * mean_loss) / (1 + (odds_ratios[bet] - 1) * max_miss_rate)
                    bets[stream, CAPITAL, bet] = (bets[stream, CAPITAL, bet] + weight_per_row * batch_rows) * payoff
                    total += bets[stream, CAPITAL, bet]
                    # Page's CUSUM restarts at the maximum likelihood estimate of the change point.
                    if payoff > 1 and bets[stream, CUSUM, bet] <= 1:
                        for field in range(MARK_SIZE):
                            bets[stream, BET_MARK + field, bet] = mark[field]
                    bets[stream, CUSUM, bet] = max(bets[stream, CUSUM, bet], 1.0) * payoff
                streams[stream, TOTAL_CAPITAL] = total
                if total >= threshold:
                    best = np.argmax(bets[stream, CAPITAL])
                    for field in range(MARK_SIZE):
                        streams[stream, INCIDENT_MARK + field] = bets[stream, BET_MARK + field, best]
                    streams[stream, IN_ALARM] = 1.0
                    event_mark = INCIDENT_MARK
            else:
                if streams[stream, RECOVERY_CUSUM] == 0:
                    for field in range(MARK_SIZE):
                        streams[stream, RECOVERY_MARK + field] = mark[field]
                incident_rows = streams[stream, RECOVERY_MARK + MARK_ROWS] - streams[stream, INCIDENT_MARK + MARK_ROWS]
                incident_loss = streams[stream, RECOVERY_MARK + MARK_LOSS] - streams[stream, INCIDENT_MARK + MARK_LOSS]
                log_ratio = compute_recovery_log_ratio(max_miss_rate, incident_rows, incident_loss, mean_loss)
                streams[stream, RECOVERY_CUSUM] = max(streams[stream, RECOVERY_CUSUM] + effective_rows * log_ratio, 0.0)
                if streams[stream, RECOVERY_CUSUM] >= RECOVERY_THRESHOLD:
                    # Only later start weights fund the next alarm, so re-arming needs no new false alarm budget.
                    bets[stream] = 0.0
                    streams[stream, IN_ALARM] = streams[stream, TOTAL_CAPITAL] = streams[stream, RECOVERY_CUSUM] = 0.0
                    event_mark = RECOVERY_MARK

            capitals[row] = streams[stream, TOTAL_CAPITAL]
            if event_mark >= 0:
                row_count = streams[stream, ROW_COUNT] - streams[stream, event_mark + MARK_ROWS]
                loss_sum = streams[stream, LOSS_SUM] - streams[stream, event_mark + MARK_LOSS]
                if row_count < streams[stream, WINDOW_WEIGHT] * 2:  # the window still holds rows from before the change
                    streams[stream, WINDOW_WEIGHT] = streams[stream, WINDOW_SQUARED_WEIGHT] = row_count
                    streams[stream, WINDOW_LOSS] = loss_sum
                start_index, start_time = (
                    streams[stream, event_mark + MARK_INDEX],
                    streams[stream, event_mark + MARK_TIME],
                )
                in_alarm = streams[stream, IN_ALARM]
                events.append(
                    (
                        end - 1,
                        int(stream_indices[row]),
                        in_alarm,
                        start_index,
                        start_time,
                        row_count,
                        loss_sum,
                        capitals[row],
                    )
                )
        begin = end

    for row in range(begin, len(losses)):
        capitals[row] = streams[stream_indices[row], TOTAL_CAPITAL]
    return capitals, events


@kernel
def find_batch_ends(is_boundary: np.ndarray, batch_size: int) -> np.ndarray:
    """Return the exclusive ends of the shortest batches that have `batch_size` rows and end on a boundary row."""
    ends = np.empty(len(is_boundary) // batch_size, dtype=np.int64)
    batch_count = begin = 0
    for row in range(len(is_boundary)):
        if is_boundary[row] and row + 1 - begin >= batch_size:
            ends[batch_count] = begin = row + 1
            batch_count += 1
    return ends[:batch_count]
