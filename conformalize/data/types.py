"""Type aliases and protocols that all layers share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike
from scipy import sparse

if TYPE_CHECKING:
    import pandas as pd

type Frame = pl.DataFrame | pd.DataFrame
# X in a container whose rows can be counted and selected.
type Features = np.ndarray | sparse.csr_matrix | Frame | pl.Series | Sequence[object]
# X, y or one column in any container that users may pass. A string for y names a column of X.
type FeaturesLike = Features | pl.LazyFrame | ArrayLike
type ColumnLike = ArrayLike | pl.Series | Sequence[object]
type TargetLike = ColumnLike | Frame | pl.LazyFrame

type ColumnKey = str | int
type ColumnSelection = ColumnKey | Sequence[ColumnKey]
type RowFunction = Callable[[Features], TargetLike]
type RowIndex = np.ndarray | slice
type RandomState = int | np.random.Generator | np.random.RandomState | None
# Keyword arguments for the wrapped model, whose types only that model knows.
type FitParams = dict[str, Any]


class Estimator(Protocol):
    """The part of scikit-learn's estimator interface that the library calls on a wrapped model."""

    def fit(self, X: Any, y: Any, **params: Any) -> Self: ...

    def predict(self, X: Any, **params: Any) -> np.ndarray: ...

    def get_params(self, deep: bool = True) -> FitParams: ...

    def set_params(self, **params: Any) -> Self: ...
