"""The `constraints` parameter of risk control, and the loss of each row under a constraint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from conformalize.data.persistence import storable
from conformalize.data.ranks import parse_level

# From boolean y_true and y_pred to a loss in [0, 1] for each row.
type LossFunction = Callable[[np.ndarray, np.ndarray], ArrayLike]
type ConstraintsLike = Mapping[str | LossFunction, float]

MAX_CONSTRAINTS = 16
_LOWER_BOUNDED = ("recall", "precision")
_METRICS = (*_LOWER_BOUNDED, "false_positive_rate", "accepted_error")


@storable("risk_constraint", "metric bound")
@dataclass(frozen=True)
class Constraint:
    """A bound on a metric. Its *risk* is a mean loss: the metric, or one less the metric if that has a lower bound."""

    metric: str | LossFunction
    bound: float

    @property
    def name(self) -> str:
        return self.metric if isinstance(self.metric, str) else getattr(self.metric, "__name__", "loss")

    @property
    def is_lower_bound(self) -> bool:
        return self.metric in _LOWER_BOUNDED

    @property
    def level(self) -> Fraction:
        """One less the largest accepted risk."""
        return parse_level(self.bound) if self.is_lower_bound else 1 - parse_level(self.bound)

    @property
    def max_risk(self) -> float:
        return float(1 - self.level)

    def describe_bound(self) -> str:
        subject = self.name if isinstance(self.metric, str) else f"the mean of {self.name}"
        return f"{subject} is at {'least' if self.is_lower_bound else 'most'} {self.bound:.10g}"

    def compute_losses(self, is_relevant: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
        """The loss of each row, or NaN for a row that the metric does not count, such as a negative for recall.

        Both masks are `(rows,)`, or `(rows, labels)` for a multi-label target.
        """
        if callable(self.metric):
            return self._call_loss_function(self.metric, is_relevant, is_selected)
        is_counted, is_error = self._find_counted(is_relevant, is_selected), is_relevant != is_selected
        label_axes = tuple(range(1, is_counted.ndim))
        counts, errors = is_counted.sum(axis=label_axes), (is_counted & is_error).sum(axis=label_axes)
        return np.asarray(np.divide(errors, counts, out=np.full(len(counts), np.nan), where=counts > 0))

    def count_rows(self, is_relevant: np.ndarray, is_selected: np.ndarray) -> int:
        """The number of rows whose loss is not NaN."""
        if callable(self.metric):
            return len(is_relevant)
        is_counted = self._find_counted(is_relevant, is_selected)
        return int(np.count_nonzero(is_counted if is_counted.ndim == 1 else is_counted.any(axis=1)))

    def _find_counted(self, is_relevant: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
        """The denominator of the metric."""
        if self.metric == "recall":
            return is_relevant
        return ~is_relevant if self.metric == "false_positive_rate" else is_selected

    def _call_loss_function(
        self, function: LossFunction, is_relevant: np.ndarray, is_selected: np.ndarray
    ) -> np.ndarray:
        losses = np.asarray(function(is_relevant.copy(), is_selected.copy()), dtype=np.float64)
        if losses.shape != (len(is_relevant),):
            raise ValueError(
                f"The function {self.name} in constraints must return one loss for each of {len(is_relevant)} rows, "
                f"got shape {losses.shape}."
            )
        if not (is_valid := (losses >= 0) & (losses <= 1)).all():
            raise ValueError(
                f"The function {self.name} in constraints must return losses from 0 to 1, got "
                f"{losses[is_valid.argmin()]}. Divide the loss and its bound by the largest possible loss."
            )
        return losses


def parse_constraints(value: object) -> list[Constraint] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping) or not 1 <= len(value) <= MAX_CONSTRAINTS:
        raise ValueError(
            f"constraints must be a dict with 1 to {MAX_CONSTRAINTS} keys, such as {{'recall': 0.95}}, got {value!r}."
        )
    constraints = []
    for metric, bound in value.items():
        if not callable(metric) and metric not in _METRICS:
            raise ValueError(
                f"A key of constraints must be one of {', '.join(_METRICS)}, or a loss function, got {metric!r}."
            )
        name = getattr(metric, "__name__", metric)
        constraints.append(Constraint(metric, float(parse_level(bound, f"constraints[{name!r}]"))))
    if "accepted_error" in value and len(value) > 1:
        raise ValueError(
            "accepted_error sets a threshold on the probability of the predicted class, so it must be the only entry "
            f"of constraints, got {[constraint.name for constraint in constraints]}."
        )
    return constraints
