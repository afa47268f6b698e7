"""`side` and `target_range`, for every regression method."""

import numpy as np
import pytest

from conformalize import conformal_model, from_function
from conformalize.estimators.methods import METHODS
from tests import oracles
from tests.binomial import assert_rate
from tests.synthetic import LeastSquaresRegressor, get_first_column, make_regression_data

X, Y = make_regression_data(500)
NEW_X, NEW_Y = make_regression_data(3000, seed=1)
METHOD_NAMES = [method.name for method in METHODS.values() if method.regression_score]


@pytest.mark.parametrize("side", ["upper", "lower"])
@pytest.mark.parametrize("method", METHOD_NAMES)
def test_side_every_method_spends_all_misses_on_that_side(method, side):
    model = conformal_model(LeastSquaresRegressor(), method, side=side, n_resamples=8, random_state=0).fit(X, Y)
    lower, upper = model.predict_interval(NEW_X).T
    assert np.isinf(lower if side == "upper" else upper).all()
    two_sided = (
        conformal_model(LeastSquaresRegressor(), method, n_resamples=8, random_state=0)
        .fit(X, Y)
        .predict_interval(NEW_X)
    )
    assert (upper.mean() < two_sided[:, 1].mean()) if side == "upper" else (lower.mean() > two_sided[:, 0].mean() - 0.1)
    assert 0.83 < np.mean((lower <= NEW_Y) & (upper >= NEW_Y)) < 0.96  # one fit on 125 calibration rows or more


@pytest.mark.parametrize("side", ["upper", "lower"])
@pytest.mark.parametrize(
    "score",
    [None, (lambda y, p: np.abs(y - p), lambda p, threshold: (p - threshold, p + threshold))],
    ids=["absolute", "custom"],
)
def test_side_inductive_bound_is_the_conformal_quantile_of_signed_errors(score, side):
    errors, sign = np.random.default_rng(0).normal(size=199), 1 if side == "upper" else -1
    model = conformal_model(from_function(get_first_column), side=side, nonconformity=score).fit(
        np.zeros((199, 1)), errors
    )
    assert model.predict_interval([[0.0]])[0, int(side == "upper")] == sign * oracles.compute_conformal_quantile(
        sign * errors, 0.9
    )
    assert f"Only the {side} bound" in model.guarantee_


@pytest.mark.parametrize("method", ["aci", "pid"])
def test_side_online_long_run_coverage_is_the_target(method):
    frame = (
        conformal_model(LeastSquaresRegressor(), method, side="upper")
        .fit(X, Y)
        .backtest(NEW_X, NEW_Y + 3, batch_size=10)
    )
    assert_rate((frame["upper"].to_numpy() >= NEW_Y + 3).sum(), 3000, 0.9)


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_target_range_every_method_clips_bounds(method):
    counts = np.random.default_rng(0).poisson(np.exp(X[:200, 0] - 1))
    params = {"n_resamples": 8, "random_state": 0}
    unclipped = (
        conformal_model(LeastSquaresRegressor(), method, **params).fit(X[:200], counts).predict_interval(NEW_X[:200])
    )
    model = conformal_model(LeastSquaresRegressor(), method, target_range=(0, None), **params).fit(X[:200], counts)
    assert (unclipped < 0).any()
    np.testing.assert_array_equal(model.predict_interval(NEW_X[:200]), unclipped.clip(0))


def test_target_range_closes_the_open_side_and_clips_quantiles():
    model = conformal_model(LeastSquaresRegressor(), side="upper", target_range=(0, 40), random_state=0).fit(X, Y)
    assert model.predict_interval([[100.0, 0, 0], [-100.0, 0, 0]]).tolist() == [[0, 40], [0, 0]]
    assert model.predict_quantiles([[100.0, 0, 0]], [0.5]).tolist() == [[40]]
    assert model.predict_cdf(X[:1], 50) > 0.99


def test_target_range_y_outside_raises():
    model = conformal_model(LeastSquaresRegressor(), "aci", target_range=(0, None)).fit(X, Y)
    for call in (model.fit, model.calibrate, model.update):
        with pytest.raises(ValueError, match=r"target_range=\(0.0, inf\), got -1.0 in row 3"):
            call(NEW_X, np.where(np.arange(3000) == 3, -1, NEW_Y))


@pytest.mark.parametrize("params", [{"side": "top"}, {"target_range": (1, 0)}, {"target_range": 0}])
def test_fit_invalid_side_or_range_raises(params):
    with pytest.raises(ValueError, match=f"{next(iter(params))} must be"):
        conformal_model(LeastSquaresRegressor(), **params).fit(X, Y)
