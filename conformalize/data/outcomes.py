"""Parse intervals or sets in any output format, and compare them with the true values row by row."""

import re
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from conformalize.data.containers import (
    as_array,
    as_polars,
    as_series,
    get_column_names,
    is_frame,
    is_records,
    select_columns,
    to_indexable,
)
from conformalize.data.dtypes import drop_name
from conformalize.data.labels import as_labels, encode_labels, validate_labels
from conformalize.data.parameters import validate_choice
from conformalize.data.ranks import Coverage, format_level_suffix, parse_levels
from conformalize.data.targets import as_targets
from conformalize.data.types import Features, FeaturesLike, Frame, TargetLike

# The result of `predict_interval`, `predict_set` or `predict_frame`, in any container.
type PredictionLike = TargetLike

_LEVEL_PATTERN = r"(?:_(\d+(?:_\d+)?))?"
_LOWER_COLUMN = re.compile(rf"(?:(.*)_)?lower{_LEVEL_PATTERN}", re.DOTALL)
_SET_COLUMN = re.compile(rf"prediction_set{_LEVEL_PATTERN}")


@dataclass(frozen=True)
class Outcomes:
    """Per-row results. Each array has shape `(rows, targets, levels)`; those that need `y_true` are None without it."""

    sizes: np.ndarray  # interval widths or set sizes
    are_sets: bool
    has_level_axis: bool
    levels: list[float] | None = None
    covered: np.ndarray | None = None
    distances: np.ndarray | None = None  # from the true value to its interval
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    y: np.ndarray | None = None
    points: np.ndarray | None = None  # the point predictions of a frame
    side: str = "both"

    @property
    def size_metric_name(self) -> str:
        return "mean_set_size" if self.are_sets else "mean_width"

    def get_coverage_mask(self) -> np.ndarray:
        if self.covered is None:
            raise ValueError("y_true is required to compute coverage, got None.")
        return self.covered

    def compute_interval_scores(self) -> np.ndarray:
        if self.distances is None:
            raise TypeError("interval_score requires intervals and y_true. For sets, use mean_set_size.")
        if self.levels is None:
            raise ValueError("interval_score requires the nominal level of the intervals, for example coverage=0.9.")
        miss_rates = 1 - np.array(self.levels)
        if self.side == "both":
            return np.asarray(self.sizes + 2 / miss_rates * self.distances)
        assert self.y is not None
        margins = self.compute_margins(self.y)  # the pinball loss, divided by the miss rate
        return np.where(margins >= 0, margins, -margins * (1 / miss_rates - 1))

    def compute_margins(self, values: np.ndarray) -> np.ndarray:
        """How far the one-sided bound lies beyond `values`."""
        assert self.bounds is not None
        lower, upper = self.bounds
        return np.asarray(upper - values if self.side == "upper" else values - lower)


def compute_outcomes(
    y_true: TargetLike | None,
    prediction: PredictionLike,
    classes: TargetLike | None = None,
    coverage: Coverage = None,
    side: str | None = None,
) -> Outcomes:
    """`coverage` selects levels from a frame whose columns name them, and otherwise states the predicted levels.

    Without `side`, intervals are one-sided if exactly one side is infinite in every row.
    """
    values = to_table(prediction)
    if y_true is not None:
        y_true = to_table(y_true)
    if isinstance(values, pl.Series) and values.dtype == pl.List:
        values = values.to_frame("prediction_set")
    if not len(values):
        raise ValueError("prediction has no rows.")
    if is_frame(values):
        outcomes = _parse_frame(y_true, values, classes, coverage)
    else:
        outcomes = _parse_array(y_true, np.asarray(values), classes)
    outcomes = _apply_side(outcomes, side)
    if coverage is None:
        return outcomes
    levels, is_list = parse_levels(coverage)
    if len(levels) != outcomes.sizes.shape[2]:
        raise ValueError(f"coverage={coverage!r} does not match the {outcomes.sizes.shape[2]} levels in prediction.")
    return replace(outcomes, levels=[float(level) for level in levels], has_level_axis=is_list)


def _apply_side(outcomes: Outcomes, side: str | None) -> Outcomes:
    """The width of a one-sided bound is its distance from the point prediction, if that is known."""
    if outcomes.bounds is None:
        return outcomes
    if side is None:
        side = _infer_side(*outcomes.bounds)
    outcomes = replace(outcomes, side=validate_choice(side, "side", ("both", "upper", "lower")))
    if side == "both" or outcomes.points is None:
        return outcomes
    return replace(outcomes, sizes=np.maximum(outcomes.compute_margins(outcomes.points), 0))


def _infer_side(lower: np.ndarray, upper: np.ndarray) -> str:
    # The first value settles the usual case without a pass over the rows.
    has_no_lower, has_no_upper = (np.isinf(bound.flat[0]) and np.isinf(bound).all() for bound in (lower, upper))
    if has_no_lower == has_no_upper:
        return "both"
    return "upper" if has_no_lower else "lower"


