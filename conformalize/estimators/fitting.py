"""The steps of `fit`: convert the input, fit the predictors on the method's splits, and calibrate."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from conformalize.data.containers import (
    as_polars,
    count_rows,
    get_column_names,
    get_shape,
    is_frame,
    is_records,
    select_columns,
    split_target,
    to_indexable,
)
from conformalize.data.groups import encode_groups
from conformalize.data.metadata import RowMetadata
from conformalize.data.schema import InputSchema
from conformalize.data.types import (
    ColumnKey,
    ColumnLike,
    Estimator,
    Features,
    FeaturesLike,
    FitParams,
    Frame,
    TargetLike,
)
from conformalize.estimators.calibration import calibrate_model, calibrate_on_new_rows, validate_time_order
from conformalize.estimators.config import FitConfig
from conformalize.estimators.fitted import FittedModel
from conformalize.estimators.leakage import TrainingFingerprint
from conformalize.estimators.metadata import extract_metadata, list_metadata_columns, resolve_column_keys
from conformalize.estimators.task import Task
from conformalize.estimators.trained import TrainedModel, get_estimator_name, require_same_length
from conformalize.models.ensembles import Ensemble
from conformalize.models.fit_params import (
    find_initial_model_param,
    iter_validation_sets,
    require_disjoint_validation,
    validate_sample_weights,
)
from conformalize.models.input_adapter import InputAdapter
from conformalize.models.input_paths import get_column_keys
from conformalize.models.inspection import is_pairwise, reads_records, requires_numbers
from conformalize.models.model_columns import find_hashed_columns
from conformalize.models.predictors import modifies_input
from conformalize.models.pretrained import require_untrained
from conformalize.models.training import TrainingData, prepare_model
from conformalize.resampling.loop import FittingLoop, HeldOutFits, ProgressReporter

_SCHEMA_ROWS = 1000
_MAX_PROBED_MODELS = 10


@dataclass(frozen=True, kw_only=True)
class Fitter[Outputs, Predictions]:
    estimator: Estimator
    config: FitConfig
    fit_task: Callable[[FitConfig, TargetLike], tuple[Task[Outputs, Predictions], np.ndarray]]
    params: FitParams  # for the wrapped model
    groups: ColumnLike | None
    n_jobs: int | None
    report_progress: ProgressReporter

    def fit(self, X: FeaturesLike, y: TargetLike) -> FittedModel[Outputs, Predictions]:
        if isinstance(X, pl.LazyFrame) and (first_rows := self._take_first_rows(X, y)) is not None:
            model = self._train(*first_rows)[0]
            return calibrate_on_new_rows(model, *model.score_rows(X, y), groups=None, is_recalibrated=False)
        model, fits, metadata, groups = self._train(*split_target(X, y))
        return calibrate_model(
            model, fits, metadata.take_rows(fits.rows), None if groups is None else groups[fits.rows]
        )

    def _take_first_rows(self, X: pl.LazyFrame, y: TargetLike) -> tuple[FeaturesLike, TargetLike] | None:
        """Rows that give the schema, if nothing else is fitted, so that X can be streamed."""
        config = self.config
        if not (config.is_frozen and config.method.resampler.is_single_split) or config.cv or self.groups is not None:
            return None
        first_y = y if isinstance(y, str) else y[:_SCHEMA_ROWS]  # type: ignore[index]
        first_X, first_y = split_target(X.head(_SCHEMA_ROWS).collect(), first_y)
        task, _ = self.fit_task(config, first_y)
        needs_all_labels = task.classes is not None and not hasattr(self.estimator, "classes_")
        if needs_all_labels or task.make_predictor_factory(to_indexable(first_X)).count_training_rows(2**40):
            return None
        return first_X, first_y

    def _train(
        self, X: FeaturesLike, target: TargetLike
    ) -> tuple[TrainedModel[Outputs, Predictions], HeldOutFits[Outputs], RowMetadata, np.ndarray | None]:
        features = to_indexable(X)
        if is_records(features) and not reads_records(self.estimator):
            features = as_polars(features)
        if not count_rows(features):
            raise ValueError("X has no rows.")
        task, y = self.fit_task(self.config, target)
        require_same_length(count_rows(features), len(y))
        config = replace(self.config, is_joint=self.config.is_joint and y.ndim == 2)
        features, schema, input_adapter = self._fit_schema(features, get_estimator_name(task))
        metadata = extract_metadata(config, features)
        series = validate_time_order(config, metadata)

        training = self._make_training_data(features, input_adapter, y, task.classes)
        compute_statistics = partial(config.method.rule.compute_statistics, config, task.score)
        factory = task.make_predictor_factory(training.X)
        loop = FittingLoop(training, factory, compute_statistics, self.n_jobs, self.report_progress)
        fits = config.method.resampler.fit_held_out(loop, config, series)
        fits = replace(fits, statistics=task.adjust_fit_statistics(fits.statistics, training, config))

        ensemble = fits.ensemble
        if type(ensemble) is Ensemble and modifies_input(ensemble.predictors[0], training.X):
            ensemble = replace(ensemble, copies_input=True)
        model_columns = _find_ensemble_columns(ensemble, training)
        fingerprint = None
        if fits.training_rows is not None and len(fits.training_rows):
            validation_sets = self._convert_validation_sets(schema, task)
            fingerprint = TrainingFingerprint.fit(features, y, fits.training_rows, model_columns, validation_sets)
        model = TrainedModel(
            config=config,
            task=task,
            schema=_restrict_schema(schema, features, model_columns, config),
            input_adapter=input_adapter,
            ensemble=ensemble,
            model_columns=model_columns,
            fingerprint=fingerprint,
            n_jobs=self.n_jobs,
        )
        return model, fits, metadata, training.groups

    def _convert_validation_sets(
        self, schema: InputSchema, task: Task[Outputs, Predictions]
    ) -> list[tuple[Features, np.ndarray]]:
        converted = []
        for _, X, y in iter_validation_sets(self.params):
            with suppress(TypeError, ValueError):  # a set for a Pipeline's last step can have transformed columns
                converted.append((schema.convert(to_indexable(X), get_estimator_name(task)), task.encode_target(y)))
        return converted

    def _fit_schema(self, X: Features, owner: str) -> tuple[Features, InputSchema, InputAdapter | None]:
        input_adapter = InputAdapter.from_model(self.estimator, X) if self.config.is_frozen else None
        metadata_columns = list_metadata_columns(self.config)
        if input_adapter is not None and metadata_columns is not None:
            X = input_adapter.select_required_columns(X, metadata_columns)
        elif not self.config.is_frozen and is_frame(X) and requires_numbers(self.estimator):
            input_adapter = _drop_temporal_metadata(X, self.config)
        schema = InputSchema.fit(X)
        return schema.convert(X, owner), schema, input_adapter

    def _make_training_data(
        self, X: Features, input_adapter: InputAdapter | None, y: np.ndarray, classes: np.ndarray | None
    ) -> TrainingData:
        config = self.config
        params = validate_sample_weights(self.params, len(y))
        require_disjoint_validation(params, X)
        pairwise_indices = None
        if is_pairwise(self.estimator):
            if get_shape(X) != (len(y), len(y)):
                raise ValueError(f"A precomputed kernel or distance matrix X must be square, got shape {get_shape(X)}.")
            pairwise_indices = np.arange(len(y))
        training = TrainingData(
            estimator=prepare_model(self.estimator, config.seed, y.shape[1] if y.ndim == 2 else 1),
            X=X if input_adapter is None else input_adapter.apply(X),
            y=y,
            params=params,
            groups=encode_groups(self.groups, len(y)),
            seed=config.seed,
            # Auxiliary models fit a central band, whose end must then be the one-sided quantile.
            coverage=config.coverage if config.side == "both" else max(2 * config.coverage - 1, 0.1),
            classes=classes,
            pairwise_indices=pairwise_indices,
        )
        if not config.pretrained and config.claim is not None:
            if (name := find_initial_model_param(params)) is not None:
                raise ValueError(
                    f"{name} continues from a model that may have been trained on the calibration rows. If it was "
                    "trained on other rows, pass pretrained=True."
                )
            require_untrained(self.estimator, training)
        return training


def _drop_temporal_metadata(X: Frame, config: FitConfig) -> InputAdapter | None:
    """A selection of the columns of X, less the `time` and `horizon` columns if they have a temporal dtype."""
    keys = resolve_column_keys(X, [key for key in (config.time, config.lead_column) if key is not None])
    dropped = [key for key in keys if as_polars(select_columns(X, [key])).dtypes[0].is_temporal()]
    if not dropped:
        return None
    return InputAdapter([key for key in get_column_names(X) if key not in dropped])


def _find_ensemble_columns[Outputs](ensemble: Ensemble[Outputs], training: TrainingData) -> list[ColumnKey] | None:
    """The columns that any of the first predictors reads, or None for all. Feature selection can differ by fold."""
    columns: dict[ColumnKey, None] = {}
    shape = get_shape(training.X)
    for predictor in ensemble.predictors[:_MAX_PROBED_MODELS]:
        found = find_hashed_columns(predictor.model, training.X, training.seed, training.is_frozen)
        if found is None:
            return None
        columns |= dict.fromkeys(found)
        if len(columns) == shape[1]:
            break
    return list(columns)


def _restrict_schema(
    schema: InputSchema, X: Features, model_columns: list[ColumnKey] | None, config: FitConfig
) -> InputSchema:
    """The schema without the values of columns that affect no result."""
    all_columns, metadata_columns = get_column_keys(X), list_metadata_columns(config)
    if all_columns is None:
        return schema
    if model_columns is None or metadata_columns is None or config.score.get_auxiliary_models():
        model_columns = all_columns  # the user's function or auxiliary model may read any column
    return schema.restrict(model_columns, resolve_column_keys(X, metadata_columns or []))
