"""The text of a guarantee, from the settings and the summary that a calibration holds."""

from dataclasses import dataclass
from fractions import Fraction

from conformalize.data.persistence import storable
from conformalize.rules.settings import RuleSettings
from conformalize.rules.unseen_labels import UnseenLabels

MIN_GROUPS = 30


@storable(
    "calibration_summary",
    "row_count effective_size target_count unseen_labels group_count effective_group_count is_single_split "
    "is_stratified is_user_defined",
)
@dataclass(frozen=True, kw_only=True)
class CalibrationSummary:
    """The properties of the calibration rows that a guarantee depends on."""

    row_count: int
    effective_size: float  # less than `row_count` with weights
    target_count: int
    unseen_labels: UnseenLabels | None  # the rows whose label would be outside `classes_` if the row were new
    group_count: int | None
    effective_group_count: float | None  # less than `group_count` if groups differ in size
    is_single_split: bool
    is_stratified: bool
    is_user_defined: bool

    @property
    def unseen_label_fraction(self) -> float:
        return 0.0 if self.unseen_labels is None else self.unseen_labels.overall_fraction

    def compute_reachable_level(self, level: Fraction, confidence: float | None) -> float:
        """The level that is reachable in every Mondrian category."""
        if self.unseen_labels is None:
            return float(level)
        return float(self.unseen_labels.compute_reachable_levels(level, confidence).min())

    def compute_marginal_level(self, level: Fraction, confidence: float | None) -> float:
        """The level that is reachable on average over all rows."""
        if self.unseen_labels is None:
            return float(level)
        deficits = float(level) - self.unseen_labels.compute_reachable_levels(level, confidence)
        return float(level) - float(self.unseen_labels.category_fractions @ deficits)

    def describe_unseen_labels(self) -> str:
        text = f"about {self.unseen_label_fraction:.1%} of new rows have a label outside classes_"
        if self.unseen_labels is not None and self.unseen_labels.category_fractions.min() < 1:
            text += f", and up to {self.unseen_labels.unseen_fractions.max():.1%} in one category"
        return text


def describe_guarantee(settings: RuleSettings, summary: CalibrationSummary, assumption: str, category: str) -> str:
    """`assumption` continues the method's claim, and `category` is the name of a Mondrian category."""
    if settings.claim is None:
        return f"None: this is a baseline, which can cover far less than {float(settings.level):g}."
    level = float(settings.level)
    if not settings.by_class:
        level = summary.compute_reachable_level(settings.level, settings.confidence)
    is_reduced = level < float(settings.level)
    qualifier = "about " if is_reduced and "about" not in settings.claim else ""
    claim = settings.claim.format(level=f"{qualifier}{level:g}", worst=f"{qualifier}{max(2 * level - 1, 0):.10g}")
    if settings.confidence is not None:
        claim = f"With probability {settings.confidence:.10g} over calibration sets, {claim[0].lower()}{claim[1:]}"
    sentences = [f"{claim}{assumption}."]
    if is_reduced:
        sentences.append(
            f"The requested {float(settings.level):g} is not reachable: {summary.describe_unseen_labels()}."
        )
    if len(settings.levels) > 1:
        others = ", ".join(f"{float(other):g}" for other in sorted(settings.levels)[:-1])
        sentences.append(f"The same holds at each of the lower levels: {others}.")
    if settings.side != "both":
        sentences.append(f"Only the {settings.side} bound can miss.")
    if settings.by_class:
        scope = "each class in classes_"
        if settings.mondrian is not None:
            scope = f"each combination of a class in classes_ and a {category}"
        sentences.append(f"This holds within {scope}, but not for any finer group of rows.")
        if settings.class_coverage is not None:
            levels = ", ".join(f"{value:g} for {label!r}" for label, value in settings.class_coverage.items())
            sentences.append(f"Each class has its own level in place of {level:g}: {levels}.")
        if summary.unseen_label_fraction:
            sentences.append(
                f"About {summary.unseen_label_fraction:.1%} of new rows have another label, and are missed."
            )
    elif settings.mondrian is not None:
        sentences.append(f"This holds within each {category}, but not for any finer group of rows.")
    if settings.confidence is not None and (settings.by_class or settings.mondrian is not None):
        sentences.append("The probability is for each category alone.")
    if summary.target_count > 1:
        sentences.append(
            "It holds for all targets at once." if settings.is_joint else "It holds for each target alone."
        )
    return " ".join([*sentences, *describe_split(summary)])


def describe_exchangeability(settings: RuleSettings, summary: CalibrationSummary) -> str:
    """The assumption of every rule that is not online."""
    rows = f"the {summary.row_count:,} calibration rows"
    if settings.confidence is not None:
        return f", on rows that are drawn independently from the distribution of {rows}"
    if not settings.is_weighted:
        return f", on average over rows that are exchangeable with {rows}"
    rows += f" ({summary.effective_size:,.0f} effective rows)"
    shift = f" on the target rows, if their distribution differs from that of {rows} only in X, by likelihood_ratio"
    if settings.decay is None:
        return shift
    if settings.likelihood_ratio is None:
        return f", less the weighted distance between the distributions of {rows} and of the new row"
    return f"{shift}, less the weighted distance by which the rows have drifted otherwise"


def describe_split(summary: CalibrationSummary) -> list[str]:
    sentences = []
    if summary.is_stratified:
        sentences.append("Stratified folds make this approximate.")
    if summary.is_user_defined:
        sentences.append("It needs the given split to be independent of the data.")
    if summary.group_count is not None:
        sentences.append(
            f"Rows of a group are not exchangeable with those of a new one, so with {summary.group_count} calibration "
            f"groups ({summary.effective_group_count:.0f} effective groups) this is only approximate."
        )
    return sentences
