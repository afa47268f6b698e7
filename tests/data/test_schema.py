import pickle
import warnings
import zipfile
from collections import namedtuple
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from xgboost import XGBRegressor

from conformalize import ConformalWarning, conformal_model, from_function, load, save
from conformalize.data.containers import as_polars
from conformalize.data.schema import InputSchema

NOON = datetime(2024, 3, 1, 12)
CONTAINERS = {"polars": lambda frame: frame, "pandas": pl.DataFrame.to_pandas}
parametrize_container = pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)


def list_values(frame):
    return [None if value != value else value for value in as_polars(frame)["key"]]


@parametrize_container
@pytest.mark.parametrize(
    ("fitted", "values", "expected"),
    [
        (["007", "120"], [7, "120", None, 120.0, 9, np.nan], ["007", "120", None, "120", "009", None]),
        (["-07", "12"], [-7, 12, 3], ["-07", "12", "03"]),
        (["A1", "07", "0012"], [12, 7, "A1"], ["0012", "07", "A1"]),
        (["1.0", "2.5"], [1, Decimal("2.50")], ["1.0", "2.5"]),
        (["true", "false"], [True, np.False_, None], ["true", "false", None]),
        ([7, 12], ["007", 12.0, " 3 ", "", True], [7, 12, 3, None, 1]),
        ([7, 12], [7, 2.5], [7, 2.5]),
        ([7, 12], [str(2**60 + 1), 2**60 + 3, 1.0], [2**60 + 1, 2**60 + 3, 1]),
        (pl.Series([7], dtype=pl.UInt8), [-1, 300], [-1, 300]),
        ([0.5], ["1e-3", Decimal("0.100000000000000000"), 2, "nan"], [0.001, 0.1, 2, None]),
        ([True], ["TRUE", "false", 1, 0.0], [True, False, True, False]),
        ([NOON], ["2024-03-01 12:00", "2024-03-01T12:00:00.000", np.datetime64(NOON)], [NOON] * 3),
        ([NOON], [date(2024, 3, 1), "9999-12-31"], [datetime(2024, 3, 1), datetime(9999, 12, 31)]),
        (
            pl.Series([NOON]).dt.replace_time_zone("UTC"),
            ["2024-03-01T14:00+02:00", "2024-03-01T12:00Z", NOON.replace(hour=7, tzinfo=timezone(-timedelta(hours=5)))],
            [datetime.fromisoformat("2024-03-01T12:00Z")] * 3,
        ),
    ],
)
def test_convert_records_gives_each_value_alone_or_in_a_batch(fitted, values, expected, wrap):
    schema = InputSchema.fit(wrap(pl.DataFrame({"key": fitted})))
    assert list_values(schema.convert([{"key": value} for value in values], "test")) == expected
    assert list_values(schema.convert(pd.DataFrame({"key": values}, dtype=object), "test")) == expected
    assert [list_values(schema.convert({"key": value}, "test"))[0] for value in values] == expected


@parametrize_container
@pytest.mark.parametrize(
    ("fitted", "given", "reason"),
    [
        (["7", "007"], [7], "collide"),
        (["+7", "8"], [7], "collide or change"),
        (["Oslo"], [7], "No fitted value is a number"),
        (["7"], [2.0**53], "lose digits"),
        (["True", "true"], [True], "do not determine"),
        (["yes", "no"], [True], "do not determine"),
        ([1.5], ["big"], "'big' is not a number"),
        ([1.5], [NOON], "numbers"),
        ([True], [2], "2 is not 0 or 1"),
        ([True], ["yes"], "'yes' is not a boolean"),
        ([NOON], [1_709_294_400_000], "no time unit"),
        ([NOON], ["03/01/2024"], "ISO 8601"),
        ([NOON], pl.Series([NOON]).dt.replace_time_zone("UTC"), "have a time zone"),
        (pl.Series([NOON]).dt.replace_time_zone("UTC"), [NOON], "no time zone"),
        (pl.Series([NOON], dtype=pl.Datetime("ns")), [datetime(9999, 12, 31)], "range"),
        ([timedelta(1)], [86_400], "fitted dtype"),
        ([[1, 2]], ["[1, 2]"], "fitted dtype"),
    ],
)
def test_convert_other_values_raises_with_name_and_dtypes(fitted, given, reason, wrap):
    X, new = wrap(pl.DataFrame({"key": fitted})), wrap(pl.DataFrame({"key": given}))
    with pytest.raises(TypeError, match=reason) as error:
        InputSchema.fit(X).convert(new, "test")
    assert str(error.value).startswith("Column 'key' ")
    assert f"dtype {new['key'].dtype}, but had dtype {X['key'].dtype} at fit" in str(error.value)


def test_convert_time_of_day_for_date_raises():
    with pytest.raises(TypeError, match="has a time of day"):
        InputSchema.fit(pl.DataFrame({"key": [NOON.date()]})).convert({"key": NOON}, "test")


