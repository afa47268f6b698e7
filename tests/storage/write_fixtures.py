"""Writes the files that pin the current format version: `python -m tests.storage.write_fixtures`.

It replaces `files/version_N` and `files/mlflow_version_N`, so run it only while version N is unreleased.
"""

import json
import shutil
import subprocess
import sys

from conformalize.data.persistence import SPECS_BY_TAG
from conformalize.storage.manifest import FORMAT_VERSION
from tests.storage.feature_models import write_feature_bundle
from tests.storage.stored_objects import FILES_DIRECTORY

SNAPSHOT_PATH = FILES_DIRECTORY / f"version_{FORMAT_VERSION}" / "fields.json"


def get_declared_fields():
    return {tag: sorted(spec.attributes) for tag, spec in sorted(SPECS_BY_TAG.items())}


def write_fixtures():
    directory, mlflow_directory = SNAPSHOT_PATH.parent, FILES_DIRECTORY / f"mlflow_version_{FORMAT_VERSION}"
    for path in directory, mlflow_directory:
        shutil.rmtree(path, ignore_errors=True)
    subprocess.run([sys.executable, "-m", "tests.storage.stored_objects", directory], check=True)
    write_feature_bundle(directory)
    lines = [f"{json.dumps(tag)}: {json.dumps(fields)}" for tag, fields in get_declared_fields().items()]
    SNAPSHOT_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    subprocess.run([sys.executable, "-m", "tests.compatibility.mlflow_models", mlflow_directory.name], check=True)


if __name__ == "__main__":
    write_fixtures()
