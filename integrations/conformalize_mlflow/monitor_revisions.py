"""The record that a run keeps of its monitor, and the protocol that replaces it without losing a concurrent write.

mlflow has no compare-and-swap for tags, so writers never share a key. Each writes its revision to a tag of its own,
and then reads the others. Of two concurrent writers at least one sees the other, and deletes its own tag.
"""

import json
import random
import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from http import HTTPStatus
from typing import Self

import mlflow
from mlflow.exceptions import MlflowException

from conformalize import ExchangeabilityMonitor
from conformalize_mlflow.runs import get_run_data, log_values

_TAG_PREFIX = "conformalize.monitor.revision."
_VERSION_1_TAG = "conformalize.monitor"
_MAX_COMMIT_ATTEMPTS = 5
_MAX_BACKOFF_SECONDS = 0.5


@dataclass(frozen=True)
class Revision:
    """What one call of `log_monitor` wrote. The default instance represents a run without a monitor."""

    tag: str = ""
    number: int = 0
    is_confirmed: bool = False
    monitor_id: str | None = None
    state_id: str | None = None  # the last entry of the monitor's `lineage`
    stream_ids: dict[str, str] = field(default_factory=dict)
    stream_count: int = 0
    row_counts: dict[str, int] = field(default_factory=dict)
    step_offsets: dict[str, int] = field(default_factory=dict)  # each channel's metric step is its row plus this
    status_tags: dict[str, str] = field(default_factory=dict)
    state_file: str | None = None  # the last uploaded state, which may be that of an earlier revision

    def build_successor(self, monitor: ExchangeabilityMonitor, status_tags: dict[str, str]) -> Self:
        step_offsets = dict(self.step_offsets)
        has_restarted = self.monitor_id is None
        for channel, row_count in self.row_counts.items():
            # After a reset, or after resuming from an earlier state, steps continue from the last logged one.
            if monitor.stream_ids[channel] != self.stream_ids[channel] or monitor.n_rows[channel] < row_count:
                step_offsets[channel] = step_offsets.get(channel, 0) + row_count
                has_restarted = True
        return replace(
            self,
            tag=_TAG_PREFIX + uuid.uuid4().hex,
            number=self.number + 1,
            is_confirmed=False,
            monitor_id=monitor.monitor_id,
            state_id=monitor.lineage[-1],
            stream_ids=monitor.stream_ids,
            stream_count=self.stream_count + has_restarted,
            row_counts=monitor.n_rows,
            step_offsets=step_offsets,
            status_tags=status_tags,
        )


def read_latest_revision(run_id: str) -> Revision:
    return _select_latest(_read_revisions(run_id))


def commit_revision(run_id: str, parent: Revision, revision: Revision) -> None:
    """Make `revision` the run's latest, or raise ValueError if another job has replaced `parent`."""
    for _ in range(_MAX_COMMIT_ATTEMPTS):
        log_values(run_id, tags=_format_tag(revision))
        other_revisions = [other for other in _read_revisions(run_id) if other.tag != revision.tag]
        if _select_latest(other_revisions).tag == parent.tag:
            log_values(run_id, tags=_format_tag(replace(revision, is_confirmed=True)))
            for other in other_revisions:
                _delete_tag(run_id, other.tag)
            return
        _delete_tag(run_id, revision.tag)
        # If both writers saw each other, both have deleted their tags, and the first to retry succeeds.
        time.sleep(random.SystemRandom().uniform(0, _MAX_BACKOFF_SECONDS))
        if read_latest_revision(run_id).tag != parent.tag:
            break
    raise build_conflict_error(run_id)


def build_conflict_error(run_id: str) -> ValueError:
    return ValueError(
        f"Run {run_id} holds a later state of this monitor, which another job logged. Nothing was overwritten. Call "
        "load_monitor(run_id), and repeat the updates that were not logged."
    )


def _read_revisions(run_id: str) -> list[Revision]:
    tags = get_run_data(run_id).tags
    revisions = [Revision(**json.loads(value)) for name, value in tags.items() if name.startswith(_TAG_PREFIX)]
    if _VERSION_1_TAG in tags:
        revisions.append(_parse_version_1_tags(tags))
    return revisions


def _select_latest(revisions: list[Revision]) -> Revision:
    # An unconfirmed revision counts, because its state is complete and its writer may have crashed.
    return max(
        revisions, key=lambda revision: (revision.number, revision.is_confirmed, revision.tag), default=Revision()
    )


def _format_tag(revision: Revision) -> dict[str, str]:
    return {revision.tag: json.dumps(asdict(revision))}


def _delete_tag(run_id: str, name: str) -> None:
    try:
        mlflow.MlflowClient().delete_tag(run_id, name)
    except MlflowException as error:
        # A concurrent writer may have deleted the tag.
        if error.get_http_status_code() != HTTPStatus.NOT_FOUND:  # type: ignore[no-untyped-call]
            raise


def _parse_version_1_tags(tags: Mapping[str, str]) -> Revision:
    record = json.loads(tags[_VERSION_1_TAG])
    stream_id = record["streams"][-1]
    return Revision(
        tag=_VERSION_1_TAG,
        is_confirmed=True,
        monitor_id=stream_id,
        state_id=stream_id,
        stream_ids=dict.fromkeys(record["n_rows"], stream_id),
        stream_count=record["n_streams"],
        row_counts=record["n_rows"],
        step_offsets=record["first_steps"],
        state_file=record["state"],
    )
