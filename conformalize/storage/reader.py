"""The inverse of `writer.py`. It sets attributes on uninitialized objects, and calls nothing that a file can choose."""

import zipfile
from fractions import Fraction
from typing import Any

import numpy as np
import polars as pl
from scipy import stats

from conformalize.data.persistence import SPECS_BY_TAG
from conformalize.evaluation.scorers import get_scorer
from conformalize.storage.arrow import read_frame
from conformalize.storage.limits import read_array, read_member
from conformalize.storage.manifest import MAPPING_TYPES, SEQUENCE_TYPES, Entry, Fields, Node


class Reader:
    def __init__(self, archive: zipfile.ZipFile, objects: list[Entry], foreign_objects: list[object]) -> None:
        self._archive, self._objects, self._foreign_objects = archive, objects, foreign_objects
        self._values_by_index: dict[int, object] = {}
        # One allocation for each member, however many entries name it.
        self._arrays_by_member: dict[str, np.ndarray] = {}
        self._frames_by_member: dict[str, pl.DataFrame] = {}

    def read_node(self, node: Node) -> Any:
        if isinstance(node, list):
            raise ValueError("a node must be a scalar or an object, got a list")
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "float":
            return float(content)
        if kind in SEQUENCE_TYPES:
            return SEQUENCE_TYPES[kind]([self.read_node(item) for item in content])
        if kind in MAPPING_TYPES:
            mapping = MAPPING_TYPES[kind]()
            mapping.update([(self.read_node(key), self.read_node(item)) for key, item in content])
            return mapping
        if kind != "object":
            raise ValueError(f"unknown node kind {kind!r}")
        if content not in self._values_by_index:
            self._values_by_index[content] = self._read_entry(content)
        return self._values_by_index[content]

    def _read_entry(self, index: int) -> object:
        ((kind, content),) = self._objects[index].items()
        match kind:
            case "instance":
                return self._read_instance(index, *content)
            case "foreign":
                return self._set_attributes(index, self._foreign_objects[content[0]], content[1])
            case "array":
                return self._read_array(content)
            case "scalar":
                return self._read_array(content)[()]
            case "object_array":
                return np.fromiter(map(self.read_node, content[1]), object).reshape(content[0])
            case "masked":
                values, mask = content
                return np.ma.MaskedArray(self._read_typed(values, np.ndarray), self._read_typed(mask, np.ndarray))
            case "frame":
                return self._read_frame(content)
            case "series":
                return self._read_frame(content).to_series()
            case "polars_dtype":
                return self.read_node(content).dtype
            case "fraction":
                return Fraction(*map(int, content))
            case "range":
                return range(*content)
            case "scorer":
                return get_scorer(*content)
            case "pandas_index" | "pandas_timestamp" | "pandas_timedelta":
                return self._read_pandas_value(kind, content)
            case "distribution" if isinstance(getattr(stats, content[0]), stats.rv_continuous | stats.rv_discrete):
                args, kwargs = self._read_typed(content[1], tuple), self._read_typed(content[2], dict)
                return getattr(stats, content[0])(*args, **kwargs)
        raise ValueError(f"unknown entry kind {kind!r}")

    def _read_pandas_value(self, kind: str, content: Any) -> object:
        import pandas as pd  # an optional dependency

        if kind == "pandas_index":
            return pd.Index(self._read_typed(content, np.ndarray))
        if kind == "pandas_timedelta":
            return pd.Timedelta(self._read_typed(content, np.timedelta64))
        timestamp, time_zone = pd.Timestamp(self._read_typed(content[0], np.datetime64)), self.read_node(content[1])
        return timestamp if time_zone is None else timestamp.tz_localize("UTC").tz_convert(time_zone)

    def _read_typed[T](self, node: Node, expected_type: type[T]) -> T:
        """Check a value before it is converted: a `range` of a few bytes could expand to terabytes."""
        value = self.read_node(node)
        if not isinstance(value, expected_type):
            raise ValueError(f"expected a {expected_type.__name__}, got a {type(value).__name__}")
        return value

    def _read_instance(self, index: int, tag: str, fields: Fields) -> object:
        if (spec := SPECS_BY_TAG.get(tag)) is None:
            raise ValueError(f"this release has no class with the tag {tag!r}")
        if unknown_fields := sorted(fields.keys() - spec.attributes.keys()):
            raise ValueError(f"{tag!r} has no field {unknown_fields[0]!r}")
        attributes = {spec.attributes[field]: node for field, node in fields.items()}
        return self._set_attributes(index, object.__new__(spec.cls), attributes)

    def _set_attributes(self, index: int, instance: object, attributes: Fields) -> object:
        self._values_by_index[index] = instance  # first, because its attributes may refer to it
        for name, node in attributes.items():
            vars(instance)[name] = self.read_node(node)
        return instance

    def _read_array(self, member: str) -> np.ndarray:
        if member not in self._arrays_by_member:
            self._arrays_by_member[member] = read_array(read_member(self._archive, member))
        return self._arrays_by_member[member]

    def _read_frame(self, member: str) -> pl.DataFrame:
        if member not in self._frames_by_member:
            self._frames_by_member[member] = read_frame(read_member(self._archive, member))
        return self._frames_by_member[member]
