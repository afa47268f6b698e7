"""The method table. A method is a resampler, a calibration rule, and a default score for each task."""

from dataclasses import dataclass, replace
from typing import Literal

from conformalize.resampling.resamplers import Bootstrap, InSample, KFold, LeaveOneOut, Resampler, SingleSplit
from conformalize.rules.base import CalibrationRule
from conformalize.rules.minmax import MinmaxRule
from conformalize.rules.online import ACI, ENBPI, PID, OnlineRule
from conformalize.rules.plus import PlusRule
from conformalize.rules.risk_control import RiskControlRule
from conformalize.rules.split import SplitRule
from conformalize.rules.venn_abers import VennAbersRule
from conformalize.scores.auto import AutoBand, AutoLAC
from conformalize.scores.classification import LAC, ClassScore
from conformalize.scores.ranked import APS, RAPS
from conformalize.scores.regression import CQR, Absolute, RegressionScore, Signed

type TaskName = Literal["regression", "classification"]


@dataclass(frozen=True)
class Method:
    name: str
    resampler: Resampler
    rule: CalibrationRule
    regression_score: type[RegressionScore] | None  # None if the method does not apply to the task
    classification_score: type[ClassScore] | None
    claim: str | None  # {level} is the target, and {worst} is 1 - 2 (1 - level)
    fixes_score: bool = False
    frozen_substitute: Method | None = None  # used with the same score for a frozen model
    cv_substitute: Method | None = None  # used if `cv` gives folds

    @property
    def is_online(self) -> bool:
        return self.rule.is_online

    def get_default_score(self, task: TaskName) -> type[RegressionScore | ClassScore] | None:
        return self.regression_score if task == "regression" else self.classification_score


_EXACT = "Coverage is at least {level}"
_PLUS = "Coverage is at least {worst}, and near {level} in practice"
_CV_PLUS = "Coverage is at least about {worst}, and near {level} in practice"
_CV_MINMAX = "Coverage is at least that of cv+: about {worst} at worst, and above {level} in practice"
_BAGGED = "Coverage is about {worst} at worst (proven only for a random number of resamples), and "
_LONG_RUN = (
    "Over a long run of updates, the fraction of rows covered is at least {level} for any sequence of finite scores, "
    "and near {level} in practice unless even the smallest intervals or sets cover more"
)
_ENBPI = "Coverage tends to about {level} if the errors are stationary and mixing and the model is consistent"
_RISK = "{constraints}"

DEFAULT_METHOD = Method("inductive", SingleSplit(), SplitRule(), Absolute, LAC, _EXACT)
_CALIBRATED = "Probabilities are calibrated"
_CROSS_VENN_ABERS = Method("cross_venn_abers", KFold(), VennAbersRule(), None, LAC, _CALIBRATED, fixes_score=True)
_VENN_ABERS = replace(_CROSS_VENN_ABERS, name="venn_abers", resampler=SingleSplit(), cv_substitute=_CROSS_VENN_ABERS)

METHODS = {
    method.name: method
    for method in (
        DEFAULT_METHOD,
        Method("cqr", SingleSplit(), SplitRule(), CQR, None, _EXACT, fixes_score=True),
        Method("aps", SingleSplit(), SplitRule(), None, APS, _EXACT, fixes_score=True),
        Method("raps", SingleSplit(), SplitRule(), None, RAPS, _EXACT, fixes_score=True),
        Method("cv+", KFold(), PlusRule(), Absolute, LAC, _CV_PLUS),
        Method("jackknife+", LeaveOneOut(), PlusRule(), Absolute, LAC, _PLUS),
        Method("cv_minmax", KFold(), MinmaxRule(), Absolute, None, _CV_MINMAX),
        Method("jackknife_minmax", LeaveOneOut(), MinmaxRule(), Absolute, None, _EXACT),
        Method("jackknife+ab", Bootstrap(), PlusRule(), Absolute, None, _BAGGED + "near {level} in practice"),
        Method("jackknife+ab_minmax", Bootstrap(), MinmaxRule(), Absolute, None, _BAGGED + "above {level} in practice"),
        Method("jackknife", LeaveOneOut(keeps_models=False), SplitRule(), Absolute, None, None),
        Method("naive", InSample(), SplitRule(), Absolute, LAC, None),
        Method(
            "auto", KFold(), PlusRule(), AutoBand, AutoLAC, _CV_PLUS, fixes_score=True, frozen_substitute=DEFAULT_METHOD
        ),
        Method("risk_control", SingleSplit(), RiskControlRule(), None, LAC, _RISK, fixes_score=True),
        Method("aci", SingleSplit(refits_on_all_rows=True), OnlineRule(ACI), Signed, LAC, _LONG_RUN),
        Method("pid", SingleSplit(refits_on_all_rows=True), OnlineRule(PID), Signed, None, _LONG_RUN),
        Method("enbpi", Bootstrap(samples_blocks=True), OnlineRule(ENBPI), Signed, None, _ENBPI),
        _VENN_ABERS,
        _CROSS_VENN_ABERS,
    )
}


def _normalize_name(name: str) -> str:
    return name.lower().replace("+", "plus").replace("_", "").replace("-", "")


_METHODS_BY_NORMALIZED_NAME = {_normalize_name(name): method for name, method in METHODS.items()}


def find_method(name: object) -> Method | None:
    """Names are case-insensitive, and `cv_plus` is `cv+`."""
    return _METHODS_BY_NORMALIZED_NAME.get(_normalize_name(name)) if isinstance(name, str) else None


def parse_method(name: object, task: TaskName) -> Method:
    method = find_method(name)
    if method is None or method.get_default_score(task) is None:
        names = ", ".join(candidate.name for candidate in METHODS.values() if candidate.get_default_score(task))
        problem = "is unknown" if method is None else f"does not apply to {task}"
        raise ValueError(f"method={name!r} {problem}. For {task}, use one of {names}.")
    return method
