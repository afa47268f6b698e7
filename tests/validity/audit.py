"""Compare simulated coverage with the level that `guarantee_` states, for every pair of options that `fit` accepts.

Run `python -m tests.validity.audit`, optionally with words that select cases, such as `cv+ groups`.
"""

import math
import re
import sys
import warnings
import zlib
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.stats import binom
from threadpoolctl import threadpool_limits

from conformalize import ConformalWarning
from conformalize.estimators.methods import METHODS
from conformalize.resampling.resamplers import LeaveOneOut
from tests.binomial import TAIL_PROBABILITY
from tests.validity.audit_cases import (
    CATEGORY_COLUMN,
    CLASS_COUNT,
    DECAY,
    GROUP_SIZE,
    compute_true_ratio,
    draw_sample,
    fit_case,
    make_base_model,
)
from tests.validity.covering_array import build_covering_array, list_all_pairs

APPROXIMATION_MARGIN = 0.02  # what "near" or "about" a level allows, beyond sampling error
_TARGET_TRIALS = 6000  # a tolerance of about 0.02
_AUXILIARY_SCORES = {"normalized", "cqr", "auto"}


class Guarantee(NamedTuple):
    level: float
    is_approximate: bool
    is_conservative: bool
    is_by_category: bool
    is_by_class: bool
    is_joint: bool


class Measurement(NamedTuple):
    """Of one fit, on one stratum of the test rows."""

    coverage: float
    min_coverage: float
    max_coverage: float
    variance: float


class Result(NamedTuple):
    stratum: str
    coverage: float
    min_coverage: float  # with the statistical tolerance
    max_coverage: float

    @property
    def is_consistent(self):
        return self.min_coverage <= self.coverage <= self.max_coverage

    def __str__(self):
        relation = "in" if self.is_consistent else "OUTSIDE"
        return f"{self.stratum}: {self.coverage:.3f} {relation} [{self.min_coverage:.3f}, {self.max_coverage:.3f}]"


def parse_guarantee(text):
    """The level is the highest in the first sentence: for cv+ that is the level in practice, not the worst case."""
    claim = re.split(r"\.(?: |$)", text)[0]
    levels = re.findall(r"(?:at least|near|about|above) (0(?:\.\d+)?)", claim)
    return Guarantee(
        level=max(map(float, levels)),
        is_approximate=bool(re.search(r"near 0|about 0|is only approximate|make this approximate", text)),
        is_conservative="above" in claim or "is not reachable" in text,
        is_by_category=bool(re.search(r"within each (Mondrian category|series)", text)),
        is_by_class="within each class" in text,
        is_joint="all targets at once" in text,
    )


def compute_coverage_mask(case, model, sample):
    """`(rows, targets)`. An online method predicts each row before it gets the label."""
    is_online = METHODS[case.method].is_online
    frame = model.backtest(sample.X, sample.y) if is_online else model.predict_frame(sample.X)
    if not case.is_regression:
        return frame.select(pl.col("prediction_set").list.contains(pl.Series(sample.y))).to_numpy()
    lower, upper = (frame.select(pl.selectors.ends_with(name)).to_numpy() for name in ("lower", "upper"))
    y = sample.y.reshape(len(frame), -1)
    return (lower <= y) & (y <= upper)


def list_strata(guarantee, sample):
    """The masks of the test rows on which the guarantee holds separately."""
    if guarantee.is_by_class:
        return {f"class {label}": sample.y == label for label in range(CLASS_COUNT)}
    if guarantee.is_by_category:
        return {f"category {category}": sample.X[:, CATEGORY_COLUMN] == category for category in (0, 1)}
    return {"all rows": np.ones(len(sample.y), bool)}


def measure_stratum(case, model, guarantee, is_covered, in_stratum, ratios):
    level, fraction = guarantee.level, in_stratum.mean()
    unit_count = min(model.n_calibration_, (1 + DECAY) / (1 - DECAY)) if case.decay else model.n_calibration_
    unit_count /= GROUP_SIZE if case.groups else 1
    # The variance of a weighted mean over the calibration rows, as an expectation over the test distribution.
    variance = np.mean((ratios * (is_covered - level) ** 2)[in_stratum]) / (fraction * unit_count)
    if METHODS[case.method].is_online:  # feedback corrects the error of the initial threshold
        variance = 0.0
    variance += level * (1 - level) / in_stratum.sum()
    margin = APPROXIMATION_MARGIN * guarantee.is_approximate
    # Each of two tails rounds up by at most the test row's weight and that of one calibration row.
    rounding = 2 * (1 + model.state_.config.is_weighted) * ratios[in_stratum].mean() / (fraction * unit_count)
    # With joint coverage, one row can miss in both tails.
    max_coverage = level + margin + rounding + guarantee.is_joint * ((1 - level) / 2) ** 2
    has_ties = case.discrete_y or case.unseen_labels
    if has_ties or guarantee.is_conservative or case.method.endswith("minmax"):
        max_coverage = 1.0
    return Measurement(is_covered[in_stratum].mean(), level - margin, min(max_coverage, 1.0), variance)


