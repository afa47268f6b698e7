"""The values of the `by` columns. The coverage test gets their hashes, so that rare values are never stored."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import polars as pl

from conformalize.data.containers import stringify_objects
from conformalize.data.dtypes import as_text, is_opaque
from conformalize.data.persistence import storable
from conformalize.data.vocabulary import MIN_CLEAR_TEXT_COUNT, hash_texts

NULL_LABEL = "null"
RARE_LABEL = "(rare value)"
MAX_DICT_LOOKUP_ROWS = 4_096  # above this, polars is faster


def hash_segments(texts: list[str]) -> list[str]:
    return [format(value, "x") for value in hash_texts(texts).tolist()]


@storable("segment_labels", "keys_by_text rare_counts")
@dataclass(frozen=True, eq=False)
class SegmentLabels:
    """For one column, the key of each frequent value, and the row count of each other key."""

    keys_by_text: Mapping[str, str] = field(default_factory=dict)
    rare_counts: Mapping[str, int] = field(default_factory=dict)

    def encode_values(self, values: pl.Series, name: str) -> tuple[SegmentLabels, pl.Series]:
        """Return the labels after these rows, and each row's key. A null stays null."""
        values = stringify_objects(values)
        if is_opaque(values.dtype):
            raise ValueError(f"by column {name!r} must hold text, numbers or dates, got dtype {values.dtype}.")
        texts = as_text(values)
        row_texts = texts.to_list() if len(texts) <= MAX_DICT_LOOKUP_ROWS else None
        counts = dict(texts.alias("text").value_counts().rows()) if row_texts is None else Counter(row_texts)
        counts.pop(None, None)
        new_texts = list(counts.keys() - self.keys_by_text.keys())
        new_keys = dict(zip(new_texts, hash_segments(new_texts), strict=True))
        keys = {text: self.keys_by_text.get(text) or new_keys[text] for text in counts}
        if row_texts is None:
            codes = texts.cast(pl.Enum(list(keys))).to_physical()
            encoded = pl.Series(name, [*keys.values(), None], pl.Enum(list(keys.values()))).gather(codes)
        else:
            encoded = pl.Series(name, list(map(keys.get, row_texts)), pl.String)
        return self._count_new_values(new_keys, counts), encoded

    def _count_new_values(self, keys: dict[str, str], counts: dict[str, int]) -> SegmentLabels:
        if not keys:
            return self
        keys_by_text, rare_counts = dict(self.keys_by_text), dict(self.rare_counts)
        for text, key in sorted(keys.items()):
            count = rare_counts.pop(key, 0) + counts[text]
            if count >= MIN_CLEAR_TEXT_COUNT:
                keys_by_text[text] = key
            else:
                rare_counts[key] = count
        return SegmentLabels(keys_by_text, rare_counts)

    def get_labels_by_key(self) -> dict[str | None, str]:
        labels: dict[str | None, str] = dict.fromkeys(self.rare_counts, RARE_LABEL)
        labels.update((key, text) for text, key in self.keys_by_text.items())
        labels[None] = NULL_LABEL
        return labels
