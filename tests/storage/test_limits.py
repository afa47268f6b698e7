"""Damaged or forged files are rejected before their declared sizes are allocated."""

import io
import json
import struct
import tracemalloc
import zipfile
from datetime import date

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from conformalize import conformal_model, load, martingales, save
from conformalize.storage import limits
from tests.storage.archives import (
    read_members,
    rewrite_member,
    rewrite_skops_objects,
    transform_member,
    update_json,
    write_members,
)
from tests.storage.stored_objects import FILES_DIRECTORY
from tests.synthetic import make_regression_data

SERIES = [
    pl.Series(["low", "a label too long to be inlined", None]),
    pl.Series(["low", "high"], dtype=pl.Enum(["low", "high"])),
    pl.Series(["low", "high"], dtype=pl.Categorical),
    pl.Series([date(2020, 1, 1), None]),
    pl.Series([None, None]),
    pl.Series([{"a": [1.5], "b": True}]),
    pl.Series([[1, 2]], dtype=pl.Array(pl.Int8, 2)),
]


def save_with_values(path, values):
    """Save a classifier whose wrapped model has `values` as an attribute."""
    X, y = make_regression_data(60)
    model = conformal_model(LogisticRegression(), random_state=0).fit(X, y > 20)
    model.estimator_.values = values
    save(model, path)


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    path = tmp_path_factory.mktemp("limits") / "model.conformalize"
    save_with_values(path, [*SERIES, LogisticRegression(random_state=np.random.default_rng(0)), range(3)])
    return path.read_bytes()


@pytest.fixture
def path(tmp_path, content):
    (tmp_path / "model.conformalize").write_bytes(content)
    return tmp_path / "model.conformalize"


