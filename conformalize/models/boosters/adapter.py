"""`BoosterAdapter`, which gives every booster library one input contract."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from conformalize.data.containers import as_array, as_polars, get_column_names, is_frame, to_indexable
from conformalize.data.labels import as_labels, encode_labels
from conformalize.data.persistence import storable
from conformalize.data.types import Estimator, Features, FeaturesLike, FitParams, TargetLike
from conformalize.models.boosters.backend import BoosterBackend, FitRequest
from conformalize.models.boosters.encoder import FeatureEncoder
from conformalize.models.boosters.registry import find_backend, get_backend
from conformalize.models.boosters.validation import LabeledRows, pop_validation_sets, select_holdout
from conformalize.models.cloning import clone_model, replace_parts


@storable("booster_adapter", "booster feature_names_in_ classes_", template="_template", encoder="_encoder")
class BoosterAdapter:
    """A LightGBM, XGBoost, CatBoost or histogram booster that accepts any frame and any class labels.

    The booster receives only numbers, because some dtypes abort the process inside these libraries. Categories are
    fixed at `fit`, and an unseen category is a missing value. Early stopping needs no validation set. The adapter has
    the booster's parameters and attributes. `conformal_model` inserts adapters into its own copies of a model.

    Parameters
    ----------
    booster : estimator
        The booster with the scikit-learn interface. `fit` trains a copy of it.

    Attributes
    ----------
    booster : estimator
        After `fit`, the fitted copy. Its input is the result of `encode_features`.

    Examples
    --------
    >>> import polars as pl
    >>> from lightgbm import LGBMRegressor
    >>> X = pl.DataFrame({"city": ["Oslo", "Rome"] * 50})
    >>> adapter = BoosterAdapter(LGBMRegressor(min_data_per_group=1, verbose=-1)).fit(X, [0.0, 10.0] * 50)
    >>> adapter.predict(pl.DataFrame({"city": ["Rome"]})).round()
    array([10.])
    """

    _encoder: FeatureEncoder | None  # set by `fit`; None unless X was a frame
    _groups: np.ndarray | None = None  # set by `use_holdout_groups`

    def __init__(self, booster: Estimator) -> None:
        get_backend(booster)
        self.booster = booster
        self._template = booster  # keeps the user's parameters, which `fit` translates on the copy

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "booster":
            raise AttributeError(name)
        return getattr(self.booster, name)

    def __repr__(self) -> str:
        return repr(self._template)

    def __sklearn_clone__(self) -> BoosterAdapter:
        adapter = BoosterAdapter(clone_model(self._template))
        adapter._groups = self._groups
        return adapter

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.booster)

    def __sklearn_is_fitted__(self) -> bool:
        return "_encoder" in vars(self)

    def get_metadata_routing(self) -> MetadataRequest:
        """Return the booster's metadata requests."""
        return get_routing_for_object(self._template)

    def get_params(self, deep: bool = True) -> FitParams:
        """Return the booster's parameters as the user set them."""
        return self._template.get_params(deep=deep)

    def set_params(self, **params: Any) -> Self:
        """Set parameters of the booster."""
        if self.booster is not self._template:
            self.booster.set_params(**params)
        self._template.set_params(**params)
        return self

    def fit(self, X: FeaturesLike, y: TargetLike, sample_weight: TargetLike | None = None, **params: Any) -> Self:
        """Fit a copy of the booster.

        Parameters
        ----------
        X : frame, array or sparse matrix
        y : array-like
        sample_weight : array-like, optional
        **params
            The booster's own fit arguments. Validation sets are encoded like X. If early stopping is set and no
            validation set is passed, a tenth of the rows is held out, with its weights.

        Returns
        -------
        self
        """
        booster = clone_model(self._template)
        backend = get_backend(booster)
        _reject_unsupported_params(backend, booster.get_params() | params)
        backend.validate_settings(params)

        X = to_indexable(X)
        encoder = None
        if is_frame(X):
            columns, X = get_column_names(X), as_polars(X)
            categorical = backend.find_categorical_columns(params, X)
            encoder = FeatureEncoder.fit(columns, X, categorical, backend.find_free_text_columns(params, X))
        weights = None if sample_weight is None else as_array(sample_weight)
        training = LabeledRows(_encode_features(backend, encoder, X), as_array(y), weights)
        validation = [
            replace(rows, X=_encode_features(backend, encoder, rows.X)) for rows in pop_validation_sets(params)
        ]
        request = self._build_request(backend, FitRequest(training, validation, False, params, encoder, None))
        backend.fit(request)

        for name in ("feature_names_in_", "classes_", "_groups"):  # of an earlier fit, or only needed during this one
            vars(self).pop(name, None)
        self.booster, self._encoder = booster, encoder
        if encoder is not None:
            self.feature_names_in_ = np.array(encoder.names, dtype=object)
        if request.classes is not None:
            self.classes_ = request.classes
        return self

    def encode_features(self, X: FeaturesLike) -> Features:
        """Convert X to the input of `booster`, for tools that call the booster directly.

        Parameters
        ----------
        X : frame, array or sparse matrix

        Returns
        -------
        array or polars.DataFrame
            The columns in the order of `feature_names_in_`, with an integer code for each category.

        Examples
        --------
        >>> import polars as pl
        >>> from xgboost import XGBRegressor
        >>> adapter = BoosterAdapter(XGBRegressor()).fit(pl.DataFrame({"city": ["Oslo", "Rome"]}), [0.0, 10.0])
        >>> adapter.encode_features(pl.DataFrame({"city": ["Rome", "Lima"]})).tolist()
        [[1.0], [nan]]
        """
        backend, features = self._prepare_prediction(X)
        return backend.attach_feature_names(features)

    def predict(self, X: FeaturesLike, **params: Any) -> np.ndarray:
        """Return the booster's predictions. `params` are the arguments of its own `predict`."""
        backend, features = self._prepare_prediction(X)
        predictions = backend.predict(features, params)
        has_label_codes = "classes_" in vars(self) and predictions.ndim == 1 and predictions.dtype.kind in "iu"
        return self.classes_[predictions] if has_label_codes else predictions

    @available_if(lambda self: hasattr(self.booster, "predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: FeaturesLike, **params: Any) -> np.ndarray:
        """Return the booster's class probabilities, in the order of `classes_`."""
        backend, features = self._prepare_prediction(X)
        return backend.predict_proba(features, params)

    @available_if(lambda self: hasattr(self.booster, "decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, X: FeaturesLike, **params: Any) -> np.ndarray:
        """Return the booster's raw scores."""
        return np.asarray(self.__getattr__("decision_function")(self.encode_features(X), **params))

    def predict_contributions(self, X: FeaturesLike) -> np.ndarray:
        """Compute SHAP values with the booster's own implementation.

        Parameters
        ----------
        X : frame, array or sparse matrix

        Returns
        -------
        ndarray of shape (rows, features + 1), or (rows, outputs, features + 1) for several classes or targets
            One value for each feature, then the expected value. They sum to the raw score, which is the prediction
            unless the objective has a link function.

        Examples
        --------
        >>> from lightgbm import LGBMRegressor
        >>> adapter = BoosterAdapter(LGBMRegressor(verbose=-1)).fit([[0], [1]] * 50, [0.0, 10.0] * 50)
        >>> adapter.predict_contributions([[0], [1]]).round().tolist()
        [[-5.0, 5.0], [5.0, 5.0]]
        """
        backend, features = self._prepare_prediction(X)
        return backend.predict_contributions(features)

    def score(self, X: FeaturesLike, y: TargetLike, sample_weight: TargetLike | None = None) -> float:
        """Return the booster's default score: R² for a regressor, and accuracy for a classifier."""
        target = encode_labels(y, self.classes_) if "classes_" in vars(self) else as_array(y)
        params = {} if sample_weight is None else {"sample_weight": sample_weight}
        return float(self.__getattr__("score")(self.encode_features(X), target, **params))

    def _prepare_prediction(self, X: FeaturesLike) -> tuple[BoosterBackend, Features]:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        backend = get_backend(self.booster)
        return backend, _encode_features(backend, self._encoder, to_indexable(X))

    def _build_request(self, backend: BoosterBackend, request: FitRequest) -> FitRequest:
        """Add a holdout if early stopping has no validation set, and encode the labels if the backend requires it."""
        training, has_labels = request.training, is_classifier(self._template)
        for rows in request.validation:
            _require_matching_targets(training, rows)
        if not request.validation:
            groups = self._groups
            if groups is not None and len(groups) != len(training.y):  # a search or an ensemble passed a subset
                groups = None
            if fraction := backend.get_holdout_fraction(request.params, len(training.y), groups is not None):
                is_held_out = select_holdout(training, fraction, groups, has_labels)
                kept, holdout = (training.take_rows(np.flatnonzero(mask)) for mask in (~is_held_out, is_held_out))
                request = replace(request, training=kept, validation=[holdout], is_holdout=True)
        requires_codes = backend.requires_label_codes(bool(request.validation))
        if not has_labels or not (requires_codes or request.validation):
            return request

        classes = np.sort(as_labels(training.y).unique().to_numpy())
        # A rare class may be absent from a training fold, and no library can evaluate its rows.
        validation = [
            rows.take_rows(np.flatnonzero(encode_labels(rows.y, classes) >= 0)) for rows in request.validation
        ]
        if not all(len(rows.y) for rows in validation):
            raise ValueError(f"A validation set has no label among the training classes {classes[:10].tolist()}.")
        if not requires_codes:
            return replace(request, validation=validation)
        training, *validation = (
            replace(rows, y=encode_labels(rows.y, classes)) for rows in (request.training, *validation)
        )
        return replace(request, training=training, validation=validation, classes=classes)


def adapt_boosters(model: Estimator) -> Estimator:
    """A shallow copy of `model` with every booster in it, at any depth, inside a `BoosterAdapter`."""
    adapted: Estimator = replace_parts(model, lambda part: BoosterAdapter(part) if find_backend(part) else None)
    return adapted


@contextmanager
def use_holdout_groups(model: Estimator, groups: np.ndarray | None) -> Iterator[None]:
    """In this context, the adapters in `model` and their clones hold out whole `groups` for early stopping.

    An attribute carries the groups, because a meta-estimator would not route a fit argument.
    """
    adapters: list[BoosterAdapter] = []
    if groups is not None:
        replace_parts(model, lambda part: adapters.append(part) if isinstance(part, BoosterAdapter) else None)
    for adapter in adapters:
        adapter._groups = groups
    try:
        yield
    finally:
        for adapter in adapters:
            vars(adapter).pop("_groups", None)


def _reject_unsupported_params(backend: BoosterBackend, params: FitParams) -> None:
    for name, reason in backend.unsupported_params.items():
        value = params.get(name)
        if value is not None and value is not False:
            raise ValueError(f"{name} is not supported: {reason}.")


def _encode_features(backend: BoosterBackend, encoder: FeatureEncoder | None, X: Features) -> Features:
    if encoder is not None:
        return backend.encode_features(encoder, X)
    return as_polars(X).to_numpy() if is_frame(X) else X


def _require_matching_targets(training: LabeledRows, validation: LabeledRows) -> None:
    expected, actual = (int(np.prod(rows.y.shape[1:])) for rows in (training, validation))
    if actual != expected:
        raise ValueError(
            f"The validation set (eval_set, eval_y or y_val) has {actual} targets, but this booster is fitted on "
            f"{expected} at a time. Omit the validation set: each fit then holds out a tenth of its training rows."
        )