@parametrize_container
def test_convert_identifier_column_restores_padding(wrap):
    identifiers = pl.int_range(30_000, eager=True)
    X = wrap(identifiers.cast(pl.String).str.zfill(6).to_frame("key"))
    schema = InputSchema.fit(X)
    assert list_values(schema.convert(identifiers.to_frame("key"), "test")) == list_values(X)
    assert len(pickle.dumps(schema)) < 2000


@parametrize_container
def test_convert_fitted_form_returns_the_same_object(wrap):
    X = wrap(pl.DataFrame({"a": [1.0, None], "b": ["x", "y"], "c": pl.Series(["u", "v"], dtype=pl.Enum(["v", "u"]))}))
    schema = InputSchema.fit(X)
    for _ in range(2):
        assert schema.convert(X, "test") is X


@pytest.mark.parametrize("marker", [None, np.nan])
def test_convert_polars_floats_get_the_fitted_missing_marker(marker):
    schema = InputSchema.fit(pl.DataFrame({"key": [1.0, marker]}))
    for _ in range(2):
        converted = schema.convert(pl.DataFrame({"key": [None, np.nan]}), "test")["key"]
        assert converted.null_count() == (2 if marker is None else 0)
        schema.convert(pl.DataFrame({"key": [1.0]}), "test")


def test_convert_missing_key_or_repeated_column_raises():
    schema = InputSchema.fit(pl.DataFrame({"a": [1], "b": [2]}))
    with pytest.raises(ValueError, match="lacks the column 'b' in record 1"):
        schema.convert([{"a": 1, "b": 2}, {"a": 1}], "test")
    with pytest.raises(ValueError, match="more than one column named 'a'"):
        schema.convert(pd.DataFrame([[1, 2, 3]], columns=["a", "b", "a"]), "test")


def test_convert_named_tuples_matches_fields_by_name():
    rows = [namedtuple("Row", "b a")(2, 1)]
    assert InputSchema.fit(pl.DataFrame({"a": [1], "b": [2]})).convert(rows, "test").rows() == [(1, 2)]


def test_convert_for_arrays_restores_dtype_and_spelling():
    converted = InputSchema.fit(np.ones((2, 2), np.float32)).convert([["0.1", None], [2, 0.1]], "test")
    assert_array_equal(converted, np.array([[0.1, np.nan], [2, 0.1]], np.float32), strict=True)
    for fitted in ([["007", 1.5]], np.array([["007", 1.5]], object)):
        assert InputSchema.fit(fitted).convert(np.array([[7.0, 2.0]]), "test").tolist() == [["007", 2.0]]


def test_restrict_key_column_reads_nan_as_null():
    schema = InputSchema.fit(pd.DataFrame({"key": pd.Categorical([0.5])})).restrict([], ["key"])
    assert schema.convert(pd.DataFrame({"key": [np.nan, 2.0, 0.5]}), "test")["key"].cat.codes.tolist() == [-1, 1, 0]


def test_convert_text_restores_interval_categories():
    X = pd.DataFrame({"key": pd.cut([1, 5], [0, 3, 9])})
    pd.testing.assert_frame_equal(InputSchema.fit(X).convert(X.astype(str), "test"), X)


@parametrize_container
@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["oslo", "rome"])])
def test_convert_large_batch_of_unseen_categories_warns(dtype, wrap):
    schema = InputSchema.fit(wrap(pl.DataFrame({"city": ["oslo"] * 9 + ["rome"]}, {"city": dtype})))
    with pytest.warns(ConformalWarning, match="None of the 100 values in column 'city'.*'OSLO'"):
        schema.convert(wrap(pl.DataFrame({"city": ["OSLO"] * 100})), "test")
    with warnings.catch_warnings(action="error"):
        for cities in (["OSLO"] * 99, ["OSLO"] * 200 + ["rome"], [None] * 200):
            schema.convert(wrap(pl.DataFrame({"city": cities})), "test")
        schema.restrict([]).convert(wrap(pl.DataFrame({"city": ["OSLO"] * 100})), "test")


@pytest.mark.filterwarnings("error")
def test_convert_new_identifiers_does_not_warn():
    identifiers = pl.DataFrame({"key": [f"id{index}" for index in range(400)]})
    assert InputSchema.fit(identifiers[:200]).convert(identifiers[200:], "test").equals(identifiers[200:])


def measure_key_length(X):
    return np.array([len(key) for key in X["key"]], float)


EMAILS = ["frequent"] * 5 + ["ann@example.com"] * 4 + ["bob@example.com"]
EMAIL_ENUM = pl.Enum(["bob@example.com", "unused@example.com", "frequent", "ann@example.com"])


