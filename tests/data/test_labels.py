import gc
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.svm import SVC, LinearSVC

from conformalize import ConformalWarning, conformal_model, emp_coverage, from_function
from conformalize.data.labels import build_label_lists, encode_labels, validate_labels
from tests.models.boosters.factories import make_booster
from tests.synthetic import (
    CONTAINERS,
    CentroidClassifier,
    compute_uniform_variates,
    convert_to_container,
    make_classification_data,
    make_mixed_frame,
)

X, Y = make_classification_data(300, n_classes=3)
NAMES = np.array(["ant", "bee", "cat"])
MODELS = ["linear", "lightgbm", "xgboost", "catboost"]


def make_classifier(name):
    return LogisticRegression() if name == "linear" else make_booster(name, 8, classifier=True)


@pytest.mark.parametrize(("name", "container"), list(zip(MODELS, ["numpy", "polars", "pandas", "polars"], strict=True)))
@pytest.mark.parametrize(
    ("labels", "codes", "dtype"),
    [
        (Y + 1, Y, pl.Int64),
        (np.sign(Y) * 2 - 1, np.sign(Y), pl.Int64),
        (Y > 0, np.sign(Y), pl.Boolean),
        (NAMES[Y].tolist(), Y, pl.String),
        (pd.Series(NAMES[Y], dtype=pd.CategoricalDtype(NAMES[::-1])), Y, pl.String),
        (pl.Series(Y, dtype=pl.Int8), Y, pl.Int8),
        (pl.Series(NAMES[Y]).cast(pl.Enum(NAMES[::-1].tolist())), Y, pl.Enum(NAMES[::-1].tolist())),
        (pl.Series(NAMES[Y]).cast(pl.Categorical).to_frame(), Y, pl.Categorical),
    ],
)
def test_predict_set_any_label_dtype_matches_integer_codes(labels, codes, dtype, name, container):
    rows = convert_to_container(X, container)
    model, coded = (
        conformal_model(make_classifier(name), "raps", random_state=0).fit(rows, y) for y in (labels, codes)
    )
    sets = model.predict_set(rows)
    assert_array_equal(sets, coded.predict_set(rows))
    assert emp_coverage(labels, sets, model.classes_) == sets[np.arange(300), codes].mean() > 0.85
    frame = model.predict_frame(X)
    assert frame.dtypes[:2] == [dtype, pl.List(dtype)]
    assert frame["prediction_set"].to_list() == [model.classes_[row].tolist() for row in sets]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("method", ["inductive", "cv+"])
def test_predict_proba_single_row_class_keeps_columns_aligned(name, method):
    y = Y * 2
    y[-1] = 1
    cv = [(range(200), range(200, 300))] if method == "inductive" else None
    model = conformal_model(make_classifier(name), method, cv=cv, random_state=0).fit(X, y)
    assert model.classes_.tolist() == [0, 1, 2, 4]
    assert model.predict_proba(X)[:, 1].mean() < 0.2
    assert np.mean(model.predict(X) == y) > 0.6


def test_fit_single_class_fold_includes_majority_class():
    model = conformal_model(LogisticRegression(), "cv+").fit(X, np.arange(300) == 5)
    assert model.predict_set(X)[:, 0].all()


def test_fit_unseen_label_counts_as_miscoverage():
    frozen = FrozenEstimator(CentroidClassifier().fit(X, Y))
    unknown = np.where(np.arange(300) < 15, 9, Y)
    model = conformal_model(frozen, allow_empty=True).fit(X, unknown)
    assert model.n_calibration_ == 300
    assert emp_coverage(unknown, model.predict_set(X), model.classes_) == 271 / 300
    with pytest.warns(ConformalWarning, match="never seen"):
        assert model.predict_set(X, 0.96).all()
    with pytest.raises(ValueError, match="but the classes are like 0"):
        model.calibrate(X, NAMES[Y])


def test_predict_set_frozen_model_keeps_class_order():
    probabilities = CentroidClassifier().fit(X, Y).predict_proba(X)
    forward = conformal_model(from_function(np.asarray, NAMES)).fit(probabilities, NAMES[Y])
    backward = conformal_model(from_function(lambda p: p[:, ::-1], NAMES[::-1])).fit(probabilities, NAMES[Y])
    assert_array_equal(backward.predict_set(probabilities)[:, ::-1], forward.predict_set(probabilities))


def test_fit_missing_label_raises():
    with pytest.raises(ValueError, match="in 1 of 300 rows, first in row 2"):
        conformal_model(CentroidClassifier()).fit(X, ["ant", "bee", None, *NAMES[Y[3:]]])


@pytest.mark.parametrize("n_classes", [2, 4])
def test_predict_set_decision_function_reaches_coverage(n_classes):
    rows, y = make_classification_data(3000, n_classes=n_classes)
    model = conformal_model(LinearSVC(), "aps", allow_empty=True, random_state=0).fit(rows[:2000], y[:2000])
    assert_array_equal(model.predict(rows), model.estimator_.predict(rows))
    assert 0.85 < emp_coverage(y[2000:], model.predict_set(rows[2000:]), model.classes_) < 0.95


@pytest.mark.parametrize("method", ["inductive", "cv+"])
def test_predict_set_custom_score_matches_lac(method):
    custom, lac = (
        conformal_model(CentroidClassifier(), method, nonconformity=s, random_state=0) for s in (np.negative, "lac")
    )
    assert_array_equal(custom.fit(X, Y).predict_set(X), lac.fit(X, Y).predict_set(X))
    with pytest.raises(ValueError, match="for each row and label"):
        custom.set_params(nonconformity=lambda p: p[:, 0]).fit(X, Y)


