"""The library's own state in a saved file has no rare text, no value of a dropped column, and no row of X."""

import io
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from conformalize import ExchangeabilityMonitor, conformal_model, estimate_likelihood_ratio, save
from tests.storage.archives import iter_leaf_members

pytestmark = pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")

ROW_COUNT = 400
FLAG_COUNT = 32
CONTAINERS = ["pandas", "pandas_category", "polars", "polars_categorical", "polars_enum"]
# E-mail addresses and account ids are rare. Diagnoses are frequent, and no model reads them.
SECRET_PATTERN = re.compile(rb"user\d+@example|account-\d+|diagnosis-\d")
NUMBER_COLUMNS = ["a", "b"]


def generate_text_rows(container):
    rng = np.random.default_rng(0)
    texts = {
        "email": [f"user{index}@example.com" for index in range(ROW_COUNT)],
        "account": [f"account-{index // 2}" for index in range(ROW_COUNT)],
        "diagnosis": [f"diagnosis-{index % 3}" for index in range(ROW_COUNT)],
    }
    numbers = {name: rng.normal(size=ROW_COUNT) for name in NUMBER_COLUMNS}
    y = numbers["a"] + np.exp(numbers["b"]) * rng.normal(size=ROW_COUNT)
    if container == "pandas":
        return pd.DataFrame(numbers | texts), y
    if container == "pandas_category":
        return pd.DataFrame(numbers | texts).astype(dict.fromkeys(texts, "category")), y
    frame = pl.DataFrame(numbers | texts)
    if container == "polars_categorical":
        frame = frame.cast(dict.fromkeys(texts, pl.Categorical))
    if container == "polars_enum":
        frame = frame.cast({name: pl.Enum(sorted(set(values))) for name, values in texts.items()})
    return frame, y


def make_dropping_pipeline(model):
    return make_pipeline(make_column_transformer(("passthrough", NUMBER_COLUMNS)), model)


def fit_dropping_model(X, y, method="inductive", **params):
    return conformal_model(make_dropping_pipeline(Ridge()), method, random_state=0, **params).fit(X, y)


def fit_account_model(X, y, method="inductive"):
    """The booster reads the account id, which the library encodes."""
    booster = LGBMRegressor(n_estimators=2, n_jobs=1, verbose=-1)
    params = {"cv": 2} if method == "auto" else {}
    return conformal_model(booster, method, random_state=0, **params).fit(X[[*NUMBER_COLUMNS, "account"]], y)


def fit_frozen_model(X, y):
    frozen = FrozenEstimator(make_dropping_pipeline(Ridge()).fit(X, y))
    return conformal_model(frozen, nonconformity="normalized", random_state=0).fit(X, y)


def fit_ratio_model(X, y):
    columns = [*NUMBER_COLUMNS, "account"]
    return fit_dropping_model(X, y, likelihood_ratio=estimate_likelihood_ratio(X[columns][:200], X[columns][200:]))


def fit_online_model(X, y):
    model = fit_dropping_model(X[:300], y[:300], "aci", mondrian="account")
    model.update(X[300:], y[300:])
    return model


def run_monitor(model, X, y, **params):
    monitor = ExchangeabilityMonitor(model, X[:200], random_state=0, **params)
    monitor.update(X[200:], None if model is None else y[200:])
    return monitor


TEXT_CASES = {
    "dropped_inductive": fit_dropping_model,
    "dropped_auto": lambda X, y: fit_dropping_model(X, y, "auto", cv=2),
    "dropped_frozen": fit_frozen_model,
    "dropped_classifier": lambda X, y: conformal_model(make_dropping_pipeline(LogisticRegression())).fit(X, y > 0),
    "dropped_monitor": lambda X, y: run_monitor(fit_dropping_model(X, y), X, y),
    "feature_booster": fit_account_model,
    "feature_auto": lambda X, y: fit_account_model(X, y, "auto"),
    "feature_ratio": fit_ratio_model,
    "feature_monitor": lambda X, y: run_monitor(None, X[[*NUMBER_COLUMNS, "account", "email"]], y),
    "key_mondrian": lambda X, y: fit_dropping_model(X, y, mondrian="account"),
    "key_online": fit_online_model,
    "key_segment": lambda X, y: run_monitor(fit_dropping_model(X, y), X, y, by="account"),
    "key_groups": lambda X, y: conformal_model(make_dropping_pipeline(Ridge())).fit(X, y, groups=X["account"]),
}