@parametrize_container
@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, EMAIL_ENUM])
def test_save_schema_holds_no_rare_text_and_restores_it(dtype, wrap, tmp_path):
    X = wrap(pl.DataFrame({"key": EMAILS}, {"key": dtype}))
    model = conformal_model(from_function(measure_key_length), coverage=0.5).fit(X, np.arange(10.0))
    save(model, tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as archive:
        content = b"".join(map(archive.read, archive.namelist())) + pickle.dumps(model)
    assert b"frequent" in content
    assert b"example.com" not in content
    loaded = load(tmp_path / "model", trusted=[measure_key_length])
    assert loaded.predict({"key": EMAILS}).tolist() == list(map(len, EMAILS))
    assert b"frequent" not in pickle.dumps(InputSchema.fit(X).restrict([]))


@parametrize_container
def test_convert_rare_category_keeps_its_code(wrap):
    schema = InputSchema.fit(wrap(pl.DataFrame({"key": EMAILS}, {"key": EMAIL_ENUM})))
    column = schema.convert({"key": ["ann@example.com", "frequent", "new"]}, "test")["key"]
    codes = column.to_physical().cast(int).fill_null(-1) if isinstance(column, pl.Series) else column.cat.codes
    assert list(codes) == [3, 2, -1]


@parametrize_container
def test_restrict_key_column_keeps_unseen_categories(wrap):
    schema = InputSchema.fit(wrap(pl.DataFrame({"key": EMAILS}, {"key": EMAIL_ENUM}))).restrict([], ["key"])
    values = ["new", None, "bob@example.com", "newer", "new"]
    assert list_values(schema.convert({"key": values}, "test")) == values


@parametrize_container
@pytest.mark.parametrize("fitted", [[1.5], [1], ["a"], [NOON], [True], pl.Series(["a"], dtype=pl.Enum(["a"]))])
def test_restrict_accepts_any_value_in_other_columns(fitted, wrap):
    schema = InputSchema.fit(wrap(pl.DataFrame({"other": fitted, "key": ["07"]}))).restrict(["key"])
    for values in (["text"], [2.5], [NOON], [[1, 2]], [None], [object()], [1, "a"]):
        columns = {"other": values, "key": [7] * len(values)}
        for X in (columns, pd.DataFrame(columns)):
            assert list(schema.convert(X, "test")["key"]) == ["07"] * len(values)
    with pytest.raises(TypeError, match="Column 'key'"):
        schema.convert({"other": 1, "key": NOON}, "test")


@pytest.mark.parametrize(
    "booster",
    [
        LGBMRegressor(n_estimators=5, min_child_samples=1, min_data_per_group=1, cat_smooth=0, n_jobs=1, verbose=-1),
        XGBRegressor(n_estimators=5, n_jobs=1, enable_categorical=True),
    ],
)
def test_predict_frozen_booster_reads_rare_categories_from_text(booster):
    X = pd.DataFrame({"key": pd.Categorical(EMAILS * 10), "x": np.arange(100.0) % 7})
    y = X["key"].cat.codes * 5.0
    model = conformal_model(FrozenEstimator(booster.fit(X, y)), coverage=0.5).fit(X[:10], y[:10] + 1)
    expected = booster.predict(X[:10])
    assert len(set(expected)) > 1
    assert_array_equal([model.predict(record)[0] for record in X[:10].to_dict("records")], expected)


@parametrize_container
@pytest.mark.parametrize("method", ["inductive", "pid"])
def test_predict_column_names_are_not_patterns(method, wrap):
    rng = np.random.default_rng(0)
    names = ["*", "^a.*$", "^b$", "^.*$", "ab"]
    days = pl.Series(np.arange(600)).cast(pl.Date)
    columns = [rng.choice(["01", "02"], 600), rng.choice([0.5, np.nan], 600), days, rng.random(600), rng.random(600)]
    results = []
    for keys in (list("vwxyz"), names):
        X = pl.DataFrame(dict(zip(keys, columns, strict=True)))
        model = conformal_model(
            LGBMRegressor(n_estimators=3, n_jobs=1, verbose=-1), method, mondrian=keys[:2], random_state=0
        )
        model.fit(wrap(X), keys[3])
        results.append(model.predict_interval(pl.DataFrame({**X.to_dict(), keys[0]: X.to_series(0).cast(int)})))
    assert_array_equal(*results)


@pytest.mark.parametrize("wrap", [list, np.array, pl.Series, pd.Series, lambda y: pl.Series(y, dtype=pl.Categorical)])
def test_fit_numeric_target_as_text_gives_the_same_bounds(wrap):
    X, y = np.arange(50.0)[:, None], np.sin(np.arange(50))
    expected = conformal_model(Ridge(), random_state=0).fit(X, y).predict_interval(X)
    model = conformal_model(Ridge(), random_state=0).fit(X, wrap(list(map(repr, y.tolist()))))
    assert_array_equal(model.predict_interval(X), expected)
