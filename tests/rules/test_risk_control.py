"""Each search for a threshold against a plain oracle."""

import math
from fractions import Fraction

import numpy as np
import pytest
from scipy.stats import binom

from conformalize.data.ranks import compute_min_rows, compute_tolerance_rank
from conformalize.rules.certification import certify_constraint, compute_loss_curve
from conformalize.rules.constraints import Constraint
from conformalize.rules.risk_tests import RiskTest, plan_starts


def draw_candidates(seed, shape, decimals=2):
    generator = np.random.default_rng(seed)
    scores = generator.random(shape).round(decimals)
    return scores, generator.random(shape) < scores


def compute_hamming_loss(y_true, y_pred):
    return (y_true != y_pred).reshape(len(y_true), -1).mean(axis=1)


@pytest.mark.parametrize("level", ["1/2", "4/5", "9/10"])
@pytest.mark.parametrize("confidence", ["1/4", "1/2", "3/4", "9/10", "99/100"])
def test_tolerance_rank_small_counts_equals_exact_arithmetic(level, confidence):
    level, confidence = Fraction(level), Fraction(confidence)
    for count in range(60):
        terms = [math.comb(count, k) * level**k * (1 - level) ** (count - k) for k in range(count + 1)]
        expected = next(rank for rank in range(1, count + 2) if sum(terms[:rank]) >= confidence)
        assert compute_tolerance_rank(count, level, float(confidence)) == expected
        assert (expected <= count) == (count >= compute_min_rows(level, float(confidence)))


@pytest.mark.parametrize("is_binary", [True, False])
def test_reject_hypotheses_equals_plain_p_values(is_binary):
    counts, sums = (
        grid.ravel() for grid in np.meshgrid(np.arange(1, 400, 7), np.arange(0, 60, 1 if is_binary else 0.7))
    )
    counts, sums = counts[sums < counts], sums[sums < counts]
    p_values = binom.cdf(np.ceil(sums.round(6)), counts, 0.1)
    if not is_binary:
        risks = np.clip(sums / counts, 1e-300, 0.1)
        divergences = risks * np.log(risks / 0.1) + (1 - risks) * np.log((1 - risks) / 0.9)
        p_values = np.minimum(np.e * p_values, np.exp(-counts * divergences))
    assert RiskTest(sums, counts, 0.1, is_binary).reject_hypotheses(0.05).tolist() == (p_values <= 0.05).tolist()


@pytest.mark.parametrize("row_count", [1, 40, 100, 300, 5000, 10**7])
def test_plan_starts_any_row_count_spends_significance_once(row_count):
    counts, significances = plan_starts(row_count, 0.05, 0.1)
    assert significances.sum() == pytest.approx(0.1)
    assert (np.diff(counts) > 0).all()
    assert 1 <= counts[0] <= counts[-1] <= row_count


@pytest.mark.parametrize("seed", range(12))
def test_certify_precision_equals_plain_fallback_procedure(seed):
    scores, is_relevant = draw_candidates(seed, 1500, decimals=1 + seed % 3)
    is_relevant[scores > 0.985] = seed % 2  # errors at the top break the first run
    starts = list(zip(*plan_starts(1500, 0.15, 0.1), strict=True))
    significance, expected = 0.0, []
    for threshold in np.unique(scores)[::-1]:
        count, errors = (scores >= threshold).sum(), (~is_relevant[scores >= threshold]).sum()
        while starts and starts[0][0] <= count:
            significance += starts.pop(0)[1]
        if binom.cdf(errors, count, 0.15) <= significance and significance:
            expected.append(count)
        else:
            significance = 0.0
    ranges = certify_constraint(Constraint("precision", 0.85), scores, is_relevant, 0.9, True).ranges
    counts = [(scores >= threshold).sum() for threshold in np.unique(scores)[::-1]]
    bounds = [((scores >= high).sum(), (scores >= low).sum()) for low, high in ranges]
    assert [count for count in counts if any(first <= count <= last for first, last in bounds)] == expected
    assert expected or not seed % 2


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("bound", ["1/2", "9/10"])
def test_certify_multilabel_recall_equals_exact_conformal_risk_control(seed, bound):
    scores, is_relevant = draw_candidates(seed, (39, 3))
    rows = [row[mask] for row, mask in zip(scores, is_relevant, strict=True) if mask.any()]
    expected = max(
        threshold
        for threshold in scores.ravel()
        if sum(Fraction(int((row >= threshold).sum()), len(row)) for row in rows) >= (len(rows) + 1) * Fraction(bound)
    )
    constraint = Constraint("recall", float(Fraction(bound)))
    assert certify_constraint(constraint, scores, is_relevant, None, True).ranges == [(0.0, expected)]


@pytest.mark.parametrize(
    ("metric", "label_count"), [("precision", 4), (compute_hamming_loss, 4), (compute_hamming_loss, 1)]
)
def test_loss_curve_with_ties_equals_losses_at_each_threshold(metric, label_count):
    scores, is_relevant = draw_candidates(0, (200, label_count), decimals=1)
    constraint = Constraint(metric, 0.5)
    curve = compute_loss_curve(constraint, scores, is_relevant)
    assert len(curve.lows) == len(np.unique(scores)) + 1
    for low, high, loss_sum, row_count in zip(*curve, strict=True):
        for threshold in (low, high) if low <= high else ():
            losses = constraint.compute_losses(is_relevant, scores >= threshold)
            assert np.nansum(losses) == pytest.approx(loss_sum)
            assert np.isfinite(losses).sum() == row_count
