"""Tests of the hypothesis that a risk exceeds its bound, and their use in a fixed sequence.

The method is Learn then Test (Angelopoulos, Bates, Candès, Jordan, Lei 2021).
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, rel_entr

from conformalize.data.ranks import count_error_free_rows

type Run = tuple[int, int]  # the first and the last index of consecutive rejected hypotheses

# A sum of losses that is a whole number in exact arithmetic may round to just above it.
_SUM_TOLERANCE = 1e-7
_FIRST_BATCH_SIZE = 256
# The early start passes only without errors. The main one is late enough to tolerate a few, and later ones double it.
_EARLY_FRACTION = 0.1
_MAIN_START_RATIO = 2.7
_MAIN_START_WEIGHT = 8


@dataclass(frozen=True)
class RiskTest:
    """One hypothesis for each entry of `loss_sums` and `row_counts`: that the mean loss is above `max_risk`."""

    loss_sums: np.ndarray
    row_counts: np.ndarray
    max_risk: float
    is_binary: bool  # every loss is 0 or 1, so the binomial test is exact; otherwise it is Hoeffding-Bentkus

    def compute_exponents(self, indices: slice = slice(None)) -> np.ndarray:
        """Minus the logarithm of Hoeffding's bound on the p-values."""
        counts = self.row_counts[indices]
        risks = np.clip(self.loss_sums[indices] / np.maximum(counts, 1), 0, self.max_risk)
        return np.asarray(counts * (rel_entr(risks, self.max_risk) + rel_entr(1 - risks, 1 - self.max_risk)))

    def reject_hypotheses(self, significance: float, indices: slice = slice(None)) -> np.ndarray:
        exponents = self.compute_exponents(indices)
        is_rejected: np.ndarray = exponents >= -math.log(significance)
        undecided = np.flatnonzero(~is_rejected & (exponents > 0))  # the binomial tail is far slower
        sums, counts = self.loss_sums[indices][undecided], self.row_counts[indices][undecided]
        tails = bdtr(np.ceil(sums - _SUM_TOLERANCE), counts, self.max_risk)
        is_rejected[undecided] = tails * (1 if self.is_binary else math.e) <= significance
        return is_rejected

    def count_rejections(self, significance: float, start: int, stop: int) -> int:
        """The number of hypotheses from `start` that are rejected before the first that is not."""
        index, batch_size = start, _FIRST_BATCH_SIZE
        while index < stop:
            is_rejected = self.reject_hypotheses(significance, slice(index, min(index + batch_size, stop)))
            if not is_rejected.all():
                return index + int(is_rejected.argmin()) - start
            index, batch_size = index + batch_size, 2 * batch_size
        return stop - start

    def reverse_order(self) -> RiskTest:
        return RiskTest(self.loss_sums[::-1], self.row_counts[::-1], self.max_risk, self.is_binary)


def plan_starts(row_count: int, max_risk: float, significance: float) -> tuple[np.ndarray, np.ndarray]:
    """The row counts at which a sequence starts, and the part of `significance` that each gets.

    One start fails too often: an early one on a few chance errors, and a late one if few rows can be selected.
    """
    early_count = count_error_free_rows(max_risk, significance * _EARLY_FRACTION)
    main_count = min(round(_MAIN_START_RATIO * early_count), row_count // 2)
    if main_count <= early_count:
        return np.array([min(count_error_free_rows(max_risk, significance), row_count)]), np.array([significance])
    doublings = np.arange(1, int(math.log2(row_count / main_count)) + 1)
    weights = np.array([_MAIN_START_WEIGHT, *(1 / doublings)])
    fractions = np.array([_EARLY_FRACTION, *((1 - _EARLY_FRACTION) * weights / weights.sum())])
    return np.array([early_count, main_count, *(main_count * 2**doublings)]), significance * fractions


def find_rejected_runs(test: RiskTest, starts: np.ndarray, significances: np.ndarray) -> list[Run]:
    """Test in order from each index in `starts`. An unbroken run passes its significance on to the next start.

    This is the fallback procedure (Wiens 2003). Its familywise error rate is at most the sum of `significances`.
    """
    runs: list[Run] = []
    carried = 0.0
    for start, stop, significance in zip(starts, [*starts[1:], len(test.loss_sums)], significances, strict=True):
        end = start + test.count_rejections(carried + significance, start, stop)
        if end > start:
            is_continued = bool(runs) and runs[-1][1] + 1 == start
            runs.append((runs.pop()[0] if is_continued else int(start), int(end) - 1))
        carried = carried + significance if end == stop else 0.0
    return runs
