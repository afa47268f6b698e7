"""Betting functions: densities on [0, 1], whose value at a p-value is the factor by which a stake is multiplied."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike

from conformalize.data.persistence import storable
from conformalize.martingales.validation import require_all, to_float_vector

DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
MAX_BETS = 10_000
MAX_PAYOFF = 1e200


class Bets(ABC):
    """A family of betting functions. Subclass it, and implement `payoffs`, to define another family.

    Each function must be non-negative and integrate to 1 over [0, 1]. A martingale checks that numerically when it
    is built.

    Examples
    --------
    >>> from conformalize.martingales import SimpleJumper
    >>> class PowerBets(Bets):
    ...     def payoffs(self, p_values):
    ...         powers = np.array([0.25, 0.5, 1.0])
    ...         return powers * p_values[:, None] ** (powers - 1)
    >>> SimpleJumper(bets=PowerBets()).update([0.01, 0.01]).round(2)
    array([0.67, 1.47])
    """

    @abstractmethod
    def payoffs(self, p_values: np.ndarray) -> np.ndarray:
        """The value of each function at each p-value, with shape (p-values, functions)."""

    def cohort_payoffs(self, p_values: np.ndarray, start: int, ages: np.ndarray) -> np.ndarray:
        """The payoffs to a `SleeperDrifter` cohort with the index `start`, `ages` steps after it woke.

        By default they do not drift.
        """
        return self.payoffs(p_values)


@storable("epsilon_bets", "epsilons")
class EpsilonBets(Bets):
    """The straight lines 1 + e (p - 0.5).

    Parameters
    ----------
    epsilons : array-like
        The slopes e, from -2 to 2. A negative one bets on small p-values.

    Examples
    --------
    >>> EpsilonBets([-1, 0, 1]).payoffs(np.array([0.1]))
    array([[1.4, 1. , 0.6]])
    """

    def __init__(self, epsilons: ArrayLike = (-1, -0.5, 0, 0.5, 1)) -> None:
        self.epsilons = to_float_vector(epsilons, "epsilons").copy()
        require_all(np.abs(self.epsilons) <= 2, self.epsilons, "epsilons must be between -2 and 2")

    def payoffs(self, p_values: np.ndarray) -> np.ndarray:
        return np.asarray(1 + np.outer(p_values - 0.5, self.epsilons))


@storable("step_bets", "a b")
class StepBets(Bets):
    """The steps b / a if p <= a, else (1 - b) / (1 - a), for every pair of a and b.

    Each is the best bet if a fraction b of the p-values is at most a.

    Parameters
    ----------
    a, b : array-like
        Numbers above 0 and below 1. Both default to 0.1, 0.2, ..., 0.9.

    Examples
    --------
    >>> StepBets(a=[0.1], b=[0.55]).payoffs(np.array([0.05, 0.5])).ravel()
    array([5.5, 0.5])
    """

    def __init__(self, a: ArrayLike = DECILES, b: ArrayLike = DECILES) -> None:
        self.a, self.b = np.sort(to_float_vector(a, "a")), np.sort(to_float_vector(b, "b"))
        for name, values in ("a", self.a), ("b", self.b):
            require_all((values > 0) & (values < 1), values, f"The values of {name} must be above 0 and below 1")
        _validate_bet_count(len(self.a) * len(self.b))

    def payoffs(self, p_values: np.ndarray) -> np.ndarray:
        # Between two neighbouring values of a the payoffs are constant, so each interval is computed once.
        a, b = self._get_parameter_pairs()
        return _compute_step_payoffs(np.append(self.a, 1.0), a, b).take(np.searchsorted(self.a, p_values), axis=0)

    def _get_parameter_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        return np.repeat(self.a, len(self.b)), np.tile(self.b, len(self.a))


@storable("drifting_step_bets", "a b")
class DriftingStepBets(StepBets):
    """Step bets for `SleeperDrifter`, whose a moves toward b as the history absorbs a change.

    At i steps after a cohort with the index s woke, a becomes a w + b (1 - w), with w = (s + 1) / (s + i + 1).
    Martingales without cohorts use the plain steps.

    Parameters
    ----------
    a, b : array-like
        As for `StepBets`.

    Examples
    --------
    >>> bets = DriftingStepBets(a=[0.1], b=[0.5])
    >>> bets.cohort_payoffs(np.array([0.05, 0.05]), start=99, ages=np.array([0, 300])).ravel()
    array([5.  , 1.25])
    """

    def cohort_payoffs(self, p_values: np.ndarray, start: int, ages: np.ndarray) -> np.ndarray:
        a, b = self._get_parameter_pairs()
        weight = ((start + 1) / (start + ages + 1))[:, None]
        return _compute_step_payoffs(p_values, a * weight + b * (1 - weight), b)


def _compute_step_payoffs(p_values: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    below = p_values[:, None] <= a
    return np.asarray(np.where(below, b, 1 - b) / np.where(below, a, 1 - a))


def _validate_bet_count(bet_count: int) -> None:
    if not 1 <= bet_count <= MAX_BETS:
        raise ValueError(f"A family of bets must have from 1 to {MAX_BETS:,} functions, not {bet_count:,}.")


def validate_payoffs(bets: Bets, payoffs: ArrayLike, shape: tuple[int, int]) -> np.ndarray:
    """The payoffs in the kernels' layout. Only those of a user-defined class need validation."""
    payoffs = np.require(payoffs, np.float64, ["C", "W"])
    if _is_built_in(bets):
        return payoffs
    if payoffs.shape != shape:
        raise ValueError(f"{type(bets).__name__} must return payoffs of shape {shape}, not {payoffs.shape}.")
    if not (payoffs >= 0).all():
        raise ValueError(f"{type(bets).__name__} returned a payoff that is negative or NaN.")
    return payoffs.clip(max=MAX_PAYOFF)  # clipping keeps the guarantee and avoids overflow


def count_bets(bets: Bets) -> int:
    """The number of functions in the family, after validating that each integrates to at most 1."""
    if not isinstance(bets, Bets):
        raise TypeError(f"bets must be an instance of a subclass of conformalize.martingales.Bets, not {bets!r}.")
    shape = np.shape(bets.payoffs(np.array([0.5])))
    if len(shape) != 2:
        raise ValueError(f"{type(bets).__name__} must return payoffs of shape (p-values, functions), not {shape}.")
    _validate_bet_count(shape[1])
    if not _is_built_in(bets):
        _validate_integrals(bets, shape[1])
    return int(shape[1])


def _is_built_in(bets: Bets) -> bool:
    return type(bets) in (EpsilonBets, StepBets, DriftingStepBets)


def _validate_integrals(bets: Bets, bet_count: int) -> None:
    # The lower of two neighbouring values underestimates the integral, so steep functions and steps pass.
    tail_grid = np.geomspace(1e-12, 1e-2, 2000)
    grid = np.r_[tail_grid, np.linspace(1e-2, 1 - 1e-2, 4000), 1 - tail_grid[::-1]]
    integrals = np.zeros(bet_count)
    for start in range(0, len(grid) - 1, 500):
        points = grid[start : start + 501]
        values = validate_payoffs(bets, bets.payoffs(points), (len(points), bet_count))
        integrals += np.diff(points) @ np.minimum(values[1:], values[:-1])
    if integrals.max() > 1.001:
        raise ValueError(
            f"Function {integrals.argmax()} of {type(bets).__name__} integrates to about {integrals.max():.3g} "
            "over [0, 1]. Above 1, capital grows on uniform p-values, which raises false alarms."
        )
