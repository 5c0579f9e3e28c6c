"""Sizes beyond which a file is surely a mistake, and is refused before it fills the memory."""

import re
from pathlib import Path

from ocljax.core.errors import InputError

COLUMNS = 20_000
UNPACKED_BYTES, UNPACKED_RATIO, DECODED_RATIO = 256_000_000, 100, 1000
"""A file is refused if it unpacks to more than both this size and its ratio allow.

`DECODED_RATIO` is higher: run-length, dictionary and sparse encodings expand more than compression.
"""
ROW_BYTES = 2**24
SHEET_CELLS = 4_000_000
"""The most cells that a sheet may span, or one per byte of its XML if that is more."""
BATCH_ROWS = 2**17
"""The most rows in a batch, or the data's number of rows if that is more."""
CLASSES = 50_000
CATEGORIES = 100_000
"""The most distinct values of a categorical feature, in the rows that it is fitted on."""
INPUT_WIDTH = 100_000
"""The most inputs in a table's row, after one-hot encoding."""
IMAGE_PIXELS = 80_000_000
IMAGE_SIDE = 2048
"""The longest side, in pixels, of an image as the model receives it."""

_BYTES_A_CELL, _BYTES_A_ROW = 8, 64
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)([0-9]+)"[^>/]*>')
_ODS_TAG = re.compile(rb"<table:table(-row|-cell|)(?![-\w])([^>]*)")


def check_columns(path: Path, columns: int) -> None:
    if columns > COLUMNS:
        raise InputError(
            f"{path} has {columns:,} columns, and the limit is {COLUMNS:,}. "
            "Save it with one row an example, and only the columns that are needed."
        )


def check_growth(path: Path, stored: int, size: int, ratio: int = UNPACKED_RATIO) -> None:
    """Refuse a file of `stored` bytes if expanding it to `size` bytes exceeds the limits."""
    if size > max(UNPACKED_BYTES, ratio * stored):
        raise InputError(
            f"{path} unpacks to over {UNPACKED_BYTES // 10**6} MB and over {ratio:,} times its "
            "size, which is the limit. If it really is a table, unpack it or save it as CSV."
        )


def check_cells(path: Path, stored: int, rows: int, cells: int) -> None:
    check_growth(path, stored, _BYTES_A_ROW * rows + _BYTES_A_CELL * cells, DECODED_RATIO)


def check_sheet(path: Path, xml: bytes) -> None:
    """Refuse a sheet that spans too many cells: empty ones inside its range take memory too."""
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
    if rows * width > max(SHEET_CELLS, len(xml)):
        raise InputError(
            f"A sheet of {path} spans {rows:,} rows and {width:,} columns, and the limit for a "
            f"file of its size is {max(SHEET_CELLS, len(xml)):,} cells. Delete {stray}."
        )
