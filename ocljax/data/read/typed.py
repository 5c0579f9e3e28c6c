"""The formats whose cells carry their own types."""

import base64
import contextlib
import io
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import arff
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ocljax.core.errors import InputError
from ocljax.data import limits
from ocljax.data.read.frame import Frame, Origin, column_of, frame_of, holds_images, normalised

_ZSTD_AND_LZ4 = (0xFD2FB528, 0x184D2204)
# The `arff` library cannot parse comments after data, a trailing comma, or a type's details.
_ARFF_EXTRAS = re.compile(r"""('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")|,?[ \t]*(?:%.*|$)""", re.M)
_ARFF_TYPE = re.compile(r"""(?im)^(\s*@attribute\s+(?:'[^']*'|"[^"]*"|[^\s'"]\S*)\s+)([a-z]+).*""")

pa.array(pd.array([], "period[D]"))  # Registers pandas's extension types with Arrow.


def read_parquet(content: bytes, path: Path) -> Frame:
    file = pq.ParquetFile(pa.BufferReader(content))
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
    limits.check_cells(
        path, len(content), file.metadata.num_rows, sum(c.num_values for c in chunks)
    )
    # A long value can repeat without enlarging the file, so keep batches small enough to check the
    # size before memory runs out.
    longest = max(
        (c.total_uncompressed_size for c in chunks if "BYTE" in c.physical_type), default=1
    )
    limits.check_growth(path, len(content), longest, limits.DECODED_RATIO)
    room, batches, size = max(limits.UNPACKED_BYTES, limits.DECODED_RATIO * len(content)), [], 0
    for batch in file.iter_batches(min(room // max(longest, 1), 2**16)):
        batches.append(batch)
        limits.check_growth(path, len(content), size := size + batch.nbytes, limits.DECODED_RATIO)
    # Parquet loses the categorical type of numeric columns, but the saved Arrow schema has it.
    saved = (file.metadata.metadata or {}).get(b"ARROW:schema")
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(saved))) if saved else ()
    origin = Origin(path, "Parquet", nominal=_categories(schema))
    return from_arrow(pa.Table.from_batches(batches, file.schema_arrow), origin)


