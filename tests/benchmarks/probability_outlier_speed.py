"""Venn-Abers against MAPIE, and outlier selection against nonconform. Needs both packages.

Each side calibrates on saved scores and predicts, so no model's time is included. The exit status is 1 if a value
differs from the peer's.
"""

import sys
import warnings

import numpy as np
from harness import print_table, time_interleaved
from mapie._venn_abers import VennAbers, predict_proba_prefitted_va
from nonconform import ConformalDetector, Split
from scipy.special import softmax
from sklearn.base import BaseEstimator

from conformalize import conformal_model, from_function

TOLERANCE = 1e-9


class SavedScores(BaseEstimator):
    """A detector for nonconform whose anomaly score is the first column."""

    def __init__(self, random_state=None):
        self.random_state = random_state

    def fit(self, X, y=None):
        return self

    def decision_function(self, X):
        return X[:, 0]


def make_probabilities(row_count, class_count, seed):
    """An overconfident model's probabilities, and labels."""
    generator = np.random.default_rng(seed)
    logits = generator.normal(size=(row_count, class_count))
    return softmax(2 * logits, axis=1), (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)


def compare_venn_abers(row_count, class_count):
    (X, y), X_test = make_probabilities(row_count, class_count, 0), make_probabilities(row_count, class_count, 1)[0]
    model, results = conformal_model(from_function(np.asarray, range(class_count)), "venn_abers"), {}

    def run_own():
        results["own"] = model.fit(X, y).predict_proba(X_test)

    def run_peer():
        if class_count == 2:
            peer = VennAbers()
            peer.fit(X, y)
            results["peer"], results["intervals"] = peer.predict_proba(X_test)
        else:
            results["peer"], intervals = predict_proba_prefitted_va(X, y, X_test, va_tpe="one_vs_all")
            results["intervals"] = intervals[1]

    own_seconds, peer_seconds = time_interleaved(run_own, run_peer)
    # Above every calibration score the upper end is 1 by definition, and MAPIE returns less.
    is_compared = np.all(X_test <= X.max(axis=0), axis=1)
    difference = max(
        np.abs(results["own"] - results["peer"])[is_compared].max(),
        np.abs(model.predict_proba_interval(X_test)[:, 1] - results["intervals"])[is_compared].max(),
    )
    timings = [own_seconds, peer_seconds, peer_seconds / own_seconds]
    return [row_count, class_count, *timings, int(is_compared.sum()), float(difference)]


def compare_selection(calibration_count, outlier_fraction, row_count=1_000_000):
    generator = np.random.default_rng(0)
    is_outlier = generator.random(row_count) < outlier_fraction
    X, X_test = (
        generator.normal(size=(calibration_count, 1)),
        (generator.normal(size=row_count) + 3 * is_outlier)[:, None],
    )
    detector, results = conformal_model(np.asarray, task="outlier_detection"), {}
    peer = ConformalDetector(SavedScores(), Split(), score_polarity="higher_is_anomalous")

    def run_own():
        results["own"] = detector.fit(X).select_outliers(X_test, fdr=0.1)

    def run_peer():
        peer.calibrate(X)
        results["peer"] = peer.select(X_test, alpha=0.1)

    own_seconds, peer_seconds = time_interleaved(run_own, run_peer)
    powers = [float(results[name][is_outlier].mean()) for name in ("own", "peer")]
    false_fraction = float(np.mean(~is_outlier[results["own"]]))
    difference_count = int(np.count_nonzero(results["own"] != results["peer"]))
    timings = [own_seconds, peer_seconds, peer_seconds / own_seconds]
    return [calibration_count, outlier_fraction, *timings, *powers, false_fraction, difference_count]


def main():
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="mapie")
    probability_rows = [compare_venn_abers(100_000, 2), compare_venn_abers(20_000, 5)]
    print_table(
        ["rows", "classes", "seconds", "MAPIE", "speedup", "rows compared", "largest difference"], probability_rows
    )
    selection_rows = [compare_selection(10_000, 0.05), compare_selection(100_000, 0.01)]
    header = ["calibration rows", "outliers", "seconds", "nonconform", "speedup", "power", "nonconform's power"]
    print_table([*header, "false discoveries", "rows that differ"], selection_rows)
    return any(row[-1] > TOLERANCE for row in probability_rows + selection_rows)


if __name__ == "__main__":
    sys.exit(main())
