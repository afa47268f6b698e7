"""Version 1 booster adapters and quantile predictors."""

from conformalize.storage.manifest import Fields
from conformalize.storage.migration.data import migrate_vocabularies
from conformalize.storage.migration.table import ClassMigration, ObjectTable, map_fields


def _migrate_booster_adapter(attributes: Fields, table: ObjectTable) -> tuple[str, Fields]:
    fields = attributes | {"template": attributes["booster"]}  # version 1 kept no unfitted copy
    if "columns_" in fields:  # the adapter is fitted
        columns, vocabularies = fields.pop("columns_"), fields.pop("vocabularies_")
        fields["encoder"] = None
        if columns is not None:
            vocabularies = migrate_vocabularies(vocabularies, table)
            fields["encoder"] = table.add_instance("booster_encoder", columns=columns, vocabularies=vocabularies)
    return "booster_adapter", fields


CLASSES: dict[str, ClassMigration] = {
    "BoosterAdapter": _migrate_booster_adapter,
    "QuantilePredictor": map_fields("quantile_predictor"),
}
