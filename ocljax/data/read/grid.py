"""Finding the table in rows of cells, as text files and spreadsheets hold them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocljax.core.errors import InputError
from ocljax.data import limits
from ocljax.data.read.conventions import Conventions
from ocljax.data.read.frame import Frame, Origin, frame_of, normalised

Row: TypeAlias = tuple[int, list[Any]]
"""A line number, and its cells."""

SAMPLE_ROWS = 200
_FOOTER_ROWS, _FOOTER_COLUMNS = 20, 100
_TOTALS = {"total", "totals", "total:", "grand total", "sum"}
_FIGURES = re.compile(r"[-+]?\.?[0-9][-+0-9.,:/ etz]*")
_DIGIT = re.compile("[0-9]")
_REMARK = re.compile(r"^[*(#]|[^\W\d]:|[^\W\d]+ [^\W\d]+ [^\W\d]")
_NAME_THEM = "name its columns with data.columns, such as [a, b, label]"


class Body(NamedTuple):
    """A table's data: the rows of the usual width as `columns`, and the other rows as `uneven`."""

    columns: list[pa.Array]
    lines: np.ndarray
    uneven: list[Row]
    is_blank: Callable[[int], bool] = lambda line: False


class Sheet(NamedTuple):
    """A text file or worksheet whose header has not yet been found.

    `sample` has its first non-blank rows. `body(first_line, width)` reads the data.
    """

    format: str
    sample: list[Row]
    body: Callable[[int, int], Body]
    separator: str | None = None


class SheetLayout(NamedTuple):
    """Where a table begins in a sheet, and how well it fits. A better layout compares greater."""

    names_found: int
    is_table: bool
    regularity: float
    width: int
    title_rows: int


