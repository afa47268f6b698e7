"""The constructor parameters, parsed and validated once at `fit`."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from conformalize.data.parameters import validate_choice, validate_flag, validate_integer
from conformalize.data.persistence import storable
from conformalize.data.ranks import parse_level, parse_levels
from conformalize.data.types import ColumnKey, ColumnSelection, Estimator, FitParams, RowFunction
from conformalize.estimators.methods import METHODS, Method, TaskName, parse_method
from conformalize.models.cloning import derive_model_seed
from conformalize.models.inspection import is_frozen, iter_layers, unwrap_frozen
from conformalize.resampling.resamplers import SplitSettings
from conformalize.resampling.splitters import gives_folds
from conformalize.rules.constraints import parse_constraints
from conformalize.rules.settings import RuleSettings, Side
from conformalize.scores.classification import ClassScore
from conformalize.scores.registry import parse_classification_score, parse_regression_score
from conformalize.scores.regression import CQR, RegressionScore

MAX_HORIZON = 100_000
MAX_RESAMPLES = 10_000


@storable(
    "fit_config",
    "method_name claim coverage coverage_list mondrian by_class allow_empty is_joint likelihood_ratio decay horizon "
    "lead_column side target_range time cv calibration_size n_resamples is_time_ordered "
    "score seed is_frozen pretrained confidence constraints pos_label class_coverage",
)
@dataclass(frozen=True, kw_only=True)
class FitConfig(SplitSettings, RuleSettings):
    """Nothing after `fit` reads a constructor parameter that affects results, so `set_params` waits for the next."""

    score: RegressionScore | ClassScore
    seed: int
    is_frozen: bool
    pretrained: bool

    @property
    def method(self) -> Method:
        return METHODS[self.method_name]


def parse_config(params: FitParams, task: TaskName, columns: Sequence[ColumnKey] = ()) -> FitConfig:
    """`params` are those of the estimator. Combinations without a guarantee are rejected before any fitting.

    `columns` are the names in X, where a column named "class" takes precedence over the label in a `mondrian` list.
    """
    estimator, method = params["estimator"], parse_method(params["method"], task)
    score = _parse_score(params, method, task)
    if method.frozen_substitute is not None and is_frozen(estimator):
        method = method.frozen_substitute
    if method.cv_substitute is not None and gives_folds(params["cv"]) and not is_frozen(estimator):
        method = method.cv_substitute
    cv, decay = params["cv"], _parse_decay(params["decay"])
    mondrian, by_class = _split_mondrian(params["mondrian"], task, columns)
    class_coverage = _parse_class_coverage(params["coverage"], task)
    levels, is_level_list = parse_levels(params["coverage"] if class_coverage is None else min(class_coverage.values()))
    horizon, lead_column = params["horizon"], None
    if isinstance(horizon, str):
        horizon, lead_column = None, horizon
    side: Side = validate_choice(params.get("side", "both"), "side", ("both", "upper", "lower"))
    if side != "both" and isinstance(score, RegressionScore):
        score.per_tail = True
    config = FitConfig(
        method_name=method.name,
        claim=method.claim,
        coverage=float(max(levels)),
        coverage_list=[float(level) for level in levels] if is_level_list else None,
        score=score,
        class_coverage=class_coverage,
        mondrian=mondrian,
        by_class=by_class or class_coverage is not None,
        allow_empty=validate_flag(params.get("allow_empty", False), "allow_empty"),
        is_joint=validate_choice(params.get("multioutput", "each"), "multioutput", ("each", "joint")) == "joint",
        likelihood_ratio=params["likelihood_ratio"],
        decay=decay,
        horizon=None if horizon is None else validate_integer(horizon, "horizon", 1, MAX_HORIZON),
        lead_column=lead_column,
        side=side,
        target_range=_parse_target_range(params.get("target_range")),
        time=params["time"],
        confidence=_parse_confidence(params.get("confidence")),
        constraints=parse_constraints(params.get("constraints")),
        pos_label=_parse_pos_label(params.get("pos_label")),
        cv=int(cv) if isinstance(cv, Integral) else cv,
        calibration_size=params["calibration_size"],
        n_resamples=validate_integer(params.get("n_resamples", 2), "n_resamples", 2, MAX_RESAMPLES),
        is_time_ordered=method.is_online or decay is not None,
        seed=derive_model_seed(params["random_state"]),
        is_frozen=is_frozen(estimator),
        pretrained=validate_flag(params["pretrained"], "pretrained"),
    )
    _validate_frozen_models(config, estimator)
    _validate_resampling(config)
    _validate_guarantee(config)
    method.rule.validate(config)
    return config


def _parse_score(params: FitParams, method: Method, task: TaskName) -> RegressionScore | ClassScore:
    default, value = method.get_default_score(task), params["nonconformity"]
    assert default is not None
    quantile_models = params.get("quantile_models")
    if quantile_models is not None and not method.fixes_score:
        default = CQR
    score: RegressionScore | ClassScore
    if value is None:
        score = default()
    else:
        score = parse_regression_score(value) if task == "regression" else parse_classification_score(value)
    if method.fixes_score and not isinstance(score, default):
        raise ValueError(
            f"method={method.name!r} has its own score, but nonconformity is {value!r}. Use method='inductive' with "
            "that score."
        )
    if quantile_models is not None:
        if not isinstance(score, CQR):
            raise ValueError(f"quantile_models is for the cqr score, but the score is {score.name!r}.")
        score.quantile_models = quantile_models
    if method.is_online and isinstance(score, RegressionScore) and isinstance(value, str | None):
        score.per_tail = score.separates_online_tails
    score.validate()
    return score


def _parse_class_coverage(value: object, task: TaskName) -> dict[Hashable, float] | None:
    if not isinstance(value, Mapping):
        return None
    if task != "classification" or not value:
        raise ValueError(f"A dict for coverage must give a level for each class of a classifier, got {value!r}.")
    return {
        _as_python_scalar(label): float(parse_level(level, f"coverage[{label!r}]")) for label, level in value.items()
    }


def _as_python_scalar(value: Hashable) -> Hashable:
    return value.item() if isinstance(value, np.generic) else value


def _split_mondrian(
    value: ColumnSelection | RowFunction | None, task: TaskName, columns: Sequence[ColumnKey]
) -> tuple[list[ColumnKey] | RowFunction | None, bool]:
    """The categories that come from X, and whether the label is one too."""
    keys = _parse_mondrian(value)
    if task != "classification" or not isinstance(keys, list) or "class" not in keys:
        return keys, False
    if not isinstance(value, str) and "class" in columns:
        return keys, False
    return [key for key in keys if key != "class"] or None, True


def _parse_mondrian(value: ColumnSelection | RowFunction | None) -> list[ColumnKey] | RowFunction | None:
    if value is None or callable(value):
        return value
    keys = list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    if not keys:
        raise ValueError("mondrian names no column.")
    return [key.item() if isinstance(key, np.generic) else key for key in keys]


def _parse_target_range(value: object) -> tuple[float, float] | None:
    if value is None:
        return None
    if isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(end, Real | None) for end in value):
        low = -math.inf if value[0] is None else float(value[0])
        high = math.inf if value[1] is None else float(value[1])
        if low < high:
            return low, high
    raise ValueError(f"target_range must be (low, high) with low < high, where None is unbounded, got {value!r}.")


def _parse_decay(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise ValueError(f"decay must be in (0, 1], got {value!r}.")
    return float(value)


def _parse_confidence(value: object) -> float | None:
    return None if value is None else float(parse_level(value, "confidence"))


def _parse_pos_label(value: object) -> Hashable:
    if not isinstance(value, Hashable):
        raise ValueError(f"pos_label must be one class label, got {value!r}.")
    return _as_python_scalar(value)


def _validate_guarantee(config: FitConfig) -> None:
    method = config.method
    if not method.rule.controls_risk and (config.constraints is not None or config.pos_label is not None):
        raise ValueError(f"constraints and pos_label are for method='risk_control', got method={method.name!r}.")
    if config.confidence is None:
        return
    if not (method.resampler.is_single_split and method.rule.accepts_confidence):
        raise ValueError(
            f"confidence={config.confidence:g} needs the order statistics of one split, which method={method.name!r} "
            "does not use. Use method='inductive'."
        )
    if config.is_weighted:
        raise ValueError(
            f"confidence={config.confidence:g} needs unweighted calibration rows. Remove likelihood_ratio and decay."
        )


def _validate_frozen_models(config: FitConfig, estimator: Estimator) -> None:
    method = config.method
    if method.resampler.refits_model and any(map(is_frozen, iter_layers(estimator))):
        substitute = "aci" if method.is_online else "inductive"
        raise ValueError(
            f"method={method.name!r} refits the model on parts of the data, which a frozen model cannot do. Use "
            f"method={substitute!r}, or pass the model unfitted."
        )
    if method.resampler.refits_model and any(map(is_frozen, config.score.get_auxiliary_models())):
        raise ValueError(
            f"method={method.name!r} calibrates on every row, so a frozen quantile or scale model may have been "
            "trained on them. Use method='inductive', or pass those models unfitted."
        )
    if isinstance(estimator, FrozenEstimator) and isinstance(unwrap_frozen(estimator), BaseEstimator):
        check_is_fitted(unwrap_frozen(estimator), msg="This %(name)s is frozen, but was never fitted.")


def _validate_resampling(config: FitConfig) -> None:
    method = config.method
    if config.has_user_splits and not method.resampler.accepts_splits:
        raise ValueError(f"method={method.name!r} defines its own splits, and takes no cv. Use method='cv+'.")
    if config.likelihood_ratio is not None and not callable(config.likelihood_ratio):
        raise ValueError(
            "likelihood_ratio must be a function of X, such as estimate_likelihood_ratio returns, got "
            f"{config.likelihood_ratio!r}."
        )
    if config.is_weighted and not (method.resampler.is_single_split and method.rule.accepts_weights):
        raise ValueError(
            f"likelihood_ratio and decay weight the scores of one split, which method={method.name!r} does not use. "
            "Use method='inductive'."
        )
