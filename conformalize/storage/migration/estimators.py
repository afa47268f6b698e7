"""Version 1 estimators, scores, predictors and calibrations."""

import re
from functools import partial

from conformalize.estimators.methods import METHODS
from conformalize.rules import online
from conformalize.storage.manifest import Fields, Node
from conformalize.storage.migration.table import ClassMigration, ObjectTable, drop_instance, get_items, map_fields

_PLUS_METHODS = ("cv+", "jackknife+", "jackknife+ab", "auto")
_MINMAX_METHODS = ("cv_minmax", "jackknife_minmax", "jackknife+ab_minmax")
_CONTROLLERS = {"enbpi": online.ENBPI, "aci": online.ACI, "pid": online.PID}
_RANDOMIZED_SCORES = ("APS", "RAPS", "SAPS", "TopK")

_migrate_probability_predictor = map_fields(
    "probability_predictor", {"columns": "class_indices", "n_classes": "class_count"}, {"variate_generator": None}
)


def _migrate_estimator(tag: str, attributes: Fields, table: ObjectTable) -> tuple[str, Fields]:
    """Version 1 kept the fitted state in attributes of the estimator, and read its parameters at prediction."""
    params: Fields = {name: node for name, node in attributes.items() if not name.endswith("_")}
    params |= {"pretrained": False, "confidence": None}
    if "multioutput" in params:
        params |= {"side": "both", "target_range": None}
    else:
        params |= {"constraints": None, "pos_label": None}
    if "_metadata_request" in params:
        params["metadata_request"] = params.pop("_metadata_request")
    if "ensemble_" not in attributes:
        return tag, params
    config = _migrate_config(attributes, table)
    params["state"] = table.add_instance(
        "fitted_model",
        config=config,
        task=_migrate_task(attributes, table),
        schema=attributes["schema_"],
        input_adapter=attributes["frozen_input_"],
        ensemble=_migrate_ensemble(attributes, table),
        model_columns=None,
        fingerprint=None,
        n_jobs=attributes["n_jobs"],
        calibration=_migrate_calibration(attributes, config, table),
        calibration_id="",
        is_recalibrated=attributes["recalibrated_"],
        updated_row_count=0,
        held_out_errors=attributes["held_out_errors_"],
        held_out_target_errors=None,
        held_out_weights=None,
    )
    return tag, params


def _is_joint(attributes: Fields) -> bool:
    return attributes.get("multioutput") == "joint" and attributes["n_targets_"] != 1


def _migrate_config(attributes: Fields, table: ObjectTable) -> Node:
    method, mondrian = METHODS[str(attributes["method_"])], attributes["mondrian"]
    by_class = "classes_" in attributes and mondrian == "class"
    if by_class:
        mondrian = None
    elif isinstance(mondrian, str | int):
        mondrian = {"list": [mondrian]}
    return table.add_instance(
        "fit_config",
        **{
            name: attributes[name]
            for name in ("likelihood_ratio", "decay", "horizon", "time", "cv", "calibration_size")
        },
        method_name=method.name,
        claim=method.claim,
        coverage=attributes["tracked_coverage_"] or attributes["coverage"],
        coverage_list=None,
        lead_column=None,
        side="both",
        target_range=None,
        mondrian=mondrian,
        by_class=by_class,
        allow_empty=attributes.get("allow_empty", False),
        is_joint=_is_joint(attributes),
        n_resamples=attributes.get("n_resamples", 2),
        is_time_ordered=method.is_online or attributes["decay"] is not None,
        score=attributes["nonconformity_"],
        seed=attributes["seed_"],
        is_frozen=attributes["frozen_input_"] is not None,
        pretrained=False,
        confidence=None,
        constraints=None,
        pos_label=None,
        class_coverage=None,
    )


def _migrate_task(attributes: Fields, table: ObjectTable) -> Node:
    if "classes_" in attributes:
        return table.add_instance(
            "classification_task",
            score=attributes["nonconformity_"],
            classes=attributes["classes_"],
            labels=attributes["labels_"],
            allow_empty=attributes["allow_empty"],
            has_fixed_classes=True,  # read only during fit
        )
    return table.add_instance(
        "regression_task",
        score=attributes["nonconformity_"],
        target_count=attributes["n_targets_"],
        target_names=attributes["target_names_"],
        target_range=None,
        is_joint=_is_joint(attributes),
    )


def _migrate_ensemble(attributes: Fields, table: ObjectTable) -> Node:
    """The uniform variates of a randomized score came from the estimator, and now come from each predictor."""
    try:
        score_name, score = table.get_instance(attributes["nonconformity_"])
    except KeyError:  # the user's own score class
        return attributes["ensemble_"]
    if score_name not in _RANDOMIZED_SCORES or not score["randomized"]:
        return attributes["ensemble_"]
    generator = table.add_instance("variate_generator", seed=attributes["seed_"], columns=None, frequent_hashes=None)
    predictors = []
    for reference in get_items(table.get_instance(attributes["ensemble_"])[1]["predictors"]):
        migrated = _migrate_probability_predictor(table.get_instance(reference)[1], table)
        assert migrated is not None
        predictors.append(table.add_instance(migrated[0], **migrated[1] | {"variate_generator": generator}))
    return table.add_instance("ensemble", predictors={"list": predictors}, weights=None, copies_input=False)