def to_table(values: FeaturesLike) -> Features:
    """Like `to_indexable`, but records also become a frame, so that all named columns are selected in one way."""
    rows = to_indexable(values)
    return as_polars(rows) if is_records(rows) else rows


def validate_row_count(row_count: int, prediction_count: int, name: str = "y_true") -> None:
    if row_count != prediction_count:
        raise ValueError(f"{name} has {row_count} rows, but there are {prediction_count} predictions.")


def as_single_column(values: TargetLike, name: str) -> pl.Series:
    """One value per row, from any container, without a name. NaN becomes null."""
    rows = to_table(values)
    if is_frame(rows) or getattr(rows, "ndim", 1) != 1:
        frame = as_polars(rows)
        if frame.width != 1:
            raise ValueError(f"{name} must be one column, got {frame.width}.")
        rows = frame.to_series()
    column = drop_name(as_series(rows))
    return column.fill_nan(None) if column.dtype.is_float() else column


def _parse_array(y_true: TargetLike | None, array: np.ndarray, classes: TargetLike | None) -> Outcomes:
    if array.dtype == bool or classes is not None:
        return _parse_set_mask(y_true, array, classes)
    y = None if y_true is None else as_targets(y_true)
    bounds = array if _has_target_axis(array, y) else array[:, None]
    if bounds.ndim not in (3, 4) or bounds.shape[2] != 2 or bounds.dtype.kind not in "iuf":
        raise ValueError(
            f"prediction must be the result of predict_interval, predict_set or predict_frame, got {array.dtype} "
            f"values of shape {array.shape}."
        )
    has_level_axis = bounds.ndim == 4
    bounds = bounds.astype(np.float64, copy=False).reshape(*bounds.shape[:3], -1)
    return _compare_bounds(y, bounds[:, :, 0], bounds[:, :, 1], None, has_level_axis)


def _has_target_axis(bounds: np.ndarray, y: np.ndarray | None) -> bool:
    """Three axes are either `(rows, targets, 2)` or `(rows, 2, levels)`."""
    if bounds.ndim != 3:
        return bounds.ndim == 4
    if y is not None:
        return y.ndim == 2
    if bounds.shape[1:] == (2, 2):
        raise ValueError("prediction of shape (rows, 2, 2) can hold two levels or two targets. Pass y_true first.")
    return bool(bounds.shape[1] != 2)


def _parse_set_mask(y_true: TargetLike | None, mask: np.ndarray, classes: TargetLike | None) -> Outcomes:
    if mask.ndim not in (2, 3) or (mask.dtype != bool and not np.isin(mask, (0, 1)).all()):
        raise ValueError(f"prediction must be a boolean (rows, classes) mask, got {mask.dtype} of shape {mask.shape}.")
    sets = mask.astype(bool, copy=False).reshape(*mask.shape[:2], -1)
    outcomes = Outcomes(sets.sum(axis=1)[:, None], are_sets=True, has_level_axis=mask.ndim == 3)
    if y_true is None:
        return outcomes
    if classes is None:
        raise ValueError("A set mask requires the label of each column. Pass classes=model.classes_.")
    class_labels = as_labels(classes)
    if len(class_labels) != sets.shape[1]:
        raise ValueError(f"prediction has {sets.shape[1]} columns, but classes has {len(class_labels)} labels.")
    class_indices = validate_labels(y_true, class_labels, "y_true")
    validate_row_count(len(class_indices), len(sets))
    covered = sets[np.arange(len(sets)), class_indices] & (class_indices >= 0)[:, None]
    return replace(outcomes, covered=covered[:, None])


def _compare_bounds(
    y: np.ndarray | None, lower: np.ndarray, upper: np.ndarray, levels: list[float] | None, has_level_axis: bool
) -> Outcomes:
    is_ordered = lower <= upper
    if not is_ordered.all():
        invalid_rows = np.flatnonzero(~is_ordered.all(axis=(1, 2)))
        raise ValueError(
            f"{len(invalid_rows)} intervals have a NaN or null bound, or lower > upper, first in row {invalid_rows[0]}."
        )
    widths = np.subtract(upper, lower, out=np.zeros(lower.shape), where=upper > lower)
    outcomes = Outcomes(widths, are_sets=False, has_level_axis=has_level_axis, levels=levels, bounds=(lower, upper))
    if y is None:
        return outcomes
    validate_row_count(len(y), len(lower))
    y = y.reshape(len(y), -1, 1)
    if y.shape[1] != lower.shape[1]:
        raise ValueError(f"y_true has {y.shape[1]} columns, but the intervals are for {lower.shape[1]} targets.")
    distances = np.maximum(np.maximum(lower - y, y - upper), 0)
    return replace(outcomes, covered=distances == 0, distances=distances, y=y)


def _parse_frame(y_true: TargetLike | None, frame: Frame, classes: TargetLike | None, coverage: Coverage) -> Outcomes:
    names = [str(name) for name in frame.columns]
    set_suffixes = [match[1] for name in names if (match := _SET_COLUMN.fullmatch(name))]
    if set_suffixes:
        return _parse_set_frame(y_true, frame, classes, *_select_levels(set_suffixes, coverage))
    return _parse_interval_frame(y_true, frame, names, coverage)


