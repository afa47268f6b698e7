"""`guarantee_` describes the fitted state, and inputs that would make it false are handled or rejected."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import kstest
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, KFold, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer, StandardScaler
from sklearn.svm import SVC

from conformalize import ConformalWarning, conformal_model, emp_coverage, from_function
from tests.binomial import assert_rate
from tests.synthetic import (
    CentroidClassifier,
    convert_to_container,
    get_first_column,
    make_classification_data,
    make_regression_data,
)

X, Y = make_regression_data(400)


def draw_zipf_labels(row_count, generator):
    probabilities = np.arange(1, 2001) ** -1.2
    return np.zeros((row_count, 1)), generator.choice(2000, row_count, p=probabilities / probabilities.sum())


@pytest.mark.filterwarnings("ignore:Some rows get all labels")
@pytest.mark.parametrize("method", ["inductive", "cv+", "aci"])
def test_guarantee_many_unseen_labels_states_reachable_level(method):
    generator = np.random.default_rng(0)
    with pytest.warns(ConformalWarning, match=r"coverage=0\.99 is not reachable"):
        model = conformal_model(DummyClassifier(), method, coverage=0.99).fit(*draw_zipf_labels(2000, generator))
    new_X, new_y = draw_zipf_labels(5000, generator)
    coverage = model.observe(new_X, new_y)[1].mean()
    stated = float(re.findall(r"(?:at least|near) (?:about )?(\d\.\d+)", model.guarantee_)[-1])
    assert coverage - 0.08 < stated <= coverage
    assert "0.99 is not reachable" in model.guarantee_


@pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")
def test_sets_some_unseen_labels_reach_the_target():
    hits = 0
    for seed in range(400):
        generator = np.random.default_rng(seed)
        probabilities = np.arange(1, 201) ** -1.3
        labels = generator.choice(200, 121, p=probabilities / probabilities.sum())
        model = conformal_model(DummyClassifier(), coverage=0.7, random_state=seed).fit(
            np.zeros((120, 1)), labels[:120]
        )
        hits += model.observe(np.zeros((1, 1)), labels[120:])[1][0]
    assert_rate(hits, 400, 0.7, 0.85)  # ties among rare labels cover more


def test_fit_rare_positive_class_warns_with_class_and_remedy():
    generator = np.random.default_rng(0)
    labels = np.where(generator.random(4000) < 0.02, "fraud", "ok")
    features = generator.normal(size=(4000, 1)) + 1.5 * (labels == "fraud")[:, None]
    with pytest.warns(ConformalWarning, match="class 'fraud' is covered in only .* mondrian=\"class\""):
        conformal_model(LogisticRegression(), random_state=0).fit(features, labels)
    with warnings.catch_warnings(action="error"):
        conformal_model(LogisticRegression(), mondrian="class", random_state=0).fit(features, labels)
        conformal_model(LogisticRegression(), random_state=0).fit(*make_classification_data(2000))


def test_guarantee_decay_with_likelihood_ratio_names_both_assumptions():
    model = conformal_model(Ridge(), decay=0.99, likelihood_ratio=lambda X: np.exp(X[:, 1])).fit(X, Y)
    weights = 0.99 ** np.arange(100, 0, -1) * np.exp(X[300:, 1])
    assert "on the target rows" in model.guarantee_
    assert "less the weighted distance" in model.guarantee_
    assert f"({weights.sum() ** 2 / (weights @ weights):.0f} effective rows)" in model.guarantee_


@pytest.mark.parametrize(
    ("cv", "is_stratified", "is_user_defined"),
    [(None, True, False), (np.int64(5), True, False), (KFold(), False, True), (StratifiedKFold(), True, True)],
)
def test_guarantee_cv_describes_the_folds_used(cv, is_stratified, is_user_defined):
    guarantee = conformal_model(CentroidClassifier(), "cv+", cv=cv).fit(*make_classification_data(200)).guarantee_
    assert ("Stratified" in guarantee, "given split" in guarantee) == (is_stratified, is_user_defined)


def test_fit_unequal_groups_warns_with_effective_count():
    groups = np.r_[np.zeros(301), np.arange(1, 100)]
    with pytest.warns(ConformalWarning, match="100 groups calibrate.* 2 effective groups"):
        model = conformal_model(Ridge(), "cv+").fit(X, Y, groups=groups)
    assert "100 calibration groups (2 effective groups)" in model.guarantee_


@pytest.mark.parametrize(
    "params",
    [{"coverage": 0.5}, {"method": "aci"}, {"mondrian": 1}, {"decay": 0.5}, {"multioutput": "joint"}, {"time": 0}],
)
def test_set_params_after_fit_has_no_effect(params):
    targets = np.c_[Y, -Y * X[:, 2]]
    model = conformal_model(Ridge(), random_state=0).fit(X, targets)
    bounds, guarantee = model.predict_interval(X), model.guarantee_
    model.set_params(**params)
    assert_array_equal(model.predict_interval(X), bounds)
    assert model.guarantee_ == guarantee
    assert not hasattr(model, "update")
    new_X, new_y = make_regression_data(100, seed=1)
    assert model.calibrate(new_X, np.c_[new_y, new_y]).guarantee_ == guarantee


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"decay": 1.5}, r"decay must be in \(0, 1\], got 1.5"),
        ({"allow_empty": "False"}, "allow_empty must be True or False, got 'False'"),
        ({"pretrained": "no"}, "pretrained must be True or False"),
        ({"method": "aci", "horizon": True}, "horizon must be a whole number"),
    ],
)
def test_fit_invalid_parameter_raises(params, message):
    with pytest.raises(ValueError, match=message):
        conformal_model(CentroidClassifier(), **params).fit(*make_classification_data(60))


@pytest.mark.parametrize("method", ["jackknife+", "jackknife", "cv+", "naive"])
def test_fit_model_without_copy_gives_same_bounds_and_keeps_input(method):
    features = X[:60] + 10
    bounds = [
        conformal_model(model, method, random_state=0).fit(features, Y[:60]).predict_interval(features)
        for copy in (True, False)
        for model in (Ridge(copy_X=copy), make_pipeline(StandardScaler(copy=copy), Ridge()))
    ]
    assert_allclose(bounds[2:], bounds[:2])
    assert_array_equal(features, X[:60] + 10)


@pytest.mark.parametrize("container", ["numpy", "pandas"])
def test_predict_frozen_model_without_copy_keeps_input(container):
    features = convert_to_container(X + 10, container)
    bounds = []
    for copy in (True, False):
        fitted = make_pipeline(StandardScaler(copy=copy), Ridge()).fit(convert_to_container(X + 10, container), Y)
        bounds.append(conformal_model(FrozenEstimator(fitted)).fit(features, Y).predict_interval(features))
    assert_allclose(*bounds)
    assert_array_equal(features, X + 10)


def test_jackknife_ab_weighted_forest_calibrates_on_heavy_rows():
    is_noisy = np.arange(400) % 10 == 0
    forest = RandomForestRegressor(10, max_depth=2)
    model = conformal_model(forest, "jackknife+ab", n_resamples=20, random_state=0)
    assert model.fit(X, Y, sample_weight=np.where(is_noisy, 25, 1)).n_calibration_ == 400


def test_jackknife_ab_forest_with_categorical_column_uses_it():
    frame = pd.DataFrame({"city": pd.Categorical(np.where(X[:, 0] > 0, "Rome", "Oslo")), "size": X[:, 1]})
    y = 10.0 * (X[:, 0] > 0) + X[:, 2]
    forest = RandomForestRegressor(5, max_depth=2, categorical_features="from_dtype")
    bounds = (
        conformal_model(forest, "jackknife+ab", n_resamples=8, random_state=0).fit(frame, y).predict_interval(frame)
    )
    assert 2.5 < np.diff(bounds).mean() < 4.5


def test_relative_score_zero_predictions_raises_or_warns():
    predictions = np.where(np.arange(400) % 20 == 0, 0.0, Y + X[:, 2])[:, None]
    model = conformal_model(from_function(get_first_column), nonconformity="relative")
    assert np.diff(model.fit(predictions, Y).predict_interval(predictions)).max() < 20
    with pytest.warns(ConformalWarning, match="error scale of 0"):
        assert np.isinf(model.predict_interval(predictions, coverage=0.99)).all()
    with pytest.raises(ValueError, match="is 0 in 50% of the calibration rows"):
        model.fit(np.where(np.arange(400) % 2, Y, 0.0)[:, None], Y)


def test_predict_interval_outside_transform_range_warns():
    y = np.exp(np.random.default_rng(0).exponential(2, 400))
    model = conformal_model(TransformedTargetRegressor(Ridge(), transformer=PowerTransformer()), random_state=0)
    with pytest.warns(ConformalWarning, match="infinite bounds.*target transform"):
        assert np.isinf(model.fit(X, y).predict_interval(X, coverage=0.98)).any()


def test_p_values_zero_likelihood_ratio_are_one():
    features, labels = make_classification_data(400)
    model = conformal_model(
        CentroidClassifier(), mondrian=lambda X: X[:, 0] > 0, likelihood_ratio=lambda X: X[:, 0] > 0
    )
    p_values = model.fit(features, labels).predict_p_values(features)
    assert (p_values[features[:, 0] <= 0] == 1).all()
    assert (p_values[features[:, 0] > 0] < 1).any()


def test_predict_cdf_duplicate_rows_and_discrete_target_is_uniform():
    generator = np.random.default_rng(0)
    features = generator.integers(3, size=(42_000, 1)).astype(float)
    y = features[:, 0] + generator.poisson(1, 42_000)
    model = conformal_model(from_function(get_first_column), random_state=0).fit(features[2000:], y[2000:])
    assert kstest(model.predict_cdf(features[:2000], y[:2000]), "uniform").pvalue > 1e-3


@pytest.mark.parametrize("seed", range(4))
def test_aps_few_distinct_rows_cover_each_row(seed):
    generator = np.random.default_rng(seed)
    probabilities = generator.dirichlet(np.full(6, 2.0), size=8)
    rows = probabilities[generator.integers(8, size=20_000)]
    labels = (rows.cumsum(axis=1) < generator.random((20_000, 1))).sum(axis=1)
    model = conformal_model(from_function(np.asarray, range(6)), "aps", random_state=seed).fit(rows, labels)
    sets = model.predict_set(probabilities)
    coverage = (sets * probabilities).sum(axis=1)
    assert coverage.min() > 0.89
    assert (coverage - np.where(sets, probabilities, 1).min(axis=1)).max() < 0.91  # no label could be left out


@pytest.mark.parametrize("method", ["inductive", "cv+", "aci"])
def test_sets_fixed_threshold_classifier_contain_the_prediction(method):
    features, labels = make_classification_data(600, n_classes=2)
    classifier = FixedThresholdClassifier(LogisticRegression(), threshold=0.05)
    model = conformal_model(classifier, method, coverage=0.8, random_state=0).fit(features, labels)
    assert model.predict_set(features)[np.arange(600), model.predict(features)].all()


@pytest.mark.parametrize("score", ["lac", "margin", "aps", "auto"])
def test_fit_logits_as_probabilities_raises(score):
    with pytest.raises(ValueError, match="apply a softmax"):
        conformal_model(from_function(np.asarray, range(4)), nonconformity=score).fit(*make_classification_data(400))


def test_fit_labels_shifted_by_one_raises():
    probabilities = np.random.default_rng(0).dirichlet(np.ones(100), size=2000)
    with pytest.raises(ValueError, match="100"):
        conformal_model(from_function(np.asarray, range(100))).fit(probabilities, probabilities.argmax(axis=1) + 1)


@pytest.mark.parametrize("method", ["inductive", "cv+"])
def test_precomputed_kernel_equals_linear_kernel(method):
    features, labels = make_classification_data(200)
    train, test, params = features[:150], features[150:], {"method": method, "random_state": 0}
    precomputed = conformal_model(SVC(kernel="precomputed"), **params).fit(train @ train.T, labels[:150])
    linear = conformal_model(SVC(kernel="linear"), **params).fit(train, labels[:150])
    assert_array_equal(precomputed.predict_set(test @ train.T), linear.predict_set(test))


@pytest.mark.parametrize("method", ["inductive", "jackknife+ab"])
def test_precomputed_kernel_in_cross_validation_equals_linear_kernel(method):
    coverages = [
        cross_val_score(
            conformal_model(model, method, n_resamples=5, random_state=0), rows, Y - 20, scoring=emp_coverage
        )
        for model, rows in [(KernelRidge(kernel="precomputed"), X @ X.T), (KernelRidge(kernel="linear"), X)]
    ]
    assert_allclose(*coverages)
