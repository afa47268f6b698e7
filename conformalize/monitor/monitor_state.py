"""The monitor's whole mutable state as one immutable value, which an update replaces in one assignment."""

import secrets
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from conformalize.data.persistence import storable
from conformalize.data.vocabulary import hash_texts
from conformalize.monitor.coverage_channel import CoverageChannel
from conformalize.monitor.drift_channel import DriftChannel
from conformalize.monitor.errors_channel import ErrorsChannel
from conformalize.monitor.events import Event
from conformalize.monitor.features_channel import FeaturesChannel
from conformalize.monitor.model_access import OnlinePosition
from conformalize.monitor.timestamps import TimeColumn

MAX_EVENTS = 10_000
MAX_BATCH_HASHES = 100_000
MAX_LINEAGE_LENGTH = 1_000


def generate_id() -> str:
    return uuid.uuid4().hex


def hash_batch_id(batch_id: object, channel: str) -> np.uint64:
    """Hash the id's text, so that a date and its ISO string are equal. Each channel takes a batch once."""
    return np.uint64(hash_texts([f"{channel}:{batch_id}"])[0])


@storable(
    "monitor_state",
    "seed stream_id stream_ids time_column errors features coverage calibration_id online_position events "
    "first_alarms batch_hashes order_evidence lineage",
)
@dataclass(frozen=True, eq=False)
class MonitorState:
    """`first_alarms` is in order of occurrence. `order_evidence` has one entry for rows and one for late labels."""

    seed: int
    stream_id: str
    time_column: TimeColumn
    stream_ids: dict[str, str] = field(default_factory=dict)
    errors: ErrorsChannel | None = None
    features: FeaturesChannel | None = None
    coverage: CoverageChannel | None = None
    calibration_id: str | None = None
    online_position: OnlinePosition | None = None
    events: tuple[Event, ...] = ()
    first_alarms: dict[str, Event] = field(default_factory=dict)
    batch_hashes: dict[str, np.ndarray] = field(default_factory=dict)
    order_evidence: dict[str, dict[str, float]] = field(default_factory=dict)
    lineage: tuple[str, ...] = ()

    @property
    def drift_channels(self) -> dict[str, DriftChannel]:
        return {channel.name: channel for channel in (self.errors, self.features) if channel is not None}

    def has_batch(self, batch_id: object, channel: str) -> bool:
        if batch_id is None or channel not in self.batch_hashes:
            return False
        return bool((self.batch_hashes[channel] == hash_batch_id(batch_id, channel)).any())

    def record_batch(self, batch_id: object, channels: Sequence[str]) -> MonitorState:
        if batch_id is None:
            return self
        hashes = dict(self.batch_hashes)
        for channel in channels:
            earlier = hashes.get(channel, np.empty(0, np.uint64))
            hashes[channel] = np.append(earlier[1 - MAX_BATCH_HASHES :], hash_batch_id(batch_id, channel))
        return replace(self, batch_hashes=hashes)

    def record_events(self, events: Sequence[Event]) -> MonitorState:
        if not events:
            return self
        first_alarms = dict(self.first_alarms)
        for event in events:
            if event.event == "alarm":
                first_alarms.setdefault(event.channel, event)
        return replace(self, events=(*self.events, *events)[-MAX_EVENTS:], first_alarms=first_alarms)

    def remove_channel_records(self, channels: Sequence[str]) -> MonitorState:
        return replace(
            self,
            events=tuple(event for event in self.events if event.channel not in channels),
            first_alarms={name: alarm for name, alarm in self.first_alarms.items() if name not in channels},
            batch_hashes={name: hashes for name, hashes in self.batch_hashes.items() if name not in channels},
        )

    def extend_lineage(self) -> MonitorState:
        return replace(self, lineage=(*self.lineage[1 - MAX_LINEAGE_LENGTH :], secrets.token_hex(8)))
