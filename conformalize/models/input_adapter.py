"""The columns and dtypes that a model expects, where they differ from those of X, as for a frozen model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl

from conformalize.data.category_list import drop_placeholder_categories
from conformalize.data.containers import get_column_names, is_frame, select_columns
from conformalize.data.persistence import storable
from conformalize.data.types import ColumnKey, Estimator, Features, Frame
from conformalize.models.boosters.registry import find_backend
from conformalize.models.inspection import iter_layers, unwrap_frozen


@storable("input_adapter", "columns avoids_categorical needs_pandas validates_categories")
@dataclass
class InputAdapter:
    columns: list[ColumnKey] | None  # LightGBM and XGBoost would silently read columns by index
    avoids_categorical: bool = False  # CatBoost crashes the process on polars' Categorical
    needs_pandas: bool = False  # LightGBM reads categories only from pandas
    validates_categories: bool = False  # XGBoost raises for an unknown category in a dtype, even if no row has it

    @classmethod
    def from_model(cls, frozen: Estimator, X: Features) -> Self | None:
        if not is_frame(X):
            return None
        model = unwrap_frozen(frozen)
        layers = list(iter_layers(model))
        backend, last_backend = find_backend(model), find_backend(layers[-1])
        return cls(
            _match_feature_names(model, X),
            avoids_categorical=last_backend is not None and not last_backend.accepts_polars_categorical,
            needs_pandas=backend is not None and backend.requires_pandas_input(),
            validates_categories=bool(getattr(layers[-1], "enable_categorical", False)),
        )

    def select_required_columns(self, X: Frame, others: Sequence[ColumnKey]) -> Frame:
        """X with only the model's columns and `others`, so that prediction requires no other column."""
        if self.columns is None or not all(isinstance(name, str) for name in others):
            return X
        return select_columns(X, list(dict.fromkeys([*self.columns, *others])))

    def apply(self, X: Frame) -> Frame:
        if self.columns is not None:
            X = select_columns(X, self.columns)
        if self.needs_pandas:
            frame = X.to_pandas() if isinstance(X, pl.DataFrame) else X
            return frame.astype({name: "category" for name, dtype in frame.dtypes.items() if dtype.kind in "OU"})
        if self.avoids_categorical and isinstance(X, pl.DataFrame):
            return X.cast({pl.Categorical: pl.String})
        return drop_placeholder_categories(X) if self.validates_categories else X


def _match_feature_names(model: Estimator, X: Frame) -> list[ColumnKey] | None:
    """The columns of X that the model was fitted on, in its order, or None if it recorded no names."""
    feature_names = getattr(model, "feature_names_in_", None)
    if feature_names is None:
        return None
    names = get_column_names(X)
    names_by_text = {str(name).replace(" ", "_"): name for name in names}  # LightGBM stores a space as an underscore
    names_by_text |= {str(name): name for name in names}
    return [names_by_text.get(str(name), str(name)) for name in feature_names]
