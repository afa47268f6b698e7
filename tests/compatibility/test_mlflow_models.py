"""The mlflow model directories of every released format version still load."""

import json

import conformalize_mlflow
import numpy as np
import pandas as pd
import pytest

from tests.compatibility.mlflow_models import MODEL_NAMES, compute_responses
from tests.storage.stored_objects import CASES, FILES_DIRECTORY, predict_region

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
    pytest.mark.parametrize("version", [1]),
    pytest.mark.parametrize("name", MODEL_NAMES),
]


def test_pyfunc_released_directory_gives_stored_responses(version, name):
    directory = FILES_DIRECTORY / f"mlflow_version_{version}"
    stored = json.loads((directory / "responses.json").read_text())[name]
    for actual, expected in zip(compute_responses(directory / name, CASES[name]), stored, strict=True):
        pd.testing.assert_frame_equal(pd.DataFrame(actual), pd.DataFrame(expected), rtol=1e-6)


def test_load_model_released_directory_gives_stored_regions(version, name):
    model = conformalize_mlflow.load_model(FILES_DIRECTORY / f"mlflow_version_{version}" / name)
    outputs = json.loads((FILES_DIRECTORY / f"version_{version}" / "outputs.json").read_text())
    X, _ = CASES[name].generate_test_rows()
    np.testing.assert_allclose(predict_region(model, X), outputs[name]["regions"], rtol=1e-6)
