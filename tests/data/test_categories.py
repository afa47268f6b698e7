import pickle

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from conformalize.data.categories import CategoryEncoder
from conformalize.data.row_hashes import fingerprint_rows

SCHEMA = {"*": pl.String, "len": pl.Int64}
KEYS = st.tuples(st.sampled_from(["a", "b", "None", None]), st.sampled_from([0, 7, None]))


@given(st.lists(st.lists(KEYS, min_size=1, max_size=8), min_size=1, max_size=4), st.sampled_from([1, 300]))
def test_extend_matches_a_dict(batches, repeat_count):
    frames = [pl.DataFrame(batch * repeat_count, SCHEMA, orient="row") for batch in batches]
    encoder, indices_by_key = CategoryEncoder.fit(frames[0]), {}
    for frame in frames:
        previous = encoder
        encoder, sources = previous.extend(frame)
        indices = encoder.encode(frame)
        for key, index in zip(frame.rows(), indices, strict=True):
            assert indices_by_key.setdefault(key, index) == index
        assert sorted(indices_by_key.values()) == list(range(encoder.category_count - 1))
        assert sources[indices].tolist() == previous.encode(frame).tolist()
        as_floats = pl.DataFrame([frame.to_series(0), frame.to_series(1).cast(pl.Float64)])
        assert encoder.encode(as_floats).tolist() == indices.tolist()
    assert encoder.encode(pl.DataFrame([("new", 0)], SCHEMA, orient="row")) == encoder.category_count - 1


def test_pickle_encoder_holds_no_rare_text():
    keys = pl.DataFrame({"a": ["frequent"] * 6 + ["secret1"] * 4, "b": range(10)})
    encoder, _ = CategoryEncoder.fit(keys).extend(pl.DataFrame({"a": ["secret2"], "b": [0]}))
    content = pickle.dumps(encoder)
    assert b"frequent" in content
    assert b"secret" not in content


@pytest.mark.parametrize("wrap", [sparse.csr_matrix, np.ndarray.tolist, pl.DataFrame, np.float32])
def test_fingerprint_rows_depends_on_values_and_not_container(wrap):
    rng = np.random.default_rng(0)
    rows = rng.choice([0.0, -0.0, 1.0, -2.5, np.nan], (500, 5))
    X, y = rows[:, :4], rng.integers(-1, 2, 500)
    fingerprints = fingerprint_rows(X, y)
    np.testing.assert_array_equal(fingerprint_rows(wrap(X), y), fingerprints)
    assert len(set(fingerprints)) == len(np.unique(np.nan_to_num(np.c_[X, y], nan=9) + 0.0, axis=0))
