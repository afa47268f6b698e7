"""Quantize one column into at most 256 ordered bins, which are fitted once and then fixed."""

from abc import ABC, abstractmethod

import numpy as np
import polars as pl
from scipy.special import log_ndtr, ndtr, ndtri

from conformalize.data.dtypes import as_text, is_text
from conformalize.data.persistence import storable
from conformalize.data.vocabulary import MIN_CLEAR_TEXT_COUNT, Vocabulary
from conformalize.kernels.novelty import find_numeric_bins

COLUMN_BIN_COUNT = 256
QUANTILES = ndtr(np.linspace(-3.6, 3.6, 97))
TAIL_STEPS = 2.0 ** np.arange(-2, 12)  # beyond the range of the reference, in standard deviations
FREQUENT_BIN_COUNT = 100  # one for each of the most frequent categories; the others are pooled in as many again
LENGTH_BIN_COUNT = 32
FIRST_NEW_BIN = COLUMN_BIN_COUNT - LENGTH_BIN_COUNT
UNSEEN_SURPRISAL = 14.0  # added to the log of the row count, for a value that never occurred


class ColumnBinning(ABC):
    """`frequencies`, `surprisals` (minus log probabilities) and `normal_scores` have one value for each bin."""

    name: str
    null_bin: int
    frequencies: np.ndarray
    surprisals: np.ndarray
    normal_scores: np.ndarray
    is_new: np.ndarray
    new_value_rate: float  # the expected rate of values that are not in the reference
    new_value_description = "has values that are not in the reference"

    @abstractmethod
    def find_bins(self, values: pl.Series) -> np.ndarray: ...

    @abstractmethod
    def describe_change(self, bins: np.ndarray, shape: str | None) -> str:
        """Describe the change, from the column's bins since the change and the shape of its p-values."""

    def _fit_frequencies(self, values: pl.Series) -> np.ndarray:
        counts = np.bincount(self.find_bins(values), minlength=COLUMN_BIN_COUNT)
        self.frequencies = counts / len(values)
        return counts

    def compute_groups(self, group_count: int) -> np.ndarray:
        """Merge neighbouring bins into groups of about equal frequency."""
        midpoints = np.cumsum(self.frequencies) - self.frequencies / 2
        return np.asarray(np.minimum(midpoints * group_count, group_count - 1), dtype=np.uint8)

    def describe_nulls_or_new_values(self, bins: np.ndarray) -> str | None:
        """Describe a significant change in the rate of nulls or of new values."""
        nulls, new = np.mean(bins == self.null_bin), np.mean(self.is_new[bins])
        if _is_rate_different(nulls, self.frequencies[self.null_bin], len(bins)):
            return f"is null in {nulls:.0%} of rows ({self.frequencies[self.null_bin]:.0%} in the reference)"
        if new > self.new_value_rate and _is_rate_different(new, self.new_value_rate, len(bins)):
            return f"{self.new_value_description} in {new:.0%} of rows"
        return None

    def _make_dtype_error(self, values: pl.Series, kind: str) -> ValueError:
        return ValueError(f"Column {self.name!r} is {kind} in the reference, but here it is {values.dtype}.")


def _is_rate_different(observed: float, expected: float, n: int) -> bool:
    expected = min(max(expected, 1e-4), 1 - 1e-4)
    return bool(abs(observed - expected) * n > max(1.5, 4 * np.sqrt(n * expected * (1 - expected))))


