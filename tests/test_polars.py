import numpy as np
import polars as pl
import pytest
from conformalize_polars import predict_expr
from lightgbm import LGBMClassifier, LGBMRegressor
from polars.testing import assert_frame_equal
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from conformalize import conformal_model, emp_coverage, from_function, predict_frame
from tests.synthetic import convert_to_container, make_mixed_frame, make_regression_data

FRAME, PRICE = make_mixed_frame(600)
PRICE_CLASS = pl.Series(np.where(PRICE > 5, "dear", np.where(PRICE > 0, "fair", "cheap"))).cast(
    pl.Enum(["fair", "dear", "cheap"])
)


@pytest.fixture(scope="module", params=["intervals", "sets"])
def model_and_target(request):
    if request.param == "intervals":
        return conformal_model(LGBMRegressor(n_estimators=5, verbose=-1), "cv+").fit(FRAME, PRICE), pl.Series(PRICE)
    return conformal_model(LGBMClassifier(n_estimators=5, verbose=-1), "aps", allow_empty=True).fit(
        FRAME, PRICE_CLASS
    ), PRICE_CLASS


@pytest.mark.parametrize("coverage", [None, [0.3, 0.9]])
def test_predict_every_interface_matches_predict_frame(model_and_target, coverage):
    model, y = model_and_target
    frame, expected = FRAME[:, ::-1].with_columns(y=y), model.predict_frame(FRAME, coverage)
    assert_frame_equal(frame.select(predict_expr(model, coverage)).unnest("conformal"), expected)
    assert_frame_equal(frame.conformal.predict(model, coverage), frame.hstack(expected))
    assert_frame_equal(frame.lazy().conformal.predict(model, coverage).collect(), frame.hstack(expected))
    assert_frame_equal(model.predict_frame(frame.lazy(), coverage).collect(), expected)
    assert_frame_equal(frame.clear().conformal.predict(model, coverage), frame.hstack(expected).clear())


def test_predict_streamed_parquet_matches_predict_frame(model_and_target, tmp_path):
    model, _ = model_and_target
    pl.concat([FRAME] * 50).write_parquet(tmp_path / "in.parquet", row_group_size=1000)
    pl.scan_parquet(tmp_path / "in.parquet").conformal.predict(model).sink_parquet(tmp_path / "out.parquet")
    expected = pl.concat([model.predict_frame(FRAME)] * 50)
    assert_frame_equal(pl.read_parquet(tmp_path / "out.parquet", columns=expected.columns), expected)


def test_predict_scan_calls_model_in_batches(tmp_path):
    batch_sizes = []
    model = conformal_model(from_function(lambda X: batch_sizes.append(len(X)) or X["x"])).fit(
        pl.DataFrame({"x": [0] * 20}), range(20)
    )
    batch_sizes.clear()
    pl.DataFrame({"x": range(400_000)}).write_parquet(tmp_path / "in.parquet", row_group_size=10_000)
    pl.scan_parquet(tmp_path / "in.parquet").conformal.predict(model).sink_parquet(tmp_path / "out.parquet")
    assert sum(batch_sizes) == 400_000
    assert len(batch_sizes) > 7  # one call with all rows would be split into 7 batches


def test_coverage_overall_and_by_group_matches_emp_coverage(model_and_target):
    model, y = model_and_target
    predicted = FRAME.with_columns(y=y).conformal.predict(model)
    assert predicted.conformal.coverage("y")["emp_coverage"].item() == emp_coverage(y, model.predict_frame(FRAME))
    for row in predicted.lazy().conformal.coverage("y", by="city").collect().iter_rows(named=True):
        rows = predicted.filter(pl.col("city").eq_missing(row["city"]))
        assert (row["n_rows"], row["emp_coverage"]) == (len(rows), emp_coverage(rows["y"], model.predict_frame(rows)))
    partly_labelled = predicted.with_columns(y=pl.when(pl.int_range(pl.len()) < 100).then("y"))
    assert partly_labelled.conformal.coverage("y")["n_rows"].item() == 100
    levels = FRAME.with_columns(y=y).conformal.predict(model, [0.5, 0.975]).conformal.coverage("y")
    assert levels["emp_coverage_50"].item() < levels["emp_coverage_97_5"].item()


def test_predict_existing_or_missing_columns_raise(model_and_target):
    model, _ = model_and_target
    predicted = FRAME.conformal.predict(model)
    with pytest.raises(ValueError, match="pass a prefix"):
        predicted.conformal.predict(model)
    assert predicted.conformal.predict(model, prefix="again_")["again_prediction"].equals(predicted["prediction"])
    with pytest.raises(ValueError, match="'city'"):
        FRAME.drop("city").lazy().conformal.predict(model)
    with pytest.raises(ValueError, match="no bounds or sets"):
        FRAME.conformal.coverage("rooms")


def test_predict_pipeline_array_and_pattern_names_match_predict_frame():
    X, y = make_regression_data(100)
    frame = convert_to_container(X, "polars").rename({"c0": "^c.$"})
    pipeline = make_pipeline(StandardScaler(), conformal_model(Ridge())).fit(frame, y)
    assert_frame_equal(frame.conformal.predict(pipeline)[:, 3:], predict_frame(pipeline, frame))
    on_array = conformal_model(Ridge()).fit(X[:, 1:], y)
    assert_frame_equal(frame.conformal.predict(on_array, columns=["c1", "c2"])[:, 3:], on_array.predict_frame(X[:, 1:]))


@pytest.mark.parametrize("name", ["^a.*$", "*"])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_coverage_pattern_names_are_literal(name, is_lazy):
    frame = pl.DataFrame({name: [1, 1, 2, 2], "ab": range(4), "y": [0, 0, 0, 9], "lower": -1.0, "upper": 1.0})
    frame = frame.lazy() if is_lazy else frame
    for by in (name, [name]):
        assert frame.conformal.coverage("y", by=by).lazy().collect().rows() == [(1, 2, 1.0, 2.0), (2, 2, 0.5, 2.0)]
    assert frame.conformal.coverage(name).lazy().collect().rows() == [(4, 0.5, 2.0)]
    with pytest.raises(ValueError, match="by names the columns"):
        frame.conformal.coverage("y", by="^y$")


@pytest.mark.parametrize("name", ["^a.*$", "*"])
def test_predict_pattern_names_are_literal(name):
    X, y = make_regression_data(100)
    frame = pl.DataFrame(X, [name, "ab", "c"], orient="row")
    model = conformal_model(Ridge()).fit(frame, y)
    assert_frame_equal(frame.lazy().conformal.predict(model).collect()[:, 3:], model.predict_frame(X))


def test_predict_dates_as_text_match_predict_frame(model_and_target):
    model, _ = model_and_target
    text_frame = FRAME.cast({"day": pl.String, "kind": pl.String}).lazy()
    assert_frame_equal(text_frame.select(predict_expr(model)).unnest("conformal").collect(), model.predict_frame(FRAME))


def test_predict_one_sided_fitted_levels_match_predict_frame():
    X, y = make_regression_data(200)
    frame = convert_to_container(X, "polars").with_columns(y=y)
    model = conformal_model(Ridge(), coverage=[0.5, 0.9], side="upper").fit(frame, "y")
    predicted = frame.lazy().conformal.predict(model).collect()
    assert_frame_equal(predicted[:, 4:], model.predict_frame(frame))
    assert (
        predicted.conformal.coverage("y")["emp_coverage_50"].item() == (predicted["y"] <= predicted["upper_50"]).mean()
    )
