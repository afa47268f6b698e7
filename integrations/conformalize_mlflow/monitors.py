"""Logging a monitor batch by batch, and resuming it from its run."""

import logging
import posixpath
import tempfile
import uuid
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from weakref import WeakKeyDictionary

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from conformalize import ConformalWarning, ExchangeabilityMonitor, UnstorableError, load, save
from conformalize_mlflow.flavor import TrustedTypes
from conformalize_mlflow.monitor_reports import ALARM_TAG, ARTIFACT_DIRECTORY, build_status_tags, log_reports
from conformalize_mlflow.monitor_revisions import Revision, build_conflict_error, commit_revision, read_latest_revision
from conformalize_mlflow.runs import start_child_run, use_run

_STATE_DIRECTORY = "states"
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Binding:
    """The run that a monitor object was last logged to or loaded from."""

    run_id: str
    # The revisions that the object may succeed: two after a write whose outcome is unknown.
    revision_tags: set[str] = field(default_factory=set)


_bindings: WeakKeyDictionary[ExchangeabilityMonitor, _Binding] = WeakKeyDictionary()


def log_monitor(monitor: ExchangeabilityMonitor, *, run_id: str | None = None, save_state: bool = True) -> str | None:
    """Log what a monitor has processed since the last call. Call it after each batch.

    The run gets the tags `conformalize.status`, `conformalize.coverage_alarm` and `conformalize.alarm`, the metrics of
    `get_status()` and `history` with the row number as the step, and `alarm_log` as `monitor/alarm_log.json`. A call
    adds at most about 400 points to a metric. After `reset`, the steps continue.

    If the store is unavailable or rate-limited, this warns and returns None, and the next call logs what is missing.

    Parameters
    ----------
    monitor : ExchangeabilityMonitor
    run_id : str, optional
        By default the run that the monitor was last logged to or loaded from, or else the active run, or else a new
        one. If the active run holds another monitor, a child run is used.
    save_state : bool
        Whether to upload the monitor, with its model, for `load_monitor`. If not, the last uploaded state is kept.

    Returns
    -------
    str or None
        The id of the run.

    Raises
    ------
    ValueError
        If the run holds another monitor, or a state that another job logged after this one was loaded.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> monitor = ExchangeabilityMonitor(reference=rng.normal(size=(500, 2)), random_state=0)
    >>> _ = monitor.update(rng.normal(size=(100, 2)) + 2)
    >>> mlflow.get_run(log_monitor(monitor)).data.tags["conformalize.status"]
    'drift'
    """
    if not isinstance(monitor, ExchangeabilityMonitor):
        raise TypeError(f"monitor must be an ExchangeabilityMonitor, got {type(monitor).__name__}.")
    if run_id is None and monitor in _bindings:
        run_id = _bindings[monitor].run_id
    try:
        with ExitStack() as stack:
            if run_id is None:
                run_id = stack.enter_context(use_run())
                if read_latest_revision(run_id).monitor_id not in (None, monitor.monitor_id):
                    run_id = stack.enter_context(start_child_run(run_id, "monitor"))
                _bindings[monitor] = _Binding(run_id)
            _log_revision(run_id, monitor, save_state)
    except Exception as error:
        if not _is_transient(error):
            raise
        message = f"Logging the monitor to mlflow failed, and the next call will catch up: {error}"
        warnings.warn(message, ConformalWarning, stacklevel=2)
        return None
    return run_id


def _is_transient(error: Exception) -> bool:
    if isinstance(error, MlflowException):
        status: int = error.get_http_status_code()  # type: ignore[no-untyped-call]
        return status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    # Each database driver and artifact store has its own exception types, so only programming errors are listed.
    return not isinstance(error, TypeError | ValueError | LookupError | AttributeError | ImportError)


def _log_revision(run_id: str, monitor: ExchangeabilityMonitor, save_state: bool) -> None:
    parent = read_latest_revision(run_id)
    _require_successor(run_id, monitor, parent)
    revision = parent.build_successor(monitor, build_status_tags(monitor))
    _bindings[monitor] = _Binding(run_id, {parent.tag, revision.tag})
    upload_error = None
    if save_state:
        try:
            revision = replace(revision, state_file=_upload_state(run_id, monitor, revision.number))
        except Exception as error:  # raised below, so that an alarm is still logged
            upload_error = error
    commit_revision(run_id, parent, revision)
    _bindings[monitor] = _Binding(run_id, {revision.tag})
    log_reports(run_id, monitor, revision)
    if isinstance(upload_error, UnstorableError):
        raise UnstorableError(f"{upload_error} The metrics were logged. To log only those, pass save_state=False.")
    if upload_error is not None:
        raise upload_error
    if save_state:
        _delete_obsolete_states(run_id, parent, revision)


