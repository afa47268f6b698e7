"""Held-out fits run on a real Dask cluster, and give the results of one process."""

import os

import joblib
import numpy as np
import polars as pl
import pytest
from distributed import Client, LocalCluster
from polars.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

from conformalize import conformal_model


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        yield client


def build_pid_recorder(base_class):
    class PidRecorder(base_class):  # local, so that it is pickled by value to workers that cannot import the tests
        def fit(self, X, y):
            self.pid_ = os.getpid()
            return super().fit(X, y)

    return PidRecorder(max_depth=4)


@pytest.mark.parametrize(
    ("base_class", "method"),
    [(ExtraTreeRegressor, "cv+"), (ExtraTreeRegressor, "jackknife+ab"), (ExtraTreeClassifier, "cv+")],
)
def test_fit_dask_backend_runs_on_workers_and_matches_local(client, base_class, method):
    X = pl.DataFrame(np.random.default_rng(0).normal(size=(400, 3)))
    y = X.sum_horizontal().round().cast(pl.Int64).clip(-1, 1)
    model = conformal_model(build_pid_recorder(base_class), method, random_state=0)
    local = clone(model).fit(X, y)
    with joblib.parallel_config(backend="dask"):
        model.set_params(n_jobs=-1).fit(X, y)
        large_frame = pl.concat([X] * 20)  # enough for prediction to use its threads
        actual = model.predict_frame(large_frame)
    assert {fitted.pid_ for fitted in model.estimators_} <= set(client.run(os.getpid).values())
    assert_frame_equal(actual, local.predict_frame(large_frame), rel_tol=1e-12, abs_tol=1e-12)
