"""Conformal p-values of anomaly scores, and selection at a false discovery rate (Bates et al. 2023)."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from conformalize.data.errors import warn
from conformalize.data.persistence import storable
from conformalize.data.ranks import compute_min_rows, select_threshold
from conformalize.rules.guarantee import CalibrationSummary, describe_split
from conformalize.rules.sorted_scores import SortedScores


@storable("outlier_calibration", "summary sorted_scores")
@dataclass(frozen=True)
class OutlierCalibration:
    """The anomaly scores of inliers. A larger score is more anomalous."""

    summary: CalibrationSummary
    sorted_scores: SortedScores

    def compute_p_values(self, scores: np.ndarray) -> np.ndarray:
        total = self.sorted_scores.compute_total_weight()
        return np.asarray((total - self.sorted_scores.compute_weight_below(scores)) / total)

    def compute_threshold(self, level: Fraction) -> float:
        """A score is above the threshold if and only if its p-value is at most 1 - level."""
        return select_threshold(self.sorted_scores.scores, level)

    def warn_of_few_rows(self, level: Fraction, setting: str) -> None:
        if self.summary.row_count < (min_rows := compute_min_rows(level)):
            warn(
                f"No row can be an outlier: there are {self.summary.row_count} calibration rows, and {setting} needs "
                f"at least {min_rows}."
            )

    def select_outliers(self, scores: np.ndarray, fdr: Fraction) -> np.ndarray:
        """The Benjamini-Hochberg selection, in exact arithmetic.

        The rows above the c-th largest calibration score are those with a p-value of at most c / (n + 1). So the
        procedure's cutoff is the largest c with c / (n + 1) <= fdr * (the number of those rows) / (all rows).
        """
        total = self.summary.row_count + 1
        thresholds = self.sorted_scores.scores[::-1][: total * fdr.numerator // fdr.denominator]
        if not len(thresholds):
            return np.zeros(len(scores), bool)
        candidates = np.sort(scores[scores > thresholds[-1]])
        exact_dtype = np.int64 if total * (len(scores) + 1) * fdr.denominator < 2**63 else object
        counts = (len(candidates) - np.searchsorted(candidates, thresholds, side="right")).astype(exact_dtype)
        ranks = np.arange(1, len(thresholds) + 1).astype(exact_dtype)
        passing = np.flatnonzero(ranks * (len(scores) * fdr.denominator) <= counts * (total * fdr.numerator))
        if not len(passing):
            return np.zeros(len(scores), bool)
        return np.asarray(scores > thresholds[passing[-1]])

    def describe_guarantee(self, level: Fraction) -> str:
        sentences = [
            f"predict flags an inlier with probability at most {float(1 - level):g}, and the expected fraction of "
            "inliers among the rows that select_outliers selects is at most fdr. Both hold on average over calibration "
            f"sets, if new inliers and the {self.summary.row_count:,} calibration rows are independent draws from one "
            "distribution, and independent of the outliers.",
            "There is no guarantee on how many outliers are found.",
        ]
        return " ".join([*sentences, *describe_split(self.summary)])
