"""The peers' settings for prediction sets.

Each takes (model, X, y, seed), fits, and returns a function from X to sets: `(rows, classes, LEVELS)`.
"""

from functools import partial

import numpy as np
from crepes import WrapClassifier
from crepes.extras import hinge, margin
from mapie.classification import CrossConformalClassifier, SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import KFold, train_test_split

# A miscalibrated setting still reaches 90% coverage at some level in this range.
LEVELS = [0.5, 0.7, 0.8, 0.84, 0.86, 0.88, 0.89, 0.9, 0.91, 0.92, 0.94, 0.96]


class PrecomputedClassifier(ClassifierMixin, BaseEstimator):
    """X holds the output probabilities of a pretrained network."""

    def fit(self, X, y):
        self.classes_, self.n_features_in_ = np.arange(X.shape[1]), X.shape[1]
        return self

    def predict_proba(self, X):
        return X / X.sum(axis=1, keepdims=True)

    def predict(self, X):
        return X.argmax(axis=1)


def fit_and_hold_out(model, X, y, seed):
    """A fitted model and calibration rows. A precomputed classifier uses all rows for calibration."""
    if isinstance(model, PrecomputedClassifier):
        return model.fit(X, y), X, y
    X_train, X_calibration, y_train, y_calibration = train_test_split(X, y, test_size=0.25, random_state=seed)
    model.fit(X_train, y_train)
    is_known_label = np.isin(y_calibration, model.classes_)  # the peers reject other labels
    return model, X_calibration[is_known_label], y_calibration[is_known_label]


def _align_classes(sets, model, y):
    aligned = np.zeros((len(sets), max(y.max(), model.classes_.max()) + 1, len(LEVELS)), bool)
    aligned[:, model.classes_] = sets
    return aligned


def calibrate_mapie_split(held_out, y, seed, score):
    model, X_calibration, y_calibration = held_out
    if score != "lac" and len(model.classes_) == 2:  # unsupported for two classes
        return None
    wrapper = SplitConformalClassifier(model, LEVELS, score, random_state=seed).conformalize(
        X_calibration, y_calibration
    )
    options = {"include_last_label": "randomized"} if score in ("aps", "raps") else None
    return lambda X: _align_classes(wrapper.predict_set(X, options)[1], model, y)


def calibrate_crepes_split(held_out, y, seed, **options):
    model, X_calibration, y_calibration = held_out
    if options.get("class_cond") and len(model.classes_) > 10:  # takes minutes, for far larger sets
        return None
    wrapper = WrapClassifier(model)
    wrapper.calibrate(X_calibration, y_calibration, seed=seed, **options)
    return lambda X: _align_classes(wrapper.predict_p(X, seed=seed)[:, :, None] >= 1 - np.array(LEVELS), model, y)


def fit_mapie_cross(model, X, y, seed):
    folds = KFold(5, shuffle=True, random_state=seed)
    wrapper = CrossConformalClassifier(model, LEVELS, cv=folds, random_state=seed).fit_conformalize(X, y)
    return lambda X: wrapper.predict_set(X)[1]


# These share one fitted model, so they take its `fit_and_hold_out` instead of (model, X).
SPLIT_PEERS = {
    "MAPIE LAC": partial(calibrate_mapie_split, score="lac"),
    "MAPIE APS": partial(calibrate_mapie_split, score="aps"),
    "MAPIE RAPS": partial(calibrate_mapie_split, score="raps"),
    "crepes margin": partial(calibrate_crepes_split, nc=margin),
    "crepes by class": partial(calibrate_crepes_split, nc=hinge, class_cond=True),
}
