"""`models.skops`: the objects of other libraries, and the user's functions and classes by name."""

import io
import json
import zipfile
from collections.abc import Hashable
from types import ModuleType

from conformalize.storage.errors import UnstorableError
from conformalize.storage.limits import MAX_TOTAL_BYTES, SizeBudget, open_zip, read_member, validate_array
from conformalize.storage.migration.sklearn_1_9 import migrate_sklearn_1_9
from conformalize.storage.skops_schema import SCHEMA_MEMBER, get_type_name, iter_nodes
from conformalize.storage.trust import find_allowed_names, is_library_name

# NumPy seeds a generator in time that is quadratic in this number. Its default is 4.
MAX_ENTROPY_POOL_SIZE = 1024


class ForeignArchive:
    """A skops file whose declared sizes are validated. Only `load_objects` imports or constructs anything."""

    def __init__(self, content: bytes, budget: SizeBudget) -> None:
        self._content, self._budget = content, budget
        self._archive = open_zip(io.BytesIO(content), budget)
        if any(member.compress_size != member.file_size for member in self._archive.infolist()):
            raise ValueError("a member of the skops file is compressed")
        self.schema = json.loads(read_member(self._archive, SCHEMA_MEMBER))
        _count_containers(self.schema, {})
        self._validate_nodes()
        self._unknown_names: list[str] = _import_skops().get_untrusted_types(data=content)
        self.untrusted_names = set(self._unknown_names) - find_allowed_names(self.schema)

    def load_objects(self) -> list[object]:
        """Construct every object. The caller must have accepted `untrusted_names`."""
        content = migrate_sklearn_1_9(self._archive, self.schema, self._budget) or self._content
        return list(_import_skops().loads(content, trusted=self._unknown_names))

    def _validate_nodes(self) -> None:
        first_ids: dict[str, Hashable] = {}  # by member name
        for node in iter_nodes(self.schema):
            if node["__loader__"] == "RandomGeneratorNode":
                pool_size = json.loads(node["content"]["seed_seq"]["content"]["pool_size"]["content"])
                if pool_size > MAX_ENTROPY_POOL_SIZE:
                    raise ValueError(f"pool_size must be at most {MAX_ENTROPY_POOL_SIZE}, got {pool_size}")
            if "file" not in node:
                continue
            name, object_id = node["file"], node.get("__id__")
            if name not in first_ids:
                first_ids[name] = object_id
                self._validate_member(name, node["__loader__"])
            elif not object_id or first_ids[name] != object_id:  # skops would allocate it once for each object
                raise ValueError(f"member {name!r} of the skops file belongs to several objects")

    def _validate_member(self, name: str, loader: str) -> None:
        if loader == "NdArrayNode":
            validate_array(read_member(self._archive, name))
        elif loader == "SparseMatrixNode":
            matrix = open_zip(io.BytesIO(read_member(self._archive, name)), self._budget)
            for array_name in matrix.namelist():
                validate_array(read_member(matrix, array_name))


def dump_objects(objects: list[object]) -> tuple[bytes, int]:
    """Return the skops file, and the uncompressed size of its members."""
    budget = SizeBudget(MAX_TOTAL_BYTES)
    try:
        content: bytes = _import_skops().dumps(objects, compression=zipfile.ZIP_STORED)
        archive = ForeignArchive(content, budget)
        archive.load_objects()  # skops writes some objects that it cannot read
    except MemoryError:
        raise
    except Exception as error:
        type_name = type(_find_unstorable_value(objects, set())).__name__
        raise UnstorableError(f"skops cannot store a {type_name} ({type(error).__name__}: {error}).") from error
    for name in map(get_type_name, iter_nodes(archive.schema)):
        if is_library_name(name):
            raise UnstorableError(f"{name} cannot be saved as a class, or inside a bound method or a partial.")
    return content, budget.content_size


def _find_unstorable_value(value: object, visited_ids: set[int]) -> object:
    """Return the innermost part of `value` that skops cannot round-trip."""
    visited_ids.add(id(value))
    children = getattr(value, "__dict__", {}).values()
    if isinstance(value, dict):
        children = value.values()
    elif isinstance(value, list | tuple | set):
        children = value
    for child in children:
        if id(child) not in visited_ids and not _can_round_trip(child):
            return _find_unstorable_value(child, visited_ids)
    return value


def _can_round_trip(value: object) -> bool:
    skops = _import_skops()
    try:
        content = skops.dumps(value)
        skops.loads(content, trusted=skops.get_untrusted_types(data=content))
    except Exception:
        return False
    return True


def _import_skops() -> ModuleType:
    import skops.io  # on first use, because it imports all of scikit-learn

    module: ModuleType = skops.io
    return module


def _count_containers(value: object, counts_by_id: dict[Hashable, int]) -> int:
    """Check that nodes with one `__id__` have one size.

    skops replaces a node by an earlier one with the same id, so a short schema could describe an exponential tree.
    """
    if isinstance(value, list):
        return 1 + sum([_count_containers(item, counts_by_id) for item in value])
    if not isinstance(value, dict):
        return 0
    count = 1 + sum([_count_containers(item, counts_by_id) for item in value.values()])
    object_id = value.get("__id__")
    if object_id and not isinstance(object_id, dict) and counts_by_id.setdefault(object_id, count) != count:
        raise ValueError(f"the skops file has different objects with the id {object_id!r}")
    return count
