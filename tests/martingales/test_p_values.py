import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

from conformalize.data.seeds import derive_seed
from conformalize.kernels.hashing import generate_uniform
from conformalize.kernels.online_ranks import quantize_floats
from conformalize.martingales import semi_online_p_values
from tests.binomial import assert_rate

SCORES = st.lists(st.sampled_from([-np.inf, -1.0, -0.0, 0.0, 2.0, np.inf]) | st.floats(allow_nan=False), max_size=40)


@given(SCORES, st.integers(0, 40))
def test_p_values_with_or_without_history_equal_definition(scores, split_index):
    expected = [
        (sum(s > score for s in scores[:n]) + generate_uniform(derive_seed(7), n) * (scores[:n].count(score) + 1))
        / (n + 1)
        for n, score in enumerate(scores)
    ]
    assert semi_online_p_values(scores, 7).tolist() == expected
    assert (
        semi_online_p_values(scores[split_index:], 7, history=scores[:split_index]).tolist() == expected[split_index:]
    )


@pytest.mark.parametrize("value_count", [1, 2, 10**9])
def test_p_values_any_ties_are_independent_and_uniform(value_count):
    p = semi_online_p_values(np.random.default_rng(0).integers(value_count, size=20_000), random_state=1)
    assert kstest(p, "uniform").pvalue > 1e-3
    assert_rate(np.sum((p[::2] < 0.3) & (p[1::2] < 0.3)), 10_000, 0.09)


def test_p_values_any_container_are_equal():
    scores = [3, 1, 4, 1, 5]
    for container in pl.Series(scores), pd.Series(scores, index=[9, 7, 5, 3, 1]), np.float32(scores)[:, None]:
        np.testing.assert_array_equal(semi_online_p_values(container, 0), semi_online_p_values(scores, 0))


def test_p_values_random_state_controls_variates():
    assert semi_online_p_values([1.0]) != semi_online_p_values([1.0])
    for generator in np.random.default_rng, np.random.RandomState:
        assert semi_online_p_values([1.0], generator(3)) == semi_online_p_values([1.0], generator(3))


@pytest.mark.parametrize(
    ("scores", "message"),
    [([1, np.nan], "first nan in row 1"), ([1, None], "row 1"), (["a"], "numbers"), (np.eye(2), "one-dimensional")],
)
def test_p_values_invalid_scores_raise(scores, message):
    with pytest.raises(ValueError, match=message):
        semi_online_p_values(scores)


@given(SCORES)
def test_quantize_floats_sorted_input_preserves_order(scores):
    assert (np.diff(quantize_floats(np.sort(scores)).astype(int)) >= 0).all()


@pytest.mark.parametrize("unit", [1e-30, -1e-9, 1.0, 1e9, -1e30])
def test_quantize_floats_any_scale_resolves_one_percent(unit):
    assert len(set(quantize_floats(unit * 1.01 ** np.arange(200)))) == 200
    assert len(set(quantize_floats(np.array([0.0, -0.0])))) == 1
