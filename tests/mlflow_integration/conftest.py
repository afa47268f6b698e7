import mlflow
import pytest
from conformalize_mlflow import autolog


@pytest.fixture(scope="session")
def store_directory(tmp_path_factory):
    """All tests share one store, because creating a store takes seconds."""
    return tmp_path_factory.mktemp("mlflow")


@pytest.fixture(autouse=True)
def use_own_experiment(store_directory, request, monkeypatch):
    monkeypatch.chdir(store_directory)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    mlflow.set_tracking_uri(f"sqlite:///{store_directory / 'mlflow.db'}")
    mlflow.set_experiment(request.node.name)
    yield
    autolog(disable=True)
    mlflow.end_run()
    mlflow.set_tracking_uri(None)
