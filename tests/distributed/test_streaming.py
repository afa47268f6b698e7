"""Calibration from a LazyFrame sees a batch at a time, and gives the result of the collected frame."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.base import clone

from conformalize import conformal_model, from_function

ROW_COUNT = 250_000


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=ROW_COUNT)
    frame = pl.DataFrame({"x": x, "y": x + rng.normal(size=ROW_COUNT), "label": rng.uniform(size=ROW_COUNT) < x})
    path = tmp_path_factory.mktemp("streaming") / "rows.parquet"
    # A missing shop first appears in the last batch.
    frame.with_columns(shop=pl.when(pl.int_range(ROW_COUNT) < 240_000).then(pl.lit("a"))).write_parquet(path)
    return pl.scan_parquet(path)


@pytest.mark.parametrize(
    ("target", "params"),
    [
        ("y", {"mondrian": "shop"}),
        ("y", {"decay": 0.999, "likelihood_ratio": lambda X: X["x"]}),
        ("y", {"method": "pid"}),
        ("label", {"method": "aps", "mondrian": "class"}),
    ],
)
def test_calibrate_lazy_frame_matches_collected_frame(lazy, target, params):
    batch_sizes = []

    def predict_batch(X):
        batch_sizes.append(len(X))
        return X["x"].to_numpy() if target == "y" else np.column_stack([1 - X["x"], X["x"]])

    lazy = lazy.select("x", "shop", target)
    model = conformal_model(
        from_function(predict_batch, None if target == "y" else [False, True]), random_state=0, **params
    )
    streamed = clone(model).fit(lazy, target)
    recalibrated = clone(model).fit(lazy.tail(500).collect(), target).calibrate(lazy, target)
    assert max(batch_sizes) <= 100_000
    assert streamed.n_calibration_ == ROW_COUNT
    test_rows = lazy.gather_every(1000).collect()
    expected = model.fit(lazy.collect(), target).predict_frame(test_rows)
    assert_frame_equal(streamed.predict_frame(test_rows), expected, check_exact=True)
    assert_frame_equal(recalibrated.predict_frame(test_rows), expected, check_exact=True)


def test_calibrate_null_label_in_late_batch_raises_and_keeps_state(lazy):
    model = conformal_model(from_function(lambda X: X["x"])).fit(lazy.head(99), "y")
    with pytest.raises(ValueError, match="NaN, null or infinity") as raised:
        model.calibrate(lazy.with_columns(y=pl.when(pl.int_range(pl.len()) != 230_000).then("y")), "y")
    assert "first in row 30000" in str(raised.value)
    assert "from row 200000" in raised.value.__notes__[0]
    assert model.n_calibration_ == 99


def test_fit_lazy_frame_with_zero_weight_first_rows_does_not_warn(lazy, recwarn):
    late = lazy.with_row_index().with_columns(y=pl.when(pl.col("index") < 2000).then("x").otherwise("y"))
    model = conformal_model(from_function(lambda X: X["x"]), likelihood_ratio=lambda X: X["index"] >= 2000)
    assert model.fit(late, "y").n_calibration_ == ROW_COUNT
    assert not recwarn.list


def test_calibrate_on_scores_of_other_model_raises(lazy):
    rows, function = lazy.head(99).collect(), from_function(lambda X: X["x"])
    model, other = (conformal_model(function, nonconformity=name).fit(rows, "y") for name in ("absolute", "signed"))
    with pytest.raises(ValueError, match="come from another model"):
        model.calibrate_on_scores(other.calibration_scores(rows[:50], "y"))
    assert model.n_calibration_ == 99
