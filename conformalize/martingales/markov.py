"""Tests of exchangeability for binary data, against Markov alternatives.

Markov(a, b) starts with a Bernoulli(0.5) value, and then gives a 1 with probability a after a 0, and b after a 1.
"""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaln, xlogy

from conformalize.data.persistence import storable
from conformalize.kernels.markov import update_bayes_kelly
from conformalize.martingales.base import CompositeMartingale, Martingale
from conformalize.martingales.bets import DECILES
from conformalize.martingales.validation import require_all, to_float_vector, validate_fraction

MAX_GRID_SIZE = 100


class _MarkovAlternative:
    def __init__(self, a: float, b: float) -> None:
        self.a, self.b = validate_fraction(a, "a"), validate_fraction(b, "b")

    @property
    def _stationary_probability(self) -> float:
        """The probability of a 1 under the stationary distribution."""
        return self.a / (self.a + 1 - self.b)


@storable("bayes_kelly", "a b log10_value n_seen", posterior="_posterior", min_one_count="_min_one_count")
class BayesKelly(_MarkovAlternative, Martingale):
    """The best conformal test martingale against Markov(a, b), for p-values of binary scores.

    It bets the predictive density of the next p-value under the alternative. The guarantee is that of `Martingale`
    (Vovk, Nouretdinov and Gammerman, *Conformal testing: binary case with Markov alternatives*, 2022). A row costs
    time in proportion to the number of counts of ones that are still plausible, which is at most the rows so far.

    Parameters
    ----------
    a, b : float
        The probability of a 1 after a 0, and after a 1.

    Examples
    --------
    >>> from conformalize.martingales import semi_online_p_values
    >>> runs = np.repeat([0, 1] * 10, 10)
    >>> bool(BayesKelly(0.1, 0.9).update(semi_online_p_values(runs, random_state=0))[-1] > 20)
    True
    """

    def __init__(self, a: float, b: float) -> None:
        super().__init__(a, b)
        self._posterior, self._min_one_count = np.eye(2) / 2, 0

    def advance(self, p_values: np.ndarray) -> np.ndarray:
        path, self._posterior, self._min_one_count = update_bayes_kelly(
            self._posterior, self._min_one_count, self.n_seen, self.log10_value, p_values, self.a, self.b
        )
        return path


@storable("simplified_bayes_kelly", "a b log10_value n_seen", last_p_value="_last_p_value")
class SimplifiedBayesKelly(_MarkovAlternative, Martingale):
    """`BayesKelly` in constant time per row: it assumes the alternative's stationary fraction of ones.

    The guarantee and the paper are those of `BayesKelly`.

    Parameters
    ----------
    a, b : float
        The probability of a 1 after a 0, and after a 1.

    Examples
    --------
    >>> 10 ** SimplifiedBayesKelly(0.1, 0.9).update([0.2, 0.3, 0.8])
    array([1.  , 1.8 , 0.36])
    """

    _last_p_value = 0.0

    def advance(self, p_values: np.ndarray) -> np.ndarray:
        fraction = self._stationary_probability
        ones = np.r_[self._last_p_value, p_values] <= fraction
        transition_probability = np.where(ones[:-1], self.b, self.a)
        gains = np.log10(
            np.where(ones[1:], transition_probability / fraction, (1 - transition_probability) / (1 - fraction))
        )
        if not self.n_seen:
            gains[0] = 0.0
        self._last_p_value = float(p_values[-1])
        return np.cumsum(np.r_[self.log10_value, gains])[1:]


def bayes_kelly_mixture(grid: ArrayLike = DECILES, *, simplified: bool = False) -> CompositeMartingale:
    """The mean of `BayesKelly(a, b)` over every pair from a grid, for when the alternative is not known.

    Parameters
    ----------
    grid : array-like
        At most 100 values for a and for b. By default 0.1, 0.2, ..., 0.9.
    simplified : bool
        Mix `SimplifiedBayesKelly` instead.

    Returns
    -------
    CompositeMartingale

    Examples
    --------
    >>> bool(bayes_kelly_mixture(simplified=True).update([0.1, 0.9] * 20)[-1] > 5)
    True
    """
    values = to_float_vector(grid, "grid")
    if len(values) > MAX_GRID_SIZE:
        raise ValueError(f"grid takes at most {MAX_GRID_SIZE} values, not {len(values)}.")
    martingale_class = SimplifiedBayesKelly if simplified else BayesKelly
    return CompositeMartingale(martingale_class(a, b) for a in values for b in values)


