"""`confidence`, a level for each class, class with columns, and ordinal sets."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.stats import binom
from sklearn.linear_model import LogisticRegression, Ridge

from conformalize import ConformalWarning, conformal_model, from_function, load, save
from conformalize.scores import Ordinal
from tests.binomial import assert_rate

GRADES = ["low", "medium", "high", "top"]
TRIALS = 300


def draw_probabilities(row_count, seed, class_count=3):
    generator = np.random.default_rng(seed)
    X = generator.dirichlet(np.ones(class_count), row_count)
    return X, (X.cumsum(axis=1) < generator.random((row_count, 1))).sum(axis=1)


def make_frozen(classes=(0, 1, 2), **params):
    frozen = from_function(lambda X: np.asarray(X)[:, : len(classes)], list(classes))
    return conformal_model(frozen, allow_empty=True, **params)


def make_zero_regressor(**params):
    return conformal_model(from_function(lambda X: np.zeros(len(X))), **params)


@pytest.mark.parametrize(("score", "low"), [("absolute", None), ("signed", 0.005)])
def test_confidence_regression_undercovers_at_most_at_nominal_rate(score, low):
    model, X = make_zero_regressor(confidence=0.7, nonconformity=score), np.zeros((111, 1))
    bounds = np.array(
        [
            model.fit(X, np.random.default_rng(seed).uniform(-1, 1, 111)).predict_interval(X[:1])[0]
            for seed in range(TRIALS)
        ]
    )
    exact_rate = binom.sf(binom.ppf(0.7, 111, 0.9), 111, 0.9)
    assert_rate((np.diff(bounds) / 2 < 0.9).sum(), TRIALS, low or exact_rate, exact_rate)
    assert model.guarantee_.startswith("With probability 0.7 over calibration sets, coverage is at least 0.9, ")


def test_confidence_mondrian_uses_tolerance_rank_of_each_category():
    sizes = [50, 200, 1000]
    X, y = np.repeat(range(3), sizes)[:, None], np.concatenate([np.arange(1.0, size + 1) for size in sizes])
    model = make_zero_regressor(confidence=0.95, mondrian=0).fit(X, y)
    for level in 0.8, 0.9:
        expected = binom.ppf(0.95, sizes, level) + 1
        assert model.predict_interval(np.arange(3)[:, None], level)[:, 1].tolist() == expected.tolist()


def test_confidence_each_class_undercovers_at_nominal_rate():
    X_test, y_test = draw_probabilities(30_000, TRIALS)
    X_test = X_test[y_test == 1]
    model = make_frozen(confidence=0.8, coverage=0.8, mondrian="class")
    coverages = [model.fit(*draw_probabilities(450, seed)).predict_set(X_test)[:, 1].mean() for seed in range(TRIALS)]
    assert_rate((np.array(coverages) < 0.8).sum(), TRIALS, 0.14, 0.2)


def test_confidence_too_few_rows_warns_with_required_rows():
    model = make_zero_regressor(confidence=0.95).fit(np.zeros((28, 1)), np.arange(28.0))
    with pytest.warns(ConformalWarning, match="at this confidence needs at least 29 rows"):
        assert np.isinf(model.predict_interval(np.zeros((1, 1)))).all()


@pytest.mark.parametrize("params", [{"method": "cv+"}, {"method": "naive"}, {"method": "aci"}, {"decay": 0.99}])
def test_confidence_without_one_unweighted_split_raises(params):
    with pytest.raises(ValueError, match=r"confidence=0\.9 needs"):
        conformal_model(Ridge(), confidence=0.9, **params).fit(np.eye(30), np.arange(30.0))


@pytest.mark.parametrize("method", ["inductive", "cv+", "aps"])
def test_class_coverage_equals_mondrian_sets_at_each_level(method, tmp_path):
    X, y = draw_probabilities(2000, 0)
    levels, labels = {"c": 0.99, "a": 0.5, "b": 0.8}, np.array(["a", "b", "c"])[y]
    params = {"allow_empty": True, "random_state": 0}
    save(conformal_model(LogisticRegression(), method, coverage=levels, **params).fit(X, labels), tmp_path / "model")
    model = load(tmp_path / "model")
    reference = conformal_model(LogisticRegression(), method, mondrian="class", **params).fit(X, labels)
    expected = [reference.predict_set(X, levels[label])[:, index] for index, label in enumerate("abc")]
    assert model.predict_set(X).T.tolist() == np.array(expected).tolist()
    assert model.coverage_ == levels
    assert "0.5 for 'a', 0.8 for 'b', 0.99 for 'c'" in model.guarantee_
    with pytest.raises(ValueError, match="level for each class"):
        model.predict_set(X, 0.9)


def test_class_coverage_simulated_is_at_each_level():
    levels, hits = np.array([0.5, 0.8, 0.95]), np.zeros(3, int)
    model = make_frozen(coverage=dict(enumerate(levels)))
    for seed in range(TRIALS):
        X, y = draw_probabilities(400, seed)
        rows = [300 + np.argmax(y[300:] == label) for label in range(3)]
        hits += model.fit(X[:300], y[:300]).predict_set(X[rows]).diagonal()
    for hit_count, level in zip(hits, levels, strict=True):
        assert_rate(hit_count, TRIALS, level, level + 0.01)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"coverage": {0: 0.9, 1: 0.9}}, r"lacks \[2\]"),
        ({"coverage": dict.fromkeys(range(4), 0.9)}, r"keys \[3\]"),
        ({"coverage": {0: 0.9, 1: 0.9, 2: 90}}, r"coverage\[2\] must be"),
        ({"coverage": dict.fromkeys(range(3), 0.9), "method": "aci"}, "class"),
        ({"nonconformity": Ordinal([0, 1])}, "order must list each"),
    ],
)
def test_fit_invalid_class_parameters_raises(params, message):
    with pytest.raises(ValueError, match=message):
        make_frozen(**params).fit(*draw_probabilities(100, 0))


def test_mondrian_class_and_column_equals_separate_models():
    X, y = draw_probabilities(3000, 0)
    regions = (X[:, 0] > 0.4) * 1.0
    frame = pl.DataFrame(X).with_columns(region=regions)
    model = make_frozen(mondrian=["class", "region"]).fit(frame, y)
    for rows in regions == 0, regions == 1:
        reference = make_frozen(mondrian="class").fit(X[rows], y[rows])
        assert model.predict_set(frame)[rows].tolist() == reference.predict_set(X[rows]).tolist()
        assert model.predict_p_values(frame)[rows].tolist() == reference.predict_p_values(X[rows]).tolist()
    assert "each combination of a class" in model.guarantee_
    with pytest.warns(ConformalWarning, match="never seen"):
        assert model.predict_set(frame.with_columns(region=2.0)).all()


def test_mondrian_class_and_column_with_folds_covers_each_combination():
    X, y = draw_probabilities(12_000, 0)
    X = np.column_stack([X, X[:, 0] > 0.4])
    model = conformal_model(LogisticRegression(), "cv+", mondrian=["class", 3], allow_empty=True, random_state=0)
    is_covered = model.fit(X[:6000], y[:6000]).predict_set(X[6000:])[np.arange(6000), y[6000:]]
    cells = 2 * y[6000:] + X[6000:, 3].astype(int)
    assert np.bincount(cells, is_covered) / np.bincount(cells) == pytest.approx(0.9, abs=0.06)


def test_mondrian_list_with_column_named_class_uses_column():
    X, y = draw_probabilities(500, 0)
    frame = pl.DataFrame(X).with_columns(region=pl.lit(0), **{"class": X[:, 0] > 0.4})
    assert "each Mondrian category" in make_frozen(mondrian=["class", "region"]).fit(frame, y).guarantee_


def test_ordinal_sets_are_smallest_ranges_around_probable_labels():
    X, y = draw_probabilities(3000, 0, class_count=4)
    classes, columns = sorted(GRADES), np.argsort(GRADES)
    model = make_frozen(classes, nonconformity=Ordinal(GRADES), coverage=0.7)
    sets = model.fit(X[:1000, columns], np.array(GRADES)[y[:1000]]).predict_set(X[1000:, columns])[
        :, np.argsort(columns)
    ]
    scores = [min(row[: label + 1].max(), row[label:].max()) for row, label in zip(X[:1000], y, strict=False)]
    is_probable = X[1000:] >= np.sort(scores)[::-1][700]
    expected = [[row[: label + 1].any() and row[label:].any() for label in range(4)] for row in is_probable]
    assert sets.tolist() == expected != is_probable.tolist()


@pytest.mark.parametrize("params", [{}, {"method": "cv+"}, {"mondrian": "class"}])
def test_ordinal_is_default_for_ordered_categorical(params, tmp_path):
    X, y = draw_probabilities(1000, 0, class_count=4)
    labels = pd.Series(pd.Categorical.from_codes(y, GRADES, ordered=True))
    model = conformal_model(LogisticRegression(), coverage=0.7, random_state=0, **params)
    save(model.fit(X, labels), tmp_path / "model")
    sets = load(tmp_path / "model").predict_set(X)
    ordered = sets[:, np.searchsorted(model.classes_, GRADES)].astype(int)
    assert ((np.diff(ordered, prepend=0) == 1).sum(axis=1) == 1).all()
    assert model.fit(X, labels.cat.as_unordered()).nonconformity_.name == "lac"
    model.set_params(nonconformity="ordinal")
    assert model.fit(X, pl.Series(labels.tolist(), dtype=pl.Enum(GRADES))).predict_set(X).tolist() == sets.tolist()
    with pytest.raises(ValueError, match="needs the order of the labels"):
        model.fit(X, labels.tolist())
