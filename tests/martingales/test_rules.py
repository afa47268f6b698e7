import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformalize.martingales import Cusum, ShiryaevRoberts, SimpleJumper
from tests.binomial import assert_rate


@pytest.mark.parametrize(("rule_class", "combine"), [(Cusum, np.max), (ShiryaevRoberts, np.sum)])
@given(path=st.lists(st.floats(-20, 20), max_size=15), split_index=st.integers(0, 15))
def test_update_any_path_equals_definition(rule_class, combine, path, split_index):
    capital = 10 ** np.r_[0, path]
    expected = np.log10([combine(capital[n] / capital[:n]) for n in range(1, len(capital))])
    rule = rule_class()
    np.testing.assert_allclose(
        np.r_[rule.update(path[:split_index]), rule.update(path[split_index:])], expected, atol=1e-10
    )


def test_update_beyond_float_range_is_exact():
    assert ShiryaevRoberts().update([-5_000, 5_000, -np.inf, -np.inf]).tolist() == [-5_000, 10_000, -np.inf, -np.inf]
    with pytest.raises(ValueError, match="row 1"):
        Cusum().update([0, np.nan])


def test_shiryaev_roberts_uniform_p_values_run_length_is_near_threshold():
    paths = [SimpleJumper().update(p) for p in np.random.default_rng(0).random((500, 1_000))]
    run_lengths = np.array([np.argmax(np.r_[ShiryaevRoberts().update(path), np.inf] >= 2) + 1 for path in paths])
    assert 100 - 3.5 * run_lengths.std() / np.sqrt(500) < run_lengths.mean() < 150
    assert_rate(np.sum(run_lengths <= 50), 500, 0.02, 0.5)
