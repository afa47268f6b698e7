"""`evaluate` under risk control, and with ordered labels."""

import numpy as np
import pandas as pd
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_score, recall_score

from conformalize import conformal_model, evaluate
from tests.estimators.test_class_coverage import GRADES, draw_probabilities
from tests.estimators.test_decisions import CONSTRAINTS, make_model, make_rows


def test_evaluate_prefitted_model_equals_sklearn_metrics():
    model = make_model("binary", constraints={"recall": 0.7, "precision": 0.6}).fit(*make_rows("binary"))
    X, y = make_rows("binary", seed=1)
    result = evaluate(FrozenEstimator(model), X, y, cv=2, by={"label": y})
    expected = [score(y, model.predict(X), pos_label="fraud") for score in (recall_score, precision_score)]
    assert result.summary["value"].to_list() == pytest.approx(expected)
    assert result.summary["selected"].to_list() == pytest.approx([(model.predict(X) == "fraud").mean()] * 2)
    assert result.findings == ["No constraint is significantly violated."]
    assert result.by_group.filter(metric="recall").select("group", "value").rows()[1] == ("ok", None)
    assert len(result.per_fold) == 4
    assert "has recall 0." in repr(evaluate(FrozenEstimator(model), X, y.shuffle(0), cv=2))


@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_evaluate_each_task_reports_metric_near_bound(kind):
    row = evaluate(make_model(kind), *make_rows(kind, 3000), cv=2).summary.row(0, named=True)
    assert {row["metric"]: row["bound"]} == CONSTRAINTS[kind]
    assert row["ci_low"] < row["value"] < row["ci_high"]
    assert row["value"] == pytest.approx(row["bound"], abs=0.05)
    assert not row["violated"]


def test_evaluate_incomparable_guarantees_raises():
    X, y = make_rows("binary", 200)
    with pytest.raises(ValueError, match="'risk_control' has no coverage level"):
        evaluate({"risk": make_model("binary"), "sets": conformal_model(LogisticRegression())}, X, y)
    with pytest.raises(ValueError, match="no dict"):
        evaluate(conformal_model(LogisticRegression(), coverage={"fraud": 0.99, "ok": 0.9}), X, y)


@pytest.mark.parametrize("container", [pd.Series, pd.Categorical])
def test_evaluate_ordered_categorical_tests_ordinal_sets(container):
    X, y = draw_probabilities(600, 0, class_count=4)
    labels = container(pd.Categorical.from_codes(y, GRADES, ordered=True))
    result = evaluate(conformal_model(LogisticRegression(), coverage=0.7), X, labels, cv=2)
    for label_set in result.predictions["prediction_set"].to_list():
        assert np.ptp([GRADES.index(label) for label in label_set]) == len(label_set) - 1
    assert result.coverage == pytest.approx(0.7, abs=0.1)
