"""Predictors of a lower and an upper quantile, for any regressor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.linear_model import QuantileRegressor
from sklearn.multioutput import MultiOutputRegressor

from conformalize.data.persistence import storable
from conformalize.data.types import Estimator, Features
from conformalize.models.boosters.adapter import BoosterAdapter
from conformalize.models.boosters.registry import get_backend
from conformalize.models.cloning import clone_model, replace_parts
from conformalize.models.fit_params import iter_validation_sets, strip_step_prefix
from conformalize.models.inspection import is_frozen, is_search, iter_layers
from conformalize.models.predictors import PredictorWrapper, RegressionOutputs, predict_numbers
from conformalize.models.residual_models import ResidualModel, Residuals
from conformalize.models.training import TrainingData, prepare_model


@storable("quantile_predictor", "base quantile_models")
@dataclass
class QuantilePredictor(PredictorWrapper):
    quantile_models: list[Estimator | ResidualModel]  # the lower and the upper quantile

    def predict_outputs(self, X: Features) -> RegressionOutputs:
        outputs: RegressionOutputs = self.base.predict_outputs(X)
        first, second = self._predict_quantiles(X, outputs.point)
        return outputs._replace(low=np.minimum(first, second), high=np.maximum(first, second))  # quantiles may cross

    def _predict_quantiles(self, X: Features, point: np.ndarray) -> list[np.ndarray]:
        residual_models = [model for model in self.quantile_models if isinstance(model, ResidualModel)]
        estimators = [model for model in self.quantile_models if not isinstance(model, ResidualModel)]
        if estimators:
            return [self.base.transform_target(predict_numbers(model, X)) for model in estimators]
        matrix = residual_models[0].features.transform(X)  # both have the same features
        return [point + model.predict_from_matrix(matrix, point) for model in residual_models]


def fit_quantile_predictor(training: TrainingData, quantile_models: Sequence[Estimator] | None) -> QuantilePredictor:
    """Fit `quantile_models`, or else the model's own quantile objective, or else quantiles of its residuals."""
    base = training.fit_point()
    if quantile_models is not None:
        models = [prepare_model(model, training.seed, training.n_targets) for model in quantile_models]
        return QuantilePredictor(base, [_fit_quantile_model(training, model) for model in models])
    if is_search(training.estimator):  # its scorer would evaluate quantiles as if they were means
        params = {name: value for name, value in training.params.items() if name != "groups"}
        training = replace(training, estimator=vars(base.model)["best_estimator_"], params=params)
    tail = round((1 - training.coverage) / 2, 12)
    lower, upper = (_make_quantile_model(training, quantile) for quantile in (tail, 1 - tail))
    if lower is not None and upper is not None:
        return QuantilePredictor(base, [_fit_quantile_model(training, model) for model in (lower, upper)])
    residuals = Residuals.from_predictor(training, base)
    return QuantilePredictor(base, [ResidualModel.fit(residuals, quantile) for quantile in (tail, 1 - tail)])


def _fit_quantile_model(training: TrainingData, model: Estimator) -> Estimator:
    """Fit without the arguments that set the point model's validation metric."""
    final_model = _get_final_model(model)
    excluded = get_backend(final_model.booster).metric_params if isinstance(final_model, BoosterAdapter) else ()
    params = {name: value for name, value in training.params.items() if strip_step_prefix(name) not in excluded}
    fitted: Estimator = replace(training, params=params).fit_model(model)
    return fitted


def _get_final_model(model: Estimator) -> Estimator:
    """The innermost model, which makes the predictions."""
    final_model: Estimator = list(iter_layers(model))[-1]
    if isinstance(final_model, MultiOutputRegressor):
        return _get_final_model(final_model.estimator)
    return final_model


def _make_quantile_model(training: TrainingData, quantile: float) -> Estimator | None:
    """An unfitted copy of the user's model that predicts `quantile`, or None if it has no such objective."""
    if any(is_frozen(layer) or is_search(layer) for layer in iter_layers(training.estimator)):
        return None
    template = clone_model(training.estimator)
    final_model = _get_final_model(template)
    replacement = _set_quantile_objective(final_model, quantile)
    if replacement is None:
        return None
    model: Estimator = replace_parts(template, lambda part: replacement if part is final_model else None)
    if training.n_targets == 1 or any(isinstance(layer, MultiOutputRegressor) for layer in iter_layers(model)):
        return model
    # A quantile objective takes one target, and MultiOutputRegressor cannot split the y of a validation set.
    return None if any(iter_validation_sets(training.params)) else MultiOutputRegressor(model)


def _set_quantile_objective(model: Estimator, quantile: float) -> Estimator | None:
    """`model`, or a replacement for it, with the pinball loss at `quantile`. None if it does not have that loss."""
    from sklearn.ensemble import GradientBoostingRegressor  # slow to import, and most models never need it

    if isinstance(model, BoosterAdapter):
        booster = get_backend(model.booster).make_quantile_model(quantile)
        return None if booster is None else BoosterAdapter(booster)
    if isinstance(model, GradientBoostingRegressor):
        model.set_params(loss="quantile", alpha=quantile)
    elif isinstance(model, QuantileRegressor):
        model.set_params(quantile=quantile)
    else:
        return None
    quantile_model: Estimator = model
    return quantile_model
