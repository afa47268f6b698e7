"""The contract of every martingale."""

import copy
import pickle

import numpy as np
import pytest

from conformalize import martingales as m

MARTINGALES = {
    "jumper": m.SimpleJumper,
    "stayer": m.SleeperStayer,
    "drifter": m.SleeperDrifter,
    "plug-in": m.PluginMartingale,
    "composite": lambda: m.CompositeMartingale([m.SimpleJumper(), m.SleeperStayer()]),
    "Bayes-Kelly": lambda: m.BayesKelly(0.2, 0.7),
    "simplified": lambda: m.SimplifiedBayesKelly(0.2, 0.7),
    "mixture": lambda: m.bayes_kelly_mixture([0.3, 0.6]),
    "default": m.default_martingale,
}


@pytest.fixture(params=MARTINGALES)
def martingale(request):
    return MARTINGALES[request.param]()


def test_update_batched_pickled_or_after_error_gives_same_path(martingale):
    p_values = np.random.default_rng(0).random(1_000) ** np.repeat([1, 8], 500)
    expected = copy.deepcopy(martingale).update(p_values)
    paths = []
    for batch in np.split(p_values, [0, 1, 2, 99, 100, 100, 350, 777]):
        with pytest.raises(ValueError, match="between 0 and 1, but 2 of 3 are not"):
            martingale.update([0.5, np.nan, 1.5])
        martingale = pickle.loads(pickle.dumps(martingale))
        paths.append(martingale.update(batch))
    np.testing.assert_array_equal(np.concatenate(paths), expected)
    assert (martingale.n_seen, martingale.log10_value) == (1_000, expected[-1])


def test_composite_used_martingale_raises(martingale):
    martingale.update([0.5])
    with pytest.raises(ValueError, match="already bet on 1"):
        m.CompositeMartingale([martingale])


@pytest.mark.parametrize("name", [name for name in MARTINGALES if name != "default"])
def test_update_uniform_p_value_preserves_expected_capital(name):
    martingale = MARTINGALES[name]()
    martingale.update([0.05, 0.15, 0.9, 0.02])
    if name == "drifter":
        martingale = m.SleeperDrifter(bets=m.StepBets())
    # These bets are linear or constant between the multiples of 1/20, so the midpoint rule is exact.
    values = [10 ** copy.deepcopy(martingale).update([p])[0] for p in (np.arange(20) + 0.5) / 20]
    assert np.mean(values) == pytest.approx(10**martingale.log10_value, rel=1e-10)
