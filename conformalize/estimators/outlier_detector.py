"""The outlier detector."""

import copy
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, MetaEstimatorMixin, OutlierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping

from conformalize.data.containers import map_lazy_batches, match_container, split_target
from conformalize.data.persistence import storable
from conformalize.data.ranks import Coverage, parse_level
from conformalize.data.types import ColumnLike, Estimator, FeaturesLike, Frame, RandomState, RowFunction, TargetLike
from conformalize.estimators.fitted_detector import FittedDetector, fit_detector
from conformalize.estimators.routing import route_fit_params
from conformalize.models.anomaly_scores import parse_detector
from conformalize.models.cloning import derive_model_seed
from conformalize.models.inspection import has_tags, is_frozen, unwrap_frozen
from conformalize.resampling.resamplers import SplitSettings
from conformalize.resampling.splitters import CrossValidation


@storable(
    "conformal_outlier_detector",
    "estimator coverage cv calibration_size random_state",
    state="state_",
    metadata_request="_metadata_request",
)
class ConformalOutlierDetector(OutlierMixin, MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """An outlier detector with valid p-values, and selection at a false discovery rate.

    An inlier's p-value is at most t with probability at most t, and the Benjamini-Hochberg procedure on these p-values
    controls the false discovery rate (Bates, Candès, Lei, Romano, Sesia 2023).

    Parameters
    ----------
    estimator : estimator with `score_samples`, or function of X
        A fitted estimator goes in as `FrozenEstimator(model)`. A function returns a score that is larger for outliers.
    coverage : float, default 0.9
        The probability with which `predict` accepts an inlier.
    cv : splitter or list with one pair of (train, calibration) rows, optional
    calibration_size : float or int, default 0.25
        The fraction or count of rows that is held out. With a frozen model or a function, all rows calibrate.
    random_state : int, numpy generator or None
        Seeds the split, and a detector that has no seed of its own.

    Attributes
    ----------
    guarantee_ : str
        The error rates that this fitted detector guarantees, and under which assumption.
    n_calibration_ : int
        The number of calibration rows. The smallest p-value is `1 / (n_calibration_ + 1)`.
    coverage_ : float
    offset_ : float
        `predict` flags the rows whose `score_samples` is below it.
    estimator_ : estimator
        The fitted clone of the detector.

    Examples
    --------
    >>> from sklearn.neighbors import LocalOutlierFactor
    >>> inliers = np.random.default_rng(0).normal(size=(400, 2))
    >>> detector = ConformalOutlierDetector(LocalOutlierFactor(), random_state=0).fit(inliers)
    >>> detector.select_outliers([[0.0, 0.0], [9.0, 9.0]], fdr=0.1)
    array([False,  True])
    """

    __metadata_request__fit: ClassVar = {"groups": True}

    state_: FittedDetector

    def __init__(
        self,
        estimator: Estimator | RowFunction,
        *,
        coverage: float = 0.9,
        cv: CrossValidation = None,
        calibration_size: float = 0.25,
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.coverage = coverage
        self.cv = cv
        self.calibration_size = calibration_size
        self.random_state = random_state

    def fit(
        self, X: FeaturesLike, y: TargetLike | None = None, groups: ColumnLike | None = None, **fit_params: Any
    ) -> Self:
        """Fit a clone of the detector, and calibrate on rows that it was not trained on.

        Parameters
        ----------
        X : inliers, as an array, a sparse matrix, a list, or a pandas or polars frame
        y : ignored
            If it names a column of X, the detector does not get that column.
        groups : array-like, optional
            Each group stays on one side of the split.
        **fit_params
            The detector's own arguments. Those with a value for each row are sliced.

        Returns
        -------
        self
        """
        estimator = parse_detector(self.estimator)
        if isinstance(self.cv, Integral):
            raise ValueError(f"cv must give one split, got {self.cv!r}. Use calibration_size to set its size.")
        settings = SplitSettings(
            method_name="inductive",
            cv=self.cv,
            calibration_size=self.calibration_size,
            n_resamples=1,
            is_time_ordered=False,
        )
        self.state_ = fit_detector(
            estimator,
            split_target(X, y)[0] if isinstance(y, str) else X,
            settings=settings,
            coverage=float(parse_level(self.coverage)),
            seed=derive_model_seed(self.random_state),
            groups=groups,
            params=route_fit_params(self, estimator, fit_params),
        )
        return self

    def calibrate(self, X: FeaturesLike, *, groups: ColumnLike | None = None) -> Self:
        """Replace the calibration scores with those of new inliers, and keep the fitted detector.

        Parameters
        ----------
        X : inliers that the detector was not trained on
            Rows that trained it in `fit` raise ValueError.
        groups : array-like, optional
            The group of each row, for the guarantee.

        Returns
        -------
        self
        """
        self.state_ = self.get_state().calibrate(X, groups)
        return self

    def predict_p_values(self, X: FeaturesLike) -> np.ndarray:
        """For each row, the conformal p-value of the hypothesis that it is an inlier.

        Parameters
        ----------
        X : rows in any container that `fit` takes

        Returns
        -------
        ndarray of shape (rows,)
        """
        state = self.get_state()
        return state.calibration.compute_p_values(state.compute_scores(X))

    def predict(self, X: FeaturesLike) -> np.ndarray:
        """-1 for a row whose p-value is at most 1 - coverage, and 1 for the others.

        Parameters
        ----------
        X : rows in any container that `fit` takes

        Returns
        -------
        ndarray of shape (rows,)
        """
        state = self.get_state()
        return state.predict_labels(state.compute_scores(X), state.level)

    def select_outliers(self, X: FeaturesLike, fdr: float = 0.1) -> np.ndarray:
        """Select rows by the Benjamini-Hochberg procedure. A row's result depends on the other rows of X.

        Parameters
        ----------
        X : rows in any container that `fit` takes
        fdr : float, default 0.1
            The limit on the expected fraction of inliers among the selected rows.

        Returns
        -------
        ndarray of bool, of shape (rows,)
            It may select no row.
        """
        state, rate = self.get_state(), parse_level(fdr, "fdr")
        state.calibration.warn_of_few_rows(1 - rate, f"fdr={fdr:g}")
        return state.calibration.select_outliers(state.compute_scores(X), rate)

    def predict_frame(self, X: FeaturesLike, coverage: Coverage = None) -> Frame | pl.LazyFrame:
        """The results of `predict` and `predict_p_values`, as named columns.

        Parameters
        ----------
        X : rows in any container that `fit` takes
        coverage : float or list of floats, optional
            By default the level given at `fit`.

        Returns
        -------
        frame
            `prediction, p_value`, or with a list of levels `prediction_90, prediction_99` and so on. pandas gives
            pandas with its index, a LazyFrame gives a LazyFrame, and anything else gives a polars frame.
        """
        state = self.get_state()
        if isinstance(X, pl.LazyFrame):
            return map_lazy_batches(X, lambda batch: state.predict_frame(batch, coverage))
        return match_container(X, state.predict_frame(X, coverage))

    def score_samples(self, X: FeaturesLike) -> np.ndarray:
        """The detector's own scores, which are smaller for outliers as in scikit-learn.

        Parameters
        ----------
        X : rows in any container that `fit` takes

        Returns
        -------
        ndarray of shape (rows,)
        """
        return -self.get_state().compute_scores(X)

    def decision_function(self, X: FeaturesLike) -> np.ndarray:
        """`score_samples(X) - offset_`, which is negative where `predict` gives -1.

        Parameters
        ----------
        X : rows in any container that `fit` takes

        Returns
        -------
        ndarray of shape (rows,)
        """
        state = self.get_state()
        scores, threshold = state.compute_scores(X), state.calibration.compute_threshold(state.level)
        return np.asarray(np.subtract(threshold, scores, out=np.zeros(len(scores)), where=scores != threshold))

    def get_state(self) -> FittedDetector:
        """The fitted state, for the library's own modules."""
        if "state_" not in vars(self):
            raise NotFittedError("This ConformalOutlierDetector is not fitted yet. Call fit first.")
        return self.state_

    @property
    def guarantee_(self) -> str:
        state = self.get_state()
        return state.calibration.describe_guarantee(state.level)

    @property
    def n_calibration_(self) -> int:
        return self.get_state().calibration.summary.row_count

    @property
    def coverage_(self) -> float:
        return self.get_state().coverage

    @property
    def offset_(self) -> float:
        state = self.get_state()
        return -state.calibration.compute_threshold(state.level)

    @property
    def estimator_(self) -> Estimator:
        return self.get_state().ensemble.predictors[0].model

    @property
    def n_features_in_(self) -> int:
        return self.get_state().schema.get_feature_count()

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.get_state().schema.get_feature_names()

    def __sklearn_is_fitted__(self) -> bool:
        return "state_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if not callable(self.estimator) and has_tags(self.estimator):
            tags.input_tags = copy.copy(get_tags(unwrap_frozen(self.estimator)).input_tags)
        return tags

    def get_metadata_routing(self) -> MetadataRouter:
        """Route the arguments of `fit` to the detector, unless it is not fitted again."""
        router = MetadataRouter(owner=self).add_self_request(self)
        if is_frozen(self.estimator):
            return router
        return router.add(estimator=self.estimator, method_mapping=MethodMapping().add(caller="fit", callee="fit"))
