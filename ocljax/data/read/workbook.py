"""A sheet of an Excel or OpenDocument workbook."""

import io
import re
import zipfile
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineWorkbook

from ocljax.core.errors import InputError, unknown
from ocljax.data import limits
from ocljax.data.read.frame import column_of
from ocljax.data.read.grid import SAMPLE_ROWS, Body, Sheet, layout_of

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)([0-9]+)"[^>/]*>')
_ODS_TAG = re.compile(rb"<table:table(-row|-cell|)(?![-\w])([^>]*)")


def workbook_sheet(
    content: bytes, path: Path, expected: Sequence[str], wanted: str | None, notes: list[str]
) -> Sheet:
    """The sheet that is `wanted`, or else the first with the most `expected` names."""
    if content.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(content))
        for name in archive.namelist():
            _check_area(archive.read(name), path)
    book, sheets = CalamineWorkbook.from_filelike(io.BytesIO(content)), {}
    if wanted not in (None, *book.sheet_names):
        raise unknown(f"data.sheet in {path.name}", wanted, book.sheet_names)
    for name in [wanted] if wanted else book.sheet_names:
        rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        cells = [list(map(_cell, row)) for row in rows]
        sheets[name] = cells, [row for row in enumerate(cells, 1) if set(row[1]) != {None}]
    name = max(sheets, key=lambda name: layout_of(sheets[name][1][:SAMPLE_ROWS], expected)[:2])
    if sum(bool(filled) for _, filled in sheets.values()) > 1:
        notes.append(f"Only sheet '{name}' of {path.name} is read. data.sheet chooses it.")
    cells, filled = sheets[name]

    def body(first: int, width: int) -> Body:
        columns = [column_of([row[n] for row in cells[first - 1 :]]) for n in range(width)]
        return Body(columns, np.arange(first, len(cells) + 1), [])

    return Sheet(f"a spreadsheet, sheet '{name}'", filled[:SAMPLE_ROWS], body)


def _check_area(xml: bytes, path: Path) -> None:
    """A sheet takes memory for every cell up to its last row and column with a value."""
    rows, width, stray = 0, 0, "any stray cell"
    if cells := _FILLED_CELL.findall(xml):
        lowest = max(cells, key=lambda cell: int(cell[1]))
        letters = max({letters for letters, _ in cells}, key=lambda letters: int(letters, 36))
        rows, width = int(lowest[1]), sum((c - 64) * 26**n for n, c in enumerate(letters[::-1]))
        stray += f", such as {b''.join(lowest).decode()}"
    # OpenDocument has runs of equal rows and cells.
    row = column = 0
    for kind, attributes in _ODS_TAG.findall(xml):
        count = int((re.findall(rb'-repeated="([0-9]+)"', attributes) or [1])[0])
        row, column = {b"-row": (row + count, 0), b"-cell": (row, column + count)}.get(kind, (0, 0))
        if b"value-type" in attributes:
            rows, width = max(rows, row), max(width, column)
    if rows * width > max(limits.SHEET_CELLS, len(xml)):
        raise InputError(
            f"A sheet of {path} spans {rows:,} rows and {width:,} columns, and the limit for a "
            f"file of its size is {max(limits.SHEET_CELLS, len(xml)):,} cells. Delete {stray}."
        )


def _cell(value: Any) -> Any:
    value = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value if isinstance(value, int | float) else str(value).strip() or None
