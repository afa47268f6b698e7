"""Risk control against MAPIE: the rows flagged, the rows accepted and the labels selected. With --speed, the time.

Run: python -m tests.benchmarks.decision_quality DATA_DIRECTORY [--speed]
"""

import argparse
import warnings
from pathlib import Path

import lightgbm as lgb
import numpy as np
import polars as pl
from mapie.risk_control import BinaryClassificationController, MultiLabelClassificationController
from scipy.special import expit

from conformalize import conformal_model, from_function
from conformalize.rules.constraints import Constraint
from tests.benchmarks.harness import print_table, time_interleaved

SPLIT_COUNT = 20
CONFIDENCE = 0.9
FWER_METHODS = ("bonferroni_holm", "fixed_sequence")
ABSTENTION_ROWS = 4000


def predict_adult(directory, positive_fraction=None):
    """Out-of-sample probabilities and labels for half of the rows."""
    frame = pl.read_parquet(directory / "adult.parquet")
    X, labels = frame[:, :-1].to_pandas(), frame[:, -1].cast(pl.String)
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number").columns, "category"))
    y, generator = (labels == labels.max()).to_numpy().astype(int), np.random.default_rng(0)
    rows = generator.permutation(len(y))
    if positive_fraction is not None:
        positive_count = round((y == 0).sum() * positive_fraction / (1 - positive_fraction))
        kept = np.concatenate([rows[y[rows] == 0], rows[y[rows] == 1][:positive_count]])
        rows = generator.permutation(kept)
    train, test = np.array_split(rows, 2)
    model = lgb.LGBMClassifier(verbose=-1, n_jobs=1, random_state=0).fit(X.iloc[train], y[train])
    return model.predict_proba(X.iloc[test]), y[test]


def read_cifar100(directory):
    frame = pl.read_parquet(directory / "cifar100_softmax.parquet")
    return frame[:, :-1].to_numpy().astype(float), frame[:, -1].to_numpy()


def simulate_labels(row_count, label_count=50):
    """Calibrated probabilities of rare labels. Every row has a label, as MAPIE requires."""
    generator = np.random.default_rng(0)
    probabilities = expit(generator.normal(-9, 4.5, (2 * row_count, label_count)))
    y = generator.random(probabilities.shape) < probabilities
    rows = np.flatnonzero(y.any(axis=1))[:row_count]
    return probabilities[rows], y[rows]


