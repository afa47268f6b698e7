"""Version 1 auxiliary models."""

from conformalize.storage.manifest import Fields
from conformalize.storage.migration.table import ClassMigration, ObjectTable, map_fields

_TARGET_TRANSFORM = {"target_scale": "target_transform"}


def _wrap_features(migration: ClassMigration) -> ClassMigration:
    """Version 1 auxiliary models read X itself, which is an input path without steps."""

    def migrate_instance(attributes: Fields, table: ObjectTable) -> tuple[str, Fields] | None:
        path = table.add_instance("input_path", steps={"tuple": []})
        block = table.add_instance("feature_block", path=path, encoder=attributes["features"])
        features = table.add_instance("model_features", blocks={"list": [block]})
        return migration(attributes | {"features": features}, table)

    return migrate_instance


CLASSES: dict[str, ClassMigration] = {
    "BandPredictor": map_fields("band_predictor", {"design": "scaler", "bins": "bin_mapper", **_TARGET_TRANSFORM}),
    "Bins": map_fields("bin_mapper"),
    "Centre": map_fields(
        "conditional_mean_model", {"smoothers": "ridge_models", "factors": "coefficients", "shares": "stacking_weights"}
    ),
    "Design": _wrap_features(
        map_fields(
            "feature_scaler",
            {
                "numeric": "numeric_columns",
                "spreads": "scales",
                "flagged": "indicator_columns",
                "levels": "indicator_values",
            },
        )
    ),
    "DeviationPredictor": map_fields("deviation_predictor", _TARGET_TRANSFORM),
    "Discriminator": map_fields("discriminator", {"centre": "means", "spread": "scales"}),
    "EvenBandPredictor": map_fields("constant_band_predictor", _TARGET_TRANSFORM),
    "LikelihoodRatio": map_fields("likelihood_ratio", {"blend": "stacking_weights"}),
    "Pool": map_fields(
        "log_linear_pool",
        {"design": "scaler", "kernel": "kernel_model", "frequencies": "class_priors", "powers": "coefficients"},
    ),
    "PooledPredictor": map_fields("pooled_predictor"),
    "ResidualModel": _wrap_features(map_fields("residual_model", added={"one_hot_ranges": {"list": []}})),
    "ScalePredictor": map_fields("scale_predictor"),
    "Smoother": map_fields("ridge_model", {"stretch": "column_scales", "anchors": "landmarks"}),
    "Spread": map_fields(
        "error_scale_model",
        {"bins": "bin_mapper", "trees": "scale_trees", "tails": "quantiles", "sides": "quantile_trees"},
    ),
    "TargetBand": map_fields(
        "target_band",
        {
            "warp": "transform",
            "centre": "mean_model",
            "model_share": "model_weight",
            "spread": "scale_model",
            "walls": "target_bounds",
        },
    ),
    "Trees": map_fields(
        "tree_ensemble", {"cuts": "thresholds", "values": "leaf_values", "multiplies": "is_multiplicative"}
    ),
    "UnitPredictor": map_fields("unit_predictor"),
    "Warp": map_fields("log_transform", {"reach": "max_distance", "bend": "curvature", "deviation": "scale"}),
}
