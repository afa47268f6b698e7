"""The file: a zip of `manifest.json`, the arrays and frames that it names, and `models.skops`."""

import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import numpy as np
import sklearn

from conformalize.estimators.nesting import conformal_step
from conformalize.martingales import Martingale
from conformalize.monitor import ExchangeabilityMonitor
from conformalize.storage.errors import UnstorableError
from conformalize.storage.foreign import ForeignArchive, dump_objects
from conformalize.storage.limits import (
    MAX_COMPRESSION_RATIO,
    SizeBudget,
    SizeLimitError,
    get_max_content_size,
    open_zip,
    read_member,
    validate_total_size,
)
from conformalize.storage.manifest import FORMAT_VERSION, Manifest
from conformalize.storage.migration import migrate_v1_to_v2
from conformalize.storage.reader import Reader
from conformalize.storage.trust import Trusted, parse_trusted_names
from conformalize.storage.writer import Writer

MANIFEST_MEMBER = "manifest.json"
MODELS_MEMBER = "models.skops"

type FilePath = str | os.PathLike[str]


def save(obj: object, path: FilePath) -> None:
    """Write a fitted model or a monitor to one file. If this fails or is killed, an earlier file stays intact.

    The library's own state is stored as arrays and JSON, and wrapped models through skops. A user's functions and
    classes are stored by name, so they must be importable when the file is loaded.

    Parameters
    ----------
    obj : fitted conformal model, monitor or martingale, or a dict or list of them
        A Pipeline or search that ends in a conformal model is accepted. The limit is 128 GiB.
    path : str or path

    Raises
    ------
    UnstorableError
        If it holds a lambda, a local function or class, or an object that skops cannot store.

    Examples
    --------
    >>> import tempfile
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from conformalize import conformal_model
    >>> model = conformal_model(Ridge()).fit(*load_diabetes(return_X_y=True))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(model, f"{directory}/model.conformalize")
    ...     load(f"{directory}/model.conformalize").n_calibration_
    111
    """
    writer = Writer()
    try:
        _require_fitted(obj)
        root = writer.write_node(obj)
    except RecursionError as error:
        raise UnstorableError("obj is nested too deeply, or has a list or dict that contains itself.") from error
    manifest: Manifest = {
        "format": "conformalize",
        "version": FORMAT_VERSION,
        "written_by": {"conformalize": version("conformalize"), "scikit-learn": sklearn.__version__},
        "root": root,
        "objects": writer.objects,
    }
    members = {MANIFEST_MEMBER: json.dumps(manifest, allow_nan=False).encode(), **writer.members}
    nested_size = 0
    if writer.foreign_objects:
        members[MODELS_MEMBER], nested_size = dump_objects(writer.foreign_objects)
    with _replace_atomically(Path(path)) as file:
        content_size = nested_size + _write_zip(file, members, zipfile.ZIP_DEFLATED)
        validate_total_size(content_size)
        if content_size > get_max_content_size(file.tell()):  # `load` would take it for a zip bomb
            file.seek(0)
            file.truncate()
            _write_zip(file, members, zipfile.ZIP_STORED)
        if content_size > get_max_content_size(file.tell()):
            raise UnstorableError(f"A sparse matrix of obj compresses more than {MAX_COMPRESSION_RATIO} times.")


def load(path: FilePath, trusted: Trusted = None) -> Any:
    """Read what `save` wrote, in this or any earlier release. No code from the file is run.

    scikit-learn, LightGBM and XGBoost models load as they are. Their native code trusts the numbers in the file, so a
    forged one can still crash the process.

    Parameters
    ----------
    path : str or path
    trusted : list of types, functions or their full names, optional
        The other types and functions that the file may name. They are imported, and the file can have them
        called. `untrusted_types` returns their names.

    Returns
    -------
    object
        The model, monitor, martingale, dict or list that was saved.

    Raises
    ------
    TypeError
        If the file names a type or function that is not trusted.
    ValueError
        If the file is corrupt, exceeds a size limit, or needs another version of conformalize or scikit-learn.

    Examples
    --------
    >>> import tempfile
    >>> from conformalize import ExchangeabilityMonitor
    >>> monitor = ExchangeabilityMonitor(reference=np.random.default_rng(0).normal(size=(100, 2)))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(monitor, f"{directory}/monitor.conformalize")
    ...     load(f"{directory}/monitor.conformalize").watched_columns
    ['x0', 'x1']
    """
    trusted_names = parse_trusted_names(trusted)
    with _open_saved_file(path) as saved:
        if untrusted_names := saved.find_untrusted_names(trusted_names):
            raise TypeError(
                f"{path} names code that is not trusted by default. If you trust it, pass trusted={untrusted_names}."
            )
        foreign_objects = saved.load_foreign_objects()
        with _translate_read_errors(path):
            manifest = saved.manifest
            if manifest["version"] == 1:
                manifest = migrate_v1_to_v2(manifest)
            return Reader(saved.archive, manifest["objects"], foreign_objects).read_node(manifest["root"])


