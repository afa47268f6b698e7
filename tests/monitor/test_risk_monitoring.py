"""The `coverage` channel on a model under risk control."""

import numpy as np
import polars as pl
import pytest

from conformalize import ConformalWarning, ExchangeabilityMonitor, load, save
from tests.estimators.test_decisions import CONSTRAINTS, make_model, make_rows


def test_monitor_recall_counts_only_positive_rows():
    model = make_model("binary").fit(*make_rows("binary", 4000))
    X, y = make_rows("binary", 2000, seed=1)
    monitor = ExchangeabilityMonitor(model, random_state=0)
    monitor.update(X[:0], y[:0])
    monitor.update(X.filter(y == "ok")[:3], ["ok"] * 3)
    assert monitor.coverage is monitor.recent_coverage is None
    monitor.update(X, y)
    is_flagged, is_positive = model.predict(X) == "fraud", (y == "fraud").to_numpy()
    assert monitor.n_rows["coverage"] == is_positive.sum()
    assert monitor.coverage == pytest.approx(is_flagged[is_positive].mean())
    assert monitor.recent_coverage == pytest.approx(is_flagged[-500:][is_positive[-500:]].mean())
    assert monitor.target_coverage == 0.9


@pytest.mark.parametrize("kind", CONSTRAINTS)
@pytest.mark.parametrize("to_served", [lambda frame: None, lambda frame: frame, pl.DataFrame.to_pandas])
def test_monitor_risk_above_bound_reports_undercoverage(kind, to_served, tmp_path):
    model = make_model(kind).fit(*make_rows(kind, 4000))
    monitor = ExchangeabilityMonitor(model, random_state=0)
    X, y = make_rows(kind, 2000, seed=1)
    monitor.update(X, y, to_served(model.predict_frame(X)))
    assert monitor.get_status().level == "ok"
    assert monitor.get_status().coverage == pytest.approx(0.91, abs=0.05)
    save(monitor, tmp_path / "monitor")
    monitor = load(tmp_path / "monitor")
    monitor.update(X, y[np.random.default_rng(0).permutation(2000)], to_served(model.predict_frame(X)))
    assert monitor.get_status().level == "undercoverage"
    assert "nan" not in " ".join(monitor.alarm_log["findings"])


def test_monitor_several_constraints_warns_and_watches_first():
    model = make_model("binary", constraints={"false_positive_rate": 0.2, "recall": 0.6}).fit(*make_rows("binary"))
    with pytest.warns(ConformalWarning, match="first entry of constraints, which is false_positive_rate"):
        assert ExchangeabilityMonitor(model).target_coverage == 0.8
