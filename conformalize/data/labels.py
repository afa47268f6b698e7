"""Class labels: validation, encoding, and label sets as lists."""

from collections.abc import Hashable, Mapping

import numpy as np
import polars as pl

from conformalize.data.casting import CastError, cast_values
from conformalize.data.containers import as_array, as_series, is_pandas
from conformalize.data.dtypes import as_comparable, drop_name, is_text
from conformalize.data.text_format import TextFormat
from conformalize.data.types import TargetLike
from conformalize.data.vocabulary import Vocabulary

# A smaller batch can consist of new labels by chance.
_MIN_MISMATCH_ROWS = 20
_MIN_OUT_OF_RANGE_ROWS = 5
_MIN_PRESENT_CLASS_FRACTION = 0.8


def as_labels(y: TargetLike) -> pl.Series:
    """Class labels as one column. Raises ValueError for a missing label."""
    labels = _as_column(y)
    if labels.dtype.is_nested() or labels.dtype == pl.Object:
        raise ValueError(f"Unknown label type: labels must be numbers, booleans or text, got {labels.dtype}.")
    if labels.name == "*" or labels.name.startswith("^"):
        labels = drop_name(labels)
    if not labels.dtype.is_float() and not labels.has_nulls():
        return labels
    is_missing = ~labels.is_finite().fill_null(False) if labels.dtype.is_float() else labels.is_null()
    if is_missing.any():
        raise ValueError(
            f"y has NaN, null or infinity in {is_missing.sum()} of {len(labels)} rows, first in row "
            f"{is_missing.arg_max()}."
        )
    return labels


def _as_column(y: TargetLike) -> pl.Series:
    if isinstance(y, pl.LazyFrame):
        y = y.collect()
    if isinstance(y, pl.DataFrame) and y.width == 1:
        return y.to_series()
    if isinstance(y, pl.Series):
        return y
    array = np.asarray(y, dtype=object) if isinstance(y, list | tuple) else as_array(y)
    if array.ndim != 1 and array.shape[1:] != (1,):
        raise ValueError(f"y must be one column of labels, but its shape is {array.shape}.")
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported in y.")
    return as_series(array.ravel())


def encode_labels(y: TargetLike, classes: TargetLike) -> np.ndarray:
    """The index of each label in `classes`, or -1 for a label that is not a class.

    Numbers and booleans match their text, so the label `"1"` is the class `1`.
    """
    labels, known = as_labels(y), as_labels(classes)
    vocabulary = Vocabulary.from_values(known)
    return vocabulary.encode(_cast_labels(labels, known, vocabulary))


def _cast_labels(labels: pl.Series, classes: pl.Series, vocabulary: Vocabulary) -> pl.Series:
    if labels.is_empty() or is_text(labels.dtype) == is_text(classes.dtype):
        return labels
    try:
        if is_text(classes.dtype):
            return TextFormat.fit(drop_name(classes).cast(pl.String)).restore_text(drop_name(labels), vocabulary)
        return as_labels(cast_values(drop_name(labels), classes.dtype))
    except CastError:
        raise ValueError(f"y holds labels like {labels[0]!r}, but the classes are like {classes[0]!r}.") from None


def validate_labels(y: TargetLike, classes: TargetLike, name: str = "y") -> np.ndarray:
    """Like `encode_labels`, but raises ValueError if the labels are the classes under another convention.

    That is the case if a label differs from a class only in letter case or surrounding whitespace, if the labels are
    consecutive integer classes shifted by one, or if none of 20 or more labels is a class. Other unknown labels give
    -1. `name` is the parameter that the message names.
    """
    labels, known = as_labels(y), as_labels(classes)
    indices = encode_labels(labels, known)
    if (indices >= 0).all():
        return indices
    unknown = labels.filter(indices < 0)
    if is_text(labels.dtype) and is_text(known.dtype):
        classes_by_key = {label.strip().casefold(): label for label in known}
        is_case_significant = len(classes_by_key) < len(known)
        for label in [] if is_case_significant else unknown.unique(maintain_order=True):
            if (match := classes_by_key.get(label.strip().casefold())) is not None:
                raise ValueError(
                    f"{name} has the label {label!r}, but the class is spelled {match!r}. Use the spelling of classes."
                )
    if len(labels) < _MIN_MISMATCH_ROWS:
        return indices
    if len(unknown) == len(labels):
        raise ValueError(
            f"No label in {name} is a class: {name} has {unknown.unique(maintain_order=True).head(3).to_list()}, and "
            f"the classes begin with {known.head(3).to_list()}."
        )
    if known.dtype.is_numeric():
        _validate_numbering(cast_values(labels, pl.Float64()), known, len(unknown), name)
    return indices


