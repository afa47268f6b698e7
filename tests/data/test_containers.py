import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from conformalize import ConformalWarning, conformal_model
from conformalize.data.containers import as_polars
from tests.synthetic import (
    CONTAINERS,
    CentroidClassifier,
    compute_coverage_mask,
    convert_to_container,
    make_classification_data,
    make_mixed_frame,
    make_regression_data,
)

X, Y = make_regression_data(200)
FRAME, PRICE = make_mixed_frame(400)
LIGHTGBM = LGBMRegressor(n_estimators=10, verbose=-1)


@pytest.mark.parametrize("method", ["inductive", "cqr", "cv+", "jackknife+", "jackknife+ab"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_predict_interval_other_container_gives_equal_bounds(container, method):
    model = conformal_model(Ridge(), method, n_resamples=5, random_state=0)
    expected = model.fit(X, Y).predict_interval(X)
    model.fit(convert_to_container(X, container), convert_to_container(Y[:, None], container))
    for other in (
        *(convert_to_container(X, other) for other in CONTAINERS),
        X.tolist(),
        convert_to_container(X, "polars").lazy(),
    ):
        assert_allclose(model.predict_interval(other), expected)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("container", ["pandas", "polars"])
def test_predict_interval_reordered_columns_match_by_name(container, frozen):
    frame = convert_to_container(X, container)
    base = FrozenEstimator(LGBMRegressor(**LIGHTGBM.get_params()).fit(frame, Y)) if frozen else LIGHTGBM
    model = conformal_model(base, random_state=0)
    expected = model.fit(frame, Y).predict_interval(frame)
    shuffled = convert_to_container(np.c_[X, Y], container)[["c3", "c2", "c0", "c1"]]
    assert_array_equal(model.predict_interval(shuffled), expected)
    if frozen:
        assert_array_equal(model.fit(shuffled, Y).predict_interval(frame), expected)
    with pytest.raises(ValueError, match="lacks the column 'c1'"):
        model.predict_interval(frame[["c0", "c2"]])


@pytest.mark.parametrize("text_dtype", ["str", "object", "string", "category"])
@pytest.mark.parametrize("fitted_on", ["pandas", "polars"])
def test_predict_interval_text_nulls_agree_in_pandas_and_polars(fitted_on, text_dtype):
    polars = FRAME.select("city", "grade")
    frames = {"polars": polars, "pandas": polars.to_pandas().astype({"city": text_dtype})}
    frames["pandas"].loc[polars["city"].is_null().to_numpy(), "city"] = (
        None  # pandas 2 converts None to the text "None"
    )
    encoder = make_column_transformer((OneHotEncoder(), ["city", "grade"]))
    base = LIGHTGBM if text_dtype == "string" else make_pipeline(encoder, Ridge())  # the encoder refuses pd.NA
    model = conformal_model(base, random_state=0).fit(frames[fitted_on], PRICE)
    assert_array_equal(model.predict_interval(frames["pandas"]), model.predict_interval(frames["polars"]))


def test_predict_text_in_numeric_column_raises_with_name():
    for container in ("pandas", "polars"):
        model = conformal_model(LIGHTGBM).fit(convert_to_container(X, container), Y)
        with pytest.raises(TypeError, match="'c1' holds text"):
            model.predict(convert_to_container(X, "polars").with_columns(c1=pl.lit("big")))


def test_predict_frame_pandas_input_keeps_index_and_shape():
    model = conformal_model(Ridge(), random_state=0).fit(convert_to_container(X, "pandas"), pd.Series(Y))
    indexed = convert_to_container(X[:3], "pandas").set_axis([7, 3, 9])
    frame = model.predict_frame(indexed, [0.8, 0.975])
    assert frame.index.tolist() == [7, 3, 9]
    assert list(frame) == ["prediction", "lower_80", "upper_80", "lower_97_5", "upper_97_5"]
    assert_allclose(frame[["lower_80", "upper_80"]], model.predict_interval(X[:3], 0.8))
    for n in (0, 1):
        assert (model.predict_frame(indexed[:n]).shape, model.predict(indexed[:n]).shape) == ((n, 3), (n,))
        assert model.predict_interval(indexed[:n], [0.8]).shape == (n, 2, 1)


def test_predict_set_zero_or_one_row_keeps_shape():
    rows, y = make_classification_data(100)
    model = conformal_model(CentroidClassifier(), "aps").fit(convert_to_container(rows, "pandas"), y)
    for n in (0, 1):
        batch = convert_to_container(rows[:n], "pandas")
        assert model.predict_set(batch).shape == model.predict_p_values(batch).shape == (n, 4)
        assert list(model.predict_frame(batch)) == ["prediction", "prediction_set", "set_size"]


@pytest.mark.parametrize("method", ["inductive", "cqr", "cv+", "jackknife+"])
def test_fit_sparse_matrix_matches_dense(method):
    model = conformal_model(Ridge(tol=1e-12), method, random_state=0)
    expected = model.fit(X[:90], Y[:90]).predict_interval(X)
    assert_allclose(
        model.fit(sparse.coo_matrix(X[:90]), Y[:90]).predict_interval(sparse.csc_array(X)), expected, rtol=1e-6
    )


@pytest.mark.parametrize("wrap", [list, np.array, pd.Series, pl.Series])
def test_fit_documents_in_any_container_gives_equal_sets(wrap):
    rng = np.random.default_rng(0)
    words = rng.choice(["good", "fine", "poor", "awful", "film", "plot", "cast"], (300, 6))
    texts, stars = [" ".join(row) for row in words], (words == "good").sum(axis=1) + rng.normal(size=300)
    classifier = conformal_model(make_pipeline(TfidfVectorizer(), LogisticRegression()), "aps", random_state=0)
    expected = classifier.fit(texts, stars > 1).predict_set(texts)
    assert_array_equal(classifier.fit(wrap(texts), stars > 1).predict_set(wrap(texts)), expected)
    regressor = conformal_model(make_pipeline(TfidfVectorizer(), Ridge()), nonconformity="normalized", random_state=0)
    assert (
        0.8
        < compute_coverage_mask(regressor.fit(wrap(texts), stars).predict_interval(wrap(texts)), stars).mean()
        < 0.98
    )


class DuckTypedModel:
    """Has no tags, and no get_params."""

    def __init__(self, columns):
        self.columns = list(columns)

    def fit(self, X, y):
        self.model = (LogisticRegression() if y.dtype == bool else Ridge()).fit(X[:, self.columns], y)

    def predict(self, X):
        return self.model.predict(X[:, self.columns])

    def predict_proba(self, X):
        return self.model.predict_proba(X[:, self.columns])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("task", "reference", "y"), [("regression", Ridge(), Y), ("classification", LogisticRegression(), Y > 20)]
)
def test_fit_duck_typed_model_matches_estimator(task, reference, y, frozen):
    duck_typed = DuckTypedModel(range(3))
    with pytest.raises(TypeError, match="task='regression'"):
        conformal_model(duck_typed)
    if frozen:
        duck_typed.fit(X, y)
        duck_typed, reference = FrozenEstimator(duck_typed), FrozenEstimator(reference.fit(X, y))
    method = "inductive" if frozen else "cv+"
    actual, expected = (
        conformal_model(m, method, task=task, random_state=0).fit(X, y) for m in (duck_typed, reference)
    )
    pd.testing.assert_frame_equal(actual.predict_frame(pd.DataFrame(X)), expected.predict_frame(pd.DataFrame(X)))
    assert frozen or not hasattr(duck_typed, "model")


def test_fit_function_calibrates_on_all_rows():
    model = conformal_model(lambda X: X[:, 0], task="regression").fit(X, Y)
    assert (model.n_calibration_, model.predict(X).tolist()) == (200, X[:, 0].tolist())


def test_predict_frame_named_targets_prefixes_columns():
    y = pl.DataFrame({"price": Y, "rent": -Y / 10})
    model = conformal_model(LIGHTGBM, "cqr", random_state=0).fit(X, y)
    frame, bounds = model.predict_frame(X), model.predict_interval(X)
    assert frame.columns == [f"{name}_{part}" for name in y.columns for part in ("prediction", "lower", "upper")]
    assert_array_equal(frame["rent_lower", "rent_upper"], bounds[:, 1])
    assert model.predict_interval(X, [0.5, 0.9]).shape == (200, 2, 2, 2)
    new_X, price = make_regression_data(200, seed=1)
    new_y = pl.DataFrame({"price": price, "rent": -price / 10})
    expected = model.calibrate(new_X, new_y).predict_interval(X)
    assert_array_equal(model.calibrate(new_X, new_y["rent", "price"]).predict_interval(X), expected)


@pytest.mark.parametrize("mondrian", ["city", ["grade", "new"], "rooms", lambda X: X["size [m²]"] > 0])
def test_mondrian_column_or_function_calibrates_each_category(mondrian):
    model = conformal_model(
        FrozenEstimator(conformal_model(LIGHTGBM).fit(FRAME, PRICE)), mondrian=mondrian, coverage=0.5
    )
    new, y = make_mixed_frame(3000, seed=1)
    frame = model.fit(new, y).predict_frame(new.to_pandas())
    keys = mondrian(new).to_frame() if callable(mondrian) else new.select(mondrian)
    actual = keys.with_columns(
        error=np.abs(y - frame["prediction"].to_numpy()), half_width=(frame.upper - frame.prediction).to_numpy()
    )
    for _, rows in actual.group_by(keys.columns):
        assert_allclose(rows["half_width"], rows["error"].sort()[len(rows) // 2])
    assert "within each Mondrian category" in model.guarantee_


@pytest.mark.parametrize("method", ["inductive", "cv+"])
def test_mondrian_unseen_category_is_unbounded(method):
    known, new = FRAME.drop_nulls("city"), FRAME[:2].with_columns(city=pl.Series(["Rome", "Kyiv"]))
    y = PRICE[: len(known)]
    with pytest.warns(ConformalWarning, match="never seen in calibration"):
        bounds = conformal_model(LIGHTGBM, method, mondrian="city", random_state=0).fit(known, y).predict_interval(new)
    assert np.isinf(bounds).tolist() == [[False, False], [True, True]]
    classifier = conformal_model(LGBMClassifier(n_estimators=3, verbose=-1), method, mondrian="city", coverage=0.5)
    with pytest.warns(ConformalWarning, match="all labels"):
        assert classifier.fit(known, y > 1).predict_set(new)[1].all()


def test_mondrian_interval_categories_match_text_categories():
    def bins(X):
        return pd.cut(X["c1"], [-9, 0, 9])

    frame = convert_to_container(X, "pandas").assign(size=bins)
    named = frame.assign(size=np.where(X[:, 1] > 0, "large", "a small"))
    expected = conformal_model(LIGHTGBM, mondrian="size", random_state=0).fit(named, Y).predict_interval(named)
    for mondrian in ("size", bins, lambda X: bins(X).array):
        model = conformal_model(LIGHTGBM, mondrian=mondrian, random_state=0).fit(frame, Y)
        assert_array_equal(model.predict_interval(frame), expected)


def test_predict_set_token_lists_is_independent_of_batch():
    rng = np.random.default_rng(0)
    tokens = [rng.choice(list("abcdef"), rng.integers(1, 9)).tolist() for _ in range(200)]
    base = make_pipeline(TfidfVectorizer(analyzer=list), LogisticRegression())
    model = conformal_model(base, "aps", allow_empty=True).fit(tokens, ["a" in row for row in tokens])
    assert_array_equal([model.predict_set([row], 0.5)[0] for row in tokens[:30]], model.predict_set(tokens, 0.5)[:30])


@pytest.mark.parametrize("count", [0, 1, 4, 20_000])
@pytest.mark.parametrize("names", [["a"], ["", "*", "^a.*$", 0]])
def test_as_polars_float_frame_keeps_names_and_values(names, count):
    values = np.random.default_rng(0).choice([0.5, -2.0, np.nan], (count, len(names)))
    frame = as_polars(pd.DataFrame(values, columns=names))
    assert frame.schema == dict.fromkeys(map(str, names), pl.Float64)
    assert_array_equal(np.column_stack([column.to_numpy() for column in frame]), values)


def test_as_polars_pandas_column_of_object_arrays_gives_lists():
    frame = pl.DataFrame({"labels": [[], ["cat", "dog"]]})
    assert as_polars(frame.to_pandas()).equals(frame)


@pytest.mark.parametrize("convert", [pl.DataFrame.lazy, pl.DataFrame.to_arrow, pl.DataFrame.to_dicts])
def test_calibrate_reordered_targets_in_named_container_are_matched_by_name(convert):
    (X, y), (new_X, new_y) = make_regression_data(100), make_regression_data(100, seed=1)
    model = conformal_model(Ridge(), random_state=0).fit(X, convert(pl.DataFrame({"a": y, "b": -y})))
    expected = model.calibrate(new_X, np.c_[new_y, -new_y]).predict_frame(X)
    reordered = convert(pl.DataFrame({"b": -new_y, "a": new_y}))
    assert "a_lower" in expected
    for rows in (new_X, pl.LazyFrame(new_X, orient="row")):
        assert model.calibrate(rows, reordered).predict_frame(X).equals(expected)
