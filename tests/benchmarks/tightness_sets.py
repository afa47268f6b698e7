"""Sizes of `method="auto"`'s prediction sets compared with the peers', at equal coverage."""

from functools import cache, partial

import numpy as np
from lightgbm import LGBMClassifier
from scipy.stats import gmean
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import conformalize
from tests.benchmarks.harness import print_table
from tests.benchmarks.tightness_data import COVERAGE, load_dataset, parse_arguments, run_setting, split_dataset
from tests.benchmarks.tightness_set_peers import (
    LEVELS,
    SPLIT_PEERS,
    PrecomputedClassifier,
    fit_and_hold_out,
    fit_mapie_cross,
)

DATASETS = ["adult", "ecoli", "elec2", "letter", "usps", "cifar10_softmax", "cifar100_softmax"]
MIN_STRATUM_SIZE = 50  # test rows over all splits


def make_models(name):
    if name.endswith("softmax"):
        return {"network": PrecomputedClassifier()}
    return {
        # With all 255 bins, one fit on usps takes ten seconds.
        "LightGBM": LGBMClassifier(max_bin=15 if name == "usps" else 255, verbose=-1, n_jobs=1, random_state=0),
        "forest": RandomForestClassifier(50, random_state=0),
        "logistic": LogisticRegression(max_iter=300),
    }


def load_encoded_split(data_directory, name, seed, max_row_count):
    X, y = load_dataset(data_directory, name)
    is_network = name.endswith("softmax")
    return split_dataset(
        X, np.unique(y, return_inverse=True)[1], seed, len(y) if is_network else max_row_count, not is_network
    )


def fit_conformalize(model, X, y, seed, **options):
    fitted = conformalize.conformal_model(model, allow_empty=True, random_state=seed, **options).fit(X, y)

    def predict(X_test):
        sets = np.zeros((len(X_test), fitted.classes_.max() + 1, len(LEVELS)), bool)
        sets[:, fitted.classes_] = fitted.predict_set(X_test, LEVELS)
        return sets

    return predict


def fit_if_supported(setting, *inputs):
    """MAPIE rejects classes with very few rows, and levels that few calibration rows cannot reach."""
    try:
        return setting(*inputs)
    except ValueError:
        return None


def predict_peer_sets(options, name, model_name, model, seed, data, settings=SPLIT_PEERS):
    X, y, X_test, _ = data
    held_out = cache(lambda: fit_and_hold_out(clone(model), X, y, seed))
    return {
        peer: run_setting(
            options.cache,
            (name, model_name, seed, peer),
            lambda setting=setting: fit_if_supported(setting, held_out(), y, seed),
            X_test,
        )
        for peer, setting in settings.items()
    }


class SettingMetrics:
    """One setting's sets over all splits."""

    def __init__(self, results, labels):
        self.labels = np.concatenate(labels)
        self.sizes = np.concatenate([sets.sum(axis=1) for sets, *_ in results])
        self.covered = np.concatenate(
            [
                (sets & (y[:, None] == np.arange(sets.shape[1]))[..., None]).any(axis=1)
                for (sets, *_), y in zip(results, labels, strict=True)
            ]
        )
        self.level_index = LEVELS.index(COVERAGE)
        self.coverage = self.covered[:, self.level_index].mean()
        # The mean size at the level where the measured coverage is the target, so undercoverage gives no advantage.
        self.size = np.interp(COVERAGE, self.covered.mean(axis=0), self.sizes.mean(axis=0), left=np.inf, right=np.inf)

    def compute_min_coverage(self, strata):
        names, counts = np.unique(strata[strata >= 0], return_counts=True)
        return min(self.covered[strata == name, self.level_index].mean() for name in names[counts >= MIN_STRATUM_SIZE])

    def compute_min_class_coverage(self):
        return self.compute_min_coverage(self.labels)

    def compute_min_size_coverage(self):
        """Among sets of 1, 2-3, 4-10 and more labels. An empty set never covers, and is filled by default."""
        return self.compute_min_coverage(np.digitize(self.sizes[:, self.level_index], [1, 2, 4, 11]) - 1)


def aggregate_splits(results_by_split, labels):
    by_setting = {name: [results[name] for results in results_by_split] for name in results_by_split[0]}
    return {name: SettingMetrics(results, labels) for name, results in by_setting.items() if all(results)}


def compare_settings(options, name, model_name, model):
    results, labels = [], []
    for seed in range(options.splits):
        X, y, X_test, y_test = data = load_encoded_split(options.data, name, seed, 4000)
        outcomes = predict_peer_sets(options, name, model_name, model, seed, data)
        for setting_name, setting in [
            ("MAPIE cross-LAC", partial(fit_if_supported, fit_mapie_cross)),
            ("auto", partial(fit_conformalize, method="auto")),
        ]:
            outcomes[setting_name] = run_setting(
                options.cache, (name, model_name, seed, setting_name), setting, clone(model), X, y, seed, X_test
            )
        results.append(outcomes)
        labels.append(y_test)
    peers = aggregate_splits(results, labels)
    auto, best = peers.pop("auto"), min(peers, key=lambda peer: peers[peer].size)
    min_coverages = [
        f"{compute_metric(auto):.3f} / {compute_metric(peers[best]):.3f}"
        for compute_metric in (SettingMetrics.compute_min_class_coverage, SettingMetrics.compute_min_size_coverage)
    ]
    return (
        name,
        model_name,
        best,
        *(f"{metric:.3f}" for metric in (auto.coverage, auto.size, auto.size / peers[best].size)),
        *min_coverages,
    )


def main():
    options = parse_arguments(__doc__, DATASETS)
    rows = [compare_settings(options, name, *model) for name in options.sets for model in make_models(name).items()]
    header = ["data", "model", "best peer", "coverage", "size", "size / peer's", "worst class", "worst set size"]
    print_table(header, rows)
    print(f"\nSize over the best peer's, geometric mean: {gmean([float(row[5]) for row in rows]):.3f}")


if __name__ == "__main__":
    main()
