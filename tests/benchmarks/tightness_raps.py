"""Coverage of the standard scores, and the size of RAPS sets compared with MAPIE's, on the same model and rows."""

from functools import partial

from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator

from tests.benchmarks.harness import print_table
from tests.benchmarks.tightness_data import parse_arguments, run_setting
from tests.benchmarks.tightness_set_peers import SPLIT_PEERS, PrecomputedClassifier, fit_and_hold_out
from tests.benchmarks.tightness_sets import aggregate_splits, fit_conformalize, load_encoded_split

SCORES = ["lac", "margin", "aps", "raps", "saps", "top_k"]


def compare_settings(options, name):
    results, labels = [], []
    for seed in range(options.splits):
        X, y, X_test, y_test = load_encoded_split(options.data, name, seed, None)
        model = PrecomputedClassifier() if name.endswith("softmax") else RandomForestClassifier(50, random_state=seed)
        model, X_calibration, y_calibration = held_out = fit_and_hold_out(model, X, y, seed)
        inputs = FrozenEstimator(model), X_calibration, y_calibration, seed, X_test
        outcomes = {
            score: run_setting(None, (), partial(fit_conformalize, nonconformity=score), *inputs) for score in SCORES
        }
        results.append(
            outcomes | {"MAPIE": run_setting(None, (), SPLIT_PEERS["MAPIE RAPS"], held_out, y, seed, X_test)}
        )
        labels.append(y_test)
    outcomes = aggregate_splits(results, labels)
    standard_error = (0.09 * (1 / len(y_calibration) + 1 / len(y_test)) / options.splits) ** 0.5
    metrics = [
        *(outcomes[score].coverage for score in SCORES),
        standard_error,
        outcomes["raps"].size,
        outcomes["MAPIE"].size,
    ]
    return name, *(f"{metric:.3f}" for metric in metrics)


if __name__ == "__main__":
    options = parse_arguments(__doc__, ["letter", "cifar10_softmax", "cifar100_softmax"], splits=10)
    header = ["data", *SCORES, "standard error", "RAPS size", "MAPIE's RAPS size"]
    print_table(header, (compare_settings(options, name) for name in options.sets))
