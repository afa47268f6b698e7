"""Venn-Abers predictors: calibrated probabilities, inductive and cross (Vovk, Petej, Fedorova 2015).

Each class is calibrated against all others.
"""

from dataclasses import dataclass
from typing import Self, cast

import numpy as np

from conformalize.data.persistence import storable
from conformalize.kernels.isotonic import compute_upper_probabilities, count_by_score
from conformalize.kernels.searching import count_below
from conformalize.models.predictors import ClassOutputs
from conformalize.models.target_transform import TargetTransform
from conformalize.rules.base import CalibrationData, CalibrationRule
from conformalize.rules.guarantee import CalibrationSummary, describe_split
from conformalize.rules.predictions import ClassPredictions
from conformalize.rules.settings import RuleSettings
from conformalize.scores.base import NonconformityScore, RowStatistics

_DEFAULT_COVERAGE = 0.9


@storable("isotonic_pair", "breakpoints lower upper")
@dataclass(frozen=True)
class IsotonicPair:
    """The isotonic fit at a test score, if its row is added to the calibration rows as a negative or as a positive."""

    breakpoints: np.ndarray  # sorted, and never empty
    lower: np.ndarray  # for each interval between breakpoints
    upper: np.ndarray

    @classmethod
    def fit(cls, scores: np.ndarray, is_positive: np.ndarray) -> Self:
        distinct_scores, row_sums, positive_sums = count_by_score(
            np.sort(scores), np.sort(scores.compress(is_positive))
        )
        upper = compute_upper_probabilities(row_sums, positive_sums)
        # A negative test row is a positive one, after the order of the scores and the labels are both reversed.
        negative_sums = row_sums - positive_sums
        mirrored = compute_upper_probabilities(len(scores) - row_sums[::-1], negative_sums[-1] - negative_sums[::-1])
        lower = 1 - mirrored[::-1]
        # Few scores change a value, so a search over only those stays in the CPU cache.
        changes = np.flatnonzero((lower[1:] != lower[:-1]) | (upper[1:] != upper[:-1]))
        steps = np.append(changes, -1)
        return cls(distinct_scores[changes], lower[steps], upper[steps])

    def predict_bounds(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A positive row pools with equal scores as if it preceded them, and a negative row as if it followed them."""
        scores, offsets = np.array(scores), np.array([0, len(self.breakpoints)])
        steps = count_below(self.breakpoints, offsets, np.zeros(len(scores), np.int64), scores)
        is_tied = self.breakpoints.take(steps, mode="clip") == scores
        return self.lower.take(steps + is_tied), self.upper.take(steps)


@storable("venn_abers_calibration", "summary fold_pairs")
@dataclass(frozen=True)
class VennAbersCalibration:
    summary: CalibrationSummary
    fold_pairs: list[list[IsotonicPair]]  # by fold and class; only the second class if the first is its complement

    def predict_probabilities(self, predictions: ClassPredictions) -> np.ndarray:
        """`(3, classes, rows)`: the probabilities, and the lower and upper ends of their intervals."""
        row_count, class_count = predictions.fold_outputs[0].probabilities.shape
        results = np.empty((3, class_count, row_count))
        first_class = class_count - len(self.fold_pairs[0])
        for class_index, pairs in enumerate(zip(*self.fold_pairs, strict=True), first_class):
            scores = [outputs.probabilities[:, class_index] for outputs in predictions.fold_outputs]
            _merge_folds(list(map(IsotonicPair.predict_bounds, pairs, scores, strict=True)), results[:, class_index])
        probabilities, lower, upper = results
        if first_class:
            for complement, values in ((probabilities, probabilities), (lower, upper), (upper, lower)):
                np.subtract(1, values[1], out=complement[0])
        else:
            probabilities /= np.cumsum(probabilities, axis=0)[-1]  # the rounding of `sum` depends on the batch size
        return results

    def describe_guarantee(self) -> str:
        rows = f"on average over rows that are exchangeable with the {self.summary.row_count:,} calibration rows"
        if len(self.fold_pairs) == 1:
            claim = "one end of predict_proba_interval is a perfectly calibrated probability"
            merged = "the two ends"
        else:
            claim = "predict_proba_interval contains a perfectly calibrated probability of each fold's model"
            merged = f"the intervals of the {len(self.fold_pairs)} folds"
        sentences = [f"For each class, {claim}, {rows}.", *describe_split(self.summary)]
        sentences.append(f"predict_proba merges {merged}, so its own calibration is only approximate.")
        sentences.append("The interval is not a confidence interval for the probability of one row.")
        if self.summary.unseen_label_fraction:
            sentences.append(
                f"About {self.summary.unseen_label_fraction:.1%} of new rows have a label outside classes_, and "
                "predict_proba is conditional on a label in classes_."
            )
        return " ".join(sentences)


def _merge_folds(bounds: list[tuple[np.ndarray, np.ndarray]], out: np.ndarray) -> None:
    """Write the probability with the minimax regret under log loss, and the range of all folds' intervals."""
    if len(bounds) == 1:
        lower, upper = bounds[0]
        positive_weight, negative_weight = upper, 1 - lower
    else:
        fold_lowers, fold_uppers = zip(*bounds, strict=True)
        lower, upper = np.min(fold_lowers, axis=0), np.max(fold_uppers, axis=0)
        positive_weight = np.exp(sum(map(np.log, fold_uppers)) / len(bounds))
        negative_weight = np.exp(sum(np.log1p(-values) for values in fold_lowers) / len(bounds))
    out[0], out[1], out[2] = positive_weight / (positive_weight + negative_weight), lower, upper


class VennAbersRule(CalibrationRule):
    def validate(self, settings: RuleSettings) -> None:
        super().validate(settings)
        is_set_by_name = {
            "coverage": settings.coverage != _DEFAULT_COVERAGE or settings.coverage_list is not None,
            "mondrian": settings.mondrian is not None or settings.by_class,
            "allow_empty": settings.allow_empty,
        }
        for name, is_set in is_set_by_name.items():
            if is_set:
                raise ValueError(
                    f"method={settings.method_name!r} gives probabilities, not label sets, so it takes no {name}. "
                    "Remove it, or use method='inductive'."
                )

    def compute_statistics[Outputs](
        self,
        settings: RuleSettings,
        score: NonconformityScore[Outputs],
        outputs: Outputs,
        y: np.ndarray,
        transform: TargetTransform | None,
    ) -> RowStatistics:
        return {
            "errors": score.compute_errors(outputs, y, transform),
            "labels": y,
            "probabilities": cast(ClassOutputs, outputs).probabilities,
        }

    def fit(self, settings: RuleSettings, data: CalibrationData) -> VennAbersCalibration:
        assert data.fold_count is not None
        probabilities, labels = data.statistics["probabilities"], data.statistics["labels"]
        class_indices = range(probabilities.shape[1])
        if len(class_indices) == 2 and not data.summary.unseen_label_fraction:
            class_indices = class_indices[1:]
        fold_pairs = []
        for fold in range(data.fold_count):
            rows = slice(None) if data.fold_count == 1 else np.flatnonzero(data.model_indices == fold)
            fold_labels = labels[rows]
            fold_pairs.append([IsotonicPair.fit(probabilities[rows, k], fold_labels == k) for k in class_indices])
        return VennAbersCalibration(data.summary, fold_pairs)
