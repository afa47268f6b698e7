"""One small object of each kind that can be saved, and the writer of the files that hold them.

    python -m tests.storage.stored_objects files/version_2

writes a file for each case, and `outputs.json`, to a new directory. The files of a released format version are never
rewritten: they prove that users' files still load. This module uses only public names, so it runs on every release.
"""

import copy
import json
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.stats import loguniform
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import BayesianRidge, LogisticRegression, QuantileRegressor, Ridge, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, KFold, RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

import conformalize
from conformalize import ExchangeabilityMonitor, conformal_model, from_function, martingales, scores
from tests.compatibility.datasets import generate_dataset

FILES_DIRECTORY = Path(__file__).parent / "files"
COVERAGE = 0.6
LEVELS = [0.5, 0.8]
TEST_START = 10_000
TEST_ROW_COUNT = 6
MONITOR_COLUMNS = ["p_errors", "p_features", "log10_martingale_errors", "log10_martingale_features", "alarm"]


# Saved files refer to the definitions from here to TRUSTED by module and name, so they cannot be moved or renamed.
def first(X):
    return X[:, 0].to_numpy() + 9


def chances(X):
    return np.column_stack([1 / (1 + np.exp(sign * X[:, 0].to_numpy())) for sign in (1, -1)])


def distance(y, prediction):
    return np.abs(y - prediction)


def around(prediction, threshold):
    return prediction - threshold, prediction + threshold


def assign_category(X):
    return np.where(np.asarray(X)[:, 0] > 0, "positive", "negative")


def compute_likelihood_ratio(X):
    return np.exp(0.5 * np.asarray(X)[:, 0])


class PowerBets(martingales.Bets):
    def __init__(self, exponents):
        self.exponents = np.asarray(exponents)

    def payoffs(self, p_values):
        return self.exponents * p_values[:, None] ** (self.exponents - 1)


class LinearMartingale(martingales.Martingale):
    def advance(self, p_values):
        return self.log10_value + np.cumsum(np.log10(1.5 - p_values))


TRUSTED = [
    np.negative,
    first,
    chances,
    distance,
    around,
    assign_category,
    compute_likelihood_ratio,
    PowerBets,
    LinearMartingale,
]


@dataclass
class Case:
    """`build(X, y)` returns the object to store. The other fields are the arguments of `generate_dataset`."""

    build: Callable
    container: str = "polars"
    target: str = "number"
    row_count: int = 60

    def build_object(self):
        return self.build(*generate_dataset(self.container, self.target, self.row_count))

    def generate_test_rows(self, row_count=TEST_ROW_COUNT, start=TEST_START):
        return generate_dataset(self.container, self.target, row_count, start)


def wrap_model(model, method="inductive", **params):
    return conformal_model(model, method, coverage=COVERAGE, random_state=0, **params)


def define_case(model, method="inductive", container="polars", target="number", row_count=60, **params):
    """Define a case that fits `conformal_model(model, method, **params)`."""
    fit_params = params.pop("fit_params", {})

    def fit_model(X, y):
        return wrap_model(model, method, **params).fit(X, y, **fit_params)

    return Case(fit_model, container, target, row_count)


def define_classifier_case(method="inductive", container="polars", target="text_label", **params):
    return define_case(LogisticRegression(), method, container, target, **params)


def make_lightgbm(estimator_class=LGBMRegressor, **params):
    defaults = {"n_estimators": 4, "num_leaves": 4, "min_child_samples": 3, "min_data_per_group": 3}
    return estimator_class(learning_rate=0.4, n_jobs=1, verbose=-1, **defaults | params)


def make_numeric_pipeline(model):
    """Prepend a step that drops every column but `a` and `b`."""
    return make_pipeline(make_column_transformer((StandardScaler(), ["a", "b"])), model)


def fit_frozen(model, X, y, columns=None, method="inductive", **params):
    fitted = copy.deepcopy(model).fit(X if columns is None else X[columns], y)
    return wrap_model(FrozenEstimator(fitted), method, **params).fit(X, y)


def fit_recalibrated(model, X, y, **params):
    return wrap_model(model, **params).fit(X[:40], y[:40]).calibrate(X[40:], y[40:])


def fit_on_scores(X, y):
    model = wrap_model(Ridge()).fit(X[:40], y[:40])
    return model.calibrate_on_scores(model.calibration_scores(X[40:], y[40:]))


