import numpy as np
import pytest
import xgboost
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

from conformalize.models.boosters.adapter import BoosterAdapter
from tests.models.boosters.factories import LIBRARIES, make_booster, make_seeded_model
from tests.synthetic import make_regression_data

X, Y = make_regression_data(600)
NEW, NEW_Y = make_regression_data(1000, seed=1)


# The mean is constant, so the RMSE of a quantile model rises while its pinball loss falls.
NOISE = np.exp(X[:, 0]) * np.random.default_rng(1).normal(size=len(X))


def compute_bounds(base, y=NOISE, **params):
    return make_seeded_model(base, "cqr").fit(X, y, **params).predict_interval(NEW)


@pytest.mark.parametrize(
    ("library", "settings", "params"),
    [
        ("lightgbm", {}, {"eval_metric": "rmse"}),
        ("lightgbm", {"metric": "rmse"}, {}),
        ("lightgbm", {"metrics": ["l1", "l2"], "first_metric_only": True}, {}),
        ("lightgbm", {"loss": "l2"}, {}),
        ("xgboost", {"eval_metric": "rmse"}, {}),
        ("xgboost", {"eval_metric": "rmse", "disable_default_eval_metric": True}, {}),
        ("catboost", {"eval_metric": "RMSE"}, {}),
        ("catboost", {"objective": "MAE"}, {}),
        ("catboost", {"leaf_estimation_method": "Newton"}, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Found 'loss' in params")
def test_cqr_point_model_metric_or_loss_keeps_bounds(library, settings, params):
    expected = compute_bounds(make_booster(library, 60, early_stopping_rounds=5))
    bounds = compute_bounds(make_booster(library, 60, early_stopping_rounds=5, **settings), **params)
    assert_array_equal(bounds, expected)


def test_cqr_pipeline_eval_metric_keeps_bounds():
    pipeline = make_pipeline(make_booster("lightgbm", 60, early_stopping_rounds=5))
    assert_array_equal(compute_bounds(pipeline, lgbmregressor__eval_metric="rmse"), compute_bounds(pipeline))


def test_cqr_callback_metric_name_keeps_bounds():
    callback = xgboost.callback.EarlyStopping(rounds=5, metric_name="rmse")
    expected = compute_bounds(make_booster("xgboost", 60, early_stopping_rounds=5))
    assert_array_equal(compute_bounds(make_booster("xgboost", 60, callbacks=[callback])), expected)
    assert callback.metric_name == "rmse"


def test_cqr_histogram_scoring_keeps_bounds():
    bounds = [
        compute_bounds(make_booster("histogram", early_stopping=True, scoring=name, n_iter_no_change=2))
        for name in ("r2", "loss")
    ]
    assert_array_equal(*bounds)


@pytest.mark.parametrize(
    ("library", "settings"),
    [
        *((library, {}) for library in LIBRARIES),
        ("lightgbm", {"monotone_constraints": [1, 0, 0]}),
        ("lightgbm", {"linear_tree": True}),
        ("xgboost", {"multi_strategy": "multi_output_tree"}),
        ("xgboost", {"booster": "gblinear", "max_depth": None, "verbosity": 0}),
        ("catboost", {"loss_function": "MultiRMSE"}),
        ("catboost", {"monotone_constraints": [1, 0, 0]}),
    ],
)
def test_cqr_two_targets_bounds_each_target(library, settings):
    model = make_seeded_model(make_booster(library, **settings), "cqr").fit(X, np.c_[Y, 100 - 10 * Y])
    bounds = model.predict_interval(NEW)
    for index, (y, scale) in enumerate([(NEW_Y, 1), (100 - 10 * NEW_Y, 10)]):
        lower, upper = bounds[:, index].T
        assert 0.83 < np.mean((lower <= y) & (y <= upper)) < 0.99
        assert np.mean(upper - lower) < 8.5 * scale


def test_cqr_two_targets_with_validation_set_fits_or_raises():
    params = {"eval_set": [(NEW, np.c_[NEW_Y, -NEW_Y])], "verbose": False}
    bounds = compute_bounds(make_booster("xgboost", early_stopping_rounds=3), np.c_[Y, -Y], **params)
    assert np.isfinite(bounds).all()
    with pytest.raises(ValueError, match=r"eval_set.* has 2 targets"):
        BoosterAdapter(make_booster("lightgbm")).fit(X, Y, eval_set=params["eval_set"])
