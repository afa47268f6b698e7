"""Every kind of object survives a round trip, and the files of every released format version still load."""

import copy
import json
import pickle
from collections import defaultdict
from functools import cache, cached_property

import numpy as np
import polars as pl
import pytest
from sklearn.base import clone

from conformalize import ExchangeabilityMonitor, load, martingales, save
from conformalize.data.persistence import SPECS_BY_CLASS
from conformalize.storage.migration import migrate_v1_to_v2
from tests.storage import feature_models
from tests.storage.archives import iter_leaf_members, read_manifest
from tests.storage.stored_objects import (
    CASES,
    FILES_DIRECTORY,
    TRUSTED,
    compute_outputs,
    predict_region,
    select_history,
    select_monitor_columns,
)
from tests.storage.write_fixtures import SNAPSHOT_PATH, get_declared_fields

pytestmark = pytest.mark.filterwarnings(
    "ignore::conformalize.ConformalWarning", "ignore::sklearn.exceptions.InconsistentVersionWarning"
)

# By directory and case name. Each directory has one file for each case.
STORED_OUTPUTS = {
    path.parent.name: json.loads(path.read_text()) for path in sorted(FILES_DIRECTORY.glob("version_*/outputs.json"))
}
# By file stem and key. Each of these files holds a dict of objects.
BUNDLE_OUTPUTS = {
    stem: json.loads((FILES_DIRECTORY / f"{stem}.json").read_text()) for stem in ("version_1_plain", "version_1_trees")
}
# They hold the user's rows, or are needed only during `fit`. Each has a default on its class.
UNSTORED_ATTRIBUTES = {
    "FeaturesChannel.recent_rows",
    "BoosterAdapter._groups",
    "InputPath.opaque_model",
    "InputPath.target_transformers",
    "InputPath.is_frozen",
}
# Set on an instance only where the default on its class does not apply.
OPTIONAL_ATTRIBUTES = {"NumericBinning.new_value_description"}


def list_parameters(outputs):
    return [
        pytest.param(source, name, id=f"{source}-{name.replace(',', '').replace(' ', '_')}")
        for source, names in outputs.items()
        for name in names
    ]


@cache
def build_case(name):
    return CASES[name].build_object()


@cache
def load_case(directory, name):
    return load(FILES_DIRECTORY / directory / f"{name}.conformalize", TRUSTED)


def iter_instances(root):
    """Yield each instance of a storable class that `root` holds."""
    pending, visited_ids = [root], set()
    while pending:
        value = pending.pop()
        if id(value) in visited_ids or isinstance(value, type):
            continue
        visited_ids.add(id(value))
        if type(value) in SPECS_BY_CLASS:
            yield value
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, np.ndarray) and value.dtype == object:
            pending += np.asarray(value).ravel().tolist()
        else:
            pending += getattr(value, "__dict__", {}).values()


def collect_attribute_sets(root):
    """Return, by class, the declared attributes that each instance has."""
    attribute_sets = defaultdict(list)
    for instance in iter_instances(root):
        declared = SPECS_BY_CLASS[type(instance)].attributes.values()
        attribute_sets[type(instance)].append(vars(instance).keys() & declared)
    return attribute_sets


@pytest.mark.parametrize("name", CASES)
def test_round_trip_through_file_or_pickle_preserves_outputs(name, tmp_path):
    case, path = CASES[name], tmp_path / "object.conformalize"
    output_names = STORED_OUTPUTS["version_1"].get(name, [])
    original = build_case(name)
    save(original, path)
    expected = compute_outputs(original, case, output_names)
    for restored in load(path, TRUSTED), pickle.loads(pickle.dumps(original)):
        np.testing.assert_equal(compute_outputs(restored, case, output_names), expected)
    # The name of a module or class would break the file at the next rename.
    assert [member for member, content in iter_leaf_members(path.read_bytes()) if b"conformalize." in content] == []
    manifest_text = json.dumps(read_manifest(path))
    assert [cls for cls in SPECS_BY_CLASS if f'"{cls.__name__}"' in manifest_text] == []


@pytest.mark.parametrize("name", CASES)
def test_storable_every_attribute_is_declared_or_cached(name):
    instances = list(iter_instances(build_case(name)))
    undeclared = {
        f"{type(instance).__name__}.{attribute}"
        for instance in instances
        for attribute in vars(instance).keys() - SPECS_BY_CLASS[type(instance)].attributes.values()
        if not isinstance(getattr(type(instance), attribute, None), cached_property)
    }
    assert instances or name == "martingale_custom_subclass"
    assert undeclared - UNSTORED_ATTRIBUTES == set()


@pytest.mark.skipif(not SNAPSHOT_PATH.exists(), reason="the current format version has no fixtures")
def test_storable_tags_and_fields_match_snapshot():
    """A failure needs a new format version with a migration. See docs/storage.md."""
    snapshot, declared_fields = json.loads(SNAPSHOT_PATH.read_text()), get_declared_fields()
    assert {tag: declared_fields.get(tag) for tag in snapshot} == snapshot


