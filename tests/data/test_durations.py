from datetime import timedelta

import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformalize.data.durations import parse_duration
from conformalize.data.schema import InputSchema


@given(st.timedeltas(timedelta(days=-9999), timedelta(days=9999)))
def test_parse_duration_python_pandas_and_polars_text_round_trips(duration):
    timedelta_value = pd.Timedelta(duration)
    texts = [str(duration), str(timedelta_value), timedelta_value.isoformat(), pl.Series([duration]).dt.to_string()[0]]
    assert [parse_duration(text) for text in texts] == [duration] * 4


@pytest.mark.parametrize("text", ["5", "P", "PT", "P1M", "4:30", "-4:30:00", "P99999999999D"])
def test_convert_ambiguous_duration_text_raises(text):
    schema = InputSchema.fit(pl.DataFrame({"age": [timedelta(days=1)]}))
    assert schema.convert([{"age": "PT36H"}], "test").item() == timedelta(hours=36)
    with pytest.raises(TypeError, match="Column 'age'"):
        schema.convert([{"age": text}], "test")
