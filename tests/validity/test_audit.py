"""The quick part of the audit. `python -m tests.validity.audit` runs all of it."""

from dataclasses import replace

import pytest

from conformalize.rules import guarantee, thresholds
from tests.validity.audit import audit_case, parse_guarantee
from tests.validity.audit_cases import OPTIONS, Case
from tests.validity.covering_array import build_covering_array, find_refusal, get_pairs, list_all_pairs

LAC = ("classification", "lac")


def find_failures(cases):
    return [f"{case} | {result}" for case in cases for result in audit_case(case) if not result.is_consistent]


def test_covering_array_every_pair_is_simulated_or_refused():
    cases, refusals = build_covering_array()
    simulated = set().union(*map(get_pairs, cases))
    assert simulated == set(list_all_pairs()) - set(refusals)
    assert {case.method for case in cases} == set(OPTIONS["method"])
    assert not any(map(find_refusal, cases))
    assert "frozen model cannot" in refusals[("method", "cv+"), ("frozen", True)]


@pytest.mark.parametrize("method", OPTIONS["method"])
def test_guarantee_every_method_with_most_options_matches_coverage(method):
    cases = [case for case in build_covering_array().cases if case.method == method]
    assert find_failures([max(cases, key=lambda case: len(str(case).split()))]) == []


@pytest.mark.parametrize(
    "case",
    [
        Case(score=LAC, mondrian="column", unseen_labels="clustered"),
        Case(score=LAC, likelihood_ratio=True, unseen_labels="clustered"),
        Case(score=LAC, groups=True, unseen_labels="many"),
        Case(score=LAC, mondrian="class", likelihood_ratio=True),
        Case(decay=True, likelihood_ratio=True),
        Case(frozen=True, multioutput="joint"),
    ],
    ids=str,
)
def test_guarantee_interacting_options_matches_coverage(case):
    assert find_failures([case]) == []


@pytest.mark.parametrize("error", [-0.04, 0.04])
def test_audit_misstated_level_fails(error, monkeypatch):
    def describe_other_level(settings, *args):
        return guarantee.describe_guarantee(replace(settings, claim=f"Coverage is at least {0.8 + error:g}"), *args)

    monkeypatch.setattr(thresholds, "describe_guarantee", describe_other_level)
    assert len(find_failures([Case()])) == 1


@pytest.mark.parametrize(
    ("text", "level", "is_approximate"),
    [
        ("Coverage is at least 0.8, on average over the 1,000 calibration rows.", 0.8, False),
        ("Coverage is at least about 0.6, and near 0.8 in practice.", 0.8, True),
        ("Coverage is at least about 0.65. The requested 0.8 is not reachable.", 0.65, True),
    ],
)
def test_parse_guarantee_any_claim_gives_stated_level(text, level, is_approximate):
    assert parse_guarantee(text)[:2] == (level, is_approximate)
