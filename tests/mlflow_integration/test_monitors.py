import copy
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import mlflow
import numpy as np
import polars as pl
import pytest
from conformalize_mlflow import load_monitor, log_monitor
from mlflow.exceptions import MlflowException
from sklearn.linear_model import Ridge

from conformalize import (
    ConformalWarning,
    ExchangeabilityMonitor,
    UnstorableError,
    conformal_model,
    emp_coverage,
    from_function,
    load,
    save,
)
from tests.mlflow_integration.queries import get_metric_history, list_runs, read_artifact
from tests.mlflow_integration.servers import start_failing_server, start_mlflow_server
from tests.storage.stored_objects import FILES_DIRECTORY
from tests.synthetic import convert_to_container, make_regression_data

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
X, Y = make_regression_data(400)
NEW_X, NEW_Y = make_regression_data(300, seed=1)
RIDGE = conformal_model(Ridge(), random_state=0).fit(X, Y)


@pytest.fixture
def skip_figures(monkeypatch):
    """Drawing takes longer than the rest of a test."""
    monkeypatch.setattr("conformalize_mlflow.monitor_reports.log_figure", lambda *arguments: None)


def build_monitor():
    return ExchangeabilityMonitor(RIDGE, X, random_state=0)


def update_monitor(monitor, start, stop, shift=0):
    monitor.update(NEW_X[start:stop], NEW_Y[start:stop] + shift, batch_id=f"{start}:{stop}")
    return monitor


def get_tags(run_id):
    return mlflow.get_run(run_id).data.tags


def get_steps(run_id, name="log10_martingale_errors"):
    return [step for step, _ in get_metric_history(run_id, name)]


def read_alarm_log(run_id):
    table = json.loads(read_artifact(run_id, "monitor/alarm_log.json"))
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def test_log_monitor_batches_log_each_step_once_and_the_alarm():
    monitor, (rows, y) = build_monitor(), make_regression_data(6000, seed=1)
    y[5900:] += 9
    run_id = log_monitor(monitor)
    outputs = []
    for start, end in [(0, 50), (50, 50), (50, 5900), (5900, 6000)]:
        assert mlflow.get_run(run_id).data.tags["conformalize.alarm"] == "false"
        outputs.append(monitor.update(rows[start:end], y[start:end]))
        assert log_monitor(monitor) == run_id
    steps, values = zip(*get_metric_history(run_id, "log10_martingale_errors"), strict=True)
    assert len(set(steps)) == len(steps) < 600
    assert {0, 49, monitor.alarm.index, 5999} <= set(steps)
    assert list(values) == pl.concat(outputs)["log10_martingale_errors"].gather(steps).to_list()
    assert get_metric_history(run_id, "coverage")[-1] == (5999, pytest.approx(emp_coverage(RIDGE, rows, y)))
    assert mlflow.get_run(run_id).data.tags["conformalize.alarm"] == "true"
    assert json.loads(read_artifact(run_id, "monitor/alarm.json"))["index"] == monitor.alarm.index
    assert read_artifact(run_id, "monitor/alarm.png").startswith(b"\x89PNG")

    stale = load_monitor(run_id)
    monitor.reset()
    monitor.update(rows[:10], y[:10])
    log_monitor(monitor)
    assert [step for step, _ in get_metric_history(run_id, "coverage")[-11:]] == list(range(5999, 6010))
    assert mlflow.get_run(run_id).data.tags["conformalize.alarm"] == "false"
    with pytest.raises(ValueError, match="later state"):
        log_monitor(stale)
    with pytest.raises(MlflowException, match="not found"):
        log_monitor(monitor, run_id="0" * 32)


def test_log_monitor_unstorable_state_still_logs_alarm():
    monitor = ExchangeabilityMonitor(conformal_model(from_function(lambda rows: rows[:, 0])).fit(X, Y))
    monitor.update(X, Y + 50)
    with pytest.raises(UnstorableError, match="save_state=False"):
        log_monitor(monitor)
    assert list_runs()[0].data.tags["conformalize.alarm"] == "true"
    with pytest.raises(ValueError, match="no monitor's state"):
        load_monitor(log_monitor(monitor, save_state=False))


