"""A real two-core Spark session gives the results of one process."""

import os
import sys
from datetime import datetime

import conformalize_mlflow
import conformalize_spark
import mlflow
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import OneClassSVM
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from conformalize import conformal_model, predict_frame

pytestmark = pytest.mark.spark

FEATURES = ["x.1", "shop"]


@pytest.fixture(scope="module")
def spark():
    from pyspark.sql import SparkSession

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",  # faster startup
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "3",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "400",
    }
    session = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    yield session
    session.stop()


def generate_rows(n, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    y = x + rng.normal(size=n)
    shop = pl.Series(rng.choice(["a", "b", "c"], n)).scatter(np.arange(0, n, 7), None)
    label = np.array(["low", "mid", "high"])[np.digitize(y, [-1, 1])]
    return pl.DataFrame({"row": np.arange(n), "shop": shop, "x.1": x, "y": y, "label": label})


TRAIN, NEW = generate_rows(600, 0), generate_rows(2500, 1)


@pytest.fixture(scope="module")
def frame(spark):
    return spark.createDataFrame(NEW.to_arrow()).repartitionByRange(3, "row").sortWithinPartitions("row").cache()


def build_pipeline(model):
    return make_pipeline(make_column_transformer((OneHotEncoder(), ["shop"]), remainder="passthrough"), model)


def build_regressor(**params):
    return conformal_model(build_pipeline(DecisionTreeRegressor(max_depth=3)), random_state=0, **params)


def build_classifier(**params):
    return conformal_model(build_pipeline(DecisionTreeClassifier(max_depth=3)), random_state=0, **params)


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (build_regressor(method="cv+", mondrian="shop"), TRAIN["y"]),
        (build_classifier(method="aps", allow_empty=True), TRAIN["label"].cast(pl.Categorical)),
        (build_classifier(), (TRAIN["y"] > 0).cast(pl.UInt8)),
    ],
)
def test_predict_matches_local_prediction(frame, model, labels):
    model.fit(TRAIN[FEATURES], labels)
    actual = pl.DataFrame(conformalize_spark.predict(model, frame, [0.5, 0.9]).toArrow())
    expected = NEW.hstack(model.predict_frame(NEW, [0.5, 0.9]))
    assert actual.columns == expected.columns
    assert actual.rows() == expected.rows()


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (build_regressor(mondrian="shop", likelihood_ratio=lambda X: np.exp(X["x.1"].to_numpy() / 4)), "y"),
        (build_regressor(method="pid"), "y"),
        (build_regressor(multioutput="joint"), ["y", "row"]),
        (build_classifier(method="aps", mondrian="class"), "label"),
    ],
)
def test_calibrate_matches_local_calibration(frame, model, target):
    local = clone(model).fit(TRAIN[FEATURES], TRAIN[target]).calibrate(NEW, NEW[target])
    assert conformalize_spark.calibrate(model.fit(TRAIN[FEATURES], TRAIN[target]), frame, target) is model
    assert model.n_calibration_ == len(NEW)
    assert_frame_equal(model.predict_frame(TRAIN), local.predict_frame(TRAIN), check_exact=True)


def test_calibrate_unfitted_frozen_model_uses_all_rows(frame):
    frozen = FrozenEstimator(build_pipeline(DecisionTreeRegressor(max_depth=3)).fit(TRAIN[FEATURES], TRAIN["y"]))
    model = conformalize_spark.calibrate(conformal_model(frozen), frame, "y")
    errors = np.sort(np.abs(NEW["y"].to_numpy() - frozen.predict(NEW[FEATURES])))
    assert np.diff(model.predict_interval(TRAIN[:1])).item() / 2 == pytest.approx(errors[2250], rel=1e-12)
    with pytest.raises(ValueError, match="has to learn"):
        conformalize_spark.calibrate(conformal_model(frozen, nonconformity="normalized"), frame, "y")


def test_predict_array_model_requires_columns(frame):
    model = conformal_model(Ridge()).fit(TRAIN[["x.1"]].to_numpy(), TRAIN["y"])
    with pytest.raises(ValueError, match="columns="):
        conformalize_spark.predict(model, frame)
    actual = conformalize_spark.predict(model, frame.where("row < 5"), columns=["x.1"], prefix="y_").toArrow()
    np.testing.assert_allclose(actual["y_upper"], model.predict_interval(NEW[:5, ["x.1"]])[:, 1])


def test_invalid_input_raises_and_keeps_model_state(frame):
    model = build_regressor().fit(TRAIN[FEATURES], TRAIN["y"])
    before = model.predict_frame(TRAIN)
    with pytest.raises(ValueError, match="no columns named \\['shop'\\]"):
        conformalize_spark.predict(model, frame.drop("shop"))
    with pytest.raises(ValueError, match="already has"):
        conformalize_spark.predict(model, frame.withColumnRenamed("y", "Lower"))
    with pytest.raises(TypeError, match="Spark DataFrame"):
        conformalize_spark.predict(model, NEW)
    with pytest.raises(ValueError, match="2,500 rows would take 50,000 bytes"):
        conformalize_spark.calibrate(model, frame, "y", max_driver_bytes=49_999)
    with pytest.raises(ValueError, match="no rows"):
        conformalize_spark.calibrate(model, frame.limit(0), "y")
    with pytest.raises(ValueError, match="calibrates while it fits"):
        conformalize_spark.calibrate(build_regressor(method="cv+").fit(TRAIN[FEATURES], TRAIN["y"]), frame, "y")
    last_is_null = frame.selectExpr("shop", "`x.1`", "if(row = 2499, null, y) as y")
    with pytest.raises(Exception, match="y has NaN, null or infinity"):
        conformalize_spark.calibrate(model, last_is_null, "y")
    assert_frame_equal(model.predict_frame(TRAIN), before)


