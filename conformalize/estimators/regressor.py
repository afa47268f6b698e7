"""The regressor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from conformalize.data.containers import count_rows
from conformalize.data.persistence import storable
from conformalize.data.ranks import Coverage, parse_levels
from conformalize.data.types import (
    ColumnKey,
    ColumnSelection,
    Estimator,
    Features,
    FeaturesLike,
    RandomState,
    RowFunction,
    TargetLike,
)
from conformalize.estimators.base import ConformalEstimator
from conformalize.estimators.config import FitConfig
from conformalize.estimators.fitted import FittedModel
from conformalize.estimators.metadata import extract_metadata
from conformalize.estimators.regression_task import EnsembleOutputs, RegressionTask
from conformalize.estimators.trained import Batch
from conformalize.models.predictors import RegressionOutputs
from conformalize.models.variates import hash_columns
from conformalize.resampling.splitters import CrossValidation
from conformalize.rules.distributions import PredictiveDistributions
from conformalize.rules.settings import Side
from conformalize.rules.split import SplitCalibration
from conformalize.scores.registry import RegressionScoreLike

type FittedRegressor = FittedModel[RegressionOutputs, EnsembleOutputs]


@storable(
    "conformal_regressor",
    "estimator method coverage nonconformity cv calibration_size mondrian quantile_models likelihood_ratio decay "
    "confidence n_resamples multioutput side target_range horizon time pretrained n_jobs random_state verbose",
    state="state_",
    metadata_request="_metadata_request",
)
class ConformalRegressor(RegressorMixin, ConformalEstimator[RegressionOutputs, EnsembleOutputs]):  # type: ignore[misc]
    """A regressor with prediction intervals. `conformal_model` makes one, and describes the parameters.

    Attributes
    ----------
    guarantee_ : str
        The coverage that this fitted model guarantees, and under which assumption.
    n_calibration_ : int
        The number of calibration rows.
    coverage_, method_, nonconformity_
        The level, the name of the method and the score object in use.
    estimators_ : list
        The fitted clones of the model. `estimator_` is the only one, for methods that keep one.
    choices_ : polars.DataFrame
        What `method="auto"` chose, with a row for each fold and target.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = ConformalRegressor(Ridge(), method="jackknife+").fit(X, y)
    >>> model.predict_interval(X[:3], coverage=[0.8, 0.95]).shape
    (3, 2, 2)
    """

    task_name = "regression"

    def __init__(
        self,
        estimator: Estimator,
        method: str = "inductive",
        *,
        coverage: float | Sequence[float] = 0.9,
        confidence: float | None = None,
        nonconformity: RegressionScoreLike | None = None,
        cv: CrossValidation = None,
        calibration_size: float = 0.25,
        mondrian: ColumnSelection | RowFunction | None = None,
        quantile_models: Sequence[Estimator] | None = None,
        likelihood_ratio: RowFunction | None = None,
        decay: float | None = None,
        n_resamples: int = 30,
        multioutput: str = "each",
        side: Side = "both",
        target_range: tuple[float | None, float | None] | None = None,
        horizon: int | str | None = None,
        time: ColumnKey | None = None,
        pretrained: bool = False,
        n_jobs: int | None = None,
        random_state: RandomState = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.coverage = coverage
        self.confidence = confidence
        self.nonconformity = nonconformity
        self.cv = cv
        self.calibration_size = calibration_size
        self.mondrian = mondrian
        self.quantile_models = quantile_models
        self.likelihood_ratio = likelihood_ratio
        self.decay = decay
        self.n_resamples = n_resamples
        self.multioutput = multioutput
        self.side = side
        self.target_range = target_range
        self.horizon = horizon
        self.time = time
        self.pretrained = pretrained
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def predict(self, X: FeaturesLike) -> np.ndarray:
        """Point predictions: the mean of the out-of-fold models, where the method keeps several.

        Parameters
        ----------
        X : rows in any container that `fit` takes

        Returns
        -------
        ndarray of shape (rows,) or (rows, targets)
        """
        state = self.get_state()
        return replace(state, ensemble=state.ensemble.drop_auxiliary_models()).predict_points(X)

    def predict_interval(self, X: FeaturesLike, coverage: Coverage = None) -> np.ndarray:
        """Lower and upper bounds.

        Parameters
        ----------
        X : rows in any container that `fit` takes
        coverage : float or list of floats, optional
            By default the level given at `fit`.

        Returns
        -------
        ndarray of shape (rows, 2)
            Several targets add an axis after the rows, and a list of levels adds a last axis.
        """
        _, bounds, has_level_axis = self.get_state().predict_regions(X, coverage)
        bounds = bounds if bounds.shape[1] > 1 else bounds[:, 0]
        return bounds if has_level_axis else bounds[..., 0]

    def predict_quantiles(self, X: FeaturesLike, quantiles: Coverage) -> np.ndarray:
        """Quantiles of the conformal predictive distribution.

        y is below a low quantile with at most that probability, and at most a high one with at least that.

        Parameters
        ----------
        X : rows in any container that `fit` takes
        quantiles : list of floats

        Returns
        -------
        ndarray of shape (rows, quantiles) or (rows, targets, quantiles)
        """
        state, levels = self.get_state(), parse_levels(quantiles, "quantiles")[0]

        def compute_quantiles(
            distributions: PredictiveDistributions, batch: Batch[EnsembleOutputs], target: int
        ) -> np.ndarray:
            return np.column_stack([distributions.compute_quantile(level) for level in levels])

        values = _query_distributions(state, state.convert_input(X), compute_quantiles, (len(levels),))
        return values if state.config.target_range is None else values.clip(*state.config.target_range)

    def predict_cdf(self, X: FeaturesLike, y: TargetLike) -> np.ndarray:
        """The conformal predictive distribution function, which is uniform at the true y.

        Parameters
        ----------
        X : rows in any container that `fit` takes
        y : float, array-like, or the name of a column of X
            One value for all rows, or one for each.

        Returns
        -------
        ndarray of shape (rows,) or (rows, targets)
        """
        state = self.get_state()
        features, values = _convert_values(state, X, y)

        def compute_cdf(
            distributions: PredictiveDistributions, batch: Batch[EnsembleOutputs], target: int
        ) -> np.ndarray:
            hashes = hash_columns(batch.X, state.model_columns)
            return distributions.compute_cdf(values[batch.rows, target], hashes, state.config.seed)

        return _query_distributions(state, features, compute_cdf)

    def predict_crps(self, X: FeaturesLike, y: TargetLike) -> np.ndarray:
        """The continuous ranked probability score of the predictive distribution, computed exactly.

        Parameters
        ----------
        X, y : as for `predict_cdf`

        Returns
        -------
        ndarray of shape (rows,) or (rows, targets)
        """
        state = self.get_state()
        features, values = _convert_values(state, X, y)
        return _query_distributions(
            state, features, lambda distributions, batch, target: distributions.compute_crps(values[batch.rows, target])
        )

    @property
    def n_targets_(self) -> int:
        return self.get_state().task.output_count

    @property
    def target_names_(self) -> list[str] | None:
        return self.get_state().task.target_names

    def _fit_task(self, config: FitConfig, y: TargetLike) -> tuple[RegressionTask, np.ndarray]:
        return RegressionTask.fit(config, y)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _convert_values(state: FittedRegressor, X: FeaturesLike, y: TargetLike) -> tuple[Features, np.ndarray]:
    """X, and y as `(rows, targets)`."""
    if state.config.target_range is not None:  # any y may be queried
        state = replace(state, task=replace(cast(RegressionTask, state.task), target_range=None))
    if np.isscalar(y) and not isinstance(y, str):
        features = state.convert_input(X)
        values = state.task.encode_target(np.full((count_rows(features), state.task.output_count), y))
    else:
        features, values = state.convert_labelled_input(X, y)
    return features, values.reshape(len(values), state.task.output_count)


def _query_distributions(
    state: FittedRegressor,
    X: Features,
    query: Callable[[PredictiveDistributions, Batch[EnsembleOutputs], int], np.ndarray],
    result_shape: tuple[int, ...] = (),
) -> np.ndarray:
    calibration, task = state.calibration, cast(RegressionTask, state.task)
    if not isinstance(calibration, SplitCalibration) or calibration.residuals is None:
        raise ValueError(
            "Predictive distributions need one model with unweighted residuals. Use method='inductive', without "
            "likelihood_ratio or decay."
        )
    results = np.empty((count_rows(X), task.target_count, *result_shape))
    if len(results):
        metadata = extract_metadata(state.config, X, with_times=False)

        def query_batch(batch: Batch[EnsembleOutputs]) -> dict[str, np.ndarray]:
            predictions, batch_metadata = task.split_targets(batch.predictions), metadata.take_rows(batch.rows)
            for target, distributions in enumerate(calibration.predict_distributions(predictions, batch_metadata)):
                results[batch.rows, target] = query(distributions, batch, target)
            return {}

        state.map_batches(X, query_batch)
    return results if task.target_count > 1 else results[:, 0]