def save_members(stored_object, tmp_path):
    save(stored_object, tmp_path / "object.conformalize")
    return dict(iter_leaf_members((tmp_path / "object.conformalize").read_bytes()))


def find_secrets(members):
    """Return the first secret of each member. Removing zero bytes exposes the UTF-32 text of NumPy arrays."""
    matches = {name: SECRET_PATTERN.search(content.replace(b"\0", b"")) for name, content in members.items()}
    return {name: match.group() for name, match in matches.items() if match}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", TEXT_CASES)
def test_save_rare_or_dropped_text_is_not_in_file(name, container, tmp_path):
    assert find_secrets(save_members(TEXT_CASES[name](*generate_text_rows(container)), tmp_path)) == {}


def test_find_secrets_wrapped_encoder_is_detected(tmp_path):
    pipeline = make_pipeline(make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["email"])), Ridge())
    assert find_secrets(save_members(conformal_model(pipeline).fit(*generate_text_rows("pandas")), tmp_path))


def generate_flag_rows():
    """Each row has a unique pattern of flags, which remains recognizable after scaling or binning."""
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(ROW_COUNT, FLAG_COUNT)) * 1.0
    return X, 4 * X[:, 0] * X[:, 1] + np.cos(X[:, :4].sum(axis=1)) + 0.1 * rng.normal(size=ROW_COUNT)


def count_recoverable_rows(members, X):
    patterns = {row.tobytes() for row in X > 0}
    recovered = set()
    for name, content in members.items():
        array = np.load(io.BytesIO(content)) if name.endswith(".npy") else np.empty(0)
        if array.ndim != 2 or array.dtype.kind not in "biuf":
            continue
        for matrix in array, array.T:
            flags = [column == column.max() for column in matrix.T if len(np.unique(column)) == 2]
            for start in range(len(flags) - FLAG_COUNT + 1):
                recovered |= patterns & {row.tobytes() for row in np.column_stack(flags[start : start + FLAG_COUNT])}
    return len(recovered)


def fit_flag_model(X, y, method="inductive", **params):
    return conformal_model(Ridge(), method, random_state=0, **params).fit(X, y)


ROW_CASES = {
    "auto": lambda X, y: fit_flag_model(X, y, "auto", cv=2),
    "auto_classifier": lambda X, y: conformal_model(LogisticRegression(), "auto", cv=2, random_state=0).fit(X, y > 0),
    "normalized": lambda X, y: fit_flag_model(X, y, nonconformity="normalized"),
    "cqr": lambda X, y: fit_flag_model(X, y, "cqr"),
    "ratio": lambda X, y: fit_flag_model(X, y, likelihood_ratio=estimate_likelihood_ratio(X[:200], X[200:])),
    "monitor": lambda X, y: run_monitor(fit_flag_model(X, y), X, y),
}


@pytest.mark.parametrize("name", ROW_CASES)
def test_save_rows_cannot_be_recovered_from_file(name, tmp_path):
    X, y = generate_flag_rows()
    assert count_recoverable_rows(save_members(ROW_CASES[name](X, y), tmp_path), X) == 0


def test_count_recoverable_rows_wrapped_neighbors_are_detected(tmp_path):
    X, y = generate_flag_rows()
    model = conformal_model(make_pipeline(StandardScaler(), KNeighborsRegressor())).fit(X, y)
    assert count_recoverable_rows(save_members(model, tmp_path), X) == ROW_COUNT - model.n_calibration_
