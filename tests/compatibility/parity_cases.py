"""The fits whose intervals and sets must not change between releases, and the writer of their recording.

    python -m tests.compatibility.parity_cases

records the cases that `regions.npz` lacks, and keeps its existing entries. This module uses only public names.
"""

import itertools
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from lightgbm import LGBMClassifier
from sklearn.linear_model import LogisticRegression, Ridge

from conformalize import conformal_step
from tests.storage import stored_objects
from tests.storage.stored_objects import Case, around, define_case, distance, fit_frozen, make_lightgbm, predict_region

RECORDING_PATH = Path(__file__).parent / "regions.npz"
LEVELS = [stored_objects.COVERAGE, 0.85]
CONTAINERS = ["array", "pandas", "polars"]

# Methods that take any score, with the parameters that keep them fast.
REGRESSION_METHODS = {
    "inductive": {},
    "naive": {},
    "cv+": {"cv": 3},
    "cv_minmax": {"cv": 3},
    "jackknife": {"row_count": 14},
    "jackknife+": {"row_count": 14},
    "jackknife_minmax": {"row_count": 14},
    "jackknife+ab": {"n_resamples": 8},
    "jackknife+ab_minmax": {"n_resamples": 8},
    "aci": {},
    "pid": {"row_count": 240},
    "enbpi": {"n_resamples": 8},
}
CLASSIFICATION_METHODS = {"inductive": {}, "naive": {}, "cv+": {"cv": 3}, "jackknife+": {"row_count": 14}, "aci": {}}
REGRESSION_SCORES = ["absolute", "signed", "relative", "normalized", "cqr", "auto", "custom"]
CLASSIFICATION_SCORES = ["lac", "margin", "aps", "raps", "saps", "top_k", "auto", "custom"]
# These fit no iterative model or tree with Ridge, so results differ between machines only by rounding.
CLOSED_FORM_SCORES = ["absolute", "signed", "relative", "custom"]


def generate_score_cases(task, model, target, methods, score_names, custom_score):
    """Yield every method with every score. The containers rotate, so each method and each score meets all three."""
    for (method_index, method), (score_index, name) in itertools.product(enumerate(methods), enumerate(score_names)):
        container = CONTAINERS[(method_index + score_index) % len(CONTAINERS)]
        params = {"row_count": 120, "nonconformity": custom_score if name == "custom" else name} | methods[method]
        yield f"{task}-{method}-{name}-{container}", define_case(model, method, container, target, **params)


def generate_default_cases(task, model, target, methods):
    """Yield methods with their default score and resampling, on every container."""
    for method, container in itertools.product(methods, CONTAINERS):
        yield f"{task}-{method}-default-{container}", define_case(model, method, container, target, row_count=160)


def generate_option_cases(task, model, target, booster, methods):
    """Yield each method with Mondrian categories, groups, sample weights, LightGBM and several targets."""
    for method, method_params in methods.items():
        params = {"target": target, "row_count": 120} | method_params
        row_indices = np.arange(params["row_count"])
        options = {
            "mondrian": {"mondrian": "side"},
            "groups": {"fit_params": {"groups": row_indices // 2}},
            "sample_weight": {"fit_params": {"sample_weight": 1.0 + row_indices % 3}},
        }
        if task == "regression":
            options["two_targets"] = {"target": "two_numbers"}
            options["joint_targets"] = {"target": "two_numbers", "multioutput": "joint"}
        else:
            options["allow_empty"] = {"allow_empty": True}
            if method != "aci":  # online methods refuse mondrian="class"
                options["mondrian_class"] = {"mondrian": "class"}
        for name, option in options.items():
            yield f"{task}-{method}-{name}", define_case(model, method, **params | option)
        yield f"{task}-{method}-lightgbm", define_case(booster, method, "polars_text", **params)


def generate_split_cases(task, model, target, score_names):
    """Yield each score with the options that need a single split."""
    for name in score_names:
        if name == "custom":
            continue
        define_score_case = partial(define_case, model, target=target, row_count=200, nonconformity=name)
        ratio = stored_objects.compute_likelihood_ratio
        yield f"{task}-decay-{name}", define_score_case(decay=0.98)
        yield f"{task}-likelihood_ratio-{name}", define_score_case(likelihood_ratio=ratio)
        yield f"{task}-frozen-{name}", Case(partial(fit_frozen, model, nonconformity=name), "pandas", target, 200)


def collect_cases():
    regression = ("regression", Ridge(), "number")
    classification = ("classification", LogisticRegression(), "text_label")
    regression_methods = REGRESSION_METHODS | {"cqr": {}, "auto": {"cv": 2}}
    classification_methods = CLASSIFICATION_METHODS | {"aps": {}, "raps": {}, "auto": {"cv": 2}}
    generators = [
        generate_score_cases(*regression, REGRESSION_METHODS, REGRESSION_SCORES, (distance, around)),
        generate_score_cases(*classification, CLASSIFICATION_METHODS, CLASSIFICATION_SCORES, np.negative),
        generate_default_cases(*regression, ["inductive", "cqr", "cv+", "jackknife+ab", "auto"]),
        generate_default_cases(*classification, ["inductive", "aps", "raps", "cv+", "auto"]),
        generate_option_cases(*regression, make_lightgbm(), regression_methods),
        generate_option_cases(*classification, make_lightgbm(LGBMClassifier), classification_methods),
        generate_split_cases(*regression, REGRESSION_SCORES),
        generate_split_cases(*classification, CLASSIFICATION_SCORES),
    ]
    stored_cases = {
        f"stored-{name}": case
        for name, case in stored_objects.CASES.items()
        if not name.startswith(("monitor_", "martingale_"))
    }
    return dict(itertools.chain(*generators)) | stored_cases


CASES = collect_cases()


def get_tolerance(name):
    """Return the relative tolerance for the case `name`."""
    return 1e-9 if set(name.split("-")) & set(CLOSED_FORM_SCORES) else 1e-6


def compute_regions(case):
    """Fit the case, and return its bounds or sets for new rows."""
    model = case.build_object()
    if hasattr(model, "update"):
        return np.array(stored_objects.compute_online_outputs(model, case)["regions"])
    # A set has few possible values, so it takes more rows to detect a changed threshold.
    X, _ = case.generate_test_rows(row_count=200 if hasattr(conformal_step(model), "classes_") else 6)
    return predict_region(model, X, LEVELS)


def record_missing_cases():
    regions = dict(np.load(RECORDING_PATH)) if RECORDING_PATH.exists() else {}
    regions |= {name: compute_regions(case) for name, case in CASES.items() if name not in regions}
    np.savez_compressed(RECORDING_PATH, **regions)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    record_missing_cases()