@pytest.mark.parametrize("container", CONTAINERS)
def test_predict_set_randomized_score_is_independent_of_batch(container):
    model = conformal_model(make_classifier("lightgbm"), "aps", allow_empty=True).fit(
        convert_to_container(X, container), Y
    )
    sets = model.predict_set(X, 0.6)
    assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict_set(convert_to_container(X[::-1], container), 0.6)[::-1], sets
    )
    assert_array_equal(np.vstack([model.predict_set(X[[i]], 0.6) for i in range(20)]), sets[:20])


def test_compute_uniform_variates_any_container_is_uniform_and_equal():
    integers = np.random.default_rng(0).integers(-3, 40, (5000, 4))
    variates = compute_uniform_variates(integers, 1)
    for same in (
        integers.astype(np.float32),
        sparse.csr_array(integers),
        integers.tolist(),
        convert_to_container(integers, "pandas"),
    ):
        assert_array_equal(compute_uniform_variates(same, 1), variates)
    assert_allclose(np.sort(variates), np.linspace(0, 1, 5000), atol=0.03)
    assert (
        abs(
            np.corrcoef(
                [variates, compute_uniform_variates(integers, 2), compute_uniform_variates(integers[:, ::-1], 1)]
            )[0, 1:]
        ).max()
        < 0.05
    )
    frame = make_mixed_frame(200)[0]
    assert_array_equal(compute_uniform_variates(frame.to_pandas(), 1), compute_uniform_variates(frame, 1))


def test_predict_fixed_threshold_classifier_keeps_threshold():
    model = conformal_model(FixedThresholdClassifier(LogisticRegression(), threshold=0.1)).fit(X, NAMES[np.sign(Y)])
    assert_array_equal(model.predict(X), model.estimator_.predict(X))
    assert_array_equal(model.predict_frame(X)["prediction"], model.predict(X))
    assert (model.predict(X) != model.classes_[model.predict_proba(X).argmax(axis=1)]).any()


def test_fit_one_vs_one_decision_function_raises():
    with pytest.raises(ValueError, match="decision_function_shape='ovr'"):
        conformal_model(SVC(decision_function_shape="ovo")).fit(X, Y)


@pytest.mark.parametrize("count", [0, 1, 5, 100])
@pytest.mark.parametrize("fraction", [0, 0.4])
@pytest.mark.parametrize(
    "labels",
    [
        pl.Series([7, -1, 3], dtype=pl.Int8),
        pl.Series([False, True]),
        pl.Series(NAMES, dtype=pl.Categorical),
        pl.Series(NAMES, dtype=pl.Enum(NAMES[::-1])),
        pl.Series(range(3)).cast(pl.Date),
        pl.Series(range(70)).cast(pl.String),
    ],
)
def test_build_label_lists_any_dtype_keeps_label_dtype(labels, fraction, count):
    sets = np.random.default_rng(0).random((count, len(labels))) < fraction
    lists, sizes = build_label_lists(sets, labels)
    assert lists.dtype == pl.List(labels.dtype)
    assert lists.to_list() == [labels.filter(row).to_list() for row in sets]
    assert_array_equal(sizes, sets.sum(axis=1))


@pytest.mark.parametrize("set_gc_state", [gc.disable, gc.enable])
def test_predict_frame_pandas_gives_distinct_lists_and_restores_gc(set_gc_state, request):
    request.addfinalizer(gc.enable)
    rows = convert_to_container(X, "pandas")
    model = conformal_model(LogisticRegression()).fit(rows, Y)
    set_gc_state()
    assert len(set(map(id, model.predict_frame(rows)["prediction_set"]))) == len(X)
    assert gc.isenabled() == (set_gc_state is gc.enable)


@pytest.mark.parametrize(
    ("y", "classes", "expected"),
    [
        (["2", "01", "9"], [1, 2], [1, 0, -1]),
        ([2.0, 1.0, 9.0], ["01", "02"], [1, 0, -1]),
        (["true", "False"], [False, True], [1, 0]),
        ([True, False], ["False", "True"], [1, 0]),
    ],
)
def test_encode_labels_text_and_numbers_match(y, classes, expected):
    assert encode_labels(y, classes).tolist() == expected


@pytest.mark.parametrize(
    ("y", "classes", "message"),
    [
        (np.arange(1, 101), np.arange(100), "range from 1 to 100, but the classes range from 0 to 99"),
        ([0, 1] * 10, [1, 2], "range from 0 to 1, but the classes range from 1 to 2"),
        (["ant", "BEE "], NAMES, "label 'BEE ', but the class is spelled 'bee'"),
        (["dog"] * 20, NAMES, "No label in y is a class"),
    ],
)
def test_validate_labels_other_convention_raises(y, classes, message):
    with pytest.raises(ValueError, match=message):
        validate_labels(y, classes)


@pytest.mark.parametrize(
    ("y", "classes"),
    [(np.arange(101), np.arange(100)), ([5] * 30 + [100], np.arange(100)), (["dog"], NAMES), (["B"], ["A", "a", "b"])],
)
def test_validate_labels_new_label_gives_minus_one(y, classes):
    assert validate_labels(y, classes)[-1] == -1
