"""`method="venn_abers"` through the public interface."""

import numpy as np
import polars as pl
import pytest
from scipy.special import softmax
from scipy.stats import gmean
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, KFold, ShuffleSplit
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from conformalize import conformal_model, emp_coverage, from_function, load, predict_frame, predict_set, save
from tests.binomial import assert_rate
from tests.rules.test_venn_abers import refit_isotonic_bounds

LABELS = np.array(["ant", "bee", "cat"])


def make_rows(row_count, class_count=2, seed=0):
    """X has the true logits."""
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(row_count, class_count))
    return X, (X + generator.gumbel(size=X.shape)).argmax(axis=1)


def make_overconfident_model(class_count):
    return conformal_model(from_function(lambda X: softmax(4 * X, axis=1), range(class_count)), "venn_abers")


@pytest.mark.parametrize("class_count", [2, 3])
def test_predict_proba_interval_frozen_model_matches_refit(class_count):
    (X, y), X_test = make_rows(80, class_count), make_rows(10, class_count, seed=1)[0]
    scores, test_scores = softmax(4 * X, axis=1), softmax(4 * X_test, axis=1)
    model = make_overconfident_model(class_count).fit(X, y)
    expected = np.stack([refit_isotonic_bounds(scores[:, k], y == k, test_scores[:, k]) for k in range(class_count)], 1)
    np.testing.assert_allclose(model.predict_proba_interval(X_test), expected, atol=1e-12)
    merged = expected[..., 1] / (1 - expected[..., 0] + expected[..., 1])
    np.testing.assert_allclose(model.predict_proba(X_test), merged / merged.sum(axis=1, keepdims=True), atol=1e-12)
    np.testing.assert_array_equal(model.predict(X_test), merged.argmax(axis=1))


@pytest.mark.parametrize("class_count", [2, 3])
def test_predict_proba_interval_with_cv_matches_refit_in_each_fold(class_count):
    (X, y), X_test = make_rows(90, class_count), make_rows(6, class_count, seed=1)[0]
    model = conformal_model(GaussianNB(), "venn_abers", cv=KFold(3)).fit(X, y)
    bounds = np.empty((3, len(X_test), class_count, 2))
    for fold, (train, held_out) in enumerate(KFold(3).split(X)):
        predict_proba = GaussianNB().fit(X[train], y[train]).predict_proba
        for k in range(class_count):
            scores, test_scores = predict_proba(X[held_out])[:, k], predict_proba(X_test)[:, k]
            bounds[fold, :, k] = refit_isotonic_bounds(scores, y[held_out] == k, test_scores)
    expected = np.stack([bounds[..., 0].min(axis=0), bounds[..., 1].max(axis=0)], axis=-1)
    np.testing.assert_allclose(model.predict_proba_interval(X_test), expected, atol=1e-12)
    merged = gmean(bounds[..., 1]) / (gmean(1 - bounds[..., 0]) + gmean(bounds[..., 1]))
    np.testing.assert_allclose(model.predict_proba(X_test), merged / merged.sum(axis=1, keepdims=True), atol=1e-12)
    assert model.n_calibration_ == 90
    assert "each fold's model" in model.guarantee_


@pytest.mark.parametrize("class_count", [2, 3])
def test_predict_proba_overconfident_model_becomes_calibrated(class_count):
    model = make_overconfident_model(class_count).fit(*make_rows(50_000, class_count))
    X, y = make_rows(4000, class_count, seed=1)
    probabilities = model.predict_proba(X)[:, 1]
    for rows in np.array_split(np.argsort(probabilities), 5):
        mean = probabilities[rows].mean()
        assert_rate(np.sum(y[rows] == 1), len(rows), mean - 0.01, mean + 0.01)
    raw = softmax(4 * X, axis=1)[:, 1]
    assert np.mean(y[raw > 0.9] == 1) < raw[raw > 0.9].mean() - 0.1


@pytest.mark.parametrize(
    ("cv", "model_count", "row_count"),
    [(None, 1, 50), (4, 4, 200), (ShuffleSplit(1, test_size=30), 1, 30), ([(range(120), range(120, 200))], 1, 80)],
)
def test_fit_cv_selects_inductive_or_cross_form(cv, model_count, row_count):
    model = conformal_model(LinearSVC(), "venn_abers", cv=cv).fit(*make_rows(200))
    assert (len(model.estimators_), model.n_calibration_) == (model_count, row_count)
    assert "perfectly calibrated" in model.guarantee_
    assert "overage" not in model.guarantee_


