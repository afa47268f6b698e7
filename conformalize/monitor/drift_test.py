"""A test of exchangeability on several streams of scores, each with its own history and martingale."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conformalize.data.persistence import storable
from conformalize.kernels.change_mixture import find_bins
from conformalize.martingales import ChangeMixture, Cusum, Martingale, ShiryaevRoberts
from conformalize.martingales.base import SequentialTest
from conformalize.martingales.rules import RestartedMartingale
from conformalize.monitor.score_history import ScoreHistory

RULES: dict[str, type[Cusum | ShiryaevRoberts] | None] = {
    "ville": None,
    "cusum": Cusum,
    "shiryaev_roberts": ShiryaevRoberts,
}
RESTARTING_WAKE_RATE = 0.001


@storable("drift_settings", "martingale rule log10_threshold seed")
@dataclass(frozen=True)
class DriftSettings:
    martingale: Martingale | None
    rule: str
    log10_threshold: float
    seed: int

    def create_sequential_test(self, history_size: int, mixture_class: type[ChangeMixture]) -> SequentialTest:
        rule_class = RULES[self.rule]
        martingale = copy.deepcopy(self.martingale)
        if martingale is None:
            martingale = mixture_class(history_size, None if rule_class is None else RESTARTING_WAKE_RATE)
        if rule_class is None:
            return martingale
        return RestartedMartingale(martingale, rule_class())


class DriftTestUpdate(NamedTuple):
    """The next state, the last stream's p-values, and two arrays of shape (streams, rows)."""

    test: DriftTest
    p_values: np.ndarray
    p_value_bins: np.ndarray
    log10_evidence: np.ndarray


@storable("drift_test", "histories sequential_tests log10_weights seed")
@dataclass(frozen=True, eq=False)
class DriftTest:
    """Each stream's evidence is its martingale times its weight. No method modifies the instance.

    Martingales on different scores have different filtrations, so their mean need not be a martingale. With weights
    that sum to 1, a union bound gives their maximum the false-alarm probability of a single martingale.
    """

    histories: list[ScoreHistory]
    sequential_tests: list[SequentialTest]
    log10_weights: np.ndarray
    seed: int

    @classmethod
    def create(
        cls,
        trees: Sequence[np.ndarray],
        log10_weights: np.ndarray,
        mixture_classes: Mapping[int, type[ChangeMixture]],
        settings: DriftSettings,
        seed: int,
    ) -> DriftTest:
        """`mixture_classes` replaces the default martingale of some streams, by index."""
        tests = [
            settings.create_sequential_test(int(tree[1]), mixture_classes.get(stream, ChangeMixture))
            for stream, tree in enumerate(trees)
        ]
        return cls([ScoreHistory(tree) for tree in trees], tests, log10_weights, seed)

    def build_trees(self) -> list[np.ndarray]:
        return [history.build_tree() for history in self.histories]

    def update(self, score_bins: Sequence[np.ndarray]) -> DriftTestUpdate:
        histories = list(self.histories)
        tests = copy.deepcopy(self.sequential_tests)
        shape = len(histories), len(score_bins[0])
        p_value_bins, log10_evidence = np.empty(shape, dtype=np.uint8), np.empty(shape)
        for stream, history in enumerate(self.histories):
            histories[stream], p_values = history.rank_and_add(score_bins[stream], self.seed + stream)
            p_value_bins[stream] = find_bins(p_values)
            log10_evidence[stream] = tests[stream].update(p_values)
        log10_evidence += self.log10_weights[:, None]
        updated = DriftTest(histories, tests, self.log10_weights, self.seed)
        return DriftTestUpdate(updated, p_values, p_value_bins, log10_evidence)
