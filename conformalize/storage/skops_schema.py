"""The parts of a skops file that the library reads itself: a zip of `schema.json` and the arrays that it names."""

from collections.abc import Iterator
from typing import Any

SCHEMA_MEMBER = "schema.json"

# The keys and the types of their values depend on `__loader__`.
type SchemaNode = dict[str, Any]


def iter_nodes(schema: SchemaNode) -> Iterator[SchemaNode]:
    """Yield each node before its children. skops writes a shared object in full at each place that refers to it."""
    pending: list[object] = [schema]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            if isinstance(value.get("__loader__"), str):
                yield value
            pending += value.values()


def get_type_name(node: SchemaNode) -> str:
    return f"{node.get('__module__')}.{node.get('__class__')}"
