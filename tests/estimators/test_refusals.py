import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, LeaveOneOut, ShuffleSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline

from conformalize import ConformalClassifier, ConformalRegressor, conformal_model, from_function
from conformalize.estimators.methods import METHODS
from conformalize.scores import CQR, RAPS, Normalized
from tests.synthetic import SCORES, CentroidClassifier, make_classification_data, make_regression_data

X, Y = make_regression_data(60)
FROZEN = FrozenEstimator(Ridge().fit(X, Y))
TASKS = {
    "regression": (ConformalRegressor, Ridge(), (X, Y)),
    "classification": (ConformalClassifier, CentroidClassifier(), make_classification_data(60)),
}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_fit_unsupported_method_and_score_raises(method, task):
    estimator_class, base, rows = TASKS[task]
    for score in {name for names in SCORES.values() for name in names}:
        if method.get_default_score(task) is None:
            reason = f"does not apply to {task}"
        elif score not in SCORES[task]:
            reason = f"is no score for {task}"
        elif method.fixes_score and score != method.get_default_score(task).name:
            reason = "has its own score"
        else:
            continue
        with pytest.raises(ValueError, match=reason):
            estimator_class(base, method.name, nonconformity=score).fit(*rows)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"method": "cv+", "cv": TimeSeriesSplit()}, "method='aci'"),
        ({"method": "cv+", "cv": ShuffleSplit(5)}, "every row exactly once"),
        ({"method": "cv+", "cv": 61}, "from 2 to the number of rows"),
        ({"method": "cv+", "cv": "five"}, "cv must be"),
        ({"method": "cv+", "estimator": FROZEN}, "method='inductive'"),
        ({"method": "jackknife+", "estimator": make_pipeline(FROZEN)}, "method='inductive'"),
        ({"method": "cv+", "nonconformity": Normalized(FROZEN)}, "frozen quantile or scale model"),
        ({"method": "jackknife+", "cv": KFold()}, "takes no cv"),
        ({"method": "jackknife+ab", "n_resamples": 10**6}, "n_resamples must be"),
        ({"method": "cv+", "decay": 0.9}, "method='inductive'"),
        ({"method": "split"}, "is unknown"),
        ({"cv": KFold()}, "takes one split"),
        ({"cv": [(range(40), range(30, 60))]}, "on both sides"),
        ({"cv": [(range(40), range(40, 61))]}, "from 0 to 59"),
        ({"calibration_size": 60}, "calibration_size=60"),
        ({"calibration_size": 1.5}, "calibration_size must be"),
        ({"coverage": 90}, "between 0 and 1"),
        ({"quantile_models": Ridge()}, r"\(lower, upper\) pair"),
        ({"quantile_models": (Ridge(), Ridge()), "nonconformity": "signed"}, "for the cqr score"),
        ({"nonconformity": Normalized("sd")}, "'std'"),
        ({"nonconformity": RAPS()}, "is no score for regression"),
        ({"multioutput": "all"}, "'each' or 'joint'"),
        ({"horizon": 2}, "takes no horizon"),
        ({"mondrian": "region"}, "no column names"),
        ({"mondrian": lambda X: X[:5, 0]}, "returned 5 categories"),
    ],
)
def test_fit_invalid_parameters_raises(params, message):
    with pytest.raises(ValueError, match=message):
        ConformalRegressor(Ridge()).set_params(**params).fit(X, Y)


def test_fit_invalid_score_options_raises():
    with pytest.raises(ValueError, match="k_reg must be a whole number"):
        conformal_model(CentroidClassifier(), nonconformity=RAPS(k_reg=1.5)).fit(*make_classification_data(60))
    with pytest.raises(ValueError, match="apply a softmax"):
        conformal_model(from_function(np.asarray, range(4)), "aps").fit(*make_classification_data(60))


def test_fit_score_object_is_not_modified():
    score = CQR(per_tail=True)
    conformal_model(Ridge(), nonconformity=score, quantile_models=(Ridge(), Ridge())).fit(X, Y)
    assert score.quantile_models is None


@pytest.mark.parametrize("name", ["CV+", "cv_plus", "CV_Plus"])
def test_method_name_any_case_or_spelling_is_accepted(name):
    assert conformal_model(Ridge(), name).fit(X, Y).method_ == "cv+"


@pytest.mark.parametrize(
    ("model", "params", "message"),
    [
        (Ridge, {}, r"write Ridge\(\)"),
        ("ridge", {}, "is no model"),
        (np.sin, {}, "from_function"),
        (Ridge(), {"task": "classification"}, "task must be regression"),
        (Ridge(), {"method": "aps"}, "does not apply to regression"),
    ],
)
def test_conformal_model_invalid_arguments_raises(model, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        conformal_model(model, **params)


def test_calibrate_unfitted_or_several_splits_raises():
    with pytest.raises(NotFittedError):
        conformal_model(Ridge()).calibrate(X, Y)
    with pytest.raises(ValueError, match="calibrates while it fits"):
        conformal_model(Ridge(), "cv+").fit(X, Y).calibrate(X, Y)


def test_fit_unfitted_frozen_model_raises():
    with pytest.raises(NotFittedError, match="frozen, but was never fitted"):
        conformal_model(FrozenEstimator(Ridge())).fit(X, Y)


@pytest.mark.parametrize("cv", [40_000, LeaveOneOut()])
def test_fit_folds_over_memory_limit_raises(cv):
    with pytest.raises(ValueError, match=r"over the limit .* method='jackknife\+'"):
        conformal_model(Ridge(), "cv+", cv=cv).fit(*make_regression_data(40_000))


def test_auto_method_frozen_model_uses_single_split():
    model = conformal_model(FROZEN, "auto").fit(*make_regression_data(100, seed=1))
    assert (model.method_, model.nonconformity_.name, model.n_calibration_) == ("inductive", "auto", 60)