@storable(
    "numeric_binning",
    "name edges null_bin frequencies new_value_description surprisals normal_scores is_new new_value_rate",
)
class NumericBinning(ColumnBinning):
    """Bins follow the quantiles, and continue in growing steps beyond the smallest and the largest value."""

    def __init__(self, name: str, values: pl.Series) -> None:
        self.name = name
        numbers = self._convert_to_floats(values)
        finite = np.sort(np.clip(numbers[np.isfinite(numbers)], -1e290, 1e290))
        finite = finite if len(finite) else np.zeros(1)
        distinct, value_counts = np.unique(finite, return_counts=True)
        edges = _compute_edges(finite, distinct)
        self.edges = np.r_[edges, np.full(COLUMN_BIN_COUNT - 1 - len(edges), np.inf)]
        # Rare nulls get the highest bin. Frequent nulls get the median's bin, so that both tails stay detectable.
        common_nulls = np.isnan(numbers).mean() > 0.02
        self.null_bin = int(np.searchsorted(edges, np.median(finite))) if common_nulls else len(edges) + 1

        counts_with_nulls = self._fit_frequencies(values)
        counts = np.delete(counts_with_nulls, self.null_bin)
        z = ndtri((np.cumsum(counts) - counts / 2 + 0.5) / (counts.sum() + 1))
        tail_count, bin_index = len(TAIL_STEPS), np.arange(len(counts))
        beyond = np.maximum(
            tail_count - bin_index, bin_index - (len(edges) - tail_count)
        )  # from 0 just outside the range
        z += np.sign(bin_index - len(edges) / 2) * np.r_[0, TAIL_STEPS][np.clip(beyond, 0, tail_count)]
        surprisals = -np.log(2) - log_ndtr(-np.abs(z))
        unseen_surprisal = np.log(len(values)) + UNSEEN_SURPRISAL
        if value_counts.min() > 1:  # a column of codes, where a value in between is as new as one outside
            is_new = counts == 0
            surprisals = np.where(is_new, np.maximum(surprisals, unseen_surprisal), surprisals)
        else:
            is_new, self.new_value_description = beyond >= 0, "is outside the range of the reference"
        null_surprisal = (
            -np.log(self.frequencies[self.null_bin]) if counts_with_nulls[self.null_bin] else unseen_surprisal
        )
        self.surprisals = np.insert(surprisals, self.null_bin, null_surprisal)
        self.normal_scores = np.insert(z, self.null_bin, 0.0)
        self.is_new, self.new_value_rate = np.insert(is_new, self.null_bin, False), 2 / (len(finite) + 1)

    def find_bins(self, values: pl.Series) -> np.ndarray:
        return find_numeric_bins(self._convert_to_floats(values), self.edges, self.null_bin)

    def describe_change(self, bins: np.ndarray, shape: str | None) -> str:
        description = self.describe_nulls_or_new_values(bins)
        if shape is None or (description and "null" in description):  # nulls have a rank, so they also change the shape
            return description or "is distributed differently"
        return f"is {shape}, and {description}" if description else f"is {shape}"

    def _convert_to_floats(self, values: pl.Series) -> np.ndarray:
        if values.dtype == pl.Duration:
            values = values.dt.total_microseconds()
        elif is_text(values.dtype):
            numbers = values.cast(pl.String).cast(pl.Float64, strict=False)
            if numbers.null_count() > values.null_count():
                raise self._make_dtype_error(values, "numeric")
            values = numbers
        elif not (is_numeric(values.dtype) or values.dtype == pl.Null):
            raise self._make_dtype_error(values, "numeric")
        return (values if values.dtype == pl.Float64 else values.cast(pl.Float64)).to_numpy(writable=True)


def _compute_edges(sorted_values: np.ndarray, distinct: np.ndarray) -> np.ndarray:
    """Put an edge close to each side of a value, so a repeated one has its own bin, in float32 too."""
    low, middle, high = distinct[0], np.median(sorted_values), distinct[-1]
    extreme_z = max(-ndtri(1 / (len(sorted_values) + 1)), 1.0)
    fallback = (high - low) or max(abs(high) * 1e-3, 1e-30)
    sd_below, sd_above = ((middle - low) or fallback) / extreme_z, ((high - middle) or fallback) / extreme_z
    selected = np.arange(len(distinct))
    if len(distinct) > len(QUANTILES):
        at_quantiles = np.searchsorted(distinct, sorted_values[(QUANTILES * len(sorted_values)).astype(int)])
        selected = np.unique(np.r_[0, at_quantiles, len(distinct) - 1])
    margins = np.r_[sd_below / 64, np.diff(distinct) / 4, sd_above / 64]
    inner = np.column_stack(
        [distinct[selected] - margins[selected], distinct[selected] + margins[selected + 1]]
    ).ravel()
    return np.concatenate([low - sd_below * TAIL_STEPS[::-1], inner, high + sd_above * TAIL_STEPS])


