import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.callback import FitCallback
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.feature_selection import SelectFromModel, SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_validate
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

from conformalize import conformal_model, predict_frame, predict_interval, predict_set
from conformalize.estimators.methods import METHODS
from conformalize.resampling import resamplers
from conformalize.rules.venn_abers import VennAbersRule
from conformalize.scores import RAPS
from tests.synthetic import (
    RecordingRegressor,
    convert_to_container,
    make_classification_data,
    make_indexed_data,
    make_regression_data,
)

X, Y = make_regression_data(200)
ESTIMATORS = [
    *(conformal_model(Ridge(), method.name, n_resamples=4) for method in METHODS.values() if method.regression_score),
    *(
        conformal_model(GaussianNB(), method.name)
        for method in METHODS.values()
        if method.classification_score and not method.rule.controls_risk  # the checks' few rows certify no threshold
    ),
]
WEIGHT_CHECKS = {
    f"check_sample_weight_equivalence_on_{layout}_data": "repeating a row changes the split"
    for layout in ("dense", "sparse")
}


def get_expected_failures(estimator):
    """The weight checks set `cv` to folds that keep the copies of a row together. Only K-fold methods take them."""
    method = METHODS[estimator.method]
    if isinstance(method.rule, VennAbersRule):
        return dict.fromkeys(WEIGHT_CHECKS, "sample_weight does not weight the calibration of probabilities")
    return {} if isinstance(method.resampler, resamplers.KFold) else WEIGHT_CHECKS


@parametrize_with_checks(ESTIMATORS, expected_failed_checks=get_expected_failures, xfail_strict=True)
@pytest.mark.filterwarnings("ignore")
def test_estimator_every_method_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("method", ["inductive", "cqr", "cv+", "jackknife+ab"])
@pytest.mark.parametrize("random_state", [3, np.random.RandomState(3)])
def test_fit_same_random_state_is_reproducible_without_side_effects(method, random_state):
    base = make_pipeline(StandardScaler(), RandomForestRegressor(3))
    cv = KFold(3, shuffle=True) if method == "cv+" else None
    model = conformal_model(base, method, cv=cv, n_resamples=4, random_state=random_state)
    before = pickle.dumps((np.random.get_state(), model.get_params()))  # noqa: NPY002
    first = model.fit(X, Y).predict_interval(X)
    assert pickle.dumps((np.random.get_state(), model.get_params())) == before  # noqa: NPY002
    assert_array_equal(model.fit(X, Y).predict_interval(X), first)


def test_fit_parallel_jobs_give_same_bounds():
    model = conformal_model(RandomForestRegressor(3), "cv+", random_state=0)
    assert_array_equal(
        clone(model).set_params(n_jobs=2).fit(X, Y).predict_interval(X), model.fit(X, Y).predict_interval(X)
    )


def test_fit_or_calibrate_failure_keeps_state():
    model = conformal_model(Ridge(), random_state=0).fit(X, Y)
    before = pickle.dumps(vars(model))
    for call in (model.fit, model.calibrate):
        with pytest.raises(ValueError, match="NaN"):
            call(X * [1, np.nan, 1], Y)
    assert pickle.dumps(vars(model)) == before


def test_predict_functions_nested_estimator_give_its_results():
    inner = make_pipeline(StandardScaler(), "passthrough", make_pipeline(conformal_model(Ridge(), random_state=0)))
    frame = convert_to_container(X, "pandas")
    search = GridSearchCV(inner, {"pipeline__conformalregressor__estimator__alpha": [2.0]}, cv=2).fit(frame, Y)
    scaled = StandardScaler().fit_transform(X)
    expected = conformal_model(Ridge(2.0), random_state=0).fit(scaled, Y).predict_interval(scaled)
    assert_allclose(predict_interval(FrozenEstimator(search), frame), expected)
    assert predict_frame(search, frame).index.equals(frame.index)
    assert predict_frame(search, frame[:0]).shape == (0, 3)
    assert_allclose(predict_frame(search, convert_to_container(X, "polars").lazy()).collect()["upper"], expected[:, 1])
    with pytest.raises(TypeError, match="Use predict_interval"):
        predict_set(search, frame)


def test_grid_search_score_option_is_set():
    model = conformal_model(GaussianNB(), nonconformity=RAPS())
    search = GridSearchCV(model, {"nonconformity__penalty": [0.5]}, cv=2).fit(*make_classification_data(100))
    assert search.best_estimator_.nonconformity_.penalty == 0.5


