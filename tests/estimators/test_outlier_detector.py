"""`ConformalOutlierDetector` with scikit-learn's detectors, containers and tools."""

import pickle

import numpy as np
import polars as pl
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.covariance import EllipticEnvelope
from sklearn.ensemble import IsolationForest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import KernelDensity, LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import OneClassSVM
from sklearn.utils.estimator_checks import parametrize_with_checks

from conformalize import (
    ConformalOutlierDetector,
    ConformalWarning,
    conformal_model,
    conformal_step,
    emp_coverage,
    from_function,
    load,
    predict_frame,
    save,
)
from tests.binomial import assert_rate


def make_inliers(row_count, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, 2))


def make_frame(row_count, seed=0):
    shops = np.random.default_rng(seed).choice(["007", "012"], row_count)
    emails = [f"user{seed}_{index // 10}@example.com" for index in range(row_count)]
    return pl.DataFrame(make_inliers(row_count, seed), ["a", "b"]).with_columns(shop=shops, email=pl.Series(emails))


def make_frame_pipeline():
    columns = make_column_transformer((StandardScaler(), ["a", "b"]), (OneHotEncoder(), ["shop"]))
    return make_pipeline(columns, LocalOutlierFactor())


def compute_norms(X):
    return np.linalg.norm(X, axis=1)


DETECTORS = {
    "forest": lambda: conformal_model(IsolationForest(n_estimators=20)),
    "envelope": lambda: conformal_model(EllipticEnvelope()),
    "svm": lambda: conformal_model(OneClassSVM(gamma=0.05)),
    "neighbors": lambda: conformal_model(LocalOutlierFactor()),
    "pipeline": lambda: conformal_model(make_pipeline(StandardScaler(), LocalOutlierFactor())),
    "frozen": lambda: conformal_model(FrozenEstimator(LocalOutlierFactor().fit(make_inliers(200, seed=9)))),
    "mixture": lambda: conformal_model(GaussianMixture(), task="outlier_detection"),
    "function": lambda: conformal_model(compute_norms, task="outlier_detection"),
    "batched": lambda: conformal_model(from_function(compute_norms, batch_size=50), task="outlier_detection"),
}


@pytest.mark.parametrize("name", DETECTORS)
def test_detector_flags_outliers_and_target_fraction_of_inliers(name, tmp_path):
    detector = clone(DETECTORS[name]().set_params(random_state=0)).fit(make_inliers(1600))
    X = np.concatenate([make_inliers(500, seed=1), make_inliers(50, seed=2) + 7])
    tolerance = 3 * (0.09 / detector.n_calibration_) ** 0.5
    assert_rate(np.sum(detector.predict(X)[:500] == -1), 500, 0.1 - tolerance, 0.1 + tolerance)
    is_selected = detector.select_outliers(X)
    assert is_selected[500:].all()
    assert is_selected[:500].sum() < 25
    assert detector.n_calibration_ == (1600 if name in ("frozen", "function", "batched") else 400)
    save(detector, tmp_path / "detector")
    loaded = load(tmp_path / "detector", [f"{__name__}.compute_norms"])
    assert loaded.predict_frame(X).equals(detector.predict_frame(X))
    assert loaded.guarantee_ == detector.guarantee_


def test_fit_memorizing_detector_gives_uniform_p_values():
    detector = ConformalOutlierDetector(KernelDensity(bandwidth=0.05), calibration_size=9)
    p_values = [
        detector.set_params(random_state=seed).fit(X[1:]).predict_p_values(X[:1])[0]
        for seed, X in enumerate(np.random.default_rng(0).normal(size=(300, 20, 2)))
    ]
    for cutoff in (0.1, 0.5):
        assert_rate(np.sum(np.less_equal(p_values, cutoff)), 300, cutoff)


@parametrize_with_checks([ConformalOutlierDetector(KernelDensity())])
@pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")
def test_detector_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_fit_leaves_novelty_flag_of_argument_unchanged():
    unfitted, fitted = LocalOutlierFactor(), make_pipeline(LocalOutlierFactor()).fit(make_inliers(100))
    X = make_inliers(100, seed=1)
    assert conformal_model(unfitted).fit(X).estimator_.novelty
    expected = LocalOutlierFactor(novelty=True).fit(make_inliers(100)).score_samples(X)
    np.testing.assert_array_equal(conformal_model(FrozenEstimator(fitted)).fit(X).score_samples(X), expected)
    assert not unfitted.novelty
    assert not fitted[-1].novelty
    assert not hasattr(unfitted, "offset_")


def test_predict_frame_any_container_gives_same_values():
    detector, X = conformal_model(make_frame_pipeline()).fit(make_frame(400).lazy()), make_frame(30, seed=1)
    expected = pl.DataFrame({"prediction": detector.predict(X), "p_value": detector.predict_p_values(X)})
    respelled = X.select("email", pl.col("shop").cast(pl.Int64), "b", "a")
    assert detector.predict_frame(respelled).equals(expected)
    assert detector.predict_frame(X.lazy()).collect().equals(expected)
    assert detector.predict_frame(X.to_dicts()).equals(expected)
    assert detector.predict_frame(X.to_pandas()[5:]).equals(expected.to_pandas()[5:])
    np.testing.assert_array_equal(detector.predict_p_values(X.lazy()), expected["p_value"])
    assert detector.predict_frame(X, [0.9, 0.5]).columns == ["prediction_90", "prediction_50", "p_value"]
    assert detector.predict_frame(X[:0]).schema == expected.schema
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        detector.predict(X.drop("b"))


