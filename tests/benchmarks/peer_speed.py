"""The conformal layer compared with MAPIE and crepes on the same workloads."""

import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
from crepes import WrapRegressor
from crepes.extras import DifficultyEstimator
from lightgbm import LGBMRegressor
from mapie.classification import CrossConformalClassifier, SplitConformalClassifier
from mapie.regression import CrossConformalRegressor, JackknifeAfterBootstrapRegressor
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold

from conformalize import conformal_model, from_function
from conformalize.scores import Normalized
from tests.benchmarks.comparison import Comparison
from tests.benchmarks.harness import time_interleaved

LIGHTGBM = LGBMRegressor(verbose=-1)


def generate_regression(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 10))
    return X, X @ np.linspace(-1, 1, 10) + (1 + np.abs(X[:, 0])) * rng.normal(size=row_count)


def generate_probabilities(row_count, class_count, seed=0):
    rng = np.random.default_rng(seed)
    probabilities = softmax(4 * rng.normal(size=(row_count, class_count)), axis=1)
    labels = (probabilities.cumsum(axis=1) < rng.random((row_count, 1))).sum(axis=1)
    return probabilities, np.minimum(labels, class_count - 1)


class IdentityClassifier(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_, self.n_features_in_ = np.arange(X.shape[1]), X.shape[1]
        return self

    def predict_proba(self, X):
        return X

    def predict(self, X):
        return X.argmax(axis=1)


class FirstColumnRegressor(RegressorMixin, BaseEstimator):
    """Predicts in constant time, so that only the conformal layer is timed."""

    def fit(self, X, y):
        self.n_features_in_ = X.shape[1]
        return self

    def predict(self, X):
        return X[:, 0]


def assert_same_bounds(bounds, mapie_result):
    np.testing.assert_allclose(bounds, mapie_result[1][..., 0])


def compare_cv_plus(model_name, estimator, target):
    (X, y), X_test = generate_regression(20_000), generate_regression(5000, 1)[0]
    cv = KFold(5, shuffle=True, random_state=0)
    return Comparison(
        f"CV+ prediction, 20,000 x 5,000, {model_name} (same bounds)",
        lambda: partial(conformal_model(estimator, "cv+", cv=cv).fit(X, y).predict_interval, X_test),
        "MAPIE",
        lambda: partial(CrossConformalRegressor(estimator, cv=cv).fit_conformalize(X, y).predict_interval, X_test),
        target,
        verify=assert_same_bounds,
    )


def compare_jackknife_plus():
    (X, y), X_test = generate_regression(2000), generate_regression(2000, 1)[0]

    def run():
        return conformal_model(Ridge(), "jackknife+").fit(X, y).predict_interval(X_test)

    def run_peer():
        return CrossConformalRegressor(Ridge(), cv=-1).fit_conformalize(X, y).predict_interval(X_test)

    name = "jackknife+, Ridge, fit and predict, 2,000 x 2,000 (same bounds)"
    return Comparison(name, lambda: run, "MAPIE", lambda: run_peer, "100x", verify=assert_same_bounds)


def compare_bootstrap():
    (X, y), X_test = generate_regression(5000), generate_regression(5000, 1)[0]
    return Comparison(
        "jackknife+ab prediction, 5,000 x 5,000, Ridge",
        lambda: partial(conformal_model(Ridge(), "jackknife+ab").fit(X, y).predict_interval, X_test),
        "MAPIE",
        lambda: partial(JackknifeAfterBootstrapRegressor(Ridge()).fit_conformalize(X, y).predict_interval, X_test),
        "10x",
    )


def compare_split_sets(score, class_count, row_count, target):
    X, y = generate_probabilities(row_count, class_count)
    X_test = generate_probabilities(row_count, class_count, 1)[0]
    classifier = IdentityClassifier().fit(X, y)

    def run():
        return conformal_model(FrozenEstimator(classifier), nonconformity=score).fit(X, y).predict_set(X_test)

    def run_peer():
        peer = SplitConformalClassifier(classifier, conformity_score=score).conformalize(X, y)
        return peer.predict_set(X_test, {"include_last_label": "randomized"} if score != "lac" else None)

    name = f"{score.upper()}, {class_count:,} classes, calibrate and predict {row_count:,} rows each"
    return Comparison(name, lambda: run, "MAPIE", lambda: run_peer, target, repeats=15)


def compare_cross_conformal_sets():
    (X, y), X_test = generate_probabilities(5000, 10), generate_probabilities(2000, 10, 1)[0]
    peer = CrossConformalClassifier(LogisticRegression(), cv=5)
    return Comparison(
        "cross-conformal sets, 5,000 x 2,000, 10 classes",
        lambda: partial(conformal_model(LogisticRegression(), "cv+").fit(X, y).predict_set, X_test),
        "MAPIE",
        lambda: partial(peer.fit_conformalize(X, y).predict_set, X_test, agg_scores="crossval"),
        "100x",
        repeats=50,
    )


def calibrate_crepes(estimator, X, y, **options):
    wrapper = WrapRegressor(estimator)
    wrapper.calibrate(X, y, **options)
    return wrapper


@dataclass(kw_only=True)
class InductiveComparison(Comparison):
    """The target is half of the peer's overhead over the unwrapped model."""

    run_unwrapped: partial

    def measure(self):
        functions = self.run_unwrapped, self.prepare_baseline(), self.prepare()
        unwrapped_seconds, *durations = time_interleaved(*functions, repeats=self.repeats)
        target_speedup = 2 * durations[0] / (unwrapped_seconds + durations[0])
        return self.name, self.baseline_name, *durations, f"{target_speedup:.2f}x ({self.target})"


def generate_crepes_comparisons():
    ridge, (X, y) = Ridge().fit(*generate_regression(2000, 2)), generate_regression(10_000)
    X_test, y_test = generate_regression(1_000_000, 1)
    X_subset, y_subset = X_test[:50_000], y_test[:50_000]
    model = conformal_model(FrozenEstimator(ridge)).fit(X, y)
    yield Comparison(
        "predictive distribution at y, 10,000 x 50,000",
        lambda: partial(model.predict_cdf, X_subset, y_subset),
        "crepes",
        lambda: partial(calibrate_crepes(ridge, X, y, cps=True).predict_cps, X_subset, y=y_subset),
        "50x",
    )
    for size, X_batch, repeats in (("1,000,000 rows", X_test, 15), ("1 row", X_test[:1], 2000)):
        yield InductiveComparison(
            f"inductive, Ridge, {size}",
            partial(partial, model.predict_interval, X_batch),
            "crepes",
            partial(partial, calibrate_crepes(ridge, X, y).predict_int, X_batch, confidence=0.9),
            "half its overhead",
            repeats=repeats,
            run_unwrapped=partial(ridge.predict, X_batch),
        )

    def run():
        return conformal_model(FrozenEstimator(ridge), nonconformity="normalized").fit(X, y).predict_interval(X_subset)

    def run_peer():
        difficulty = DifficultyEstimator().fit(X, residuals=y - ridge.predict(X))
        return calibrate_crepes(ridge, X, y, de=difficulty).predict_int(X_subset, confidence=0.9)

    yield Comparison("normalized, learned scale, 10,000 x 50,000", lambda: run, "crepes", lambda: run_peer, "10x")


def get_category(X):
    return X[:, 1].astype(int)


def get_scale(X):
    return X[:, 1]


def compare_layer(name, options, peer_options):
    rng = np.random.default_rng(0)
    X, X_test = (np.c_[rng.normal(size=size), rng.integers(1, 21, size)].copy("F") for size in (10_000, 1_000_000))
    y = X[:, 0] + X[:, 1] * rng.normal(size=len(X))
    regressor = FirstColumnRegressor().fit(X, y)
    return Comparison(
        f"{name}, the layer alone, 1,000,000 rows",
        lambda: partial(conformal_model(FrozenEstimator(regressor), **options).fit(X, y).predict_interval, X_test),
        "crepes",
        lambda: partial(calibrate_crepes(regressor, X, y, **peer_options).predict_int, X_test, confidence=0.9),
        "10x",
        repeats=30,
    )


def generate_comparisons():
    yield compare_cv_plus("Ridge", Ridge(), "300x")
    yield compare_cv_plus("LightGBM", LIGHTGBM, "30x")
    yield compare_jackknife_plus()
    yield compare_bootstrap()
    yield compare_split_sets("raps", 1000, 10_000, "10x")
    yield compare_split_sets("aps", 1000, 10_000, "10x")
    yield compare_split_sets("lac", 1000, 10_000, "4x")
    yield compare_split_sets("raps", 10, 200_000, "5x")
    yield compare_cross_conformal_sets()
    yield from generate_crepes_comparisons()
    yield compare_layer("Mondrian, 20 categories", {"mondrian": get_category}, {"mc": get_category})
    yield compare_layer(
        "normalized, given scale",
        {"nonconformity": Normalized(from_function(get_scale))},
        {"de": DifficultyEstimator().fit(f=get_scale)},
    )


def measure_rows():
    warnings.simplefilter("ignore")
    return (comparison.measure() for comparison in generate_comparisons())
