"""The monitor: it validates a batch, passes it to the channels, and reports their state."""

import math
from collections.abc import Hashable
from dataclasses import replace
from numbers import Real
from typing import Literal

import numpy as np
import polars as pl
from scipy import sparse

from conformalize.data.containers import (
    as_polars,
    count_rows,
    get_shape,
    is_frame,
    is_records,
    split_target,
    to_indexable,
)
from conformalize.data.errors import warn
from conformalize.data.outcomes import PredictionLike
from conformalize.data.persistence import storable
from conformalize.data.seeds import derive_seed
from conformalize.data.types import ColumnKey, Estimator, Features, FeaturesLike, RandomState, TargetLike
from conformalize.estimators.nesting import find_coverage_step, transform_to_step
from conformalize.martingales import Martingale
from conformalize.martingales.base import copy_unused_martingale
from conformalize.martingales.validation import validate_fraction
from conformalize.monitor import model_access, reporting
from conformalize.monitor.batch import Batch, apply_batch
from conformalize.monitor.batch_order import accumulate_order_evidence, generate_permutation, is_order_significant
from conformalize.monitor.column_layout import ColumnKeys, ColumnLayout, format_names, parse_column_keys, read_column
from conformalize.monitor.coverage_channel import CoverageChannel
from conformalize.monitor.drift_test import RULES, DriftSettings
from conformalize.monitor.events import Alarm, MonitorStatus, build_alarm_log
from conformalize.monitor.features_channel import FeaturesChannel
from conformalize.monitor.html_view import render_monitor_html
from conformalize.monitor.monitor_state import MonitorState, generate_id
from conformalize.monitor.reference import MIN_REFERENCE_ROWS, Reference
from conformalize.monitor.timestamps import TimeColumn
from conformalize.monitor.trace import COVERAGE, RECENT_COVERAGE

# Restarting rules eventually raise a false alarm, so for them `false_alarm` applies to this many rows.
RESTARTING_PERIOD = 10_000


