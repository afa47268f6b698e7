import json
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import conformalize_mlflow
import mlflow
import numpy as np
import pandas as pd
import polars as pl
import pytest
from conformalize_mlflow import (
    autolog,
    coverage_metric,
    load_model,
    log_evaluation,
    log_model,
    save_model,
)
from joblib import parallel_config
from lightgbm import LGBMClassifier, LGBMRegressor
from mlflow.exceptions import MlflowException
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from conformalize import (
    ConformalWarning,
    ExchangeabilityMonitor,
    UnstorableError,
    conformal_model,
    emp_coverage,
    evaluate,
    from_function,
)
from tests.mlflow_integration.queries import get_metric_history, list_runs, read_artifact
from tests.mlflow_integration.servers import post_request, start_mlflow_server
from tests.synthetic import get_first_column, make_mixed_frame, make_regression_data

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*calibration rows")
X, Y = make_regression_data(400)
MIXED, MIXED_TARGET = make_mixed_frame(400)
BOOSTER_PARAMS = {"n_estimators": 20, "n_jobs": 1, "verbose": -1, "min_child_samples": 5, "min_data_per_group": 5}
RIDGE = conformal_model(Ridge(), random_state=0).fit(X, Y)
BOOSTER = conformal_model(LGBMRegressor(**BOOSTER_PARAMS), "cqr", random_state=0).fit(MIXED, MIXED_TARGET)


def test_log_evaluation_infinite_metrics_are_omitted():
    result = evaluate(RIDGE, X, Y, 3, by=0, coverage=[0.8, 0.999])
    run = mlflow.get_run(run_id := log_evaluation(result))
    assert mlflow.active_run() is None
    assert (run.data.params["method"], run.data.params["estimator__alpha"]) == ("inductive", "1.0")
    for name in ("emp_coverage", "mean_width", "interval_score"):
        assert run.data.metrics[f"{name}_80"] == result.summary[name][0]
        assert (
            get_metric_history(run_id, f"fold_{name}_80")
            == result.per_fold.filter(level=0.8).select("fold", name).rows()
        )
    assert run.data.metrics["unbounded_99_9"] == 1
    assert max(run.data.metrics.values()) < 1e3
    assert len(json.loads(read_artifact(run_id, "evaluation/by_group.json"))["data"]) == 10
    assert read_artifact(run_id, "evaluation/report.png").startswith(b"\x89PNG")


def test_log_evaluation_several_models_or_second_call_use_child_runs():
    models = {name: conformal_model(Ridge(), name) for name in ("cv+", "inductive")}
    result = evaluate(models, X, pl.DataFrame({"cost (%)": Y, "cost [%]": -2 * Y}), 2)
    with mlflow.start_run() as parent:
        assert log_evaluation(result) == parent.info.run_id != log_evaluation(evaluate(RIDGE, X, Y, 2))
    children = {run.info.run_name: run for run in list_runs()[1:]}
    assert children.keys() == {"cv+", "inductive", "evaluation"}
    assert {(run.data.tags["mlflow.parentRunId"], run.info.status) for run in children.values()} == {
        (parent.info.run_id, "FINISHED")
    }
    widths = [
        value
        for name, value in children["cv+"].data.metrics.items()
        if name.endswith("_mean_width") and "fold" not in name
    ]
    assert sorted(widths) == result.summary.filter(model="cv+")["mean_width"].to_list()


def test_served_model_mixed_dtypes_matches_local_prediction(store_directory):
    with mlflow.start_run():
        log_model(BOOSTER, name="price", input_example=MIXED.head(), registered_model_name="price")
    assert load_model("models:/price/1").predict_frame(MIXED).equals(BOOSTER.predict_frame(MIXED))
    rows = make_mixed_frame(60, seed=1)[0].with_columns(pl.col("city").replace("Lima", "Bern"))
    all_null = rows.clear(1)
    with start_mlflow_server(
        store_directory, "models", "serve", "--model-uri", "models:/price/1", "--env-manager", "local"
    ) as wait_for_url:
        for request, level in [
            (rows, 0.9),
            (rows, 0.5),
            (all_null, 0.9),
            (rows.with_columns(pl.col("rooms") + 0.6), 0.9),
        ]:
            body = {"dataframe_records": request.to_dicts(), "params": {"coverage": level}}
            expected = BOOSTER.predict_frame(request, level).with_columns(unbounded=False)
            assert post_request(wait_for_url(), body) == expected.to_dicts()
        (response,) = post_request(
            wait_for_url(), {"dataframe_records": rows[:1].to_dicts(), "params": {"coverage": 0.9999}}
        )
    assert response == {"prediction": BOOSTER.predict(rows[:1])[0], "lower": None, "upper": None, "unbounded": True}


