"""Models without one coverage level as pyfuncs."""

import mlflow
import pytest
from conformalize_mlflow import save_model
from sklearn.linear_model import LogisticRegression

from conformalize import conformal_model
from tests.estimators.test_decisions import make_model, make_rows


@pytest.mark.parametrize("kind", ["abstention", "multilabel", "binary"])
def test_pyfunc_without_coverage_level_equals_predict_frame(kind, tmp_path):
    X, y = make_rows(kind)
    model = make_model(kind)
    if kind == "binary":
        model = conformal_model(LogisticRegression(), coverage={"fraud": 0.99, "ok": 0.9})
    save_model(model.fit(X, y), tmp_path / "model", input_example=X[:3], pip_requirements=[])
    response = mlflow.pyfunc.load_model(str(tmp_path / "model")).predict(X[:50].to_pandas())
    assert response.to_dict("list") == model.predict_frame(X[:50]).to_dict(as_series=False)
