"""Small data sets, and models that fit in microseconds, so that simulations can repeat them often."""

import numpy as np
import pandas as pd
import polars as pl
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from conformalize import conformal_model, from_function
from conformalize.data.row_hashes import hash_rows
from conformalize.kernels.hashing import generate_uniforms
from conformalize.scores.registry import CLASSIFICATION_SCORES, REGRESSION_SCORES

CONTAINERS = ["numpy", "pandas", "polars"]
# Rows of the method table whose guarantee is not a coverage level.
METHODS_WITHOUT_COVERAGE = {"risk_control", "venn_abers", "cross_venn_abers"}
SCORES = {"regression": REGRESSION_SCORES, "classification": CLASSIFICATION_SCORES}


def compute_uniform_variates(X, seed):
    return generate_uniforms(seed, hash_rows(X))


def convert_to_container(X, container):
    names = [f"c{j}" for j in range(X.shape[1])]
    if container == "pandas":
        return pd.DataFrame(X, columns=names, index=np.arange(len(X))[::-1] * 3)
    return pl.DataFrame(X, schema=names, orient="row") if container == "polars" else X


def make_regression_data(n, seed=0):
    """A positive target with skewed noise whose scale depends on X."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    return X, 20 + 2 * X[:, 0] + (0.5 + np.abs(X[:, 1])) * (rng.gamma(4, 0.5, n) - 2)


def make_classification_data(n, seed=0, n_classes=4):
    rng = np.random.default_rng(seed)
    y = rng.integers(n_classes, size=n)
    return rng.normal(size=(n, n_classes)) + 1.2 * np.eye(n_classes)[y], y


def compute_coverage_mask(bounds, y):
    return (bounds[:, 0] <= y) & (y <= bounds[:, 1])


def calibrate_on_residuals(residuals, **params):
    """A frozen model that predicts its first column, calibrated on these residuals."""
    residuals = np.asarray(residuals, dtype=float)
    return conformal_model(from_function(get_first_column), **params).fit(np.zeros((len(residuals), 1)), residuals)


def get_first_column(X):
    return np.asarray(X)[:, 0]


class LeastSquaresRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.coef_ = np.linalg.lstsq(np.c_[np.ones(len(X)), X], y)[0]
        return self

    def predict(self, X):
        return self.coef_[0] + np.asarray(X) @ self.coef_[1:]


class CentroidClassifier(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_ = np.unique(y)
        self.centroids_ = np.array([np.asarray(X)[y == label].mean(axis=0) for label in self.classes_])
        return self

    def predict_proba(self, X):
        return softmax(-((np.asarray(X)[:, None] - self.centroids_) ** 2).sum(axis=2) / 2, axis=1)


class RecordingRegressor(RegressorMixin, BaseEstimator):
    """Records the arguments of `fit`. The first column of X holds the row index."""

    def fit(self, X, y, sample_weight=None, note=None):
        self.row_indices_, self.weights_, self.note_ = np.asarray(X)[:, 0].astype(int), sample_weight, note
        return self

    def predict(self, X):
        return np.zeros(len(X))


def make_indexed_data(n):
    return np.arange(n, dtype=float)[:, None], np.random.default_rng(0).normal(size=n)


def make_mixed_frame(n, seed=0):
    """Every dtype that a booster must support, with nulls, and a target that depends on the text."""
    rng = np.random.default_rng(seed)
    city, size = rng.choice(["Oslo", "Rome", "Lima"], n), rng.normal(size=n)
    day = pl.Series(rng.integers(19_000, 20_000, n)).cast(pl.Date)
    frame = pl.DataFrame(
        {
            "size [m²]": size,
            "city": city,
            "kind": pl.Series(rng.choice(["flat", "house"], n)).cast(pl.Categorical),
            "grade": pl.Series(rng.choice(["low", "high"], n)).cast(pl.Enum(["low", "high"])),
            "new": rng.random(n) < 0.5,
            "rooms": rng.integers(1, 6, n),
            "day": day,
            "moment": day.cast(pl.Datetime("ms")).dt.replace_time_zone("UTC"),
            "clock": pl.Series(rng.integers(0, 86_000, n) * 10**9).cast(pl.Time),
            "age": pl.Series(rng.integers(0, 10**9, n)).cast(pl.Duration("ms")),
        }
    )
    frame = frame.select(pl.when(pl.Series(rng.random(n) > 0.05)).then(column) for column in frame)
    return frame, size + 10 * (city == "Rome") + rng.normal(size=n)
