"""The summary of an evaluation as plain text and as HTML."""

import polars as pl

from conformalize.data.formatting import (
    format_number,
    format_percent,
    render_elements,
    render_notebook_output,
    render_table,
)


def _format_table(summary: pl.DataFrame, keys: list[str]) -> list[list[str]]:
    """The header, then one row of text for each row of `summary`."""
    rows = []
    for row in summary.iter_rows(named=True):
        fields = {key: row[key] for key in keys} | {"level": format_percent(row["level"])}
        fields["coverage"] = f"{row['emp_coverage']:.1%}"
        fields["95% interval"] = f"{row['ci_low']:.1%} to {row['ci_high']:.1%}"
        if "filled" in row:
            fields["mean set size"] = f"{row['mean_set_size']:.2f}"
            fields["filled"] = "" if row["filled"] is None else f"{row['filled']:.1%}"
        else:
            fields["mean width"] = format_number(row["mean_width"])
            fields["interval score"] = format_number(row["interval_score"])
        fields["seconds"] = f"{row['fit_seconds'] + row['predict_seconds']:.2f}"
        rows.append(fields)
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def render_text(title: str, summary: pl.DataFrame, keys: list[str], findings: list[str]) -> str:
    return render_text_table(title, _format_table(summary, keys), findings)


def render_text_table(title: str, table: list[list[str]], findings: list[str]) -> str:
    name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = [
        "  ".join([name.ljust(name_width), *map(str.rjust, fields, widths, strict=True)]) for name, *fields in table
    ]
    return "\n".join([title, *lines, *findings])


def render_html(title: str, summary: pl.DataFrame, keys: list[str], findings: list[str]) -> str:
    return render_html_table(title, _format_table(summary, keys), findings)


def render_html_table(title: str, table: list[list[str]], findings: list[str]) -> str:
    header, *rows = table
    return render_notebook_output(render_table(title, header, rows), f"<ul>{render_elements('li', findings)}</ul>")
