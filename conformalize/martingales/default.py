"""The martingale that needs no tuning."""

from typing import Self

import numpy as np

from conformalize.data.persistence import storable
from conformalize.kernels.change_mixture import update_change_mixture
from conformalize.martingales.base import Martingale
from conformalize.martingales.change_bets import WIDTHS, ChangeBets, get_change_bets
from conformalize.martingales.validation import validate_count, validate_fraction

# Row t wakes WAKE_EXPONENT / (WAKE_OFFSET + t) of the sleeping capital, which decays like t ** -WAKE_EXPONENT.
WAKE_EXPONENT, WAKE_OFFSET = 0.28, 100.0
INITIAL_AWAKE_FRACTION = 0.05  # a stream that differs from its starting history does so from the first row

MIXTURE_FIELDS = "n_history min_wake_rate log10_value n_seen"
MIXTURE_PRIVATE_FIELDS = {
    name: f"_{name}" for name in ("capital", "age_weighted_capital", "totals", "averages", "histograms")
}


@storable("change_mixture", MIXTURE_FIELDS, **MIXTURE_PRIVATE_FIELDS)
class ChangeMixture(Martingale):
    """A mixture over when a change happens and what kind it is. `default_martingale` describes it.

    Parameters
    ----------
    n_history : int
        As for `default_martingale`.
    min_wake_rate : float, optional
        Wake at least this fraction of the sleeping capital on each row. The martingale then loses capital steadily and
        keeps a constant sensitivity, which suits `Cusum` and `ShiryaevRoberts`, which ignore that loss.

    Examples
    --------
    >>> from conformalize.martingales import ShiryaevRoberts
    >>> path = ChangeMixture(min_wake_rate=0.001).update([0.001] * 10)
    >>> bool(ShiryaevRoberts().update(path)[-1] > 6)
    True
    """

    def __init__(self, n_history: int = 0, min_wake_rate: float | None = None) -> None:
        self.n_history = validate_count(n_history, "n_history", 10**15, minimum=0)
        self.min_wake_rate = None if min_wake_rate is None else validate_fraction(min_wake_rate, "min_wake_rate")
        bets = self._get_bets()
        self._capital = INITIAL_AWAKE_FRACTION * bets.prior
        self._age_weighted_capital = np.zeros(bets.fading.shape[2])
        self._totals = np.array([1 - INITIAL_AWAKE_FRACTION, 1.0, 0.0])
        self._averages = WIDTHS @ bets.signals
        self._histograms = np.ones(bets.smoothing_kernels.shape[:2])

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # The monitor copies every martingale on every update, and the generic deep copy is ten times slower.
        duplicate = object.__new__(type(self))
        vars(duplicate).update(
            vars(self),
            _capital=self._capital.copy(),
            _age_weighted_capital=self._age_weighted_capital.copy(),
            _totals=self._totals.copy(),
            _averages=self._averages.copy(),
            _histograms=self._histograms.copy(),
        )
        return duplicate

    def advance(self, p_values: np.ndarray) -> np.ndarray:
        wake_rates = WAKE_EXPONENT / np.arange(WAKE_OFFSET + self.n_seen, WAKE_OFFSET + self.n_seen + len(p_values))
        if self.min_wake_rate is not None:
            wake_rates = np.maximum(wake_rates, self.min_wake_rate)
        state = self._capital, self._age_weighted_capital, self._totals, self._averages, self._histograms
        return update_change_mixture(*state, wake_rates, self.n_history + self.n_seen, p_values, *self._get_bets())

    def _get_bets(self) -> ChangeBets:
        return get_change_bets()


def default_martingale(n_history: int = 0) -> ChangeMixture:
    """A martingale for any kind of change, after any number of exchangeable rows, with nothing to tune.

    Its capital starts asleep and wakes on a heavy-tailed schedule, so the evidence that an alarm needs grows only with
    the logarithm of the quiet period. What wakes is spread over about a hundred bets: on shifts of location and scale
    in both directions, skew, outliers, values that become common or vanish, serial dependence, a random walk,
    clustered volatility, and moving histograms. Time per row and memory are constant.

    On independent uniform p-values it ever reaches c with probability at most 1 / c (Ville's inequality).

    Parameters
    ----------
    n_history : int
        How many scores the first p-value is ranked among, if any. It tells the bets how fast the growing history
        will absorb a change. The guarantee holds whatever is given.

    Returns
    -------
    ChangeMixture

    Examples
    --------
    >>> from conformalize.martingales import semi_online_p_values
    >>> scores = np.random.default_rng(0).normal(size=5_050)
    >>> scores[5_000:] *= 3
    >>> path = default_martingale().update(semi_online_p_values(scores, random_state=0))
    >>> bool(path[:5_000].max() < 2 < path[-1])
    True
    """
    return ChangeMixture(n_history)
