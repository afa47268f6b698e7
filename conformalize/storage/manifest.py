"""The structure of `manifest.json`."""

from collections import OrderedDict
from typing import Any, TypedDict

from sklearn.utils import Bunch

FORMAT_VERSION = 2

# A JSON scalar, or `{kind: content}`, where the type of the content depends on the kind.
type Node = str | int | float | bool | dict[str, Any] | None
type Fields = dict[str, Node]
type Entry = dict[str, Any]  # `{kind: content}` for a value that nodes refer to by index

SEQUENCE_TYPES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
MAPPING_TYPES: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "bunch": Bunch}


class Manifest(TypedDict):
    format: str
    version: int
    written_by: dict[str, str]  # package versions
    root: Node
    objects: list[Entry]  # the node `{"object": i}` refers to entry i
