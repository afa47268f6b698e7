"""Each method's overhead over the fits and predictions that it requires, and the speed-up from a second core."""

from functools import partial

import numpy as np
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import KFold

from conformalize import conformal_model
from tests.benchmarks.comparison import Comparison
from tests.benchmarks.peer_speed import LIGHTGBM, generate_regression


def compare_with_unwrapped(method, estimators, splits, X, y, X_test):
    def run():
        conformal_model(estimators[0], method).fit(X, y).predict_frame(X_test)

    def run_unwrapped():
        for estimator in estimators:
            for train_indices, held_out_indices in splits:
                fitted = clone(estimator).fit(X[train_indices], y[train_indices])
                for X_batch in (X[held_out_indices], X_test):
                    getattr(fitted, "predict_proba", fitted.predict)(X_batch)

    name = f"{method}, {type(estimators[0]).__name__}, fit and predict 20,000 rows each"
    return Comparison(name, lambda: run, "bare model", lambda: run_unwrapped, "0.91x", repeats=10, budget=15)


def compare_job_counts():
    def prepare(n_jobs):
        model = conformal_model(RandomForestRegressor(10, max_depth=8), "cv+")
        model.fit(*generate_regression(5000)).set_params(n_jobs=n_jobs)
        return partial(model.predict_interval, generate_regression(500_000, 1)[0])

    name = "cv+ prediction with a forest and n_jobs=2, 500,000 rows"
    return Comparison(name, partial(prepare, 2), "n_jobs=1", partial(prepare, 1), "up to 2x")


def generate_comparisons():
    (X, y), X_test = generate_regression(20_000), generate_regression(20_000, 1)[0]
    labels, classifier, all_indices = np.digitize(y, [-2, 0, 2]), LGBMClassifier(verbose=-1), np.arange(len(X))
    quantile_models = [clone(LIGHTGBM).set_params(objective="quantile", alpha=alpha) for alpha in (0.05, 0.95)]
    single_split, folds = [np.split(all_indices, [15_000])], list(KFold(5).split(X))
    bootstrap_indices = np.random.default_rng(0).integers(len(X), size=(30, len(X)))
    resamples = [(indices, np.setdiff1d(all_indices, indices)) for indices in bootstrap_indices]
    for method, estimators, target, splits in (
        ("inductive", [LIGHTGBM], y, single_split),
        ("pid", [LIGHTGBM], y, single_split),
        ("cqr", [LIGHTGBM, *quantile_models], y, single_split),
        ("cv+", [LIGHTGBM], y, folds),
        ("cv_minmax", [LIGHTGBM], y, folds),
        ("auto", [LIGHTGBM], y, folds),
        ("jackknife+ab", [LIGHTGBM], y, resamples),
        ("enbpi", [LIGHTGBM], y, resamples),
        ("raps", [classifier], labels, single_split),
        ("cv+", [classifier], labels, folds),
    ):
        yield compare_with_unwrapped(method, estimators, splits, X, target, X_test)
    yield compare_job_counts()


def measure_rows():
    return (comparison.measure() for comparison in generate_comparisons())