@storable(
    "exchangeability_monitor",
    "model false_alarm martingale rule tolerance ordered monitor_id",
    by="_by",
    reference="_reference",
    state="_state",
)
class ExchangeabilityMonitor:
    """Raise an alarm when coverage falls below its target, or when a stream drifts from the calibration data.

    The `coverage` channel bets on the misses of the served intervals or sets. The drift channels `errors` and
    `features` bet against the ranks of new rows being uniform (Vovk, Gammerman and Shafer, *Algorithmic Learning in a
    Random World*, 2022). All three may be read after every row. Time per row and memory are constant.

    `false_alarm` bounds two probabilities separately. On exchangeable rows, it bounds that of any drift alarm, ever;
    after a recovery, it bounds that of the next one again. While coverage is at least the target less `tolerance`,
    overall and in every segment, it bounds that of any coverage alarm, ever.

    Parameters
    ----------
    model : fitted conformal estimator, optional
        Or a Pipeline or search that ends in one. It is not copied: after `fit` or `calibrate`, `errors` restarts.
    reference : frame or array of shape (n, columns), optional
        At least 10 rows of normal input, such as the training rows. Up to 5,000 numeric, text and categorical columns
        are watched. Dates, functions of `time`, and columns that the model does not read are not.
    false_alarm : float
        The bound on each of the two probabilities of a false alarm.
    martingale : Martingale, optional
        Copied for each stream of scores of a drift channel. By default `default_martingale()`.
    rule : {"ville", "cusum", "shiryaev_roberts"}
        The alarm rule of the drift channels. The last two ignore capital lost on exchangeable rows. With them, the
        probability of a false alarm in the first n rows is at most `false_alarm` n / 10,000.
    ignore : column name or list of names, optional
        Columns of `reference` not to watch, such as ids and counters. For an array, their indices.
    random_state : int, numpy generator or None
        Seeds the split of `reference`, tie-breaking and shuffling.
    by : column name or list of names, optional
        Each value of each column is a segment with its own coverage test.
    time : column name, optional
        Dates, datetimes, ISO 8601 text or numbers, which alarms and histories then report.
    tolerance : float
        The shortfall from the target coverage that raises no coverage alarm.
    ordered : bool or "auto"
        True treats the order within a batch as evidence, and False shuffles each batch. "auto" shuffles a batch that
        is sorted or grouped by a column of X or y.

    Attributes
    ----------
    monitor_id : str
        Identifies this monitor, also after `reset`, `save` and `load`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> monitor = ExchangeabilityMonitor(reference=rng.normal(size=(1_000, 3)), random_state=0)
    >>> monitor.update(rng.normal(size=(500, 3))).columns
    ['p_features', 'log10_martingale_features', 'alarm']
    >>> monitor.get_status().level
    'ok'
    >>> _ = monitor.update(rng.normal(size=(100, 3)) + [0, 2, 0])
    >>> monitor.get_status().level, monitor.alarm.features
    ('drift', ['x1'])
    """

    model: Estimator | None
    false_alarm: float
    martingale: Martingale | None
    rule: str
    tolerance: float
    monitor_id: str
    ordered: bool | Literal["auto"]
    _by: list[ColumnKey]
    _reference: Reference | None
    _state: MonitorState

    def __init__(
        self,
        model: Estimator | None = None,
        reference: FeaturesLike | None = None,
        *,
        false_alarm: float = 0.01,
        martingale: Martingale | None = None,
        rule: str = "ville",
        ignore: ColumnKeys = None,
        random_state: RandomState = None,
        by: ColumnKeys = None,
        time: ColumnKey | None = None,
        tolerance: float = 0.02,
        ordered: bool | Literal["auto"] = "auto",
    ) -> None:
        if model is None and reference is None:
            raise ValueError(
                "Give a fitted conformal model to watch its errors, reference rows to watch inputs, or both."
            )
        if reference is None and ignore is not None:
            raise ValueError("ignore names columns of reference, but no reference was given.")
        if model is None and by is not None:
            raise ValueError("by names the segments of the coverage test, which needs a model, but none was given.")
        if not isinstance(rule, str) or rule not in RULES:
            raise ValueError(f"rule must be 'ville', 'cusum' or 'shiryaev_roberts', got {rule!r}.")
        if not isinstance(ordered, bool | np.bool_) and not (isinstance(ordered, str) and ordered == "auto"):
            raise ValueError(f"ordered must be True, False or 'auto', got {ordered!r}.")
        if isinstance(time, bool) or not isinstance(time, str | int | None):
            raise TypeError(f"time must be a column name or index, got {time!r}.")
        self.model = model
        max_tolerance = 1.0 if model is None else model_access.get_target_level(self._get_model_state())
        if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 <= float(tolerance) < max_tolerance:
            raise ValueError(f"tolerance must be in [0, {max_tolerance:g}), got {tolerance!r}.")
        self.false_alarm = validate_fraction(false_alarm, "false_alarm")
        self.martingale = None if martingale is None else copy_unused_martingale(martingale)
        self.rule = rule
        self.tolerance = float(tolerance)
        self.ordered = ordered if isinstance(ordered, str) else bool(ordered)
        self.monitor_id = generate_id()
        self._by = parse_column_keys(by, "by")
        seed = derive_seed(random_state)
        self._reference = None
        if reference is not None:
            self._reference = self._fit_reference(reference, parse_column_keys(ignore, "ignore"), time, seed)
        self._state = self._create_channels(MonitorState(seed, generate_id(), TimeColumn(time)), self.channels)

    def update(
        self,
        X: FeaturesLike,
        y: TargetLike | None = None,
        prediction: PredictionLike | None = None,
        batch_id: Hashable | None = None,
    ) -> pl.DataFrame:
        """Take the next rows. A call that raises or is interrupted changes no state.

        Parameters
        ----------
        X : frame or array of shape (n, columns)
        y : array-like of shape (n,) or (n, targets), optional
            Without labels only `features` is updated. Pass them later to `update_labels`.
        prediction : frame, optional
            The `predict_frame` result that was served for these rows. Coverage is counted on it, and otherwise on the
            model's present prediction.
        batch_id : str, int or date, optional
            Each channel takes a batch with this id only once, so a retried job changes nothing.

        Returns
        -------
        polars.DataFrame
            One row for each row of X, with `p_errors`, `p_features`, `log10_martingale_errors` and
            `log10_martingale_features` as far as they apply; null for a repeated `batch_id`. `alarm` is true from the
            first alarm on. In a shuffled batch only the p-values are in the order of X.
        """
        if y is None and self._reference is None:
            raise ValueError("Without y there is nothing to watch. Pass labels, or build the monitor with reference=.")
        if y is None and prediction is not None:
            raise ValueError("prediction needs y. Keep it, and pass it to update_labels with the labels.")
        channels = [name for name, given in [("errors", y), ("features", self._reference)] if given is not None]
        return self._update_channels(channels, X, y, prediction, batch_id)

    def update_labels(
        self, X: FeaturesLike, y: TargetLike, prediction: PredictionLike | None = None, batch_id: Hashable | None = None
    ) -> pl.DataFrame:
        """Give labels that arrived after their rows to the `errors` and `coverage` channels.

        Which labels arrive, and in which batch, must not depend on their values.

        Parameters
        ----------
        X : frame or array of shape (n, columns)
        y : array-like of shape (n,) or (n, targets)
        prediction : frame, optional
            As in `update`.
        batch_id : str, int or date, optional
            As in `update`. It may equal the id under which `update` took these rows without labels.

        Returns
        -------
        polars.DataFrame
            `p_errors`, `log10_martingale_errors` and `alarm`, as in `update`.
        """
        if y is None:
            raise ValueError("update_labels needs y. Rows without labels go to update.")
        return self._update_channels(["errors"], X, y, prediction, batch_id)

    def reset(self, channel: str | None = None) -> None:
        """Return to the initial history with new random numbers, and clear the alarms and the log.

        Incidents end without it. Each reset spends `false_alarm` again. For new reference rows, build a new monitor.

        Parameters
        ----------
        channel : {"errors", "features", "coverage"}, optional
            By default all channels.
        """
        if channel is not None and channel not in self.channels:
            raise ValueError(f"channel must be None or one of {self.channels}, got {channel!r}.")
        state, channels = self._state, self.channels
        if channel is not None:
            state, channels = self._follow_model(state), [channel]
        state = replace(state, seed=derive_seed(state.seed), stream_id=generate_id(), order_evidence={})
        self._state = self._create_channels(state.remove_channel_records(channels), channels)

    def get_status(self) -> MonitorStatus:
        """Return the present level and coverage. Unlike `alarm`, the status recovers.

        Returns
        -------
        MonitorStatus
            With the fields `level` ("ok", "drift" or "undercoverage"), `coverage`, `ci_low`, `ci_high` and `since`.
        """
        return reporting.compute_status(self._state)

    def _get_model_state(self) -> model_access.ModelState:
        if self.model is None:
            raise ValueError("Labels need a model. Leave y out, or build the monitor with a fitted conformal model.")
        return find_coverage_step(self.model).get_state()

    def _fit_reference(
        self, reference: FeaturesLike, ignore: list[ColumnKey], time: ColumnKey | None, seed: int
    ) -> Reference:
        rows = to_indexable(reference)
        if is_records(rows):
            rows = as_polars(rows)
        if sparse.issparse(rows) or len(get_shape(rows)) != 2:
            raise ValueError("reference must be a frame or a dense array with rows and columns.")
        frame = as_polars(rows)
        if len(frame) < MIN_REFERENCE_ROWS:
            raise ValueError(f"reference needs at least {MIN_REFERENCE_ROWS} rows, got {len(frame)}.")
        inputs = None if self.model is None else model_access.find_input_columns(self.model, rows, seed)
        return Reference(frame, ColumnLayout(frame, is_frame(rows), ignore, time, inputs), seed)

    def _create_settings(self, seed: int) -> DriftSettings:
        channel_count = (self.model is not None) + (self._reference is not None)
        period = 1 if RULES[self.rule] is None else RESTARTING_PERIOD
        log10_threshold = math.log10(channel_count * period) - math.log10(self.false_alarm)
        return DriftSettings(self.martingale, self.rule, log10_threshold, seed)

    def _create_coverage_channel(self, model_state: model_access.ModelState) -> CoverageChannel:
        return model_access.create_coverage_channel(model_state, self.by, self.tolerance, self.false_alarm)

    def _create_channels(self, state: MonitorState, channels: list[str]) -> MonitorState:
        if "features" in channels and self._reference is not None:
            state = replace(state, features=FeaturesChannel(self._reference, self._create_settings(state.seed + 1)))
        if "errors" in channels:
            model_state = self._get_model_state()
            state = replace(
                state,
                errors=model_access.create_errors_channel(model_state, self._create_settings(state.seed)),
                calibration_id=model_state.calibration_id,
                online_position=model_access.create_online_position(model_state),
            )
        if "coverage" in channels:
            state = replace(state, coverage=self._create_coverage_channel(self._get_model_state()))
        stream_ids = state.stream_ids | dict.fromkeys(channels, state.stream_id)
        return replace(state, stream_ids=stream_ids).extend_lineage()

    def _follow_model(self, state: MonitorState) -> MonitorState:
        """Return the state for the model's present calibration."""
        errors, coverage = state.errors, state.coverage
        if errors is None:
            return state
        model_state = self._get_model_state()
        if coverage is None:  # a migrated monitor, before its first labels
            errors = errors.copy_with_baseline(model_access.get_held_out_errors(model_state)[-1:])
            coverage = self._create_coverage_channel(model_state)
            state = replace(state, errors=errors, coverage=coverage)
        elif model_state.calibration_id == state.calibration_id:
            return state
        if model_state.calibration_id != state.calibration_id:
            errors, events = errors.restart(model_access.create_errors_channel(model_state, errors.settings))
            earlier_count = coverage.test.row_count
            coverage = coverage.recalibrate(self._create_coverage_channel(model_state))
            state = replace(state, errors=errors, coverage=coverage).record_events(events)
            if coverage.test.row_count != earlier_count:
                state = replace(state, stream_ids=state.stream_ids | {"coverage": generate_id()})
        position = model_access.create_online_position(model_state)
        return replace(state, calibration_id=model_state.calibration_id, online_position=position)

    def _update_channels(
        self,
        channels: list[str],
        X: FeaturesLike,
        y: TargetLike | None,
        prediction: PredictionLike | None,
        batch_id: Hashable | None,
    ) -> pl.DataFrame:
        if y is not None:
            X, y = split_target(X, y)
        X = to_indexable(X)
        if is_records(X):
            X = as_polars(X)
        labels = None if y is None else to_indexable(y)
        state = self._state
        new_channels = [name for name in channels if not state.has_batch(batch_id, name)]
        state, batch = self._read_batch(state, new_channels, X, labels, prediction)
        state, order = self._choose_order(state, new_channels, batch, X, labels)
        result = apply_batch(state, batch if order is None else batch.permute_rows(order))
        frame = reporting.build_update_frame(result, channels, batch.row_count, order)
        if new_channels and batch.row_count:
            self._state = result.state.record_batch(batch_id, new_channels).extend_lineage()
        return frame

    def _read_batch(
        self,
        state: MonitorState,
        channels: list[str],
        X: Features,
        y: Features | None,
        prediction: PredictionLike | None,
    ) -> tuple[MonitorState, Batch]:
        """Validate the batch and compute the inputs of `channels`."""
        batch = Batch(count_rows(X))
        if "features" in channels and self._reference is not None:
            batch = replace(batch, column_bins=self._reference.encode_batch(X))
        if "errors" in channels and y is not None:
            state, batch = self._read_labels(state, batch, X, y, prediction)
        if state.time_column.name is not None and channels and batch.row_count:
            time_column, times = state.time_column.extract_times(read_column(X, state.time_column.name, "time"))
            state, batch = replace(state, time_column=time_column), replace(batch, times=times)
        return state, batch

    def _read_labels(
        self, state: MonitorState, batch: Batch, X: Features, y: Features, prediction: PredictionLike | None
    ) -> tuple[MonitorState, Batch]:
        model_state = self._get_model_state()
        if batch.row_count == 0 and count_rows(y) == 0:  # most transformers and models raise on an empty batch
            return state, replace(batch, errors=np.empty((1, 0)), misses=np.empty((0, 1), dtype=bool))
        state = self._follow_model(state)
        model_input = X if self.model is None else transform_to_step(self.model, X)[1]
        segments = model_access.read_segments(model_state, X, self._by, is_model_input=model_input is X)
        if state.online_position is not None:
            serving_state, position = state.online_position.find_serving_state(model_state, batch.row_count)
            if serving_state is None and prediction is None:
                warn(
                    "The online model has received rows that the monitor has not. If they include this batch, its "
                    "present bounds are not those that were served. Pass prediction=, the served predict_frame result."
                )
            model_state = serving_state or model_state
            state = replace(state, online_position=position)
        stream_count = len(state.errors.test.histories) if state.errors else 1
        errors, misses = model_access.observe_labels(model_state, model_input, y, prediction, stream_count)
        return state, replace(batch, errors=errors, misses=misses, segments=segments)

    def _choose_order(
        self, state: MonitorState, channels: list[str], batch: Batch, X: Features, y: Features | None
    ) -> tuple[MonitorState, np.ndarray | None]:
        """Return the permutation with which to shuffle the batch, or None to keep its order."""
        if self.ordered is True or not channels or batch.row_count < 2:
            return state, None
        periods = None
        if self.ordered == "auto":
            tables = {"X": X} if y is None else {"X": X, "y": y}
            evidence = accumulate_order_evidence(state.order_evidence.get(channels[-1], {}), tables)
            state = replace(state, order_evidence=state.order_evidence | {channels[-1]: evidence})
            if not is_order_significant(evidence):
                return state, None
            if batch.times is not None:
                periods = state.time_column.floor_to_periods(batch.times)
        seed = [state.seed, state.drift_channels[channels[0]].row_count]
        return state, generate_permutation(batch.row_count, seed, periods)

    @property
    def channels(self) -> list[str]:
        """Those of "errors", "features" and "coverage" that this monitor has."""
        sources = {"errors": self.model, "features": self._reference, "coverage": self.model}
        return [name for name, source in sources.items() if source is not None]

    @property
    def by(self) -> list[str]:
        """The names of the segment columns."""
        return [str(key) for key in self._by]

    @property
    def time(self) -> ColumnKey | None:
        """The time column."""
        return self._state.time_column.name

    @property
    def stream_id(self) -> str:
        """Identifies this run of the monitor. It is new after `reset`."""
        return self._state.stream_id

    @property
    def stream_ids(self) -> dict[str, str]:
        """For each channel, an id that changes when its row count restarts."""
        return dict(self._state.stream_ids)

    @property
    def lineage(self) -> tuple[str, ...]:
        """Random ids of the last 1,000 states, oldest first. They tell a later state from a diverged copy."""
        return self._state.lineage

    @property
    def alarm(self) -> Alarm | None:
        """The first alarm on any channel. It stays until `reset`, and the monitor continues to measure."""
        return next(iter(self.alarms.values()), None)

    @property
    def alarms(self) -> dict[str, Alarm]:
        """The first alarm of each channel that has raised one, in order of occurrence."""
        state = self._state
        return {name: event.to_alarm(state.time_column) for name, event in state.first_alarms.items()}

    @property
    def alarm_log(self) -> pl.DataFrame:
        """The last 10,000 alarms and recoveries, oldest first.

        The columns are `channel`, `event` ("alarm" or "recovery"), `segment` and `target` (null for all), `index`,
        `time`, `change_point`, `change_time`, `log10_evidence`, `features` and `findings`.
        """
        state = self._state
        return build_alarm_log(state.events, state.time_column)

    @property
    def n_rows(self) -> dict[str, int]:
        """The number of rows that each channel has taken."""
        state = self._state
        counts = {name: channel.row_count for name, channel in state.drift_channels.items()}
        if self.model is not None:
            counts["coverage"] = state.coverage.test.row_count if state.coverage else 0
        return counts

    @property
    def log10_threshold(self) -> dict[str, float]:
        """The `log10_martingale` at which each channel raises an alarm."""
        thresholds = {name: channel.settings.log10_threshold for name, channel in self._state.drift_channels.items()}
        if self.model is not None:
            thresholds["coverage"] = self._get_coverage_channel().test.log10_threshold
        return thresholds

    @property
    def watched_columns(self) -> list[str]:
        """The columns that `features` watches. Those of an array are called x0, x1, ..."""
        return [] if self._reference is None else list(self._reference.layout.watched)

    @property
    def skipped_columns(self) -> dict[str, str]:
        """The other columns of the reference, each with the reason."""
        return {} if self._reference is None else dict(self._reference.layout.skipped)

    @property
    def target_coverage(self) -> float | None:
        """The coverage against which the `coverage` channel tests. None without a model."""
        return None if self.model is None else self._get_coverage_channel().test.coverage

    @property
    def coverage(self) -> float | None:
        """The fraction of all labels that the intervals or sets contained. None before the first label.

        Under risk control it is one less the controlled risk, such as the recall.
        """
        if self._state.coverage is not None and self._get_model_state().config.constraints is not None:
            row_count, loss_sum = self._state.coverage.history.sums.sum(axis=1)
            return float(1 - loss_sum / row_count) if row_count else None
        return self._get_latest_value(COVERAGE)

    @property
    def recent_coverage(self) -> float | None:
        """`coverage` over the last 500 labels."""
        return self._get_latest_value(RECENT_COVERAGE)

    @property
    def history(self) -> pl.DataFrame:
        """The path of each drift channel: at most 2,000 evenly spaced rows, the rows of its events and its latest row.

        The columns are `channel`, `row` (from 0, in that channel's stream), `log10_martingale`, `coverage`,
        `recent_coverage` (both null for `features`) and `time`.
        """
        return reporting.build_history(self._state)

    @property
    def coverage_history(self) -> pl.DataFrame:
        """Coverage for each day, or for each 100 labels without `time`. Beyond 1,000 periods, neighbours merge.

        The columns are `row` (the period's last label), `time` (its start), `row_count`, `coverage`, `ci_low` and
        `ci_high` (95%, for independent rows), `target`, `log10_martingale` and `in_alarm`.
        """
        state = self._state
        return reporting.build_coverage_history(state.coverage, state.time_column)

    @property
    def segment_coverage(self) -> pl.DataFrame:
        """The present coverage of each segment and target, worst first.

        The columns are `segment`, `target`, `row_count`, `coverage`, `ci_low`, `ci_high`, `log10_martingale` and
        `in_alarm`.
        """
        return reporting.build_segment_coverage(self._state.coverage)

    def _get_coverage_channel(self) -> CoverageChannel:
        return self._state.coverage or self._create_coverage_channel(self._get_model_state())

    def _get_latest_value(self, column: int) -> float | None:
        errors = self._state.errors
        if errors is None or not errors.row_count:
            return None
        value = float(errors.trace.latest[0, column])
        return None if math.isnan(value) else value

    def _repr_html_(self) -> str:
        return render_monitor_html(self)

    def __repr__(self) -> str:
        parts = [f"{name}: {count:,} rows" for name, count in self.n_rows.items()]
        if self.watched_columns:
            parts.append(f"watching {format_names(self.watched_columns)}")
        if self.skipped_columns:
            parts.append(f"not watching {format_names(list(self.skipped_columns))}")
        parts.append(f"status {self.get_status().level}")
        alarm = self.alarm
        parts.append("no alarm" if alarm is None else f"alarm on {alarm.channel} at row {alarm.index:,}")
        return f"<ExchangeabilityMonitor {'; '.join(parts)}>"