def _validate_numbering(labels: pl.Series, classes: pl.Series, unknown_count: int, name: str) -> None:
    values, known = np.unique(labels.to_numpy()), np.sort(as_comparable(classes)).astype(np.float64)
    if not (np.diff(known) == 1).all():
        return
    has_evidence = unknown_count >= _MIN_OUT_OF_RANGE_ROWS or len(values) >= _MIN_PRESENT_CLASS_FRACTION * len(known)
    if has_evidence and any(np.isin(values, known + shift).all() for shift in (1, -1)):
        raise ValueError(
            f"The labels in {name} range from {values[0]:g} to {values[-1]:g}, but the classes range from "
            f"{known[0]:g} to {known[-1]:g}. Number the labels as the classes are numbered."
        )


def build_label_lists(sets: np.ndarray, labels: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """A `(rows, labels)` mask as a list of labels for each row, and the lengths of those lists."""
    if len(sets) > 2 * 2 ** len(labels):  # build each possible list once, and gather
        bits = 1 << np.arange(len(labels))
        lists, sizes = build_label_lists(np.arange(2 ** len(labels))[:, None] & bits > 0, labels)
        codes = np.einsum("ij,j->i", sets, bits)
        return lists.gather(codes), sizes[codes]
    rows, label_indices = np.divmod(np.flatnonzero(sets), len(labels))
    elements, sizes = labels[label_indices], np.bincount(rows, minlength=len(sets))
    if len(sets) == 1:  # for one row, group_by would take longer than the model
        return elements.implode(), sizes
    pairs = pl.DataFrame({"row": pl.Series(rows).set_sorted(), "label": elements})
    non_empty = pairs.group_by("row", maintain_order=True).agg("label")["label"]
    list_indices = np.where(sizes > 0, (sizes > 0).cumsum() - 1, len(non_empty))  # the empty list is the last
    return pl.concat([non_empty, labels.clear().implode()]).gather(list_indices), sizes


def find_positive_index(classes: pl.Series, pos_label: object) -> int:
    """The index of `pos_label` among two classes. As in scikit-learn, None is 1 for the classes 0, 1 and -1, 1."""
    labels = classes.to_list()
    if pos_label is None and set(labels) not in ({0, 1}, {-1, 1}):
        raise ValueError(f"pos_label must name the positive one of the classes {labels}, got None.")
    if (positive := 1 if pos_label is None else pos_label) not in labels:
        raise ValueError(f"pos_label must be one of the classes {labels}, got {pos_label!r}.")
    return labels.index(positive)


def order_by_class[Value](values: Mapping[Hashable, Value], classes: pl.Series, name: str) -> dict[Hashable, Value]:
    """The entries of the parameter `name` in the order of the classes. It must have exactly those keys."""
    labels = classes.to_list()
    if missing := [label for label in labels if label not in values]:
        raise ValueError(f"{name} must have an entry for each class, but lacks {missing[:10]}.")
    if unknown := list(values.keys() - set(labels)):
        raise ValueError(f"{name} has the keys {unknown[:10]}, which are not classes.")
    return {label: values[label] for label in labels}


def is_ordered_categorical(y: TargetLike) -> bool:
    """Whether y is an ordered pandas Categorical, alone or as a Series or a frame's only column."""
    return bool(getattr(_get_dtype(y), "ordered", False))


def get_label_order(y: TargetLike) -> list[Hashable] | None:
    """The categories of an ordered pandas Categorical or of a polars Enum."""
    dtype = _get_dtype(y)
    if isinstance(dtype, pl.Enum):
        return dtype.categories.to_list()
    return list(getattr(dtype, "categories", ())) if is_ordered_categorical(y) else None


def _get_dtype(y: TargetLike) -> object:
    if isinstance(y, pl.DataFrame) or is_pandas(y):
        return next(iter(y.dtypes), None)
    return getattr(y, "dtype", None)
