"""Serializes objects to manifest nodes, arrays, frames, and a list of the remaining objects for skops.

A value becomes itself if JSON has it, and otherwise `{kind: content}`. `reader.py` is the inverse.
"""

import copy
import io
import math
import sys
from collections import deque
from collections.abc import Iterable
from fractions import Fraction
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import polars as pl
from scipy import stats
from sklearn.base import BaseEstimator

from conformalize.data.persistence import SPECS_BY_CLASS
from conformalize.evaluation.scorers import Scorer
from conformalize.storage.errors import UnstorableError
from conformalize.storage.manifest import MAPPING_TYPES, SEQUENCE_TYPES, Entry, Fields, Node
from conformalize.storage.trust import is_library_name

_KINDS_BY_TYPE = {container_type: kind for kind, container_type in (SEQUENCE_TYPES | MAPPING_TYPES).items()}
_SCALAR_TYPES = (str, int, float, bool, type(None))
# Progress callbacks hold threads and open files.
_CALLBACK_ATTRIBUTES = ("_skl_callbacks", "_skl_callbacks_to_teardown", "_callback_fit_ctx", "_parent_callback_ctx")


class Writer:
    def __init__(self) -> None:
        self.objects: list[Entry] = []  # each is written once, so that what was shared stays shared
        self.members: dict[str, bytes | np.ndarray] = {}
        self.foreign_objects: list[object] = []
        self._nodes_by_id: dict[int, tuple[object, Node]] = {}  # holds each value, so that its id is not used again
        self._inspections_by_id: dict[int, tuple[object, bool]] = {}

    def write_node(self, value: Any, name: str = "root") -> Node:
        value_type = type(value)
        if value_type in _SCALAR_TYPES:
            is_non_finite = value_type is float and not math.isfinite(value)
            return {"float": repr(value)} if is_non_finite else value
        if value_type in SEQUENCE_TYPES.values():
            return {_KINDS_BY_TYPE[value_type]: [self.write_node(item, name) for item in value]}
        if value_type in MAPPING_TYPES.values():
            return {
                _KINDS_BY_TYPE[value_type]: [
                    [self.write_node(key), self.write_node(item, name)] for key, item in value.items()
                ]
            }
        if id(value) not in self._nodes_by_id:
            self._nodes_by_id[id(value)] = value, {"object": (index := len(self.objects))}
            self.objects.append({})
            self.objects[index] = self._write_entry(value, name)
        return self._nodes_by_id[id(value)][1]

    def _write_entry(self, value: Any, name: str) -> Entry:
        value_type = type(value)
        if isinstance(value, Scorer):
            return {"scorer": list(value.__reduce__()[1])}
        if is_library_name(value_type.__module__):
            if value_type not in SPECS_BY_CLASS:
                raise UnstorableError(
                    f"A {value_type.__name__} cannot be saved. save takes fitted models and monitors."
                )
            spec = SPECS_BY_CLASS[value_type]
            state = {field: vars(value)[name] for field, name in spec.attributes.items() if name in vars(value)}
            return {"instance": [spec.tag, self._write_fields(state, state)]}
        if isinstance(value, np.ma.MaskedArray):
            return {
                "masked": [self.write_node(np.asarray(value), name), self.write_node(np.ma.getmaskarray(value), name)]
            }
        if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
            return {"object_array": [value.shape, [self.write_node(item, name) for item in value.ravel().tolist()]]}
        if isinstance(value, np.ndarray | np.generic):
            member = self._add_member(f"arrays/{name}", "npy", np.asarray(value))
            return {"array" if isinstance(value, np.ndarray) else "scalar": member}
        if isinstance(value, pl.Series | pl.DataFrame):
            buffer = io.BytesIO()
            (value.to_frame() if isinstance(value, pl.Series) else value).write_ipc(buffer)
            member = self._add_member(f"frames/{name}", "arrow", buffer.getvalue())
            return {"series" if isinstance(value, pl.Series) else "frame": member}
        if isinstance(value, pl.DataType):
            return {"polars_dtype": self.write_node(pl.Series(dtype=value), name)}
        if isinstance(value, Fraction):
            return {"fraction": list(value.as_integer_ratio())}
        if isinstance(value, range):
            return {"range": [value.start, value.stop, value.step]}
        if _is_pandas_instance(value, "Timestamp"):
            return {"pandas_timestamp": [self.write_node(value.to_numpy(), name), self.write_node(value.tz)]}
        if _is_pandas_instance(value, "Timedelta"):
            return {"pandas_timedelta": self.write_node(value.to_numpy(), name)}
        if _is_pandas_instance(value, "Index"):
            return {"pandas_index": self.write_node(value.to_numpy(), name)}
        if _is_named_distribution(value):
            return {"distribution": [value.dist.name, self.write_node(value.args), self.write_node(value.kwds)]}
        return self._write_foreign_entry(value)

    def _write_fields(self, state: dict[str, object], names: Iterable[str]) -> Fields:
        return {name: self.write_node(state[name], name) for name in names if name not in _CALLBACK_ATTRIBUTES}

    def _add_member(self, stem: str, extension: str, content: bytes | np.ndarray) -> str:
        member = f"{stem}.{len(self.members)}.{extension}"
        self.members[member] = content
        return member

    def _write_foreign_entry(self, value: object) -> Entry:
        """skops gets the object without the attributes that are written here, such as a Pipeline's steps."""
        _require_storable(value)
        state = _get_attributes(value)
        extracted_names = [
            name
            for name, attribute in state.items()
            if name in _CALLBACK_ATTRIBUTES or self._requires_manifest(attribute)
        ]
        stripped = copy.copy(value) if extracted_names else value
        for name in extracted_names:
            vars(stripped)[name] = None  # not deleted: a FrozenEstimator without its model recurses infinitely
            if name in _CALLBACK_ATTRIBUTES:
                del vars(stripped)[name]
        self.foreign_objects.append(stripped)
        return {"foreign": [len(self.foreign_objects) - 1, self._write_fields(state, extracted_names)]}

    def _requires_manifest(self, value: object) -> bool:
        """Whether the value holds anything that skops would name by module path, refuse, or get wrong."""
        if type(value) in _SCALAR_TYPES:
            return False
        if id(value) not in self._inspections_by_id:
            self._inspections_by_id[id(value)] = value, True  # for a cycle, which skops would follow infinitely
            self._inspections_by_id[id(value)] = value, self._inspect_value(value)
        return self._inspections_by_id[id(value)][1]

    def _inspect_value(self, value: Any) -> bool:
        _require_storable(value)
        if is_library_name(type(value).__module__) or _is_named_distribution(value):
            return True
        if any(_is_pandas_instance(value, class_name) for class_name in ("Index", "Timestamp", "Timedelta")):
            return True
        if isinstance(value, pl.Series | pl.DataFrame | pl.DataType | Fraction | range | frozenset):
            return True
        if type(value) in MAPPING_TYPES.values():  # skops stores keys as text: False becomes True, and 1 overwrites "1"
            is_plain = all(isinstance(key, str | int | np.integer) and not isinstance(key, bool) for key in value)
            is_plain = is_plain and len(set(map(str, value))) == len(value)
            return not is_plain or any(map(self._requires_manifest, value.values()))
        if isinstance(value, np.ndarray):
            return value.dtype == object and any(map(self._requires_manifest, np.asarray(value).flat))
        if type(value) in SEQUENCE_TYPES.values():
            return any(map(self._requires_manifest, value))
        return any(
            name in _CALLBACK_ATTRIBUTES or self._requires_manifest(attribute)
            for name, attribute in _get_attributes(value).items()
        )


