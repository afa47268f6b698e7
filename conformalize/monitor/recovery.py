"""Detect the end of a drift incident: a window of rows whose scores are distributed like the baseline again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import chdtrc, xlogy

from conformalize.data.persistence import storable

MIN_WINDOW_ROWS = 200
# A window is this many times longer than the delay of the alarm, so it detects a persisting change of the same size.
DELAY_FACTOR = 4
# Windows grow with the incident, which gives a permanent change only logarithmically many tests.
DURATION_DIVISOR = 8
SIGNIFICANCE_LEVEL = 0.01
GROUP_QUANTILES = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])


def _get_leaves(tree: np.ndarray) -> np.ndarray:
    return tree[len(tree) // 2 :]


def _find_group_edges(tree: np.ndarray) -> np.ndarray:
    """Return the bins at which groups start: at quantiles, and at both ends of the range."""
    cumulative = np.cumsum(_get_leaves(tree))
    total = cumulative[-1]
    first_bin, last_bin = np.searchsorted(cumulative, [1, total])
    quantile_bins = np.searchsorted(cumulative, GROUP_QUANTILES * total)
    edges: np.ndarray = np.r_[0, first_bin, quantile_bins + 1, last_bin + 1, len(cumulative)]
    return edges.clip(max=len(cumulative))


def _count_groups(trees: Sequence[np.ndarray], group_edges: np.ndarray) -> np.ndarray:
    cumulative = (np.r_[0, np.cumsum(_get_leaves(tree))] for tree in trees)
    return np.diff([counts[edges] for counts, edges in zip(cumulative, group_edges, strict=True)])


@storable("recovery_window", "group_edges baseline_counts start_counts incident_start start stop")
@dataclass(frozen=True, eq=False)
class RecoveryWindow:
    """The rows from `start` to `stop`. Their counts are the growth of the history's counts since `start_counts`.

    The arrays have one row for each stream, and one column for each group of bins.
    """

    group_edges: np.ndarray
    baseline_counts: np.ndarray
    start_counts: np.ndarray
    incident_start: int
    start: int
    stop: int

    @classmethod
    def create_first(
        cls, baseline_trees: Sequence[np.ndarray], trees: Sequence[np.ndarray], start: int, delay: int
    ) -> Self:
        edges = np.array([_find_group_edges(tree) for tree in baseline_trees])
        stop = start + max(MIN_WINDOW_ROWS, DELAY_FACTOR * delay)
        return cls(edges, _count_groups(baseline_trees, edges), _count_groups(trees, edges), start, start, stop)

    def create_next(self, trees: Sequence[np.ndarray]) -> Self:
        length = max(self.stop - self.start, (self.stop - self.incident_start) // DURATION_DIVISOR)
        counts = _count_groups(trees, self.group_edges)
        return replace(self, start_counts=counts, start=self.stop, stop=self.stop + length)

    def matches_baseline(self, trees: Sequence[np.ndarray]) -> bool:
        """Return whether no stream's G-test of homogeneity rejects, with a Bonferroni correction."""
        window_counts = _count_groups(trees, self.group_edges) - self.start_counts
        counts = np.stack([self.baseline_counts, window_counts])
        group_totals = counts.sum(axis=0)
        expected = counts.sum(axis=2, keepdims=True) * (group_totals / group_totals.sum(axis=1, keepdims=True))
        statistics = 2 * (xlogy(counts, counts) - xlogy(counts, expected)).sum(axis=(0, 2))
        degrees_of_freedom = np.maximum(np.count_nonzero(group_totals, axis=1) - 1, 1)
        p_values = chdtrc(degrees_of_freedom, np.maximum(statistics, 0))
        return bool(p_values.min() > SIGNIFICANCE_LEVEL / len(p_values))
