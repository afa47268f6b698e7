import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold, LeaveOneOut

from conformalize import conformal_model, from_function
from conformalize.models.predictors import ClassOutputs
from conformalize.scores import APS, RAPS, SAPS, TopK
from tests import oracles
from tests.synthetic import CentroidClassifier, compute_uniform_variates, make_classification_data

SCORE_NAMES = ["lac", "margin", "aps", "raps", "saps", "top_k"]
X, Y = make_classification_data(90)
X_TEST = make_classification_data(30, seed=1)[0]


@given(
    st.sampled_from([APS(), RAPS(), SAPS(), TopK()]),
    st.sampled_from([1, 2, 3, 17, 70]),
    st.integers(0, 999),
    st.booleans(),
)
def test_ranked_score_kernels_match_oracle(score, n_labels, seed, has_ties):
    rng = np.random.default_rng(seed)
    weights = rng.integers(0, 3, (6, n_labels)) + np.eye(n_labels)[0] if has_ties else rng.random((6, n_labels)) ** 8
    probabilities, variates, labels = (
        weights / weights.sum(axis=1)[:, None],
        rng.random(6),
        rng.integers(n_labels, size=6),
    )
    outputs = ClassOutputs(probabilities, options={"penalty": 0.01, "k_reg": 1}, uniform_variates=variates)
    matrix = score.score_all_labels(outputs)
    if n_labels > 1:
        assert_allclose(matrix, oracles.compute_class_scores(score.name, probabilities, variates), atol=1e-12)
    label_scores = score.score_labels(outputs, labels)
    assert_array_equal(label_scores, matrix[np.arange(6), labels])
    for thresholds in (label_scores[:, None], np.nextafter(label_scores, -1)[:, None], -1.0, np.inf):
        assert_array_equal(score.select_labels(outputs, thresholds), matrix <= thresholds)


@pytest.mark.parametrize("mondrian", [None, "class", lambda X: X[:, 0] > 0])
@pytest.mark.parametrize("method", ["inductive", "cv+", "jackknife+", "naive"])
@pytest.mark.parametrize("name", SCORE_NAMES)
def test_p_values_and_sets_any_method_match_oracle(name, method, mondrian):
    splits = {
        "inductive": [(np.arange(30), np.arange(30, 90))],
        "cv+": list(KFold(3).split(X)),
        "jackknife+": list(LeaveOneOut().split(X)),
        "naive": [(np.arange(90), np.arange(90))],
    }[method]
    cv = splits if method in ("inductive", "cv+") else None
    model = conformal_model(
        CentroidClassifier(), method, nonconformity=name, cv=cv, mondrian=mondrian, allow_empty=True
    )
    model.fit(X, Y)
    at_least_counts, total = np.ones((30, 4)), np.ones((30, 4))
    for train, held_out in splits:
        fitted = CentroidClassifier().fit(X[train], Y[train])
        label_scores, test_scores = (
            oracles.compute_class_scores(
                name, fitted.predict_proba(rows), compute_uniform_variates(rows, model.state_.config.seed)
            )
            for rows in (X[held_out], X_TEST)
        )
        for row, score in zip(held_out, label_scores[np.arange(len(held_out)), Y[held_out]], strict=True):
            is_same_category = np.ones((30, 4), bool)
            if mondrian is not None:
                is_same_category &= (
                    np.arange(4) == Y[row] if mondrian == "class" else (mondrian(X_TEST) == (X[row, 0] > 0))[:, None]
                )
            at_least_counts += is_same_category & (score >= test_scores)
            total += is_same_category
    assert_allclose(model.predict_p_values(X_TEST), at_least_counts / total)
    assert_array_equal(
        model.predict_set(X_TEST, [0.5, 0.8]), np.dstack([2 * at_least_counts > total, 5 * at_least_counts > total])
    )


def test_predict_set_empty_set_gets_top_label_by_default():
    strict, default = (
        conformal_model(CentroidClassifier(), "aps", allow_empty=flag, random_state=0).fit(X, Y)
        for flag in (True, False)
    )
    expected = strict.predict_set(X_TEST, 0.3)
    empty = ~expected.any(axis=1)
    assert empty.any()
    assert strict.predict_frame(X_TEST, 0.3)["prediction_set"].to_list() == [
        np.flatnonzero(r).tolist() for r in expected
    ]
    expected[empty, default.predict(X_TEST)[empty]] = True
    assert_array_equal(default.predict_set(X_TEST, 0.3), expected)


def test_raps_tuned_on_separate_rows_gives_smaller_sets_than_aps():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.full(50, 0.02), 6000)
    y = (probabilities.cumsum(axis=1) < rng.random((6000, 1))).sum(axis=1)
    noisy_probabilities = 0.8 * probabilities + 0.2 * rng.dirichlet(np.ones(50), 6000)
    frozen = from_function(np.asarray, range(50))
    models = [
        conformal_model(frozen, nonconformity=score, allow_empty=True, random_state=0).fit(
            noisy_probabilities[:4000], y[:4000]
        )
        for score in ("raps", RAPS(penalty=0.001, k_reg=5), "aps")
    ]
    assert [model.n_calibration_ for model in models] == [3600, 4000, 4000]
    tuned, fixed, unpenalized = (model.predict_set(noisy_probabilities[4000:]).sum(axis=1).mean() for model in models)
    assert tuned < min(fixed, unpenalized)
    assert conformal_model(frozen, "raps").fit(noisy_probabilities[:500], y[:500]).n_calibration_ == 500
