"""Numbers for people to read, and results as small tables for a notebook or a terminal."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any


def readable(value: float, digits: int = 4) -> str:
    """Format `value` to `digits` significant digits, with an exponent only if tiny or huge.

    >>> readable(68_012.5, 2), readable(0.123456), readable(-9999.0, 6)
    ('68,000', '0.1235', '-9999')
    """
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.15g}" if abs(rounded) >= 10_000 else f"{rounded:.15g}"


def _text(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    return readable(cell) if isinstance(cell, float) else f"{cell:.4g}"


def html_table(
    title: str, head: Sequence[str], rows: Iterable[Sequence[Any]], notes: Iterable[str]
) -> str:
    def row(tag: str, cells: Sequence[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(_text(c))}</{tag}>" for c in cells) + "</tr>"

    body = "".join(row("td", cells) for cells in rows)
    said = "".join(f"<p>{escape(note)}</p>" for note in notes)
    return f"<p><b>{escape(title)}</b></p><table>{row('th', head)}{body}</table>{said}"


def text_table(
    title: str, head: Sequence[str], rows: Iterable[Sequence[Any]], notes: Iterable[str]
) -> str:
    cells = [list(map(_text, row)) for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join([title, *lines, *notes])
