"""Auxiliary models read only the input of the model's final estimator, and store no training row."""

import io
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.spatial.distance import cdist
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import VotingRegressor
from sklearn.feature_selection import SelectKBest
from sklearn.impute import MissingIndicator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Binarizer, OneHotEncoder, StandardScaler, TargetEncoder

from conformalize import conformal_model, estimate_likelihood_ratio, from_function, load, save, scores
from conformalize.models.one_hot import decode_one_hot, find_one_hot_ranges
from tests.binomial import assert_rate
from tests.models.column_models import DROPPING_CASES, convert_matrix, make_dropping_pipeline, make_leaky_rows

pytestmark = pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")

SCORES = ["normalized", "cqr", "auto"]


def fit_inductive(model, score, X, y):
    return conformal_model(model, "inductive", nonconformity=score, random_state=0).fit(X, y)


def predict_regions(model, X):
    return model.predict_proba(X) if hasattr(model, "classes_") else model.predict_interval(X)


def replace_refund(matrix, values):
    matrix = matrix.copy()
    matrix[:, 1] = values
    return matrix


def read_members(obj, tmp_path):
    save(obj, tmp_path / "model.conformalize")
    with zipfile.ZipFile(tmp_path / "model.conformalize") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def iter_dropping_cases():
    """Every score for one model, and every model with `auto` and with one score that fits a `ResidualModel`."""
    for index, (name, case) in enumerate(DROPPING_CASES.items()):
        residual_scores = SCORES[:2] if name == "drop" else [SCORES[index % 2]]
        for score in ["auto"] if case.is_classifier else ["auto", *residual_scores]:
            yield name, score


@pytest.mark.parametrize(("name", "score"), list(iter_dropping_cases()))
def test_fit_dropped_column_has_no_effect(name, score):
    case = DROPPING_CASES[name]
    matrix, y = make_leaky_rows(320)
    regions = []
    for rows in (matrix, replace_refund(matrix, 0)):
        X, targets = case.convert(rows, y)
        regions.append(predict_regions(fit_inductive(case.make_model(), score, X, targets), X))
    np.testing.assert_array_equal(*regions)


@pytest.mark.parametrize("score", SCORES)
def test_predict_interval_leaking_column_is_zeroed_keeps_coverage(score):
    matrix, y = make_leaky_rows(6000)
    model = conformal_model(make_dropping_pipeline(), "inductive", nonconformity=score, random_state=0)
    model.fit(convert_matrix(matrix[:3000], "pandas"), y[:3000])
    lower, upper = model.predict_interval(convert_matrix(replace_refund(matrix[3000:], 0), "pandas")).T
    np.testing.assert_array_equal(lower, model.predict_interval(convert_matrix(matrix[3000:], "pandas"))[:, 0])
    trials = round(1 / (1 / model.n_calibration_ + 1 / 3000))
    assert_rate(round(np.mean((lower <= y[3000:]) & (y[3000:] <= upper)) * trials), trials, 0.9)
    # The columns that the model reads still set the width.
    assert np.corrcoef(upper - lower, matrix[3000:, 2])[0, 1] > 0.6


def make_reducing_pipeline(transformer):
    return make_pipeline(make_column_transformer((transformer, [1]), remainder="passthrough"), Ridge())


REDUCING_MODELS = {
    "binned": lambda: make_reducing_pipeline(Binarizer()),
    "binned_in_voting": lambda: VotingRegressor([("a", make_reducing_pipeline(Binarizer()))]),
    "null_flag": lambda: make_reducing_pipeline(MissingIndicator()),
    "null_flag_in_function": lambda: from_function(lambda X: 2 * X[:, 0] + X[:, 2] + np.isnan(X[:, 1])),
}


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("name", REDUCING_MODELS)
def test_fit_reduced_column_has_no_effect_in_raw_form(name, score):
    matrix, y = make_leaky_rows(320)
    if name.startswith("null_flag"):
        matrix[::4, 1] = np.nan
    reduced = replace_refund(matrix, np.sign(matrix[:, 1]))
    bounds = [fit_inductive(REDUCING_MODELS[name](), score, X, y).predict_interval(X) for X in (matrix, reduced)]
    np.testing.assert_array_equal(*bounds)


def test_normalized_own_scale_model_receives_all_columns():
    matrix, y = make_leaky_rows(320)
    X = convert_matrix(matrix, "pandas")
    score = scores.Normalized(from_function(lambda X: np.abs(X["refund"]) + 1))
    widths = np.diff(fit_inductive(make_dropping_pipeline(), score, X, y).predict_interval(X)).ravel()
    np.testing.assert_allclose(widths / widths[0], (np.abs(matrix[:, 1]) + 1) / (abs(matrix[0, 1]) + 1))


def test_decode_one_hot_adjacent_encodings_gives_their_codes():
    rng = np.random.default_rng(0)
    first, second, number = rng.integers(3, size=50), rng.integers(5, size=50), rng.normal(size=50)
    matrix = np.column_stack([number, np.eye(3)[first], np.eye(5)[second][:, :4], number, number > 0])
    ranges = find_one_hot_ranges(matrix)
    assert ranges == [(1, 4), (4, 8)]
    expected = np.column_stack([first, np.where(second < 4, second, np.nan), number, number, number > 0])
    np.testing.assert_array_equal(decode_one_hot(matrix, ranges), expected)


