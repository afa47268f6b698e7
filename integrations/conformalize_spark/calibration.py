"""Calibration on a Spark frame: executors compute the scores, and the driver takes their exact order statistics."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import polars as pl
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator

from conformalize import ConformalClassifier, ConformalRegressor
from conformalize_spark.columns import ArrowReader, require_spark_frame, resolve_input_columns

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_SAMPLE_ROW_COUNT = 1000


def calibrate[ModelT: ConformalRegressor | ConformalClassifier](
    model: ModelT,
    spark_df: DataFrame,
    target: str | Sequence[str],
    columns: Sequence[str] | None = None,
    max_driver_bytes: int = 2**30,
) -> ModelT:
    """Calibrate a model on a Spark frame, with exactly the result of `model.calibrate` on its collected rows.

    The driver gets the first 1,000 rows, to validate them, and then `calibration_scores` of every row: 20 bytes, or 28
    with a score for each tail, plus any Mondrian keys, likelihood ratio and time. Online methods and `decay` take the
    rows in the frame's order, so sort it first.

    Parameters
    ----------
    model : conformal model
        A fitted one with one split, or an unfitted one around a `FrozenEstimator`. It is changed and returned.
    spark_df : Spark DataFrame
        Rows that the model has not been fitted on.
    target : str or list of str
        The target columns.
    columns : list of str, optional
        The model's input. By default the columns that it was fitted on, or else all but the target.
    max_driver_bytes : int, default 1 GiB
        A frame whose scores would take more is refused before they are computed. Spark's own
        `spark.driver.maxResultSize` has the same default, and must be raised with it.

    Returns
    -------
    `model`, calibrated.

    Examples
    --------
    >>> calibrate(model, spark.read.parquet("sales"), "price").n_calibration_  # doctest: +SKIP
    """
    require_spark_frame(spark_df)
    import pyarrow as pa

    if not isinstance(model, ConformalRegressor | ConformalClassifier):
        raise TypeError(f"model must be a conformal model, got {type(model).__name__}. Wrap the whole Pipeline.")
    target_names = [target] if isinstance(target, str) else list(target)
    input_names = resolve_input_columns(model, spark_df, columns, target_names)
    reader = ArrowReader(model, spark_df, input_names)
    rows = reader.prepare_frame(spark_df).select(reader.get_aliases([*input_names, *target_names]))

    def split_batch(batch: pa.RecordBatch | pa.Table) -> tuple[pl.DataFrame, pl.DataFrame]:
        return reader.read_columns(batch, input_names), reader.read_columns(batch, target_names)

    X, y = split_batch(rows.limit(_SAMPLE_ROW_COUNT).toArrow())
    fitted_model = model if hasattr(model, "guarantee_") else _fit_frozen_copy(model, X, y)

    row_count = rows.count()
    byte_count = fitted_model.calibration_scores(X, y).estimated_size() / len(X) * row_count
    if byte_count > max_driver_bytes:
        raise ValueError(
            f"The scores of {row_count:,} rows would take {byte_count:,.0f} bytes on the driver, and max_driver_bytes "
            f"is {max_driver_bytes:,}. Calibrate on spark_df.sample(fraction), which keeps the guarantee, or raise it."
        )

    def score_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in filter(len, batches):
            scores = fitted_model.calibration_scores(*split_batch(batch))
            # Serialized, so that Spark does not convert the dtypes of Mondrian keys.
            yield pa.record_batch({"scores": pa.array([scores.write_ipc_stream(None).getvalue()], pa.binary())})

    serialized_batches = rows.mapInArrow(score_batches, "scores binary").toArrow()["scores"]
    score_frames = [pl.read_ipc_stream(batch.as_py()) for batch in serialized_batches]
    fitted_model.calibrate_on_scores(pl.concat(score_frames, how="vertical_relaxed", rechunk=False))
    model.state_ = fitted_model.get_state()
    return model


def _fit_frozen_copy[ModelT: ConformalRegressor | ConformalClassifier](
    model: ModelT, X: pl.DataFrame, y: pl.DataFrame
) -> ModelT:
    """Return a copy of an unfitted `model` that has the schema of X, and has trained nothing on its rows."""
    estimator = model.estimator
    if isinstance(estimator, FrozenEstimator) and (hasattr(estimator, "classes_") or not is_classifier(model)):
        fitted_model = copy.copy(model)
        fitted_model.fit(X, y)
        if fitted_model.n_calibration_ == len(X):
            return fitted_model
    raise ValueError("This model or its score has to learn from rows. Fit it first, on rows that will not calibrate.")
