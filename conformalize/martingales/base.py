"""The base class of martingales, and their weighted mean."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from conformalize.data.persistence import storable
from conformalize.martingales.validation import to_float_vector, validate_p_values


class SequentialTest(Protocol):
    """One monitored stream: p-values or binary observations in, evidence against the null hypothesis out."""

    def update(self, values: ArrayLike, /) -> np.ndarray:
        """Continue the stream, and return log10 of the evidence after each value."""


class Martingale(ABC):
    """A conformal test martingale: capital that starts at 1 and is bet on p-values.

    On independent uniform p-values it ever reaches c with probability at most 1 / c (Ville's inequality). A subclass
    implements `advance`.

    Attributes
    ----------
    log10_value : float
        log10 of the current capital.
    n_seen : int
        The number of p-values so far.

    Examples
    --------
    >>> class AllOnSmall(Martingale):
    ...     def advance(self, p_values):
    ...         return self.log10_value + np.cumsum(np.log10(2 * (1 - p_values)))
    >>> AllOnSmall().update([0.0, 0.5]).round(2)
    array([0.3, 0.3])
    """

    log10_value: float = 0.0
    n_seen: int = 0

    def update(self, p_values: ArrayLike) -> np.ndarray:
        """Bet on more p-values, continuing from the current state. The result is independent of batching.

        Parameters
        ----------
        p_values : array-like of shape (n,)
            Numbers from 0 to 1. A batch with any other value raises ValueError and changes no state.

        Returns
        -------
        ndarray of shape (n,)
            log10 of the capital after each p-value.
        """
        validated = validate_p_values(p_values)
        if not len(validated):
            return np.empty(0)
        path = self.advance(validated)
        self.log10_value, self.n_seen = float(path[-1]), self.n_seen + len(validated)
        return path

    @abstractmethod
    def advance(self, p_values: np.ndarray) -> np.ndarray:
        """Return the path for a validated, non-empty vector. `update` then sets `log10_value` and `n_seen`."""


def require_martingale(candidate: object) -> None:
    if not isinstance(candidate, Martingale):
        raise TypeError(
            f"Expected an instance of conformalize.martingales.Martingale, such as SimpleJumper(), not {candidate!r}."
        )


@storable("composite_martingale", "martingales weights log10_value n_seen")
class CompositeMartingale(Martingale):
    """The mean of martingales on the same p-values, which is a martingale too.

    It is at least each component's value times that component's weight. Martingales on different scores must not be
    averaged: divide the false-alarm level between them.

    Parameters
    ----------
    martingales : iterable of Martingale
        Unused martingales. They are copied.
    weights : array-like, optional
        Positive, and scaled to sum to 1. Equal by default.

    Examples
    --------
    >>> from conformalize.martingales import SimpleJumper, SleeperStayer
    >>> both = CompositeMartingale([SimpleJumper(), SleeperStayer()])
    >>> bool(both.update([0.01] * 20)[-1] > 2)
    True
    """

    def __init__(self, martingales: Iterable[Martingale], weights: ArrayLike | None = None) -> None:
        self.martingales = [copy_unused_martingale(martingale) for martingale in martingales]
        if not self.martingales:
            raise ValueError("CompositeMartingale needs at least one martingale.")
        raw_weights = np.ones(len(self.martingales)) if weights is None else to_float_vector(weights, "weights")
        if len(raw_weights) != len(self.martingales) or not (np.isfinite(raw_weights) & (raw_weights > 0)).all():
            raise ValueError(f"weights must be {len(self.martingales)} positive numbers, got {raw_weights.tolist()}.")
        self.weights = raw_weights / raw_weights.sum()

    def advance(self, p_values: np.ndarray) -> np.ndarray:
        components = copy.deepcopy(self.martingales)  # a later component may raise
        path = np.full(len(p_values), -np.inf)
        for component, weight in zip(components, self.weights, strict=True):
            path = add_log10_arrays(path, component.update(p_values) + np.log10(weight))
        self.martingales = components
        return path


def copy_unused_martingale(martingale: Martingale) -> Martingale:
    require_martingale(martingale)
    if martingale.n_seen:
        raise ValueError(
            f"This {type(martingale).__name__} has already bet on {martingale.n_seen} p-values. Pass a new one, whose "
            "capital is 1."
        )
    return copy.deepcopy(martingale)


def add_log10_arrays(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(np.logaddexp(first * math.log(10), second * math.log(10)) / math.log(10))
