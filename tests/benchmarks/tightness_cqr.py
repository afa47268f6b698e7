"""CQR with a random forest on community, in the units of Romano, Patterson and Candès (2019): y / mean(|y|)."""

from functools import partial

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import RandomForestRegressor

from conformalize import conformal_model
from tests.benchmarks.harness import print_table
from tests.benchmarks.tightness_data import load_dataset, parse_arguments, split_dataset

make_forest = partial(RandomForestRegressor, 50, max_features="sqrt", random_state=0)


class QuantileForest(RegressorMixin, BaseEstimator):
    """The paper's model class (Meinshausen 2006): a quantile of the targets that share a row's leaves."""

    def __init__(self, quantile):
        self.quantile = quantile

    def fit(self, X, y):
        self.forest_ = make_forest(min_samples_leaf=3).fit(X, y)
        self.leaves_, self.y_ = self.forest_.apply(X), y
        return self

    def predict(self, X):
        same_leaf = self.forest_.apply(X)[:, None, :] == self.leaves_
        weights = (same_leaf / same_leaf.sum(axis=1, keepdims=True)).sum(axis=2)
        targets = np.broadcast_to(self.y_, weights.shape)
        return np.quantile(targets, self.quantile, axis=1, weights=weights, method="inverted_cdf")


SETTINGS = {
    "`cqr`": {"method": "cqr"},
    "`cqr`, quantile forests at 0.05 and 0.95": {"quantile_models": (QuantileForest(0.05), QuantileForest(0.95))},
    "`cqr`, quantile forests at 0.1 and 0.85": {"quantile_models": (QuantileForest(0.1), QuantileForest(0.85))},
    "`inductive`": {},
    "`auto`": {"method": "auto"},
}


def measure_setting(options, setting_name):
    lengths, coverages = [], []
    for seed in range(options.splits):
        X, y, X_test, y_test = split_dataset(*load_dataset(options.data, "community"), seed)
        model = conformal_model(make_forest(), random_state=seed, **SETTINGS[setting_name]).fit(X, y)
        lower, upper = model.predict_interval(X_test).T
        lengths.append(np.mean(upper - lower) / np.abs(y).mean())
        coverages.append(np.mean((lower <= y_test) & (y_test <= upper)))
    return (
        setting_name,
        f"{np.mean(lengths):.2f}",
        f"{min(lengths):.2f} to {max(lengths):.2f}",
        f"{np.mean(coverages):.3f}",
    )


if __name__ == "__main__":
    options = parse_arguments(__doc__, ["community"], splits=20)
    print_table(
        ["method", "length", "over the splits", "coverage"],
        (measure_setting(options, setting_name) for setting_name in SETTINGS),
    )
