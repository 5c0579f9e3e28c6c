"""A table as it was read, with each row's place in its file."""

import functools
import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocljax.core.errors import InputError, unknown
from ocljax.data import limits

MIXED = pa.struct({"text": pa.large_string(), "number": pa.float64()})
"""The type of a column of numbers and text. A numeric cell has both its value and its text."""


@functools.lru_cache(maxsize=2**12)
def normalised(text: str) -> str:
    """A spelling that ignores letter case, stray spaces and Unicode form."""
    plain = unicodedata.normalize("NFKC", text).replace("\0", "").replace("\ufeff", "")
    return " ".join(plain.casefold().split())


def shown(value: object) -> str:
    """A cell, short enough for a message."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


@dataclass(frozen=True)
class Origin:
    """One file of a frame.

    Attributes:
        unit: The word for a row in messages, such as "line".
        separator: Set for delimited text.
        nominal: The columns that the file itself declares to be categories.
    """

    path: Path
    format: str
    unit: str = "row"
    separator: str | None = None
    nominal: tuple[str, ...] = ()


@dataclass(frozen=True)
class Frame:
    """Named columns of cells: text, or the typed values of a file that has types.

    Attributes:
        file: Each row's index into `origins`.
        line: Each row's line or row number in that file.
        notes: Messages for the user on what was left out or assumed in reading.
        rows: Each row's index into `columns`, so that `take` copies no cells. None is all of them.
        borrowed: For a column read from other files, its source frame, so errors cite those files.
    """

    columns: dict[str, pa.Array]
    origins: tuple[Origin, ...]
    file: np.ndarray
    line: np.ndarray
    notes: tuple[str, ...] = ()
    rows: np.ndarray | None = None
    borrowed: dict[str, "Frame"] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.line)

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        return {normalised(name): name for name in self.columns}

    def __contains__(self, name: str) -> bool:
        return normalised(name) in self._names

    def find(self, name: str, setting: str | None = None) -> str:
        """The file's own spelling of a column's name."""
        if name in self.columns:
            return name
        if name not in self:
            prefix = f"{setting}: " if setting else ""
            raise InputError(f"{prefix}{self.name}: {unknown('column', name, self.columns)}")
        return self._names[normalised(name)]

    def __getitem__(self, name: str) -> pa.Array:
        cells = self.columns[self.find(name)]
        return cells if self.rows is None else cells.take(self.rows)

    @property
    def name(self) -> str:
        others = len(self.origins) - 1
        return self.origins[0].path.name + (f" and {others} more" if others else "")

    def origins_of(self, name: str) -> tuple[Origin, ...]:
        return self.borrowed.get(self.find(name), self).origins

    def is_nominal(self, name: str) -> bool:
        return any(self.find(name) in origin.nominal for origin in self.origins_of(name))

    def text(self, name: str, cells: pa.Array | None = None) -> pa.Array:
        """A column, or some of its `cells`, as trimmed text, empty where a cell is null."""
        cells = self[name] if cells is None else cells
        try:
            cells = (cells.field("text") if cells.type == MIXED else cells).cast(pa.large_string())
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            raise InputError(
                f"Column '{name}' of {self.name} holds {cells.type}, not single numbers or "
                "text. Split it into plain columns, or list the others under data.features."
            ) from None
        return pc.utf8_trim_whitespace(cells.fill_null(""))

    def distinct(self, name: str) -> tuple[list[str], np.ndarray]:
        """A column's texts in order of first appearance, and each row's index into them."""
        encoded = self.text(name).dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    def strings(self, name: str) -> np.ndarray:
        """A column's texts as Python strings, of which equal ones share their memory."""
        texts, index = self.distinct(name)
        return np.array(texts, object)[index]

    def take(self, rows: np.ndarray) -> "Frame":
        if len(rows) == len(self) and (rows[1:] > rows[:-1]).all():
            return self
        inner = rows if self.rows is None else self.rows[rows]
        return replace(self, file=self.file[rows], line=self.line[rows], rows=inner)

    def head(self, count: int) -> "Frame":
        return self.take(np.arange(min(count, len(self))))

    def adding(self, columns: dict[str, pa.Array], source: "Frame | None" = None) -> "Frame":
        own = {name: self[name] for name in self.columns}
        borrowed = dict.fromkeys(columns, source) if source else {}
        return replace(self, columns=own | columns, rows=None, borrowed=borrowed)

    def noting(self, *notes: str) -> "Frame":
        return replace(self, notes=(*self.notes, *notes))

    def place(self, row: int | np.integer) -> str:
        origin = self.origins[self.file[row]]
        return f"{origin.path.name}, {origin.unit} {self.line[row]}"

    def refuse(self, name: str, row: int | np.integer, problem: str) -> InputError:
        """Build an error about one cell. `problem` completes "which ..." and says how to fix it."""
        if source := self.borrowed.get(name):
            return source.refuse(name, row if self.rows is None else self.rows[row], problem)
        value = shown(self.take(np.array([row])).text(name)[0].as_py())
        return InputError(f"{self.place(row)}: column '{name}' holds {value}, which {problem}")


def frame_of(
    origin: Origin, names: Sequence[str], columns: Sequence[pa.Array], line: Any = None
) -> Frame:
    """Build one file's frame, with trimmed names and without row names or empty unnamed columns."""
    line = np.arange(1, len(columns[0]) + 1 if columns else 0) if line is None else np.array(line)
    limits.check_columns(origin.path, len(names))
    kept: dict[str, pa.Array] = {}
    seen, notes = set(), []
    for number, (raw, cells) in enumerate(zip(names, columns, strict=True), start=1):
        name = raw.replace("\ufeff", "").strip()
        if name in ("", f"Unnamed: {number - 1}", "__index_level_0__"):
            if not any(cell not in (None, "", " ") for cell in cells.drop_null()[:99].to_pylist()):
                continue
            if number == 1 or name.startswith("__"):
                notes.append("The unnamed column is taken for row names, and is left out.")
                continue
            name = f"column {number}"
        if normalised(name) in seen:
            raise InputError(f"{origin.path} has two columns named '{name}'. Rename one.")
        seen.add(normalised(name))
        kept[name] = cells
    return Frame(kept, (origin,), np.zeros(len(line), np.int32), line, tuple(notes))


def holds_images(cells: pa.Array) -> bool:
    """Whether a column holds Hugging Face images, which are structs of `bytes` and `path`."""
    return pa.types.is_struct(cells.type) and {f.name for f in cells.type} == {"bytes", "path"}


def column_of(values: Sequence[Any]) -> pa.Array:
    """Convert Python values to an Arrow column of numbers, booleans, text or `MIXED`."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {int, float} or kinds == {bool}:
        try:
            return pa.array(values)
        except (OverflowError, pa.ArrowInvalid):
            pass  # Integers too long for a machine word stay exact in their text.
    texts = (json.dumps(v) if isinstance(v, bool | list | dict) else str(v) for v in values)
    # A tweet cut in the middle of an emoji leaves half a surrogate pair, which UTF-8 lacks.
    cells = [text.encode(errors="replace") for text in texts]
    words = pa.array(cells, pa.large_string(), mask=np.array([value is None for value in values]))
    if kinds.isdisjoint({int, float}):
        return words
    numbers = [float(str(value)) if type(value) in (int, float) else None for value in values]
    return pa.StructArray.from_arrays([words, pa.array(numbers)], fields=list(MIXED))
