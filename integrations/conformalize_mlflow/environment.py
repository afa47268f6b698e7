"""The requirement files of a saved model. conformalize is on no package index, so the model includes its wheel."""

import hashlib
import os
import platform
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import cloudpickle
import yaml
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.version import Version
from sklearn.base import BaseEstimator

CONDA_FILE, PYTHON_ENV_FILE = "conda.yaml", "python_env.yaml"
_WHEEL_DIRECTORY = "wheels"
_WHEEL_PACKAGES = ("conformalize", "conformalize_mlflow")
_SERVING_DISTRIBUTIONS = ("cloudpickle", "hatchling", "mlflow", "pandas", "pyarrow")
_CONTAINER_MODEL_DIRECTORY = "/opt/ml/model"  # where mlflow's Dockerfile copies the model
_get_distributions_by_module = cache(metadata.packages_distributions)


def write_environment(
    model_directory: Path, model: BaseEstimator, requirements: list[str] | None, extra_requirements: list[str] | None
) -> None:
    """Write requirements.txt, python_env.yaml and conda.yaml. `requirements` replaces the pins and the wheel."""
    container_options = []
    if requirements is None:
        # pip resolves --find-links relative to the requirements file, but a wheel's path relative to the working
        # directory, which is not the model directory in mlflow's Dockerfile.
        wheel_requirement = _build_wheel(model_directory / _WHEEL_DIRECTORY)
        requirements = [*_pin_distributions(model), f"--find-links {_WHEEL_DIRECTORY}", wheel_requirement]
        # With conda, the Dockerfile copies conda.yaml out of the model directory.
        container_options = [f"--find-links {_CONTAINER_MODEL_DIRECTORY}/{_WHEEL_DIRECTORY}"]
    lines = [*requirements, *(extra_requirements or [])]
    python_version = platform.python_version()
    virtualenv = {"python": python_version, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    conda_dependencies = [f"python={python_version}", "pip", {"pip": [*container_options, *lines]}]
    conda = {"name": "model", "channels": ["conda-forge"], "dependencies": conda_dependencies}
    (model_directory / "requirements.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (model_directory / PYTHON_ENV_FILE).write_text(yaml.safe_dump(virtualenv), encoding="utf-8")
    (model_directory / CONDA_FILE).write_text(yaml.safe_dump(conda), encoding="utf-8")


def _find_modules(model: BaseEstimator) -> set[str]:
    """Return the top-level modules of the types and functions that `model` references."""
    modules: set[str] = set()

    class ModuleRecorder(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> object:
            definition = value if callable(value) and hasattr(value, "__qualname__") else type(value)
            modules.add(str(getattr(definition, "__module__", "")).partition(".")[0])
            return super().reducer_override(value)

    with open(os.devnull, "wb") as null_device:
        ModuleRecorder(null_device).dump(model)
    return modules


def _get_core_requirements() -> list[str]:
    return [line for line in metadata.requires("conformalize") or [] if "extra ==" not in line]


def _pin_distributions(model: BaseEstimator) -> list[str]:
    names = {*_SERVING_DISTRIBUTIONS, *(Requirement(line).name for line in _get_core_requirements())}
    for module in _find_modules(model):
        names.update(_get_distributions_by_module().get(module, []))
    pins = set()
    for distribution in map(metadata.distribution, names - {"conformalize"}):
        # No index serves a distribution that was installed from a path or a URL, nor a local version such as "+cpu".
        if not distribution.read_text("direct_url.json"):
            pins.add(f"{distribution.name}=={Version(distribution.version).public}")
    return sorted(pins)


def _find_source_files() -> dict[str, Path]:
    """Return the library's source files by their path in the wheel."""
    source_files = {}
    for package in _WHEEL_PACKAGES:
        package_directory = Path(import_module(package).__path__[0])
        for file in sorted(package_directory.rglob("*.py")):
            if file.name != "conftest.py":
                source_files[file.relative_to(package_directory.parent).as_posix()] = file
    return source_files


def _build_wheel(output_directory: Path) -> str:
    """Build a wheel of the installed source, and return the requirement that selects it.

    mlflow reuses an environment whose requirements have the same text, so the version includes a hash of the source.
    """
    source_files = _find_source_files()
    source_hash = hashlib.sha256()
    for name, file in source_files.items():
        source_hash.update(name.encode() + hashlib.sha256(file.read_bytes()).digest())
    version = f"{Version(metadata.version('conformalize')).public}+source{source_hash.hexdigest()[:16]}"
    included_files = {str(file): name for name, file in source_files.items()}
    config = {
        "project": {"name": "conformalize", "version": version, "dependencies": _get_core_requirements()},
        "tool": {"hatch": {"build": {"force-include": included_files, "bypass-selection": True}}},
    }
    output_directory.mkdir()
    builder = WheelBuilder(str(output_directory), config=config)
    list(builder.build(directory=str(output_directory), versions=["standard"]))
    return f"conformalize=={version}"
