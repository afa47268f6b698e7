"""All fitted state of an estimator, as one immutable object."""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple, Self, cast

import numpy as np
import polars as pl

from conformalize.data.containers import count_rows
from conformalize.data.metadata import RowMetadata
from conformalize.data.persistence import storable
from conformalize.data.ranks import Coverage, format_level_suffix, parse_levels
from conformalize.data.types import Features, FeaturesLike, TargetLike
from conformalize.estimators.decision_tasks import DecisionTask
from conformalize.estimators.metadata import extract_metadata
from conformalize.estimators.probability_task import require_sets
from conformalize.estimators.trained import Batch, TrainedModel
from conformalize.rules.base import Calibration, OnlineCalibration
from conformalize.rules.risk_control import RiskCalibration

MAX_OUTPUT_VALUES = 2**34


class Observation(NamedTuple):
    """How the model does on labelled rows."""

    errors: np.ndarray  # (rows,), exchangeable with `held_out_errors`
    target_errors: np.ndarray  # (rows, targets)
    covered: np.ndarray  # (rows, targets), with one column for sets and for joint coverage
    weights: np.ndarray | None  # likelihood ratios


class Prediction(NamedTuple):
    points: np.ndarray | None
    regions: np.ndarray
    has_level_axis: bool  # whether `coverage` is a sequence


