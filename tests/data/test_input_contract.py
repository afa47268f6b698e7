"""Fit on one spelling of a frame and predict on another: the results are equal, or the error names the column."""

from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from lightgbm import LGBMRegressor
from numpy.testing import assert_array_equal
from polars.testing import assert_frame_equal
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from conformalize import conformal_model
from conformalize.data.containers import as_polars
from conformalize.data.row_hashes import fingerprint_rows, hash_rows
from conformalize.data.schema import InputSchema
from tests.data.spellings import INFERRED, LEVELS, LOSSLESS, build_frame

SPELLINGS = LOSSLESS | INFERRED
FIT_SPELLINGS = [name for name in LOSSLESS if name.startswith(("polars", "pandas"))]


@cache
def spell_frame(kind, has_nulls, spelling, rows=slice(None)):
    return SPELLINGS[spelling](build_frame(kind, has_nulls)[0][rows])


def is_refusal_allowed(kind, spelling):
    """Whether the file format loses the information that identifies the fitted value."""
    return spelling in INFERRED and kind in ("colliding_codes", "long_codes", "date_text", "duration", "zoned_datetime")


def keeps_precision(kind, fit_spelling):
    """A float32 0.1 becomes the Python float 0.10000000149, which is another number than the 0.1 of a CSV file."""
    return (kind, fit_spelling) != ("float32", "pandas_objects")


def call_or_refuse(function, kind, has_nulls, spelling, rows=slice(None)):
    """The result for this spelling, or None after an allowed refusal."""
    try:
        return function(spell_frame(kind, has_nulls, spelling, rows))
    except TypeError as error:
        if not (is_refusal_allowed(kind, spelling) and str(error).startswith("Column 'key' ")):
            raise
        return None


@pytest.mark.parametrize("has_nulls", [False, True])
@pytest.mark.parametrize("kind", LEVELS)
def test_convert_any_pair_of_spellings_gives_equal_frames(kind, has_nulls):
    for fit_spelling in FIT_SPELLINGS if has_nulls else ("polars", "pandas"):
        if not keeps_precision(kind, fit_spelling):
            continue
        X = spell_frame(kind, has_nulls, fit_spelling)
        schema = InputSchema.fit(X)
        expected = schema.convert(X, "test")
        for spelling in SPELLINGS:
            try:
                actual = call_or_refuse(lambda X, schema=schema: schema.convert(X, "test"), kind, has_nulls, spelling)
                if actual is not None:
                    assert_equal_frames(actual, expected)
            except Exception as error:
                error.add_note(f"Fitted on {fit_spelling}, converted from {spelling}.")
                raise


def assert_equal_frames(actual, expected):
    if isinstance(expected, pl.DataFrame):
        assert_frame_equal(*map(cast_enums, (actual, expected)), check_exact=True)
    else:
        assert [dtype.name for dtype in actual.dtypes] == [dtype.name for dtype in expected.dtypes]
        assert actual.astype(object).equals(expected.astype(object))


def cast_enums(frame):
    """Replace an Enum by its text and its codes, since rare categories that no row has are not restored."""
    return frame.with_columns(pl.col(pl.Enum).cast(pl.String), pl.col(pl.Enum).to_physical().name.suffix("_code"))


def stringify_key(X):
    """Dates and mixed dtypes as text, in which any difference of dtype or time zone shows."""
    return np.array([[str(value)] for value in as_polars(X)["key"]])


def build_model(name):
    if name == "one_hot":
        encoder = make_pipeline(FunctionTransformer(stringify_key), OneHotEncoder(handle_unknown="ignore"))
        return conformal_model(make_pipeline(make_column_transformer((encoder, ["key"])), Ridge()), random_state=0)
    booster = LGBMRegressor(
        n_estimators=3, min_child_samples=2, min_data_per_group=2, cat_smooth=0, n_jobs=1, verbose=-1
    )
    mondrian = "key" if name == "mondrian" else None
    return conformal_model(booster, coverage=0.5, mondrian=mondrian, calibration_size=0.5, random_state=0)


@pytest.mark.parametrize("model_name", ["lightgbm", "one_hot", "mondrian"])
@settings(max_examples=25, phases=[Phase.generate])
@given(
    kind=st.sampled_from(list(LEVELS)),
    has_nulls=st.booleans(),
    fit_spelling=st.sampled_from(FIT_SPELLINGS),
    spellings=st.lists(st.sampled_from(list(SPELLINGS)), min_size=3, max_size=3, unique=True),
    row=st.integers(0, 3),
)
def test_predict_any_spelling_or_batch_gives_equal_bounds(model_name, kind, has_nulls, fit_spelling, spellings, row):
    assume(keeps_precision(kind, fit_spelling))
    X, y = spell_frame(kind, has_nulls, fit_spelling), build_frame(kind, has_nulls)[1]
    model = build_model(model_name).fit(X, y)
    expected = model.predict_interval(X)
    assert len(np.unique(expected)) > 2
    for spelling in spellings:
        for rows in (slice(None), slice(row, row + 1)):
            actual = call_or_refuse(model.predict_interval, kind, has_nulls, spelling, rows)
            if actual is not None:
                assert_array_equal(actual, expected[rows], err_msg=spelling)


@pytest.mark.parametrize("kind", ["padded_codes", "enum", "boolean", "int64", "float32", "decimal", "datetime_ms"])
@pytest.mark.parametrize("fit_spelling", ["polars", "pandas", "pandas_objects"])
def test_row_hashes_after_convert_are_equal(fit_spelling, kind):
    X, y = spell_frame(kind, True, fit_spelling), build_frame(kind, True)[1]
    schema = InputSchema.fit(X)
    for spelling in ("pandas_categories", "records", "csv_pandas", "csv_as_text"):
        for rows in (slice(None), slice(0, 1), slice(3, 4)):
            converted = schema.convert(spell_frame(kind, True, spelling, rows), "test")
            assert_array_equal(hash_rows(converted), hash_rows(X)[rows])
            assert_array_equal(fingerprint_rows(converted, y[rows]), fingerprint_rows(X, y)[rows])


def test_predict_dask_frame_matches_columns_by_name():
    dask_frames = pytest.importorskip("dask.dataframe")
    X, y = build_frame("float64", False)
    model = conformal_model(Ridge(), random_state=0).fit(X, y)
    reordered = dask_frames.from_pandas(pd.DataFrame(X.select("x", "key").to_dict()), npartitions=2)
    assert_array_equal(model.predict_interval(reordered), model.predict_interval(X))
