"""Coverage and interval score on drifting data, compared with the inductive method and MAPIE's time-series settings.

python -m tests.benchmarks.online_quality DATA_DIRECTORY

LightGBM is fitted on the first half of the rows. Each later row is predicted before its label is revealed.
"""

import warnings

import numpy as np
import polars as pl
from lightgbm import LGBMClassifier, LGBMRegressor
from mapie.conformity_scores import AbsoluteConformityScore, GammaConformityScore
from mapie.regression import TimeSeriesRegressor
from mapie.subsample import BlockBootstrap
from sklearn.base import BaseEstimator, RegressorMixin

from conformalize import conformal_model
from tests.benchmarks.harness import parse_data_directory, print_table

COVERAGE = 0.9
BOOSTER_PARAMS = {"verbose": -1, "n_jobs": 1, "random_state": 0}
LIBRARY_SETTINGS = [
    ("inductive", None),
    ("inductive", "auto"),
    ("enbpi", None),
    *((method, score) for method in ("aci", "pid") for score in (None, "normalized", "auto")),
]
MAPIE_SCORES = {
    "signed": lambda: AbsoluteConformityScore(sym=False),
    "absolute": lambda: AbsoluteConformityScore(sym=True),
    "gamma": GammaConformityScore,
}
# Method, resampling, score, and ACI's step size.
MAPIE_SETTINGS = [
    *(("aci", "split", score, step_size) for score in MAPIE_SCORES for step_size in (0.005, 0.05)),
    *(("enbpi", "bootstrap", score, 0) for score in MAPIE_SCORES),
    *(("aci", "bootstrap", score, 0.01) for score in ("signed", "gamma")),
]


def load_dataset(data_directory, name):
    """X, y and the number of rows to fit on. Dates only order the rows."""
    frame = pl.read_parquet(data_directory / f"{name}.parquet")
    frame = frame.sort("date", maintain_order=True) if "date" in frame else frame
    table = frame.drop(pl.selectors.temporal()).to_numpy().astype(float)
    return table[:, :-1], table[:, -1], len(table) // 2


def compute_metrics(lower, upper, y):
    """Coverage, mean width and interval score."""
    distance_outside = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    return (
        np.mean(distance_outside == 0),
        np.mean(upper - lower),
        np.mean(upper - lower + 2 / (1 - COVERAGE) * distance_outside),
    )


def run_backtest(model, method, X, y, train_count, **params):
    model = conformal_model(model, method, coverage=COVERAGE, random_state=0, **params).fit(
        X[:train_count], y[:train_count]
    )
    return (
        model.predict_frame(X[train_count:])
        if method == "inductive"
        else model.backtest(X[train_count:], y[train_count:])
    )


class CachedRegressor(RegressorMixin, BaseEstimator):
    """LightGBM on row indices. It caches all predictions at fit, which saves a million calls in MAPIE's loop."""

    def __init__(self, features):
        self.features = features

    def fit(self, row_indices, y):
        self.predictions_ = (
            LGBMRegressor(**BOOSTER_PARAMS).fit(self.features[row_indices[:, 0].astype(int)], y).predict(self.features)
        )
        self.n_features_in_ = 1
        return self

    def predict(self, row_indices):
        return self.predictions_[row_indices[:, 0].astype(int)]


def run_mapie_loop(mapie, X, y, step_size):
    """Predict each row with MAPIE, then update it with the row's label."""
    bounds, options = np.empty((len(y), 2)), {"ensemble": True, "confidence_level": COVERAGE}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for index in range(len(y)):
            row = slice(index, index + 1)
            bounds[index] = mapie.predict(X[row], allow_infinite_bounds=True, **options)[1].ravel()
            if step_size:
                mapie.adapt_conformal_inference(X[row], y[row], gamma=step_size, **options)
            mapie.update(X[row], y[row], ensemble=True)
    return bounds


def predict_mapie_bounds(X, y, train_count, method, resampling, score, step_size):
    """None if MAPIE rejects the setting, as it does for the gamma score where a prediction is not positive."""
    row_indices = np.arange(len(y), dtype=float)[:, None]
    if resampling == "split":
        calibration_start = train_count * 3 // 4
        model, cv = CachedRegressor(X).fit(row_indices[:calibration_start], y[:calibration_start]), "prefit"
    else:
        calibration_start = 0
        model, cv = CachedRegressor(X), BlockBootstrap(n_resamplings=30, length=24, overlapping=False, random_state=0)
    mapie = TimeSeriesRegressor(model, method=method, cv=cv, conformity_score=MAPIE_SCORES[score]())
    try:
        return run_mapie_loop(
            mapie.fit(row_indices[calibration_start:train_count], y[calibration_start:train_count]),
            row_indices[train_count:],
            y[train_count:],
            step_size,
        )
    except ValueError as error:
        print(f"MAPIE rejects {method}, {resampling}, {score}: {error}")
        return None


def measure_intervals(name, X, y, train_count):
    results = {}
    for method, resampling, score, step_size in MAPIE_SETTINGS:
        if (bounds := predict_mapie_bounds(X, y, train_count, method, resampling, score, step_size)) is not None:
            # In MAPIE's favour: one infinite bound would make its score infinite.
            bounds = np.where(np.isinf(bounds), np.clip(bounds, y.min(), y.max()), bounds)
            results[f"MAPIE {method}, {resampling}, {score}" + f", step {step_size}" * bool(step_size)] = (
                compute_metrics(*bounds.T, y[train_count:])
            )
    best_peer_score = min(metrics[2] for metrics in results.values())
    for method, score in LIBRARY_SETTINGS:
        frame = run_backtest(LGBMRegressor(**BOOSTER_PARAMS), method, X, y, train_count, nonconformity=score)
        results[f"{method}, {score or 'default'}"] = compute_metrics(
            *frame.select("lower", "upper").to_numpy().T, y[train_count:]
        )
    for label, (coverage, width, score) in results.items():
        yield name, label, f"{coverage:.3f}", f"{width:,.0f}", f"{score:,.0f}", f"{score / best_peer_score - 1:+.0%}"


def measure_sets(X, y, train_count):
    for method in ("inductive", "aci"):
        for allow_empty in (False, True):
            frame = run_backtest(
                LGBMClassifier(**BOOSTER_PARAMS), method, X, y.astype(int), train_count, allow_empty=allow_empty
            )
            sets = frame["prediction_set"].to_list()
            covered = np.array([label in labels for label, labels in zip(y[train_count:], sets, strict=True)])
            min_rolling_coverage = np.convolve(covered, np.ones(500) / 500, "valid").min()
            yield (
                method,
                allow_empty,
                f"{covered.mean():.3f}",
                f"{min_rolling_coverage:.3f}",
                f"{frame['set_size'].mean():.2f}",
            )


def main():
    data_directory = parse_data_directory(__doc__)
    for name in ("bike_hourly", "house_sales"):
        header = ["data", "method", "coverage", "mean width", "interval score", "against MAPIE's best"]
        print_table(header, list(measure_intervals(name, *load_dataset(data_directory, name))))
    header = ["elec2", "allow_empty", "coverage", "worst 500 rows", "mean set size"]
    print_table(header, measure_sets(*load_dataset(data_directory, "elec2")))


if __name__ == "__main__":
    main()
