"""Builds the HTML that notebooks display. Arguments are plain text, and are escaped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape


def code(text: str, language: str = "python") -> str:
    """Returns source text with syntax highlighting."""
    import pygments  # only a notebook should pay for the import
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import get_lexer_by_name

    formatter = HtmlFormatter(noclasses=True, nobackground=True)
    return str(pygments.highlight(text, get_lexer_by_name(language), formatter))


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a table whose cells keep their spaces and line breaks."""

    def line(tag: str, cells: Sequence[str], style: str) -> str:
        opening = f'<{tag} style="text-align:left;vertical-align:top;{style}">'
        return f"<tr>{''.join(f'{opening}{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(line("td", row, "font-family:monospace;white-space:pre-wrap") for row in rows)
    return f"<table>{line('th', heads, '')}{body}</table>"


def folded(summary: str, content: str) -> str:
    """Returns a collapsed section titled `summary`. `content` is HTML, and is not escaped."""
    return f"<details><summary>{escape(summary)}</summary>{content}</details>"
