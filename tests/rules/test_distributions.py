import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import Ridge

from conformalize import ConformalWarning, conformal_model
from tests import oracles
from tests.synthetic import calibrate_on_residuals, compute_uniform_variates, make_regression_data

X, Y = make_regression_data(300)
X_TEST, Y_TEST = make_regression_data(12, seed=1)


@pytest.mark.parametrize("variant", ["plain", "normalized", "mondrian", "log"])
def test_distribution_any_score_matches_explicit_sample(variant):
    base = TransformedTargetRegressor(Ridge(), func=np.log, inverse_func=np.exp) if variant == "log" else Ridge()
    forward, inverse = (np.log, np.exp) if variant == "log" else (np.asarray, np.asarray)
    model = conformal_model(base, cv=[(np.arange(150), np.arange(150, 300))], random_state=0)
    model.set_params(nonconformity="normalized" if variant == "normalized" else None)
    model.set_params(mondrian=(lambda X: X[:, 1] > 0) if variant == "mondrian" else None).fit(X, Y)
    calibration_outputs, test_outputs = (
        model.state_.ensemble.predictors[0].predict_outputs(rows) for rows in (X[150:], X_TEST)
    )
    residuals = (forward(Y[150:]) - calibration_outputs.point) / (
        calibration_outputs.scale if variant == "normalized" else 1
    )
    actual = (
        model.predict_quantiles(X_TEST, [0.1, 0.5, 0.95]),
        model.predict_cdf(X_TEST, Y_TEST),
        model.predict_crps(X_TEST, Y_TEST),
    )
    for i, (y, uniform_variate) in enumerate(
        zip(Y_TEST, compute_uniform_variates(X_TEST, model.state_.config.seed), strict=True)
    ):
        category_residuals = residuals[(X[150:, 1] > 0) == (X_TEST[i, 1] > 0)] if variant == "mondrian" else residuals
        values = inverse(
            test_outputs.point[i] + category_residuals * (test_outputs.scale[i] if variant == "normalized" else 1)
        )
        assert_allclose(
            actual[0][i],
            [
                -oracles.compute_conformal_quantile(-values, 0.9),
                oracles.compute_conformal_quantile(values, 0.5),
                oracles.compute_conformal_quantile(values, 0.95),
            ],
        )
        assert_allclose(actual[1][i], ((values < y).sum() + uniform_variate) / (len(values) + 1))
        assert_allclose(actual[2][i], np.abs(values - y).mean() - np.abs(values[:, None] - values).mean() / 2)


def test_predict_quantiles_symmetric_pair_equals_signed_interval():
    model = conformal_model(Ridge(), nonconformity="signed", random_state=0).fit(X, Y)
    assert_allclose(model.predict_quantiles(X_TEST, [0.05, 0.95]), model.predict_interval(X_TEST))
    assert (model.predict_cdf(X_TEST, 19.0) <= model.predict_cdf(X_TEST, 21.0)).all()
    assert model.predict_quantiles(X_TEST[:0], [0.1, 0.9]).shape == (0, 2)


def test_predict_quantiles_too_few_rows_is_infinite():
    with pytest.warns(ConformalWarning, match="at least 99 rows"):
        assert calibrate_on_residuals(range(20)).predict_quantiles(np.zeros((1, 1)), [0.01]).tolist() == [[-np.inf]]


def test_predict_cdf_several_models_raises():
    with pytest.raises(ValueError, match="method='inductive'"):
        conformal_model(Ridge(), "cv+").fit(X, Y).predict_cdf(X_TEST, Y_TEST)


def test_predict_crps_unseen_category_is_infinite():
    model = conformal_model(Ridge(), mondrian=lambda X: X[:, 0] > 100).fit(X, Y)
    assert np.isinf(model.predict_crps(np.vstack([X_TEST[0], X_TEST[0] + 1000]), 20.0)).tolist() == [False, True]