def read_feather(content: bytes, path: Path) -> Frame:
    # A compressed buffer begins with its uncompressed size, then its codec's magic number.
    words = np.frombuffer(content, "<u8", len(content) // 8)
    sizes = words[:-1][np.isin(words[1:].astype(np.uint32), _ZSTD_AND_LZ4)]
    limits.check_growth(path, len(content), int(sizes[sizes < 2**40].sum()))
    opened = pa.ipc.open_file if content.startswith(b"ARROW1") else pa.ipc.open_stream
    table = opened(content).read_all()
    limits.check_cells(path, len(content), len(table), len(table) * table.num_columns)
    table.validate(full=True)
    for chunk in (chunk for cells in table.columns for chunk in cells.chunks):
        if pa.types.is_dictionary(chunk.type):
            each = chunk.dictionary.nbytes // max(len(chunk.dictionary), 1)
            limits.check_growth(path, len(content), each * len(table), limits.DECODED_RATIO)
    return from_arrow(table, Origin(path, "Feather"))


def from_arrow(table: pa.Table, origin: Origin) -> Frame:
    def plain(cells: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(cells.type):
            return plain(cells.dictionary).take(cells.indices)
        if getattr(cells.type, "extension_name", "").startswith("pandas."):
            own = cells.type.to_pandas_dtype().__from_arrow__(cells)
            if isinstance(own.dtype, pd.PeriodDtype):
                return pa.array(own.to_timestamp())
            return column_of([None if pd.isna(interval) else interval for interval in own])
        return cells.cast(pa.large_string()) if pa.types.is_string_view(cells.type) else cells

    def whole(cells: pa.ChunkedArray) -> pa.Array:
        return pa.concat_arrays(list(map(plain, cells.chunks or [pa.nulls(0)])))

    # Images' bytes may be more than one array can hold.
    columns = [cells if holds_images(cells) else whole(cells) for cells in table.columns]
    origin = replace(origin, nominal=origin.nominal + _categories(table.schema))
    return frame_of(origin, table.column_names, columns)


def _categories(schema: Any) -> tuple[str, ...]:
    return tuple(field.name.strip() for field in schema if pa.types.is_dictionary(field.type))


def read_npz(content: bytes, path: Path) -> Frame:
    """A vector is a column, and a matrix `x` is the columns `x_0`, `x_1` and so on."""
    columns: dict[str, np.ndarray] = {}
    for name, array in np.load(io.BytesIO(content), allow_pickle=False).items():
        array = array[:, 0] if array.shape[1:] == (1,) else array
        if array.ndim not in (1, 2) or array.dtype.kind not in "biufUSMm" or not array.itemsize:
            raise InputError(
                f"'{name}' in {path} is {array.dtype} of shape {array.shape}, which is no part of "
                "a table. Save only vectors and matrices, with one row an example."
            )
        limits.check_columns(path, array[:1].size)
        names = [f"{name}_{n}" for n in range(array[:1].size)] if array.ndim == 2 else [name]
        columns |= dict(zip(names, np.atleast_2d(array.T), strict=False))
    if len(set(map(len, columns.values()))) > 1:
        raise InputError(f"The arrays in {path} differ in length. Give each one row an example.")
    return from_arrow(pa.table(columns), Origin(path, "NumPy arrays"))


def read_json(content: bytes, path: Path) -> Frame:
    """Read a JSON array of objects, or JSON Lines. Arrow's reader would refuse mixed types."""
    try:
        rows, lines = json.loads(content), None
    except json.JSONDecodeError as error:
        if content.lstrip().startswith(b"["):
            raise InputError(f"{path.name}, line {error.lineno}: {error.msg} in JSON.") from None
        found = {n: _json(text) for n, text in enumerate(content.split(b"\n"), 1) if text.strip()}
        rows, lines = list(found.values()), list(found)
    if isinstance(rows, dict):  # A web service puts its array inside an object.
        is_row = not all(isinstance(part, dict | list) for part in rows.values())
        rows = next((x for x in rows.values() if str(x).startswith("[{")), [is_row and rows])
    origin = Origin(path, "JSON", "line" if lines else "row")
    for number in (number for number, row in enumerate(rows) if not isinstance(row, dict)):
        raise InputError(
            f"{path.name}, {origin.unit} {lines[number] if lines else number + 1}: this is not a "
            'JSON object. Give one such as {"x": 1} on each line, or one whole array of them.'
        )
    spellings = dict.fromkeys(name for row in rows for name in row)
    keys = {name: normalised(name) for name in spellings}
    names = {keys[name]: name for name in reversed(spellings)}
    limits.check_cells(path, len(content), len(rows), len(rows) * len(names))
    rows = [{keys[name]: value for name, value in row.items()} for row in rows]
    columns = {names[key]: column_of([row.get(key) for row in rows]) for key in keys.values()}
    return frame_of(origin, list(columns), list(columns.values()), lines)


def _json(text: bytes) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)


def read_arff(content: bytes, path: Path) -> Frame:
    text = _ARFF_EXTRAS.sub(r"\1", content.decode())
    text = _ARFF_TYPE.sub(lambda m: m[1] + ("string" if m[2][0] in "dDsS" else "real"), text)
    head, *data = re.split(r"(?im)(?<=@data)$", text, maxsplit=1)
    rows = enumerate("".join(data).split("\n"), head.count("\n") + 1)
    lines = [number for number, row in rows if row]
    limits.check_cells(path, len(content), len(lines), len(lines) * head.count("@"))
    try:
        read = arff.loads(text)
    except arff.ArffException as error:
        raise InputError(f"{path.name} is not valid ARFF: {error}") from None
    names = [name for name, _ in read["attributes"]]
    nominal = tuple(name for name, kind in read["attributes"] if isinstance(kind, list))
    columns = [column_of([row[n] for row in read["data"]]) for n in range(len(names))]
    return frame_of(Origin(path, "ARFF", "line", nominal=nominal), names, columns, lines)


def read_libsvm(content: bytes, path: Path, expected: Sequence[str]) -> Frame:
    """Columns `label`, `x_1`, `x_2` and so on. An entry that a line leaves out is 0."""
    labels: dict[int, float] = {}
    entries = []
    for number, line in enumerate(content.decode().split("\n"), start=1):
        if words := line.partition("#")[0].split():
            try:
                pairs = (word.split(":") for word in words[1:] if not word.startswith("qid:"))
                entries += [(len(labels), np.uint32(key), float(value)) for key, value in pairs]
                labels[number] = float(words[0])
            except (ValueError, OverflowError):
                raise InputError(
                    f"{path.name}, line {number}: this is not libsvm's form, which is one label "
                    "and then pairs, as in 1 3:0.5 7:2. Correct or delete the line."
                ) from None
    rows, keys, values = map(np.array, zip(*entries, strict=True))
    # A later file may happen to leave out a column that the model reads.
    known = [int(name[2:]) for name in expected if re.fullmatch("x_[0-9]+", name)]
    first, last = min(1, int(keys.min()), *known), max([int(keys.max()), *known])
    limits.check_columns(path, last + 1)
    limits.check_cells(path, len(content), len(labels), len(labels) * last)
    x = np.zeros((last + 1, len(labels)))
    x[keys, rows] = values
    names = ["label", *(f"x_{key}" for key in range(first, last + 1))]
    columns = list(map(pa.array, [list(labels.values()), *x[first:]]))
    return frame_of(Origin(path, "libsvm", "line"), names, columns, list(labels))
