"""From thresholds to bounds and sets: what the split, plus, minmax and online calibrations share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Protocol

import numpy as np

from conformalize.data.categories import CategoryEncoder
from conformalize.data.errors import warn
from conformalize.data.metadata import RowMetadata
from conformalize.data.ranks import parse_level
from conformalize.rules.base import CalibrationData
from conformalize.rules.guarantee import CalibrationSummary, describe_exchangeability, describe_guarantee
from conformalize.rules.predictions import ClassPredictions, TargetPredictions
from conformalize.rules.settings import RuleSettings
from conformalize.rules.sorted_scores import CategoryIndices
from conformalize.scores.base import RowStatistics
from conformalize.scores.regression import LOWER, UPPER, Thresholds

MAX_CLASS_CATEGORIES = 10_000_000
# The bounds to compute, each as its column and its sign.
_SIDES = {"both": [(0, LOWER), (1, UPPER)], "lower": [(0, LOWER)], "upper": [(1, UPPER)]}


class ThresholdSource(Protocol):
    """The calibration of one tail of one target."""

    def compute_thresholds(
        self, level: Fraction, categories: CategoryIndices, weights: np.ndarray | None
    ) -> Thresholds: ...

    def warn_unbounded(self, level: Fraction, categories: CategoryIndices, result: str) -> None: ...


class BoundQuery(NamedTuple):
    """One side of one target's intervals at one level."""

    predictions: TargetPredictions
    side: int
    tail_index: tuple[int, int]  # into `tails`
    level: Fraction  # of that tail
    categories: CategoryIndices
    thresholds: Thresholds


def get_tail_scores(settings: RuleSettings, statistics: RowStatistics) -> np.ndarray:
    """`(targets, tails, rows)`. For joint coverage there is one target, with the largest score of each row."""
    scores = statistics["scores"]
    if settings.side != "both":
        scores = scores[:, :, 1:] if settings.side == "upper" else scores[:, :, :1]
    if settings.is_joint:
        scores = scores.max(axis=1, keepdims=True)
    return scores.transpose(1, 2, 0)


def compute_tail_level(level: Fraction, tail_count: int) -> Fraction:
    return level if tail_count == 1 else (1 + level) / 2


def fit_categories(
    settings: RuleSettings, data: CalibrationData
) -> tuple[CategoryEncoder | None, CategoryIndices, int]:
    """The encoder of Mondrian keys, the category of each calibration row, and the number of categories."""
    encoder, category_count = None, 1
    categories: CategoryIndices = 0
    if data.metadata.keys is not None:
        encoder = CategoryEncoder.fit(data.metadata.keys)
        categories, category_count = encoder.encode(data.metadata.keys), encoder.category_count
    if not settings.by_class:
        return encoder, categories, category_count
    assert data.class_count is not None
    # The label -1, which is not a class, goes to a last category that no set reads.
    label_count = data.class_count + 1
    if category_count * label_count > MAX_CLASS_CATEGORIES:
        raise ValueError(
            f"mondrian has {category_count - 1:,} categories for each of {data.class_count:,} classes, and the limit "
            f"is {MAX_CLASS_CATEGORIES:,} combinations. Use coarser categories."
        )
    return encoder, categories * label_count + data.statistics["labels"] % label_count, category_count * label_count