class _LikelihoodRatio(ABC):
    """A ratio of two likelihoods of the observations themselves, which depend on a few counts alone."""

    log10_value = 0.0
    n_seen = 0
    _last_observation = 0
    _counts: tuple[int, ...] = (0, 0, 0, 0, 0)  # the transitions 0-0, 0-1, 1-0 and 1-1, then the ones

    def update(self, observations: ArrayLike) -> np.ndarray:
        """Continue with more zeros and ones (not p-values), and return log10 of the ratio after each."""
        values = to_float_vector(observations, "observations")
        require_all((values == 0) | (values == 1), values, "Observations must be 0 or 1")
        if not len(values):
            return np.empty(0)
        transitions = 2 * np.r_[self._last_observation, values[:-1]] + values
        if not self.n_seen:
            transitions[0] = -1
        counts = np.cumsum(np.vstack([transitions == np.arange(4)[:, None], values == 1]), axis=1)
        counts += np.array(self._counts)[:, None]
        n = self.n_seen + np.arange(1, len(values) + 1)
        ones, fraction = counts[4], self._get_bernoulli_probability(counts[4] / n)
        log_markov = np.log(0.5) + self._compute_log_likelihood(counts[:4])
        path: np.ndarray = (log_markov - xlogy(ones, fraction) - xlogy(n - ones, 1 - fraction)) / np.log(10)
        self._last_observation, self._counts = int(values[-1]), tuple(counts[:, -1].tolist())
        self.log10_value, self.n_seen = float(path[-1]), int(n[-1])
        return path

    @abstractmethod
    def _compute_log_likelihood(self, transitions: np.ndarray) -> np.ndarray: ...

    def _get_bernoulli_probability(self, observed: np.ndarray) -> np.ndarray | float:
        return observed


class LowerBenchmark(_MarkovAlternative, _LikelihoodRatio):
    """The likelihood of Markov(a, b) over that of the best-fitting Bernoulli model.

    Under any Bernoulli model it stays below a test martingale, so it ever reaches c with probability at most 1 / c
    (Vovk, Nouretdinov and Gammerman, *Conformal testing: binary case with Markov alternatives*, 2022). Its `update`
    takes the observations, not p-values.

    Parameters
    ----------
    a, b : float
        The probability of a 1 after a 0, and after a 1.

    Examples
    --------
    >>> 10 ** LowerBenchmark(0.1, 0.9).update([1, 1, 1])
    array([0.5  , 0.45 , 0.405])
    """

    def _compute_log_likelihood(self, transitions: np.ndarray) -> np.ndarray:
        return np.asarray((np.log([[1 - self.a], [self.a], [1 - self.b], [self.b]]) * transitions).sum(axis=0))


class UpperBenchmark(LowerBenchmark):
    """The likelihood of Markov(a, b) over that of the Bernoulli model with the same stationary fraction of ones.

    It is a benchmark, valid under that one model only, and no test of exchangeability. The paper and the `update` are
    those of `LowerBenchmark`.

    Parameters
    ----------
    a, b : float
        The probability of a 1 after a 0, and after a 1.

    Examples
    --------
    >>> 10 ** UpperBenchmark(0.1, 0.9).update([1, 1, 1])
    array([1.  , 1.8 , 3.24])
    """

    def _get_bernoulli_probability(self, observed: np.ndarray) -> float:
        return self._stationary_probability


class RProcess(_LikelihoodRatio):
    """`LowerBenchmark` mixed over all Markov chains, with Jeffreys priors on a and b.

    On exchangeable binary data it ever reaches c with probability at most 1 / c (Ramdas, Ruf, Larsson and Koolen,
    *Testing exchangeability: fork-convexity, supermartingales and e-processes*, 2022). Its `update` takes the
    observations, not p-values.

    Examples
    --------
    >>> bool(RProcess().update([0, 1] * 20)[-1] > 9)
    True
    """

    def _compute_log_likelihood(self, transitions: np.ndarray) -> np.ndarray:
        return np.asarray((betaln(transitions[::2] + 0.5, transitions[1::2] + 0.5) - betaln(0.5, 0.5)).sum(axis=0))
