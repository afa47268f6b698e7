"""Risk control through the estimator's interface."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from conformalize import conformal_model, from_function, load, predict_frame, save

CONSTRAINTS = {"binary": {"recall": 0.9}, "abstention": {"accepted_error": 0.1}, "multilabel": {"recall": 0.9}}


def make_rows(kind, row_count=1500, seed=0):
    generator = np.random.default_rng(seed)
    X = pl.DataFrame(generator.normal(size=(row_count, 3)), ["a", "b", "c"])
    latent = X.to_numpy() + 0.4 * generator.normal(size=(row_count, 3))
    if kind == "multilabel":
        return X, pl.DataFrame(latent > 0.5, ["cat", "dog", "bird"])
    if kind == "binary":
        return X, pl.Series("y", np.where(latent[:, 0] > 0.5, "fraud", "ok"))
    return X, pl.Series("y", np.array(["cat", "dog", "bird"])[latent.argmax(axis=1)])


def make_model(kind, estimator=None, **params):
    defaults = {"constraints": CONSTRAINTS[kind], "pos_label": "fraud" if kind == "binary" else None, "random_state": 0}
    return conformal_model(
        LogisticRegression() if estimator is None else estimator, "risk_control", **defaults | params
    )


def test_predict_text_labels_applies_threshold_to_positive_class():
    X, y = make_rows("binary")
    model = make_model("binary").fit(X, y)
    is_flagged = model.predict_proba(X)[:, 0] >= model.threshold_
    assert model.predict(X).tolist() == np.where(is_flagged, "fraud", "ok").tolist()
    assert model.predict_frame(X).to_dict(as_series=False) == {"prediction": model.predict(X).tolist()}
    assert model.predict_set(X).tolist() == np.column_stack([is_flagged, ~is_flagged]).tolist()
    assert is_flagged[y == "fraud"].mean() == pytest.approx(0.9, abs=0.06)
    assert model.guarantee_.startswith("In expectation over calibration sets, recall is at least 0.9, ")
    assert "The positive class is 'fraud'." in model.guarantee_


@pytest.mark.parametrize(
    ("constraints", "confidence", "expected"),
    [
        ({"recall": 0.9}, None, 3),
        ({"recall": 0.9}, 0.9, 1),
        ({"false_positive_rate": 0.1}, None, 27),
        ({"false_positive_rate": 0.1}, 0.9, 29),
    ],
)
def test_threshold_monotone_risk_is_order_statistic(constraints, confidence, expected):
    scores = np.repeat(np.arange(1, 30) / 10_000, 2)
    frozen = from_function(lambda X: np.column_stack([1 - X, X]), [0, 1])
    model = conformal_model(frozen, "risk_control", constraints=constraints, confidence=confidence)
    model.fit(scores[:, None], np.arange(58) % 2)
    assert model.threshold_ == pytest.approx(expected / 10_000, rel=1e-12)
    assert model.predict(np.array([[expected / 10_000]])).tolist() == [int("recall" in constraints)]


def test_predict_frame_abstention_accepts_rows_above_threshold():
    X, y = make_rows("abstention")
    model = make_model("abstention").fit(X, y)
    frame = model.predict_frame(X)
    assert frame.columns == ["prediction", "accepted"]
    assert frame["accepted"].to_list() == (model.predict_proba(X).max(axis=1) >= model.threshold_).tolist()
    assert frame["prediction"].to_list() == model.estimator_.predict(X).tolist()
    assert model.predict_set(X).sum(axis=1).tolist() == np.where(frame["accepted"], 1, 3).tolist()
    assert model.guarantee_.startswith("With probability 0.9 over calibration sets, accepted_error is at most 0.1, ")


def test_abstention_saturated_probabilities_are_ordered_by_other_classes():
    rest = np.tile([1e-9, 1e-5], 500)
    X, y = np.column_stack([np.ones(1000), rest]), np.arange(1000) % 4 == 3
    model = conformal_model(
        from_function(np.asarray, [False, True]), "risk_control", constraints={"accepted_error": 0.05}
    )
    assert model.fit(X, y).predict_frame(X)["accepted"].to_list() == (rest == 1e-9).tolist()


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(),
        RidgeClassifier(),
        MultiOutputClassifier(LogisticRegression()),
        make_pipeline(StandardScaler(), LogisticRegression()),
        RandomForestClassifier(10, min_samples_leaf=10),
        lgb.LGBMClassifier(n_estimators=20, num_leaves=4, verbose=-1, n_jobs=1),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_multilabel_any_classifier_reaches_recall(estimator):
    X, y = make_rows("multilabel")
    model = make_model("multilabel", estimator).fit(X, y)
    X, y = make_rows("multilabel", seed=1)
    sets, labels = model.predict_set(X), y.to_numpy()
    has_label = labels.any(axis=1)
    assert ((sets & labels).sum(axis=1)[has_label] / labels.sum(axis=1)[has_label]).mean() == pytest.approx(
        0.9, abs=0.06
    )
    assert 0 < (~sets.any(axis=1)).sum() < sets.sum() < 0.6 * sets.size
    assert model.predict(X).tolist() == sets.tolist()
    assert model.predict_frame(X)["prediction_set"].to_list() == [model.classes_[row].tolist() for row in sets]


def test_multilabel_constant_label_is_never_selected():
    X, y = make_rows("multilabel")
    model = make_model("multilabel", RandomForestClassifier(10, min_samples_leaf=10))
    assert not model.fit(X, y.with_columns(fish=False)).predict_set(X)[:, 3].any()


def test_multilabel_target_containers_give_same_threshold():
    X, y = make_rows("multilabel")
    model = make_model("multilabel").fit(X, y)
    matrix = y.to_numpy()
    for target in matrix, matrix.astype(float), matrix.tolist(), sparse.csr_matrix(matrix), y.to_pandas(), y.lazy():
        assert clone(model).fit(X, target).threshold_ == model.threshold_
    X, y = make_rows("multilabel", seed=1)
    expected = model.calibrate(X, y).threshold_
    reordered = y.select(y.columns[::-1])
    assert model.calibrate(X, reordered).threshold_ == model.calibrate(X.lazy(), reordered).threshold_ == expected


@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_frozen_lazy_and_recalibrated_models_agree(kind):
    model = make_model(kind).fit(*make_rows(kind))
    X, y = make_rows(kind, seed=1)
    frozen = make_model(kind, FrozenEstimator(model.estimator_))
    original_threshold, expected = model.threshold_, model.calibrate(X, y).threshold_
    assert expected != original_threshold
    assert frozen.fit(X, y).threshold_ == frozen.fit(X.lazy(), y).threshold_ == expected
    scores = pl.concat([model.calibration_scores(X[rows], y[rows]) for rows in (slice(700), slice(700, None))])
    assert model.calibrate_on_scores(scores).threshold_ == expected
    assert frozen.predict_frame(X.lazy()).collect().equals(model.predict_frame(X))
    assert model.predict_frame(X[:0]).schema == model.predict_frame(X).schema
    assert isinstance(model.predict_frame(X.to_pandas()), pd.DataFrame)


@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_pipeline_after_clone_save_and_load_predicts_same(kind, tmp_path):
    X, y = make_rows(kind)
    pipeline = clone(make_pipeline(StandardScaler(), make_model(kind))).fit(X, y)
    save(pipeline, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert predict_frame(loaded, X).equals(predict_frame(pipeline, X))
    assert loaded[-1].guarantee_ == pipeline[-1].guarantee_
    assert loaded[-1].constraints == CONSTRAINTS[kind]


def compute_cost(y_true, y_pred):
    return np.where(y_true, 1.0 * ~y_pred, 0.2 * y_pred)


def test_save_loss_function_needs_trust(tmp_path):
    X, y = make_rows("binary")
    model = make_model("binary", constraints={compute_cost: 0.15, "precision": 0.5}).fit(X, y)
    assert "the mean of compute_cost is at most 0.15 and precision is at least 0.5" in model.guarantee_
    save(model, tmp_path / "model")
    assert load(tmp_path / "model", [f"{__name__}.compute_cost"]).predict(X).tolist() == model.predict(X).tolist()


def test_fit_too_few_positives_names_required_rows_and_certified_bound():
    X, y = make_rows("binary", 200)
    with pytest.raises(ValueError, match=r"recall needs at least 230 positive rows, and there are \d+\.") as error:
        make_model("binary", constraints={"recall": 0.99}, confidence=0.9).fit(X, y)
    bound = float(str(error.value).split("They certify that recall is at least ")[1].split(". ")[0])
    assert make_model("binary", constraints={"recall": bound}, confidence=0.9).fit(X, y).threshold_ > 0


def test_calibrate_conflicting_constraints_names_alternative_and_keeps_state():
    model = make_model("binary", constraints={"recall": 0.7, "precision": 0.6}).fit(*make_rows("binary"))
    state, (X, y) = model.state_, make_rows("binary", seed=1)
    with pytest.raises(ValueError, match=r"other constraints unchanged, they certify that precision is at least 0\.2"):
        model.calibrate(X, y.shuffle(0))
    assert model.state_ is state


@pytest.mark.parametrize(
    ("kind", "params", "message"),
    [
        ("binary", {"constraints": None}, "needs constraints"),
        ("binary", {"constraints": {}}, "constraints must be a dict"),
        ("binary", {"constraints": {"f1": 0.9}}, "got 'f1'"),
        ("binary", {"constraints": {"recall": 95}}, r"constraints\['recall'\] must be"),
        ("binary", {"constraints": {"recall": 0.9, "accepted_error": 0.1}}, "only entry"),
        ("binary", {"constraints": {lambda y_true, y_pred: 2.0 * y_true: 0.1}}, "losses from 0 to 1, got 2"),
        ("binary", {"constraints": {lambda y_true, y_pred: 0.0: 0.1}}, "one loss for each"),
        ("binary", {"confidence": 1}, "confidence must be"),
        ("binary", {"coverage": 0.95}, "no coverage level"),
        ("binary", {"pos_label": None}, "pos_label must name"),
        ("binary", {"pos_label": "Fraud"}, "got 'Fraud'"),
        ("binary", {"mondrian": "a"}, "no mondrian"),
        ("binary", {"decay": 0.99}, "decay"),
        ("binary", {"nonconformity": "aps"}, "its own score"),
        ("abstention", {"constraints": {"recall": 0.9}}, "needs two classes, got 3"),
        ("abstention", {"pos_label": "cat"}, "pos_label has no meaning"),
        ("multilabel", {"constraints": {"false_positive_rate": 0.1}}, "got false_positive_rate"),
    ],
)
def test_fit_invalid_parameters_raises(kind, params, message):
    with pytest.raises(ValueError, match=message):
        make_model(kind, **params).fit(*make_rows(kind, 200))


def test_fit_invalid_multilabel_target_raises():
    X, y = make_rows("multilabel", 200)
    with pytest.raises(ValueError, match="only 0 and 1, got nan in row 3"):
        make_model("multilabel").fit(X, np.where(np.arange(200)[:, None] == 3, np.nan, y.to_numpy()))


def test_coverage_interface_under_risk_control_raises():
    X, y = make_rows("binary")
    model = make_model("binary").fit(X, y)
    assert not hasattr(model, "coverage_")
    assert not hasattr(conformal_model(LogisticRegression(), mondrian="class").fit(X, y), "threshold_")
    with pytest.raises(ValueError, match="no coverage level"):
        model.predict_frame(X, coverage=0.9)
    with pytest.raises(ValueError, match="no p-values"):
        model.predict_p_values(X)
    with pytest.raises(ValueError, match="are for method='risk_control'"):
        conformal_model(LogisticRegression(), constraints={"recall": 0.9}).fit(X, y)
