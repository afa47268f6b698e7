"""Rows that trained anything never calibrate."""

import copy
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from lightgbm import LGBMRegressor
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline

from conformalize import conformal_model, load, save
from conformalize.estimators import leakage
from tests.synthetic import CONTAINERS, convert_to_container, make_classification_data, make_regression_data

X, Y = make_regression_data(400)
LEAK_MESSAGE = "were given to fit and trained the model"


class Network(BaseEstimator):
    """Keeps its weights when it is copied, like a Keras model."""

    def __init__(self, model):
        self.model = model

    def __sklearn_clone__(self):
        return copy.deepcopy(self)

    def __sklearn_is_fitted__(self):
        return True

    def fit(self, X, y):
        self.model = clone(self.model).fit(X, y)

    def predict(self, X):
        return self.model.predict(X)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("method", ["inductive", "cqr", "aci"])
def test_calibrate_shuffled_fit_rows_raises_and_keeps_state(method, container):
    model = conformal_model(Ridge(), method, random_state=0).fit(convert_to_container(X, "polars"), Y)
    state, order = model.state_, np.random.default_rng(0).permutation(400)
    with pytest.raises(ValueError, match=LEAK_MESSAGE):
        model.calibrate(convert_to_container(X[order].astype(np.float32), container), Y[order])
    assert model.state_ is state


def test_calibrate_frozen_model_with_fitted_scale_on_fit_rows_raises():
    frozen = FrozenEstimator(Ridge().fit(*make_regression_data(100, seed=1)))
    with pytest.raises(ValueError, match=LEAK_MESSAGE):
        conformal_model(frozen, nonconformity="normalized").fit(X, Y).calibrate(X, Y)
    assert conformal_model(frozen).fit(X, Y).calibrate(X, Y).n_calibration_ == 400  # nothing was trained on them


def test_calibrate_fit_rows_among_new_rows_raises():
    new_X, new_y = make_regression_data(360, seed=1)
    model = conformal_model(Ridge(), random_state=0).fit(X, Y)
    with pytest.raises(ValueError, match=LEAK_MESSAGE):
        model.calibrate(np.r_[new_X, X[:40]], np.r_[new_y, Y[:40]])
    assert model.calibrate(new_X, new_y).n_calibration_ == 360


def test_calibrate_fit_rows_through_lazy_frame_scores_or_file_raises(tmp_path):
    features, labels = make_classification_data(400)
    frame = convert_to_container(features, "polars").with_columns(label=pl.Series(labels).cast(pl.String))
    model = conformal_model(LogisticRegression()).fit(frame, "label")
    save(model, tmp_path / "model")
    with pytest.raises(ValueError, match=LEAK_MESSAGE):
        load(tmp_path / "model").calibrate(frame.lazy(), "label")
    scores = pl.concat([model.calibration_scores(batch, "label") for batch in frame.iter_slices(50)])
    with pytest.raises(ValueError, match=LEAK_MESSAGE):
        model.calibrate_on_scores(scores)


def test_calibrate_fit_rows_with_sampled_fingerprint_raises(monkeypatch):
    monkeypatch.setattr(leakage, "MAX_STORED_ROWS", 1000)
    features, y = make_regression_data(8000)
    model = conformal_model(Ridge(), random_state=0).fit(features, y)
    assert len(model.state_.fingerprint.hashes) == 1000
    with pytest.raises(ValueError, match=LEAK_MESSAGE):
        model.calibrate(features[:1000], y[:1000])


@pytest.mark.parametrize("distinct_count", [3, 100, 1_000, 30_000])
def test_calibrate_new_rows_with_natural_duplicates_is_accepted(distinct_count):
    for seed in range(15):
        codes = np.random.default_rng(seed).integers(distinct_count, size=(1000, 1)).astype(float)
        y = codes[:, 0] % 7
        model = conformal_model(Ridge(), random_state=seed).fit(codes[:500], y[:500])
        assert model.calibrate(codes[500:], y[500:]).n_calibration_ == 500


@pytest.mark.parametrize("wrap", [lambda network: network, make_pipeline], ids=["bare", "pipeline"])
@pytest.mark.parametrize("method", ["inductive", "cv+"])
def test_fit_trained_network_raises_unless_pretrained(method, wrap):
    network = Network(KNeighborsRegressor(1))
    model = conformal_model(Ridge(), method).set_params(estimator=wrap(network))
    model.fit(X, Y)
    network.fit(X, Y)
    with pytest.raises(ValueError, match=r"FrozenEstimator.*pretrained=True"):
        model.fit(X, Y)
    assert model.set_params(pretrained=True).fit(X, Y).predict_interval(X).shape == (400, 2)


def test_fit_trained_classification_network_raises():
    rows = make_classification_data(200)
    network = SimpleNamespace(fit=print, predict_proba=KNeighborsClassifier(1).fit(*rows).predict_proba)  # no tags
    with pytest.raises(ValueError, match="pretrained=True"):
        conformal_model(network, task="classification").fit(*rows)


def test_fit_initial_booster_raises_unless_pretrained():
    booster = LGBMRegressor(n_estimators=2, verbose=-1)
    initial = clone(booster).fit(X, Y).booster_
    with pytest.raises(ValueError, match=r"init_model .* pretrained=True"):
        conformal_model(booster).fit(X, Y, init_model=initial)
    model = conformal_model(booster, pretrained=True).fit(X, Y, init_model=initial)
    assert model.estimator_.booster.booster_.num_trees() == 4


def test_calibrate_early_stopping_rows_raises():
    validation_X, validation_y = make_regression_data(100, seed=1)
    model = conformal_model(LGBMRegressor(n_estimators=5, early_stopping_rounds=2, verbose=-1))
    model.fit(X, Y, eval_set=[(validation_X, validation_y)])
    with pytest.raises(ValueError, match=LEAK_MESSAGE):
        model.calibrate(validation_X, validation_y)
