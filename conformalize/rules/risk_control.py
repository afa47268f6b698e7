"""The risk control rule: one threshold on probabilities that meets every constraint."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from conformalize.data.labels import find_positive_index
from conformalize.data.persistence import storable
from conformalize.data.ranks import compute_min_rows
from conformalize.rules.base import CalibrationData, CalibrationRule
from conformalize.rules.certification import Certificate, ThresholdRange, certify_constraint
from conformalize.rules.constraints import Constraint
from conformalize.rules.guarantee import CalibrationSummary, describe_split
from conformalize.rules.settings import RuleSettings

DEFAULT_CONFIDENCE = 0.9
_DEFAULT_LEVEL = Fraction(9, 10)  # of `coverage`, which this rule does not read
_MONOTONE_METRICS = ("recall", "false_positive_rate")
# The upper bounds on a risk that an error message tries, in thousandths.
_SUGGESTED_RISKS = (1, 2, 5, 10, 15, 20, 30, 40, 50, 75, *range(100, 1000, 50), 975, 990)


@storable("risk_calibration", "summary constraints confidence threshold counted_rows scope")
@dataclass(frozen=True)
class RiskCalibration:
    summary: CalibrationSummary
    constraints: list[Constraint]
    confidence: float | None  # None for a guarantee in expectation
    threshold: float
    counted_rows: list[int]  # for each constraint, the calibration rows that have a loss at the threshold
    scope: str  # a sentence that defines the metrics

    def describe_guarantee(self) -> str:
        bounds = " and ".join(constraint.describe_bound() for constraint in self.constraints)
        certainty = "In expectation" if self.confidence is None else f"With probability {self.confidence:.10g}"
        claim = (
            f"{certainty} over calibration sets, {bounds}, on rows that are drawn independently from the distribution "
            f"of the {self.summary.row_count:,} calibration rows."
        )
        return " ".join([claim, self.scope, *describe_split(self.summary)])


class RiskControlRule(CalibrationRule):
    """It reads the statistics "scores" and "is_relevant" of the scores in `conformalize.scores.selection`."""

    accepts_confidence = True
    controls_risk = True

    def validate(self, settings: RuleSettings) -> None:
        super().validate(settings)
        if settings.constraints is None:
            raise ValueError("method='risk_control' needs constraints, such as constraints={'recall': 0.95}.")
        if settings.levels != [_DEFAULT_LEVEL]:
            raise ValueError(
                f"method='risk_control' has no coverage level, got coverage={settings.coverage:g}. Give the bound in "
                "constraints, and its probability in confidence."
            )
        if settings.by_class or settings.mondrian is not None:
            raise ValueError("method='risk_control' takes no mondrian. Fit a model for each category.")

    def fit(self, settings: RuleSettings, data: CalibrationData) -> RiskCalibration:
        constraints, confidence = settings.constraints, settings.confidence
        assert constraints is not None
        # Several constraints can conflict, and a threshold that exists only for some calibration sets is biased.
        if confidence is None and (len(constraints) > 1 or constraints[0].metric not in _MONOTONE_METRICS):
            confidence = DEFAULT_CONFIDENCE
        scores, is_relevant = data.statistics["scores"], data.statistics["is_relevant"]
        search = _ThresholdSearch(scores, is_relevant, confidence, len(constraints))
        threshold = search.find_threshold(constraints)
        counted_rows = [constraint.count_rows(is_relevant, scores >= threshold) for constraint in constraints]
        scope = _describe_scope(settings, data)
        return RiskCalibration(data.summary, constraints, confidence, threshold, counted_rows, scope)


@dataclass(frozen=True)
class _ThresholdSearch:
    scores: np.ndarray
    is_relevant: np.ndarray
    confidence: float | None
    constraint_count: int

    @property
    def constraint_confidence(self) -> float | None:
        """By the union bound."""
        return None if self.confidence is None else 1 - (1 - self.confidence) / self.constraint_count

    def find_threshold(self, constraints: list[Constraint]) -> float:
        """The lowest certified threshold, or the highest if selecting nothing would violate a constraint."""
        certificates = [self._certify(constraint) for constraint in constraints]
        ranges = _intersect_ranges(certificates)
        if not ranges:
            raise ValueError(self._describe_failure(constraints, certificates))
        if any(certificate.prefers_high for certificate in certificates):
            return max(high for _, high in ranges)
        return min(low for low, _ in ranges)

    def _certify(self, constraint: Constraint) -> Certificate:
        is_alone = self.constraint_count == 1
        return certify_constraint(constraint, self.scores, self.is_relevant, self.constraint_confidence, is_alone)

    def _describe_failure(self, constraints: list[Constraint], certificates: list[Certificate]) -> str:
        bounds = " and ".join(constraint.describe_bound() for constraint in constraints)
        certainty = "" if self.confidence is None else f" at confidence={self.confidence:g}"
        sentences = [f"No threshold certifies that {bounds}{certainty} on these {len(self.scores):,} calibration rows."]
        for index, constraint in enumerate(constraints):
            others = [*certificates[:index], *certificates[index + 1 :]]
            if not certificates[index].ranges:
                sentences += self._describe_row_shortage(constraint)
            if (relaxed := self._relax_constraint(constraint, others)) is not None:
                condition = "With the other constraints unchanged, they" if others else "They"
                sentences.append(f"{condition} certify that {relaxed.describe_bound()}.")
        return " ".join([*sentences, "Relax constraints, calibrate on more rows, or improve the model."])

    def _describe_row_shortage(self, constraint: Constraint) -> list[str]:
        min_rows = compute_min_rows(constraint.level, self.constraint_confidence)
        if constraint.metric not in _MONOTONE_METRICS:
            return [f"Even without an error, {constraint.name} needs at least {min_rows:,} rows that it counts."]
        kind = "positive" if constraint.metric == "recall" else "negative"
        row_count = constraint.count_rows(self.is_relevant, self.is_relevant)
        return [f"{constraint.name} needs at least {min_rows:,} {kind} rows, and there are {row_count:,}."]

    def _relax_constraint(self, constraint: Constraint, others: list[Certificate]) -> Constraint | None:
        """The strictest of some round bounds that can be certified together with the other constraints."""
        if not _intersect_ranges(others):
            return None
        for risk in _SUGGESTED_RISKS:
            relaxed = replace(constraint, bound=(1000 - risk if constraint.is_lower_bound else risk) / 1000)
            if relaxed.max_risk > constraint.max_risk and _intersect_ranges([*others, self._certify(relaxed)]):
                return relaxed
        return None


def _intersect_ranges(certificates: list[Certificate]) -> list[ThresholdRange]:
    ranges = [(0.0, math.inf)]
    for certificate in certificates:
        overlaps = [(max(a[0], b[0]), min(a[1], b[1])) for a in ranges for b in certificate.ranges]
        ranges = [(low, high) for low, high in overlaps if low <= high]
    return ranges


def _describe_scope(settings: RuleSettings, data: CalibrationData) -> str:
    assert settings.constraints is not None
    assert data.labels is not None
    if data.statistics["scores"].ndim == 2:
        return (
            "Each metric is computed for a row and averaged: recall over the rows that have a label, and precision "
            "over those with a predicted label."
        )
    if settings.constraints[0].metric == "accepted_error":
        return "accepted_error is the fraction of wrong predictions among the accepted rows."
    return f"The positive class is {data.labels[find_positive_index(data.labels, settings.pos_label)]!r}."
