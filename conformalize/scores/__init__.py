"""Nonconformity scores. Pass a name as `nonconformity=`, or one of these objects to set its options."""

from conformalize.scores.classification import LAC, Margin
from conformalize.scores.ordinal import Ordinal
from conformalize.scores.ranked import APS, RAPS, SAPS, TopK
from conformalize.scores.regression import CQR, Absolute, Normalized, Relative, Signed

__all__ = [
    "APS",
    "CQR",
    "LAC",
    "RAPS",
    "SAPS",
    "Absolute",
    "Margin",
    "Normalized",
    "Ordinal",
    "Relative",
    "Signed",
    "TopK",
]
