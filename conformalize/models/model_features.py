"""The input of a fitted model's final estimators, as the float matrix that auxiliary models read."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TypeGuard

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.preprocessing import TargetEncoder

from conformalize.data.containers import count_rows, get_shape, is_pandas, to_indexable
from conformalize.data.encoding import AuxiliaryFeatures
from conformalize.data.persistence import storable
from conformalize.data.types import ColumnKey, Features
from conformalize.models.column_probe import ColumnEffect, probe_columns
from conformalize.models.input_paths import (
    ColumnSubset,
    InputPath,
    Transformer,
    find_named_columns,
    get_column_keys,
    iter_input_paths,
)
from conformalize.models.model_columns import predict_continuous
from conformalize.models.training import TrainingData


@storable("feature_block", "path encoder")
@dataclass
class FeatureBlock:
    """The input of one final estimator."""

    path: InputPath
    encoder: AuxiliaryFeatures

    @classmethod
    def fit(cls, path: InputPath, X: Features, seed: int) -> FeatureBlock:
        empty_block = cls(InputPath(), AuxiliaryFeatures([], []))
        try:
            inputs = _transform_copy(path, X)
        except TypeError:  # the final estimator reads something other than a table, such as a graph
            return empty_block
        keys = get_column_keys(inputs)
        if path.opaque_model is not None and keys is not None:
            effects = probe_columns(partial(predict_continuous, path.opaque_model), inputs, range(len(keys)), seed)
            read_keys = [key for index, key in enumerate(keys) if effects[index] is ColumnEffect.VALUE]
            if not read_keys:
                return empty_block
            if read_keys != keys:
                subset = ColumnSubset(read_keys)
                path, inputs = path.append_steps(subset), subset.transform(inputs)
        return cls(replace(path, opaque_model=None), _fit_encoder(inputs))

    def transform(self, X: Features) -> np.ndarray:
        return self._encode(_transform_copy(self.path, X))

    @property
    def has_target_encoder(self) -> bool:
        return not self.path.is_frozen and any(map(_contains_target_encoder, self.path.steps))

    def transform_in_sample(self, training: TrainingData) -> np.ndarray:
        if not self.has_target_encoder:
            return self.transform(training.X)
        y = training.y if training.classes is None else training.classes[training.y]
        for transformer in self.path.target_transformers:
            y = np.asarray(transformer.transform(y.reshape(len(y), -1))).reshape(y.shape)
        X = _copy_features(training.X)
        for step in self.path.steps:
            outputs = to_indexable(step.transform(X))
            if _contains_target_encoder(step):
                cross_fitted = to_indexable(clone(step).fit_transform(X, y))
                # The width differs if `step` was fitted on a subset of the rows that lacked a category.
                is_aligned = get_shape(cross_fitted) == get_shape(outputs)
                outputs = cross_fitted if is_aligned else outputs
            X = outputs
        return self._encode(X)

    def _encode(self, inputs: Features) -> np.ndarray:
        if _is_numeric_matrix(inputs) and len(self.encoder.columns) == inputs.shape[1]:
            return np.asarray(inputs, np.float64)
        return self.encoder.transform(inputs)


@storable("model_features", "blocks")
@dataclass
class ModelFeatures:
    """What auxiliary models may read: the output of the model's transform steps, and never X itself.

    So a column that the model drops, bins or reduces to a flag reaches them in the same form. Of the input of an opaque
    model, they read the columns whose values change its predictions.
    """

    blocks: list[FeatureBlock]

    @classmethod
    def fit(cls, fitted_model: object, X: Features, seed: int) -> ModelFeatures:
        all_keys = get_column_keys(X)
        if all_keys is None:  # documents or images, whose transform steps are too slow to run twice
            return cls([])
        keys = find_named_columns(fitted_model, all_keys)
        root = InputPath() if keys == all_keys else InputPath((ColumnSubset(keys),))
        paths = list(iter_input_paths(fitted_model, exhaustive=False, path=root))
        # An estimator that reads X itself makes the inputs of the others redundant.
        direct_paths = [path for path in paths if len(path.steps) == len(root.steps) and path.opaque_model is None]
        blocks = [FeatureBlock.fit(path, X, seed) for path in direct_paths[:1] or paths]
        return cls([block for block in blocks if block.encoder.columns])

    @property
    def text_mask(self) -> np.ndarray:
        """For each column of the matrix, whether it holds the indices of a vocabulary."""
        vocabularies = [vocabulary for block in self.blocks for vocabulary in block.encoder.vocabularies]
        return np.array([vocabulary is not None for vocabulary in vocabularies], bool)

    @property
    def column_count(self) -> int:
        return sum(len(block.encoder.columns) for block in self.blocks)

    @property
    def categorical(self) -> list[int]:
        """The indices of the text columns that a booster can split as categories."""
        indices, offset = [], 0
        for block in self.blocks:
            indices += [offset + index for index in block.encoder.categorical]
            offset += len(block.encoder.columns)
        return indices

    @property
    def has_target_encoder(self) -> bool:
        return any(block.has_target_encoder for block in self.blocks)

    def transform(self, X: Features) -> np.ndarray:
        """A float matrix, which may be X itself."""
        return _stack_columns([block.transform(X) for block in self.blocks], count_rows(X))

    def transform_in_sample(self, training: TrainingData) -> np.ndarray:
        """`transform` for the rows that the model was fitted on.

        Target encodings are cross-fitted, as they were for the final estimator. Otherwise they would contain each
        row's own target.
        """
        if training.is_frozen:
            return self.transform(training.X)
        return _stack_columns([block.transform_in_sample(training) for block in self.blocks], len(training))


def _stack_columns(matrices: list[np.ndarray], row_count: int) -> np.ndarray:
    return matrices[0] if len(matrices) == 1 else np.hstack([np.empty((row_count, 0)), *matrices])


def _is_numeric_matrix(X: Features) -> TypeGuard[np.ndarray]:
    return isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "biuf"


def _fit_encoder(inputs: Features) -> AuxiliaryFeatures:
    if not _is_numeric_matrix(inputs):
        return AuxiliaryFeatures.fit(inputs)
    # One pass over the matrix, instead of one for each column.
    is_constant = (inputs == inputs[0]).all(axis=0)
    missing_columns = np.flatnonzero(np.isnan(inputs[0]))
    is_constant[missing_columns] = np.isnan(inputs[:, missing_columns]).all(axis=0)
    columns: list[ColumnKey] = [int(index) for index in np.flatnonzero(~is_constant)]
    return AuxiliaryFeatures(columns, [None] * len(columns))


def _copy_features(X: Features) -> Features:
    """A transformer may modify its input, for example with `copy=False`."""
    if is_pandas(X):
        return X.copy(deep=False)  # copy-on-write
    return X.copy() if isinstance(X, np.ndarray | sparse.csr_matrix | sparse.csr_array) else X


def _transform_copy(path: InputPath, X: Features) -> Features:
    return path.transform(_copy_features(X)) if path.steps else X


def _contains_target_encoder(step: Transformer) -> bool:
    nested = step.get_params(deep=True).values() if isinstance(step, BaseEstimator) else ()
    return any(isinstance(estimator, TargetEncoder) for estimator in (step, *nested))