@dataclass(frozen=True)
class ThresholdCalibration[Source: ThresholdSource]:
    """A threshold for each target, tail and Mondrian category, applied around the mean prediction."""

    settings: RuleSettings  # with `class_coverage` in the order of the classes
    summary: CalibrationSummary
    encoder: CategoryEncoder | None
    tails: Sequence[Sequence[Source]]  # for each target, one source, or a lower and an upper one

    def describe_guarantee(self) -> str:
        assumption = describe_exchangeability(self.settings, self.summary)
        text = describe_guarantee(self.settings, self.summary, assumption, "Mondrian category")
        is_mondrian = self.settings.by_class or self.settings.mondrian is not None
        if is_mondrian and self.settings.claim is not None and not self.summary.is_single_split:
            text += (
                " Coverage by category is proven for one split only: here the models also train on other categories."
            )
        return text

    def predict_bounds(
        self, predictions: list[TargetPredictions], metadata: RowMetadata, levels: list[Fraction], out: np.ndarray
    ) -> None:
        categories, weights = self.locate_rows(metadata, len(out))
        sides, target_range = _SIDES[self.settings.side], self.settings.target_range
        if len(sides) == 1:
            out[:, :, 0], out[:, :, 1] = -np.inf, np.inf
        for target, target_predictions in enumerate(predictions):
            source_index = target % len(self.tails)
            sources = self.tails[source_index]
            for level_index, level in enumerate(levels):
                level = compute_tail_level(level, len(sources))
                thresholds = [source.compute_thresholds(level, categories, weights) for source in sources]
                bounds = out[:, target, :, level_index]
                for column, side in sides:
                    tail = column % len(sources)
                    query = BoundQuery(
                        target_predictions, side, (source_index, tail), level, categories, thresholds[tail]
                    )
                    bounds[:, column] = self._compute_bound(query)
                is_unbounded = np.isinf(sum(thresholds[1:], thresholds[0]))
                if is_unbounded.any():
                    sources[0].warn_unbounded(level, _select_categories(categories, is_unbounded), "infinite bounds")
                elif _can_overflow(target_predictions) and np.isinf(bounds[:, [column for column, _ in sides]]).any():
                    warn(
                        "Some rows get infinite bounds: they lie outside the range of the model's target transform, or "
                        "the bounds function of nonconformity returned them."
                    )
        collapse_crossed_bounds(out, levels)
        if target_range is not None:
            out.clip(*target_range, out=out)

    def predict_sets(
        self, predictions: ClassPredictions, metadata: RowMetadata, levels: list[Fraction], out: np.ndarray
    ) -> None:
        categories, weights = self.locate_labels(metadata, *out.shape[:2])
        select_labels, source = self._make_label_selector(predictions, categories), self.tails[0][0]

        def write_sets(level: Fraction, sets: np.ndarray, class_mask: np.ndarray | bool = True) -> None:
            thresholds = source.compute_thresholds(level, categories, weights)
            np.copyto(sets, select_labels(level, thresholds), where=class_mask)
            if np.any(is_unbounded := np.equal(thresholds, np.inf) & class_mask):
                result = "a rare class in every set" if self.settings.by_class else "all labels"
                source.warn_unbounded(level, _select_categories(categories, is_unbounded), result)

        if self.settings.class_coverage is None:
            for index, level in enumerate(levels):
                write_sets(level, out[..., index])
            return
        class_levels = np.array(list(self.settings.class_coverage.values()))
        for class_level in np.unique(class_levels).tolist():
            write_sets(parse_level(class_level), out[..., 0], class_levels == class_level)

    def locate_rows(self, metadata: RowMetadata, row_count: int) -> tuple[CategoryIndices, np.ndarray | None]:
        """The category and the weight of each test row."""
        categories: CategoryIndices = 0
        if self.encoder is not None and metadata.keys is not None:
            categories = self.encoder.encode(metadata.keys)
        if metadata.weights is None and self.settings.decay is not None:
            return categories, np.ones(row_count)
        return categories, metadata.weights

    def locate_labels(
        self, metadata: RowMetadata, row_count: int, class_count: int
    ) -> tuple[CategoryIndices, np.ndarray | None]:
        """`locate_rows`, in shapes that broadcast against (rows, classes)."""
        categories, weights = self.locate_rows(metadata, row_count)
        if isinstance(categories, np.ndarray):
            categories = categories[:, None]
        if self.settings.by_class:
            categories = categories * (class_count + 1) + np.arange(class_count)[None, :]
        return categories, None if weights is None else weights[:, None]

    def _compute_bound(self, query: BoundQuery) -> np.ndarray:
        return query.predictions.compute_mean_bound(query.thresholds, query.side)

    def _make_label_selector(
        self, predictions: ClassPredictions, categories: CategoryIndices
    ) -> Callable[[Fraction, Thresholds], np.ndarray]:
        return lambda level, thresholds: predictions.score.select_labels(predictions.fold_outputs[0], thresholds)


def _select_categories(categories: CategoryIndices, mask: np.ndarray) -> CategoryIndices:
    return np.broadcast_to(categories, mask.shape)[mask] if np.ndim(categories) else categories


def _can_overflow(predictions: TargetPredictions) -> bool:
    """Whether a finite threshold can give an infinite bound."""
    return not predictions.score.is_band or predictions.ensemble.predictors[0].target_transform is not None


def collapse_crossed_bounds(bounds: np.ndarray, levels: list[Fraction]) -> None:
    """A negative threshold can make bounds cross. Such an interval becomes a point, inside those of higher levels."""
    is_crossed = bounds[:, :, 0] > bounds[:, :, 1]
    if not is_crossed.any():
        return
    wider = None
    for index in sorted(range(len(levels)), key=levels.__getitem__, reverse=True):
        current, mask = bounds[..., index], is_crossed[..., index]
        midpoints = current[mask].mean(axis=-1)
        if wider is not None:
            midpoints = np.clip(midpoints, *wider[mask].T)
        current[mask] = midpoints[:, None]
        wider = current
