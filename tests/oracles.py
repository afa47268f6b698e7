"""The textbook definitions, by brute force."""

import math
from fractions import Fraction

import numpy as np
from sklearn.base import clone


def compute_conformal_quantile(values, level):
    k = math.ceil((len(values) + 1) * Fraction(str(level)))
    return np.sort(values)[k - 1] if k <= len(values) else np.inf


def predict_out_of_fold(model, X, y, splits, X_test, weights=None):
    """Each row's held_out-out prediction, and the same model's predictions for X_test as (rows, test rows)."""
    out_of_fold, test_predictions = np.empty(len(y)), np.empty((len(y), len(X_test)))
    for train, held_out in splits:
        fitted = clone(model).fit(X[train], y[train], **({} if weights is None else {"sample_weight": weights[train]}))
        out_of_fold[held_out], test_predictions[held_out] = fitted.predict(X[held_out]), fitted.predict(X_test)
    return out_of_fold, test_predictions


def compute_plus_bounds(lower, upper, level):
    """`lower` and `upper` have shape (calibration rows, test rows)."""
    return np.array(
        [
            [-compute_conformal_quantile(-low, level), compute_conformal_quantile(high, level)]
            for low, high in zip(lower.T, upper.T, strict=True)
        ]
    )


def compute_absolute_plus_bounds(out_of_fold, test_predictions, y, level):
    residuals = np.abs(y - out_of_fold)[:, None]
    return compute_plus_bounds(test_predictions - residuals, test_predictions + residuals, level)


def compute_absolute_minmax_bounds(out_of_fold, test_predictions, y, level):
    margin = compute_conformal_quantile(np.abs(y - out_of_fold), level)
    return np.c_[test_predictions.min(axis=0) - margin, test_predictions.max(axis=0) + margin]


def compute_class_scores(name, probabilities, variates, penalty=0.01, k_reg=1, weight=0.2):
    scores = np.empty(probabilities.shape)
    for i, (row, variate) in enumerate(zip(probabilities, variates, strict=True)):
        order = sorted(range(len(row)), key=lambda j, row=row: -row[j])
        for rank, label in enumerate(order, start=1):
            aps = row[order[: rank - 1]].sum() + variate * row[label]
            scores[i, label] = {
                "lac": 1 - row[label],
                "margin": np.delete(row, label).max() - row[label],
                "aps": aps,
                "raps": aps + penalty * max(rank - k_reg, 0),
                "saps": variate * row.max() if rank == 1 else row.max() + (rank - 2 + variate) * weight,
                "top_k": rank - 1 + variate,
            }[name]
    return scores
