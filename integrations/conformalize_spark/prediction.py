"""Bounds or sets as new columns of a Spark frame."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import polars as pl
from sklearn.base import BaseEstimator

from conformalize import predict_frame
from conformalize.interop import Coverage, as_polars, is_text
from conformalize_spark.columns import ArrowReader, require_spark_frame, resolve_input_columns

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame


def predict(
    model: BaseEstimator,
    spark_df: DataFrame,
    coverage: Coverage = None,
    columns: Sequence[str] | None = None,
    prefix: str = "",
) -> DataFrame:
    """Add the columns of `predict_frame` to a Spark frame, lazily. No row reaches the driver.

    Parameters
    ----------
    model : a fitted conformal model, or a Pipeline or search that ends in one
        It is sent to the executors as it is at this call.
    spark_df : Spark DataFrame
    coverage : float or list of floats, optional
        By default the fitted level.
    columns : list of str, optional
        The model's input. By default the columns that it was fitted on, or all columns if it was fitted on an array.
    prefix : str
        Prepended to the name of each new column.

    Returns
    -------
    Spark DataFrame

    Examples
    --------
    >>> predict(model, spark.read.parquet("houses")).write.parquet("priced")  # doctest: +SKIP
    """
    require_spark_frame(spark_df)
    import pyarrow as pa
    from pyspark.sql.pandas.types import from_arrow_type
    from pyspark.sql.types import StructField, StructType

    output_schema = predict_frame(model, pl.DataFrame(), coverage).schema
    output_types = {prefix + name: _get_arrow_type(dtype) for name, dtype in output_schema.items()}
    input_names = resolve_input_columns(model, spark_df, columns)
    # Spark's column names are case-insensitive.
    if duplicate_names := [name for name in spark_df.columns if name.lower() in map(str.lower, output_types)]:
        raise ValueError(f"The Spark frame already has the columns {duplicate_names}. Drop them, or pass a prefix.")
    reader = ArrowReader(model, spark_df, input_names)
    column_count = len(spark_df.columns)

    def predict_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            outputs = as_polars(predict_frame(model, reader.read_columns(batch, input_names), coverage))
            batch = batch.select(range(column_count))
            for (name, arrow_type), column in zip(output_types.items(), outputs, strict=True):
                batch = batch.append_column(pa.field(name, arrow_type), column.to_arrow().cast(arrow_type))
            yield batch

    rows = reader.prepare_frame(spark_df)
    output_fields = [StructField(name, from_arrow_type(arrow_type)) for name, arrow_type in output_types.items()]
    predictions = rows.mapInArrow(predict_batches, StructType([*rows.schema.fields[:column_count], *output_fields]))
    return predictions.toDF(*spark_df.columns, *output_types)


def _get_arrow_type(dtype: pl.DataType) -> pa.DataType:
    """Spark has no unsigned integers, dictionaries or large lists."""
    import pyarrow as pa

    if isinstance(dtype, pl.List):
        return pa.list_(_get_arrow_type(pl.Series(dtype=dtype.inner).dtype))
    if is_text(dtype):
        return pa.string()
    return pa.int64() if dtype.is_unsigned_integer() else pl.Series(dtype=dtype).to_arrow().type
