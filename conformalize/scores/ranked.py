"""Classification scores that increase with a label's rank: APS, RAPS, SAPS and top-k."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from conformalize.data.containers import count_rows, take_rows
from conformalize.data.parameters import validate_flag, validate_integer, validate_non_negative
from conformalize.data.persistence import storable
from conformalize.data.ranks import parse_level, select_threshold
from conformalize.data.types import Features
from conformalize.kernels import ranked_labels
from conformalize.models.factories import PredictorFactory, make_probability_factory
from conformalize.models.predictors import ClassOutputs, ScoreOptions
from conformalize.models.variates import randomize_frequent_rows
from conformalize.scores.base import RowStatistics
from conformalize.scores.classification import ClassScore

type RankSteps = tuple[np.ndarray | float, np.ndarray | float]

_VARIATE_SAMPLE_ROWS = 5_000
_RAPS_PENALTIES = [0.001, 0.01, 0.03, 0.1, 0.3, 1.0]


class RankedScore(ClassScore):
    """The probability of the labels ranked higher, plus a step for each rank."""

    adds_probability: ClassVar[bool] = True
    randomized: bool = True

    def compute_steps(self, ranks: np.ndarray, options: ScoreOptions) -> RankSteps:
        """What each rank, counted from 0, adds: a constant, and a coefficient of the row's uniform variate."""
        return 0.0, 0.0

    def compute_caps(self, probabilities: np.ndarray) -> np.ndarray:
        """The largest probability that is added in each row."""
        return np.full(len(probabilities), np.inf if self.adds_probability else 0.0)

    def validate(self) -> None:
        validate_flag(self.randomized, "randomized")

    def make_predictor_factory(self, X: Features) -> PredictorFactory[ClassOutputs]:
        return make_probability_factory(self._take_variate_sample(X))

    def score_all_labels(self, outputs: ClassOutputs) -> np.ndarray:
        order = np.argsort(-outputs.probabilities, axis=1, kind="stable")
        return ranked_labels.score_all_labels(outputs.probabilities, order, *self._get_kernel_arguments(outputs))

    def score_labels(self, outputs: ClassOutputs, labels: np.ndarray) -> np.ndarray:
        return ranked_labels.score_labels(outputs.probabilities, labels, *self._get_kernel_arguments(outputs))

    def select_labels(self, outputs: ClassOutputs, thresholds: np.ndarray | float) -> np.ndarray:
        if np.shape(thresholds)[1:] > (1,):  # one for each label, so a set need not be a prefix of the ranking
            return super().select_labels(outputs, thresholds)
        row_thresholds = np.broadcast_to(thresholds, (len(outputs.probabilities), 1)).flatten()
        return ranked_labels.select_labels(outputs.probabilities, row_thresholds, *self._get_kernel_arguments(outputs))

    def compute_statistics(self, outputs: ClassOutputs, y: np.ndarray, transform: object = None) -> RowStatistics:
        if outputs.uniform_variates is not None:
            outputs = outputs._replace(uniform_variates=randomize_frequent_rows(outputs.uniform_variates, y))
        return super().compute_statistics(outputs, y)

    def _take_variate_sample(self, X: Features) -> Features | None:
        if not self.randomized:
            return None
        return take_rows(X, slice(0, count_rows(X), max(count_rows(X) // _VARIATE_SAMPLE_ROWS, 1)))

    def _get_kernel_arguments(self, outputs: ClassOutputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        row_count, label_count = outputs.probabilities.shape
        steps = np.empty((2, label_count))
        steps[0], steps[1] = self.compute_steps(np.arange(label_count), outputs.options)
        variates = np.ones(row_count) if outputs.uniform_variates is None else outputs.uniform_variates
        return variates, self.compute_caps(outputs.probabilities), steps


@storable("aps", "randomized")
@dataclass(eq=False, repr=False)
class APS(RankedScore):
    """The probability of higher-ranked labels, plus a random fraction of the label's own (Romano, Sesia, Candès 2020).

    Parameters
    ----------
    randomized : bool
        False adds all of the label's own probability.

    Examples
    --------
    >>> APS(randomized=False)
    APS(randomized=False)
    """

    name = "aps"
    randomized: bool = True


@storable("raps", "penalty k_reg randomized")
@dataclass(eq=False, repr=False)
class RAPS(RankedScore):
    """APS plus `penalty` for each rank past `k_reg` (Angelopoulos, Bates, Malik, Jordan 2021).

    Parameters
    ----------
    penalty : float, optional
    k_reg : int, optional
        Options left at None are selected for the smallest sets, on up to 1,000 rows that neither train nor calibrate.
        With under 1,000 rows to sample those from, they are 0.01 and 1.
    randomized : bool
        As for `APS`.

    Examples
    --------
    >>> RAPS(penalty=0.01, k_reg=2)
    RAPS(k_reg=2, penalty=0.01)
    """

    name = "raps"
    penalty: float | None = None
    k_reg: int | None = None
    randomized: bool = True

    def validate(self) -> None:
        super().validate()
        if self.penalty is not None:
            validate_non_negative(self.penalty, "penalty")
        if self.k_reg is not None:
            validate_integer(self.k_reg, "k_reg", 0)

    def compute_steps(self, ranks: np.ndarray, options: ScoreOptions) -> RankSteps:
        return options["penalty"] * np.maximum(ranks + 1 - options["k_reg"], 0), 0.0

    def make_predictor_factory(self, X: Features) -> PredictorFactory[ClassOutputs]:
        return make_probability_factory(self._take_variate_sample(X), tuner=self)

    def count_tuning_rows(self, row_count: int) -> int:
        if row_count < 1000 or None not in (self.penalty, self.k_reg):
            return 0
        return min(max(row_count // 10, 200), 1000)

    def get_default_options(self) -> ScoreOptions:
        return self._list_candidates([0.01], [1])[0]

    def select_options(self, outputs: ClassOutputs, labels: np.ndarray, coverage: float) -> ScoreOptions:
        level, (row_count, class_count) = parse_level(coverage), outputs.probabilities.shape
        ranks = TopK().compute_statistics(outputs._replace(uniform_variates=None), labels)["scores"].ravel()
        top_k = int(min(select_threshold(np.sort(ranks), level), class_count))
        # Candidates are compared on a prefix of each ranking, since penalized sets are short.
        depth = min(4 * top_k + 10, class_count)
        top_probabilities = np.ascontiguousarray(np.sort(outputs.probabilities, axis=1)[:, : -depth - 1 : -1])
        top_scores = APS().score_all_labels(outputs._replace(probabilities=top_probabilities))
        label_scores = APS().compute_statistics(outputs, labels)["scores"].ravel()

        def compute_mean_size(options: ScoreOptions) -> float:
            threshold = select_threshold(np.sort(label_scores + self.compute_steps(ranks - 1, options)[0]), level)
            rank_thresholds = threshold - self.compute_steps(np.arange(depth), options)[0]
            return float(np.count_nonzero(top_scores <= rank_thresholds) / row_count)

        return min(self._list_candidates(_RAPS_PENALTIES, sorted({1, top_k})), key=compute_mean_size)

    def _list_candidates(self, penalties: list[float], k_regs: list[int]) -> list[ScoreOptions]:
        penalties = penalties if self.penalty is None else [self.penalty]
        k_regs = k_regs if self.k_reg is None else [self.k_reg]
        return [{"penalty": float(penalty), "k_reg": int(k_reg)} for penalty in penalties for k_reg in k_regs]


@storable("saps", "weight randomized")
@dataclass(eq=False, repr=False)
class SAPS(RankedScore):
    """The top probability, plus `weight` for each further rank (Huang, Xi, Zhang, Yao, Qiu, Wei 2024).

    Parameters
    ----------
    weight : float
    randomized : bool
        False adds all of the label's own step.

    Examples
    --------
    >>> SAPS(weight=0.1)
    SAPS(weight=0.1)
    """

    name = "saps"
    weight: float = 0.2
    randomized: bool = True

    def validate(self) -> None:
        super().validate()
        validate_non_negative(self.weight, "weight")

    def compute_steps(self, ranks: np.ndarray, options: ScoreOptions) -> RankSteps:
        return self.weight * np.maximum(ranks - 1, 0), self.weight * (ranks > 0)

    def compute_caps(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(probabilities.max(axis=1))


@storable("top_k", "randomized")
@dataclass(eq=False, repr=False)
class TopK(RankedScore):
    """The label's rank.

    Parameters
    ----------
    randomized : bool
        Sets have k or k - 1 labels. With False they always have k, which covers more.

    Examples
    --------
    >>> TopK(randomized=False)
    TopK(randomized=False)
    """

    name = "top_k"
    adds_probability = False
    randomized: bool = True

    def compute_steps(self, ranks: np.ndarray, options: ScoreOptions) -> RankSteps:
        return ranks, 1.0
