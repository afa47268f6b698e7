"""The scores of the `features` channel and their initial histories, fitted on the reference rows."""

import numpy as np
import polars as pl

from conformalize.data.dtypes import as_text, is_text
from conformalize.data.persistence import storable
from conformalize.data.types import Features
from conformalize.kernels.online_ranks import FLOAT_BIN_COUNT, build_count_tree, quantize_floats
from conformalize.monitor.column_binning import (
    COLUMN_BIN_COUNT,
    ColumnBinning,
    NumericBinning,
    TextBinning,
    is_all_null,
)
from conformalize.monitor.column_layout import ColumnLayout
from conformalize.monitor.relations import ColumnPairs, RowNovelty

MIN_REFERENCE_ROWS = 10
MAX_FITTING_ROWS = 10_000
# Fewer distinct rows with copies are point masses of the distribution, such as an all-default record.
MIN_OVERSAMPLED_ROWS = 5
# A repeated row is a copy if independent columns would produce it fewer times than this.
MAX_EXPECTED_OCCURRENCES = 0.01


def find_original_rows(columns: list[pl.Series]) -> np.ndarray:
    """Return the indices of the rows without the copies that oversampling made.

    Copies would be in both halves of the reference, and would distort its distribution. Rows that repeat by nature
    stay: those with frequent values, and those whose counts are more dispersed than resampling makes them.
    """
    frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
    all_rows = np.arange(len(frame))
    hashes = frame.hash_rows()
    if len(frame) - hashes.n_unique() < MIN_OVERSAMPLED_ROWS:
        return all_rows
    _, first_rows, inverse, counts = np.unique(hashes.to_numpy(), True, True, True)
    log_frequencies = (pl.len().over(name).log() - np.log(len(counts)) for name in frame.columns)
    log_probabilities = frame[first_rows].select(pl.sum_horizontal(log_frequencies)).to_series().to_numpy()
    is_copied = (counts > 1) & (log_probabilities < np.log(MAX_EXPECTED_OCCURRENCES / len(counts)))
    if is_copied.sum() < MIN_OVERSAMPLED_ROWS:
        return all_rows
    median_count = np.median(counts[is_copied])
    if counts[is_copied].max() > median_count + 6 * np.sqrt(median_count):
        return all_rows
    return np.flatnonzero(~is_copied[inverse] | (first_rows[inverse] == all_rows))


def _fit_binning(name: str, values: pl.Series, fitting_rows: np.ndarray) -> ColumnBinning:
    if is_text(values.dtype) or is_all_null(values):
        return TextBinning(name, as_text(values.gather(fitting_rows)))
    return NumericBinning(name, values.gather(fitting_rows))


@storable("reference", "layout columns pairs novelty trees")
class Reference:
    """One stream for each column, one for each pair of dependent columns, and one for the whole row.

    A random half of the rows fits the scores, and the others start the histories. Rows that did both would have lower
    scores than new rows.
    """

    def __init__(self, frame: pl.DataFrame, layout: ColumnLayout, seed: int) -> None:
        self.layout = layout
        values = layout.select_watched(frame)
        rows = np.random.default_rng(seed).permutation(find_original_rows(values))
        fitting_rows, history_rows = np.split(rows, [min(len(rows) // 2, MAX_FITTING_ROWS)])
        self.columns = [_fit_binning(*column, fitting_rows) for column in zip(layout.watched, values, strict=True)]
        bins = self.encode_columns(values)
        fitting_bins = bins.take(fitting_rows, axis=1)
        self.pairs = ColumnPairs(self.columns, fitting_bins)
        self.novelty = RowNovelty(self.columns, self.pairs, fitting_bins)
        *stream_bins, row_bins = self.compute_score_bins(bins.take(history_rows, axis=1))
        self.trees = [build_count_tree(each, COLUMN_BIN_COUNT) for each in stream_bins]
        self.trees.append(build_count_tree(row_bins, FLOAT_BIN_COUNT))

    def encode_batch(self, X: Features) -> np.ndarray:
        """Validate a batch, and return the bins of its watched columns with shape (columns, rows)."""
        return self.encode_columns(self.layout.select_watched(X))

    def encode_columns(self, values: list[pl.Series]) -> np.ndarray:
        return np.array([binning.find_bins(column) for binning, column in zip(self.columns, values, strict=True)])

    def compute_score_bins(self, column_bins: np.ndarray) -> list[np.ndarray]:
        bins = self.pairs.append_pair_bins(column_bins)
        return [*bins, quantize_floats(self.novelty.compute_scores(bins))]
