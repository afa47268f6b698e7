"""The audit's options, and the data and models that simulate each combination of them."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.frozen import FrozenEstimator

from conformalize import conformal_model
from conformalize.estimators.methods import METHODS
from tests.synthetic import METHODS_WITHOUT_COVERAGE, SCORES

COVERAGE = 0.8
DECAY = 0.995
GROUP_SIZE = 3
CLASS_PROBABILITIES = [0.4, 0.35, 0.25]
CLASS_COUNT = len(CLASS_PROBABILITIES)
KEY_COLUMN, CATEGORY_COLUMN, SHIFTED_COLUMN, SIGNAL_COLUMN = range(4)

_SOURCE_CATEGORY_PROBABILITY, _TARGET_CATEGORY_PROBABILITY = 0.3, 0.6
_MEAN_SHIFT = 0.5
_DRIFT_AGE = 1400  # older rows have another distribution, and with DECAY under 0.1% of the weight
# The probability of a label that occurs only once, in each category. With "clustered", COVERAGE is reachable on average
# over the source rows, but neither in the second category nor after the covariate shift.
_UNSEEN_PROBABILITIES = {None: (0, 0), "few": (0.05, 0.05), "many": (0.3, 0.3), "clustered": (0, 0.45)}


@dataclass(frozen=True)
class Case:
    method: str = "inductive"
    score: tuple[str, str] = ("regression", "absolute")  # the task and the name
    mondrian: str | None = None
    groups: bool = False
    sample_weight: bool = False
    decay: bool = False
    likelihood_ratio: bool = False
    frozen: bool = False
    multioutput: str | None = None  # None for one target
    discrete_y: bool = False
    unseen_labels: str | None = None
    side: str = "both"

    @property
    def is_regression(self):
        return self.score[0] == "regression"

    def __str__(self):
        options = [(field.name, getattr(self, field.name), field.default) for field in fields(self)[2:]]
        labels = [name if value is True else f"{name}={value}" for name, value, default in options if value != default]
        return " ".join([self.method, "/".join(self.score), *labels])


OPTIONS = {
    # A baseline has no claim, so it has no level to compare with.
    "method": [name for name, method in METHODS.items() if method.claim and name not in METHODS_WITHOUT_COVERAGE],
    "score": [(task, name) for task, names in SCORES.items() for name in names],
    "mondrian": [None, "column", "class"],
    "groups": [False, True],
    "sample_weight": [False, True],
    "decay": [False, True],
    "likelihood_ratio": [False, True],
    "frozen": [False, True],
    "multioutput": [None, "each", "joint"],
    "discrete_y": [False, True],
    "unseen_labels": list(_UNSEEN_PROBABILITIES),
    "side": ["both", "upper", "lower"],
}


class Sample(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    groups: np.ndarray


def compute_true_ratio(X):
    source, target = _SOURCE_CATEGORY_PROBABILITY, _TARGET_CATEGORY_PROBABILITY
    category_ratio = np.where(X[:, CATEGORY_COLUMN] == 1, target / source, (1 - target) / (1 - source))
    return category_ratio * np.exp(_MEAN_SHIFT * X[:, SHIFTED_COLUMN] - _MEAN_SHIFT**2 / 2)


def draw_sample(case, row_count, rng, is_test=False):
    """Errors are larger in the second category and for large values of the shifted column.

    The rows of a group have the same X and nearly the same y. Every test row is a new group.
    """
    is_shifted = is_test and case.likelihood_ratio
    groups = np.arange(row_count) // (GROUP_SIZE if case.groups and not is_test else 1)
    count = groups[-1] + 1
    categories = rng.random(count) < (_TARGET_CATEGORY_PROBABILITY if is_shifted else _SOURCE_CATEGORY_PROBABILITY)
    shifted = rng.normal(_MEAN_SHIFT * is_shifted, size=count)
    scale = (1 + categories) * (0.5 + 2 * expit(2 * shifted))
    if case.decay and not is_test:
        scale[: groups[max(row_count - _DRIFT_AGE, 0)]] /= 3
    draw_targets = _draw_numbers if case.is_regression else _draw_labels
    signal, y = draw_targets(case, categories, scale, groups, rng)
    return Sample(np.column_stack([rng.random(count), categories, shifted, signal])[groups], y, groups)


def _draw_numbers(case, categories, scale, groups, rng):
    signal = rng.normal(size=len(scale))
    skewed_noise = rng.gamma(4, 0.5, (len(scale), 2)) - 2
    y = (20 + 2 * signal[:, None] + scale[:, None] * skewed_noise)[groups] + rng.normal(0, 0.01, (len(groups), 2))
    y = (y.round() if case.discrete_y else y) * [1, 1000]
    return signal, y if case.multioutput else y[:, 0]


def _draw_labels(case, categories, scale, groups, rng):
    # The label is independent of the scale, and the shift changes neither the signal nor the label given the scale.
    labels = rng.choice(CLASS_COUNT, len(scale), p=CLASS_PROBABILITIES)
    signal = labels + 0.3 * scale * rng.normal(size=len(scale))
    is_unseen = rng.random(len(scale)) < np.take(_UNSEEN_PROBABILITIES[case.unseen_labels], categories.astype(int))
    return signal, np.where(is_unseen, rng.integers(CLASS_COUNT, 2**40, len(scale)), labels)[groups]


class MemorizingModel(BaseEstimator):
    """Recalls the y of every training row by its key, so that any leak into calibration lowers coverage."""

    def memorize_rows(self, X, y):
        self.keys_, indices = np.unique(X[:, KEY_COLUMN], return_index=True)
        self.targets_ = y[indices]

    def recall_rows(self, X):
        """The mask of the rows that were in the training data, and their y."""
        indices = np.minimum(np.searchsorted(self.keys_, X[:, KEY_COLUMN]), len(self.keys_) - 1)
        is_known = self.keys_[indices] == X[:, KEY_COLUMN]
        return is_known, self.targets_[indices[is_known]]


class MemorizingRegressor(RegressorMixin, MemorizingModel):
    def fit(self, X, y, sample_weight=None):
        self.memorize_rows(X, y)
        self.coef_ = np.polyfit(X[:, SIGNAL_COLUMN], y, 1, w=None if sample_weight is None else sample_weight**0.5)
        return self

    def predict(self, X):
        predictions = np.multiply.outer(X[:, SIGNAL_COLUMN], self.coef_[0]) + self.coef_[1]
        is_known, targets = self.recall_rows(X)
        predictions[is_known] = targets
        return predictions

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class MemorizingClassifier(ClassifierMixin, MemorizingModel):
    def fit(self, X, y, sample_weight=None):
        self.classes_, labels = np.unique(y, return_inverse=True)
        self.memorize_rows(X, labels)
        weights = np.ones(len(y)) if sample_weight is None else sample_weight
        self.class_weights_ = np.bincount(labels, weights)
        self.means_ = np.bincount(labels, weights * X[:, SIGNAL_COLUMN]) / self.class_weights_
        return self

    def predict_proba(self, X):
        logits = np.log(self.class_weights_) - (X[:, [SIGNAL_COLUMN]] - self.means_) ** 2
        is_known, labels = self.recall_rows(X)
        logits[is_known, labels] += 20
        return softmax(logits, axis=1)


def make_base_model(case, rng):
    model = MemorizingRegressor() if case.is_regression else MemorizingClassifier()
    if not case.frozen:
        return model
    X, y, _ = draw_sample(case, 90, rng)
    return FrozenEstimator(model.fit(X, y))


def fit_case(case, base, sample, seed):
    """Raises ValueError or TypeError for a combination that `fit` refuses, or that does not apply to the task."""
    if case.is_regression and (case.unseen_labels or case.mondrian == "class"):
        raise TypeError("The option applies to classification only.")
    if not case.is_regression and (case.discrete_y or case.multioutput or case.side != "both"):
        raise TypeError("The option applies to regression only.")
    task_params = {"allow_empty": True}
    if case.is_regression:
        task_params = {"multioutput": case.multioutput or "each", "side": case.side, "n_resamples": 12}
    model = conformal_model(
        base,
        case.method,
        coverage=COVERAGE,
        nonconformity=case.score[1],
        calibration_size=0.5,
        mondrian=CATEGORY_COLUMN if case.mondrian == "column" else case.mondrian,
        decay=DECAY if case.decay else None,
        likelihood_ratio=compute_true_ratio if case.likelihood_ratio else None,
        random_state=seed,
        **task_params,
    )
    fit_params = {"groups": sample.groups} if case.groups else {}
    if case.sample_weight:  # they weight the training loss, and the guarantee stays unweighted
        fit_params["sample_weight"] = 3 - 2.5 * sample.X[:, CATEGORY_COLUMN]
    return model.fit(sample.X, sample.y, **fit_params)