@pytest.mark.parametrize(
    "step",
    [
        SelectKBest(f_regression, k=2),
        SelectFromModel(LinearRegression()),
        make_column_transformer((make_pipeline(TargetEncoder()), [0]), remainder="passthrough"),
    ],
)
def test_predict_interval_supervised_step_outside_wrapper_raises(step):
    pipeline = make_pipeline(step, conformal_model(Ridge())).fit(X, Y)
    with pytest.raises(ValueError, match=r"conformal_model\(make_pipeline"):
        predict_interval(pipeline, X)
    assert predict_interval(make_pipeline(FrozenEstimator(step), conformal_model(Ridge())).fit(X, Y), X).shape == (
        200,
        2,
    )
    assert predict_interval(conformal_model(make_pipeline(step, Ridge())).fit(X, Y), X).shape == (200, 2)


def test_predict_interval_target_transform_outside_wrapper_raises():
    outside = TransformedTargetRegressor(conformal_model(Ridge()), func=np.log, inverse_func=np.exp).fit(X, Y)
    with pytest.raises(TypeError, match="Wrap all of it"):
        predict_interval(outside, X)


@pytest.mark.parametrize("method", ["inductive", "cv+", "jackknife+", "jackknife+ab"])
@pytest.mark.parametrize("name", ["sample_weight", "recordingregressor__sample_weight"])
def test_fit_params_any_resampler_are_sliced_and_forwarded(method, name):
    rows, y = make_indexed_data(30)
    model = conformal_model(make_pipeline(RecordingRegressor()), method)
    model.fit(rows, y, **{name: list(range(30)), "recordingregressor__note": "not sliced"})
    for fitted in model.estimators_:
        assert_array_equal(fitted[-1].weights_, fitted[-1].row_indices_)
        assert fitted[-1].note_ == "not sliced"


def test_metadata_routing_enabled_forwards_weights_and_groups():
    rows, y = make_indexed_data(400)
    groups = np.arange(400) // 4
    with config_context(enable_metadata_routing=True):
        with pytest.raises(UnsetMetadataPassedError):
            conformal_model(RecordingRegressor()).fit(rows, y, sample_weight=np.ones(400))
        base = make_pipeline(RecordingRegressor().set_fit_request(sample_weight="importance"))
        params = {"groups": groups, "importance": np.arange(400.0)}
        results = cross_validate(
            conformal_model(base, "cv+"), rows, y, cv=GroupKFold(2), params=params, return_estimator=True
        )
    for fitted in (pipeline[-1] for model in results["estimator"] for pipeline in model.estimators_):
        assert_array_equal(fitted.weights_, fitted.row_indices_)
        assert set(np.bincount(groups[fitted.row_indices_])) == {0, 4}


def test_inner_search_with_groups_gets_only_training_rows():
    rows, y = make_indexed_data(400)
    model = conformal_model(GridSearchCV(RecordingRegressor(), {}, cv=GroupKFold(2))).fit(
        rows, y, groups=np.arange(400) // 2
    )
    assert len(model.estimator_.best_estimator_.row_indices_) == 400 - model.n_calibration_ == 300


def test_fit_unusable_sample_weight_raises():
    with pytest.raises(ValueError, match="cannot use sample_weight"):
        conformal_model(FrozenEstimator(Ridge().fit(X, Y))).fit(X, Y, sample_weight=np.ones(200))
    with pytest.raises(ValueError, match="but X has 200 rows"):
        conformal_model(Ridge()).fit(X, Y, sample_weight=np.ones(150))


class EventRecorder(FitCallback):
    def __init__(self):
        self.events = []

    def setup(self, estimator, context):
        self.events.append(f"setup {context.max_subtasks}")

    def on_fit_task_begin(self, estimator, context):
        pass

    def on_fit_task_end(self, estimator, context):
        self.events.append(context.task_name)

    def teardown(self, estimator, context):
        self.events.append("teardown")


@pytest.mark.parametrize(
    ("method", "fit_count"), [("cv+", 5), ("inductive", 1), ("jackknife+", 1), ("jackknife+ab", 30)]
)
def test_fit_progress_is_reported_to_callbacks_and_bar(method, fit_count, capsys):
    recorder = EventRecorder()
    conformal_model(Ridge(), method, verbose=1).set_callbacks(recorder).fit(X, Y)
    assert recorder.events == [f"setup {fit_count}", *["held-out-fit"] * fit_count, "fit", "teardown"]
    assert "100%" in capsys.readouterr().out
