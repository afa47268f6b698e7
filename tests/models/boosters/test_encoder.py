import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from conformalize.models.boosters.encoder import FeatureEncoder
from tests.synthetic import make_mixed_frame

FRAME = make_mixed_frame(300)[0].with_columns(
    code=pl.col("rooms"),
    digits=pl.col("rooms").cast(pl.String),
    rare=pl.format("id{}", pl.int_range(300)),
    single=pl.col("size [m²]").cast(pl.Float32),
    large=pl.int_range(300) + 2**60,
    flag=pl.int_range(300) % 2 == 0,
)
ENCODER = FeatureEncoder.fit(FRAME.columns, FRAME, [FRAME.columns.index("code")], [])
CONVERSIONS = {
    "default": lambda frame: frame.to_pandas(),
    "arrow": lambda frame: frame.to_pandas(use_pyarrow_extension_array=True),
    "nullable": lambda frame: frame.to_pandas().convert_dtypes(),
    "object": lambda frame: frame.to_pandas().astype(dict.fromkeys(["city", "kind", "rooms", "flag"], object)),
    "category": lambda frame: frame.to_pandas().astype(dict.fromkeys(["city", "digits", "rare"], "category")),
    "reordered": lambda frame: frame[:, ::-1].to_pandas(),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_encode_matrix_pandas_batch_of_any_size_equals_polars(conversion):
    frame = FRAME.with_columns(pl.col("city").replace("Lima", "unseen"))
    expected, converted = ENCODER.encode_matrix(frame), CONVERSIONS[conversion](frame)
    assert 0.3 < np.isnan(expected[:, 1]).mean() < 0.5
    for rows in [slice(None), slice(100), slice(0), *(slice(row, row + 1) for row in range(15))]:
        assert_array_equal(ENCODER.encode_matrix(converted.iloc[rows]), expected[rows])


def test_encode_matrix_text_in_numeric_column_raises():
    with pytest.raises(TypeError, match="Column 'rooms' has dtype String"):
        ENCODER.encode_matrix(FRAME[:1].to_pandas().assign(rooms="3"))
