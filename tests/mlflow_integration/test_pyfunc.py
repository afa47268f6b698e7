"""Requests reach the model through mlflow's own parser and schema enforcement, without a server process."""

import json
import warnings
from datetime import date, datetime

import mlflow
import numpy as np
import pandas as pd
import polars as pl
import pytest
from conformalize_mlflow import save_model
from lightgbm import LGBMRegressor
from mlflow.exceptions import MlflowException
from mlflow.models import infer_signature
from mlflow.pyfunc.scoring_server import invocations
from sklearn.compose import make_column_transformer
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from conformalize import conformal_model, predict_frame
from tests.synthetic import make_classification_data, make_regression_data

X, Y = make_regression_data(200)
RIDGE = conformal_model(Ridge(), random_state=0).fit(X, Y)
STORES = pl.DataFrame({"store": [str(index % 4) for index in range(200)], "area": X[:, 0]})
STORE_Y = Y + 10 * (np.arange(200) % 4)


def build_booster():
    return conformal_model(LGBMRegressor(n_estimators=10, min_child_samples=5, min_data_per_group=5, verbose=-1))


@pytest.fixture
def build_pyfunc(tmp_path):
    def save_and_load(model, **options):
        save_model(model, tmp_path, pip_requirements=[], **options)
        return mlflow.pyfunc.load_model(str(tmp_path))

    return save_and_load


def invoke_json(pyfunc, **body):
    response = invocations(json.dumps(body), "application/json", pyfunc, pyfunc.metadata.get_input_schema())
    return json.loads(response.response)["predictions"]


def predict_records(model, rows, coverage=None):
    return pl.DataFrame(predict_frame(model, rows, coverage)).with_columns(unbounded=False).to_dicts()


@pytest.mark.parametrize("container", ["polars", "pandas"])
def test_pyfunc_null_in_one_record_does_not_change_others(container, build_pyfunc):
    rows, model = STORES.cast({"store": pl.Categorical}), build_booster()
    rows = rows.to_pandas() if container == "pandas" else rows
    pyfunc = build_pyfunc(model.fit(rows, STORE_Y), input_example=rows)
    (expected,) = predict_records(model, rows[3:4])
    record = STORES.row(3, named=True) | {"store": 3}
    for records in ([record], [record, {"store": None, "area": 0}], [record, {"store": "1", "area": 0}]):
        assert invoke_json(pyfunc, dataframe_records=records)[0] == pytest.approx(expected, rel=1e-12)
    with warnings.catch_warnings(action="error"):
        response = pyfunc.predict(pl.concat([STORES.cast({"store": pl.Int64})] * 10).to_pandas())
    assert response["upper"][3] == pytest.approx(expected["upper"], rel=1e-12)


@pytest.mark.parametrize("container", ["polars", "pandas"])
def test_pyfunc_steps_before_conformal_model_get_example_dtypes(container, build_pyfunc):
    rows = STORES.with_columns(day=pl.Series(np.arange(200) + 20_000).cast(pl.Date).cast(pl.Datetime("us")))
    records = json.loads(rows[:3].write_json())
    rows = rows.to_pandas() if container == "pandas" else rows
    encoder = make_column_transformer((OneHotEncoder(sparse_output=False), ["store"]), remainder="passthrough")
    model = make_pipeline(encoder.set_output(transform=container), build_booster()).fit(rows, STORE_Y)
    pyfunc = build_pyfunc(model, input_example=rows)
    assert invoke_json(pyfunc, dataframe_records=records) == predict_records(model, rows[:3])
    with warnings.catch_warnings(action="error"):
        pyfunc.predict(pd.DataFrame(records * 1000))
    # Whether 3 was "3" or "003" at fit is unknown here.
    with pytest.raises(TypeError, match="Column 'store' has dtype"):
        invoke_json(pyfunc, dataframe_records=[records[0] | {"store": 3}])


@pytest.mark.parametrize("container", ["polars", "pandas"])
def test_pyfunc_iso_dates_match_local_prediction(container, build_pyfunc):
    days = pl.Series(np.arange(200) + 20_000).cast(pl.Date)
    rows = pl.DataFrame({"day": days, "time": days.cast(pl.Datetime("us")), "new": np.arange(200) % 2 == 0})
    rows = rows.to_pandas() if container == "pandas" else rows
    model = build_booster().fit(rows, np.arange(200) + 50 * (np.arange(200) % 2))
    pyfunc = build_pyfunc(model, input_example=rows)
    records = [
        {"day": "9999-12-31", "time": "2024-11-01", "new": True},
        {"day": "2024-12-01", "time": "2024-12-01T10:00:00", "new": False},
        {"day": "2025-01-01T00:00:00", "time": "9999-12-31 23:59:59.5", "new": None},
    ]
    expected_rows = pl.DataFrame(
        {
            "day": [date(9999, 12, 31), date(2024, 12, 1), date(2025, 1, 1)],
            "time": [datetime.fromisoformat(record["time"]) for record in records],
            "new": [True, False, None],
        }
    )
    assert invoke_json(pyfunc, dataframe_records=records) == predict_records(model, expected_rows)
    with pytest.raises(MlflowException, match="Column 'time' has dtype") as raised:
        invoke_json(pyfunc, dataframe_records=[records[0] | {"time": 1_730_000_000_000}])
    assert raised.value.get_http_status_code() == 400