def fit_estimated_ratio(X, y):
    shifted = generate_dataset("polars_text", "number", 60, start=500)[0].with_columns(pl.col("a") + 0.4)
    ratio = conformalize.estimate_likelihood_ratio(X, shifted, ignore="side")
    return wrap_model(make_numeric_pipeline(Ridge()), likelihood_ratio=ratio).fit(X, y)


def fit_frozen_scale(X, y):
    scale = FrozenEstimator(Ridge().fit(X, 1.1 + X["b"]))
    return wrap_model(Ridge(), nonconformity=scores.Normalized(scale)).fit(X, y)


def fit_outer_pipeline(X, y):
    return make_pipeline(StandardScaler(), wrap_model(Ridge())).fit(X, y)


def fit_outer_search(X, y):
    distributions = {"estimator__alpha": loguniform(0.1, 10)}
    options = {"n_iter": 2, "cv": 2, "scoring": conformalize.neg_interval_score, "random_state": 0}
    return RandomizedSearchCV(wrap_model(Ridge()), distributions, **options).fit(X, y)


def fit_score_search(X, y):
    """Its state has the rare value types: a masked array, a pandas Index, a range and a Fraction."""
    selector = make_column_transformer(("passthrough", pd.Index(["a", "b"])))
    splits = [(range(20), range(20, 30))]
    model = conformal_model(make_pipeline(selector, Ridge()), coverage=Fraction(3, 5), cv=splits, random_state=0)
    grid = {"nonconformity": [scores.Absolute(), scores.Signed()]}
    return GridSearchCV(model, grid, cv=2, scoring=conformalize.neg_mean_width).fit(X, y)


def fit_online(model, method, X, y, **params):
    """Fit on all but the last 70 rows, and pass those to `update` one at a time."""
    split = len(y) - 70
    online = wrap_model(model, method, **params).fit(X[:split], y[:split])
    for index in range(split, len(y)):
        online.update(X[index : index + 1], y[index : index + 1])
    return online


def define_monitor_case(model, container="polars", target="number", has_reference=True, shift=0, **params):
    """Define a monitor that has received 140 rows, of which the last 60 have `shift` added to `a` and to y."""

    def build_monitor(X, y):
        fitted = None if model is None else copy.deepcopy(model).fit(X, y)
        monitor = ExchangeabilityMonitor(fitted, X if has_reference else None, random_state=0, **params)
        X_stable, y_stable = generate_dataset(container, target, 80, start=1000)
        X_shifted, y_shifted = generate_dataset(container, target, 60, start=2000)
        if shift:
            X_shifted, y_shifted = X_shifted.with_columns(pl.col("a") + shift), y_shifted - shift
        monitor.update(X_stable, None if model is None else y_stable)
        monitor.update(X_shifted, None if model is None else y_shifted)
        assert (monitor.alarm is not None) == bool(shift)
        return monitor

    return Case(build_monitor, container, target, row_count=120)


def build_unused_monitor(X, y):
    return ExchangeabilityMonitor(wrap_model(Ridge()).fit(X, y), X, random_state=0)


def compute_p_values(y):
    """Map targets to arbitrary values in (0, 1)."""
    return 0.01 + 0.98 * (7 * y % 1)


def define_martingale_case(martingale):
    def build_martingale(X, y):
        updated = copy.deepcopy(martingale)
        updated.update(compute_p_values(y))
        return updated

    return Case(build_martingale, row_count=25)