def get_sizes(case):
    """The numbers of training rows and test rows, and the maximum number of repetitions."""
    method = METHODS[case.method]
    has_auxiliary_model = case.score[1] in _AUXILIARY_SCORES
    if isinstance(method.resampler, LeaveOneOut):
        row_count = 60 * (GROUP_SIZE if case.groups else 1)
        is_slow = has_auxiliary_model or case.unseen_labels
        return row_count, 300, 2 if is_slow else 10
    if case.unseen_labels:  # the number of classes grows with the rows
        return 900, 1500, 2 if has_auxiliary_model else 8
    if method.resampler.is_single_split:
        return 4200, 6000, 4 if has_auxiliary_model else 30
    return 1800, 3000, 1 if has_auxiliary_model else 6


def simulate_fit(case, rng):
    """A measurement for each stratum and target."""
    row_count, test_row_count, _ = get_sizes(case)
    model = fit_case(case, make_base_model(case, rng), draw_sample(case, row_count, rng), int(rng.integers(2**31)))
    guarantee, sample = parse_guarantee(model.guarantee_), draw_sample(case, test_row_count, rng, is_test=True)
    expected_scope = (case.mondrian == "column", case.mondrian == "class", case.multioutput == "joint")
    assert (guarantee.is_by_category, guarantee.is_by_class, guarantee.is_joint) == expected_scope, model.guarantee_
    is_covered = compute_coverage_mask(case, model, sample)
    if guarantee.is_joint:
        is_covered = is_covered.all(axis=1, keepdims=True)
    ratios = compute_true_ratio(sample.X) if case.likelihood_ratio else np.ones(test_row_count)
    measurements = {}
    for name, in_stratum in list_strata(guarantee, sample).items():
        for target, column in enumerate(is_covered.T):
            label = f"{name}, target {target}" if is_covered.shape[1] > 1 else name
            measurements[label] = measure_stratum(case, model, guarantee, column, in_stratum, ratios)
    return measurements


def count_trials(measurements):
    """The number of independent rows whose mean coverage has the variance of the mean of these measurements."""
    _, level, _, variance = np.mean(measurements, axis=0)
    return math.ceil(len(measurements) * level * (1 - level) / variance)


def audit_case(case):
    rng, strata = np.random.default_rng(zlib.crc32(str(case).encode())), defaultdict(list)
    with warnings.catch_warnings(action="ignore", category=ConformalWarning):
        for _ in range(get_sizes(case)[2]):
            for name, measurement in simulate_fit(case, rng).items():
                strata[name].append(measurement)
            if min(map(count_trials, strata.values())) >= _TARGET_TRIALS:
                break
    results = []
    for name, measurements in strata.items():
        (coverage, low, high, _), trials = np.mean(measurements, axis=0), count_trials(measurements)
        min_hits, max_hits = binom.ppf(TAIL_PROBABILITY, trials, low), binom.isf(TAIL_PROBABILITY, trials, high)
        results.append(Result(name, coverage, min_hits / trials, max_hits / trials))
    return results


def run_audit(words):
    """Print the result of every case whose description has all the words, and return the number of failures."""
    cases, refusals = build_covering_array()
    selected = [case for case in cases if set(words) <= set(str(case).split())]
    failure_count = 0
    for case in selected:
        results = audit_case(case)
        is_consistent = all(result.is_consistent for result in results)
        failure_count += not is_consistent
        print("ok  " if is_consistent else "FAIL", case, "|", "; ".join(map(str, results)), flush=True)
    for message, count in Counter(refusals.values()).most_common():
        print(f"refused in {count} pairs: {message}")
    accepted_count = len(list_all_pairs()) - len(refusals)
    print(f"{accepted_count} accepted pairs in {len(cases)} cases, and {len(refusals)} refused pairs.")
    print(f"{failure_count} of {len(selected)} simulated cases failed.")
    return failure_count


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(run_audit(sys.argv[1:]) > 0)