def _parse_set_frame(
    y_true: TargetLike | None, frame: Frame, classes: TargetLike | None, suffixes: list[str], levels: list[float] | None
) -> Outcomes:
    columns = [_read_set_column(frame, f"prediction_set{suffix}") for suffix in suffixes]
    sizes = np.column_stack([column.list.len().cast(pl.Int64) for column in columns])[:, None]
    outcomes = Outcomes(sizes, are_sets=True, has_level_axis=levels is not None, levels=levels)
    if y_true is None:
        return outcomes
    labels = as_labels(y_true)
    validate_row_count(len(labels), len(sizes))
    if classes is None:
        _validate_against_predicted_labels(labels, columns)
    else:
        validate_labels(labels, classes, "y_true")
    return replace(outcomes, covered=np.column_stack([compute_set_membership(c, labels) for c in columns])[:, None])


def _validate_against_predicted_labels(labels: pl.Series, set_columns: list[pl.Series]) -> None:
    """A frame does not list the model's classes, so the labels that occur in its sets stand in for them."""
    predicted = pl.Series([label for column in set_columns for label in column.explode().unique()]).unique().sort()
    if predicted.is_empty():
        return
    # Rows of one rare class may all be misses, so then only the spelling is evidence of a mismatch.
    is_single_class = len(predicted) == 1 or labels.n_unique() == 1
    validate_labels(labels.unique(maintain_order=True) if is_single_class else labels, predicted, "y_true")


def _parse_interval_frame(y_true: TargetLike | None, frame: Frame, names: list[str], coverage: Coverage) -> Outcomes:
    matches = [match for name in names if (match := _LOWER_COLUMN.fullmatch(name))]
    matches = [match for match in matches if match[1] is None] or matches
    if not matches:
        raise ValueError(f"prediction must have the columns 'lower' and 'upper' or 'prediction_set', got {names[:10]}.")
    suffixes, levels = _select_levels([match[2] for match in matches], coverage)
    targets = list(dict.fromkeys(match[1] for match in matches))
    prefixes = ["" if target is None else f"{target}_" for target in targets]
    if is_frame(y_true) and set(targets) <= set(map(str, get_column_names(y_true))):
        y_true = select_columns(y_true, targets)

    def read_bounds(side: str, infinity: float) -> np.ndarray:
        columns = [prefix + side + suffix for prefix in prefixes for suffix in suffixes]
        values = as_array(select_columns(frame, columns)).astype(np.float64)
        if "unbounded" in names:  # a model server's response has null for an infinite bound
            values[np.isnan(values) & as_array(select_columns(frame, ["unbounded"])).astype(bool)] = infinity
        return values.reshape(len(values), len(targets), -1)

    y = None if y_true is None else as_targets(y_true)
    outcomes = _compare_bounds(
        y, read_bounds("lower", -np.inf), read_bounds("upper", np.inf), levels, levels is not None
    )
    point_names = [f"{prefix}prediction" for prefix in prefixes]
    if not set(point_names) <= set(names):
        return outcomes
    return replace(outcomes, points=as_array(select_columns(frame, point_names)).astype(np.float64)[:, :, None])


def _select_levels(column_suffixes: list[str | None], coverage: Coverage) -> tuple[list[str], list[float] | None]:
    """The column suffixes to read, and the levels that they name. None stands for a column without a suffix."""
    available = list(dict.fromkeys(suffix for suffix in column_suffixes if suffix))
    requested = available if coverage is None else [format_level_suffix(level) for level in parse_levels(coverage)[0]]
    is_available = set(requested) <= set(available)
    if None in column_suffixes and (coverage is None or not is_available):
        return [""], None
    if not is_available:
        raise ValueError(f"prediction has no columns for coverage={coverage!r}. Its levels are {', '.join(available)}.")
    return [f"_{suffix}" for suffix in requested], [float(f"{suffix.replace('_', '.')}e-2") for suffix in requested]


def _read_set_column(frame: Frame, name: str) -> pl.Series:
    selected = select_columns(frame, [name])
    if isinstance(selected, pl.DataFrame):
        column = selected.to_series()
    else:
        lists = [value.tolist() if isinstance(value, np.ndarray) else value for value in selected.iloc[:, 0]]
        column = pl.Series(name, lists, strict=False)
    if column.dtype != pl.List or column.has_nulls():
        raise ValueError(f"Column {name!r} must hold a list of labels in every row.")
    return column


def compute_set_membership(sets: pl.Series, labels: pl.Series) -> np.ndarray:
    """Whether each row's list in `sets` contains that row's label."""
    covered = np.zeros(len(sets), bool)
    elements = sets.explode()
    if len(elements):
        classes = elements.unique()
        row_indices = np.repeat(np.arange(len(sets)), sets.list.len().to_numpy())
        covered[row_indices[encode_labels(elements, classes) == encode_labels(labels, classes)[row_indices]]] = True
    return covered
