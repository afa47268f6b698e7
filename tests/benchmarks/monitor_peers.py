"""Check that the martingales here equal those of crepes and online-cp on the same p-values.

    python -m tests.benchmarks.monitor_peers

The peers take minutes where these take a second, so the delay benchmark runs each peer's compiled equal.
"""

import itertools

import crepes.martingales as crepes
import numpy as np
from numpy.polynomial.legendre import leggauss, legvander
from online_cp import martingale as online_cp

from conformalize import martingales as ours
from tests.benchmarks.harness import print_table

LEGENDRE_SLOPES = (-0.5, -0.25, 0.0, 0.25, 0.5)


class LegendreBets(ours.Bets):
    """Products of 1 + e P_k(2 p - 1) over the orders k, for every choice of slopes, scaled to integrate to 1."""

    def __init__(self, orders):
        self.orders = orders
        self.slopes = np.array(list(itertools.product(LEGENDRE_SLOPES, repeat=len(orders))))
        nodes, weights = leggauss(8)
        self.integrals = weights / 2 @ self._compute_products((nodes + 1) / 2)

    def _compute_products(self, p_values):
        polynomials = legvander(2 * p_values - 1, 3)
        return np.prod([1 + np.outer(polynomials[:, k], self.slopes[:, i]) for i, k in enumerate(self.orders)], axis=0)

    def payoffs(self, p_values):
        return self._compute_products(p_values) / self.integrals


class VariationalJumper(ours.Martingale):
    """The product of the bets of three Legendre jumpers, scaled to integrate to 1."""

    def __init__(self):
        self.jumpers = [ours.SimpleJumper(bets=LegendreBets([order])) for order in (1, 2, 3)]

    def advance(self, p_values):
        gains = 10 ** np.diff([np.r_[jumper.log10_value, jumper.update(p_values)] for jumper in self.jumpers])
        slopes = (gains - 1) / legvander(2 * p_values - 1, 3)[:, 1:].T
        integrals = 1 + slopes.prod(axis=0) * 3 / 35  # the integral of P_1 P_2 P_3
        return self.log10_value + np.cumsum(np.log10(gains.prod(axis=0) / integrals))


def _mix_jump_rates(bets):
    return ours.CompositeMartingale(ours.SimpleJumper(rate, bets) for rate in (1e-4, 1e-3, 1e-2, 1e-1, 1 - 1e-15))


def build_peer_pairs():
    """Name -> (the peer's martingale, its equal here)."""
    return {
        "crepes jumper": (crepes.SimpleJumper(), ours.SimpleJumper()),
        "crepes step jumper": (
            crepes.SimpleJumper(bf=crepes.StepBettingFunction()),
            ours.SimpleJumper(bets=ours.StepBets()),
        ),
        "crepes stayer": (crepes.SleeperStayer(), ours.SleeperStayer()),
        "crepes stayer, R=0.0001": (crepes.SleeperStayer(R=0.0001), ours.SleeperStayer(R=0.0001)),
        "crepes drifter": (crepes.SleeperDrifter(), ours.SleeperDrifter()),
        "crepes composite": (
            crepes.CompositeMartingale([crepes.SimpleJumper(), crepes.SleeperStayer(), crepes.SleeperDrifter()]),
            ours.CompositeMartingale([ours.SimpleJumper(), ours.SleeperStayer(), ours.SleeperDrifter()]),
        ),
        "online-cp jumper": (online_cp.SimpleJumper(), ours.SimpleJumper()),
        "online-cp composite": (online_cp.CompositeJumper(), _mix_jump_rates(ours.EpsilonBets())),
        "online-cp Legendre": (online_cp.SimpleLegendreJumper(), ours.SimpleJumper(bets=LegendreBets([1]))),
        "online-cp product Legendre": (
            online_cp.ProductLegendreJumper(),
            ours.SimpleJumper(bets=LegendreBets([1, 2, 3])),
        ),
        "online-cp variational Legendre": (online_cp.VariationalLegendreJumper(), VariationalJumper()),
        "online-cp composite Legendre": (online_cp.CompositeLegendreJumper(), _mix_jump_rates(LegendreBets([1]))),
    }


def compute_peer_path(peer, p_values):
    if hasattr(peer, "apply"):
        return np.log10(peer.apply(p_values))
    path = []
    for p in p_values:
        peer.update(p)
        path.append(peer.logM / np.log(10))
    return np.array(path)


def compute_differences():
    scores = np.random.default_rng(0).normal(size=3_000)
    scores[2_000:] = 0.7 + 1.3 * scores[2_000:]
    p_values = ours.semi_online_p_values(scores, random_state=0)
    for name, (peer, equal) in build_peer_pairs().items():
        difference = np.abs(compute_peer_path(peer, p_values) - equal.update(p_values)).max()
        assert difference < 1e-7, f"{name} differs by {difference}"
        yield name, float(difference)


if __name__ == "__main__":
    print_table(["martingale", "largest difference in log10, 3,000 p-values"], compute_differences())