def layout_of(sample: Sequence[Row], expected: Sequence[str]) -> SheetLayout:
    """Find the header: the row with the most `expected` names, or else the first full one."""
    rows, wanted = [cells for _, cells in sample], set(map(normalised, expected))
    if not rows:
        return SheetLayout(0, False, 0, 0, 0)
    counts = Counter(map(len, rows))
    width = max(counts, key=lambda width: (counts[width], width))
    top = rows[: max(10, min(50, 20_000 // width))]
    found = [len(wanted.intersection(_folded(row))) if wanted else 0 for row in top]
    filled = [sum(map(_is_filled, row)) for row in top]
    # A header may leave one column unnamed: the row names.
    enough = max(min(2, max(filled)), max(filled) - 1)
    header = max(range(len(found)), key=lambda row: (found[row], filled[row] >= enough, -row))
    regularity = sum(len(row) == width for row in rows[header:]) / len(rows[header:])
    return SheetLayout(
        found[header], width > 1 and len(rows[header]) > 1, regularity, width, header
    )


def read_grid(
    sheet: Sheet, path: Path, expected: Sequence[str], conventions: Conventions, keeps_empty: bool
) -> Frame:
    """Read the sheet's table without titles or footers. Drop empty rows unless `keeps_empty`."""
    if not sheet.sample:
        raise InputError(f"{path} is empty. It needs a row of column names, and data.")
    origin = Origin(path, sheet.format, "line" if sheet.separator else "row", sheet.separator)
    layout = layout_of(sheet.sample, expected)
    limits.check_columns(path, layout.width)
    header, first, notes = _heading(sheet.sample, origin, layout, expected, conventions)
    below = [cells for line, cells in sheet.sample if line >= first and cells != header]
    names = ["", *header] if _has_row_names(below, header) else header
    body = sheet.body(first, layout.width)
    columns, lines, fields = _evened(body, len(names))
    frame = frame_of(origin, names, columns, lines).noting(*notes)
    left_out = _rows_like(frame, dict.fromkeys(frame.columns, ""))
    if keeps_empty:  # In a file of one column, a blank line is an empty cell.
        left_out = [row for row in left_out if len(names) > 1 and body.is_blank(lines[row])]
    # Files that were joined end to end repeat their header.
    left_out += _rows_like(frame, {name: name for name in frame.columns})
    frame = frame.take(np.delete(np.arange(len(frame)), left_out)).adding({})
    frame = _without_footer(frame, conventions) if len(frame.columns) > 1 else frame
    fields = fields[lines.searchsorted(frame.line)]
    if (is_long := fields > len(names)).any():
        raise InputError(
            f"{frame.place(is_long.argmax())}: the row has more fields than the header's "
            f"{len(names)}. Put quotation marks around any value that holds {origin.separator!r}."
        )
    if (is_short := fields <= max(n * bool(name) for n, name in enumerate(names))).any():
        return frame.noting(
            f"{is_short.sum():,} row(s) have fewer fields than the header, and their last cells "
            f"are taken as empty (the first: {frame.place(is_short.argmax())})."
        )
    return frame


def _heading(
    head: list[Row],
    origin: Origin,
    layout: SheetLayout,
    expected: Sequence[str],
    conventions: Conventions,
) -> tuple[list[str], int, list[str]]:
    """The columns' names, the line on which the data begins, and notes."""
    line, cells = head[layout.title_rows]
    header = ["" if cell is None else str(cell) for cell in cells]
    # NumPy writes the header as a comment.
    header = header[1:] if header[0] == "#" and len(header) == layout.width + 1 else header
    given, file, unit = conventions.columns, origin.path.name, origin.unit
    is_data = _is_data(header, [cells for _, cells in head[layout.title_rows + 1 :]])
    doubt = f"{file}, {unit} {line} looks like data, not like the names of columns"
    if given and (is_data or not layout.names_found):
        header, notes = list(given), []
        if not len(given) <= layout.width <= len(given) + (not _is_filled(cells[-1])):
            raise InputError(
                f"{file} has {layout.width} columns, and data.columns names {len(given)}. "
                "Give one name for each column, or give the file a header."
            )
    elif is_data and not layout.names_found and not _counts_up(header):
        if expected:
            raise InputError(f"{doubt}. The file has no header: add one, or {_NAME_THEM}.")
        header = [f"column {number}" for number in range(1, layout.width + 1)]
        notes = [f"{doubt}. The file has no header: {_NAME_THEM}."]
    else:
        notes = [f"The header is on {unit} {line}; the {unit}s above it are left out."]
        notes = notes if layout.title_rows else []
        # pandas numbers unnamed columns from 0.
        if is_data and not (_counts_up(header) and {"0", "1", "2"} <= set(header)):
            notes.append(f"{doubt}, but is taken for the header. If it is data, {_NAME_THEM}.")
        return header, line + 1 + "".join(header).count("\n") * bool(origin.separator), notes
    first = next((line for line, row in head if len(row) >= len(header)), head[0][0])
    if first > head[0][0]:
        notes.append(f"The data begins on line {first}; the lines above it are left out.")
    return header, first, notes


def _is_data(header: list[str], rows: list[list[Any]]) -> bool:
    """Whether `header` looks like data: numbers above numbers, or words that recur below it."""
    alike, gaps = 0, Conventions().missing_values()
    rows = [row for row in rows if len(row) >= len(header) and row != header]
    for number, name in enumerate(_folded(header)):
        below = set(_folded([row[number] for row in rows])) - gaps
        for form in (_FIGURES.fullmatch, _DIGIT.search):
            if below and name not in gaps and all(map(form, below)) and not form(name):
                return False
        alike += len(header) * bool(below and all(map(_FIGURES.fullmatch, [name, *below])))
        alike += name in below
    return alike > len(header) / 2


def _counts_up(header: list[str]) -> bool:
    """Whether the header's numbers are consecutive, as years or default column names are."""
    figures = [cell.strip() for cell in header if _FIGURES.fullmatch(cell.strip())]
    numbers = [int(cell) for cell in figures if cell.isdigit()]
    return len(numbers) == len(figures) > 1 and bool((np.diff(numbers) == 1).all())


def _has_row_names(rows: list[list[Any]], header: list[str]) -> bool:
    """Whether rows start with a row name that has no header cell, as R's write.table writes."""
    return (
        all(len(cells) == len(header) + 1 for cells in rows)
        and any(_is_filled(cells[-1]) for cells in rows)
        and len({cells[0] for cells in rows if cells[0].isdigit()}) == len(rows)
    )


def _evened(body: Body, width: int) -> tuple[list[pa.Array], np.ndarray, np.ndarray]:
    """Pad or cut every row to `width`. Return the columns, and each row's line and field count.

    Empty fields beyond `width` are not counted.
    """
    columns, lines, uneven, _ = body
    fields = np.full(len(lines), min(len(columns), width))
    for cells in columns[width:]:
        fields += np.asarray(pc.not_equal(pc.utf8_trim_whitespace(cells.fill_null("")), ""))
    columns = (columns + [pa.nulls(len(lines), pa.large_string())] * width)[:width]
    if not uneven:
        return columns, lines, fields
    counts = [min(len(row), width) + any(map(_is_filled, row[width:])) for _, row in uneven]
    padded = zip(*((row + [None] * width)[:width] for _, row in uneven), strict=True)
    order = np.argsort(lines := np.append(lines, [line for line, _ in uneven]))
    parts = (
        pa.concat_arrays([a, pa.array(b, a.type)]) for a, b in zip(columns, padded, strict=True)
    )
    return [cells.take(order) for cells in parts], lines[order], np.append(fields, counts)[order]


def _rows_like(frame: Frame, texts: dict[str, str]) -> list[int]:
    rows = np.arange(len(frame))
    for name, text in texts.items():
        rows = rows[np.asarray(pc.equal(frame.take(rows).text(name), text))] if len(rows) else rows
    return rows.tolist()


def _without_footer(frame: Frame, conventions: Conventions) -> Frame:
    """Drop trailing totals and footnotes: words in numeric columns, or a remark under labels."""
    count, gaps = min(_FOOTER_ROWS, len(frame) // 2), conventions.missing_values()
    ends = frame.take(np.r_[:count, len(frame) - count : len(frame)])
    names = list(frame.columns)[:_FOOTER_COLUMNS]
    columns = [list(_folded(ends.text(name).to_pylist())) for name in names]
    tops = [[cell for cell in column[:count] if cell not in gaps] for column in columns]
    are_figures = [bool(top) and all(map(_FIGURES.fullmatch, top)) for top in tops]
    end = len(frame)
    for row in range(-1, -count - 1, -1):
        cells = [column[row] for column in columns]
        odd = [c for c, figure in zip(cells, are_figures, strict=True) if figure and c not in gaps]
        # One word in an otherwise full row is a bad cell, which parsing its column will report.
        has_words = len(odd) > all(cells[2:] or [""]) and not any(map(_FIGURES.match, odd))
        is_remark = _REMARK.search(cells[0]) and not any(
            [*cells[1:], *map(_REMARK.search, tops[0])]
        )
        is_total = cells[0] in _TOTALS and columns[0].count(cells[0]) == 1
        if has_words or is_remark or is_total:
            end = len(frame) + row
        elif any(cells):
            break
    if end == len(frame):
        return frame
    note = f"From {frame.place(end)} on, the rows are taken for totals or footnotes, and left out."
    return frame.head(end).noting(note)


def _is_filled(cell: Any) -> bool:
    return cell is not None and bool(str(cell).strip())


def _folded(cells: Sequence[Any]) -> Iterator[str]:
    return (normalised(str(cell)) if cell is not None else "" for cell in cells)
