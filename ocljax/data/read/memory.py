"""A table that is in memory, as a frame: from pandas, Polars or Arrow."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ocljax.core.errors import InputError
from ocljax.data.read.frame import Frame, Origin, column_of
from ocljax.data.read.typed import from_arrow


def memory_frame(given: Any, name: Path = Path("the frame")) -> Frame:
    """Convert an in-memory table to the frame that reading it from Parquet would give."""
    try:
        given = _of_pandas(given) if isinstance(given, pd.DataFrame) else given
        table = given.to_arrow() if hasattr(given, "get_columns") else pa.table(given)
    except (pa.ArrowException, TypeError):
        raise InputError(
            f"data.source is a {type(given).__name__}, which is not a table of named columns. "
            "Give a data frame."
        ) from None
    if not len(table):
        raise InputError("The frame in data.source has no rows.")
    return from_arrow(table, Origin(name, "a frame"))


def _of_pandas(frame: pd.DataFrame) -> pa.Table:
    """Convert to Arrow. A named index becomes a column, unless it is a range or repeats a name."""
    levels = [] if isinstance(frame.index, pd.RangeIndex) else frame.index.names
    named = [name for name in levels if name is not None and name not in frame.columns]
    columns = [*frame.items(), *((name, frame.index.get_level_values(name)) for name in named)]
    return pa.table(
        [_column(pd.Series(cells)) for _, cells in columns], [str(name) for name, _ in columns]
    )


def _column(cells: pd.Series) -> pa.Array:
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError):
        return pa.array(cells)
    values = (value.item() if isinstance(value, np.generic) else value for value in cells)
    return column_of([None if gap else v for v, gap in zip(values, cells.isna(), strict=True)])
