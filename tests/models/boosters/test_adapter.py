import pickle
import warnings
import zipfile

import numpy as np
import polars as pl
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import VotingRegressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from conformalize import BoosterAdapter, load, save
from tests.models.boosters.factories import (
    LIBRARIES,
    NATIVE_LIBRARIES,
    make_booster,
    make_seeded_model,
    make_store_frame,
)
from tests.synthetic import make_classification_data, make_mixed_frame

FRAME, Y = make_mixed_frame(600)
NEW, NEW_Y = make_mixed_frame(200, seed=1)
LIGHTGBM = make_booster("lightgbm")
META_ESTIMATORS = {
    "pipeline": make_pipeline(FunctionTransformer(), LIGHTGBM),
    "search": GridSearchCV(make_pipeline(LGBMRegressor()), {"lgbmregressor": [LIGHTGBM]}, cv=2),
    "target": TransformedTargetRegressor(LIGHTGBM, func=np.arcsinh, inverse_func=np.sinh),
    "voting": VotingRegressor([("a", LIGHTGBM), ("b", make_booster("xgboost"))]),
}


@pytest.mark.parametrize("name", [*LIBRARIES, *META_ESTIMATORS])
def test_predict_recoded_frame_uses_training_categories(name):
    model = make_seeded_model(make_booster(name) if name in LIBRARIES else META_ESTIMATORS[name])
    bounds = model.fit(FRAME, Y).predict_interval(NEW)
    assert np.median(np.abs(model.predict(NEW) - NEW_Y)) < 1.5  # the effect of the city is 10
    recoded = NEW.with_columns(
        pl.col("city").cast(pl.Enum(["Rome", "Lima", "Oslo"])), pl.col("kind", "grade").cast(pl.String)
    )
    assert_array_equal(model.predict_interval(recoded[::-1, ::-1])[::-1], bounds)
    assert_array_equal(model.predict_interval(NEW.to_pandas()), bounds)
    unseen, missing = (NEW[:20].with_columns(city=pl.lit(city), grade=pl.lit(city)) for city in ("Kyiv", None))
    assert_array_equal(model.predict(unseen), model.predict(missing))
    assert_array_equal(model.fit(FRAME.to_pandas(), Y).predict_interval(NEW), bounds)


def test_fit_catboost_inside_meta_estimator_accepts_frame():
    voting = VotingRegressor([("a", LIGHTGBM), ("b", make_booster("catboost", cat_features=["rooms"]))])
    assert np.median(np.abs(make_seeded_model(voting).fit(FRAME, Y).predict(NEW) - NEW_Y)) < 1.5


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("value", [[1, 2], {"a": 1}, b"bytes"])
def test_fit_unsupported_dtype_names_column(library, value):
    with pytest.raises(TypeError, match="Column 'odd' has dtype"):
        make_seeded_model(make_booster(library)).fit(FRAME.with_columns(odd=pl.Series([value] * 600)), Y)
    with pytest.raises(TypeError, match="Column 'odd' has dtype"):
        make_seeded_model(make_booster(library)).fit(FRAME.to_pandas().assign(odd=[value] * 600), Y)


@pytest.mark.parametrize("library", ["lightgbm", "histogram"])
def test_fit_decimal_and_null_columns_keeps_predictions(library):
    frame = FRAME.with_columns(pl.col("rooms").cast(pl.Decimal(5, 2)), nulls=None, null_text=pl.lit(None, pl.String))
    model = make_seeded_model(make_booster(library))
    assert_array_equal(clone(model).fit(frame, Y).predict(frame), model.fit(FRAME, Y).predict(FRAME))


def test_fit_arrow_backed_pandas_matches_polars():
    expected = make_seeded_model(LIGHTGBM).fit(FRAME, Y).predict(NEW)
    model = make_seeded_model(LIGHTGBM).fit(FRAME.to_pandas(use_pyarrow_extension_array=True), Y)
    assert_array_equal(model.predict(NEW), expected)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_predict_proba_inside_meta_estimator_is_available(library):
    base = make_booster(library, 5, classifier=True)
    search = GridSearchCV(base, {"max_depth": [2]}, scoring="roc_auc", cv=2)
    assert make_seeded_model(search).fit(FRAME, Y > 5).estimator_.best_score_ > 0.9
    assert make_seeded_model(CalibratedClassifierCV(base, cv=2)).fit(FRAME, Y > 5).score(NEW, NEW_Y > 5) > 0.9