def test_fit_dropped_column_stores_no_value():
    assert b"example.com" not in pickle.dumps(conformal_model(make_frame_pipeline()).fit(make_frame(400)))


def test_select_outliers_no_outliers_or_no_rows_gives_empty_mask():
    detector = DETECTORS["function"]().fit(make_inliers(500))
    assert detector.select_outliers(make_inliers(20, seed=1) / 2).tolist() == [False] * 20
    assert detector.select_outliers(np.empty((0, 2))).shape == (0,)


def test_detector_too_few_calibration_rows_warns():
    detector = DETECTORS["function"]().fit(make_inliers(8))
    with pytest.warns(ConformalWarning, match="8 calibration rows, and coverage=0.9 needs at least 9"):
        assert detector.predict([[99.0, 0.0]]).tolist() == [1]
    with pytest.warns(ConformalWarning, match="fdr=0.05 needs at least 19"):
        assert not detector.select_outliers([[99.0, 0.0]], fdr=0.05).any()


def test_calibrate_training_rows_raises_and_new_rows_replace_scores():
    X = make_inliers(400)
    detector = conformal_model(LocalOutlierFactor()).fit(X)
    state = detector.state_
    with pytest.raises(ValueError, match="were given to fit"):
        detector.calibrate(X[::-1])
    assert detector.state_ is state
    assert detector.calibrate(make_inliers(77, seed=1)).n_calibration_ == 77
    assert "the 77 " in detector.guarantee_
    assert detector.estimator_ is state.ensemble.predictors[0].model


def test_set_params_after_fit_has_no_effect():
    detector, X = DETECTORS["function"]().fit(make_inliers(99)), make_inliers(50, seed=1)
    expected, guarantee = detector.predict(X), detector.guarantee_
    np.testing.assert_array_equal(detector.set_params(coverage=0.5).predict(X), expected)
    assert detector.guarantee_ == guarantee
    assert "at most 0.1," in guarantee


@pytest.mark.parametrize("is_routed", [False, True])
def test_fit_groups_and_weights_are_split_with_rows(is_routed):
    groups = np.repeat(np.arange(40), 5)
    X = np.column_stack([groups, make_inliers(200)])
    with config_context(enable_metadata_routing=is_routed):
        density = KernelDensity().set_fit_request(sample_weight=True) if is_routed else KernelDensity()
        detector = ConformalOutlierDetector(density).fit(X, groups=groups, sample_weight=groups + 1.0)
    training_groups = np.asarray(detector.estimator_.tree_.data)[:, 0]
    assert set(np.unique(training_groups, return_counts=True)[1]) == {5}
    assert "10 calibration groups" in detector.guarantee_
    np.testing.assert_array_equal(detector.estimator_.tree_.sample_weight, training_groups + 1)


def test_fit_target_column_does_not_reach_detector():
    detector = conformal_model(OneClassSVM()).fit(make_frame(100).select("a", "b", label=0), "label")
    assert detector.feature_names_in_.tolist() == ["a", "b"]


def test_predict_frame_outer_pipeline_transforms_rows():
    X = 9 * make_inliers(200)
    pipeline = make_pipeline(StandardScaler(), conformal_model(OneClassSVM())).fit(X)
    assert conformal_step(pipeline) is pipeline[-1]
    np.testing.assert_array_equal(predict_frame(pipeline, X)["prediction"], pipeline.predict(X))


def test_predict_in_place_pipeline_leaves_input_unchanged():
    fitted = make_pipeline(StandardScaler(copy=False), OneClassSVM()).fit(5 * make_inliers(100))
    X = make_inliers(100, seed=1)
    conformal_model(FrozenEstimator(fitted)).fit(X).predict(X)
    np.testing.assert_array_equal(X, make_inliers(100, seed=1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: conformal_model(OneClassSVM(), "cv+"), "method must be 'inductive'"),
        (lambda X: conformal_model(OneClassSVM(), cv=5).fit(X), "cv must give one split"),
        (lambda X: conformal_model(OneClassSVM(), coverage=90).fit(X), "coverage must be"),
        (lambda X: conformal_model(OneClassSVM()).fit(X).select_outliers(X, fdr=10), "fdr must be"),
        (lambda X: conformal_model(OneClassSVM()).fit(X[:0]), "X has no rows"),
        (lambda X: conformal_model(OneClassSVM(kernel="precomputed")).fit(X @ X.T), "precomputed"),
        (lambda X: conformal_model(FrozenEstimator(OneClassSVM())).fit(X), "never fitted"),
        (lambda X: ConformalOutlierDetector(Ridge()).fit(X), "must have score_samples"),
        (lambda X: ConformalOutlierDetector(OneClassSVM().fit(X).score_samples).fit(X), "larger for outliers"),
        (lambda X: ConformalOutlierDetector(np.asarray).fit(X), "one score for each"),
        (lambda X: ConformalOutlierDetector(compute_norms).fit(X).predict([[np.nan, 0]]), "NaN in 1 of 1"),
        (lambda X: emp_coverage(conformal_model(OneClassSVM()).fit(X), X, X[:, 0]), "ConformalOutlierDetector"),
    ],
)
def test_detector_invalid_use_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(make_inliers(60))
