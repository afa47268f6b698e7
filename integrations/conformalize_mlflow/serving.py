"""The pyfunc: it passes mlflow's request to the model, and returns a response that is valid JSON."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import BAD_REQUEST
from sklearn.base import BaseEstimator, is_regressor

from conformalize import conformal_step, predict_frame
from conformalize.interop import Coverage, FeaturesLike, InputSchema, as_polars
from conformalize_mlflow.input_example import Container


class InvalidRequestError(MlflowException, TypeError, ValueError):
    """The model refused a request. mlflow's server sends a client the message of an MlflowException only."""


class ConformalPyfunc:
    def __init__(self, model: BaseEstimator, container: Container | None, template: pl.DataFrame | None) -> None:
        self._model, self._container = model, container
        # A conformal model converts its own input. Steps that precede it in a Pipeline do not.
        self._example_schema = None
        if template is not None and conformal_step(model) is not model:
            self._example_schema = _build_example_schema(template)
        self._returns_bounds = is_regressor(conformal_step(model))

    def get_raw_model(self) -> BaseEstimator:
        return self._model

    def predict(self, data: FeaturesLike, params: Mapping[str, Coverage] | None = None) -> pd.DataFrame:
        try:
            outputs = predict_frame(self._model, self._convert_request(data), (params or {}).get("coverage"))
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(str(error), error_code=BAD_REQUEST) from error
        frame: pd.DataFrame = outputs
        if isinstance(outputs, pl.DataFrame):
            frame = pd.DataFrame({column.name: _to_pandas_values(column) for column in outputs})
        if isinstance(data, pd.DataFrame | pd.Series):
            frame.index = data.index
        return _mask_infinite_bounds(frame) if self._returns_bounds else frame

    def _convert_request(self, data: FeaturesLike) -> FeaturesLike:
        if not isinstance(data, pd.DataFrame):
            return data
        if self._container == "column" and data.shape[1] == 1:  # mlflow wraps one-dimensional input in a frame
            return data.iloc[:, 0]
        if self._example_schema is None:
            return data
        rows = self._example_schema.convert(data, "The model")
        return as_polars(rows).to_pandas() if self._container == "pandas" else rows


def _build_example_schema(template: pl.DataFrame) -> InputSchema:
    """Return a schema of the exact dtypes. It has no vocabularies, which would report every value as unseen."""
    schema = InputSchema.fit(template)
    profiles = {
        index: replace(profile, vocabulary=None)
        for index, profile in schema.profiles.items()
        if profile.categories is None
    }
    return replace(schema, template=template, profiles=profiles)


def _to_pandas_values(column: pl.Series) -> np.ndarray | list[object]:
    return column.to_list() if column.dtype == pl.List else column.to_numpy(writable=True)


def _mask_infinite_bounds(frame: pd.DataFrame) -> pd.DataFrame:
    """mlflow would send `Infinity`, which is not JSON. It sends a nullable column's missing values as null."""
    values = frame.to_numpy().T.copy()
    is_infinite = np.isinf(values)
    columns = {
        name: pd.arrays.FloatingArray(column, mask) if mask.any() else column
        for name, column, mask in zip(frame.columns.tolist(), values, is_infinite, strict=True)
    }
    return pd.DataFrame(columns | {"unbounded": is_infinite.any(axis=0)}, frame.index, copy=False)
