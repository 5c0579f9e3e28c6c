"""A table that is in memory, as a frame: from pandas, Polars, Arrow or Hugging Face."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ocljax.core.errors import InputError
from ocljax.data.given import library_of
from ocljax.data.read.frame import Frame, Origin, column_of
from ocljax.data.read.typed import from_arrow


def memory_frame(given: Any, name: Path = Path("the frame")) -> Frame:
    """The same frame as the table's Parquet file would give, but with a `ClassLabel`'s names."""
    try:
        table = _as_arrow(given)
    except (pa.ArrowException, TypeError):
        raise InputError(
            f"data.source is a {type(given).__name__}, which is not a table of named columns. "
            "Give a data frame."
        ) from None
    if not len(table):
        raise InputError("The frame in data.source has no rows.")
    declared = declared_classes(given)
    for column, classes in declared.items():
        # Hugging Face gives an unlabelled row the class -1.
        numbers = pc.if_else(pc.less(table[column], 0), None, table[column])
        place = table.column_names.index(column)
        table = table.set_column(place, column, pa.array(classes).take(numbers))
    return from_arrow(table, Origin(name, "a frame", nominal=tuple(declared)))


def declared_classes(given: Any) -> dict[str, list[str]]:
    return {name: list(kind.names) for name, kind in _features(given, "ClassLabel").items()}


def declared_images(given: Any) -> list[str]:
    return list(_features(given, "Image"))


def _features(given: Any, kind: str) -> dict[str, Any]:
    features = given.features if library_of(given) == "datasets" else {}
    return {name: feature for name, feature in features.items() if type(feature).__name__ == kind}


def _as_arrow(given: Any) -> pa.Table:
    if isinstance(given, pd.DataFrame):
        return _of_pandas(given)
    if library_of(given) != "datasets":
        return given.to_arrow() if hasattr(given, "get_columns") else pa.table(given)
    if given.format["type"] == "custom":
        raise InputError(
            "The Dataset in data.source has a transform, which ocljax would not apply. "
            "Use its map method in place of with_transform."
        )
    return given.with_format("arrow")[:]


def _of_pandas(frame: pd.DataFrame) -> pa.Table:
    """An index is a column if it has a name of its own, and is not just the rows' numbers."""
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
