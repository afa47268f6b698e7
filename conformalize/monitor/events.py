"""Alarms, recoveries and the monitor's status."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from conformalize.data.persistence import storable
from conformalize.monitor.timestamps import TimeColumn, Timestamp

REMEDIES = {
    "errors": "Check the labels and inputs from that row on; if the change is real, recalibrate or retrain on newer "
    "rows.",
    "features": "Check where those inputs come from; if the change is real, coverage is no longer guaranteed until the "
    "model is recalibrated or retrained on newer rows.",
    "coverage": "Do not rely on these intervals or sets until the inputs are repaired or the model is recalibrated.",
}
LOG_SCHEMA = {
    "channel": pl.String(),
    "event": pl.String(),
    "segment": pl.String(),
    "target": pl.String(),
    "index": pl.Int64(),
    "time": pl.Float64(),
    "change_point": pl.Int64(),
    "change_time": pl.Float64(),
    "log10_evidence": pl.Float64(),
    "features": pl.List(pl.String),
    "findings": pl.String(),
}


@storable("alarm", "index channel change_point log10_evidence features findings time segment target")
@dataclass(frozen=True)
class Alarm:
    """The row at which a channel's evidence reached its threshold.

    Attributes
    ----------
    index : int
        The row that raised the alarm, from 0, in that channel's stream.
    channel : str
        "errors", "features" or "coverage".
    change_point : int
        An estimate of the first changed row, in the same stream.
    log10_evidence : float
        The channel's `log10_martingale` at `index`.
    features : list of str
        At most 10 columns that changed, by decreasing evidence. Empty except for "features".
    findings : str
        A description of the rows from `change_point` to `index`. Only the alarm has a guarantee: the description, the
        change point and the columns are estimates.
    time : date, datetime, number or None
        The value of the monitor's `time` column at `index`.
    segment, target : str or None
        The affected segment and target. None means all of them.

    Examples
    --------
    >>> print(Alarm(1230, "features", 1203, 2.4, ["age"], "'age' is higher"))  # doctest: +ELLIPSIS
    Alarm on features at row 1,230 (evidence 10^2.4): since about row 1,203, 'age' is higher. Check where ...
    """

    index: int
    channel: str
    change_point: int
    log10_evidence: float
    features: list[str] = field(default_factory=list)
    findings: str = "the data have changed"
    time: Timestamp | None = None
    segment: str | None = None
    target: str | None = None

    def __str__(self) -> str:
        time = "" if self.time is None else f", time {self.time}"
        return (
            f"Alarm on {self.channel} at row {self.index:,}{time} (evidence 10^{self.log10_evidence:.1f}): since about "
            f"row {self.change_point:,}, {self.findings}. {REMEDIES[self.channel]}"
        )


@dataclass(frozen=True)
class MonitorStatus:
    """The present state of a monitored stream.

    Attributes
    ----------
    level : {"ok", "drift", "undercoverage"}
        "undercoverage" while the `coverage` channel has an open incident, else "drift" while another channel has one.
    coverage, ci_low, ci_high : float or None
        The coverage of about the last 500 labels, and its 95% confidence interval. None before the first label.
    since : date, datetime, number or None
        The estimated start of the open incident, or the last recovery if the level is "ok". It is a value of the
        `time` column, or a row index if the monitor has none. None before the first alarm.

    Examples
    --------
    >>> MonitorStatus("ok", 0.9, 0.87, 0.92, None).level
    'ok'
    """

    level: Literal["ok", "drift", "undercoverage"]
    coverage: float | None
    ci_low: float | None
    ci_high: float | None
    since: Timestamp | None


@storable(
    "monitor_event", "channel event segment target index time change_point change_time log10_evidence features findings"
)
@dataclass(frozen=True, kw_only=True)
class Event:
    """One row of the alarm log. Times are as `TimeColumn.extract_times` returns them."""

    channel: str
    event: Literal["alarm", "recovery"]
    segment: str | None = None
    target: str | None = None
    index: int
    time: float | None = None
    change_point: int
    change_time: float | None = None
    log10_evidence: float
    features: list[str] = field(default_factory=list)
    findings: str

    def to_alarm(self, time_column: TimeColumn) -> Alarm:
        return Alarm(
            self.index,
            self.channel,
            self.change_point,
            self.log10_evidence,
            list(self.features),
            self.findings,
            time_column.decode_time(self.time),
            self.segment,
            self.target,
        )


def build_alarm_log(events: Sequence[Event], time_column: TimeColumn) -> pl.DataFrame:
    log = pl.DataFrame({name: [getattr(event, name) for event in events] for name in LOG_SCHEMA}, LOG_SCHEMA)
    return log.with_columns(time_column.decode_times(log[name]) for name in ("time", "change_time"))
