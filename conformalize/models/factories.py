"""Predictor factories. A score names the one whose outputs it needs, and the resampling loop calls it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from conformalize.data.splits import make_random_split
from conformalize.data.types import Estimator, Features
from conformalize.models.auto.classification import fit_auto_classifier
from conformalize.models.auto.regression import fit_auto_regressor
from conformalize.models.inspection import is_frozen
from conformalize.models.model_columns import find_hashed_columns
from conformalize.models.predictors import (
    ClassOutputs,
    Predictor,
    RegressionOutputs,
    ScoreOptions,
    predict_finite_outputs,
)
from conformalize.models.probabilities import ProbabilityPredictor
from conformalize.models.quantiles import fit_quantile_predictor
from conformalize.models.scales import DeviationPredictor, fit_scale_predictor, fit_unit_predictor
from conformalize.models.training import TrainingData
from conformalize.models.variates import VariateGenerator

_AUXILIARY_FRACTION = 0.4
_MAX_AUXILIARY_ROWS = 200_000


def _count_no_rows(row_count: int) -> int:
    return 0


def _count_auxiliary_rows(row_count: int) -> int:
    return min(max(int(row_count * _AUXILIARY_FRACTION), 1), _MAX_AUXILIARY_ROWS)


@dataclass(frozen=True)
class PredictorFactory[Outputs]:
    fit: Callable[[TrainingData], Predictor[Outputs]]
    # Of the rows given with a frozen model, how many are set aside to train auxiliary models.
    count_training_rows: Callable[[int], int] = _count_no_rows
    is_point_only: bool = False  # it fits only the user's model, so closed forms can replace it


POINT_FACTORY = PredictorFactory[RegressionOutputs](TrainingData.fit_point, is_point_only=True)
DEVIATION_FACTORY = PredictorFactory[RegressionOutputs](DeviationPredictor.fit)
AUTO_REGRESSION_FACTORY = PredictorFactory[RegressionOutputs](fit_auto_regressor, _count_auxiliary_rows)
AUTO_CLASSIFICATION_FACTORY = PredictorFactory[ClassOutputs](fit_auto_classifier, _count_auxiliary_rows)


def make_scale_factory(scale_model: Estimator | None) -> PredictorFactory[RegressionOutputs]:
    needs_rows = scale_model is None or not is_frozen(scale_model)
    return PredictorFactory(partial(_fit_scale, scale_model), _count_auxiliary_rows if needs_rows else _count_no_rows)


def _fit_scale(scale_model: Estimator | None, training: TrainingData) -> Predictor[RegressionOutputs]:
    return fit_scale_predictor(training, scale_model)


def make_quantile_factory(models: Sequence[Estimator] | None) -> PredictorFactory[RegressionOutputs]:
    needs_rows = models is None or not all(map(is_frozen, models))
    return PredictorFactory(partial(_fit_quantiles, models), _count_auxiliary_rows if needs_rows else _count_no_rows)


def _fit_quantiles(models: Sequence[Estimator] | None, training: TrainingData) -> Predictor[RegressionOutputs]:
    return fit_quantile_predictor(training, models)


def make_unit_factory(factory: PredictorFactory[RegressionOutputs]) -> PredictorFactory[RegressionOutputs]:
    """Adds a scale for each target, so that one threshold applies to all targets."""
    return PredictorFactory(partial(_fit_units, factory), _count_auxiliary_rows)


def _fit_units(factory: PredictorFactory[RegressionOutputs], training: TrainingData) -> Predictor[RegressionOutputs]:
    return fit_unit_predictor(training, factory.fit(training))


class OptionTuner(Protocol):
    """A classification score whose options are selected on rows that neither train nor calibrate."""

    def count_tuning_rows(self, row_count: int) -> int: ...

    def get_default_options(self) -> ScoreOptions: ...

    def select_options(self, outputs: ClassOutputs, labels: np.ndarray, coverage: float) -> ScoreOptions: ...


def make_probability_factory(
    variate_sample: Features | None, tuner: OptionTuner | None = None
) -> PredictorFactory[ClassOutputs]:
    """`variate_sample` has rows of X in which a randomized score finds frequent rows, and is otherwise None."""
    if tuner is None:
        return PredictorFactory(partial(_fit_probabilities, variate_sample))
    return PredictorFactory(partial(_fit_tuned_probabilities, variate_sample, tuner), tuner.count_tuning_rows)


def _fit_probabilities(variate_sample: Features | None, training: TrainingData) -> ProbabilityPredictor:
    predictor = training.fit_probabilities()
    if variate_sample is None:
        return predictor
    columns = find_hashed_columns(predictor.model, variate_sample, training.seed, training.is_frozen)
    return replace(predictor, variate_generator=VariateGenerator.fit(variate_sample, columns, training.seed))


def _fit_tuned_probabilities(
    variate_sample: Features | None, tuner: OptionTuner, training: TrainingData
) -> ProbabilityPredictor:
    tuning = training if training.is_frozen else training.take_rows(slice(0))
    if not training.is_frozen and (tuning_count := tuner.count_tuning_rows(len(training))):
        train, held_out = make_random_split(len(training), tuning_count, training.seed + 1, training.groups)
        if len(held_out):
            training, tuning = training.take_rows(train), training.take_rows(held_out)
    predictor = _fit_probabilities(variate_sample, training)
    if not len(tuning):
        return replace(predictor, options=tuner.get_default_options())
    outputs = predict_finite_outputs(predictor, tuning.X, slice(0, None))
    return replace(predictor, options=tuner.select_options(outputs, tuning.y, tuning.coverage))
