"""The effective sample size of correlated test rows."""

import numpy as np
import polars as pl
from scipy.special import stdtrit

from conformalize.data.binomial import TAIL_PROBABILITY


def compute_effective_sizes(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """For each value of `keys`, the number of independent rows that would estimate the coverage equally precisely.

    Two effects reduce it below the row count. Misses within one `cluster` are correlated (Kish's design effect, with
    Korn and Graubard's correction for few clusters). And rows that share a calibration set share its sampling error:
    `test_ratio` is the number of test rows per calibration row. Cross-validation tests the rows that calibrate other
    folds, which lowers the variance. That is ignored, so the result is conservative.
    """
    hits, size = pl.col("hits"), pl.col("size")
    table = (
        rows.group_by(*keys, "cluster")
        .agg(hits=pl.sum("covered").cast(pl.Float64), size=pl.len().cast(pl.Float64), test_ratio=pl.sum("test_ratio"))
        .group_by(keys)
        .agg(
            row_count=size.sum(),
            coverage=hits.sum() / size.sum(),
            cluster_count=pl.len().cast(pl.Float64),
            sum_of_squares=((hits - size * hits.sum() / size.sum()) ** 2).sum(),
            max_design_effect=(size**2).sum() / size.sum(),
            test_ratio=pl.sum("test_ratio") / size.sum(),
        )
    )
    row_count, coverage, cluster_count, sum_of_squares, max_design_effect, test_ratio = table.drop(keys).to_numpy().T
    binomial_variance = row_count * coverage * (1 - coverage) * (cluster_count - 1) / cluster_count
    # With zero variance the design effect cannot be estimated, and each cluster counts as one row.
    design_effect = np.divide(
        sum_of_squares, binomial_variance, out=max_design_effect.copy(), where=binomial_variance > 0
    )
    row_quantile = stdtrit(np.maximum(row_count - 1, 1), TAIL_PROBABILITY)
    cluster_quantile = stdtrit(np.maximum(cluster_count - 1, 1), TAIL_PROBABILITY)
    variance_inflation = np.maximum(design_effect, 1) * (1 + test_ratio)
    effective_size = row_count * (row_quantile / cluster_quantile) ** 2 / variance_inflation
    return table.select(keys).with_columns(effective_size=effective_size)
