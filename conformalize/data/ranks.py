"""Coverage levels as exact fractions, and the finite-sample rank."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from numbers import Real

import numpy as np
from scipy.special import betainc

type Coverage = float | Sequence[float] | np.ndarray | None

# A probability that equals its bound in exact arithmetic may round to just above it.
_PROBABILITY_TOLERANCE = 1e-12


@lru_cache(maxsize=1024)
def _parse_decimal(text: str) -> Fraction:
    decimal = Fraction(text)
    ratio = decimal.limit_denominator(1000)  # 5/6 is written as a ratio, and its nearest float lies above it
    return ratio if float(ratio) == float(decimal) else decimal


def parse_level(level: object, name: str = "coverage") -> Fraction:
    """The exact value of the decimal literal: 0.68 is 17/25, not the nearest float."""
    if not isinstance(level, (float, Real)) or not 0 < float(level) < 1:
        raise ValueError(f"{name} must be a number between 0 and 1, such as 0.9, got {level!r}.")
    return _parse_decimal(str(level))


def parse_levels(levels: object, name: str = "coverage") -> tuple[list[Fraction], bool]:
    """The levels, and whether the argument is a sequence."""
    if isinstance(levels, str) or not np.iterable(levels):
        return [parse_level(levels, name)], False
    parsed = [parse_level(level, name) for level in levels]
    if not parsed or len(set(parsed)) < len(parsed):
        raise ValueError(f"{name} must list at least one level, without duplicates, got {levels!r}.")
    return parsed, True


def compute_rank[Count: (int, np.ndarray)](count: Count, level: Fraction) -> Count:
    """k = ceil((n + 1) level). A new score is at most the k-th smallest of n with at least that probability."""
    rank: Count = -(-(count + 1) * level.numerator // level.denominator)
    return rank


@lru_cache(maxsize=4096)
def compute_tolerance_rank(count: int, level: Fraction, confidence: float | None) -> int:
    """The smallest k whose k-th smallest of n scores covers `level` of new scores with probability `confidence`.

    That coverage follows Beta(k, n + 1 - k) (Wilks 1941; Vovk 2012). The result is n + 1 if no score is enough, and
    the conformal rank if `confidence` is None.
    """
    if confidence is None:
        return compute_rank(count, level)
    significance = (1 - confidence) * (1 + _PROBABILITY_TOLERANCE)
    ranks = range(1, count + 1)
    return 1 + bisect_left(ranks, True, key=lambda rank: betainc(rank, count + 1 - rank, float(level)) <= significance)


def select_threshold(sorted_scores: np.ndarray, level: Fraction, confidence: float | None = None) -> float:
    """The score at the conformal rank, or infinity if the rank exceeds the number of scores."""
    rank = compute_tolerance_rank(len(sorted_scores), level, confidence)
    return float(sorted_scores[rank - 1]) if rank <= len(sorted_scores) else math.inf


def compute_min_rows(level: Fraction, confidence: float | None = None) -> int:
    """The smallest n whose rank is at most n, so that the threshold is finite."""
    if confidence is None:
        return math.ceil(level / (1 - level))
    return count_error_free_rows(float(1 - level), 1 - confidence)


def count_error_free_rows(error_rate: float, significance: float) -> int:
    """The smallest n for which n rows without an error have a probability of at most `significance`."""
    return math.ceil(math.log(significance * (1 + _PROBABILITY_TOLERANCE)) / math.log1p(-error_rate))


def compute_effective_size(weights: np.ndarray) -> float:
    """Kish's effective sample size: the number of equal weights that give a mean with the same variance."""
    scaled = weights / weights.max()
    return float(scaled.sum() ** 2 / (scaled @ scaled))


def format_level_suffix(level: float | Fraction) -> str:
    """0.9 as '90' and 0.975 as '97_5', for column and metric names."""
    return f"{float(level) * 100:.10f}".rstrip("0").rstrip(".").replace(".", "_")