def test_normalized_one_hot_pipeline_scales_by_category():
    rng = np.random.default_rng(0)
    codes = rng.integers(12, size=1200)
    X = pl.DataFrame({"store": codes.astype(str)})
    pipeline = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge())
    model = fit_inductive(pipeline, "normalized", X, (1 + 4 * (codes % 2)) * rng.normal(size=1200))
    even_width, odd_width, unseen_width = np.diff(model.predict_interval(pl.DataFrame({"store": ["0", "1", "new"]})))
    assert odd_width > 3 * even_width
    assert np.isfinite(unseen_width)


def select_by_row_count(X, y):
    """Selects `refund` in the inner fit of `auto`, and `age` in the fit on all training rows."""
    return np.array([2.0, len(X) < 200, len(X) >= 200])


def test_auto_refit_selects_other_columns_reads_one_selection(monkeypatch):
    monkeypatch.setattr("conformalize.models.auto.regression._REFIT_MODEL_WEIGHT", -1)
    X, y = make_leaky_rows(320)
    model = fit_inductive(make_pipeline(SelectKBest(select_by_row_count, k=2), Ridge()), "auto", X, y)
    bounds = model.predict_interval(X)
    has_effect = [(model.predict_interval(X * (np.arange(3) != index)) != bounds).any() for index in range(3)]
    assert sum(has_effect) == 2


def test_auto_target_encoded_identifier_is_not_overfitted():
    matrix, y = make_leaky_rows(2000)
    X = pd.DataFrame({"size": matrix[:, 0], "age": matrix[:, 2], "account": np.arange(2000).astype(str)})
    encoder = TargetEncoder(smooth=1.0, cv=KFold(5))
    pipeline = make_pipeline(make_column_transformer((encoder, ["account"]), remainder="passthrough"), Ridge())
    model = fit_inductive(pipeline, "auto", X[:1000], y[:1000])
    assert np.abs(model.predict(X[1000:]) - matrix[1000:] @ [2, 0, 1]).mean() < 0.3


def test_load_pipeline_features_gives_same_bounds(tmp_path):
    matrix, y = make_leaky_rows(320)
    X = convert_matrix(matrix, "polars")
    models = [fit_inductive(make_dropping_pipeline(), score, X, y) for score in SCORES]
    save(models, tmp_path / "models.conformalize")
    for model, loaded in zip(models, load(tmp_path / "models.conformalize"), strict=True):
        np.testing.assert_array_equal(loaded.predict_interval(X), model.predict_interval(X))


def contains_text(members, text):
    return any(text.encode(encoding) in content for content in members.values() for encoding in ("utf-8", "utf-32-le"))


@pytest.mark.parametrize("score", SCORES)
def test_save_dropped_text_column_stores_no_value(score, tmp_path):
    matrix, y = make_leaky_rows(320)
    X = pl.DataFrame({"size": matrix[:, 0], "refund": [f"user{row % 10}@example.org" for row in range(320)]})
    pipeline = make_pipeline(make_column_transformer((StandardScaler(), ["size"])), Ridge())
    assert not contains_text(read_members(fit_inductive(pipeline, score, X, y), tmp_path), "@example.org")


@pytest.mark.parametrize("kind", [*SCORES, "likelihood_ratio"])
def test_save_rare_text_is_not_stored_in_clear(kind, tmp_path):
    matrix, y = make_leaky_rows(320)
    accounts = [f"rare-{row // 4}" if row < 160 else "frequent-account" for row in range(320)]
    X = pl.DataFrame({"size": matrix[:, 0], "account": accounts})
    if kind == "likelihood_ratio":
        X = X.with_columns(category=pl.col("account").cast(pl.Categorical))
        pipeline = make_pipeline(make_column_transformer(("passthrough", ["size"])), Ridge())
        ratio = estimate_likelihood_ratio(X[::2], X[1::2])
        obj = conformal_model(pipeline, likelihood_ratio=ratio, random_state=0).fit(X, y)
    else:
        obj = fit_inductive(DummyRegressor(), kind, X, y)
    members = read_members(obj, tmp_path)
    assert contains_text(members, "frequent-account")
    assert not contains_text(members, "rare-")


@pytest.mark.parametrize(("row_count", "is_classifier"), [(300, False), (1500, False), (300, True)])
def test_save_auto_stores_no_affine_image_of_a_row(row_count, is_classifier, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(row_count, 23)).astype(float)
    y = X[:, :5].sum(axis=1) + rng.normal(size=row_count)
    estimator, targets = (LogisticRegression(), y > 2.5) if is_classifier else (Ridge(), y)
    members = read_members(fit_inductive(estimator, "auto", X, targets), tmp_path)
    arrays = [np.load(io.BytesIO(content)) for name, content in members.items() if name.endswith(".npy")]
    tables = [array for array in arrays if array.ndim == 2 and array.shape[1] == 23 and len(array) > 20]
    assert tables
    for table in tables:
        # The columns of X are binary, so min-max scaling inverts the stored affine transform.
        restored = (table - table.min(axis=0)) / np.ptp(table, axis=0)
        assert cdist(restored, X, "chebyshev").min() > 0.15
