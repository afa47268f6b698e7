"""`evaluate` for calibrated probabilities, and the models that coverage tools refuse."""

import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import accuracy_score, brier_score_loss, log_loss
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

from conformalize import ExchangeabilityMonitor, conformal_model, evaluate, mean_set_size
from conformalize.plots import detached_figure
from tests.estimators.test_probabilities import LABELS, make_overconfident_model, make_rows


@pytest.mark.parametrize("class_count", [2, 3])
def test_evaluate_venn_abers_matches_sklearn_metrics(class_count):
    X, y = make_rows(600, class_count)
    model = make_pipeline(StandardScaler(), conformal_model(GaussianNB(), "venn_abers", random_state=0))
    result = evaluate(model, X, LABELS[y], cv=KFold(3))
    probabilities = cross_val_predict(model, X, y, cv=KFold(3), method="predict_proba")
    summary = result.summary.row(0, named=True)
    assert summary["log_loss"] == pytest.approx(log_loss(y, probabilities))
    assert summary["brier_score"] == pytest.approx(brier_score_loss(y, probabilities))
    assert summary["accuracy"] == accuracy_score(y, probabilities.argmax(axis=1))
    event_labels = np.ones(600, int) if class_count == 2 else probabilities.argmax(axis=1)
    expected = probabilities[np.arange(600), event_labels]
    bins = np.sum(expected[:, None] > np.sort(expected)[59:-1:60], axis=1)
    gaps = np.bincount(bins, expected - (y == event_labels))
    assert summary["calibration_error"] == pytest.approx(np.abs(gaps).sum() / 600)
    assert result.event == ("y is 'bee'" if class_count == 2 else "the prediction is correct")
    assert result.per_fold["n"].to_list() == [200] * 3


def test_evaluate_label_shift_raises_calibration_error_above_noise_floor():
    frozen = FrozenEstimator(make_overconfident_model(2).fit(*make_rows(100_000)))
    X, y = make_rows(8000, seed=1)
    is_shifted = np.arange(8000) >= 4000
    groups = evaluate(frozen, X, np.where(is_shifted & (np.arange(8000) % 4 == 0), 1, y), by=is_shifted).by_group
    unshifted_ratio, shifted_ratio = groups["calibration_error"] / groups["noise_floor"]
    assert 0.4 < unshifted_ratio < 1.7
    assert shifted_ratio > 4
    assert groups["calibration_error"][1] == pytest.approx(0.125, abs=0.02)


def test_evaluate_label_outside_classes_counts_as_error():
    X, y = make_rows(200)
    frozen = FrozenEstimator(make_overconfident_model(2).fit(X, y))
    rows = evaluate(frozen, X, np.where(np.arange(200) < 4, 7, y)).predictions.sort("row")[:4]
    assert not rows["occurred"].any()
    assert rows["log_loss"].min() > 30
    assert rows["brier_score"].min() > 1


def test_report_several_models_are_printed_and_plotted():
    models = {name: conformal_model(GaussianNB(), "venn_abers", cv=cv) for name, cv in (("<split>", None), ("$cv", 3))}
    result = evaluate(models, *make_rows(300), cv=2)
    assert "calibration error" in repr(result)
    assert "&lt;split&gt;" in result._repr_html_()
    (ax,) = result.plot(detached_figure()).axes
    expected = result.reliability.filter(model="$cv")
    np.testing.assert_array_equal(ax.containers[1][0].get_xydata(), expected.select("probability", "frequency"))
    assert expected["n"].sum() == 300
    assert (expected["ci_low"] <= expected["frequency"]).all()


def test_evaluate_venn_abers_with_coverage_or_other_method_raises():
    model = conformal_model(GaussianNB(), "venn_abers")
    with pytest.raises(ValueError, match="has no coverage"):
        evaluate(model, *make_rows(50), coverage=0.9)
    with pytest.raises(ValueError, match="has no coverage"):
        evaluate({"probabilities": model, "sets": conformal_model(GaussianNB())}, *make_rows(50))


def test_coverage_tools_model_without_regions_raises_by_name():
    X, y = make_rows(100)
    detector = conformal_model(OneClassSVM()).fit(X)
    for model, name in ((detector, "ConformalOutlierDetector"), (make_overconfident_model(2).fit(X, y), "venn_abers")):
        with pytest.raises(TypeError, match=name):
            ExchangeabilityMonitor(model, X)
        with pytest.raises(TypeError, match=name):
            mean_set_size(model, X, y)
    with pytest.raises(TypeError, match="ConformalOutlierDetector"):
        evaluate(detector, X, y)
