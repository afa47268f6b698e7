"""Gives the doctests of this package a tracking store outside the checkout."""

from collections.abc import Iterator
from pathlib import Path

import mlflow
import pytest


@pytest.fixture(autouse=True)
def use_temporary_store(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    # All doctests share one store, because creating a store takes seconds.
    store_directory: Path = tmp_path_factory.getbasetemp() / "doctest_store"
    store_directory.mkdir(exist_ok=True)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(store_directory)
    mlflow.set_tracking_uri(f"sqlite:///{store_directory / 'mlflow.db'}")
    mlflow.set_experiment("doctests")
    yield
    mlflow.set_tracking_uri(None)  # type: ignore[arg-type]
