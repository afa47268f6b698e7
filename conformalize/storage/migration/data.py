"""Version 1 input schemas and category encoders."""

from conformalize.storage.manifest import Fields, Node
from conformalize.storage.migration.table import ClassMigration, ObjectTable, get_items, map_fields


def migrate_vocabulary(node: Node, table: ObjectTable) -> Node:
    """A `Vocabulary` for a version 1 array of distinct values, or None for None. Version 1 has no counts to hash by."""
    if node is None:
        return None
    return table.add_instance("vocabulary", values=node, rare_indices=None, rare_hashes=None)


def migrate_vocabularies(node: Node, table: ObjectTable) -> Node:
    """`migrate_vocabulary` for each item of a list."""
    return {"list": [migrate_vocabulary(item, table) for item in get_items(node)]}


def _migrate_auxiliary_features(attributes: Fields, table: ObjectTable) -> tuple[str, Fields]:
    return "auxiliary_features", attributes | {"vocabularies": migrate_vocabularies(attributes["vocabularies"], table)}


def _migrate_category_encoder(attributes: Fields, table: ObjectTable) -> tuple[str, Fields]:
    return "category_encoder", {
        "vocabularies": migrate_vocabularies(attributes["vocabularies"], table),
        "combinations": attributes["combinations"],
        "added_hashes": None,
        "added_indices": None,
    }


def _migrate_input_schema(attributes: Fields, table: ObjectTable) -> tuple[str, Fields]:
    container = "other"
    if attributes["polars_template"] is not None:
        container = "polars"
    elif attributes["names"] is not None:
        container = "pandas"
    descriptions: list[Fields] = [dict(get_items(node)) for node in get_items(attributes["pandas_columns"])]  # type: ignore[arg-type]
    profiles = [[index, _migrate_column(description, table)] for index, description in enumerate(descriptions)]
    return "input_schema", {
        "container": container,
        "n_features": attributes["n_features"],
        "names": attributes["names"],
        "template": attributes["polars_template"],
        "dtype_names": {"list": [description["dtype"] for description in descriptions]},
        "profiles": {"dict": profiles},
        "ignored_indices": {"frozenset": []},
        "key_indices": {"frozenset": []},
    }


def _migrate_column(description: Fields, table: ObjectTable) -> Node:
    """A `ColumnProfile` for the version 1 description of a pandas column."""
    categories = None
    if "categories" in description:
        values, is_ordered = description["categories"], description["ordered"]
        categories = table.add_instance(
            "category_list", vocabulary=None, values=values, is_ordered=is_ordered, intervals=None
        )
    marker = "null" if description.get("missing_is_none") else None
    return table.add_instance(
        "column_profile", vocabulary=None, text_format=None, categories=categories, missing_marker=marker
    )


CLASSES: dict[str, ClassMigration] = {
    "Categories": _migrate_category_encoder,
    "FrozenInput": map_fields("input_adapter", added={"validates_categories": False}),
    "HelperFeatures": _migrate_auxiliary_features,
    "InputSchema": _migrate_input_schema,
}