@storable(
    "text_binning",
    "name null_bin categories category_bins rare_categories rare_category_bins frequencies is_new new_value_rate "
    "surprisals normal_scores",
)
class TextBinning(ColumnBinning):
    """Bins run from the most frequent category to the rarest. New values come last, by length, which suits free text.

    A column that is entirely null in the reference has no categories, so every value is new, whatever its dtype.
    """

    def __init__(self, name: str, values: pl.Series) -> None:
        self.name = name
        known = values.alias("value").drop_nulls().value_counts()
        known = known.sort("count", "value", descending=[True, False])
        value_counts, ranks = known["count"].to_numpy(), np.arange(len(known))
        pooled_count = max(len(known) - FREQUENT_BIN_COUNT, FREQUENT_BIN_COUNT)
        pooled_bins = FREQUENT_BIN_COUNT + (ranks - FREQUENT_BIN_COUNT) * FREQUENT_BIN_COUNT // pooled_count
        bins = np.where(ranks < FREQUENT_BIN_COUNT, ranks, pooled_bins)
        self.null_bin = int(bins[value_counts >= values.null_count()].max(initial=-1)) + 1
        bins = (bins + (bins >= self.null_bin)).astype(np.uint8)

        clear_count = int(np.sum(value_counts >= MIN_CLEAR_TEXT_COUNT))
        self.categories = pl.Series("value", known["value"][:clear_count].to_list(), pl.String)  # a slice is a view
        self.category_bins = pl.Series(bins[:clear_count])
        self.rare_categories: Vocabulary | None = None
        self.rare_category_bins = np.append(bins[clear_count:], np.uint8(FIRST_NEW_BIN))
        if clear_count < len(known):
            self.rare_categories = Vocabulary.from_counts(known["value"][clear_count:], value_counts[clear_count:])

        counts = self._fit_frequencies(values)
        self.is_new = np.arange(COLUMN_BIN_COUNT) >= FIRST_NEW_BIN
        self.new_value_rate = float(np.sum(value_counts == 1) / len(values))  # the Good-Turing estimate
        tail_probabilities = np.cumsum(self.frequencies[::-1])[::-1] * (counts > 0)
        tail_probabilities[self.is_new] = self.new_value_rate
        self.surprisals = -np.log(np.maximum(tail_probabilities, np.exp(-UNSEEN_SURPRISAL) / len(values)))
        self.normal_scores = np.zeros(COLUMN_BIN_COUNT)

    def find_bins(self, values: pl.Series) -> np.ndarray:
        has_categories = len(self.categories) > 0 or self.rare_categories is not None
        is_convertible = is_text(values.dtype) or values.dtype.is_numeric() or values.dtype in (pl.Boolean, pl.Null)
        if has_categories and not is_convertible:
            raise self._make_dtype_error(values, "text")
        texts = as_text(values)
        bins = self._find_frequent_bins(values if values.dtype.is_numeric() else texts)
        if texts.has_nulls():
            bins[texts.is_null().to_numpy()] = self.null_bin
        rows = np.flatnonzero(bins == FIRST_NEW_BIN)
        if len(rows) and self.rare_categories is not None:
            bins[rows] = self.rare_category_bins[self.rare_categories.encode(texts.gather(rows))]
            rows = np.flatnonzero(bins == FIRST_NEW_BIN)
        if len(rows):
            lengths = texts.str.len_bytes().to_numpy()[rows].astype(float)
            bins[rows] += np.minimum(2 * np.log2(lengths + 1), LENGTH_BIN_COUNT - 1).astype(np.uint8)
        return bins

    def _find_frequent_bins(self, values: pl.Series) -> np.ndarray:
        categories, category_bins = self.categories, self.category_bins
        if values.dtype.is_numeric():  # codes that were text in the reference: 1, 1.0 and "01" are equal
            values = values if values.dtype.is_float() else values.cast(pl.Float64)
            codes = categories.cast(values.dtype, strict=False)
            is_usable = codes.is_not_null() & codes.is_first_distinct()
            categories, category_bins = codes.filter(is_usable), category_bins.filter(is_usable)
        bins = values.replace_strict(categories, category_bins, default=FIRST_NEW_BIN, return_dtype=pl.UInt8)
        return bins.to_numpy(writable=True)

    def describe_change(self, bins: np.ndarray, shape: str | None) -> str:
        return self.describe_nulls_or_new_values(bins) or "has a different mix of values"


def is_numeric(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype in (pl.Boolean, pl.Duration)


def is_all_null(values: pl.Series) -> bool:
    if values.dtype.is_float():
        return bool(np.isnan(values.to_numpy()).all())
    return values.null_count() == len(values)