@storable(
    "fitted_model",
    "config task schema input_adapter ensemble model_columns fingerprint n_jobs calibration calibration_id "
    "is_recalibrated updated_row_count held_out_errors held_out_target_errors held_out_weights",
)
@dataclass(frozen=True, kw_only=True)
class FittedModel[Outputs = Any, Predictions = Any](TrainedModel[Outputs, Predictions]):
    """An estimator replaces this object in one assignment, so no thread or interrupt sees a partial state."""

    calibration: Calibration
    calibration_id: str  # a digest of the calibration scores
    is_recalibrated: bool
    updated_row_count: int = 0
    held_out_errors: np.ndarray | None  # of the first predictor
    held_out_target_errors: np.ndarray | None  # for several targets
    held_out_weights: np.ndarray | None  # the likelihood ratios of those rows

    @property
    def effective_size(self) -> float:
        summary = self.calibration.summary
        if isinstance(self.calibration, RiskCalibration):
            return min(max(self.calibration.counted_rows[0], 1), summary.effective_group_count or np.inf)
        return min(summary.effective_size, summary.effective_group_count or np.inf)

    @property
    def unseen_label_fraction(self) -> float:
        return self.calibration.summary.unseen_label_fraction

    @property
    def reachable_coverage(self) -> float:
        """Under risk control, one less the largest accepted risk of the first constraint."""
        if self.config.constraints is not None:
            return float(self.config.constraints[0].level)
        if self.config.by_class:
            return self.config.coverage * (1 - self.unseen_label_fraction)
        return self.calibration.summary.compute_marginal_level(self.config.level, self.config.confidence)

    def parse_levels(self, coverage: Coverage) -> tuple[list[Fraction], bool]:
        """The levels to predict, and whether they are given as a sequence."""
        config = self.config
        if coverage is None:
            return config.levels, config.coverage_list is not None
        require_sets(self.task, "coverage")
        if config.constraints is not None:
            raise ValueError(
                f"method={config.method_name!r} has no coverage level, got coverage={coverage!r}. Its threshold comes "
                "from constraints at fit."
            )
        if config.class_coverage is not None:
            raise ValueError(
                f"This model has a coverage level for each class, so it takes no other, got coverage={coverage!r}. Fit "
                "with mondrian='class' to select one level at prediction."
            )
        levels, is_sequence = parse_levels(coverage)
        if config.method.is_online and not set(levels) <= set(config.levels):
            raise ValueError(
                f"method={config.method_name!r} tracks coverage={config.coverage_list or config.coverage}, got "
                f"{coverage!r}. List every level in coverage at fit."
            )
        return levels, is_sequence

    def predict_points(self, X: FeaturesLike) -> np.ndarray:
        features = self.convert_input(X)
        if not count_rows(features):
            return self.task.allocate_points(0)
        return self.map_batches(
            features, lambda batch: {"points": self.task.compute_points(self.calibration, batch.predictions)}
        )["points"]

    def predict_regions(self, X: FeaturesLike, coverage: Coverage, with_points: bool = False) -> Prediction:
        levels, is_sequence = self.parse_levels(coverage)
        features = self.convert_input(X)
        row_count = count_rows(features)
        if (size := row_count * self.task.output_count * len(levels)) > MAX_OUTPUT_VALUES:
            raise ValueError(
                f"The result would have {size:,} entries, and the limit is {MAX_OUTPUT_VALUES:,}. Stream a LazyFrame "
                "through predict_frame."
            )
        regions = self.task.allocate_regions(row_count, len(levels))
        if not row_count:
            return Prediction(self.task.allocate_points(0), regions, is_sequence)
        calibration, metadata = self._prepare_rows(features)

        def predict_batch(batch: Batch[Predictions]) -> dict[str, np.ndarray]:
            batch_metadata = metadata.take_rows(batch.rows)
            self.task.write_regions(calibration, batch.predictions, batch_metadata, levels, regions[batch.rows])
            return {"points": self.task.compute_points(self.calibration, batch.predictions)} if with_points else {}

        return Prediction(self.map_batches(features, predict_batch).get("points"), regions, is_sequence)

    def predict_frame(self, X: FeaturesLike, coverage: Coverage = None) -> pl.DataFrame:
        points, regions, _ = self.predict_regions(X, coverage, with_points=True)
        assert points is not None
        return self.task.build_frame(points, regions, self._list_suffixes(coverage))

    def observe(self, X: FeaturesLike, y: TargetLike) -> Observation:
        features, encoded = self.convert_labelled_input(X, y)
        if not len(encoded):
            return Observation(np.empty(0), np.empty((0, 1)), np.empty((0, 1), bool), None)
        calibration, metadata = self._prepare_rows(features)
        task, levels, transform = self.task, [self.config.level], self.ensemble.predictors[0].target_transform

        def observe_batch(batch: Batch[Predictions]) -> dict[str, np.ndarray]:
            batch_y = encoded[batch.rows]
            regions = task.allocate_regions(len(batch_y), 1)
            task.write_regions(calibration, batch.predictions, metadata.take_rows(batch.rows), levels, regions)
            return {
                "errors": task.score.compute_errors(task.get_first_outputs(batch.predictions), batch_y, transform),
                "covered": task.compute_coverage_mask(regions[..., 0], batch_y),
            }

        results = self.map_batches(features, observe_batch)
        return Observation(combine_errors(results["errors"]), results["errors"], results["covered"], metadata.weights)

    def compute_losses(self, y: TargetLike, prediction: pl.DataFrame) -> np.ndarray:
        """Under risk control, the losses of a `predict_frame` result: `(rows, constraints)`, NaN if not counted."""
        assert isinstance(self.task, DecisionTask)
        assert self.config.constraints is not None
        return self.task.compute_losses(self.config.constraints, prediction, y)

    def update(self, X: FeaturesLike, y: TargetLike) -> Self:
        """The state after these labelled rows, for an online method."""
        features, encoded = self.convert_labelled_input(X, y)
        if not len(encoded):
            return self
        statistics = self.map_batches(features, lambda batch: self.compute_batch_statistics(batch, encoded))
        calibration = cast(OnlineCalibration, self.calibration).update(
            statistics, extract_metadata(self.config, features)
        )
        return replace(self, calibration=calibration, updated_row_count=self.updated_row_count + len(encoded))

    def backtest(self, X: FeaturesLike, y: TargetLike, batch_size: int = 1, coverage: Coverage = None) -> pl.DataFrame:
        """The results of a loop of `predict_frame` and `update` over batches, for an online method."""
        levels, _ = self.parse_levels(coverage)
        features, encoded = self.convert_labelled_input(X, y)
        if not len(encoded):
            return self.predict_frame(features, coverage)
        batches: list[Batch[Predictions]] = []

        def score_batch(batch: Batch[Predictions]) -> dict[str, np.ndarray]:
            batches.append(batch)
            points = self.task.compute_points(self.calibration, batch.predictions)
            return self.compute_batch_statistics(batch, encoded) | {"points": points}

        results, metadata = self.map_batches(features, score_batch), extract_metadata(self.config, features)
        served, metadata = cast(OnlineCalibration, self.calibration).replay(results, metadata, batch_size)
        regions = self.task.allocate_regions(len(encoded), len(levels))
        for _, rows, predictions in batches:
            self.task.write_regions(served, predictions, metadata.take_rows(rows), levels, regions[rows])
        return self.task.build_frame(results["points"], regions, self._list_suffixes(coverage))

    def _list_suffixes(self, coverage: Coverage) -> list[str]:
        levels, is_sequence = self.parse_levels(coverage)
        return [f"_{format_level_suffix(level)}" for level in levels] if is_sequence else [""]

    def _prepare_rows(self, X: Features) -> tuple[Calibration, RowMetadata]:
        """The calibration that predicts the rows of one call, and their metadata."""
        if not self.config.method.is_online:
            return self.calibration, extract_metadata(self.config, X, with_times=False)
        metadata = extract_metadata(self.config, X, with_times=self.config.horizon is None)
        return cast(OnlineCalibration, self.calibration).serve(metadata, count_rows(X))


def combine_errors(errors: np.ndarray) -> np.ndarray:
    """One error for each row, from `(rows, targets)`."""
    if errors.shape[1] == 1:
        return errors[:, 0].copy()
    # Rescaling a target only shifts this sum, so the targets' units do not matter.
    return np.asarray(np.log(np.abs(errors) + np.finfo(float).tiny).sum(axis=1))
