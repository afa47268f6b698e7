import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformalize.martingales import (
    BayesKelly,
    LowerBenchmark,
    RProcess,
    SimplifiedBayesKelly,
    UpperBenchmark,
    bayes_kelly_mixture,
    semi_online_p_values,
)

PROBABILITIES = st.floats(0.05, 0.95)
BITS = st.lists(st.integers(0, 1), min_size=1, max_size=7)


def compute_likelihood(bits, a, b):
    transition_matrix = [[1 - a, a], [1 - b, b]]
    probabilities = [transition_matrix[last][bit] for last, bit in itertools.pairwise(bits)]
    return 0.5 * np.prod(probabilities, axis=0)


def compute_density(p_values, a, b):
    """The joint density of the p-values under Markov(a, b), summed over every sequence."""
    total = 0.0
    for bits in itertools.product([0, 1], repeat=len(p_values)):
        weight = compute_likelihood(bits, a, b)
        for n, (p, bit, ones) in enumerate(zip(p_values, bits, itertools.accumulate(bits), strict=True), 1):
            weight *= (p <= ones / n) * n / ones if bit else (p >= ones / n) * n / (n - ones)
        total += weight
    return total


@given(BITS, PROBABILITIES, PROBABILITIES)
def test_bayes_kelly_any_bits_equals_p_value_density(bits, a, b):
    p_values = semi_online_p_values(bits, 0)
    assert 10 ** BayesKelly(a, b).update(p_values)[-1] == pytest.approx(compute_density(p_values, a, b))


def test_mixture_small_grid_equals_mean():
    p_values = semi_online_p_values([0, 0, 1, 1, 1, 0], 0)
    expected = np.mean([compute_density(p_values, a, b) for a in (0.2, 0.7) for b in (0.2, 0.7)])
    assert 10 ** bayes_kelly_mixture([0.2, 0.7]).update(p_values)[-1] == pytest.approx(expected)


@given(BITS, PROBABILITIES, PROBABILITIES, st.integers(0, 7))
def test_benchmarks_any_bits_equal_likelihood_ratios(bits, a, b, split_index):
    def compute_bernoulli_likelihood(probability):
        return probability ** sum(bits) * (1 - probability) ** (len(bits) - sum(bits))

    jeffreys = np.sin(np.pi * (np.arange(8) + 0.5) / 16) ** 2  # Chebyshev nodes: exact for these polynomials
    for process, expected in [
        (UpperBenchmark(a, b), compute_likelihood(bits, a, b) / compute_bernoulli_likelihood(a / (a + 1 - b))),
        (LowerBenchmark(a, b), compute_likelihood(bits, a, b) / compute_bernoulli_likelihood(np.mean(bits))),
        (
            RProcess(),
            np.mean(compute_likelihood(bits, *np.meshgrid(jeffreys, jeffreys)))
            / compute_bernoulli_likelihood(np.mean(bits)),
        ),
    ]:
        process.update(bits[:split_index])
        process.update(bits[split_index:])
        assert 10**process.log10_value == pytest.approx(expected)


def compute_final_values(n, a, b, seed):
    """log10 of the upper and lower benchmarks and of both martingales, on a chain with a + b = 1."""
    rng = np.random.default_rng(seed)
    bits = (rng.integers(2) + np.cumsum(rng.random(n) < a)) % 2
    p_values = semi_online_p_values(bits, seed)
    benchmarks = [process_class(a, b).update(bits)[-1] for process_class in (UpperBenchmark, LowerBenchmark)]
    return benchmarks + [
        process_class(a, b).update(p_values)[-1] for process_class in (BayesKelly, SimplifiedBayesKelly)
    ]


PUBLISHED = {
    (1_000, 0.4, 0.6): [8.67, 8.32, 8.21, 6.91],
    (1_000, 0.1, 0.9): [159.6, 157.6, 156.2, 85.6],
    (10_000, 0.4, 0.6): [87.5, 87.4, 86.4, 81.2],
    (10_000, 0.1, 0.9): [1599, 1598, 1596, 1312],
}


@pytest.mark.parametrize(("n", "a", "b"), PUBLISHED)
def test_final_values_markov_chains_match_published_medians(n, a, b):
    run_count = 150 if n == 1_000 else 11
    runs = np.array([compute_final_values(n, a, b, seed) for seed in range(run_count)])
    standard_error = 1.25 * runs.std(axis=0) / np.sqrt(run_count)
    assert (np.abs(np.median(runs, axis=0) - PUBLISHED[n, a, b]) < 3.5 * standard_error).all()


def test_markov_invalid_input_raises():
    with pytest.raises(ValueError, match="must be 0 or 1"):
        RProcess().update([0, 0.5])
    with pytest.raises(ValueError, match="b must be"):
        BayesKelly(0.5, 1)
