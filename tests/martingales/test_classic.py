"""The compiled martingales against their definitions, implemented directly in log space."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from conformalize.martingales import (
    Bets,
    CompositeMartingale,
    EpsilonBets,
    PluginMartingale,
    SimpleJumper,
    SleeperDrifter,
    SleeperStayer,
    StepBets,
)

P_VALUES = st.lists(st.sampled_from([0.0, 0.1, 0.5, 1.0]) | st.floats(0, 1), min_size=1, max_size=12)
A, B = np.repeat(np.arange(1, 10) / 10, 9), np.tile(np.arange(1, 10) / 10, 9)


def compute_log_step_payoffs(p, a=A):
    return np.log(np.where(p <= a, B / a, (1 - B) / (1 - a)))


def compute_reference_jumper(p_values, rate):
    capital, path = np.full(5, 0.2), []
    for p in p_values:
        capital = capital * (1 + np.linspace(-1, 1, 5) * (p - 0.5))
        path.append(capital.sum())
        capital = (1 - rate) * capital + rate * capital.mean()
    return np.log10(path)


def compute_reference_stayer(p_values, rate):
    awake, sleeping, path = np.full(81, -np.inf), 0.0, []
    for p in p_values:
        awake = np.logaddexp(awake, sleeping + np.log(rate / 81)) + compute_log_step_payoffs(p)
        sleeping += np.log(1 - rate)
        path.append(np.logaddexp(np.logaddexp.reduce(awake), sleeping))
    return np.array(path) / np.log(10)


def compute_reference_drifter(p_values, rate, period):
    cohorts, sleeping, path = {}, 0.0, []
    for step, p in enumerate(p_values):
        if step % period == 0:
            cohorts[step] = np.full(81, sleeping + np.log(rate / 81))
            sleeping += np.log(1 - rate)
        for wake_step, capital in cohorts.items():
            weight = (wake_step + period) / (period + step)
            capital += compute_log_step_payoffs(p, A * weight + B * (1 - weight))
        path.append(logsumexp(np.concatenate([[sleeping], *cohorts.values()])))
    return np.array(path) / np.log(10)


def compute_reference_plugin(p_values):
    bins = [min(int(4 * p), 3) for p in p_values]
    return np.cumsum([np.log10(4 * (bins[:n].count(index) + 2) / (n + 8)) for n, index in enumerate(bins)])


@given(P_VALUES, st.floats(1e-6, 0.99))
def test_update_any_p_values_equals_definition(p_values, rate):
    jumper, stayer = compute_reference_jumper(p_values, rate), compute_reference_stayer(p_values, rate)
    for martingale, expected in [
        (SimpleJumper(rate), jumper),
        (SleeperStayer(rate), stayer),
        (SleeperDrifter(rate, 5), compute_reference_drifter(p_values, rate, 5)),
        (PluginMartingale(4, 2), compute_reference_plugin(p_values)),
        (
            CompositeMartingale([SimpleJumper(rate), SleeperStayer(rate)], [3, 1]),
            np.log10(0.75 * 10**jumper + 0.25 * 10**stayer),
        ),
    ]:
        np.testing.assert_allclose(martingale.update(p_values), expected, atol=1e-10)


@pytest.mark.parametrize("rate", [0.001, 0.5])
def test_stayer_extreme_evidence_reverses_stays_exact(rate):
    p_values = np.r_[np.full(900, 0.01), np.full(1_500, 0.99), np.random.default_rng(0).random(2_000)]
    expected = compute_reference_stayer(p_values, rate)
    assert expected.max() > 400
    np.testing.assert_allclose(SleeperStayer(rate).update(p_values), expected, atol=1e-8)


def test_jumper_beyond_float_range_stays_finite():
    path = SimpleJumper(0.01, StepBets()).update(np.r_[np.random.default_rng(0).random(200_000), np.zeros(2_000)])
    assert path.min() < -400
    assert 400 < path[-1] < np.inf


class CustomBets(Bets):
    def __init__(self, function):
        self.function = function

    def payoffs(self, p_values):
        return self.function(p_values[:, None])


@pytest.mark.parametrize("martingale_class", [SimpleJumper, SleeperStayer, SleeperDrifter])
def test_update_custom_bets_equals_built_in(martingale_class):
    p_values = np.random.default_rng(0).random(300)
    custom = martingale_class(bets=CustomBets(lambda p: 1 + np.array([-1, 1]) * (p - 0.5)))
    np.testing.assert_allclose(custom.update(p_values), martingale_class(bets=EpsilonBets([-1, 1])).update(p_values))


def test_update_zero_or_infinite_payoff_gives_no_nan():
    zero_payoff_bets = CustomBets(lambda p: 2.0 * (p < 0.5))
    assert SimpleJumper(bets=zero_payoff_bets).update([0.1, 0.9, 0.1]).tolist() == [np.log10(2), -np.inf, -np.inf]
    np.testing.assert_allclose(10 ** SleeperStayer(0.5, zero_payoff_bets).update([0.1, 0.9, 0.1]), [1.5, 0.25, 0.375])
    with np.errstate(divide="ignore"):
        assert np.isfinite(SleeperStayer(bets=CustomBets(lambda p: 0.5 / np.sqrt(p))).update([0, 0, 0, 0.5])).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SimpleJumper(bets=CustomBets(lambda p: 1.02 + 0 * p)), "integrates to about 1.02"),
        (lambda: SimpleJumper(bets=CustomBets(lambda p: 4 * p - 1)), "negative"),
        (lambda: SimpleJumper(bets=CustomBets(np.ravel)), "shape"),
        (lambda: SimpleJumper(J=1), "J must be"),
        (lambda: SleeperStayer(R=np.nan), "R must be"),
        (lambda: SleeperDrifter(M=0.5), "M must be"),
        (lambda: SleeperDrifter(M=1).update(np.zeros(10_001)), "at most 10,000"),
        (lambda: EpsilonBets([3]), "between -2 and 2"),
        (lambda: StepBets(a=[0]), "above 0"),
        (lambda: StepBets(b=[]), "from 1 to"),
        (lambda: CompositeMartingale([]), "at least one"),
        (lambda: CompositeMartingale([SimpleJumper()], [-1]), "positive"),
    ],
)
def test_constructor_invalid_parameter_raises(build, message):
    with pytest.raises(ValueError, match=message):
        build()