def _migrate_summary(attributes: Fields, table: ObjectTable) -> Node:
    """Version 1 recorded the split only in the text of the guarantee, and had no effective sizes."""
    text = str(attributes["guarantee_"])
    groups = re.search(r"with (\d+) calibration groups", text)
    group_count = None if groups is None else int(groups[1])
    return table.add_instance(
        "calibration_summary",
        row_count=attributes["n_calibration_"],
        effective_size=attributes["n_calibration_"],
        target_count=attributes.get("n_targets_", 1),
        unseen_labels=None,
        group_count=group_count,
        effective_group_count=group_count,
        is_single_split=METHODS[str(attributes["method_"])].resampler.is_single_split,
        is_stratified="Stratified" in text,
        is_user_defined="given split" in text,
    )


def _migrate_calibration(attributes: Fields, config: Node, table: ObjectTable) -> Node:
    targets = [table.get_instance(reference)[1] for reference in get_items(attributes["calibrations_"])]
    common: Fields = {
        "settings": config,
        "summary": _migrate_summary(attributes, table),
        "encoder": attributes["categories_"],
        "tails": {"list": [target["tails"] for target in targets]},
    }
    method_name = attributes["method_"]
    if method_name in _CONTROLLERS:
        return _migrate_online_calibration(attributes, common, table)
    if method_name in _PLUS_METHODS:
        fold_tails = None if targets[0]["by_fold"] is None else {"list": [target["by_fold"] for target in targets]}
        return table.add_instance("plus_calibration", **common, fold_tails=fold_tails)
    if method_name in _MINMAX_METHODS:
        return table.add_instance("minmax_calibration", **common)
    return table.add_instance("split_calibration", **common, residuals=attributes["residuals_"])


def _migrate_online_calibration(attributes: Fields, common: Fields, table: ObjectTable) -> Node:
    first_target = table.get_instance(get_items(attributes["calibrations_"])[0])[1]
    schedule = table.add_instance(
        "schedule",
        encoder=common["encoder"],
        depth=attributes["horizon"],
        horizon=attributes["horizon"],
        row_counts=table.get_instance(get_items(first_target["tails"])[0])[1]["seen"],
        latest_times=attributes["latest_times_"],
        time_step=1.0,
        lead_counts=None,
        lead_values=None,
        lead_spans=None,
    )
    fields = {"settings": common["settings"], "summary": common["summary"], "trackers": common["tails"]}
    return table.add_instance("tracked_calibration", **fields, schedule=schedule)


def _migrate_tracker(attributes: Fields, table: ObjectTable) -> tuple[str, Fields]:
    """Version 1 tracked one level, and stored the gain after its reduction for the horizon."""
    controller = _CONTROLLERS[str(attributes["rule"])]
    return "window_tracker", {
        "controller": controller.code,
        "gain": controller.gain,
        "miss_rates": {"list": [attributes["miss_rate"]]},
        "ranks": attributes["ranks"],
        "row_counts": attributes["seen"],
        "windows": attributes["recent"],
        "sorted_windows": attributes["ascending"],
        "states": attributes["state"],
        "entries": attributes["issued"],
    }


CLASSES: dict[str, ClassMigration] = {
    "APS": map_fields("aps"),
    "Absolute": map_fields("absolute"),
    "AutoBand": map_fields("auto_band"),
    "AutoLAC": map_fields("auto_lac"),
    "CQR": map_fields("cqr"),
    "Calibration": drop_instance,
    "Calibrator": map_fields("sorted_scores", {"members": "model_indices"}, {"confidence": None}),
    "ConformalClassifier": partial(_migrate_estimator, "conformal_classifier"),
    "ConformalRegressor": partial(_migrate_estimator, "conformal_regressor"),
    "CustomClassification": map_fields("custom_classification"),
    "CustomRegression": map_fields("custom_regression"),
    "Ensemble": map_fields("ensemble", added={"copies_input": False}),
    "ForestTrees": map_fields("forest_trees", added={"copies_input": False}),
    "FunctionClassifier": map_fields("function_classifier"),
    "FunctionRegressor": map_fields("function_regressor"),
    "LAC": map_fields("lac"),
    "LinearLeaveOneOut": map_fields("linear_leave_one_out", {"centre": "feature_means"}, {"copies_input": False}),
    "Margin": map_fields("margin"),
    "Normalized": map_fields("normalized"),
    "PointPredictor": map_fields("point_predictor", {"target_scale": "target_transform"}),
    "ProbabilityPredictor": _migrate_probability_predictor,
    "RAPS": map_fields("raps"),
    "Relative": map_fields("relative"),
    "SAPS": map_fields("saps"),
    "Signed": map_fields("signed"),
    "TargetScale": map_fields("target_transform"),
    "TopK": map_fields("top_k"),
    "Tracker": _migrate_tracker,
}
