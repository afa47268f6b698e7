"""How a text column spells numbers and booleans, so that the text can be restored after a reader has parsed it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from conformalize.data.casting import CastError, cast_mixed_values
from conformalize.data.dtypes import as_text, is_text
from conformalize.data.persistence import storable
from conformalize.data.python_values import MAX_EXACT_FLOAT64_INTEGER
from conformalize.data.vocabulary import Vocabulary

type Padding = tuple[int, int]  # the minimum numbers of digits before and after the decimal point

_BOOLEAN_SPELLINGS = (("False", "True"), ("false", "true"), ("FALSE", "TRUE"))
_MAX_EXACT_FLOAT32_INTEGER = 2**24


@storable("text_format", "paddings is_ambiguous boolean_texts")
@dataclass(frozen=True)
class TextFormat:
    """The spellings in a fitted text column. It holds no value of the column other than "true" and "false"."""

    paddings: list[Padding]  # empty if no text is a number
    is_ambiguous: bool = False  # whether a number does not determine its text, as with "7" and "007"
    boolean_texts: tuple[str, str] | None = None  # for False and True

    @classmethod
    def fit(cls, texts: pl.Series) -> Self:
        """Describe an unnamed String column."""
        candidates = texts.filter(texts.is_in([text for pair in _BOOLEAN_SPELLINGS for text in pair]))
        found = set(candidates.unique())
        spellings = [pair for pair in _BOOLEAN_SPELLINGS if found.intersection(pair)]
        boolean_texts = spellings[0] if len(spellings) == 1 else None
        codes = texts.filter(texts.str.strip_chars().cast(pl.Float64, strict=False).is_finite())
        if codes.is_empty():
            return cls([], False, boolean_texts)
        if not codes.str.contains(r"^-?[0-9]+(\.[0-9]+)?$").all():
            return cls([], True, boolean_texts)
        return cls(*_infer_paddings(codes), boolean_texts)

    def restore_text(self, column: pl.Series, vocabulary: Vocabulary | None) -> pl.Series:
        """The values of an unnamed `column` as the fitted text. `vocabulary` decides between several paddings."""
        if is_text(column.dtype):
            return column.cast(pl.String)
        if column.dtype.is_float():
            column = column.fill_nan(None)
        if column.null_count() == len(column):
            return pl.Series(dtype=pl.String).clear(len(column))
        if column.dtype == pl.Object:
            return cast_mixed_values(column, lambda part: self.restore_text(part, vocabulary))
        if column.dtype == pl.Boolean and self.boolean_texts is not None:
            return pl.Series(self.boolean_texts).gather(column.cast(pl.UInt32))
        if column.dtype.is_numeric():
            return self._restore_codes(column, vocabulary)
        raise CastError("Its values do not determine the fitted text. Read the column as text.")

    def _restore_codes(self, numbers: pl.Series, vocabulary: Vocabulary | None) -> pl.Series:
        if self.is_ambiguous or (len(self.paddings) > 1 and vocabulary is None):
            raise CastError(
                "Fitted codes collide or change when parsed as numbers, like '7' and '007'. Read the column as text."
            )
        if not self.paddings:
            raise CastError("No fitted value is a number. Read the column as text.")
        if numbers.dtype.is_float():
            limit = MAX_EXACT_FLOAT64_INTEGER if numbers.dtype == pl.Float64 else _MAX_EXACT_FLOAT32_INTEGER
            if (numbers.abs() >= limit).any():
                raise CastError(f"Codes of {limit} and above lose digits as floats. Read the column as text.")
        plain = as_text(numbers)
        if not numbers.dtype.is_integer():
            if plain.str.contains("e").any():
                raise CastError("Very small floats do not determine the fitted text. Read the column as text.")
            plain = _strip_zeros(plain)
        texts = _pad_numbers(plain, self.paddings[0])
        if vocabulary is not None:
            for padding in self.paddings[1:]:
                candidates = _pad_numbers(plain, padding)
                texts = candidates.zip_with(pl.Series(vocabulary.encode(candidates) >= 0), texts)
        return texts


def _infer_paddings(codes: pl.Series) -> tuple[list[Padding], bool]:
    """The paddings that reproduce `codes` from their numbers, and whether two codes are the same number."""
    if not codes.str.contains(".", literal=True).any():  # avoids most string operations for identifiers
        lengths = codes.str.len_bytes()
        is_padded = codes.str.starts_with("0") & (lengths > 1)
        widths = lengths.filter(is_padded).unique().to_list()
        if not codes.str.starts_with("-").any() and widths in ([], [lengths.min()]):
            return [(max(widths, default=0), 0)], False
    codes = codes.unique()
    integer_digits = codes.str.extract(r"^-?(0[0-9]+)").str.len_bytes().fill_null(0).to_numpy()
    fraction_digits = codes.str.extract(r"\.([0-9]*0)$").str.len_bytes().fill_null(0).to_numpy()
    plain = _strip_zeros(codes)
    widest = int(integer_digits.max()), int(fraction_digits.max())
    if _pad_numbers(plain, widest).equals(codes):
        return [widest], False
    paddings = np.unique(np.column_stack([integer_digits, fraction_digits]), axis=0).tolist()
    return list(map(tuple, paddings)), plain.n_unique() < len(codes)


def _strip_zeros(texts: pl.Series) -> pl.Series:
    texts = texts.str.replace(r"^(-?)0+([0-9])", "${1}${2}")
    return texts.str.replace(r"(\.[0-9]*?)0+$", "${1}").str.strip_suffix(".")


def _pad_numbers(plain: pl.Series, padding: Padding) -> pl.Series:
    integer_digits, fraction_digits = padding
    if not integer_digits and not fraction_digits:
        return plain
    parts = pl.col("").str.split_exact(".", 1).struct
    integer, fraction = parts.field("field_0"), parts.field("field_1").fill_null("")
    integer = integer.str.zfill(integer_digits + integer.str.starts_with("-").cast(pl.Int64))
    padded = (integer + "." + fraction.str.pad_end(fraction_digits, "0")).str.strip_suffix(".")
    return plain.to_frame().select(padded.alias("")).to_series()