def _require_successor(run_id: str, monitor: ExchangeabilityMonitor, parent: Revision) -> None:
    """Raise ValueError if logging `monitor` would discard what `parent` recorded."""
    if parent.monitor_id is None:
        return
    if parent.monitor_id != monitor.monitor_id:
        raise ValueError(f"Run {run_id} holds another monitor. Give each monitor its own run.")
    binding = _bindings.get(monitor)
    has_same_streams = parent.stream_ids.items() <= monitor.stream_ids.items()
    if binding is not None and binding.run_id == run_id and binding.revision_tags:
        is_successor = parent.tag in binding.revision_tags
    else:  # a copy, or a monitor that was loaded from a local file
        has_fewer_rows = any(monitor.n_rows[channel] < count for channel, count in parent.row_counts.items())
        is_successor = parent.state_id in monitor.lineage and not (has_same_streams and has_fewer_rows)
    if not is_successor:
        raise build_conflict_error(run_id)
    lacks_logged_rows = has_same_streams and parent.state_id not in monitor.lineage
    if lacks_logged_rows and monitor.alarm is None and parent.status_tags.get(ALARM_TAG) == "true":
        raise ValueError(
            f"Run {run_id} holds an alarm from rows that were logged without the monitor's state. Repeat those "
            "updates, or call monitor.reset() to clear the alarm."
        )


def _upload_state(run_id: str, monitor: ExchangeabilityMonitor, revision_number: int) -> str:
    # An upload is not atomic, so each gets a new name, which a revision references only once the upload is complete.
    name = f"{revision_number}_{uuid.uuid4().hex}.conformalize"
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, name)
        save(monitor, file)
        mlflow.MlflowClient().log_artifact(run_id, str(file), f"{ARTIFACT_DIRECTORY}/{_STATE_DIRECTORY}")
    return f"{_STATE_DIRECTORY}/{name}"


def _delete_obsolete_states(run_id: str, parent: Revision, revision: Revision) -> None:
    """Keep the new state, and the previous one, which another job may be downloading."""
    try:
        repository = get_artifact_repository(mlflow.get_run(run_id).info.artifact_uri)
        for file in repository.list_artifacts(f"{ARTIFACT_DIRECTORY}/{_STATE_DIRECTORY}"):
            number = int(posixpath.basename(file.path).partition("_")[0])
            if number < revision.number and file.path != f"{ARTIFACT_DIRECTORY}/{parent.state_file}":
                repository.delete_artifacts(file.path)  # type: ignore[no-untyped-call]
    except Exception as error:  # some artifact stores do not permit deletion, which costs only storage
        _logger.info("Obsolete monitor states of run %s were not deleted: %s", run_id, error)


def load_monitor(run_id: str, trusted: TrustedTypes | None = None) -> ExchangeabilityMonitor:
    """Load the last state that `log_monitor` uploaded to a run. It warns if rows were logged after that state.

    Parameters
    ----------
    run_id : str
    trusted : list, optional
        As in `conformalize.load`.

    Returns
    -------
    ExchangeabilityMonitor

    Examples
    --------
    >>> import numpy as np
    >>> monitor = ExchangeabilityMonitor(reference=np.random.default_rng(0).normal(size=(500, 2)))
    >>> _ = monitor.update(np.zeros((3, 2)))
    >>> load_monitor(log_monitor(monitor)).n_rows
    {'features': 3}
    """
    revision = read_latest_revision(run_id)
    if revision.state_file is None:
        raise ValueError(f"Run {run_id} holds no monitor's state. log_monitor stores one, unless save_state is False.")
    with tempfile.TemporaryDirectory() as directory:
        artifact_path = f"{ARTIFACT_DIRECTORY}/{revision.state_file}"
        file = mlflow.MlflowClient().download_artifacts(run_id, artifact_path, directory)
        monitor: ExchangeabilityMonitor = load(file, trusted)
    if monitor.lineage[-1] != revision.state_id:
        message = (
            f"Run {run_id} has metrics for the row counts {revision.row_counts}, but its last uploaded state has "
            f"{monitor.n_rows}. The later calls of log_monitor had save_state=False, or their uploads failed."
        )
        warnings.warn(message, ConformalWarning, stacklevel=2)
    _bindings[monitor] = _Binding(run_id, {revision.tag})
    return monitor
