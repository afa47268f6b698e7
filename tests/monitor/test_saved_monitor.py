"""What a saved monitor holds, and how it continues."""

import io
import zipfile

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from conformalize import ExchangeabilityMonitor, conformal_model, load, save
from tests.monitor.streams import create_monitor, generate_rows
from tests.monitor.test_incidents import generate_day


def read_members(monitor, path):
    save(monitor, path)
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_save_features_channel_holds_no_array_with_an_entry_for_each_row(tmp_path):
    rng = np.random.default_rng(0)
    monitor = ExchangeabilityMonitor(reference=rng.integers(9, size=(602, 4)), random_state=0)
    monitor.update(rng.integers(9, size=(487, 4)))
    members = read_members(monitor, tmp_path / "monitor")
    shapes = {name: np.load(io.BytesIO(data)).shape for name, data in members.items() if name.endswith(".npy")}
    by_row = [name for name, shape in shapes.items() if {602, 301, 487} & set(shape)]
    assert [name.split(".")[0] for name in by_row] == ["arrays/regular"]  # the path of the martingale


def test_save_rare_text_and_dropped_columns_are_not_in_the_file(tmp_path):
    def generate_accounts(prefix):
        X, y = generate_rows(400, len(prefix))
        accounts = [f"{prefix}-account-{row}" if row % 2 else "guest-account" for row in range(400)]
        return pl.DataFrame({"a": X[:, 0], "account": accounts, "plan": ["x", "y"] * 200, "note": "private-note"}), y

    X, y = generate_accounts("reference")
    selector = make_column_transformer(("passthrough", ["a"]), (OneHotEncoder(), ["plan"]))
    model = conformal_model(make_pipeline(selector, LinearRegression()), random_state=0).fit(X, y)
    for monitor in ExchangeabilityMonitor(model, X, by="account"), ExchangeabilityMonitor(None, X, ignore="note"):
        batch, labels = generate_accounts("stream")
        monitor.update(batch, labels if monitor.model else None)
        content = b"".join(read_members(monitor, tmp_path / "monitor").values())
        assert b"guest-account" in content
        assert b"-account-" not in content
        assert b"private-note" not in content


def test_load_every_day_gives_same_results_and_events(tmp_path):
    X, y = generate_day(0, 2_000)
    model = conformal_model(LinearRegression(), "aci", random_state=0).fit(X.select("a", "b"), y)
    live = ExchangeabilityMonitor(model, X.head(500), by="region", time="day", random_state=0)
    path = tmp_path / "monitor"
    save(live, path)
    for day in range(1, 8):
        X, y = generate_day(day, 400, noise=1 + 4 * (day == 2))
        X = X.with_columns(pl.col("a") + 3 * (day == 2))
        loaded = load(path)
        assert_frame_equal(loaded.update(X, y, batch_id=day), live.update(X, y, batch_id=day), check_exact=True)
        save(loaded, path)
    columns = "channel", "event", "segment", "index", "time", "features"
    assert_frame_equal(load(path).alarm_log.select(columns), live.alarm_log.select(columns))
    assert live.alarm_log.filter(channel="features")["event"].to_list() == ["alarm", "recovery"]
    assert load(path).get_status() == live.get_status()


def test_load_during_slow_drift_estimates_change_point_before_the_load(tmp_path):
    live, path = create_monitor(model=None), tmp_path / "monitor"
    X = np.r_[generate_rows(1_000, 1)[0], generate_rows(1_000, 2, shift=0.5)[0]]
    live.update(X)
    interrupted = create_monitor(model=None)
    interrupted.update(X[: live.alarm.index - 5])
    save(interrupted, path)
    loaded = load(path)
    loaded.update(X[live.alarm.index - 5 :])
    assert (loaded.alarm.index, loaded.alarm.features) == (live.alarm.index, ["x0"])
    assert 950 < loaded.alarm.change_point < live.alarm.index - 20
