"""From a trained model and held-out statistics to the fitted state."""

import zlib
from dataclasses import fields, replace

import numpy as np

from conformalize.data.categories import CategoryEncoder
from conformalize.data.errors import warn
from conformalize.data.groups import encode_groups
from conformalize.data.labels import as_labels, order_by_class
from conformalize.data.metadata import RowMetadata, advance_latest_times
from conformalize.data.ranks import compute_effective_size
from conformalize.data.types import ColumnLike
from conformalize.estimators.config import FitConfig
from conformalize.estimators.fitted import FittedModel, combine_errors
from conformalize.estimators.trained import TRAINING_MATCHES, TrainedModel
from conformalize.resampling.loop import HeldOutFits
from conformalize.rules.base import CalibrationData
from conformalize.rules.guarantee import MIN_GROUPS, CalibrationSummary
from conformalize.rules.split import compute_calibration_weights
from conformalize.rules.unseen_labels import UnseenLabels
from conformalize.scores.base import RowStatistics

_MAX_HELD_OUT_ERRORS = 1_000_000
_DIGEST_ROWS = 1000


def calibrate_model[Outputs, Predictions](
    model: TrainedModel[Outputs, Predictions],
    fits: HeldOutFits[Outputs],
    metadata: RowMetadata,
    groups: np.ndarray | None,
    is_recalibrated: bool = False,
) -> FittedModel[Outputs, Predictions]:
    """`metadata` and `groups` are those of the calibration rows."""
    config, ensemble, classes = model.config, model.ensemble, model.task.classes
    data = CalibrationData(
        statistics=fits.statistics,
        metadata=metadata,
        summary=_summarize_rows(config, fits, metadata, groups),
        class_count=None if classes is None else len(classes),
        model_indices=fits.model_indices,
        fold_count=len(ensemble.predictors) if ensemble.weights is None else None,
        labels=None if classes is None else as_labels(classes),
    )
    if config.class_coverage is not None and data.labels is not None:
        config = replace(config, class_coverage=order_by_class(config.class_coverage, data.labels, "coverage"))
    model.task.validate_calibration(data, config)
    _warn_of_few_groups(data.summary)
    if config.is_frozen or is_recalibrated:
        _warn_of_zero_errors(fits.statistics["errors"], 0.9 if classes is None else 0.99)
    errors = None if fits.first_errors is None else fits.first_errors[-_MAX_HELD_OUT_ERRORS:]
    return FittedModel(
        **{field.name: getattr(model, field.name) for field in fields(TrainedModel)},
        calibration=config.method.rule.fit(config, data),
        calibration_id=_compute_digest(fits.statistics["errors"]),
        is_recalibrated=is_recalibrated,
        held_out_errors=None if errors is None else combine_errors(errors),
        held_out_target_errors=errors.copy() if errors is not None and errors.shape[1] > 1 else None,
        held_out_weights=None if metadata.weights is None else metadata.weights[-_MAX_HELD_OUT_ERRORS:].copy(),
    )


def calibrate_on_new_rows[Outputs, Predictions](
    model: TrainedModel[Outputs, Predictions],
    statistics: RowStatistics,
    metadata: RowMetadata,
    groups: ColumnLike | None,
    is_recalibrated: bool = True,
) -> FittedModel[Outputs, Predictions]:
    if model.fingerprint is not None and TRAINING_MATCHES in statistics:
        model.fingerprint.require_new_rows(statistics[TRAINING_MATCHES])
    validate_time_order(model.config, metadata)
    errors = statistics["errors"]
    fits = HeldOutFits(model.ensemble, slice(None), statistics, np.zeros(len(errors), np.intp), errors)
    return calibrate_model(model, fits, metadata, encode_groups(groups, len(errors)), is_recalibrated)


def validate_time_order(config: FitConfig, metadata: RowMetadata) -> np.ndarray | int:
    """Raise if a series goes back in time. Returns the series index of each row."""
    series: np.ndarray | int = 0
    if metadata.keys is not None and config.method.is_online:
        series = CategoryEncoder.fit(metadata.keys).encode(metadata.keys)
    if metadata.times is not None:
        indices = series
        if metadata.leads is not None:  # forecasts from several origins overlap, so each lead has its own order
            lead_values, lead_indices = np.unique(metadata.leads, return_inverse=True)
            indices = np.unique(series * len(lead_values) + lead_indices, return_inverse=True)[1]
        advance_latest_times(metadata.times, indices, np.full(np.max(indices) + 1, -np.inf))
    return series


def _summarize_rows[Outputs](
    config: FitConfig, fits: HeldOutFits[Outputs], metadata: RowMetadata, groups: np.ndarray | None
) -> CalibrationSummary:
    row_count, target_count = fits.statistics["errors"].shape
    weights = compute_calibration_weights(config, metadata, row_count)
    labels = fits.statistics.get("labels")
    group_sizes = None if groups is None else np.bincount(groups, weights)
    return CalibrationSummary(
        row_count=row_count,
        effective_size=row_count if weights is None else compute_effective_size(weights),
        target_count=target_count,
        unseen_labels=None if labels is None else UnseenLabels.fit(labels < 0, metadata.keys, weights, groups),
        group_count=None if group_sizes is None else int(np.count_nonzero(group_sizes)),
        effective_group_count=None if group_sizes is None else compute_effective_size(group_sizes),
        is_single_split=config.method.resampler.is_single_split,
        is_stratified=fits.is_stratified,
        is_user_defined=fits.is_user_defined,
    )


def _compute_digest(errors: np.ndarray) -> str:
    sample = errors[:: max(len(errors) // _DIGEST_ROWS, 1)]
    return f"{len(errors)}-{zlib.crc32(sample.tobytes()):08x}"


def _warn_of_few_groups(summary: CalibrationSummary) -> None:
    if summary.effective_group_count is not None and round(summary.effective_group_count) < MIN_GROUPS:
        warn(
            f"{summary.group_count} groups calibrate, and given their sizes they count as "
            f"{summary.effective_group_count:.0f} effective groups. With fewer than {MIN_GROUPS}, coverage on new "
            "groups can fall well below the target."
        )


def _warn_of_zero_errors(errors: np.ndarray, max_zero_fraction: float) -> None:
    if len(errors) >= 10 and np.count_nonzero(errors == 0) > max_zero_fraction * errors.size:
        warn(
            "Nearly all calibration scores are zero. If the model was trained on these rows, there is no guarantee: "
            "calibrate on rows that it has never seen."
        )