@pytest.mark.parametrize("name", STORED_OUTPUTS["version_1"])
def test_migration_instances_have_fields_of_fitted_ones(name):
    fitted, migrated = collect_attribute_sets(build_case(name)), collect_attribute_sets(load_case("version_1", name))
    for cls, attribute_sets in migrated.items():
        # One object can hold both fitted and unfitted instances of a class.
        expected_sets = fitted.get(cls, [set(SPECS_BY_CLASS[cls].attributes.values())])
        missing = set.union(*expected_sets) - set.union(*attribute_sets)
        missing |= set.intersection(*expected_sets) - set.intersection(*attribute_sets)
        assert {f"{cls.__name__}.{attribute}" for attribute in missing} - OPTIONAL_ATTRIBUTES == set()


def test_migration_is_pure():
    paths = [*FILES_DIRECTORY.glob("version_1/*.conformalize"), *FILES_DIRECTORY.glob("version_1_*.conformalize")]
    assert len(paths) > 100
    for path in paths:
        manifest = read_manifest(path)
        migrated = migrate_v1_to_v2(manifest)
        assert manifest == read_manifest(path), path.name
        assert json.loads(json.dumps(migrated, allow_nan=False)) == migrate_v1_to_v2(manifest), path.name
        assert migrated["version"] == 2


@pytest.mark.parametrize(("directory", "name"), list_parameters(STORED_OUTPUTS))
def test_load_released_file_gives_stored_outputs(directory, name):
    expected = STORED_OUTPUTS[directory][name]
    actual = compute_outputs(load_case(directory, name), CASES[name], expected)
    assert actual.keys() == expected.keys()
    for key, values in actual.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(values, np.array(expected[key], float), 1e-6, 1e-9, err_msg=key)
            assert values.shape == np.shape(expected[key]), key
        else:
            assert values.tolist() == expected[key], key


@cache
def load_bundle(stem):
    return load(FILES_DIRECTORY / f"{stem}.conformalize", TRUSTED)


def compute_bundle_outputs(name, stored_object):
    """Return the flat array that was recorded for the entry `name` of a bundle."""
    a, b, noise = (np.sin(np.arange(1000, 1012) ** 2 * step) for step in (0.37, 0.91, 1.73))
    X, y = pl.DataFrame({"a": a, "b": b, "side": (b > 0) * 1}), 9 + 2 * a + noise * (1.1 + b)
    if name in ("booster", "monitor ville"):
        X = X.with_columns(pl.col("side").cast(pl.String))
    if name == "joint":
        y = np.column_stack([y, y**2])
    if hasattr(stored_object, "classes_"):
        y = pl.Series(np.where(y > 9, "high", "low"), dtype=pl.Enum(["low", "high"]))

    if isinstance(stored_object, martingales.Martingale):
        parts = [stored_object.update(np.abs(np.sin(y)))]
    elif isinstance(stored_object, ExchangeabilityMonitor):
        statistics = select_monitor_columns(stored_object.update(X, y)).to_numpy()
        parts = [statistics, select_history(stored_object)["log10_martingale"][::9], stored_object.alarm.index]
    else:
        if hasattr(stored_object, "update"):
            stored_object.update(X, y)
        parts = [predict_region(stored_object, X), stored_object.observe(X, y)[0]]
    return np.concatenate([np.ravel(np.asarray(part, dtype=float)) for part in parts])


@pytest.mark.parametrize(("stem", "name"), list_parameters(BUNDLE_OUTPUTS))
def test_load_released_bundle_gives_stored_outputs(stem, name):
    bundle = load_bundle(stem)
    assert bundle.keys() == BUNDLE_OUTPUTS[stem].keys()
    actual = compute_bundle_outputs(name, copy.deepcopy(bundle[name]))
    np.testing.assert_allclose(actual, BUNDLE_OUTPUTS[stem][name], rtol=1e-6, atol=1e-9)


def test_load_sklearn_1_9_models_give_stored_outputs_and_can_be_cloned():
    """The file has one model for each kind of state that scikit-learn 1.10 changed."""
    X = np.cos(np.arange(12).reshape(6, 2))
    models = load_bundle("version_1_sklearn_1_9")
    for name, expected in json.loads((FILES_DIRECTORY / "version_1_sklearn_1_9.json").read_text()).items():
        model = models[name]
        actual = model.predict_proba(X) if hasattr(model, "classes_") else model.predict_interval(X)
        np.testing.assert_allclose(actual, expected, atol=1e-9, err_msg=name)
        assert clone(model).get_params().keys() == model.get_params().keys()


def test_load_feature_bundle_gives_stored_outputs():
    path = FILES_DIRECTORY / "version_2" / f"{feature_models.BUNDLE_NAME}.conformalize"
    models, expected = load(path), json.loads(path.with_suffix(".json").read_text())
    assert models.keys() == expected.keys()
    for name, model in models.items():
        np.testing.assert_allclose(feature_models.compute_outputs(name, model), expected[name], rtol=1e-9, err_msg=name)
