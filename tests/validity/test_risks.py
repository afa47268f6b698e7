"""The guarantees of risk control, simulated on finite populations whose true risk is known at every threshold."""

import numpy as np
import pytest

from conformalize import conformal_model, from_function
from conformalize.rules.constraints import Constraint
from tests.binomial import assert_rate

TRIALS = 300
POPULATION_SIZE = 10_000


def compute_cost(y_true, y_pred):
    return np.where(y_true, 1.0 * ~y_pred, 0.3 * y_pred).reshape(len(y_true), -1).mean(axis=1)


def make_population(compute_probability=lambda scores: scores, label_count=None, decimals=12):
    generator = np.random.default_rng(0)
    scores = generator.random((POPULATION_SIZE, label_count) if label_count else POPULATION_SIZE).round(decimals)
    return scores, generator.random(scores.shape) < compute_probability(scores)


def simulate_risks(population, constraints, row_count, confidence=None, trial_count=TRIALS):
    """`(trials, constraints)`: the true risk at each fitted threshold. NaN if `fit` certifies no threshold."""
    scores, y = population
    X, classes = scores, range(scores.shape[-1])
    if scores.ndim == 1:
        X, classes = np.column_stack([1 - scores, scores]), [False, True]
    model = conformal_model(
        from_function(np.asarray, list(classes)), "risk_control", constraints=constraints, confidence=confidence
    )
    risks = np.full((trial_count, len(constraints)), np.nan)
    for trial in range(trial_count):
        rows = np.random.default_rng(trial).integers(POPULATION_SIZE, size=row_count)
        try:
            is_selected = scores >= model.fit(X[rows], y[rows]).threshold_
        except ValueError as error:
            if "No threshold certifies" not in str(error):
                raise
            continue
        risks[trial] = [np.nanmean(Constraint(*item).compute_losses(y, is_selected)) for item in constraints.items()]
    return risks


@pytest.mark.parametrize(("metric", "bound"), [("recall", 0.9), ("false_positive_rate", 0.1)])
def test_monotone_risk_in_expectation_is_within_one_rank_of_bound(metric, bound):
    risks = simulate_risks(make_population(), {metric: bound}, 60)
    margin = 4 * risks.std() / TRIALS**0.5
    assert 0.1 - 1 / 30 - margin <= risks.mean() <= 0.1 + margin
    assert risks.mean() > 0.07


@pytest.mark.parametrize(("metric", "bound"), [("recall", 0.9), ("false_positive_rate", 0.1)])
def test_monotone_risk_with_confidence_is_violated_at_nominal_rate(metric, bound):
    risks = simulate_risks(make_population(), {metric: bound}, 2000, confidence=0.8)
    assert_rate((risks > 0.1).sum(), TRIALS, 0.18, 0.2)


def test_recall_with_probabilities_under_one_percent_is_tight():
    scores, y = make_population()
    risks = simulate_risks((scores / 1000, y), {"recall": 0.9}, 2000, trial_count=20)
    assert risks.mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("decimals", [12, 2])
def test_precision_with_confidence_is_violated_near_nominal_rate(decimals):
    risks = simulate_risks(make_population(decimals=decimals), {"precision": 0.8}, 2000, confidence=0.7)
    assert_rate((risks > 0.2).sum(), TRIALS, 0.18, 0.3)


def test_precision_just_under_bound_at_every_threshold_is_rarely_certified():
    scores = np.arange(POPULATION_SIZE) / POPULATION_SIZE
    y = np.arange(POPULATION_SIZE) % 5 != 4
    risks = simulate_risks((scores, y), {"precision": 0.801}, 300, confidence=0.7)
    assert_rate(np.isfinite(risks).sum(), TRIALS, 0.12, 0.3)


def test_precision_with_errors_among_highest_scores_finds_later_range():
    population = make_population(lambda scores: np.where(scores > 0.97, 0.2, np.minimum(scores + 0.3, 1)))
    risks = simulate_risks(population, {"precision": 0.85}, 2000, confidence=0.7, trial_count=100)
    assert_rate((risks > 0.15).sum(), 100, 0.02, 0.3)
    assert np.isfinite(risks).mean() > 0.9


def test_several_constraints_hold_together():
    constraints = {"recall": 0.6, "false_positive_rate": 0.3, "precision": 0.7}
    risks = simulate_risks(make_population(), constraints, 1500, confidence=0.4)
    assert_rate((risks > [0.4, 0.3, 0.3]).any(axis=1).sum(), TRIALS, 0.17, 0.2)  # only recall, with a third, is tight


def test_multilabel_recall_in_expectation_is_within_one_row_of_bound():
    risks = simulate_risks(make_population(np.square, 4), {"recall": 0.8}, 50)
    margin = 4 * risks.std() / TRIALS**0.5
    assert 0.2 - 2 / 40 - margin <= risks.mean() <= 0.2 + margin


@pytest.mark.parametrize(
    ("label_count", "metric", "bound", "max_risk"),
    [(None, compute_cost, 0.2, 0.2), (3, compute_cost, 0.2, 0.2), (3, "precision", 0.8, 0.2), (3, "recall", 0.8, 0.2)],
)
def test_bounded_loss_with_confidence_holds_and_is_near_bound(label_count, metric, bound, max_risk):
    risks = simulate_risks(make_population(label_count=label_count), {metric: bound}, 2000, 0.7, trial_count=100)
    assert_rate((risks > max_risk).sum(), 100, 0, 0.3)
    assert max_risk - 0.025 < risks.mean() < max_risk


def test_accepted_error_with_confidence_is_violated_near_nominal_rate_and_accepts_most_of_oracle():
    generator = np.random.default_rng(0)
    X = generator.dirichlet(np.full(4, 0.1), POPULATION_SIZE)
    y = (X.cumsum(axis=1) < generator.random((POPULATION_SIZE, 1))).sum(axis=1)
    order = np.argsort(-X.max(axis=1))
    true_risks = np.cumsum((X.argmax(axis=1) != y)[order]) / np.arange(1, POPULATION_SIZE + 1)
    model = conformal_model(from_function(np.asarray, range(4)), "risk_control", constraints={"accepted_error": 0.02})
    counts = []
    for trial in range(TRIALS):
        rows = np.random.default_rng(trial).integers(POPULATION_SIZE, size=4000)
        counts.append((X.max(axis=1) >= model.fit(X[rows], y[rows]).threshold_).sum())
    assert_rate((true_risks[np.array(counts) - 1] > 0.02).sum(), TRIALS, 0.05, 0.1)
    assert np.mean(counts) >= 0.8 * np.flatnonzero(true_risks <= 0.02).max()
