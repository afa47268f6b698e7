"""Migrations between format versions. This package is the only code that knows the names of an older format."""

from conformalize.storage.manifest import Manifest
from conformalize.storage.migration import auxiliary, boosters, data, estimators, monitor
from conformalize.storage.migration.table import ObjectTable

_V1_CLASSES = auxiliary.CLASSES | boosters.CLASSES | data.CLASSES | estimators.CLASSES | monitor.CLASSES


def migrate_v1_to_v2(manifest: Manifest) -> Manifest:
    """The version 2 manifest for the same archive members. The argument is not modified.

    Version 1 stored each instance under its Python class name, with all of its attributes.
    """
    table = ObjectTable(manifest["objects"])
    for index, entry in enumerate(manifest["objects"]):
        if "instance" not in entry:
            continue
        name, attributes = entry["instance"]
        if name not in _V1_CLASSES:
            raise ValueError(f"format version 1 has no class {name!r}")
        migrated = _V1_CLASSES[name](dict(attributes), table)
        table.new_objects[index] = {} if migrated is None else {"instance": list(migrated)}
    return {**manifest, "version": 2, "objects": table.new_objects}