@pytest.mark.parametrize("library", LIBRARIES)
def test_frozen_booster_reordered_columns_selects_by_name(library):
    numbers = FRAME.select(size="size [m²]", rooms="rooms")
    frozen = FrozenEstimator(make_booster(library).fit(numbers, Y))
    assert_array_equal(make_seeded_model(frozen).fit(numbers[:, ::-1], Y).predict(numbers), frozen.predict(numbers))


def test_frozen_lightgbm_pandas_categories_accepts_any_frame():
    categories = FRAME.select("city", "grade").to_pandas().astype("category")
    frozen = FrozenEstimator(clone(LIGHTGBM).fit(categories, Y))
    for rows in (FRAME, FRAME.to_pandas(), FRAME.to_arrow()):
        assert_array_equal(make_seeded_model(frozen).fit(rows, Y).predict(FRAME), frozen.predict(categories))


def test_frozen_catboost_categorical_dtype_does_not_crash():
    text = FRAME.select(pl.col("city").fill_null("?"), "rooms")
    frozen = FrozenEstimator(make_booster("catboost", 5, cat_features=["city"]).fit(text, Y))
    model = make_seeded_model(frozen).fit(text.cast({"city": pl.Categorical}), Y)
    assert_array_equal(model.predict(text), frozen.predict(text))


def test_adapter_other_model_or_unfitted_raises():
    with pytest.raises(TypeError, match=r"booster must be .* got Ridge"):
        BoosterAdapter(Ridge())
    with pytest.raises(NotFittedError):
        BoosterAdapter(LIGHTGBM).predict(FRAME)


@pytest.mark.parametrize("library", LIBRARIES)
def test_refit_other_columns_matches_first_fit(library):
    X, y = make_store_frame()
    adapter = BoosterAdapter(make_booster(library, 5))
    expected_params = repr(adapter.get_params())
    expected = clone(adapter).fit(X[:, ::-1], y).predict(X)
    assert repr(adapter.fit(X, y).get_params()) == expected_params
    assert_array_equal(clone(adapter).fit(X[:, ::-1], y).predict(X), expected)
    assert_array_equal(adapter.fit(X[:, ::-1], y).predict(X), expected)


