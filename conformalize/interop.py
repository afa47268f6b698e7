"""Public building blocks for packages that connect conformalize to other systems."""

from conformalize.data.containers import (
    as_polars,
    get_shape,
    is_frame,
    is_records,
    select_columns,
    take_rows,
    to_indexable,
)
from conformalize.data.dtypes import is_text
from conformalize.data.ranks import Coverage
from conformalize.data.schema import InputSchema
from conformalize.data.types import Features, FeaturesLike
from conformalize.models.model_columns import find_model_columns

__all__ = [
    "Coverage",
    "Features",
    "FeaturesLike",
    "InputSchema",
    "as_polars",
    "find_model_columns",
    "get_shape",
    "is_frame",
    "is_records",
    "is_text",
    "select_columns",
    "take_rows",
    "to_indexable",
]
