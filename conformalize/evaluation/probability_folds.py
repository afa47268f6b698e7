"""One Venn-Abers model on one split: each test row's probability, outcome and losses."""

from collections.abc import Mapping
from functools import partial
from typing import cast

import numpy as np
import polars as pl

from conformalize.data.containers import take_rows
from conformalize.data.labels import as_labels, encode_labels
from conformalize.data.splits import Split
from conformalize.data.types import Estimator, Features, FitParams, TargetLike
from conformalize.estimators.classifier import ConformalClassifier
from conformalize.estimators.nesting import conformal_step, transform_step_input
from conformalize.evaluation.fold_result import fit_fold, map_folds, take_features
from conformalize.scores.classification import take_labels


def predict_probability_folds(
    models: Mapping[str, Estimator],
    X: Features,
    y: TargetLike,
    folds: list[Split],
    params: FitParams,
    seed: int,
    n_jobs: int | None,
) -> tuple[str, pl.DataFrame]:
    """The `event` and the `predictions` of a `ProbabilityEvaluation`."""
    labels = as_labels(y).unique().sort()
    positive_label = labels[1:] if len(labels) == 2 else None
    predict_fold = partial(_predict_fold, X=X, y=y, params=params, seed=seed, positive_label=positive_label)
    predictions = map_folds(predict_fold, models, folds, n_jobs)
    return "the prediction is correct" if positive_label is None else f"y is {positive_label.item()!r}", predictions


def _predict_fold(
    model: Estimator,
    split: Split,
    X: Features,
    y: TargetLike,
    params: FitParams,
    seed: int,
    positive_label: pl.Series | None,
) -> pl.DataFrame:
    train, test = split
    fitted = fit_fold(model, X, y, train, params, seed)
    step, y_test = cast(ConformalClassifier, conformal_step(fitted)), take_rows(y, test)
    state, X_test = step.get_state(), transform_step_input(fitted, take_features(model, X, test, train))
    points, regions, _ = state.predict_regions(X_test, None, with_points=True)
    assert points is not None
    # The index -1, of a label that is not a class, selects the added class, whose probability is 0.
    probabilities, lower, upper = np.pad(regions[..., 0], ((0, 0), (0, 1), (0, 0))).transpose(2, 0, 1)
    labels = state.task.encode_target(y_test)
    if positive_label is None:
        event_labels, occurred = points, points == labels
    else:
        event_labels = np.repeat(encode_labels(positive_label, step.classes_), len(test))
        occurred = encode_labels(y_test, positive_label) == 0
    true_probabilities = take_labels(probabilities, labels)
    squared_errors = np.square(probabilities).sum(axis=1) - 2 * true_probabilities + 1
    return pl.DataFrame(
        {
            "row": test,
            "probability": take_labels(probabilities, event_labels),
            "occurred": occurred,
            "log_loss": -np.log(np.maximum(true_probabilities, np.finfo(float).eps)),
            "brier_score": squared_errors if positive_label is None else squared_errors / 2,
            "accuracy": points == labels,
            "interval_width": take_labels(upper, event_labels) - take_labels(lower, event_labels),
        }
    )
