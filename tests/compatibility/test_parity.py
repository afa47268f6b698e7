"""With the same data and seeds, every method gives the bounds and sets that version 0.1.0 gave."""

import re
from dataclasses import replace

import numpy as np
import pytest

from conformalize.estimators.methods import METHODS
from conformalize.resampling.resamplers import SingleSplit
from tests.compatibility.parity_cases import CASES, RECORDING_PATH, compute_regions, get_tolerance

pytestmark = pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")


@pytest.fixture(scope="module")
def recording():
    with np.load(RECORDING_PATH) as regions:
        yield regions


# Their sets can be larger now, because a label occurs once.
WIDENED_CASES = [name for name in CASES if name.startswith("classification-jackknife+")]
# Repeated rows have other uniform variates, and sets contain a threshold's decision. test_guarantee.py covers both.
CORRECTED_CASES = ["stored-input_documents", "stored-classification_fixed_threshold"]

# Their Pipeline drops columns that the auxiliary models used to read. tests/models/test_model_features.py covers them.
RESTRICTED_CASES = ["stored-score_normalized", "stored-auto_regression_text", "stored-auto_classification_text"]
# These have enough rows for `auto` to fit its kernel model, whose basis is no longer centered on training rows.
KERNEL_CASES = [
    *(name for name in CASES if "-auto-default-" in name),
    "regression-naive-auto-array",
    "regression-jackknife+ab-auto-array",
    "regression-jackknife+ab_minmax-auto-pandas",
    "regression-pid-auto-array",
    "regression-enbpi-auto-pandas",
    "regression-decay-auto",
    "regression-likelihood_ratio-auto",
    "classification-naive-auto-pandas",
    "stored-auto_regression_two_targets",
    "stored-auto_regression_sparse",
]
# Their series now share windows of scaled scores. tests/estimators/test_forecasting.py covers them.
PANEL_CASES = [name for name in CASES if re.search(r"(aci|pid|enbpi)-mondrian|online_.*_panel", name)]
CHANGED_CASES = WIDENED_CASES + CORRECTED_CASES + RESTRICTED_CASES + KERNEL_CASES + PANEL_CASES


@pytest.fixture(autouse=True)
def disable_online_refit(monkeypatch):
    """Online methods now refit on all rows. Without that, their thresholds must equal the recorded ones."""
    for name in ("aci", "pid"):
        monkeypatch.setitem(METHODS, name, replace(METHODS[name], resampler=SingleSplit()))


def compute_mean_size(regions):
    return regions.mean() if regions.dtype == bool else np.abs(regions - regions.mean(axis=-1, keepdims=True)).mean()


@pytest.mark.parametrize("name", KERNEL_CASES)
def test_fit_auto_with_recorded_seed_gives_regions_of_similar_size(name, recording):
    regions = compute_regions(CASES[name])
    assert regions.shape == recording[name].shape
    assert compute_mean_size(regions) == pytest.approx(compute_mean_size(recording[name]), rel=0.25)


@pytest.mark.parametrize("name", WIDENED_CASES)
def test_fit_with_recorded_seed_contains_recorded_sets(name, recording):
    assert (compute_regions(CASES[name]) >= recording[name]).all()


@pytest.mark.parametrize("name", [name for name in CASES if name not in CHANGED_CASES])
def test_fit_with_recorded_seed_gives_recorded_regions(name, recording):
    np.testing.assert_allclose(compute_regions(CASES[name]), recording[name], rtol=get_tolerance(name), strict=True)


def test_recording_has_exactly_the_defined_cases(recording):
    assert set(recording) == set(CASES)
