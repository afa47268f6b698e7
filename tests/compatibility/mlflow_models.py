"""The writer of the stored mlflow model directories.

    python -m tests.compatibility.mlflow_models mlflow_version_2

writes a new directory under tests/storage/files. The directories of a released format version are never rewritten.
"""

import json
import shutil
import sys

import conformalize_mlflow
import mlflow
import polars as pl

from tests.storage.stored_objects import CASES, FILES_DIRECTORY

MODEL_NAMES = ["lightgbm_classifier", "lightgbm_frozen", "regression_inductive"]


def compute_responses(model_directory, case):
    """Return the pyfunc model's output columns, at the fitted coverage and at a requested coverage."""
    X, _ = case.generate_test_rows()
    request = X.to_pandas() if isinstance(X, pl.DataFrame) else X
    model = mlflow.pyfunc.load_model(str(model_directory))
    responses = [model.predict(request), model.predict(request, params={"coverage": 0.8})]
    return [json.loads(response.to_json(orient="columns")) for response in responses]


def write_models(output_directory):
    output_directory.mkdir()
    responses = {}
    for name in MODEL_NAMES:
        case, model_directory = CASES[name], output_directory / name
        conformalize_mlflow.save_model(case.build_object(), model_directory, input_example=case.generate_test_rows()[0])
        shutil.rmtree(model_directory / "wheels")  # a copy of the library, which loading does not read
        responses[name] = compute_responses(model_directory, case)
    (output_directory / "responses.json").write_text(json.dumps(responses) + "\n")


if __name__ == "__main__":
    write_models(FILES_DIRECTORY / sys.argv[1])
