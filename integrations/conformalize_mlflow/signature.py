"""The signature of a saved model: its input columns, its output columns and the parameter `coverage`."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
from mlflow.models import ModelSignature, infer_signature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType, Array
from sklearn.base import BaseEstimator

from conformalize import conformal_step
from conformalize_mlflow.input_example import InputExample
from conformalize_mlflow.serving import ConformalPyfunc

_ANY_TYPE = AnyType()  # type: ignore[no-untyped-call]
_TYPES_BY_DTYPE_KIND = {"b": DataType.boolean, "i": DataType.long, "u": DataType.long, "f": DataType.double}


def build_signature(
    model: BaseEstimator,
    example: InputExample | None,
    signature: ModelSignature | Literal[False] | None,
    coverage: float | Sequence[float] | None,
) -> ModelSignature | None:
    """Return the signature for `save_model`'s arguments. Predicting on the example also validates it."""
    if not (signature is None or signature is False or isinstance(signature, ModelSignature)):
        raise TypeError(f"signature must be a ModelSignature, False or None, got {signature!r}.")
    params = list(signature.params) if signature and signature.params else []
    if coverage is not None or (_has_coverage_level(model) and all(param.name != "coverage" for param in params)):
        params = [*(param for param in params if param.name != "coverage"), _build_coverage_param(model, coverage)]
    inputs, outputs = None, None
    if example is not None:
        pyfunc = ConformalPyfunc(model, example.container, example.template)
        response = pyfunc.predict(example.rows, {param.name: param.default for param in params})
        if signature is None:
            inputs, outputs = _build_input_schema(example), _build_output_schema(response)
    if signature:
        inputs, outputs = signature.inputs, signature.outputs
    if params:
        return ModelSignature(inputs, outputs, ParamSchema(params))
    return ModelSignature(inputs, outputs) if inputs or outputs else None


def _has_coverage_level(model: BaseEstimator) -> bool:
    """Whether prediction takes `coverage`. It does not for risk control, Venn-Abers, or a level for each class."""
    step = conformal_step(model)
    if getattr(step, "method_", "").endswith("venn_abers"):
        return False
    return hasattr(step, "coverage_") and not isinstance(step.coverage_, dict)


def _build_coverage_param(model: BaseEstimator, coverage: float | Sequence[float] | None) -> ParamSpec:
    levels, is_list = conformal_step(model).get_state().parse_levels(coverage)
    if is_list:
        return ParamSpec("coverage", "double", [float(level) for level in levels], shape=(-1,))
    return ParamSpec("coverage", "double", float(levels[0]))


def _build_input_schema(example: InputExample) -> Schema | None:
    """Declare only what mlflow enforces without changing a value, and leave the rest to the model's input schema.

    mlflow's `long` truncates 2.5, `boolean` reads "false" as true, `string` refuses codes that arrive as integers, and
    `datetime` refuses time zones, mixed ISO formats and years after 2262. It cannot match integer column names.
    """
    if example.container == "column":
        return Schema([ColSpec(_ANY_TYPE)])
    if example.frame is None:
        is_float_array = getattr(example.rows, "dtype", np.dtype(object)).kind == "f"
        return infer_signature(example.rows).inputs if is_float_array else None
    if isinstance(example.rows, pd.DataFrame) and not all(isinstance(name, str) for name in example.rows.columns):
        return None
    # `double` is the exception because mlflow checks an untyped column one value at a time.
    return Schema(
        [ColSpec(DataType.double if column.dtype.is_float() else _ANY_TYPE, column.name) for column in example.frame]
    )


def _build_output_schema(response: pd.DataFrame) -> Schema:
    prediction_kind = response.dtypes.iloc[0].kind
    columns: list[ColSpec | TensorSpec] = []
    for name, dtype in response.dtypes.items():
        if name.startswith("prediction_set") and dtype.kind == "O":
            columns.append(ColSpec(Array(_TYPES_BY_DTYPE_KIND.get(prediction_kind, DataType.string)), name))
        else:
            is_bound = dtype.kind == "f" and not name.endswith("prediction")  # an infinite bound is null
            columns.append(ColSpec(_TYPES_BY_DTYPE_KIND.get(dtype.kind, DataType.string), name, required=not is_bound))
    return Schema(columns)
