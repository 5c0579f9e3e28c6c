"""What a caller may give as a batch: a path, a data frame, or rows as dicts."""

import glob
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from ocljax.core.errors import InputError
from ocljax.data.encode.encoder import Encoder
from ocljax.data.read.frame import Frame, Origin, column_of, frame_of
from ocljax.data.read.memory import memory_frame

Row: TypeAlias = Mapping[str, Any]
Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Frame | Row | Sequence[Row]

_FRAME, _FEW_ROWS = Path("DataFrame"), 16
_AS_PYTHON = ("int64", "float64", "bool", "str", "datetime64[s]", "datetime64[us]")


def read_source(source: Source, read: Callable[[Path], Frame]) -> Frame:
    """Convert any `Source` to a `Frame`, calling `read` if it is a path."""
    if isinstance(source, Frame):
        return source
    if isinstance(source, str | os.PathLike):
        if not (Path(source).expanduser().exists() or glob.has_magic(os.fspath(source))):
            raise InputError(f"There is no file {source}. Check its path.")
        return read(Path(source))
    if isinstance(source, pd.DataFrame):
        return frame_of_pandas(source)
    rows = [source] if isinstance(source, Mapping) else source
    if not isinstance(rows, Sequence) or not all(isinstance(row, Mapping) for row in rows):
        raise InputError(
            "A batch is a path, a pandas data frame, a dict or a list of dicts, and this is a "
            f"{type(source).__name__} of something else. Give each row as {{column: value}}."
        )
    if not rows:
        raise InputError("The list has no rows. Give at least one, as {column: value}.")
    names = list(dict.fromkeys(name for row in rows for name in row))
    columns = [column_of([_cell(name, row.get(name)) for row in rows]) for name in names]
    origin = Origin(Path("rows"), "dicts")
    return frame_of(origin, list(map(str, names)), columns, range(1, len(rows) + 1))


def frame_of_pandas(rows: pd.DataFrame) -> Frame:
    if not len(rows):
        raise InputError("The data frame has no rows. Check how it was made.")
    # Fast path for a few rows: converting column by column would cost more than the prediction.
    is_plain = all(kind.name in _AS_PYTHON for kind in set(rows.dtypes))
    if len(rows) > _FEW_ROWS or not is_plain or any(rows.index.names):
        return memory_frame(rows, _FRAME)
    columns = [pa.array(cells, from_pandas=True) for cells in rows.to_numpy(object).T.tolist()]
    return frame_of(Origin(_FRAME, "a frame"), list(map(str, rows.columns)), columns)


def read_batch(source: Source, encoder: Encoder, keeps_empty: bool = False) -> Frame:
    """Read a batch, and check that it has the model's input columns."""
    frame = read_source(source, lambda path: encoder.read(path, keeps_empty))
    encoder.check_has_inputs(frame)
    return frame


def _cell(name: str, value: Any) -> Any:
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, list | tuple | set | dict | np.ndarray | pd.Series):
        raise InputError(
            f"'{name}' holds a {type(value).__name__}, not one value. A dict is one row; give "
            "several rows as a list of dicts."
        )
    if pd.isna(value):
        return None
    if isinstance(value, timedelta | np.timedelta64):
        return pd.Timedelta(value).total_seconds()
    if isinstance(value, np.number | np.bool_):
        return value.item()
    return float(value) if isinstance(value, float) else str(value)
