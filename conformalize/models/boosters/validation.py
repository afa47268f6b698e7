"""Validation rows for early stopping: those that the user passes, or a holdout from the training rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from conformalize.data.containers import as_array, count_rows, take_rows, to_indexable
from conformalize.data.types import Features, FitParams
from conformalize.models.fit_params import VALIDATION_PARAMS, iter_validation_sets, validate_weights

HOLDOUT_FRACTION = 0.1
_WEIGHT_PARAMS = ("eval_sample_weight", "sample_weight_eval_set", "sample_weight_val")


class SupportsFit(Protocol):
    @property
    def fit(self) -> Callable[..., object]: ...


@dataclass(frozen=True)
class LabeledRows:
    X: Features
    y: np.ndarray
    weights: np.ndarray | None

    def take_rows(self, rows: np.ndarray) -> Self:
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, X=take_rows(self.X, rows), y=self.y[rows], weights=weights)

    def fit_model(self, model: SupportsFit, params: FitParams) -> None:
        """Call `model.fit`. `sample_weight` is passed only if it is set, because a subclass may not accept it."""
        if self.weights is not None:
            params = params | {"sample_weight": self.weights}
        model.fit(self.X, self.y, **params)


def pop_validation_sets(params: FitParams) -> list[LabeledRows]:
    """Remove the validation sets and their weights from `params`, under the names of any library."""
    pairs = [(to_indexable(X), as_array(y)) for _, X, y in iter_validation_sets(params)]
    for name in VALIDATION_PARAMS:
        params.pop(name, None)
    weights: list[np.ndarray | None] = [None] * len(pairs)
    for name in _WEIGHT_PARAMS:
        entries = params.pop(name, None)
        if entries is None:
            continue
        if name == "sample_weight_val":
            entries = [entries]
        for index, entry in entries.items() if isinstance(entries, dict) else enumerate(entries):
            if index >= len(pairs):
                raise ValueError(
                    f"{name} has weights for validation set {index}, but the number of validation sets is "
                    f"{len(pairs)}. Without a validation set, early stopping uses sample_weight."
                )
            if entry is not None:
                weights[index] = validate_weights(name, entry, count_rows(pairs[index][0]))
    return [LabeledRows(X, y, set_weights) for (X, y), set_weights in zip(pairs, weights, strict=True)]


def select_holdout(rows: LabeledRows, fraction: float, groups: np.ndarray | None, is_classifier: bool) -> np.ndarray:
    """A mask of about `fraction` of the rows, in whole groups. Every class keeps a row outside it."""
    row_count = len(rows.y)
    codes = np.arange(row_count) if groups is None else np.unique(groups, return_inverse=True)[1]
    group_order = np.random.default_rng(0).permutation(codes.max() + 1)
    order = group_order if groups is None else np.argsort(np.argsort(group_order)[codes], kind="stable")
    is_reserved = np.zeros(len(group_order), bool)  # groups that stay in the training rows
    is_reserved[group_order[-1] if groups is None else np.bincount(codes).argmax()] = True
    if is_classifier:
        first_of_each_class = order[np.unique(rows.y[order], return_index=True)[1]]
        is_reserved[codes[first_of_each_class]] = True
    candidates = order[~is_reserved[codes[order]]]
    if rows.weights is not None:  # the validation loss is undefined if all weights are 0
        candidates = candidates[rows.weights[candidates] > 0]
    if len(candidates):
        return np.isin(codes, codes[candidates[: max(round(row_count * fraction), 1)]])
    if groups is not None:  # every group is needed for training, so only rows can be split
        return select_holdout(rows, fraction, None, is_classifier)
    raise ValueError(
        f"Early stopping needs validation rows, and the {row_count} training rows have none to spare. Pass more rows "
        "or a validation set, or disable early stopping."
    )


def apply_class_weight(
    holdout: LabeledRows, class_weight: str | dict[int | str, float] | None, training_labels: np.ndarray
) -> LabeledRows:
    """The holdout with the weights that `class_weight` gives to training rows of the same classes."""
    if class_weight is None:
        return holdout
    classes = np.unique(training_labels)
    factors = compute_class_weight(class_weight, classes=classes, y=training_labels)[classes.searchsorted(holdout.y)]
    return replace(holdout, weights=factors if holdout.weights is None else factors * holdout.weights)
