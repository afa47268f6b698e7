"""The public methods that the regressor and the classifier share, and the scikit-learn contract."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping
from sklearn.utils.metaestimators import available_if

from conformalize.data.containers import (
    get_column_names,
    is_frame,
    map_lazy_batches,
    match_container,
    select_columns,
    split_target,
)
from conformalize.data.errors import make_missing_extra_error
from conformalize.data.parameters import validate_integer
from conformalize.data.ranks import Coverage
from conformalize.data.tensors import is_data_loader
from conformalize.data.types import ColumnKey, ColumnLike, Estimator, FeaturesLike, Frame, TargetLike
from conformalize.estimators.calibration import calibrate_on_new_rows
from conformalize.estimators.config import FitConfig, parse_config
from conformalize.estimators.fitted import FittedModel
from conformalize.estimators.fitting import Fitter
from conformalize.estimators.methods import TaskName, find_method
from conformalize.estimators.routing import route_fit_params
from conformalize.estimators.task import Task
from conformalize.models.cloning import clone_model
from conformalize.models.inspection import has_tags, is_frozen, is_pairwise, iter_layers, unwrap_frozen
from conformalize.scores.base import NonconformityScore


def _require_online(estimator: ConformalEstimator) -> bool:
    state = vars(estimator).get("state_")
    name = estimator.method if state is None else state.config.method_name
    method = find_method(name)
    if method is None or not method.is_online:
        raise AttributeError(f"method={name!r} does not learn online. Use 'aci', 'pid' or 'enbpi'.")
    return True


def _list_feature_names(X: FeaturesLike, y: TargetLike | None) -> list[ColumnKey]:
    if not (is_frame(X) or isinstance(X, pl.LazyFrame)):
        return []
    return [name for name in get_column_names(X) if not (isinstance(y, str) and name == y)]


class ConformalEstimator[Outputs = Any, Predictions = Any](
    CallbackSupportMixin,  # type: ignore[misc]
    MetaEstimatorMixin,  # type: ignore[misc]
    BaseEstimator,  # type: ignore[misc]
    ABC,
):
    """Holds the parameters and one immutable `FittedModel`, to which it delegates."""

    # The wrapper consumes `groups`. Whether `sample_weight` is requested depends on the wrapped model.
    __metadata_request__fit: ClassVar = {"groups": True, "sample_weight": UNUSED}

    task_name: ClassVar[TaskName]
    estimator: Estimator
    method: str
    n_jobs: int | None
    verbose: int
    state_: FittedModel[Outputs, Predictions]

    @abstractmethod
    def _fit_task(self, config: FitConfig, y: TargetLike) -> tuple[Task[Outputs, Predictions], np.ndarray]: ...

    @with_callbacks  # type: ignore[untyped-decorator]
    def fit(
        self, X: FeaturesLike, y: TargetLike | None = None, sample_weight: ColumnLike | None = None, **fit_params: Any
    ) -> Self:
        """Fit clones of the model, and calibrate on rows that they were not trained on.

        Parameters
        ----------
        X : array, sparse matrix, list, or pandas or polars frame
        y : array-like, or the name of a column of X
            None if X is a DataLoader with batches of `(X, y)`.
        sample_weight : array-like, optional
            Weights the model's fit. It does not weight the calibration; `likelihood_ratio` does.
        **fit_params
            `groups`, to keep each group on one side of every split, and the model's own arguments. Those with a value
            for each row are sliced.

        Returns
        -------
        self
        """
        config = parse_config(self.get_params(deep=False), self.task_name, _list_feature_names(X, y))
        if y is None and is_data_loader(X):
            X, y = split_target(X, y)
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if sample_weight is not None:
            fit_params["sample_weight"] = sample_weight
        fitter = Fitter(
            estimator=self.estimator,
            config=config,
            fit_task=self._fit_task,
            params=route_fit_params(self, self.estimator, fit_params),
            groups=fit_params.get("groups"),
            n_jobs=self.n_jobs,
            report_progress=self._report_progress,
        )
        self.state_ = fitter.fit(X, y)
        return self

    def calibrate(self, X: FeaturesLike, y: TargetLike | None = None, groups: ColumnLike | None = None) -> Self:
        """Replace the calibration scores with those of new rows, and keep the fitted model.

        Parameters
        ----------
        X : rows that the model was not trained on
            A LazyFrame is streamed.
        y : array-like, or the name of a column of X
        groups : array-like, optional
            The group of each row, for the guarantee.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the method has more than one split, or if the rows trained the model in `fit`.
        """
        state = self._get_single_split_state()
        if y is None:
            X, y = split_target(X, y)
        self.state_ = calibrate_on_new_rows(state, *state.score_rows(X, y), groups)
        return self

    def calibration_scores(self, X: FeaturesLike, y: TargetLike) -> pl.DataFrame:
        """The first half of `calibrate`, to run where the rows are stored.

        Parameters
        ----------
        X, y : as for `calibrate`

        Returns
        -------
        polars.DataFrame
            A few numbers for each row, for `calibrate_on_scores`. The columns may change between versions.
        """
        return self._get_single_split_state().build_score_frame(X, y)

    def calibrate_on_scores(self, scores: pl.DataFrame, groups: ColumnLike | None = None) -> Self:
        """The second half of `calibrate`.

        Parameters
        ----------
        scores : polars.DataFrame
            The concatenated results of `calibration_scores`.
        groups : as for `calibrate`

        Returns
        -------
        self
        """
        state = self._get_single_split_state()
        self.state_ = calibrate_on_new_rows(state, *state.parse_score_frame(scores), groups)
        return self

    def predict_frame(self, X: FeaturesLike, coverage: Coverage = None) -> Frame | pl.LazyFrame:
        """Predictions with their bounds or sets, as named columns.

        Parameters
        ----------
        X : rows in any container that `fit` takes
        coverage : float or list of floats, optional
            By default the level given at `fit`.

        Returns
        -------
        frame
            `prediction, lower, upper`, or `prediction, prediction_set, set_size`. With a list of levels the columns
            are `lower_80, upper_80, lower_97_5` and so on. pandas gives pandas with its index, a LazyFrame gives a
            LazyFrame, and anything else gives a polars frame.
        """
        state = self.get_state()
        if isinstance(X, pl.LazyFrame):
            selected = X if state.schema.names is None else select_columns(X, state.schema.names)
            return map_lazy_batches(selected, lambda batch: state.predict_frame(batch, coverage))
        return match_container(X, state.predict_frame(X, coverage))

    @available_if(_require_online)  # type: ignore[untyped-decorator]
    def update(self, X: FeaturesLike, y: TargetLike) -> Self:
        """Adapt the thresholds to the labels of the next rows, in time order. The model is not refitted.

        Each label is compared with the bounds that its row was served. By default those are the bounds that the model
        gives just before this call, so pass the rows that were predicted together. `horizon` describes other delays.

        Parameters
        ----------
        X : rows in any container that `fit` takes
        y : array-like, or the name of a column of X

        Returns
        -------
        self

        Examples
        --------
        >>> import numpy as np
        >>> from conformalize import conformal_model, from_function
        >>> X, y = np.zeros((200, 1)), np.arange(200.0) % 10
        >>> model = conformal_model(from_function(lambda X: X[:, 0]), method="aci").fit(X, y)
        >>> model.predict_interval(X[:1])
        array([[0., 9.]])
        >>> bool(model.update(X, 2 * y).predict_interval(X[:1])[0, 1] >= 18)
        True
        """
        self.state_ = self.get_state().update(X, y)
        return self

    @available_if(_require_online)  # type: ignore[untyped-decorator]
    def backtest(self, X: FeaturesLike, y: TargetLike, batch_size: int = 1) -> Frame:
        """Predict each row as before its label was known, without changing the model.

        Parameters
        ----------
        X : rows that follow those seen so far, in time order
        y : array-like, or the name of a column of X
        batch_size : int, default 1
            The result is that of a loop of `predict_frame` and `update` over batches of this many rows. With an
            integer `horizon`, each row is predicted that many rows of its series ahead instead.

        Returns
        -------
        frame
            The columns of `predict_frame`.

        Examples
        --------
        >>> import numpy as np
        >>> from conformalize import conformal_model, emp_coverage, from_function
        >>> X, y = np.zeros((5000, 1)), np.random.default_rng(0).normal(size=5000).cumsum()
        >>> model = conformal_model(from_function(lambda X: X[:, 0]), method="pid").fit(X[:500], y[:500])
        >>> round(emp_coverage(y[500:], model.backtest(X[500:], y[500:])), 2)
        0.9
        """
        return match_container(X, self.get_state().backtest(X, y, validate_integer(batch_size, "batch_size", 1, 2**62)))

    def held_out_errors(self) -> np.ndarray | None:
        """The errors of one out-of-fold model on its held-out rows.

        Returns
        -------
        ndarray or None
            Signed residuals in units of the score's scale, or one less the probability of the true label. None if no
            model has more than one held-out row.
        """
        errors = self.get_state().held_out_errors
        return None if errors is None else errors.copy()

    def observe(self, X: FeaturesLike, y: TargetLike) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate new labelled rows, without changing the model.

        Parameters
        ----------
        X : rows in any container that `fit` takes
        y : array-like, or the name of a column of X

        Returns
        -------
        errors : ndarray
            Exchangeable with `held_out_errors`.
        covered : ndarray of bool
            For several targets, whether all are covered if coverage is joint, and otherwise whether the first is.
        """
        observation = self.get_state().observe(X, y)
        return observation.errors, observation.covered[:, 0]

    def get_state(self) -> FittedModel[Outputs, Predictions]:
        """The fitted state, for the library's own modules. A call reads it once, as another thread may replace it."""
        state: FittedModel[Outputs, Predictions] | None = vars(self).get("state_")
        if state is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return state if state.n_jobs == self.n_jobs else replace(state, n_jobs=self.n_jobs)

    @property
    def guarantee_(self) -> str:
        return self.get_state().calibration.describe_guarantee()

    @property
    def n_calibration_(self) -> int:
        return self.get_state().calibration.summary.row_count

    @property
    def coverage_(self) -> float | dict[Hashable, float]:
        config = self.get_state().config
        if config.constraints is not None:
            raise AttributeError(f"coverage_ is not defined for method={config.method_name!r}.")
        return config.coverage if config.class_coverage is None else dict(config.class_coverage)

    @property
    def method_(self) -> str:
        return self.get_state().config.method_name

    @property
    def nonconformity_(self) -> NonconformityScore[Outputs]:
        return self.get_state().task.score

    @property
    def n_features_in_(self) -> int:
        return self.get_state().schema.get_feature_count()

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.get_state().schema.get_feature_names()

    @property
    def estimators_(self) -> list[Estimator]:
        return [predictor.model for predictor in self.get_state().ensemble.predictors]

    @property
    def estimator_(self) -> Estimator:
        first, *others = self.estimators_
        if others:
            raise AttributeError(f"method={self.method_!r} keeps several models. They are in estimators_.")
        return first

    @property
    def choices_(self) -> pl.DataFrame:
        rows = []
        for fold, predictor in enumerate(self.get_state().ensemble.predictors):
            if not hasattr(predictor, "describe_choices"):
                raise AttributeError("choices_ is for method='auto'.")
            rows += [{"fold": fold, **row} for row in predictor.describe_choices()]
        return pl.DataFrame(rows)

    def _get_single_split_state(self) -> FittedModel[Outputs, Predictions]:
        state = self.get_state()
        if not state.config.method.resampler.is_single_split:
            raise ValueError(
                f"method={state.config.method_name!r} calibrates while it fits. Fit it again, or calibrate a frozen "
                "model: conformal_model(FrozenEstimator(model)).fit(X, y)."
            )
        return state

    def _report_progress[Item](self, fits: Iterator[Item], count: int) -> Iterator[Item]:
        """Report each fit to scikit-learn's callbacks, and with `verbose` to a progress bar."""
        if self.verbose:
            try:
                from rich.progress import track
            except ImportError:
                raise make_missing_extra_error("rich", "progress") from None
            fits = iter(track(fits, f"{self.method} fits", total=count))
        context = self._init_callback_context(max_subtasks=count)
        context.call_on_fit_task_begin(estimator=self)
        for _ in range(count):
            subtask = context.subcontext(task_name="held-out-fit").call_on_fit_task_begin(estimator=self)
            yield next(fits)
            subtask.call_on_fit_task_end(estimator=self)
        yield from fits  # closes the progress bar and the workers
        context.call_on_fit_task_end(estimator=self)

    def __sklearn_is_fitted__(self) -> bool:
        return "state_" in vars(self)

    def __sklearn_clone__(self) -> Self:
        template = copy.copy(self)
        vars(template)["estimator"] = None
        cloned: Self = BaseEstimator.__sklearn_clone__(template)
        cloned.estimator = clone_model(self.estimator)  # `clone` fails on some models
        return cloned

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if has_tags(self.estimator):
            tags.input_tags = copy.copy(get_tags(unwrap_frozen(self.estimator)).input_tags)
            tags.input_tags.pairwise = is_pairwise(self.estimator)
        return tags

    def get_metadata_routing(self) -> MetadataRouter:
        """Route the arguments of `fit` to the wrapped model."""
        router = MetadataRouter(owner=self).add_self_request(self)
        if not any(map(is_frozen, iter_layers(self.estimator))):
            router.add(estimator=self.estimator, method_mapping=MethodMapping().add(caller="fit", callee="fit"))
        return router