@pytest.fixture
def tokyo_spark(spark):
    time_zone = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    yield spark
    spark.conf.set("spark.sql.session.timeZone", time_zone)


def generate_hourly_rows(time_zone):
    times = pl.datetime_range(datetime(2026, 1, 1), datetime(2026, 1, 13), "1h", time_zone=time_zone, eager=True)
    return pl.DataFrame({"time": times, "y": times.dt.hour() + np.random.default_rng(0).normal(size=len(times))})


def build_hour_extractor():
    return FunctionTransformer(lambda X: X["time"].dt.hour().to_frame())


@pytest.mark.parametrize("time_zone", [None, "Europe/Oslo"])
def test_session_time_zone_matches_local_results(tokyo_spark, time_zone):
    rows = generate_hourly_rows(time_zone)
    train, test = rows[:144], rows[144:]
    model = conformal_model(make_pipeline(build_hour_extractor(), Ridge()), random_state=0).fit(train, "y")
    local = clone(model).fit(train, "y").calibrate(test, "y")
    spark_df = tokyo_spark.createDataFrame(test.to_arrow())
    assert dict(spark_df.dtypes)["time"] == "timestamp"
    conformalize_spark.calibrate(model, spark_df, "y")
    actual = pl.DataFrame(conformalize_spark.predict(model, spark_df).toArrow())
    assert_frame_equal(actual[:, 2:], local.predict_frame(test))
    assert actual["time"].equals(pl.DataFrame(spark_df.toArrow())["time"])


def test_predict_timestamp_of_unknown_fitted_zone_raises(tokyo_spark):
    rows = generate_hourly_rows(None)
    pipeline = make_pipeline(build_hour_extractor(), conformal_model(Ridge())).fit(rows[["time"]], rows["y"])
    spark_df = tokyo_spark.createDataFrame(rows.to_arrow())
    with pytest.raises(ValueError, match=r"'Asia/Tokyo'.*timestamp_ntz"):
        conformalize_spark.predict(pipeline, spark_df)
    actual = conformalize_spark.predict(pipeline, spark_df.selectExpr("cast(time as timestamp_ntz)")).toArrow()
    assert_frame_equal(pl.DataFrame(actual)[:, 1:], predict_frame(pipeline, rows))


def test_predict_codes_as_integers_match_local_prediction(spark):
    rows = TRAIN.select("x.1", shop=(pl.col("row") % 3).cast(pl.String).str.zfill(3))
    model = build_regressor().fit(rows, TRAIN["row"] % 3)
    actual = conformalize_spark.predict(model, spark.createDataFrame(rows.cast({"shop": pl.Int64}).to_arrow()))
    assert_frame_equal(pl.DataFrame(actual.toArrow())[:, 2:], model.predict_frame(rows))


def test_spark_udf_missing_column_raises(spark, tmp_path):
    rows = TRAIN.select("shop", x="x.1")
    model = build_regressor().fit(rows, TRAIN["y"])
    conformalize_mlflow.save_model(model, tmp_path, input_example=rows, pip_requirements=[])
    udf, spark_df = (
        mlflow.pyfunc.spark_udf(spark, str(tmp_path)),
        spark.createDataFrame(rows[:20].to_arrow()).coalesce(1),
    )
    actual = spark_df.select(udf("shop", "x").alias("outputs")).select("outputs.*").drop("unbounded").toArrow()
    assert_frame_equal(pl.DataFrame(actual), model.predict_frame(rows[:20]))
    with pytest.raises(Exception, match="missing required columns"):
        spark_df.select(udf("shop")).collect()


def test_one_sided_fitted_levels_match_local_results(frame):
    model = build_regressor(coverage=[0.5, 0.9], side="upper").fit(TRAIN[FEATURES], TRAIN["y"])
    local = clone(model).fit(TRAIN[FEATURES], TRAIN["y"]).calibrate(NEW, NEW["y"])
    actual = conformalize_spark.predict(conformalize_spark.calibrate(model, frame, "y"), frame).toArrow()
    assert_frame_equal(pl.DataFrame(actual)[:, NEW.width :], local.predict_frame(NEW))


def test_predict_probabilities_and_outliers_match_local_results(spark):
    rows = pl.DataFrame(np.random.default_rng(0).normal(size=(500, 2)), ["a", "b"])
    labels = np.where(rows["a"] + np.sin(9 * rows["b"]) > 0, "v1.0", "v2 `beta`")
    for model in conformal_model(DecisionTreeClassifier(max_depth=3), "venn_abers"), conformal_model(OneClassSVM()):
        expected = rows.hstack(model.fit(rows, labels).predict_frame(rows)).sort("a")
        actual = conformalize_spark.predict(model, spark.createDataFrame(rows.to_arrow()))
        assert_frame_equal(pl.DataFrame(actual.toArrow()).sort("a"), expected)
