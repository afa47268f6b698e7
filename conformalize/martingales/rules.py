"""Alarm rules: each turns a martingale's path into a statistic that is compared with a threshold."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from conformalize.data.persistence import storable
from conformalize.kernels.capital import update_restarting_rule
from conformalize.martingales.base import Martingale
from conformalize.martingales.validation import require_all, to_float_vector


class _RestartingRule:
    _is_sum: bool
    _log10_inverse = -np.inf
    _log10_previous = 0.0

    def update(self, log10_martingale: ArrayLike) -> np.ndarray:
        """Continue with more of a martingale's path, as its `update` returns it, and return log10 of the statistic."""
        path = to_float_vector(log10_martingale, "log10_martingale")
        require_all(path < np.inf, path, "The values of log10_martingale must be numbers below infinity")
        statistic, self._log10_inverse = update_restarting_rule(
            self._log10_inverse, self._log10_previous, path, self._is_sum
        )
        if len(path):
            self._log10_previous = float(path[-1])
        return statistic


@storable("cusum", log10_inverse="_log10_inverse", log10_previous="_log10_previous")
class Cusum(_RestartingRule):
    """The martingale's largest growth from any earlier row: the maximum of S_n / S_i over i < n.

    It ignores the capital lost in quiet periods, and so raises a false alarm eventually. With an alarm at c, the
    mean number of rows before a false one is at least c, and the probability of one in the first n rows is at most
    n / c (Vovk, *Testing randomness online*, 2021).

    Examples
    --------
    >>> Cusum().update([-1.0, -3.0, -0.5])
    array([-1. , -2. ,  2.5])
    """

    _is_sum = False


@storable("shiryaev_roberts", log10_inverse="_log10_inverse", log10_previous="_log10_previous")
class ShiryaevRoberts(_RestartingRule):
    """The sum of the martingale's growth from every earlier row: the sum of S_n / S_i over i < n.

    It is never below `Cusum`, and has the same guarantee: with an alarm at c, the mean number of rows before a false
    one is at least c, and the probability of one in the first n rows is at most n / c (Vovk, *Testing randomness
    online*, 2021).

    Examples
    --------
    >>> 10 ** ShiryaevRoberts().update([0.0, 0.0, 1.0])
    array([ 1.,  2., 30.])
    """

    _is_sum = True


@storable("restarted_martingale", "martingale rule")
@dataclass(frozen=True)
class RestartedMartingale:
    """The `SequentialTest` that applies a restarting rule to a martingale's path."""

    martingale: Martingale
    rule: Cusum | ShiryaevRoberts

    def update(self, p_values: ArrayLike) -> np.ndarray:
        return self.rule.update(self.martingale.update(p_values))