METHOD_CASES = {
    "regression_inductive": define_case(Ridge(), container="array"),
    "regression_cqr": define_case(Ridge(), "cqr"),
    "regression_cv_plus": define_case(Ridge(), "cv+", cv=3),
    "regression_cv_minmax": define_case(Ridge(), "cv_minmax", cv=KFold(2)),
    "regression_jackknife_plus": define_case(Ridge(), "jackknife+", row_count=30),
    "regression_jackknife_plus_refitted": define_case(BayesianRidge(), "jackknife+", row_count=8),
    "regression_jackknife_minmax": define_case(Ridge(), "jackknife_minmax", row_count=30),
    "regression_jackknife": define_case(Ridge(), "jackknife", row_count=30),
    "regression_bootstrap_plus": define_case(Ridge(), "jackknife+ab", n_resamples=8),
    "regression_bootstrap_minmax": define_case(Ridge(), "jackknife+ab_minmax", n_resamples=8),
    "regression_bootstrap_forest": define_case(RandomForestRegressor(8, max_depth=2), "jackknife+ab", n_resamples=8),
    "regression_naive": define_case(Ridge(), "naive"),
    "classification_inductive": define_classifier_case(target="enum_label"),
    "classification_aps": define_classifier_case("aps", "array", "integer_label"),
    "classification_raps": define_classifier_case("raps", allow_empty=True),
    "classification_cv_plus": define_classifier_case("cv+", cv=3, nonconformity="aps"),
    "classification_jackknife_plus": define_classifier_case("jackknife+", target="boolean_label", row_count=10),
    "classification_naive": define_classifier_case("naive"),
    "classification_decision_function": define_case(RidgeClassifier(), target="text_label"),
    "classification_fixed_threshold": define_case(
        FixedThresholdClassifier(LogisticRegression(), threshold=0.3), target="boolean_label"
    ),
}
SCORE_CASES = {
    "score_cqr_per_tail": define_case(Ridge(), nonconformity=scores.CQR(per_tail=True)),
    "score_signed": define_case(Ridge(), "cv+", cv=2, nonconformity="signed"),
    "score_relative": define_case(Ridge(), nonconformity="relative"),
    "score_normalized": define_case(
        make_numeric_pipeline(Ridge()), container="polars_text", row_count=300, nonconformity="normalized"
    ),
    "score_normalized_std": define_case(BayesianRidge(), nonconformity=scores.Normalized("std")),
    "score_normalized_model": define_case(Ridge(), nonconformity=scores.Normalized(DecisionTreeRegressor(max_depth=2))),
    "score_normalized_frozen_model": Case(fit_frozen_scale),
    "score_cqr_quantile_models": define_case(
        Ridge(), "cqr", quantile_models=[QuantileRegressor(quantile=level, alpha=0) for level in (0.2, 0.8)]
    ),
    "score_custom_regression": define_case(from_function(first), nonconformity=(distance, around)),
    "score_custom_classification": define_case(
        from_function(chances, [False, True]), target="boolean_label", nonconformity=np.negative
    ),
    "score_margin": define_classifier_case(nonconformity="margin"),
    "score_aps_deterministic": define_classifier_case(nonconformity=scores.APS(randomized=False)),
    "score_raps_tuned": define_classifier_case("raps", row_count=1400, calibration_size=100),
    "score_raps_fixed": define_classifier_case(nonconformity=scores.RAPS(penalty=0.1, k_reg=2)),
    "score_saps": define_classifier_case(nonconformity=scores.SAPS(weight=0.1)),
    "score_top_k": define_classifier_case(nonconformity=scores.TopK()),
}
AUTO_CASES = {
    "auto_regression_text": define_case(make_numeric_pipeline(Ridge()), "auto", "polars_text", row_count=500, cv=2),
    "auto_regression_few_rows": define_case(Ridge(), "auto", row_count=16, cv=2),
    "auto_regression_two_targets": define_case(Ridge(), "inductive", "array", "two_numbers", 160, nonconformity="auto"),
    "auto_regression_sparse": define_case(Ridge(), "inductive", "sparse", row_count=160, nonconformity="auto"),
    "auto_classification_text": define_case(
        make_numeric_pipeline(LogisticRegression()), "auto", "pandas_mixed", "text_label", 300, cv=2
    ),
    "auto_classification_few_rows": define_classifier_case("auto", target="boolean_label", row_count=16, cv=2),
}
INPUT_CASES = {
    "input_pandas_mixed": define_case(make_numeric_pipeline(Ridge()), container="pandas_mixed"),
    "input_pandas_integer_names": define_case(Ridge(), container="pandas_integer_names"),
    "input_pandas_category_labels": define_classifier_case(container="pandas", target="category_label"),
    "input_polars_mixed": define_case(make_numeric_pipeline(Ridge()), container="polars_mixed"),
    "input_sparse": define_case(Ridge(), container="sparse", row_count=120, nonconformity="normalized"),
    "input_documents": define_case(
        make_pipeline(CountVectorizer(), LogisticRegression()), "aps", "documents", "text_label"
    ),
    "targets_each": define_case(Ridge(), "cv+", target="named_numbers", cv=2),
    "targets_joint": define_case(Ridge(), target="two_numbers", multioutput="joint"),
    "targets_log_transform": define_case(TransformedTargetRegressor(Ridge(), func=np.log, inverse_func=np.exp)),
    "targets_learned_transform": define_case(
        TransformedTargetRegressor(Ridge(), transformer=PowerTransformer()), "cv+", cv=2
    ),
}
MODEL_CASES = {
    "lightgbm_pandas_cqr": define_case(make_lightgbm(), "cqr", "pandas_mixed"),
    "lightgbm_polars_cv_plus": define_case(make_lightgbm(), "cv+", "polars_mixed", cv=2),
    "lightgbm_array": define_case(make_lightgbm(), container="array", fit_params={"categorical_feature": [2]}),
    "lightgbm_classifier": define_case(make_lightgbm(LGBMClassifier), "aps", "polars_text", "enum_label"),
    "lightgbm_early_stopping": define_case(
        make_lightgbm(n_estimators=20, early_stopping_rounds=2), container="polars_text", row_count=120
    ),
    "lightgbm_pipeline": define_case(make_numeric_pipeline(make_lightgbm()), container="pandas_mixed"),
    "lightgbm_search": define_case(GridSearchCV(make_lightgbm(), {"num_leaves": [2, 4]}, cv=2), "cqr", "polars_text"),
    "lightgbm_frozen": Case(partial(fit_frozen, make_lightgbm()), "pandas_category"),
    "xgboost_regressor": define_case(XGBRegressor(n_estimators=3, max_depth=2, n_jobs=1), "cqr", "pandas_mixed"),
    "xgboost_classifier": define_case(
        XGBClassifier(n_estimators=2, max_depth=2, n_jobs=1), container="polars_text", target="text_label"
    ),
    "histogram_booster": define_case(
        HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=5), container="polars_text"
    ),
    "frozen_column_subset": Case(partial(fit_frozen, Ridge(), columns=["b", "a"]), "polars_text"),
    "frozen_normalized": Case(partial(fit_frozen, Ridge(), nonconformity="normalized"), row_count=160),
    "frozen_classifier": Case(partial(fit_frozen, LogisticRegression(), method="aps"), "array", "integer_label"),
    "outer_pipeline": Case(fit_outer_pipeline),
    "outer_search": Case(fit_outer_search),
    "outer_search_over_scores": Case(fit_score_search, "pandas"),
}
CALIBRATION_CASES = {
    "mondrian_text": define_case(
        make_numeric_pipeline(Ridge()), "inductive", "pandas_mixed", "number", 160, mondrian="city"
    ),
    "mondrian_columns": define_case(
        make_numeric_pipeline(Ridge()), container="polars_text", row_count=300, mondrian=["grade", "side"]
    ),
    "mondrian_index": define_case(Ridge(), "cv+", "array", cv=2, mondrian=2),
    "mondrian_function": define_case(Ridge(), row_count=120, mondrian=assign_category),
    "mondrian_classification": define_classifier_case(row_count=120, mondrian="side", decay=0.99),
    "mondrian_class": define_classifier_case(row_count=160, mondrian="class"),
    "mondrian_class_cv_plus": define_classifier_case("cv+", cv=2, mondrian="class"),
    "weights_sample_weight": define_case(Ridge(), fit_params={"sample_weight": np.linspace(1, 3, 60)}),
    "weights_decay": define_case(make_numeric_pipeline(Ridge()), container="polars_panel", decay=0.97, time="sold"),
    "weights_ratio_function": define_classifier_case(likelihood_ratio=compute_likelihood_ratio),
    "weights_ratio_and_decay": define_case(Ridge(), likelihood_ratio=compute_likelihood_ratio, decay=0.99),
    "weights_ratio_estimated": Case(fit_estimated_ratio, "polars_text"),
    "groups_inductive": define_case(Ridge(), row_count=120, fit_params={"groups": np.arange(120) // 3}),
    "groups_cv_plus": define_case(Ridge(), "cv+", cv=3, fit_params={"groups": np.arange(60) // 2}),
    "recalibrated_regression": Case(partial(fit_recalibrated, Ridge(), mondrian="side"), row_count=80),
    "recalibrated_classification": Case(partial(fit_recalibrated, LogisticRegression()), target="text_label"),
    "recalibrated_on_scores": Case(fit_on_scores),
}
ONLINE_CASES = {
    "online_pid_panel": Case(
        partial(fit_online, make_numeric_pipeline(Ridge()), "pid", mondrian="city", time="sold", horizon=2),
        "polars_panel",
        row_count=600,
    ),
    "online_pid_two_targets": Case(partial(fit_online, Ridge(), "pid"), "array", "two_numbers", 130),
    "online_aci_regression": Case(partial(fit_online, Ridge(), "aci", nonconformity="absolute"), row_count=130),
    "online_aci_classification": Case(partial(fit_online, LogisticRegression(), "aci"), "polars", "text_label", 130),
    "online_aci_classification_panel": Case(
        partial(fit_online, make_numeric_pipeline(LogisticRegression()), "aci", mondrian="city", time="sold"),
        "polars_panel",
        "text_label",
        row_count=200,
    ),
    "online_enbpi": Case(partial(fit_online, Ridge(), "enbpi", n_resamples=8), "array", row_count=130),
}
MONITOR_CASES = {
    "monitor_unused": Case(build_unused_monitor),
    "monitor_before_alarm": define_monitor_case(wrap_model(make_numeric_pipeline(Ridge())), "polars_mixed"),
    "monitor_after_alarm": define_monitor_case(wrap_model(make_numeric_pipeline(Ridge())), "polars_text", shift=5),
    "monitor_errors_only_cusum": define_monitor_case(wrap_model(Ridge()), has_reference=False, rule="cusum"),
    "monitor_classifier_shiryaev_roberts": define_monitor_case(
        wrap_model(LogisticRegression(), "cv+", cv=2), target="text_label", rule="shiryaev_roberts"
    ),
    "monitor_features_only_pandas": define_monitor_case(None, "pandas_mixed", ignore="floor"),
    "monitor_custom_martingale": define_monitor_case(
        wrap_model(Ridge()), "array", martingale=martingales.SimpleJumper(0.05), false_alarm=0.001
    ),
}
MARTINGALES = {
    "default": martingales.default_martingale(50),
    "change_mixture": martingales.ChangeMixture(min_wake_rate=0.001),
    "simple_jumper": martingales.SimpleJumper(0.05, martingales.EpsilonBets([-1, 0, 1.5])),
    "sleeper_stayer": martingales.SleeperStayer(0.01, martingales.StepBets([0.3, 0.6], [0.2, 0.7])),
    "sleeper_drifter": martingales.SleeperDrifter(0.1, 4, martingales.DriftingStepBets([0.3, 0.6], [0.2, 0.7])),
    "custom_bets": martingales.SleeperStayer(0.01, PowerBets([1.0, 2.0])),
    "custom_subclass": LinearMartingale(),
    "plugin": martingales.PluginMartingale(4, 2),
    "composite": martingales.CompositeMartingale(
        [martingales.SimpleJumper(), martingales.PluginMartingale()], [0.25, 0.75]
    ),
    "bayes_kelly": martingales.BayesKelly(0.3, 0.8),
    "simplified_bayes_kelly": martingales.SimplifiedBayesKelly(0.3, 0.8),
    "bayes_kelly_mixture": martingales.bayes_kelly_mixture([0.3, 0.7]),
}
CASES = {
    **METHOD_CASES,
    **SCORE_CASES,
    **AUTO_CASES,
    **INPUT_CASES,
    **MODEL_CASES,
    **CALIBRATION_CASES,
    **ONLINE_CASES,
    **MONITOR_CASES,
    **{f"martingale_{name}": define_martingale_case(martingale) for name, martingale in MARTINGALES.items()},
}


def predict_region(model, X, coverage=None):
    """Return the prediction sets of a classifier, or the prediction intervals of a regressor."""
    if hasattr(conformalize.conformal_step(model), "classes_"):
        return conformalize.predict_set(model, X, coverage)
    return conformalize.predict_interval(model, X, coverage)


def select_monitor_columns(frame):
    return frame.select(name for name in MONITOR_COLUMNS if name in frame.columns)


def select_history(monitor):
    return monitor.history.filter(pl.col("channel").is_in(["errors", "features"]))


def compute_monitor_outputs(monitor, case):
    X, y = case.generate_test_rows(row_count=12)
    outputs = select_monitor_columns(monitor.update(X, None if monitor.model is None else y)).to_dict()
    history = select_history(monitor)
    for name in ("channel", "row", "log10_martingale", "coverage", "recent_coverage"):
        outputs[f"history_{name}"] = history[name].gather_every(15).to_numpy()
    for channel in {"errors", "features"} & monitor.alarms.keys():
        alarm = monitor.alarms[channel]
        outputs[f"alarm_{channel}_indices"] = [alarm.index, alarm.change_point]
        outputs[f"alarm_{channel}_columns"] = alarm.features
    return outputs | {"watched_columns": monitor.watched_columns}


def compute_online_outputs(model, case):
    """Predict each row, then pass its label to `update`, so that no output depends on batch semantics."""
    X, y = case.generate_test_rows(row_count=20)
    outputs = {"predict": model.predict(X), "n_calibration_": model.n_calibration_, "regions": []}
    for index in range(len(y)):
        outputs["regions"].append(predict_region(model, X[index : index + 1]))
        model.update(X[index : index + 1], y[index : index + 1])
    return outputs


# Outputs that only some combinations of task, method and score provide.
OPTIONAL_OUTPUTS = {
    "classes_": lambda model, X, y: model.classes_,
    "feature_names_in_": lambda model, X, y: model.feature_names_in_,
    "n_calibration_": lambda model, X, y: model.n_calibration_,
    "predict_proba": lambda model, X, y: model.predict_proba(X),
    "predict_p_values": lambda model, X, y: model.predict_p_values(X),
    "predict_quantiles": lambda model, X, y: model.predict_quantiles(X, [0.25, 0.7]),
    "predict_cdf": lambda model, X, y: model.predict_cdf(X, y),
    "predict_crps": lambda model, X, y: model.predict_crps(X, y),
    "observe": lambda model, X, y: np.array(model.observe(X, y), dtype=float),
    "held_out_errors": lambda model, X, y: model.held_out_errors()[:20],
    "choices_": lambda model, X, y: model.choices_.to_numpy().astype(float),
    "choices_columns": lambda model, X, y: model.choices_.columns,
}


def find_optional_outputs(model, case):
    """Return the keys of OPTIONAL_OUTPUTS that `model` supports. Only the writer calls this, so tests catch nothing."""
    names = []
    for name, compute_output in OPTIONAL_OUTPUTS.items():
        try:
            compute_output(model, *case.generate_test_rows())
        except AttributeError, TypeError, ValueError:
            continue
        names.append(name)
    return names


def compute_model_outputs(model, case, output_names):
    X, y = case.generate_test_rows()
    outputs = {
        "predict": model.predict(X),
        "regions": predict_region(model, X),
        "regions_at_levels": predict_region(model, X, LEVELS),
        "frame_columns": list(conformalize.predict_frame(model, X).columns),
    }
    return outputs | {name: OPTIONAL_OUTPUTS[name](model, X, y) for name in output_names if name in OPTIONAL_OUTPUTS}


def compute_outputs(stored_object, case, output_names):
    """Return arrays by name, of which `output_names` selects the optional ones. `stored_object` is not modified."""
    stored_object = copy.deepcopy(stored_object)
    if isinstance(stored_object, martingales.Martingale):
        outputs = {"log10_martingale": stored_object.update(compute_p_values(case.generate_test_rows()[1]))}
    elif isinstance(stored_object, ExchangeabilityMonitor):
        outputs = compute_monitor_outputs(stored_object, case)
    elif hasattr(stored_object, "update"):
        outputs = compute_online_outputs(stored_object, case)
    else:
        outputs = compute_model_outputs(stored_object, case, output_names)
    return {name: np.asarray(values) for name, values in outputs.items()}


def write_files(output_directory):
    output_directory.mkdir()
    lines = []
    for name, case in CASES.items():
        stored_object = case.build_object()
        conformalize.save(stored_object, output_directory / f"{name}.conformalize")
        outputs = compute_outputs(stored_object, case, find_optional_outputs(stored_object, case))
        text = json.dumps({key: values.tolist() for key, values in outputs.items()})
        rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.10g}"))
        lines.append(f'"{name}": {json.dumps(rounded, separators=(",", ":"))}')
    (output_directory / "outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    from tests.storage import stored_objects  # so that files name this module, not __main__

    stored_objects.write_files(Path(__file__).parent / sys.argv[1])
