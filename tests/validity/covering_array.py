"""A small list of cases in which every pair of option values that `fit` accepts occurs at least once."""

from dataclasses import replace
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from tests.validity.audit_cases import OPTIONS, Case, draw_sample, fit_case, make_base_model

_FEATURES = [name for name in OPTIONS if name not in ("method", "score")]


class CoveringArray(NamedTuple):
    cases: list[Case]
    refusals: dict  # from a pair of (option, value) items to the error message


class ModelCalled(BaseException):
    """Stops `fit` once it has validated its parameters."""


def _raise_model_called(*args, **kwargs):
    raise ModelCalled


@cache
def find_refusal(case):
    """The message with which `fit` refuses the case, or None."""
    rng = np.random.default_rng(0)
    base = make_base_model(case, rng)
    model = base.estimator if case.frozen else base
    model.__class__ = _make_probe_class(type(model))
    try:
        fit_case(case, base, draw_sample(case, 30, rng), seed=0)
    except ModelCalled:
        return None
    except (TypeError, ValueError) as error:
        return str(error)
    raise AssertionError(f"fit never called the model for {case}.")


@cache
def _make_probe_class(model_class):
    methods = {"memorize_rows": _raise_model_called, "recall_rows": _raise_model_called}
    return type(model_class.__name__, (model_class,), methods)


def list_all_pairs():
    return [
        ((first, first_value), (second, second_value))
        for first, second in combinations(OPTIONS, 2)
        for first_value, second_value in product(OPTIONS[first], OPTIONS[second])
    ]


def get_pairs(case):
    return set(combinations(((name, getattr(case, name)) for name in OPTIONS), 2))


@cache
def build_covering_array():
    """Each pair of optional features gets an inductive case of its own, where no third option can mask a fault and the
    calibration rows are many. The pairs with a method or a score are then packed greedily.
    """
    cases, refusals, pending = [], {}, set(list_all_pairs())
    for pair in sorted(list_all_pairs(), key=lambda pair: not _is_feature_pair(pair)):
        if pair not in pending:
            continue
        fixed = dict(pair)
        candidates = [
            Case(**{"method": method, "score": score} | fixed)
            for method, score in product(OPTIONS["method"], OPTIONS["score"])
        ]
        case = next((candidate for candidate in candidates if find_refusal(candidate) is None), None)
        if case is None:
            refusals[pair] = find_refusal(candidates[0])
            continue
        for name in _FEATURES:
            if name not in fixed and not _is_feature_pair(pair):
                case = _select_value(case, name, pending)
        cases.append(case)
        pending -= get_pairs(case)
    return CoveringArray(cases, refusals)


def _is_feature_pair(pair):
    return all(name in _FEATURES and value != getattr(Case, name) for name, value in pair)


def _select_value(case, name, pending):
    """The accepted value of one option that covers the most pending pairs."""
    variants = [replace(case, **{name: value}) for value in OPTIONS[name]]
    variants.sort(key=lambda variant: -len(get_pairs(variant) & pending))
    return next(variant for variant in variants if find_refusal(variant) is None)
