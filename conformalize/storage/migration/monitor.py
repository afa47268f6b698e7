"""Version 1 monitors and martingales."""

from conformalize.storage.manifest import Fields, Node
from conformalize.storage.migration.table import ClassMigration, ObjectTable, get_items, map_fields

_RULE_FIELDS = {"_log10_inverse": "log10_inverse", "_log10_previous": "log10_previous"}
_BINNING_FIELDS = {
    "null_cell": "null_bin",
    "category_cells": "category_bins",
    "shares": "frequencies",
    "surprises": "surprisals",
    "new_share": "new_value_rate",
    "new_values": "new_value_description",
}
_CHANGE_MIXTURE_FIELDS = {
    "_capital": "capital",
    "_aged": "age_weighted_capital",
    "_pot": "totals",
    "_levels": "averages",
    "_histograms": "histograms",
}


def _add_event(alarm: Node, table: ObjectTable) -> Node:
    if alarm is None:
        return None
    _, attributes = table.get_instance(alarm)
    return table.add_instance(
        "monitor_event", event="alarm", segment=None, target=None, time=None, change_time=None, **attributes
    )


def _get_channel_fields(attributes: Fields, table: ObjectTable) -> Fields:
    tests = get_items(attributes["martingales"])
    if rules := get_items(attributes["rules"]):
        pairs = zip(tests, rules, strict=True)
        tests = [table.add_instance("restarted_martingale", martingale=test, rule=rule) for test, rule in pairs]
    histories = [
        table.add_instance("score_history", tree=tree, pending_bins=None) for tree in get_items(attributes["trees"])
    ]
    _, settings = table.get_instance(attributes["settings"])
    test = table.add_instance(
        "drift_test",
        histories={"list": histories},
        sequential_tests={"list": tests},
        log10_weights=attributes["log10_weights"],
        seed=settings["seed"],
    )
    return {
        "settings": attributes["settings"],
        "test": test,
        "row_count": attributes["n_rows"],
        "armed_index": 0,
        "reported_history": None,
        "open_alarm": _add_event(attributes["alarm"], table),
        "recovery_window": None,
        "trace": attributes["trace"],
    }


def _migrate_errors_channel(attributes: Fields, table: ObjectTable) -> tuple[str, Fields]:
    """The monitor supplies the baseline from its model, with the first labels."""
    chunk = {"tuple": [attributes["recent_bins"], attributes["recent_details"]]}
    return "errors_channel", _get_channel_fields(attributes, table) | {
        "recent_rows": table.add_instance("recent_rows", chunks={"tuple": [chunk]}),
        "target_coverage": attributes["target"],
        "max_error": {"float": "inf"},
        "baseline_bins": None,
        "baseline_start": None,
        "target_names": {"list": []},
    }


def _migrate_features_channel(attributes: Fields, table: ObjectTable) -> tuple[str, Fields]:
    return "features_channel", _get_channel_fields(attributes, table) | {"reference": attributes["reference"]}


def _migrate_monitor(attributes: Fields, table: ObjectTable) -> tuple[str, Fields]:
    """Row order was always evidence. The monitor creates its coverage channel with the first labels."""
    pairs = (get_items({"list": pair}) for pair in get_items(attributes["_channels"]))
    channels = {str(name): channel for name, channel in pairs}
    alarms = [table.get_instance(channel)[1]["alarm"] for channel in channels.values()]
    alarms = sorted(filter(None, alarms), key=lambda alarm: alarm != attributes["alarm"])
    events = {table.get_instance(alarm)[1]["channel"]: _add_event(alarm, table) for alarm in alarms}
    channel_names = [*channels, "coverage"] if "errors" in channels else list(channels)
    state = table.add_instance(
        "monitor_state",
        seed=attributes["_seed"],
        stream_id=attributes["stream_id"],
        stream_ids={"dict": [[name, attributes["stream_id"]] for name in channel_names]},
        time_column=table.add_instance("time_column", name=None, dtype=None),
        errors=channels.get("errors"),
        features=channels.get("features"),
        coverage=None,
        calibration_id="",
        online_position=None,
        events={"tuple": list(events.values())},
        first_alarms={"dict": [list(item) for item in events.items()]},
        batch_hashes={"dict": []},
        order_evidence={"dict": []},
        lineage={"tuple": [attributes["stream_id"]]},
    )
    return "exchangeability_monitor", {
        name: attributes[name] for name in ("model", "false_alarm", "martingale", "rule")
    } | {
        "tolerance": 0.02,
        "ordered": True,
        "monitor_id": attributes["stream_id"],
        "by": {"list": []},
        "reference": attributes["_reference"],
        "state": state,
    }


CLASSES: dict[str, ClassMigration] = {
    "Alarm": map_fields("alarm", added={"time": None, "segment": None, "target": None}),
    "BayesKelly": map_fields("bayes_kelly", {"_posterior": "posterior", "_fewest_ones": "min_one_count"}),
    "ChangeMixture": map_fields("change_mixture", _CHANGE_MIXTURE_FIELDS),
    "CompositeMartingale": map_fields("composite_martingale"),
    "Cusum": map_fields("cusum", _RULE_FIELDS),
    "DriftingStepBets": map_fields("drifting_step_bets"),
    "EpsilonBets": map_fields("epsilon_bets"),
    "ErrorsChannel": _migrate_errors_channel,
    "ExchangeabilityMonitor": _migrate_monitor,
    "FeaturesChannel": _migrate_features_channel,
    "Layout": map_fields("column_layout", added={"schema": None}),
    "NumericColumn": map_fields("numeric_binning", _BINNING_FIELDS),
    "Pairs": map_fields(
        "column_pairs", {"members": "column_indices", "n_groups": "group_count", "surprises": "surprisals"}
    ),
    "PluginMartingale": map_fields("plugin_martingale", {"_counts": "counts"}),
    "Reference": map_fields("reference"),
    "RowNovelty": map_fields(
        "row_novelty",
        {"surprises": "surprisals", "other_precision": "residual_precision", "usual_blame": "reference_contributions"},
    ),
    "Settings": map_fields("drift_settings"),
    "ShiryaevRoberts": map_fields("shiryaev_roberts", _RULE_FIELDS),
    "SimpleJumper": map_fields("simple_jumper", {"_shares": "fractions"}),
    "SimplifiedBayesKelly": map_fields("simplified_bayes_kelly", {"_last_p_value": "last_p_value"}),
    "SleeperDrifter": map_fields("sleeper_drifter", {"_n_bets": "bet_count", "_cohorts": "cohorts"}),
    "SleeperStayer": map_fields("sleeper_stayer", {"_accounts": "awake", "_pot": "sleeping"}),
    "StepBets": map_fields("step_bets"),
    "TextColumn": map_fields(
        "text_binning", _BINNING_FIELDS, added={"rare_categories": None, "rare_category_bins": None}
    ),
    "Trace": map_fields("trace", {"at_alarm": "event_points"}),
}
