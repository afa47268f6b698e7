"""The parameters that calibration rules read."""

from collections.abc import Hashable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from conformalize.data.ranks import parse_level
from conformalize.data.types import ColumnKey, RowFunction
from conformalize.rules.constraints import Constraint

type Side = Literal["both", "upper", "lower"]


@dataclass(frozen=True, kw_only=True)
class RuleSettings:
    method_name: str
    claim: str | None  # the method's guarantee as a template for `describe_guarantee`; None for a baseline
    coverage: float  # the highest level, if there are several
    coverage_list: list[float] | None  # if the parameter is a sequence
    class_coverage: dict[Hashable, float] | None  # by label, and then `coverage` is the lowest level
    mondrian: list[ColumnKey] | RowFunction | None  # without "class"
    by_class: bool
    allow_empty: bool
    is_joint: bool  # one threshold for all targets
    likelihood_ratio: RowFunction | None
    decay: float | None
    horizon: int | None
    lead_column: str | None
    side: Side
    target_range: tuple[float, float] | None
    time: ColumnKey | None
    confidence: float | None  # over calibration sets
    constraints: list[Constraint] | None
    pos_label: Hashable

    @property
    def level(self) -> Fraction:
        return parse_level(self.coverage)

    @property
    def levels(self) -> list[Fraction]:
        return [parse_level(level) for level in self.coverage_list or [self.coverage]]

    @property
    def is_weighted(self) -> bool:
        return self.likelihood_ratio is not None or self.decay is not None
