import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import mlflow
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.synthetic import make_mixed_frame

SCRIPT = Path(__file__).parents[1] / "docs" / "examples" / "quickstart.py"


def test_quickstart_example_data_compares_methods_and_alarms_only_after_shift(tmp_path):
    result = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    coverages = re.findall(r"^(\S+).* 90% +([\d.]+)%", result.stdout, re.MULTILINE)
    assert {method for method, _ in coverages} >= {"inductive", "cv+", "jackknife+", "cqr", "raps"}
    assert all(82 < float(coverage) < 99 for _, coverage in coverages)
    assert len(re.findall(r"No alarm\.\nAfter .* shifted rows.*\nAlarm on", result.stdout)) == 2

    client = mlflow.MlflowClient(re.search(r"sqlite:.*mlflow\.db", result.stdout)[0])
    experiment = client.get_experiment_by_name("conformalize quickstart").experiment_id
    assert len(client.search_runs([experiment], "tags.`conformalize.alarm` = 'true'")) == 2
    assert len(client.search_runs([experiment], "metrics.emp_coverage > 0.8")) == len(coverages)


@pytest.fixture(scope="module")
def script():
    with mock.patch.dict(os.environ):  # the script sets environment variables
        return runpy.run_path(str(SCRIPT))


def test_quickstart_parquet_with_text_dates_and_nulls_evaluates(script, tmp_path):
    frame, y = make_mixed_frame(300)
    frame.with_columns(price=pl.Series(y).scatter(0, None)).write_parquet(tmp_path / "rows.parquet")
    with pytest.raises(SystemExit, match="city"):
        script["read_file"](tmp_path / "rows.parquet", "cost")
    X, y = script["read_file"](tmp_path / "rows.parquet", "price")
    summary = script["evaluate"](script["build_models"](X, y), X, y, 2).summary
    assert summary.select("n", "shortfall").rows() == [(299, False)] * 4


@pytest.fixture(scope="module")
def houses():
    frame, y = make_mixed_frame(220)
    return frame.select(
        "size [m²]", "city", "new", "rooms", "day", pl.col("moment").dt.cast_time_unit("us"), price=pl.Series(y)
    )


@pytest.mark.parametrize(
    ("write_options", "read_options"),
    [
        ({}, {}),
        ({"include_bom": True, "line_terminator": "\r\n", "null_value": "NA"}, {}),
        ({"line_terminator": ",\n"}, {}),
        ({"quote_style": "always"}, {}),
        ({"separator": ";", "decimal_comma": True}, {"separator": ";", "decimal_comma": True}),
    ],
)
def test_read_file_csv_export_matches_frame(script, houses, tmp_path, write_options, read_options):
    houses.write_csv(tmp_path / "houses.csv", **write_options)
    X, y = script["read_file"](tmp_path / "houses.csv", "price", **read_options)
    assert_frame_equal(X.with_columns(y), houses)


def test_read_file_spaces_after_separators_are_ignored(script, houses, tmp_path):
    houses = houses.drop("new")
    (tmp_path / "houses.csv").write_text(houses.write_csv().replace(",", ", "), "utf-8")
    X, y = script["read_file"](tmp_path / "houses.csv", "price")
    assert_frame_equal(X.with_columns(y), houses)


def test_read_file_numeric_target_typed_as_text_is_numeric(script, houses, tmp_path):
    houses.cast({"price": pl.String}).write_parquet(tmp_path / "houses.parquet")
    assert script["read_file"](tmp_path / "houses.parquet", "price")[1].equals(houses["price"])


@pytest.mark.parametrize(
    ("write_options", "encoding", "message"),
    [
        ({"separator": ";"}, "utf-8", "--separator"),
        ({"decimal_comma": True}, "utf-8", "Column 'price' has '.*,.*' in row 1.*--decimal-comma"),
        ({}, "utf-16", "UTF-8"),
    ],
)
def test_read_file_unreadable_csv_names_cause(script, houses, tmp_path, write_options, encoding, message):
    (tmp_path / "houses.csv").write_text(houses.write_csv(**write_options), encoding)
    with pytest.raises(SystemExit, match=message):
        script["read_file"](tmp_path / "houses.csv", "price")


def test_read_file_ambiguous_dates_are_reported(script, houses, tmp_path, capsys):
    houses.write_csv(tmp_path / "houses.csv", date_format="%d/%m/%Y")
    assert script["read_file"](tmp_path / "houses.csv", "price")[0]["day"].dtype == pl.String
    assert "Column 'day' has" in capsys.readouterr().out
