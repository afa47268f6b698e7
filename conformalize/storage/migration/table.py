"""The parts from which a migration of one class is built."""

from collections.abc import Callable, Mapping

from conformalize.storage.manifest import Entry, Fields, Node


class ObjectTable:
    """Reads the objects of the old manifest, and adds objects to the new one. Both use the same indices."""

    def __init__(self, old_objects: list[Entry]) -> None:
        self._old_objects = old_objects
        self.new_objects = list(old_objects)

    def get_instance(self, reference: Node) -> tuple[str, Fields]:
        """The class name and the attributes that the old manifest has for a reference."""
        if not isinstance(reference, dict):
            raise ValueError(f"expected a reference to an object, got {reference!r}")
        name, attributes = self._old_objects[reference["object"]]["instance"]
        return name, dict(attributes)

    def add_object(self, entry: Entry) -> Node:
        self.new_objects.append(entry)
        return {"object": len(self.new_objects) - 1}

    def add_instance(self, tag: str, /, **fields: Node) -> Node:
        return self.add_object({"instance": [tag, fields]})


# From an instance's old attributes to its tag and fields. None drops an instance that its owner's migration absorbs.
type ClassMigration = Callable[[Fields, ObjectTable], tuple[str, Fields] | None]


def map_fields(
    tag: str,
    renamed: Mapping[str, str] | None = None,
    added: Mapping[str, Node] | None = None,
    dropped: tuple[str, ...] = (),
) -> ClassMigration:
    """A migration that renames attributes (old name to field name), adds default fields and drops attributes."""

    def migrate_instance(attributes: Fields, table: ObjectTable) -> tuple[str, Fields]:
        kept = {(renamed or {}).get(name, name): node for name, node in attributes.items() if name not in dropped}
        return tag, {**(added or {}), **kept}

    return migrate_instance


def drop_instance(attributes: Fields, table: ObjectTable) -> None:
    return None


def get_items(node: Node) -> list[Node]:
    """The items of a list or tuple node."""
    if not isinstance(node, dict):
        raise ValueError(f"expected a list, got {node!r}")
    (items,) = node.values()
    return list(items)
