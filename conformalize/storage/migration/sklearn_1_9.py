"""Translates models of scikit-learn 1.9, which format version 1 allowed, to the state that 1.10 expects."""

import io
import json
import zipfile
from collections.abc import Mapping

import numpy as np

from conformalize.storage.limits import SizeBudget, read_array, read_member
from conformalize.storage.skops_schema import SCHEMA_MEMBER, SchemaNode, iter_nodes

_TREE_ATTRIBUTES = dict.fromkeys(
    ["categorical_features", "is_categorical_", "_categorical_counts", "_categorical_encoder", "_preprocessor"]
)
# By module: the attributes that 1.10 added, with the values that keep the behaviour of 1.9.
_ADDED_ATTRIBUTES: dict[str, dict[str, float | None]] = {
    "sklearn.tree._classes": _TREE_ATTRIBUTES,
    "sklearn.ensemble._forest": _TREE_ATTRIBUTES,
    "sklearn.linear_model._logistic": {"alpha": 1.0, "alphas": 10},  # the stored C or Cs overrides these defaults
    "sklearn.preprocessing._polynomial": {},  # depends on the model: see `_get_added_attributes`
    "sklearn.linear_model._glm.glm": {"l1_ratio": 0.0},
    "sklearn.gaussian_process._gpr": {"n_jobs": None},
}
_NODE_DTYPE = np.dtype(
    [
        ("left_child", np.intp),
        ("right_child", np.intp),
        ("feature", np.intp),
        ("threshold", np.float64),
        ("left_cat_bitset", np.uint32, (8,)),
        ("impurity", np.float64),
        ("n_node_samples", np.intp),
        ("weighted_n_node_samples", np.float64),
        ("missing_go_to_left", np.uint8),
        ("split_kind", np.int8),
    ],
    align=True,
)
_NO_CHILD = _NOT_CATEGORICAL = _SPLIT_LEAF = -1


def migrate_sklearn_1_9(archive: zipfile.ZipFile, schema: SchemaNode, budget: SizeBudget) -> bytes | None:
    """Return the translated skops file, or None if it needs no translation. `schema` is modified."""
    arrays: dict[str, np.ndarray] = {}  # new or replaced members
    has_changed = False
    for node in iter_nodes(schema):
        if node["__loader__"] == "TreeNode" and len(node["__reduce__"]["args"]["content"]) == 3:
            _migrate_tree(node, archive, arrays, budget)
            has_changed = True
        elif node["__loader__"] == "ObjectNode" and node["__module__"] in _ADDED_ATTRIBUTES and _is_from_1_9(node):
            _add_attributes(node["content"], _get_added_attributes(node, budget))
            has_changed = True
    if not has_changed:
        return None

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as migrated:
        migrated.writestr(SCHEMA_MEMBER, json.dumps(schema))
        for name in set(archive.namelist()) - {SCHEMA_MEMBER, *arrays}:
            migrated.writestr(name, read_member(archive, name))
        for name, array in arrays.items():
            with migrated.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return buffer.getvalue()


def _is_from_1_9(node: SchemaNode) -> bool:
    version = node["content"]["content"].get("_sklearn_version")
    return version is not None and json.loads(version["content"]).startswith("1.9.")


def _get_added_attributes(node: SchemaNode, budget: SizeBudget) -> Mapping[str, object]:
    state = node["content"]["content"]
    if node["__class__"] == "SplineTransformer" and "n_features_in_" in state:
        feature_count = json.loads(state["n_features_in_"]["content"])
        budget.reserve_bytes(8 * abs(feature_count))
        return {"_unique_knot_mask": [False] * feature_count}
    return _ADDED_ATTRIBUTES[node["__module__"]]


def _add_attributes(state: SchemaNode, attributes: Mapping[str, object]) -> None:
    text_type = {"__class__": "str", "__module__": "builtins"}
    for name, value in attributes.items():
        if name not in state["content"]:
            state["content"][name] = text_type | {"__loader__": "JsonNode", "content": json.dumps(value)}
            state["key_types"]["content"].append(text_type | {"__loader__": "TypeNode"})


def _migrate_tree(
    tree: SchemaNode, archive: zipfile.ZipFile, arrays: dict[str, np.ndarray], budget: SizeBudget
) -> None:
    """1.10 added categorical splits: a constructor argument, and two fields of each node."""
    arguments = tree["__reduce__"]["args"]["content"]
    feature_count = json.loads(arguments[0]["content"])
    name = f"category_counts_{feature_count}.npy"
    if name not in arrays:
        budget.reserve_bytes(8 * abs(feature_count))
        arrays[name] = np.full(feature_count, _NOT_CATEGORICAL, np.intp)
    array_type = {"__class__": "ndarray", "__module__": "numpy", "__loader__": "NdArrayNode", "type": "numpy"}
    arguments.append(array_type | {"file": name, "__id__": name})

    name = tree["content"]["content"]["nodes"]["file"]
    old_nodes = read_array(read_member(archive, name))
    nodes = np.zeros(len(old_nodes), _NODE_DTYPE)
    for field in set(_NODE_DTYPE.names or ()) - {"left_cat_bitset", "split_kind"}:
        nodes[field] = old_nodes[field]
    nodes["split_kind"][nodes["left_child"] == _NO_CHILD] = _SPLIT_LEAF
    arrays[name] = nodes
