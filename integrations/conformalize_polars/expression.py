"""A fitted model as a polars expression."""

from collections.abc import Sequence

import polars as pl
from sklearn.base import BaseEstimator

from conformalize import predict_frame
from conformalize.interop import Coverage, as_polars


def select_literal_column(name: str) -> pl.Expr:
    """Select the column `name`. `pl.col` alone would interpret `*` and `^...$` as patterns."""
    is_pattern = name == "*" or (name.startswith("^") and name.endswith("$"))
    return pl.col(f"^{pl.escape_regex(name)}$" if is_pattern else name)


def predict_expr(model: BaseEstimator, coverage: Coverage = None, columns: Sequence[str] | None = None) -> pl.Expr:
    """Return a struct named `conformal` with the columns of `predict_frame`. It streams, and is thread-safe.

    Parameters
    ----------
    model : a fitted conformal model, or a Pipeline or search that ends in one
    coverage : float or list of floats, optional
        By default the fitted level.
    columns : list of str, optional
        The model's input. By default the columns that it was fitted on, or all columns if it was fitted on an array.

    Returns
    -------
    polars.Expr

    Examples
    --------
    >>> from sklearn.linear_model import Ridge
    >>> from conformalize import conformal_model
    >>> frame = pl.DataFrame({"x": range(100), "y": range(100)})
    >>> model = conformal_model(Ridge()).fit(frame, "y")
    >>> frame.with_columns(predict_expr(model)).unnest("conformal").columns
    ['x', 'y', 'prediction', 'lower', 'upper']
    """
    names = getattr(model, "feature_names_in_", None) if columns is None else columns
    features = pl.all() if names is None else [select_literal_column(name) for name in names]
    output_dtype = pl.Struct(predict_frame(model, pl.DataFrame(), coverage).collect_schema())

    def predict_batch(rows: pl.Series) -> pl.Series:
        return as_polars(predict_frame(model, rows.struct.unnest(), coverage)).to_struct()

    predictions = pl.struct(features).map_batches(predict_batch, return_dtype=output_dtype, is_elementwise=True)
    return predictions.alias("conformal")
