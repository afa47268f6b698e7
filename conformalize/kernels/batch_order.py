"""Evidence that the rows of a batch were sorted or grouped by a column."""

import math

import numpy as np

from conformalize.kernels.compiler import kernel

# With more runs per row than this, a grouping is too weak to affect a martingale.
MAX_RUN_FRACTION = 0.75


@kernel
def _is_same(first: float, second: float) -> bool:
    return first == second or (math.isnan(first) and math.isnan(second))


@kernel
def _has_repeated_run(values: np.ndarray) -> bool:
    """Return whether a value other than NaN occurs in more than one run."""
    seen = {values[0]}
    for row in range(1, len(values)):
        if values[row] != values[row - 1] and not math.isnan(values[row]):
            if values[row] in seen:
                return True
            seen.add(values[row])
    return False


@kernel
def compute_order_evidence(columns: np.ndarray) -> np.ndarray:
    """For each sorted or grouped column, minus log of a bound on the probability of that under a random permutation.

    Other columns get minus infinity. `columns` has the shape (columns, rows), with at least one row.
    """
    row_count = columns.shape[1]
    evidence = np.full(len(columns), -np.inf)
    for index in range(len(columns)):
        values = columns[index]
        run_count, run_length, null_run_count = 1, 1, int(math.isnan(values[0]))
        log_tie_orders = 0.0
        has_increase = has_decrease = is_run_split = False
        previous = values[0]
        for row in range(1, row_count):
            if _is_same(values[row], values[row - 1]):
                run_length += 1
                log_tie_orders += math.log(run_length)
                continue
            run_count, run_length = run_count + 1, 1
            if math.isnan(values[row]):
                null_run_count += 1
                continue
            has_increase |= values[row] > previous
            has_decrease |= values[row] < previous
            is_run_split |= values[row] == previous  # by nulls
            previous = values[row]
        if null_run_count > 1 or is_run_split:
            continue
        log_distinct_orders = math.lgamma(row_count + 1) - log_tie_orders
        if run_count == 1:
            evidence[index] = 0.0
        elif not (has_increase and has_decrease):
            null_positions = run_count if null_run_count else 1
            evidence[index] = log_distinct_orders - math.log(2 * null_positions)
        elif run_count <= MAX_RUN_FRACTION * row_count and not _has_repeated_run(values):
            evidence[index] = log_distinct_orders - math.lgamma(run_count + 1)
    return evidence