def assert_load_raises(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def find_member(content, suffix):
    return next(name for name in read_members(content) if name.endswith(suffix))


def make_array_header(dtype="<f8"):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": dtype, "fortran_order": False, "shape": (10**12,)})
    return buffer.getvalue()


def replace_nested_member(content, suffixes, replacement):
    """Follow the first member with each suffix into nested archives, and replace the last."""
    if not suffixes:
        return replacement
    name = find_member(content, suffixes[0])
    return transform_member(content, name, lambda member: replace_nested_member(member, suffixes[1:], replacement))


def test_round_trip_every_series_passes_validation(path):
    for actual, expected in zip(load(path).estimator_.values, SERIES, strict=False):
        assert actual.equals(expected, check_dtypes=True)


@pytest.mark.parametrize("dtype", ["<f8", "|V0"])
@pytest.mark.parametrize("suffixes", [[".npy"], [".skops", ".npy"], [".skops", ".npz", "data.npy"]])
def test_load_array_header_of_terabytes_raises(suffixes, dtype, path):
    save_with_values(path, sparse.eye_array(2, format="csr"))
    path.write_bytes(replace_nested_member(path.read_bytes(), suffixes, make_array_header(dtype)))
    assert_load_raises(path, r"shape \(1000000000000,\)")


@pytest.mark.parametrize("suffixes", [[], [".skops"], [".skops", ".npz"]])
def test_load_zip_bomb_raises(suffixes, path, monkeypatch):
    save_with_values(path, sparse.eye_array(2, format="csr"))
    monkeypatch.setattr(limits, "MAX_UNCHECKED_BYTES", 2**20)
    bomb = write_members({"manifest.json": bytes(2**25)}, zipfile.ZIP_DEFLATED)
    path.write_bytes(replace_nested_member(path.read_bytes(), suffixes, bomb))
    assert_load_raises(path, "too large.*expands to")


@pytest.mark.parametrize(("declared_size", "message"), [(10, "CRC"), (2**31, "expands to 2,147,483,648")])
def test_load_false_member_size_raises(declared_size, message, path):
    bomb = bytearray(write_members({"manifest.json": bytes(2**25)}, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", bomb, bomb.rindex(b"PK\x01\x02") + 24, declared_size)
    path.write_bytes(bomb)
    assert_load_raises(path, message)


def test_load_unbounded_compression_method_raises(path, content):
    path.write_bytes(write_members(read_members(content), zipfile.ZIP_BZIP2))
    assert_load_raises(path, "compression method 12")


def test_save_highly_compressible_object_stays_loadable(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNCHECKED_BYTES", 2**20)
    save_with_values(path, np.zeros(2**20))
    assert load(path).estimator_.values.shape == (2**20,)


@pytest.mark.parametrize("suffixes", [["manifest.json"], [".skops", "schema.json"]])
def test_load_deeply_nested_json_raises(suffixes, path, content):
    path.write_bytes(replace_nested_member(content, suffixes, b"[" * 200_000 + b"]" * 200_000))
    with pytest.raises(ValueError, match="RecursionError"):
        load(path)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ([{"polars_dtype": {"object": 0}}], "RecursionError"),
        ([{"pandas_index": {"object": 1}}, {"range": [0, 10**12, 1]}], "got a range"),
        ([{"masked": [{"object": 1}, None]}, {"range": [0, 10**12, 1]}], "got a range"),
        ([{"instance": ["no_such_tag", {}]}], "no_such_tag"),
    ],
)
def test_load_forged_manifest_raises(objects, message, path):
    rewrite_member(path, "manifest.json", lambda text: update_json(text, root={"object": 0}, objects=objects))
    assert_load_raises(path, message)


def test_load_exponential_skops_schema_raises(path):
    list_node = {"__class__": "list", "__module__": "builtins", "__loader__": "ListNode"}
    nodes = [list_node | {"__id__": 1, "content": []}]
    nodes += [list_node | {"__id__": index + 1, "content": [{"__id__": index}] * 2} for index in range(1, 60)]
    rewrite_skops_objects(path, nodes)
    assert_load_raises(path, "different objects with the id")


def test_load_compressed_arrow_member_raises(path, content):
    frame = pl.DataFrame({"a": np.zeros(10**6)}).write_ipc(None, compression="zstd")
    path.write_bytes(replace_nested_member(content, [".arrow"], frame.getvalue()))
    assert_load_raises(path, "Arrow member is compressed")


def test_load_arrow_length_of_terabytes_raises(path, content):
    frame = pl.DataFrame({"a": np.zeros(777)}).write_ipc(None).getvalue()
    forged = frame.replace(struct.pack("<q", 777), struct.pack("<q", 10**12))
    path.write_bytes(replace_nested_member(content, [".arrow"], forged))
    assert_load_raises(path, "row count of an Arrow member")


def test_save_self_containing_list_raises(path):
    martingale = martingales.SimpleJumper()
    values = [martingale]
    values.append(values)
    with pytest.raises(TypeError, match="contains itself"):
        save(values, path)


JSON_VALUES = st.sampled_from(
    [None, True, -1, 0, 3, 10**12, 10**30, 0.5, "", "a", [], [0], {}, {"object": 0}, {"list": []}, {"float": "nan"}]
)
BYTE_PATCHES = st.binary(min_size=1, max_size=2) | st.sampled_from([struct.pack("<q", n) for n in (-1, 2**31, 10**12)])
VERSION_1_NAMES = ["regression_bootstrap_forest", "classification_inductive", "monitor_errors_only_cusum"]


def mutate_bytes(content, data):
    index, patch = data.draw(st.integers(0, len(content) - 1)), data.draw(BYTE_PATCHES)
    return content[:index] + patch + content[index + len(patch) :]


def mutate_json(content, data):
    root = json.loads(content)
    slots, pending = [], [root]
    while pending:
        container = pending.pop()
        keys = container if isinstance(container, dict) else range(len(container))
        slots += [(container, key) for key in keys]
        pending += [container[key] for key in keys if isinstance(container[key], dict | list)]
    container, key = slots[data.draw(st.integers(0, len(slots) - 1))]
    if data.draw(st.booleans()):
        container[key] = data.draw(JSON_VALUES)
    else:
        del container[key]
    return json.dumps(root)


def mutate_archive(content, data):
    """Mutate one member and write valid checksums, so that the mutation reaches the parser of that member."""
    members = read_members(content)
    suffix = data.draw(st.sampled_from(sorted({name.rpartition(".")[2] for name in members})))
    name = data.draw(st.sampled_from([name for name in members if name.endswith(suffix)]))
    operation = data.draw(st.sampled_from(["parse", "parse", "parse", "bytes", "delete", "swap"]))
    if operation == "delete":
        del members[name]
    elif operation == "swap":
        members[name] = members[data.draw(st.sampled_from(list(members)))]
    elif operation == "parse" and suffix == "json":
        members[name] = mutate_json(members[name], data)
    elif operation == "parse" and suffix == "skops":
        members[name] = mutate_archive(members[name], data)
    else:
        members[name] = mutate_bytes(members[name], data)
    return write_members(members)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(data=st.data())
def test_load_mutated_file_returns_or_raises_error_naming_file(data, content, tmp_path_factory):
    if name := data.draw(st.sampled_from([None, None, *VERSION_1_NAMES])):
        content = (FILES_DIRECTORY / "version_1" / f"{name}.conformalize").read_bytes()
    mutate = data.draw(st.sampled_from([mutate_archive, mutate_archive, mutate_archive, mutate_bytes]))
    path = tmp_path_factory.getbasetemp() / "mutated.conformalize"
    path.write_bytes(mutate(content, data))
    message = None
    try:
        load(path)
    except (ValueError, TypeError) as error:
        message = str(error)
    assert message is None or message.startswith(str(path))
