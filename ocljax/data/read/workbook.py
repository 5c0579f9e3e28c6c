"""A sheet of an Excel or OpenDocument workbook."""

import io
import zipfile
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineWorkbook

from ocljax.core.errors import unknown
from ocljax.data import limits
from ocljax.data.read.frame import column_of
from ocljax.data.read.grid import SAMPLE_ROWS, Body, Sheet, layout_of


def workbook_sheet(
    content: bytes, path: Path, expected: Sequence[str], wanted: str | None, notes: list[str]
) -> Sheet:
    """The sheet that is `wanted`, or else the first with the most `expected` names."""
    if content.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(content))
        for name in archive.namelist():
            limits.check_sheet(path, archive.read(name))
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


def _cell(value: Any) -> Any:
    value = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value if isinstance(value, int | float) else str(value).strip() or None
