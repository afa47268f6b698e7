"""Median final log10 values on binary Markov chains, beside those of Vovk, Nouretdinov and Gammerman (2022).

python -m tests.benchmarks.monitor_markov
"""

import numpy as np

from tests.benchmarks.harness import print_table
from tests.martingales.test_markov import PUBLISHED, compute_final_values


def generate_table_rows():
    for (n, a, b), published in PUBLISHED.items():
        medians = np.median([compute_final_values(n, a, b, seed) for seed in range(100)], axis=0)
        yield (
            f"{n:,}",
            f"{a}, {b}",
            *(f"{ours:.4g} ({theirs})" for ours, theirs in zip(medians, published, strict=True)),
        )


if __name__ == "__main__":
    print_table(["rows", "a, b", "upper", "lower", "Bayes-Kelly", "simplified"], generate_table_rows())
