"""The `conformalize` model flavor."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import cloudpickle
import mlflow
import polars as pl
from mlflow.environment_variables import MLFLOW_ALLOW_MODEL_CODE_EXECUTION, MLFLOW_ALLOW_PICKLE_DESERIALIZATION
from mlflow.models import Model, ModelSignature
from mlflow.models.model import ModelInfo
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from conformalize import UnstorableError, conformal_step, load, save, untrusted_types
from conformalize.interop import FeaturesLike
from conformalize_mlflow.environment import CONDA_FILE, PYTHON_ENV_FILE, write_environment
from conformalize_mlflow.input_example import InputExample
from conformalize_mlflow.model_summary import create_logged_model, log_model_summary
from conformalize_mlflow.serving import ConformalPyfunc
from conformalize_mlflow.signature import build_signature

type TrustedTypes = Sequence[str | type | Callable[..., object]]

FLAVOR_NAME = "conformalize"
_LOADER_MODULE = "conformalize_mlflow"
_MODEL_FILES = {"skops": "model.conformalize", "cloudpickle": "model.pkl"}
_TEMPLATE_FILE = "columns.parquet"
_EXAMPLE_FILE = "input_example.json"
_CODE_DIRECTORY = "code"
_PICKLE_REMEDY = "pass serialization_format='cloudpickle', which stores code and runs it on loading"


def save_model(
    model: BaseEstimator,
    path: str | os.PathLike[str],
    *,
    input_example: FeaturesLike | None = None,
    example_rows: int = 5,
    signature: ModelSignature | Literal[False] | None = None,
    coverage: float | Sequence[float] | None = None,
    serialization_format: str = "skops",
    trusted: TrustedTypes | None = None,
    code_paths: list[str] | None = None,
    pip_requirements: list[str] | None = None,
    extra_pip_requirements: list[str] | None = None,
    metadata: dict[str, Any] | None = None,
    mlflow_model: Model | None = None,
) -> None:
    """Write a fitted conformal model as an mlflow model whose pyfunc returns the columns of `predict_frame`.

    The pyfunc takes the parameter `coverage`. So that a response is strict JSON, an infinite bound is null, and
    intervals have one more column, `unbounded`.

    Parameters
    ----------
    model : fitted conformal model, or a Pipeline or search that ends in one
    path : str or path
        A directory that is empty or does not exist.
    input_example : frame, array, list or dict, optional
        One row or several. It determines the input signature. A Pipeline that ends in the conformal model also gets
        each request in the container and dtypes of the example.
    example_rows : int
        The number of rows of a frame example that are stored with the model. Unused columns are stored as null.
    signature : ModelSignature or False, optional
        Replaces the inferred signature. False declares no inputs or outputs. The parameter `coverage` is always
        declared, because mlflow discards undeclared parameters.
    coverage : float or list of floats, optional
        The default of the parameter `coverage`; by default that of `fit`. With a list, requests also pass a list,
        and the output has columns for each level.
    serialization_format : {"skops", "cloudpickle"}
        The first is `conformalize.save`. The second also stores lambdas, and runs code when the model is loaded.
    trusted : list, optional
        As in `conformalize.load`. The list is stored with the model, and loading the model trusts it.
    code_paths : list of files or directories, optional
        Your own modules that the model needs.
    pip_requirements, extra_pip_requirements : list of str, optional
        To replace, or add to, the default: the installed versions of what the model needs, and a wheel of
        conformalize that is stored with the model.
    metadata : dict, optional
        Stored in the MLmodel file.
    mlflow_model : Model, optional
        `log_model` passes this.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from conformalize import conformal_model
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save_model(conformal_model(Ridge()).fit(X, y), directory, input_example=X)
    ...     mlflow.pyfunc.load_model(directory).predict(X, params={"coverage": 0.8}).columns.tolist()
    ['prediction', 'lower', 'upper', 'unbounded']
    """
    check_is_fitted(conformal_step(model))
    if serialization_format not in _MODEL_FILES:
        raise ValueError(f"serialization_format must be 'skops' or 'cloudpickle', got {serialization_format!r}.")
    if example_rows < 0:
        raise ValueError(f"example_rows must be at least 0, got {example_rows}.")
    _require_lists(
        trusted=trusted,
        code_paths=code_paths,
        pip_requirements=pip_requirements,
        extra_pip_requirements=extra_pip_requirements,
    )
    if Path(path).exists() and any(Path(path).iterdir()):
        raise FileExistsError(f"path must be an empty or new directory, but {path} is not empty.")
    example = None if input_example is None else InputExample.from_data(model, input_example)
    mlflow_model = mlflow_model or Model()
    mlflow_model.signature = build_signature(model, example, signature, coverage)
    mlflow_model.metadata = metadata or mlflow_model.metadata

    with tempfile.TemporaryDirectory() as temporary_directory:  # an error must leave nothing at `path`
        model_directory = Path(temporary_directory, "model")
        model_directory.mkdir()
        model_file = model_directory / _MODEL_FILES[serialization_format]
        trusted_names = _write_model(model, model_file, serialization_format, trusted or [])
        if example is not None and example.template is not None:
            example.template.write_parquet(model_directory / _TEMPLATE_FILE)
        if example is not None and example.frame is not None and example_rows:
            example.write_json(model_directory / _EXAMPLE_FILE, example_rows)
            example_info = {"artifact_path": _EXAMPLE_FILE, "type": "dataframe", "pandas_orient": "split"}
            mlflow_model.saved_input_example_info = example_info
        _copy_code(code_paths or [], model_directory / _CODE_DIRECTORY)
        write_environment(model_directory, model, pip_requirements, extra_pip_requirements)
        mlflow_model.add_flavor(
            FLAVOR_NAME,
            conformalize_version=version("conformalize"),
            serialization_format=serialization_format,
            trusted=trusted_names,
            container=None if example is None else example.container,
        )
        mlflow.pyfunc.add_to_model(
            mlflow_model,
            _LOADER_MODULE,
            code=_CODE_DIRECTORY if code_paths else None,
            conda_env=CONDA_FILE,
            python_env=PYTHON_ENV_FILE,
        )
        mlflow_model.save(str(model_directory / "MLmodel"))
        shutil.copytree(model_directory, path, dirs_exist_ok=True)


def _require_lists(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, str):
            raise TypeError(f"{name} must be a list, got the string {value!r}.")


def _copy_code(code_paths: list[str], code_directory: Path) -> None:
    for source in map(Path, code_paths):
        code_directory.mkdir(exist_ok=True)
        source.copy(code_directory / source.resolve().name)


def _write_model(model: BaseEstimator, file: Path, serialization_format: str, trusted: TrustedTypes) -> list[str]:
    """Write `model` to `file`, and return the names of the types and functions that loading must trust."""
    if serialization_format == "cloudpickle":
        file.write_bytes(cloudpickle.dumps(model))
        return []
    try:
        save(model, file)
    except UnstorableError as error:
        raise UnstorableError(f"{error} Or {_PICKLE_REMEDY}.") from error
    required_names = untrusted_types(file)
    if main_names := [name for name in required_names if name.startswith("__main__.")]:
        raise UnstorableError(
            f"{main_names[0]} is defined in this script or notebook, so no other process could load the model. Move it "
            f"to a module and list that in code_paths, or {_PICKLE_REMEDY}."
        )
    if untrusted_types(file, trusted):
        raise UnstorableError(
            f"The model references code that is not trusted by default. Pass trusted={required_names}, or "
            f"{_PICKLE_REMEDY}."
        )
    return required_names


def log_model(model: BaseEstimator, name: str = "model", **options: Any) -> ModelInfo:
    """Log a fitted conformal model, with its parameters, `guarantee_` and `n_calibration_`.

    The run gets the parameters, the tag `conformalize.guarantee` and the metric `n_calibration`. If it already has
    other values for them, their keys are prefixed with `name`, as in `challenger.method`.

    Parameters
    ----------
    model : fitted conformal model, or a Pipeline or search that ends in one
    name : str
        The name of the logged model.
    **options
        Those of `save_model`, such as `input_example`, and those of mlflow's other flavors, such as
        `registered_model_name`, `run_id` and `tags`.

    Returns
    -------
    mlflow.models.model.ModelInfo

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from conformalize import conformal_model
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> with mlflow.start_run():
    ...     info = log_model(conformal_model(GaussianNB()).fit(X, y), name="iris", input_example=X)
    >>> info.signature.outputs.input_names()
    ['prediction', 'prediction_set', 'set_size']
    >>> mlflow.get_run(info.run_id).data.params["coverage"]
    '0.9'
    """
    check_is_fitted(conformal_step(model))
    run_id = options.pop("run_id", None)
    if run_id is None and (active_run := mlflow.active_run()) is not None:
        run_id = active_run.info.run_id
    if options.get("model_id") is None:
        options["model_id"] = create_logged_model(
            model, name, run_id, options.get("params"), options.get("tags"), options.get("model_type")
        )
    model_info: ModelInfo = Model.log(
        None, sys.modules[_LOADER_MODULE], name=name, run_id=run_id, model=model, **options
    )
    if run_id is not None:
        log_model_summary(run_id, model, name)
    return model_info


def load_model(model_uri: str | os.PathLike[str], dst_path: str | None = None) -> BaseEstimator:
    """Load the conformal model itself, without the pyfunc wrapper.

    As with any mlflow model, this trusts the types that the model's author listed, and imports the modules stored with
    it. With `MLFLOW_ALLOW_MODEL_CODE_EXECUTION=false`, a model that has either, or is a pickle, is refused.

    Parameters
    ----------
    model_uri : str or path
        A directory, or a URI such as `models:/price/1`.
    dst_path : str, optional
        The directory to download the model to.

    Returns
    -------
    The estimator that was passed to `save_model` or `log_model`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from conformalize import conformal_model
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save_model(conformal_model(Ridge()).fit(*load_diabetes(return_X_y=True)), directory)
    ...     load_model(directory).n_calibration_
    111
    """
    return load_pyfunc(mlflow.artifacts.download_artifacts(str(model_uri), dst_path=dst_path)).get_raw_model()


def load_pyfunc(path: str | os.PathLike[str]) -> ConformalPyfunc:
    model_directory = Path(path)
    flavors = Model.load(model_directory).flavors
    if (config := flavors.get(FLAVOR_NAME)) is None:
        raise ValueError(f"This model was not saved by conformalize_mlflow. Its flavors are {', '.join(flavors)}.")
    is_pickle = config["serialization_format"] != "skops"
    code_directory = model_directory / _CODE_DIRECTORY
    runs_code = is_pickle or config["trusted"] or code_directory.is_dir()
    if runs_code and not MLFLOW_ALLOW_MODEL_CODE_EXECUTION.get():  # type: ignore[no-untyped-call]
        raise PermissionError(
            "Loading this model runs code that it supplies or references, and MLFLOW_ALLOW_MODEL_CODE_EXECUTION is "
            "false. Set it to true if you trust the model."
        )
    if is_pickle and not MLFLOW_ALLOW_PICKLE_DESERIALIZATION.get():  # type: ignore[no-untyped-call]
        raise PermissionError("This model is a pickle, and MLFLOW_ALLOW_PICKLE_DESERIALIZATION is false.")
    if code_directory.is_dir() and str(code_directory) not in sys.path:
        sys.path.insert(0, str(code_directory))

    model_file = model_directory / _MODEL_FILES[config["serialization_format"]]
    model = cloudpickle.loads(model_file.read_bytes()) if is_pickle else load(model_file, config["trusted"])
    template_file = model_directory / _TEMPLATE_FILE
    template = pl.read_parquet(template_file, glob=False) if template_file.exists() else None
    return ConformalPyfunc(model, config["container"], template)