def _is_pandas_instance(value: object, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), class_name, ()))


def _get_attributes(value: object) -> dict[str, object]:
    if isinstance(value, type | FunctionType | MethodType | ModuleType):
        return {}
    attributes: dict[str, object] = getattr(value, "__dict__", {})
    if isinstance(value, BaseEstimator) and isinstance(state := value.__getstate__(), dict):
        # An estimator rebuilds what it leaves out of its state, such as the interpolator of an IsotonicRegression.
        return {name: attribute for name, attribute in attributes.items() if name in state}
    return attributes


def _is_named_distribution(value: object) -> bool:
    """Whether the value is a frozen SciPy distribution, such as `loguniform(1, 10)`."""
    distribution = _get_attributes(value).get("dist")
    return isinstance(distribution, stats.rv_continuous | stats.rv_discrete) and (
        type(getattr(stats, str(distribution.name), None)) is type(distribution)
    )


def _require_storable(value: object) -> None:
    if isinstance(value, deque):
        raise UnstorableError("A deque cannot be saved, because skops would drop its items. Use a list.")
    definition = value if isinstance(value, FunctionType | type) else type(value)
    if "<" in definition.__qualname__ or (
        isinstance(definition, FunctionType)
        and not hasattr(sys.modules.get(definition.__module__), definition.__name__)
    ):
        kind = "class" if isinstance(definition, type) else "function"
        raise UnstorableError(
            f"The {kind} {definition.__qualname__} cannot be saved: a file holds names, not code. "
            "Define it at the top level of a module."
        )
