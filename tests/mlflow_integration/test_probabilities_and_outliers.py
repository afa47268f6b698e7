"""Venn-Abers models and outlier detectors in mlflow and in polars queries."""

import conformalize_mlflow
import conformalize_polars  # noqa: F401
import mlflow
import pandas as pd
import polars as pl
import pytest
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import OneClassSVM

from conformalize import conformal_model, evaluate
from tests.estimators.test_probabilities import LABELS, make_rows

MODELS = {"probabilities": conformal_model(GaussianNB(), "venn_abers"), "outliers": conformal_model(OneClassSVM())}


def make_labelled_frame():
    X, y = make_rows(200)
    return pl.DataFrame(X, ["a", "b"]), LABELS[y]


@pytest.mark.parametrize("signature", [None, False])
@pytest.mark.parametrize("name", MODELS)
def test_pyfunc_and_polars_query_match_predict_frame(name, signature, tmp_path):
    X, y = make_labelled_frame()
    model = MODELS[name].fit(X, y)
    conformalize_mlflow.save_model(model, tmp_path / "model", input_example=X, signature=signature)
    response = mlflow.pyfunc.load_model(str(tmp_path / "model")).predict(X.to_pandas())
    pd.testing.assert_frame_equal(response, model.predict_frame(X.to_pandas()))
    assert X.lazy().conformal.predict(model).collect().equals(X.hstack(model.predict_frame(X)))


def test_save_model_venn_abers_with_coverage_raises(tmp_path):
    with pytest.raises(TypeError, match="venn_abers"):
        conformalize_mlflow.save_model(
            MODELS["probabilities"].fit(*make_labelled_frame()), tmp_path / "m", coverage=0.8
        )


@pytest.mark.filterwarnings("error::conformalize.ConformalWarning")
def test_autolog_logs_detector_guarantee_and_calibration_error():
    X, y = make_labelled_frame()
    conformalize_mlflow.autolog(log_models=False)
    guarantee = MODELS["outliers"].fit(X).guarantee_
    assert mlflow.last_active_run().data.tags["conformalize.guarantee"] == guarantee
    expected = evaluate(MODELS["probabilities"], X, y, cv=2).summary["calibration_error"].item()
    assert mlflow.last_active_run().data.metrics["calibration_error"] == expected
