"""The default martingale with more bets for discrete columns, where a change can leave most ranks unchanged."""

from functools import cache

import numpy as np

from conformalize.data.persistence import storable
from conformalize.kernels.change_mixture import compute_stage_fractions
from conformalize.martingales.change_bets import (
    ChangeBets,
    add_fading_bets,
    mix_with_uniform,
    tabulate_uniform,
)
from conformalize.martingales.default import MIXTURE_FIELDS, MIXTURE_PRIVATE_FIELDS, ChangeMixture

# The frequencies of a minority value that stops occurring.
MINORITY_RATES = (0.16, 0.11, 0.08, 0.055, 0.03, 0.012)
MINORITY_CAPITAL_FRACTION = 0.3
# The frequencies of a new value, and the p-values of its first occurrence, which are about 1 / history size.
NEW_VALUE_RATES = (0.025, 0.12)
FIRST_P_VALUES = (2**-7, 2**-10, 2**-13)
NEW_VALUE_CAPITAL_FRACTION = 0.15


@cache
def get_minority_bets() -> ChangeBets:
    """Bets that no p-value falls in one tail. That tail narrows as the history fills with the majority value."""
    densities = np.array(
        [
            [tabulate_uniform(rate * (1 - fraction), 1) for rate in MINORITY_RATES]
            for fraction in compute_stage_fractions()
        ]
    )
    return add_fading_bets(np.concatenate([densities, densities[:, :, ::-1]], axis=1), MINORITY_CAPITAL_FRACTION)


def _tabulate_new_value(rate: float, tail: float) -> np.ndarray:
    """The wider component allows for more occurrences in the history than `rate` predicts."""
    return mix_with_uniform(rate, 0.6 * tabulate_uniform(0, tail) + 0.4 * tabulate_uniform(0, 2.5 * tail))


@cache
def get_new_value_bets() -> ChangeBets:
    """Bets that some rows outrank all earlier ones. Their tail widens as the history fills with such rows."""
    densities = [
        [_tabulate_new_value(rate, first + rate * fraction) for rate in NEW_VALUE_RATES for first in FIRST_P_VALUES]
        for fraction in compute_stage_fractions()
    ]
    return add_fading_bets(np.array(densities), NEW_VALUE_CAPITAL_FRACTION)


@storable("minority_mixture", MIXTURE_FIELDS, **MIXTURE_PRIVATE_FIELDS)
class MinorityMixture(ChangeMixture):
    """For a column with one dominant value. It also detects that the column has become constant."""

    def _get_bets(self) -> ChangeBets:
        return get_minority_bets()


@storable("new_value_mixture", MIXTURE_FIELDS, **MIXTURE_PRIVATE_FIELDS)
class NewValueMixture(ChangeMixture):
    """For the novelty of whole rows. It also detects a new value in a small fraction of the rows."""

    def _get_bets(self) -> ChangeBets:
        return get_new_value_bets()
