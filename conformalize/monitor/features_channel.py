"""The `features` channel: it tests whether the inputs are exchangeable with the reference rows, without labels."""

from collections.abc import Iterable, Sequence

import numpy as np

from conformalize.data.persistence import storable
from conformalize.martingales import ChangeMixture
from conformalize.monitor.column_layout import format_names
from conformalize.monitor.diagnosis import compute_log_evidence, describe_shape
from conformalize.monitor.discrete_mixtures import MinorityMixture, NewValueMixture
from conformalize.monitor.drift_channel import DRIFT_FIELDS, DriftChannel
from conformalize.monitor.drift_test import DriftSettings
from conformalize.monitor.reference import Reference

MAX_NAMED_COLUMNS = 10
MAX_DESCRIBED_GROUPS = 3
# The frequency of the most frequent bin from which a column counts as discrete, and that bin as dominant.
MIN_DISCRETE_FREQUENCY = 0.1
MIN_DOMINANT_FREQUENCY = 0.75

# The indices of one changed column, or of several columns whose relation changed.
type ColumnGroup = tuple[int, ...]


# `recent_rows` is not stored, because the stream's rows could be reconstructed from it.
@storable("features_channel", f"{DRIFT_FIELDS} reference")
class FeaturesChannel(DriftChannel):
    """Its scores and its details are both the bins of the watched columns."""

    name = "features"

    def __init__(self, reference: Reference, settings: DriftSettings) -> None:
        column_count, pair_count = len(reference.columns), len(reference.pairs.column_indices)
        weights = np.r_[np.full(column_count, 0.5 / column_count), np.full(pair_count, 0.2 / column_count), 0.3]
        self.reference = reference
        super().__init__(reference.trees, weights, settings)

    def _select_mixtures(self) -> dict[int, type[ChangeMixture]]:
        # The frequencies come from the fitting rows, so the bets are independent of the histories.
        mode_frequencies = np.array([column.frequencies.max() for column in self.reference.columns])
        has_minority = (mode_frequencies >= MIN_DOMINANT_FREQUENCY) & (mode_frequencies < 1)
        mixtures: dict[int, type[ChangeMixture]] = dict.fromkeys(np.flatnonzero(has_minority).tolist(), MinorityMixture)
        if mode_frequencies.max() >= MIN_DISCRETE_FREQUENCY:
            mixtures[len(self.reference.trees) - 1] = NewValueMixture
        return mixtures

    def _compute_score_bins(self, scores: np.ndarray) -> Sequence[np.ndarray]:
        return self.reference.compute_score_bins(scores)

    def _get_baseline_trees(self) -> Sequence[np.ndarray]:
        return self.reference.trees

    def _diagnose(self, bins: np.ndarray, details: np.ndarray, stream: int) -> tuple[list[str], str | None, str]:
        groups = self._find_changed_groups(bins, stream) or self._find_novel_groups(details)
        changed_columns = list(dict.fromkeys(column for group in groups for column in group))
        described_groups = groups[:MAX_DESCRIBED_GROUPS]
        descriptions = [self._describe_group(group, bins, details) for group in described_groups]
        if other_count := len(changed_columns) - len({column for group in described_groups for column in group}):
            descriptions.append(f"{other_count:,} more {'column' if other_count == 1 else 'columns'} moved")
        return self._get_names(changed_columns[:MAX_NAMED_COLUMNS]), None, "; ".join(descriptions)

    def _find_changed_groups(self, p_value_bins: np.ndarray, alarm_stream: int) -> list[ColumnGroup]:
        """Return the columns and pairs whose own streams changed, by decreasing evidence."""
        column_count = len(self.reference.columns)
        evidence = compute_log_evidence(p_value_bins[:-1])
        min_evidence = np.log(50 * len(evidence))  # an unchanged stream exceeds this in at most 1 of 50 alarms
        groups: list[ColumnGroup] = []
        for stream in np.argsort(-evidence).tolist():
            if stream != alarm_stream and evidence[stream] <= min_evidence:
                continue
            group: ColumnGroup = (stream,)
            if stream >= column_count:
                group = tuple(self.reference.pairs.column_indices[stream - column_count])
            # A change of one column also changes its pairs, and must not be attributed to the other column.
            changed = [(column,) for column in group if evidence[column] > max(evidence[stream] / 4, 2)]
            groups += changed or [group]
        return list(dict.fromkeys(groups))

    def _find_novel_groups(self, column_bins: np.ndarray) -> list[ColumnGroup]:
        """Return the columns that contribute most to the novelty of whole rows."""
        contributions = self.reference.novelty.compute_excess_contributions(column_bins)
        largest, *others = np.argsort(-contributions).tolist()
        min_contribution = max(contributions[largest] / 2, 0)
        group = (largest, *(column for column in others if contributions[column] > min_contribution))
        binnings = self.reference.columns
        changed = [column for column in group if binnings[column].describe_nulls_or_new_values(column_bins[column])]
        return [(column,) for column in changed] or [group]

    def _describe_group(self, group: ColumnGroup, p_value_bins: np.ndarray, column_bins: np.ndarray) -> str:
        if len(group) > 1:
            return f"the usual relation between {format_names(self._get_names(group), max_count=5)} is broken"
        (column,) = group
        binning = self.reference.columns[column]
        return f"{binning.name!r} {binning.describe_change(column_bins[column], describe_shape(p_value_bins[column]))}"

    def _get_names(self, columns: Iterable[int]) -> list[str]:
        return [self.reference.columns[column].name for column in columns]
