"""Reading CSV and similar files as text. The first rows give the layout, and Arrow parses all."""

import csv
import functools
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow

from ocljax.core.errors import InputError
from ocljax.data import limits
from ocljax.data.read.grid import SAMPLE_ROWS, Body, Row, Sheet, layout_of

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_SAMPLE_BYTES = 4_000_000
_QUOTED = rb'"(?:[^"]|"")*+"'


def delimited_sheet(content: bytes, path: Path, encoding: str, expected: Sequence[str]) -> Sheet:
    """Open UTF-8 `content` as a sheet, preferring a separator that reveals the `expected` names."""
    declared = re.match(rb'"?sep=([ -~\t])"?(?=\n)', content, re.IGNORECASE)
    content = content[declared.end() :] if declared else content

    def tried(separator: str) -> tuple[Any, str, list[Row]]:
        is_aligned, head = separator == " " and not declared, content[:_SAMPLE_BYTES]
        head = head.replace(b"\t", b" ") if is_aligned else head
        rows = list(islice(_rows(head, separator, is_aligned or separator != " "), SAMPLE_ROWS))
        found = layout_of(rows, expected)
        if not is_aligned:
            return (found.names_found, found.is_table or found.names_found, found), separator, rows
        # Any text has spaces, so choose them as the separator only if no other one works.
        is_table = found.regularity > 0.9 and (not found.title_rows or head[:1] in b"#%")
        found = found if is_table else found._replace(is_table=False, regularity=0)
        return (0.5 * bool(found.names_found), False, found), separator, rows

    # On a tie, as in a file of one column, `max` keeps the comma.
    choices = map(tried, [declared[1].decode()] if declared else _SEPARATORS)
    _, separator, rows = max(choices, key=lambda choice: (*choice[0][:2], choice[0][2][:4]))
    if separator == " " and not declared:
        spare_spaces = rb"(?m)(" + _QUOTED + rb")|^ +| +(?= |$)"
        content = re.sub(spare_spaces, rb"\1", content.replace(b"\t", b" "))
        rows = list(islice(_rows(content[:_SAMPLE_BYTES], " ", True), SAMPLE_ROWS))
    kind = f"{encoding} text separated by {_SEPARATORS.get(separator, repr(separator))}"
    return Sheet(kind, rows, functools.partial(_body, content, path, separator), separator)


def _rows(content: bytes, separator: str, skips_spaces: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8", errors="ignore")
    reader, line = csv.reader(text, delimiter=separator, skipinitialspace=skips_spaces), 1
    for cells in reader:
        if any(map(str.strip, cells)):
            yield line, cells
        line = reader.line_num + 1


def _body(content: bytes, path: Path, separator: str, first: int, width: int) -> Body:
    """The rows from line `first` on, of which most have `width` fields."""
    start = sum(map(len, islice(io.BytesIO(content), first - 1)))
    body: Any = memoryview(content)[start:]
    quote: str | bool = False
    if content.find(b'"', start) >= 0:
        body, quote = _quoting(content[start:], path, separator, first)
    uneven: dict[int, list[str]] = {}

    def keep(row: Any) -> str:
        dialect: Any = {"quoting": csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE}
        uneven[row.number - 1] = next(csv.reader([row.text], delimiter=separator, **dialect))
        return "skip"

    names = list(map(str, range(width)))
    columns = arrow.read_csv(
        pa.BufferReader(body or b"\n"),
        arrow.ReadOptions(column_names=names, block_size=limits.ROW_BYTES, use_threads=False),
        arrow.ParseOptions(
            delimiter=separator,
            quote_char=quote,
            newlines_in_values=bool(quote),
            ignore_empty_lines=False,
            invalid_row_handler=keep,
        ),
        arrow.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.large_string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    ).columns
    for place in range(width):  # One at a time, so that the table is not held twice.
        columns[place] = columns[place].combine_chunks()
    lines = np.arange(len(columns[0]) + len(uneven)) + first
    if quote and content.count(b"\n", start, -1) >= len(lines):
        breaks = np.zeros(len(lines), int)
        counts = (pc.count_substring(cells, "\n").fill_null(0).to_numpy() for cells in columns)
        breaks[np.delete(lines - first, [*uneven])] = sum(counts)
        breaks[[*uneven]] = ["".join(cells).count("\n") for cells in uneven.values()]
        lines += breaks.cumsum() - breaks
    others = [(lines[row], cells) for row, cells in uneven.items()]
    text = functools.cache(lambda: content.split(b"\n"))
    lines = np.delete(lines, [*uneven])
    return Body(columns, lines, others, lambda line: not text()[line - 1].strip(b" "))


def _quoting(content: bytes, path: Path, separator: str, first: int) -> tuple[bytes, str | bool]:
    """Return the content and Arrow's `quote_char`, refusing a stray quote that swallows rows."""
    ends = rb"\n\x%02x" % ord(separator)
    if separator != " " and re.search(rb'[%s] +"' % ends, b"\n" + content[:_SAMPLE_BYTES]):
        content = re.sub(rb"(?<![^%s]) *(%s)" % (ends, _QUOTED), rb"\1", content)
    # A quote may be inside a field, around a whole field, or around the start of a one-line field.
    sound = rb'[^"]++|(?<=[^%s])"|%s(?![^%s])' % (ends, _QUOTED, ends)
    sound += rb'|"(?:[^"\n]|"")*+"' * (separator != "\t")
    if (end := re.match(rb"(?:%s)*+" % sound, content).end()) == len(content):  # type: ignore[union-attr]
        return content, '"'
    if separator == "\t":  # Such files often have no quoting at all.
        return content, False
    line = first + content.count(b"\n", 0, end)
    raise InputError(
        f"{path.name}, line {line}: a quotation mark is not closed. Close it; one inside a quoted "
        'field is written "".'
    )
