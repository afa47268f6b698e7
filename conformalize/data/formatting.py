"""Number formats and HTML fragments shared by reports and plots."""

from collections.abc import Iterable
from html import escape


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:g}%"


def format_number(value: float) -> str:
    """Four significant digits, or an integer with thousands separators from 1,000."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def render_elements(tag: str, texts: Iterable[str]) -> str:
    """One HTML element for each text, which is escaped."""
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def render_table(caption: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head = f"<thead><tr>{render_elements('th', header)}</tr></thead>"
    body = "".join(f"<tr>{render_elements('td', row)}</tr>" for row in rows)
    return f"<table>{render_elements('caption', [caption])}{head}<tbody>{body}</tbody></table>"


def render_notebook_output(*fragments: str) -> str:
    # The classes stop Jupyter from parsing a dollar sign in a name as LaTeX.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(fragments)}</div>'