@pytest.mark.parametrize("fitted_on", ["polars", "pandas"])
def test_pyfunc_classifier_matches_predict_frame(fitted_on, tmp_path):
    frame = MIXED.to_pandas().set_axis(np.arange(400)[::-1])
    rows, labels = frame if fitted_on == "pandas" else MIXED, np.where(MIXED_TARGET > 0.5, "dear", "cheap")
    model = conformal_model(LGBMClassifier(**BOOSTER_PARAMS), "aps", coverage=0.8).fit(rows, labels)
    save_model(model, tmp_path, input_example=rows)
    pyfunc = mlflow.pyfunc.load_model(str(tmp_path))
    pd.testing.assert_frame_equal(pyfunc.predict(frame.iloc[:, ::-1]), model.predict_frame(frame))
    with pytest.raises(MlflowException, match=r"missing inputs \['city'\]"):
        pyfunc.predict(frame.drop(columns="city"))


@pytest.mark.parametrize("kind", ["array", "text", "no example"])
def test_pyfunc_array_or_text_input_matches_predict_interval(kind, tmp_path):
    rows = [f"house {round(y)}" for y in Y] if kind == "text" else X
    model = conformal_model(make_pipeline(TfidfVectorizer() if kind == "text" else None, Ridge())).fit(rows, Y)
    save_model(model, tmp_path, input_example=None if kind == "no example" else rows)
    response = mlflow.pyfunc.load_model(str(tmp_path)).predict(rows, params={"coverage": 0.7})
    np.testing.assert_array_equal(response[["lower", "upper"]], model.predict_interval(rows, 0.7))


def test_save_model_requirements_pin_indexed_packages_and_wheel(tmp_path):
    save_model(BOOSTER, tmp_path)
    *pins, _, _ = (tmp_path / "requirements.txt").read_text().splitlines()
    (wheel,) = tmp_path.glob("wheels/*.whl")
    names = {pin.partition("==")[0] for pin in pins}
    assert {"lightgbm", "mlflow", "polars", "scikit-learn", "skops"} <= names
    assert not {"conformalize", "pytest", "catboost"} & names
    assert {"conformalize/storage/reader.py", "conformalize_mlflow/flavor.py"} <= set(zipfile.ZipFile(wheel).namelist())


def test_save_model_changed_source_changes_wheel_requirement(tmp_path, monkeypatch):
    def save_and_read_requirement(name):
        save_model(RIDGE, tmp_path / name)
        return (tmp_path / name / "requirements.txt").read_text().splitlines()[-1]

    requirement = save_and_read_requirement("first")
    assert save_and_read_requirement("second") == requirement
    source = Path(conformalize_mlflow.__path__[0]).copy(tmp_path / "conformalize_mlflow")
    (source / "metrics.py").write_text("# another commit")
    monkeypatch.setattr(conformalize_mlflow, "__path__", [str(source)])
    assert save_and_read_requirement("third") != requirement


def test_save_model_wheel_installs_from_other_working_directory(tmp_path):
    """mlflow's Dockerfile runs pip in /opt/mlflow, on the requirements in /opt/ml/model."""
    save_model(RIDGE, tmp_path / "model")
    requirements_file = tmp_path / "model" / "requirements.txt"
    lines = requirements_file.read_text().splitlines()
    requirements_file.write_text("\n".join(line for line in lines if "wheels" in line or "conformalize" in line))
    options = ["--isolated", "--no-index", "--no-deps", "--no-compile", "--target", tmp_path / "site"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "-r", requirements_file], cwd=tmp_path, check=True
    )
    assert (tmp_path / "site" / "conformalize_mlflow" / "flavor.py").is_file()


