"""The `.conformal` namespace."""

import re
from collections.abc import Iterator, Sequence

import polars as pl
from sklearn.base import BaseEstimator

from conformalize import predict_frame
from conformalize.interop import Coverage, is_text
from conformalize_polars.expression import predict_expr, select_literal_column


@pl.api.register_dataframe_namespace("conformal")
@pl.api.register_lazyframe_namespace("conformal")
class ConformalNamespace[FrameT: (pl.DataFrame, pl.LazyFrame)]:
    """`frame.conformal`. A DataFrame gives a DataFrame, and a LazyFrame a LazyFrame.

    Examples
    --------
    >>> from conformalize import conformal_model, from_function
    >>> frame = pl.DataFrame({"x": 0.0, "y": pl.int_range(1, 20, eager=True)})
    >>> model = conformal_model(from_function(lambda X: X["x"])).fit(frame, "y")
    >>> frame.conformal.predict(model).conformal.coverage("y").row(0)
    (19, 0.9473684210526315, 36.0)
    """

    def __init__(self, frame: FrameT) -> None:
        self._frame: FrameT = frame

    def predict(
        self, model: BaseEstimator, coverage: Coverage = None, columns: Sequence[str] | None = None, prefix: str = ""
    ) -> FrameT:
        """Add the columns of `predict_frame` to the frame.

        Parameters
        ----------
        model, coverage, columns
            As in `predict_expr`.
        prefix : str
            Prepended to the name of each new column.

        Returns
        -------
        polars.DataFrame or polars.LazyFrame
        """
        schema = self._frame.collect_schema()
        input_names = getattr(model, "feature_names_in_", []) if columns is None else columns
        if missing_names := [name for name in input_names if name not in schema]:
            raise ValueError(f"The frame lacks the model's columns {missing_names}.")
        output_names = [prefix + name for name in predict_frame(model, pl.DataFrame(), coverage).columns]
        if duplicate_names := [name for name in output_names if name in schema]:
            raise ValueError(f"The frame already has the columns {duplicate_names}. Drop them, or pass a prefix.")
        # Unnesting one struct runs the model once. The struct borrows an output's name, which is known to be unused.
        struct = predict_expr(model, coverage, columns).struct.rename_fields(output_names).alias(output_names[0])
        return self._frame.with_columns(struct).unnest(select_literal_column(output_names[0]).meta.as_selector())

    def coverage(
        self, target: str, by: str | pl.Expr | Sequence[str | pl.Expr] | None = None, prefix: str = ""
    ) -> FrameT:
        """Compute the coverage and size of the regions that `predict` added. Rows with a null target are excluded.

        Parameters
        ----------
        target : str
            The column that holds the true values.
        by : column name, expression or list of them, optional
            The result has a row for each group. A name is never a pattern.
        prefix : str
            As passed to `predict`. For one of several targets, the target's name and an underscore.

        Returns
        -------
        polars.DataFrame or polars.LazyFrame
            `n_rows`, `emp_coverage`, and `mean_width` or `mean_set_size`, with each level's suffix.
        """
        schema: pl.Schema = self._frame.collect_schema()
        if target not in schema:
            raise ValueError(f"The frame lacks the target column {target!r}.")
        y: pl.Expr = select_literal_column(target)
        if schema[target].is_float():
            y = y.fill_nan(None)
        aggregations = [pl.len().alias("n_rows"), *_build_aggregations(schema, y, schema[target], prefix)]
        if len(aggregations) == 1:
            raise ValueError("The frame has no bounds or sets. Call .conformal.predict(model) first.")
        labelled_rows = self._frame.filter(y.is_not_null())
        if by is None:
            return labelled_rows.select(aggregations)
        return labelled_rows.group_by(_parse_group_keys(by, schema), maintain_order=True).agg(aggregations)


def _parse_group_keys(by: str | pl.Expr | Sequence[str | pl.Expr], schema: pl.Schema) -> list[pl.Expr]:
    keys = [by] if isinstance(by, str | pl.Expr) else list(by)
    if missing_names := [key for key in keys if isinstance(key, str) and key not in schema]:
        raise ValueError(f"by names the columns {missing_names}, which the frame lacks.")
    return [select_literal_column(key) if isinstance(key, str) else key for key in keys]


def _build_aggregations(schema: pl.Schema, y: pl.Expr, target_dtype: pl.DataType, prefix: str) -> Iterator[pl.Expr]:
    """Yield the coverage and the mean size for each level whose columns are in `schema`."""
    pattern = re.compile(re.escape(prefix) + r"(?:lower|prediction_set)((?:_\d+){0,2})")
    for match in filter(None, map(pattern.fullmatch, schema)):
        name, suffix = match[0], match[1]
        dtype = schema[name]
        if isinstance(dtype, pl.List):
            label_dtype = _find_common_dtype(target_dtype, pl.Series(dtype=dtype.inner).dtype)
            is_covered = pl.col(name).cast(pl.List(label_dtype)).list.contains(y.cast(label_dtype))
            mean_size = pl.col(name).list.len().mean().alias(f"mean_set_size{suffix}")
        else:
            lower, upper = pl.col(name), pl.col(f"{prefix}upper{suffix}")
            is_covered = y.is_between(lower, upper)
            mean_size = (upper - lower).mean().alias(f"mean_width{suffix}")
        yield is_covered.mean().alias(f"emp_coverage{suffix}")
        yield mean_size


def _find_common_dtype(target_dtype: pl.DataType, label_dtype: pl.DataType) -> pl.DataType:
    if is_text(target_dtype) != is_text(label_dtype):
        raise ValueError(f"The target has dtype {target_dtype}, but the sets hold {label_dtype}.")
    if is_text(target_dtype):
        return pl.String()
    return label_dtype if target_dtype == label_dtype else pl.Float64()
