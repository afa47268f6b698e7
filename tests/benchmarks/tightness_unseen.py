"""The interval benchmark on small and simulated datasets that were not used to design `auto`."""

import numpy as np
from sklearn import datasets

from tests.benchmarks.tightness import print_report
from tests.benchmarks.tightness_data import parse_arguments

ROW_COUNT = 667  # of which 500 are for training


def simulate_dataset(row_count, column_count, compute_target):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(row_count, column_count))
    return X, compute_target(X, rng.normal(size=row_count), rng)


DATASETS = {
    "digits": datasets.load_digits(return_X_y=True),  # the digit as a number
    "friedman3": datasets.make_friedman3(ROW_COUNT, noise=0.1, random_state=1),
    "weak_linear": simulate_dataset(ROW_COUNT, 12, lambda X, noise, rng: X.sum(axis=1) / 4 + noise),
    "sparse_linear": simulate_dataset(ROW_COUNT, 100, lambda X, noise, rng: X[:, :5].sum(axis=1) + noise),
    "outliers": simulate_dataset(
        ROW_COUNT, 4, lambda X, noise, rng: X[:, 0] + noise * np.where(rng.random(ROW_COUNT) < 0.03, 15, 1)
    ),
    "skewed_noise": simulate_dataset(
        ROW_COUNT, 6, lambda X, noise, rng: np.abs(X[:, 0]) + X[:, 1] + np.exp(0.7 * noise)
    ),
    "two_modes": simulate_dataset(
        1333, 5, lambda X, noise, rng: np.sign(X[:, 0] + noise) * 2 + rng.normal(X[:, 1], 0.5)
    ),
    "capped": simulate_dataset(2000, 8, lambda X, noise, rng: (X[:, 0] * X[:, 1] + X[:, 2] + noise / 2).clip(None, 1)),
}

if __name__ == "__main__":
    print_report(parse_arguments(__doc__, list(DATASETS), needs_data=False), DATASETS.get)
