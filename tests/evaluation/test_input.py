"""Metrics and `evaluate` give the same result for the same values in any container, or name the mismatch."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

from conformalize import (
    conformal_model,
    coverage_by_group,
    crps,
    emp_coverage,
    evaluate,
    interval_score,
    mean_width,
    size_stratified_coverage,
)
from tests.synthetic import convert_to_container, make_classification_data, make_regression_data

X, Y = make_regression_data(200)
FRAME = convert_to_container(X, "polars")
TARGETS = pl.DataFrame({"a": Y, "b": 100 * make_regression_data(200, seed=1)[1]})
CONVERTERS = {
    "pandas": lambda frame: frame.to_pandas(),
    "lazy": lambda frame: frame.lazy(),
    "arrow_table": lambda frame: frame.to_arrow(),
    "record_batch": lambda frame: frame.rechunk().to_arrow().to_batches()[0],
    "records": lambda frame: frame.to_dicts(),
    "dict": lambda frame: frame.to_dict(as_series=False),
    "structured_array": lambda frame: frame.to_numpy(structured=True),
}
each_container = pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
each_pattern_name = pytest.mark.parametrize("name", ["*", "^c.*$"])


def make_model(**params):
    return conformal_model(Ridge(), random_state=0, **params)


def reverse_columns(frame):
    return frame.select(frame.columns[::-1])


@each_container
def test_metrics_reordered_columns_in_any_container_match_by_name(convert):
    model = make_model(coverage=0.7).fit(FRAME, TARGETS)
    prediction = model.predict_frame(FRAME)
    rows, y = convert(reverse_columns(FRAME)), convert(reverse_columns(TARGETS))
    expected = emp_coverage(TARGETS, prediction, multioutput="each").tolist()
    assert emp_coverage(model, rows, y, multioutput="each").tolist() == expected
    assert emp_coverage(y, convert(prediction), multioutput="each").tolist() == expected
    assert interval_score(model, rows, y) == pytest.approx(interval_score(TARGETS, prediction, coverage=0.7))
    assert crps(model, rows, y) == pytest.approx(crps(model, FRAME, TARGETS))
    assert evaluate(FrozenEstimator(model), rows, y, 2).summary["emp_coverage"].to_list() == expected


@each_container
def test_evaluate_any_container_gives_same_tables(convert):
    frame = FRAME.with_columns(c2=pl.col("c2").sign(), target=Y)
    expected = evaluate(make_model(), frame, "target", 2, by="c2").by_group
    model = make_model()
    if convert is CONVERTERS["records"]:
        model.set_params(estimator=make_pipeline(DictVectorizer(sparse=False), Ridge()))
    assert_frame_equal(evaluate(model, convert(frame), "target", 2, by="c2").by_group, expected)
    rows, y, by = (convert(part) for part in (frame.drop("target"), frame.select("target"), frame.select("c2")))
    assert_frame_equal(evaluate(model, rows, y, 2, by=by).by_group, expected)


@pytest.mark.parametrize("convert", [np.ndarray.tolist, sparse.coo_matrix], ids=["list", "sparse"])
def test_evaluate_by_column_index_reads_any_matrix(convert):
    expected = evaluate(make_model(), X, Y, 2, by=1).by_group.select("group", "n")
    assert_frame_equal(evaluate(make_model(), convert(X), Y, 2, by=1).by_group.select("group", "n"), expected)


@pytest.mark.parametrize("container", ["arrow_table", "records", "dict"])
def test_emp_coverage_sets_in_any_container_give_same_result(container):
    features, codes = make_classification_data(200)
    y = pl.DataFrame({"label": np.array(list("abcd"))[codes]})
    model = conformal_model(LogisticRegression(), coverage=0.6, allow_empty=True, random_state=0).fit(features, y)
    convert, expected = CONVERTERS[container], emp_coverage(model, features, y)
    assert emp_coverage(convert(y), convert(model.predict_frame(features))) == expected
    assert emp_coverage(model, features, convert(y)) == expected


@pytest.mark.parametrize("convert", [list, np.array, pd.Series, pl.Series])
def test_metrics_numeric_text_target_equals_numbers(convert):
    text, model = convert([repr(value) for value in Y.tolist()]), make_model().fit(X, Y)
    assert emp_coverage(text, model.predict_frame(X)) == emp_coverage(model, X, text) == emp_coverage(model, X, Y)
    assert crps(model, X, text) == crps(model, X, Y)
    assert_frame_equal(evaluate(model, X, text, 2).predictions, evaluate(model, X, Y, 2).predictions)


@each_pattern_name
def test_evaluate_pattern_like_names_are_literal(name):
    expected = evaluate(make_model(), FRAME, Y, 2, by="c1").by_group.drop("by", "model")
    renamed = pl.DataFrame({"c0": X[:, 0], name: X[:, 1], "c2": X[:, 2]})
    actual = evaluate({name: make_model()}, renamed, pl.Series(name, Y), 2, by=name).by_group
    assert_frame_equal(actual.drop("by", "model"), expected)
    assert actual.select("model", "by").unique().rows() == [(name, name)]
    with_target = pl.DataFrame({**FRAME.to_dict(), name: Y})
    assert_frame_equal(evaluate(make_model(), with_target, name, 2, by="c1").by_group.drop("by", "model"), expected)


@each_pattern_name
def test_metrics_pattern_like_names_are_literal(name):
    y = pl.DataFrame({"c": TARGETS["a"], name: TARGETS["b"]})
    model, reference = make_model().fit(X, y), make_model().fit(X, TARGETS)
    assert mean_width(y, model.predict_frame(X)) == mean_width(model, X, y) == mean_width(reference, X, TARGETS)
    assert evaluate(model, X, y, 2).summary["output"].to_list() == ["c", name]
    bounds, groups = np.tile([17.0, 23.0], (200, 1)), np.sign(X[:, 0])
    actual = coverage_by_group(pl.Series(name, Y), bounds, pl.Series(name, groups))
    assert_frame_equal(actual, coverage_by_group(Y, bounds, groups))


MISMATCHES = {
    "upper_case": (list("abcd"), list("ABCD"), "label '[A-D]', but the class is spelled '[a-d]'"),
    "one_capitalized": (list("abcd"), list("abcD"), "label 'D', but the class is spelled 'd'"),
    "whitespace": (list("abcd"), ["a ", "b ", "c ", "d "], "label '. ', but the class is spelled"),
    "other_names": (list("abcd"), list("wxyz"), "No label in y(_true)? is a class"),
    "shifted": ([0, 1, 2, 3], [1, 2, 3, 4], "range from 1 to 4, but the classes range from 0 to 3"),
}


@pytest.mark.parametrize(("classes", "labels", "message"), MISMATCHES.values(), ids=MISMATCHES)
def test_metrics_mismatched_labels_raise(classes, labels, message):
    features, codes = make_classification_data(200)
    model = conformal_model(LogisticRegression(), random_state=0).fit(features, np.array(classes)[codes])
    y, frame = np.array(labels)[codes], model.predict_frame(features)
    calls = [
        lambda: emp_coverage(model, features, y),
        lambda: emp_coverage(y, model.predict_set(features), model.classes_),
        lambda: emp_coverage(y, frame),
        lambda: coverage_by_group(y, frame, codes),
        lambda: size_stratified_coverage(y, frame),
        lambda: evaluate(FrozenEstimator(model), features, y),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=message):
            call()


def test_emp_coverage_class_that_is_never_predicted_is_a_miss():
    sets = pl.Series([["a"], ["a", "b"]] * 20)
    assert emp_coverage(["c"] * 40, sets) == 0
    assert emp_coverage(["c", "d"] * 20, sets, classes=list("abcd")) == 0