def test_load_model_code_execution_disabled_refuses_only_models_with_code(tmp_path, monkeypatch):
    (tmp_path / "extra_module.py").touch()
    cases = {
        "data": (RIDGE, {}),
        "pickle": (RIDGE, {"serialization_format": "cloudpickle"}),
        "code": (RIDGE, {"code_paths": [str(tmp_path / "extra_module.py")]}),
        "trusted": (conformal_model(from_function(get_first_column)).fit(X, Y), {"trusted": [get_first_column]}),
    }
    for name, (model, options) in cases.items():
        save_model(model, tmp_path / name, pip_requirements=[], **options)
    monkeypatch.setenv("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "false")
    search_path = list(sys.path)
    for name in ("pickle", "code", "trusted"):
        with pytest.raises(PermissionError, match="MLFLOW_ALLOW_MODEL_CODE_EXECUTION"):
            load_model(tmp_path / name)
    assert sys.path == search_path
    assert load_model(tmp_path / "data").predict_frame(X).equals(RIDGE.predict_frame(X))


def test_log_model_two_models_in_one_run_keep_their_own_summaries():
    challenger = conformal_model(Ridge(), "cv+", coverage=0.8).fit(X, Y).set_params(coverage=0.5)
    with mlflow.start_run() as run:
        log_model(RIDGE, pip_requirements=[])
        model_id = log_model(challenger, "challenger", pip_requirements=[], tags={"team": "pricing"}).model_id
    run_data = mlflow.get_run(run.info.run_id).data
    for prefix, model, expected in [("", RIDGE, ("inductive", "0.9")), ("challenger.", challenger, ("cv+", "0.8"))]:
        assert (run_data.params[f"{prefix}method"], run_data.params[f"{prefix}coverage"]) == expected
        assert run_data.tags[f"{prefix}conformalize.guarantee"] == model.guarantee_
        assert run_data.metrics[f"{prefix}n_calibration"] == model.n_calibration_
    logged_model = mlflow.get_logged_model(model_id)
    assert (logged_model.params["method"], logged_model.tags["team"], logged_model.status) == (
        "cv+",
        "pricing",
        "READY",
    )
    assert logged_model.tags["conformalize.guarantee"] == challenger.guarantee_


def test_log_model_fitted_levels_and_side_are_logged():
    model = conformal_model(Ridge(), coverage=[0.8, 0.9], side="upper").fit(X, Y).set_params(side="both")
    with mlflow.start_run():
        params = mlflow.get_run(log_model(model, pip_requirements=[]).run_id).data.params
    assert (params["coverage"], params["side"]) == ("[0.8, 0.9]", "upper")


def read_directory(directory):
    """Return the content of all files except the library's wheel, with archives and Parquet decoded."""
    contents = []
    for file in Path(directory).rglob("*.*"):
        if file.suffix == ".conformalize":
            with zipfile.ZipFile(file) as archive:
                contents += [archive.read(name) for name in archive.namelist()]
        elif file.suffix == ".parquet":
            contents.append(str(pl.read_parquet(file).schema).encode())
        elif file.suffix != ".whl":
            contents.append(file.read_bytes())
    return b"".join(contents)


def build_private_rows():
    emails = [f"private{index % 20}@example.com" for index in range(len(X))]
    return pl.DataFrame({"area": X[:, 0], "email": pl.Series(emails, dtype=pl.Enum(sorted(set(emails))))})


@pytest.mark.parametrize("wraps_pipeline", [True, False])
def test_save_model_dropped_column_values_are_not_stored(wraps_pipeline, tmp_path):
    rows, selector = build_private_rows(), make_column_transformer((StandardScaler(), ["area"]))
    model = make_pipeline(selector, conformal_model(Ridge()))
    if wraps_pipeline:
        model = conformal_model(make_pipeline(selector, Ridge()))
    save_model(model.fit(rows, Y), tmp_path, input_example=rows)
    assert b"@example.com" not in read_directory(tmp_path)
    pyfunc = mlflow.pyfunc.load_model(str(tmp_path))
    np.testing.assert_allclose(pyfunc.predict(pyfunc.input_example)["prediction"], model.predict(rows[:5]))


def test_autolog_uploads_no_rows_or_dropped_values():
    def compute_ratio(rows, reference):
        return np.ones(len(rows))

    rows = build_private_rows()
    pipeline = make_pipeline(make_column_transformer((StandardScaler(), ["area"])), Ridge())
    autolog()
    with mlflow.start_run() as run:
        model = conformal_model(pipeline).fit(rows, Y)
        ExchangeabilityMonitor(model, rows).update(rows[:50], Y[:50] + 0.01)
        model_directory = mlflow.artifacts.download_artifacts(mlflow.last_logged_model().model_uri)
        log_evaluation(
            evaluate(conformal_model(pipeline, likelihood_ratio=partial(compute_ratio, reference=rows)), rows, Y, 2)
        )
    uploaded = read_directory(model_directory) + read_directory(
        mlflow.artifacts.download_artifacts(run_id=run.info.run_id)
    )
    uploaded += str([run.to_dictionary() for run in list_runs()]).encode()
    assert b"@example.com" not in uploaded
    assert not any(value.tobytes() in uploaded or f"{value:.6f}".encode() in uploaded for value in X[:5, 0])


def test_save_model_user_code_requires_opt_in(tmp_path, monkeypatch):
    named = conformal_model(from_function(get_first_column)).fit(X, Y)
    anonymous = conformal_model(from_function(lambda rows: rows[:, 0])).fit(X, Y)
    for model, message in [
        (named, r"trusted=\['tests.synthetic.get_first_column'\]"),
        (anonymous, "serialization_format='cloudpickle'"),
    ]:
        with pytest.raises(UnstorableError, match=message):
            save_model(model, tmp_path)
    save_model(named, tmp_path / "named", trusted=[get_first_column])
    save_model(anonymous, tmp_path / "anonymous", serialization_format="cloudpickle")
    for name in ("named", "anonymous"):
        assert load_model(tmp_path / name).predict_frame(X).equals(named.predict_frame(X))
    monkeypatch.setenv("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "false")
    with pytest.raises(PermissionError):
        load_model(tmp_path / "anonymous")


@pytest.mark.parametrize("has_sets", [False, True])
def test_coverage_metric_in_mlflow_evaluate_matches_emp_coverage(has_sets):
    rows, y = pd.DataFrame(X, columns=list("abc"), index=np.arange(400)[::-1]), (Y > 20) * 1 if has_sets else Y
    model = conformal_model((LGBMClassifier if has_sets else LGBMRegressor)(**BOOSTER_PARAMS), coverage=0.7).fit(
        rows, y
    )
    with mlflow.start_run():
        uri = log_model(model, input_example=rows).model_uri
        result = mlflow.models.evaluate(
            uri, rows.assign(y=y), targets="y", predictions="prediction", extra_metrics=[coverage_metric()]
        )
    assert result.metrics["emp_coverage"] == emp_coverage(model, rows, y) < 1


@pytest.fixture
def other_flavors_autolog():
    for flavor in (mlflow.sklearn, mlflow.lightgbm):
        flavor.autolog(log_models=False, log_datasets=False, silent=True)
    yield
    for flavor in (mlflow.sklearn, mlflow.lightgbm):
        flavor.autolog(disable=True)


@pytest.mark.usefixtures("other_flavors_autolog")
def test_autolog_nested_fits_create_one_run_per_call():
    autolog(log_models=False)
    model = conformal_model(LGBMRegressor(**BOOSTER_PARAMS), "cv+", cv=2, n_jobs=2)
    with parallel_config(backend="threading"):
        model.fit(X, Y)
        result = evaluate(make_pipeline(StandardScaler(), model), X, Y, 2, n_jobs=2)
        cross_val_score(model, X, Y, cv=2, scoring=emp_coverage)
    monitor = ExchangeabilityMonitor(model, X)
    monitor.update(X[:5])
    monitor.update_labels(X[:3], Y[:3])
    fit, evaluation, monitoring = list_runs()
    assert (fit.data.params["method"], fit.data.metrics) == ("cv+", {"n_calibration": 400})
    assert evaluation.data.metrics["emp_coverage"] == result.coverage
    assert [
        len(get_metric_history(monitoring.info.run_id, f"log10_martingale_{c}")) for c in ("errors", "features")
    ] == [
        3,
        5,
    ]
    Ridge().fit(X, Y)
    assert len(list_runs()) == 4  # scikit-learn's own autologging is enabled again


def test_autolog_search_logs_best_model_and_failure_only_warns():
    autolog()
    with mlflow.start_run():
        search = GridSearchCV(conformal_model(Ridge()), {"estimator__alpha": [1, 1e4]}, cv=2).fit(X, Y)
        assert (
            load_model(mlflow.last_logged_model().model_uri)
            .predict_frame(X)
            .equals(search.best_estimator_.predict_frame(X))
        )
        with pytest.warns(ConformalWarning, match="Autologging"):
            assert conformal_model(from_function(lambda rows: rows[:, 0])).fit(X, Y).n_calibration_ == 400
    autolog(disable=True)
    conformal_model(Ridge()).fit(X, Y)
    assert len(list_runs()) == 2
