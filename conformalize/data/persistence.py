"""The declaration with which a class opts in to `save` and `load`."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class StorageSpec:
    """How one class appears in a saved file."""

    cls: type
    tag: str
    attributes: dict[str, str]  # by field name


SPECS_BY_TAG: dict[str, StorageSpec] = {}
SPECS_BY_CLASS: dict[type, StorageSpec] = {}


def storable[T](tag: str, fields: str = "", /, **attributes: str) -> Callable[[type[T]], type[T]]:
    """Declare the tag and the fields under which a class is stored. Other attributes are not written.

    `fields` lists, separated by spaces, the fields whose attribute has the same name. Each keyword maps a field to an
    attribute with another name, so a class or an attribute can be renamed without a new format version.
    """

    def register(cls: type[T]) -> type[T]:
        spec = StorageSpec(cls, tag, {name: name for name in fields.split()} | attributes)
        if tag in SPECS_BY_TAG and SPECS_BY_TAG[tag].cls.__qualname__ != cls.__qualname__:
            raise ValueError(f"The storage tag {tag!r} already belongs to {SPECS_BY_TAG[tag].cls.__qualname__}.")
        SPECS_BY_TAG[tag] = SPECS_BY_CLASS[cls] = spec
        return cls

    return register