@pytest.mark.parametrize("library", LIBRARIES)
def test_fitted_adapter_rare_text_is_not_stored(library, tmp_path):
    X, y = make_store_frame(200)
    X = X.with_columns(
        city=pl.when(pl.int_range(200) < 20).then(pl.format("secret{}", pl.int_range(200))).otherwise("city")
    )
    model = make_seeded_model(make_booster(library, 5)).fit(X, y)
    assert b"secret" not in pickle.dumps(model.estimator_)
    assert len(np.unique(np.asarray(model.estimator_.encode_features(X[:20]))[:, 2])) > 10
    save(model, tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as archive:
        assert not any(b"secret" in archive.read(name) for name in archive.namelist())
    loaded = load(tmp_path / "model", trusted=[type(model.estimator_.booster)])
    assert_array_equal(loaded.predict_interval(X), model.predict_interval(X))


REGRESSOR_SETTINGS = [
    ("lightgbm", {}),
    ("lightgbm", {"objective": "poisson", "early_stopping_rounds": 2, "n_estimators": 200}),
    ("lightgbm", {"linear_tree": True, "nthread": 1, "n_jobs": None}),
    ("lightgbm", {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}),
    ("lightgbm", {"reg_sqrt": True}),
    ("lightgbm", {"objective": lambda y, prediction: (prediction - y, np.ones(len(y)))}),
    ("xgboost", {}),
    ("xgboost", {"objective": "reg:gamma", "early_stopping_rounds": 2, "n_estimators": 200}),
    ("xgboost", {"missing": 3}),
    ("xgboost", {"booster": "gblinear", "max_depth": None, "verbosity": 0}),
]


@pytest.mark.parametrize(("library", "params"), REGRESSOR_SETTINGS)
def test_predict_regressor_equals_scikit_learn_interface(library, params):
    X, y = make_store_frame()
    X = X.drop("city") if "booster" in params else X
    adapter = BoosterAdapter(make_booster(library, **params)).fit(X, y + 5)
    with warnings.catch_warnings(action="error"):
        expected = adapter.booster.predict(adapter.encode_features(X))
        assert_array_equal(adapter.predict(X), expected, strict=True)
        assert_array_equal(adapter.predict(X[7:8]), expected[7:8], strict=True)
        assert adapter.score(X, y + 5) > 0


@pytest.mark.parametrize(
    ("library", "class_count", "params"),
    [
        ("lightgbm", 2, {}),
        ("lightgbm", 2, {"pred_early_stop": True, "pred_early_stop_freq": 2, "pred_early_stop_margin": 0.5}),
        ("lightgbm", 3, {"objective": "multiclassova"}),
        ("xgboost", 2, {"early_stopping_rounds": 1}),
        ("xgboost", 3, {}),
        ("xgboost", 3, {"objective": "multi:softmax"}),
    ],
)
def test_predict_classifier_equals_scikit_learn_interface(library, class_count, params):
    X, y = make_classification_data(200, n_classes=class_count)
    adapter = BoosterAdapter(make_booster(library, classifier=True, **params)).fit(X, y)
    assert_array_equal(adapter.predict_proba(X), adapter.booster.predict_proba(X), strict=True)
    assert_array_equal(adapter.predict(X), adapter.booster.predict(X))


@pytest.mark.parametrize("library", NATIVE_LIBRARIES)
def test_predict_array_or_sparse_equals_bare_booster(library):
    X, y = make_store_frame()
    matrix = X.drop("city").to_numpy()
    for features in (matrix, matrix.astype(np.float32), matrix.round().astype(int), sparse.csr_matrix(matrix)):
        expected = make_booster(library, 5).fit(features, y).predict(features)
        assert_array_equal(BoosterAdapter(make_booster(library, 5)).fit(features, y).predict(features), expected)


def test_predict_subclass_calls_its_override():
    class ClippedRegressor(LGBMRegressor):
        def fit(self, X, y):
            return super().fit(X, y)

        def predict(self, X):
            return super().predict(X).clip(max=1)

    X, y = make_store_frame()
    assert BoosterAdapter(ClippedRegressor(verbose=-1)).fit(X.drop("city"), y).predict(X).max() == 1


def test_predict_margin_of_encoded_labels_returns_scores():
    X, y = make_classification_data(100, n_classes=2)
    adapter = BoosterAdapter(make_booster("xgboost", 3, classifier=True)).fit(X, np.array(["a", "b"])[y])
    assert_array_equal(adapter.predict(X, output_margin=True) > 0, adapter.predict(X) == "b")


@pytest.mark.parametrize("library", NATIVE_LIBRARIES)
def test_fitted_booster_has_feature_names_and_importances(library):
    X, y = make_store_frame()
    X = X.with_columns(pl.lit(0.0).alias("a[0]"), pl.lit(0.0).alias("a]0["))
    adapter = make_seeded_model(make_booster(library)).fit(X, y).estimator_
    names = adapter.booster.feature_names_ if library == "catboost" else adapter.booster.feature_names_in_
    assert list(names) == (X.columns if library == "catboost" else ["area", "store", "city", "a_0_", "a_0__"])
    assert adapter.feature_names_in_.tolist() == X.columns
    assert (adapter.feature_importances_ > 0).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("library", NATIVE_LIBRARIES)
def test_predict_contributions_regressor_sums_to_prediction(library):
    model = make_seeded_model(make_booster(library, 100, early_stopping_rounds=3)).fit(FRAME, Y)
    contributions = model.estimator_.predict_contributions(NEW.to_pandas())
    assert_allclose(contributions.sum(axis=1), model.predict(NEW), atol=1e-4)
    assert FRAME.columns[np.abs(contributions[:, :-1]).mean(axis=0).argmax()] == "city"


@pytest.mark.parametrize("library", NATIVE_LIBRARIES)
def test_predict_contributions_multiclass_sums_to_logits(library):
    X, y = make_classification_data(100, n_classes=3)
    adapter = BoosterAdapter(make_booster(library, 5, classifier=True)).fit(X, y)
    assert_allclose(softmax(adapter.predict_contributions(X).sum(axis=2), axis=1), adapter.predict_proba(X), atol=1e-5)


def test_predict_contributions_histogram_raises():
    with pytest.raises(TypeError, match="computes no SHAP values"):
        BoosterAdapter(make_booster("histogram", 1)).fit(FRAME, Y).predict_contributions(FRAME)
