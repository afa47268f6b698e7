"""Conformal prediction inside polars queries. Importing this adds `.conformal` to DataFrame and LazyFrame."""

from conformalize_polars.expression import predict_expr
from conformalize_polars.namespace import ConformalNamespace

__all__ = ["ConformalNamespace", "predict_expr"]
