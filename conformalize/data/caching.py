"""A base for dataclasses that cache derived values."""

from dataclasses import Field, fields
from typing import Any, ClassVar


class UncachedState:
    """Pickles and copies only the dataclass fields. A cache can be large, and can hold text from earlier input."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