def iter_splits(row_count, calibration_count=None):
    for seed in range(SPLIT_COUNT):
        yield np.split(np.random.default_rng(seed).permutation(row_count), [calibration_count or row_count // 2])


def make_model(class_count, constraints, confidence=None):
    frozen = from_function(np.asarray, range(class_count))
    return conformal_model(frozen, "risk_control", constraints=constraints, confidence=confidence)


def fit_mapie(scores, y, metric, bound, **params):
    """MAPIE's threshold on `scores`, or infinity if it finds none."""
    controller = BinaryClassificationController(np.asarray, metric, bound, CONFIDENCE, **params)
    threshold = controller.calibrate(np.column_stack([1 - scores, scores]), y.astype(int)).best_predict_param
    return np.inf if threshold is None else threshold


def measure_mapie(scores, y, metric, bound, calibration_count=None):
    """The mean fraction of test rows selected, by default and then with a grid of the scores' quantiles."""
    grid = np.unique(np.quantile(scores, np.linspace(0, 0.9, 91)))
    settings = [{}, *({"list_predict_params": grid, "fwer_method": name} for name in FWER_METHODS)]
    return [
        np.mean(
            [
                (scores[test] >= fit_mapie(scores[rows], y[rows], metric, bound, **params)).mean()
                for rows, test in iter_splits(len(y), calibration_count)
            ]
        )
        for params in settings
    ]


def measure_recall(directory):
    X, y = predict_adult(directory, positive_fraction=0.02)
    model, results = make_model(2, {"recall": 0.95}, CONFIDENCE), []
    for rows, test in iter_splits(len(y)):
        is_flagged = model.fit(X[rows], y[rows]).predict(X[test])
        results.append((is_flagged.mean(), is_flagged[y[test] == 1].mean()))
    default, *tuned = measure_mapie(X[:, 1], y, "recall", 0.95)
    return "rows flagged at recall 0.95; adult with 2% positives", *np.mean(results, axis=0), default, min(tuned)


def measure_acceptance(X, y):
    """The mean fraction of test rows accepted, and their error rate."""
    model, counts = make_model(X.shape[1], {"accepted_error": 0.02}), np.zeros(3)
    for rows, test in iter_splits(len(y), ABSTENTION_ROWS):
        counts[0] += len(test)
        try:
            model.fit(X[rows], y[rows])
        except ValueError:  # no threshold is certified, so no row is accepted
            continue
        is_accepted = model.predict_frame(X[test])["accepted"].to_numpy()
        counts[1:] += is_accepted.sum(), (X[test].argmax(axis=1) != y[test])[is_accepted].sum()
    return counts[1] / counts[0], counts[2] / counts[1]


def measure_abstention(name, X, y):
    default, *tuned = measure_mapie(X.max(axis=1), X.argmax(axis=1) == y, "precision", 0.98, ABSTENTION_ROWS)
    return f"rows accepted at 2% errors; {name}", *measure_acceptance(X, y), default, max(tuned)


def measure_oracle_ratio(name, X, y):
    """The oracle takes the lowest threshold at which all rows, test rows included, have at most 2% errors."""
    is_error = (X.argmax(axis=1) != y)[np.argsort(-X.max(axis=1) / X.sum(axis=1))]
    oracle = (np.flatnonzero(is_error.cumsum() <= 0.02 * np.arange(1, len(y) + 1)).max() + 1) / len(y)
    accepted, _ = measure_acceptance(X, y)
    return name, accepted, oracle, accepted / oracle


def fit_mapie_multilabel(X, y):
    return MultiLabelClassificationController(np.asarray, target_level=0.9).calibrate(X, y)


def measure_multilabel(scale):
    """With a small `scale` the exact threshold lies under the first step of MAPIE's grid."""
    X, y = simulate_labels(10_000)
    X *= scale
    sets = make_model(X.shape[1], {"recall": 0.9}).fit(X[:5000], y[:5000]).predict_set(X[5000:])
    recall = 1 - Constraint("recall", 0.9).compute_losses(y[5000:], sets).mean()
    mapie_sets = fit_mapie_multilabel(X[:5000], y[:5000]).predict(X[5000:])
    name = f"labels for each row at recall 0.9; 50 simulated labels, probabilities up to {scale:g}"
    return name, sets.sum() / 5000, recall, mapie_sets.sum() / 5000, ""


def time_calibration(model, calibrate_mapie, X, y):
    """`fit` also inspects the model and the columns of X, and `calibrate` does only what MAPIE does."""
    fit, calibrate, mapie = time_interleaved(
        lambda: model.fit(X, y), lambda: model.calibrate(X, y), lambda: calibrate_mapie(X, y)
    )
    return fit, calibrate, mapie, mapie / fit, mapie / calibrate


def iter_timings():
    generator = np.random.default_rng(0)
    scores = expit(generator.normal(-5, 1.5, 1_000_000))
    X, y = np.column_stack([1 - scores, scores]), (generator.random(len(scores)) < scores).astype(int)
    model = make_model(2, {"recall": 0.95}, CONFIDENCE)
    controller = BinaryClassificationController(np.asarray, "recall", 0.95, CONFIDENCE)
    yield "recall, 1,000,000 rows", *time_calibration(model, controller.calibrate, X, y)
    X, y = simulate_labels(20_000)
    model = make_model(X.shape[1], {"recall": 0.9})
    yield "multi-label recall, 20,000 rows of 50 labels", *time_calibration(model, fit_mapie_multilabel, X, y)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with adult.parquet and cifar100_softmax.parquet")
    parser.add_argument("--speed", action="store_true", help="measure only the time of calibration")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="mapie")
    if arguments.speed:
        print_table(["seconds", "fit", "calibrate", "MAPIE", "ratio of fit", "ratio of calibrate"], iter_timings())
        return
    datasets = {"adult": predict_adult(arguments.data), "cifar100_softmax": read_cifar100(arguments.data)}
    rows = [measure_recall(arguments.data), *(measure_abstention(name, *data) for name, data in datasets.items())]
    header = ["work", "conformalize", "its metric on test rows", "MAPIE, default", "MAPIE, best tuned"]
    print_table(header, [*rows, measure_multilabel(1), measure_multilabel(0.05)])
    ratios = (measure_oracle_ratio(name, *data) for name, data in datasets.items())
    print_table(["4,000 calibration rows", "accepted", "oracle", "ratio"], ratios)


if __name__ == "__main__":
    main()
