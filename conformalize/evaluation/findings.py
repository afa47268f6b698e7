"""Sentences that report significant undercoverage and unbounded intervals."""

from typing import Any

import polars as pl

from conformalize.data.formatting import format_number, format_percent

_MAX_LISTED_STRATA = 5


def build_findings(
    summary: pl.DataFrame, keys: list[str], stratum_tables: list[pl.DataFrame], class_conditional_models: set[str]
) -> list[str]:
    """`stratum_tables` are the tables by group, class, size, lead and series."""
    findings = [
        f"{_format_model(row)} covers {row['emp_coverage']:.1%}, significantly below the target of "
        f"{format_percent(row['level'])} (95% interval {row['ci_low']:.1%} to {row['ci_high']:.1%})."
        for row in summary.filter("shortfall").iter_rows(named=True)
    ]
    if not findings:
        findings.append("No overall coverage is significantly below its target.")
    undercovered = [row for table in stratum_tables for row in table.filter("shortfall").iter_rows(named=True)]
    lists_groups = False
    for row in summary.iter_rows(named=True):
        subject = f"{_format_model(row)} at {format_percent(row['level'])}"
        strata = [stratum for stratum in undercovered if all(stratum[key] == row[key] for key in keys)]
        # Classes have their own sentence, so that groups and sizes cannot displace them from the list.
        if classes := [stratum for stratum in strata if "class" in stratum]:
            finding = f"{subject} significantly undercovers {_format_strata(classes)}."
            if row["model"] not in class_conditional_models:
                finding += ' Use mondrian="class" to guarantee coverage for each class.'
            findings.append(finding)
        groups = [stratum for stratum in strata if "class" not in stratum]
        if groups and not row["shortfall"]:
            findings.append(f"{subject} significantly undercovers {_format_strata(groups)}.")
            lists_groups |= any("by" in stratum or "smallest" in stratum for stratum in groups)
        if row.get("unbounded"):
            findings.append(f"{subject} has {row['unbounded']:.1%} unbounded intervals: too few calibration rows.")
    if lists_groups:
        findings.append("The guarantee is marginal, over all rows. mondrian= extends it to each group.")
    return findings


def _format_model(row: dict[str, Any]) -> str:
    return f"{row['model']} ({row['output']})" if "output" in row else str(row["model"])


def _format_strata(strata: list[dict[str, Any]]) -> str:
    lowest = sorted(strata, key=lambda stratum: stratum["emp_coverage"])[:_MAX_LISTED_STRATA]
    text = ", ".join(f"{_format_stratum(stratum)} ({stratum['emp_coverage']:.1%})" for stratum in lowest)
    if len(strata) > len(lowest):
        text += f" and {len(strata) - len(lowest)} more"
    return text


def _format_stratum(row: dict[str, Any]) -> str:
    if "smallest" in row:
        return "size " + " to ".join(dict.fromkeys([format_number(row["smallest"]), format_number(row["largest"])]))
    for name in ("class", "lead", "series"):
        if name in row:
            return f"{name} {row[name]}"
    return f"{row['by']} = {'missing' if row['group'] is None else row['group']}"
