"""Parsing of the `nonconformity` parameter."""

from collections.abc import Iterable

from sklearn.base import clone

from conformalize.scores.auto import AutoBand, AutoLAC
from conformalize.scores.classification import LAC, ClassScore, Margin
from conformalize.scores.custom import (
    BoundsFunction,
    ClassScoreFunction,
    CustomClassification,
    CustomRegression,
    ScoreFunction,
)
from conformalize.scores.ordinal import Ordinal
from conformalize.scores.ranked import APS, RAPS, SAPS, TopK
from conformalize.scores.regression import CQR, Absolute, Normalized, RegressionScore, Relative, Signed

type RegressionScoreLike = str | RegressionScore | tuple[ScoreFunction, BoundsFunction]
type ClassScoreLike = str | ClassScore | ClassScoreFunction

REGRESSION_SCORES: dict[str, type[RegressionScore]] = {
    score.name: score for score in (Absolute, Signed, Relative, Normalized, CQR, AutoBand)
}
CLASSIFICATION_SCORES: dict[str, type[ClassScore]] = {
    score.name: score for score in (LAC, Margin, APS, RAPS, SAPS, TopK, Ordinal, AutoLAC)
}


def parse_regression_score(value: object) -> RegressionScore:
    """A new score object, which the caller may modify."""
    if isinstance(value, str) and value.lower() in REGRESSION_SCORES:
        return REGRESSION_SCORES[value.lower()]()
    if isinstance(value, RegressionScore):
        cloned: RegressionScore = clone(value)
        return cloned
    if isinstance(value, list | tuple) and len(value) == 2 and all(map(callable, value)):
        return CustomRegression(*value)
    raise _make_error(value, "regression", REGRESSION_SCORES, "a pair of functions (score, bounds)")


def parse_classification_score(value: object) -> ClassScore:
    """A new score object, which the caller may modify."""
    if isinstance(value, str) and value.lower() in CLASSIFICATION_SCORES:
        return CLASSIFICATION_SCORES[value.lower()]()
    if isinstance(value, ClassScore):
        cloned: ClassScore = clone(value)
        return cloned
    if callable(value) and not isinstance(value, type):
        return CustomClassification(value)
    raise _make_error(value, "classification", CLASSIFICATION_SCORES, "a function of the probabilities")


def _make_error(value: object, task: str, names: Iterable[str], custom_form: str) -> ValueError:
    return ValueError(
        f"nonconformity={value!r} is no score for {task}. Use one of {', '.join(names)}, such an object from "
        f"conformalize.scores, or {custom_form}."
    )