def untrusted_types(path: FilePath, trusted: Trusted = None) -> list[str]:
    """Return the names that `load` needs in `trusted` for this file. None of them is imported.

    Parameters
    ----------
    path : str or path
    trusted : list of types, functions or their full names, optional
        Left out of the result.

    Returns
    -------
    list of str

    Examples
    --------
    >>> import tempfile
    >>> from conformalize import conformal_model, from_function
    >>> model = conformal_model(from_function(np.squeeze)).fit(np.zeros((9, 1)), range(1, 10))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(model, f"{directory}/model.conformalize")
    ...     untrusted_types(f"{directory}/model.conformalize")
    ['numpy.squeeze']
    """
    trusted_names = parse_trusted_names(trusted)
    with _open_saved_file(path) as saved:
        return saved.find_untrusted_names(trusted_names)


def _require_fitted(obj: Any) -> None:
    if isinstance(obj, dict):
        _require_fitted(list(obj.values()))
    elif isinstance(obj, list | tuple):
        for item in obj:
            _require_fitted(item)
    elif not isinstance(obj, ExchangeabilityMonitor | Martingale):
        conformal_step(obj).get_state()


def _write_zip(file: IO[bytes], members: dict[str, bytes | np.ndarray], compression: int) -> int:
    """Return the uncompressed size of the members."""
    with zipfile.ZipFile(file, "w", compression, compresslevel=1) as archive:
        for name, content in members.items():
            if isinstance(content, bytes):
                archive.writestr(name, content, compresslevel=6)  # mostly text, which compresses better than floats
            else:
                with archive.open(name, "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, content, allow_pickle=False)
        return sum(member.file_size for member in archive.infolist())


@contextmanager
def _replace_atomically(path: Path) -> Iterator[IO[bytes]]:
    path = path.resolve()  # replace the target of a symbolic link, not the link
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The directory {path.parent} does not exist.")
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@dataclass(frozen=True)
class _SavedFile:
    path: FilePath
    archive: zipfile.ZipFile
    manifest: Manifest
    foreign_archive: ForeignArchive | None
    sklearn_version: str

    def find_untrusted_names(self, trusted_names: set[str]) -> list[str]:
        if self.foreign_archive is None:
            return []
        return sorted(self.foreign_archive.untrusted_names - trusted_names)

    def load_foreign_objects(self) -> list[object]:
        if self.foreign_archive is None:
            return []
        with _translate_read_errors(self.path, self.sklearn_version):
            return self.foreign_archive.load_objects()


@contextmanager
def _open_saved_file(path: FilePath) -> Iterator[_SavedFile]:
    with open(path, "rb") as file:
        budget = SizeBudget(os.fstat(file.fileno()).st_size)
        with _translate_read_errors(path):
            archive = open_zip(file, budget)
            manifest = json.loads(read_member(archive, MANIFEST_MEMBER))
            is_newer = manifest["version"] > FORMAT_VERSION
            writer_version = manifest["written_by"]["conformalize"]
        if is_newer:
            raise ValueError(
                f"{path} has format version {manifest['version']}, and this release reads up to {FORMAT_VERSION}. It "
                f"was written by conformalize {writer_version}: upgrade to that or a newer one."
            )
        with _translate_read_errors(path):
            sklearn_version = manifest["written_by"]["scikit-learn"]
            foreign_archive = None
            if MODELS_MEMBER in archive.namelist():
                foreign_archive = ForeignArchive(read_member(archive, MODELS_MEMBER), budget)
        yield _SavedFile(path, archive, manifest, foreign_archive, sklearn_version)


@contextmanager
def _translate_read_errors(path: FilePath, sklearn_version: str = sklearn.__version__) -> Iterator[None]:
    """Raise a ValueError that names the file. `sklearn_version` is the version that wrote the part being read."""
    try:
        yield
    except SizeLimitError as error:
        raise ValueError(f"{path} is too large. {error}") from error
    except MemoryError, Warning:
        raise
    except Exception as error:
        if isinstance(error, ImportError) and not (error.name or "").startswith("sklearn."):
            raise  # a package that the model needs is not installed
        cause = f"{type(error).__name__}: {error}"
        if sklearn_version != sklearn.__version__:
            raise ValueError(
                f"{path} holds a model from scikit-learn {sklearn_version} that the installed scikit-learn "
                f"{sklearn.__version__} cannot load ({cause}). Install scikit-learn {sklearn_version}, or fit again."
            ) from error
        raise ValueError(
            f"{path} cannot be read. It is truncated, corrupt, or not written by conformalize.save ({cause})."
        ) from error
