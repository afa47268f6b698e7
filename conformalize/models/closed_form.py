"""Out-of-fold models that need no refit: linear models without one row, and the trees of a bagged forest."""

from dataclasses import replace

import numpy as np
from scipy import linalg, sparse
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.utils import check_array

from conformalize.data.splits import validate_split_count
from conformalize.models.ensembles import ForestTrees, LinearLeaveOneOut
from conformalize.models.predictors import PointPredictor, predict_numbers
from conformalize.models.training import TrainingData

_MIN_SLACK = 1e-5  # slack is 1 - leverage; the formula divides by it, so rows with less are refitted


def has_closed_form(training: TrainingData) -> bool:
    if type(training.estimator) not in (LinearRegression, Ridge):
        return False
    params = training.estimator.get_params()
    return (
        not params["positive"]
        and params.get("solver", "auto") in ("auto", "cholesky", "svd")
        and not sparse.issparse(training.X)
        and training.groups is None
        and training.n_targets == 1
        and training.params.keys() <= {"sample_weight"}
    )


def solve_linear_leave_one_out(training: TrainingData) -> tuple[LinearLeaveOneOut, np.ndarray] | None:
    """All n leave-one-out models and their predictions for their own rows, by the Sherman-Morrison formula.

    None if the solver truncated an informative singular value, because refits might then truncate another.
    """
    X = check_array(training.X, dtype=np.float64)
    training = replace(training, X=X)
    model: LinearRegression | Ridge = training.fit_model()
    weights = np.ones(len(X)) if training.weights is None else training.weights
    feature_means = np.average(X, axis=0, weights=weights) * model.fit_intercept
    centered = X - feature_means
    _, singular_values, directions = linalg.svd(centered * np.sqrt(weights)[:, None], full_matrices=False)

    penalty = float(np.ravel(getattr(model, "alpha", 0.0))[0])
    is_informative = singular_values > singular_values[0] * np.finfo(float).eps * max(X.shape)
    min_slack = _MIN_SLACK
    if penalty == 0:
        if getattr(model, "rank_", X.shape[1]) != is_informative.sum():
            return None
        singular_values, directions = singular_values[is_informative], directions[is_informative]
        if len(singular_values):  # without such a row, the solver could truncate the smallest singular value
            min_slack = max(min_slack, (model.tol * singular_values[0] / singular_values[-1]) ** 2)
    regularized_values = np.sqrt(singular_values**2 + penalty)
    projection = directions.T / regularized_values
    intercept_coordinate = model.fit_intercept / np.sqrt(weights.sum())

    coordinates = np.column_stack([np.full(len(X), intercept_coordinate), centered @ projection])
    slack = 1 - weights * np.einsum("ij,ij->i", coordinates, coordinates)
    predictions = predict_numbers(model, X)
    influence = coordinates * (weights * (predictions - training.y) / np.maximum(slack, min_slack))[:, None]
    for row in np.flatnonzero(slack < min_slack):
        refitted: LinearRegression | Ridge = training.take_rows(np.delete(np.arange(len(X)), row)).fit_model()
        change = refitted.coef_ - model.coef_
        shift_at_means = refitted.intercept_ - model.intercept_ + feature_means @ change
        influence[row] = np.r_[shift_at_means * np.sqrt(weights.sum()), directions @ change * regularized_values]

    model_weights = np.column_stack([np.ones(len(X)), influence])
    ensemble = LinearLeaveOneOut(
        [PointPredictor(model)],
        model_weights,
        feature_means=feature_means,
        projection=projection,
        intercept_coordinate=intercept_coordinate,
        mean_weights=model_weights.mean(axis=0),
    )
    return ensemble, predictions + np.einsum("ij,ij->i", coordinates, influence)


def is_bagged_forest(training: TrainingData) -> bool:
    """Whether the model is a forest whose trees are fitted on uniform bootstrap samples of unencoded X."""
    model_class = type(training.estimator)
    if model_class.__name__ not in ("RandomForestRegressor", "ExtraTreesRegressor"):
        return False
    params = training.estimator.get_params()
    # A forest samples in proportion to sample_weight, so rows with large weights would never be out of bag.
    has_equal_weights = training.weights is None or np.ptp(training.weights) == 0
    return (
        model_class.__module__.startswith("sklearn.")
        and params["bootstrap"]
        and params["categorical_features"] is None
        and has_equal_weights
        and training.groups is None
    )


def fit_forest_trees(training: TrainingData) -> tuple[ForestTrees, list[np.ndarray]]:
    """The trees of one forest, and the rows that each sampled."""
    from sklearn.ensemble import RandomForestRegressor

    validate_split_count(training.estimator.get_params()["n_estimators"], len(training))
    forest: RandomForestRegressor = training.fit_model()
    return ForestTrees([PointPredictor(tree) for tree in forest.estimators_]), forest.estimators_samples_
