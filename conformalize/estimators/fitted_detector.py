"""All fitted state of an outlier detector, as one immutable object, and the steps that build it."""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

import numpy as np
import polars as pl

from conformalize.data.containers import count_rows, iter_batches, take_rows, to_indexable
from conformalize.data.groups import encode_groups
from conformalize.data.persistence import storable
from conformalize.data.ranks import Coverage, compute_effective_size, format_level_suffix, parse_level, parse_levels
from conformalize.data.schema import InputSchema
from conformalize.data.types import ColumnLike, Estimator, Features, FeaturesLike, FitParams
from conformalize.estimators.leakage import TrainingFingerprint
from conformalize.models.anomaly_scores import AnomalyPredictor
from conformalize.models.cloning import clone_with_seed
from conformalize.models.ensembles import Ensemble
from conformalize.models.factories import PredictorFactory
from conformalize.models.fit_params import validate_sample_weights
from conformalize.models.input_adapter import InputAdapter
from conformalize.models.inspection import is_frozen
from conformalize.models.model_columns import find_model_columns
from conformalize.models.predictors import modifies_input
from conformalize.models.training import TrainingData
from conformalize.resampling.loop import FittingLoop
from conformalize.resampling.resamplers import SingleSplit, SplitSettings
from conformalize.rules.guarantee import CalibrationSummary
from conformalize.rules.outliers import OutlierCalibration
from conformalize.rules.sorted_scores import SortedScores

_OWNER = "ConformalOutlierDetector"
_BATCH_ROWS = 2**16


@storable("fitted_detector", "coverage schema input_adapter ensemble fingerprint calibration is_recalibrated")
@dataclass(frozen=True, kw_only=True)
class FittedDetector:
    """The detector replaces this object in one assignment, so no thread or interrupt sees a partial state."""

    coverage: float
    schema: InputSchema
    input_adapter: InputAdapter | None
    ensemble: Ensemble[np.ndarray]
    fingerprint: TrainingFingerprint | None
    calibration: OutlierCalibration
    is_recalibrated: bool = False

    @property
    def level(self) -> Fraction:
        return parse_level(self.coverage)

    def parse_levels(self, coverage: Coverage) -> tuple[list[Fraction], bool]:
        """The levels to predict, and whether they are given as a sequence."""
        return parse_levels(self.coverage if coverage is None else coverage)

    def convert_input(self, X: FeaturesLike) -> Features:
        features = to_indexable(X)
        return self.schema.convert(features, _OWNER) if count_rows(features) else features

    def compute_scores(self, X: FeaturesLike) -> np.ndarray:
        """Anomaly scores, in batches so that working memory is bounded. A LazyFrame is streamed."""
        if isinstance(X, pl.LazyFrame):
            return np.concatenate([np.empty(0), *map(self.compute_scores, X.collect_batches(chunk_size=_BATCH_ROWS))])
        return self._score_features(self.convert_input(X))

    def _score_features(self, X: Features) -> np.ndarray:
        scores = np.empty(count_rows(X))
        for rows in iter_batches(len(scores), _BATCH_ROWS):
            batch = X if len(scores) <= _BATCH_ROWS else take_rows(X, rows)
            if self.input_adapter is not None:
                batch = self.input_adapter.apply(batch)
            (scores[rows],) = self.ensemble.predict_each(batch, rows)
        return scores

    def predict_labels(self, scores: np.ndarray, level: Fraction) -> np.ndarray:
        if len(scores):
            self.calibration.warn_of_few_rows(level, f"coverage={float(level):g}")
        return np.where(scores > self.calibration.compute_threshold(level), -1, 1)

    def predict_frame(self, X: FeaturesLike, coverage: Coverage = None) -> pl.DataFrame:
        levels, is_sequence = self.parse_levels(coverage)
        scores, columns = self.compute_scores(X), {}
        for level in levels:
            suffix = f"_{format_level_suffix(level)}" if is_sequence else ""
            columns[f"prediction{suffix}"] = self.predict_labels(scores, level)
        return pl.DataFrame(columns | {"p_value": self.calibration.compute_p_values(scores)})

    def calibrate(self, X: FeaturesLike, groups: ColumnLike | None) -> Self:
        features = self.convert_input(X)
        row_count = _count_required_rows(features)
        if self.fingerprint is not None:
            self.fingerprint.require_new_rows(self.fingerprint.match_rows(features, np.zeros(row_count)))
        calibration = _fit_calibration(self._score_features(features), encode_groups(groups, row_count), False)
        return replace(self, calibration=calibration, is_recalibrated=True)


def fit_detector(
    estimator: Estimator,
    X: FeaturesLike,
    *,
    settings: SplitSettings,
    coverage: float,
    seed: int,
    groups: ColumnLike | None,
    params: FitParams,
) -> FittedDetector:
    """`estimator` comes from `parse_detector`, and `params` are for its `fit`."""
    features = to_indexable(X)
    row_count = _count_required_rows(features)
    input_adapter = InputAdapter.from_model(estimator, features) if is_frozen(estimator) else None
    if input_adapter is not None:
        features = input_adapter.select_required_columns(features, [])
    schema = InputSchema.fit(features)
    features = schema.convert(features, _OWNER)
    training = TrainingData(
        estimator=clone_with_seed(estimator, seed),
        X=features if input_adapter is None else input_adapter.apply(features),
        y=np.zeros(row_count),  # splitters and row hashes take a target
        params=validate_sample_weights(params, row_count),
        groups=encode_groups(groups, row_count),
        seed=seed,
        coverage=coverage,
    )
    loop = FittingLoop[np.ndarray](
        training,
        PredictorFactory(AnomalyPredictor.fit),
        compute_statistics=lambda scores, y, transform: {"errors": scores},
        n_jobs=1,
        report_progress=lambda fits, count: fits,
    )
    fits = SingleSplit().fit_held_out(loop, settings, 0)
    (predictor,) = fits.ensemble.predictors
    model_columns = find_model_columns(predictor.model, training.X, seed)
    fingerprint = None
    if not training.is_frozen and fits.training_rows is not None:
        fingerprint = TrainingFingerprint.fit(features, training.y, fits.training_rows, model_columns)
    held_out_groups = None if training.groups is None else training.groups[fits.rows]
    return FittedDetector(
        coverage=coverage,
        schema=schema if model_columns is None else schema.restrict(model_columns),
        input_adapter=input_adapter,
        ensemble=replace(fits.ensemble, copies_input=modifies_input(predictor, training.X)),
        fingerprint=fingerprint,
        calibration=_fit_calibration(fits.statistics["errors"], held_out_groups, fits.is_user_defined),
    )


def _count_required_rows(X: Features) -> int:
    if not count_rows(X):
        raise ValueError("X has no rows.")
    return count_rows(X)


def _fit_calibration(scores: np.ndarray, groups: np.ndarray | None, is_user_defined: bool) -> OutlierCalibration:
    group_sizes = None if groups is None else np.bincount(groups)
    summary = CalibrationSummary(
        row_count=len(scores),
        effective_size=len(scores),
        target_count=1,
        unseen_labels=None,
        group_count=None if group_sizes is None else int(np.count_nonzero(group_sizes)),
        effective_group_count=None if group_sizes is None else compute_effective_size(group_sizes),
        is_single_split=True,
        is_stratified=False,
        is_user_defined=is_user_defined,
    )
    return OutlierCalibration(summary, SortedScores.build(scores))
