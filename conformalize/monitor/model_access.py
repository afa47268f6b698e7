"""Everything that the monitor reads from a conformal model: errors, misses, and the settings of its channels."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from sklearn.pipeline import Pipeline

from conformalize.data.containers import as_polars, get_column_names, get_shape, is_frame, is_pandas, to_indexable
from conformalize.data.errors import warn
from conformalize.data.outcomes import PredictionLike, compute_outcomes
from conformalize.data.persistence import storable
from conformalize.data.types import ColumnKey, Estimator, Features, TargetLike
from conformalize.estimators.fitted import FittedModel
from conformalize.estimators.nesting import find_coverage_step
from conformalize.martingales.validation import require_all
from conformalize.models.inspection import iter_layers
from conformalize.models.model_columns import find_model_columns
from conformalize.monitor.coverage_channel import CoverageChannel
from conformalize.monitor.coverage_test import TIME_SERIES_BATCH_SIZE, CoverageTest
from conformalize.monitor.drift_test import DriftSettings
from conformalize.monitor.errors_channel import MAX_TARGET_STREAMS, ErrorsChannel
from conformalize.monitor.mondrian_segments import count_mondrian_rows, find_fitted_dtypes, read_fitted_column
from conformalize.monitor.segments import SegmentLabels
from conformalize.rules.thresholds import ThresholdCalibration

# The type parameters are those of the model's task, which the monitor never reads.
type ModelState = FittedModel[Any, Any]


class LabeledRows(NamedTuple):
    """`errors` has the shape (streams, rows), and `misses` has the shape (rows, targets).

    Under risk control `misses` holds losses, with NaN for a row that the risk does not count.
    """

    errors: np.ndarray
    misses: np.ndarray


@storable("online_position", "state expected_count")
@dataclass(frozen=True, eq=False)
class OnlinePosition:
    """An online model's state at the monitor's last labels, and its row count once it has received those labels."""

    state: ModelState
    expected_count: int

    def find_serving_state(self, current: ModelState, row_count: int) -> tuple[ModelState | None, OnlinePosition]:
        """Return the state that predicted the next `row_count` rows, or None if it is lost, and the next position."""
        excess_count = current.updated_row_count - self.expected_count
        if excess_count == row_count and self.state.updated_row_count == self.expected_count:
            return self.state, OnlinePosition(current, current.updated_row_count)
        position = OnlinePosition(current, current.updated_row_count + row_count)
        return (None if excess_count >= row_count else current), position


def create_online_position(state: ModelState) -> OnlinePosition | None:
    return OnlinePosition(state, state.updated_row_count) if state.config.method.is_online else None


def find_input_columns(model: Estimator, reference: Features, seed: int) -> list[ColumnKey] | None:
    """Return the columns of `reference` that the model reads, or None if they are unknown."""
    step = find_coverage_step(model)
    state = step.get_state()
    outer_layers = takewhile(lambda layer: layer is not step, iter_layers(model))
    if any(isinstance(layer, Pipeline) and len(layer) > 1 for layer in outer_layers):
        return find_model_columns(model, reference, seed) or None
    fitted_names, columns = state.schema.names, state.model_columns or state.schema.names
    if columns is None:
        return None
    if isinstance(state.config.mondrian, list):
        columns = [*columns, *state.config.mondrian]
    if fitted_names is not None and is_frame(reference):
        return columns
    # An array on either side is matched by position.
    fitted_keys = fitted_names or range(state.schema.n_features or 0)
    reference_keys = get_column_names(reference) if is_frame(reference) else range(get_shape(reference)[1])
    if len(fitted_keys) != len(reference_keys):
        return None
    used_keys = set(columns)
    return [key for key, fitted_key in zip(reference_keys, fitted_keys, strict=True) if fitted_key in used_keys]


def get_target_names(state: ModelState, count: int) -> list[str]:
    return [str(name) for name in state.task.target_names or range(count)]


def get_held_out_errors(state: ModelState) -> np.ndarray:
    """Return the initial history of the `errors` channel, with shape (streams, rows).

    It has no rows if the held-out errors are not exchangeable with new ones. Under a likelihood ratio, new rows
    come from another distribution.
    """
    if state.held_out_errors is None:
        return np.empty((1, 0))
    errors = state.held_out_errors[None]
    target_errors = state.held_out_target_errors
    if target_errors is not None and target_errors.shape[1] <= MAX_TARGET_STREAMS:
        errors = np.vstack([target_errors.T, errors])
    if state.held_out_weights is not None:
        return errors[:, :0]
    return errors


def get_target_level(state: ModelState) -> float:
    return state.config.coverage if state.config.constraints is None else state.reachable_coverage


def create_errors_channel(state: ModelState, settings: DriftSettings) -> ErrorsChannel:
    if state.held_out_errors is None and not state.config.method.is_online:  # those are refitted on all rows
        warn(
            "Leave-one-out and in-sample methods have no held-out errors that are exchangeable with new ones, so the "
            "errors channel starts with an empty history. It finds changes within the stream, but not one that is "
            "there from the first row. For that, use method='cv+' or 'inductive'."
        )
    errors = get_held_out_errors(state)
    target_names = get_target_names(state, len(errors) - 1) if len(errors) > 1 else []
    # A label that is not in the training rows has the error 1 if it is held out, and infinity if it is new.
    max_error = np.inf if state.task.classes is None else 1.0
    constraints = state.config.constraints or []
    if len(constraints) > 1:
        warn(f"The coverage channel watches only the first entry of constraints, which is {constraints[0].name}.")
    return ErrorsChannel(errors, target_names, get_target_level(state), max_error, settings)


def find_mondrian_dtypes(state: ModelState) -> dict[str, pl.DataType | None]:
    mondrian = state.config.mondrian
    return find_fitted_dtypes(state.schema, mondrian) if isinstance(mondrian, list) else {}


def read_segments(state: ModelState, X: Features, by: list[ColumnKey], is_model_input: bool) -> dict[str, pl.Series]:
    """Return the `by` columns of X. `is_model_input` is false if an outer Pipeline transforms X."""
    dtypes = find_mondrian_dtypes(state) if by and is_model_input else {}
    return {str(key): read_fitted_column(state.schema, X, key, dtypes.get(str(key))) for key in by}


def create_coverage_channel(state: ModelState, by: list[str], tolerance: float, false_alarm: float) -> CoverageChannel:
    config = state.config
    target_count = 1 if config.is_joint or state.task.classes is not None else state.task.output_count
    # The misses of a time series come in runs, which a test by row would take for undercoverage.
    is_time_series = config.method.is_online or config.time is not None or config.decay is not None
    segment_sizes = None
    if isinstance(state.calibration, ThresholdCalibration):
        segment_sizes = count_mondrian_rows(state.calibration, find_mondrian_dtypes(state), by)
    test = CoverageTest(
        state.reachable_coverage,
        tolerance=tolerance,
        false_alarm=false_alarm,
        calibration_size=None if config.method.is_online else state.effective_size,
        target_count=target_count,
        segment_columns=by,
        segment_sizes=segment_sizes,
        batch_size=TIME_SERIES_BATCH_SIZE if is_time_series else 1,
    )
    return CoverageChannel(test, get_target_names(state, target_count), {name: SegmentLabels() for name in by})


def compute_miss_mask(
    state: ModelState, covered: np.ndarray, y: TargetLike, prediction: PredictionLike | None
) -> np.ndarray:
    """Return the misses of the served `prediction`, or without one those of `state`, with shape (rows, targets)."""
    if prediction is None:
        return ~covered
    served = compute_outcomes(y, prediction, coverage=state.config.coverage).get_coverage_mask()[:, :, 0]
    if state.config.is_joint:
        served = served.all(axis=1, keepdims=True)
    if served.shape != covered.shape:
        raise ValueError(f"prediction must have {covered.shape[1]} targets, got {served.shape[1]}.")
    return ~served


def _as_decision_frame(prediction: PredictionLike) -> pl.DataFrame:
    if not is_frame(rows := to_indexable(prediction)):
        raise TypeError(f"prediction must be a result of predict_frame, got {type(prediction).__name__}.")
    if is_pandas(rows) and "prediction_set" in rows.columns:  # polars cannot convert a column of object arrays
        return pl.DataFrame({"prediction_set": [np.asarray(labels).tolist() for labels in rows["prediction_set"]]})
    return as_polars(rows)


def observe_labels(
    state: ModelState, X: Features, y: TargetLike, prediction: PredictionLike | None, stream_count: int
) -> LabeledRows:
    observation = state.observe(X, y)
    require_all(~np.isnan(observation.errors), observation.errors, "The model's errors must be numbers")
    errors = observation.errors[None]
    if stream_count > 1:
        errors = np.vstack([observation.target_errors.T, errors])
    if state.config.constraints is not None:
        served = state.predict_frame(X) if prediction is None else _as_decision_frame(prediction)
        return LabeledRows(errors, state.compute_losses(y, served)[:, :1])
    return LabeledRows(errors, compute_miss_mask(state, observation.covered, y, prediction))
