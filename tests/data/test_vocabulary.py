import pickle

import numpy as np
import polars as pl
import pytest

from conformalize.data.vocabulary import Vocabulary, hash_texts


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
@pytest.mark.parametrize("row_count", [0, 1, 50, 3000])
def test_encode_text_matches_sorted_index(dtype, row_count):
    rng = np.random.default_rng(0)
    pool = ["", "é", "Z", "\U0001f600", "\uffff", None, *(f"id{i}" for i in range(300))]
    fitted = [pool[i] for i in rng.zipf(1.3, 2000) % 200]
    queries = [pool[i] for i in rng.integers(len(pool), size=row_count)]
    expected = {text: index for index, text in enumerate(sorted(set(fitted) - {None}))}
    vocabulary = Vocabulary.fit(pl.Series(fitted, dtype=dtype))
    assert len(vocabulary) == len(expected)
    assert vocabulary.encode(pl.Series(queries, dtype=dtype), 999).tolist() == [expected.get(q, 999) for q in queries]


@pytest.mark.parametrize("values", [[3, -2, 7], [2**60, 2**60 + 2, 5], [0.5, 3.0, -1.0]])
def test_encode_numbers_matches_sorted_index(values):
    vocabulary = Vocabulary.fit(pl.Series(values))
    queries = pl.Series([*values, values[0] + 1])
    assert vocabulary.encode(queries, 9).tolist() == [*map(sorted(values).index, values), 9]


def test_pickle_rare_text_is_absent():
    column = pl.Series(["frequent"] * 5 + ["ann@example.com"] * 4)
    vocabulary = Vocabulary.fit(column)
    expected = vocabulary.encode(column)
    content = pickle.dumps(vocabulary)
    assert b"frequent" in content
    assert b"ann@" not in content
    np.testing.assert_array_equal(pickle.loads(content).encode(column), expected)


def test_hash_texts_matches_blake2s_test_vector():
    assert hash_texts(["abc"]).tobytes().hex() == "508c5e8c327c14e2"  # RFC 7693, appendix B