DAILY_JOB_SCRIPT = """
import sys, numpy as np, conformalize_mlflow
monitor = conformalize_mlflow.load_monitor(sys.argv[1])
monitor.update(**np.load("batch.npz"))
assert conformalize_mlflow.log_monitor(monitor) == sys.argv[1]
"""


def test_log_monitor_new_process_and_server_outage_lose_no_rows(store_directory, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    store, (rows, y) = mlflow.get_tracking_uri(), make_regression_data(300, seed=1)
    monitor, expected = build_monitor(), build_monitor().update(rows, y)["log10_martingale_errors"].to_list()
    with start_mlflow_server(store_directory, "server", "--backend-store-uri", store) as wait_for_url:
        mlflow.set_tracking_uri(wait_for_url())
        monitor.update(rows[:100], y[:100])
        run_id = log_monitor(monitor)
        np.savez("batch.npz", X=rows[100:200], y=y[100:200])
        subprocess.run(
            [sys.executable, "-c", DAILY_JOB_SCRIPT, run_id],
            env=os.environ | {"MLFLOW_TRACKING_URI": wait_for_url()},
            check=True,
        )
        monitor = load_monitor(run_id)
    monitor.update(rows[200:250], y[200:250])
    with pytest.warns(ConformalWarning, match="catch up"):
        assert log_monitor(monitor) is None
    mlflow.set_tracking_uri(store)
    monitor.update(rows[250:], y[250:])
    log_monitor(monitor)
    assert get_metric_history(run_id, "log10_martingale_errors") == list(enumerate(expected))


@pytest.mark.usefixtures("skip_figures")
def test_log_monitor_incident_sets_and_clears_coverage_alarm():
    def generate_batch(row_count, day):
        rows, y = make_regression_data(row_count, seed=day)
        return convert_to_container(rows, "polars").with_columns(day=date(2026, 1, day)), y

    model = conformal_model(Ridge(), random_state=0).fit(convert_to_container(X, "polars"), Y)
    monitor, coverage_alarms = ExchangeabilityMonitor(model, time="day", random_state=0), []
    for day, (row_count, shift) in enumerate([(200, 0), (100, 9), (3000, 0), (100, 9)], start=1):
        rows, y = generate_batch(row_count, day)
        monitor.update(rows, y + shift)
        run_id = log_monitor(monitor, save_state=False)
        run_data, status = mlflow.get_run(run_id).data, monitor.get_status()
        coverage_alarms.append(run_data.tags["conformalize.coverage_alarm"])
        assert run_data.tags["conformalize.status"] == status.level
        assert run_data.metrics["status_level"] == ["ok", "drift", "undercoverage"].index(status.level)
        for name in ("coverage", "ci_low", "ci_high"):
            assert run_data.metrics[f"status_{name}"] == getattr(status, name)
    assert coverage_alarms == ["false", "true", "false", "true"]
    assert get_steps(run_id, "status_coverage") == [199, 299, 3299, 3399]

    expected = monitor.alarm_log.select("channel", "event", "index", pl.col("time").cast(pl.String)).rows()
    monitor.reset()
    rows, y = generate_batch(100, 5)
    monitor.update(rows, y + 9)
    log_monitor(monitor, save_state=False)
    log_monitor(monitor, save_state=False)
    expected += monitor.alarm_log.select(
        "channel", "event", pl.col("index") + 3400, pl.col("time").cast(pl.String)
    ).rows()
    events = read_alarm_log(run_id)
    assert [(event["channel"], event["event"], event["step"], event["time"]) for event in events] == expected
    coverage_events = [event["event"] for event in events if event["channel"] == "coverage"]
    assert coverage_events == ["alarm", "recovery", "alarm", "alarm"]
    assert len(mlflow.load_table("monitor/alarm_log.json", [run_id])) == len(expected)


def test_log_monitor_channel_reset_offsets_only_that_channel():
    monitor = update_monitor(build_monitor(), 0, 20)
    log_monitor(monitor, save_state=False)
    monitor.reset("features")
    run_id = log_monitor(update_monitor(monitor, 20, 50), save_state=False)
    assert get_steps(run_id) == get_steps(run_id, "log10_martingale_features") == list(range(50))


def test_log_monitor_other_active_run_is_not_used():
    run_id = log_monitor(build_monitor())
    with mlflow.start_run() as other_run:
        assert log_monitor(update_monitor(load_monitor(run_id), 0, 50)) == run_id
    assert not mlflow.get_run(other_run.info.run_id).data.metrics
    assert load_monitor(run_id).n_rows["errors"] == 50


def test_log_monitor_second_monitor_gets_child_run_or_raises():
    monitors = [update_monitor(build_monitor(), 0, row_count) for row_count in (10, 20)]
    with mlflow.start_run():
        run_ids = [log_monitor(monitor) for monitor in monitors * 2]
    assert run_ids[:2] == run_ids[2:]
    assert get_tags(run_ids[1])["mlflow.parentRunId"] == run_ids[0]
    with pytest.raises(ValueError, match="another monitor"):
        log_monitor(monitors[1], run_id=run_ids[0])
    assert [load_monitor(run_id).n_rows["errors"] for run_id in run_ids[:2]] == [10, 20]


@pytest.mark.usefixtures("skip_figures")
def test_log_monitor_overlapping_job_raises_and_keeps_alarm():
    run_id = log_monitor(build_monitor())
    first, second = load_monitor(run_id), load_monitor(run_id)
    log_monitor(update_monitor(first, 0, 100, shift=9))
    update_monitor(second, 100, 300)
    for stale_monitor in (second, copy.deepcopy(second)):
        with pytest.raises(ValueError, match="later state"):
            log_monitor(stale_monitor, run_id=run_id)
    assert get_tags(run_id)["conformalize.alarm"] == "true"
    assert load_monitor(run_id).alarm == first.alarm


def test_log_monitor_simultaneous_commits_accept_exactly_one(monkeypatch):
    run_id = log_monitor(build_monitor())
    monitors = [update_monitor(load_monitor(run_id), 0, row_count) for row_count in (10, 20)]
    log_batch, barrier, synchronized_threads = mlflow.MlflowClient.log_batch, threading.Barrier(2, timeout=60), set()

    def log_batch_in_lockstep(*arguments, **options):
        """Both jobs read the run before either writes, and both write before either reads again."""
        if threading.get_ident() in synchronized_threads:
            return log_batch(*arguments, **options)
        synchronized_threads.add(threading.get_ident())
        barrier.wait()
        log_batch(*arguments, **options)
        barrier.wait()

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", log_batch_in_lockstep)
    with ThreadPoolExecutor(2) as pool:
        errors = [future.exception() for future in [pool.submit(log_monitor, monitor) for monitor in monitors]]
    accepted_monitor = monitors[errors.index(None)]
    assert [isinstance(error, ValueError) for error in errors].count(True) == 1
    assert load_monitor(run_id).lineage == accepted_monitor.lineage
    assert get_steps(run_id) == list(range(accepted_monitor.n_rows["errors"]))


@pytest.mark.usefixtures("skip_figures")
def test_log_monitor_slow_job_does_not_overwrite_tags_of_successor(monkeypatch):
    run_id = log_monitor(build_monitor())
    log_batch = mlflow.MlflowClient.log_batch

    def run_successor_before_status_tags(client, run_id, metrics, params, tags, **options):
        if any(tag.key == "conformalize.alarm" for tag in tags):
            monkeypatch.setattr(mlflow.MlflowClient, "log_batch", log_batch)
            log_monitor(update_monitor(load_monitor(run_id), 10, 110, shift=9))
        log_batch(client, run_id, metrics, params, tags, **options)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", run_successor_before_status_tags)
    log_monitor(update_monitor(load_monitor(run_id), 0, 10))
    assert get_tags(run_id)["conformalize.coverage_alarm"] == "true"
    assert load_monitor(run_id).n_rows["errors"] == 110


def test_log_monitor_retried_job_counts_batch_once_and_keeps_two_states():
    run_id = log_monitor(build_monitor())
    for _ in range(3):
        log_monitor(update_monitor(load_monitor(run_id), 0, 50))
    assert load_monitor(run_id).n_rows["errors"] == 50
    assert get_steps(run_id) == list(range(50))
    assert get_steps(run_id, "status_coverage") == [49]
    assert len(mlflow.MlflowClient().list_artifacts(run_id, "monitor/states")) == 2
    assert sum(name.startswith("conformalize.monitor") for name in get_tags(run_id)) == 1


def test_log_monitor_state_in_local_file_continues_run(tmp_path):
    monitor, file = build_monitor(), tmp_path / "monitor.conformalize"
    save(monitor, file)
    run_id = log_monitor(monitor, save_state=False)
    for start in (0, 10):
        monitor = update_monitor(load(file), start, start + 10)
        save(monitor, file)
        log_monitor(monitor, run_id=run_id, save_state=False)
    assert get_steps(run_id) == list(range(20))


@pytest.mark.usefixtures("skip_figures")
def test_log_monitor_without_state_keeps_last_state_and_alarm():
    monitor = update_monitor(build_monitor(), 0, 50)
    run_id = log_monitor(monitor)
    log_monitor(update_monitor(monitor, 50, 150, shift=9), save_state=False)
    with pytest.warns(ConformalWarning, match="save_state=False"):
        resumed = load_monitor(run_id)
    assert resumed.n_rows["errors"] == 50
    with pytest.raises(ValueError, match="holds an alarm"):
        log_monitor(resumed)
    log_monitor(update_monitor(resumed, 50, 150, shift=9))
    assert load_monitor(run_id).alarm == monitor.alarm
    assert get_steps(run_id) == list(range(150))


def test_log_monitor_async_logging_loses_no_rows(monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_ASYNC_LOGGING", "true")
    run_id = mlflow.MlflowClient().create_run(mlflow.set_experiment("async").experiment_id).info.run_id
    log_monitor(build_monitor(), run_id=run_id)
    for start in (0, 50, 100):
        log_monitor(update_monitor(load_monitor(run_id), start, start + 50))
    assert load_monitor(run_id).n_rows["errors"] == 150
    assert get_steps(run_id) == list(range(150))


@pytest.mark.parametrize("status", [429, 503])
def test_log_monitor_rate_limit_warns_and_next_call_catches_up(status, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monitor, store_uri = build_monitor(), mlflow.get_tracking_uri()
    run_id = log_monitor(monitor)
    with start_failing_server(status) as url:
        mlflow.set_tracking_uri(url)
        with pytest.warns(ConformalWarning, match="catch up"):
            assert log_monitor(update_monitor(monitor, 0, 20)) is None
    mlflow.set_tracking_uri(store_uri)
    assert log_monitor(update_monitor(monitor, 20, 30)) == run_id
    assert get_steps(run_id) == list(range(30))


@pytest.mark.parametrize("is_applied", [False, True])
def test_log_monitor_failure_of_any_write_is_repaired_by_next_call(is_applied, monkeypatch):
    """The store rejects the request, or applies it and the response is lost."""
    monitor, log_batch = ExchangeabilityMonitor(RIDGE, random_state=0), mlflow.MlflowClient.log_batch
    run_id, remaining_successes = log_monitor(monitor), [0]

    def log_batch_until_failure(*arguments, **options):
        remaining_successes[0] -= 1
        if remaining_successes[0] != -1 or is_applied:
            log_batch(*arguments, **options)
        if remaining_successes[0] == -1:
            raise MlflowException("Too many requests", error_code=mlflow.exceptions.get_error_code(429))

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", log_batch_until_failure)
    for write_index in range(4):
        remaining_successes[0] = write_index
        with pytest.warns(ConformalWarning, match="catch up"):
            log_monitor(update_monitor(monitor, 5 * write_index, 5 * write_index + 5))
    assert log_monitor(monitor) == run_id
    assert load_monitor(run_id).n_rows["errors"] == 20
    assert get_steps(run_id) == list(range(20))


def test_load_monitor_version_1_run_continues_its_steps():
    file = FILES_DIRECTORY / "version_1" / "monitor_before_alarm.conformalize"
    stored = load(file)
    row_counts = {channel: stored.n_rows[channel] for channel in ("errors", "features")}
    record = {"streams": ["earlier", stored.stream_id], "n_streams": 2, "n_rows": row_counts, "state": file.name}
    with mlflow.start_run(tags={"conformalize.monitor": json.dumps(record | {"first_steps": {"errors": 1000}})}) as run:
        mlflow.log_artifact(file, "monitor")
    run_id = log_monitor(load_monitor(run.info.run_id))
    assert get_steps(run_id)[-1] == 1000 + row_counts["errors"] - 1
    assert load_monitor(run_id).n_rows == stored.n_rows
