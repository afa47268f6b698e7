"""Behaviour in a new process: lazy imports, a read-only installation, and missing extras."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import conformalize

SETUP_CODE = """
import numpy as np
from sklearn.linear_model import Ridge
from conformalize import conformal_model
X, y = np.arange(40.0)[:, None], np.arange(40.0) % 7
"""


def run_script(script, **options):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, **options).stdout


def test_default_method_without_extras_imports_little_and_names_missing_extra():
    hide_extras = "import sys\nsys.modules.update(dict.fromkeys(['mlflow', 'matplotlib', 'rich']))"
    script = """
conformal_model(Ridge()).fit(X, y).predict_frame(X)
deferred = ("numba", "skops", "lightgbm", "sklearn.ensemble", "conformalize.monitor")
print([name for name in deferred if name in sys.modules])
with_bar = "conformal_model(Ridge(), verbose=1).fit(X, y)"
for code in ("import conformalize_mlflow", "import conformalize.plots", with_bar):
    try:
        exec(code)
    except ImportError as error:
        print(str(error).partition('pip install ".')[2].partition('"')[0])
"""
    assert run_script(hide_extras + SETUP_CODE + script).split() == ["[]", "[mlflow]", "[plot]", "[progress]"]


def test_kernels_unwritable_cache_still_run(tmp_path):
    package = shutil.copytree(
        Path(conformalize.__file__).parent, tmp_path / "conformalize", ignore=shutil.ignore_patterns("__pycache__")
    )
    # Files where directories are expected, since permissions do not apply to root.
    unwritable_path = package / "kernels" / "__pycache__"
    unwritable_path.touch()
    environment = os.environ | {
        "HOME": str(unwritable_path),
        "XDG_CACHE_HOME": str(unwritable_path),
        "NUMBA_CACHE_DIR": "",
    }
    script = "print(conformal_model(Ridge(), 'cv+').fit(X, y).predict_interval(X).shape)"
    assert run_script(SETUP_CODE + script, cwd=tmp_path, env=environment) == "(40, 2)\n"
    assert not list(tmp_path.rglob("*.nbi"))
