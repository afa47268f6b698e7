"""`find_model_columns`, and the probe that it uses."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor, StackingRegressor
from sklearn.feature_selection import RFE, SelectKBest, f_regression
from sklearn.impute import MissingIndicator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from conformalize import from_function
from conformalize.models.column_probe import ColumnEffect, probe_columns
from conformalize.models.model_columns import find_hashed_columns, find_model_columns
from tests.models.column_models import (
    COLUMNS,
    DROPPING_CASES,
    USED_COLUMNS,
    convert_matrix,
    make_function_pipeline,
    make_leaky_rows,
)


@pytest.mark.parametrize("name", DROPPING_CASES)
def test_find_model_columns_dropped_column_is_excluded(name):
    case = DROPPING_CASES[name]
    X, y = case.convert(*make_leaky_rows(200))
    expected = USED_COLUMNS if hasattr(X, "columns") else [0, 2]
    assert find_model_columns(case.make_model().fit(X, y), X, 0) == expected


@pytest.mark.parametrize(
    "model",
    [
        Ridge(),
        RandomForestRegressor(2),
        make_pipeline(StandardScaler(), Ridge()),
        make_pipeline(
            make_column_transformer((make_pipeline(StandardScaler()), [0]), remainder="passthrough"), Ridge()
        ),
    ],
)
def test_find_model_columns_transparent_model_makes_no_probe(model, monkeypatch):
    X, y = make_leaky_rows(50)
    model.fit(X, y)
    monkeypatch.delattr("conformalize.models.model_columns.probe_columns")
    assert find_model_columns(model, X, 0) == [0, 1, 2]


def test_find_model_columns_stacking_passthrough_reads_all():
    X, y = make_leaky_rows(50)
    model = StackingRegressor([("a", make_function_pipeline())], passthrough=True, cv=2).fit(X, y)
    assert find_model_columns(model, X, 0) == [0, 1, 2]


def test_find_model_columns_feature_elimination_gives_support():
    X, y = make_leaky_rows(200)
    X = convert_matrix(X, "pandas")
    assert find_model_columns(RFE(Ridge(), n_features_to_select=1).fit(X, y), X, 0) == ["refund"]


@pytest.mark.parametrize("X", [["a b", "c"], np.zeros((2, 3, 3))])
def test_find_model_columns_not_two_dimensional_gives_none(X):
    assert find_model_columns(from_function(len), X, 0) is None


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame])
def test_find_model_columns_rare_and_constant_values_are_classified(frame_type):
    row_count = 20_000
    columns = {
        "flag": np.arange(row_count) == 7,
        "nullable": [None if row == 7 else float(row) for row in range(row_count)],
        "city": ["Oslo"] * row_count,
        "unused_text": ["x"] * row_count,
        "unused_date": [date(2020, 1, 1)] * row_count,
        "unused_null": [None] * row_count,
        "unused_list": [[row] for row in range(row_count)],
    }
    X = frame_type(columns)
    transformer = make_column_transformer(
        ("passthrough", ["flag"]), (MissingIndicator(), ["nullable"]), (OneHotEncoder(), ["city"])
    )
    model = make_pipeline(FunctionTransformer(), transformer, Ridge()).fit(X, np.arange(row_count))
    assert find_model_columns(model, X, 0) == ["flag", "nullable", "city"]


def test_find_model_columns_failing_or_random_function_reads_all():
    X = convert_matrix(make_leaky_rows(50)[0], "pandas")
    rng = np.random.default_rng(0)
    for function in (lambda X: 1 / 0, lambda X: rng.random(len(X)), lambda X: np.zeros(7)):
        assert find_model_columns(from_function(function), X, 0) == COLUMNS


def test_find_model_columns_mutating_function_leaves_x_unchanged():
    def predict_in_place(X):
        X *= 2
        return X[:, 0]

    X = make_leaky_rows(50)[0]
    assert find_model_columns(from_function(predict_in_place), X, 0) == [0]
    np.testing.assert_array_equal(X, make_leaky_rows(50)[0])


def test_find_model_columns_wide_selector_is_exact():
    X = sparse.random_array((100, 50_000), density=0.002, format="csr", rng=0)
    model = make_pipeline(SelectKBest(f_regression, k=5), Ridge()).fit(X, np.arange(100.0))
    assert find_model_columns(model, X, 0) == model[0].get_support(indices=True).tolist()


@pytest.mark.parametrize("is_sparse", [False, True])
def test_probe_columns_wide_x_has_bounded_cost(is_sparse):
    X = sparse.random_array((200, 20_000), density=0.01, format="csr", rng=0)
    row_counts = []

    def sum_columns(X):
        row_counts.append(X.shape[0])
        return X @ np.ones(X.shape[1])

    effects = probe_columns(sum_columns, X if is_sparse else X.toarray(), range(20_000), 0)
    assert set(effects.values()) == {ColumnEffect.VALUE, ColumnEffect.UNKNOWN}
    assert sum(row_counts) < 5000


def test_probe_columns_null_flag_gives_missingness():
    X = make_leaky_rows(300)[0]
    X[::3, 1] = np.nan
    effects = probe_columns(lambda X: X[:, 0] + np.isnan(X[:, 1]), X, range(3), 0)
    assert list(effects.values()) == [ColumnEffect.VALUE, ColumnEffect.MISSINGNESS, ColumnEffect.NONE]


@pytest.mark.parametrize(("width", "is_frozen", "is_probed"), [(64, True, True), (65, False, True), (65, True, False)])
def test_find_hashed_columns_frozen_wide_array_reads_all(width, is_frozen, is_probed):
    X = np.random.default_rng(0).normal(size=(50, width))
    columns = find_hashed_columns(from_function(lambda X: X[:, 3]), X, 0, is_frozen)
    assert columns == ([3] if is_probed else list(range(width)))
