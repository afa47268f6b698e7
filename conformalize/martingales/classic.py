"""The martingales of Vovk, Gammerman and Shafer, *Algorithmic Learning in a Random World* (2022), part III."""

import copy
import math
from collections.abc import Iterator

import numpy as np

from conformalize.data.persistence import storable
from conformalize.kernels.capital import initialize_stayer_state, update_jumper, update_plugin, update_stayer
from conformalize.martingales.base import Martingale, add_log10_arrays
from conformalize.martingales.bets import Bets, DriftingStepBets, EpsilonBets, StepBets, count_bets, validate_payoffs
from conformalize.martingales.validation import validate_count, validate_fraction

MAX_COHORTS = 10_000


def _iter_row_batches(first: int, row_count: int, bet_count: int) -> Iterator[slice]:
    """Slices of rows whose payoffs fit in the processor's cache."""
    step = max(2**15 // bet_count, 1)
    return (slice(start, min(start + step, row_count)) for start in range(first, row_count, step))


def _compute_payoffs(bets: Bets, p_values: np.ndarray, bet_count: int) -> np.ndarray:
    return validate_payoffs(bets, bets.payoffs(p_values), (len(p_values), bet_count))


@storable("simple_jumper", "J bets log10_value n_seen", fractions="_fractions")
class SimpleJumper(Martingale):
    """Equal capital on each bet. After each step a fraction `J` of the total is spread evenly again.

    It follows transient changes, but loses capital steadily on exchangeable rows. The guarantee is that of
    `Martingale` (Vovk, Gammerman and Shafer, *Algorithmic Learning in a Random World*, 2022).

    Parameters
    ----------
    J : float
        The jumping rate, above 0 and below 1.
    bets : Bets, optional
        `EpsilonBets()` by default.

    Examples
    --------
    >>> SimpleJumper().update([0.01] * 20)[-1].round(2)
    np.float64(2.73)
    """

    def __init__(self, J: float = 0.01, bets: Bets | None = None) -> None:
        self.J = validate_fraction(J, "J")
        self.bets = EpsilonBets() if bets is None else bets
        bet_count = count_bets(self.bets)
        self._fractions = np.full(bet_count, 1 / bet_count)

    def advance(self, p_values: np.ndarray) -> np.ndarray:
        fractions, path = self._fractions.copy(), np.empty(len(p_values))
        for rows in _iter_row_batches(0, len(path), len(fractions)):
            log10_previous = path[rows.start - 1] if rows.start else self.log10_value
            path[rows] = update_jumper(
                fractions, log10_previous, _compute_payoffs(self.bets, p_values[rows], len(fractions)), self.J
            )
        self._fractions = fractions
        return path


@storable("sleeper_stayer", "R bets log10_value n_seen", awake="_awake", sleeping="_sleeping")
class SleeperStayer(Martingale):
    """Before each step a fraction `R` of the sleeping capital is distributed over the bets, where it stays.

    It suits one lasting change within a few times 1 / `R` rows. The guarantee is that of `Martingale` (Vovk,
    Gammerman and Shafer, *Algorithmic Learning in a Random World*, 2022).

    Parameters
    ----------
    R : float
        The waking rate, above 0 and below 1.
    bets : Bets, optional
        `StepBets()` by default.

    Examples
    --------
    >>> bool(SleeperStayer().update([0.01] * 10)[-1] > 4)
    True
    """

    def __init__(self, R: float = 0.001, bets: Bets | None = None) -> None:
        self.R = validate_fraction(R, "R")
        self.bets = StepBets() if bets is None else bets
        self._awake, self._sleeping = initialize_stayer_state(count_bets(self.bets), -np.inf, 0.0)

    def advance(self, p_values: np.ndarray) -> np.ndarray:
        awake, sleeping, path = self._awake.copy(), self._sleeping.copy(), np.empty(len(p_values))
        bet_count = awake.shape[1]
        for rows in _iter_row_batches(0, len(path), bet_count):
            path[rows] = update_stayer(awake, sleeping, _compute_payoffs(self.bets, p_values[rows], bet_count), self.R)
        self._awake, self._sleeping = awake, sleeping
        return path


@storable("sleeper_drifter", "R M bets log10_value n_seen", bet_count="_bet_count", cohorts="_cohorts")
class SleeperDrifter(Martingale):
    """Before every `M` steps a fraction `R` of the sleeping capital wakes as a cohort, whose bets drift as it ages.

    No cohort expires, so the cost of a row grows with the stream, and a stream of more than 10,000 `M` rows
    raises ValueError. The guarantee is that of `Martingale` (Vovk, Gammerman and Shafer, *Algorithmic Learning in a
    Random World*, 2022).

    Parameters
    ----------
    R : float
        The waking rate, above 0 and below 1.
    M : int
        The number of steps between cohorts.
    bets : Bets, optional
        `DriftingStepBets()` by default.

    Examples
    --------
    >>> bool(SleeperDrifter().update([0.01] * 10)[-1] > 4)
    True
    """

    def __init__(self, R: float = 0.1, M: int = 100, bets: Bets | None = None) -> None:
        self.R, self.M = validate_fraction(R, "R"), validate_count(M, "M", 10**12)
        self.bets = DriftingStepBets() if bets is None else bets
        self._bet_count = count_bets(self.bets)
        self._cohorts: list[tuple[np.ndarray, np.ndarray]] = []

    def advance(self, p_values: np.ndarray) -> np.ndarray:
        steps = self.n_seen + np.arange(len(p_values))
        cohort_count = steps[-1] // self.M + 1
        if cohort_count > MAX_COHORTS:
            raise ValueError(
                f"SleeperDrifter takes at most {MAX_COHORTS * self.M:,} p-values with M={self.M}, since its cost grows "
                "with their square. Raise M, or use default_martingale()."
            )
        log10_sleeping_rate = math.log10(1 - self.R)
        cohorts = copy.deepcopy(self._cohorts)
        for cohort in range(len(cohorts), cohort_count):
            cohorts.append(
                initialize_stayer_state(
                    self._bet_count, cohort * log10_sleeping_rate + math.log10(self.R / self._bet_count), -np.inf
                )
            )

        path = (steps // self.M + 1) * log10_sleeping_rate
        for cohort, (awake, sleeping) in enumerate(cohorts):
            wake_step = cohort * self.M
            for rows in _iter_row_batches(max(wake_step - self.n_seen, 0), len(path), self._bet_count):
                payoffs = self.bets.cohort_payoffs(p_values[rows], wake_step + self.M - 1, steps[rows] - wake_step)
                payoffs = validate_payoffs(self.bets, payoffs, (rows.stop - rows.start, self._bet_count))
                path[rows] = add_log10_arrays(path[rows], update_stayer(awake, sleeping, payoffs, 0.0))
        self._cohorts = cohorts
        return path


@storable("plugin_martingale", "bins prior_count log10_value n_seen", counts="_counts")
class PluginMartingale(Martingale):
    """Bet the histogram of the p-values so far.

    It learns any lasting departure from uniformity that the bins can show, but slowly after a long quiet period. The
    guarantee is that of `Martingale` (Fedorova, Gammerman, Nouretdinov and Vovk, *Plug-in martingales for testing
    exchangeability on-line*, 2012).

    Parameters
    ----------
    bins : int
        The number of equal bins, at most 100,000.
    prior_count : int
        The count with which each bin starts.

    Examples
    --------
    >>> 10 ** PluginMartingale(bins=2, prior_count=1).update([0.1, 0.1, 0.1]).round(12)
    array([1.        , 1.33333333, 2.        ])
    """

    def __init__(self, bins: int = 10, prior_count: int = 10) -> None:
        self.bins, self.prior_count = (
            validate_count(bins, "bins", 100_000),
            validate_count(prior_count, "prior_count", 10**9),
        )
        self._counts = np.full(self.bins, float(self.prior_count))

    def advance(self, p_values: np.ndarray) -> np.ndarray:
        return update_plugin(self._counts, self.log10_value, p_values)
