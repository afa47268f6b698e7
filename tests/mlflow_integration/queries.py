"""Reading back what a test has logged."""

from pathlib import Path

import mlflow


def list_runs():
    return mlflow.search_runs(output_format="list", order_by=["attributes.start_time ASC"])


def get_metric_history(run_id, name):
    return sorted((point.step, point.value) for point in mlflow.MlflowClient().get_metric_history(run_id, name))


def read_artifact(run_id, path):
    return Path(mlflow.MlflowClient().download_artifacts(run_id, path)).read_bytes()
