"""A fitted model is scored by the settings that it was fitted with."""

import numpy as np
import pytest
from polars.testing import assert_frame_equal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge

from conformalize import conformal_model, emp_coverage, evaluate, interval_score, mean_set_size
from tests.synthetic import make_classification_data, make_regression_data

X, Y = make_regression_data(300)
TARGETS = np.c_[Y, make_regression_data(300, seed=1)[1]]


@pytest.mark.parametrize(
    ("fit_params", "later_params"),
    [
        ({}, {"coverage": 0.5}),
        ({}, {"multioutput": "joint"}),
        ({"multioutput": "joint"}, {"multioutput": "each"}),
        ({}, {"decay": 0.9}),
        ({}, {"method": "aci"}),
        ({"method": "aci"}, {"method": "inductive"}),
    ],
    ids=str,
)
def test_regression_metrics_set_params_after_fit_has_no_effect(fit_params, later_params):
    model = conformal_model(Ridge(), random_state=0, **fit_params).fit(X, TARGETS)
    X_test, y_test = X[::-1] + 0.1, TARGETS[::-1]

    def compute_results():
        predictions = evaluate(FrozenEstimator(model), X_test, y_test, 2).predictions
        return (emp_coverage(model, X_test, y_test), interval_score(model, X_test, y_test)), predictions

    expected_scores, expected_predictions = compute_results()
    model.set_params(**later_params)
    scores, predictions = compute_results()
    assert scores == expected_scores
    assert_frame_equal(predictions, expected_predictions)


def test_set_metrics_set_params_after_fit_has_no_effect():
    features, y = make_classification_data(300)
    model = conformal_model(LogisticRegression(), coverage=0.5, random_state=0).fit(features, y)
    size, predictions = mean_set_size(model, features, y), evaluate(FrozenEstimator(model), features, y).predictions
    model.set_params(allow_empty=True, coverage=0.8)
    assert mean_set_size(model, features, y) == size
    assert_frame_equal(evaluate(FrozenEstimator(model), features, y).predictions, predictions)
    assert predictions["filled"].any()