def test_pyfunc_integer_column_names_match_local_prediction(build_pyfunc):
    rows = pd.DataFrame(X, columns=[10, 20, 30])
    model = conformal_model(Ridge()).fit(rows, Y)
    pyfunc, expected = build_pyfunc(model, input_example=rows), predict_records(model, rows[:3])
    request = rows.iloc[:3, ::-1]
    assert pyfunc.predict(request).to_dict("records") == expected
    assert invoke_json(pyfunc, dataframe_records=request.to_dict("records")) == expected
    assert invoke_json(pyfunc, dataframe_split=request.to_dict("split")) == expected


@pytest.mark.parametrize(
    "example",
    [STORES.row(0, named=True), STORES[:3].to_dicts(), STORES.to_dict(), STORES.to_pandas().iloc[0], STORES.to_arrow()],
    ids=["record", "records", "columns", "series", "arrow"],
)
def test_save_model_example_in_any_container_gives_signature(example, build_pyfunc):
    model = build_booster().fit(STORES, STORE_Y)
    pyfunc = build_pyfunc(model, input_example=example)
    assert pyfunc.metadata.get_input_schema().required_input_names() == ["store", "area"]
    assert invoke_json(pyfunc, dataframe_records=STORES[:3].to_dicts()) == predict_records(model, STORES[:3])


def test_save_model_one_row_array_example_gives_tensor_signature(build_pyfunc):
    assert invoke_json(build_pyfunc(RIDGE, input_example=X[0]), inputs=X[:3].tolist()) == predict_records(RIDGE, X[:3])


def test_pyfunc_one_dimensional_numbers_match_local_prediction(build_pyfunc):
    model = conformal_model(IsotonicRegression(out_of_bounds="clip")).fit(X[:, 0], Y)
    pyfunc = build_pyfunc(model, input_example=X[:, 0], serialization_format="cloudpickle")
    assert invoke_json(pyfunc, inputs=X[:3, 0].tolist()) == predict_records(model, X[:3, 0])
    assert pyfunc.predict(X[:3, 0]).to_dict("records") == predict_records(model, X[:3, 0])


def test_pyfunc_integer_array_example_does_not_truncate_requests(build_pyfunc):
    pyfunc = build_pyfunc(RIDGE, input_example=X.astype(int))
    assert invoke_json(pyfunc, inputs=X[:3].tolist()) == predict_records(RIDGE, X[:3])


def test_save_model_signature_false_declares_only_coverage(build_pyfunc):
    pyfunc = build_pyfunc(RIDGE, input_example=X, signature=False)
    assert (pyfunc.metadata.get_input_schema(), pyfunc.metadata.get_output_schema()) == (None, None)
    assert invoke_json(pyfunc, inputs=X[:3].tolist(), params={"coverage": 0.5}) == predict_records(RIDGE, X[:3], 0.5)


def test_save_model_signature_with_other_params_keeps_coverage(build_pyfunc):
    pyfunc = build_pyfunc(RIDGE, signature=infer_signature(X, params={"verbose": False}))
    assert invoke_json(pyfunc, inputs=X[:3].tolist(), params={"coverage": 0.5}) == predict_records(RIDGE, X[:3], 0.5)


@pytest.mark.parametrize("has_sets", [False, True])
def test_save_model_coverage_list_gives_columns_for_each_level(has_sets, build_pyfunc):
    rows, model = X, RIDGE
    if has_sets:
        rows, labels = make_classification_data(200)
        model = conformal_model(GaussianNB()).fit(rows, labels)
    pyfunc = build_pyfunc(model, input_example=rows, coverage=[0.8, 0.9])
    assert pyfunc.metadata.get_output_schema().input_names() == pyfunc.predict(rows).columns.tolist()
    for params, levels in [({}, [0.8, 0.9]), ({"coverage": [0.5, 0.6, 0.7]}, [0.5, 0.6, 0.7])]:
        response = pl.DataFrame(invoke_json(pyfunc, inputs=rows[:3].tolist(), params=params))
        assert response.drop("unbounded", strict=False).to_dicts() == model.predict_frame(rows[:3], levels).to_dicts()


def test_save_model_set_params_after_fit_keeps_fitted_coverage(build_pyfunc):
    model = conformal_model(Ridge(), random_state=0).fit(X, Y).set_params(coverage=0.5)
    assert build_pyfunc(model).predict(X[:3]).to_dict("records") == predict_records(RIDGE, X[:3], 0.9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coverage": [0.8, 1.5]}, "1.5"),
        ({"signature": True}, "signature must"),
        ({"example_rows": -1}, "example_rows"),
    ],
)
def test_save_model_invalid_option_raises_and_writes_nothing(options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        save_model(RIDGE, tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("target_range", "lower"), [(None, None), ((0, None), 0)])
def test_pyfunc_one_sided_fitted_levels_give_strict_json(target_range, lower, build_pyfunc):
    model = conformal_model(Ridge(), coverage=[0.8, 0.9], side="upper", target_range=target_range).fit(X, Y)
    response = invoke_json(build_pyfunc(model, input_example=X), inputs=X[:3].tolist())
    open_side = {"lower_80": lower, "lower_90": lower, "unbounded": lower is None}
    assert response == [record | open_side for record in predict_records(model, X[:3])]
