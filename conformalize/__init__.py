"""Prediction intervals and sets with guaranteed coverage, for any model."""

from importlib import import_module
from typing import TYPE_CHECKING

from conformalize import scores
from conformalize.data.errors import ConformalWarning
from conformalize.estimators.classifier import ConformalClassifier
from conformalize.estimators.factory import conformal_model
from conformalize.estimators.nesting import conformal_step, predict_frame, predict_interval, predict_set
from conformalize.estimators.outlier_detector import ConformalOutlierDetector
from conformalize.estimators.regressor import ConformalRegressor
from conformalize.models.boosters.adapter import BoosterAdapter
from conformalize.models.functions import from_function
from conformalize.models.likelihood_ratio import estimate_likelihood_ratio

if TYPE_CHECKING:
    from conformalize.evaluation.evaluate import evaluate
    from conformalize.evaluation.metrics import (
        crps,
        emp_coverage,
        interval_score,
        mean_set_size,
        mean_width,
        neg_crps,
        neg_interval_score,
        neg_mean_set_size,
        neg_mean_width,
    )
    from conformalize.evaluation.probability_report import ProbabilityEvaluation
    from conformalize.evaluation.report import Evaluation
    from conformalize.evaluation.risk_report import RiskEvaluation
    from conformalize.evaluation.strata import coverage_by_group, size_stratified_coverage
    from conformalize.monitor import Alarm, ExchangeabilityMonitor
    from conformalize.storage import UnstorableError, load, save, untrusted_types

__all__ = [
    "Alarm",
    "BoosterAdapter",
    "ConformalClassifier",
    "ConformalOutlierDetector",
    "ConformalRegressor",
    "ConformalWarning",
    "Evaluation",
    "ExchangeabilityMonitor",
    "ProbabilityEvaluation",
    "RiskEvaluation",
    "UnstorableError",
    "conformal_model",
    "conformal_step",
    "coverage_by_group",
    "crps",
    "emp_coverage",
    "estimate_likelihood_ratio",
    "evaluate",
    "from_function",
    "interval_score",
    "load",
    "mean_set_size",
    "mean_width",
    "neg_crps",
    "neg_interval_score",
    "neg_mean_set_size",
    "neg_mean_width",
    "predict_frame",
    "predict_interval",
    "predict_set",
    "save",
    "scores",
    "size_stratified_coverage",
    "untrusted_types",
]

# These load on first use, since fitting and serving need none of them. Each is searched in turn for a name.
_DEFERRED_MODULES = (
    "evaluation.metrics",
    "monitor",
    "evaluation.evaluate",
    "evaluation.probability_report",
    "evaluation.report",
    "evaluation.risk_report",
    "evaluation.strata",
    "storage",
)


def __getattr__(name: str) -> object:
    if name in ("martingales", "monitor", "storage"):
        return import_module(f"{__name__}.{name}")
    if name in __all__:
        for module_name in _DEFERRED_MODULES:
            if hasattr(module := import_module(f"{__name__}.{module_name}"), name):
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