@pytest.mark.parametrize("cv", [None, 3])
def test_predict_frame_any_container_or_saved_model_gives_same_values(cv, tmp_path):
    X, y = make_rows(300, 3)
    frame = pl.DataFrame(X, ["a", "b", "c"])
    model = clone(conformal_model(make_pipeline(StandardScaler(), GaussianNB()), "venn_abers", cv=cv))
    expected = model.fit(frame.with_columns(label=LABELS[y]), "label").predict_frame(frame)
    assert expected.columns[:3] == ["prediction", "probability_ant", "probability_bee"]
    assert expected.width == 10
    assert expected["prediction"].to_list() == model.predict(frame).tolist()
    np.testing.assert_array_equal(expected[:, 1:4], model.predict_proba(frame))
    bee_interval = expected.select("lower_probability_bee", "upper_probability_bee")
    np.testing.assert_array_equal(bee_interval, model.predict_proba_interval(frame)[:, 1])
    save(model, tmp_path / "model")
    assert load(tmp_path / "model").predict_frame(frame).equals(expected)
    assert model.predict_frame(frame.select("c", "a", "b").lazy()).collect().equals(expected)
    assert pl.from_pandas(model.predict_frame(frame.to_pandas())).equals(expected)
    assert model.predict_frame(frame[7]).equals(expected[7])
    assert model.predict_frame(frame[:0]).schema == expected.schema
    assert model.predict_proba_interval(frame[:0]).shape == (0, 3, 2)


def test_predict_frame_outer_pipeline_transforms_rows():
    X, y = make_rows(200)
    pipeline = make_pipeline(StandardScaler(), conformal_model(GaussianNB(), "venn_abers")).fit(5 * X, y)
    np.testing.assert_array_equal(predict_frame(pipeline, 5 * X)[:, 1:3], pipeline.predict_proba(5 * X))


def test_calibrate_lazy_frame_or_scores_matches_fit():
    X, y = make_rows(400, 3)
    frame = pl.DataFrame(X, ["a", "b", "c"])
    frozen = FrozenEstimator(GaussianNB().fit(frame[:100], y[:100]))
    expected = conformal_model(frozen, "venn_abers").fit(frame[200:], y[200:]).predict_frame(frame)
    model = conformal_model(frozen, "venn_abers").fit(frame[100:200].lazy(), y[100:200])
    scores = model.calibration_scores(frame[200:], y[200:])
    assert not model.predict_frame(frame).equals(expected)
    assert model.calibrate(frame[200:].lazy(), y[200:]).predict_frame(frame).equals(expected)
    assert model.calibrate_on_scores(scores).predict_frame(frame).equals(expected)


def test_predict_proba_interval_label_outside_classes_counts_against_both_classes():
    X, y = np.zeros((40, 2)), np.repeat([0, 1, 7], [20, 10, 10])
    model = make_overconfident_model(2).fit(X, y)
    np.testing.assert_allclose(model.predict_proba_interval(X[:1])[0] * 41, [[20, 21], [10, 11]])
    assert "25.0% of new rows have a label outside classes_" in model.guarantee_


@pytest.mark.filterwarnings("error")
def test_fit_rare_class_gives_no_coverage_warning():
    X, y = make_rows(3000)
    model = conformal_model(LogisticRegression(), "venn_abers", random_state=0)
    model.fit(X, (y == 1) & (np.arange(3000) % 20 == 0))
    assert 0.01 < model.predict_frame(X)["probability_True"].mean() < 0.04


def test_predict_model_with_threshold_keeps_its_decision():
    X, y = make_rows(300)
    fitted = FixedThresholdClassifier(GaussianNB(), threshold=0.1).fit(X[:100], y[:100])
    model = conformal_model(FrozenEstimator(fitted), "venn_abers").fit(X[100:], y[100:])
    np.testing.assert_array_equal(model.predict(X), fitted.predict(X))


@pytest.mark.parametrize(
    "params",
    [
        {"coverage": 0.8},
        {"mondrian": "class"},
        {"allow_empty": True},
        {"decay": 0.9},
        {"confidence": 0.9},
        {"nonconformity": "aps"},
    ],
    ids=lambda params: next(iter(params)),
)
def test_fit_parameter_of_label_sets_raises(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        conformal_model(GaussianNB(), "venn_abers", **params).fit(*make_rows(50))


def test_label_set_operations_raise_with_method_name():
    X, y = make_rows(100)
    model = conformal_model(GaussianNB(), "venn_abers").fit(X, y).set_params(method="inductive")
    for call in (
        lambda: predict_set(model, X),
        lambda: model.predict_p_values(X),
        lambda: model.predict_frame(X, coverage=0.9),
        lambda: model.observe(X, y),
        lambda: emp_coverage(model, X, y),
        lambda: clone(model).fit(X, y).predict_proba_interval(X),
    ):
        with pytest.raises(TypeError, match="method='venn_abers'"):
            call()
